"""Ops that compute the parts of a concatenation straight into its result, so that no `cat` copies them."""

from dataclasses import dataclass
from typing import Annotated, Generic, NamedTuple

import torch
from torch import Tensor

from tensorcast.ops.activation import ACTIVATIONS
from tensorcast.ops.arguments import OpArgs, Prefix, T
from tensorcast.ops.common import widen
from tensorcast.ops.norm import Norm, normalize
from tensorcast.ops.quantize import Quantizer, like_quantized, quantize_rows
from tensorcast.ops.registry import define
from tensorcast.ops.rope import rotate


class HeadSteps(NamedTuple, Generic[T]):
    """The weights of the norm of one stream's heads, and its RoPE tables [., ., ., rotary], which broadcast."""

    weight: T | None = None
    bias: T | None = None
    cos: T | None = None
    sin: T | None = None


@dataclass(slots=True)
class JointHeadsArgs(OpArgs, Generic[T]):
    """The arguments of `joint_heads`. The two streams' norms differ only in their weights."""

    x: T  # [B, T, heads, D]
    steps: HeadSteps[T]
    other: T | None
    other_steps: Annotated[HeadSteps[T], Prefix("other_steps_")]
    kind: str
    eps: float
    offset: float
    round_first: bool
    interleaved: bool

    @property
    def streams(self) -> list[tuple[T, HeadSteps[T]]]:
        first = self.x, self.steps
        return [first] if self.other is None else [first, (self.other, self.other_steps)]


@dataclass(slots=True)
class ActivationQuantizeArgs(OpArgs, Generic[T]):
    """The arguments of `activation_quantize`."""

    x: T
    activation: str
    other: T | None
    other_activation: str
    quantizer: Quantizer[T]


def like_joint_heads(args: JointHeadsArgs[Tensor]) -> Tensor:
    batch, _, heads, size = args.x.shape
    return args.x.new_empty((batch, sum(x.shape[1] for x, _ in args.streams), heads, size))


@define(like_joint_heads)
def joint_heads(args: JointHeadsArgs[Tensor]) -> Tensor:
    """Apply an optional norm and an optional RoPE to the heads of one or two streams, and concatenate their tokens.

    These are the queries or keys of joint attention over text and image. The rotation is in fp32, and is rounded once.
    """
    parts = []
    for x, steps in args.streams:
        y = normalize(x, Norm(steps.weight, steps.bias, args.kind, args.eps, args.offset, args.round_first))
        if steps.cos is not None and steps.sin is not None:
            y = rotate(widen(y), steps.cos, steps.sin, steps.cos.shape[-1], args.interleaved)
        parts.append(y.to(x.dtype))
    return torch.cat(parts, 1).contiguous()


def like_joined_row(args: ActivationQuantizeArgs[Tensor]) -> Tensor:
    """Return a tensor of one element, expanded to the shape of what is quantized."""
    width = args.x.shape[-1] + (0 if args.other is None else args.other.shape[-1])
    return args.x.new_empty(()).expand(*args.x.shape[:-1], width)


def like_activation_quantize(args: ActivationQuantizeArgs[Tensor]) -> tuple[Tensor, Tensor]:
    return like_quantized(like_joined_row(args), args.quantizer.format)


@define(like_activation_quantize)
def activation_quantize(args: ActivationQuantizeArgs[Tensor]) -> tuple[Tensor, Tensor]:
    """Quantize activation(x), or cat([activation(x), other_activation(other)], -1), and return codes and scales."""
    y = ACTIVATIONS[args.activation](args.x)
    if args.other is not None:
        y = torch.cat([y, ACTIVATIONS[args.other_activation](args.other)], -1)
    return quantize_rows(y, *args.quantizer)
