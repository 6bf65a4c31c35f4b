"""Flash attention over a contiguous KV cache. It reads only the span of keys that its mask leaves visible."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import await_inputs
from tensorcast.kernels.triton.flash_attention import (
    NEG_INF,
    CacheHead,
    attend_rows,
    columns,
    count_live_splits,
    store_rows,
)

L2_HEADS = tl.constexpr(8)  # KV heads that are worked on at a time, so that their keys stay in L2


@triton.jit(do_not_specialize=["heads", "tokens"])
def mask_spans_kernel(
    mask,
    spans,
    mask_b,
    mask_h,
    mask_t,
    heads,
    tokens,
    keys,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute `ops.mask_spans` for one row a program: its first visible key, their end, and whether it has holes.

    An additive mask hides a key at HIDDEN and below. For a boolean mask, HIDDEN is None.
    """
    row = tl.program_id(0).to(tl.int64)
    mask += row // (heads * tokens) * mask_b + row // tokens % heads * mask_h + row % tokens * mask_t
    firsts = tl.zeros((BLOCK,), tl.int32) + keys
    ends = tl.zeros((BLOCK,), tl.int32)
    unbiased_counts = tl.zeros((BLOCK,), tl.int32)
    await_inputs(PDL)
    for start in range(0, keys, BLOCK):
        key = start + tl.arange(0, BLOCK)
        value = tl.load(mask + key, key < keys, 0)
        if HIDDEN is None:
            visible = value != 0
            unbiased = visible
        else:
            visible = (key < keys) & ~(value.to(tl.float32) <= HIDDEN)
            unbiased = (key < keys) & (value == 0)
        firsts = tl.minimum(firsts, tl.where(visible, key, keys))
        ends = tl.where(visible, key + 1, ends)
        unbiased_counts += unbiased.to(tl.int32)
    end = tl.max(ends)
    first = tl.where(end > 0, tl.min(firsts), 0)
    if HIDDEN is not None:  # softmax weighs all keys alike where an additive mask hides them all
        end = tl.where(end > 0, end, keys)
    tl.store(spans + row * 3, first)
    tl.store(spans + row * 3 + 1, end)
    tl.store(spans + row * 3 + 2, (tl.sum(unbiased_counts) != end - first).to(tl.int32))


