"""Estimates the steps of our own engine: its paged graph, at the sizes that it pads steps to, and its sampling."""

import functools
import math

from tensorcast.config.engine_defaults import (
    BLOCK_SIZE,
    GPU_MEMORY_UTILIZATION,
    MAX_BATCH,
    MAX_LENGTH,
    MAX_PREFILLS,
    PrefillChunks,
    choose_prefill_chunks,
    padded_size,
    prefill_budget,
)
from tensorcast.config.options import Options
from tensorcast.cost.model.evaluator import Values
from tensorcast.cost.model.events import BlockCall, BlockEvents, Event, StepCost
from tensorcast.cost.model.kernels import OURS
from tensorcast.cost.model.memory import Memory
from tensorcast.cost.model.reserve import Reserve, nccl_bytes, runtime_bytes
from tensorcast.cost.model.timing import timer_for
from tensorcast.engine.cache_sizes import CacheDemand, total_bytes
from tensorcast.engine.kv_cache_spec import KVCacheSpec
from tensorcast.engine.scheduler import StepLimits
from tensorcast.estimator.sizes import PagedSizes, largest, workspace
from tensorcast.estimator.trace_store import CostTrace
from tensorcast.planner.steady_state import BatchMix, batch_mix
from tensorcast.planner.steps import Scenario, Step, StepTime, TimedSteps, time_of

# How much longer a step of a running engine takes than its kernels do when each is timed alone. It is fitted to the
# steps of `benchmarks.simulation measure` on an H100.
SLOWDOWN = 1.03
SMALL_SAMPLING_KERNELS = 2  # after the one that reads the logits: the choice of the tokens, and their copy to the host
SAMPLER_STATE_PER_LOGITS_BYTE = 2  # for its penalties, the sampler keeps 32 bits for each 16-bit logit
DEFAULT_DIVISION = (
    "The cache is divided among its kinds of layer as in an Engine that does not know the lengths. With the max_batch "
    "and the cache_tokens that this load needs, more requests may fit."
)


def state_slot_bytes(trace: CostTrace) -> int:
    """Return the bytes of one request's recurrent states on a rank, which are 0 unless the model is a hybrid."""
    sizes = PagedSizes(tokens=2, logits=2, batch=2, capacity=2, table_width=2, query_starts=2, context=1).named()
    one, two = (trace.evaluator.values(sizes | {"states": count})[trace.whole_cache] for count in (1, 2))
    return round(two - one)


def _block_bytes(trace: CostTrace) -> list[int]:
    """Return the bytes of a block of each KV cache group on a rank."""
    sizes = PagedSizes(tokens=2, logits=2, batch=1, capacity=BLOCK_SIZE, table_width=2, query_starts=2, context=1)
    values = trace.evaluator.values(sizes.named())
    return [round(values[group.size]) for group in trace.cache_groups]


def _decodes_beside_prefill(mix: BatchMix[float], batch: int) -> int:
    return min(round(mix.decodes), batch - 1)


