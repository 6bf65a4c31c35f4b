"""The GEMV that runs a linear for one token, which is the whole cost of a decode step at batch size 1."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.codes import column_of, decode_to_fp32, has_global_scale, input_lift, product_unit
from tensorcast.kernels.triton.common import await_inputs, prefetch, prefetch_row
from tensorcast.kernels.triton.epilogue import apply_epilogue, locate_channels, select
from tensorcast.kernels.triton.gemv_int4_mma import accumulate_mma, load_mma_inputs
from tensorcast.kernels.triton.gemv_mainloop import (
    accumulate,
    accumulate_dp4a,
    load_per_vector,
    load_step,
    vector_groups,
)


@triton.jit
def gemv_kernel(
    x,
    x_scale,
    w0,
    w1,
    w2,
    w3,
    g0,
    g1,
    g2,
    g3,
    z0,
    z1,
    z2,
    z3,
    s0,
    s1,
    s2,
    s3,
    b0,
    b1,
    b2,
    b3,
    o0,
    o1,
    o2,
    o3,
    n0,
    n1,
    n2,
    n3,
    w_stride,
    residual,
    norm_weight,
    norm_bias,
    eps,
    offset,
    K: tl.constexpr,
    WORDS: tl.constexpr,
    QDTYPE: tl.constexpr,
    PLANE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    X_GROUP: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    NORM: tl.constexpr,
    ACT: tl.constexpr,
    GATED: tl.constexpr,
    INT4_MMA: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute epilogue(w @ norm(x)) for one token x [K]. `epilogue` describes the arguments and the rounding points.

    A program takes BLOCK_N channels. It loads the next BLOCK words of their rows before it uses the current ones, and
    its first load overlaps the previous kernel. The normalized input is not rounded, except once with INT4_MMA:
    RMSNorm's 1/rms multiplies the finished sum. A quantized x has one scale, or one for each X_GROUP columns. If x is
    int32, it and the weights hold four INT8 codes an element.
    """
    projection, channels, width = locate_channels(tl.program_id(0), n0, n1, n2, n3, BLOCK_N, PROJECTIONS)
    rows = tl.minimum(channels, width - 1)[:, None]
    scale_row = (tl.min(rows, 0, keep_dims=True) if ROWS % BLOCK_N == 0 else rows) // ROWS * triton.cdiv(K, GROUP)
    row_offsets = rows.to(tl.int64) * w_stride
    weights = select(projection, (w0, w1, w2, w3)) + row_offsets
    if g0 is not None:
        g0 = select(projection, (g0, g1, g2, g3))
    if z0 is not None:
        z0 = select(projection, (z0, z1, z2, z3))
    step = load_step(weights, g0, z0, scale_row, 0, K, WORDS, BLOCK, BLOCK, PLANE, GROUP)
    up_step = step
    if GATED:
        up_step = load_step(w1 + row_offsets, g1, z1, scale_row, 0, K, WORDS, BLOCK, BLOCK, PLANE, GROUP)
    if PDL:
        if tl.program_id(0) == 0:
            prefetch_row(norm_weight, K)
        if s0 is not None:
            prefetch(select(projection, (s0, s1, s2, s3)) + tl.min(channels))
    await_inputs(PDL)

    addend = None
    if residual is not None:  # loaded early: all programs may end at once, and then nothing would hide its latency
        addend = tl.load(residual + channels, channels < width, 0.0)
    LIFT: tl.constexpr = input_lift(QDTYPE)
    mean = 0.0
    inverse_std = 1.0
    if NORM == "layer":
        cols = tl.arange(0, triton.next_power_of_2(K))
        centred = tl.load(x + cols, cols < K, 0.0).to(tl.float32)
        mean = tl.sum(centred) / K
        centred = tl.where(cols < K, centred - mean, 0.0)
        inverse_std = tl.rsqrt(tl.sum(centred * centred) / K + eps)

    total = tl.zeros((BLOCK_N, BLOCK // 8), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK // 8), tl.float32)
    squares = tl.zeros((1, BLOCK // 8), tl.float32)
    for start in tl.range(0, WORDS, BLOCK, loop_unroll_factor=min(triton.cdiv(WORDS, BLOCK), 4)):
        next_step = step
        next_up_step = up_step
        if WORDS > BLOCK:
            next_step = load_step(weights, g0, z0, scale_row, start + BLOCK, K, WORDS, BLOCK, BLOCK, PLANE, GROUP)
            if GATED:
                next_up_step = load_step(
                    w1 + row_offsets, g1, z1, scale_row, start + BLOCK, K, WORDS, BLOCK, BLOCK, PLANE, GROUP
                )
        if x.dtype.element_ty == tl.int32:
            index = start // 4 + tl.max_contiguous(tl.arange(0, BLOCK // 4), 2)[None, :]
            x_codes = tl.load(x + index, index < K // 4, 0)
            total = accumulate_dp4a(total, step[0], x_codes)
            if GATED:
                up = accumulate_dp4a(up, up_step[0], x_codes)
        elif INT4_MMA:
            pairs, pair_sums, pair_squares = load_mma_inputs(x, norm_weight, offset, start, K, BLOCK, PLANE)
            squares += pair_squares
            total = accumulate_mma(total, step, pairs, pair_sums)
            if GATED:
                up = accumulate_mma(up, up_step, pairs, pair_sums)
        else:
            inputs = ()
            input_sums = ()
            for plane in tl.static_range(4 if PLANE else 1):
                lane = tl.arange(0, BLOCK) if PLANE else tl.max_contiguous(tl.arange(0, BLOCK), 8)
                k = column_of(start + lane, plane, PLANE)[None, :]
                value = decode_to_fp32(tl.load(x + k, k < K, 0.0), PLANE)
                if NORM == "rms":
                    squares += tl.sum(tl.reshape(value * value, (1, BLOCK // 8, 8)), 2)
                elif NORM == "layer":
                    value = (value - mean) * inverse_std
                if norm_weight is not None:
                    value *= decode_to_fp32(tl.load(norm_weight + k, k < K, 0.0), PLANE) * LIFT + offset * LIFT
                else:
                    value *= LIFT
                if norm_bias is not None:
                    value += tl.load(norm_bias + k, k < K, 0.0).to(tl.float32) * LIFT
                value = tl.reshape(value, (1, BLOCK // 8, 8))
                if X_GROUP:
                    group = vector_groups(start, plane, K, BLOCK, BLOCK, PLANE, X_GROUP)
                    value *= load_per_vector(x_scale, group)[:, :, None]
                input_sums += (tl.sum(value, 2) * (1 / LIFT),)
                inputs += (value,)
            total = accumulate(total, step, inputs, input_sums, QDTYPE)
            if GATED:
                up = accumulate(up, up_step, inputs, input_sums, QDTYPE)
        step = next_step
        up_step = next_up_step

    factor = 1.0
    if NORM == "rms":
        factor = tl.rsqrt(tl.sum(squares, 1) / K + eps)
    if x_scale is not None and not X_GROUP:
        factor *= tl.load(x_scale)
    if has_global_scale(QDTYPE):  # `accumulate` has left this to the end
        total *= product_unit(0, QDTYPE)
        up *= product_unit(0, QDTYPE)
    total = tl.sum(total, 1) * factor
    up = tl.sum(up, 1) * factor
    dtype: tl.constexpr = o0.dtype.element_ty
    y = apply_epilogue(
        total, up, projection, channels, width, 0, True, (s0, s1, s2, s3), (b0, b1, b2, b3), None, dtype, ACT, GATED
    )
    if addend is not None:
        y = y.to(tl.float32) + addend.to(tl.float32)
    tl.store(select(projection, (o0, o1, o2, o3)) + channels, y, channels < width)
