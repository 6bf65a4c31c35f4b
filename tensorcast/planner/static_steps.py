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
from tensorcast.planner.steady_state import BatchMix, StepTimes, Workload, batch_mix
from tensorcast.planner.steps import Scenario, TimedSteps, events_of, total_seconds
from tensorcast.utils.errors import TensorcastError

OTHERS_PREFILL_CHUNK = 8192  # the default of other engines, with which their overheads are fitted
TRACED_TOKENS = 64  # for each sequence, in the step that is traced first
FIRST_STEP = StepSizes(2, TRACED_TOKENS, TRACED_TOKENS)
LONG_STEP = FIRST_STEP._replace(tokens=OTHERS_PREFILL_CHUNK)


class SizedTrace(NamedTuple):
    """A cost trace, with the values of its expressions at the sizes of one step."""

    trace: CostTrace
    values: list[float]


class StaticSteps:
    """One trace serves prefill and decode, unless their graphs differ."""

    def __init__(self, traces: TraceCache, options: Options, scenario: Scenario) -> None:
        assert options.hardware is not None
        self.options = options
        self.gpu = options.hardware
        self.timer = timer_for(self.gpu, options.engine)
        prefill_chunk = scenario.prefill_chunk or OTHERS_PREFILL_CHUNK
        self.workload = Workload(scenario.input_len, scenario.output_len, prefill_chunk)
        self._traces = traces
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

    def _decode_step(self, batch: float, context: int) -> SizedTrace:
        sizes = StepSizes(max(round(batch), 1), 1, context)
        has_own_graph = self.has_states or self.has_fixed_length or self.options.parallel.sequence_parallel
        trace = self._trace(sizes if has_own_graph else sizes._replace(tokens=2))
        return SizedTrace(trace, trace.evaluator.values(sizes.named()))

    def _mixed_step(self, mix: BatchMix[float], last_chunk: bool = False) -> SizedTrace:
        """Return a step of decodes plus a prompt's average or last chunk. Its decodes count as prefill tokens."""
        prompt = self.workload.input_len
        share_computed = 1 if last_chunk else 0.5
        if self.has_fixed_length:
            length = TRACED_TOKENS
            context = max((prompt - TRACED_TOKENS) * share_computed, 1)
        else:
            length = max(round(min(mix.prompt_tokens, prompt)), 2)
            # With states, a text's first step has a graph of its own, which costs the same.
            context = max((prompt - mix.prompt_tokens) * share_computed, int(self.has_states))
        tokens = mix.prompt_tokens + max(mix.decodes - 1, 0)
        sequences = max(tokens / length, 1)  # a fraction, so that the time grows smoothly with the batch
        sizes = StepSizes(math.ceil(sequences), length, round(context))
        trace = self._trace(sizes)
        return SizedTrace(trace, trace.evaluator.values(sizes.named() | {"batch": sequences}))

    def _largest_step(self, batch: int) -> SizedTrace:
        """Return the step that needs most memory: a full prefill chunk beside the requests that decode."""
        prompt_tokens = min(self.workload.prefill_chunk, batch * self.workload.input_len)
        mix = BatchMix[float](steps=1, mixed_steps=1, prompt_tokens=prompt_tokens, decodes=batch)
        return self._mixed_step(mix, last_chunk=True)

    def memory(self, batch: int, counted: bool) -> Memory:
        decode, decode_values = self._decode_step(batch, self.workload.input_len + self.workload.output_len - 1)
        mixed, mixed_values = self._largest_step(batch)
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

    def timed(self, batch: int) -> TimedSteps:
        mix = batch_mix(batch, self.workload)
        decode = self._cost(self._decode_step(min(mix.decodes + 1, batch), self.workload.mean_context))
        attention = events_of(decode, "attention")
        recurrent = []
        if self.has_fixed_length:
            recurrent = [(event, count) for event, count in decode.runs if not event.name.startswith("tensorcast.")]
        times = StepTimes[float](
            decode=decode.seconds,
            experts=total_seconds(events_of(decode, "experts")),
            prefill=self._cost(self._mixed_step(mix)).seconds,
            decode_attention=total_seconds(attention + recurrent) * (batch - 1) / batch,
            attention_layers=sum(count for _, count in attention),
        )
        return TimedSteps(mix, times, decode, self.workload.prefill_chunk)

    def _cost(self, step: SizedTrace) -> StepCost:
        return step.trace.evaluator.step(step.values, self.timer)
