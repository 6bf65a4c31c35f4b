"""Decides how many replicas a layout needs for a request rate, or how to share some GPUs between two pools."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from tensorcast.config.hardware import Hardware
from tensorcast.config.parallel import ParallelConfig
from tensorcast.planner.batches import BatchSearch, Limits, Load
from tensorcast.planner.paged_steps import PagedSteps
from tensorcast.planner.pools import PREFILL_UTILIZATION, transfer_seconds, unqueued_ttft_s
from tensorcast.planner.precision import Precision, Quant
from tensorcast.planner.serving_model import PrefillWorker, ServingModel
from tensorcast.planner.steady_state import queue_wait

BURST_FACTOR = 2  # with random arrivals, a rank admits this many times its mean batch, plus BURST_REQUESTS
BURST_REQUESTS = 8
LONE_SHARE = 0.25  # of the time for which a rank may be busy, and still count as serving one request at a time
QUEUED_BATCH = 16  # a rank that runs fewer requests is also tried with a queue, which keeps it busier


def _random_share(batch: int) -> float:
    """Return the share of a full batch's throughput at which random arrivals have that batch's latency.

    An arrival finds the mean number of requests there already, so with itself the batch is larger by one.
    """
    return max(1 - 1 / batch, LONE_SHARE)


@dataclass(frozen=True, eq=False)
class Candidate:
    """One replica of a layout, in one precision on one kind of GPU."""

    model: ServingModel
    quant: Quant
    precision: Precision
    price: float  # of an hour on one GPU; without prices, every GPU costs 1
    max_batch: int  # that fits in the allowed memory, and that the engine admits
    random_arrivals: bool  # or else a new request comes whenever one ends

    @property
    def gpu(self) -> Hardware:
        return self.model.gpu

    @property
    def parallel(self) -> ParallelConfig:
        return self.model.options.parallel

    @property
    def gpus(self) -> int:
        return self.parallel.replica_size

    @property
    def cost(self) -> float:
        return self.gpus * self.price

    @property
    def most_running(self) -> int:
        """The most requests that run at once on a rank that both prefills and decodes."""
        return max(min(self.max_batch, self.model.workload.saturating_batch * self.model.microbatches), 1)

    @property
    def most_in_flight(self) -> int:
        return max(self.most_running, QUEUED_BATCH) if self.random_arrivals else self.most_running

    def whole_load(self, batch: int) -> Load:
        """Estimate a replica that both prefills and decodes. Requests beyond `most_running` wait."""
        running = min(batch, self.most_running)
        estimate = self.model.estimate(running)
        if not self.random_arrivals:
            return Load(batch, estimate.tpot_s, estimate.ttft_s, estimate.requests_per_s)
        share = _random_share(batch)
        rank_rate = estimate.requests_per_s / self.parallel.data_parallel_size
        ttft_s = self.model.random_ttft_s(running, share * rank_rate, (batch - running) / rank_rate)
        return Load(batch, estimate.tpot_s, ttft_s, share * estimate.requests_per_s, share)

    def decode_load(self, batch: int) -> Load:
        worker = self.model.as_decode(batch)
        share = _random_share(batch)
        return Load(batch, worker.tpot_s, 0.0, share * worker.requests_per_s, share)


class Prefill(NamedTuple):
    """One worker of a prefill pool."""

    candidate: Candidate
    worker: PrefillWorker

    @property
    def efficiency(self) -> float:
        return self.worker.requests_per_s / self.candidate.cost


class PrefillQueue(NamedTuple):
    """The prefill pool as a queue with random arrivals and equal service times (M/D/1)."""

    unqueued_s: float  # the time to first token of a request that does not wait
    service_s: float
    requests_per_s: float  # the most that one worker prefills and sends

    def ttft_s(self, utilization: float) -> float:
        return self.unqueued_s + queue_wait(self.service_s, min(utilization, PREFILL_UTILIZATION))

    def capacity(self, max_ttft_s: float) -> float:
        """Return the requests a second that one worker takes within a limit."""
        waits = 2 * max(max_ttft_s - self.unqueued_s, 0) / self.service_s
        return self.requests_per_s * min(1 - 1 / (1 + waits), PREFILL_UTILIZATION)


@dataclass(frozen=True, eq=False)
class Design:
    """A deployment without its counts: the replicas that decode, and for split serving those that prefill."""

    main: Candidate
    batches: BatchSearch
    prefill: Prefill | None = None

    def queue(self, gpus: int) -> PrefillQueue:
        """Return the prefill pool's queue in a deployment of so many GPUs, which decide the link for the KV cache."""
        assert self.prefill is not None
        worker = self.prefill.worker
        transfer_s = transfer_seconds(worker.model, self.main.model, gpus)
        senders = self.prefill.candidate.parallel.data_parallel_size
        requests_per_s = min(worker.requests_per_s, senders / transfer_s if transfer_s else math.inf)
        return PrefillQueue(unqueued_ttft_s(worker, self.main.model, transfer_s), worker.seconds, requests_per_s)

    def capacity(self, margin: float) -> float:
        """Return the requests a second that one replica takes. Its rate keeps a margin to that of a full replica."""
        best = self.batches.best
        full = self.batches.at(self.batches.max_batch)
        if best is None:
            return 0.0
        return min(best.requests_per_s, (1 - margin) * max(full.requests_per_s, best.requests_per_s))

    def counts(self, rate: float, capacity: float, max_ttft_s: float) -> tuple[int, int] | None:
        """Return the fewest replicas of each pool for a rate, or None if no number meets the limits."""
        if not capacity:
            return None
        replicas = math.ceil(rate / capacity - 1e-9) or 1
        if self.prefill is None:
            return replicas, 0
        prefills = 1
        for _ in range(2):  # the first count may not fit in one node, which makes the transfer slower
            prefill_capacity = self.queue(self.gpus(replicas, prefills)).capacity(max_ttft_s)
            if not prefill_capacity:
                return None
            prefills = math.ceil(rate / prefill_capacity - 1e-9) or 1
        return replicas, prefills

    def gpus(self, replicas: int, prefills: int) -> int:
        return replicas * self.main.gpus + (prefills * self.prefill.candidate.gpus if self.prefill else 0)

    def for_rate(self, rate: float, limits: Limits, margin: float) -> "Deployment | None":
        """Return the smallest deployment that serves a rate within the limits."""
        counts = self.counts(rate, self.capacity(margin), limits.ttft_s)
        return counts and Deployment(self, *counts, rate)

    def on_gpus(self, gpus: int, limits: Limits) -> "Deployment | None":
        """Return the deployment with the highest throughput that uses exactly so many GPUs."""
        best = self.batches.best
        if best is None:
            return None
        if self.prefill is None:
            replicas, spare = divmod(gpus, self.main.gpus)
            return None if spare else Deployment(self, replicas, 0, replicas * best.requests_per_s, best)
        size = self.prefill.candidate.gpus
        prefill_capacity = self.queue(gpus).capacity(limits.ttft_s)
        if not prefill_capacity:
            return None
        balanced = int(gpus / (self.main.gpus + size * best.requests_per_s / prefill_capacity))
        options = []
        for replicas in range(max(balanced - size, 1), balanced + size + 2):
            prefills, spare = divmod(gpus - replicas * self.main.gpus, size)
            if prefills > 0 and not spare:
                rate = min(replicas * best.requests_per_s, prefills * prefill_capacity)
                options.append(Deployment(self, replicas, prefills, rate))
        return max(options, key=lambda option: option.rate, default=None)


