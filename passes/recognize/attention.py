"""Recognizes attention, as SDPA or written out. For grouped-query attention (GQA) it reads the KV heads unrepeated."""

from typing import NamedTuple, cast

import torch
from torch.fx import Node
from torch.fx.node import Argument

from tensorcast.graph.nodes import (
    arg,
    aten,
    dtype_of,
    fake_value,
    first_input,
    ints_arg,
    is_last_axis,
    is_number,
    is_op,
    item_source,
    ndim_of,
    node_arg,
    op_name,
    operand_of,
    optional_node_arg,
    same,
    same_shape,
    shape_of,
    symbols_in,
)
from tensorcast.graph.rewrite import Declined, emit, replace, substitute
from tensorcast.ops.attention import AttentionArgs, attention
from tensorcast.passes.matchers import is_tensor_node, swaps_last_axes
from tensorcast.passes.recognize.einsums import einsum_readings, reorder_axes
from tensorcast.passes.recognize.masks import is_key_bias, joint_mask, mask_readings, split_filled_bias
from tensorcast.passes.recognize.sinks import sinks_as_column, sinks_as_factor
from tensorcast.passes.registry import node_rewrite


class _Scores(NamedTuple):
    """softcap * tanh(q k^T * scale / softcap), or q k^T * scale if `softcap` is 0."""

    q: Node
    k: Node
    scale: object  # a number, which may be symbolic, or None for SDPA's default
    softcap: float = 0.0


def _unrepeated(heads: Node) -> Node:
    """Return the [B, H, S, D] behind a value that repeats each head in turn, as `repeat_kv` does."""
    if is_op(heads, aten.repeat_interleave.self_int) and arg(heads, "dim") in (1, -3):
        return first_input(heads)
    if is_op(heads, aten.expand):
        source = first_input(heads)
        if ndim_of(source) != 4 or not same(shape_of(source)[1], 1):
            return heads
    else:
        expanded = operand_of(heads, aten.reshape)
        unsqueezed = operand_of(expanded, aten.expand)
        if not is_op(unsqueezed, aten.unsqueeze) or arg(unsqueezed, "dim") not in (2, -3):
            return heads
        source = first_input(unsqueezed)
        grouped = shape_of(expanded)
        if len(grouped) != 5 or not same_shape(shape_of(source), (*grouped[:2], *grouped[3:])):
            return heads
    have, want = shape_of(source), shape_of(heads)
    return source if same_shape((have[0], *have[2:]), (want[0], *want[2:])) else heads


def _constant_scale(scale: object, q: Node) -> float:
    """Return the scale as a number. One that depends on the head size specializes the graph on that size."""
    head_size = shape_of(q)[-1]
    if scale is None:
        return int(head_size) ** -0.5
    if isinstance(scale, int | float):
        return float(scale)
    if not isinstance(scale, torch.SymInt | torch.SymFloat) or scale.node.expr.free_symbols - {*symbols_in(head_size)}:
        raise Declined("its scale is computed from something other than the head size")
    int(head_size)  # This adds the guard.
    return float(scale)


def _replace_by_attention(
    node: Node,
    scores: _Scores,
    v: Node,
    mask: Node | None,
    causal: Argument = False,
    sinks: Node | None = None,
    key_bias: Node | None = None,
) -> Node:
    q, k = scores.q, scores.k
    if any(ndim_of(x) != 4 or not same(shape_of(x)[0], shape_of(q)[0]) for x in (q, k, v)):
        raise Declined("its operands are not [batch, heads, tokens, size] with one batch")
    if isinstance(causal, Node) or (causal and mask is not None):
        raise Declined("whether it is causal is computed, or it is causal and also masked")
    if same(shape_of(k)[2], 0):
        raise Declined("it has no keys")
    if same(shape_of(_unrepeated(k))[1], shape_of(_unrepeated(v))[1]):
        k, v = _unrepeated(k), _unrepeated(v)
    if not same(shape_of(k)[1], shape_of(v)[1]) or shape_of(q)[1] % shape_of(k)[1]:
        raise Declined("its key and value heads do not divide its query heads")
    if mask is not None:
        if not ndim_of(mask) or not same(shape_of(mask)[-1], shape_of(k)[2]):
            raise Declined("its mask does not have an entry for each key")
        while ndim_of(mask) < 4:
            mask = emit(node, aten.unsqueeze.default, mask, 0)
    while key_bias is not None and ndim_of(key_bias) < 4:
        key_bias = emit(node, aten.unsqueeze.default, key_bias, 0)
    scale = _constant_scale(scores.scale, q)
    args = AttentionArgs(
        q, k, v, mask, None, scale, bool(causal), softcap=scores.softcap, sinks=sinks, key_bias=key_bias
    )
    return replace(node, attention, *args.flat())


