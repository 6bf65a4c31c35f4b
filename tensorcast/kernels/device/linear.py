"""Linear layers for few tokens, where reading the weights is the whole cost.

Both kernels take up to three weights [N, K] with their scales, biases and outputs; unused slots repeat the first.
When GATED, slots 0 and 1 are the gate and up weights of one output. Sums are fp32, and a weight's scale, a token's
scale and the norm's 1/rms all multiply the sum rather than its terms. Then
y = r(r(act r(sum + bias)) r(up)) + residual.
"""

import triton
import triton.language as tl

from tensorcast.kernels.device.common import activate, await_inputs, decode, rounded


@triton.jit
def _locate(block, n0, n1, n2, BLOCK_N: tl.constexpr, SLOTS: tl.constexpr):
    """The slot that a block of output channels belongs to, its channels there, and that slot's width."""
    slot = 0
    width = n0
    if SLOTS > 1:
        end0 = tl.cdiv(n0, BLOCK_N)
        end1 = end0 + tl.cdiv(n1, BLOCK_N)
        slot = (block >= end0).to(tl.int32) + (block >= end1).to(tl.int32)
        block -= _pick(slot, 0, end0, end1)
        width = _pick(slot, n0, n1, n2)
    return slot, block * BLOCK_N + tl.arange(0, BLOCK_N), width


@triton.jit
def _pick(slot, first, second, third):
    return tl.where(slot == 0, first, tl.where(slot == 1, second, third))


@triton.jit
def _affine(total, slot, channels, live, s0, s1, s2, b0, b1, b2):
    if s0 is not None:
        total *= tl.load(_pick(slot, s0, s1, s2) + channels, live, 0.0)
    if b0 is not None:
        total += tl.load(_pick(slot, b0, b1, b2) + channels, live, 0.0).to(tl.float32)
    return total


