"""The steps of a search: measure sensitivities, price the choices, solve for the frontier, and check by calibrating."""

import copy
import dataclasses
import gc
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from tensorcast.calibration.api import calibrate_model, calibrate_weights
from tensorcast.calibration.samples import Batch
from tensorcast.compiler.checks import check_globs
from tensorcast.config.formats import Scheme
from tensorcast.config.options import Options, QuantConfig
from tensorcast.search.choices import UNQUANTIZED, Candidates, Choice, config_of
from tensorcast.search.divergence import Divergence
from tensorcast.search.frontier import Frontier, FrontierPoint
from tensorcast.search.groups import UNQUANTIZED_DTYPE, Group, find_groups
from tensorcast.search.knapsack import Solution, pareto_frontier, spread_over
from tensorcast.search.prices import Prices, WholeModel
from tensorcast.search.sensitivity import Sensitivity, WeightSensitivity
from tensorcast.search.trials import Trials
from tensorcast.utils import progress
from tensorcast.utils.errors import TensorcastError

FRONTIER_POINTS = 48  # besides those that were measured
TIE_BREAK = 1e-6  # the weight of the size beside the time, as shares of the unquantized model's


class Question(NamedTuple):
    max_divergence: float
    objective: str
    method: str
    mix_experts: bool
    hardware: str  # its name
    estimate_options: Mapping[str, Any]


class Option(NamedTuple):
    """One choice of one group, with what it adds to the unquantized model's time, size and divergence."""

    choice: Choice
    seconds: float
    bytes: int
    divergence: float


def _group_name(group: Group) -> str:
    first = group[0].module
    if len(group) > 4:
        return f"{first} and {len(group) - 1} more"
    parent = first[: first.rfind(".") + 1]
    return ", ".join([first, *(weight.module.removeprefix(parent) for weight in group[1:])])


