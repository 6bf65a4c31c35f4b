"""The row kernel of diffusion transformers: a gated residual add, a norm, its modulation and quantization."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import await_inputs, rounded
from tensorcast.kernels.triton.rows import gain_and_bias, quantize_tile, tile_columns, token_scale_of


@triton.jit
def _load_stream(x, branch, gate, total, row_offsets, cols, mask):
    """Load x in fp32. With a branch, store and return r(x + gate * branch)."""
    value = tl.load(x + cols, mask, 0.0).to(tl.float32)
    if branch is not None:
        term = tl.load(branch + cols, mask, 0.0).to(tl.float32)
        if gate is not None:
            term *= tl.load(gate + cols, mask, 0.0).to(tl.float32)
        value = rounded(value + term, x.dtype.element_ty)
        tl.store(total + row_offsets + cols, value, mask)
    return value


@triton.jit
def _modulate(y, scale, scale_offset, shift, cols, mask):
    if scale is not None:
        y *= tl.load(scale + cols, mask, 0.0).to(tl.float32) + scale_offset
    if shift is not None:
        y += tl.load(shift + cols, mask, 0.0).to(tl.float32)
    return y


@triton.jit(do_not_specialize=["rows", "tokens"])
def modulation_kernel(
    x,
    branch,
    gate,
    scale,
    shift,
    weight,
    bias,
    out,
    total,
    scales,
    static_scale,
    static_zero,
    x_b,
    x_t,
    branch_b,
    branch_t,
    gate_b,
    gate_t,
    scale_b,
    scale_t,
    shift_b,
    shift_t,
    rows,
    tokens,
    eps,
    offset,
    scale_offset,
    WIDTH: tl.constexpr,
    NORM: tl.constexpr,
    QDTYPE: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    POW2: tl.constexpr,
    SCALES: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute total = r(x + gate * branch) and out = r(norm(total) * (scale_offset + scale) + shift) in one pass.

    The first five operands are [batch, tokens, WIDTH], and a stride of 0 broadcasts one. All but x are optional, and so
    is `out`. Tiles and quantization are those of `row_kernel`.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    b = (row // tokens).to(tl.int64)
    t = (row % tokens).to(tl.int64)
    row = row.to(tl.int64)
    head_cols = tile_columns(0, HEAD)
    tail_cols = tile_columns(HEAD, TAIL if TAIL else 1)
    head_mask = (row < rows) & (head_cols < WIDTH)
    tail_mask = (row < rows) & (tail_cols < WIDTH)
    x += b * x_b + t * x_t
    if branch is not None:
        branch += b * branch_b + t * branch_t
    if gate is not None:
        gate += b * gate_b + t * gate_t
    if scale is not None:
        scale += b * scale_b + t * scale_t
    if shift is not None:
        shift += b * shift_b + t * shift_t
    await_inputs(PDL)
    head = _load_stream(x, branch, gate, total, row * WIDTH, head_cols, head_mask)
    tail = tl.zeros((ROWS, 1), tl.float32)
    if TAIL:
        tail = _load_stream(x, branch, gate, total, row * WIDTH, tail_cols, tail_mask)

    if out is not None:
        if NORM == "layer":
            mean = (tl.sum(head, 1, keep_dims=True) + tl.sum(tail, 1, keep_dims=True)) / WIDTH
            head = tl.where(head_mask, head - mean, 0.0)
            if TAIL:
                tail = tl.where(tail_mask, tail - mean, 0.0)
        squares = tl.sum(head * head, 1, keep_dims=True) + tl.sum(tail * tail, 1, keep_dims=True)
        inverse_rms = tl.rsqrt(squares / WIDTH + eps)
        head = gain_and_bias(head * inverse_rms, weight, bias, offset, head_cols, WIDTH, False, dtype)
        head = _modulate(head, scale, scale_offset, shift, head_cols, head_mask)
        if TAIL:
            tail = gain_and_bias(tail * inverse_rms, weight, bias, offset, tail_cols, WIDTH, False, dtype)
            tail = _modulate(tail, scale, scale_offset, shift, tail_cols, tail_mask)

        if scales is not None:
            out_dtype: tl.constexpr = out.dtype.element_ty
            head = tl.where(head_mask, rounded(head, dtype), 0.0)
            tail = tl.where(tail_mask, rounded(tail, dtype), 0.0)
            step, zero = token_scale_of(head, tail, static_scale, static_zero, QDTYPE, GROUP, ZEROS, POW2)
            scales += row * SCALES
            if not GROUP or out_dtype == dtype:
                tl.store(scales, step, row < rows)
            head = quantize_tile(head, step, zero, scales, row < rows, out_dtype, 0, WIDTH, QDTYPE, GROUP, POW2)
            if TAIL:
                tail = quantize_tile(tail, step, zero, scales, row < rows, out_dtype, HEAD, WIDTH, QDTYPE, GROUP, POW2)
        tl.store(out + row * WIDTH + head_cols, head, head_mask)
        if TAIL:
            tl.store(out + row * WIDTH + tail_cols, tail, tail_mask)
