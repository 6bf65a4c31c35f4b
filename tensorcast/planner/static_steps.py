"""Estimates a server's steps from a model's graph over a static cache.

That stands in for other engines' graphs, and is what our own engine runs for a model that it cannot page.
"""

import math
from typing import NamedTuple

from tensorcast.config.options import Options
from tensorcast.cost.model.events import StepCost
from tensorcast.cost.model.kernels import OURS
from tensorcast.cost.model.memory import Memory
from tensorcast.cost.model.reserve import (
    SERVING_CUDA_GRAPHS,
    CudaGraphMemory,
    Reserve,
    graph_bytes,
    nccl_bytes,
    runtime_bytes,
)
from tensorcast.cost.model.timing import timer_for
from tensorcast.estimator.sizes import StepSizes, workspace
from tensorcast.estimator.trace_cache import NotOneGraph, TraceCache
from tensorcast.estimator.trace_store import CostTrace
from tensorcast.planner.engine_overheads import overheads_of, step_parts
from tensorcast.planner.kernel_times import KernelTimes, counter_for, with_cache_reads
from tensorcast.planner.steps import Scenario, Step, StepTime, time_of, total_time
from tensorcast.utils.errors import TensorcastError

OTHERS_PREFILL_CHUNK = 8192  # the default of other engines, with which their overheads are fitted
TRACED_TOKENS = 64  # for each sequence, in the step that is traced first
FIRST_STEP = StepSizes(2, TRACED_TOKENS, TRACED_TOKENS)
LONG_STEP = FIRST_STEP._replace(tokens=OTHERS_PREFILL_CHUNK)


class SizedTrace(NamedTuple):
    """A cost trace, with the values of its expressions at the sizes of one step."""

    trace: CostTrace
    values: list[float]

    def stages(self) -> list["SizedTrace"]:
        return [SizedTrace(stage, self.values) for stage in self.trace.stages]


