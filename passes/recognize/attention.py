"""Attention, as SDPA or written out. Keys and values that were repeated for grouped heads are read unrepeated."""

import operator
from typing import Any

import torch
from torch.fx import Node

from tensorcast.graph.nodes import (
    args_of,
    aten,
    is_last_axis,
    is_number,
    is_op,
    is_tensor,
    named_args,
    op_name,
    same,
    same_shape,
    swaps,
    symbols_in,
    val,
)
from tensorcast.graph.rewrite import Declined, emit, replace, substitute
from tensorcast.ops.attention import attention
from tensorcast.passes.recognize.einsums import arranged, subscripts
from tensorcast.passes.recognize.masks import joint_mask, readings
from tensorcast.passes.recognize.sinks import sinks_as_factor, without_sinks

SYMBOLIC = torch.SymInt, torch.SymFloat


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


def _fixed_scale(scale: Any, q: Node) -> float:
    """A scale that follows from the head size specializes the graph on that size."""
    size = val(q).shape[-1]
    if scale is None:
        return int(size) ** -0.5
    if is_tensor(scale) or (isinstance(scale, SYMBOLIC) and scale.node.expr.free_symbols - set(symbols_in(size))):
        raise Declined("its scale is computed from something other than the head size")
    if isinstance(scale, SYMBOLIC):
        int(size)
    return float(scale)


def _build(
    node: Node, q: Node, k: Node, v: Node, mask: Any, scale: Any, causal: bool, softcap: float, sinks: Any = None
) -> Node:
    if any(val(t).ndim != 4 or not same(val(t).shape[0], val(q).shape[0]) for t in (q, k, v)):
        raise Declined("its operands are not [batch, heads, tokens, size] with one batch")
    if isinstance(causal, Node) or (causal and mask is not None):
        raise Declined("whether it is causal is computed, or it is causal and also masked")
    if same(val(k).shape[2], 0):
        raise Declined("it has no keys")
    if same(val(_unrepeated(k)).shape[1], val(_unrepeated(v)).shape[1]):
        k, v = _unrepeated(k), _unrepeated(v)
    if not same(val(k).shape[1], val(v).shape[1]) or val(q).shape[1] % val(k).shape[1]:
        raise Declined("its key and value heads do not divide its query heads")
    if mask is not None:
        if not val(mask).ndim or not same(val(mask).shape[-1], val(k).shape[2]):
            raise Declined("its mask does not have an entry for each key")
        while val(mask).ndim < 4:
            mask = emit(node, aten.unsqueeze.default, mask, 0)
    scale = _fixed_scale(val(scale), q)
    return replace(node, attention, q, k, v, mask, None, scale, causal, softcap, None, None, sinks)


def _scaled(node: Any, chain: list[Node]) -> tuple[Any, Any]:
    """Peel casts, and factors that are constants or follow from sizes."""
    factor: Any = 1.0
    while is_op(node, aten.to.dtype, aten.mul.Tensor, aten.div.Tensor):
        by = val(node.args[1])
        if is_op(node, aten.to.dtype):
            if not val(node).is_floating_point() or val(node).itemsize < 2:
                break
        elif isinstance(by, SYMBOLIC) or (is_number(by) and by):
            factor = factor * by if is_op(node, aten.mul) else factor / by
        else:
            break
        chain.append(node)
        node = node.args[0]
    return node, factor


def _queries_and_keys(node: Any) -> tuple[Node, Node] | None:
    for q, q_axes, k, k_axes, out in subscripts(node):
        (size,) = set(q_axes) - set(out)
        queries, keys = out[:3] + size, out[:2] + out[3] + size
        if set(q_axes) == set(queries) and set(k_axes) == set(keys):
            return arranged(q, q_axes, queries, node), arranged(k, k_axes, keys, node)
    if not is_op(node, aten.matmul) or val(turned := node.args[1]).ndim < 2:
        return None
    given = swaps(turned, -1, -2) or is_op(turned, aten.mT)
    return node.args[0], turned.args[0] if given else emit(node, aten.transpose.int, turned, -2, -1)


def _scores(node: Any, chain: list[Node]) -> tuple[Node, Node, Any, float] | None:
    """For cap tanh(q k^T scale / cap), or without the cap: q, k, scale and cap."""
    node, scale = _scaled(node, chain)
    softcap = 0.0
    if is_op(node, aten.tanh) and is_number(scale) and scale > 0:
        chain.append(node)
        softcap, (node, inner) = scale, _scaled(node.args[0], chain)
        scale = softcap * inner
    chain.append(node)
    return (*found, scale, softcap) if (found := _queries_and_keys(node)) else None


