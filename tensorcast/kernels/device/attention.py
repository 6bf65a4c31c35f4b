"""Flash attention that reads only the keys its mask leaves live. Scores are kept in units of log 2."""

import triton
import triton.language as tl

from tensorcast.kernels.device.codes import decode
from tensorcast.kernels.device.common import LOG2E, await_inputs

NEG_INF = tl.constexpr(float("-inf"))


@triton.jit(do_not_specialize=["heads", "tokens"])
def spans_kernel(
    mask, spans, mask_b, mask_h, mask_t, heads, tokens, keys, DEAD: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """`ops.mask_spans` of one row a program. An additive entry is dead at DEAD and below; None means boolean."""
    row = tl.program_id(0).to(tl.int64)
    mask += row // (heads * tokens) * mask_b + row // tokens % heads * mask_h + row % tokens * mask_t
    firsts = tl.zeros((BLOCK,), tl.int32) + keys
    ends = tl.zeros((BLOCK,), tl.int32)
    counts = tl.zeros((BLOCK,), tl.int32)
    await_inputs(PDL)
    for start in range(0, keys, BLOCK):
        key = start + tl.arange(0, BLOCK)
        value = tl.load(mask + key, key < keys, 0)
        if DEAD is None:
            live = value != 0
            plain = live
        else:
            live = (key < keys) & ~(value.to(tl.float32) <= DEAD)
            plain = (key < keys) & (value == 0)
        firsts = tl.minimum(firsts, tl.where(live, key, keys))
        ends = tl.where(live, key + 1, ends)
        counts += plain.to(tl.int32)
    end = tl.max(ends)
    first = tl.where(end > 0, tl.min(firsts), 0)
    if DEAD is not None:
        end = tl.where(end > 0, end, keys)
    tl.store(spans + row * 3, first)
    tl.store(spans + row * 3 + 1, end)
    tl.store(spans + row * 3 + 2, (tl.sum(counts) != end - first).to(tl.int32))


@triton.jit
def _columns(WIDTH: tl.constexpr):
    return tl.arange(0, max(triton.next_power_of_2(WIDTH), 16))[None, :]


@triton.jit
def _tile(base, stride, start, stop, BLOCK_N: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr):
    lane, cols = tl.arange(0, BLOCK_N)[:, None], _columns(WIDTH)
    live = cols < WIDTH
    if EDGE:
        live &= start + lane < stop
    return tl.load(base + tl.cast(start, tl.int64) * stride + (lane * stride + cols), live, 0.0)


@triton.jit
def _scores(query, keys, scales, key, stop):
    scores = tl.dot(query, tl.trans(keys if scales is None else decode(keys).to(query.dtype)), input_precision="ieee")
    if scales is not None:
        scores *= tl.load(scales + key, key < stop, 0.0)[None, :]
    return scores


@triton.jit
def _step(
    acc, peak, total, query, rope_query, k, v, r, k_scales, v_scales, r_scales, k_s, v_s, r_s, mask, start, stop, first,
    end, scale, softcap, D: tl.constexpr, DV: tl.constexpr, DR: tl.constexpr, BLOCK_N: tl.constexpr, MASK: tl.constexpr,
    CAPPED: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """Fold keys [start, start + BLOCK_N) into the running softmax. Unless EDGE, every row sees all of them."""
    key = start + tl.arange(0, BLOCK_N)
    keys = _tile(k, k_s, start, stop, BLOCK_N, D, EDGE)
    values = keys if v is None else _tile(v, v_s, start, stop, BLOCK_N, DV, EDGE)
    scores = _scores(query, keys, k_scales, key, stop)
    if r is not None:
        scores += _scores(rope_query, _tile(r, r_s, start, stop, BLOCK_N, DR, EDGE), r_scales, key, stop)
    if v_scales is not None:
        values = (decode(values).to(tl.float32) * tl.load(v_scales + key, key < stop, 0.0)[:, None]).to(query.dtype)
    unit = scale * LOG2E
    if CAPPED:
        scores = 1.0 - 2.0 / (1.0 + tl.exp2(scores * (2.0 * unit / softcap)))
        unit = softcap * LOG2E
    if EDGE:
        scores *= unit
        seen = (key[None, :] >= first[:, None]) & (key[None, :] < end[:, None])
        if MASK == "bool":
            seen &= tl.load(mask[:, None] + tl.minimum(key, stop - 1)[None, :]) != 0
        elif MASK == "add":
            bias = tl.load(mask[:, None] + tl.minimum(key, stop - 1)[None, :]).to(tl.float32)
            seen &= bias != NEG_INF
            scores += tl.where(bias < -2e38, -2e38, bias) * LOG2E
        scores = tl.where(seen, scores, NEG_INF)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(new_peak == NEG_INF, 0.0, new_peak)
        weights = tl.exp2(scores - base[:, None])
    else:
        new_peak = tl.maximum(peak, tl.max(scores, 1) * unit)
        base = new_peak
        weights = tl.exp2(scores * unit - base[:, None])
    decay = tl.exp2(peak - base)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return acc, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["tokens", "keys", "pairs", "spans_b", "spans_h", "spans_t"])
def attention_kernel(
    q, k, v, p, r, k_scales, v_scales, r_scales, sinks, mask, spans, out, partial, softmax,
    q_b, q_h, q_t, k_b, k_h, k_s, v_b, v_h, v_s, p_b, p_h, p_t, r_b, r_h, r_s,
    mask_b, mask_h, mask_t, spans_b, spans_h, spans_t, tokens, keys, pairs, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, DR: tl.constexpr,
    MASK: tl.constexpr, CAPPED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, INTERIOR: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """softmax(q k^T scale + mask) v into out [B, T, H, DV]. Softmax is fp32, and its weights are rounded before v.

    A program's rows are (token, head of the group) pairs of one KV head, so each key is read once for the group.
    With SPLITS > 1, programs share the live keys and leave fp32 results for `combine_kernel`. With INTERIOR, the keys
    that all rows see get a loop of their own, free of masks. `pairs` is batch * KV_HEADS.

    Queries and keys go on with p and r [B, ., ., DR], if those are given. Without v, the keys are the values.
    """
    # Eight KV heads at a time stay in L2. Among them the last tokens go first, as they have the most keys.
    blocks = tl.cdiv(tokens * GROUP, BLOCK_M)
    band, within = tl.program_id(0) // (8 * blocks), tl.program_id(0) % (8 * blocks)
    members = tl.minimum(pairs - band * 8, 8)
    pair = (band * 8 + within % members).to(tl.int64)
    row = (blocks - 1 - within // members) * BLOCK_M + tl.arange(0, BLOCK_M)
    real = row < tokens * GROUP
    row = tl.minimum(row, tokens * GROUP - 1)
    b, kv_head = pair // KV_HEADS, pair % KV_HEADS
    t, head = (row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
    k += b * k_b + kv_head * k_h
    if v is not None:
        v += b * v_b + kv_head * v_h
    if r is not None:
        r += b * r_b + kv_head * r_h
    if r_scales is not None:
        r_scales += pair * keys
    if k_scales is not None:
        k_scales += pair * keys
        v_scales += pair * keys
    q_cols, v_cols = _columns(D), _columns(DV)
    await_inputs(PDL)

    first = tl.zeros((BLOCK_M,), tl.int32)
    end = first + keys
    holes = False
    if MASK == "causal":
        end = tl.minimum(row // GROUP + 1, keys)
    elif MASK != "none":
        spans += b * spans_b + head * spans_h + t * spans_t
        first, end, holes = tl.load(spans), tl.load(spans + 1), tl.max(tl.load(spans + 2)) != 0
        mask += b * mask_b + head * mask_h + t * mask_t
    query = tl.load(q + (b * q_b + head * q_h + t * q_t)[:, None] + q_cols, q_cols < D, 0.0)
    rope_query = None
    if p is not None:
        rope_query = tl.load(p + (b * p_b + head * p_h + t * p_t)[:, None] + _columns(DR), _columns(DR) < DR, 0.0)
    low, high = tl.min(first), tl.max(end)
    if SPLITS > 1:
        share = tl.cdiv(high - low, SPLITS * BLOCK_N) * BLOCK_N
        low += tl.program_id(1) * share
        high = tl.minimum(high, low + share)

    acc = tl.zeros((BLOCK_M, v_cols.shape[1]), tl.float32)
    peak = tl.full((BLOCK_M,), NEG_INF, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:  # the first split starts with that one score
        peak = tl.where(tl.program_id(1) == 0, tl.load(sinks + head).to(tl.float32) * LOG2E, peak)
        total += (peak != NEG_INF).to(tl.float32)
    if (MASK == "bool" or MASK == "add") and holes:
        # Rare, and narrow tiles keep the mask's addresses from costing the common loops their registers.
        for start in tl.range(low, high, 16, num_stages=1):
            acc, peak, total = _step(
                acc, peak, total, query, rope_query, k, v, r, k_scales, v_scales, r_scales, k_s, v_s, r_s, mask, start,
                high, first, end, scale, softcap, D, DV, DR, 16, MASK, CAPPED, True,
            )  # fmt: skip
        high = low
    skip_from, skipped = 0, 0
    if INTERIOR:
        skip_from = tl.cdiv(tl.maximum(tl.max(first) - low, 0), BLOCK_N)
        skipped = tl.maximum((tl.minimum(tl.min(end), high) - low) // BLOCK_N - skip_from, 0)
        for tile in range(skip_from, skip_from + skipped):
            acc, peak, total = _step(
                acc, peak, total, query, rope_query, k, v, r, k_scales, v_scales, r_scales, k_s, v_s, r_s, None,
                low + tile * BLOCK_N, high, first, end, scale, softcap, D, DV, DR, BLOCK_N, "none", CAPPED, False,
            )  # fmt: skip
    for tile in tl.range(0, tl.cdiv(high - low, BLOCK_N) - skipped, num_stages=1 if INTERIOR else None):
        start = low + tl.where(tile < skip_from, tile, tile + skipped) * BLOCK_N
        acc, peak, total = _step(
            acc, peak, total, query, rope_query, k, v, r, k_scales, v_scales, r_scales, k_s, v_s, r_s, None, start,
            high, first, end, scale, softcap, D, DV, DR, BLOCK_N, "none", CAPPED, True,
        )  # fmt: skip

    acc *= (1.0 / tl.where(total == 0, 1.0, total))[:, None]
    index = (b * tokens + t) * (KV_HEADS * GROUP) + head
    if SPLITS == 1:
        tl.store(out + index[:, None] * DV + v_cols, acc, real[:, None] & (v_cols < DV))
    else:
        index = index * SPLITS + tl.program_id(1)
        tl.store(partial + index[:, None] * DV + v_cols, acc, real[:, None] & (v_cols < DV))
        tl.store(softmax + index * 2, peak, real)
        tl.store(softmax + index * 2 + 1, total, real)


@triton.jit
def combine_kernel(partial, softmax, out, DV: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr):
    """Weighs the splits' results [rows, SPLITS, DV] by their softmax (peak, total) pairs [rows, SPLITS, 2]."""
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
    cols = tl.arange(0, triton.next_power_of_2(DV))[None, :]
    index = row * SPLITS + split
    await_inputs(PDL)
    peaks = tl.load(softmax + index * 2, split < SPLITS, NEG_INF)
    totals = tl.load(softmax + index * 2 + 1, split < SPLITS, 0.0)
    values = tl.load(partial + index * DV + cols, (split < SPLITS) & (cols < DV), 0.0)
    peak = tl.max(peaks)
    weights = tl.exp2(peaks - tl.where(peak == NEG_INF, 0.0, peak)) * totals
    total = tl.sum(weights)
    result = tl.sum(values * weights, 0, keep_dims=True) / tl.where(total == 0, 1.0, total)
    tl.store(out + row * DV + cols, result, cols < DV)
