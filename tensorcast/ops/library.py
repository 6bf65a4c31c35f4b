"""Defines an op from its PyTorch body, which is its meaning, its fallback and its test reference."""

from collections.abc import Callable
from typing import Any

import torch

Op = Any  # an OpOverload; torch types these too loosely to be of use
BODIES: dict[Op, Callable[..., Any]] = {}


def define(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Op]:
    """Register the decorated body as `tensorcast.<its name>`. Body, fake and kernels agree on output strides."""

    def register(body: Callable[..., Any]) -> Op:
        torch.library.custom_op(f"tensorcast::{body.__name__}", body, mutates_args=mutates).register_fake(fake)
        op = getattr(torch.ops.tensorcast, body.__name__).default
        BODIES[op] = body
        return op

    return register


def like_first(x: torch.Tensor, *_: Any) -> torch.Tensor:
    """The fake of an op that returns a contiguous tensor shaped like its first argument."""
    return x.new_empty(x.shape)


def widen(x: torch.Tensor) -> torch.Tensor:
    """To the accumulation type: fp32, or fp64 for fp64."""
    return x if x.dtype == torch.float64 else x.float()
