"""Fuses the steps from an MoE router's logits to its top-k expert ids and weights into `route`."""

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from tensorcast.config.options import Options
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import (
    arg,
    aten,
    dtype_of,
    first_input,
    int_arg,
    ints_arg,
    is_last_axis,
    is_number,
    is_op,
    item_source,
    list_arg,
    ndim_of,
    node_arg,
    operand_of,
    same,
    same_shape,
    shape_of,
    sole_user,
)
from tensorcast.graph.rewrite import Declined, replace
from tensorcast.ops.moe import MoEArgs, moe
from tensorcast.ops.route import RouteArgs, Routing, route
from tensorcast.passes.matchers import before_upcast, other_operand, tensor_orders, with_constant
from tensorcast.passes.registry import node_rewrite

VALUES, INDICES = 0, 1  # the results of `topk` and `max`


class _Weighing(NamedTuple):
    """How the scores of the chosen experts become their weights. The last three are fields of `Routing`."""

    chosen: object
    weighing: str
    eps: float
    scale: float


class _Grouping(NamedTuple):
    """DeepSeek's grouped top-k, which first keeps the best groups of experts. These are fields of `Routing`."""

    groups: int = 1
    kept_groups: int = 1
    group_top: int = 1
    fill: float = -math.inf


def _topk_behind(node: object, result: int) -> Node | None:
    """Return the `topk` that has this result, if it takes a constant number of the largest along the last axis."""
    top = item_source(node, result, aten.topk)
    if top is None or not is_last_axis(first_input(top), arg(top, "dim")):
        return None
    return top if arg(top, "largest") and isinstance(arg(top, "k"), int) else None


def _row_sum_input(node: object, keepdim: bool) -> Node | None:
    """Return x if the node is x.sum(-1, keepdim)."""
    if not is_op(node, aten.sum.dim_IntList) or arg(node, "keepdim") != keepdim:
        return None
    dims = ints_arg(node, "dim")
    return first_input(node) if len(dims) == 1 and is_last_axis(first_input(node), dims[0]) else None


def _read_scoring(node: Node) -> tuple[Node, str]:
    """Return the input of a sigmoid or a softmax, and its name. Any other node is its own input, with "none"."""
    if is_op(node, aten.sigmoid):
        return before_upcast(first_input(node)), "sigmoid"
    if is_op(node, aten.softmax.int) and is_last_axis(node, arg(node, "dim")):
        return before_upcast(first_input(node)), "softmax"
    return node, "none"


def _read_weighing(weights: Node) -> _Weighing | None:
    weights = operand_of(weights, aten.to.dtype) or weights
    scale = 1.0
    scaled = with_constant(weights, aten.mul.Tensor)
    if scaled and dtype_of(scaled[0]).itemsize >= 4:
        weights, scale = scaled
    if not is_op(weights, aten.div.Tensor):
        return _Weighing(*_read_scoring(weights), 0.0, scale)
    chosen, divisor = arg(weights, "self"), arg(weights, "other")
    total, eps = with_constant(divisor, aten.add.Tensor) or (divisor, 0.0)
    if _row_sum_input(total, keepdim=True) is not chosen or dtype_of(chosen).itemsize < 4:
        return None
    return _Weighing(chosen, "sum", eps, scale)


def _kept_groups(hidden: Node) -> Node | None:
    """Match the mask of the experts outside the best groups, and return the `scatter` that marks those groups.

    The mask is ~zeros_like(...).scatter(-1, ids, 1).unsqueeze(-1).expand(...).reshape(...).bool().
    """
    mask = operand_of(hidden, aten.bitwise_not)
    for optional_step in aten.to, aten.reshape, aten.expand:
        mask = operand_of(mask, optional_step) or mask
    if not is_op(mask, aten.unsqueeze) or not is_last_axis(mask, arg(mask, "dim")):
        return None
    scatter = first_input(mask)
    if not is_op(scatter, aten.scatter.value) or not is_op(first_input(scatter), aten.zeros_like):
        return None
    return scatter if is_last_axis(scatter, arg(scatter, "dim")) and arg(scatter, "value") == 1 else None


def _read_group_scores(node: Node) -> tuple[Node, int] | None:
    """Match the sum of the n best scores of each group. Return the grouped scores and n."""
    top = _topk_behind(_row_sum_input(node, keepdim=False), VALUES)
    if top is not None:
        return first_input(top), int_arg(top, "k")
    maximum = item_source(node, VALUES, aten.max.dim)
    if maximum is not None and is_last_axis(first_input(maximum), arg(maximum, "dim")):
        return first_input(maximum), 1
    return None


def _read_grouping(masked: Node) -> _Grouping | None:
    """Match a `masked_fill` of the scores of all but the best groups."""
    scores = first_input(masked)
    fill = arg(masked, "value")
    scatter = _kept_groups(node_arg(masked, "mask"))
    top_groups = _topk_behind(arg(scatter, "index"), INDICES) if scatter else None
    group_scores = _read_group_scores(first_input(top_groups)) if top_groups else None
    if top_groups is None or group_scores is None or not is_number(fill):
        return None
    grouped, group_top = group_scores
    if operand_of(grouped, aten.reshape) is not scores:
        return None
    shape = shape_of(grouped)
    if len(shape) != 3 or not same(shape[0], shape_of(scores)[0]) or not same_shape(shape_of(scatter), shape[:2]):
        return None
    return _Grouping(int(shape[1]), int_arg(top_groups, "k"), group_top, float(fill))


