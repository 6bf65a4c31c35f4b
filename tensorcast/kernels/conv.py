"""Launches the short causal convolution of recurrent layers."""

from collections.abc import Sequence

from torch import Tensor

from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.integers import cdiv
from tensorcast.kernels.launch import allocate, as_rows, contiguous, launch
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.sequences import SequenceGroup, batch_of, step_of
from tensorcast.kernels.triton.conv import causal_conv_kernel
from tensorcast.ops.recurrent_conv import ConvArgs, ConvInputs, PagedConvArgs, causal_conv, paged_causal_conv


def _convolve(inputs: ConvInputs[Tensor], state: Tensor | None, groups: Sequence[SequenceGroup]) -> Tensor:
    out = allocate(inputs.x, inputs.x.shape)
    if out.numel() == 0:
        return out
    x = as_rows(inputs.x)
    channels, width = inputs.weight.shape
    for group in groups:
        length, sequences = (1, len(x)) if group.kind == "runs" else (group.tokens, group.sequences)
        tile = launch_settings.conv(length, sequences, channels, width, gpu_of(x))
        launch(
            causal_conv_kernel,
            (group.chunks(tile.rows) * cdiv(channels, tile.block),),
            x,
            inputs.weight.contiguous(),
            contiguous(inputs.bias),
            out,
            state if width > 1 else None,
            *group.arguments,
            x.stride(0),
            CHANNELS=channels,
            WIDTH=width,
            ACT=inputs.activation,
            ROWS=tile.rows,
            BLOCK=tile.block,
            num_warps=tile.warps,
            **group.constants,
        )
    return out


@builtin_kernel(causal_conv, "conv")
def conv(args: ConvArgs[Tensor]) -> Tensor:
    x = args.inputs.x
    initial = None if args.initial is None else args.initial.to(x.dtype).contiguous()
    return _convolve(args.inputs, initial, batch_of(x))


@builtin_kernel(paged_causal_conv, "conv")
def paged_conv(args: PagedConvArgs[Tensor]) -> Tensor:
    return _convolve(args.inputs, args.state, step_of(args.inputs.x, args.sequences, args.state.shape[0]))