@triton.jit
def _finish(
    total, up, slot, channels, width, token, token_live, s0, s1, s2, b0, b1, b2, o0, o1, o2, residual,
    ACT: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = o0.dtype.element_ty
    y = _affine(total, slot, channels, channels < width, s0, s1, s2, b0, b1, b2)
    y = rounded(activate(rounded(y, dtype), ACT, dtype), dtype)
    if GATED:
        y = rounded(y * rounded(_affine(up, 1, channels, channels < width, s0, s1, s2, b0, b1, b2), dtype), dtype)
    offsets = token * width + channels
    live = (channels < width) & token_live
    if residual is not None:
        y += tl.load(residual + offsets, live, 0.0).to(tl.float32)
    tl.store(_pick(slot, o0, o1, o2) + offsets, y, live)


@triton.jit
def _stream(pointers, live):
    """Weights are read once, so they should not push activations and the KV cache out of L2."""
    return tl.load(pointers, live, 0.0, eviction_policy="evict_first")


@triton.jit
def gemv_kernel(
    x, x_scale, w0, w1, w2, s0, s1, s2, b0, b1, b2, o0, o1, o2, n0, n1, n2, w_stride, residual,
    norm_weight, norm_bias, eps, offset,
    K: tl.constexpr, SLOTS: tl.constexpr, NORM: tl.constexpr, ACT: tl.constexpr, GATED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, RUN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One token. Each step loads the next weights before it uses the last, and the first load precedes the wait."""
    slot, channels, width = _locate(tl.program_id(0), n0, n1, n2, BLOCK_N, SLOTS)
    # Threads that hold equal runs of x and of the weights exchange nothing inside the loop.
    cols = tl.max_contiguous(tl.arange(0, BLOCK_K), RUN)[None, :]
    rows = tl.minimum(channels, width - 1).to(tl.int64)[:, None] * w_stride
    weights = _pick(slot, w0, w1, w2) + rows + cols
    w = _stream(weights, cols < K)
    u = w
    if GATED:
        u = _stream(w1 + rows + cols, cols < K)
    await_inputs(PDL)

    mean = 0.0
    inverse = 1.0
    if NORM == "layer":
        whole = tl.arange(0, triton.next_power_of_2(K))
        values = tl.load(x + whole, whole < K, 0.0).to(tl.float32)
        mean = tl.sum(values) / K
        values = tl.where(whole < K, values - mean, 0.0)
        inverse = tl.rsqrt(tl.sum(values * values) / K + eps)

    total = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for start in tl.range(0, K, BLOCK_K, loop_unroll_factor=min(triton.cdiv(K, BLOCK_K), 4)):
        k = start + cols
        next_w = _stream(weights + start + BLOCK_K, k + BLOCK_K < K)
        next_u = next_w
        if GATED:
            next_u = _stream(w1 + rows + k + BLOCK_K, k + BLOCK_K < K)
        value = decode(tl.load(x + k, k < K, 0.0)).to(tl.float32)
        if NORM == "rms":
            squares += value * value
        elif NORM == "layer":
            value = (value - mean) * inverse
        if norm_weight is not None:
            value *= tl.load(norm_weight + k, k < K, 0.0).to(tl.float32) + offset
        if norm_bias is not None:
            value += tl.load(norm_bias + k, k < K, 0.0).to(tl.float32)
        total += decode(w).to(tl.float32) * value
        if GATED:
            up += decode(u).to(tl.float32) * value
        w, u = next_w, next_u

    factor = 1.0
    if NORM == "rms":
        factor = tl.rsqrt(tl.sum(squares, 1) / K + eps)
    if x_scale is not None:
        factor *= tl.load(x_scale)
    _finish(
        tl.sum(total, 1) * factor, tl.sum(up, 1) * factor, slot, channels, width, 0, True,
        s0, s1, s2, b0, b1, b2, o0, o1, o2, residual, ACT, GATED,
    )  # fmt: skip


@triton.jit
def _multiply(w, value, total):
    if w.dtype == tl.float8e4nv and value.dtype == tl.float8e4nv:
        total += tl.dot(w, value)  # Hopper sums FP8 products imprecisely, so it never carries the running total
    else:
        value = decode(value)
        total = tl.dot(decode(w).to(value.dtype), value, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["tokens"])
def small_gemm_kernel(
    x, x_scale, w0, w1, w2, s0, s1, s2, b0, b1, b2, o0, o1, o2, n0, n1, n2, w_stride, residual,
    norm_weight, eps, offset, partial, tokens, x_stride,
    K: tl.constexpr, SLOTS: tl.constexpr, NORM: tl.constexpr, ACT: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Up to BLOCK_M tokens. The weights are the left operand, so that they fill the matrix unit's rows.

    With SPLITS > 1, programs share K and leave fp32 sums in `partial` for `reduce_kernel`; the norm must then be off.
    """
    slot, channels, width = _locate(tl.program_id(0), n0, n1, n2, BLOCK_N, SLOTS)
    token = tl.arange(0, BLOCK_M)[None, :]
    live = token < tokens
    rows = tl.minimum(channels, width - 1).to(tl.int64)[:, None] * w_stride
    weights = _pick(slot, w0, w1, w2) + rows
    steps: tl.constexpr = triton.cdiv(K, BLOCK_K * SPLITS)
    first = tl.program_id(1) * (steps * BLOCK_K)
    await_inputs(PDL)

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    squares = tl.zeros((BLOCK_K, BLOCK_M), tl.float32)
    for step in range(steps):
        k = first + step * BLOCK_K + tl.arange(0, BLOCK_K)
        value = tl.load(x + token.to(tl.int64) * x_stride + k[:, None], live & (k[:, None] < K), 0.0)
        if NORM == "rms":
            wide = value.to(tl.float32)
            squares += wide * wide
            if norm_weight is not None:
                gain = tl.load(norm_weight + k, k < K, 0.0).to(tl.float32) + offset
                value = (wide * gain[:, None]).to(value.dtype)
        total = _multiply(_stream(weights + k[None, :], k[None, :] < K), value, total)
        if GATED:
            up = _multiply(_stream(w1 + rows + k[None, :], k[None, :] < K), value, up)

    if NORM == "rms":
        factor = tl.rsqrt(tl.sum(squares, 0, keep_dims=True) / K + eps)
        total, up = total * factor, up * factor
    if x_scale is not None:
        factor = tl.load(x_scale + token, live, 0.0)
        total, up = total * factor, up * factor
    if SPLITS == 1:
        _finish(
            total, up, slot, channels[:, None], width, token, live,
            s0, s1, s2, b0, b1, b2, o0, o1, o2, residual, ACT, GATED,
        )  # fmt: skip
    else:
        tiles = _partial_tile(partial, tl.program_id(1), BLOCK_M, BLOCK_N, SPLITS, GATED)
        tl.store(tiles, total, live)
        if GATED:
            tl.store(tiles + BLOCK_M * BLOCK_N, up, live)


@triton.jit
def _partial_tile(
    partial, split, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, GATED: tl.constexpr
):
    """`partial` is [blocks, SPLITS, 1 + GATED, BLOCK_M, BLOCK_N]."""
    start = (tl.program_id(0).to(tl.int64) * SPLITS + split) * ((2 if GATED else 1) * BLOCK_M * BLOCK_N)
    return partial + start + tl.arange(0, BLOCK_M)[None, :] * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def reduce_kernel(
    partial, s0, s1, s2, b0, b1, b2, o0, o1, o2, n0, n1, n2, residual, tokens,
    SLOTS: tl.constexpr, ACT: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Adds `small_gemm_kernel`'s partial sums in a fixed order, so that results repeat, and finishes them."""
    slot, channels, width = _locate(tl.program_id(0), n0, n1, n2, BLOCK_N, SLOTS)
    token = tl.arange(0, BLOCK_M)[None, :]
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    await_inputs(PDL)
    for split in tl.static_range(SPLITS):
        tiles = _partial_tile(partial, split, BLOCK_M, BLOCK_N, SPLITS, GATED)
        total += tl.load(tiles, token < tokens, 0.0)
        if GATED:
            up += tl.load(tiles + BLOCK_M * BLOCK_N, token < tokens, 0.0)
    _finish(
        total, up, slot, channels[:, None], width, token, token < tokens,
        s0, s1, s2, b0, b1, b2, o0, o1, o2, residual, ACT, GATED,
    )  # fmt: skip
