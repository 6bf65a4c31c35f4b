"""Linear layers. A weight is [N out, K in]; an FP8 weight comes with fp32 scales [N, 1]."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast.ops.activation import ACTIVATIONS
from tensorcast.ops.library import define
from tensorcast.ops.norm import Norm, normalize

# The token counts at which `fused_linear` changes kernels. Lowering and the cost model both read them.
GEMV_TOKENS = 1
FEW_TOKENS = 64
MAX_WEIGHTS = 3


def _product(
    x: Tensor, x_scale: Tensor | None, weight: Tensor, scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if scale is None:
        return F.linear(x, weight, bias)
    wide = torch.promote_types(dtype, torch.float32)
    y = F.linear(x.to(wide), weight.to(wide)) * scale.flatten()
    if x_scale is not None:
        y = y * x_scale
    return (y if bias is None else y + bias).to(dtype)


def _like_product(x: Tensor, _: Any, weight: Tensor, __: Any, ___: Any, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


@define(_like_product)
def fp8_linear(
    x: Tensor, x_scale: Tensor | None, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Sums in fp32 and scales the sums. x is FP8 codes when `x_scale` is given."""
    return _product(x, x_scale, weight, scale, bias, dtype).contiguous()


def output_widths(weights: Sequence[Tensor], gated: bool) -> list[int]:
    if gated:
        return [sum(weight.shape[0] for weight in weights) // 2]
    return [weight.shape[0] for weight in weights]


def _like_products(x: Tensor, _: Any, weights: list[Tensor], *rest: Any) -> list[Tensor]:
    *_, gated, _residual, dtype = rest
    return [x.new_empty((*x.shape[:-1], width), dtype=dtype) for width in output_widths(weights, gated)]


@define(_like_products)
def fused_linear(
    x: Tensor, x_scale: Tensor | None,
    weights: Sequence[Tensor], scales: Sequence[Tensor | None], biases: Sequence[Tensor | None],
    norm_weight: Tensor | None, norm_bias: Tensor | None, kind: str, eps: float, offset: float, round_first: bool,
    activation: str, gated: bool, residual: Tensor | None, dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    """Up to three linears of one input, with a norm before them and an activation, gate and residual after.

    Gives one output a weight. When gated it gives activation(gate) * up alone, from two weights or from the halves
    of one. An activation or a residual needs a single output.
    """
    x = normalize(x, Norm(norm_weight, norm_bias, kind, eps, offset, round_first))
    ys = [_product(x, x_scale, *layer, dtype) for layer in zip(weights, scales, biases, strict=True)]
    if gated:
        gate, up = ys if len(ys) == 2 else ys[0].chunk(2, -1)
        ys = [ACTIVATIONS[activation](gate) * up]
    else:
        ys = [ACTIVATIONS[activation](y) for y in ys]
    return [(y if residual is None else y + residual).contiguous() for y in ys]
