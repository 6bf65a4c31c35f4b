"""Estimates one layout of a model under steady load, from the costs of its prefill and decode steps."""

import contextlib
import functools
import math
from collections import defaultdict

from tensorcast.config.engine_defaults import MAX_BATCH
from tensorcast.config.options import Options
from tensorcast.cost.model.events import Event, StepCost
from tensorcast.cost.model.kernels import OURS
from tensorcast.cost.model.memory import Memory
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.sizes import MAX_TOKENS, NO_CACHE, StepSizes, largest
from tensorcast.estimator.trace_cache import NotOneGraph, NotPaged, TraceCache
from tensorcast.planner.hybrid_steps import HybridSteps, looks_recurrent
from tensorcast.planner.paged_steps import PagedSteps
from tensorcast.planner.serving_estimate import ServingEstimate
from tensorcast.planner.static_steps import StaticSteps
from tensorcast.planner.steady_state import Latency, latency, overheads_of
from tensorcast.planner.steps import Scenario, Steps

ASSUMPTIONS = (
    "The batch is always full and all requests are alike. Tokenizing, the network and cached prefixes are left out."
)


def _time_category(event: Event) -> str:
    """Name the bottleneck that an op's time counts towards."""
    if event.is_collective:
        return "communication"
    if event.category == "attention":
        return "attention"
    if not event.flops:
        return "small kernels"
    return "compute" if event.bound == "compute" else "reading weights"


def _steps_of_other_engine(spec: ModelSpec, traces: TraceCache, options: Options, scenario: Scenario) -> Steps:
    static = None if looks_recurrent(spec) else StaticSteps(traces, options, scenario)
    if static is None or static.has_states:
        with contextlib.suppress(NotPaged, NotOneGraph):
            hybrid = HybridSteps(traces, options, scenario)
            if hybrid.has_state_slots():
                return hybrid
    return static or StaticSteps(traces, options, scenario)


def _steps_of(spec: ModelSpec, options: Options, scenario: Scenario) -> Steps:
    traces = TraceCache(spec, options)
    if options.engine != OURS:
        return _steps_of_other_engine(spec, traces, options, scenario)
    try:
        return PagedSteps(traces.paged(), options, scenario)
    except NotPaged as cause:
        note = f"The model cannot be paged, because {cause}. It is estimated over a static cache."
    except NotOneGraph as cause:
        note = f"The model is estimated over a static cache, because its paged step cannot be traced: {cause}"
    steps = StaticSteps(traces, options, scenario)
    steps.notes.append(note)
    return steps


class ServingModel:
    """An analytic model of one server."""

    def __init__(self, spec: ModelSpec, options: Options, scenario: Scenario) -> None:
        assert options.hardware is not None
        self.options = options
        self.gpu = options.hardware
        self.layers = spec.layers
        self.estimate = functools.cache(self._estimate)
        self.steps = _steps_of(spec, options, scenario)
        self.trace = self.steps.trace
        self.workload = self.steps.workload
        self.batch_limit = scenario.max_batch or (MAX_BATCH if options.engine == OURS else None)
        self.omitted = self.trace.omitted if self.steps.has_cache() else [*self.trace.omitted, NO_CACHE]
        calls = [call for op in self.trace.graph.ops for call in op.work.calls]
        self.experts_format = next((call.format for call in calls if call.kind == "experts"), None)

    def memory(self, batch: int) -> Memory:
        return self.steps.memory(batch, counted=not self.omitted)

    def largest_batch(self, capacity: float) -> int:
        """Return the largest batch that needs at most `capacity` bytes, or 0."""
        one_request = self.memory(1)
        by_cache = int(capacity - one_request.weights) // max(one_request.kv_cache, 1)
        by_tokens = MAX_TOKENS // (self.workload.input_len + self.workload.output_len)
        return largest(lambda batch: self.memory(batch).needed <= capacity, 1, min(by_cache, by_tokens) + 1) or 0

    @functools.cached_property
    def max_batch(self) -> int:
        return self.largest_batch(self.gpu.memory)

    def num_running(self, batch: int) -> int:
        """Return how many requests of a batch run at once. The others wait in the queue."""
        return min(batch, self.max_batch or batch, self.batch_limit or batch, self.workload.saturating_batch)

    def _unknown_ops(self, decode: StepCost) -> list[str]:
        """List the ops without a cost formula in prefill and in decode, which may have a graph of its own."""
        in_prefill = {op.name for op in self.trace.graph.ops if not op.work.known}
        return sorted(in_prefill | {event.name for event, _ in decode.runs if not event.known})

    def _notes(self, decode: StepCost, batch: int, running: int) -> list[str]:
        notes = [ASSUMPTIONS, *decode.notes, *self.omitted]
        if self.options.engine == OURS:
            notes.append("No overhead is fitted for tensorcast's own engine, so its host time is left out too.")
        if running < batch:
            causes = {self.batch_limit: "The engine's max_batch allows", self.max_batch: "The cache holds"}
            cause = causes.get(running, "Prefill fills every step at")
            notes.append(f"{cause} {running} requests, and the others wait in the queue.")
        if self.layers:
            notes.append(f"Only the first {self.layers} layers are counted.")
        notes += self.steps.notes
        if any(event.extrapolated_s for event, _ in decode.runs):
            notes.append("Some kernels' times use the parameters of another GPU, engine or format.")
        if unknown := self._unknown_ops(decode):
            notes.append(f"Incomplete: no formula for {', '.join(unknown)}")
        return notes + StepSizes(batch, self.workload.output_len, self.workload.input_len).past(self.trace.limit)

    def _bottleneck(self, decode: StepCost, mean: Latency[float]) -> str:
        seconds = defaultdict[str, float](float)
        seconds["prefill"] = mean.stalled if self.workload.output_len > 1 else math.inf
        seconds["the host"] = mean.host
        for event, count in decode.runs:
            seconds[_time_category(event)] += event.latency_s * count
        return max(seconds, key=seconds.__getitem__)

    def _estimate(self, batch: int) -> ServingEstimate:
        running = self.num_running(batch)
        output_len = self.workload.output_len
        mix, times, decode, prefill_chunk = self.steps.timed(running)
        mean = latency(running, output_len, mix, times, overheads_of(self.options.engine, self.experts_format))
        requests_per_s = running / float(mean.end_to_end(output_len))
        requests_per_s_per_gpu = requests_per_s / self.options.parallel.tensor_parallel_size
        return ServingEstimate(
            ttft_s=float(mean.queued_ttft(output_len, batch, running)),
            tpot_s=float(mean.tpot),
            tokens_per_s_per_gpu=requests_per_s_per_gpu * output_len,
            requests_per_s_per_gpu=requests_per_s_per_gpu,
            batch=batch,
            max_batch=self.max_batch,
            prefill_chunk=prefill_chunk,
            memory=self.memory(batch),
            bottleneck=self._bottleneck(decode, mean),
            complete=self.trace.quant_understood
            and not (self._unknown_ops(decode) or self.omitted or decode.has_fallbacks),
            hardware=self.gpu,
            notes=tuple(self._notes(decode, batch, running)),
        )
