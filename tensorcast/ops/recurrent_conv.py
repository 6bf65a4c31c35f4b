"""The short causal convolution of recurrent layers. It is depthwise, and its state is the last W - 1 inputs:

y_t = activation(bias + sum over j of weight[:, j] * x[t - W + 1 + j])
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from tensorcast.ops import recurrent
from tensorcast.ops.activation import ACTIVATIONS
from tensorcast.ops.arguments import OpArgs, T
from tensorcast.ops.common import like_first, widen
from tensorcast.ops.recurrent import Sequences
from tensorcast.ops.registry import Traits, define


class ConvInputs(NamedTuple, Generic[T]):
    x: T  # [B, T, channels]
    weight: T  # [channels, W]
    bias: T | None = None
    activation: str = "none"


@dataclass(slots=True)
class ConvArgs(OpArgs, Generic[T]):
    """The arguments of `causal_conv`."""

    inputs: ConvInputs[T]
    initial: T | None  # [B, W - 1, channels]: the inputs before x, oldest first; they are zero without it


@dataclass(slots=True)
class PagedConvArgs(OpArgs, Generic[T]):
    """The arguments of `paged_causal_conv`."""

    inputs: ConvInputs[T]
    state: T  # [slots, W - 1, channels] in the dtype of x
    sequences: Sequences[T]


def apply_conv(args: ConvArgs[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the convolution, which is summed and activated in fp32, and the last W - 1 inputs."""
    x, weight, bias, activation = args.inputs
    batch, tokens, channels = x.shape
    width = weight.shape[1]
    before = x.new_zeros(batch, width - 1, channels) if args.initial is None else args.initial.to(x.dtype)
    history = torch.cat([before, x], 1)
    total = widen(x.new_zeros(x.shape))
    for tap in range(width):
        total.addcmul_(history[:, tap : tap + tokens], weight[:, tap].to(total.dtype))
    if bias is not None:
        total += bias
    return ACTIVATIONS[activation](total).to(x.dtype), history[:, tokens:]


@define(lambda args: like_first(args.inputs.x))
def causal_conv(args: ConvArgs[Tensor]) -> Tensor:
    """Convolve each channel with its last W inputs, and apply the activation."""
    return apply_conv(args)[0]


@define(
    lambda args: like_first(args.inputs.x),
    mutates=("state",),
    traits=Traits(body_syncs=True),
)
def paged_causal_conv(args: PagedConvArgs[Tensor]) -> Tensor:
    """Apply `causal_conv` to each sequence in a row of tokens, and update its state slot."""
    inputs = args.inputs

    def advance(pick: Callable[[Tensor], Tensor], initial: Tensor) -> tuple[Tensor, Tensor]:
        return apply_conv(ConvArgs(inputs._replace(x=pick(inputs.x)), initial))

    return recurrent.advance_sequences(advance, args.state, args.sequences, like_first(inputs.x))
