"""`fused_linear` at each token count: our GEMV, our small GEMM, and cuBLAS between our row kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tensorcast.kernels import rows, tuning
from tensorcast.kernels.device.linear import gemv_kernel, reduce_kernel, small_gemm_kernel
from tensorcast.kernels.launch import Gpu, allocate, as_rows, dense, gpu_of, launch
from tensorcast.kernels.registry import Call, register
from tensorcast.ops.linear import FEW_TOKENS, GEMV_TOKENS, MAX_WEIGHTS, fp8_linear, fused_linear, output_widths
from tensorcast.ops.norm import Norm

FORMATS = ("none", "fp8_w8a16", "fp8")
NORM_IN_GEMM = 16


class Problem(NamedTuple):
    """`fused_linear`'s arguments with tokens flattened to rows."""

    x: Tensor
    x_scale: Tensor | None
    weights: Sequence[Tensor]
    scales: Sequence[Any]
    biases: Sequence[Any]
    norm: Norm
    activation: str
    gated: bool
    residual: Tensor | None
    dtype: torch.dtype


def _kernel(name: str, **fields: Any) -> Callable[[Callable[[Problem], list[Tensor]]], Any]:
    """Register a function from a `Problem` to 2-D outputs, for `fused_linear` and for a lone `fp8_linear`."""

    def add(solve: Callable[[Problem], list[Tensor]]) -> Any:
        def fused(x: Tensor, x_scale: Any, weights: Any, scales: Any, biases: Any, *rest: Any) -> list[Tensor]:
            *norm, activation, gated, residual, dtype = rest
            residual = None if residual is None else residual.reshape(-1, residual.shape[-1]).contiguous()
            operands = weights, [dense(s) for s in scales], [dense(b) for b in biases]
            problem = Problem(as_rows(x), dense(x_scale), *operands, Norm(*norm), activation, gated, residual, dtype)
            return [y.view(*x.shape[:-1], y.shape[-1]) for y in solve(problem)]

        def lone(x: Tensor, x_scale: Any, weight: Tensor, scale: Tensor, bias: Any, dtype: torch.dtype) -> Tensor:
            return fused(x, x_scale, [weight], [scale], [bias], *Norm(), "none", False, None, dtype)[0]

        register(fused_linear, name, formats=FORMATS, **fields)(fused)
        register(fp8_linear, name, formats=FORMATS[1:], **fields)(lone)
        return solve

    return add


def _irregular(call: Call, gpu: Gpu) -> str | None:
    weights = call.get("weights") or [call["weight"]]
    if any(w.stride() != (weights[0].stride(0), 1) for w in weights):
        return "the weights are transposed, or differ in stride"
    if len({bias is None for bias in call.get("biases", [])}) > 1:
        return "only some of the weights have a bias"
    return rows.too_wide(call, gpu)


def _slots(p: Problem) -> tuple[list[Tensor], list[Any], list[Any], dict[str, Any]]:
    """The outputs, then the three weights, then the scales, biases, outputs and widths that the kernels finish with."""
    operands = [p.weights, p.scales, p.biases]
    if p.gated and len(p.weights) == 1:
        operands = [[None] if group[0] is None else group[0].chunk(2) for group in operands]
    widths = output_widths(p.weights, p.gated)
    outs = [allocate(p.x, (len(p.x), width), p.dtype) for width in widths]
    weights, *rest = ([*group, *[group[0]] * (MAX_WEIGHTS - len(group))] for group in (*operands, outs, widths))
    settings = {"SLOTS": len(outs), "ACT": p.activation, "GATED": p.gated}
    return outs, weights, [item for group in rest for item in group], settings


def _blocks(outs: Sequence[Tensor], block_n: int) -> int:
    return sum(cdiv(out.shape[1], block_n) for out in outs)


def _normalized(p: Problem) -> Problem:
    return p if p.norm.kind == "none" else p._replace(x=rows.run_rows(p.x, p.norm)[0], norm=Norm())


