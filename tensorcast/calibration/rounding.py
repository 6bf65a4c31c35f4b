"""Quantizes matrices that read the same input, given that input's statistics."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tensorcast.calibration.gptq import Hessian, gptq_codes
from tensorcast.calibration.scale_search import nearest_codes, range_factors, scale_dtype, search_scales, to_record
from tensorcast.config.formats import Scheme
from tensorcast.ops.codes import Scales
from tensorcast.weights.quantized import QuantizedWeight

IDLE_IMPORTANCE = 0.01  # of a column that the samples never use, relative to the typical one


def _importance(squares: Tensor) -> Tensor:
    typical = squares.median(1, keepdim=True).values
    return squares + torch.where(squares.any(1, keepdim=True), typical * IDLE_IMPORTANCE, 1.0)


def round_matrices(
    weights: Sequence[Tensor],
    scheme: Scheme,
    dtype: torch.dtype,
    amaxes: Sequence[Tensor],
    inputs: Hessian | Tensor,
) -> list[QuantizedWeight]:
    """Search the scales of fp32 stacks [E, N, K], and round the stacks.

    Given the Hessian of the inputs, GPTQ rounds them. Given only each column's sum of squares [E, K], they are rounded
    to nearest. `dtype` is the model's, and `amaxes`, each [E], set global scales.
    """
    format = scheme.weights
    stored = scale_dtype(scheme, dtype)
    hessian = inputs if isinstance(inputs, Hessian) else None
    importance = inputs.importance if isinstance(inputs, Hessian) else _importance(inputs)
    factors = range_factors(format)
    grids = [
        search_scales(weight, importance, format, stored, amax, factors)[0]
        for weight, amax in zip(weights, amaxes, strict=True)
    ]
    values: Sequence[Tensor]
    if hessian is None:
        values = [nearest_codes(weight, grid, format) for weight, grid in zip(weights, grids, strict=True)]
    else:  # as one tall matrix, because GPTQ's time on a GPU is that of launching its kernels for each column
        joined = Scales._make(None if parts[0] is None else torch.cat(parts, 1) for parts in zip(*grids, strict=True))
        heights = [weight.shape[1] for weight in weights]
        values = gptq_codes(torch.cat(list(weights), 1), joined, hessian, format).split(heights, 1)
    return [to_record(part, grid, format, stored) for part, grid in zip(values, grids, strict=True)]
