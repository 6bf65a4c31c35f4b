"""Launches a mixture of experts (MoE). No launch depends on a tensor's values, so the host never waits for the GPU.

A *pair* is a token and one of its top-k experts. `config.kernel_choice.choose_experts` names the three ways to run.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.config.formats import parse_format
from tensorcast.config.kernel_choice import ALL_SCHEMES, choose_experts
from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.integers import cdiv, next_power_of_2
from tensorcast.kernels.launch import allocate, as_rows, contiguous, last_contiguous, launch
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.rows import masked_per_token_quant, run_rows
from tensorcast.kernels.triton.expert_permute import scatter_pairs_kernel, sort_pairs_kernel, sum_pairs_kernel
from tensorcast.kernels.triton.experts import expert_gemv_kernel, grouped_gemm_kernel
from tensorcast.kernels.weights import dequantize_input, input_group, kernel_weight, layout_constants, uses_8bit_mma
from tensorcast.ops.dispatch import dequantize_rows
from tensorcast.ops.moe import (
    ExpertWeights,
    Gate,
    MaskedGroupedLinearArgs,
    MoEArgs,
    add_residuals,
    masked_grouped_linear,
    moe,
)
from tensorcast.ops.quantize import Quantizer

NO_GATE = Gate("none", "none")
Residuals = tuple[Tensor | None, Tensor | None, Tensor | None]  # `residual`, `residual_gate` and `stream`


class Input(NamedTuple):
    """The input of one projection, quantized if that projection asks for it."""

    x: Tensor
    scales: Tensor | None


class Tiles(NamedTuple):
    """The pairs in each tile of a grouped GEMM: by `pairs` and `experts`, or in the masked layout by `counts`."""

    total: int
    block_m: int
    pairs: Tensor | None = None
    experts: Tensor | None = None
    counts: Tensor | None = None


def _quantize_for(stack: ExpertWeights[Tensor], x: Tensor) -> Input:
    if not stack.x_format:
        return Input(x, None)
    codes, scales, _ = run_rows(x, quantizer=Quantizer(stack.x_format))
    return Input(codes, scales)


def _tables(stack: ExpertWeights[Tensor]) -> tuple[Tensor | None, ...]:
    """Return the kernels' arguments from `group_scales` to `bias`."""
    operand = kernel_weight(
        parse_format(stack.format), stack.weight, stack.scale, stack.zero, stack.global_scale, stack.bias
    )
    return operand.group_scales, operand.zeros, operand.channel_scales, contiguous(stack.perm), operand.bias


def _constants(stack: ExpertWeights[Tensor], inputs: Input, gate: Gate) -> dict[str, object]:
    """Return the compile-time constants that the GEMV and the grouped GEMM both take."""
    return {
        "N": gate.channels(stack.weight.shape[1]),
        "X_GROUP": input_group(inputs.scales, parse_format(stack.x_format)),
        "ACT": gate.activation,
        "PAIRING": gate.pairing,
        "ALPHA": gate.alpha,
        "LIMIT": gate.limit,
        "CLAMP_LATE": gate.clamp_late,
        "OFFSET": gate.offset,
        **layout_constants(parse_format(stack.format), stack.weight, inputs.x.shape[-1]),
    }


def _gemv_can_read(stack: ExpertWeights[Tensor]) -> bool:
    return stack.weight.stride(2) == 1 and parse_format(stack.format).group % 8 == 0


def _expert_gemv(
    x: Tensor,
    stack: ExpertWeights[Tensor],
    gate: Gate,
    ids: Tensor,
    router_weights: Tensor | None,
    *,
    sums_pairs: bool,
    residuals: Residuals = (None, None, None),
) -> Tensor:
    """Run one projection. The result has a row for each pair, or if it `sums_pairs`, for each token."""
    inputs = _quantize_for(stack, x)
    format = parse_format(stack.format)
    experts, height, _ = stack.weight.shape
    tokens, top = ids.shape
    summed = next_power_of_2(top) if sums_pairs else 0
    rows = tokens if sums_pairs else tokens * top
    setting = launch_settings.expert_gemv(x.shape[1], summed, stack.weight.itemsize, format, gpu_of(x))
    out = allocate(x, (rows, gate.channels(height)))
    weight = stack.weight.view(torch.int32) if format.is_4bit else stack.weight
    launch(
        expert_gemv_kernel,
        (cdiv(height, setting.block_n), rows),
        inputs.x,
        inputs.scales,
        weight,
        *_tables(stack),
        out,
        ids,
        router_weights,
        *residuals,
        inputs.x.stride(0),
        *weight.stride()[:2],
        EXPERTS=experts,
        TOP=top,
        SUMMED=summed,
        BLOCK_N=setting.block_n,
        BLOCK=setting.block_k // launch_settings.columns_per_word(format),
        num_warps=setting.warps,
        num_stages=1,
        **_constants(stack, inputs, gate),
    )
    return out