class Search:
    """One search, on a copy of the user's model. It calibrates on `samples`, and measures on `held_out`."""

    def __init__(
        self, model: nn.Module, samples: object, held_out: Sequence[Batch], candidates: Candidates, question: Question
    ) -> None:
        self.model = model
        self.samples = samples
        self.held_out = held_out
        self.candidates = candidates
        self.question = question
        check_globs(model, Options(quant=candidates.base))
        self.divergence = Divergence(model, held_out[0])
        self.modules = [name if x.ndim == 3 else name.rpartition(".")[0] for name, x in model.named_parameters()]
        self.unquantized_bytes = UNQUANTIZED_DTYPE.itemsize * sum(x.numel() for x in model.parameters())
        self.groups, sensitivity = self._measure_sensitivity()
        whole = WholeModel(model, held_out[0], question.estimate_options)
        self.prices = Prices(whole, self.groups, self._config_for_pricing)
        self.options = self._options(sensitivity)

    def _measure_sensitivity(self) -> tuple[list[Group], Sensitivity]:
        quant = self.candidates.coarsest
        calibration = calibrate_weights(self.model, self.samples, quant, self.question.method, independent=True)

        def run_once() -> None:
            self.divergence.output(self.model, self.held_out[0])

        groups = find_groups(self.model, calibration.records, run_once, self.question.mix_experts)
        weights = {}
        for weight in (weight for group in groups for weight in group):
            calibrated = calibration.schemes[weight.name].weights, calibration.records[weight.name]
            weights[weight.name] = WeightSensitivity(weight, self.model.get_parameter(weight.name), *calibrated)
        sensitivity = Sensitivity(self.model, weights, self.candidates.schemes)
        sensitivity.measure(self.divergence, self.held_out)
        return groups, sensitivity

    def _config_for_pricing(self, scheme: Scheme) -> QuantConfig:
        return config_of(QuantConfig(), [(group, Choice(scheme, scheme)) for group in self.groups], self.modules)

    def _useless_choices(self, sensitivity: Sensitivity) -> set[Choice]:
        """Return the default schemes that cannot win, so that no time is spent on estimates of them."""
        defaults = [choice for choice in self.candidates.choices if choice.scheme not in self.candidates.named]
        if self.question.objective == "size":
            return {choice for choice in defaults if choice.scheme and choice.scheme.activations.qdtype}
        if self.prices.stacks or not defaults:
            return set()
        weights = [weight for group in self.groups for weight in group]
        most_exact = min(defaults, key=lambda choice: sensitivity.divergence_of(weights, choice.scheme))

        def is_ever_faster(choice: Choice) -> bool:
            added_s = self.prices.added_s
            return any(added_s(x, choice.scheme) <= min(added_s(x, most_exact.scheme), 0) for x in self.groups)

        return {choice for choice in defaults if choice != most_exact and not is_ever_faster(choice)}

    def _options(self, sensitivity: Sensitivity) -> list[list[Option]]:
        self.prices.price_alone(self.candidates.schemes)
        useless = self._useless_choices(sensitivity)
        choices = [self.candidates.choices_for(group, useless) for group in self.groups]
        schemes = dict.fromkeys(choice.scheme for own in choices for choice in own if choice.scheme)
        if not schemes:
            raise TensorcastError("no checkpoint can hold this model's linears in these schemes; name other schemes")
        for scheme in progress.counted(list(schemes), "pricing each scheme"):
            self.prices.price_in_model(scheme)

        def option(group: Group, choice: Choice) -> Option:
            added_bytes = sum(weight.bytes_in(choice.scheme) - weight.bytes_in(None) for weight in group)
            added_s = self.prices.added_s(group, choice.scheme)
            return Option(choice, added_s, added_bytes, sensitivity.divergence_of(group, choice.scheme))

        return [[option(group, choice) for choice in own] for group, own in zip(self.groups, choices, strict=True)]

    def _solve(self) -> list[Solution]:
        """Return the frontier. Its costs are shares of the unquantized model's time or size."""

        def cost(option: Option) -> float:
            size = option.bytes / self.unquantized_bytes
            if self.question.objective == "size":
                return size
            return round(option.seconds / self.prices.unquantized_s, 12) + TIE_BREAK * size

        solutions = pareto_frontier([[(cost(option), option.divergence) for option in own] for own in self.options])
        return [solution._replace(cost=1 + solution.cost) for solution in solutions]

    def _picked(self, solution: Solution) -> list[Option]:
        return [own[pick] for own, pick in zip(self.options, solution.picks, strict=True)]

    def _config(self, picked: Iterable[Option]) -> QuantConfig:
        picks = zip(self.groups, (option.choice for option in picked), strict=True)
        return config_of(self.candidates.base, picks, self.modules)

    def _calibrated_divergence(self, solution: Solution) -> float:
        picked = self._picked(solution)
        quant = dataclasses.replace(self._config(picked), kv_cache=None)
        if not quant.head and all(option.choice.scheme is None for option in picked):
            return 0.0
        quantized = calibrate_model(copy.deepcopy(self.model), self.samples, quant, self.question.method)
        with progress.shown("measuring the calibrated model"):
            value = self.divergence.measure(self.model, quantized, self.held_out)
        del quantized
        gc.collect()  # a prepared model and its forward refer to each other
        return value if math.isfinite(value) else math.inf

    def _point(self, picked: Sequence[Option], divergence: float, measured: bool) -> FrontierPoint:
        sizes: Counter[str] = Counter()
        for group, option in zip(self.groups, picked, strict=True):
            sizes[option.choice.label] += sum(math.prod(weight.shape) for weight in group)
        return FrontierPoint(
            quant=self._config(picked),
            latency_s=self.prices.unquantized_s + sum(option.seconds for option in picked),
            weight_bytes=self.unquantized_bytes + sum(option.bytes for option in picked),
            divergence=divergence,
            measured=measured,
            shares={label: size / sizes.total() for label, size in sizes.most_common()},
        )

    def _uniform_points(self, trials: Trials) -> dict[str, FrontierPoint]:
        """Return a point for each scheme, which all groups have that can take it."""
        points = {}
        for choice in [*self.candidates.choices, UNQUANTIZED]:
            picked = [next((x for x in own if x.choice == choice), own[-1]) for own in self.options]
            if any(option.choice == choice for option in picked):
                estimated = trials.corrected(sum(option.divergence for option in picked))
                points[choice.label] = self._point(picked, estimated, measured=False)
        return points

    def run(self) -> Frontier:
        solutions = self._solve()
        trials = Trials(solutions, self._calibrated_divergence)
        best = trials.run(self.question.max_divergence)

        points = {}
        for index in sorted({*spread_over(solutions, FRONTIER_POINTS), *trials.measured}):
            divergence = trials.measured.get(index, trials.corrected(solutions[index].loss))
            points[index] = self._point(self._picked(solutions[index]), divergence, index in trials.measured)
        layers = {}
        for group, own in zip(self.groups, self.options, strict=True):
            layers[_group_name(group)] = {x.choice.label: x.divergence for x in own if x.choice.scheme}
        return Frontier(
            points=tuple(point for point in points.values() if math.isfinite(point.divergence)),
            chosen=points[best],
            uniform=self._uniform_points(trials),
            layers=layers,
            objective=self.question.objective,
            max_divergence=self.question.max_divergence,
            measure=self.divergence.unit,
            hardware=self.question.hardware,
        )
