"""Measures how much quantization changes a model's predictions on a text, and which layers are most sensitive."""

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from tensorcast._compat.frames import compile_afresh
from tensorcast.checkpoints.matrices import linears_of
from tensorcast.checkpoints.unwrapping import BaseNames
from tensorcast.compiler.backend import Backend
from tensorcast.compiler.checks import check_effect, check_globs
from tensorcast.compiler.eager.linears import quantized_linear
from tensorcast.config.formats import Scheme
from tensorcast.config.options import Options
from tensorcast.hf.caches import cache_keyword, static_cache
from tensorcast.hf.calibration import calibrate
from tensorcast.hf.prepared import quantized_weight
from tensorcast.utils.errors import TensorcastError
from tensorcast.weights.quantized import QuantizedWeight

SENSITIVITY_TOKENS = 256  # the backward pass holds every linear's error, so it takes only the start of the text
MAX_LOSS = 709  # exp overflows above this, and JSON has no infinity

LogitsFunction = Callable[[Tensor], Tensor]  # from token ids to logits
QuantizedLinears = dict[str, tuple[Scheme, QuantizedWeight]]  # by module path


class LayerSensitivity(NamedTuple):
    module: str
    scheme: str
    kl_divergence: float  # estimated, if this linear alone were quantized


@dataclasses.dataclass(frozen=True)
class Quality:
    """Means over the predicted tokens. The divergence is KL(unquantized || quantized), in nats."""

    tokens: int
    perplexity: float
    reference_perplexity: float
    kl_divergence: float
    top1_agreement: float
    layers: list[LayerSensitivity]

    def __str__(self) -> str:
        change = self.perplexity / self.reference_perplexity - 1
        lines = [
            f"Tokens           {self.tokens}",
            f"Perplexity       {self.perplexity:.3f}, from {self.reference_perplexity:.3f} ({change:+.2%})",
            f"KL divergence    {self.kl_divergence:.5f} nats a token",
            f"Top-1 agreement  {self.top1_agreement:.2%}",
        ]
        if self.layers:
            headers = "the layers that hurt most", "scheme", "estimated KL alone"
            lines += ["", tabulate(self.layers, headers, floatfmt=".5f")]
        return "\n".join(lines)


def windows_of(ids: Tensor, length: int) -> list[Tensor]:
    """Cut a text's token ids into batches of one sequence, each with a token to predict."""
    windows = [window[None] for window in ids.split(length) if len(window) > 1]
    if not windows:
        raise TensorcastError("the text has fewer than two tokens")
    return windows


def _linear_paths(model: PreTrainedModel) -> dict[str, str]:
    """Return the path of each of the base model's linears, by the name that it has without adapters."""
    names = BaseNames(model)
    found = {path: names.find(path) for path, _ in linears_of(model)}
    return {name: path for path, name in found.items() if name is not None}


def linear_shapes(model: PreTrainedModel) -> dict[str, tuple[int, int]]:
    """Return the shapes of the base model's linears, which are the same with an adapter as without."""
    shapes = dict(linears_of(model))
    return {name: shapes[path] for name, path in _linear_paths(model).items()}


def logits_of(model: PreTrainedModel, forward: Callable[..., ModelOutput], options: Options) -> LogitsFunction:
    """Return a function that calls `forward`, with a quantized KV cache if the options have one."""

    def logits(ids: Tensor) -> Tensor:
        if not options.kv_cache:
            return forward(ids, use_cache=False).logits
        cache = static_cache(model, 1, ids.shape[1], owned=True)
        return forward(ids, use_cache=True, **{cache_keyword(model): cache}).logits

    return logits


def quantized_model(model: PreTrainedModel, options: Options, windows: Sequence[Tensor]) -> LogitsFunction:
    """Return a function that gives the model's logits under the options. The model itself stays unquantized."""
    check_globs(model, options)
    backend = Backend(options, owner=model)
    if options.quant and options.quant.needs_calibration:
        calibrate(model, model.forward, windows[:1], options.quant, backend.store)
    run = logits_of(model, compile_afresh(model, backend), options)

    def logits(ids: Tensor) -> Tensor:
        result = run(ids)
        check_effect(backend.reports, options)
        return result

    return logits


