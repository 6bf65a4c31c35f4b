"""Launches a prefill linear on Hopper's TMA GEMM, where cuBLAS would need several launches or an epilogue kernel."""

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tensorcast.config.kernel_choice import TMA_GEMM, TmaTile, choose_tma_tile
from tensorcast.kernels.cublas import cublas
from tensorcast.kernels.gpu import Gpu, gpu_of
from tensorcast.kernels.integers import cdiv
from tensorcast.kernels.launch import allocate, launch
from tensorcast.kernels.linear_problem import LinearProblem, Operands, count_blocks, linear_kernel, unsupported_operands
from tensorcast.kernels.triton.gemm_tma import gemm_tma_kernel
from tensorcast.kernels.weights import KernelWeight, dequantize
from tensorcast.ops.linear import FusedLinearArgs

MAX_STRIDE = 2**40  # bytes, in a TMA descriptor


def _declines(gpu: Gpu, args: FusedLinearArgs[Tensor]) -> str | None:
    # The interpreter reads a descriptor's memory on the host.
    if not gpu.architecture.features.tma_gemm or (gpu.is_interpreter and args.x.is_cuda):
        return "it is for Hopper GPUs"
    if args.dtype != args.x.dtype:
        return "its result is wider than its operands"
    return unsupported_operands(gpu, args)


def _is_aligned(x: Tensor) -> bool:
    """Return whether each row of a 16-bit matrix starts at a multiple of 16 bytes, as TMA needs."""
    return x.data_ptr() % 16 == 0 and x.stride(0) % 8 == 0 and x.stride(0) >= x.shape[1]


def _tma_can_read(problem: LinearProblem) -> bool:
    if not _is_aligned(problem.x):
        return False
    if problem.format.qdtype:  # the weights are dequantized into a buffer of our own
        return True
    weights = problem.weights
    if not all(_is_aligned(weight) and weight.dtype == problem.dtype for weight in weights):
        return False
    if problem.gated and len(weights) == 2 and not problem.x.is_meta:  # one descriptor must cover both
        return 0 < abs(weights[0].data_ptr() - weights[1].data_ptr()) < MAX_STRIDE
    return True


def _dequantized(problem: LinearProblem) -> LinearProblem:
    """Dequantize all weights into one buffer, so that one descriptor can cover a gate and its up projection."""
    if not problem.format.qdtype:
        return problem
    k = problem.x.shape[1]
    buffers = allocate(problem.x, (problem.channels, k)).split([weight.shape[0] for weight in problem.weights])
    projections = [
        KernelWeight(dequantize(projection, problem.format, k, problem.dtype, out), bias=projection.bias)
        for projection, out in zip(problem.projections, buffers, strict=True)
    ]
    return problem._replace(projections=projections)


def _describe_both(low: Tensor, high: Tensor, tile: TmaTile) -> TensorDescriptor:
    """Describe two weights as one tensor [2, N, K], whose first stride is the distance between them."""
    distance = (high.data_ptr() - low.data_ptr()) // low.itemsize
    return TensorDescriptor(low, [2, *low.shape], [distance, *low.stride()], [2, tile.block_n, tile.block_k])


@linear_kernel(TMA_GEMM, _declines, fused_only=True)
def gemm_tma(problem: LinearProblem) -> list[Tensor]:
    """Run all projections and the epilogue in one launch. Shapes that would leave much of the GPU idle go to cuBLAS."""
    problem = problem.normalized()
    x = problem.x
    gpu = gpu_of(x)
    tile = choose_tma_tile(problem.shape(), gpu.architecture, gpu.sms)
    if tile is None or not _tma_can_read(problem):
        return cublas(problem)
    problem = _dequantized(problem)
    outputs = problem.allocate_outputs()
    operands = Operands.of(problem, outputs)

    up_first = False
    out_descriptor = None
    if problem.gated:
        gate, up = operands.weights[:2]
        assert gate is not None and up is not None
        up_first = up.data_ptr() < gate.data_ptr()
        weights = [_describe_both(up, gate, tile) if up_first else _describe_both(gate, up, tile), None, None, None]
        if problem.residual is None and _is_aligned(outputs[0]):
            out_descriptor = TensorDescriptor.from_tensor(outputs[0], [tile.block_m, tile.block_n])
    else:
        box = [tile.block_n, tile.block_k]
        weights = [None if weight is None else TensorDescriptor.from_tensor(weight, box) for weight in operands.weights]
    tokens, k = x.shape
    blocks = count_blocks(outputs, tile.block_n)
    launch(
        gemm_tma_kernel,
        (min(blocks * cdiv(tokens, tile.block_m), gpu.sms),),
        *operands.outputs,
        *operands.widths,
        *operands.biases,
        problem.residual,
        TensorDescriptor.from_tensor(x, [tile.block_m, tile.block_k]),
        *weights,
        out_descriptor,
        tokens,
        blocks,
        int(up_first),
        K=k,
        PROJECTIONS=len(outputs),
        ACT=problem.activation,
        GATED=problem.gated,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return outputs