def _unshifted(scores: Any, chain: list[Node]) -> Any:
    """Subtracting a row's maximum changes no softmax."""
    peak: Any = scores.args[1] if is_op(scores, aten.sub.Tensor) and not scores.kwargs else None
    steps = [peak, peak.args[0]] if is_op(peak, operator.getitem) and peak.args[1] == 0 else [peak]
    if not is_op(top := steps[-1], aten.max.dim, aten.amax) or top.args[0] is not scores.args[0] or not top.args[2]:
        return scores
    dims = top.args[1] if is_op(top, aten.amax) else [top.args[1]]
    if len(dims) != 1 or not is_last_axis(scores, dims[0]):
        return scores
    chain += [scores, *steps]
    return scores.args[0]


def _written_out(node: Node) -> Node | None:
    weights, v = args_of(node)
    outer: list[Node] = []
    softmax, factor = _scaled(weights, outer)
    drops_last = is_op(softmax, aten.slice) and is_last_axis(softmax, softmax.args[1]) and softmax.args[3:] == (-1, 1)
    if drops_last := drops_last and not softmax.args[2]:
        outer.append(softmax)
        softmax = softmax.args[0]
    if not is_op(softmax, aten.softmax.int) or not is_last_axis(softmax, softmax.args[1]):
        return None
    if not is_number(factor) or factor != 1:
        raise Declined("its weights are scaled after the softmax")
    outer.append(softmax)
    masked = softmax.args[0]
    while is_op(masked, aten.to.dtype) and val(masked).itemsize >= 4:
        outer.append(masked)
        masked = masked.args[0]
    masked, sinks = _unshifted(masked, outer), None
    if drops_last:
        masked, sinks = without_sinks(masked, outer)
    elif rescaled := sinks_as_factor(node, masked, outer):
        node, sinks = rescaled
    for scores, steps in readings(masked):
        chain = [*outer, *(step.node for step in steps)]
        if (found := _scores(scores, chain)) is None:
            continue
        q, k, scale, softcap = found
        if any(user not in chain and user is not node for link in chain for user in link.users):
            raise Declined("its scores or weights are also used elsewhere")
        if not same_shape(val(masked).shape, val(scores).shape) or len({val(t).dtype for t in (q, k, v)}) > 1:
            raise Declined("its mask broadcasts the scores, or its operands differ in type")
        return _build(node, q, k, v, joint_mask(steps, val(q).dtype, node), scale, False, softcap, sinks)
    raise Declined(_why_no_scores(masked))


def _why_no_scores(masked: Node) -> str:
    ends = [_scaled(scores, [])[0] for scores, _ in readings(masked)]
    if sum(is_op(end, aten.matmul, aten.bmm, aten.einsum) for end in ends) > 1:
        return "its scores are a sum of several products, and the op has only q k^T"
    last = _scaled(ends[-1] if len(ends) == 2 else masked, [])[0]
    source = op_name(last.target) if last.op == "call_function" else "outside its layer"
    return f"its scores come from {source}, where the op takes q k^T over four axes, a scale, a cap and masks"


def _as_matmul(node: Node) -> Node | None:
    """Respell an einsum of a softmax and values, whose axes may come in any order."""
    for weights, axes, v, v_axes, out in subscripts(node):
        if (
            is_op(_scaled(weights, [])[0], aten.softmax.int)
            and axes[3] not in out
            and len(rest := set(out) - set(axes)) == 1
        ):
            (size,) = rest
            if set(v_axes) == set(values := axes[:2] + axes[3] + size):
                product = emit(node, aten.matmul.default, weights, arranged(v, v_axes, values, node))
                substitute(node, arranged(product, axes[:3] + size, out, node))
                node.graph.erase_node(node)
                return product
    return None


def recognize_attention(node: Node) -> Node | None:
    node = _as_matmul(node) or node
    if is_op(node, aten.matmul.default):
        return _written_out(node)
    if not is_op(node, aten.scaled_dot_product_attention.default):
        return None
    q, k, v, mask, dropout, causal = args_of(node)
    if dropout:
        raise Declined("it has dropout; call model.eval()")
    return _build(node, q, k, v, mask, named_args(node).get("scale"), causal, 0.0)
