"""Calibrates the linears of one site.

By the time a site is reached, its input has drifted from the original model's, because the layers before it are
quantized. So GPTQ aims at the original model's outputs: the weights first move by the least-squares fit of that drift
to the input that they will really see. Where the result joins the residual stream, the stream's own drift counts too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorcast.calibration.activations import as_quantized
from tensorcast.calibration.gptq import Hessian, factorize
from tensorcast.calibration.rounding import round_matrices
from tensorcast.calibration.sites import LinearSite, Matrix
from tensorcast.calibration.statistics import add_product, as_rows, check_finite, column_squares
from tensorcast.calibration.values import Weights
from tensorcast.config.calibration import Method
from tensorcast.config.formats import Scheme
from tensorcast.ops.quantize import static_scale
from tensorcast.weights.quantized import QuantizedWeight, quantize_weight

HELD_OUT_SHARE = 4  # one row in this many, from the end, tests the fit of the drift
MAX_HELD_OUT = 4096
RIDGE = 4  # the fit is damped as GPTQ would be with this many times fewer rows, because most of the drift is noise

Inputs = Callable[[], Iterator[list[Any]]]  # gives each batch's x and residual, or None for the residual


@dataclass
class SiteInputs:
    """What arrives at a site."""

    rows: int
    quantized: Inputs  # in the model as it is quantized so far
    original: Inputs | None  # in the original model, if the drift is to be corrected


class _Sums:
    """X^T X of a site's inputs X, and drift^T X. The last rows are kept apart, to test the fit on unseen rows."""

    def __init__(self, width: int, rows: int, device: torch.device) -> None:
        self.gram = torch.zeros(width, width, dtype=torch.float32, device=device)
        self.cross: Tensor | None = None
        self.fitted_rows = rows - min(rows // HELD_OUT_SHARE, MAX_HELD_OUT)
        self.held_inputs: list[Tensor] = []
        self.held_drifts: list[Tensor] = []
        self.seen = 0

    def add(self, x: Tensor, drift: Tensor | None) -> None:
        fitted = len(x) if drift is None else max(self.fitted_rows - self.seen, 0)
        self.seen += len(x)
        if fitted:
            self._accumulate(x[:fitted], None if drift is None else drift[:fitted])
        if drift is not None and fitted < len(x):
            self.held_inputs.append(x[fitted:])
            self.held_drifts.append(drift[fitted:])

    def _accumulate(self, x: Tensor, drift: Tensor | None) -> None:
        add_product(self.gram, x, x)
        if drift is not None:
            if self.cross is None:
                self.cross = self.gram.new_zeros(drift.shape[1], x.shape[1])
            add_product(self.cross, drift, x)

    def _factorize(self, rows: float, name: str) -> Hessian:
        check_finite(self.gram.diagonal(), name)
        return factorize(self.gram[None], self.gram.new_full((1,), rows))

    def _fit(self, rows: int, name: str) -> Tensor:
        """Return the matrix F with drift ~ X F^T, by ridge regression."""
        assert self.cross is not None
        return self._factorize(rows / RIDGE, name).solve(self.cross[None])[0]

    def finish(self, name: str) -> tuple[Hessian, Tensor | None]:
        """Return the Hessian, and the fit of the drift, scaled by how much of it holds on the rows kept apart."""
        if self.cross is None or not self.held_inputs:
            return self._factorize(self.seen, name), None
        x, drift = torch.cat(self.held_inputs), torch.cat(self.held_drifts)
        predicted = x.float() @ self._fit(self.fitted_rows, name).T
        trust = ((predicted * drift).sum() / predicted.square().sum()).nan_to_num(0.0).clamp(0, 1)
        self._accumulate(x, drift)
        fit = self._fit(self.seen, name).mul_(trust)
        return self._factorize(self.seen, name), fit


def _token_weights(residual: Tensor) -> Tensor:
    """Weight each token by the inverse size of its residual stream, as the norms that read the stream will."""
    sizes = residual.float().square().mean(1, keepdim=True).sqrt()
    typical = sizes.median()
    return (typical / sizes.clamp(min=typical / 4)).nan_to_num(1.0).to(residual.dtype)


def _add_batches(
    sums: _Sums, inputs: SiteInputs, scheme: Scheme, input_scale: Tensor | None, weight: Tensor | None
) -> None:
    """Sum up all batches. With the `weight` of a linear that joins the residual stream, the drift is that stream's."""
    originals = inputs.original() if inputs.original else None
    for x, residual in inputs.quantized():
        x = as_rows(as_quantized(x, scheme, input_scale))
        if originals is None:
            sums.add(x, None)
            continue
        original_x, original_residual = next(originals)
        drift = as_rows(original_x) - x
        if weight is not None:
            drift = torch.addmm(as_rows(original_residual - residual), drift, weight.T)
            scale = _token_weights(torch.addmm(as_rows(original_residual), as_rows(original_x), weight.T))
            x, drift = x * scale, drift * scale
        sums.add(x, drift)


def _calibrate_scheme(
    site: LinearSite,
    matrices: Sequence[Matrix],
    inputs: SiteInputs,
    weights: Weights,
    method: Method,
    amaxes: Mapping[str, Tensor],
    input_scale: Tensor | None,
) -> list[QuantizedWeight]:
    """Quantize those of a site's matrices that have one scheme."""
    scheme = matrices[0].scheme
    dtype = weights.dtype(matrices[0])
    if scheme.head == "residual" or not method.searches_scales:
        return [quantize_weight(weights.matrix(x).to(dtype), scheme, amaxes[x.name]) for x in matrices]
    fit = None
    statistics: Hessian | Tensor
    joins_stream = site.residual is not None
    if method.compensates:
        sums = _Sums(matrices[0].width, inputs.rows, weights.device)
        _add_batches(sums, inputs, scheme, input_scale, weights.matrix(matrices[0]) if joins_stream else None)
        statistics, fit = sums.finish(site.name)
        del sums
    else:
        statistics = torch.stack([column_squares(as_rows(x)) for x, _ in inputs.quantized()]).sum(0, keepdim=True)
        check_finite(statistics, site.name)
    targets = [weights.matrix(matrix).float() for matrix in matrices]
    if fit is not None:
        check_finite(fit, site.name)
        targets = [target + (fit if joins_stream else target @ fit) for target in targets]
    stacks = [target[None] for target in targets]
    largest = [amaxes[matrix.name].reshape(1) for matrix in matrices]
    return [record.expert(0) for record in round_matrices(stacks, scheme, dtype, largest, statistics)]


def calibrate_linears(
    site: LinearSite, inputs: SiteInputs, weights: Weights, method: Method, amaxes: Mapping[str, Tensor]
) -> dict[str, QuantizedWeight]:
    """Return the record of each matrix at a site. `amaxes` has the magnitude that sets each one's global scale."""
    by_scheme = defaultdict(list)
    for matrix in site.matrices:
        by_scheme[matrix.scheme, weights.dtype(matrix)].append(matrix)
    records: dict[str, QuantizedWeight] = {}
    for (scheme, _), matrices in by_scheme.items():
        input_scale = None
        if scheme.static is not None:
            amax = torch.stack([x.abs().amax() for x, _ in inputs.quantized() if x.numel()]).amax()
            check_finite(amax, site.name)
            input_scale = static_scale(amax, scheme.activations)
        found = _calibrate_scheme(site, matrices, inputs, weights, method, amaxes, input_scale)
        records |= {x.name: record._replace(input_scale=input_scale) for x, record in zip(matrices, found, strict=True)}
    return records