class Tail(NamedTuple):
    """The simulated latencies at a percentile, and their means."""

    tpot_s: float
    ttft_s: float
    mean_tpot_s: float
    mean_ttft_s: float
    keeps_up: bool


@dataclass(frozen=True, eq=False)
class Deployment:
    """A design with its counts, while it serves `rate` requests a second."""

    design: Design
    replicas: int
    prefills: int
    rate: float
    given_load: Load | None = None  # by default that which the rate leads to
    tail: Tail | None = None

    @functools.cached_property
    def load(self) -> Load:
        return self.given_load or self.design.batches.for_rate(self.rate / self.replicas)

    @property
    def batch(self) -> int:
        """The requests of the load that run, and do not wait."""
        return self.load.batch if self.design.prefill else min(self.load.batch, self.design.main.most_running)

    @property
    def gpus(self) -> int:
        return self.design.gpus(self.replicas, self.prefills)

    @property
    def cost(self) -> float:
        """The price of an hour, or the number of GPUs if there are no prices."""
        prefill = self.design.prefill
        return self.replicas * self.design.main.cost + (self.prefills * prefill.candidate.cost if prefill else 0)

    @property
    def efficiency(self) -> float:
        return self.rate / self.cost

    @property
    def prefill_utilization(self) -> float:
        return self.rate / (self.prefills * self.design.queue(self.gpus).requests_per_s)

    @property
    def tpot_s(self) -> float:
        return self.load.tpot_s

    @property
    def ttft_s(self) -> float:
        if self.design.prefill is None:
            return self.load.ttft_s
        return self.design.queue(self.gpus).ttft_s(self.prefill_utilization)

    @property
    def room_for_bursts(self) -> int:
        """The most requests that a rank should admit under random arrivals."""
        return max(min(BURST_FACTOR * self.batch + BURST_REQUESTS, self.design.main.max_batch), self.batch)

    def cache_tokens(self, max_running: int) -> int | None:
        """Return the `cache_tokens` with which our engine gives a hybrid as many state slots as planned."""
        steps = self.design.main.model.steps
        return steps.tokens_for(max_running) if isinstance(steps, PagedSteps) and steps.has_states else None

    def changed(self, **changes: object) -> "Deployment":
        """Return this deployment with other counts or another rate, at the load that follows from them."""
        return dataclasses.replace(self, given_load=None, tail=None, **changes)  # type: ignore[arg-type]

    def gpus_if(self, slowdown: float, throughput: float, limits: Limits) -> int | None:
        """Return the GPUs for this rate if latencies and throughput differed from their estimates by these factors."""
        scaled = limits.scaled(1 / slowdown)
        capacity = self.design.batches.interpolated_rate(scaled)
        counts = self.design.counts(self.rate / throughput, capacity, scaled.ttft_s)
        return counts and self.design.gpus(*counts)
