"""Launches a linear on our GEMV for one token, and on our tensor-core GEMM for more."""

import torch
from torch import Tensor

from tensorcast.config.formats import parse_format
from tensorcast.config.kernel_choice import GEMV, SMALL_GEMM, WIDE_GEMM
from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import Gpu, gpu_of
from tensorcast.kernels.integers import cdiv
from tensorcast.kernels.launch import allocate, contiguous, launch
from tensorcast.kernels.linear_problem import LinearProblem, Operands, count_blocks, linear_kernel, unsupported_operands
from tensorcast.kernels.triton.gemm import gemm_kernel, split_k_reduce_kernel
from tensorcast.kernels.triton.gemv import gemv_kernel
from tensorcast.kernels.triton.gemv_transposed import gemv_transposed_kernel
from tensorcast.kernels.weights import layout_constants, uses_8bit_mma
from tensorcast.ops.linear import FusedLinearArgs


def _takes_dp4a(problem: LinearProblem) -> bool:
    """Return whether the GEMV can read both operands as INT8 codes, four to an int32, with one scale for each row."""
    first = problem.projections[0]
    if not problem.x.dtype == first.weight.dtype == torch.int8:
        return False
    if problem.x_group or first.group_scales is not None or first.zeros is not None:
        return False
    tensors = problem.x, *problem.weights
    return all(size % 4 == 0 for x in tensors for size in (x.shape[1], x.stride(0), x.storage_offset()))


def _takes_int4_mma(problem: LinearProblem) -> bool:
    """Return whether the GEMV can use `triton.gemv_int4_mma`, in which a warp's loads must be whole and aligned."""
    k = problem.x.shape[1]
    norm = problem.norm
    if problem.format.qdtype != "int4" or problem.format.group % 128 or k % 128 or k < 1024:
        return False
    if problem.x_scale is not None or norm.kind == "layer" or norm.bias is not None:
        return False
    inputs = [problem.x] if norm.weight is None else [problem.x, norm.weight]
    is_aligned = all(x.data_ptr() % 16 == 0 and x.is_contiguous() for x in (*inputs, *problem.weights))
    return is_aligned and all(x.dtype == torch.bfloat16 for x in inputs)


def _gemv_declines(gpu: Gpu, args: FusedLinearArgs[Tensor]) -> str | None:
    first, *others = args.weights
    is_plain = not (others or args.gated or parse_format(args.format).qdtype) and args.x_scale is None
    is_transposed = first.stride(0) == 1 and first.stride(1) != 1
    return None if is_plain and is_transposed else unsupported_operands(gpu, args)


def _gemv_transposed(problem: LinearProblem) -> list[Tensor]:
    (projection,) = problem.projections
    (out,) = problem.allocate_outputs()
    norm = problem.norm
    width, k = projection.weight.shape
    setting = launch_settings.gemv_transposed(width, k, gpu_of(out))
    launch(
        gemv_transposed_kernel,
        (cdiv(width, setting.block_n),),
        problem.x,
        projection.weight,
        projection.bias,
        out,
        problem.residual,
        contiguous(norm.weight),
        contiguous(norm.bias),
        width,
        projection.weight.stride(1),
        norm.eps,
        norm.offset,
        K=k,
        NORM=norm.kind,
        ACT=problem.activation,
        BLOCK_N=setting.block_n,
        BLOCK_K=setting.block_k,
        num_warps=setting.warps,
        num_stages=1,
    )
    return [out]


