"""Sizes each candidate, alone and paired with a prefill pool, and ranks the deployments that meet the limits."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NoReturn

from tensorcast.planner import tails
from tensorcast.planner.batches import BatchSearch
from tensorcast.planner.designs import Candidate, Deployment, Design, Prefill
from tensorcast.planner.diagnosis import diagnose
from tensorcast.planner.hybrid_steps import looks_recurrent
from tensorcast.planner.plan import Plan
from tensorcast.planner.plan_builder import build_plan
from tensorcast.planner.question import Question
from tensorcast.utils.errors import TensorcastError

CONTENDER_SHARE = 0.85  # a layout has all its batch sizes searched only if it comes this near to a better result
MORE_REPLICAS = 1.5, 2, 3, 4  # for a request rate, the frontier tries so many times the fewest replicas
MAX_SIMULATED = 6  # for each kind of GPU, with and without split serving
ENOUGH_SIMULATED = 2
SIMULATED_FRONTIER_POINTS = 3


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
    return -deployment.efficiency, (deployment.tail or deployment).tpot_s


def _is_pipeline(deployment: Deployment) -> bool:
    return deployment.design.main.parallel.pipeline_parallel_size > 1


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
        self.missed: list[Deployment] = []  # those that take too many GPUs, or that the simulation has ruled out

    def _whole_design(self, candidate: Candidate) -> Design:
        return Design(candidate, BatchSearch(candidate.whole_load, candidate.most_in_flight, self.targets))

    def _split_designs(self, decodes: Sequence[Candidate], prefills: Sequence[Candidate]) -> Iterator[list[Design]]:
        """Yield the pairings of each decode layout.

        A decode pool is never a pipeline, as vLLM cannot receive a KV cache into one. Nor can it send recurrent
        states out of one.
        """
        if self.question.engine == "vllm":
            plain = [x for x in prefills if x.parallel.pipeline_parallel_size == 1]
            prefills = plain if plain and looks_recurrent(plain[0].model.spec) else prefills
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
                if deployment.efficiency >= CONTENDER_SHARE * best_efficiency:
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

    def _simulated_frontier_points(self, finalists: Sequence[Deployment], percentile: float) -> Iterator[Deployment]:
        """Yield the best finalist at the next few lighter loads."""
        best = min(finalists, key=_rank, default=None)
        if best is None or _is_pipeline(best):
            return
        lighter = sorted(filter(self._is_affordable, self._faster(best)), key=lambda found: -found.efficiency)
        for deployment in lighter[:SIMULATED_FRONTIER_POINTS]:
            found = tails.simulated(deployment, percentile)
            if tails.meets(found, self.question):
                yield found

    def _simulated(self, deployments: Sequence[Deployment], on_simulated: Callable[[], object]) -> Iterator[Deployment]:
        """Yield the finalists that meet the limits at the percentile. The mean's result is the best each can reach.

        A pipeline is slow to simulate, so it comes last, and is never tried as a mere alternative.
        """
        for group in _groups(deployments):
            passed: list[Deployment] = []
            for start in sorted(sorted(group, key=_rank)[:MAX_SIMULATED], key=_is_pipeline):
                could_win = all(start.efficiency > found.efficiency for found in passed)
                if not could_win and (len(passed) >= ENOUGH_SIMULATED or _is_pipeline(start)):
                    continue
                held = tails.held_to_percentile(start, self.question)
                is_feasible = tails.meets(held, self.question) and self._is_affordable(held)
                (passed if is_feasible else self.missed).append(held)
                on_simulated()
            yield from passed

    def _diagnosis(self, gpu: str | None = None) -> tuple[str, Deployment | None]:
        """Name the limit that binds, on one kind of GPU or on all, and return the deployment that misses it least."""

        def is_meant(candidate: Candidate) -> bool:
            return gpu in (None, candidate.gpu.name)

        missed = [found for found in self.missed if is_meant(found.design.main)]
        designs = [design for design in self.whole if is_meant(design.main)]
        return diagnose(self.question, missed, designs, list(filter(is_meant, self.candidates)))

    def binding_limit(self, gpu: str) -> str:
        """Say why a kind of GPU has no plan."""
        return self._diagnosis(gpu)[0]

    def _raise_no_plan(self) -> NoReturn:
        cause, nearest = self._diagnosis()
        assert nearest is not None
        plan = build_plan(nearest, self.question)
        error = NoPlan(f"no plan meets the limits: {cause}.\nThe nearest: {plan}")
        error.nearest = plan
        raise error

    def run(self, on_simulated: Callable[[], object]) -> list[Plan]:
        """Return each layout's best deployment and those on the Pareto frontier, the best first."""
        sized = [*self._whole_deployments(), *self._split_deployments()]
        winners = list(filter(self._is_affordable, sized))
        self.missed += [found for found in sized if found not in winners]
        if self.question.percentile is None:
            lighter = self._frontier_points(winners)
        else:
            winners = list(self._simulated(winners, on_simulated))
            lighter = self._simulated_frontier_points(winners, self.question.percentile)
        if not winners:
            self._raise_no_plan()
        frontier = _pareto_frontier(itertools.chain(winners, lighter))
        ranked = sorted(dict.fromkeys([*winners, *frontier]), key=_rank)
        return [build_plan(found, self.question, frontier=found in frontier) for found in ranked]
