"""Launches norms, gated activations and activation quantization. Most are settings of one row kernel."""

import math
from typing import NamedTuple

from torch import Tensor

from tensorcast.config.formats import parse_format
from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.integers import cdiv, next_power_of_2, previous_power_of_2
from tensorcast.kernels.launch import allocate, as_output, as_rows, contiguous, last_contiguous, launch
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.triton.rows import embedding_sum_kernel, epilogue_kernel, masked_quantize_kernel, row_kernel
from tensorcast.ops import activation, cache, norm, quantize
from tensorcast.ops.norm import Fold, Norm
from tensorcast.ops.quantize import Quantizer

NO_NORM: Norm[Tensor] = Norm()
NO_QUANTIZER: Quantizer[Tensor] = Quantizer("")
NO_FOLD = Fold()
EPILOGUE_BLOCK = 2048  # values for each program


class RowResults(NamedTuple):
    out: Tensor
    scales: Tensor | None  # if `out` is quantized
    total: Tensor | None  # x + other, if they were added


def _fold_constants(fold: Fold) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the sizes of the axes of rows, innermost first, and their strides in rows after the fold.

    Axes that stay together are merged. The outermost one's size is left out, because it needs no division.
    """
    sizes: list[int] = []
    strides: list[int] = []
    for axis in reversed(range(len(fold.order) - 1)):
        later_axes = fold.order[fold.order.index(axis) + 1 : -1]
        stride = math.prod(fold.split[later] for later in later_axes)
        if sizes and stride == sizes[-1] * strides[-1]:
            sizes[-1] *= fold.split[axis]
        elif fold.split[axis] > 1:
            sizes.append(fold.split[axis])
            strides.append(stride)
    return tuple(sizes[:-1]), tuple(strides)


def split_width(width: int, group: int) -> tuple[int, int]:
    """Cover a row with two tiles, each a power of two wide and made of whole groups. The second may be empty."""
    head = max(previous_power_of_2(width), group)
    tail = max(next_power_of_2(width - head), group) if width > head else 0
    return (2 * head, 0) if tail == head else (head, tail)


def run_rows(
    x: Tensor,
    norm: Norm[Tensor] = NO_NORM,
    *,
    other: Tensor | None = None,
    combine: str = "none",
    activation: str = "none",
    quantizer: Quantizer[Tensor] = NO_QUANTIZER,
    fold: Fold = NO_FOLD,
) -> RowResults:
    """Launch `row_kernel`, whose docstring has the formula for each value of `combine`."""
    width = x.shape[-1]
    format = parse_format(quantizer.format)
    scales = None
    if format.qdtype:
        out, scales = map(as_output, quantize.like_quantized(x, quantizer.format))
    else:
        out = allocate(x, x.shape)
    total = allocate(x, x.shape) if combine == "add" else None
    x = as_rows(x)
    gains = 1 if norm.weight is None else norm.weight.numel() // width
    other = None if other is None else as_rows(other.reshape(-1, gains * width))
    rows = x.shape[0]
    head, tail = split_width(width, format.group)
    fold_sizes, fold_strides = _fold_constants(fold)
    setting = launch_settings.rows(rows, width, gpu_of(x))
    launch(
        row_kernel,
        (cdiv(rows, setting.rows),),
        x,
        other,
        contiguous(norm.weight),
        contiguous(norm.bias),
        out,
        total,
        scales,
        quantizer.scale,
        quantizer.zero,
        rows,
        x.stride(0),
        0 if other is None else other.stride(0),
        norm.eps,
        norm.offset,
        WIDTH=width,
        COMBINE=combine,
        NORM=norm.kind,
        ROUND_FIRST=norm.round_first,
        ACT=activation,
        QDTYPE=format.qdtype,
        GROUP=format.group,
        ZEROS=format.zeros,
        POW2=format.pow2,
        SCALES=0 if scales is None else scales.shape[-1],
        GAINS=gains,
        FOLD_SIZES=fold_sizes,
        FOLD_STRIDES=fold_strides,
        ROWS=setting.rows,
        HEAD=head,
        TAIL=tail,
        num_warps=setting.warps,
    )
    return RowResults(out, scales, total)


def run_epilogue(x: Tensor, up: Tensor | None, residual: Tensor | None, activation: str, out: Tensor) -> Tensor:
    """Compute activation(x) * up + residual into `out`, which may be x."""
    width = x.shape[-1]
    rows = x.numel() // width
    block = min(next_power_of_2(width), EPILOGUE_BLOCK)
    block_rows = EPILOGUE_BLOCK // block
    operands = [None if tensor is None else as_rows(tensor) for tensor in (x, up, residual)]
    strides = [0 if tensor is None else tensor.stride(0) for tensor in operands]
    grid = (cdiv(rows, block_rows) * cdiv(width, block),)
    launch(epilogue_kernel, grid, *operands, out, rows, width, *strides, ACT=activation, ROWS=block_rows, BLOCK=block)
    return out


@builtin_kernel(norm.rms_norm, "rows")
@builtin_kernel(norm.layer_norm, "rows")
def plain_norm(args: norm.RMSNormArgs[Tensor] | norm.LayerNormArgs[Tensor]) -> Tensor:
    return run_rows(args.x, args.norm).out


@builtin_kernel(norm.norm_activation, "rows")
def norm_activation(args: norm.NormActivationArgs[Tensor]) -> Tensor:
    combine = "none"
    if args.gate is not None:
        combine = "gate_first" if args.gate_first else "gate_last"
    y = run_rows(args.x, args.norm, other=args.gate, combine=combine, activation=args.activation, fold=args.fold).out
    return y.view(args.fold.shape or args.x.shape)


@builtin_kernel(norm.add_norm, "rows")
def add_norm(args: norm.AddNormArgs[Tensor]) -> tuple[Tensor, Tensor | None]:
    out, _, total = run_rows(args.x, args.norm, other=args.residual, combine="add")
    return out, total


@builtin_kernel(norm.norm_quantize, "rows")
def norm_quantize(args: norm.NormQuantizeArgs[Tensor]) -> tuple[Tensor, Tensor | None]:
    codes, scales, _ = run_rows(args.x, args.norm, quantizer=args.quantizer)
    return codes, scales


@builtin_kernel(norm.add_norm_quantize, "rows")
def add_norm_quantize(args: norm.AddNormQuantizeArgs[Tensor]) -> tuple[Tensor, Tensor | None, Tensor | None]:
    codes, scales, total = run_rows(args.x, args.norm, other=args.residual, combine="add", quantizer=args.quantizer)
    return codes, scales, total


def quantize_input(args: quantize.QuantizeArgs[Tensor]) -> tuple[Tensor, Tensor | None]:
    codes, scales, _ = run_rows(args.x, quantizer=args.quantizer)
    return codes, scales


for op in quantize.QUANTIZERS:
    builtin_kernel(op, "rows")(quantize_input)


@builtin_kernel(cache.cache_write, "rows")
def cache_write(x: Tensor, codes: Tensor, scales: Tensor, positions: Tensor) -> None:
    new = run_rows(x, quantizer=Quantizer(cache.cache_format(codes)))
    assert new.scales is not None
    cache.store_rows(codes, scales, positions, new.out, new.scales)


@builtin_kernel(activation.gated_activation, "pointwise")
def gated_activation(args: activation.GatedArgs[Tensor]) -> Tensor:
    return run_epilogue(args.gate, args.up, None, args.activation, out=allocate(args.gate, args.gate.shape))


@builtin_kernel(activation.gated_quantize, "rows")
def gated_quantize(args: activation.GatedQuantizeArgs[Tensor]) -> tuple[Tensor, Tensor | None]:
    codes, scales, _ = run_rows(
        args.gate, other=args.up, combine="gate", activation=args.activation, quantizer=args.quantizer
    )
    return codes, scales


@builtin_kernel(norm.embed_sum_norm, "embed")
def embed_sum_norm(args: norm.EmbedSumNormArgs[Tensor]) -> Tensor:
    table = as_rows(args.table)
    entries, width = table.shape
    total = allocate(table, (*args.ids.shape[:-1], width))
    tokens = total.numel() // width
    setting = launch_settings.EMBEDDING.look_up(gpu_of(table), tokens)
    launch(
        embedding_sum_kernel,
        (tokens * cdiv(width, setting.block),),
        table,
        args.ids.contiguous(),
        contiguous(args.starts),
        total,
        tokens,
        entries,
        table.stride(0),
        BAGS=args.ids.shape[-1],
        WIDTH=width,
        ROWS=setting.rows,
        BLOCK=setting.block,
        num_warps=setting.warps,
        debug=True,  # keeps the kernel's check of the ids
        sanitize_overflow=False,
    )
    return total if args.norm.kind == "none" else run_rows(total, args.norm).out


@builtin_kernel(quantize.masked_per_token_quant, "masked")
def masked_per_token_quant(x: Tensor, counts: Tensor, block_size: int, pow2: bool) -> tuple[Tensor, Tensor]:
    out, scales = quantize.like_masked(x, counts, block_size)
    x = last_contiguous(x)
    experts, tokens, width = x.shape
    gpu = gpu_of(x)
    setting = launch_settings.MASKED_QUANTIZE.look_up(gpu)
    groups = max(setting.block // next_power_of_2(block_size), 1)
    column_blocks = cdiv(scales.shape[-1], groups)
    # Most rows are padding, and a program that finds only padding still has to be scheduled. So programs loop.
    programs = gpu.architecture.limits.masked_quantize_programs
    row_blocks = min(cdiv(tokens, setting.rows), cdiv(programs, max(experts * column_blocks, 1)))
    launch(
        masked_quantize_kernel,
        (column_blocks, row_blocks, experts),
        x,
        counts.contiguous(),
        as_output(out),
        as_output(scales.mT),
        *x.stride()[:2],
        tokens,
        quantize.MIN_AMAX,
        WIDTH=width,
        GROUP=block_size,
        POW2=pow2,
        ROWS=setting.rows,
        GROUPS=groups,
        num_warps=setting.warps,
    )
    return out, scales
