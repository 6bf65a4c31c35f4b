"""cuBLAS's FP8 GEMM and its GELU epilogue, which torch has only as private functions."""

import torch
from torch import Tensor


def scaled_mm(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Compute (x * x_scale) @ (w * w_scale) + bias, with a scale for each row of x and each column of w."""
    return torch._scaled_mm(x, w, x_scale, w_scale, bias=bias, out_dtype=dtype)


def addmm_gelu(bias: Tensor, x: Tensor, w: Tensor) -> Tensor:
    """Compute the tanh approximation of GELU(x @ w + bias), in one kernel on a GPU."""
    if x.is_cuda:  # elsewhere, torch's function has the exact GELU
        return torch._addmm_activation(bias, x, w, use_gelu=True)
    return torch.nn.functional.gelu(torch.addmm(bias, x, w), approximate="tanh")
