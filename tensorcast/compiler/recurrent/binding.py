"""Decides which calls get a substitute. A function is found by its name, and must then give our results on a sample."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast._compat.substitution import Function, ReadArguments, guard_global, substituting
from tensorcast.compiler.recurrent import substitutes
from tensorcast.compiler.recurrent.references import referenced_globals
from tensorcast.config.options import Options
from tensorcast.graph.nodes import tensors_in
from tensorcast.utils.libraries import is_library_file

SWITCH = "recurrent_ops"  # for the option `disable`
MODELS = "transformers.models."
KERNEL_WRAPPERS = "transformers.integrations.hub_kernels"  # they choose between a function and another library's
PACKING_ARGUMENTS = "cu_seqlens", "seq_idx"  # only other libraries' kernels follow them, so they must be None
TUNING_ARGUMENTS = {"chunk_size"}  # they change no result
SAMPLE_TOLERANCE = 1e-4

Draw = Callable[..., Tensor]
Arguments = Mapping[str, object]

_declined: ContextVar[list[str] | None] = ContextVar("declined", default=None)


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


def _unknown_activation(arguments: Arguments) -> str | None:
    activation = arguments.get("activation")
    return (
        None if activation in substitutes.CONV_ACTIVATIONS else f"has the activation {activation}, which the op lacks"
    )


def _varies_within_heads(arguments: Arguments) -> str | None:
    """Check that the small operands of Mamba's update are expanded from one value for each head."""
    for name, head_axis in {"dt": 1, "A": 0, "D": 0, "dt_bias": 0}.items():
        tensor = arguments.get(name)
        if isinstance(tensor, Tensor) and any(tensor.stride()[head_axis + 1 :]):
            return f"has several values of {name} for each head"
    return None


class _Binding(NamedTuple):
    substitute: Function
    sample: Callable[[Draw], dict[str, object]]
    declines: Callable[[Arguments], str | None] = lambda _: None


BINDINGS = {
    "causal_conv1d_fn": _Binding(substitutes.conv, _conv_sample, _unknown_activation),
    "causal_conv1d_update": _Binding(substitutes.conv_update, _conv_update_sample, _unknown_activation),
    "torch_chunk_gated_delta_rule": _Binding(substitutes.delta_rule, _delta_sample),
    "torch_recurrent_gated_delta_rule": _Binding(substitutes.delta_rule, _delta_sample),
    "mamba2_chunk_scan": _Binding(substitutes.ssd, _ssd_sample),
    "mamba2_selective_state_update": _Binding(substitutes.ssd_update, _ssd_update_sample, _varies_within_heads),
}


def _run_sample(function: Function, binding: _Binding) -> list[Tensor]:
    """Return a function's results for the sample, and the arguments, to which it may have written."""
    generator = torch.Generator().manual_seed(0)
    arguments = binding.sample(lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32))
    return [*tensors_in(function(**arguments)), *tensors_in(list(arguments.values()))]


def _agrees_on_sample(function: FunctionType) -> bool:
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


def _model_function(function: FunctionType) -> FunctionType | None:
    """Return the function of a transformers model that this is, or that transformers has wrapped in this."""
    while function.__globals__.get("__name__") == KERNEL_WRAPPERS and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function if str(function.__globals__.get("__name__")).startswith(MODELS) else None


def _describe_arguments(original: FunctionType, args: list[object], kwargs: dict[str, object]) -> str | None:
    """Describe an argument that the substitute would misread, or would ignore although it matters."""
    binding = BINDINGS[original.__name__]
    declared = inspect.signature(original).parameters
    followed = inspect.signature(binding.substitute).parameters
    names = list(declared)[: len(args)]
    positional = [name for name, parameter in followed.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if names != positional[: len(args)]:
        return "takes its arguments in an unknown order"
    arguments = dict(zip(names, args, strict=True)) | kwargs
    ignored = declared.keys() - followed.keys() - TUNING_ARGUMENTS
    required = dict.fromkeys(PACKING_ARGUMENTS) | {name: declared[name].default for name in sorted(ignored)}
    for name, value in required.items():
        if arguments.get(name, value) is not value:
            return f"is given {name}, which the op lacks"
    return binding.declines(arguments)


def _guard_helpers(function: FunctionType) -> str | None:
    """Make the trace depend on all that a function calls, and describe a user's patch among that.

    A sample could miss what a patch changes, such as an epsilon. The module's other bound functions count too, because
    a paged step traces only the one for prompts, and runs its op in decodes as well.
    """
    scope = function.__globals__
    references = referenced_globals(function) | {(name,): scope[name] for name in BINDINGS if name in scope}
    for path, value in references.items():
        guard_global(scope["__name__"], path, value)
    for path, value in references.items():
        if inspect.isfunction(value) and not is_library_file(value.__code__.co_filename):
            return f"cannot be replaced, as {'.'.join(path)} has been patched"
    return None


class _Finder:
    """Finds the substitutes for one capture."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.agrees = functools.cache(_agrees_on_sample)  # not for good, as what a function calls may be patched later

    def __call__(self, function: Function, read_arguments: ReadArguments) -> Function | None:
        if not inspect.isfunction(function) or function.__name__ not in BINDINGS:
            return None
        original = _model_function(function)
        if original is None:
            return None
        reason = self._why_declined(original, *read_arguments())
        if reason is None:
            return BINDINGS[original.__name__].substitute
        declined = _declined.get()
        if declined is not None:
            declined.append(f"{original.__name__} {reason}")
        return None

    def _why_declined(self, original: FunctionType, args: list[object], kwargs: dict[str, object]) -> str | None:
        if SWITCH in self.options.disable:
            return f"is traced as it is written, with {SWITCH} disabled"
        if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            return "runs under autocast"
        has_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in([*args, *kwargs.values()]))
        if has_gradients and self.options.target == "triton":
            return "needs gradients"
        reason = _describe_arguments(original, args, kwargs) or _guard_helpers(original)
        if reason is None and not self.agrees(original):
            return "gives other results than the op on a sample"
        return reason


def tracing_recurrent_ops(options: Options) -> contextlib.AbstractContextManager[None]:
    """Return the context in which Dynamo traces the substitutes, unless the options turn that off."""
    return substituting(_Finder(options))


@contextlib.contextmanager
def noting_declined_calls() -> Iterator[list[str]]:
    """Yield a list that says why, for each call that Dynamo traces without its substitute."""
    declined: list[str] = []
    token = _declined.set(declined)
    try:
        yield declined
    finally:
        _declined.reset(token)
