"""Chooses the scales of weights, by trying several for each tile. Weights are fp32 stacks [E, N, K]."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast.config.formats import QuantFormat, Scheme
from tensorcast.ops import codes
from tensorcast.ops.codes import Scales
from tensorcast.weights.quantized import MIN_CHUNK, MIN_GPU_CHUNK, QuantizedWeight, empty_quantized, row_chunks

NEAREST = (1.0,)


def range_factors(format: QuantFormat) -> Sequence[float]:
    """Return what a tile's range is multiplied by, for each scale to try. The first gives the usual scale.

    A smaller range clips outliers. A larger one helps floats, whose steps are widest just below their largest value.
    """
    dtype = format.info
    if dtype.has_exponent_scales or format.pow2:
        return 1.0, 0.5, 2.0
    if dtype.is_fp4:  # neighbouring E4M3 scales are 6 to 12% apart
        return [1.0, *(1.06**step for step in range(-3, 10) if step)]
    if not dtype.is_integer:
        return [2 ** (step / 8) for step in range(8)]
    if not dtype.is_4bit:
        return [1 - step / 50 for step in range(8)]
    return [1.0, *(1 - step / 40 for step in range(-4, 17) if step)]


def _over_tiles(values: Tensor, format: QuantFormat, reduce: Callable[..., Tensor]) -> Tensor:
    """Reduce [E, N, groups] over the rows that share a scale, and give each row its tile's result."""
    if format.rows == 1:
        return values
    height = values.shape[1]
    rows = format.rows or height
    tiles = reduce(F.pad(values, (0, 0, 0, -height % rows)).unflatten(1, (-1, rows)), 2)
    return tiles.repeat_interleave(rows, 1)[:, :height]


def _for_each_value(grid: Scales) -> Scales:
    return Scales._make(None if part is None else part[..., None] for part in grid)


def _errors(groups: Tensor, grid: Scales, format: QuantFormat) -> Tensor:
    """Return what rounding to nearest adds to values [E, N, groups, group]."""
    scales, zeros, inverse = found = _for_each_value(grid)
    values = codes.find_codes(groups, found, format.qdtype)
    if zeros is not None:
        values -= zeros
    return values.mul_(scales if inverse is None else scales / inverse).sub_(groups)


def _search_rows(
    weight: Tensor,
    importance: Tensor,
    format: QuantFormat,
    dtype: torch.dtype,
    inverse: Tensor,
    factors: Sequence[float],
) -> tuple[Scales, Tensor]:
    groups = codes.in_groups(weight, format.group)
    low = _over_tiles(groups.amin(-1), format, torch.amin)
    high = _over_tiles(groups.amax(-1), format, torch.amax)
    best, least = Scales(low), low
    for index, factor in enumerate(factors):
        grid = codes.find_scales(low * factor, high * factor, format, dtype, inverse)
        error = _over_tiles(_errors(groups, grid, format).square_().mul_(importance).sum(-1), format, torch.sum)
        if index:
            wins = error < least
            zeros = None if grid.zeros is None or best.zeros is None else torch.where(wins, grid.zeros, best.zeros)
            grid = Scales(torch.where(wins, grid.scales, best.scales), zeros, grid.inverse)
            error = torch.where(wins, error, least)
        best, least = grid, error
    return best, least


def search_scales(
    weight: Tensor, importance: Tensor, format: QuantFormat, dtype: torch.dtype, amax: Tensor, factors: Sequence[float]
) -> tuple[Scales, Tensor]:
    """Return the scales [E, N, groups] with the least squared error, and that error [E].

    `importance` [E, K] weights the columns. `dtype` is that of the stored scales, and `amax` [E] sets a global scale.
    """
    experts, height, width = weight.shape
    importance = codes.in_groups(importance, format.group)[:, None]
    inverse = codes.global_scale_inverse(amax)[:, None, None]
    min_chunk = MIN_GPU_CHUNK if weight.is_cuda else MIN_CHUNK // 4
    chunks = row_chunks(height, experts * width, format.rows or height, min_chunk)
    found = [_search_rows(weight[:, rows], importance, format, dtype, inverse, factors) for rows in chunks]
    grid = Scales(
        torch.cat([part.scales for part, _ in found], 1),
        torch.cat([part.zeros for part, _ in found if part.zeros is not None], 1) if format.zeros else None,
        inverse.expand(-1, height, 1) if format.info.has_global_scale else None,
    )
    errors = torch.cat([error for _, error in found], 1)
    return grid, errors[:, :: format.rows or height].sum((1, 2))


def nearest_codes(weight: Tensor, grid: Scales, format: QuantFormat) -> Tensor:
    """Return the values of the nearest codes."""
    groups = codes.in_groups(weight, format.group)
    return codes.find_codes(groups, _for_each_value(grid), format.qdtype).flatten(2)[..., : weight.shape[-1]]


def scale_dtype(scheme: Scheme, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a model of `dtype` stores a scheme's scales."""
    return empty_quantized(torch.empty(1, 1, dtype=dtype, device="meta"), scheme).scales.dtype


def to_record(values: Tensor, grid: Scales, format: QuantFormat, dtype: torch.dtype) -> QuantizedWeight:
    """Store the values of codes [E, N, K] and their scales, which get `dtype`."""
    tiles = slice(None, None, max(format.rows, 1))
    return QuantizedWeight(
        qweight=codes.store_codes(values.flatten(0, 1).contiguous(), format.qdtype).unflatten(0, values.shape[:2]),
        scales=codes.store_scales(grid.scales[:, tiles].contiguous(), format).to(dtype),
        zeros=None if grid.zeros is None else grid.zeros[:, tiles].to(torch.int8).contiguous(),
        global_scale=None if grid.inverse is None else grid.inverse.reciprocal().contiguous(),
    )
