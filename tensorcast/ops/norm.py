"""RMSNorm and LayerNorm over the last axis, and their fusions.

Fused ops describe their norm by the six fields of `Norm`, in that order.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast.ops.activation import ACTIVATIONS
from tensorcast.ops.library import define, like_first, widen
from tensorcast.ops.quantize import like_last_three, quantize_rows


class Norm(NamedTuple):
    """Tensors here are graph nodes while a pass holds the record."""

    weight: Any = None
    bias: Any = None
    kind: str = "none"  # "rms", "layer" or "none"
    eps: float = 0.0
    offset: float = 0.0  # the gain is offset + weight
    round_first: bool = False  # round to the input's type before the gain, and not only after it


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.kind == "none":
        return x
    if norm.kind == "layer":
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps).contiguous()
    y = widen(x)
    y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + norm.eps)
    if norm.round_first:
        y = y.to(x.dtype)
    if norm.weight is not None:
        gain = norm.weight.to(y.dtype)
        y = y * (gain + norm.offset if norm.offset else gain)
    return y.to(x.dtype).contiguous()


@define(like_first)
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, round_first: bool) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (offset + weight), with the statistics in fp32."""
    return normalize(x, Norm(weight, None, "rms", eps, offset, round_first))


@define(like_first)
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return normalize(x, Norm(weight, bias, "layer", eps))


@define(like_first)
def norm_activation(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: str, eps: float, offset: float, round_first: bool,
    activation: str,
) -> Tensor:  # fmt: skip
    return ACTIVATIONS[activation](normalize(x, Norm(weight, bias, kind, eps, offset, round_first)))


@define(like_last_three)
def norm_quantize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: str, eps: float, offset: float, round_first: bool,
    format: str, scale: Tensor | None, zero: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The norm as a quantizer's codes and scales."""
    return quantize_rows(normalize(x, Norm(weight, bias, kind, eps, offset, round_first)), format, scale, zero)


def _like_normed_and_sum(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return like_first(x), like_first(x)


@define(_like_normed_and_sum)
def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, kind: str, eps: float, offset: float,
    round_first: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The norm of x + residual, and that sum."""
    total = (x + residual).contiguous()
    return normalize(total, Norm(weight, bias, kind, eps, offset, round_first)), total


def _like_quantized_and_sum(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *like_last_three(x, *rest), like_first(x)


@define(_like_quantized_and_sum)
def add_norm_quantize(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, kind: str, eps: float, offset: float,
    round_first: bool, format: str, scale: Tensor | None, zero: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The norm of x + residual as a quantizer's codes and scales, and that sum."""
    total = (x + residual).contiguous()
    normed = normalize(total, Norm(weight, bias, kind, eps, offset, round_first))
    return *quantize_rows(normed, format, scale, zero), total
