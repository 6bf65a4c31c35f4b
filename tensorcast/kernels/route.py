"""Launches top-k routing for a mixture of experts."""

import torch
from torch import Tensor

from tensorcast.kernels.launch import allocate, contiguous, last_contiguous, launch
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.triton.route import route_kernel
from tensorcast.ops.route import RouteArgs, route


@builtin_kernel(route, "route")
def route_tokens(args: RouteArgs[Tensor]) -> tuple[Tensor, Tensor]:
    logits = last_contiguous(args.logits)
    routing = args.routing
    tokens, experts = logits.shape
    weights = allocate(logits, (tokens, routing.top), args.dtype)
    ids = allocate(logits, (tokens, routing.top), torch.int64)
    launch(
        route_kernel,
        (tokens,),
        logits,
        contiguous(routing.bias),
        contiguous(routing.expert_scales),
        weights,
        ids,
        logits.stride(0),
        routing.fill,
        routing.eps,
        routing.scale,
        routing.logit_scale,
        TOP=routing.top,
        SCORING=routing.scoring,
        GROUPS=routing.groups,
        GROUP_SIZE=experts // routing.groups,
        KEPT_GROUPS=routing.kept_groups,
        GROUP_TOP=routing.group_top,
        WEIGHING=routing.weighing,
        num_warps=1 if experts <= 512 else 4,
    )
    return weights, ids
