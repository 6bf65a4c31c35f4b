"""Calibrates a mixture of experts, several experts at a time.

An expert is fitted to the tokens that are routed to it, weighted as the router weights them. It also sees a sample
of all tokens, which counts as much as a few of its own. So one that the samples route to rarely, or never, is still
fitted to inputs like those that it will get.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast.calibration.gptq import factorize
from tensorcast.calibration.rounding import round_matrices
from tensorcast.calibration.sites import ExpertSite, Matrix
from tensorcast.calibration.statistics import add_product, as_rows, check_finite, column_squares
from tensorcast.calibration.values import Weights, record_to
from tensorcast.config.calibration import Method
from tensorcast.ops.moe import MoEArgs
from tensorcast.weights.quantized import QuantizedWeight, quantize_weight

SHARED_TOKENS = 4096  # the size of the sample of all tokens
SHARED_WEIGHT = 0.25  # that sample counts as this many routed tokens for each column of the weight
CHUNK_ELEMENTS = 2**27  # of the weights or Hessians that are rounded together
PIECE_ROWS = 16384


class _Routing(NamedTuple):
    x: Tensor  # [tokens, H]
    ids: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k]


class _Experts:
    """Gives the inputs of both projections of each expert."""

    def __init__(self, args: MoEArgs[Any], routing: _Routing, up: Tensor, up_bias: Tensor | None) -> None:
        self.args = args
        self.routing = routing
        self.up = up
        self.up_bias = up_bias
        self.shared = routing.x[:: max(len(routing.x) // SHARED_TOKENS, 1) | 1]
        self.typical_weight = routing.weights.float().square().mean().sqrt().clamp(min=1e-20)

    def _inputs(self, expert: int, x: Tensor, weights: Tensor, is_down: bool) -> Tensor:
        """Return a projection's inputs, times their routing weights relative to the typical one."""
        if self.args.weigh_input:
            x = (x * weights).to(x.dtype)
        if is_down:
            bias = None if self.up_bias is None else self.up_bias[expert]
            x = self.args.gate.apply(F.linear(x, self.up[expert], bias))
        return x if self.args.weigh_input else (x * (weights / self.typical_weight)).to(x.dtype)

    def routed(self, expert: int, is_down: bool) -> Iterator[Tensor]:
        x, ids, weights = self.routing
        tokens, choices = torch.where(ids == expert)
        for start in range(0, len(tokens), PIECE_ROWS):
            some = slice(start, start + PIECE_ROWS)
            yield self._inputs(expert, x[tokens[some]], weights[tokens[some], choices[some], None].float(), is_down)

    def unrouted(self, expert: int, is_down: bool) -> Tensor:
        return self._inputs(expert, self.shared, self.typical_weight, is_down)


def _add(total: Tensor, x: Tensor) -> None:
    """Add rows to X^T X, or to only its diagonal."""
    if total.ndim == 2:
        add_product(total, x, x)
    else:
        total += column_squares(x)


def _calibrate_stack(
    matrix: Matrix, is_down: bool, experts: _Experts, weights: Weights, method: Method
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
                _add(shared.zero_(), experts.unrouted(expert, is_down))
            total.add_(shared, alpha=shared_rows / len(experts.shared))
            routed_rows = 0
            for x in experts.routed(expert, is_down):
                _add(total, x)
                routed_rows += len(x)
            rows.append(routed_rows + shared_rows)
        squares = totals.diagonal(dim1=1, dim2=2) if method.compensates else totals
        check_finite(squares, matrix.name)
        hessian = factorize(totals, totals.new_tensor(rows)) if method.compensates else None
        amax = values.abs().amax((1, 2))
        (record,) = round_matrices([values], matrix.scheme, weights.dtype(matrix), [amax], squares, hessian)
        records.append(record_to(record, "cpu"))
    return QuantizedWeight._make(None if parts[0] is None else torch.cat(parts) for parts in zip(*records, strict=True))


def round_experts(site: ExpertSite, weights: Weights) -> dict[str, QuantizedWeight]:
    """Round a site's stacks to nearest, which needs no inputs."""
    return {x.name: quantize_weight(weights.matrix(x).to(weights.dtype(x)), x.scheme) for x in site.matrices}


def calibrate_experts(
    site: ExpertSite,
    batches: Iterable[list[Tensor]],
    up: Tensor,
    up_bias: Tensor | None,
    weights: Weights,
    method: Method,
) -> dict[str, QuantizedWeight]:
    """Return the records of a site's stacks. `up` and `up_bias` are the values of the first projection."""
    routing = _Routing._make(torch.cat([as_rows(part) for part in parts]) for parts in zip(*batches, strict=True))
    experts = _Experts(MoEArgs.of(site.node), routing, up, up_bias)
    return {x.name: _calibrate_stack(x, x is site.down, experts, weights, method) for x in site.matrices}
