"""Tries layouts, precisions and batch sizes on each kind of GPU, and ranks the plans that meet the limits."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn

from tensorcast.config.engine_defaults import MAX_BATCH
from tensorcast.config.hardware import Hardware
from tensorcast.config.options import cost_options, overrides_declared
from tensorcast.config.parallel import MAX_WORLD, ParallelConfig
from tensorcast.cost.formatting import show_bytes, show_seconds
from tensorcast.cost.model.kernels import OURS
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.sizes import largest
from tensorcast.planner.batches import BatchSearch, Limits
from tensorcast.planner.commands import Quant, command_for
from tensorcast.planner.layouts import all_layouts, usual_layouts
from tensorcast.planner.plan import Plan
from tensorcast.planner.plans import Plans
from tensorcast.planner.serving_estimate import ServingEstimate
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.steady_state import Workload
from tensorcast.planner.steps import Scenario
from tensorcast.utils.errors import TensorcastError

MAX_REPLICA_GPUS = 64  # when only a request rate is given
LARGEST_TRIED_BATCH = 4096
MAX_LAYOUTS = 1024
CONTENDER_SHARE = 0.9  # a layout has all its batch sizes searched only if it could reach this share of the best

Layouts = Sequence[ParallelConfig] | Literal["all"] | None  # None stands for the usual layouts


class NoPlan(TensorcastError):
    """No plan meets the limits. `nearest` is the plan that misses them least."""

    nearest: Plan


class Candidate(NamedTuple):
    """Everything about a plan except its batch size."""

    gpu: Hardware
    quant: Quant
    parallel: ParallelConfig


@dataclass
class Search:
    model_name: str  # for the plans' commands
    spec: ModelSpec
    scenario: Scenario
    limits: Limits
    engine: str
    gpus: int | None
    request_rate: float | None
    prices: dict[str, float]  # of an hour on one GPU, by its name
    memory_fraction: float
    models: list[tuple[Candidate, ServingModel]] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)  # of the layouts that the model cannot take

    def _serving_model(self, candidate: Candidate) -> ServingModel:
        options = cost_options(
            {"hardware": candidate.gpu, "quant": candidate.quant, "parallel": candidate.parallel, "engine": self.engine}
        )
        spec = self.spec._replace(unquantized=overrides_declared(candidate.quant))
        return ServingModel(spec, options, self.scenario)

    def _layouts(self, gpu: Hardware, unsharded: ServingModel, layouts: Layouts) -> Iterable[ParallelConfig]:
        if layouts is not None and layouts != "all":
            yield from layouts
            return
        gpus = self.gpus or MAX_REPLICA_GPUS
        counts = [gpus]
        if self.request_rate:
            counts.append(2 ** (gpus.bit_length() - 1))  # replicas are added as needed, so some GPUs may stay unused
        has_experts = unsharded.experts_format is not None
        for count in counts:
            if layouts == "all":
                yield from all_layouts(count, has_experts)
            else:
                yield from usual_layouts(count, gpu, unsharded.memory(1).weights, has_experts)

    def candidates(self, gpu: Hardware, quant: Quant, layouts: Layouts) -> list[Candidate]:
        """List the distinct layouts to try for one GPU and precision."""
        unsharded = self._serving_model(Candidate(gpu, quant, ParallelConfig()))
        distinct: dict[ParallelConfig, None] = {}
        for layout in self._layouts(gpu, unsharded, layouts):
            distinct[layout] = None
            if len(distinct) > MAX_LAYOUTS:
                raise TensorcastError(f"that is more than {MAX_LAYOUTS} layouts; leave out layouts, or list some")
        return [Candidate(gpu, quant, layout) for layout in distinct]

    def add(self, candidate: Candidate) -> None:
        """Trace a candidate for `run`. If the model cannot be sharded that way, add a note instead."""
        try:
            self.models.append((candidate, self._serving_model(candidate)))
        except TensorcastError as error:
            self.errors.append(str(error))

    def _gpus_used(self, replica_size: int, estimate: ServingEstimate) -> int:
        """Return the GPUs of as many replicas as the request rate needs, or else of as many as there is room for."""
        fits = estimate.memory.needed <= estimate.memory.capacity
        if self.request_rate and fits:
            replicas = math.ceil(self.request_rate / estimate.requests_per_s_per_gpu / replica_size)
        else:
            replicas = (self.gpus or replica_size) // replica_size
        return replicas * replica_size

    def _plan(self, candidate: Candidate, estimate: ServingEstimate) -> Plan:
        replica_size = candidate.parallel.replica_size
        gpus = self._gpus_used(replica_size, estimate)
        parallel = dataclasses.replace(candidate.parallel, world_size=gpus if gpus <= MAX_WORLD else replica_size)
        price = self.prices.get(candidate.gpu.name)
        cost = None if price is None else price / 3600 / estimate.tokens_per_s_per_gpu * 1e6
        workload = Workload(self.scenario.input_len, self.scenario.output_len, estimate.prefill_chunk)
        command = command_for(
            self.model_name, parallel, candidate.quant, estimate.batch, workload, candidate.gpu.gpus_per_node
        )
        return Plan(
            **vars(estimate),
            parallel=parallel,
            quant=candidate.quant,
            gpus=gpus,
            cost_per_million_tokens=cost,
            command=command,
        )

    def _price(self, gpu: Hardware) -> float:
        return self.prices.get(gpu.name, 1)

    def _efficiency(self, plan: Plan) -> float:
        """Return the tokens a second for a unit of money. Without prices, every GPU costs 1."""
        return plan.tokens_per_s_per_gpu / self._price(plan.hardware)

    def _sort_key(self, plan: Plan) -> tuple[float, float]:
        if self.request_rate:
            return plan.gpus * self._price(plan.hardware), plan.tpot_s
        return -self._efficiency(plan), plan.tpot_s

    def _is_feasible(self, plan: Plan) -> bool:
        return self.limits.ratio(plan) <= 1 and plan.gpus <= (self.gpus or math.inf)

    def _with_smallest_batch(self, candidate: Candidate, batches: BatchSearch, fullest: Plan) -> Plan:
        """Shrink a plan's batch to the smallest that serves the request rate, which is about its real load."""

        def needs_more_gpus(batch: int) -> bool:
            return self._plan(candidate, batches.estimate(batch)).gpus > fullest.gpus

        too_small = largest(needs_more_gpus, 1, fullest.batch) or 0
        plan = self._plan(candidate, batches.estimate(too_small + 1))
        return plan if self.limits.ratio(plan) <= 1 else fullest

    def _pareto_frontier(self, plans: Sequence[Plan]) -> list[Plan]:
        frontier: list[Plan] = []
        for plan in sorted(plans, key=lambda plan: (plan.tpot_s, -self._efficiency(plan))):
            if not frontier or self._efficiency(plan) > self._efficiency(frontier[-1]):
                frontier.append(plan)
        return frontier

    def _missed_limits(self, plan: Plan) -> str:
        latencies = [
            ("per output token (max_tpot_s)", plan.tpot_s, self.limits.tpot_s),
            ("to first token (max_ttft_s)", plan.ttft_s, self.limits.ttft_s),
        ]
        return " and ".join(
            f"the time {name} binds, at {show_seconds(seconds)} against {show_seconds(limit)}"
            for name, seconds, limit in latencies
            if seconds > limit
        )

    def _raise_no_plan(self, tried: Sequence[Plan]) -> NoReturn:
        """Name the limit that binds. `tried` are the estimated plans, all of which fit in memory."""
        if not self.models:
            raise TensorcastError(f"no layout works for this model: {self.errors[0]}")
        fast_enough = [plan for plan in tried if self.limits.ratio(plan) <= 1]
        if fast_enough:
            nearest = min(fast_enough, key=lambda plan: (plan.gpus, -self._efficiency(plan)))
            cause = f"the request rate binds, as it takes {nearest.gpus} GPUs and there are {self.gpus}"
        elif tried:
            nearest = min(tried, key=self.limits.ratio)
            cause = self._missed_limits(nearest)
        else:
            single_requests = [self._plan(candidate, model.estimate(1)) for candidate, model in self.models]
            nearest = min(single_requests, key=lambda plan: plan.memory.needed / plan.memory.capacity)
            room = nearest.memory.capacity * self.memory_fraction
            cause = (
                f"memory binds, as one request takes {show_bytes(nearest.memory.needed)} of "
                f"{show_bytes(room)} on each GPU; allow more GPUs or fewer bits"
            )
        error = NoPlan(f"no plan meets the limits: {cause}.\nThe nearest: {nearest}")
        error.nearest = nearest
        raise error

    def _batch_searches(self) -> list[tuple[Candidate, BatchSearch]]:
        """Start a search over batch sizes for each candidate that has memory for one request."""
        searches = []
        for candidate, model in self.models:
            in_memory = model.largest_batch(candidate.gpu.memory * self.memory_fraction)
            max_batch = model.num_running(min(in_memory, self.scenario.max_batch or LARGEST_TRIED_BATCH))
            if max_batch:
                searches.append((candidate, BatchSearch(model.estimate, max_batch, self.limits)))
        return searches

    def _notes(self, best: Plan) -> list[str]:
        notes = [*best.notes, *(f"A layout was not tried: {error}." for error in dict.fromkeys(self.errors))]
        if self.request_rate:
            notes.append("Times and costs are at each plan's batch, so they leave out GPUs that the rate keeps idle.")
        if self.engine == OURS and self.scenario.max_batch is None and best.batch == MAX_BATCH:
            notes.append(f"The engine runs {MAX_BATCH} requests at once by default; give max_batch to try more.")
        if self.engine != OURS:
            notes.append(f"The times are {self.engine}'s, and the commands run the same layouts on tensorcast.")
        return notes

    def run(self) -> Plans:
        """Find the best batch size of each candidate that was added, and rank the plans."""
        searches = self._batch_searches()
        tried = [self._plan(candidate, estimate) for candidate, batches in searches for estimate in batches.doublings]
        best_efficiency = max((self._efficiency(plan) for plan in tried if self._is_feasible(plan)), default=0.0)
        winners = []
        for candidate, batches in searches:
            threshold = 0.0 if self.request_rate else CONTENDER_SHARE * best_efficiency * self._price(candidate.gpu)
            estimate = batches.best(threshold)
            if estimate is None:
                continue
            plan = self._plan(candidate, estimate)
            tried.append(plan)
            best_efficiency = max(best_efficiency, self._efficiency(plan))
            if self.request_rate:
                plan = self._with_smallest_batch(candidate, batches, plan)
            if self._is_feasible(plan):
                winners.append(plan)
        if not winners:
            self._raise_no_plan(tried)

        frontier = self._pareto_frontier([*winners, *filter(self._is_feasible, tried)])
        plans = [dataclasses.replace(plan, frontier=True) for plan in frontier]
        plans += [plan for plan in winners if plan not in frontier]
        plans.sort(key=self._sort_key)
        return Plans(plans, self.limits, self._notes(plans[0]))