@triton.jit(do_not_specialize=["tokens", "keys", "total_heads", "bias_b", "bias_h", "spans_b", "spans_h", "spans_t"])
def attention_kernel(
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
    mask,
    spans,
    out,
    partial,
    softmax,
    q_b,
    q_h,
    q_t,
    k_b,
    k_h,
    k_s,
    v_b,
    v_h,
    v_s,
    q_rope_b,
    q_rope_h,
    q_rope_t,
    k_rope_b,
    k_rope_h,
    k_rope_s,
    bias_b,
    bias_h,
    mask_b,
    mask_h,
    mask_t,
    spans_b,
    spans_h,
    spans_t,
    tokens,
    keys,
    total_heads,
    scale,
    softcap,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    DR: tl.constexpr,
    MASK: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLITS: tl.constexpr,
    INTERIOR: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute out [B, T, heads, DV] = r(softmax((q @ k^T + q_rope @ k_rope^T) * scale + key_bias + mask)) @ v.

    q is [B, heads, T, D] and k is [B, KV_HEADS, keys, D]; `total_heads` is B * KV_HEADS. A program's BLOCK_M rows are
    (token, query head) pairs of one KV head, so each key is read once for its GROUP of query heads (GQA).
    `flash_attention` has the optional operands and the rounding points.
    """
    # Within a band of L2_HEADS heads, the last tokens go first, because they have the most keys.
    blocks = tl.cdiv(tokens * GROUP, BLOCK_M)
    band = tl.program_id(0) // (blocks * L2_HEADS)
    within = tl.program_id(0) % (blocks * L2_HEADS)
    band_heads = tl.minimum(total_heads - band * L2_HEADS, L2_HEADS)
    flat_head = (band * L2_HEADS + within % band_heads).to(tl.int64)
    row = (blocks - 1 - within // band_heads) * BLOCK_M + tl.arange(0, BLOCK_M)
    valid = row < tokens * GROUP
    row = tl.minimum(row, tokens * GROUP - 1)
    b = flat_head // KV_HEADS
    kv_head = flat_head % KV_HEADS
    t = (row // GROUP).to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    k += b * k_b + kv_head * k_h
    if v is not None:
        v += b * v_b + kv_head * v_h
    if k_rope is not None:
        k_rope += b * k_rope_b + kv_head * k_rope_h
    if rope_scales is not None:
        rope_scales += flat_head * keys
    if k_scales is not None:
        k_scales += flat_head * keys
        v_scales += flat_head * keys
    if key_bias is not None:
        key_bias += b * bias_b + head * bias_h
    cache = CacheHead(k, v, k_rope, k_scales, v_scales, rope_scales, k_s, v_s, k_rope_s, None, key_bias)
    q_cols = columns(D)
    await_inputs(PDL)

    first = tl.zeros((BLOCK_M,), tl.int32)
    end = first + keys
    has_holes = False
    if MASK == "causal":
        end = tl.minimum(row // GROUP + 1, keys)
    elif MASK != "none":
        spans += b * spans_b + head * spans_h + t * spans_t
        first = tl.load(spans)
        end = tl.load(spans + 1)
        has_holes = tl.max(tl.load(spans + 2)) != 0
        mask += b * mask_b + head * mask_h + t * mask_t
    query = tl.load(q + (b * q_b + head * q_h + t * q_t)[:, None] + q_cols, q_cols < D, 0.0)
    rope_query = None
    if q_rope is not None:
        q_rope += (b * q_rope_b + head * q_rope_h + t * q_rope_t)[:, None]
        rope_query = tl.load(q_rope + columns(DR), columns(DR) < DR, 0.0)
    split = tl.program_id(1)
    acc, row_max, row_sum = attend_rows(
        query,
        rope_query,
        cache,
        sinks,
        head,
        mask,
        has_holes,
        first,
        end,
        scale,
        softcap,
        D,
        DV,
        DR,
        MASK,
        CAPPED,
        BLOCK_N,
        split,
        SPLITS,
        INTERIOR,
        PAGE=0,
    )
    index = (b * tokens + t) * (KV_HEADS * GROUP) + head
    store_rows(out, partial, softmax, acc, row_max, row_sum, index, valid, DV, split, SPLITS)


@triton.jit(do_not_specialize=["total_splits"])
def combine_splits_kernel(
    partial,
    softmax,
    out,
    query_start_loc,
    total_splits,
    HEADS: tl.constexpr,
    DV: tl.constexpr,
    SPLITS: tl.constexpr,
    COLS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Merge the splits' fp32 results [rows, SPLITS, DV], weighted by their softmax (maximum, sum) [rows, SPLITS, 2].

    With the `query_start_loc` of a paged step, it takes only the rows of the prefill tokens. With `total_splits` too,
    it takes those of the decode tokens, which have shared that many splits and have at most SPLITS each.
    """
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    await_inputs(PDL)
    splits = SPLITS if total_splits is None else count_live_splits(query_start_loc, total_splits, SPLITS)
    if query_start_loc is not None:
        is_decode = row // HEADS < tl.load(query_start_loc + 1)
        is_own = ~is_decode if total_splits is None else is_decode & (splits > 1)
        if not is_own:
            return
    index = row * splits + split
    maxima = tl.load(softmax + index * 2, split < splits, NEG_INF)
    sums = tl.load(softmax + index * 2 + 1, split < splits, 0.0)
    values = tl.load(partial + index * DV + cols, (split < splits) & (cols < DV), 0.0)
    row_max = tl.max(maxima)
    weights = tl.exp2(maxima - tl.where(row_max == NEG_INF, 0.0, row_max)) * sums
    total = tl.sum(weights)
    result = tl.sum(values * weights, 0, keep_dims=True) / tl.where(total == 0, 1.0, total)
    tl.store(out + row * DV + cols, result, cols < DV)
