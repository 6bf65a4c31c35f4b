"""Activation-aware smoothing, as in AWQ and SmoothQuant: x W^T = (x / s) (W s)^T, with one s for each input channel.

A large s protects a channel's weights from rounding, and shrinks its activations. Several s are tried, and the one
with the least error in the outputs is kept. No smoothing at all is one of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.calibration.activations import as_quantized
from tensorcast.calibration.folding import Fold
from tensorcast.calibration.gptq import factorize
from tensorcast.calibration.scale_search import NEAREST, search_scales
from tensorcast.calibration.sites import Matrix
from tensorcast.calibration.statistics import add_rows, as_rows, check_finite, column_squares
from tensorcast.calibration.values import Weights
from tensorcast.config.calibration import Method
from tensorcast.config.formats import Scheme
from tensorcast.ops.quantize import static_scale

STRENGTHS = 0.15, 0.3, 0.45, 0.6, 0.75
MAX_SCALE = 16.0  # relative to the typical one, so that fp16 keeps the range of weights and activations
SAMPLED_TOKENS = 256  # the errors are estimated from this many tokens, and from this many rows of each weight
SAMPLED_ROWS = 256


class InputSummary(NamedTuple):
    importance: Tensor  # [K]: what a unit of squared error in a column of weights adds to that of a token's outputs
    amax: Tensor  # [K]
    sample: Tensor  # some rows


def summarize(batches: Iterable[Tensor], matrices: Sequence[Matrix], rows: int, method: Method) -> InputSummary:
    """Summarize the input of some matrices, which has `rows` rows in all.

    A channel's importance is its mean square. But GPTQ makes up for the part of it that other channels predict, so
    where only weights are quantized, just the rest counts.
    """
    uses_hessian = method.compensates and not any(matrix.scheme.activations.qdtype for matrix in matrices)
    total = None
    peaks, samples = [], []
    stride = max(rows // SAMPLED_TOKENS, 1) | 1  # odd, so that it does not always meet the same positions
    for x in (as_rows(batch) for batch in batches if batch.numel()):
        if total is None:
            total = x.new_zeros([x.shape[1]] * (2 if uses_hessian else 1), dtype=torch.float32)
        add_rows(total, x)
        peaks.append(x.abs().amax(0).float())
        samples.append(x[min(stride // 2, len(x) - 1) :: stride].to(torch.float32, copy=True))
    assert total is not None
    check_finite(total, matrices[0].name)
    squares = factorize(total[None], total.new_full((1,), rows)).importance[0] if uses_hessian else total
    return InputSummary(squares / rows, torch.stack(peaks).amax(0), torch.cat(samples))


class Reader(NamedTuple):
    """Some rows of a matrix, and how many of its rows each stands for."""

    rows: Tensor
    stands_for: float
    scheme: Scheme


def sample_rows(values: Tensor, scheme: Scheme) -> Reader:
    """Pick evenly spaced rows of a matrix, or of a stack of them."""
    height = values.shape[:-1].numel()
    count = min(height, SAMPLED_ROWS)
    picked = torch.arange(count, device=values.device) * height // count
    rows = values[torch.unravel_index(picked, values.shape[:-1])].float()
    return Reader(rows, values.shape[-2] / count, scheme)


def _error(scales: Tensor, inputs: InputSummary, readers: Sequence[Reader]) -> Tensor:
    """Estimate the squared error of a token's outputs, as if the errors of different channels were independent."""
    total = scales.new_zeros(())
    importance = (inputs.importance / scales.square())[None]
    x = inputs.sample / scales
    input_errors: dict[Scheme, Tensor] = {}
    for rows, count, scheme in readers:
        weight = rows * scales
        amax = weight.abs().amax().reshape(1)
        total += count * search_scales(weight[None], importance, scheme.weights, torch.float32, amax, NEAREST)[1][0]
        if not scheme.activations.qdtype:
            continue
        if scheme not in input_errors:
            is_static = scheme.static is not None
            input_scale = static_scale((inputs.amax / scales).amax(), scheme.activations) if is_static else None
            input_errors[scheme] = (as_quantized(x, scheme, input_scale) - x).square().mean(0)
        total += count * input_errors[scheme] @ column_squares(weight)
    return total


def _candidates(channels: Tensor, is_free: Tensor, readers: Sequence[Reader], inputs: InputSummary) -> Iterator[Tensor]:
    """Yield scales for the source's channels. A channel that is not free, or is never active, keeps the scale 1."""

    def pooled(values: Tensor, reduction: str) -> Tensor:
        """Reduce a value for each column to one for each channel. The heads of a group share their channels."""
        return values.new_zeros(len(is_free)).scatter_reduce(0, channels, values, reduction, include_self=False)

    weight_squares = torch.stack([reader.stands_for * column_squares(reader.rows) for reader in readers]).sum(0)
    activations = pooled(inputs.importance, "mean").sqrt()
    weights = pooled(weight_squares, "mean").sqrt()
    sizes = [activations / weights, activations]
    if any(reader.scheme.activations.qdtype for reader in readers):
        sizes.append(pooled(inputs.amax, "amax") / weights)
    yield torch.ones_like(activations)
    for size in sizes:
        is_scaled = is_free & size.isfinite() & (size > 0)
        relative = size / torch.where(is_scaled, size, torch.nan).nanmedian()
        for strength in STRENGTHS:
            yield torch.where(is_scaled, relative.pow(strength).clamp(1 / MAX_SCALE, MAX_SCALE), 1.0)


def representable(scales: Tensor, fold: Fold, weights: Weights) -> Tensor:
    """Adjust scales so that a source's vector of gains, in its own dtype, is divided by exactly them."""
    axis = fold.source[0]
    parameter = weights.parameters[axis.name].detach()
    if parameter.numel() != len(scales):
        return scales
    gains = parameter.flatten().to(scales) + axis.offset
    divided = (gains / scales - axis.offset).to(parameter.dtype).to(scales) + axis.offset
    exact = gains / divided
    return torch.where(exact.isfinite() & (exact > 0), exact, torch.where(gains == 0, scales, 1.0))


def find_smoothing(channels: Tensor, is_free: Tensor, readers: Sequence[Reader], inputs: InputSummary) -> Tensor:
    """Return the best scale for each of a source's channels. `channels` and `is_free` are those of a `Fold`."""
    device = inputs.amax.device
    channels = channels.to(device)
    candidates = list(_candidates(channels, is_free.to(device), readers, inputs))
    errors = torch.stack([_error(scales[channels], inputs, readers) for scales in candidates])
    return candidates[int(errors.nan_to_num(torch.inf).argmin())]
