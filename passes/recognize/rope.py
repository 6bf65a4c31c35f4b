"""Recognizes rotary position embeddings (RoPE), by halves (NeoX) or interleaved (GPT-J), full or partial."""

from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import Argument

from tensorcast._compat.fx_nodes import OpOverload
from tensorcast.graph.aliasing import aliased_input, root_of, storages, written_storages
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import (
    alike,
    arg,
    aten,
    dtype_of,
    fake_tensor,
    first_input,
    is_op,
    last_axis_slice,
    ndim_of,
    operand_of,
    same,
    same_layout,
    same_shape,
    shape_of,
    sole_user,
)
from tensorcast.graph.rewrite import Declined, emit, replace, substitute
from tensorcast.ops.rope import RopeArgs, rope
from tensorcast.passes.matchers import (
    HALF_DTYPES,
    before_upcast,
    both_orders,
    is_tensor_node,
    last_axis_parts,
    pairing,
    swaps,
    tensor_orders,
)
from tensorcast.passes.registry import node_rewrite


class _Rotation(NamedTuple):
    """A matched rotation. Its tables have not been checked yet, and may even be numbers."""

    x: Node
    cos: Argument
    sin: Argument
    interleaved: bool
    channels_per_entry: int  # of a table: 1, or 2 if it has one entry for each pair


class _RotatedHalf(NamedTuple):
    """transformers' `rotate_half(x)`: (-second, first) for each pair of channels."""

    x: Node
    interleaved: bool
    reversed: bool  # it is (second, -first), which rotates the other way


def _source_of_pairs(first: Argument, second: Argument, interleaved: bool) -> Node | None:
    """Return x, if these are the first and the second members of its pairs of channels."""
    found = pairing(first, second)
    if found is None:
        return _source_of_unbound(first, second, -1 if interleaved else -2)
    return found.source if found.kind == ("neighbours" if interleaved else "halves") else None


def _source_of_unbound(first: Argument, second: Argument, axis: int) -> Node | None:
    """Return x, if these come from `x.reshape(..., -1, 2).unbind(-1)` or from `x.reshape(..., 2, -1).unbind(-2)`."""
    pairs = _pairs_behind(first, 0, axis)
    if not is_op(pairs, aten.reshape) or pairs is not _pairs_behind(second, 1, axis) or not aliased_input(pairs):
        return None
    *outer, rows, columns = shape_of(pairs)
    source = first_input(pairs)
    if same_shape(shape_of(source), (*outer, rows * columns)):
        return source
    # The reshape into pairs has been merged with the one into heads.
    heads = [user for user in source.users if is_op(user, aten.reshape) and aliased_input(user)]
    return next((user for user in heads if same_shape(shape_of(user), (*outer, rows * columns))), None)


def _rotated_half(node: Argument) -> _RotatedHalf | None:
    stacked = operand_of(node, aten.reshape)
    interleaved = stacked is not None
    parts = last_axis_parts(stacked, aten.stack) if interleaved else last_axis_parts(node)
    if parts is None:
        return None
    negates_left, negates_right = (is_op(part, aten.neg) for part in parts)
    if negates_left == negates_right:
        return None
    second, first = (operand_of(part, aten.neg) or part for part in parts)
    x = _source_of_pairs(first, second, interleaved)
    return _RotatedHalf(x, interleaved, negates_right) if x is not None and alike(x, node) else None


def _is_same(a: Argument, b: Argument) -> bool:
    """Tell whether two nodes are one value, or equal views of one. Each `x[..., 0]` in the model is its own node."""
    if a is b:
        return True
    if not isinstance(a, Node) or not isinstance(b, Node) or not alike(a, b) or storages(a) != storages(b):
        return False
    x, y = fake_tensor(a), fake_tensor(b)
    same_elements = same_layout(x, y) and same(x.storage_offset(), y.storage_offset())
    same_signs = x.is_conj() == y.is_conj() and x.is_neg() == y.is_neg()
    return same_elements and same_signs and root_of(a) is root_of(b)


def _other_factor(product: Argument, factor: Argument) -> Argument:
    orders = both_orders(product, aten.mul.Tensor)
    return next((other for own, other in orders if _is_same(own, factor) or _is_same(before_upcast(own), factor)), None)


def _emit_once(before: Node, op: OpOverload, source: Node, *rest: Argument) -> Node:
    """Emit an op on a table, or reuse that of an earlier RoPE. Queries and keys fuse only if they share tables."""
    source = next(node for node in before.graph.nodes if _is_same(node, source))
    written = written_storages(before.graph)
    for user in source.users:
        is_equal = user.target is op and user.args == (source, *rest) and not user.kwargs
        if is_equal and user < before and not storages(source, user) & written:
            return user
    return emit(before, op, source, *rest)


