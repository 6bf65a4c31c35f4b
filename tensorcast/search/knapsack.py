"""Finds the Pareto frontier of a multiple-choice knapsack: each group takes one choice, and costs and losses add up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_POINTS = 4096  # a longer frontier is thinned, as it could otherwise double with each group

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


class Solution(NamedTuple):
    cost: float
    loss: float
    picks: tuple[int, ...]  # the index of each group's choice


def _undominated(costs: Floats, losses: Floats) -> Indices:
    """Return the points that no other beats on both axes, cheapest first."""
    order = np.lexsort((losses, costs))
    least_before = np.minimum.accumulate(np.concatenate([[np.inf], losses[order][:-1]]))
    return order[losses[order] < least_before]


def _thinned(costs: Floats, losses: Floats) -> Indices:
    """Pick points of a frontier at even steps of the cost, and at even ratios of the loss. Both ends stay."""
    by_cost = np.searchsorted(costs, np.linspace(costs[0], costs[-1], MAX_POINTS // 2), side="right") - 1
    steps = np.geomspace(losses[0], losses[-1] or losses[-2], MAX_POINTS // 2)
    by_loss = np.searchsorted(-losses, -steps).clip(max=len(losses) - 1)
    return np.union1d(by_cost, by_loss)


def pareto_frontier(groups: Sequence[Sequence[tuple[float, float]]]) -> list[Solution]:
    """Return the best solutions, cheapest first. `groups` has the cost and the loss of each group's choices."""
    costs, losses = np.zeros(1), np.zeros(1)
    survivors = []  # for each group: the earlier point and the choice of each point that is kept
    for choices in groups:
        own_costs, own_losses = np.array(choices, dtype=np.float64).T
        costs = np.add.outer(costs, own_costs).ravel()
        losses = np.add.outer(losses, own_losses).ravel()
        kept = _undominated(costs, losses)
        if len(kept) > MAX_POINTS:
            kept = kept[_thinned(costs[kept], losses[kept])]
        costs, losses = costs[kept], losses[kept]
        survivors.append(np.divmod(kept, len(choices)))

    picks = np.empty((len(costs), len(groups)), dtype=np.intp)
    points = np.arange(len(costs))
    for group, (earlier, choice) in reversed(list(enumerate(survivors))):
        picks[:, group] = choice[points]
        points = earlier[points]
    return list(map(Solution, costs.tolist(), losses.tolist(), map(tuple, picks.tolist())))


def spread_over(frontier: Sequence[Solution], count: int) -> list[int]:
    """Return the indices of up to `count` points at even distances along a frontier, with both of its ends."""
    steps = np.abs(np.diff([(solution.cost, solution.loss) for solution in frontier], axis=0))
    if not len(steps):
        return [0]
    distances = np.concatenate([[0.0], (steps / steps.sum(0)).sum(1).cumsum()])
    return np.unique(np.searchsorted(distances, np.linspace(0, distances[-1], count))).tolist()
