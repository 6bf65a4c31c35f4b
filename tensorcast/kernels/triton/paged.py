"""Paged attention: flash attention whose keys lie in the KV cache blocks that a block table names."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import await_inputs
from tensorcast.kernels.triton.flash_attention import CacheHead, attend_rows, columns, count_live_splits, store_rows

# These are views of a step's packed inputs, whose alignment changes with its size. No load of them is vectorized.
INDEX_TENSORS = "block_tables", "req_indices", "first_positions", "positions", "query_start_loc"


@triton.jit
def _find_prefill(query_start_loc, prefills, tile, GROUP: tl.constexpr, BLOCK_M: tl.constexpr, PREFILLS: tl.constexpr):
    """Return the first token and the length of the prefill that a tile belongs to, and the tile's place in it.

    Tiles are counted through all prefills, and backwards within each, because its last tokens have the most keys.
    """
    index = tl.arange(0, PREFILLS)
    begins = tl.load(query_start_loc + 1 + index, index < prefills, 0).to(tl.int32)
    lengths = tl.load(query_start_loc + 2 + index, index < prefills, 0).to(tl.int32) - begins
    tiles = tl.cdiv(lengths * GROUP, BLOCK_M)
    ends = tl.cumsum(tiles, 0)
    is_own = (ends - tiles <= tile) & (tile < ends)
    begin = tl.sum(tl.where(is_own, begins, 0))
    length = tl.sum(tl.where(is_own, lengths, 0))
    return begin, length, tl.sum(tl.where(is_own, ends - 1 - tile, 0))


@triton.jit(do_not_specialize=[*INDEX_TENSORS, "bias_h", "prefills", "slots", "table_width", "run", "total_splits"])
def paged_attention_kernel(
    q,
    k,
    v,
    q_rope,
    k_rope,
    k_scales,
    v_scales,
    rope_scales,
    sinks,
    key_bias,
    block_tables,
    req_indices,
    first_positions,
    positions,
    query_start_loc,
    out,
    partial,
    softmax,
    q_h,
    q_t,
    k_h,
    k_s,
    v_h,
    v_s,
    q_rope_h,
    q_rope_t,
    k_rope_h,
    k_rope_s,
    bias_h,
    prefills,
    slots,
    table_width,
    scale,
    softcap,
    run,
    total_splits,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    DR: tl.constexpr,
    CAPPED: tl.constexpr,
    PAGE: tl.constexpr,
    PREFILLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLITS: tl.constexpr,
    INTERIOR: tl.constexpr,
    PDL: tl.constexpr,
):
    """Do as `attention_kernel` for the tokens of one engine step, on a cache [KV_HEADS, slots, D].

    Token t sees the positions from first_positions[t] to positions[t] of request req_indices[t]. If PREFILLS is 0, the
    launch takes the decode tokens, which lie before query_start_loc[1]. Otherwise it takes the prefills, which the
    later entries of `query_start_loc` delimit. The grid covers the most tiles that there could be, and a program that
    finds none exits at once. No slot outside its tokens' positions is loaded, so other slots may hold anything.

    If `run` is given, each `run` consecutive decode tokens are of one request, and share their tiles.
    If `total_splits` is given, the decodes share that many splits of the keys, and the grid has only one axis.
    """
    tile = tl.program_id(0) // KV_HEADS
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    k += kv_head * k_h
    if v is not None:
        v += kv_head * v_h
    if k_rope is not None:
        k_rope += kv_head * k_rope_h
    if rope_scales is not None:
        rope_scales += kv_head * slots
    if k_scales is not None:
        k_scales += kv_head * slots
        v_scales += kv_head * slots
    await_inputs(PDL)
    split = tl.program_id(1)
    splits = SPLITS if total_splits is None else count_live_splits(query_start_loc, total_splits, SPLITS)
    if total_splits is not None:
        split = tile % splits
        tile //= splits
    if run is not None:
        begin = tile // tl.cdiv(run * GROUP, BLOCK_M) * run
        place = tile % tl.cdiv(run * GROUP, BLOCK_M)
        length = tl.minimum(tl.load(query_start_loc + 1).to(tl.int32) - begin, run)
    elif PREFILLS == 0:
        begin = tile // tl.cdiv(GROUP, BLOCK_M)
        place = tile % tl.cdiv(GROUP, BLOCK_M)
        length = (begin < tl.load(query_start_loc + 1)).to(tl.int32)
    else:
        begin, length, place = _find_prefill(query_start_loc, prefills, tile, GROUP, BLOCK_M, PREFILLS)
    if length == 0:
        return
    row = place * BLOCK_M + tl.arange(0, BLOCK_M)
    valid = row < length * GROUP
    row = tl.minimum(row, length * GROUP - 1)
    t = (begin + row // GROUP).to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    first = tl.load(first_positions + t).to(tl.int32)
    end = tl.load(positions + t).to(tl.int32) + 1
    block_table = block_tables + tl.load(req_indices + begin) * table_width
    if key_bias is not None:
        key_bias += head * bias_h
    cache = CacheHead(k, v, k_rope, k_scales, v_scales, rope_scales, k_s, v_s, k_rope_s, block_table, key_bias)
    query = tl.load(q + (head * q_h + t * q_t)[:, None] + columns(D), columns(D) < D, 0.0)
    rope_query = None
    if q_rope is not None:
        rope_query = tl.load(q_rope + (head * q_rope_h + t * q_rope_t)[:, None] + columns(DR), columns(DR) < DR, 0.0)
    acc, row_max, row_sum = attend_rows(
        query,
        rope_query,
        cache,
        sinks,
        head,
        None,
        False,
        first,
        end,
        scale,
        softcap,
        D,
        DV,
        DR,
        "none",
        CAPPED,
        BLOCK_N,
        split,
        splits,
        INTERIOR,
        PAGE,
    )
    store_rows(out, partial, softmax, acc, row_max, row_sum, t * (KV_HEADS * GROUP) + head, valid, DV, split, splits)
