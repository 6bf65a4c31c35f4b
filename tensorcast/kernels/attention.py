"""Launches flash attention for prefill and for decode, where the keys are split among programs to fill the GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.kernels import launch_settings
from tensorcast.kernels.cudnn import cudnn_attention, suits_cudnn
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.integers import cdiv, next_power_of_2
from tensorcast.kernels.launch import allocate, contiguous, last_contiguous, launch, leading_strides
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.triton.attention import attention_kernel, combine_splits_kernel, mask_spans_kernel
from tensorcast.ops import attention as ops
from tensorcast.ops.common import COMPUTE_DTYPES
from tensorcast.ops.paged import PagedAttentionArgs
from tensorcast.ops.sparse import SparseAttentionArgs


class AttentionInputs(NamedTuple):
    """What the contiguous and the paged kernel both take. The tensors are [B, heads, tokens or slots, .]."""

    q: Tensor
    k: Tensor
    v: Tensor | None  # without it the keys are the values too
    scale: float
    softcap: float = 0.0
    q_rope: Tensor | None = None  # a second part of the queries and the keys, for latent attention
    k_rope: Tensor | None = None
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    rope_scales: Tensor | None = None
    sinks: Tensor | None = None
    key_bias: Tensor | None = None

    @classmethod
    def of(
        cls, args: ops.AttentionArgs[Tensor] | PagedAttentionArgs[Tensor] | SparseAttentionArgs[Tensor]
    ) -> "AttentionInputs":
        return cls(
            args.q,
            args.k,
            args.v,
            args.scale,
            args.softcap,
            k_scales=args.k_scales,
            v_scales=args.v_scales,
            sinks=args.sinks,
            key_bias=None if isinstance(args, SparseAttentionArgs) else last_contiguous(args.key_bias),
        )

    @property
    def values(self) -> Tensor:
        return self.k if self.v is None else self.v

    def tables(self) -> list[Tensor | None]:
        """Return the kernels' arguments from `k_scales` to `sinks`."""
        return [contiguous(table) for table in (self.k_scales, self.v_scales, self.rope_scales, self.sinks)]

    @property
    def row_bytes(self) -> int:
        """The shared memory that one key and its value take in a tile."""
        widths = [next_power_of_2(x.shape[-1]) for x in (self.q, self.v, self.k_rope) if x is not None]
        # A quantized latent is dequantized once as keys, and once as values.
        copies = 2 if self.v is None and self.k_scales is not None else 1
        return copies * sum(widths) * self.q.itemsize

    @property
    def has_wide_heads(self) -> bool:
        """Whether the heads have 16 bits and more than 256 values, so that a tile's results need two warp groups."""
        return self.q.itemsize == 2 and max(self.q.shape[-1], self.values.shape[-1]) > 256

    def constants(self, setting: launch_settings.Attention) -> dict[str, object]:
        """Return the compile-time constants that both kernels take."""
        _, heads, _, size = self.q.shape
        _, kv_heads, _, v_size = self.values.shape
        return {
            "KV_HEADS": kv_heads,
            "GROUP": heads // kv_heads,
            "D": size,
            "DV": v_size,
            "DR": 0 if self.k_rope is None else self.k_rope.shape[-1],
            "CAPPED": self.softcap != 0,
            "BLOCK_M": setting.block_m,
            "BLOCK_N": setting.block_n,
            "SPLITS": setting.splits,
            "INTERIOR": setting.splits == 1 and self.v is not None and self.key_bias is None,
        }


