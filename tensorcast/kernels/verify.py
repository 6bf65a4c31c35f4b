"""Checks each registered kernel against its op's PyTorch body, evaluated in fp64."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorcast.errors import TensorcastError, require_choice
from tensorcast.kernels import KERNELS
from tensorcast.kernels.cases import CASES, Source
from tensorcast.kernels.launch import INTERPRETED, Gpu, compiling_for, find_gpu, poisoned_outputs
from tensorcast.kernels.registry import WORKING_TYPES, Kernel, count_tokens, describe, objection
from tensorcast.ops import BODIES
from tensorcast.ops.quantize import FP8

# An element may be off by this many epsilons of its size plus its row's RMS. A fused op rounds up to six times, by half
# an epsilon each; in fp32 the order of accumulation counts for more than that.
EPSILONS = {torch.bfloat16: 4, torch.float16: 4, torch.float32: 64}


@dataclass(frozen=True)
class Verdict:
    op: str
    kernel: str
    dtype: str
    format: str
    cases: int
    error: float  # the worst, as a share of what is allowed
    note: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= 1

    @property
    def status(self) -> str:
        return "FAILED" if not self.passed else "passed" if self.cases else "not run"


def all_kernels() -> list[Kernel]:
    return [kernel for kernels in KERNELS.values() for kernel in kernels]


def _calls(kernel: Kernel, source: Source, gpu: Gpu) -> Iterator[tuple[tuple[Any, ...], str | None]]:
    for args in CASES[kernel.op](source):
        if count_tokens(args[0]) in kernel.tokens:
            yield args, objection(kernel, describe(kernel.op, args), gpu, ("experimental", "approximate"))


def _in_fp64(value: Any) -> Any:
    if isinstance(value, list):
        return [_in_fp64(item) for item in value]
    if isinstance(value, Tensor):
        return value.double() if value.dtype in WORKING_TYPES else value
    return torch.float64 if isinstance(value, torch.dtype) else value


def _results(kernel: Kernel, returned: Any, args: Any) -> list[Tensor]:
    written = [value for value, argument in zip(args, kernel.op._schema.arguments, strict=True) if argument.is_write]
    return [*([returned] if isinstance(returned, Tensor) else returned), *written]


def relative_error(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The worst element's error over its allowance. NaN or infinity on either side is infinitely wrong."""
    if actual.shape != expected.shape:
        raise TensorcastError(f"a kernel gave shape {list(actual.shape)} in place of {list(expected.shape)}")
    if actual.numel() == 0:
        return 0.0
    if not actual.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else torch.inf
    got, want = actual.double(), expected.double()
    allowed = EPSILONS[dtype] * torch.finfo(dtype).eps * (want.abs() + want.pow(2).mean(-1, keepdim=True).sqrt())
    if actual.dtype == FP8:  # a value near a tie may take the neighbouring code, but few values are near one
        if (got != want).sum() > 2 + got.numel() * min(32 * torch.finfo(dtype).eps, 0.25):
            return torch.inf
        allowed += (want.abs() / 8).clamp(min=2**-9)
    return ((got - want).abs() / allowed.clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf).max().item()


def verify_kernel(kernel: Kernel, device: torch.device) -> Iterator[Verdict]:
    gpu = find_gpu(device)
    if gpu is None:
        raise TensorcastError(f"kernels cannot run on {device}; use an NVIDIA GPU, or set TRITON_INTERPRET=1")
    for dtype, format in itertools.product(kernel.dtypes, kernel.formats):
        errors, note = [], ""
        for args, declined in _calls(kernel, Source(dtype, format, device), gpu):
            if declined:
                note = declined
                continue
            # A mask's dead entries are defined by its own type, so its spans are not widened.
            wide = list(args) if kernel.op._opname == "mask_spans" else _in_fp64(list(args))
            expected = _results(kernel, BODIES[kernel.op](*wide), wide)
            with poisoned_outputs():
                actual = _results(kernel, kernel.run(*args), args)
            errors.append(max(relative_error(a, e, dtype) for a, e in zip(actual, expected, strict=True)))
        worst = max(errors, default=0.0 if note else torch.inf)
        yield Verdict(
            kernel.op._opname, kernel.name, str(dtype).removeprefix("torch."), format, len(errors), worst, note
        )


def verify_all(op: str | None = None) -> list[Verdict]:
    if op is not None:
        require_choice("op", op, dict.fromkeys(kernel.op._opname for kernel in all_kernels()))
    device = torch.device("cpu" if INTERPRETED else "cuda")
    return [
        found for kernel in all_kernels() if op in (None, kernel.op._opname) for found in verify_kernel(kernel, device)
    ]


def compile_kernel(kernel: Kernel, gpu: Gpu, dtype: torch.dtype = torch.bfloat16) -> list[Any]:
    """Build, without a GPU, every variant of a kernel that its cases launch."""
    with compiling_for(gpu) as compiled:
        for format in kernel.formats:
            for args, declined in _calls(kernel, Source(dtype, format, torch.device("cpu")), gpu):
                if not declined:
                    kernel.run(*args)
    return compiled
