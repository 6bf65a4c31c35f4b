"""Registers the built-in kernels, and decides whether a kernel, ours or a user's, can run a call.

This module works without Triton.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorcast._compat.fx_nodes import OpOverload, parameters_of
from tensorcast.config.formats import SCHEMES, QuantFormat, Scheme, scheme_like
from tensorcast.config.kernel_choice import ANY_TOKENS, UNQUANTIZED
from tensorcast.kernels.gpu import Gpu, find_gpu, has_triton
from tensorcast.ops.common import COMPUTE_DTYPES
from tensorcast.ops.kernel_limits import why_no_kernel
from tensorcast.ops.registry import Kernel, OpSpec, op_spec, register_kernel
from tensorcast.utils.errors import TensorcastError, first_line

FORMATS = {UNQUANTIZED: Scheme(QuantFormat()), **SCHEMES}  # what the names in `Kernel.formats` stand for

Launcher = TypeVar("Launcher", bound=Callable[..., object])


def builtin_kernel(
    op: OpOverload,
    name: str,
    *,
    declines: Callable[..., str | None] | None = None,
    dtypes: Collection[torch.dtype] = COMPUTE_DTYPES,
    formats: Collection[str] = (UNQUANTIZED,),
    tokens: range = ANY_TOKENS,
    priority: int = 0,
    dequantizes: bool = False,
) -> Callable[[Launcher], Launcher]:
    """Register the decorated launcher as a kernel of one of our ops.

    The launcher takes the op's typed view, or its positional arguments if it has none. `declines` takes the `Gpu` and
    then the same, with tensors that may be fake. It returns why the kernel cannot run the call, or None if it can.
    What none of an op's kernels can run belongs in ops/kernel_limits.py.
    """
    view = op_spec(op).args

    def register(launcher: Launcher) -> Launcher:
        register_kernel(
            op,
            launcher if view is None else lambda *flat: launcher(view.from_flat(flat)),
            priority=priority,
            name=name,
            cudagraph_safe=True,
            tokens=tokens,
            dtypes=dtypes,
            formats=formats,
            declines=declines,
            dequantizes=dequantizes,
        )
        return launcher

    return register


@functools.cache
def load_builtin_kernels() -> None:
    """Register the built-in kernels, if Triton is installed."""
    if has_triton():
        importlib.import_module("tensorcast.kernels.builtin")


def kernels_of(op: OpOverload) -> list[Kernel]:
    """Return an op's kernels, best first, including the built-in ones."""
    load_builtin_kernels()
    return op_spec(op).kernels


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of one call of an op, with every default filled in. Its tensors may be fake."""

    spec: OpSpec
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]  # the keyword-only arguments, which our own ops never have

    @classmethod
    def bind(cls, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object] | None = None) -> "Call":
        positional = []
        keywords = {}
        for name, parameter in parameters_of(op).items():
            is_given = parameter.position < len(args)
            value = args[parameter.position] if is_given else (kwargs or {}).get(name, parameter.default)
            if parameter.keyword_only:
                keywords[name] = value
            else:
                positional.append(value)
        return cls(op_spec(op), tuple(positional), keywords)

    @property
    def values(self) -> dict[str, Any]:
        """Return the arguments by their names in the op's schema."""
        return dict(zip(self.spec.argument_names, (*self.args, *self.kwargs.values()), strict=True))

    @property
    def tokens(self) -> int:
        return count_tokens(self.args[self.spec.token_position])

    @property
    def dtype(self) -> torch.dtype | None:
        """Return the compute dtype: that of the first tensor, or if that holds quantized codes, that of the result."""
        first = next((value.dtype for value in self.args if isinstance(value, Tensor)), None)
        return first if first in COMPUTE_DTYPES else self.values.get("dtype") or first

    @property
    def format(self) -> str:
        """Return the name in `FORMATS` whose operands are of the same kinds as this call's."""
        return scheme_like(*self.spec.formats(self.args))


def count_tokens(x: Tensor) -> int:
    """Return the number that selects among an op's kernels: the rows of its input."""
    return x.shape[:-1].numel()


def unsupported_reason(kernel: Kernel, call: Call, gpu: Gpu | str, admit: Collection[str] = ()) -> str | None:
    """Return why a kernel cannot run a call at any token count, or None if it can.

    `gpu` is the result of `find_gpu`, and matters only to built-in kernels. A user's kernel is checked only against the
    limits that it was registered with.
    """
    if not kernel.stable and "experimental" not in admit:
        return "it is experimental, and not admitted"
    if not kernel.exact and "approximate" not in admit:
        return "it is approximate, and not admitted"
    if kernel.dtypes is not None and call.dtype not in kernel.dtypes:
        return f"it does not take {call.dtype}"
    if kernel.formats is not None and call.format not in kernel.formats:
        return f"it does not take {call.format} operands"
    if kernel.is_builtin:
        return gpu if isinstance(gpu, str) else _builtin_reason(kernel, call, gpu)
    return _ask_supports(kernel, call)


def _builtin_reason(kernel: Kernel, call: Call, gpu: Gpu) -> str | None:
    if gpu.is_interpreter and call.dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 wrongly"
    width = call.args[0].shape[-1]
    if isinstance(width, int) and width == 0:
        return "the last axis is empty"
    beyond_limits = why_no_kernel(kernel.op, call.args)
    if beyond_limits or kernel.declines is None:
        return beyond_limits
    view = call.spec.args
    return kernel.declines(gpu, *call.args) if view is None else kernel.declines(gpu, view.from_flat(call.args))


def _ask_supports(kernel: Kernel, call: Call) -> str | None:
    if kernel.supports is not None and call.kwargs:
        kernel = dataclasses.replace(kernel, supports=functools.partial(kernel.supports, **call.kwargs))
    try:
        return kernel.unsupported_reason(call.args)
    except Exception as error:
        raise TensorcastError(
            f"the `supports` function of kernel {kernel.name!r} for {kernel.op} raised {type(error).__name__}: "
            f"{first_line(error)}. It gets fake tensors, which have shapes and dtypes but no values"
        ) from error


def dequantization_note(call: Call, gpu: Gpu) -> str:
    """Return a note for the report if the built-in kernels dequantize the weights before the matmul."""
    weights, inputs = call.spec.formats(call.args)
    if not weights.qdtype:
        return ""
    note = f"{weights.qdtype} is unpacked to the compute dtype"
    if inputs.qdtype == weights.qdtype and weights.info.tensor_core not in gpu.architecture.features.tensor_cores:
        return f"{note}, as this GPU has no tensor core for it"
    return note if inputs.emulated or not inputs.qdtype else ""


def _implementation(call: Call) -> Callable[..., Any]:
    gpu = find_gpu(call.args[0].device)
    load_builtin_kernels()
    for kernel in call.spec.kernels:
        takes_tokens = kernel.tokens == ANY_TOKENS or call.tokens in kernel.tokens
        if kernel.is_builtin and takes_tokens and unsupported_reason(kernel, call, gpu) is None:
            return kernel.run
    return call.spec.body


def implementation_for(op: OpOverload, args: Sequence[object]) -> Callable[..., Any]:
    """Return the best built-in kernel for a call with real tensors, or else the op's PyTorch body."""
    return _implementation(Call.bind(op, args))


def run(op: OpOverload, args: Sequence[object]) -> Any:
    """Run one of our ops outside any graph. Users' kernels are left out, because they may call the op themselves."""
    call = Call.bind(op, args)
    return _implementation(call)(*call.args)
