"""Launches the end of a post-norm block."""

from torch import Tensor

from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.launch import allocate, as_rows, contiguous, launch
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.triton.post_norm import post_norm_kernel
from tensorcast.ops.post_norm import PostNormArgs, post_norm


@builtin_kernel(post_norm, "rows")
def run_post_norm(args: PostNormArgs[Tensor]) -> Tensor:
    out = allocate(args.x, args.x.shape)
    width = out.shape[-1]
    operands = [None if tensor is None else as_rows(tensor) for tensor in (args.x, args.residual, args.other)]
    launch(
        post_norm_kernel,
        (out.numel() // width,),
        *operands,
        *map(contiguous, (args.norm.weight, args.x_weight, args.other_weight)),
        args.scale,
        out,
        *(0 if tensor is None else tensor.stride(0) for tensor in operands),
        args.norm.eps,
        args.norm.offset,
        WIDTH=width,
        ROUND_FIRST=args.norm.round_first,
        num_warps=launch_settings.POST_NORM.look_up(gpu_of(out), width).warps,
    )
    return out
