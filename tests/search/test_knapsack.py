"""The frontier is the true Pareto frontier, and trials end within the limit whatever the estimates were."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.search import knapsack
from tensorcast.search.knapsack import Solution, pareto_frontier, spread_over
from tensorcast.search.trials import Trials

CHOICES = st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 9)), min_size=1, max_size=4)


def totals(groups, picks):
    return tuple(map(sum, zip(*(own[pick] for own, pick in zip(groups, picks, strict=True)), strict=True)))


@given(st.lists(CHOICES, min_size=1, max_size=4))
def test_the_frontier_is_that_of_all_combinations(groups):
    points = {totals(groups, picks) for picks in itertools.product(*(range(len(own)) for own in groups))}
    best = [x for x in points if not any(y != x and y[0] <= x[0] and y[1] <= x[1] for y in points)]
    found = pareto_frontier(groups)
    assert [(x.cost, x.loss) for x in found] == sorted(best) == [totals(groups, x.picks) for x in found]
    listed = spread_over(found, 4)
    assert len(listed) <= 4 and (listed[0], listed[-1]) == (0, len(found) - 1)


def test_a_thinned_frontier_keeps_its_ends_and_stays_close(monkeypatch):
    draw = random.Random(0)
    groups = [[(-draw.random(), draw.lognormvariate(0, 1)), (0, 0)] for _ in range(60)]
    exact = pareto_frontier(groups)
    monkeypatch.setattr(knapsack, "MAX_POINTS", 200)
    thinned = pareto_frontier(groups)
    assert len(thinned) <= 200 < len(exact) and (thinned[0], thinned[-1]) == (exact[0], exact[-1])
    for point in exact:
        assert next(x for x in thinned if x.loss <= point.loss).cost <= point.cost + 0.02 * -exact[0].cost


LADDER = [Solution(1 + step / 100, (100 - step) / 100, (step,)) for step in range(101)]


@given(st.floats(0.05, 20), st.floats(0.5, 2), st.floats(0.001, 3))
def test_trials_end_within_the_limit_however_wrong_the_estimates_are(scale, power, limit):
    trials = Trials(LADDER, lambda solution: scale * solution.loss**power)
    best = trials.run(limit)
    assert trials.measured[best] <= limit and len(trials.measured) <= 8
    assert best == min(index for index, value in trials.measured.items() if value <= limit)


@pytest.mark.parametrize("scale", [0.3, 3])
def test_one_measurement_corrects_estimates_that_are_off_by_a_factor(scale):
    trials = Trials(LADDER, lambda solution: scale * solution.loss)
    assert 0.8 * 0.2 <= trials.measured[trials.run(0.2)] <= 0.2 and len(trials.measured) == 2


def test_a_limit_that_nothing_meets_is_an_error():
    with pytest.raises(tc.TensorcastError, match=r"already diverges by 0\.5"):
        Trials(LADDER, lambda solution: 0.5 + solution.loss).run(0.1)
