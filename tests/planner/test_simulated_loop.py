"""A simulation that skips steps and counts blocks gives the times of the engine's own loop, run one step at a time."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcast.engine.kv_cache_spec import KVCacheSpec
from tensorcast.engine.scheduler import StepLimits
from tensorcast.planner.simulation.loop import DecodeLine, Host, Loop, Server
from tensorcast.planner.simulation.pipeline_loop import PipelineLoop
from tensorcast.planner.simulation.scheduler import SkippingScheduler, Step
from tensorcast.planner.simulation.traffic import Traffic, poisson_arrivals
from tests.engine.simulated import SimulatedModel, new_request

FULL = KVCacheSpec()
STATES = KVCacheSpec(recurrent=True)
ATTENTION = st.just(FULL) | st.builds(KVCacheSpec, st.integers(1, 12), st.booleans(), st.just(False))
SPECS = st.lists(ATTENTION, min_size=1, max_size=2) | st.lists(ATTENTION, max_size=2).map(lambda kv: [*kv, STATES])
LONGEST = 24 + 40


class Prices:
    """Every size of a step has a price of its own. A decode's grows faster from a mean context of 20 on."""

    def decode_line(self, decodes, context):
        fixed = 3.1 + 0.37 * decodes
        if context < 20:
            return DecodeLine(fixed, 0.013 * decodes, 20)
        return DecodeLine(fixed - 1, 0.071 * decodes, LONGEST)

    def seconds(self, step):
        context = step.context / max(step.decodes, 1)
        line = self.decode_line(step.decodes, context)
        prefills = 0.53 * step.prefills + 0.29 * step.prefill_tokens + 0.0017 * step.prefill_keys
        return line.intercept + line.slope * context + prefills


class TimedModel(SimulatedModel):
    """Gives the engine's loop a clock. Launching takes the host's time, and reading a step's tokens waits for it."""

    def __init__(self, server):
        super().__init__(server.specs, server.block_size, server.limits, on_gpu=True)
        self.pads_steps = server.pads_steps
        self.host = server.host
        self.imbalance = server.imbalance
        self.num_stages = server.limits.num_stages
        self.now = -math.inf
        self.stage_free_at = [-math.inf] * self.num_stages

    def execute(self, step):
        decodes = [part.start for part in step.parts if part.stop - part.start == 1]
        prefills = [range(part.start, part.stop) for part in step.parts if part.stop - part.start > 1]
        keys = sum(position + 0.5 for prefill in prefills for position in prefill)
        context = sum(decodes) + self.imbalance * sum(max(decodes) - length for length in decodes)
        priced = Step(len(decodes), context, len(prefills), sum(map(len, prefills)), keys, (), ())
        self.now += self.host.step_s + self.host.sequence_s * len(step.parts)
        end = self.now
        for stage, free_at in enumerate(self.stage_free_at):
            end = self.stage_free_at[stage] = max(end, free_at) + Prices().seconds(priced)
        return super().execute(step)

    def _after_step(self, read):
        end = self.stage_free_at[-1]

        def wait():
            self.now = max(self.now, end)
            return read()

        return wait

    def sample(self, logits, rows):
        return self._after_step(super().sample(logits, rows))

    def mark_progress(self):
        return self._after_step(list)


def stepped(server, traffic):
    """Run the engine's loop, scheduler and KV cache manager. Return each request's times, and the preemptions."""
    model = TimedModel(server)
    core = model.core(server.num_blocks, server.prefix_cache, expects_more_requests=True)
    to_arrive = list(enumerate(zip(*(column.tolist() for column in traffic), strict=True)))
    times = [[] for _ in to_arrive]
    while to_arrive or core.has_work():
        if not core.has_work():
            model.now = max(model.now, to_arrive[0][1][0])
        arrived = [request for request in to_arrive if request[1][0] <= model.now]
        del to_arrive[: len(arrived)]
        for number, (_, input_len, output_len, _) in arrived:
            core.add(new_request(number, [1] * input_len, output_len, salt=str(number), stops=()))
            model.now += server.host.request_s + server.host.prompt_token_s * input_len
        core.launch()
        model.now += server.host.check_s * bool(arrived)
        for output in core.collect():
            times[output.request].append(model.now)
    return [tokens[0] for tokens in times], [tokens[-1] for tokens in times], core.counters.preemptions


