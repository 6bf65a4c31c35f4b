"""The kernels around a grouped GEMM: those that order the pairs by expert, and the one that sums each token's results.

`experts` explains pairs and ids. None of these kernels uses atomics, so results are deterministic.
"""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import await_inputs, rounded


@triton.jit(do_not_specialize=["pairs", "tiles"])
def sort_pairs_kernel(
    ids, tile_pairs, tile_experts, pairs, tiles, BLOCK_M: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """Sort the pairs by expert into tiles, by counting.

    It fills tile_pairs [tiles, BLOCK_M] and tile_experts [tiles], with -1 as padding. A program takes one expert, whose
    tiles start at (the pairs of lower experts) // BLOCK_M + its id. That leaves room for every expert's partial last
    tile, so the programs need not communicate.
    """
    expert = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    lower_counts = tl.zeros((BLOCK,), tl.int32)
    await_inputs(PDL)
    for start in range(0, pairs, BLOCK):
        chosen = tl.load(ids + start + lane, start + lane < pairs, -1)
        lower_counts += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    lower_pairs = tl.sum(lower_counts)
    first_tile = lower_pairs // BLOCK_M + expert
    count = 0
    for start in range(0, pairs, BLOCK):
        is_own = (tl.load(ids + start + lane, start + lane < pairs, -1) == expert).to(tl.int32)
        tl.store(tile_pairs + first_tile * BLOCK_M + count + tl.cumsum(is_own) - 1, start + lane, is_own != 0)
        count += tl.sum(is_own)
    used_tiles = tl.cdiv(count, BLOCK_M)
    padding = count + tl.arange(0, BLOCK_M)
    tl.store(tile_pairs + first_tile * BLOCK_M + padding, -1, padding < used_tiles * BLOCK_M)
    end = tl.where(expert == tl.num_programs(0) - 1, tiles, (lower_pairs + count) // BLOCK_M + expert + 1)
    for start in range(first_tile, end, BLOCK):
        tl.store(
            tile_experts + start + lane,
            tl.where(start + lane < first_tile + used_tiles, expert, -1),
            start + lane < end,
        )


@triton.jit
def _copy_row(source, target, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, WIDTH, BLOCK):
        lane = start + tl.arange(0, BLOCK)
        tl.store(target + lane, tl.load(source + lane, lane < WIDTH), lane < WIDTH)


@triton.jit(do_not_specialize=["pairs", "capacity"])
def scatter_pairs_kernel(
    x,
    x_scale,
    ids,
    out,
    out_scale,
    pair_rows,
    counts,
    x_stride,
    pairs,
    capacity,
    EXPERTS: tl.constexpr,
    TOP: tl.constexpr,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Copy each pair's token into the masked layout [EXPERTS, capacity, K], in order, and note its row in `pair_rows`.

    A program takes one pair, and finds its row by counting the earlier pairs of the same expert. The last EXPERTS
    programs each count all pairs of one expert, for `counts`.
    """
    pair = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    await_inputs(PDL)
    expert = tl.where(pair < pairs, tl.load(ids + pair, pair < pairs, 0), pair - pairs).to(tl.int64)
    if (expert < 0) | (expert >= EXPERTS):
        tl.store(pair_rows + pair, 0)
        return
    end = tl.minimum(pair, pairs)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, end, BLOCK):
        earlier += (tl.load(ids + start + lane, start + lane < end, -1) == expert).to(tl.int32)
    if pair >= pairs:
        tl.store(counts + expert, tl.sum(earlier))
    else:
        row = expert * capacity + tl.minimum(tl.sum(earlier), capacity - 1)
        token = (pair // TOP).to(tl.int64)
        tl.store(pair_rows + pair, row)
        _copy_row(x + token * x_stride, out + row * K, K, BLOCK)
        if x_scale is not None:
            _copy_row(x_scale + token * GROUPS, out_scale + row * GROUPS, GROUPS, BLOCK)


@triton.jit
def add_residuals(total, residual, residual_gate, stream, token, channel, N: tl.constexpr, dtype: tl.constexpr):
    """Compute r(r(total) + r(r(sigmoid(residual_gate)) * residual)) + stream, with those of the three that exist."""
    if residual is not None:
        addend = tl.load(residual + token * N + channel, channel < N).to(tl.float32)
        if residual_gate is not None:
            factor = rounded(tl.sigmoid(tl.load(residual_gate + token).to(tl.float32)), dtype)
            addend = rounded(factor * addend, dtype)
        total = rounded(total, dtype) + addend
    if stream is not None:
        total = rounded(total, dtype) + tl.load(stream + token * N + channel, channel < N).to(tl.float32)
    return total


@triton.jit
def sum_pairs_kernel(
    y,
    ids,
    pair_rows,
    router_weights,
    residual,
    residual_gate,
    stream,
    out,
    EXPERTS: tl.constexpr,
    TOP: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute out[token] = add_residuals(sum of router_weight * y[row]). A pair's row is itself, or in `pair_rows`."""
    BLOCKS: tl.constexpr = triton.cdiv(N, BLOCK)
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    await_inputs(PDL)
    for choice in tl.static_range(TOP):
        pair = token * TOP + choice
        expert = tl.load(ids + pair)
        row = pair if pair_rows is None else tl.load(pair_rows + pair)
        value = tl.load(y + row * N + channel, channel < N).to(tl.float32)
        if router_weights is not None:
            value *= tl.load(router_weights + pair).to(tl.float32)
        total += tl.where((expert >= 0) & (expert < EXPERTS), value, 0.0)
    total = add_residuals(total, residual, residual_gate, stream, token, channel, N, out.dtype.element_ty)
    tl.store(out + token * N + channel, total, channel < N)
