"""The tensor-core GEMM of a linear in any format, with split-K, and the kernel that dequantizes a weight for cuBLAS."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.codes import column_of, decode, decode_scale, saturate, unpack
from tensorcast.kernels.triton.common import await_inputs, load_streaming, prefetch
from tensorcast.kernels.triton.epilogue import apply_epilogue, locate_channels, select
from tensorcast.kernels.triton.gemm_mainloop import INT4_AS_INT8_UNIT, accumulate_tile, input_tile
from tensorcast.kernels.triton.gemv_mainloop import load_per_vector


@triton.jit
def _store_outputs(
    total,
    up,
    projection,
    channels,
    width,
    token,
    token_mask,
    scales,
    biases,
    outputs,
    residual,
    ACT: tl.constexpr,
    GATED: tl.constexpr,
):
    dtype: tl.constexpr = outputs[0].dtype.element_ty
    y = apply_epilogue(
        total, up, projection, channels, width, token, token_mask, scales, biases, residual, dtype, ACT, GATED
    )
    tl.store(select(projection, outputs) + (token * width + channels), y, (channels < width) & token_mask)


@triton.jit
def _partial_tile(
    partial, split, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, GATED: tl.constexpr
):
    """Point to one split's sums in `partial`, which is [blocks, SPLITS, 1 + GATED, BLOCK_M, BLOCK_N]."""
    start = (tl.program_id(0).to(tl.int64) * SPLITS + split) * ((2 if GATED else 1) * BLOCK_M * BLOCK_N)
    return partial + start + tl.arange(0, BLOCK_M)[None, :] * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def gemm_kernel(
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
    partial,
    tokens,
    x_stride,
    K: tl.constexpr,
    WORDS: tl.constexpr,
    QDTYPE: tl.constexpr,
    PLANE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    X_GROUP: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    ACT: tl.constexpr,
    GATED: tl.constexpr,
    MMA_8BIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute epilogue(x @ w^T) for x [tokens, K]. `epilogue` describes the arguments and the rounding points.

    A program takes BLOCK_N channels of BLOCK_M tokens. The weights are the MMA's left operand, so that they fill its
    rows when there are few tokens. A norm runs in a kernel of its own, because here it would stall every MMA.

    With SPLITS > 1 (split-K), the programs along axis 1 share K and leave fp32 sums in `partial` for
    `split_k_reduce_kernel`. The tokens must then fit one block.
    """
    dtype: tl.constexpr = o0.dtype.element_ty
    PLANES: tl.constexpr = 4 if PLANE else 1
    STEP_WORDS: tl.constexpr = BLOCK_K // PLANES
    token_blocks = tl.cdiv(tokens, BLOCK_M)
    projection, channels, width = locate_channels(
        tl.program_id(0) // token_blocks, n0, n1, n2, n3, BLOCK_N, PROJECTIONS
    )
    token = (tl.program_id(0) % token_blocks * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    token_mask = token < tokens
    rows = tl.minimum(channels, width - 1)[:, None]
    scale_row = rows // ROWS * triton.cdiv(K, GROUP)
    row_offsets = rows.to(tl.int64) * w_stride
    weights = select(projection, (w0, w1, w2, w3)) + row_offsets
    if g0 is not None:
        g0 = select(projection, (g0, g1, g2, g3))
    if z0 is not None:
        z0 = select(projection, (z0, z1, z2, z3))
    STEPS: tl.constexpr = triton.cdiv(K, BLOCK_K * SPLITS)
    first_word = tl.program_id(1) * (STEPS * STEP_WORDS)
    if PDL and K < 4096:  # longer rows gain nothing from a prefetch
        ahead = tl.minimum(first_word + 64 * tl.arange(0, 8), WORDS - 1)[None, :]
        prefetch(weights + ahead)
        if GATED:
            prefetch(w1 + row_offsets + ahead)
    await_inputs(PDL)

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(STEPS):
        start = first_word + step * STEP_WORDS
        word = start + tl.arange(0, STEP_WORDS)
        w = load_streaming(weights + word[None, :], word[None, :] < WORDS)
        up_w = w
        if GATED:
            up_w = load_streaming(w1 + row_offsets + word[None, :], word[None, :] < WORDS)
        k0 = start * PLANES
        k = k0 + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + token * x_stride + k[:, None], token_mask & (k[:, None] < K), 0.0)
        x_group_scale = None
        if X_GROUP:
            token_scales = x_scale + token * triton.cdiv(K, X_GROUP)
            x_group_scale = tl.load(token_scales + tl.minimum(k0, K - 1) // X_GROUP, token_mask, 0.0)
        inputs = input_tile(inputs, x_group_scale, dtype, MMA_8BIT)
        total = accumulate_tile(
            total, w, inputs, x_group_scale, g0, z0, scale_row, k0, K, BLOCK_K, PLANE, QDTYPE, GROUP, MMA_8BIT
        )
        if GATED:
            up = accumulate_tile(
                up, up_w, inputs, x_group_scale, g1, z1, scale_row, k0, K, BLOCK_K, PLANE, QDTYPE, GROUP, MMA_8BIT
            )

    if x_scale is not None and not X_GROUP:
        token_scale = tl.load(x_scale + token, token_mask, 0.0)
        total *= token_scale
        up *= token_scale
    if MMA_8BIT and PLANE:
        total *= INT4_AS_INT8_UNIT
        up *= INT4_AS_INT8_UNIT
    if SPLITS == 1:
        scales = s0, s1, s2, s3
        biases = b0, b1, b2, b3
        outputs = o0, o1, o2, o3
        _store_outputs(
            total,
            up,
            projection,
            channels[:, None],
            width,
            token,
            token_mask,
            scales,
            biases,
            outputs,
            residual,
            ACT,
            GATED,
        )
    else:
        tile = _partial_tile(partial, tl.program_id(1), BLOCK_M, BLOCK_N, SPLITS, GATED)
        tl.store(tile, total, token_mask)
        if GATED:
            tl.store(tile + BLOCK_M * BLOCK_N, up, token_mask)


@triton.jit(do_not_specialize=["tokens"])
def split_k_reduce_kernel(
    partial,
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
    residual,
    tokens,
    PROJECTIONS: tl.constexpr,
    ACT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Add `gemm_kernel`'s partial sums and apply the epilogue. Unlike atomics, a fixed order is deterministic."""
    projection, channels, width = locate_channels(tl.program_id(0), n0, n1, n2, n3, BLOCK_N, PROJECTIONS)
    token = tl.arange(0, BLOCK_M)[None, :]
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    await_inputs(PDL)
    for split in tl.static_range(SPLITS):
        tile = _partial_tile(partial, split, BLOCK_M, BLOCK_N, SPLITS, GATED)
        total += tl.load(tile, token < tokens, 0.0)
        if GATED:
            up += tl.load(tile + BLOCK_M * BLOCK_N, token < tokens, 0.0)
    scales = s0, s1, s2, s3
    biases = b0, b1, b2, b3
    outputs = o0, o1, o2, o3
    _store_outputs(
        total,
        up,
        projection,
        channels[:, None],
        width,
        token,
        token < tokens,
        scales,
        biases,
        outputs,
        residual,
        ACT,
        GATED,
    )


@triton.jit
def dequantize_kernel(
    w,
    group_scales,
    zeros,
    channel_scales,
    out,
    channels,
    w_stride,
    K: tl.constexpr,
    WORDS: tl.constexpr,
    QDTYPE: tl.constexpr,
    PLANE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Write out [channels, K] = r((code - zero) * group scale * channel scale).

    A program takes BLOCK words of BLOCK_N rows.
    """
    VECTOR: tl.constexpr = 8 if GROUP % 8 == 0 or GROUP == K else 1  # words that surely share a scale
    BLOCKS: tl.constexpr = triton.cdiv(WORDS, BLOCK)
    channel = tl.minimum(tl.program_id(0) // BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N), channels - 1)[:, None]
    start = tl.program_id(0) % BLOCKS * BLOCK
    scale_row = channel // ROWS * triton.cdiv(K, GROUP)
    word = start + (tl.arange(0, BLOCK) if PLANE else tl.max_contiguous(tl.arange(0, BLOCK), 8))
    await_inputs(PDL)
    codes = load_streaming(w + channel.to(tl.int64) * w_stride + word[None, :], word[None, :] < WORDS)
    codes = tl.reshape(codes, (BLOCK_N, BLOCK // VECTOR, VECTOR))
    for plane in tl.static_range(4 if PLANE else 1):
        vector_start = column_of(start + VECTOR * tl.arange(0, BLOCK // VECTOR), plane, PLANE)[None, :]
        group = scale_row + tl.minimum(vector_start, K - 1) // GROUP
        zero = 0.0
        if zeros is not None:
            zero = decode(load_per_vector(zeros, group))[:, :, None]
        value = unpack(codes, zero, plane, QDTYPE)
        if group_scales is not None:
            value *= decode_scale(load_per_vector(group_scales, group), QDTYPE)[:, :, None]
        value = tl.reshape(value, (BLOCK_N, BLOCK))
        if channel_scales is not None:
            value *= tl.load(channel_scales + channel).to(tl.float32)
        k = column_of(word, plane, PLANE)[None, :]
        tl.store(out + channel.to(tl.int64) * K + k, saturate(value, out.dtype.element_ty), k < K)
