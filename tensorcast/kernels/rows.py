"""Norms, gates and activation quantization: every one is a setting of the row kernel."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from tensorcast import ops
from tensorcast.formats import parse_format
from tensorcast.kernels import tuning
from tensorcast.kernels.device.rows import epilogue_kernel, row_kernel
from tensorcast.kernels.launch import Gpu, allocate, as_rows, dense, gpu_of, launch, poisoned
from tensorcast.kernels.registry import Call, register
from tensorcast.ops.norm import Norm
from tensorcast.ops.quantize import like_quantized

MAX_WIDTH = 65536
NO_NORM = Norm()


def too_wide(call: Call, _: Gpu) -> str | None:
    width = next(iter(call.values())).shape[-1]
    return f"rows of {width} exceed {MAX_WIDTH}" if width > MAX_WIDTH else None


def _unquantizable(call: Call, gpu: Gpu) -> str | None:
    format = parse_format(call["format"])
    if format.rows == 0 and call["scale"] is None:
        return "one scale for all tokens needs two passes"
    if format.group & (format.group - 1) or (format.group and format.zeros):
        return "groups must be a power of two wide, and symmetric"
    return too_wide(call, gpu)


def run_rows(
    x: Tensor, norm: Norm = NO_NORM, *, other: Tensor | None = None, combine: str = "none", activation: str = "none",
    quantize: Sequence[Any] = ("", None, None),
) -> tuple[Tensor, ...]:  # fmt: skip
    """The result, then its scales if `quantize` has a quantizer's arguments, then the sum if `combine` is "add"."""
    width, format = x.shape[-1], parse_format(quantize[0])
    out, scales = map(poisoned, like_quantized(x, quantize[0])) if format.element else (allocate(x, x.shape), None)
    total = allocate(x, x.shape) if combine == "add" else None
    x, other = as_rows(x), None if other is None else as_rows(other)
    head = next_power_of_2(width + 1) // 2
    tail = next_power_of_2(width - head) if width > head else 0
    head, tail = max(head, format.group), tail and width > format.group and max(tail, format.group)
    if tail == head:
        head, tail = 2 * head, 0
    setting = tuning.rows(len(x), width, gpu_of(x))
    launch(
        row_kernel, (cdiv(len(x), setting.rows),),
        x, other, dense(norm.weight), dense(norm.bias), out, total, scales, *quantize[1:], len(x), x.stride(0),
        0 if other is None else other.stride(0), norm.eps, norm.offset,
        WIDTH=width, COMBINE=combine, NORM=norm.kind, ROUND_FIRST=norm.round_first, ACT=activation,
        ELEMENT=format.element, GROUP=format.group, ZEROS=format.zeros, POW2=format.pow2,
        SCALES=0 if scales is None else scales.shape[-1],
        ROWS=setting.rows, HEAD=head, TAIL=int(tail), num_warps=setting.warps,
    )  # fmt: skip
    return tuple(t for t in (out, scales, total) if t is not None)


def _block(width: int) -> int:
    return min(next_power_of_2(width), 2048)


def run_epilogue(x: Tensor, up: Tensor | None, residual: Tensor | None, activation: str, out: Tensor) -> Tensor:
    width = x.shape[-1]
    operands = [None if t is None else as_rows(t) for t in (x, up, residual)]
    strides = [0 if t is None else t.stride(0) for t in operands]
    grid = (x.numel() // width * cdiv(width, _block(width)),)
    launch(epilogue_kernel, grid, *operands, out, width, *strides, ACT=activation, BLOCK=_block(width))
    return out


@register(ops.norm.rms_norm, "rows", declines=too_wide)
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, round_first: bool) -> Tensor:
    return run_rows(x, Norm(weight, None, "rms", eps, offset, round_first))[0]


@register(ops.norm.layer_norm, "rows", declines=too_wide)
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return run_rows(x, Norm(weight, bias, "layer", eps))[0]


@register(ops.norm.norm_activation, "rows", declines=too_wide)
def norm_activation(x: Tensor, *rest: Any) -> Tensor:
    return run_rows(x, Norm(*rest[:-1]), activation=rest[-1])[0]


@register(ops.norm.norm_quantize, "rows", declines=_unquantizable)
def norm_quantize(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return run_rows(x, Norm(*rest[:-3]), quantize=rest[-3:])


@register(ops.norm.add_norm, "rows", declines=too_wide)
def add_norm(x: Tensor, residual: Tensor, *norm: Any) -> tuple[Tensor, ...]:
    return run_rows(x, Norm(*norm), other=residual, combine="add")


@register(ops.norm.add_norm_quantize, "rows", declines=_unquantizable)
def add_norm_quantize(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return run_rows(x, Norm(*rest[:-3]), other=residual, combine="add", quantize=rest[-3:])


for quantizer in ops.quantize.QUANTIZERS:
    register(quantizer, "rows", declines=_unquantizable)(lambda x, *rest: run_rows(x, quantize=rest))


@register(ops.cache.cache_write, "rows", declines=too_wide)
def cache_write(x: Tensor, codes: Tensor, scales: Tensor, positions: Tensor) -> None:
    ops.cache.store_rows(codes, scales, positions, *run_rows(x, quantize=(ops.cache.cache_format(codes), None, None)))


@register(ops.activation.gated_quantize, "rows", declines=_unquantizable)
def gated_quantize(gate: Tensor, up: Tensor, activation: str, *rest: Any) -> tuple[Tensor, ...]:
    return run_rows(gate, other=up, combine="gate", activation=activation, quantize=rest)


@register(ops.activation.gated_activation, "pointwise")
def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return run_epilogue(gate, up, None, activation, allocate(gate, gate.shape))
