"""GPTQ: rounds a matrix one column at a time, and lets the later columns make up for each column's error.

With H = X^T X for inputs X, the squared error of a row's outputs is d H d^T, where d is that of its weights. For
H = M D M^T with M unit upper triangular, that is the sum over j of D_j (d_j + sum over i < j of d_i M_ij)^2. Each
column is rounded to make its own term small. This gives GPTQ's codes from one Cholesky factorization, with no inverse.

Columns are taken by falling importance (act-order). The scales are fixed beforehand, so the columns are stored in
their own order, and kernels need no permutation. Everything here has a leading axis, for experts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.config.formats import QuantFormat
from tensorcast.ops import codes
from tensorcast.ops.codes import Scales
from tensorcast.utils.errors import TensorcastError

BLOCK = 128  # the columns after a block are updated once for all of it, in one GEMM
ATTEMPTS = 4  # each with ten times the damping
MIN_DAMPING = 0.01
DAMPING = 0.7  # with as many rows as columns; chosen by the divergence of SmolLM2-135M on unseen text


class Hessian(NamedTuple):
    """The Cholesky factor of a damped Hessian, whose columns are sorted by rising importance."""

    lower: Tensor  # [E, K, K]
    order: Tensor  # [E, K]: the input channel at each position

    @property
    def importance(self) -> Tensor:
        """Return D by input channel: what a unit of a column's rounding error costs after the others' updates."""
        pivots = self.lower.diagonal(dim1=1, dim2=2).square()
        return torch.empty_like(pivots).scatter_(1, self.order, pivots)

    def solve(self, right: Tensor) -> Tensor:
        """Return right H^-1, for `right` [E, N, K]."""
        index = self.order[:, None].expand_as(right)
        halfway = torch.linalg.solve_triangular(self.lower.mT, right.gather(2, index), upper=True, left=False)
        solved = torch.linalg.solve_triangular(self.lower, halfway, upper=False, left=False)
        return torch.empty_like(right).scatter_(2, index, solved)


def factorize(gram: Tensor, rows: Tensor) -> Hessian:
    """Damp and factorize X^T X [E, K, K], where X has `rows` [E] rows.

    The fewer rows there are for each column, the more of the correlations are chance. Damping shrinks them. It
    follows the median of the diagonal, because a few massive activations would dominate the mean.
    """
    width = gram.shape[-1]
    diagonal = gram.diagonal(dim1=1, dim2=2)
    order = diagonal.argsort(dim=1, stable=True)
    diagonal = diagonal.gather(1, order)
    typical = diagonal[:, width // 2, None] + diagonal.mean(1, keepdim=True) / 1000  # the median may be 0
    share = MIN_DAMPING + DAMPING * width / rows[:, None]
    damping = share * (diagonal / 2 + torch.where(typical > 0, typical, 1.0))
    damped = gram.gather(1, order[:, :, None].expand_as(gram)).gather(2, order[:, None].expand_as(gram))
    for attempt in range(ATTEMPTS):
        damped.diagonal(dim1=1, dim2=2).add_(damping * 10**attempt)
        lower, failures = torch.linalg.cholesky_ex(damped)
        if not failures.any():
            return Hessian(lower, order)
    raise TensorcastError("a linear's inputs are too large for GPTQ in fp32; try method='awq'")


def _round_block(
    original: Tensor, targets: Tensor, feedback: Tensor, steps: Tensor, zeros: Tensor | None, qdtype: str
) -> Tensor:
    """Round some columns, each [E, N], in turn. Return their codes, and leave their errors in `original`."""
    rounded = []
    column_zeros = [None] * steps.shape[1] if zeros is None else zeros.unbind(1)
    columns = zip(original.unbind(1), targets.unbind(1), steps.unbind(1), column_zeros, strict=True)
    for index, (error, target, step, zero) in enumerate(columns):
        code = codes.find_codes(target, Scales(step, zero), qdtype)
        rounded.append(code)
        error.addcmul_(code if zero is None else code - zero, step, value=-1)
        targets[:, index + 1 :].addcmul_(feedback[:, index, index + 1 :, None], error[:, None])
    return torch.stack(rounded, 1)


def gptq_codes(weight: Tensor, grid: Scales, hessian: Hessian, format: QuantFormat) -> Tensor:
    """Return the values of the codes for `weight` [E, N, K], given its scales [E, N, groups]."""
    experts, _, width = weight.shape
    order = hessian.order.flip(1)
    feedback = hessian.lower.flip(1, 2)
    feedback /= feedback.diagonal(dim1=1, dim2=2).clone()[:, None]  # M
    each = torch.arange(experts, device=weight.device)[:, None]
    errors = weight.mT[each, order].contiguous()  # [E, K, N]; a column holds its weights until it is rounded
    rounded = torch.empty_like(errors)
    steps = (grid.scales if grid.inverse is None else grid.scales / grid.inverse).mT.contiguous()
    for start in range(0, width, BLOCK):
        block = slice(start, start + BLOCK)
        groups = order[:, block] // (format.group or width)
        targets = errors[:, block].clone()
        if start:
            targets.baddbmm_(feedback[:, :start, block].mT, errors[:, :start])
        zeros = None if grid.zeros is None else grid.zeros.mT[each, groups]
        rounded[each, order[:, block]] = _round_block(
            errors[:, block], targets, feedback[:, block, block], steps[each, groups], zeros, format.qdtype
        )
    return rounded.mT
