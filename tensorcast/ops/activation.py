"""Activation functions, alone and as the gate of an MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic

import torch.nn.functional as F
from torch import Tensor

from tensorcast.ops.arguments import OpArgs, T
from tensorcast.ops.common import like_first
from tensorcast.ops.quantize import Quantizer, like_quantized, quantize_rows
from tensorcast.ops.registry import define

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": Tensor.sigmoid,
}


@dataclass(slots=True)
class GatedArgs(OpArgs, Generic[T]):
    """The arguments of `gated_activation`."""

    gate: T
    up: T
    activation: str


@dataclass(slots=True)
class GatedQuantizeArgs(GatedArgs[T]):
    """The arguments of `gated_quantize`."""

    quantizer: Quantizer[T]


@define(lambda args: like_first(args.gate))
def gated_activation(args: GatedArgs[Tensor]) -> Tensor:
    """Compute activation(gate) * up, as in SwiGLU and GeGLU."""
    return (ACTIVATIONS[args.activation](args.gate) * args.up).contiguous()


@define(lambda args: like_quantized(args.gate, args.quantizer.format))
def gated_quantize(args: GatedQuantizeArgs[Tensor]) -> tuple[Tensor, Tensor]:
    """Compute `gated_activation`, and return the result as quantized codes and scales."""
    return quantize_rows(ACTIVATIONS[args.activation](args.gate) * args.up, *args.quantizer)