def random_traffic(seed, count, rate):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 25, count), random.integers(1, 41, count), np.zeros(count, int)
    return Traffic(poisson_arrivals(count, rate, seed), *lengths)


@st.composite
def servers(draw):
    specs = draw(SPECS)
    block_size = draw(st.integers(1, 5))
    chunk = draw(st.sampled_from([16, 8, 4, 3, 1]))
    spare_blocks = draw(st.sampled_from([0, 3, 12, 500]))
    num_blocks = [spec.max_num_blocks(LONGEST, chunk, block_size) + spare_blocks for spec in specs]
    max_batch = draw(st.sampled_from([8, 4, 2, 1]))
    limits = StepLimits(max_batch, chunk, 8, draw(st.sampled_from([2, None])))
    host = draw(st.sampled_from([Host(0.41, 0.03, 0.2, 0.01, 4.7), Host(3.9, 0.41, 0, 0, 0.3), Host()]))
    # What the prefix cache keeps of a preempted request has a test of its own.
    prefix_cache = spare_blocks == 500 and draw(st.booleans())
    imbalance = draw(st.sampled_from([0.0, 0.25]))
    return Server(specs, num_blocks, block_size, limits, draw(st.booleans()), prefix_cache, host, imbalance)


def test_skipping_gives_the_times_of_the_engines_loop(monkeypatch):
    reached = Counter()
    skip = SkippingScheduler.skip

    def counting_skip(scheduler, num_steps):
        reached.update(skipped=num_steps, skipped_while_waiting=num_steps * bool(scheduler.waiting))
        reached.update(skipped_chunks=num_steps * bool(scheduler.running))
        return skip(scheduler, num_steps)

    @settings(max_examples=120, derandomize=True, deadline=None)
    @given(servers(), st.integers(0, 10**6), st.sampled_from([0.03, 1.0, 0.005]))
    def check(server, seed, rate):
        traffic = random_traffic(seed, 8, rate)
        first_token_s, last_token_s, preemptions = stepped(server, traffic)
        served = Loop(server, Prices(), traffic).run()
        np.testing.assert_allclose([served.first_token_s, served.last_token_s], [first_token_s, last_token_s], 1e-12)
        assert served.preemptions == preemptions
        reached.update(preempted=preemptions > 0, snapshots=server.prefix_cache and server.specs[-1].recurrent)

    monkeypatch.setattr(SkippingScheduler, "skip", counting_skip)
    check()
    assert reached["skipped"] > 5000 and reached["skipped_while_waiting"] > 1000 and reached["skipped_chunks"] > 300
    assert reached["preempted"] >= 15 and reached["snapshots"] >= 3


def test_a_pipeline_gives_the_times_of_the_engines_loop(monkeypatch):
    monkeypatch.setattr("tensorcast.engine.core.from_last_stage", lambda scores, tokens, _: (scores, tokens))

    @settings(max_examples=25, derandomize=True, deadline=None)
    @given(servers(), st.integers(2, 4), st.integers(0, 10**6), st.sampled_from([1.0, 0.01]))
    def check(server, num_stages, seed, rate):
        server = server._replace(limits=server.limits._replace(num_stages=num_stages))
        traffic = random_traffic(seed, 8, rate)
        *times, preemptions = stepped(server, traffic)
        served = PipelineLoop(server, [Prices()] * num_stages, traffic).run()
        np.testing.assert_allclose([served.first_token_s, served.last_token_s], times, 1e-12)
        assert served.preemptions == preemptions

    check()


@pytest.mark.parametrize("seed", range(3))
def test_a_preempted_request_computes_only_what_the_prefix_cache_has_lost(seed):
    server = Server([FULL], [24], 4, StepLimits(8, 16, 8), True, True, Host())
    traffic = random_traffic(seed, 40, 1.0)
    _, last_token_s, preemptions = stepped(server, traffic)
    served = Loop(server, Prices(), traffic).run()
    assert served.preemptions == preemptions >= 5
    np.testing.assert_allclose(served.last_token_s, last_token_s, 1e-12)
    assert Loop(server._replace(prefix_cache=False), Prices(), traffic).run().last_token_s.max() > max(last_token_s)
