"""Top-k routing: from a router's logits to each token's experts and their weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from tensorcast.ops.arguments import OpArgs, T
from tensorcast.ops.common import widen
from tensorcast.ops.registry import define

CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
}


class Routing(NamedTuple, Generic[T]):
    """How experts are chosen and weighted. With several groups, this is DeepSeek's grouped top-k."""

    top: int  # how many experts a token gets
    scoring: str = "none"  # the function from logits to scores
    bias: T | None = None  # added to the scores for the choice, but not for the weights
    groups: int = 1
    kept_groups: int = 1
    group_top: int = 1  # a group is ranked by the sum of this many of its best scores
    fill: float = -torch.inf  # the score of the experts in the other groups
    weighing: str = "none"  # the function from the chosen scores to weights, or "sum" to divide by their sum plus eps
    eps: float = 0.0
    scale: float = 1.0
    expert_scales: T | None = None  # [experts]: each multiplies its expert's weights
    logit_scale: float = 1.0


@dataclass(slots=True)
class RouteArgs(OpArgs, Generic[T]):
    """The arguments of `route`."""

    logits: T
    routing: Routing[T]
    dtype: torch.dtype  # of the weights


def _like_routes(args: RouteArgs[Tensor]) -> tuple[Tensor, Tensor]:
    shape = args.logits.shape[0], args.routing.top
    return args.logits.new_empty(shape, dtype=args.dtype), args.logits.new_empty(shape, dtype=torch.int64)


@define(_like_routes)
def route(args: RouteArgs[Tensor]) -> tuple[Tensor, Tensor]:
    """Return weights and expert ids [tokens, top], best first. It computes in fp32, and breaks ties as `topk` does."""
    routing = args.routing
    scores = CURVES[routing.scoring](widen(args.logits) * routing.logit_scale)
    ranked = scores if routing.bias is None else scores + routing.bias
    if routing.groups > 1:
        grouped = ranked.unflatten(1, (routing.groups, -1))
        group_scores = grouped.topk(routing.group_top).values.sum(-1)
        best_groups = group_scores.topk(routing.kept_groups).indices
        is_kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, best_groups, True)
        ranked = torch.where(is_kept[..., None], grouped, routing.fill).flatten(1)
    ids = ranked.topk(routing.top).indices
    chosen = scores.gather(1, ids)
    if routing.weighing == "sum":
        weights = chosen / (chosen.sum(-1, keepdim=True) + routing.eps)
    else:
        weights = CURVES[routing.weighing](chosen)
    weights = weights * routing.scale
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[ids]
    return weights.to(args.dtype).contiguous(), ids.contiguous()
