"""The gated residuals and modulated norms (adaLN) of diffusion transformers.

A gate, a scale and a shift broadcast against x, and may be wider types. They usually hold one vector for each sample.
All arithmetic is fp32, and each result is rounded once.
"""

from dataclasses import dataclass
from typing import Annotated, Generic

import torch
from torch import Tensor

from tensorcast.ops.arguments import OpArgs, Prefix, T
from tensorcast.ops.common import like_first, like_input, widen
from tensorcast.ops.norm import Norm, normalize
from tensorcast.ops.quantize import Quantizer, like_quantized, quantize_rows
from tensorcast.ops.registry import Traits, define


@dataclass(slots=True)
class GatedAddArgs(OpArgs, Generic[T]):
    """The arguments of `gated_add`."""

    x: T
    branch: T
    gate: T


@dataclass(slots=True)
class ModulatedNormArgs(OpArgs, Generic[T]):
    """The arguments of `modulated_norm`."""

    x: T
    branch: T | None
    gate: T | None  # only with a branch
    norm: Norm[T]  # `round_first` has no effect
    scale: T | None
    scale_offset: float  # the factor is scale_offset + scale
    shift: T | None
    quantizer: Annotated[Quantizer[T], Prefix("quantizer_")]  # an empty format means none


def _add_branch(x: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
    term = widen(branch) if gate is None else widen(branch) * gate
    return (x + term).to(x.dtype).contiguous()


@define(like_input, traits=Traits(fresh_output=True))
def gated_add(args: GatedAddArgs[Tensor]) -> Tensor:
    """Compute x + gate * branch."""
    return _add_branch(args.x, args.branch, args.gate)


def like_modulated(args: ModulatedNormArgs[Tensor]) -> list[Tensor]:
    """Allocate the results of `modulated_norm`."""
    format = args.quantizer.format
    results = list(like_quantized(args.x, format)) if format else [like_first(args.x)]
    return results if args.branch is None else [*results, like_first(args.x)]


def _in_dtype(vector: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if vector is None else vector.to(dtype)


@define(like_modulated, traits=Traits(fresh_output=True))
def modulated_norm(args: ModulatedNormArgs[Tensor]) -> list[Tensor]:
    """Compute norm(s) * (scale_offset + scale) + shift, where s is x, or x + gate * branch.

    It returns that value, or with a quantizer its codes and scales. With a branch, s follows as the last result.
    """
    total = args.x if args.branch is None else _add_branch(args.x, args.branch, args.gate)
    y = widen(total)
    norm = args.norm._replace(weight=_in_dtype(args.norm.weight, y.dtype), bias=_in_dtype(args.norm.bias, y.dtype))
    y = normalize(y, norm)
    if args.scale is not None:
        y = y * (widen(args.scale) + args.scale_offset)
    if args.shift is not None:
        y = y + args.shift
    y = y.to(total.dtype).contiguous()
    results = list(quantize_rows(y, *args.quantizer)) if args.quantizer.format else [y]
    return results if args.branch is None else [*results, total]