def allocate_splits(out: Tensor, rows: int, splits: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Allocate each split's fp32 results, and its softmax's maxima and sums."""
    if splits == 1:
        return None, None
    return allocate(out, (rows, splits, out.shape[-1]), torch.float32), allocate(out, (rows, splits, 2), torch.float32)


def combine_splits(
    partial: Tensor,
    softmax: Tensor | None,
    out: Tensor,
    query_start_loc: Tensor | None = None,
    shared: launch_settings.SharedSplits | None = None,
) -> None:
    """Merge the splits into `out`. In a paged step with prefills, take those, or the decodes if they have `shared`."""
    rows, splits, size = partial.shape
    if shared is not None:  # with more decodes than this, none is split
        rows, splits = min(shared.total // 2, shared.decodes) * out.shape[-2], shared.most
    cols = min(next_power_of_2(size), gpu_of(out).architecture.limits.attention_combine_values // splits)
    launch(
        combine_splits_kernel,
        (rows, cdiv(size, cols)),
        partial,
        softmax,
        out,
        query_start_loc,
        None if shared is None else shared.total,
        HEADS=1 if query_start_loc is None else out.shape[-2],
        DV=size,
        SPLITS=splits,
        COLS=cols,
        num_warps=1,
    )


@builtin_kernel(ops.mask_spans, "spans", dtypes=(torch.bool, *COMPUTE_DTYPES))
def mask_spans(mask: Tensor) -> Tensor:
    batch, heads, tokens, keys = mask.shape
    spans = allocate(mask, (batch, heads, tokens, 3), torch.int32)
    mask = last_contiguous(mask)
    hidden = None if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    grid = (batch * heads * tokens,)
    launch(mask_spans_kernel, grid, mask, spans, *leading_strides(mask), heads, tokens, keys, HIDDEN=hidden, BLOCK=2048)
    return spans


def attend(inputs: AttentionInputs, mask: Tensor | None, spans: Tensor | None, causal: bool) -> Tensor:
    """Launch `attention_kernel`, and merge its splits if it has any."""
    batch, heads, tokens, _ = inputs.q.shape
    _, kv_heads, keys, v_size = inputs.values.shape
    out = allocate(inputs.q, (batch, tokens, heads, v_size))
    if out.numel() == 0 or keys == 0:
        return out.zero_().transpose(1, 2)
    k_rope = None if inputs.k_rope is None else inputs.k_rope.expand(-1, kv_heads, -1, -1)
    operands = [last_contiguous(x) for x in (inputs.q, inputs.k, inputs.v, inputs.q_rope, k_rope)]
    strides = [stride for x in operands for stride in leading_strides(x)]
    strides += (0, 0) if inputs.key_bias is None else inputs.key_bias.expand(batch, heads, 1, -1).stride()[:2]

    if mask is None:
        mask_kind = "causal" if causal else "none"
        strides += [0] * 6
    else:
        mask_kind = "bool" if mask.dtype == torch.bool else "add"
        mask = last_contiguous(mask)
        spans = mask_spans(mask) if spans is None else spans
        strides += leading_strides(mask.expand(batch, heads, tokens, -1))
        strides += leading_strides(spans.expand(batch, heads, tokens, -1))

    queries = tokens * (heads // kv_heads)
    total_heads = batch * kv_heads
    shape = queries, total_heads, keys, inputs.row_bytes, gpu_of(out)
    if inputs.v is None:
        setting = launch_settings.latent_attention(*shape)
    else:
        setting = launch_settings.attention(*shape, inputs.has_wide_heads)
    partial, softmax = allocate_splits(out, batch * tokens * heads, setting.splits)
    launch(
        attention_kernel,
        (total_heads * cdiv(queries, setting.block_m), setting.splits),
        *operands,
        *inputs.tables(),
        inputs.key_bias,
        mask,
        spans,
        out,
        partial,
        softmax,
        *strides,
        tokens,
        keys,
        total_heads,
        inputs.scale,
        inputs.softcap,
        MASK=mask_kind,
        num_warps=setting.warps,
        num_stages=setting.stages,
        **inputs.constants(setting),
    )
    if partial is not None:
        combine_splits(partial, softmax, out)
    return out.transpose(1, 2)


@builtin_kernel(ops.attention, "flash")
def attention(args: ops.AttentionArgs[Tensor]) -> Tensor:
    if suits_cudnn(args):
        return cudnn_attention(args)
    return attend(AttentionInputs.of(args), args.mask, args.spans, args.causal)
