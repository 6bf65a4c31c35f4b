"""Launches sparse attention and its indexer. No launch depends on a context's length, which is on the device."""

import torch
from torch import Tensor

from tensorcast.config.kernel_choice import WEIGHT_ONLY_SCHEMES
from tensorcast.kernels import launch_settings
from tensorcast.kernels.attention import AttentionInputs, allocate_splits, combine_splits
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.integers import cdiv
from tensorcast.kernels.latent import absorb, absorbed_inputs
from tensorcast.kernels.launch import allocate, last_contiguous, launch, leading_strides
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.triton.sparse import index_scores_kernel, sparse_attention_kernel, top_keys_kernel
from tensorcast.ops import sparse as ops
from tensorcast.ops.paged import Pages


def _page_indices(pages: Pages[Tensor]) -> list[Tensor]:
    return [x.contiguous() for x in (pages.block_tables, pages.req_indices, pages.first_positions, pages.positions)]


def _score(
    args: ops.IndexScoresArgs[Tensor],
    out: Tensor,
    pages: Pages[Tensor] | None = None,
    first_token: int = 0,
    count: int = 0,
) -> None:
    """Launch `index_scores_kernel` for the rows of `out`, which are the tokens from `first_token` on."""
    q, k = last_contiguous(args.q), last_contiguous(args.k)
    _, tokens, heads, size = q.shape
    rows, keys = out.shape
    gpu = gpu_of(out)
    setting = launch_settings.INDEX_SCORES.look_up(gpu, size * q.itemsize)
    splits = max(setting.programs_per_sm * gpu.sms // max(rows, 1), 1)
    launch(
        index_scores_kernel,
        (rows, splits),
        q,
        k,
        args.weights.contiguous(),
        *([None] * 4 if pages is None else _page_indices(pages)),
        out,
        *q.stride()[:3],
        k.stride(0) if pages is None else 0,
        k.stride(1),
        tokens,
        keys,
        first_token,
        0 if pages is None else pages.block_tables.shape[1],
        args.scale,
        HEADS=heads,
        D=size,
        PAGE=0 if pages is None else pages.block_size,
        COUNT=count,
        BLOCK_N=setting.block_n,
        num_warps=setting.warps,
        num_stages=setting.stages,
    )


@builtin_kernel(ops.index_scores, "indexer")
def index_scores(args: ops.IndexScoresArgs[Tensor]) -> Tensor:
    out = allocate(args.q, (*args.q.shape[:2], args.k.shape[1]), torch.float32)
    _score(args, out.flatten(0, 1))
    return out


@builtin_kernel(ops.paged_top_keys, "indexer")
def paged_top_keys(args: ops.PagedTopKeysArgs[Tensor]) -> Tensor:
    """A token's scores have room for the longest context, so a long prefill takes its tokens in several turns."""
    pages = args.pages
    tokens = args.q.shape[1]
    table_width = pages.block_tables.shape[1]
    positions = table_width * pages.block_size
    out = allocate(args.q, (1, tokens, args.count), torch.int32)
    turn = max(ops.MAX_SCORES // positions, 1)
    scores = allocate(args.q, (min(turn, tokens), positions), torch.float32)
    operands = ops.IndexScoresArgs(args.q, args.k[:, 0], args.weights, args.scale)
    setting = launch_settings.TOP_KEYS.look_up(gpu_of(out))
    for first_token in range(0, tokens, turn):
        rows = scores[: tokens - first_token]
        _score(operands, rows, pages, first_token, args.count)
        launch(
            top_keys_kernel,
            (len(rows),),
            rows,
            *_page_indices(pages),
            out,
            positions,
            first_token,
            table_width,
            PAGE=pages.block_size,
            COUNT=args.count,
            BLOCK=setting.block,
            num_warps=setting.warps,
        )
    return out


def _attend_selected(inputs: AttentionInputs, selected: Tensor) -> Tensor:
    """Launch `sparse_attention_kernel`. Each token has keys of its own, so it takes the tiles of a paged decode."""
    batch, heads, tokens, _ = inputs.q.shape
    _, kv_heads, keys, v_size = inputs.values.shape
    out = allocate(inputs.q, (batch, tokens, heads, v_size))
    if out.numel() == 0:
        return out.transpose(1, 2)
    operands = [last_contiguous(x) for x in (inputs.q, inputs.k, inputs.v, inputs.q_rope, inputs.k_rope)]
    shape = launch_settings.PagedShape(
        queries=heads // kv_heads,
        kv_heads=batch * tokens * kv_heads,
        row_bytes=inputs.row_bytes,
        cache_itemsize=inputs.k.itemsize,
        is_prefill=False,
        is_latent=inputs.v is None,
        wide_heads=inputs.has_wide_heads,
    )
    setting = launch_settings.paged_attention(shape, gpu_of(out))
    partial, softmax = allocate_splits(out, batch * tokens * heads, setting.splits)
    launch(
        sparse_attention_kernel,
        (shape.kv_heads * cdiv(shape.queries, setting.block_m), setting.splits),
        *operands,
        *inputs.tables(),
        selected.contiguous(),
        out,
        partial,
        softmax,
        *(stride for x in operands for stride in leading_strides(x)),
        tokens,
        keys,
        batch * tokens,
        inputs.scale,
        inputs.softcap,
        COUNT=selected.shape[-1],
        num_warps=setting.warps,
        num_stages=2 * setting.stages - 1,  # a tile's slots are loaded one stage ahead of the tile
        **inputs.constants(setting),
    )
    if partial is not None:
        combine_splits(partial, softmax, out)
    return out.transpose(1, 2)


@builtin_kernel(ops.sparse_attention, "flash")
def sparse_attention(args: ops.SparseAttentionArgs[Tensor]) -> Tensor:
    return _attend_selected(AttentionInputs.of(args), args.selected)


@builtin_kernel(ops.sparse_latent_attention, "latent", formats=WEIGHT_ONLY_SCHEMES)
def sparse_latent_attention(args: ops.SparseLatentAttentionArgs[Tensor]) -> Tensor:
    return absorb(_attend_selected(absorbed_inputs(args), args.selected), args, values=True)
