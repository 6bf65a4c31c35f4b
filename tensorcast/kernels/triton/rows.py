"""Kernels that work on each token's row alone: norms, activations, activation quantization and embedding sums."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.codes import (
    MIN_SCALE,
    divide_exactly,
    encode,
    find_global_scale,
    has_global_scale,
    power_above,
    power_below,
    round_to_code,
    symmetric_scale,
)
from tensorcast.kernels.triton.common import activate, apply_gain, await_inputs, rounded


@triton.jit
def _load_input(x, other, sum_out, row_offsets, cols, mask, COMBINE: tl.constexpr, ACT: tl.constexpr):
    """Load x in fp32, and combine it with `other` where that comes before the norm."""
    dtype: tl.constexpr = x.dtype.element_ty
    value = tl.load(x + cols, mask, 0.0).to(tl.float32)
    if COMBINE == "add":
        value = rounded(value + tl.load(other + cols, mask, 0.0).to(tl.float32), dtype)
        tl.store(sum_out + row_offsets + cols, value, mask)
    elif COMBINE == "gate":
        value = rounded(activate(value, ACT, dtype), dtype) * tl.load(other + cols, mask, 0.0).to(tl.float32)
    elif COMBINE == "gate_first":
        value *= activate(tl.load(other + cols, mask, 0.0).to(tl.float32), ACT, tl.float32)
    return value


@triton.jit
def _activate_output(
    y, other, cols, mask, dtype: tl.constexpr, COMBINE: tl.constexpr, ACT: tl.constexpr, ROUND_FIRST: tl.constexpr
):
    """Apply the gate or the activation that comes after the norm."""
    if COMBINE == "gate_last":
        gate = activate(tl.load(other + cols, mask, 0.0).to(tl.float32), ACT, tl.float32)
        y = (rounded(y, dtype) if ROUND_FIRST else y) * gate
    elif COMBINE != "gate_first":
        y = activate(rounded(y, dtype), ACT, dtype)
    return y


@triton.jit
def _folded_row(row, SIZES: tl.constexpr, STRIDES: tl.constexpr):
    """Return where a reshape and a permute put a row.

    The row's number is split into digits in the bases SIZES, lowest first. Each digit, and then the rest, has a stride.
    """
    target = 0
    for axis in tl.static_range(len(SIZES)):
        target += row % SIZES[axis] * STRIDES[axis]
        row //= SIZES[axis]
    return target + row * STRIDES[len(SIZES)]


@triton.jit
def gain_and_bias(y, weight, bias, offset, cols, WIDTH: tl.constexpr, ROUND_FIRST: tl.constexpr, dtype: tl.constexpr):
    if weight is not None:
        y = apply_gain(y, tl.load(weight + cols, cols < WIDTH, 0.0), offset, ROUND_FIRST, dtype)
    if bias is not None:
        y += tl.load(bias + cols, cols < WIDTH, 0.0).to(tl.float32)
    return y


@triton.jit
def _row_max(head, tail):
    return tl.maximum(tl.max(head, 1, keep_dims=True), tl.max(tail, 1, keep_dims=True))


@triton.jit
def token_scale_of(
    head,
    tail,
    static_scale,
    static_zero,
    QDTYPE: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    POW2: tl.constexpr,
):
    """Return each row's scale and zero point. With groups, it is the scale that the groups' scales are relative to."""
    zero = 0.0
    if static_scale is not None:
        scale = tl.load(static_scale) + tl.zeros((head.shape[0], 1), tl.float32)
        if static_zero is not None:
            zero = tl.load(static_zero)
    elif ZEROS:
        high = tl.maximum(_row_max(head, tail), 0.0)
        low = -tl.maximum(_row_max(-head, -tail), 0.0)
        scale = symmetric_scale(high * 0.5 - low * 0.5, 1.0, QDTYPE, POW2)
        zero = round_to_code((-128.0 if QDTYPE == "int8" else -8.0) - tl.div_rn(low, scale), QDTYPE)
    else:
        amax = _row_max(tl.abs(head), tl.abs(tail))
        if has_global_scale(QDTYPE):
            scale = find_global_scale(amax)
        elif GROUP:
            scale = tl.maximum(power_below(amax, 0), MIN_SCALE)
        else:
            scale = symmetric_scale(amax, 1.0, QDTYPE, POW2)
    return scale, zero


@triton.jit
def tile_columns(START: tl.constexpr, SIZE: tl.constexpr):
    """Return the columns of a tile, of which a thread stores 8 in a row, as it loads them.

    Triton would give each thread 16 codes to store, and would move or recompute the whole tile for that.
    """
    return START + tl.max_contiguous(tl.arange(0, SIZE), min(SIZE, 8))[None, :]


@triton.jit
def quantize_tile(
    x,
    token_scale,
    zero,
    scales,
    row_mask,
    dtype: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    QDTYPE: tl.constexpr,
    GROUP: tl.constexpr,
    POW2: tl.constexpr,
):
    """Quantize a tile that starts at column FIRST, for an output of `dtype`.

    An 8-bit output gets codes, and its groups' scales are stored at `scales`. A wider output emulates the format: it
    gets the dequantized values, divided by `token_scale`.
    """
    EMULATED: tl.constexpr = dtype.primitive_bitwidth > 8
    shape: tl.constexpr = x.shape
    divisor = token_scale
    if GROUP:
        x = tl.reshape(x, (shape[0], shape[1] // GROUP, GROUP))
        group_scale = symmetric_scale(tl.max(tl.abs(x), 2), token_scale, QDTYPE, POW2)
        divisor = (group_scale * token_scale if has_global_scale(QDTYPE) else group_scale)[:, :, None]
        if not EMULATED:
            group = FIRST // GROUP + tl.arange(0, shape[1] // GROUP)[None, :]
            tl.store(scales + group, group_scale, row_mask & (group * GROUP < WIDTH))
    # Inputs of few bits often fall exactly between two integer or FP4 codes, so there the quotient must be exact.
    y = x / divisor if QDTYPE == "fp8" else divide_exactly(x, divisor) + zero
    if not EMULATED:
        y = encode(y, dtype)
    elif GROUP:
        y = round_to_code(y, QDTYPE)
        y *= (group_scale if has_global_scale(QDTYPE) else tl.div_rn(group_scale, token_scale))[:, :, None]
    else:
        y = round_to_code(y, QDTYPE) - zero
    return tl.reshape(y, shape)


@triton.jit(do_not_specialize=["rows"])
def row_kernel(
    x,
    other,
    weight,
    bias,
    out,
    sum_out,
    scales,
    static_scale,
    static_zero,
    rows,
    x_stride,
    other_stride,
    eps,
    offset,
    WIDTH: tl.constexpr,
    COMBINE: tl.constexpr,
    NORM: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    ACT: tl.constexpr,
    QDTYPE: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    POW2: tl.constexpr,
    SCALES: tl.constexpr,
    GAINS: tl.constexpr,
    FOLD_SIZES: tl.constexpr,
    FOLD_STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    PDL: tl.constexpr,
):
    """Normalize, activate and quantize x [rows, WIDTH] in one pass. Each step is optional, and sums are fp32.

    COMBINE chooses the formula:

        "none"        y = act(r(norm(x)))
        "add"         y = act(r(norm(s))), where s = r(x + other) is also stored in `sum_out`
        "gate"        y = r(act(x)) * other
        "gate_first"  y = norm(x * act(other))
        "gate_last"   y = norm(x) * act(other)

    With a QDTYPE, r(y) is quantized, and each row stores SCALES scales. Successive rows take turns among GAINS norm
    weights. `other` has that many adjacent rows at each stride, as a slice of a projection does. A program holds ROWS
    rows, as two tiles of HEAD and TAIL columns, so a width such as 320 wastes no lanes.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    head_cols = tile_columns(0, HEAD)
    tail_cols = tile_columns(HEAD, TAIL if TAIL else 1)
    head_mask = (row < rows) & (head_cols < WIDTH)
    tail_mask = (row < rows) & (tail_cols < WIDTH)
    x += row * x_stride
    if other is not None:
        other += row // GAINS * other_stride + row % GAINS * WIDTH
    if GAINS > 1:
        weight += row % GAINS * WIDTH
    await_inputs(PDL)
    head = _load_input(x, other, sum_out, row * WIDTH, head_cols, head_mask, COMBINE, ACT)
    tail = tl.zeros((ROWS, 1), tl.float32)
    if TAIL:
        tail = _load_input(x, other, sum_out, row * WIDTH, tail_cols, tail_mask, COMBINE, ACT)

    if NORM != "none":
        if NORM == "layer":
            mean = (tl.sum(head, 1, keep_dims=True) + tl.sum(tail, 1, keep_dims=True)) / WIDTH
            head = tl.where(head_mask, head - mean, 0.0)
            if TAIL:
                tail = tl.where(tail_mask, tail - mean, 0.0)
        squares = tl.sum(head * head, 1, keep_dims=True) + tl.sum(tail * tail, 1, keep_dims=True)
        inverse_rms = tl.rsqrt(squares / WIDTH + eps)
        head = gain_and_bias(head * inverse_rms, weight, bias, offset, head_cols, WIDTH, ROUND_FIRST, dtype)
        head = _activate_output(head, other, head_cols, head_mask, dtype, COMBINE, ACT, ROUND_FIRST)
        if TAIL:
            tail = gain_and_bias(tail * inverse_rms, weight, bias, offset, tail_cols, WIDTH, ROUND_FIRST, dtype)
            tail = _activate_output(tail, other, tail_cols, tail_mask, dtype, COMBINE, ACT, ROUND_FIRST)

    if scales is not None:
        out_dtype: tl.constexpr = out.dtype.element_ty
        head = tl.where(head_mask, rounded(head, dtype), 0.0)
        tail = tl.where(tail_mask, rounded(tail, dtype), 0.0)
        scale, zero = token_scale_of(head, tail, static_scale, static_zero, QDTYPE, GROUP, ZEROS, POW2)
        scales += row * SCALES
        if not GROUP or out_dtype == dtype:
            tl.store(scales, scale, row < rows)
        head = quantize_tile(head, scale, zero, scales, row < rows, out_dtype, 0, WIDTH, QDTYPE, GROUP, POW2)
        if TAIL:
            tail = quantize_tile(tail, scale, zero, scales, row < rows, out_dtype, HEAD, WIDTH, QDTYPE, GROUP, POW2)
    if len(FOLD_SIZES) > 0:
        row = _folded_row(row.to(tl.uint32), FOLD_SIZES, FOLD_STRIDES).to(tl.int64)
    tl.store(out + row * WIDTH + head_cols, head, head_mask)
    if TAIL:
        tl.store(out + row * WIDTH + tail_cols, tail, tail_mask)


