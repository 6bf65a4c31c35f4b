"""Prices each group's choices with the cost model.

Each kind of group is priced by itself in each scheme, all in one small graph. The whole model is then estimated once in
each scheme. What that differs by is shared among the groups: it comes from fusions with their neighbours, and from the
experts, which have no graph of their own.
"""

import contextlib
import copy
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tensorcast.calibration.samples import Batch
from tensorcast.config.formats import Scheme
from tensorcast.config.options import QuantConfig
from tensorcast.estimator import estimate_step
from tensorcast.estimator.estimate import estimate
from tensorcast.hf.meta import meta_copies
from tensorcast.search.groups import UNQUANTIZED_DTYPE, Group, kind_of
from tensorcast.utils.errors import TensorcastError

STEP_SIZES = "batch", "tokens", "context"
Case = tuple[Hashable, Scheme | None]  # a kind of group in a scheme


class _Alone(nn.Module):
    """The linears of one group, which all read one input."""

    def __init__(self, group: Group, ranks: int) -> None:
        super().__init__()
        shapes = [(weight.shape[1], math.ceil(weight.shape[0] / ranks)) for weight in group]
        self.linears = nn.ModuleList(nn.Linear(*shape, False, "meta", UNQUANTIZED_DTYPE) for shape in shapes)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [linear(x[:, : linear.in_features]) for linear in self.linears]


class _SideBySide(nn.ModuleList):
    def forward(self, *inputs: Tensor) -> list[object]:
        return [module(x) for module, x in zip(self, inputs, strict=True)]


def _in_16_bits(value: object) -> object:
    return value.to(UNQUANTIZED_DTYPE) if isinstance(value, Tensor) and value.is_floating_point() else value


class WholeModel:
    """Estimates a step of a language model, or else one call on an example. `options` are those of the estimate."""

    def __init__(self, model: Any, example: Batch, options: Mapping[str, Any]) -> None:
        self.model = model
        self.example = example
        self.options = options
        self.sizes = [name for name in STEP_SIZES if name in options]
        config = getattr(model, "config", None)
        self.is_step = hasattr(model, "generate") and not getattr(config, "is_encoder_decoder", True)
        if self.sizes and not self.is_step:
            raise TensorcastError(f"{self.sizes[0]} is for a language model's step; others are priced on one sample")

    def _step_seconds(self, quant: QuantConfig) -> float:
        config = copy.deepcopy(self.model.config)
        config.dtype = config.get_text_config(decoder=True).dtype = UNQUANTIZED_DTYPE
        return estimate_step(config, quant=quant, **self.options).latency_s

    def seconds(self, quant: QuantConfig) -> float:
        """Estimate the model. The first config must name a module, to show if a step's modules have those names."""
        if self.is_step:
            with contextlib.nullcontext() if self.sizes else contextlib.suppress(TensorcastError):
                return self._step_seconds(quant)
            self.is_step = False
        empty = meta_copies(self.model, ())[0].to(UNQUANTIZED_DTYPE)
        kwargs = {name: _in_16_bits(value) for name, value in self.example.kwargs.items()}
        args = map(_in_16_bits, self.example.args)
        return estimate(empty, *args, kwargs=kwargs, quant=quant, **self.options).latency_s

    def tokens_at(self, group: Group) -> int:
        """Return the rows of a group's input."""
        if self.is_step:
            return self.options.get("batch", 1) * self.options.get("tokens", 1)
        return max(group[0].input_rows, 1)


class Prices:
    """The seconds that each scheme of each group adds to the unquantized model's. Faster ones add less than 0."""

    def __init__(self, whole: WholeModel, groups: Sequence[Group], config_of: Callable[[Scheme], QuantConfig]) -> None:
        self.whole = whole
        self.groups = groups
        self.config_of = config_of  # it gives a scheme to all groups
        self.stacks = [group for group in groups if group[0].is_stack]
        self.unquantized_s = math.nan
        self._added_s: dict[Case, float] = defaultdict(float)

    def price_alone(self, schemes: Sequence[Scheme]) -> None:
        """Price each kind of linears in each scheme, without the rest of the model."""
        kinds = {kind_of(group): group for group in self.groups if not group[0].is_stack}
        cases = [(kind, scheme) for kind in kinds for scheme in dict.fromkeys([None, *schemes])]
        if not cases:
            return
        ranks = getattr(self.whole.options.get("parallel"), "tensor_parallel_size", 1)
        groups = [kinds[kind] for kind, _ in cases]
        sizes = [(self.whole.tokens_at(group), max(weight.shape[1] for weight in group)) for group in groups]
        inputs = [torch.empty(size, dtype=UNQUANTIZED_DTYPE, device="meta") for size in sizes]
        quant = QuantConfig(modules={str(index): scheme for index, (_, scheme) in enumerate(cases) if scheme})
        options = {name: value for name, value in self.whole.options.items() if name in ("hardware", "engine")}
        module = _SideBySide(_Alone(group, ranks) for group in groups)
        seconds: dict[Case, float] = defaultdict(float)
        for event in estimate(module, *inputs, quant=quant, **options)._events:
            seconds[cases[int(event.module.partition(".")[0])]] += event.latency_s
        self._added_s |= {(kind, scheme): seconds[kind, scheme] - seconds[kind, None] for kind, scheme in cases}

    def price_in_model(self, scheme: Scheme) -> None:
        """Correct a scheme's prices so that they add up to the whole model's estimate."""
        total_s = self.whole.seconds(self.config_of(scheme))
        if math.isnan(self.unquantized_s):
            self.unquantized_s = self.whole.seconds(QuantConfig("none"))
        difference = total_s - self.unquantized_s - self.added_by_all(scheme)
        sharing = self.stacks or self.groups
        shares = [sum(math.prod(weight.shape) for weight in group) if self.stacks else 1 for group in sharing]
        for kind, share in dict(zip(map(kind_of, sharing), shares, strict=True)).items():
            self._added_s[kind, scheme] += difference * share / sum(shares)

    def added_s(self, group: Group, scheme: Scheme | None) -> float:
        return self._added_s[kind_of(group), scheme]

    def added_by_all(self, scheme: Scheme | None) -> float:
        return sum(self.added_s(group, scheme) for group in self.groups)
