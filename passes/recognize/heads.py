"""Attention whose heads are merged into the batch for `bmm` gets its four axes back."""

from typing import Any

from torch.fx import Node

from tensorcast.graph.nodes import args_of, aten, is_last_axis, is_op, is_pointwise, same, same_shape, swaps, val
from tensorcast.graph.rewrite import emit, erase_dead, replace, substitute
from tensorcast.graph.sizes import Sizes

LIGHT = aten.reshape, aten.to.dtype


def _swaps_last_axes(node: Any) -> bool:
    return is_op(node, aten.mT) or swaps(node, -1, -2)


def _four_axes(node: Any) -> Any:
    """The [B, H, T, D] that a [B H, T, D] is a reshape of."""
    source = node.args[0] if is_op(node, aten.reshape) else None
    fits = source is not None and val(source).ndim == 4 and same_shape(val(source).shape[2:], val(node).shape[1:])
    return source if fits else None


def _batch_and_heads(node: Any) -> Any:
    while _swaps_last_axes(node) or is_op(node, aten.to.dtype):
        node = node.args[0]
    return (source := _four_axes(node)) and val(source).shape[:2]


def _unmerged(node: Any, lead: Any, before: Node, sizes: Sizes) -> Node:
    if _swaps_last_axes(node):
        return emit(before, aten.transpose.int, _unmerged(node.args[0], lead, before, sizes), -2, -1)
    if is_op(node, aten.to.dtype):
        return emit(before, aten.to.dtype, _unmerged(node.args[0], lead, before, sizes), *node.args[1:])
    if (source := _four_axes(node)) and same_shape(val(source).shape[:2], lead):
        return source
    return emit(before, aten.reshape.default, node, [sizes.build(n, before) for n in (*lead, *val(node).shape[1:])])


def _feeds_softmax(node: Node, steps: int = 8) -> bool:
    passes_on = (user for user in node.users if steps and (is_pointwise(user) or is_op(user, *LIGHT)))
    return any(is_op(user, aten.softmax) for user in node.users) or any(_feeds_softmax(x, steps - 1) for x in passes_on)


def _follows_softmax(node: Any) -> bool:
    while is_op(node, *LIGHT):
        node = node.args[0]
    return is_op(node, aten.softmax)


def _product(node: Node, lead: Any, sizes: Sizes) -> Node:
    *bias, x, y = args_of(node)
    result = emit(node, aten.matmul.default, *(_unmerged(operand, lead, node, sizes) for operand in (x, y)))
    alpha, beta = (node.kwargs.get(name, 1) for name in ("alpha", "beta"))
    if alpha != 1:
        result = emit(node, aten.mul.Tensor, result, alpha)
    if not bias or beta == 0 or is_op(bias[0], aten.zeros, aten.new_zeros):
        return result
    shared = val(bias[0]).ndim < 3 or same(val(bias[0]).shape[0], 1)
    term = bias[0] if shared else _unmerged(bias[0], lead, node, sizes)
    return emit(node, aten.add.Tensor, result, term if beta == 1 else emit(node, aten.mul.Tensor, term, beta))


def unmerge_heads(node: Any) -> Node | None:
    """One step at a time, in running order: the scores, their softmax, and the product with the values."""
    if is_op(node, aten.bmm.default, aten.baddbmm.default):
        operands = node.args[-2:] if _feeds_softmax(node) or _follows_softmax(node.args[-2]) else ()
    elif is_op(node, aten.softmax.int) and val(node).ndim == 3 and is_last_axis(node, node.args[1]):
        operands = node.args[:1]
    else:
        return None
    lead, sizes = next(filter(None, map(_batch_and_heads, operands)), None), Sizes(node.graph)
    if lead is None or not sizes.can_build(*lead, *(n for x in operands for n in val(x).shape)):
        return None
    if is_op(node, aten.softmax):
        result = emit(node, aten.softmax.int, _unmerged(node.args[0], lead, node, sizes), -1, node.args[2])
    else:
        result = _product(node, lead, sizes)
    merged = replace(node, aten.reshape.default, result, [sizes.build(n, node) for n in val(node).shape])
    for user in list(merged.users):
        if is_op(user, aten.reshape) and same_shape(val(user).shape, val(result).shape):
            substitute(user, result)
            erase_dead([user])
    return result