def _may_choose_fill(scores: Node, top_k: int, grouping: _Grouping) -> bool:
    """Tell whether a masked expert could be chosen. Its weight would be the fill, where the op takes its own score."""
    _, scoring = _read_scoring(scores)
    lowest_score = -math.inf if scoring == "none" else 0
    keeps_too_few = top_k * grouping.groups > grouping.kept_groups * shape_of(scores)[1]
    return grouping.fill > lowest_score or bool(keeps_too_few)


def _read_bias(ranked: Node, scores: Node) -> Node | None:
    """Match scores + bias, with one bias for each expert."""
    bias = other_operand(ranked, aten.add.Tensor, scores)
    if is_op(bias, aten.unsqueeze) and arg(bias, "dim") == 0:
        bias = first_input(bias)
    return bias if bias is not None and same_shape(shape_of(bias), shape_of(scores)[1:]) else None


def _split_expert_scales(ids: Node, weights: Node) -> tuple[Node, Node | None]:
    """Match fp32 weights * scales[ids], which may then be rounded. Return those weights and the scales, if any."""
    for unscaled, chosen in tensor_orders(operand_of(weights, aten.to.dtype) or weights, aten.mul.Tensor):
        if not is_op(chosen, aten.index.Tensor) or list_arg(chosen, "indices") != [ids]:
            continue
        scales = before_upcast(first_input(chosen))
        is_table = ndim_of(scales) == 1 and dtype_of(scales).is_floating_point and dtype_of(scales).itemsize <= 4
        if is_table and dtype_of(unscaled) == torch.float32 and not is_op(unscaled, aten.to.dtype):
            return unscaled, scales
    return weights, None


def _read_routing(ids: Node, weights: Node) -> RouteArgs[Node] | None:
    top = _topk_behind(ids, INDICES)
    unscaled, expert_scales = _split_expert_scales(ids, weights)
    weighing = _read_weighing(unscaled)
    if top is None or weighing is None:
        return None
    top_k = int_arg(top, "k")
    ranked = first_input(top)
    grouping = None
    if is_op(ranked, aten.masked_fill.Scalar):
        grouping = _read_grouping(ranked)
        if grouping is None:
            return None
        ranked = first_input(ranked)
    chosen = weighing.chosen
    scores = ranked
    bias = None
    if is_op(chosen, aten.gather) and is_last_axis(chosen, arg(chosen, "dim")) and arg(chosen, "index") is ids:
        scores = first_input(chosen)
        bias = _read_bias(ranked, scores)
        if scores is not ranked and bias is None:
            return None
    elif _topk_behind(chosen, VALUES) is not top or (grouping and _may_choose_fill(scores, top_k, grouping)):
        return None
    logits, scoring = _read_scoring(scores)
    if dtype_of(ranked) != torch.float32 and (scoring != "none" or bias is not None or grouping):
        raise Declined("it ranks scores that are not fp32, whose ties the op would not have")
    if bias is not None and dtype_of(scores) != torch.float32:
        raise Declined("it adds a bias to scores that are not fp32")
    if expert_scales is not None and not same_shape(shape_of(expert_scales), shape_of(logits)[1:]):
        return None
    routing = Routing(
        top=top_k,
        scoring=scoring,
        bias=before_upcast(bias),
        **(grouping or _Grouping())._asdict(),
        weighing=weighing.weighing,
        eps=weighing.eps,
        scale=weighing.scale,
        expert_scales=expert_scales,
    )
    return RouteArgs(logits, routing, dtype_of(weights))


def _sharding_moves_routes(options: Options) -> bool:
    """Tell whether sharding puts collectives between a router and its experts, or renumbers the experts."""
    if not options.splits_tensors or "shard" in options.disable:
        return False
    parallel = options.parallel
    splits_like_attention = parallel.expert_tensor_parallel_size == parallel.tensor_parallel_size
    return parallel.expert_parallel_size != 1 or not splits_like_attention or options.keeps_single_rank_collectives


# A router is found from the experts that use it, so it must be fused while it still feeds them directly.
@node_rewrite("route", stage="shard", before="shard_tensors", when=_sharding_moves_routes)
@node_rewrite("route", stage="fuse", when=lambda options: not _sharding_moves_routes(options))
def fuse_routing(node: Node) -> Node | None:
    """Turn the computation of the ids and the weights of a `moe` into `route`."""
    if not is_op(node, moe):
        return None
    experts = MoEArgs[Node].of(node)
    is_observed = "pinned" in meta_of(experts.ids) or "pinned" in meta_of(experts.weights)
    args = None if is_observed else _read_routing(experts.ids, experts.weights)
    if args is None:
        raise Declined("the route op does not support its router, so that runs as it is written")
    return replace([experts.weights, experts.ids], route, *args.flat())


# The norm before the scaling can then be fused into the router's linear.
@node_rewrite("route_scale", stage="fuse", after="route", before="linear_merge")
def move_scale_into_route(node: Node) -> Node | None:
    """Turn route(linear(x * number)) into a `route` that scales linear(x), which saves the product's kernel."""
    logits = first_input(node) if is_op(node, route) else None
    if not is_op(logits, aten.linear) or not sole_user(logits) or arg(logits, "bias") is not None:
        return None
    scaled = with_constant(first_input(logits), aten.mul.Tensor)
    if scaled is None or dtype_of(scaled[0]) != dtype_of(logits) or dtype_of(logits) == torch.float16:
        return None  # in fp16, logits without their scale could overflow
    x, scale = scaled
    args = RouteArgs[Node].of(node)
    routing = args.routing._replace(logit_scale=args.routing.logit_scale * scale)
    unscaled = replace(logits, aten.linear.default, x, arg(logits, "weight"))
    node.args = args.replace(logits=unscaled, routing=routing).flat()
    return node
