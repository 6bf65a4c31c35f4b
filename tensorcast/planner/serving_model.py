"""Estimates one layout of a model under steady load, from the costs of its prefill and decode steps."""

import functools
import math
from typing import NamedTuple

from tensorcast.config.engine_defaults import MAX_BATCH, MAX_PREFILLS
from tensorcast.config.options import Options
from tensorcast.cost.model.kernels import OURS
from tensorcast.cost.model.memory import Memory
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.sizes import MAX_TOKENS, NO_CACHE, StepSizes, largest_within
from tensorcast.planner.engine_overheads import queueing_of
from tensorcast.planner.engine_steps import steps_of
from tensorcast.planner.expected_error import expected_error, features_of
from tensorcast.planner.paged_steps import PagedSteps
from tensorcast.planner.serving_estimate import ServingEstimate
from tensorcast.planner.speculation import Speculation
from tensorcast.planner.steady_state import BatchMix, Latency, batch_mix, latency, queue_wait
from tensorcast.planner.steps import Scenario, Step, StepTime, time_of, total_time

ASSUMPTIONS = "The batch is always full and all requests are alike. The network to the clients is left out."
BOTTLENECKS = {"weights": "reading weights", "small_kernels": "small kernels", "host": "the host"}
WAITED_STEPS = 1.5  # by a new request: the rest of the step that runs, and the one that is launched already
MOST_UTILIZATION = 0.9  # of the queue for prefill; beyond it, requests wait to be admitted instead


class SteadySteps(NamedTuple):
    """The two kinds of step of a server under a steady load."""

    mix: BatchMix[float]
    decode: StepTime
    mixed_s: float
    prefill_chunk: int


class PrefillWorker(NamedTuple):
    """One worker that only prefills."""

    model: "ServingModel"
    batch: int  # the prompts in one step of a data-parallel rank
    requests_per_s: float  # the most that the whole worker sustains
    seconds: float  # for one prompt, when it is alone
    full_step_s: float  # for `batch` prompts
    memory: Memory
    gpus: int


class DecodeWorker(NamedTuple):
    """One worker that only decodes, while each data-parallel rank has `batch` requests."""

    model: "ServingModel"
    batch: int
    step: StepTime  # of the requests that run at once
    tpot_s: float
    requests_per_s: float  # of the whole worker
    max_batch: int
    memory: Memory
    gpus: int


def bottleneck_of(decode: StepTime, stalled_s: float = 0.0) -> str:
    """Name what takes most of a decode step, to which other requests' prompts add `stalled_s`."""
    seconds = {"prefill": stalled_s, **decode._asdict()}
    cause = max(seconds, key=seconds.__getitem__)
    return BOTTLENECKS.get(cause, cause)


