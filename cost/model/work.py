"""The work that an op asks of a GPU, and its roofline time.

A size in a `Work` is a sympy expression in a formula, a term index in a `CostGraph`, and a number once it is evaluated.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorcast.config.formats import TENSOR_CORE_SCHEMES
from tensorcast.config.hardware import Hardware
from tensorcast.cost.model.collectives import Quantity, algorithms, at_full_rate
from tensorcast.utils.errors import TensorcastError

Reduction = Callable[[Sequence[Quantity]], Quantity]


class InvalidCost(TensorcastError):
    """A user's cost function or FLOP formula failed, or gave a result that is no cost."""


class KernelCall(NamedTuple):
    """A call for `Timer` to time. Depending on the engine and the GPU, it may become several kernels."""

    kind: str
    format: str  # a key of KERNEL_FORMATS
    sizes: tuple[Quantity, ...]


class LinearSizes(NamedTuple):
    """The first sizes of a "linear" call. The output channels of each weight follow. Flags are 0 or 1."""

    tokens: Quantity
    k: Quantity
    norm: Quantity = 0
    activation: Quantity = 0
    gated: Quantity = 0
    bias: Quantity = 0
    residual: Quantity = 0
    fp32: Quantity = 0
    tanh_gelu: Quantity = 0


class Work(NamedTuple):
    bytes: Quantity
    flops: Quantity = 0
    tensor_core: str = "bf16"  # the field of `Hardware` that gives the rate of these FLOPs
    side_bytes: Quantity = 0  # moved by the kernels that run before and after the GEMM
    scratch: Quantity = 0  # bytes that are allocated only while the op runs
    calls: tuple[KernelCall, ...] = ()  # if there are none, `kernel_calls` makes one from the bytes and FLOPs
    message: Quantity = 0  # for a collective: the bytes of this rank's input
    group: int = 1  # for a collective: the number of ranks
    stride: int = 1  # for a collective: how far apart the ranks lie
    known: bool = True  # False if the op has no formula

    @property
    def is_collective(self) -> bool:
        return self.group > 1

    @property
    def gemm_format(self) -> str:
        """The format whose fitted GEMM stands for any work on this tensor core."""
        return TENSOR_CORE_SCHEMES.get(self.tensor_core, self.tensor_core)

    def map_sizes(self, convert: Callable[[Quantity], Quantity]) -> "Work":
        """Return the same work with `convert` applied to every size."""
        return Work(
            bytes=convert(self.bytes),
            flops=convert(self.flops),
            tensor_core=self.tensor_core,
            side_bytes=convert(self.side_bytes),
            scratch=convert(self.scratch),
            calls=tuple(KernelCall(kind, format, tuple(map(convert, sizes))) for kind, format, sizes in self.calls),
            message=convert(self.message),
            group=self.group,
            stride=self.stride,
            known=self.known,
        )

    def kernel_calls(self) -> tuple[KernelCall, ...]:
        """Return the calls to time. Work that names none is one memory-bound kernel, or one matmul if it has FLOPs."""
        if self.calls:
            return self.calls
        moved = self.bytes + self.side_bytes
        if self.flops == 0:
            return (KernelCall("stream", "bf16", (moved,)),)
        return (KernelCall("matmul", self.gemm_format, (self.flops, moved)),)


class Roofline(NamedTuple):
    """Seconds at the datasheet rates."""

    memory: Quantity
    compute: Quantity
    communication: Quantity
    total: Quantity

    @property
    def bound(self) -> str:
        """Name the resource that takes longest. The times must be numbers."""
        times = {"memory": self.memory, "compute": self.compute, "communication": self.communication}
        return max(times, key=times.__getitem__)


def roofline(work: Work, gpu: Hardware, longest: Reduction = max, shortest: Reduction = min) -> Roofline:
    """Return the roofline times of some work. For symbolic sizes, pass symbolic forms of `max` and `min`."""
    compute = work.flops / gpu.peak_flops(work.tensor_core)
    memory = work.bytes / gpu.bandwidth
    communication: Quantity = 0
    if work.is_collective:
        call = work.calls[0]
        times = algorithms(call.kind, call.sizes[0], work.group, work.stride, gpu, at_full_rate)
        communication = shortest(list(times.values()))
    main_kernel = longest((compute, memory)) if work.flops != 0 else memory
    return Roofline(memory, compute, communication, main_kernel + work.side_bytes / gpu.bandwidth + communication)