def _three_strides(x: Tensor | None) -> tuple[int, ...]:
    """Return the strides of x as [experts, rows, columns], with 0 for each axis that it lacks."""
    strides = () if x is None else x.stride()
    return (0, 0, 0, *strides)[-3:]


def _grouped_gemm(
    inputs: Input,
    stack: ExpertWeights[Tensor],
    gate: Gate,
    tiles: Tiles,
    out: Tensor,
    router_weights: Tensor | None = None,
    pairs_per_row: int = 1,
) -> None:
    """Run one projection into `out`. The input is [rows, K], or in the masked layout [experts, capacity, K]."""
    x = inputs.x
    format = parse_format(stack.format)
    gpu = gpu_of(x)
    height = stack.weight.shape[1]
    mma_8bit = uses_8bit_mma(format, x, out.dtype, gpu)
    shape = launch_settings.GemmShape(
        tokens=tiles.total * tiles.block_m,
        block_m=tiles.block_m,
        channels=height,
        k=x.shape[-1],
        itemsize=stack.weight.itemsize,
        x_itemsize=x.itemsize,
        compute_itemsize=out.itemsize,
        mma_8bit=mma_8bit,
        gated=False,  # `block_n` counts gate and up rows alike
    )
    x_group = input_group(inputs.scales, parse_format(stack.x_format))
    setting = launch_settings.grouped_gemm(shape, format, x_group, gpu)
    capacity = x.shape[1] if x.ndim == 3 else 0
    launch(
        grouped_gemm_kernel,
        (tiles.total * cdiv(height, setting.block_n),),
        x,
        inputs.scales,
        stack.weight,
        *_tables(stack),
        out,
        tiles.pairs,
        tiles.experts,
        tiles.counts,
        router_weights,
        *_three_strides(x)[:2],
        *_three_strides(inputs.scales),
        *stack.weight.stride(),
        capacity,
        PAIRS_PER_ROW=pairs_per_row,
        MMA_8BIT=mma_8bit,
        BLOCK_M=tiles.block_m,
        BLOCK_N=setting.block_n,
        BLOCK_K=setting.block_k,
        num_warps=setting.warps,
        num_stages=setting.stages,
        **_constants(stack, inputs, gate),
    )


def _residuals(args: MoEArgs[Tensor]) -> Residuals:
    return contiguous(args.residual), contiguous(args.residual_gate), contiguous(args.stream)


def _sum_pairs(args: MoEArgs[Tensor], y: Tensor, pair_rows: Tensor | None) -> Tensor:
    """Sum each token's results, and add the residual."""
    experts, width, _ = args.down.weight.shape
    tokens, top = args.ids.shape
    out = allocate(args.x, (tokens, width))
    block = min(next_power_of_2(width), 1024)
    router_weights = None if args.weigh_input else args.weights
    launch(
        sum_pairs_kernel,
        (tokens * cdiv(width, block),),
        y,
        args.ids,
        pair_rows,
        router_weights,
        *_residuals(args),
        out,
        EXPERTS=experts,
        TOP=top,
        N=width,
        BLOCK=block,
    )
    return out


def _run_gemv(args: MoEArgs[Tensor]) -> Tensor:
    up_weights = args.weights if args.weigh_input else None
    down_weights = None if args.weigh_input else args.weights
    hidden = _expert_gemv(args.x, args.up, args.gate, args.ids, up_weights, sums_pairs=False)
    return _expert_gemv(hidden, args.down, NO_GATE, args.ids, down_weights, sums_pairs=True, residuals=_residuals(args))


def _sort_pairs(ids: Tensor, experts: int, block_m: int) -> Tiles:
    pairs = ids.numel()
    total = pairs // block_m + experts  # each expert may end in a partial tile
    tile_pairs = allocate(ids, (total, block_m), torch.int32)
    tile_experts = allocate(ids, (total,), torch.int32)
    block = min(max(next_power_of_2(pairs), 256), 4096)
    launch(
        sort_pairs_kernel,
        (experts,),
        ids,
        tile_pairs,
        tile_experts,
        pairs,
        total,
        BLOCK_M=block_m,
        BLOCK=block,
        num_warps=block // 256,
    )
    return Tiles(total, block_m, tile_pairs, tile_experts)


