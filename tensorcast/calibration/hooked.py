"""Calibrates a model that is not one graph, by hooks on its `nn.Linear` modules while it runs as a whole.

Without a graph nothing is smoothed, and each linear is fitted to the original model's inputs.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from tensorcast.calibration.gptq import factorize
from tensorcast.calibration.journal import Journal, Step, as_step, record_in
from tensorcast.calibration.rounding import round_matrices
from tensorcast.calibration.samples import Batch
from tensorcast.calibration.statistics import add_rows, as_rows, check_finite
from tensorcast.calibration.tracing import evaluating, on_model_device
from tensorcast.calibration.values import Calibration
from tensorcast.config.calibration import Method
from tensorcast.config.formats import Scheme
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.ops.quantize import static_scale
from tensorcast.utils import progress
from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.weights.quantized import QuantizedWeight, largest_magnitude, quantize_weight
from tensorcast.weights.roles import sibling_weights, weight_roles

HESSIAN_ELEMENTS = 2**29  # the samples run once for each set of linears whose Hessians take this many


class _Seen:
    """Sums over the inputs of one weight."""

    def __init__(self, weight: Tensor, method: Method) -> None:
        shape = [weight.shape[1]] * (2 if method.compensates else 1)
        self.total = weight.new_zeros(shape, dtype=torch.float32)
        self.amax = weight.new_zeros((), dtype=torch.float32)
        self.rows = 0

    def __call__(self, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        x = as_rows((*args, *kwargs.values())[0])
        if len(x):
            add_rows(self.total, x)
            self.amax = torch.maximum(self.amax, x.abs().amax().float())
            self.rows += len(x)


class HookedCalibrator:
    """Finds the linears that have a scheme, and calibrates them."""

    def __init__(self, prepared: Prepared, batches: Sequence[Batch], method: Method) -> None:
        self.model = prepared.model
        self.forward = prepared.__wrapped__
        self.batches = batches
        self.method = method
        self.linears: dict[str, list[nn.Linear]] = {}  # by the name of their weight
        self.schemes: dict[str, Scheme] = {}
        roles = weight_roles(self.model)
        for module in self.model.modules():
            role = roles.get(id(module.weight)) if isinstance(module, nn.Linear) else None
            scheme = None if role is None else role.scheme(prepared.options.quant)
            if role is not None and isinstance(module, nn.Linear) and isinstance(scheme, Scheme):
                self.linears.setdefault(role.name, []).append(module)
                self.schemes[role.name] = scheme

    def _watch(self, names: Sequence[str], method: Method) -> dict[str, _Seen]:
        """Run all batches, and return what some weights were multiplied with."""
        seen = {name: _Seen(self.linears[name][0].weight, method) for name in names}
        with contextlib.ExitStack() as hooks, evaluating(self.model):
            for name in names:
                for module in self.linears[name]:
                    hooks.enter_context(module.register_forward_pre_hook(seen[name], with_kwargs=True))
            for batch in self.batches:
                args, kwargs = on_model_device(self.model, batch)
                try:
                    self.forward(*args, **kwargs)
                except (RuntimeError, ValueError, IndexError) as error:
                    raise TensorcastError(f"the model fails on these samples: {first_line(error)}") from error
        for name, sums in seen.items():
            check_finite(sums.total, name)
        return seen

    @functools.cached_property
    def ranges(self) -> dict[str, _Seen]:
        """The number and the largest magnitude of every linear's inputs."""
        return self._watch(list(self.linears), Method())

    def _sets(self) -> Iterator[list[str]]:
        names: list[str] = []
        elements = 0
        for name, (module, *_) in self.linears.items():
            elements += module.in_features**2
            if names and elements > HESSIAN_ELEMENTS:
                yield names
                names, elements = [], module.in_features**2
            names.append(name)
        yield names

    def _round(self, name: str, seen: _Seen) -> QuantizedWeight:
        """Quantize one weight. One that never ran has all columns alike, and the widest range of any input."""
        parameter = self.linears[name][0].weight
        weight = parameter.detach()
        scheme = self.schemes[name]
        amax = largest_magnitude(sibling_weights(self.model, parameter)).to(weight.device)
        if scheme.head == "residual" or not self.method.searches_scales:
            record = quantize_weight(weight, scheme, amax)
        else:
            total = seen.total[None]
            inputs = factorize(total, total.new_tensor([max(seen.rows, 1)])) if self.method.compensates else total
            (stack,) = round_matrices([weight.float()[None]], scheme, weight.dtype, [amax[None]], inputs)
            record = stack.expert(0)
        if scheme.static is None:
            return record
        peaks = [seen.amax] if seen.rows else [other.amax.to(weight.device) for other in self.ranges.values()]
        return record._replace(input_scale=static_scale(torch.stack(peaks).amax(), scheme.activations))

    def _round_set(self, names: Sequence[str]) -> Step:
        seen = self._watch(names, self.method) if self.method.compensates else self.ranges
        return as_step({name: self._round(name, seen[name]) for name in names})

    def run(self, journal: Journal) -> Calibration:
        result = Calibration(schemes=self.schemes)
        for index, names in enumerate(progress.counted(list(self._sets()), "calibrating")):
            step = journal.step(f"linears-{index}", functools.partial(self._round_set, names))
            result.records |= {name: record_in(step, name) for name in names}
        return result
