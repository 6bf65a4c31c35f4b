"""The two passes of a calibration over a model's sites: smoothing, and then rounding."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from tensorcast.calibration.activations import static_scale
from tensorcast.calibration.experts import calibrate_experts, round_experts
from tensorcast.calibration.folding import Fold, find_fold
from tensorcast.calibration.journal import Journal, Step
from tensorcast.calibration.linears import SiteInputs, calibrate_linears
from tensorcast.calibration.samples import Batch
from tensorcast.calibration.sites import CacheSite, ExpertSite, LinearSite, Matrix
from tensorcast.calibration.smoothing import find_smoothing, summarize
from tensorcast.calibration.statistics import check_finite
from tensorcast.calibration.streams import Stream
from tensorcast.calibration.tracing import Trace, rows_at
from tensorcast.calibration.values import Factor, Weights
from tensorcast.config.calibration import Method
from tensorcast.config.formats import QuantFormat
from tensorcast.ops.moe import MoEArgs
from tensorcast.utils import progress
from tensorcast.weights.quantized import QuantizedWeight

SMOOTHING_ROWS = 2**15  # smoothing needs only each channel's size, so it takes about this many rows of the samples


def _as_step(records: dict[str, QuantizedWeight]) -> Step:
    fields = ((name, field, part) for name, record in records.items() for field, part in record._asdict().items())
    return {f"{name}:{field}": part for name, field, part in fields if part is not None}


def _record_in(step: Step, name: str) -> QuantizedWeight:
    return QuantizedWeight._make(step.get(f"{name}:{field}") for field in QuantizedWeight._fields)


class Calibrator:
    """Fills in `weights.result`, one site at a time."""

    def __init__(self, traces: Sequence[Trace], batches: Sequence[Batch], weights: Weights, journal: Journal) -> None:
        self.traces = traces
        self.batches = batches
        self.weights = weights
        self.journal = journal
        self.sites = traces[0].sites
        self.scale_groups: dict[int, list[Matrix]] = defaultdict(list)
        for matrix in (matrix for site in self.sites for matrix in site.matrices):
            if matrix.scale_group is not None:
                self.scale_groups[matrix.scale_group].append(matrix)

    def smooth(self) -> None:
        """Choose the smoothing scales of every site, on the original model."""
        most_rows = max(rows_at(self.traces, index) for index in range(len(self.sites)))
        some = slice(None, None, max(most_rows // SMOOTHING_ROWS, 1))
        traces = self.traces[some]
        stream = Stream(traces, self.batches[some], self.weights, quantized=False)

        def search(index: int, fold: Fold, matrices: Sequence[Matrix]) -> Step:
            batches = (x for x, *_ in stream.inputs(index))
            inputs = summarize(batches, rows_at(traces, index), matrices[0].name)
            return {"scales": find_smoothing(fold, matrices, inputs, self.weights)}

        factors: dict[str, list[Factor]] = defaultdict(list)
        smoothed: set[object] = set()  # the readers whose columns have their scales
        for index, site in enumerate(progress.counted(self.sites, "smoothing")):
            if isinstance(site, CacheSite) or (isinstance(site, ExpertSite) and site.up is None):
                continue
            fold = find_fold(site.x)
            if fold is None or site.name in smoothed:
                continue
            matrices = self._readers(fold)
            smoothed.update(matrix.name for matrix in matrices)
            if matrices:
                step = self.journal.step(f"smoothing-{index}", functools.partial(search, index, fold, matrices))
                for name, factor in fold.factors(step["scales"]):
                    factors[name].append(factor)
        self.weights.result.factors = dict(factors)
        self.weights.release()

    def _readers(self, fold: Fold) -> list[Matrix]:
        """Return the quantized matrices that read the same channels, as routed and shared experts do."""
        names = {axis.name for axis, channels in fold.readers if torch.equal(channels, fold.channels)}
        return [matrix for site in self.sites for matrix in site.matrices if matrix.name in names]

    def round(self, method: Method, cache_format: QuantFormat | None) -> None:
        """Quantize every site, each on the inputs that the sites before it give once they are quantized."""
        result = self.weights.result
        stream = Stream(self.traces, self.batches, self.weights, quantized=method.is_sequential)
        corrects_drift = method.compensates and method.is_sequential
        original = Stream(self.traces, self.batches, self.weights, quantized=False) if corrects_drift else None
        for index, site in enumerate(progress.counted(self.sites, "calibrating")):
            if isinstance(site, CacheSite):
                assert cache_format is not None
                compute = functools.partial(_cache_scales, site, index, stream, cache_format)
            elif isinstance(site, ExpertSite):
                compute = functools.partial(self._round_experts, site, index, stream, method)
            else:
                compute = functools.partial(self._round_linears, site, index, stream, original, method)
            step = self.journal.step(f"rounding-{index}", compute)
            if isinstance(site, CacheSite):
                result.cache_scales[site.name] = step["keys"], step["values"]
            for matrix in site.matrices:
                result.records[matrix.name] = _record_in(step, matrix.name)
                result.schemes[matrix.name] = matrix.scheme
            self.weights.release()

    def _amax(self, matrix: Matrix) -> Tensor:
        """Return the largest magnitude in a matrix, and in those that share its global scale."""
        group = [matrix] if matrix.scale_group is None else self.scale_groups[matrix.scale_group]
        return torch.stack([self.weights.matrix(member).abs().amax().float() for member in group]).amax()

    def _round_linears(
        self, site: LinearSite, index: int, stream: Stream, original: Stream | None, method: Method
    ) -> Step:
        original_inputs = None
        if original is not None and not site.is_reused:  # a correction for one use would spoil the others
            original.move_to(index)
            original_inputs = functools.partial(original.inputs, index)
        inputs = SiteInputs(rows_at(self.traces, index), functools.partial(stream.inputs, index), original_inputs)
        amaxes = {matrix.name: self._amax(matrix) for matrix in site.matrices}
        return _as_step(calibrate_linears(site, inputs, self.weights, method, amaxes))

    def _round_experts(self, site: ExpertSite, index: int, stream: Stream, method: Method) -> Step:
        if not method.searches_scales:
            return _as_step(round_experts(site, self.weights))
        stream.move_to(index)
        up = MoEArgs.of(site.node).up
        weight, bias = stream.read_constant(up.weight), stream.read_constant(up.bias)
        return _as_step(calibrate_experts(site, stream.inputs(index), weight, bias, self.weights, method))


def _cache_scales(site: CacheSite, index: int, stream: Stream, format: QuantFormat) -> Step:
    peaks = torch.stack([torch.stack([x.abs().amax().float() for x in pair]) for pair in stream.inputs(index)]).amax(0)
    check_finite(peaks, site.name)
    return {"keys": static_scale(peaks[0], format), "values": static_scale(peaks[1], format)}