def _run_grouped(args: MoEArgs[Tensor]) -> Tensor:
    x = args.x
    experts, width, _ = args.down.weight.shape
    pairs = args.ids.numel()
    tiles = _sort_pairs(args.ids, experts, launch_settings.expert_block_m(int(pairs * args.share), experts, gpu_of(x)))

    hidden = allocate(x, (pairs, args.gate.channels(args.up.weight.shape[1])))
    up_weights = args.weights if args.weigh_input else None
    top = args.ids.shape[1]
    _grouped_gemm(_quantize_for(args.up, x), args.up, args.gate, tiles, hidden, up_weights, pairs_per_row=top)
    inputs = _quantize_for(args.down, hidden)
    y = allocate(x, (pairs, width))
    _grouped_gemm(inputs, args.down, NO_GATE, tiles, y)
    return _sum_pairs(args, y, None)


def _quantize_masked(stack: ExpertWeights[Tensor], x: Tensor, counts: Tensor) -> Input:
    """Quantize the masked layout. Only block FP8 skips the padding; in other formats it is quantized and never read."""
    format = parse_format(stack.x_format)
    if format.qdtype == "fp8" and format.group and not format.emulated:
        return Input(*masked_per_token_quant(x, counts, format.group, format.pow2))
    return _quantize_for(stack, x)


def _run_masked(args: MoEArgs[Tensor]) -> Tensor:
    """Run the tokens that other ranks dispatched here, in the layout [experts, capacity, .], whose shape is fixed."""
    x, capacity = args.x, args.capacity
    experts, width, _ = args.down.weight.shape
    pairs = args.ids.numel()
    codes, scales = _quantize_for(args.up, x)
    scattered = Input(
        allocate(codes, (experts, capacity, codes.shape[1])),
        None if scales is None else allocate(scales, (experts, capacity, scales.shape[1])),
    )
    pair_rows = allocate(x, (pairs,), torch.int64)
    counts = allocate(x, (experts,), torch.int32)
    launch(
        scatter_pairs_kernel,
        (pairs + experts,),
        codes,
        scales,
        args.ids,
        scattered.x,
        scattered.scales,
        pair_rows,
        counts,
        codes.stride(0),
        pairs,
        capacity,
        EXPERTS=experts,
        TOP=args.ids.shape[1],
        K=width,
        GROUPS=0 if scales is None else scales.shape[1],
        BLOCK=1024,
    )

    block_m = launch_settings.expert_block_m(int(pairs * args.share), experts, gpu_of(x))
    tiles = Tiles(experts * cdiv(capacity, block_m), block_m, counts=counts)
    hidden = allocate(x, (experts, capacity, args.gate.channels(args.up.weight.shape[1])))
    y = allocate(x, (experts, capacity, width))
    _grouped_gemm(scattered, args.up, args.gate, tiles, hidden)
    _grouped_gemm(_quantize_masked(args.down, hidden, counts), args.down, NO_GATE, tiles, y)
    return _sum_pairs(args, y, pair_rows)


@builtin_kernel(moe, "experts", formats=ALL_SCHEMES)
def fused_moe(args: MoEArgs[Tensor]) -> Tensor:
    shape = args.x.shape
    if args.ids.numel() == 0:
        return add_residuals(args.x.new_zeros(shape), args)
    # The view was made for this call alone, so it may be changed.
    args.x = as_rows(args.x)
    args.ids = args.ids.contiguous()
    args.weights = args.weights.contiguous()
    choice = choose_experts(args.ids.numel(), args.share, dispatched=bool(args.capacity) and not args.weigh_input)
    if choice == "masked":
        return _run_masked(args).view(shape)
    if choice == "gemv" and _gemv_can_read(args.up) and _gemv_can_read(args.down):
        return _run_gemv(args).view(shape)
    return _run_grouped(args).view(shape)


@builtin_kernel(masked_grouped_linear, "grouped", formats=ALL_SCHEMES)
def masked_grouped_gemm(args: MaskedGroupedLinearArgs[Tensor]) -> Tensor:
    experts, capacity, _ = args.x.shape
    out = allocate(args.x, (experts, capacity, args.weight.shape[1]), args.dtype)
    block_m = launch_settings.masked_block_m(capacity, gpu_of(out))
    tiles = Tiles(experts * cdiv(capacity, block_m), block_m, counts=args.counts.contiguous())
    _grouped_gemm(Input(last_contiguous(args.x), args.x_scale), args.experts, NO_GATE, tiles, out)
    return out


builtin_kernel(dequantize_rows, "dequantize")(dequantize_input)
