"""FP8 (E4M3) with one fp32 scale a row, for weights and activations alike."""

from typing import Any

import torch
from torch import Tensor

from tensorcast.ops.library import define

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_AMAX = 1e-30  # keeps a zero row's scale a normal fp32 number, so that its codes are zeros and not NaN


def to_fp8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes shaped like x and scales [..., 1], with x ~ codes * scales."""
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=MIN_AMAX) / FP8_MAX
    codes = x.to(torch.float32, copy=True).div_(scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
    return codes.contiguous(), scale.contiguous()


def like_quantized(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=FP8), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


@define(like_quantized)
def dynamic_quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize each token by its own largest magnitude."""
    return to_fp8_rows(x)