@linear_kernel(GEMV, _gemv_declines)
def gemv(problem: LinearProblem) -> list[Tensor]:
    """Run the norm, all projections and the epilogue of one token in one launch."""
    if problem.weights[0].stride(1) != 1:
        return _gemv_transposed(problem)
    x, format, norm = problem.x, problem.format, problem.norm
    k = x.shape[1]
    first = problem.projections[0].weight
    gpu = gpu_of(x)
    outputs = problem.allocate_outputs()
    operands = Operands.of(problem, outputs)

    # These two mainloops are inline PTX, which the interpreter cannot run.
    int4_mma = not gpu.is_interpreter and _takes_int4_mma(problem)
    dp4a = not gpu.is_interpreter and _takes_dp4a(problem)
    if int4_mma:
        setting = launch_settings.gemv_int4_mma(problem.channels, k, gpu)
    else:
        setting = launch_settings.gemv(problem.channels, k, first.itemsize, format, gpu)
    weights = operands.weights
    if dp4a:
        x = x.view(-1).view(torch.int32)
    if dp4a or format.is_4bit:
        weights = [None if weight is None else weight.view(torch.int32) for weight in weights]
    assert weights[0] is not None
    launch(
        gemv_kernel,
        (count_blocks(outputs, setting.block_n),),
        x,
        problem.x_scale,
        *weights,
        *operands.group_scales,
        *operands.zeros,
        *operands.epilogue,
        weights[0].stride(0),
        problem.residual,
        contiguous(norm.weight),
        contiguous(norm.bias),
        norm.eps,
        norm.offset,
        X_GROUP=problem.x_group,
        PROJECTIONS=len(outputs),
        NORM=norm.kind,
        ACT=problem.activation,
        GATED=problem.gated,
        INT4_MMA=int4_mma,
        BLOCK_N=setting.block_n,
        BLOCK=setting.block_k // launch_settings.columns_per_word(format),
        num_warps=setting.warps,
        num_stages=1,
        **layout_constants(format, first, k),
    )
    return outputs


@linear_kernel(WIDE_GEMM, unsupported_operands)
@linear_kernel(SMALL_GEMM, unsupported_operands)
def gemm(problem: LinearProblem) -> list[Tensor]:
    """Run all projections and the epilogue in one launch, and with split-K, add the partial sums in a second."""
    problem = problem.normalized()
    x, format = problem.x, problem.format
    tokens, k = x.shape
    first = problem.projections[0].weight
    gpu = gpu_of(x)
    outputs = problem.allocate_outputs()
    operands = Operands.of(problem, outputs)

    mma_8bit = uses_8bit_mma(format, x, problem.dtype, gpu)
    block_m = launch_settings.gemm_block_m(tokens, gpu)
    shape = launch_settings.GemmShape(
        tokens,
        block_m,
        problem.channels,
        k,
        first.itemsize,
        x.itemsize,
        problem.dtype.itemsize,
        mma_8bit,
        problem.gated,
    )
    setting = launch_settings.gemm(shape, format, problem.x_group, gpu)
    blocks = count_blocks(outputs, setting.block_n)
    constants = {
        "PROJECTIONS": len(outputs),
        "ACT": problem.activation,
        "GATED": problem.gated,
        "BLOCK_M": block_m,
        "BLOCK_N": setting.block_n,
        "SPLITS": setting.splits,
    }
    partial = None
    if setting.splits > 1:
        sums = 2 if problem.gated else 1
        partial = allocate(x, (blocks, setting.splits, sums, block_m, setting.block_n), torch.float32)
    launch(
        gemm_kernel,
        (blocks * cdiv(tokens, block_m), setting.splits),
        x,
        problem.x_scale,
        *operands.weights,
        *operands.group_scales,
        *operands.zeros,
        *operands.epilogue,
        first.stride(0),
        problem.residual,
        partial,
        tokens,
        x.stride(0),
        X_GROUP=problem.x_group,
        MMA_8BIT=mma_8bit,
        BLOCK_K=setting.block_k,
        num_warps=setting.warps,
        num_stages=setting.stages,
        **layout_constants(format, first, k),
        **constants,
    )
    if partial is not None:
        launch(split_k_reduce_kernel, (blocks,), partial, *operands.epilogue, problem.residual, tokens, **constants)
    return outputs