@triton.jit(do_not_specialize=["rows"])
def epilogue_kernel(
    x,
    up,
    residual,
    out,
    rows,
    width,
    x_stride,
    up_stride,
    residual_stride,
    ACT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute out = r(r(act(x)) * up) + residual over [rows, width]. `up` and `residual` are optional; out may be x."""
    dtype: tl.constexpr = out.dtype.element_ty
    blocks = tl.cdiv(width, BLOCK)
    row = ((tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    cols = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = (row < rows) & (cols < width)
    await_inputs(PDL)
    y = activate(tl.load(x + row * x_stride + cols, mask).to(tl.float32), ACT, dtype)
    if up is not None:
        y = rounded(y, dtype) * tl.load(up + row * up_stride + cols, mask).to(tl.float32)
    if residual is not None:
        y = rounded(y, dtype) + tl.load(residual + row * residual_stride + cols, mask).to(tl.float32)
    tl.store(out + row * width + cols, y, mask)


@triton.jit
def _table_rows(ids, starts, bag, BAGS: tl.constexpr):
    entry = tl.load(ids + bag, bag < BAGS, 0).to(tl.int64)
    return entry if starts is None else entry + tl.load(starts + bag, bag < BAGS, 0)


@triton.jit(do_not_specialize=["rows", "entries"])
def embedding_sum_kernel(
    table,
    ids,
    starts,
    out,
    rows,
    entries,
    stride,
    BAGS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute out[t] = r(sum over b of table[ids[t, b] + starts[b]]) in fp32, for ids [rows, BAGS].

    A program takes BLOCK columns of one token. Neighbouring programs take the same columns, so they share lines of L1.
    """
    row = (tl.program_id(0) % rows).to(tl.int64)
    cols = (tl.program_id(0) // rows * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    await_inputs(PDL)
    entry = _table_rows(ids + row * BAGS, starts, tl.arange(0, triton.next_power_of_2(BAGS)), BAGS)
    tl.device_assert((entry >= 0) & (entry < entries), "an id is outside the embedding table")
    for start in tl.range(0, BAGS, ROWS, loop_unroll_factor=min(triton.cdiv(BAGS, ROWS), 8)):
        bag = start + tl.arange(0, ROWS)[:, None]
        pointers = table + _table_rows(ids + row * BAGS, starts, bag, BAGS) * stride + cols
        total += tl.load(pointers, (bag < BAGS) & (cols < WIDTH), 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + cols, tl.sum(total, 0, keep_dims=True), cols < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def masked_quantize_kernel(
    x,
    counts,
    out,
    scales,
    x_e,
    x_t,
    tokens,
    min_amax,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    POW2: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Quantize the first counts[e] rows of x [experts, tokens, WIDTH] to FP8, with a scale for each GROUP columns.

    The scales are stored as [experts, groups, tokens]. A program takes GROUPS groups of ROWS rows at a time, and the
    programs along axis 1 take turns at the rows.
    """
    ROW_GROUPS: tl.constexpr = triton.cdiv(WIDTH, GROUP)
    expert = tl.program_id(2).to(tl.int64)
    group = (tl.program_id(0) * GROUPS + tl.arange(0, GROUPS))[None, :, None]
    lane = tl.arange(0, triton.next_power_of_2(GROUP))[None, None, :]
    cols = group * GROUP + lane
    await_inputs(PDL)
    count = tl.minimum(tl.load(counts + expert), tokens).to(tl.int32)
    for start in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
        mask = (row < count) & (lane < GROUP) & (cols < WIDTH)
        value = tl.load(x + expert * x_e + row * x_t + cols, mask, 0.0).to(tl.float32)
        scale = tl.div_rn(tl.maximum(tl.max(tl.abs(value), 2, keep_dims=True), min_amax), 448.0)
        if POW2:
            scale = power_above(scale)
        tl.store(scales + (expert * ROW_GROUPS + group) * tokens + row, scale, (row < count) & (group < ROW_GROUPS))
        pointers = out + (expert * tokens + row) * WIDTH + cols
        tl.store(pointers, encode(divide_exactly(value, scale), out.dtype.element_ty), mask)
