"""The two passes of a calibration over a model's sites: smoothing, and then rounding."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorcast.calibration.experts import ExpertInputs, calibrate_experts, round_experts, smooth_experts
from tensorcast.calibration.folding import Fold, find_expert_fold, find_fold
from tensorcast.calibration.journal import Journal, Step, as_step, record_in
from tensorcast.calibration.linears import SiteInputs, calibrate_linears
from tensorcast.calibration.samples import Batch
from tensorcast.calibration.sites import CacheSite, ExpertSite, LinearSite, Matrix, ReuseSite
from tensorcast.calibration.smoothing import find_smoothing, representable, sample_rows, summarize
from tensorcast.calibration.statistics import check_finite
from tensorcast.calibration.streams import Stream
from tensorcast.calibration.tracing import Trace, rows_at
from tensorcast.calibration.values import Factor, Weights
from tensorcast.config.calibration import Method
from tensorcast.config.formats import QuantFormat
from tensorcast.config.options import enclosing
from tensorcast.ops.moe import MoEArgs
from tensorcast.ops.quantize import static_scale
from tensorcast.utils import progress

SMOOTHING_ROWS = 2**15  # smoothing needs only each channel's size, so it takes about this many rows of the samples


class Calibrator:
    """Fills in `weights.result`, one site at a time."""

    def __init__(self, traces: Sequence[Trace], batches: Sequence[Batch], weights: Weights, journal: Journal) -> None:
        self.traces = traces
        self.batches = batches
        self.weights = weights
        self.journal = journal
        self.sites = traces[0].sites
        used = set(map(id, traces[0].tensors.values()))
        self.unused_matrices = [name for name, x in weights.parameters.items() if x.ndim > 1 and id(x) not in used]
        self.scale_groups: dict[int, list[Matrix]] = defaultdict(list)
        for matrix in (matrix for site in self.sites for matrix in site.matrices):
            if matrix.scale_group is not None:
                self.scale_groups[matrix.scale_group].append(matrix)

    def smooth(self, method: Method) -> None:
        """Choose the smoothing scales of every site, on the original model."""
        most_rows = max(rows_at(self.traces, index) for index in range(len(self.sites)))
        some = slice(None, None, max(most_rows // SMOOTHING_ROWS, 1))
        traces = self.traces[some]
        stream = Stream(traces, self.batches[some], self.weights, quantized=False)

        def search(index: int, fold: Fold, matrices: Sequence[Matrix]) -> Step:
            batches = (x for x, *_ in stream.inputs(index))
            inputs = summarize(batches, matrices, rows_at(traces, index), method)
            readers = [sample_rows(self.weights.matrix(matrix), matrix.scheme) for matrix in matrices]
            return {
                "scales": representable(
                    find_smoothing(fold.channels, fold.is_free, readers, inputs), fold, self.weights
                )
            }

        def search_experts(index: int, site: ExpertSite) -> Step:
            return {"scales": smooth_experts(site, _expert_inputs(site, index, stream), self.weights, method)}

        changes: list[tuple[str, Factor]] = []
        smoothed: set[str] = set()  # the matrices whose columns have their scales
        for index, site in enumerate(progress.counted(self.sites, "smoothing")):
            if not isinstance(site, LinearSite | ExpertSite):
                continue
            fold = None if site.name in smoothed else find_fold(site.x)
            matrices = [] if fold is None or self._has_unseen_readers(fold) else self._readers(fold)
            smoothed.update(matrix.name for matrix in matrices)
            if fold is not None and matrices:
                step = self.journal.step(f"smoothing-{index}", functools.partial(search, index, fold, matrices))
                changes += fold.factors(step["scales"])
            inner = find_expert_fold(site.node) if isinstance(site, ExpertSite) and site.down else None
            if inner is not None and isinstance(site, ExpertSite):
                step = self.journal.step(f"expert-smoothing-{index}", functools.partial(search_experts, index, site))
                changes += inner.factors(step["scales"])
        for name, factor in changes:
            self.weights.result.factors.setdefault(name, []).append(factor)
        self.weights.release()

    def _has_unseen_readers(self, fold: Fold) -> bool:
        """Tell whether the module around a fold has a matrix that this graph does not use, such as an idle adapter.

        In another call it might read the smoothed channels.
        """
        names = [axis.name for axis in (*fold.source, *(axis for axis, _ in fold.readers))]
        module = max(set.intersection(*({"", *enclosing(name)[:-1]} for name in names)), key=len)
        return any(not module or name.startswith(f"{module}.") for name in self.unused_matrices)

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
        matrices = [matrix for site in self.sites for matrix in site.matrices]
        in_parts = {matrix.parameter for matrix in matrices if matrix.name != matrix.parameter}
        result.parts = {name: [matrix for matrix in matrices if matrix.parameter == name] for name in in_parts}
        for index, site in enumerate(progress.counted(self.sites, "calibrating")):
            if isinstance(site, ReuseSite):
                continue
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
                result.records[matrix.name] = record_in(step, matrix.name)
                result.schemes[matrix.name] = matrix.scheme
            self.weights.release()

    def _amax(self, matrix: Matrix) -> Tensor:
        """Return the largest magnitude in a matrix, and in those that share its global scale."""
        group = [matrix] if matrix.scale_group is None else self.scale_groups[matrix.scale_group]
        return torch.stack([self.weights.matrix(member).abs().amax().float() for member in group]).amax()

    def _round_linears(
        self, site: LinearSite, index: int, stream: Stream, original: Stream | None, method: Method
    ) -> Step:
        def quantized_inputs() -> Iterator[list[Any]]:
            yield from stream.inputs(index)
            if site.reuses:  # a stream of its own runs ahead, through these weights as they still are
                ahead = Stream(self.traces, self.batches, self.weights, stream.quantized)
                for reuse in site.reuses:
                    yield from ahead.inputs(reuse)

        original_inputs = None
        if original is not None and not site.reuses:  # one weight cannot correct the drift of several uses
            original.move_to(index)
            original_inputs = functools.partial(original.inputs, index)
        rows = sum(rows_at(self.traces, use) for use in (index, *site.reuses))
        inputs = SiteInputs(rows, quantized_inputs, original_inputs)
        amaxes = {matrix.name: self._amax(matrix) for matrix in site.matrices}
        return as_step(calibrate_linears(site, inputs, self.weights, method, amaxes))

    def _round_experts(self, site: ExpertSite, index: int, stream: Stream, method: Method) -> Step:
        if not method.searches_scales:
            return as_step(round_experts(site, self.weights))
        return as_step(calibrate_experts(site, _expert_inputs(site, index, stream), self.weights, method))


def _expert_inputs(site: ExpertSite, index: int, stream: Stream) -> ExpertInputs:
    stream.move_to(index)
    args = MoEArgs.of(site.node)
    up, bias = stream.read_constant(args.up.weight), stream.read_constant(args.up.bias)
    return ExpertInputs(args, stream.inputs(index), up, bias)


def _cache_scales(site: CacheSite, index: int, stream: Stream, format: QuantFormat) -> Step:
    peaks = torch.stack([torch.stack([x.abs().amax().float() for x in pair]) for pair in stream.inputs(index)]).amax(0)
    check_finite(peaks, site.name)
    return {"keys": static_scale(peaks[0], format), "values": static_scale(peaks[1], format)}