class ServingModel:
    """An analytic model of one server. It may also stand for a worker in either pool of a split deployment."""

    def __init__(self, spec: ModelSpec, options: Options, scenario: Scenario) -> None:
        assert options.hardware is not None
        self.spec = spec
        self.options = options
        self.scenario = scenario
        self.gpu = options.hardware
        self.estimate = functools.cache(self._estimate)
        self._steady_steps = functools.cache(self._find_steady_steps)
        self.as_prefill = functools.cache(self._as_prefill)
        self.as_decode = functools.cache(self._as_decode)
        self.memory = functools.cache(self._memory)
        self.steps = steps_of(spec, options, scenario)
        self.speculation = Speculation(spec, options, scenario, self.steps) if scenario.speculative else None
        self.trace = self.steps.trace
        self.workload = self.steps.workload
        self.queueing = queueing_of(options.engine)
        # The data-parallel ranks that share layers, and so step together.
        self.lockstep_ranks = options.parallel.stage_size // options.parallel.tensor_parallel_size
        self.features = features_of(options.parallel, self.gpu, scenario)
        self.batch_limit = scenario.max_batch or (MAX_BATCH if options.engine == OURS else None)
        self.omitted = self.trace.omitted if self.steps.has_cache() else [*self.trace.omitted, NO_CACHE]
        # Our own engine runs one batch at a time through the pipeline of a model that it cannot page.
        is_pipelined = options.engine != OURS or isinstance(self.steps, PagedSteps)
        self.microbatches = options.parallel.pipeline_parallel_size if is_pipelined else 1
        calls = [call for op in self.trace.graph.ops for call in op.work.calls]
        self.experts_format = next((call.format for call in calls if call.kind == "experts"), None)
        cache_formats = {call.format for call in calls if call.kind in ("attention", "latent_decode")}
        self.kv_cache = options.kv_cache or ("fp8" if "fp8" in cache_formats else None)  # a config may declare it
        self.weights_format = next((call.format for call in calls if call.kind == "linear"), None)

    def _memory(self, batch: int) -> Memory:
        counted = not self.omitted
        memory = self.steps.memory(batch, counted)
        return self.speculation.with_drafter(memory, batch, counted) if self.speculation else memory

    def largest_batch(self, capacity: float) -> int:
        """Return the largest batch that needs at most `capacity` bytes, or 0."""
        one_request = self.memory(1)
        by_cache = int(capacity - one_request.weights) // max(one_request.kv_cache, 1)
        most_tokens = min(self.scenario.cache_tokens or MAX_TOKENS, MAX_TOKENS)
        by_tokens = most_tokens // (self.workload.input_len + self.workload.output_len)
        most = max(min(by_cache, by_tokens), 1)
        return largest_within(lambda batch: self.memory(batch).needed - capacity, 1, most) or 0

    @functools.cached_property
    def max_batch(self) -> int:
        return self.largest_batch(self.gpu.memory)

    def num_admitted(self, batch: int) -> int:
        """Return how many requests of a batch the cache and the engine's limit let in."""
        return min(batch, self.max_batch or batch, self.batch_limit or batch)

    def num_running(self, batch: int) -> int:
        """Return how many requests of a batch run at once. The others wait in the queue."""
        return min(self.num_admitted(batch), self.workload.saturating_batch * self.microbatches)

    def stage_times(self, step: Step) -> list[StepTime]:
        """Return the time that each pipeline stage takes for a step, with any speculation."""
        stages = self.steps.stage_times(step)
        if self.speculation:
            added = self.speculation.added_time(step).scaled(1 / len(stages))
            stages = [total_time([stage, added]) for stage in stages]
        return stages

    def step_time(self, step: Step, in_flight: int = 1) -> StepTime:
        """Return the time from a step to the next step of the same requests, while so many steps are in a pipeline."""
        stages = self.stage_times(step)
        whole = total_time(stages)
        slowest_s = max(stage.seconds for stage in stages)
        return whole.scaled(max(in_flight * slowest_s / whole.seconds, 1))

    def step_seconds(
        self, decodes: float, context: float, prefill_tokens: float = 0, prefills: float = 0, prefill_context: float = 0
    ) -> float:
        """Return the time of one step through all stages, with the engine's overheads. `Step` explains the sizes."""
        prefills = prefills or min(prefill_tokens, 1)
        return self.step_time(Step(decodes, context, prefill_tokens, prefills, prefill_context)).seconds

    def decode_step(self, batch: float) -> Step:
        """Return the mean decode step of one microbatch, while `batch` requests decode."""
        return Step(max(batch / self.microbatches, 1), self.workload.mean_context)

    def prefill_step(self, tokens: float, decodes: float = 0) -> Step:
        """Return the mean step that has so many prompt tokens."""
        load = self.workload
        context = load.cached_len + max(load.new_tokens - tokens, 0) / 2
        return Step(decodes, load.mean_context, tokens, max(tokens / load.new_tokens, 1), context)

    def steady_sizes(self, batch: int) -> tuple[BatchMix[float], Step, Step]:
        """Return the mix of steps while `batch` requests run, a decode step and a mixed step.

        In a pipeline, the mix counts rounds of all microbatches. They keep their order, so one prompt delays them all.
        """
        chunk = self.workload.prefill_chunk
        in_flight = min(self.microbatches, batch)
        mix = batch_mix(batch, self.workload._replace(prefill_chunk=chunk * in_flight))
        one_prompt = self.workload.new_tokens / self.workload.num_chunks
        tokens = max(mix.prompt_tokens / in_flight, one_prompt)
        decode = self.decode_step(min(mix.decodes + 1, batch))
        return mix, decode, self.prefill_step(tokens, min(mix.decodes, batch - 1) / in_flight)

    def _find_steady_steps(self, batch: int) -> SteadySteps:
        if not isinstance(self.steps, PagedSteps) or self.microbatches > 1:
            mix, decode, mixed = self.steady_sizes(batch)
            in_flight = min(self.microbatches, batch)
            mixed_s = self.step_time(mixed, in_flight).seconds
            return SteadySteps(mix, self.step_time(decode, in_flight), mixed_s, self.workload.prefill_chunk)
        mix, mixed_s, cost, chunk = self.steps.timed(batch)  # which follows our scheduler's choice of a chunk
        if self.speculation is None:
            return SteadySteps(mix, time_of(cost), mixed_s, chunk)
        decode = self.decode_step(min(mix.decodes + 1, batch))
        mixed_s += self.speculation.added_time(
            self.prefill_step(mix.prompt_tokens, min(mix.decodes, batch - 1))
        ).seconds
        return SteadySteps(mix, self.step_time(decode), mixed_s, chunk)

    @functools.cached_property
    def for_prompts(self) -> "ServingModel":
        """The same server for requests that end with their first token."""
        if self.scenario.output_len == 1:
            return self
        return ServingModel(self.spec, self.options, self.scenario._replace(output_len=1))

    def _prefill_seconds(self, prompts: int, in_flight: int) -> float:
        """Return the time to prefill some prompts together, in equal chunks."""
        tokens = prompts * self.workload.new_tokens
        chunks = math.ceil(tokens / self.workload.prefill_chunk)
        return chunks * self.step_time(self.prefill_step(tokens / chunks), in_flight).seconds

    def _as_prefill(self, batch: int | None = None) -> PrefillWorker:
        """Estimate a worker whose steps each take `batch` prompts, by default as many as fill a chunk."""
        model = self.for_prompts
        load = model.workload
        in_chunk = max(load.prefill_chunk // load.new_tokens, 1)
        if isinstance(model.steps, PagedSteps):
            in_chunk = min(in_chunk, MAX_PREFILLS)
        prompts = model.num_admitted(min(batch or in_chunk, in_chunk))
        layout = self.options.parallel
        in_flight = self.microbatches
        full_step_s = model._prefill_seconds(prompts, in_flight)
        requests_per_s = layout.data_parallel_size * prompts * in_flight / full_step_s
        # The chunks of one prompt follow each other through a pipeline.
        overlap = (load.num_chunks + in_flight - 1) / (load.num_chunks * in_flight)
        seconds = model._prefill_seconds(1, 1) * overlap
        memory = model.memory(prompts * in_flight)
        return PrefillWorker(model, prompts, requests_per_s, seconds, full_step_s, memory, layout.world_size)

    def _tpot_s(self, step_s: float) -> float:
        load = self.workload
        return step_s * load.decode_steps / (load.output_len - 1) if load.output_len > 1 else step_s

    def _as_decode(self, batch: int) -> DecodeWorker:
        """Estimate a worker whose requests arrive with their KV cache."""
        running = self.num_admitted(batch)
        step = self.step_time(self.decode_step(running), min(self.microbatches, running))
        layout = self.options.parallel
        requests_per_s = layout.data_parallel_size * running / (step.seconds * max(self.workload.decode_steps, 1))
        tpot_s = self._tpot_s(step.seconds)
        return DecodeWorker(
            self, batch, step, tpot_s, requests_per_s, self.max_batch, self.memory(batch), layout.world_size
        )

    @functools.cached_property
    def _coverage(self) -> tuple[bool, list[str]]:
        """Tell whether every op is counted, with the notes that hold at any batch size."""
        decode = self.steps.step_cost(self.decode_step(1))
        notes = [*decode.notes, *self.omitted]
        if self.spec.layers:
            notes.append(f"Only the first {self.spec.layers} layers are counted.")
        notes += self.steps.notes
        if self.speculation:
            notes += self.speculation.notes
        if any(event.extrapolated_s for event, _ in decode.runs):
            notes.append("Some kernels' times use the parameters of another GPU, engine or format.")
        # Decode may have a graph of its own.
        unknown = {op.name for op in self.trace.graph.ops if not op.work.known}
        unknown |= {event.name for event, _ in decode.runs if not event.known}
        if unknown:
            notes.append(f"Incomplete: no formula for {', '.join(sorted(unknown))}")
        return self.trace.quant_understood and not (unknown or self.omitted or decode.has_fallbacks), notes

    @property
    def complete(self) -> bool:
        return self._coverage[0]

    @property
    def step_notes(self) -> list[str]:
        return self._coverage[1]

    def notes(self, batch: int, running: int) -> list[str]:
        """Return the notes for an estimate in which `running` of `batch` requests run at once."""
        notes = [ASSUMPTIONS, *self.step_notes]
        if self.options.engine == OURS:
            notes.append("No overhead is fitted for tensorcast's own engine, so its host time is left out too.")
        notes += StepSizes(1, self.scenario.output_len, self.scenario.input_len).past(self.trace.limit)
        if running < batch:
            causes = {self.batch_limit: "The engine's max_batch allows", self.max_batch: "The cache holds"}
            cause = causes.get(running, "Prefill fills every step at")
            notes.append(f"{cause} {running} requests, and the others wait in the queue.")
        return notes

    def _latency(self, running: int) -> Latency[float]:
        mix, decode, mixed_s, _ = self._steady_steps(running)
        decode_steps = self.workload.decode_steps
        return latency(running, self.lockstep_ranks, decode_steps, mix, decode.seconds, mixed_s, self.queueing)

    def random_ttft_s(self, running: int, requests_per_s: float, admission_s: float = 0.0) -> float:
        """Return the mean time to first token when a rank gets random arrivals, and not a benchmark's bursts.

        A request runs beside `running` - 1 others, and waits for earlier prompts or else `admission_s` for a place.
        """
        mix, _, mixed_s, _ = self._steady_steps(running)
        mean = self._latency(running)
        prefilling = mean.stalled / mean.step
        # A full chunk also waits for the decodes of its step.
        full_chunks = (running - 1) / (self.workload.saturating_batch * self.microbatches)
        utilization = min(prefilling + full_chunks * (1 - prefilling), MOST_UTILIZATION)
        queued_s = max(queue_wait(utilization / requests_per_s, utilization), admission_s)
        steps_s = min(running - 1, 1) * WAITED_STEPS * mean.step
        own_s = (mix.steps - self.workload.decode_steps) * mixed_s
        return float(self.queueing.front_end_s + steps_s + queued_s + own_s)

    def _estimate(self, batch: int, workers: int = 1) -> ServingEstimate:
        running = self.num_running(batch)
        load = self.workload
        layout = self.options.parallel
        _, decode, _, prefill_chunk = self._steady_steps(running)
        mean = self._latency(running)
        requests_per_s_per_gpu = running / float(mean.end_to_end) / layout.ranks_per_dp_rank
        error = expected_error(self.options.engine, [self.gpu], self.features)
        return ServingEstimate(
            ttft_s=float(mean.queued_ttft(batch, running)),
            tpot_s=self._tpot_s(float(mean.step)),
            tokens_per_s_per_gpu=requests_per_s_per_gpu * load.output_len,
            requests_per_s_per_gpu=requests_per_s_per_gpu,
            requests_per_s=requests_per_s_per_gpu * layout.world_size * workers,
            total_gpus=layout.world_size * workers,
            workers=workers,
            batch=batch,
            max_batch=self.max_batch,
            prefill_chunk=prefill_chunk,
            kv_cache=self.kv_cache,
            memory=self.memory(batch),
            bottleneck=bottleneck_of(decode, mean.stalled if load.output_len > 1 else math.inf),
            complete=self.complete,
            hardware=self.gpu,
            error=error,
            notes=(*self.notes(batch, running), *error.unmeasured),
        )