def _match_sum(node: Node) -> _Rotation | None:
    """Match x * cos + rotate_half(x) * sin."""
    for straight, crossed in both_orders(node, aten.add.Tensor):
        for rotated, sin in both_orders(crossed, aten.mul.Tensor):
            half = _rotated_half(before_upcast(rotated))
            cos = _other_factor(straight, half.x) if half else None
            if half is None or cos is None:
                continue
            if half.reversed and is_tensor_node(sin):
                sin = _emit_once(node, aten.neg.default, sin)
            return _Rotation(half.x, cos, sin, half.interleaved, 1)
    return None


def _rotation_readings(parts: tuple[Node, Node] | None) -> list[tuple[Argument, Argument, Argument, Argument]]:
    """Return each way to read two parts as (a cos - b sin, b cos + a sin): a, b, cos and sin."""
    if parts is None:
        return []
    difference, total = parts
    if not is_op(difference, aten.sub.Tensor) or difference.kwargs:
        return []
    return [
        (a, b, cos, sin)
        for a, cos in both_orders(arg(difference, "self"), aten.mul.Tensor)
        for b, sin in both_orders(arg(difference, "other"), aten.mul.Tensor)
        for straight, crossed in both_orders(total, aten.add.Tensor)
        if _is_same(_other_factor(straight, b), cos) and _is_same(_other_factor(crossed, a), sin)
    ]


def _match_cat(node: Node) -> _Rotation | None:
    """Match cat([a cos - b sin, b cos + a sin], -1), where a and b divide the channels of x."""
    for a, b, cos, sin in _rotation_readings(last_axis_parts(node)):
        for interleaved in False, True:
            x = _source_of_pairs(a, b, interleaved)
            if x is not None:
                return _Rotation(x, cos, sin, interleaved, 2)
    return None


def _pairs_behind(node: Argument, member: int, axis: int = -1) -> Node | None:
    """Return the pairs [..., 2] if the node is `pairs[..., member]`, or the same along another axis from the end."""
    if not is_op(node, aten.select.int):
        return None
    pairs = first_input(node)
    selects_member = arg(node, "dim") in (axis, ndim_of(pairs) + axis) and arg(node, "index") in (member, member - 2)
    return pairs if selects_member and same(shape_of(pairs)[axis], 2) else None


def _match_pairs(node: Node, before: Node) -> _Rotation | None:
    """Match pairs [..., 2] that are rotated member by member, or as complex numbers."""
    for a, b, cos, sin in _rotation_readings(last_axis_parts(node, aten.stack)):
        pairs = _pairs_behind(a, 0)
        if pairs and _is_same(pairs, _pairs_behind(b, 1)) and same_shape(shape_of(pairs), shape_of(node)):
            return _Rotation(pairs, cos, sin, True, 2)
    for numbers, table in tensor_orders(operand_of(node, aten.view_as_real), aten.mul.Tensor):
        pairs = operand_of(numbers, aten.view_as_complex)
        if pairs is None or not alike(pairs, node):
            continue
        if dtype_of(table) != dtype_of(numbers) or fake_tensor(table).is_conj():
            raise Declined("its table is conjugated, or is not of the complex type that it multiplies")
        real_table = _emit_once(before, aten.view_as_real.default, table)
        cos, sin = (_emit_once(before, aten.select.int, real_table, -1, index) for index in (0, 1))
        return _Rotation(pairs, cos, sin, True, 2)
    return None