class PagedSteps:
    """The engine is taken to have room for as many requests as it is given, up to its `max_batch`."""

    def __init__(self, trace: CostTrace, options: Options, scenario: Scenario) -> None:
        assert options.hardware is not None and trace.matrix_work is not None
        self.trace = trace
        self.gpu = options.hardware
        self.timer = timer_for(self.gpu, OURS, SLOWDOWN)
        self.uses_cuda_graphs = options.cuda_graphs
        self.max_batch = scenario.max_batch or MAX_BATCH
        given = scenario.prefill_chunk
        self.chunks = PrefillChunks(given, given) if given else choose_prefill_chunks(trace.matrix_work, self.gpu)
        self.workload = scenario.workload(self.chunks.most)
        self.length = scenario.input_len + scenario.output_len
        self.specs = [KVCacheSpec(group.window, group.chunked, group.recurrent) for group in trace.cache_groups]
        self.block_bytes = [_block_bytes(stage) for stage in trace.stages]
        self.max_length = min(trace.limit or MAX_LENGTH, MAX_LENGTH)
        self.cache_tokens = scenario.cache_tokens
        self.has_states = self.specs[-1].recurrent
        # No setting of an Engine gives a window fewer blocks than full attention.
        self._divides_cache = len(self.specs) > 1 and not (scenario.sizes_cache and self.has_states)
        self._demand = functools.cache(self._find_demand)
        self.notes = [DEFAULT_DIVISION] if self._divides_cache and self.has_states and self.cache_tokens is None else []

    def has_cache(self) -> bool:
        return True

    def _padded(self, tokens: int) -> int:
        return padded_size(tokens) if self.uses_cuda_graphs else tokens

    def _sizes(self, batch: int, decodes: int, prefill_tokens: int = 0) -> PagedSizes:
        """Return the sizes of a step. Its padding counts as more of the prompt, or else as more decodes."""
        tokens = self._padded(decodes + prefill_tokens)
        return PagedSizes(
            tokens=tokens,
            logits=min(tokens, padded_size(min(batch, self.max_batch))),
            batch=batch,
            capacity=self.length,
            table_width=math.ceil(max(self.trace.limit or 0, self.length) / BLOCK_SIZE),
            query_starts=2 + MAX_PREFILLS if prefill_tokens else 2,
            context=self.workload.mean_context,
            prefills=1 if prefill_tokens else 0,
            prefill_tokens=tokens - decodes if prefill_tokens else 0,
        )

    def _values(self, sizes: PagedSizes) -> Values:
        return self.trace.evaluator.values(sizes.named())

    def _sampling(self, logits_bytes: int) -> Event:
        """Time greedy sampling. A temperature, top-p or penalties would take longer."""
        reading = self.timer.kernel("stream", "bf16", logits_bytes)
        seconds = reading.seconds + SMALL_SAMPLING_KERNELS * self.timer.kernel("stream", "bf16", 1).seconds
        return Event("sampling", "", seconds, 0, logits_bytes, 0, 1, "memory", (), known=True)

    def cost(self, sizes: PagedSizes, stage: CostTrace | None = None, decodes: int | None = None) -> StepCost:
        """Return the cost of one step, or of one pipeline stage of it. The last stage samples.

        Padding beyond `decodes` repeats one of them, so it reads no other cache, state or expert.
        """
        values = self._values(sizes)
        by_category = {}
        if decodes is not None and not sizes.prefill_tokens and decodes < sizes.tokens:
            by_category = dict.fromkeys(("attention", "experts"), self._values(sizes._replace(tokens=decodes)))
        step = (stage or self.trace).evaluator.step(values, self.timer, by_category)
        if stage is not None and stage is not self.trace.stages[-1]:
            return step
        sampling = BlockEvents([self._sampling(round(values[self.trace.graph.outputs]))], runs=1)
        return step._replace(blocks=[*step.blocks, sampling], calls=[*step.calls, BlockCall(len(step.blocks), [""])])

    def _sizes_of(self, step: Step) -> PagedSizes:
        decodes = round(step.decodes)
        sizes = self._sizes(max(decodes + math.ceil(step.prefills), 1), decodes, round(step.prefill_tokens))
        contexts = {"context": max(round(step.context), 1), "prefill_context": round(step.prefill_context)}
        logits = min(sizes.tokens, self.limits().max_logits)
        return sizes._replace(prefills=step.prefills, logits=logits, **contexts)

    def step_cost(self, step: Step) -> StepCost:
        return self.cost(self._sizes_of(step), None, round(step.decodes))

    def stage_times(self, step: Step) -> list[StepTime]:
        return [time_of(self.cost(self._sizes_of(step), stage, round(step.decodes))) for stage in self.trace.stages]

    def _chunk(self, batch: int) -> int:
        """Return the prefill chunk that the scheduler chooses for this load. A lone request gets the largest."""
        if batch == 1 or not self.uses_cuda_graphs:
            return self.chunks.most
        return self.chunks.for_load(batch * (self.length - self.workload.cached_len) / self.workload.output_len)

    def _budget(self, batch: int, chunk: int) -> int:
        """Return the prompt tokens that the scheduler allows in a step."""

        def is_allowed(budget: int) -> bool:
            """A smaller budget lets fewer requests decode, which leaves more of a step to the prompts."""
            mix = batch_mix(batch, self.workload._replace(prefill_chunk=budget))
            return budget <= prefill_budget(_decodes_beside_prefill(mix, batch), chunk)

        most = min(chunk, MAX_PREFILLS * self.workload.new_tokens)
        return (largest(is_allowed, 1, most + 1) or 1) if self.uses_cuda_graphs else most

    def _mixed_step_seconds(self, batch: int, mix: BatchMix[float], budget: int) -> float:
        """Return the mean time of the steps that carry prompt tokens.

        A long prompt takes full chunks and then a shorter one. As the load grows, the next prompt fills that one up.
        """
        prompt = self.workload.new_tokens
        decodes = _decodes_beside_prefill(mix, batch)

        def seconds(tokens: float, context: float) -> float:
            sizes = self._sizes(batch, decodes, round(tokens))
            cached = round(context) + self.workload.cached_len
            return self.cost(sizes._replace(prefills=max(tokens / prompt, 1), prefill_context=cached)).seconds

        if prompt <= budget:
            return seconds(mix.prompt_tokens, 0)
        last = prompt % budget
        if not last:
            return seconds(budget, (prompt - budget) / 2)
        full_share = (mix.prompt_tokens - last) / (budget - last)
        # The full chunks have the rest of the context, so that a token sees half of the prompt on average.
        last_tokens_share = (1 - full_share) * last / mix.prompt_tokens
        seen = (prompt / 2 - last_tokens_share * (prompt - last / 2)) / (1 - last_tokens_share)
        return full_share * seconds(budget, seen - budget / 2) + (1 - full_share) * seconds(last, prompt - last)

    def timed(self, batch: int) -> TimedSteps:
        chunk = self._chunk(batch)
        budget = self._budget(batch, chunk)
        mix = batch_mix(batch, self.workload._replace(prefill_chunk=budget))
        decodes = min(round(mix.decodes) + 1, batch)
        decode = self.cost(self._sizes(batch, decodes), None, decodes)
        return TimedSteps(mix, self._mixed_step_seconds(batch, mix, budget), decode, chunk)

    def _cache_padding(self, batch: int, cache: int, whole_cache: int, state_bytes: int) -> int:
        """Return what the blocks hold beyond `cache`. `whole_cache` gives every layer the whole length."""
        token_bytes = (whole_cache // batch - state_bytes) // self.length
        spare = batch * BLOCK_SIZE * token_bytes  # a request is admitted only if each running one can still grow
        spare += state_bytes  # the null slot
        if cache == whole_cache:
            return spare + batch * (-self.length % BLOCK_SIZE) * token_bytes
        # A sliding window may start inside a block, and it cannot move on before a prefill chunk has run.
        chunk = min(self.workload.prefill_chunk * token_bytes, whole_cache - cache)
        return spare + batch * BLOCK_SIZE * token_bytes + chunk

    def limits(self, max_batch: int | None = None) -> StepLimits:
        return StepLimits.of_engine(max_batch or self.max_batch, self.chunks, self.max_length)

    def _find_demand(self, max_batch: int, cache_tokens: int | None, prefix_cache: bool = True) -> CacheDemand:
        limits = self.limits(max_batch)
        return CacheDemand.of_engine(self.specs, BLOCK_SIZE, limits, self.max_length, cache_tokens, prefix_cache)

    def tokens_for(self, batch: int) -> int:
        """Return the `cache_tokens` with which an engine runs this many requests to their end."""
        return batch * (math.ceil(self.length / BLOCK_SIZE) + 1) * BLOCK_SIZE

    def _unused_share(self, batch: int, held: int, block_bytes: list[int]) -> int:
        """Return the memory that an engine gives to some KV cache groups, while a batch needs it in another."""
        if not (self._divides_cache and all(block_bytes)):
            return 0
        demand = self._demand(self.max_batch, self.cache_tokens)
        num_kv_groups = len(self.specs) - self.has_states
        state_bytes = sum(block_bytes[num_kv_groups:])
        kv_bytes = held - (batch + 1) * state_bytes  # one more for the null slot
        # All groups get as many blocks, so those of windows get as many as full attention needs, if they want them.
        level = self.tokens_for(batch) // BLOCK_SIZE
        groups = zip(self.specs[:num_kv_groups], demand.blocks, strict=False)
        levelled = [min(level, wanted) if spec.window else level for spec, wanted in groups]
        budget = max(kv_bytes, total_bytes(levelled, block_bytes[:num_kv_groups]))
        if self.has_states:
            demand = demand._replace(claimed_slots=max(demand.claimed_slots, batch))
            budget = demand.least_budget(block_bytes, budget, batch)
        return budget - kv_bytes - batch * state_bytes

    def num_blocks(
        self, max_batch: int, cache_tokens: int | None, prefix_cache: bool, other_bytes: int = 0
    ) -> list[int]:
        """Return the blocks of each KV cache group that an `Engine` with these settings has beside `other_bytes`."""
        demand = self._demand(max_batch, cache_tokens, prefix_cache)
        by_stage = []
        for memory, block_bytes in zip(self._stage_memories(max_batch, True, max_batch), self.block_bytes, strict=True):
            spare = int(GPU_MEMORY_UTILIZATION * (memory.capacity - memory.needed - other_bytes))
            budget = memory.kv_cache + memory.reserve.cache_padding + spare - sum(block_bytes)
            by_stage.append(demand.fill([max(size, 1) for size in block_bytes], budget))
        return [min(counts) for counts in zip(*by_stage, strict=True)]

    def memory(self, batch: int, counted: bool) -> Memory:
        """Follow the engine's rule. It leaves room for its largest step, whether or not this load ever fills one."""
        return max(self._stage_memories(batch, counted, self.max_batch), key=lambda memory: memory.needed)

    def _stage_memories(self, batch: int, counted: bool, max_batch: int) -> list[Memory]:
        values = self._values(self._sizes(batch, min(batch, max_batch), self.workload.prefill_chunk))
        stages = zip(self.trace.stages, self.block_bytes, strict=True)
        return [self._stage_memory(stage, block_bytes, values, batch, counted) for stage, block_bytes in stages]

    def _stage_memory(
        self, stage: CostTrace, block_bytes: list[int], values: Values, batch: int, counted: bool
    ) -> Memory:
        weights, cache, working = stage.evaluator.memory(values)
        graph_pool = working if self.uses_cuda_graphs else 0
        state_bytes = block_bytes[-1] if self.has_states else 0
        padding = self._cache_padding(batch, cache, round(values[stage.whole_cache]), state_bytes)
        padding += self._unused_share(batch, cache + padding, block_bytes)
        sampler_state = SAMPLER_STATE_PER_LOGITS_BYTE * round(values[self.trace.graph.outputs])
        taken = cache + padding + working + graph_pool + sampler_state
        reserve = Reserve(
            runtime=runtime_bytes(self.gpu),
            nccl=nccl_bytes(stage.evaluator.collectives, self.gpu),
            cuda_graphs=graph_pool,
            cache_padding=padding,
            headroom=sampler_state + round(taken * (1 / GPU_MEMORY_UTILIZATION - 1)),
        )
        return Memory.on(self.gpu.memory, weights, cache, working + workspace(self.gpu, OURS), reserve, counted)
