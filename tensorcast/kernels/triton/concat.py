"""Kernels that write the parts of a concatenation in place: the heads of joint attention, and a linear's input."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import activate, apply_gain, await_inputs, rounded, rounded_before_activation
from tensorcast.kernels.triton.rows import quantize_tile, tile_columns, token_scale_of


@triton.jit
def _normalize(
    x, centre, inverse_rms, weight, bias, offset, cols, mask, ROUND_FIRST: tl.constexpr, dtype: tl.constexpr
):
    """Apply a norm whose statistics are known. The weights are loaded for each row, so that they share x's layout."""
    x = (x - centre) * inverse_rms
    if weight is not None:
        x = apply_gain(x, tl.load(weight + cols, mask, 0.0), offset, ROUND_FIRST, dtype)
    if bias is not None:
        x += tl.load(bias + cols, mask, 0.0).to(tl.float32)
    return rounded(x, dtype)


@triton.jit(do_not_specialize=["rows", "tokens"])
def heads_kernel(
    x,
    weight,
    bias,
    cos,
    sin,
    out,
    x_b,
    x_t,
    x_h,
    table_b,
    table_t,
    table_h,
    out_b,
    rows,
    tokens,
    eps,
    offset,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORM: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute out = r(h * cos + rotate(h) * sin) with h = r(norm(x)), for x [batch, tokens, HEADS, D].

    The norm and the tables are optional, and only the first ROTARY columns turn. A row is one head of one token. Each
    sample of `out` is dense, and is a slice of the concatenation.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    BLOCK_D: tl.constexpr = triton.next_power_of_2(D)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    head = (row % HEADS).to(tl.int64)
    b = (row // HEADS // tokens).to(tl.int64)
    t = (row // HEADS % tokens).to(tl.int64)
    cols = tl.arange(0, BLOCK_D)[None, :]
    mask = (row < rows) & (cols < D)
    turns = (row < rows) & (cols < ROTARY)
    x += b * x_b + t * x_t + head * x_h
    await_inputs(PDL)
    y = tl.load(x + cols, mask, 0.0).to(tl.float32)
    if cos is not None:
        table = b * table_b + t * table_t + head * table_h + cols
        cosine = tl.load(cos + table, turns, 0.0).to(tl.float32)
        sine = tl.load(sin + table, turns, 0.0).to(tl.float32)
    if NORM != "none":
        centre = tl.sum(y, 1, keep_dims=True) / D if NORM == "layer" else 0.0
        centred = tl.where(mask, y - centre, 0.0)
        inverse_rms = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / D + eps)
        y = _normalize(y, centre, inverse_rms, weight, bias, offset, cols, mask, ROUND_FIRST, dtype)
    if cos is not None:
        if INTERLEAVED:  # A thread holds both members of a pair, so they swap in registers.
            even, odd = tl.split(tl.reshape(y, (ROWS, BLOCK_D // 2, 2)))
            partner = tl.reshape(tl.join(-odd, even), (ROWS, BLOCK_D))
        else:
            across = tl.where(cols < ROTARY // 2, cols + ROTARY // 2, cols - ROTARY // 2)
            RUN: tl.constexpr = (ROTARY // 2) & -(ROTARY // 2)  # so many neighbours stay together
            across = tl.max_contiguous(tl.multiple_of(across, (1, RUN)), (1, RUN))
            partner = tl.load(x + across, turns, 0.0).to(tl.float32)
            if NORM != "none":
                partner = _normalize(
                    partner, centre, inverse_rms, weight, bias, offset, across, turns, ROUND_FIRST, dtype
                )
            partner = tl.where(cols < ROTARY // 2, -partner, partner)
        y = tl.where(turns, y * cosine + partner * sine, y)
    tl.store(out + b * out_b + (t * HEADS + head) * D + cols, y, mask)


@triton.jit
def _load_activated(x, row_mask, START: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ACT: tl.constexpr):
    """Return r(act(x)) for SIZE columns from START on. Columns past WIDTH are 0, and so is a tile of no columns."""
    if SIZE == 0:
        y = tl.zeros(row_mask.shape, tl.float32)
    else:
        dtype: tl.constexpr = x.dtype.element_ty
        cols = START + tl.arange(0, SIZE)[None, :]
        y = tl.load(x + cols, row_mask & (cols < WIDTH), 0.0).to(tl.float32)
        if ACT != "none":
            y = rounded_before_activation(activate(y, ACT, dtype), ACT, dtype)
    return y


@triton.jit
def _store_quantized(
    y,
    step,
    zero,
    out,
    scales,
    row_mask,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    END: tl.constexpr,
    QDTYPE: tl.constexpr,
    GROUP: tl.constexpr,
    POW2: tl.constexpr,
):
    """Quantize a tile, and store those of its SIZE columns from START on that lie before END."""
    if SIZE > 0:
        cols = tile_columns(START, SIZE)
        codes = quantize_tile(y, step, zero, scales, row_mask, out.dtype.element_ty, START, END, QDTYPE, GROUP, POW2)
        tl.store(out + cols, codes, row_mask & (cols < END))


@triton.jit
def _largest(y):
    return tl.max(tl.abs(y), 1, keep_dims=True)


@triton.jit(do_not_specialize=["rows"])
def activation_quantize_kernel(
    a,
    b,
    out,
    scales,
    static_scale,
    static_zero,
    rows,
    a_stride,
    b_stride,
    A_WIDTH: tl.constexpr,
    B_WIDTH: tl.constexpr,
    A_ACT: tl.constexpr,
    B_ACT: tl.constexpr,
    A_HEAD: tl.constexpr,
    A_TAIL: tl.constexpr,
    B_HEAD: tl.constexpr,
    B_TAIL: tl.constexpr,
    QDTYPE: tl.constexpr,
    GROUP: tl.constexpr,
    POW2: tl.constexpr,
    SCALES: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Quantize the rows of cat([r(act(a)), r(act(b))], -1) symmetrically. b is optional, and GROUP divides a's width.

    Each part is held as two tiles, of HEAD and TAIL columns, as in `row_kernel`.
    """
    WIDTH: tl.constexpr = A_WIDTH + B_WIDTH
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    live = row < rows
    a += row * a_stride
    if b is not None:
        b += row * b_stride
    await_inputs(PDL)
    a_head = _load_activated(a, live, 0, A_HEAD, A_WIDTH, A_ACT)
    a_tail = _load_activated(a, live, A_HEAD, A_TAIL, A_WIDTH, A_ACT)
    b_head = _load_activated(b, live, 0, B_HEAD, B_WIDTH, B_ACT)
    b_tail = _load_activated(b, live, B_HEAD, B_TAIL, B_WIDTH, B_ACT)
    a_largest = tl.maximum(_largest(a_head), _largest(a_tail))
    b_largest = tl.maximum(_largest(b_head), _largest(b_tail))
    step, zero = token_scale_of(a_largest, b_largest, static_scale, static_zero, QDTYPE, GROUP, False, POW2)
    out += row * WIDTH
    scales += row * SCALES
    if not GROUP or out.dtype.element_ty == a.dtype.element_ty:
        tl.store(scales, step, live)
    _store_quantized(a_head, step, zero, out, scales, live, 0, A_HEAD, A_WIDTH, QDTYPE, GROUP, POW2)
    _store_quantized(a_tail, step, zero, out, scales, live, A_HEAD, A_TAIL, A_WIDTH, QDTYPE, GROUP, POW2)
    _store_quantized(b_head, step, zero, out, scales, live, A_WIDTH, B_HEAD, WIDTH, QDTYPE, GROUP, POW2)
    _store_quantized(b_tail, step, zero, out, scales, live, A_WIDTH + B_HEAD, B_TAIL, WIDTH, QDTYPE, GROUP, POW2)
