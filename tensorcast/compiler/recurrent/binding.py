"""Decides which calls get a substitute. A function is found by its name, and must then give our results on a sample."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast._compat.substitution import Function, ReadArguments, substituting
from tensorcast.compiler.recurrent import substitutes
from tensorcast.config.options import Options
from tensorcast.graph.nodes import tensors_in

SWITCH = "recurrent_ops"  # for the option `disable`
MODELS = "transformers.models."
KERNEL_WRAPPERS = "transformers.integrations.hub_kernels"  # they choose between a function and another library's
# The arguments that no substitute follows, each with the only value that it may have.
UNSUPPORTED = {"cu_seqlens": None, "seq_idx": None, "z": None, "dilation": 1}
SAMPLE_TOLERANCE = 1e-4

Draw = Callable[..., Tensor]
Arguments = Mapping[str, object]


def _conv_sample(draw: Draw) -> dict[str, object]:
    return {"hidden_states": draw(2, 6, 5), "weight": draw(6, 4), "bias": draw(6), "activation": "silu"}


def _conv_update_sample(draw: Draw) -> dict[str, object]:
    return _conv_sample(draw) | {"hidden_states": draw(2, 6, 1), "conv_state": draw(2, 6, 4)}


def _delta_sample(draw: Draw) -> dict[str, object]:
    return {
        "query": draw(2, 3, 2, 4),
        "key": draw(2, 3, 2, 4),
        "value": draw(2, 3, 2, 6),
        "g": -draw(2, 3, 2).abs(),
        "beta": draw(2, 3, 2).sigmoid(),
        "initial_state": draw(2, 2, 4, 6),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }


def _ssd_sample(draw: Draw) -> dict[str, object]:
    return {
        "hidden_states": draw(2, 5, 4, 3),
        "dt": draw(2, 5, 4),
        "A": -draw(4).abs(),
        "B": draw(2, 5, 2, 6),
        "C": draw(2, 5, 2, 6),
        "chunk_size": 4,
        "D": draw(4),
        "dt_bias": draw(4),
        "initial_states": draw(2, 4, 3, 6),
        "dt_softplus": True,
        "dt_limit": (0.4, 1.0),
        "return_final_states": True,
    }


def _ssd_update_sample(draw: Draw) -> dict[str, object]:
    return {
        "state": draw(2, 4, 3, 6),
        "hidden_states": draw(2, 4, 3),
        "dt": draw(2, 4, 1).expand(2, 4, 3),
        "A": -draw(4, 1, 1).abs().expand(4, 3, 6),
        "B": draw(2, 2, 6),
        "C": draw(2, 2, 6),
        "D": draw(4, 1).expand(4, 3),
        "dt_bias": draw(4, 1).expand(4, 3),
        "dt_softplus": True,
    }


def _has_known_activation(arguments: Arguments) -> bool:
    return arguments.get("activation") in substitutes.CONV_ACTIVATIONS


def _has_one_value_per_head(arguments: Arguments) -> bool:
    """Tell whether the small operands of Mamba's update are expanded from one value for each head."""
    head_axes = {"dt": 1, "A": 0, "D": 0, "dt_bias": 0}
    tensors = [(arguments.get(name), axis) for name, axis in head_axes.items()]
    return not any(any(tensor.stride()[axis + 1 :]) for tensor, axis in tensors if isinstance(tensor, Tensor))


class _Binding(NamedTuple):
    substitute: Function
    sample: Callable[[Draw], dict[str, object]]
    takes: Callable[[Arguments], bool] = lambda _: True


BINDINGS = {
    "causal_conv1d_fn": _Binding(substitutes.conv, _conv_sample, _has_known_activation),
    "causal_conv1d_update": _Binding(substitutes.conv_update, _conv_update_sample, _has_known_activation),
    "torch_chunk_gated_delta_rule": _Binding(substitutes.delta_rule, _delta_sample),
    "torch_recurrent_gated_delta_rule": _Binding(substitutes.delta_rule, _delta_sample),
    "mamba2_chunk_scan": _Binding(substitutes.ssd, _ssd_sample),
    "mamba2_selective_state_update": _Binding(substitutes.ssd_update, _ssd_update_sample, _has_one_value_per_head),
}


def _run_sample(function: Function, binding: _Binding) -> list[Tensor]:
    """Return a function's results for the sample, and the arguments, to which it may have written."""
    generator = torch.Generator().manual_seed(0)
    arguments = binding.sample(lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32))
    return [*tensors_in(function(**arguments)), *tensors_in(list(arguments.values()))]


def _agrees_on_sample(function: Function) -> bool:
    """Tell whether a function computes what its substitute does."""
    binding = BINDINGS[function.__name__]
    with torch.no_grad(), torch.device("cpu"):
        expected = _run_sample(binding.substitute, binding)
        try:
            found = _run_sample(function, binding)
            torch.testing.assert_close(found, expected, rtol=SAMPLE_TOLERANCE, atol=SAMPLE_TOLERANCE)
        except Exception:  # a function of the same name may take anything
            return False
    return True


def _model_function(function: Function) -> Function | None:
    """Return the function of a transformers model that this is, or that transformers has wrapped in this."""
    while function.__globals__.get("__name__") == KERNEL_WRAPPERS and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function if str(function.__globals__.get("__name__")).startswith(MODELS) else None


def _find_substitute(
    function: Function, read_arguments: ReadArguments, *, runs: bool, agrees: Callable[[Function], bool]
) -> Function | None:
    binding = BINDINGS.get(getattr(function, "__name__", ""))
    original = _model_function(function) if binding is not None and inspect.isfunction(function) else None
    if binding is None or original is None or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return None
    args, kwargs = read_arguments()
    if runs and torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in([*args, *kwargs.values()])):
        return None  # our ops have no backward
    names = list(inspect.signature(original).parameters)[: len(args)]
    parameters = inspect.signature(binding.substitute).parameters
    positional = [name for name, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if names != positional[: len(args)]:
        return None
    arguments = dict(zip(names, args, strict=True)) | kwargs
    if any(arguments.get(name, value) is not value for name, value in UNSUPPORTED.items()):
        return None
    return binding.substitute if binding.takes(arguments) and agrees(original) else None


def tracing_recurrent_ops(options: Options) -> contextlib.AbstractContextManager[None]:
    """Return the context in which Dynamo traces the substitutes, unless the options turn that off."""
    if SWITCH in options.disable:
        return contextlib.nullcontext()
    agrees = functools.cache(_agrees_on_sample)  # for this capture only, as what a function calls may be patched later
    return substituting(functools.partial(_find_substitute, runs=options.target == "triton", agrees=agrees))
