"""What lies between attention's projections and attention: QK norm, RoPE, and the write to the KV cache."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.codes import divide_exactly, encode, symmetric_scale
from tensorcast.kernels.triton.common import apply_gain, await_inputs, prefetch_row, rounded


@triton.jit
def _norm_and_rotate(
    x,
    valid,
    cos,
    sin,
    weight,
    eps,
    offset,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROTARY: tl.constexpr,
    TABLE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORM: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
):
    """Return r(r(h * cos) + r(rotate(h) * sin)) with h = r(RMSNorm(x)), for the heads at the pointers x [heads, 1].

    Only the first ROTARY columns turn. cos and sin have TABLE columns, and repeat if that is fewer.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    cols = tl.arange(0, BLOCK_D)[None, :]
    source = cols
    if INTERLEAVED and TABLE < ROTARY:  # neighbouring columns are paired, and the result has them as two halves
        source = tl.where(cols < ROTARY, cols % TABLE * 2 + cols // TABLE, cols)
        partner = source ^ 1
        negated = cols < TABLE
    elif INTERLEAVED:
        partner = cols ^ 1
        negated = cols % 2 == 0
    else:
        partner = (cols + ROTARY // 2) % ROTARY
        negated = cols < ROTARY // 2
    turns = cols < ROTARY
    own = tl.load(x + source, valid & (cols < D), 0.0).to(tl.float32)
    other = tl.load(x + partner, valid & turns, 0.0).to(tl.float32)
    cosine = tl.load(cos + cols % TABLE, valid & turns, 0.0).to(tl.float32)
    sine = tl.load(sin + cols % TABLE, valid & turns, 0.0).to(tl.float32)
    if NORM == "rms":
        inverse_rms = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / D + eps)
        own *= inverse_rms
        other *= inverse_rms
        if weight is not None:  # loaded for each head; a single row would get its own layout, and force a conversion
            own = apply_gain(own, tl.load(weight + source, valid & (cols < D), 0.0), offset, ROUND_FIRST, dtype)
            other = apply_gain(other, tl.load(weight + partner, valid & turns, 0.0), offset, ROUND_FIRST, dtype)
        own = rounded(own, dtype)
        other = rounded(other, dtype)
    result = rounded(own * cosine, dtype) + rounded(tl.where(negated, -other, other) * sine, dtype)
    return tl.where(turns, result, own).to(dtype)


@triton.jit
def _quantize_heads(heads, scales, valid, dtype: tl.constexpr):
    """Store each head's scale and return its codes, as `ops.cache.cache_write` does."""
    heads = heads.to(tl.float32)
    scale = symmetric_scale(tl.max(tl.abs(heads), 1, keep_dims=True), 1.0, "int8" if dtype == tl.int8 else "fp8", False)
    tl.store(scales, scale, valid)
    return encode(divide_exactly(heads, scale), dtype)


@triton.jit
def _find_slot(positions, t, capacity, CONSECUTIVE: tl.constexpr):
    """Return a token's slot, and whether the cache has it."""
    slot = tl.load(positions) + t if CONSECUTIVE else tl.load(positions + t)
    in_cache = (slot >= 0) & (slot < capacity)
    tl.device_assert(in_cache, "the KV cache is full")
    return slot, in_cache


@triton.jit(do_not_specialize=["tokens", "capacity"])
def rope_kernel(
    q,
    k,
    v,
    cos,
    sin,
    q_weight,
    k_weight,
    q_out,
    k_out,
    v_out,
    positions,
    k_scales,
    v_scales,
    q_b,
    q_h,
    q_t,
    k_b,
    k_h,
    k_t,
    v_b,
    v_h,
    v_t,
    table_b,
    table_h,
    table_t,
    k_out_b,
    k_out_h,
    k_out_t,
    v_out_b,
    v_out_h,
    v_out_t,
    q_heads,
    k_heads,
    tokens,
    capacity,
    eps,
    offset,
    D: tl.constexpr,
    DV: tl.constexpr,
    ROTARY: tl.constexpr,
    TABLE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORM: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
    HEADS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Apply `_norm_and_rotate` to q and optionally k, both [B, heads, T, D]. A program takes HEADS heads of one token.

    With `positions` (the slot mapping), k_out and v_out are a KV cache of `capacity` slots, into which k and v go. If
    CONSECUTIVE, it holds only the first token's slot. With scales, the cache is quantized for each token and head.
    With VALUE_NORM, the cache gets r(RMSNorm(v)), without a weight.
    """
    BLOCK_D: tl.constexpr = triton.next_power_of_2(D)
    q_blocks = tl.cdiv(q_heads, HEADS)
    blocks = q_blocks + tl.cdiv(k_heads, HEADS)
    block = tl.program_id(0) % blocks
    b = (tl.program_id(0) // blocks // tokens).to(tl.int64)
    t = (tl.program_id(0) // blocks % tokens).to(tl.int64)
    head = (tl.where(block < q_blocks, block, block - q_blocks) * HEADS + tl.arange(0, HEADS)[:, None]).to(tl.int64)
    table = b * table_b + head * table_h + t * table_t
    cols = tl.arange(0, BLOCK_D)[None, :]
    if PDL and tl.program_id(0) == 0:
        prefetch_row(q_weight, D)
        prefetch_row(k_weight, D)
        prefetch_row(positions, 1)
    await_inputs(PDL)
    if block < q_blocks:
        queries = _norm_and_rotate(
            q + b * q_b + head * q_h + t * q_t,
            head < q_heads,
            cos + table,
            sin + table,
            q_weight,
            eps,
            offset,
            D,
            BLOCK_D,
            ROTARY,
            TABLE,
            INTERLEAVED,
            NORM,
            ROUND_FIRST,
        )
        tl.store(q_out + ((b * q_heads + head) * tokens + t) * D + cols, queries, (head < q_heads) & (cols < D))
    elif k is not None:
        valid = head < k_heads
        keys = _norm_and_rotate(
            k + b * k_b + head * k_h + t * k_t,
            valid,
            cos + table,
            sin + table,
            k_weight,
            eps,
            offset,
            D,
            BLOCK_D,
            ROTARY,
            TABLE,
            INTERLEAVED,
            NORM,
            ROUND_FIRST,
        )
        slot = t
        if positions is not None:
            v_cols = tl.arange(0, triton.next_power_of_2(DV))[None, :]
            values = tl.load(v + b * v_b + head * v_h + t * v_t + v_cols, valid & (v_cols < DV), 0.0)
            if VALUE_NORM:
                wide = values.to(tl.float32)
                values = (wide * tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / DV + eps)).to(v.dtype.element_ty)
            slot, in_cache = _find_slot(positions, t, capacity, CONSECUTIVE)
            valid = head < tl.where(in_cache, k_heads, 0)
            if k_scales is not None:
                index = (b * k_heads + head) * capacity + slot
                keys = _quantize_heads(keys, k_scales + index, valid, k_out.dtype.element_ty)
                values = _quantize_heads(values, v_scales + index, valid, v_out.dtype.element_ty)
            tl.store(v_out + b * v_out_b + head * v_out_h + slot * v_out_t + v_cols, values, valid & (v_cols < DV))
        tl.store(k_out + b * k_out_b + head * k_out_h + slot * k_out_t + cols, keys, valid & (cols < D))


@triton.jit
def _write_heads(x, cache, scales, index, valid, D: tl.constexpr):
    """Copy the heads at the pointers x [heads, 1] to those of `cache`. Their scales, if any, go to `index`."""
    cols = tl.arange(0, triton.next_power_of_2(D))[None, :]
    heads = tl.load(x + cols, valid & (cols < D), 0.0)
    if scales is not None:
        heads = _quantize_heads(heads, scales + index, valid, cache.dtype.element_ty)
    tl.store(cache + cols, heads, valid & (cols < D))


@triton.jit(do_not_specialize=["tokens", "capacity"])
def kv_write_kernel(
    k,
    v,
    k_cache,
    v_cache,
    positions,
    k_scales,
    v_scales,
    k_b,
    k_h,
    k_t,
    v_b,
    v_h,
    v_t,
    k_cache_b,
    k_cache_h,
    k_cache_t,
    v_cache_b,
    v_cache_h,
    v_cache_t,
    heads,
    tokens,
    capacity,
    D: tl.constexpr,
    DV: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
    HEADS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Write k and v into a KV cache as `rope_kernel` does, but unchanged."""
    blocks = tl.cdiv(heads, HEADS)
    b = (tl.program_id(0) // blocks // tokens).to(tl.int64)
    t = (tl.program_id(0) // blocks % tokens).to(tl.int64)
    head = (tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS)[:, None]).to(tl.int64)
    await_inputs(PDL)
    slot, in_cache = _find_slot(positions, t, capacity, CONSECUTIVE)
    valid = head < tl.where(in_cache, heads, 0)
    index = (b * heads + head) * capacity + slot
    k += b * k_b + head * k_h + t * k_t
    v += b * v_b + head * v_h + t * v_t
    k_cache += b * k_cache_b + head * k_cache_h + slot * k_cache_t
    v_cache += b * v_cache_b + head * v_cache_h + slot * v_cache_t
    _write_heads(k, k_cache, k_scales, index, valid, D)
    _write_heads(v, v_cache, v_scales, index, valid, DV)
