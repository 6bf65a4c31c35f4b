"""The norm of a block's branches, their sum with the residual stream, and its scaling, in one pass over each row."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import apply_gain, await_inputs, prefetch_row, rounded


@triton.jit
def _rms_norm(x, weight, cols, eps, offset, WIDTH: tl.constexpr, ROUND_FIRST: tl.constexpr, dtype: tl.constexpr):
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    if weight is not None:
        y = apply_gain(y, tl.load(weight + cols, cols < WIDTH, 0.0), offset, ROUND_FIRST, dtype)
    return rounded(y, dtype)


@triton.jit
def post_norm_kernel(
    x,
    residual,
    other,
    weight,
    x_weight,
    other_weight,
    scale,
    out,
    x_stride,
    residual_stride,
    other_stride,
    eps,
    offset,
    WIDTH: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute out [rows, WIDTH] = r(r(residual + r(RMSNorm(branch))) * scale), for one row a program.

    The branch is x, or with `other` it is r(r(RMSNorm(x)) + r(RMSNorm(other))).
    """
    dtype: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, triton.next_power_of_2(WIDTH))
    if PDL and row == 0:
        prefetch_row(weight, WIDTH)
        prefetch_row(x_weight, WIDTH)
        prefetch_row(other_weight, WIDTH)
        prefetch_row(scale, 1)
    await_inputs(PDL)
    branch = tl.load(x + row * x_stride + cols, cols < WIDTH, 0.0).to(tl.float32)
    stream = tl.load(residual + row * residual_stride + cols, cols < WIDTH, 0.0).to(tl.float32)
    if other is not None:
        second = tl.load(other + row * other_stride + cols, cols < WIDTH, 0.0).to(tl.float32)
        branch = _rms_norm(branch, x_weight, cols, eps, offset, WIDTH, ROUND_FIRST, dtype)
        second = _rms_norm(second, other_weight, cols, eps, offset, WIDTH, ROUND_FIRST, dtype)
        branch = tl.where(cols < WIDTH, rounded(branch + second, dtype), 0.0)
    total = stream + _rms_norm(branch, weight, cols, eps, offset, WIDTH, ROUND_FIRST, dtype)
    if scale is not None:
        total = rounded(total, dtype) * tl.load(scale).to(tl.float32)
    tl.store(out + row * WIDTH + cols, total, cols < WIDTH)
