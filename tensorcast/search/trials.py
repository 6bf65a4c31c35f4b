"""Picks a solution by calibrating and measuring a few. Each measurement corrects the estimates of the others."""

from collections.abc import Callable, Sequence

import numpy as np

from tensorcast.search.knapsack import Solution
from tensorcast.utils.errors import TensorcastError

AIM = 0.95  # of the limit, so that a trial is likely to pass
CLOSE_ENOUGH = 0.8  # of the limit
MAX_TRIALS = 3  # once one has passed; until then each trial aims lower
MIN_GAIN = 1e-3  # of the cost; no trial is made for less


class Trials:
    """The measured divergences of some `solutions`, which come cheapest first."""

    def __init__(self, solutions: Sequence[Solution], measure: Callable[[Solution], float]) -> None:
        self.solutions = solutions
        self.measure = measure
        self.measured: dict[int, float] = {}  # by the solution's index

    def corrected(self, loss: float) -> float:
        """Turn an estimate into a divergence, on a rising line from zero through the trials."""
        known = sorted((self.solutions[index].loss, value) for index, value in self.measured.items())
        known = [(estimate, value) for estimate, value in known if estimate > 0 and np.isfinite(value)]
        if not known:
            return loss
        estimates, values = np.array([(0.0, 0.0), *known]).T
        values = np.maximum.accumulate(values)
        return float(np.interp(loss, estimates, values) * max(loss / estimates[-1], 1))

    def _cheapest_within(self, aim: float, start: int) -> int:
        indices = range(start, len(self.solutions))
        return next((index for index in indices if self.corrected(self.solutions[index].loss) <= aim), indices[-1])

    def run(self, limit: float) -> int:
        """Return the index of the cheapest solution that was measured within the limit."""
        best = None
        start = 0  # all before this are known or expected to fail
        aim = AIM * limit
        while best is None or (len(self.measured) < MAX_TRIALS and self.measured[best] < CLOSE_ENOUGH * limit):
            index = self._cheapest_within(aim, start)
            if best is not None and self.solutions[index].cost >= (1 - MIN_GAIN) * self.solutions[best].cost:
                break
            value = self.measured[index] = self.measure(self.solutions[index])
            if value <= limit:
                best = index
                continue
            start = index + 1
            if start == len(self.solutions):
                raise TensorcastError(
                    f"what the QuantConfig itself quantizes already diverges by {value:.3g}; "
                    f"raise max_divergence from {limit:g}, or leave out its head or some of its modules"
                )
            if len(self.measured) > 1:
                aim *= AIM ** len(self.measured)
        return best
