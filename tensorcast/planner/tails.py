"""Holds a deployment to limits on a percentile, by simulating it under Poisson arrivals."""

import dataclasses

from tensorcast.planner.designs import Deployment, Tail
from tensorcast.planner.question import Question
from tensorcast.planner.simulation import Workers, simulate_rate

MAX_GROWTH = 16  # times the replicas that the mean needs
FIRST_GROWTH = 8  # a pool first grows by one in so many replicas, and then by twice as many each time
LOWEST_LOAD = 1 / 64  # of the rate that the mean allows
RATE_TOLERANCE = 1.04


def simulated(deployment: Deployment, percentile: float) -> Deployment:
    """Return a deployment with its `tail`. Its ranks admit as many requests as its launch command lets them."""
    main, prefill = deployment.design.main, deployment.design.prefill
    max_running = deployment.room_for_bursts
    cache_tokens = deployment.cache_tokens(max_running)
    workers = Workers(main.model, deployment.replicas * main.parallel.data_parallel_size, max_running, cache_tokens)
    prefill_workers = None
    if prefill is not None:
        ranks = deployment.prefills * prefill.candidate.parallel.data_parallel_size
        prefill_workers = Workers(prefill.worker.model, ranks)
    found = simulate_rate(workers, deployment.rate, prefill_workers)
    tail = Tail(
        tpot_s=found.tpot_s.percentile(percentile),
        ttft_s=found.ttft_s.percentile(percentile),
        mean_tpot_s=found.tpot_s["mean"],
        mean_ttft_s=found.ttft_s["mean"],
        keeps_up=found.keeps_up,
    )
    return dataclasses.replace(deployment, tail=tail)


def meets(deployment: Deployment, question: Question) -> bool:
    assert deployment.tail is not None
    return deployment.tail.keeps_up and question.targets.ratio(deployment.tail) <= 1


def _short_pools(deployment: Deployment, question: Question) -> list[str]:
    """Name the counts that must grow. In split serving, a late first token is the prefill pool's fault."""
    tail, targets = deployment.tail, question.targets
    assert tail is not None
    if deployment.design.prefill is None:
        return ["replicas"]
    is_late = {"prefills": tail.ttft_s > targets.ttft_s, "replicas": tail.tpot_s > targets.tpot_s}
    return [pool for pool, late in is_late.items() if late] or list(is_late)


def _with_more_replicas(start: Deployment, question: Question, percentile: float) -> Deployment:
    current = simulated(start, percentile)
    too_few = {}  # the last count of each pool that failed
    while not meets(current, question):
        counts = {}
        for pool in _short_pools(current, question):
            first = getattr(start, pool)
            count = too_few[pool] = getattr(current, pool)
            counts[pool] = count + max(count - first, first // FIRST_GROWTH, 1)
            if counts[pool] > MAX_GROWTH * first + 1:
                return current
        current = simulated(current.changed(**counts), percentile)

    for pool, failed in too_few.items():
        while getattr(current, pool) - failed > 1:
            middle = (failed + getattr(current, pool)) // 2
            trial = simulated(current.changed(**{pool: middle}), percentile)
            if meets(trial, question):
                current = trial
            else:
                failed = middle
    return current


def _at_lower_rate(start: Deployment, question: Question, percentile: float) -> Deployment:
    too_high = start.rate
    best = simulated(start.changed(rate=too_high / RATE_TOLERANCE), percentile)
    while not meets(best, question):
        too_high = best.rate
        if too_high < LOWEST_LOAD * start.rate:
            return best
        best = simulated(start.changed(rate=too_high / 2), percentile)
    while too_high > RATE_TOLERANCE * best.rate * (1 + 1e-9):
        trial = simulated(start.changed(rate=(too_high * best.rate) ** 0.5), percentile)
        if meets(trial, question):
            best = trial
        else:
            too_high = trial.rate
    return best


def held_to_percentile(start: Deployment, question: Question) -> Deployment:
    """Add replicas, or without a request rate lower the rate, until the limits are met, or else give up."""
    assert question.percentile is not None
    adjust = _with_more_replicas if question.request_rate else _at_lower_rate
    return adjust(start, question, question.percentile)
