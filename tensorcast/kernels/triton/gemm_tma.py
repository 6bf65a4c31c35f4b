"""The persistent tensor-core GEMM for prefill on Hopper, whose 16-bit operands are loaded by TMA."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import await_inputs
from tensorcast.kernels.triton.epilogue import apply_epilogue, locate_block, select

GROUP_M = tl.constexpr(16)  # blocks of tokens that use each tile of weights while it is in L2


@triton.jit
def _swizzle(tile, token_blocks, channel_blocks):
    """Return a tile's block of tokens and its block of channels. Tiles are numbered in groups of GROUP_M rows."""
    first = tile // (channel_blocks * GROUP_M) * GROUP_M
    within = tile % (channel_blocks * GROUP_M)
    size = tl.minimum(token_blocks - first, GROUP_M)
    return first + within % size, within // size


@triton.jit(do_not_specialize=["tokens", "channel_blocks", "up_first"])
def gemm_tma_kernel(
    o0,
    o1,
    o2,
    o3,
    n0,
    n1,
    n2,
    n3,
    b0,
    b1,
    b2,
    b3,
    residual,
    x,
    w0,
    w1,
    w2,
    w3,
    out_descriptor,
    tokens,
    channel_blocks,
    up_first,
    K: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    ACT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute epilogue(x @ w^T) without scales. `epilogue` describes the arguments and the rounding points.

    x and the weights are TMA descriptors. With `out_descriptor`, TMA stores the output too. Each SM runs one program,
    which loops over tiles. When GATED, w0 is [2, N, K] and covers both weights, so that one MMA makes both sums.
    """
    dtype: tl.constexpr = o0.dtype.element_ty
    token_blocks = tl.cdiv(tokens, BLOCK_M)
    # The epilogue counts tiles by itself. If it used `tile`, the next tile's loads would wait for its store.
    epilogue_tile = tl.program_id(0) - tl.num_programs(0)
    await_inputs(PDL)
    for tile in tl.range(tl.program_id(0), token_blocks * channel_blocks, tl.num_programs(0), flatten=True):
        m, n = _swizzle(tile, token_blocks, channel_blocks)
        projection, start, width = locate_block(n, n0, n1, n2, n3, BLOCK_N, PROJECTIONS)
        weights = w0
        if PROJECTIONS > 1:
            if projection == 1:
                weights = w1
            elif projection == 2:
                weights = w2
        if PROJECTIONS > 3:  # noqa: SIM102 (only the outer condition is known when the kernel is compiled)
            if projection == 3:
                weights = w3
        total = tl.zeros((BLOCK_M, BLOCK_N * (2 if GATED else 1)), tl.float32)
        for k in range(0, K, BLOCK_K):
            w = weights.load([0, start, k]).reshape(2 * BLOCK_N, BLOCK_K) if GATED else weights.load([start, k])
            total = tl.dot(x.load([m * BLOCK_M, k]), w.T, total)

        epilogue_tile += tl.num_programs(0)
        m, n = _swizzle(epilogue_tile, token_blocks, channel_blocks)
        projection, start, width = locate_block(n, n0, n1, n2, n3, BLOCK_N, PROJECTIONS)
        token = (m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
        channels = start + tl.arange(0, BLOCK_N)[None, :]
        sums = total
        up = total
        if GATED:
            first, second = tl.split(tl.permute(tl.reshape(total, (BLOCK_M, 2, BLOCK_N)), (0, 2, 1)))
            sums = tl.where(up_first != 0, second, first)
            up = tl.where(up_first != 0, first, second)
        biases = b0, b1, b2, b3
        y = apply_epilogue(
            sums, up, projection, channels, width, token, token < tokens, (None,), biases, residual, dtype, ACT, GATED
        )
        if out_descriptor is None:
            out = select(projection, (o0, o1, o2, o3))
            tl.store(out + token * width + channels, y, (channels < width) & (token < tokens))
        else:
            out_descriptor.store([m * BLOCK_M, start], y)
