"""What the launchers of a linear share: its operands in the kernels' form, and their registration.

`config.kernel_choice` says which kernel takes which token counts and formats.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tensorcast.config.formats import QuantFormat, parse_format, scheme_like
from tensorcast.config.kernel_choice import UNQUANTIZED, LinearKernel, LinearShape
from tensorcast.kernels.gpu import Gpu
from tensorcast.kernels.integers import cdiv
from tensorcast.kernels.launch import allocate, as_rows, contiguous
from tensorcast.kernels.registry import FORMATS, builtin_kernel
from tensorcast.kernels.rows import NO_NORM, run_rows
from tensorcast.kernels.weights import KernelWeight, input_group, kernel_weight
from tensorcast.ops.common import COMPUTE_DTYPES
from tensorcast.ops.linear import (
    MAX_WEIGHTS,
    QUANTIZED_LINEARS,
    FusedLinearArgs,
    QuantizedLinearArgs,
    fused_linear,
    output_widths,
)
from tensorcast.ops.norm import Norm

Value = TypeVar("Value")


class LinearProblem(NamedTuple):
    """The arguments of `fused_linear`, with the tokens flattened to rows."""

    x: Tensor
    x_scale: Tensor | None
    projections: list[KernelWeight]
    format: QuantFormat
    x_format: QuantFormat
    norm: Norm[Tensor]
    activation: str
    gated: bool
    residual: Tensor | None
    dtype: torch.dtype
    residual_is_donated: bool  # nothing reads the residual again, so it may be overwritten

    @classmethod
    def of(cls, args: FusedLinearArgs[Tensor]) -> "LinearProblem":
        format = parse_format(args.format)
        operands = zip(args.weights, args.scales, args.zeros, args.global_scales, args.biases, strict=True)
        residual = args.residual
        return cls(
            as_rows(args.x),
            contiguous(args.x_scale),
            [kernel_weight(format, *own) for own in operands],
            format,
            parse_format(args.x_format),
            args.norm,
            args.activation,
            args.gated,
            None if residual is None else residual.reshape(-1, residual.shape[-1]).contiguous(),
            args.dtype,
            getattr(residual, "_tensorcast_donated", False),
        )

    @property
    def x_group(self) -> int:
        return input_group(self.x_scale, self.x_format)

    @property
    def weights(self) -> list[Tensor]:
        return [projection.weight for projection in self.projections]

    @property
    def channels(self) -> int:
        return sum(projection.weight.shape[0] for projection in self.projections)

    def shape(self) -> LinearShape:
        tokens, k = self.x.shape
        return LinearShape(
            tokens,
            k,
            [weight.shape[0] for weight in self.weights],
            scheme=scheme_like(self.format, self.x_format) if self.format.qdtype else UNQUANTIZED,
            fp32=self.dtype.itemsize >= 4,
            activation=self.activation != "none",
            gated=self.gated,
            bias=self.projections[0].bias is not None,
            residual=self.residual is not None,
            tanh_gelu=self.activation == "gelu_tanh",
        )

    def normalized(self) -> "LinearProblem":
        """Run the norm as a kernel of its own, and return the problem that is left."""
        if self.norm.kind == "none":
            return self
        return self._replace(x=run_rows(self.x, self.norm).out, norm=NO_NORM)

    def allocate_outputs(self) -> list[Tensor]:
        tokens = self.x.shape[0]
        return [allocate(self.x, (tokens, width), self.dtype) for width in output_widths(self.weights, self.gated)]


class Operands(NamedTuple):
    """The operands of a launch as `triton.epilogue` describes them. Each field has an entry for four projections."""

    weights: Sequence[Tensor | None]
    group_scales: Sequence[Tensor | None]
    zeros: Sequence[Tensor | None]
    channel_scales: Sequence[Tensor | None]
    biases: Sequence[Tensor | None]
    outputs: Sequence[Tensor | None]
    widths: Sequence[int | None]

    @classmethod
    def of(cls, problem: LinearProblem, outputs: list[Tensor]) -> "Operands":
        projections = problem.projections
        if problem.gated and len(projections) == 1:
            projections = _split_gate_and_up(projections[0])
        fields = *zip(*projections, strict=True), outputs, [out.shape[1] for out in outputs]
        return cls._make(map(_for_all_projections, fields))

    @property
    def epilogue(self) -> tuple[object, ...]:
        """Return the kernels' arguments from s0 to n3."""
        return *self.channel_scales, *self.biases, *self.outputs, *self.widths


def _for_all_projections(values: Sequence[Value]) -> list[Value | None]:
    """Fill in the unused projections. Without a fourth, the kernels have no code for it."""
    repeated: list[Value | None] = [*values, *[values[0]] * (MAX_WEIGHTS - 1 - len(values))]
    return repeated if len(repeated) == MAX_WEIGHTS else [*repeated, None]


def _split_gate_and_up(merged: KernelWeight) -> list[KernelWeight]:
    halves = [(None, None) if tensor is None else tensor.chunk(2) for tensor in merged]
    return [KernelWeight._make(half) for half in zip(*halves, strict=True)]


def count_blocks(outputs: Sequence[Tensor], block_n: int) -> int:
    """Return the blocks of output channels in a launch. No block spans two outputs."""
    return sum(cdiv(out.shape[1], block_n) for out in outputs)


Solver = Callable[[LinearProblem], list[Tensor]]
Declines = Callable[[Gpu, FusedLinearArgs[Tensor]], str | None]


def linear_kernel(
    choice: LinearKernel, declines: Declines | None = None, fused_only: bool = False
) -> Callable[[Solver], Solver]:
    """Register a function from a problem to its 2-D outputs, for `fused_linear` and for each quantized linear."""

    def register(solve: Solver) -> Solver:
        def run_fused(args: FusedLinearArgs[Tensor]) -> list[Tensor]:
            leading = args.x.shape[:-1]
            return [y.view(*leading, y.shape[-1]) for y in solve(LinearProblem.of(args))]

        def run_single(args: QuantizedLinearArgs[Tensor]) -> Tensor:
            return run_fused(args.as_fused())[0]

        def declines_single(gpu: Gpu, args: QuantizedLinearArgs[Tensor]) -> str | None:
            return None if declines is None else declines(gpu, args.as_fused())

        dtypes = [dtype for dtype in COMPUTE_DTYPES if choice.takes_fp32 or dtype != torch.float32]
        kernel = functools.partial(
            builtin_kernel,
            name=choice.name,
            dtypes=dtypes,
            tokens=choice.tokens,
            priority=choice.priority,
            dequantizes=choice.dequantizes,
        )
        kernel(fused_linear, formats=choice.schemes, declines=declines)(run_fused)
        for qdtype, op in QUANTIZED_LINEARS.items():
            formats = [name for name in choice.schemes if FORMATS[name].weights.qdtype == qdtype]
            if formats and not fused_only:
                kernel(op, formats=formats, declines=declines_single)(run_single)
        return solve

    return register


def unsupported_operands(gpu: Gpu, args: FusedLinearArgs[Tensor]) -> str | None:
    """Return why one launch cannot take all of a linear's operands."""
    row_stride = args.weights[0].stride(0)
    if any(weight.stride() != (row_stride, 1) for weight in args.weights):
        return "the weights are transposed, or differ in stride"
    if len({bias is None for bias in args.biases}) > 1:
        return "only some of the weights have a bias"
    return "8 does not divide the weights' group size" if parse_format(args.format).group % 8 else None
