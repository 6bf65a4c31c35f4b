"""Runs a linear on cuBLAS, between our kernels for the norm, for dequantizing and for the epilogue."""

import torch
from torch import Tensor

from tensorcast._compat.cublas import addmm_gelu, scaled_mm
from tensorcast.config.kernel_choice import CUBLAS, has_cublas_gelu
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.launch import allocate
from tensorcast.kernels.linear_problem import LinearProblem, linear_kernel
from tensorcast.kernels.rows import run_epilogue
from tensorcast.kernels.weights import KernelWeight, dequantize, dequantize_input
from tensorcast.ops.codes import FP8


def _takes_scaled_mm(problem: LinearProblem) -> bool:
    """Return whether cuBLAS's FP8 GEMM can take the codes: they need one scale for each row, and aligned shapes."""
    if problem.x.dtype != FP8 or problem.dtype != torch.bfloat16 or not problem.x.is_cuda:
        return False
    if problem.x_group or problem.projections[0].group_scales is not None:
        return False
    is_aligned = all(w.is_contiguous() and w.shape[0] % 16 == 0 and w.shape[1] % 16 == 0 for w in problem.weights)
    return is_aligned and "fp8" in gpu_of(problem.x).architecture.features.tensor_cores


def _dense_weight(problem: LinearProblem, projection: KernelWeight) -> Tensor:
    if not problem.format.qdtype:
        return projection.weight
    return dequantize(projection, problem.format, problem.x.shape[1], problem.dtype)


def _product(problem: LinearProblem, projection: KernelWeight, addend: Tensor | None) -> Tensor:
    """Compute x @ weight^T + addend, where the addend is the bias or the residual."""
    x, dtype = problem.x, problem.dtype
    if problem.x_scale is not None and projection.channel_scales is not None:
        x_scale = problem.x_scale.view(-1, 1)
        weight_scale = projection.channel_scales.view(1, -1).float()
        return scaled_mm(x.contiguous(), projection.weight.t(), x_scale, weight_scale, addend, dtype)
    weight = _dense_weight(problem, projection)
    if x.dtype != dtype and x.is_cuda and addend is None:
        return torch.mm(x, weight.t(), out_dtype=dtype)
    x = x.to(dtype)
    weight = weight.to(dtype)
    if addend is None:
        return torch.mm(x, weight.t())
    if problem.residual_is_donated and addend is problem.residual:
        return addend.addmm_(x, weight.t())
    return torch.addmm(addend, x, weight.t())


@linear_kernel(CUBLAS)
def cublas(problem: LinearProblem) -> list[Tensor]:
    """Call cuBLAS once for each weight. Quantized operands are dequantized first, unless its FP8 GEMM takes them."""
    if problem.x.shape[0] == 0:
        return problem.allocate_outputs()
    problem = problem.normalized()
    if problem.x_scale is not None and not _takes_scaled_mm(problem):
        x = dequantize_input(problem.x, problem.x_scale, problem.x_group, problem.dtype)
        problem = problem._replace(x=x, x_scale=None)

    first, residual = problem.projections[0], problem.residual
    if has_cublas_gelu(problem.shape()) and first.bias is not None and problem.x.dtype == problem.dtype:
        return [addmm_gelu(first.bias, problem.x, _dense_weight(problem, first).to(problem.dtype).t())]
    is_linear = problem.activation == "none" and not problem.gated
    if is_linear and residual is not None and first.bias is None and problem.x_scale is None:
        return [_product(problem, first, residual)]
    ys = [_product(problem, projection, projection.bias) for projection in problem.projections]
    if is_linear and residual is None:
        return ys
    if problem.gated and len(ys) == 1:
        gate, up = ys[0].chunk(2, -1)
        return [run_epilogue(gate, up, residual, problem.activation, out=allocate(gate, gate.shape))]
    return [run_epilogue(ys[0], ys[1] if problem.gated else None, residual, problem.activation, out=ys[0])]