class StaticSteps:
    """One trace serves prefill and decode, unless their graphs differ."""

    def __init__(self, traces: TraceCache, options: Options, scenario: Scenario) -> None:
        assert options.hardware is not None
        self.options = options
        self.gpu = options.hardware
        self.timer = timer_for(self.gpu, options.engine)
        self.workload = scenario.workload(scenario.prefill_chunk or OTHERS_PREFILL_CHUNK)
        self._traces = traces
        self._counter = counter_for(self.gpu, options.engine)
        self.trace = self._first_trace()
        self.has_states = self.trace.started is not None
        # A recurrent layer that has no op of ours loops over the prompt, so its graph holds for one length only.
        self.has_fixed_length = "tokens" in self.trace.fixed or (
            self.has_states and not self.trace.holds_for(LONG_STEP)
        )
        self.notes = []
        if self.has_fixed_length:
            self.notes.append(f"A prompt is estimated as a batch of chunks of {TRACED_TOKENS} tokens.")

    def _first_trace(self) -> CostTrace:
        return self._trace(FIRST_STEP)

    def has_cache(self) -> bool:
        return self.trace.evaluator.memory(self.trace.evaluator.values(FIRST_STEP.named())).kv_cache > 0

    def _trace(self, sizes: StepSizes) -> CostTrace:
        try:
            return self._traces(sizes)
        except NotOneGraph as cause:
            raise TensorcastError(
                f"a serving estimate needs one graph for all sizes, and for this model that fails ({cause}); "
                "estimate_step estimates single steps"
            ) from cause

    def _decode_step(self, batch: float, context: float) -> SizedTrace:
        sizes = StepSizes(max(round(batch), 1), 1, max(round(context), 1))
        has_own_graph = self.has_states or self.has_fixed_length or self.options.parallel.sequence_parallel
        trace = self._trace(sizes if has_own_graph else sizes._replace(tokens=2))
        return SizedTrace(trace, trace.evaluator.values(sizes.named()))

    def _mixed_step(self, step: Step) -> SizedTrace:
        """Return a step with prompt tokens. Its decodes count as more of those, without the reads of their caches."""
        length = max(round(step.prefill_tokens / max(step.prefills, 1)), 2)
        # With states, a text's first step has a graph of its own, which costs the same.
        context = max(step.prefill_context, int(self.has_states))
        if self.has_fixed_length:
            context = max(context + (length - TRACED_TOKENS) / 2, 1)
            length = TRACED_TOKENS
        # The number of sequences is a fraction, so that the time grows smoothly with the batch.
        sequences = max((step.prefill_tokens + step.decodes) / length, 1)
        sizes = StepSizes(math.ceil(sequences), length, round(context))
        trace = self._trace(sizes)
        return SizedTrace(trace, trace.evaluator.values(sizes.named() | {"batch": sequences}))

    def sized(self, step: Step) -> SizedTrace:
        return self._mixed_step(step) if step.prefill_tokens else self._decode_step(step.decodes, step.context)

    def _largest_step(self, batch: int) -> SizedTrace:
        """Return the step that needs most memory: a prompt's last full chunk beside the requests that decode."""
        load = self.workload
        tokens = min(load.prefill_chunk, batch * load.new_tokens)
        context = load.input_len - min(tokens, load.new_tokens)
        if self.has_fixed_length:
            context += (min(tokens, load.new_tokens) - TRACED_TOKENS) // 2
        return self._mixed_step(Step(batch - 1, load.mean_context, tokens, max(tokens / load.new_tokens, 1), context))

    def memory(self, batch: int, counted: bool) -> Memory:
        decode = self._decode_step(batch, self.workload.input_len + self.workload.output_len - 1)
        stages = zip(decode.stages(), self._largest_step(batch).stages(), strict=True)
        return max((self._stage_memory(*steps, counted) for steps in stages), key=lambda memory: memory.needed)

    def _stage_memory(self, decode_step: SizedTrace, largest_step: SizedTrace, counted: bool) -> Memory:
        decode, decode_values = decode_step
        mixed, mixed_values = largest_step
        weights, cache, decode_peak = decode.evaluator.memory(decode_values)
        peak = max(decode_peak, mixed.evaluator.memory(mixed_values).activations)
        logits = round(decode_values[decode.graph.outputs])
        cuda_graphs = [CudaGraphMemory(peak, logits)] * SERVING_CUDA_GRAPHS if self.options.cuda_graphs else []
        # Our static cache gives a sliding-window layer the whole length.
        beyond_windows = max(round(decode_values[decode.whole_cache]) - cache, 0)
        reserve = Reserve(
            runtime=runtime_bytes(self.gpu),
            nccl=nccl_bytes(decode.evaluator.collectives | mixed.evaluator.collectives, self.gpu),
            cuda_graphs=graph_bytes(cuda_graphs),
            cache_padding=beyond_windows if self.options.engine == OURS else 0,
        )
        activations = peak + workspace(self.gpu, self.options.engine)
        return Memory.on(self.gpu.memory, weights, cache, activations, reserve, counted)

    def _cost(self, step: SizedTrace) -> StepCost:
        return step.trace.evaluator.step(step.values, self.timer)

    def step_cost(self, step: Step) -> StepCost:
        return self._cost(self.sized(step))

    def _decodes_apart(self, step: Step) -> list[SizedTrace]:
        """Return the stages of a decode step whose reads of the cache are missing from `sized(step)`, if any are."""
        return self._decode_step(step.decodes, step.context).stages() if step.prefill_tokens and step.decodes else []

    def _kernels(self, stage: SizedTrace) -> KernelTimes[float]:
        return self._counter.count(stage.trace.graph, stage.values, self.options.parallel)

    def stage_kernels(self, step: Step) -> list[KernelTimes[float]]:
        """Return the kernels that each pipeline stage of another engine runs in a step."""
        kernels = [self._kernels(stage) for stage in self.sized(step).stages()]
        for index, stage in enumerate(self._decodes_apart(step)):
            kernels[index] = with_cache_reads(kernels[index], self._kernels(stage))
        return kernels

    def stage_times(self, step: Step) -> list[StepTime]:
        if self.options.engine != OURS:
            fit = overheads_of(self.options.engine)
            stages = self.stage_kernels(step)
            parts = (step_parts(kernels, step.decodes, step.prefill_tokens > 0, fit) for kernels in stages)
            return [StepTime(*map(float, stage)) for stage in parts]
        times = [time_of(self._cost(stage)) for stage in self.sized(step).stages()]
        for index, stage in enumerate(self._decodes_apart(step)):
            times[index] = total_time([times[index], StepTime(attention=time_of(self._cost(stage)).attention)])
        return times
