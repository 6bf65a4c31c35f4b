"""`search_quant`: the fastest or smallest mix of schemes within a limit on the divergence from the original model."""

import copy
import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tensorcast._compat.fx import tree_map_only
from tensorcast.calibration.samples import read_samples
from tensorcast.config.calibration import DEFAULT_METHOD, METHODS, OBJECTIVES
from tensorcast.config.options import QuantConfig, cost_options
from tensorcast.estimator.sizes import check_step
from tensorcast.hf.patches import uninstall
from tensorcast.search.choices import Candidates
from tensorcast.search.held_out import hold_out
from tensorcast.search.prices import STEP_SIZES
from tensorcast.search.search import Question, Search
from tensorcast.utils.errors import TensorcastError, require_choice, require_positive
from tensorcast.weights.adapters import base_model

GPU_COPIES = 3.5  # the model, a calibrated copy, and room for activations


def _checked_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TensorcastError(
            f"search_quant takes a torch.nn.Module, not a {type(model).__name__}; tensorcast.load(name) gives one"
        )
    base = base_model(model)
    parameters = list(base.parameters())
    if not parameters or any(parameter.is_meta for parameter in parameters):
        raise TensorcastError("search_quant needs the original weights; load the model again, without quant")
    return base


def _search_device(model: nn.Module) -> torch.device:
    """Return the model's device, or the GPU if the model is on the CPU and would fit there."""
    own = next(model.parameters()).device
    if own.type != "cpu" or not torch.cuda.is_available():
        return own
    size = sum(parameter.nbytes for parameter in model.parameters())
    return torch.device("cuda") if GPU_COPIES * size < torch.cuda.mem_get_info()[0] else own


def _working_values(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor. On a CPU it is widened to fp32, in which most are many times faster."""
    widens = device.type == "cpu" and tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.detach().to(device, torch.float32 if widens else None, copy=tensor.is_inference())


def _working_copy(model: nn.Module, device: torch.device) -> nn.Module:
    """Return a copy that can take gradients. It shares the weights' memory where their device and dtype stay."""
    copies: dict[int, Any] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        values = _working_values(tensor, device)
        copies[id(tensor)] = nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values
    working = copy.deepcopy(model, copies).eval()
    return uninstall(working) if "_tensorcast" in vars(working) else working


def _listed(schemes: object) -> list[str | QuantConfig] | None:
    if schemes is None:
        return None
    listed: list[Any] = list(schemes) if isinstance(schemes, Iterable) and not isinstance(schemes, str) else [schemes]
    if not all(isinstance(scheme, str | QuantConfig) for scheme in listed):
        raise TensorcastError(f"schemes takes names of schemes or QuantConfigs, not {schemes!r}")
    return listed


def search_quant(
    model: nn.Module,
    samples: object,
    hardware: object = "h100",
    max_divergence: float = 0.05,
    *,
    objective: str = "time",
    quant: str | QuantConfig | None = None,
    schemes: Iterable[str | QuantConfig] | None = None,
    method: str = DEFAULT_METHOD,
    mix_experts: bool = False,
    **options: Any,
) -> QuantConfig:
    """Choose each layer's scheme, and return a config for `calibrate_model` that has the search's `frontier`.

    The config is the fastest on `hardware`, or with `objective="size"` the smallest, whose divergence was measured
    within `max_divergence` on held-out samples. `quant` gives the coarsest scheme, and rules that the search keeps.
    `options` are those of `estimate_step`, such as `batch` and `engine`. The model is left as it is.
    """
    require_positive("max_divergence", max_divergence)
    require_choice("objective", objective, OBJECTIVES)
    require_choice("calibration method", method, METHODS)
    check_step(options.get("batch", 1), options.get("tokens", 1), options.get("context", 0))
    options |= {"hardware": hardware}
    settings = cost_options({name: value for name, value in options.items() if name not in STEP_SIZES})
    base = quant if isinstance(quant, QuantConfig) else QuantConfig(quant)
    candidates = Candidates(base, _listed(schemes), settings.hardware)
    model = _checked_model(model)
    question = Question(max_divergence, objective, method, mix_experts, settings.hardware.name, options)
    with torch.inference_mode(False):
        device = _search_device(model)
        batches = read_samples(model, samples)
        fitted, held_out = hold_out(model, tree_map_only(Tensor, lambda x: _working_values(x, device), batches))
        frontier = Search(_working_copy(model, device), fitted, held_out, candidates, question).run()
    if set(frontier.chosen.shares) == {"none"}:
        gain = f"faster on {frontier.hardware}" if objective == "time" else "smaller"
        warnings.warn(f"the search quantizes no layer: none is both {gain} and within max_divergence", stacklevel=2)
    result = dataclasses.replace(frontier.chosen.quant)
    object.__setattr__(result, "frontier", frontier)
    return result
