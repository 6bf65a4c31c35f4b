"""Estimates the divergence that each weight alone would cause in each scheme, from one backward pass for each batch.

The backward pass starts from `Divergence.random_gradient`. To second order, an error D in a weight whose gradient is G
then costs (G . D)^2. The errors of different rows are independent, so this is summed over rows, which has far less
variance. The errors of different tokens' activations are treated in the same way.

Only one scheme is really calibrated. Each other one is that figure, times the ratio of the two schemes' errors when
they are rounded to nearest. Calibration gains about the same factor in any format, as that depends on the inputs.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from tensorcast.calibration.samples import Batch
from tensorcast.config.formats import QuantFormat, Scheme
from tensorcast.ops.quantize import quantize_rows
from tensorcast.search.divergence import Divergence
from tensorcast.search.groups import Weight
from tensorcast.search.products import Product, ProductWatcher
from tensorcast.utils import progress
from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.weights.quantized import QuantizedWeight, quantize_weight

TINY = 1e-30


def _rounded_input(x: Tensor, format: QuantFormat) -> Tensor:
    """Return activations as they are after quantization with dynamic scales."""
    codes, scales = quantize_rows(x.float(), str(format._replace(rows=1, emulated=True)))
    return codes * scales


class WeightSensitivity:
    """What the backward passes show about one weight. `record` is its calibrated form, in the format `calibrated`."""

    def __init__(self, weight: Weight, parameter: Tensor, calibrated: QuantFormat, record: QuantizedWeight) -> None:
        self.weight = weight
        self.values = weight.as_rows(parameter.detach())
        self.calibrated = calibrated
        self.record = record
        self.calibrated_loss = torch.zeros((), device=parameter.device)
        self.input_losses: dict[QuantFormat, Tensor] = defaultdict(lambda: torch.zeros((), device=parameter.device))
        # The sums of the squared gradient along each axis. Their outer product stands for the Fisher diagonal.
        self.row_importance = torch.zeros(weight.shape[:-1], device=parameter.device)
        self.column_importance = torch.zeros((*weight.shape[:-2], weight.shape[-1]), device=parameter.device)
        self._nearest_losses: dict[QuantFormat, float] = {}

    def _error(self, record: QuantizedWeight, format: QuantFormat) -> Tensor:
        nearby = QuantizedWeight._make(None if part is None else part.to(self.values.device) for part in record)
        return nearby.dequantize(format, self.weight.shape[-1]).sub_(self.values)

    def add_gradient(self, parameter: Tensor) -> None:
        """Take a batch's gradient from the parameter, and free it."""
        assert parameter.grad is not None
        gradient = self.weight.as_rows(parameter.grad).float()
        parameter.grad = None
        self.calibrated_loss += self._error(self.record, self.calibrated).mul_(gradient).sum(-1).square().sum()
        squares = gradient.square_()
        self.row_importance += squares.sum(-1)
        self.column_importance += squares.sum(-2)

    def add_input_gradient(self, x: Tensor, formats: Sequence[QuantFormat], gradient: Tensor) -> None:
        for format in formats:
            self.input_losses[format] += ((_rounded_input(x, format) - x) * gradient).sum(-1).square().sum()

    def _nearest_loss(self, format: QuantFormat) -> float:
        if format not in self._nearest_losses:
            squares = self._error(quantize_weight(self.values, Scheme(format)), format).square_()
            columns = self.column_importance / self.column_importance.sum(-1, keepdim=True).clamp(min=TINY)
            losses = (squares @ columns[..., None])[..., 0] * self.row_importance
            self._nearest_losses[format] = losses.sum().item()
        return self._nearest_losses[format]

    def loss(self, scheme: Scheme) -> float:
        """Return the summed divergence in a scheme."""
        nearest = self._nearest_loss(self.calibrated)
        gain = self.calibrated_loss.item() / nearest if nearest else 1.0
        return gain * self._nearest_loss(scheme.weights) + self.input_losses[scheme.activations].item()


class Sensitivity:
    """The estimated divergence of each weight of a model. The model's parameters must be the caller's own copies."""

    def __init__(self, model: nn.Module, weights: Mapping[str, WeightSensitivity], schemes: Sequence[Scheme]) -> None:
        self.model = model
        self.weights = weights
        self.input_formats = list(dict.fromkeys(scheme.activations for scheme in schemes if scheme.activations.qdtype))
        self.normalizer = 0.0

    def _watch_input(self, product: Product) -> Tensor:
        """Give a product an input of its own, whose gradient is then that of this product alone."""
        if not self.input_formats or not product.x.numel():
            return product.x
        own = product.x.view_as(product.x) if product.x.requires_grad else product.x.detach().requires_grad_()
        add = self.weights[product.weight].add_input_gradient
        own.register_hook(functools.partial(add, product.x.detach(), self.input_formats))
        return own

    def measure(self, divergence: Divergence, batches: Sequence[Batch]) -> None:
        parameters = {name: self.model.get_parameter(name) for name in self.weights}
        generator = torch.Generator(divergence.device).manual_seed(0)
        with contextlib.ExitStack() as undo, torch.enable_grad():
            for name, parameter in parameters.items():
                undo.callback(parameter.requires_grad_().requires_grad_, False)
                undo.enter_context(parameter.register_post_accumulate_grad_hook(self.weights[name].add_gradient))
            for batch in progress.counted(batches, "measuring each layer's sensitivity"):
                with ProductWatcher(parameters, self._watch_input):
                    output = divergence.output(self.model, batch)
                if not output.isfinite().all():
                    raise TensorcastError("the unquantized model's outputs are not finite on these samples")
                self.normalizer += divergence.normalizer(output)
                try:
                    output.backward(divergence.random_gradient(output, generator))
                except RuntimeError as error:
                    raise TensorcastError(f"the search needs the model's gradients: {first_line(error)}") from error
        if not self.normalizer:
            raise TensorcastError("the unquantized model's outputs are all zero on these samples")

    def divergence_of(self, weights: Sequence[Weight], scheme: Scheme | None) -> float:
        """Return the divergence that some weights would cause together."""
        if scheme is None:
            return 0.0
        return sum(self.weights[weight.name].loss(scheme) for weight in weights) / self.normalizer
