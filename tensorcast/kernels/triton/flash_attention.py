"""The mainloop of flash attention, over a contiguous or a paged KV cache.

The online softmax is fp32, with scores in units of log 2, and its weights are rounded to the compute dtype before they
multiply the values. In a quantized cache, a key's scale multiplies its score, and a value is dequantized and rounded.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tensorcast.kernels.triton.codes import decode
from tensorcast.kernels.triton.common import LOG2E

NEG_INF = tl.constexpr(float("-inf"))


class CacheHead(NamedTuple):
    """One KV head of one sequence: pointers to its rows and to their scales, and the strides between its slots."""

    k: tl.tensor  # [slots, D]
    v: tl.tensor | None  # [slots, DV]; without it the keys are the values too, as in latent attention (MLA)
    k_rope: tl.tensor | None  # [slots, DR]: a second part of each key
    k_scales: tl.tensor | None
    v_scales: tl.tensor | None
    rope_scales: tl.tensor | None
    k_stride: tl.tensor
    v_stride: tl.tensor
    rope_stride: tl.tensor
    block_table: tl.tensor | None  # of a paged cache; without it, a key's slot is its position
    key_bias: tl.tensor | None  # for each row of queries, a pointer to its head's bias by position


@triton.jit
def columns(WIDTH: tl.constexpr):
    """Return the column indices of a head, padded to a width that an MMA takes."""
    return tl.arange(0, max(triton.next_power_of_2(WIDTH), 16))[None, :]


@triton.jit
def _load_tile(base, stride, start, is_live, slot, BLOCK_N: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr):
    lane = tl.arange(0, BLOCK_N)[:, None]
    cols = columns(WIDTH)
    mask = cols < WIDTH
    if EDGE:
        mask &= is_live[:, None]
    if slot is None:
        pointers = base + tl.cast(start, tl.int64) * stride + (lane * stride + cols)
    else:
        pointers = base + slot.to(tl.int64)[:, None] * stride + cols
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _scores(query, keys, scales, scale_index, is_live):
    scores = tl.dot(query, tl.trans(keys if scales is None else decode(keys).to(query.dtype)), input_precision="ieee")
    if scales is not None:
        scores *= tl.load(scales + scale_index, is_live, 0.0)[None, :]
    return scores


@triton.jit
def _attend_tile(
    acc,
    row_max,
    row_sum,
    query,
    rope_query,
    cache,
    mask,
    start,
    stop,
    first,
    end,
    scale,
    softcap,
    D: tl.constexpr,
    DV: tl.constexpr,
    DR: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASK: tl.constexpr,
    CAPPED: tl.constexpr,
    EDGE: tl.constexpr,
    PAGE: tl.constexpr,
):
    """Fold the keys [start, start + BLOCK_N) into the online softmax. Unless EDGE, every row sees all of them.

    With blocks of one key, a negative block is no key at all. Sparse attention has those, and only edge tiles.
    """
    position = start + tl.arange(0, BLOCK_N)
    is_live = position < stop
    slot = None
    scale_index = position
    if cache.block_table is not None:  # the slot mapping of a paged cache, whose blocks hold PAGE tokens
        unsigned = position.to(tl.uint32)
        block = tl.load(cache.block_table + unsigned // PAGE, is_live, 0)
        if PAGE == 1:
            is_live &= block >= 0
        slot = (block * PAGE + unsigned % PAGE).to(tl.int32)
        scale_index = slot
    keys = _load_tile(cache.k, cache.k_stride, start, is_live, slot, BLOCK_N, D, EDGE)
    values = keys if cache.v is None else _load_tile(cache.v, cache.v_stride, start, is_live, slot, BLOCK_N, DV, EDGE)
    scores = _scores(query, keys, cache.k_scales, scale_index, is_live)
    if cache.k_rope is not None:
        rope_keys = _load_tile(cache.k_rope, cache.rope_stride, start, is_live, slot, BLOCK_N, DR, EDGE)
        scores += _scores(rope_query, rope_keys, cache.rope_scales, scale_index, is_live)
    if cache.v_scales is not None:
        values = decode(values).to(tl.float32)
        values = (values * tl.load(cache.v_scales + scale_index, is_live, 0.0)[:, None]).to(query.dtype)
    unit = scale * LOG2E
    if CAPPED:  # softcap * tanh(scores * scale / softcap)
        scores = 1.0 - 2.0 / (1.0 + tl.exp2(scores * (2.0 * unit / softcap)))
        unit = softcap * LOG2E
    if EDGE:
        scores *= unit
        visible = (position[None, :] >= first[:, None]) & (position[None, :] < end[:, None])
        if PAGE == 1:
            visible &= is_live[None, :]
        if cache.key_bias is not None:  # which has only edge tiles too
            key_bias = tl.load(cache.key_bias[:, None] + position[None, :], is_live[None, :], 0.0).to(tl.float32)
            visible &= key_bias != NEG_INF
            scores += tl.where(key_bias < -3e37, -3e37, key_bias) * LOG2E
        if MASK == "bool":
            visible &= tl.load(mask[:, None] + tl.minimum(position, stop - 1)[None, :]) != 0
        elif MASK == "add":
            bias = tl.load(mask[:, None] + tl.minimum(position, stop - 1)[None, :]).to(tl.float32)
            visible &= bias != NEG_INF
            scores += tl.where(bias < -2e38, -2e38, bias) * LOG2E
        scores = tl.where(visible, scores, NEG_INF)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        base = tl.where(new_max == NEG_INF, 0.0, new_max)
        weights = tl.exp2(scores - base[:, None])
    else:
        new_max = tl.maximum(row_max, tl.max(scores, 1) * unit)
        base = new_max
        weights = tl.exp2(scores * unit - base[:, None])
    decay = tl.exp2(row_max - base)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return acc, new_max, row_sum * decay + tl.sum(weights, 1)


@triton.jit
def attend_rows(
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
    D: tl.constexpr,
    DV: tl.constexpr,
    DR: tl.constexpr,
    MASK: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    split,
    splits,
    INTERIOR: tl.constexpr,
    PAGE: tl.constexpr,
):
    """Attend each row of `query` to its keys [first, end). Return the results, and the softmax's maxima and sums.

    A program takes only one of the keys' `splits` (split-KV, or flash decoding). With INTERIOR, the tiles that all
    rows see get a loop without masking. The mask itself is read only if it `has_holes` within a row's span.
    """
    low = tl.min(first)
    high = tl.max(end)
    if splits > 1:
        share = tl.cdiv(high - low, splits * BLOCK_N) * BLOCK_N
        low += split * share
        high = tl.minimum(high, low + share)
    acc = tl.zeros((query.shape[0], columns(DV).shape[1]), tl.float32)
    row_max = tl.full((query.shape[0],), NEG_INF, tl.float32)
    row_sum = tl.zeros((query.shape[0],), tl.float32)
    if sinks is not None:  # an attention sink is one more score, with which the first split starts
        row_max = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * LOG2E, row_max)
        row_sum += (row_max != NEG_INF).to(tl.float32)
    if (MASK == "bool" or MASK == "add") and has_holes:
        # This is rare. Narrow tiles keep the mask's addresses from taking the registers of the common loops.
        for start in tl.range(low, high, 16, num_stages=1):
            acc, row_max, row_sum = _attend_tile(
                acc,
                row_max,
                row_sum,
                query,
                rope_query,
                cache,
                mask,
                start,
                high,
                first,
                end,
                scale,
                softcap,
                D,
                DV,
                DR,
                BLOCK_N=16,
                MASK=MASK,
                CAPPED=CAPPED,
                EDGE=True,
                PAGE=PAGE,
            )
    else:  # if these loops went on from that one's sums, ptxas would make each of Hopper's MMAs wait for the last
        first_interior = 0
        interior_tiles = 0
        if INTERIOR:
            first_interior = tl.cdiv(tl.maximum(tl.max(first) - low, 0), BLOCK_N)
            interior_tiles = tl.maximum((tl.minimum(tl.min(end), high) - low) // BLOCK_N - first_interior, 0)
            for tile in range(first_interior, first_interior + interior_tiles):
                acc, row_max, row_sum = _attend_tile(
                    acc,
                    row_max,
                    row_sum,
                    query,
                    rope_query,
                    cache,
                    None,
                    low + tile * BLOCK_N,
                    high,
                    first,
                    end,
                    scale,
                    softcap,
                    D,
                    DV,
                    DR,
                    BLOCK_N,
                    MASK="none",
                    CAPPED=CAPPED,
                    EDGE=False,
                    PAGE=PAGE,
                )
        for tile in tl.range(0, tl.cdiv(high - low, BLOCK_N) - interior_tiles, num_stages=1 if INTERIOR else None):
            start = low + tl.where(tile < first_interior, tile, tile + interior_tiles) * BLOCK_N
            acc, row_max, row_sum = _attend_tile(
                acc,
                row_max,
                row_sum,
                query,
                rope_query,
                cache,
                None,
                start,
                high,
                first,
                end,
                scale,
                softcap,
                D,
                DV,
                DR,
                BLOCK_N,
                MASK="none",
                CAPPED=CAPPED,
                EDGE=True,
                PAGE=PAGE,
            )
    return acc * (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None], row_max, row_sum


@triton.jit
def store_rows(out, partial, softmax, acc, row_max, row_sum, index, valid, DV: tl.constexpr, split, splits):
    """Store results in the rows `index` of `out`. A split stores them in fp32, for `combine_splits_kernel`."""
    cols = columns(DV)
    if partial is None:  # noqa: SIM114 (only this condition is known when the kernel is compiled)
        tl.store(out + index[:, None] * DV + cols, acc, valid[:, None] & (cols < DV))
    elif splits == 1:
        tl.store(out + index[:, None] * DV + cols, acc, valid[:, None] & (cols < DV))
    else:
        part = index * splits + split
        tl.store(partial + part[:, None] * DV + cols, acc, valid[:, None] & (cols < DV))
        tl.store(softmax + part * 2, row_max, valid)
        tl.store(softmax + part * 2 + 1, row_sum, valid)


@triton.jit
def count_live_splits(query_start_loc, total_splits, MOST: tl.constexpr):
    """Share `total_splits` among the decodes of a step with prefills. Only the GPU knows how many there are."""
    decodes = tl.load(query_start_loc + 1).to(tl.int32)
    return tl.minimum(tl.maximum(total_splits // tl.maximum(decodes, 1), 1), MOST)
