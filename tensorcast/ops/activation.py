"""Activations, alone and as the gate of an MLP."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from tensorcast.ops import quantize
from tensorcast.ops.library import define, like_first

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
}


@define(like_first)
def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """activation(gate) * up."""
    return (ACTIVATIONS[activation](gate) * up).contiguous()


@define(quantize.like_quantized)
def gated_quantize(gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """`gated_activation`, then `dynamic_quantize_fp8`."""
    return quantize.to_fp8_rows(ACTIVATIONS[activation](gate) * up)
