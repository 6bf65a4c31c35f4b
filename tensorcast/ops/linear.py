"""Linear layers (GEMMs). A weight is [N out, K in].

A quantized weight is its codes and scales, and may have zero points and a global scale, as in `QuantizedWeight`. With
an `x_format`, x and `x_scale` are the results of a quantizer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast._compat.fx_nodes import OpOverload
from tensorcast.config.formats import QUANT_DTYPES, parse_format
from tensorcast.ops import codes
from tensorcast.ops.activation import ACTIVATIONS
from tensorcast.ops.arguments import OpArgs, Prefix, T
from tensorcast.ops.common import like_first, widen
from tensorcast.ops.norm import Norm, normalize
from tensorcast.ops.registry import Traits, define

MAX_WEIGHTS = 4  # in one `fused_linear`: enough for q, k and v, or for the projections of a Gated DeltaNet
LINEAR_TRAITS = Traits(category="linear", fresh_output=True, weight_format_arg="format", input_format_arg="x_format")


class Linear(NamedTuple, Generic[T]):
    """The operands of one linear. Without a `format` it is unquantized, and has only x, a weight and a bias."""

    x: T
    x_scale: T | None
    weight: T
    scale: T | None = None
    zero: T | None = None
    global_scale: T | None = None
    bias: T | None = None
    format: str = ""
    x_format: str = ""


@dataclass(slots=True)
class QuantizedLinearArgs(OpArgs, Generic[T]):
    """The arguments of each op in `QUANTIZED_LINEARS`."""

    linear: Linear[T]
    dtype: torch.dtype  # of the result

    def as_fused(self) -> "FusedLinearArgs[T]":
        """Return the arguments with which `fused_linear` computes the same."""
        return FusedLinearArgs.from_linears([self.linear], self.dtype)


@dataclass(slots=True)
class FusedLinearArgs(OpArgs, Generic[T]):
    """The arguments of `fused_linear`. Each list has one entry for each weight."""

    x: T
    x_scale: T | None
    weights: Sequence[T]
    scales: Sequence[T | None]
    zeros: Sequence[T | None]
    global_scales: Sequence[T | None]
    biases: Sequence[T | None]
    format: str
    x_format: str
    norm: Annotated[Norm[T], Prefix("norm_", only=("weight", "bias"))]
    activation: str
    gated: bool
    residual: T | None
    dtype: torch.dtype  # of the results

    @classmethod
    def from_linears(cls, linears: Sequence[Linear[T]], dtype: torch.dtype) -> "FusedLinearArgs[T]":
        """Join linears that share their input and formats, with no norm before them and no epilogue."""
        first = linears[0]
        return cls(
            x=first.x,
            x_scale=first.x_scale,
            weights=[linear.weight for linear in linears],
            scales=[linear.scale for linear in linears],
            zeros=[linear.zero for linear in linears],
            global_scales=[linear.global_scale for linear in linears],
            biases=[linear.bias for linear in linears],
            format=first.format,
            x_format=first.x_format,
            norm=Norm(),
            activation="none",
            gated=False,
            residual=None,
            dtype=dtype,
        )

    @property
    def linears(self) -> list[Linear[T]]:
        """Return the operands of each weight's product. Their x has not been through the norm."""
        operands = zip(self.weights, self.scales, self.zeros, self.global_scales, self.biases, strict=True)
        return [Linear(self.x, self.x_scale, *own, self.format, self.x_format) for own in operands]


@dataclass(slots=True)
class RefineLogitsArgs(OpArgs, Generic[T]):
    """The arguments of `refine_logits`."""

    logits: T
    x: T
    weight: T
    bias: T | None
    count: int


def apply_linear(linear: Linear[Tensor], dtype: torch.dtype) -> Tensor:
    """Compute one linear. A quantized product is defined as that of the dequantized operands, in fp32."""
    if linear.scale is None:
        return F.linear(linear.x.to(dtype), linear.weight.to(dtype), linear.bias)
    accumulation_dtype = torch.promote_types(dtype, torch.float32)
    width = linear.x.shape[-1]
    x = linear.x.to(accumulation_dtype)
    if linear.x_scale is not None:
        x_scale = linear.x_scale
        if x_scale.shape[-1] != 1:
            x_scale = codes.spread(x_scale, parse_format(linear.x_format), 0, width)
        x = x * x_scale
    format = parse_format(linear.format)
    weight = codes.dequantize(linear.weight, linear.scale, linear.zero, linear.global_scale, format, width)
    y = F.linear(x, weight.to(accumulation_dtype))
    return (y if linear.bias is None else y + linear.bias).to(dtype).contiguous()


def _like_linear(args: QuantizedLinearArgs[Tensor]) -> Tensor:
    x = args.linear.x
    return x.new_empty((*x.shape[:-1], args.linear.weight.shape[0]), dtype=args.dtype)


def _define_quantized_linear(qdtype: str) -> OpOverload:
    """Define the linear for one dtype of weights. They all compute the same, under the names that graphs show."""

    @define(_like_linear, name=f"{qdtype}_linear", traits=LINEAR_TRAITS)
    def quantized_linear(args: QuantizedLinearArgs[Tensor]) -> Tensor:
        return apply_linear(args.linear, args.dtype)

    return quantized_linear


QUANTIZED_LINEARS = {qdtype: _define_quantized_linear(qdtype) for qdtype in QUANT_DTYPES}


def output_widths(weights: Sequence[Tensor], gated: bool) -> list[int]:
    """Return the width of each result of `fused_linear`."""
    if gated:
        return [sum(weight.shape[0] for weight in weights) // 2]
    return [weight.shape[0] for weight in weights]


def _like_fused_linear(args: FusedLinearArgs[Tensor]) -> list[Tensor]:
    x = args.x
    return [x.new_empty((*x.shape[:-1], width), dtype=args.dtype) for width in output_widths(args.weights, args.gated)]


@define(_like_fused_linear, traits=LINEAR_TRAITS)
def fused_linear(args: FusedLinearArgs[Tensor]) -> list[Tensor]:
    """Compute up to four linears of one input, with a norm before them and an epilogue after.

    It returns one result for each weight. When gated it returns only activation(gate) * up, from two weights or from
    the halves of one. An activation or a residual needs a single result. 16-bit operands may give an fp32 result.
    """
    x = normalize(args.x, args.norm)
    activate = ACTIVATIONS[args.activation]
    ys = [apply_linear(linear._replace(x=x), args.dtype) for linear in args.linears]
    if args.gated:
        gate, up = ys if len(ys) == 2 else ys[0].chunk(2, -1)
        ys = [activate(gate) * up]
    else:
        ys = [activate(y) for y in ys]
    return [(y if args.residual is None else y + args.residual).contiguous() for y in ys]


@define(lambda args: like_first(args.logits))
def refine_logits(args: RefineLogitsArgs[Tensor]) -> Tensor:
    """Compute each token's `count` highest logits again, from the unquantized weight. Ties go to the lower id."""
    rows = args.x.reshape(-1, args.x.shape[-1])
    out = args.logits.reshape(-1, args.logits.shape[-1]).clone(memory_format=torch.contiguous_format)
    for token, logits in enumerate(out):
        ids = logits.sort(descending=True, stable=True).indices[: args.count]
        bias = None if args.bias is None else widen(args.bias[ids])
        logits[ids] = F.linear(widen(rows[token]), widen(args.weight[ids]), bias).to(logits.dtype)
    return out.view(args.logits.shape)
