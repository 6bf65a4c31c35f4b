"""Recognizes the parts of sparse attention: an indexer's scores, and the mask of the keys that top-k selects."""

import math

import torch
from torch.fx import Node

from tensorcast.graph.nodes import (
    Size,
    arg,
    aten,
    dtype_of,
    expression,
    fake_value,
    first_input,
    is_last_axis,
    is_op,
    item_source,
    ndim_of,
    node_arg,
    operand_of,
    same,
    same_shape,
    shape_of,
)
from tensorcast.graph.rewrite import Declined, emit, replace
from tensorcast.graph.sizes import Sizes
from tensorcast.ops.paged import paged_mask
from tensorcast.ops.sparse import IndexScoresArgs, index_scores, selection_mask, top_keys
from tensorcast.passes.mask_sources import NEGATIONS
from tensorcast.passes.matchers import (
    before_upcast,
    both_orders,
    is_tensor_node,
    swaps_last_axes,
    with_constant,
)
from tensorcast.passes.registry import node_rewrite

CONJUNCTIONS = aten.__and__, aten.bitwise_and, aten.logical_and


def _before_new_axis(node: object, axis: int) -> Node | None:
    """Return x if the node is x.unsqueeze(axis)."""
    if not is_op(node, aten.unsqueeze) or arg(node, "dim") not in (axis, axis - ndim_of(node)):
        return None
    return first_input(node)


def _rectified_product(node: Node) -> tuple[Node, float] | None:
    """Match relu(product * scale), or relu(product) * scale with a positive scale."""
    rectified, outer = with_constant(node, aten.mul.Tensor) or (node, 1.0)
    scaled = operand_of(rectified, aten.relu)
    if scaled is None or outer <= 0:
        return None
    product, inner = with_constant(scaled, aten.mul.Tensor) or (scaled, 1.0)
    return (product, inner * outer) if is_op(product, aten.matmul) else None


def _shared_keys(transposed: Node) -> Node | None:
    """Match k.mT.unsqueeze(1), the keys [B, S, D] that all tokens and heads share."""
    keys = before_upcast(_before_new_axis(before_upcast(transposed), 1))
    return before_upcast(first_input(keys)) if swaps_last_axes(keys) and ndim_of(keys) == 3 else None


@node_rewrite("index_scores", stage="recognize", after="rope")
def recognize_index_scores(node: Node) -> Node | None:
    """Turn a weighted sum over heads of relu(q k^T), which is written as two matmuls, into `index_scores`."""
    summed = operand_of(node, aten.reshape)
    if not is_op(summed, aten.matmul) or ndim_of(summed) != 4 or dtype_of(summed) != torch.float32:
        return None
    weights = _before_new_axis(first_input(summed), 2)
    rectified = _rectified_product(node_arg(summed, "other"))
    if weights is None or rectified is None:
        return None
    product, scale = rectified
    q, k = before_upcast(first_input(product)), _shared_keys(node_arg(product, "other"))
    if k is None or ndim_of(q) != 4 or not same_shape(shape_of(node), (*shape_of(q)[:2], shape_of(k)[1])):
        return None
    shares_batch = same_shape(shape_of(weights), shape_of(q)[:3]) and same(shape_of(k)[0], shape_of(q)[0])
    if not shares_batch or dtype_of(q) != dtype_of(k):
        raise Declined("its queries, keys and weights differ in their batch or type")
    return replace(node, index_scores, *IndexScoresArgs(q, k, weights, scale).flat())


def _scattered_indices(scatter: object, value: bool, *fills: object) -> Node | None:
    """Match a scatter of a truth value along the last axis of a new tensor [B, T, S], and return its indices."""
    if not is_op(scatter, aten.scatter.value, aten.scatter_.value) or not is_op(first_input(scatter), *fills):
        return None
    indices = node_arg(scatter, "index")
    is_mask = dtype_of(scatter) == torch.bool and ndim_of(scatter) == 3 and bool(arg(scatter, "value")) == value
    covers_rows = same_shape(shape_of(indices)[:-1], shape_of(scatter)[:-1])
    return indices if is_mask and covers_rows and is_last_axis(scatter, arg(scatter, "dim")) else None


def _before_integer_casts(indices: Node) -> Node:
    while is_op(indices, aten.to.dtype) and dtype_of(first_input(indices)) in (torch.int32, torch.int64):
        indices = first_input(indices)
    return indices


def _is_same_mask(a: Node, b: Node) -> bool:
    return a is b or (is_op(a, paged_mask) and is_op(b, paged_mask) and a.args == b.args)


