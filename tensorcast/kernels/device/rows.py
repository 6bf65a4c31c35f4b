"""Kernels that work on each token's row alone."""

import triton
import triton.language as tl

from tensorcast.kernels.device.common import (
    FP8_MAX,
    MIN_AMAX,
    activate,
    apply_gain,
    await_inputs,
    decode,
    encode_fp8,
    rounded,
)


@triton.jit
def _read(x, other, total, offsets, cols, live, COMBINE: tl.constexpr, ACT: tl.constexpr):
    dtype: tl.constexpr = x.dtype.element_ty
    value = tl.load(x + cols, live, 0.0).to(tl.float32)
    if COMBINE == "add":
        value = rounded(value + tl.load(other + cols, live, 0.0).to(tl.float32), dtype)
        tl.store(total + offsets + cols, value, live)
    elif COMBINE == "gate":
        value = rounded(activate(value, ACT, dtype), dtype) * tl.load(other + cols, live, 0.0).to(tl.float32)
    return value


@triton.jit
def _affine(n, weight, bias, offset, cols, WIDTH: tl.constexpr, ROUND_FIRST: tl.constexpr, dtype: tl.constexpr):
    if weight is not None:
        n = apply_gain(n, tl.load(weight + cols, cols < WIDTH, 0.0), offset, ROUND_FIRST, dtype)
    if bias is not None:
        n += tl.load(bias + cols, cols < WIDTH, 0.0).to(tl.float32)
    return n


@triton.jit
def _magnitude(value, live):
    return tl.max(tl.where(live, tl.abs(value), 0.0), 1, keep_dims=True)


@triton.jit(do_not_specialize=["rows"])
def row_kernel(
    x, other, weight, bias, out, total, scales, rows, x_stride, other_stride, eps, offset,
    WIDTH: tl.constexpr, COMBINE: tl.constexpr, NORM: tl.constexpr, ROUND_FIRST: tl.constexpr, ACT: tl.constexpr,
    ROWS: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One pass over [rows, WIDTH]: v = x, r(x + other) or r(act x) other; y = act(r(norm v)); FP8 of r(y) if `scales`.

    A row is held as two tiles of HEAD and TAIL columns, so a width such as 320 wastes no lanes. Sums are fp32.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    a_cols = tl.arange(0, HEAD)[None, :]
    b_cols = HEAD + tl.arange(0, TAIL if TAIL else 1)[None, :]
    a_live = (row < rows) & (a_cols < WIDTH)
    b_live = (row < rows) & (b_cols < WIDTH)
    x += row * x_stride
    if other is not None:
        other += row * other_stride
    await_inputs(PDL)
    a = _read(x, other, total, row * WIDTH, a_cols, a_live, COMBINE, ACT)
    b = tl.zeros((ROWS, 1), tl.float32)
    if TAIL:
        b = _read(x, other, total, row * WIDTH, b_cols, b_live, COMBINE, ACT)

    if NORM != "none":
        if NORM == "layer":
            mean = (tl.sum(a, 1, keep_dims=True) + tl.sum(b, 1, keep_dims=True)) / WIDTH
            a = tl.where(a_live, a - mean, 0.0)
            if TAIL:
                b = tl.where(b_live, b - mean, 0.0)
        inverse = tl.rsqrt((tl.sum(a * a, 1, keep_dims=True) + tl.sum(b * b, 1, keep_dims=True)) / WIDTH + eps)
        a = _affine(a * inverse, weight, bias, offset, a_cols, WIDTH, ROUND_FIRST, dtype)
        a = activate(rounded(a, dtype), ACT, dtype)
        if TAIL:
            b = _affine(b * inverse, weight, bias, offset, b_cols, WIDTH, ROUND_FIRST, dtype)
            b = activate(rounded(b, dtype), ACT, dtype)

    if scales is not None:
        a, b = rounded(a, dtype), rounded(b, dtype)
        scale = tl.maximum(tl.maximum(_magnitude(a, a_live), _magnitude(b, b_live)), MIN_AMAX) / FP8_MAX
        tl.store(scales + row, scale, row < rows)
        a = encode_fp8(a / scale, out.dtype.element_ty)
        b = encode_fp8(b / scale, out.dtype.element_ty)
    tl.store(out + row * WIDTH + a_cols, a, a_live)
    if TAIL:
        tl.store(out + row * WIDTH + b_cols, b, b_live)


@triton.jit
def epilogue_kernel(
    x, up, residual, out, width, x_stride, up_stride, residual_stride,
    ACT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """out = r(r(act x) up) + residual, over [rows, width]. `up` and `residual` are optional; `out` may be x."""
    dtype: tl.constexpr = out.dtype.element_ty
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live = cols < width
    await_inputs(PDL)
    y = activate(tl.load(x + row * x_stride + cols, live).to(tl.float32), ACT, dtype)
    if up is not None:
        y = rounded(y, dtype) * tl.load(up + row * up_stride + cols, live).to(tl.float32)
    if residual is not None:
        y = rounded(y, dtype) + tl.load(residual + row * residual_stride + cols, live).to(tl.float32)
    tl.store(out + row * width + cols, y, live)


@triton.jit
def dequantize_kernel(codes, scales, out, width, stride, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """out = r(codes scales), for FP8 codes [rows, width] with one scale a row."""
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    value = decode(tl.load(codes + row * stride + cols, cols < width)).to(tl.float32) * tl.load(scales + row)
    tl.store(out + row * width + cols, value, cols < width)
