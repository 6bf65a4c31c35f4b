"""Sums over a linear's inputs, which are all that rounding needs to know about the samples."""

import torch
from torch import Tensor

from tensorcast.utils.errors import TensorcastError


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left^T right to an fp32 total. On a GPU, 16-bit operands use tensor cores and are summed in fp32."""
    if left.is_cuda and left.dtype == right.dtype and left.itemsize == 2:
        total += torch.mm(left.T, right, out_dtype=torch.float32)
    else:
        total.addmm_(left.T.float(), right.float())


def column_squares(rows: Tensor) -> Tensor:
    return rows.float().square().sum(0)


def add_rows(total: Tensor, x: Tensor) -> None:
    """Add rows to X^T X [K, K], or to only its diagonal [K]."""
    if total.ndim == 2:
        add_product(total, x, x)
    else:
        total += column_squares(x)


def check_finite(statistic: Tensor, name: str) -> None:
    if not statistic.isfinite().all():
        raise TensorcastError(
            f"on these samples, the input of {name} holds NaN or infinity; check the samples and the earlier weights, "
            "or use bfloat16 if the model is in float16"
        )