@_kernel("gemv", tokens=range(1, GEMV_TOKENS + 1), priority=2, declines=_irregular)
def gemv(p: Problem) -> list[Tensor]:
    outs, weights, finish, settings = _slots(p)
    k = p.x.shape[1]
    setting = tuning.gemv(sum(len(w) for w in p.weights), k, weights[0].itemsize, p.gated)
    launch(
        gemv_kernel, (_blocks(outs, setting.block_n),),
        p.x, p.x_scale, *weights, *finish, weights[0].stride(0), p.residual,
        dense(p.norm.weight), dense(p.norm.bias), p.norm.eps, p.norm.offset,
        K=k, NORM=p.norm.kind, BLOCK_N=setting.block_n, BLOCK_K=setting.block_k, RUN=setting.run,
        num_warps=setting.warps, num_stages=1, **settings,
    )  # fmt: skip
    return outs


@_kernel("small_gemm", tokens=range(1, FEW_TOKENS + 1), priority=1, declines=_irregular)
def small_gemm(p: Problem) -> list[Tensor]:
    outs, weights, finish, settings = _slots(p)
    tokens, k = p.x.shape
    block_m = max(next_power_of_2(tokens), 16)
    channels = sum(len(w) for w in p.weights)
    setting = tuning.gemm(block_m, channels, k, weights[0].itemsize, p.x.itemsize, p.gated, gpu_of(p.x))
    # Inside the kernel the gain meets values that are not yet normalized, which fp16 has no range for.
    if p.norm.kind != "rms" or setting.splits > 1 or tokens > NORM_IN_GEMM or p.dtype == torch.float16:
        p = _normalized(p)
    blocks = _blocks(outs, setting.block_n)
    settings |= {"BLOCK_M": block_m, "BLOCK_N": setting.block_n, "SPLITS": setting.splits}
    partial = None
    if setting.splits > 1:
        partial = allocate(p.x, (blocks, setting.splits, 1 + p.gated, block_m, setting.block_n), torch.float32)
    launch(
        small_gemm_kernel, (blocks, setting.splits),
        p.x, p.x_scale, *weights, *finish, weights[0].stride(0), p.residual,
        dense(p.norm.weight), p.norm.eps, p.norm.offset, partial, tokens, p.x.stride(0),
        K=k, NORM=p.norm.kind, BLOCK_K=setting.block_k, num_warps=setting.warps, num_stages=setting.stages, **settings,
    )  # fmt: skip
    if partial is not None:
        launch(reduce_kernel, (blocks,), partial, *finish, p.residual, tokens, **settings)
    return outs


def _library_product(p: Problem, weight: Tensor, scale: Tensor | None, addend: Tensor | None) -> Tensor:
    x = p.x
    if p.x_scale is not None and scale is not None:
        aligned = weight.is_contiguous() and weight.shape[0] % 16 == 0 and weight.shape[1] % 16 == 0
        if aligned and x.is_cuda and p.dtype == torch.bfloat16 and gpu_of(x).capability >= 89:
            scales = p.x_scale.view(-1, 1), scale.view(1, -1)
            return torch._scaled_mm(x.contiguous(), weight.t(), *scales, bias=addend, out_dtype=p.dtype)
        x = rows.dequantize(x, p.x_scale, p.dtype)
    if scale is not None:
        weight = rows.dequantize(weight, scale, p.dtype)
    return torch.mm(x, weight.t()) if addend is None else torch.addmm(addend, x, weight.t())


@_kernel("cublas", declines=rows.too_wide)
def cublas(p: Problem) -> list[Tensor]:
    if len(p.x) == 0:
        return _slots(p)[0]
    p = _normalized(p)
    plain = p.activation == "none" and not p.gated
    if plain and p.residual is not None and p.biases[0] is None and p.x_scale is None:
        return [_library_product(p, p.weights[0], p.scales[0], p.residual)]
    ys = [_library_product(p, *layer) for layer in zip(p.weights, p.scales, p.biases, strict=True)]
    if plain and p.residual is None:
        return ys
    if p.gated and len(ys) == 1:
        gate, up = ys[0].chunk(2, -1)
        return [rows.run_epilogue(gate, up, p.residual, p.activation, allocate(gate, gate.shape))]
    return [rows.run_epilogue(ys[0], ys[1] if p.gated else None, p.residual, p.activation, ys[0])]
