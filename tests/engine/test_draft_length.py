"""The policy finds the draft length with the most tokens a second, and costs little where drafts never pay."""

import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.checkpoints.weight_loader import placeholder_model
from tensorcast.config.hardware import find_hardware
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.models import paged_step, prepared_for
from tensorcast.engine.speculation.draft_length import AdaptiveDraftLength
from tensorcast.engine.speculation.drafter import Drafter
from tensorcast.engine.speculation.model_drafter import ModelDrafter
from tensorcast.engine.speculation.prices import GraphPrices
from tensorcast.engine.speculation.step_times import CONTEXTS, StepTimes, nominal_step_times
from tensorcast.hf.configs import find_config

LENGTHS = [1, 2, 3, 7]
CATCH_UP_S = 0.03


def step_seconds(length, per_draft):
    return 1 + per_draft * length


def times_with(*per_draft):
    """Return times for batches of 1, 2, 4... at which a draft adds these shares to a step."""
    rows = [[[CATCH_UP_S, *(step_seconds(n, share) for n in [0, *LENGTHS])]] * len(CONTEXTS) for share in per_draft]
    return StepTimes([2**n for n in range(len(per_draft))], LENGTHS, np.array(rows))


def simulate(policy, acceptance, steps, batch=1):
    """Return each step's length and mean tokens. As on a GPU, a result arrives after the next step's choice."""
    draws = random.Random(0)
    parts = [SimpleNamespace(start=100, req_index=index) for index in range(batch)]
    lengths, tokens, in_flight = [], [], None
    for _ in range(steps):
        length = policy.choose(parts, LENGTHS)
        if in_flight:
            policy.record(*in_flight)
        accepted = np.array(
            [next(n for n in range(length + 1) if n == length or draws.random() >= acceptance) for _ in parts]
        )
        asked = np.full(batch, length)
        in_flight = (asked, asked, accepted) if length else None
        lengths.append(length)
        tokens.append(1 + accepted.mean())
    return lengths, tokens


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.floats(0, 1), st.floats(0.005, 1), st.sampled_from([1, 8]))
def test_the_rate_is_near_that_of_the_best_fixed_length(acceptance, per_draft, batch):
    def rate(length):
        return sum(acceptance**n for n in range(length + 1)) / step_seconds(length, per_draft)

    lengths, _ = simulate(AdaptiveDraftLength(times_with(per_draft), Drafter(), 7), acceptance, 600, batch)
    tokens = sum(rate(length) * step_seconds(length, per_draft) for length in lengths)
    seconds = sum(step_seconds(length, per_draft) for length in lengths)
    assert tokens / seconds > 0.93 * max(map(rate, [0, *LENGTHS]))


@pytest.mark.parametrize("per_draft", [0.01, 0.2, 1.0])
@pytest.mark.parametrize("batch", [1, 64])
def test_drafts_that_are_never_accepted_cost_about_one_percent(per_draft, batch):
    head = mock.Mock(ModelDrafter, lead_steps=4, count_catch_ups=lambda _: 8)
    lengths, _ = simulate(AdaptiveDraftLength(times_with(per_draft), head, 7), 0.0, 2000, batch)
    followed = [call.args[0] for call in head.expect_drafts.call_args_list]
    seconds = [step_seconds(n, per_draft) if n else 1 + CATCH_UP_S * x for n, x in zip(lengths, followed, strict=True)]
    assert sum(seconds[:50]) < 50 + 3 and np.mean(seconds[50:]) < 1.012
    trials = [step for step in range(50, 1990) if lengths[step]]
    assert len(trials) > 5 and all(all(followed[step - 4 : step + 3]) for step in trials)


def test_it_drafts_again_once_drafts_are_accepted_or_the_batch_has_shrunk():
    policy = AdaptiveDraftLength(times_with(0.05, 1.0), Drafter(), 7)
    assert sum(simulate(policy, 0.0, 300)[0][-100:]) < 10
    assert simulate(policy, 0.9, 100)[0][-30:] == [7] * 30
    assert sum(simulate(policy, 0.9, 100, batch=2)[0]) < 3
    assert simulate(policy, 0.9, 1)[0] == [7]


def test_a_cpu_drafts_all_or_nothing():
    for acceptance, usual in (0.5, 7), (0.0, 0):
        lengths, _ = simulate(AdaptiveDraftLength(nominal_step_times(LENGTHS), Drafter(), 7), acceptance, 200)
        assert lengths[0] == 7 and lengths.count(usual) > 150


def test_times_are_linear_in_the_context():
    table = np.array([[[0.0, 1 + context / 1024, 2.0] for context in CONTEXTS]])
    times = StepTimes([1], [1], table)
    assert [times.at(1, context)[1][0] for context in (1024, 8192, 65536)] == pytest.approx([2, 9, 65])


@pytest.mark.slow
def test_the_engines_own_graph_is_priced_as_the_planner_prices_the_model():
    model = placeholder_model(find_config("Qwen/Qwen3-8B"), torch.device("cpu"))
    prepared = prepared_for(model)
    prices = GraphPrices(paged_step(model, prepared, 16), prepared.options, find_hardware("h100"))
    for batch in 1, 32:
        planned = tc.estimate_serving("Qwen/Qwen3-8B", hardware="h100", input_len=2, output_len=2044, batch=batch)
        assert prices.seconds(StepShape(batch, False, batch), 1024) == pytest.approx(planned.tpot_s, rel=0.03)
    one, run, batch = (prices.seconds(StepShape(*sizes), 16384) for sizes in [(1, 0, 1), (8, 0, 8, 8), (8, 0, 8)])
    assert one < run < 1.2 * one and 1.5 * one < batch
