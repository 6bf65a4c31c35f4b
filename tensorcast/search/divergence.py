"""Defines how far a quantized model's outputs are from the original's.

For logits that is the KL divergence at each position, in nats. For any other output it is the relative squared error.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from tensorcast.calibration.samples import Batch
from tensorcast.calibration.tracing import on_model_device
from tensorcast.utils.errors import TensorcastError
from tensorcast.weights.roles import weight_roles


def _first_float_tensor(value: object) -> Tensor | None:
    if isinstance(value, Tensor):
        return value if value.is_floating_point() else None
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return next((found for found in map(_first_float_tensor, parts) if found is not None), None)


class Divergence:
    """The measure that suits one model."""

    def __init__(self, model: nn.Module, example: Batch) -> None:
        self.device = next(model.parameters()).device
        self.settings = {"use_cache": False} if hasattr(model, "generate") and hasattr(model, "config") else {}
        with torch.no_grad():
            result = self._call(model, example)
        logits = getattr(result, "logits", None)
        has_head = any(role.head is not None for role in weight_roles(model).values())
        self.of_logits = has_head if logits is None else logits.shape[-1] > 1

    @property
    def unit(self) -> str:
        return "KL divergence" if self.of_logits else "relative squared error"

    def _call(self, model: nn.Module, batch: Batch) -> object:
        args, kwargs = on_model_device(model, batch)
        return model(*args, **self.settings | kwargs)

    def output(self, model: nn.Module, batch: Batch) -> Tensor:
        """Run a model, and return its logits or else its first output, as fp32 rows without those of padding."""
        result = self._call(model, batch)
        output = _first_float_tensor(getattr(result, "logits", result))
        if output is None:
            raise TensorcastError("the model returns no floating-point tensor, so its quality cannot be measured")
        mask = batch.kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == output.shape[:-1]:
            output = output[mask.to(output.device).bool()]
        return torch.atleast_2d(output).float().flatten(0, -2)

    def normalizer(self, exact: Tensor) -> float:
        """Return one batch's part of what the summed divergence is divided by."""
        return len(exact) if self.of_logits else exact.detach().square().sum().item()

    def random_gradient(self, exact: Tensor, generator: torch.Generator) -> Tensor:
        """Return a random g such that the mean of (g . d)^2 is the summed divergence of a small error d in the output.

        The covariance of g is half the divergence's Hessian, which for KL is the Fisher information.
        """
        signs = torch.randint(2, exact.shape, generator=generator, device=exact.device, dtype=exact.dtype) * 2 - 1
        if not self.of_logits:
            return signs
        probabilities = exact.detach().softmax(-1)
        noise = signs * (probabilities / 2).sqrt()
        return noise - probabilities * noise.sum(-1, keepdim=True)

    def _summed(self, exact: Tensor, rounded: Tensor) -> float:
        if not self.of_logits:
            return (rounded - exact).square().sum().item()
        exact, rounded = exact.log_softmax(-1), rounded.log_softmax(-1)
        probabilities = exact.exp()
        return torch.where(probabilities > 0, probabilities * (exact - rounded), 0).sum().item()

    @torch.no_grad()
    def measure(self, original: nn.Module, quantized: nn.Module, batches: Sequence[Batch]) -> float:
        """Return the divergence of `quantized` on some batches."""
        total = normalizer = 0.0
        for batch in batches:
            exact = self.output(original, batch)
            total += self._summed(exact, self.output(quantized, batch))
            normalizer += self.normalizer(exact)
        return max(total / normalizer, 0.0)