def _constant_count(count: Size, keys: Size) -> int | None:
    """Return the number in a count that is a number, or the smaller of a number and the keys."""
    expr = expression(count)
    if expr.is_Integer:
        return int(expr)
    numbers = [int(operand) for operand in expr.args if operand.is_Integer]
    return next((number for number in numbers if expression(torch.sym_min(number, keys)) == expr), None)


def _top_keys_under(mask: Node, indices: Node) -> tuple[Node, int] | None:
    """Match the indices of topk(scores.masked_fill(~mask[:, 0], -inf)), and return the scores and the count."""
    top = item_source(_before_integer_casts(indices), 1, aten.topk)
    masked = first_input(top) if top else None
    if top is None or not is_op(masked, aten.masked_fill.Scalar) or arg(masked, "value") != -math.inf:
        return None
    rows = operand_of(arg(masked, "mask"), *NEGATIONS)
    if not is_op(rows, aten.select) or arg(rows, "dim") != 1 or not _is_same_mask(first_input(rows), mask):
        return None
    scores = first_input(masked)
    fits = same_shape(shape_of(scores), shape_of(masked)) and same(shape_of(mask)[1], 1)
    number = _constant_count(shape_of(indices)[-1], shape_of(scores)[-1])
    is_top = arg(top, "largest") and is_last_axis(masked, arg(top, "dim"))
    return (scores, number) if fits and is_top and number else None


def _recognize_masked_top_k(node: Node) -> Node | None:
    """Match mask & ~ones.scatter(-1, topk(masked scores), False)."""
    for mask, shown in both_orders(node, node.target):
        hidden = _before_new_axis(operand_of(shown, *NEGATIONS), 1)
        indices = _scattered_indices(hidden, False, aten.ones, aten.new_ones)
        if indices is None or not is_tensor_node(mask) or ndim_of(mask) != 4:
            continue
        found = _top_keys_under(mask, indices)
        sizes = Sizes(node.graph)
        keys = shape_of(node)[-1]
        if found is None or not same(shape_of(found[0])[-1], keys) or not sizes.can_build(keys):
            continue
        scores, count = found
        selected = emit(node, top_keys, scores, mask, count)
        rows = emit(node, selection_mask, selected, *sizes.build_shape([keys], node))
        return replace(node, aten.unsqueeze.default, rows, 1)
    return None


def _unguarded_indices(columns: Node, keys: object) -> Node | None:
    """Match where((indices >= 0) & (indices < keys), indices, keys), and return the indices."""
    guarded = _before_integer_casts(columns)
    if not is_op(guarded, aten.where) or not is_op(arg(guarded, "condition"), *CONJUNCTIONS):
        return None
    indices, condition = arg(guarded, "self"), node_arg(guarded, "condition")
    for lower, upper in both_orders(condition, condition.target):
        if not (is_op(lower, aten.ge.Scalar) and is_op(upper, aten.lt.Scalar)):
            continue
        bounds = arg(upper, "other"), arg(guarded, "other")
        is_guard = first_input(lower) is indices is first_input(upper) and arg(lower, "other") == 0
        if is_guard and all(same(fake_value(bound), keys) for bound in bounds):
            return first_input(lower)
    return None


def _recognize_scatter_with_spare_column(node: Node) -> Node | None:
    """Match zeros.scatter_(-1, indices, True)[..., :keys], in which indices out of range go to a last, spare column."""
    zeros = first_input(node)
    others = [user for user in zeros.users if user is not node]
    if len(others) != 1 or others[0] > node or first_input(others[0]) is not zeros:
        return None
    (scatter,) = others
    columns = _scattered_indices(scatter, True, aten.zeros, aten.new_zeros)
    keys = shape_of(node)[-1]
    is_prefix = is_last_axis(zeros, arg(node, "dim")) and arg(node, "start") in (None, 0) and arg(node, "step") == 1
    if columns is None or not is_op(scatter, aten.scatter_) or scatter.users or not is_prefix:
        return None
    indices = _unguarded_indices(columns, keys)
    sizes = Sizes(node.graph)
    if indices is None or not sizes.can_build(keys):
        return None
    return replace(node, selection_mask, indices, *sizes.build_shape([keys], node), writes=[scatter])


@node_rewrite("selection_mask", stage="recognize")
def recognize_selection_mask(node: Node) -> Node | None:
    """Turn a mask that is scattered from each token's key indices into `selection_mask`."""
    if is_op(node, *CONJUNCTIONS):
        return _recognize_masked_top_k(node)
    if is_op(node, aten.slice) and is_op(first_input(node), aten.zeros, aten.new_zeros):
        return _recognize_scatter_with_spare_column(node)
    return None
