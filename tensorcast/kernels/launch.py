"""How launchers allocate results and start kernels. It can also compile a launch for a GPU that is not there."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, overload

import torch
import triton
from torch import Tensor

from tensorcast._compat.triton import CompiledKernel, JITFunction, compile_for_capability, fix_interpreter
from tensorcast.kernels.gpu import Gpu, Launch, gpu_of, launching_for, override
from tensorcast.ops.codes import FP8

_poison: ContextVar[bool] = ContextVar("poison", default=False)

fix_interpreter()


def launch(kernel: JITFunction, grid: Sequence[int], *args: Any, **settings: object) -> None:
    """Start a kernel, whose first argument must be a tensor. It uses programmatic dependent launch (PDL) if it can."""
    if 0 in grid:
        return
    gpu = gpu_of(args[0])
    features = gpu.architecture.features
    if not features.fp8_conversion:  # the kernels then convert FP8 from and to bytes
        args = tuple(x.view(torch.uint8) if isinstance(x, Tensor) and x.dtype == FP8 else x for x in args)
    settings["PDL"] = features.dependent_launch
    settings["enable_fp_fusion"] = True  # from Triton 3.10 on, FMAs are off by default
    if features.dependent_launch:
        settings["launch_pdl"] = True
    current = override.get()
    if current is not None and current.intercept is not None:
        current.intercept(Launch(kernel, grid, args, settings))
    elif gpu.is_interpreter or args[0].device.index == torch.cuda.current_device():
        kernel[grid](*args, **settings)
    else:
        with torch.cuda.device(args[0].device):
            kernel[grid](*args, **settings)


@contextlib.contextmanager
def compiling_for(gpu: Gpu) -> Iterator[list[CompiledKernel]]:
    """Compile each launch for `gpu` and do not run it. Yields the list that the binaries are appended to."""
    binaries: list[CompiledKernel] = []

    def build(pending: Launch) -> None:
        binary = compile_for_capability(pending.kernel, pending.args, pending.settings, gpu.capability)
        if binary.metadata.shared > gpu.shared_memory:
            raise triton.OutOfResources(binary.metadata.shared, gpu.shared_memory, "shared memory")
        binaries.append(binary)

    with launching_for(gpu, build):
        yield binaries


@contextlib.contextmanager
def poisoned_outputs() -> Iterator[None]:
    """Start every result as NaN, or as -1 for integers, so that an element that no program writes is noticed."""
    token = _poison.set(True)
    try:
        yield
    finally:
        _poison.reset(token)


def as_output(out: Tensor) -> Tensor:
    """Mark a new contiguous tensor as a kernel's result, which `poisoned_outputs` fills."""
    if _poison.get():
        out.view(-1).view(torch.uint8).fill_(0xFF)
    return out


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Allocate a result on the device of `like`, by default in its dtype."""
    return as_output(torch.empty(shape, dtype=dtype or like.dtype, device=like.device))


@overload
def last_contiguous(x: Tensor) -> Tensor: ...
@overload
def last_contiguous(x: Tensor | None) -> Tensor | None: ...
def last_contiguous(x: Tensor | None) -> Tensor | None:
    """Copy x unless its last axis has stride 1. Kernels take any stride for the other axes."""
    return x if x is None or x.shape[-1] == 1 or x.stride(-1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """Flatten x to [tokens, width]."""
    return last_contiguous(x.reshape(-1, x.shape[-1]))


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def leading_strides(x: Tensor | None) -> tuple[int, ...]:
    """Return the first three strides of an optional tensor [B, heads, T, D]."""
    return (0, 0, 0) if x is None else x.stride()[:3]
