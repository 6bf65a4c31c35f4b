"""The scheduler, the prefix cache and the engine's loop, on a simulated model that checks every slot that is read."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tensorcast as tc
from tensorcast.config.engine_defaults import MAX_PREFILLS, padded_size, prefill_budget
from tensorcast.engine.block_pool import BlockPool
from tensorcast.engine.cache_sizes import CacheDemand, divide_memory, fill_memory, total_bytes
from tensorcast.engine.kv_cache_spec import KVCacheSpec
from tensorcast.engine.scheduler import StepLimits
from tensorcast.hf.long_rope import LongRope
from tests.engine.simulated import POISON, STOP, SimulatedModel, alone, logprob, new_request

FULL = KVCacheSpec()
STATES = KVCacheSpec(recurrent=True)
ATTENTION_SPEC = st.just(FULL) | st.builds(KVCacheSpec, st.integers(1, 12), st.booleans(), st.just(False))
SPECS = st.lists(ATTENTION_SPEC, min_size=1, max_size=2)
HYBRID_SPECS = st.lists(ATTENTION_SPEC, max_size=2).map(lambda specs: [*specs, STATES])
STEMS = [[1] * 16, [1] * 7 + [2] * 9, list(range(1, 17))]
MAX_PROMPT = 20
MAX_NEW = 12
reached = Counter()  # what the machine's runs have met, so that a test can tell that they are not all easy


class EngineMachine(RuleBasedStateMachine):
    """Adds, aborts and steps in any order, in a cache that holds little more than the longest request."""

    @initialize(
        specs=SPECS | HYBRID_SPECS,
        block_size=st.integers(1, 5),
        spare_blocks=st.integers(0, 4),
        max_num_reqs=st.sampled_from([4, 5, 3, 2, 1]),
        chunk=st.integers(1, 9),
        spare_logits=st.integers(0, 3),
        on_gpu=st.booleans(),
        prefix_cache=st.sampled_from([True, True, False]),
        num_states=st.sampled_from([6, 9, 4, 3, 2, 1]),
        expects_more=st.booleans(),
        long_rope=st.none() | st.builds(LongRope, st.integers(1, 24), st.booleans(), st.none(), st.none()),
    )
    def start(
        self,
        specs,
        block_size,
        spare_blocks,
        max_num_reqs,
        chunk,
        spare_logits,
        on_gpu,
        prefix_cache,
        num_states,
        expects_more,
        long_rope,
    ):
        limits = StepLimits(max_num_reqs, chunk, max_num_reqs + spare_logits)
        num_blocks = [spec.max_num_blocks(MAX_PROMPT + MAX_NEW, chunk, block_size) + spare_blocks for spec in specs]
        if specs[-1].recurrent:
            num_blocks[-1] = num_states
        model = SimulatedModel(specs, block_size, limits, on_gpu, long_rope)
        self.core = model.core(num_blocks, prefix_cache, expects_more)
        self.requests = []
        self.aborted = set()
        self.outputs = {}

    @rule(
        stem=st.sampled_from(STEMS),
        shared=st.integers(0, 16),
        tail=st.lists(st.sampled_from([1, 2, 3, 4, 5, 6, POISON]), min_size=1, max_size=MAX_PROMPT - 16),
        max_new_tokens=st.integers(0, MAX_NEW),
        scored=st.booleans(),
        salt=st.sampled_from(["", "", "", "other"]),
        copies=st.integers(1, 3),
    )
    def add(self, stem, shared, tail, max_new_tokens, scored, salt, copies):
        for _ in range(copies):
            self.queue(stem[:shared] + tail, max_new_tokens, scored, salt)

    @rule(stem=st.sampled_from(STEMS), lengths=st.lists(st.integers(0, 6), min_size=4, max_size=5))
    def crowd(self, stem, lengths):
        """Add short prompts that all start, and then outgrow the cache."""
        for index, length in enumerate(lengths):
            self.queue([*stem[:length], index + 1], MAX_NEW, stops=())

    def queue(self, *arguments, **keywords):
        request = new_request(len(self.requests), *arguments, **keywords)
        self.core.scheduler.check_fits(request)
        self.requests.append(request)
        self.outputs[request.id] = []
        self.core.add(request)

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def abort(self, data):
        request = data.draw(st.sampled_from(self.requests))
        if request.finish is None:
            self.aborted.add(request.id)
        self.core.abort(request.id)

    @rule(count=st.integers(1, 8))
    def step(self, count=1):
        for _ in range(count):
            self.core.launch()
            for output in self.core.collect():
                assert not any(earlier.finish for earlier in self.outputs[output.request])
                self.outputs[output.request].append(output)
            self.every_block_is_counted()
            self.requests_keep_their_order()

    @precondition(lambda self: len(self.requests) % 4 == 3)
    @rule()
    def restart(self):
        self.core.restart()

    @invariant()
    def every_block_is_counted(self):
        scheduler = self.core.scheduler
        for group, pool in enumerate(scheduler.kv_cache.all_pools):
            if group < len(scheduler.kv_cache.pools):
                held = Counter(block for request in scheduler.running for block in request.block_tables[group].values())
            else:
                held = Counter(request.state_slot for request in scheduler.running)
                assert set(held.values()) <= {1}
            assert held == pool.ref_counts
            unused = range(pool._next_unused, pool.num_blocks + 1)
            assert sorted([*held, *pool._empty, *pool._evictable, *unused]) == list(range(1, pool.num_blocks + 1))
        rows = scheduler.free_req_indices + [request.req_index for request in scheduler.running]
        assert sorted(rows) == list(range(scheduler.limits.max_num_reqs))

    @invariant()
    def requests_keep_their_order(self):
        """Only one that is computed again after a NaN, or at the switch of LongRoPE, changes its place."""
        queued = [*self.core.scheduler.running, *self.core.scheduler.waiting]
        ids = [request.id for request in queued if request.reuses_prefixes and not self.has_switched(request)]
        assert ids == sorted(ids)
        block_size = self.core.scheduler.kv_cache.block_size
        assert all(len(request.block_hashes) * block_size <= len(request.token_ids) for request in queued)

    def has_switched(self, request):
        return request.long_from == 0 and request.num_prompt_tokens <= self.core.scheduler.long_rope.switch

    def teardown(self):
        """No request starves: even one token at a time, and each computed three times, they end within these steps."""
        for _ in range(3 * (MAX_PROMPT + MAX_NEW) * len(self.requests) + 1):
            if self.core.has_work():
                self.step()
        assert not self.core.has_work()
        assert all(pool.num_free == pool.num_blocks for pool in self.core.scheduler.kv_cache.all_pools)
        for request in self.requests:
            self.check_outputs(request, self.outputs[request.id])
        counters = self.core.counters
        reached.update(preemption=counters.preemptions > 0, sharing=counters.cached_tokens > 0)
        if self.core.scheduler.kv_cache.states is not None:
            reached.update(state_preemption=counters.preemptions > 0, state_sharing=counters.cached_tokens > 0)

    def check_outputs(self, request, outputs):
        prompt = request.token_ids[: request.num_prompt_tokens]
        tokens = [token for output in outputs for token in output.tokens]
        expected = alone(request)
        finish = outputs[-1].finish
        assert tokens == expected[: len(tokens)] and (finish == "abort") == (request.id in self.aborted)
        if finish == "error":
            assert POISON in prompt
        elif finish != "abort":
            assert tokens == expected and finish == (
                "stop" if STOP in request.stop_tokens and STOP in expected else "length"
            )
            if request.params.prompt_logprobs is not None:
                scores = [{prompt[end - 1]: logprob(prompt[:end])} for end in range(2, len(prompt) + 1)]
                assert outputs[0].prompt_logprobs == scores


def test_no_block_is_leaked_or_shared_by_mistake_and_no_request_is_lost_or_starved(monkeypatch):
    allocate = BlockPool.allocate

    def counting_evictions(pool):
        num_cached = len(pool._block_of)
        block = allocate(pool)
        reached["eviction"] += num_cached - len(pool._block_of)
        return block

    monkeypatch.setattr(BlockPool, "allocate", counting_evictions)
    run_state_machine_as_test(EngineMachine, settings=settings(max_examples=120, stateful_step_count=10))
    assert all(reached[event] >= 10 for event in ("preemption", "sharing", "eviction"))
    assert all(reached[event] >= 5 for event in ("state_preemption", "state_sharing"))


def run_all(core, *requests):
    for request in requests:
        core.add(request)
    while core.has_work():
        core.launch()
        core.collect()
    steps = core.runner.steps
    core.runner.steps = []
    return steps


def new_core(specs, num_blocks, block_size, max_num_reqs=8, chunk=64, **settings):
    limits = StepLimits(max_num_reqs, chunk, max_num_reqs)
    return SimulatedModel(specs, block_size, limits, on_gpu=False).core(num_blocks, **settings)


def test_a_full_cache_makes_a_request_wait_and_one_that_can_never_fit_is_an_error():
    core = new_core([FULL], [3], 4)
    assert run_all(core, new_request(0, [1] * 9, 1), new_request(1, [2] * 9, 1)) == [[(0, 0, 9)], [(1, 0, 9)]]
    with pytest.raises(
        tc.TensorcastError, match=r"request 7 can never fit.* 4 blocks of 4 tokens, and the cache has 3"
    ):
        core.scheduler.check_fits(new_request(7, [1] * 9, 5))
    assert core.scheduler.longest_request(100) == 13


def test_a_full_cache_preempts_the_newest_request_and_recomputes_it_later():
    core = new_core([FULL], [3], 2)
    older, newer = new_request(0, [1, 2], 4), new_request(1, [2, 3], 4)
    steps = run_all(core, older, newer)
    assert steps[:2] == [[(0, 0, 2), (1, 0, 2)], [(0, 2, 3)]] and steps[4] == [(1, 0, 3)]
    assert [len(alone(request)) for request in (older, newer)] == [4, 4]
    assert (older.output_token_ids, newer.output_token_ids, core.counters.preemptions) == (
        alone(older),
        alone(newer),
        1,
    )


def test_a_window_holds_few_blocks_however_long_the_text():
    steps = run_all(new_core([KVCacheSpec(8)], [4], 4, chunk=4), new_request(0, [1] * 400, 1))
    assert steps == [[(0, start, start + 4)] for start in range(0, 400, 4)]


def test_requests_share_full_blocks_even_within_one_step_but_not_across_salts():
    core = new_core([FULL], [30], 4)
    stem = list(range(1, 11))
    requests = [new_request(0, [*stem, 1], 1), new_request(1, [*stem, 2], 1), new_request(2, stem, 1, salt="other")]
    assert run_all(core, *requests) == [[(0, 0, 11), (1, 8, 11), (2, 0, 10)]]
    assert run_all(core, new_request(3, stem[:8], 1)) == [[(3, 4, 8)]]  # its last token gives the logits
    assert (core.counters.prompt_tokens, core.counters.cached_tokens) == (40, 12)


def test_equal_blocks_after_different_texts_are_not_shared():
    core = new_core([FULL], [30], 2)
    run_all(core, new_request(0, [1, 1, 5, 5, 7], 1), new_request(1, [2, 2, 6, 6, 7], 1))
    assert run_all(core, new_request(2, [2, 2, 5, 5, 7], 1)) == [[(2, 2, 5)]]


def test_the_least_recently_used_text_is_evicted_from_its_end():
    core = new_core([FULL], [8], 2, max_num_reqs=1)
    first, second, third = [1] * 7, [2] * 7, [3] * 3
    run_all(core, *(new_request(number, prompt, 1) for number, prompt in enumerate([first, second, [3, 3, *third]])))
    assert run_all(core, new_request(3, second, 1)) == [[(3, 6, 7)]]
    assert run_all(core, new_request(4, first, 1)) == [[(4, 4, 7)]]


def test_a_window_needs_only_its_own_blocks_of_a_prefix():
    core = new_core([FULL, KVCacheSpec(4)], [40, 6], 2, chunk=4)
    text = list(range(1, 32))
    run_all(core, new_request(0, text, 1))
    assert run_all(core, new_request(1, [*text[:30], 77], 1)) == [[(1, 30, 31)]]
    assert run_all(core, new_request(2, [*text[:10], 77], 1))[0] == [(2, 0, 4)]  # that window has been evicted


def test_a_request_that_shares_the_blocks_of_a_failing_one_is_computed_again():
    core = new_core([FULL], [30], 2)
    failing, innocent = new_request(0, [1, 2, 3, 4, POISON], 3), new_request(1, [1, 2, 3, 4, 5], 3)
    assert run_all(core, failing, innocent)[:2] == [[(0, 0, 5), (1, 4, 5)], [(1, 0, 5)]]
    assert (failing.finish, innocent.output_token_ids) == ("error", alone(innocent))
    run_all(core, new_request(2, [6, 6, 6, 6, POISON], 1))
    assert run_all(core, new_request(3, [6] * 5, 1)) == [[(3, 0, 5)]]


def test_generated_text_is_cached_although_the_host_reads_it_a_step_late():
    core = SimulatedModel([FULL], 4, StepLimits(1, 64, 1), on_gpu=True).core([30])
    first = new_request(0, [1, 2, 3], 11, stops=())
    run_all(core, first)
    assert run_all(core, new_request(1, first.token_ids, 1)) == [[(1, 12, 14)]]


def test_a_short_prompt_is_reused_from_the_snapshot_at_its_last_full_block():
    core = new_core([FULL, STATES], [30, 4], 4, expects_more_requests=True)
    prompt = list(range(1, 11))
    assert run_all(core, new_request(0, prompt, 1)) == [[(0, 0, 8)], [(0, 8, 10)]]
    both = [new_request(1, prompt, 1), new_request(2, [*prompt, 5], 1)]
    assert run_all(core, *both) == [[(1, 8, 10), (2, 8, 11)]]


def test_a_prompt_leaves_a_snapshot_where_it_parts_from_an_earlier_one():
    core = new_core([FULL, STATES], [30, 4], 2)
    stem = [1, 2, 3, 4, 5]
    assert run_all(core, new_request(0, [*stem, 6, 6, 6, 6], 1)) == [[(0, 0, 9)]]
    assert run_all(core, new_request(1, [*stem, 7, 7], 1)) == [[(1, 0, 4)], [(1, 4, 7)]]
    assert run_all(core, new_request(2, [*stem, 8, 8], 1)) == [[(2, 4, 7)]]


def test_only_the_last_snapshot_of_a_generated_text_is_kept():
    core = SimulatedModel([FULL, STATES], 4, StepLimits(1, 64, 1), on_gpu=True).core([30, 2])
    first = new_request(0, [1, 2, 3], 12, stops=())
    run_all(core, first)
    assert len(core.scheduler.kv_cache.states.pool._block_of) == 1
    assert run_all(core, new_request(1, first.token_ids, 1)) == [[(1, 12, 15)]]


def test_states_that_treat_a_prompt_unlike_generated_text_are_reused_only_for_the_same_prompt():
    core = new_core([FULL, STATES._replace(depends_on_prompt_end=True)], [30, 4], 4, expects_more_requests=True)
    first = new_request(0, [1, 2, 3, 4, 5], 9, stops=())
    run_all(core, first)
    assert run_all(core, new_request(1, first.token_ids, 1)) == [[(1, 4, 12)], [(1, 12, 14)]]

    preempted = new_request(2, [1, 2, 3, 4, 5], 10, stops=())
    preempted.token_ids += first.output_token_ids
    assert run_all(core, preempted) == [[(2, 12, 14)]]


def test_a_request_waits_for_a_state_slot_and_a_model_without_one_is_an_error():
    core = new_core([STATES], [1], 4)
    assert run_all(core, new_request(0, [1] * 3, 1), new_request(1, [2] * 3, 1)) == [[(0, 0, 3)], [(1, 0, 3)]]
    with pytest.raises(tc.TensorcastError, match="no memory is left for its recurrent state"):
        new_core([STATES], [0], 4).scheduler.check_fits(new_request(7, [1], 1))


def test_state_slots_leave_half_of_the_memory_to_keys_and_values_that_want_it():
    assert CacheDemand([1000, 50], 50).fill([1, 100], 1000) == [500, 5]
    assert CacheDemand([100, 50], 50).fill([1, 100], 1000) == [100, 9]
    assert CacheDemand([1000, 2], 2).fill([1, 100], 1000) == [800, 2]
    assert CacheDemand([1000, 50], 50).fill([1, 100], 150) == [50, 1]
    assert CacheDemand([50], 50).fill([100], 1000) == [10]


def test_given_cache_tokens_go_before_snapshots_but_not_before_the_slots_of_a_full_batch():
    def blocks(max_batch, cache_tokens):
        demand = CacheDemand.of_engine([FULL, STATES], 1, StepLimits(max_batch, 64, 64), 4096, cache_tokens, True)
        return demand.fill([1, 100], 1000)

    assert [blocks(2, None), blocks(2, 800), blocks(2, 900), blocks(8, 200)] == [[500, 5], [800, 2], [800, 2], [200, 8]]


@given(st.integers(1, 40), st.integers(1, 60), st.integers(1, 30), st.integers(0, 40), st.integers(0, 500))
def test_the_least_budget_for_a_hybrid_batch_holds_it(batch, length, slot_bytes, spare_slots, spare_blocks):
    demand = CacheDemand([batch * length + spare_blocks, batch + spare_slots], batch + spare_slots)
    budget = demand.least_budget([1, slot_bytes], batch * length, batch)
    blocks, slots = demand.fill([1, slot_bytes], budget)
    assert blocks >= batch * length and slots >= batch
    blocks, slots = demand.fill([1, slot_bytes], budget - 2 * slot_bytes - 1)  # whole slots may leave a little more
    assert blocks < batch * length or slots < batch


@pytest.mark.parametrize(("max_new_tokens", "earlier_output", "chunk"), [(50, 0, 8), (4, 0, 16), (50, 2, 32)])
def test_beside_decodes_the_chunk_follows_the_load(max_new_tokens, earlier_output, chunk):
    """Outputs that end early predict a heavier load."""
    core = SimulatedModel([FULL], 4, StepLimits(2, 32, 2, least_chunk=8), on_gpu=True).core([99], prefix_cache=False)
    if earlier_output:
        run_all(core, new_request(0, [1], earlier_output, stops=()))
    first, second = new_request(1, [2] * 32, 50, stops=()), new_request(2, [3] * 60, max_new_tokens, stops=())
    steps = run_all(core, first, second)
    assert steps[:2] == [[(1, 0, 32)], [(1, 32, 33), (2, 0, chunk)]]
    assert second.output_token_ids == alone(second)


def test_a_step_has_a_bounded_number_of_prefills():
    requests = [new_request(number, [number + 1, 1], 1) for number in range(40)]
    steps = run_all(new_core([FULL], [99], 2, max_num_reqs=40, chunk=99), *requests)
    assert list(map(len, steps)) == [MAX_PREFILLS, 40 - MAX_PREFILLS]


@given(st.integers(0, 300), st.integers(1, 9000))
def test_a_step_is_padded_little_and_its_chunk_is_at_least_half_used(num_decodes, chunk):
    budget = prefill_budget(num_decodes, chunk)
    size = padded_size(num_decodes + budget)
    assert chunk / 2 <= budget <= chunk
    assert num_decodes + budget <= size == padded_size(size) < 2 * (num_decodes + budget)


@given(st.lists(st.tuples(*[st.integers(1, 50)] * 3), min_size=1, max_size=3), st.integers(-10, 5000))
def test_blocks_stay_within_memory_and_cover_the_longest_request_if_they_can(kinds, budget):
    wanted, least, sizes = zip(*kinds, strict=True)
    least, found = list(map(min, least, wanted)), divide_memory(wanted, least, sizes, budget)
    assert total_bytes(found, sizes) <= max(budget, 0) and all(map(int.__le__, found, wanted))
    assert all(map(int.__ge__, found, least)) == (total_bytes(least, sizes) <= budget)

    filled = fill_memory(wanted, sizes, budget)
    one_more = [min(count, max(filled) + 1) for count in wanted]
    assert total_bytes(filled, sizes) <= max(budget, 0)
    assert filled == list(wanted) or total_bytes(one_more, sizes) > budget