def _unscaled(node: Node, matched: list[Node]) -> tuple[Node, float]:
    """Walk back over float casts, and over factors that are constants or sizes. Return the value and their product."""
    factor = 1.0
    while is_op(node, aten.to.dtype, aten.mul.Tensor, aten.div.Tensor) and is_tensor_node(arg(node, "self")):
        if is_op(node, aten.to.dtype):
            if not dtype_of(node).is_floating_point or dtype_of(node).itemsize < 2:
                break
        else:
            by = fake_value(arg(node, "other"))
            if not (isinstance(by, torch.SymInt | torch.SymFloat) or (is_number(by) and by)):
                break
            number = cast(float, by)  # torch types the arithmetic of symbolic numbers only in part.
            factor = factor * number if is_op(node, aten.mul) else factor / number
        matched.append(node)
        node = first_input(node)
    return node, factor


def _queries_and_keys(product: Node) -> tuple[Node, Node] | None:
    """Match q k^T, as an einsum or a matmul, and return q and k as [B, H, tokens, D]."""
    for q, q_axes, k, k_axes, result_axes in einsum_readings(product):
        (channel,) = set(q_axes) - set(result_axes)
        batch, head, query, key = list(result_axes)
        q_order = batch + head + query + channel
        k_order = batch + head + key + channel
        if set(q_axes) == set(q_order) and set(k_axes) == set(k_order):
            return reorder_axes(q, q_axes, q_order, product), reorder_axes(k, k_axes, k_order, product)
    if not is_op(product, aten.matmul):
        return None
    transposed = node_arg(product, "other")
    if ndim_of(transposed) < 2:
        return None
    if swaps_last_axes(transposed):
        return first_input(product), first_input(transposed)
    return first_input(product), emit(product, aten.transpose.int, transposed, -2, -1)


def _match_scores(node: Node, matched: list[Node]) -> _Scores | None:
    node, scale = _unscaled(node, matched)
    softcap = 0.0
    if is_op(node, aten.tanh) and is_number(scale) and scale > 0:
        matched.append(node)
        softcap = scale
        node, inner_scale = _unscaled(first_input(node), matched)
        scale = softcap * inner_scale
    matched.append(node)
    operands = _queries_and_keys(node)
    return None if operands is None else _Scores(*operands, scale, softcap)


def _before_max_shift(scores: Node, matched: list[Node]) -> Node:
    """Walk back over `x - x.max(-1, keepdim=True)`, which changes no softmax."""
    if not is_op(scores, aten.sub.Tensor) or scores.kwargs:
        return scores
    shift = arg(scores, "other")
    maximum = item_source(shift, 0, aten.max.dim) or shift
    if not isinstance(shift, Node) or not is_op(maximum, aten.max.dim, aten.amax):
        return scores
    dims = ints_arg(maximum, "dim")
    is_row_maximum = len(dims) == 1 and is_last_axis(scores, dims[0]) and arg(maximum, "keepdim")
    if not is_row_maximum or first_input(maximum) is not arg(scores, "self"):
        return scores
    matched += [scores, shift, maximum]
    return first_input(maximum)


def _drops_last_column(node: Node) -> bool:
    """Tell whether a node is `x[..., :-1]`."""
    if not is_op(node, aten.slice) or not is_last_axis(node, arg(node, "dim")):
        return False
    return arg(node, "start") in (None, 0) and [arg(node, "end"), arg(node, "step")] == [-1, 1]


