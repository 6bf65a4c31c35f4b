"""Sizes each candidate, alone and paired with a prefill pool, and ranks the deployments that meet the limits."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NoReturn

from tensorcast.cost.formatting import show_bytes
from tensorcast.planner import tails
from tensorcast.planner.batches import BatchSearch, Latencies
from tensorcast.planner.designs import Candidate, Deployment, Design, Prefill
from tensorcast.planner.digits import show_limit, show_time
from tensorcast.planner.plan import Plan
from tensorcast.planner.plan_builder import build_plan
from tensorcast.planner.question import Question
from tensorcast.utils.errors import TensorcastError

CONTENDER_SHARE = 0.85  # a layout has all its batch sizes searched only if it comes this near to a better result
MORE_REPLICAS = 1.5, 2, 3, 4  # for a request rate, the frontier tries so many times the fewest replicas
MAX_SIMULATED = 6  # for each kind of GPU, with and without split serving
ENOUGH_SIMULATED = 2


class NoPlan(TensorcastError):
    """No plan meets the limits. `nearest` is the plan that misses them least."""

    nearest: Plan


def _group(deployment: Deployment) -> Hashable:
    """Return what a deployment is compared within: its kinds of GPU, and whether it is split."""
    design = deployment.design
    return design.main.gpu.name, design.prefill and design.prefill.candidate.gpu.name


def _groups(deployments: Iterable[Deployment]) -> list[list[Deployment]]:
    groups: dict[Hashable, list[Deployment]] = {}
    for deployment in deployments:
        groups.setdefault(_group(deployment), []).append(deployment)
    return list(groups.values())


def _rank(deployment: Deployment) -> tuple[float, float]:
    """Order by requests for a unit of money, which for a given rate means by the bill, and then by latency."""
    return -deployment.efficiency, deployment.tpot_s


def _pareto_frontier(deployments: Iterable[Deployment]) -> list[Deployment]:
    frontier: list[Deployment] = []
    for deployment in sorted(deployments, key=lambda found: ((found.tail or found).tpot_s, -found.efficiency)):
        if not frontier or deployment.efficiency > frontier[-1].efficiency:
            frontier.append(deployment)
    return frontier


class Search:
    def __init__(self, question: Question, candidates: Sequence[Candidate], prefills: Sequence[Candidate]) -> None:
        """`prefills` are the candidates for a prefill pool, and are empty without split serving."""
        self.question = question
        self.candidates = candidates
        self.targets = question.targets
        fitting = [candidate for candidate in candidates if candidate.max_batch]
        self.whole = [self._whole_design(candidate) for candidate in fitting]
        self.split = list(self._split_designs(fitting, [candidate for candidate in prefills if candidate.max_batch]))
        self.missed: list[Deployment] = []  # those that the simulation has ruled out

    def _whole_design(self, candidate: Candidate) -> Design:
        max_batch = min(candidate.max_batch, candidate.model.workload.saturating_batch * candidate.model.microbatches)
        return Design(candidate, BatchSearch(candidate.whole_load, max_batch, self.targets))

    def _split_designs(self, decodes: Sequence[Candidate], prefills: Sequence[Candidate]) -> Iterator[list[Design]]:
        """Yield the pairings of each decode layout. No engine here receives a KV cache into a pipeline."""
        pools = [Prefill(candidate, candidate.model.as_prefill()) for candidate in prefills]
        for decode in decodes:
            partners = [pool for pool in pools if pool.candidate.precision == decode.precision]
            if partners and decode.parallel.pipeline_parallel_size == 1:
                batches = BatchSearch(decode.decode_load, decode.max_batch, self.targets)
                yield [Design(decode, batches, pool) for pool in partners]

    def _sized(self, design: Design) -> Deployment | None:
        question = self.question
        if question.request_rate:
            return design.for_rate(question.request_rate, self.targets, question.margin)
        assert question.gpus is not None
        return design.on_gpus(question.gpus, self.targets)

    def _is_affordable(self, deployment: Deployment) -> bool:
        return deployment.gpus <= (self.question.gpus or math.inf)

    def _refined(self, deployment: Deployment, best_efficiency: float) -> Deployment:
        """Search all of a layout's batch sizes, if they could save a replica or beat the best on its kind of GPU."""
        design = deployment.design
        if not self.question.request_rate:
            worthwhile = best_efficiency * design.main.cost
        elif deployment.replicas > 1:
            worthwhile = deployment.rate / (deployment.replicas - 1)
        else:
            return deployment
        if design.capacity(0) < CONTENDER_SHARE * worthwhile:
            return deployment
        design.batches.refine(worthwhile)
        return self._sized(design) or deployment

    def _whole_deployments(self) -> Iterator[Deployment]:
        for group in _groups(filter(None, map(self._sized, self.whole))):
            best_efficiency = 0.0
            for deployment in sorted(group, key=lambda found: -found.efficiency):
                if deployment.efficiency >= CONTENDER_SHARE**2 * best_efficiency:
                    deployment = self._refined(deployment, max(best_efficiency, deployment.efficiency))
                best_efficiency = max(best_efficiency, deployment.efficiency)
                yield deployment

    def _split_deployments(self) -> Iterator[Deployment]:
        """Yield each decode layout with its best prefill pool on the same GPU, and on another if that is better."""

        def order(deployment: Deployment) -> tuple[float, float]:
            return -deployment.efficiency, deployment.ttft_s

        for pairings in self.split:
            sized = sorted(filter(None, map(self._sized, pairings)), key=order)
            for deployment in sized:
                assert deployment.design.prefill is not None
                is_same_gpu = deployment.design.prefill.candidate.gpu == deployment.design.main.gpu
                if is_same_gpu or deployment is sized[0]:
                    yield deployment
                if is_same_gpu:
                    break

    def _faster(self, deployment: Deployment) -> Iterator[Deployment]:
        """Yield the same design at lighter loads, which trade cost for latency."""
        if self.question.request_rate:
            counts = {math.ceil(deployment.replicas * factor) for factor in MORE_REPLICAS}
            yield from (deployment.changed(replicas=count) for count in sorted(counts))
            return
        for power in range((deployment.load.batch - 1).bit_length()):
            load = deployment.design.batches.at(2**power)
            rate = deployment.replicas * load.requests_per_s
            if rate < deployment.rate and self.targets.ratio(load) <= 1:
                yield Deployment(deployment.design, deployment.replicas, deployment.prefills, rate, load)

    def _frontier_points(self, deployments: Sequence[Deployment]) -> Iterator[Deployment]:
        """Yield lighter loads of each group's best design, and of the one that is fastest for a lone request."""
        for group in _groups(deployments):
            best = min(group, key=_rank)
            fastest = min(group, key=lambda found: found.design.batches.at(1).tpot_s)
            for deployment in dict.fromkeys((best, fastest)):
                yield from filter(self._is_affordable, self._faster(deployment))

    def _simulated(self, deployments: Sequence[Deployment]) -> Iterator[Deployment]:
        """Yield the finalists that meet the limits at the percentile. The mean's result is the best each can reach."""
        for group in _groups(deployments):
            passed: list[Deployment] = []
            for start in sorted(group, key=_rank)[:MAX_SIMULATED]:
                if len(passed) >= ENOUGH_SIMULATED and start.efficiency <= max(found.efficiency for found in passed):
                    break
                held = tails.held_to_percentile(start, self.question)
                is_feasible = tails.meets(held, self.question) and self._is_affordable(held)
                (passed if is_feasible else self.missed).append(held)
            yield from passed

    def _missed_limits(self, found: Latencies) -> str:
        question = self.question
        statistic = "" if question.percentile is None or not self.missed else f" at {question.statistic}"
        latencies = [
            ("per output token (max_tpot_s)", found.tpot_s, self.targets.tpot_s, question.limits.tpot_s),
            ("to first token (max_ttft_s)", found.ttft_s, self.targets.ttft_s, question.limits.ttft_s),
        ]
        causes = []
        for name, seconds, target, limit in latencies:
            if seconds > target:
                margin = f" less the margin of {question.margin:.0%}" if seconds <= limit else ""
                causes.append(
                    f"the time {name} binds, at {show_time(seconds)}{statistic} against {show_limit(limit)}{margin}"
                )
        return " and ".join(causes) or "the queue keeps growing under random arrivals"

    def _lone_requests(self, design: Design) -> Deployment:
        """Return a design at a batch of 1, whether or not it meets the limits."""
        question = self.question
        load = design.batches.at(1)
        replicas = max((question.gpus or 0) // design.main.gpus, 1)
        if question.request_rate and design.main.max_batch:
            replicas = math.ceil(question.request_rate / load.requests_per_s)
        return Deployment(design, replicas, 0, replicas * load.requests_per_s, load)

    def _raise_no_plan(self, too_large: Sequence[Deployment]) -> NoReturn:
        """Name the limit that binds. `too_large` meet the limits on the mean, with more GPUs than there are."""
        question = self.question
        if self.missed:
            too_large = [found for found in self.missed if tails.meets(found, question)]
        if too_large:
            nearest = min(too_large, key=lambda found: (found.gpus, *_rank(found)))
            cause = f"the request rate binds, as it takes {nearest.gpus} GPUs and there are {question.gpus}"
        elif self.missed or self.whole:
            tried = self.missed or map(self._lone_requests, self.whole)
            nearest = min(tried, key=lambda found: self.targets.ratio(found.tail or found))
            cause = self._missed_limits(nearest.tail or nearest)
            if not self.missed and self.targets.ratio(nearest) <= 1:
                cause = f"the number of GPUs binds, as no layout that is fast enough fills exactly {question.gpus}"
        else:
            smallest = min(self.candidates, key=lambda found: found.model.memory(1).needed / found.gpu.memory)
            nearest = self._lone_requests(Design(smallest, BatchSearch(smallest.whole_load, 1, self.targets)))
            room = smallest.gpu.memory * question.memory_fraction
            cause = (
                f"memory binds, as one request takes {show_bytes(smallest.model.memory(1).needed)} of "
                f"{show_bytes(room)} on each GPU; allow more GPUs or fewer bits"
            )
        plan = build_plan(nearest, question)
        error = NoPlan(f"no plan meets the limits: {cause}.\nThe nearest: {plan}")
        error.nearest = plan
        raise error

    def run(self) -> list[Plan]:
        """Return each layout's best deployment and those on the Pareto frontier, the best first."""
        sized = [*self._whole_deployments(), *self._split_deployments()]
        winners = list(filter(self._is_affordable, sized))
        lighter: Iterable[Deployment] = ()
        if self.question.percentile is None:
            lighter = self._frontier_points(winners)
        else:
            winners = list(self._simulated(winners))
        if not winners:
            self._raise_no_plan([found for found in sized if not self._is_affordable(found)])
        frontier = _pareto_frontier(itertools.chain(winners, lighter))
        ranked = sorted(dict.fromkeys([*winners, *frontier]), key=_rank)
        return [build_plan(found, self.question, frontier=found in frontier) for found in ranked]
