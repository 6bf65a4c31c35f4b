"""Small helpers that the bodies and fakes of several ops share."""

from typing import Protocol

import torch
from torch import Tensor

COMPUTE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # those that kernels take


class HasInput(Protocol):
    x: Tensor


def like_first(x: Tensor, *_: object) -> Tensor:
    """Return an empty contiguous tensor like x. This is the fake of an op whose result is like its first argument."""
    return x.new_empty(x.shape)


def like_input(args: HasInput) -> Tensor:
    """Return an empty contiguous tensor like `args.x`. This is `like_first` for an op that takes a view."""
    return like_first(args.x)


def widen(x: Tensor) -> Tensor:
    """Convert to the accumulation dtype, which is fp32 unless x is fp64."""
    return x if x.dtype == torch.float64 else x.float()
