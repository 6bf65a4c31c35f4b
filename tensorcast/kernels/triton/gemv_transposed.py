"""The GEMV for an unquantized weight that is stored as [K, N], as GPT-2's are."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import await_inputs, load_streaming
from tensorcast.kernels.triton.epilogue import apply_epilogue
from tensorcast.kernels.triton.gemv_mainloop import load_per_vector

DEPTH = tl.constexpr(8)


@triton.jit
def gemv_transposed_kernel(
    x,
    weight,
    bias,
    out,
    residual,
    norm_weight,
    norm_bias,
    width,
    w_stride,
    eps,
    offset,
    K: tl.constexpr,
    NORM: tl.constexpr,
    ACT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute epilogue(norm(x) @ weight) for one token x [K]. It rounds and overlaps its loads as `gemv_kernel` does.

    A program takes BLOCK_N channels, which lie side by side in each row of the weight. A thread holds the same vector
    of 8 channels in DEPTH rows of each step, so threads exchange nothing inside the loop.
    """
    ROWS: tl.constexpr = BLOCK_K // DEPTH  # that all threads load at once
    VECTORS: tl.constexpr = ROWS * BLOCK_N // 8
    first_rows = tl.arange(0, DEPTH)[:, None] * ROWS
    lane = tl.arange(0, 8 * VECTORS)[None, :]
    rows = first_rows + lane // BLOCK_N
    columns = tl.program_id(0) * BLOCK_N + lane % BLOCK_N
    vector_rows = first_rows + tl.arange(0, VECTORS)[None, :] // (BLOCK_N // 8)
    weights = weight + (rows.to(tl.int64) * w_stride + columns)
    step = load_streaming(weights, (rows < K) & (columns < width))
    await_inputs(PDL)

    mean = 0.0
    inverse_std = 1.0
    if NORM != "none":
        cols = tl.arange(0, triton.next_power_of_2(K))
        centred = tl.load(x + cols, cols < K, 0.0).to(tl.float32)
        if NORM == "layer":
            mean = tl.sum(centred) / K
            centred = tl.where(cols < K, centred - mean, 0.0)
        inverse_std = tl.rsqrt(tl.sum(centred * centred) / K + eps)

    total = tl.zeros((VECTORS, 8), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = tl.minimum(start + vector_rows, K - 1)
        value = (load_per_vector(x, k).to(tl.float32) - mean) * inverse_std
        if norm_weight is not None:
            value *= load_per_vector(norm_weight, k).to(tl.float32) + offset
        if norm_bias is not None:
            value += load_per_vector(norm_bias, k).to(tl.float32)
        value = tl.where(start + vector_rows < K, value, 0.0)
        # Loads return in order, so the next weights come after x.
        next_weights = weights + tl.cast(start + BLOCK_K, tl.int64) * w_stride
        next_step = load_streaming(next_weights, (start + BLOCK_K + rows < K) & (columns < width))
        total += tl.sum(tl.reshape(step, (DEPTH, VECTORS, 8)).to(tl.float32) * value[:, :, None], 0)
        step = next_step

    sums = tl.sum(tl.reshape(total, (ROWS, BLOCK_N)), 0)
    channels = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    dtype: tl.constexpr = out.dtype.element_ty
    biases = bias, bias, bias, None
    y = apply_epilogue(sums, sums, 0, channels, width, 0, True, (None,), biases, residual, dtype, ACT, False)
    tl.store(out + channels, y, channels < width)
