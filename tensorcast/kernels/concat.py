"""Launches the ops that compute the parts of a concatenation in place."""

from torch import Tensor

from tensorcast.config.formats import parse_format
from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.integers import cdiv, next_power_of_2
from tensorcast.kernels.launch import as_output, as_rows, contiguous, last_contiguous, launch
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.rows import split_width
from tensorcast.kernels.triton.concat import activation_quantize_kernel, heads_kernel
from tensorcast.ops import concat as ops

NARROWEST_TUNED_ROW = 128  # a program takes more of any narrower heads, so that each thread still loads 16 bytes


def _launch_stream(args: ops.JointHeadsArgs[Tensor], x: Tensor, steps: ops.HeadSteps[Tensor], out: Tensor) -> None:
    batch, tokens, heads, size = x.shape
    x = last_contiguous(x)
    cos, sin = steps.cos, steps.sin
    rotary = 0
    table_strides: tuple[int, ...] = (0, 0, 0)
    if cos is not None and sin is not None:
        if cos.stride() != sin.stride() or cos.stride(-1) != 1:
            cos, sin = cos.contiguous(), sin.contiguous()
        rotary = cos.shape[-1]
        table_strides = cos.expand(batch, tokens, heads, rotary).stride()[:3]
    rows = batch * tokens * heads
    setting = launch_settings.rows(rows, size, gpu_of(x))
    block_rows = setting.rows * max(NARROWEST_TUNED_ROW // next_power_of_2(size), 1)
    launch(
        heads_kernel,
        (cdiv(rows, block_rows),),
        x,
        contiguous(steps.weight),
        contiguous(steps.bias),
        cos,
        sin,
        out,
        *x.stride()[:3],
        *table_strides,
        out.stride(0),
        rows,
        tokens,
        args.eps,
        args.offset,
        HEADS=heads,
        D=size,
        ROTARY=rotary,
        INTERLEAVED=args.interleaved,
        NORM=args.kind,
        ROUND_FIRST=args.round_first,
        ROWS=block_rows,
        num_warps=setting.warps,
    )


@builtin_kernel(ops.joint_heads, "heads")
def joint_heads(args: ops.JointHeadsArgs[Tensor]) -> Tensor:
    """Launch once for each stream."""
    out = as_output(ops.like_joint_heads(args))
    parts = out.split([x.shape[1] for x, _ in args.streams], 1)
    for (x, steps), part in zip(args.streams, parts, strict=True):
        _launch_stream(args, x, steps, part)
    return out


@builtin_kernel(ops.activation_quantize, "rows")
def activation_quantize(args: ops.ActivationQuantizeArgs[Tensor]) -> tuple[Tensor, Tensor]:
    codes, scales = map(as_output, ops.like_activation_quantize(args))
    format = parse_format(args.quantizer.format)
    a = as_rows(args.x)
    b = None if args.other is None else as_rows(args.other)
    rows, a_width = a.shape
    a_head, a_tail = split_width(a_width, format.group)
    b_head, b_tail = (0, 0) if b is None else split_width(b.shape[1], format.group)
    setting = launch_settings.rows(rows, codes.shape[-1], gpu_of(a))
    launch(
        activation_quantize_kernel,
        (cdiv(rows, setting.rows),),
        a,
        b,
        codes,
        scales,
        args.quantizer.scale,
        args.quantizer.zero,
        rows,
        a.stride(0),
        0 if b is None else b.stride(0),
        A_WIDTH=a_width,
        B_WIDTH=codes.shape[-1] - a_width,
        A_ACT=args.activation,
        B_ACT=args.other_activation,
        A_HEAD=a_head,
        A_TAIL=a_tail,
        B_HEAD=b_head,
        B_TAIL=b_tail,
        QDTYPE=format.qdtype,
        GROUP=format.group,
        POW2=format.pow2,
        SCALES=scales.shape[-1],
        ROWS=setting.rows,
        num_warps=setting.warps,
    )
    return codes, scales