def _recognize_written_out(product: Node) -> Node | None:
    """Match softmax(scores) @ v, from that last matmul back."""
    v = node_arg(product, "other")
    after_masks: list[Node] = []  # the matched nodes between the masked scores and the result
    softmax, factor = _unscaled(first_input(product), after_masks)
    has_sink_column = _drops_last_column(softmax)
    if has_sink_column:
        after_masks.append(softmax)
        softmax = first_input(softmax)
    if not is_op(softmax, aten.softmax.int) or not is_last_axis(softmax, arg(softmax, "dim")):
        return None
    if not is_number(factor) or factor != 1:
        raise Declined("its weights are scaled after the softmax")
    after_masks.append(softmax)
    masked = first_input(softmax)
    while is_op(masked, aten.to.dtype) and dtype_of(masked).itemsize >= 4:
        after_masks.append(masked)
        masked = first_input(masked)
    masked = _before_max_shift(masked, after_masks)
    result = product
    sinks = None
    if has_sink_column:
        masked, sinks = sinks_as_column(masked, after_masks)
    elif rescaled := sinks_as_factor(product, masked, after_masks):
        result, sinks = rescaled
    for unmasked, steps in mask_readings(masked):
        matched = [*after_masks, *(step.node for step in steps)]
        scores = _match_scores(unmasked, matched)
        if scores is None:
            continue
        if any(user not in matched and user is not result for node in matched for user in node.users):
            raise Declined("its scores or weights are also used elsewhere")
        dtypes = {dtype_of(x) for x in (scores.q, scores.k, v)}
        if not same_shape(shape_of(masked), shape_of(unmasked)) or len(dtypes) > 1:
            raise Declined("its mask broadcasts the scores, or its operands differ in type")
        key_bias = None
        if len(steps) > 1 and steps[0].kind == "add" and is_key_bias(steps[0].operand, scores.q, scores.k):
            key_bias = steps.pop(0).operand
        mask = joint_mask(steps, dtype_of(v), result)
        return _replace_by_attention(result, scores, v, mask, sinks=sinks, key_bias=key_bias)
    raise Declined(_why_no_scores(masked))


def _why_no_scores(masked: Node) -> str:
    sources = [_unscaled(scores, [])[0] for scores, _ in mask_readings(masked)]
    if sum(is_op(source, aten.matmul, aten.bmm, aten.einsum) for source in sources) > 1:
        return "its scores are a sum of several products, and the op has only q k^T"
    source = sources[-1] if len(sources) == 2 else sources[0]
    origin = op_name(source.target) if source.op == "call_function" else "outside its layer"
    return f"its scores come from {origin}, but the op supports only a 4-D q k^T with a scale, a soft cap and masks"


def _einsum_to_matmul(node: Node) -> Node | None:
    """Rewrite an einsum of a softmax and values, whose axes may be in any order, as a matmul."""
    for weights, axes, v, v_axes, result_axes in einsum_readings(node):
        batch, head, query, key = list(axes)
        channels = set(result_axes) - set(axes)
        if not is_op(_unscaled(weights, [])[0], aten.softmax.int) or key in result_axes or len(channels) != 1:
            continue
        (channel,) = channels
        v_order = batch + head + key + channel
        if set(v_axes) == set(v_order):
            product = emit(node, aten.matmul.default, weights, reorder_axes(v, v_axes, v_order, node))
            substitute(node, reorder_axes(product, batch + head + query + channel, result_axes, node))
            node.graph.erase_node(node)
            return product
    return None


# It needs operands with four axes.
@node_rewrite("attention", stage="recognize", after="unmerge_heads")
def recognize_attention(node: Node) -> Node | None:
    """Turn SDPA, or a softmax between two matmuls, into `attention`."""
    node = _einsum_to_matmul(node) or node
    if is_op(node, aten.matmul.default):
        return _recognize_written_out(node)
    if not is_op(node, aten.scaled_dot_product_attention.default):
        return None
    if arg(node, "dropout_p"):
        raise Declined("it has dropout; call model.eval()")
    scores = _Scores(node_arg(node, "query"), node_arg(node, "key"), fake_value(arg(node, "scale")))
    mask = optional_node_arg(node, "attn_mask")
    key_bias = None
    if is_op(mask, aten.masked_fill.Scalar) and is_key_bias(first_input(mask), scores.q, scores.k):
        key_bias, mask = split_filled_bias(mask, node)
    return _replace_by_attention(node, scores, node_arg(node, "value"), mask, arg(node, "is_causal"), key_bias=key_bias)
