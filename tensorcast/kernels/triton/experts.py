"""The products of a mixture of experts (MoE): a GEMV for decode, and a grouped tensor-core GEMM for more tokens.

A *pair* is a token and one of its TOP experts, and pair i belongs to token i // TOP. An id outside [0, EXPERTS) names
no expert of this rank, and its pair adds nothing. The weights are [EXPERTS, HEIGHT, WORDS], and their scales, zero
points and biases are a linear's (see `epilogue`) with an axis of experts in front. With a PAIRING, each of the N
channels has a gate row and an up row. `perm` [EXPERTS, K] gives the input column that each stored column multiplies.

Which experts are read depends on the previous kernel's result, so these kernels load nothing before `await_inputs`.
"""

import triton
import triton.language as tl

from tensorcast.kernels.triton.codes import decode, has_global_scale, input_lift, product_unit
from tensorcast.kernels.triton.common import activate, await_inputs, load_streaming, rounded
from tensorcast.kernels.triton.expert_permute import add_residuals
from tensorcast.kernels.triton.gemm_mainloop import INT4_AS_INT8_UNIT, accumulate_tile, input_tile
from tensorcast.kernels.triton.gemv_mainloop import accumulate, load_per_vector, load_step, vector_groups, vector_starts


@triton.jit
def _weight_rows(block, N: tl.constexpr, BLOCK_N: tl.constexpr, APART: tl.constexpr, PAIRING: tl.constexpr):
    """Return a block's BLOCK_N rows of an expert. "halves" come as APART gate rows, then their up rows, and so on."""
    lane = tl.arange(0, BLOCK_N)
    if PAIRING == "halves":
        channel = block * (BLOCK_N // 2) + lane // (2 * APART) * APART + lane % APART
        rows = (channel if 2 * N % BLOCK_N == 0 else tl.minimum(channel, N - 1)) + lane // APART % 2 * N
    else:
        HEIGHT: tl.constexpr = N if PAIRING == "none" else 2 * N
        rows = block * BLOCK_N + lane
        if HEIGHT % BLOCK_N:  # wrapping, unlike clamping, keeps the loads of a transposed weight contiguous
            rows %= HEIGHT
    return rows[:, None]


@triton.jit
def _scale_and_bias(total, index, channel_scales, bias, dtype: tl.constexpr):
    if channel_scales is not None:
        total *= tl.load(channel_scales + index).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + index).to(tl.float32)
    return rounded(total, dtype)


@triton.jit
def _at_most(x, limit):
    return tl.minimum(x, limit, tl.PropagateNan.ALL)


