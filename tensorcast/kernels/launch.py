"""The one way that kernels allocate and start. It can also compile a kernel for a GPU that is not there."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tensorcast.ops.codes import FP8

MAX_GRID = 65535  # along any axis but the first
INTERPRETED = bool(triton.knobs.runtime.interpret)


def _mend_interpreter() -> None:
    """Triton 3.6 reads a loop's bound by int() of a one-element array, which NumPy refuses from 2.4 on."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


if INTERPRETED and triton.__version__.startswith("3.6."):
    _mend_interpreter()


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for sm90; 0 for Triton's interpreter
    sms: int
    shared_memory: int  # bytes a program may use


INTERPRETER = Gpu(0, 8, 2**20)
TARGETS = {80: Gpu(80, 108, 166912), 90: Gpu(90, 132, 232448), 100: Gpu(100, 148, 232448)}

_diverted: ContextVar[tuple[Gpu, Callable[..., None]] | None] = ContextVar("diverted", default=None)
_poison: ContextVar[bool] = ContextVar("poison", default=False)


@functools.cache
def _describe(device: torch.device) -> Gpu | None:
    if INTERPRETED:
        return INTERPRETER
    if device.type != "cuda" or torch.version.hip:
        return None
    found: Any = torch.cuda.get_device_properties(device)
    return Gpu(found.major * 10 + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


def find_gpu(device: torch.device) -> Gpu | None:
    """What Triton kernels on this device's tensors would run on, if anything."""
    diversion = _diverted.get()
    return diversion[0] if diversion else _describe(device)


def gpu_of(x: Tensor) -> Gpu:
    gpu = find_gpu(x.device)
    assert gpu is not None, "the registry offers kernels only where they can run"
    return gpu


@contextlib.contextmanager
def diverted(gpu: Gpu, take: Callable[..., None]) -> Iterator[None]:
    """Inside, launches are for `gpu` and run nothing. `take` gets each one's kernel, arguments and settings."""
    token = _diverted.set((gpu, take))
    try:
        yield
    finally:
        _diverted.reset(token)


@contextlib.contextmanager
def compiling_for(gpu: Gpu) -> Iterator[list[Any]]:
    """Inside, launches only compile. Yields the list of compiled kernels."""
    compiled: list[Any] = []
    with diverted(gpu, lambda *launch: compiled.append(_compile(gpu, *launch))):
        yield compiled


@contextlib.contextmanager
def poisoned_outputs() -> Iterator[None]:
    """Inside, outputs start as NaN (or -1), so that an element that no program writes is noticed."""
    token = _poison.set(True)
    try:
        yield
    finally:
        _poison.reset(token)


def poisoned(out: Tensor) -> Tensor:
    if _poison.get():
        out.view(-1).view(torch.uint8).fill_(0xFF)
    return out


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return poisoned(torch.empty(shape, dtype=dtype or like.dtype, device=like.device))


def dense_last(x: Tensor) -> Tensor:
    """Kernels take any strides but the last, which must be 1."""
    return x if x.shape[-1] == 1 or x.stride(-1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    return dense_last(x.reshape(-1, x.shape[-1]))


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def outer_strides(x: Tensor | None) -> tuple[int, ...]:
    """Of an optional [B, heads, T, D]."""
    return (0, 0, 0) if x is None else x.stride()[:3]


def launch(kernel: Any, grid: Sequence[int], *args: Any, **settings: Any) -> None:
    """Start `kernel`, whose first argument is a tensor, as a dependent launch where the GPU has those."""
    if 0 in grid:
        return
    gpu = gpu_of(args[0])
    if gpu.capability < 89:  # no FP8 conversions: the kernels do them on bytes
        args = tuple(a.view(torch.uint8) if isinstance(a, Tensor) and a.dtype == FP8 else a for a in args)
    settings |= {"PDL": gpu.capability >= 90, "enable_fp_fusion": True}  # Triton 3.10 fuses no multiply-add unasked
    if settings["PDL"]:
        settings["launch_pdl"] = True
    if diversion := _diverted.get():
        diversion[1](kernel, args, settings)
    elif INTERPRETED or args[0].device.index == torch.cuda.current_device():
        kernel[grid](*args, **settings)
    else:
        with torch.cuda.device(args[0].device):
            kernel[grid](*args, **settings)


def _compile(gpu: Gpu, kernel: Any, args: Sequence[Any], settings: dict[str, Any]) -> Any:
    """Specialize as a real launch does (on None, on 1 and on multiples of 16) and build the binary."""
    values = dict(zip(kernel.arg_names, args, strict=False)) | settings
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = values.pop(parameter.name)
        number = value.data_ptr() if isinstance(value, Tensor) else value
        special = type(number) is int and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (special and number == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = mangle_type(value)
            if special and number % 16 == 0:
                attributes[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=GPUTarget("cuda", gpu.capability, 32), options=values)
    if compiled.metadata.shared > gpu.shared_memory:
        raise triton.OutOfResources(compiled.metadata.shared, gpu.shared_memory, "shared memory")
    return compiled
