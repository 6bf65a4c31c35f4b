"""Calibrates a mixture of experts, several experts at a time.

An expert is fitted to the tokens that are routed to it, weighted as the router weights them. It also sees a sample
of all tokens, which counts as much as a few of its own. So one that the samples route to rarely, or never, is still
fitted to inputs like those that it will get.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast.calibration.gptq import factorize
from tensorcast.calibration.rounding import round_matrices
from tensorcast.calibration.sites import ExpertSite, Matrix
from tensorcast.calibration.smoothing import find_smoothing, sample_rows, summarize
from tensorcast.calibration.statistics import add_rows, as_rows, check_finite
from tensorcast.calibration.values import Weights, record_to
from tensorcast.config.calibration import Method
from tensorcast.ops.moe import MoEArgs
from tensorcast.weights.quantized import QuantizedWeight, quantize_weight

SHARED_TOKENS = 4096  # the size of the sample of all tokens
SHARED_WEIGHT = 0.25  # that sample counts as this many routed tokens for each column of the weight
CHUNK_ELEMENTS = 2**27  # of the weights or Hessians that are rounded together
PIECE_ROWS = 16384


class ExpertInputs:
    """Gives the inputs of both projections of each expert, from each batch's inputs of the op `moe`."""

    def __init__(self, args: MoEArgs[Any], batches: Iterable[list[Tensor]], up: Tensor, up_bias: Tensor | None) -> None:
        self.args = args
        self.x, self.ids, self.weights = (torch.cat(list(map(as_rows, parts))) for parts in zip(*batches, strict=True))
        self.up = up
        self.up_bias = up_bias
        self.shared = self.x[:: max(len(self.x) // SHARED_TOKENS, 1) | 1]
        self.typical_weight = self.weights.float().square().mean().sqrt().clamp(min=1e-20)

    def _inputs(self, expert: int, x: Tensor, weights: Tensor, is_down: bool) -> Tensor:
        """Return a projection's inputs, times their routing weights relative to the typical one."""
        if self.args.weigh_input:
            x = (x * weights).to(x.dtype)
        if is_down:
            bias = None if self.up_bias is None else self.up_bias[expert]
            x = self.args.gate.apply(F.linear(x, self.up[expert], bias))
        return x if self.args.weigh_input else (x * (weights / self.typical_weight)).to(x.dtype)

    def routed(self, expert: int, is_down: bool) -> Iterator[Tensor]:
        x, ids, weights = self.x, self.ids, self.weights
        tokens, choices = torch.where(ids == expert)
        for start in range(0, len(tokens), PIECE_ROWS):
            some = slice(start, start + PIECE_ROWS)
            yield self._inputs(expert, x[tokens[some]], weights[tokens[some], choices[some], None].float(), is_down)

    def unrouted(self, expert: int, is_down: bool) -> Tensor:
        return self._inputs(expert, self.shared, self.typical_weight, is_down)


def _calibrate_stack(
    matrix: Matrix, is_down: bool, experts: ExpertInputs, weights: Weights, method: Method
) -> QuantizedWeight:
    stack = weights.matrix(matrix)
    count, height, width = stack.shape
    shape = (width, width) if method.compensates else (width,)
    step = max(CHUNK_ELEMENTS // (width * max(width, height)), 1)
    shared_rows = min(SHARED_WEIGHT * width, len(experts.shared))
    shared = stack.new_zeros(shape, dtype=torch.float32)
    records = []
    for start in range(0, count, step):
        values = stack[start : start + step].float()
        totals = values.new_zeros(len(values), *shape)
        rows = []
        for expert, total in enumerate(totals, start):
            if is_down or expert == 0:  # all experts' first projections see the same sample
                add_rows(shared.zero_(), experts.unrouted(expert, is_down))
            total.add_(shared, alpha=shared_rows / len(experts.shared))
            routed_rows = 0
            for x in experts.routed(expert, is_down):
                add_rows(total, x)
                routed_rows += len(x)
            rows.append(routed_rows + shared_rows)
        check_finite(totals, matrix.name)
        inputs = factorize(totals, totals.new_tensor(rows)) if method.compensates else totals
        amax = values.abs().amax((1, 2))
        (record,) = round_matrices([values], matrix.scheme, weights.dtype(matrix), [amax], inputs)
        records.append(record_to(record, "cpu"))
    return QuantizedWeight._make(None if parts[0] is None else torch.cat(parts) for parts in zip(*records, strict=True))


def round_experts(site: ExpertSite, weights: Weights) -> dict[str, QuantizedWeight]:
    """Round a site's stacks to nearest, which needs no inputs."""
    return {x.name: quantize_weight(weights.matrix(x).to(weights.dtype(x)), x.scheme) for x in site.matrices}


def calibrate_experts(
    site: ExpertSite, experts: ExpertInputs, weights: Weights, method: Method
) -> dict[str, QuantizedWeight]:
    """Return the records of a site's stacks."""
    return {x.name: _calibrate_stack(x, x is site.down, experts, weights, method) for x in site.matrices}


def smooth_experts(site: ExpertSite, experts: ExpertInputs, weights: Weights, method: Method) -> Tensor:
    """Return smoothing scales [E, K] for the input of each expert's second projection."""
    assert site.down is not None
    width = site.down.width
    channels = torch.arange(width, device=weights.device)
    is_free = torch.ones_like(channels, dtype=torch.bool)
    shared_rows = math.ceil(SHARED_WEIGHT * width)
    scales = []
    for expert, values in enumerate(weights.matrix(site.down)):
        shared = experts.unrouted(expert, is_down=True)
        batches = [*experts.routed(expert, is_down=True), shared[:: max(len(shared) // shared_rows, 1)]]
        inputs = summarize(batches, [site.down], sum(map(len, batches)), method)
        scales.append(find_smoothing(channels, is_free, [sample_rows(values, site.down.scheme)], inputs))
    return torch.stack(scales)