@triton.jit
def _apply_gate(
    y,
    dtype: tl.constexpr,
    APART: tl.constexpr,
    PAIRING: tl.constexpr,
    ACT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    CLAMP_LATE: tl.constexpr,
    OFFSET: tl.constexpr,
):
    """Apply `ops.moe.Gate`, r(act(gate)) * r(up + OFFSET), to results in the order of `_weight_rows`."""
    if PAIRING == "none":
        y = activate(y, ACT, dtype)
    else:
        DISTANCE: tl.constexpr = APART if PAIRING == "halves" else 1
        both = tl.permute(tl.reshape(y, (y.shape[0] // (2 * DISTANCE), 2, DISTANCE, y.shape[1])), (0, 2, 3, 1))
        gate, up = tl.split(tl.reshape(both, (y.shape[0] // 2, y.shape[1], 2)))
        if LIMIT > 0:
            up = -_at_most(-_at_most(up, LIMIT), LIMIT)
            gate = gate if CLAMP_LATE else _at_most(gate, LIMIT)
        gate = rounded(activate(gate * ALPHA, ACT, dtype) * (1 / ALPHA), dtype)
        y = (_at_most(gate, LIMIT) if CLAMP_LATE else gate) * rounded(up + OFFSET, dtype)
    return y


@triton.jit
def _pair_of_lanes(LANES: tl.constexpr, SUMMED: tl.constexpr, TOP: tl.constexpr):
    """Return this program's pair, or with SUMMED, the pair that each lane works on."""
    pair = tl.program_id(1)
    if SUMMED:
        pair = pair * TOP + tl.minimum(tl.arange(0, LANES) // (LANES // SUMMED), TOP - 1)[None, :]
    return pair


@triton.jit
def _clamp_id(expert, EXPERTS: tl.constexpr):
    return tl.minimum(tl.maximum(expert, 0), EXPERTS - 1).to(tl.int32)


@triton.jit
def _expert_of(ids, pair, EXPERTS: tl.constexpr, SUMMED: tl.constexpr, TOP: tl.constexpr):
    """Return each pair's expert, clamped to those that exist.

    The ids are loaded as scalars, which fit any layout. A loaded tile would need an exchange between threads.
    """
    if SUMMED:
        first = tl.program_id(1) * TOP
        expert = tl.zeros_like(pair)
        for choice in tl.static_range(TOP):
            expert = tl.where(pair == first + choice, _clamp_id(tl.load(ids + first + choice), EXPERTS), expert)
    else:
        expert = _clamp_id(tl.load(ids + pair), EXPERTS)
    return expert.to(tl.int64)


@triton.jit
def expert_gemv_kernel(
    x,
    x_scale,
    w,
    group_scales,
    zeros,
    channel_scales,
    perm,
    bias,
    out,
    ids,
    router_weights,
    residual,
    residual_gate,
    stream,
    x_stride,
    w_e,
    w_n,
    EXPERTS: tl.constexpr,
    TOP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    WORDS: tl.constexpr,
    QDTYPE: tl.constexpr,
    PLANE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    X_GROUP: tl.constexpr,
    PAIRING: tl.constexpr,
    ACT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    CLAMP_LATE: tl.constexpr,
    OFFSET: tl.constexpr,
    SUMMED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Multiply each pair by its own expert. A program takes BLOCK_N rows.

    For the up projection SUMMED is 0, and a program takes one pair:

        out[pair] = gate(r(router_weight * w @ x[token] + bias))

    For the down projection SUMMED is TOP, rounded up to a power of two. A program takes a token's pairs side by side:

        out[token] = add_residuals(sum of router_weight * r(w @ x[pair] + bias))
    """
    dtype: tl.constexpr = out.dtype.element_ty
    HEIGHT: tl.constexpr = N if PAIRING == "none" else 2 * N
    PAIRS: tl.constexpr = max(SUMMED, 1)  # of one program
    PAIRS_PER_ROW: tl.constexpr = 1 if SUMMED else TOP  # that read the same row of x
    SPAN: tl.constexpr = BLOCK // PAIRS
    LIFT: tl.constexpr = input_lift(QDTYPE)
    rows = _weight_rows(tl.program_id(0), N, BLOCK_N, 1, PAIRING)
    await_inputs(PDL)
    word_pair = _pair_of_lanes(BLOCK // 2 if PLANE else BLOCK, SUMMED, TOP)
    w += _expert_of(ids, word_pair, EXPERTS, SUMMED, TOP) * w_e + rows.to(tl.int64) * w_n
    vector_pair = _pair_of_lanes(BLOCK // 8, SUMMED, TOP) + tl.zeros((1, 1), tl.int32)
    scale_row = _expert_of(ids, vector_pair, EXPERTS, SUMMED, TOP) * triton.cdiv(HEIGHT, ROWS) + rows // ROWS
    scale_row *= triton.cdiv(K, GROUP)
    if perm is not None:
        perm += _expert_of(ids, vector_pair, EXPERTS, SUMMED, TOP)[:, :, None] * K
    x += (vector_pair // PAIRS_PER_ROW * x_stride)[:, :, None]

    total = tl.zeros((BLOCK_N, BLOCK // 8), tl.float32)
    step = load_step(w, group_scales, zeros, scale_row, 0, K, WORDS, BLOCK, SPAN, PLANE, GROUP)
    for start in tl.range(0, WORDS, SPAN, loop_unroll_factor=min(triton.cdiv(WORDS, SPAN), 4)):
        next_step = step
        if WORDS > SPAN:
            next_step = load_step(w, group_scales, zeros, scale_row, start + SPAN, K, WORDS, BLOCK, SPAN, PLANE, GROUP)
        inputs = ()
        input_sums = ()
        for plane in tl.static_range(4 if PLANE else 1):
            first_k = vector_starts(start, plane, BLOCK, SPAN, PLANE) // 8 * 8  # tells Triton that it is aligned
            k = first_k[:, :, None] + tl.arange(0, 8)[None, None, :]
            source = k if perm is None else tl.load(perm + k, k < K, 0)
            value = decode(tl.load(x + source, k < K, 0.0)).to(tl.float32) * LIFT
            if X_GROUP:
                group = vector_groups(start, plane, K, BLOCK, SPAN, PLANE, X_GROUP)
                index = vector_pair // PAIRS_PER_ROW * triton.cdiv(K, X_GROUP) + group
                value *= load_per_vector(x_scale, index)[:, :, None]
            input_sums += (tl.sum(value, 2) * (1 / LIFT),)
            inputs += (value,)
        total = accumulate(total, step, inputs, input_sums, QDTYPE)
        step = next_step

    pair = _pair_of_lanes(PAIRS, SUMMED, TOP)
    y = tl.sum(tl.reshape(total, (BLOCK_N, PAIRS, SPAN // 8)), 2)
    y *= product_unit(0, QDTYPE) if has_global_scale(QDTYPE) else 1.0  # `accumulate` has left this to the end
    if x_scale is not None and not X_GROUP:
        y *= tl.load(x_scale + pair // PAIRS_PER_ROW)
    router_weight = 1.0 if router_weights is None else tl.load(router_weights + pair).to(tl.float32)
    if not SUMMED:
        y *= router_weight
    y = _scale_and_bias(y, _expert_of(ids, pair, EXPERTS, SUMMED, TOP) * HEIGHT + rows, channel_scales, bias, dtype)
    if SUMMED:
        expert = tl.load(ids + pair)
        valid = (expert >= 0) & (expert < EXPERTS) & (tl.arange(0, PAIRS)[None, :] < TOP)
        y = tl.sum(tl.where(valid, y * router_weight, 0.0), 1, keep_dims=True)
    else:
        y = _apply_gate(y, dtype, 1, PAIRING, ACT, ALPHA, LIMIT, CLAMP_LATE, OFFSET)
    channel = tl.program_id(0) * y.shape[0] + tl.arange(0, y.shape[0])[:, None]
    y = add_residuals(y, residual, residual_gate, stream, tl.program_id(1), channel, N, dtype)
    tl.store(out + tl.program_id(1) * N + channel, y, channel < N)


@triton.jit(do_not_specialize=["capacity"])
def grouped_gemm_kernel(
    x,
    x_scale,
    w,
    group_scales,
    zeros,
    channel_scales,
    perm,
    bias,
    out,
    tile_pairs,
    tile_experts,
    counts,
    router_weights,
    x_e,
    x_t,
    x_scale_e,
    x_scale_t,
    x_scale_k,
    w_e,
    w_n,
    w_k,
    capacity,
    PAIRS_PER_ROW: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    WORDS: tl.constexpr,
    QDTYPE: tl.constexpr,
    PLANE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    X_GROUP: tl.constexpr,
    MMA_8BIT: tl.constexpr,
    PAIRING: tl.constexpr,
    ACT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    CLAMP_LATE: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute out[pair] = gate(r(router_weight * w @ x[pair // PAIRS_PER_ROW] + bias)).

    A program takes BLOCK_N rows of one expert, for one tile of BLOCK_M pairs from `sort_pairs_kernel`. With `counts` in
    place of those tiles the layout is masked: x and out are [EXPERTS, capacity, .], and only an expert's first rows
    count.
    """
    dtype: tl.constexpr = out.dtype.element_ty
    HEIGHT: tl.constexpr = N if PAIRING == "none" else 2 * N
    PLANES: tl.constexpr = 4 if PLANE else 1
    APART: tl.constexpr = 8  # rows this far apart end in the same thread's MMA accumulator
    BLOCKS: tl.constexpr = triton.cdiv(HEIGHT, BLOCK_N)
    tile = tl.program_id(0) // BLOCKS
    block = tl.program_id(0) % BLOCKS
    await_inputs(PDL)
    if counts is None:
        expert = tl.load(tile_experts + tile).to(tl.int64)
        pair = tl.load(tile_pairs + tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
        valid = pair >= 0
        is_empty = expert < 0
    else:
        expert = (tile // tl.cdiv(capacity, BLOCK_M)).to(tl.int64)
        first = tile % tl.cdiv(capacity, BLOCK_M) * BLOCK_M
        count = tl.minimum(tl.load(counts + expert), capacity)
        pair = (first + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
        valid = pair < count
        is_empty = first >= count
    if is_empty:
        return

    rows = _weight_rows(block, N, BLOCK_N, APART, PAIRING)
    scale_row = (expert * triton.cdiv(HEIGHT, ROWS) + rows // ROWS) * triton.cdiv(K, GROUP)
    w += expert * w_e + rows.to(tl.int64) * w_n
    x += expert * x_e + pair // PAIRS_PER_ROW * x_t
    if x_scale is not None:
        x_scale += expert * x_scale_e + pair // PAIRS_PER_ROW * x_scale_t
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, K, BLOCK_K):
        word = (start // PLANES + tl.arange(0, BLOCK_K // PLANES))[None, :]
        k = (start + tl.arange(0, BLOCK_K))[:, None]
        source = k if perm is None else tl.load(perm + expert * K + k, k < K, 0)
        x_group_scale = None
        if X_GROUP:
            x_group_scale = tl.load(x_scale + start // X_GROUP * x_scale_k, valid, 0.0)
        if BLOCK_M <= 32:  # an expert then has about one tile, so its weights are read once
            words = load_streaming(w + word * w_k, word < WORDS)
        else:
            words = tl.load(w + word * w_k, word < WORDS, 0.0)
        inputs = input_tile(tl.load(x + source, valid & (k < K), 0.0), x_group_scale, dtype, MMA_8BIT)
        total = accumulate_tile(
            total,
            words,
            inputs,
            x_group_scale,
            group_scales,
            zeros,
            scale_row,
            start,
            K,
            BLOCK_K,
            PLANE,
            QDTYPE,
            GROUP,
            MMA_8BIT,
        )

    if MMA_8BIT and PLANE:
        total *= INT4_AS_INT8_UNIT
    if x_scale is not None and not X_GROUP:
        total *= tl.load(x_scale, valid, 0.0)
    if router_weights is not None:
        total *= tl.load(router_weights + pair, valid, 0.0).to(tl.float32)
    y = _scale_and_bias(total, expert * HEIGHT + rows, channel_scales, bias, dtype)
    y = _apply_gate(y, dtype, APART, PAIRING, ACT, ALPHA, LIMIT, CLAMP_LATE, OFFSET)
    channel = block * y.shape[0] + tl.arange(0, y.shape[0])[:, None]
    tl.store(out + (expert * capacity + pair) * N + channel, y, valid & (channel < N))
