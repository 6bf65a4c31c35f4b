"""Attention, as SDPA or written out. Keys and values that were repeated for grouped heads are read unrepeated."""

import math
from typing import Any

from torch.fx import Node

from tensorcast.graph.nodes import (
    args_of,
    aten,
    both_orders,
    is_last_axis,
    is_number,
    is_op,
    is_tensor,
    named_args,
    same,
    same_shape,
    val,
)
from tensorcast.graph.rewrite import Declined, emit, replace
from tensorcast.ops.attention import attention


def _unrepeated(node: Any) -> Node:
    """The heads [B, H, S, D] behind a value that repeats each of them in turn."""
    if is_op(node, aten.repeat_interleave.self_int) and node.args[2] in (1, -3):
        return node.args[0]
    expanded = node.args[0] if is_op(node, aten.reshape) else node
    if not is_op(expanded, aten.expand):
        return node
    source = expanded.args[0]
    if expanded is not node:
        if not is_op(source, aten.unsqueeze) or source.args[1] not in (2, -3):
            return node
        source = source.args[0]
        wide = val(expanded).shape
        if len(wide) != 5 or not same_shape(val(source).shape, (*wide[:2], *wide[3:])):
            return node
    elif val(source).ndim != 4 or not same(val(source).shape[1], 1):
        return node
    have, want = val(source).shape, val(node).shape
    return source if same_shape((have[0], *have[2:]), (want[0], *want[2:])) else node


def _build(node: Node, q: Node, k: Node, v: Node, mask: Any, scale: Any, causal: bool, softcap: float) -> Node:
    if any(val(t).ndim != 4 or not same(val(t).shape[0], val(q).shape[0]) for t in (q, k, v)):
        raise Declined("its operands are not [batch, heads, tokens, size] with one batch")
    if isinstance(scale, Node) or isinstance(causal, Node) or (causal and mask is not None):
        raise Declined("its scale is computed, or it is causal and also masked")
    if same(val(_unrepeated(k)).shape[1], val(_unrepeated(v)).shape[1]):
        k, v = _unrepeated(k), _unrepeated(v)
    if not same(val(k).shape[1], val(v).shape[1]) or val(q).shape[1] % val(k).shape[1]:
        raise Declined("its key and value heads do not divide its query heads")
    if mask is not None:
        if not val(mask).ndim or not same(val(mask).shape[-1], val(k).shape[2]):
            raise Declined("its mask does not have an entry for each key")
        while val(mask).ndim < 4:
            mask = emit(node, aten.unsqueeze.default, mask, 0)
    scale = int(val(q).shape[-1]) ** -0.5 if scale is None else float(scale)
    return replace(node, attention, q, k, v, mask, None, scale, causal, softcap, None, None)


def _scaled(node: Any, chain: list[Node]) -> tuple[Any, float]:
    """Peel constant factors and casts."""
    factor = 1.0
    while is_op(node, aten.to.dtype) or (is_op(node, aten.mul.Tensor, aten.div.Tensor) and is_number(node.args[1])):
        if is_op(node, aten.to.dtype):
            if not val(node).is_floating_point() or val(node).itemsize < 2:
                break
        elif not node.args[1]:
            break
        else:
            factor = factor * node.args[1] if is_op(node, aten.mul) else factor / node.args[1]
        chain.append(node)
        node = node.args[0]
    return node, factor


def _scores(node: Any, chain: list[Node]) -> tuple[Node, Node, float, float] | None:
    """For cap tanh(q k^T scale / cap), or without the cap: q, k, scale and cap."""
    node, scale = _scaled(node, chain)
    softcap = 0.0
    if is_op(node, aten.tanh) and scale > 0:
        chain.append(node)
        softcap, (node, inner) = scale, _scaled(node.args[0], chain)
        scale = softcap * inner
    if not is_op(node, aten.matmul) or not is_op(keys := node.args[1], aten.transpose, aten.mT):
        return None
    if is_op(keys, aten.transpose) and {dim % val(keys).ndim - val(keys).ndim for dim in keys.args[1:]} != {-1, -2}:
        return None
    chain.append(node)
    return node.args[0], keys.args[0], scale, softcap


def _written_out(node: Node) -> Node | None:
    weights, v = args_of(node)
    outer: list[Node] = []
    softmax, factor = _scaled(weights, outer)
    if factor != 1 or not is_op(softmax, aten.softmax.int) or not is_last_axis(softmax, softmax.args[1]):
        return None
    outer.append(softmax)
    masked = softmax.args[0]
    while is_op(masked, aten.to.dtype) and val(masked).itemsize >= 4:
        outer.append(masked)
        masked = masked.args[0]
    readings = [(masked, None)]
    if is_op(masked, aten.add.Tensor):
        readings = [(scores, mask) for scores, mask in both_orders(masked) if is_tensor(mask)]
    elif is_op(masked, aten.masked_fill.Scalar) and masked.args[2] == -math.inf:
        readings = [masked.args[:2]]
    for scores, mask in readings:
        chain = [*outer, masked]
        if (found := _scores(scores, chain)) is None:
            continue
        q, k, scale, softcap = found
        if any(len(link.users) > 1 for link in chain):
            raise Declined("its scores or weights are also used elsewhere")
        if not same_shape(val(masked).shape, val(scores).shape) or len({val(t).dtype for t in (q, k, v)}) > 1:
            raise Declined("its mask broadcasts the scores, or its operands differ in type")
        if is_op(masked, aten.masked_fill):
            mask = emit(node, aten.logical_not.default, mask)
        elif mask is not None and val(mask).dtype != val(q).dtype:
            raise Declined("its mask and its operands differ in type")
        return _build(node, q, k, v, mask, scale, False, softcap)
    raise Declined("a softmax feeds a matrix product, but not from scaled, capped and masked q k^T")


def recognize_attention(node: Node) -> Node | None:
    if is_op(node, aten.matmul.default):
        return _written_out(node)
    if not is_op(node, aten.scaled_dot_product_attention.default):
        return None
    q, k, v, mask, dropout, causal = args_of(node)
    if dropout:
        raise Declined("it has dropout; call model.eval()")
    return _build(node, q, k, v, mask, named_args(node).get("scale"), causal, 0.0)
