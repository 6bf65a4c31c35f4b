"""Launches gated residual adds and modulated norms. Both are settings of one kernel."""

from torch import Tensor

from tensorcast.config.formats import parse_format
from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.integers import cdiv
from tensorcast.kernels.launch import allocate, as_output, contiguous, last_contiguous, launch
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.rows import NO_NORM, NO_QUANTIZER, split_width
from tensorcast.kernels.triton.modulation import modulation_kernel
from tensorcast.ops import modulation as ops


def _as_samples(operand: Tensor | None, like: Tensor) -> Tensor | None:
    """Broadcast an operand to the shape of `like`, as [batch, tokens, width]."""
    if operand is None:
        return None
    tokens, width = (1, *like.shape)[-2:]
    return last_contiguous(operand.expand(like.shape).reshape(like.shape[:-2].numel(), tokens, width))


def _launch(
    args: ops.ModulatedNormArgs[Tensor], out: Tensor | None, scales: Tensor | None, total: Tensor | None
) -> None:
    x, norm = args.x, args.norm
    tokens, width = (1, *x.shape)[-2:]
    rows = x.shape[:-1].numel()
    operands = [_as_samples(operand, x) for operand in (x, args.branch, args.gate, args.scale, args.shift)]
    strides = [stride for operand in operands for stride in ((0, 0) if operand is None else operand.stride()[:2])]
    format = parse_format(args.quantizer.format)
    head, tail = split_width(width, format.group)
    setting = launch_settings.rows(rows, width, gpu_of(x))
    launch(
        modulation_kernel,
        (cdiv(rows, setting.rows),),
        *operands,
        contiguous(norm.weight),
        contiguous(norm.bias),
        out,
        total,
        scales,
        args.quantizer.scale,
        args.quantizer.zero,
        *strides,
        rows,
        tokens,
        norm.eps,
        norm.offset,
        args.scale_offset,
        WIDTH=width,
        NORM=norm.kind,
        QDTYPE=format.qdtype,
        GROUP=format.group,
        ZEROS=format.zeros,
        POW2=format.pow2,
        SCALES=0 if scales is None else scales.shape[-1],
        ROWS=setting.rows,
        HEAD=head,
        TAIL=tail,
        num_warps=setting.warps,
    )


@builtin_kernel(ops.gated_add, "modulation")
def gated_add(args: ops.GatedAddArgs[Tensor]) -> Tensor:
    total = allocate(args.x, args.x.shape)
    without_norm = ops.ModulatedNormArgs(args.x, args.branch, args.gate, NO_NORM, None, 0.0, None, NO_QUANTIZER)
    _launch(without_norm, None, None, total)
    return total


@builtin_kernel(ops.modulated_norm, "modulation")
def modulated_norm(args: ops.ModulatedNormArgs[Tensor]) -> list[Tensor]:
    results = [as_output(result) for result in ops.like_modulated(args)]
    scales = results[1] if args.quantizer.format else None
    _launch(args, results[0], scales, None if args.branch is None else results[-1])
    return results