def _recognize_pairs(node: Node) -> Node | None:
    """Match heads that are reshaped to pairs, rotated and flattened again, as in Meta's Llama and gpt-fast."""
    found = _match_pairs(first_input(node), node) if is_op(node, aten.reshape) else None
    if found is None:
        return None
    pairs, cos, sin = found.x, found.cos, found.sin
    *outer, pair_count, _ = shape_of(pairs)
    if not same_shape(shape_of(node), (*outer, 2 * pair_count)):
        raise Declined("its pairs are not flattened back into heads")
    are_tables = alike(cos, sin) and same_shape(shape_of(cos)[-1:], (pair_count,))
    if not (are_tables and is_tensor_node(cos) and is_tensor_node(sin)):
        raise Declined("its cosines and sines are not two tables with an entry for each pair")
    dtype = dtype_of(node)
    is_upcast = dtype == torch.float32 and dtype_of(pairs) in HALF_DTYPES
    if not (dtype_of(pairs) == dtype or is_upcast) or not dtype.is_floating_point:
        raise Declined("its tables are fp64 and its input is not, or it turns integers")
    x = first_input(pairs) if is_op(pairs, aten.reshape) and aliased_input(pairs) else pairs
    if not same_shape(shape_of(x), shape_of(node)):
        x = emit(node, aten.reshape.default, x, arg(node, "shape"))
    if is_upcast:
        x = emit(node, aten.to.dtype, x, dtype)
    if dtype_of(cos) != dtype:
        cos, sin = (_emit_once(node, aten.to.dtype, table, dtype) for table in (cos, sin))
    # The op keeps pairs interleaved only if its tables have an entry for each channel.
    cos, sin = (_emit_once(node, aten.repeat_interleave.self_int, table, 2, -1) for table in (cos, sin))
    new = replace(node, rope, *RopeArgs(x, cos, sin, int(2 * pair_count), interleaved=True).flat())
    return _absorb_transpose(_absorb_unrotated_channels(new))


def _recognize_channels(node: Node) -> Node | None:
    """Match a rotation that is written on slices of the channels, as in transformers."""
    found = _match_sum(node) or _match_cat(node)
    if found is None:
        return None
    x, cos, sin = found.x, found.cos, found.sin
    are_tables = alike(cos, sin) and ndim_of(cos) > 0 and dtype_of(cos) == dtype_of(node)
    fits = are_tables and same(shape_of(cos)[-1] * found.channels_per_entry, shape_of(x)[-1])
    if not (fits and is_tensor_node(cos) and is_tensor_node(sin)):
        raise Declined("its cosines and sines are not two tables of the result's type and width")
    if not same_shape(shape_of(node), shape_of(x)):
        raise Declined("its tables broadcast the input to a larger shape")
    if dtype_of(x) != dtype_of(node):
        x = emit(node, aten.to.dtype, x, dtype_of(node))
    new = replace(node, rope, *RopeArgs(x, cos, sin, int(shape_of(x)[-1]), found.interleaved).flat())
    return _absorb_transpose(_absorb_unrotated_channels(new))


def _absorb_transpose(node: Node) -> Node:
    """Move a RoPE on [B, T, heads, D] behind the transpose that follows it, where the KV cache fusions look for it."""
    args = RopeArgs[Node].of(node)
    user = sole_user(node)
    if not swaps(user, 1, 2) or ndim_of(args.x) != 4 or "pinned" in meta_of(node):
        return node
    if storages(node, args.x, args.cos, args.sin) & written_storages(node.graph):
        return node
    cos, sin = args.cos, args.sin
    while ndim_of(cos) < 4:
        cos, sin = (_emit_once(node, aten.unsqueeze.default, table, 0) for table in (cos, sin))
    cos, sin = (_emit_once(node, aten.transpose.int, table, 1, 2) for table in (cos, sin))
    x = emit(node, aten.transpose.int, args.x, 1, 2)
    return replace(user, rope, *args.replace(x=x, cos=cos, sin=sin).flat())


def _absorb_unrotated_channels(node: Node) -> Node:
    """Absorb the slices and the cat of a partial RoPE: cat([rope(x[..., :n]), x[..., n:]], -1)."""
    args = RopeArgs[Node].of(node)
    user = sole_user(node)
    parts = last_axis_parts(user)
    rotated = last_axis_slice(args.x) if parts and parts[0] is node else None
    if user is None or parts is None or rotated is None:
        return node
    x = rotated.source
    unrotated = (x, args.rotary, shape_of(x)[-1] - args.rotary, 1)
    if rotated == (x, 0, args.rotary, 1) and last_axis_slice(parts[1]) == unrotated:
        return replace(user, rope, *args.replace(x=x).flat())
    return node


def _drop_copy(node: Node) -> None:
    """Drop the contiguous copy of the keys that a growing KV cache starts with. The op's result is one already."""
    user = sole_user(node)
    if is_op(user, aten.clone) and same_layout(fake_tensor(user), fake_tensor(node)):
        substitute(user, node)
        node.graph.erase_node(user)


# It compares the strides of views, which change where a norm of the heads is replaced.
@node_rewrite("rope", stage="recognize", after="rms_norm")
def recognize_rope(node: Node) -> Node | None:
    """Turn a rotation of pairs of channels into `rope`."""
    new = _recognize_pairs(node) or _recognize_channels(node)
    if new is not None:
        _drop_copy(new)
    return new
