"""Finds the best batch size of one layout under latency limits, without estimating every size."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from tensorcast.estimator.sizes import largest_within

SIGNIFICANT_BITS = 6  # of the batch sizes that are tried: each size up to 64, and then steps of at most 3%
TOLERANCE = 2.0 ** (1 - SIGNIFICANT_BITS)
SLACK = 1.02  # a larger batch may be a little faster, where it takes another kernel


class Latencies(Protocol):
    @property
    def tpot_s(self) -> float: ...

    @property
    def ttft_s(self) -> float: ...


class Limits(NamedTuple):
    tpot_s: float = math.inf
    ttft_s: float = math.inf

    def ratio(self, latencies: Latencies) -> float:
        """Return the larger of the two latencies' ratios to their limits. Up to 1, both limits are met."""
        return max(latencies.tpot_s / self.tpot_s, latencies.ttft_s / self.ttft_s)

    def scaled(self, factor: float) -> "Limits":
        return Limits(self.tpot_s * factor, self.ttft_s * factor)


class Load(NamedTuple):
    """One replica, while each of its data-parallel ranks has `batch` requests."""

    batch: int
    tpot_s: float
    ttft_s: float
    requests_per_s: float
    fullness: float = 1  # the mean number of requests as a share of `batch`, which is less under random arrivals

    @property
    def mean_batch(self) -> float:
        return self.fullness * self.batch


def _between(low: int, high: int) -> int | None:
    """Return the size with the fewest significant bits strictly between two, or None if it has too many to try."""
    if high - low <= 1:
        return None
    shift = (low ^ (high - 1)).bit_length() - 1
    middle = (high - 1) >> shift << shift
    return middle if middle.bit_length() - shift <= SIGNIFICANT_BITS else None


class BatchSearch:
    """The loads of one layout. It starts by finding the batch at which the latency, which grows, reaches the limits."""

    def __init__(self, estimate: Callable[[int], Load], max_batch: int, limits: Limits) -> None:
        self._estimate = estimate
        self._tried: dict[int, Load] = {}
        self.max_batch = max_batch
        self.limits = limits
        largest_within(lambda batch: limits.ratio(self.at(batch)) - 1, 1, max_batch, TOLERANCE)
        if self.best is None:
            self.refine()

    def at(self, batch: int) -> Load:
        if batch not in self._tried:
            self._tried[batch] = self._estimate(batch)
        return self._tried[batch]

    @property
    def best(self) -> Load | None:
        """The highest throughput within the limits, among the sizes that were tried."""
        allowed = [load for load in self._tried.values() if self.limits.ratio(load) <= 1]
        return max(allowed, key=lambda load: load.requests_per_s, default=None)

    def refine(self, threshold: float = 0.0) -> None:
        """Try every size that could beat both the best so far and `threshold` requests a second.

        Padding and kernel choices make throughput uneven. But an interval's throughput is at most its largest size over
        its smallest's latency, so this is a branch-and-bound search.
        """
        intervals: list[tuple[float, int, int, int]] = []  # a heap of (-throughput bound, low, middle, high)

        def add_interval(low: int, high: int) -> None:
            middle = _between(low, high)
            smallest = self.at(low)
            if middle is not None and self.limits.ratio(smallest) <= SLACK:
                bound = SLACK * smallest.requests_per_s * (high - 1) / smallest.mean_batch
                heapq.heappush(intervals, (-bound, low, middle, high))

        for low, high in itertools.pairwise(sorted({*self._tried, self.max_batch + 1})):
            add_interval(low, high)
        while intervals:
            negated_bound, low, middle, high = heapq.heappop(intervals)
            best = self.best
            if -negated_bound <= max(threshold, best.requests_per_s if best else 0.0):
                break
            add_interval(low, middle)
            add_interval(middle, high)

    def for_rate(self, requests_per_s: float) -> Load:
        """Return the smallest batch within the limits that serves a rate, within 3%. It is about the mean batch."""
        best = self.best
        assert best is not None

        def spare_requests(batch: int) -> float:
            """By Little's law, this is nearly linear in the batch. It is above 0 only where the batch keeps up."""
            return batch * (1 - requests_per_s / self.at(batch).requests_per_s) + 1e-9

        def smallest_enough() -> Load:
            enough = [load for batch, load in self._tried.items() if spare_requests(batch) > 0]
            return min((load for load in enough if self.limits.ratio(load) <= 1), default=best)

        most = smallest_enough().batch
        least = max((batch for batch in self._tried if batch < most), default=most)
        largest_within(spare_requests, least, most, TOLERANCE)
        return smallest_enough()

    def interpolated_rate(self, limits: Limits) -> float:
        """Return the requests a second under other limits, from the sizes that were tried, or 0 if none meets them."""
        loads = [self._tried[batch] for batch in sorted(self._tried)]
        rate = max((load.requests_per_s for load in loads if limits.ratio(load) <= 1), default=0.0)
        for low, high in itertools.pairwise(loads):
            if limits.ratio(low) <= 1 < limits.ratio(high):
                latencies = (low.tpot_s, high.tpot_s, limits.tpot_s), (low.ttft_s, high.ttft_s, limits.ttft_s)
                share = min((limit - start) / (end - start) for start, end, limit in latencies if end > limit)
                weighted = (1 - share, low), (share, high)
                batch = sum(weight * load.mean_batch for weight, load in weighted)
                seconds = sum(weight * load.mean_batch / load.requests_per_s for weight, load in weighted)
                rate = max(rate, batch / seconds)
        return rate
