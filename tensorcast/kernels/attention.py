"""Attention for prefill and for decode, where the keys are split to fill the GPU."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tensorcast.kernels import tuning
from tensorcast.kernels.device.attention import attention_kernel, combine_kernel, spans_kernel
from tensorcast.kernels.launch import Gpu, allocate, dense, dense_last, gpu_of, launch
from tensorcast.kernels.registry import WORKING_TYPES, Call, register
from tensorcast.ops import attention as ops

MAX_HEAD_SIZE = 256


@register(ops.mask_spans, "spans", dtypes=(torch.bool, *WORKING_TYPES))
def mask_spans(mask: Tensor) -> Tensor:
    batch, heads, tokens, keys = mask.shape
    spans = allocate(mask, (batch, heads, tokens, 3), torch.int32)
    mask = dense_last(mask)
    dead = None if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    launch(
        spans_kernel,
        (batch * heads * tokens,),
        mask,
        spans,
        *mask.stride()[:3],
        heads,
        tokens,
        keys,
        DEAD=dead,
        BLOCK=2048,
    )
    return spans


def _declines(call: Call, _: Gpu) -> str | None:
    if any(size > MAX_HEAD_SIZE for size in (call["k"].shape[-1], call["v"].shape[-1])):
        return f"the head size is above {MAX_HEAD_SIZE}"
    return "the scale is not positive" if call["scale"] <= 0 else None


@register(ops.attention, "flash", declines=_declines)
def flash(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None, scale: float, causal: bool,
    softcap: float, k_scales: Tensor | None, v_scales: Tensor | None,
) -> Tensor:  # fmt: skip
    batch, heads, tokens, size = q.shape
    _, kv_heads, keys, v_size = v.shape
    out = allocate(q, (batch, tokens, heads, v_size))
    if out.numel() == 0 or keys == 0:
        return out.zero_().transpose(1, 2)
    q, k, v = dense_last(q), dense_last(k), dense_last(v)
    kind = "causal" if causal else "none"
    mask_strides: tuple[int, ...] = (0,) * 6
    if mask is not None:
        kind, mask = "bool" if mask.dtype == torch.bool else "add", dense_last(mask)
        spans = mask_spans(mask) if spans is None else spans
        mask_strides = sum((t.expand(batch, heads, tokens, -1).stride()[:3] for t in (mask, spans)), ())
    group, pairs = heads // kv_heads, batch * kv_heads
    row_bytes = (next_power_of_2(size) + next_power_of_2(v_size)) * q.itemsize
    setting = tuning.attention(tokens * group, pairs, keys, row_bytes, gpu_of(q))
    partial = softmax = None
    if setting.splits > 1:
        partial = allocate(q, (batch * tokens * heads, setting.splits, v_size), torch.float32)
        softmax = allocate(q, (batch * tokens * heads, setting.splits, 2), torch.float32)
    launch(
        attention_kernel, (pairs * cdiv(tokens * group, setting.block_m), setting.splits),
        q, k, v, dense(k_scales), dense(v_scales), mask, spans, out, partial, softmax,
        *q.stride()[:3], *k.stride()[:3], *v.stride()[:3], *mask_strides,
        tokens, keys, pairs, scale, softcap,
        KV_HEADS=kv_heads, GROUP=group, D=size, DV=v_size, MASK=kind, CAPPED=softcap != 0,
        BLOCK_M=setting.block_m, BLOCK_N=setting.block_n, SPLITS=setting.splits, INTERIOR=setting.splits == 1,
        num_warps=setting.warps, num_stages=setting.stages,
    )  # fmt: skip
    if partial is not None:
        launch(combine_kernel, (len(partial),), partial, softmax, out, DV=v_size, SPLITS=setting.splits)
    return out.transpose(1, 2)