def layer_sensitivity(model: PreTrainedModel, linears: QuantizedLinears, ids: Tensor) -> list[LayerSensitivity]:
    """Estimate the KL divergence that quantizing each linear alone would cause, and return the largest first.

    To second order, an error d in a layer's output costs (g . d)^2 / 2 for each token, where g is the gradient of the
    log probability of tokens sampled from the model itself. One backward pass gives g for all layers.
    """
    divergences: dict[str, float] = defaultdict(float)
    embeddings = []

    def add_divergence(name: str, error: Tensor, gradient: Tensor) -> None:
        divergences[name] += (gradient.float() * error).sum(-1).square().mean().item() / 2

    def watch_linear(name: str, module: nn.Linear, args: tuple[Tensor, ...], output: Tensor) -> None:
        with torch.no_grad():
            error = quantized_linear(args[0], *linears[name], module.bias) - output
        output.register_hook(functools.partial(add_divergence, name, error))

    def start_gradients(module: nn.Module, args: object, output: Tensor) -> None:
        embeddings.append(output.requires_grad_())

    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for name in linears:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(functools.partial(watch_linear, name)))
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(start_gradients))
        scores = model(ids, use_cache=False).logits[0].float().log_softmax(-1)
        sampled = torch.multinomial(scores.exp(), 1, generator=torch.Generator(ids.device).manual_seed(0))
        torch.autograd.grad(scores.gather(1, sampled).sum(), embeddings)
    layers = [LayerSensitivity(name, linears[name][0].name, divergence) for name, divergence in divergences.items()]
    return sorted(layers, key=lambda layer: -layer.kl_divergence)


def _quantized_linears(prepared: PreTrainedModel, reference: PreTrainedModel) -> QuantizedLinears:
    """Return a prepared model's quantized linears, by their paths in the reference. Two-step heads are left out."""
    if not hasattr(prepared, "_tensorcast"):
        return {}
    reference_paths = _linear_paths(reference)
    linears = {}
    for name, path in _linear_paths(prepared).items():
        found = quantized_weight(prepared, path)
        if found is not None and not found[0].head:
            linears[reference_paths[name]] = found
    return linears


def _log_probabilities(logits: Tensor, which: str) -> Tensor:
    """Return the log probabilities at each position that has a next token."""
    scores = logits[0, :-1].float().log_softmax(-1)
    if scores.isnan().any():
        raise TensorcastError(f"the {which} model's logits are not finite on this text, so it has no perplexity")
    return scores


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, MAX_LOSS))


@torch.no_grad()
def measure_quality(
    reference: PreTrainedModel,
    quantized: LogitsFunction,
    prepared: PreTrainedModel,
    windows: Sequence[Tensor],
    ranks_layers: bool = True,
) -> Quality:
    """Compare `quantized`, which gives the logits of the model `prepared`, with the unquantized reference."""
    totals = torch.zeros(4, dtype=torch.float64)
    for ids in windows:
        exact = _log_probabilities(reference(ids, use_cache=False).logits, "unquantized")
        rounded = _log_probabilities(quantized(ids), "quantized")
        targets = ids[0, 1:, None]
        losses = [-scores.gather(1, targets).sum() for scores in (rounded, exact)]
        summed_divergence = (exact.exp() * (exact - rounded)).sum()
        agreed = (exact.argmax(-1) == rounded.argmax(-1)).sum()
        totals += torch.stack([*losses, summed_divergence, agreed]).cpu()
    count = sum(ids.shape[1] - 1 for ids in windows)
    loss, exact_loss, divergence, agreement = (totals / count).tolist()
    linears = _quantized_linears(prepared, reference) if ranks_layers else {}
    layers = layer_sensitivity(reference, linears, windows[0][:, :SENSITIVITY_TOKENS]) if linears else []
    return Quality(count, _perplexity(loss), _perplexity(exact_loss), divergence, agreement, layers)
