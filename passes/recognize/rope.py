"""Rotary embeddings: by halves or by neighbours, over all of a head or its first channels."""

from typing import Any

from torch.fx import Node

from tensorcast.graph.nodes import (
    alike,
    args_of,
    aten,
    both_orders,
    is_last_axis,
    is_op,
    is_tensor,
    last_axis_slice,
    same,
    same_shape,
    sole_user,
    val,
)
from tensorcast.graph.rewrite import Declined, emit, replace
from tensorcast.ops.rope import rope


def _joined(node: Any, op: Any) -> Any:
    """The two operands of a cat or stack along the last axis."""
    return node.args[0] if is_op(node, op) and len(node.args[0]) == 2 and is_last_axis(node, node.args[1]) else None


def _pairs_of(first: Any, second: Any, interleaved: bool) -> Node | None:
    """x, if these are the first and second members of its pairs of channels."""
    if not (is_op(first, aten.slice) and is_op(second, aten.slice) and first.args[0] is second.args[0]):
        return None
    found = last_axis_slice(first), last_axis_slice(second)
    if found[0] is None or found[1] is None:
        return None
    x = found[0][0]
    half, odd = divmod(int(val(x).shape[-1]), 2)
    wanted = ((x, 0, half, 2), (x, 1, half, 2)) if interleaved else ((x, 0, half, 1), (x, half, half, 1))
    return x if found == wanted and not odd else None


def _partner(node: Any) -> tuple[Node, bool] | None:
    """For (-second, first) of each pair: x, and whether its pairs are neighbours."""
    interleaved = is_op(node, aten.reshape)
    parts = _joined(node.args[0], aten.stack) if interleaved else _joined(node, aten.cat)
    if parts is None or not is_op(parts[0], aten.neg):
        return None
    x = _pairs_of(parts[1], parts[0].args[0], interleaved)
    return (x, interleaved) if x is not None and alike(x, node) else None


def _products(node: Any) -> list[tuple[Any, Any]]:
    return both_orders(node) if is_op(node, aten.mul.Tensor) else []


def _other_factor(product: Any, factor: Node) -> Any:
    return next((other for own, other in _products(product) if own is factor), None)


def _as_sum(node: Node) -> tuple[Any, ...] | None:
    """x cos + partner(x) sin."""
    for straight, crossed in both_orders(node) if is_op(node, aten.add.Tensor) else []:
        for turned, sin in _products(crossed):
            if (found := _partner(turned)) and (cos := _other_factor(straight, found[0])) is not None:
                return found[0], cos, sin, found[1], 1
    return None


def _as_halves(node: Node) -> tuple[Any, ...] | None:
    """(a cos - b sin, b cos + a sin), for the halves a and b."""
    parts = _joined(node, aten.cat)
    if not parts or not is_op(parts[0], aten.sub.Tensor) or not is_op(parts[1], aten.add.Tensor) or parts[0].kwargs:
        return None
    for a, cos in _products(parts[0].args[0]):
        for b, sin in _products(parts[0].args[1]):
            if (x := _pairs_of(a, b, False)) is not None:
                for straight, crossed in both_orders(parts[1]):
                    if _other_factor(straight, b) is cos and _other_factor(crossed, a) is sin:
                        return x, cos, sin, False, 2
    return None


def _absorb_kept_channels(node: Node) -> Node:
    part, *rest = args_of(node)
    user = sole_user(node)
    parts = _joined(user, aten.cat)
    if parts and parts[0] is node and (turned := last_axis_slice(part)):
        x, rotary, width = turned[0], rest[2], val(turned[0]).shape[-1]
        if turned == (x, 0, rotary, 1) and last_axis_slice(parts[1]) == (x, rotary, width - rotary, 1):
            return replace(user, rope, x, *rest)
    return node


def recognize_rope(node: Node) -> Node | None:
    found = _as_sum(node) or _as_halves(node)
    if found is None:
        return None
    x, cos, sin, interleaved, repeats = found
    tables = is_tensor(cos) and alike(cos, sin) and val(cos).ndim and val(cos).dtype == val(node).dtype
    if not tables or not same(val(cos).shape[-1] * repeats, val(x).shape[-1]):
        raise Declined("its cosines and sines are not two tables of the result's type and width")
    if not same_shape(val(node).shape, val(x).shape):
        raise Declined("its tables broadcast the input to a larger shape")
    if val(x).dtype != val(node).dtype:
        x = emit(node, aten.to.dtype, x, val(node).dtype)
    return _absorb_kept_channels(replace(node, rope, x, cos, sin, int(val(x).shape[-1]), interleaved))
