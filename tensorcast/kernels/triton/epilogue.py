"""What the GEMV and the GEMMs of a linear share: how a program finds its weight, and the epilogue.

A launch takes up to four *projections* of one input, such as q, k and v. PROJECTIONS counts them. The arguments of an
unused second or third repeat the first's, and those of an unused fourth are None. Projection i has these arguments:

- `wi`: the weight [N, WORDS], whose words `codes` describes
- `gi`, `zi`: the scale and the zero point of each tile of ROWS channels by GROUP columns
- `si`, `bi`: the scale and the bias of each channel
- `oi`, `ni`: the output [tokens, N], and N

When GATED, projections 0 and 1 are the gate and up weights of one output. Sums are fp32. A channel's scale and a
token's scale multiply the sum and not its terms, and then

    y = r(r(act(r(sum + bias))) * r(up_sum + up_bias)) + residual
"""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import activate, rounded, rounded_before_activation


@triton.jit
def select(projection, choices):
    """Return the one of four values that belongs to a projection."""
    chosen = tl.where(projection == 0, choices[0], tl.where(projection == 1, choices[1], choices[2]))
    if choices[3] is not None:
        chosen = tl.where(projection == 3, choices[3], chosen)
    return chosen


@triton.jit
def locate_block(block, n0, n1, n2, n3, BLOCK_N: tl.constexpr, PROJECTIONS: tl.constexpr):
    """Return the projection that a block of output channels belongs to, its first channel there, and that N."""
    projection = 0
    width = n0
    if PROJECTIONS > 1:
        end0 = tl.cdiv(n0, BLOCK_N)
        end1 = end0 + tl.cdiv(n1, BLOCK_N)
        projection = (block >= end0).to(tl.int32) + (block >= end1).to(tl.int32)
        if PROJECTIONS > 3:
            end2 = end1 + tl.cdiv(n2, BLOCK_N)
            projection += (block >= end2).to(tl.int32)
            block -= select(projection, (0, end0, end1, end2))
        else:
            block -= select(projection, (0, end0, end1, None))
        width = select(projection, (n0, n1, n2, n3))
    return projection, block * BLOCK_N, width


@triton.jit
def locate_channels(block, n0, n1, n2, n3, BLOCK_N: tl.constexpr, PROJECTIONS: tl.constexpr):
    """Do as `locate_block`, but return all of the block's channels."""
    projection, start, width = locate_block(block, n0, n1, n2, n3, BLOCK_N, PROJECTIONS)
    return projection, start + tl.arange(0, BLOCK_N), width


@triton.jit
def _scale_and_bias(total, projection, channels, mask, scales, biases):
    if scales[0] is not None:
        total *= tl.load(select(projection, scales) + channels, mask, 0.0).to(tl.float32)
    if biases[0] is not None:
        total += tl.load(select(projection, biases) + channels, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def apply_epilogue(
    total,
    up,
    projection,
    channels,
    width,
    token,
    token_mask,
    scales,
    biases,
    residual,
    dtype: tl.constexpr,
    ACT: tl.constexpr,
    GATED: tl.constexpr,
):
    """Turn fp32 sums into y, by the formula above. `scales` and `biases` hold the pointers of all projections."""
    y = _scale_and_bias(total, projection, channels, channels < width, scales, biases)
    y = rounded(activate(rounded_before_activation(y, ACT, dtype), ACT, dtype), dtype)
    if GATED:
        up = _scale_and_bias(up, 1, channels, channels < width, scales, biases)
        y = rounded(y * rounded(up, dtype), dtype)
    if residual is not None:
        y += tl.load(residual + (token * width + channels), (channels < width) & token_mask, 0.0).to(tl.float32)
    return y.to(dtype)
