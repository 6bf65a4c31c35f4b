"""Rewrites equivalent ops into one canonical form, so that passes match less and equal layers look equal.

After `canonicalize`, every positional argument is present, casts are `to.dtype`, views that keep the element order are
`reshape` with an explicit shape, splits are `slice` or `select`, and a matmul with a weight is `linear`. Ops that do
nothing are gone. writes.py has the forms of in-place ops.
"""

import itertools
from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node

from tensorcast._compat.fx_nodes import OpOverload, parameters_of
from tensorcast.graph.aliasing import aliased_input, is_constant, nodes_between, written_by
from tensorcast.graph.nodes import (
    arg,
    aten,
    dtype_of,
    fake_tensor,
    fake_tensors,
    fake_value,
    first_input,
    int_arg,
    is_op,
    is_tensor,
    item_index,
    ndim_of,
    node_arg,
    nodes_arg,
    same,
    same_layout,
    same_shape,
    shape_of,
    sole_user,
)
from tensorcast.graph.rewrite import eliminate_dead_code, emit, emit_equal, substitute
from tensorcast.graph.sizes import Sizes
from tensorcast.graph.writes import (
    assemble_by_cat,
    copy_by_index,
    defer_counters,
    fill_by_mask,
    fold_constants,
    mark_written_inputs,
    simplify_writes,
)

RESHAPES = (
    aten.view.default,
    aten._unsafe_view,
    aten.reshape,
    aten.view_as,
    aten.reshape_as,
    aten.flatten.using_ints,
    aten.unflatten.int,
    aten.squeeze,
)
CASTS = aten.to, aten.type_as, aten._to_copy
MAYBE_NO_OPS = (*RESHAPES, *CASTS, aten.alias, aten.detach, aten.detach_, aten.contiguous, aten.expand, aten.slice)
SPLITS = aten.split, aten.split_with_sizes, aten.chunk, aten.tensor_split.indices, aten.tensor_split.sections
TRANSPOSES = aten.t, aten.transpose, aten.permute, aten.numpy_T, aten.mT, aten.matrix_H


def fill_defaults(node: Node) -> None:
    """Give a node every positional argument of its op, so that equal calls have equal arguments."""
    if not isinstance(node.target, OpOverload):
        return
    parameters = list(parameters_of(node.target).items())[len(node.args) :]
    missing = {name: parameter.default for name, parameter in parameters if not parameter.keyword_only}
    if missing:
        kwargs = dict(node.kwargs)
        node.args += tuple(kwargs.pop(name, default) for name, default in missing.items())
        node.kwargs = kwargs


def _drop_no_op(node: Node, sizes: Sizes) -> Node | None:
    """Return the input of an op that changes nothing."""
    if is_op(node, aten.dropout, aten.feature_dropout) and not (arg(node, "p") and arg(node, "train")):
        return first_input(node)
    if is_op(node, aten.detach_) and first_input(node).op == "get_attr":
        return first_input(node)  # The fake values of a constant on the meta device do not share their storage.
    if not is_op(node, *MAYBE_NO_OPS):
        return None
    source = first_input(node)
    if source.op == "placeholder" and any(user.op == "output" for user in node.users):
        return None  # The caller would get its own tensor back in place of a view.
    is_whole_view = aliased_input(node) is source and same_shape(shape_of(node), shape_of(source))
    return source if is_whole_view and same_layout(fake_tensor(node), fake_tensor(source)) else None


def _to_cast(node: Node, sizes: Sizes) -> Node | None:
    if not is_op(node, *CASTS) or node.target is aten.to.dtype:
        return None
    source = first_input(node)
    keeps_device = fake_tensor(node).device == fake_tensor(source).device
    if keeps_device and node.kwargs.get("memory_format") is None and dtype_of(node) != dtype_of(source):
        return emit(node, aten.to.dtype, source, dtype_of(node))
    return None


def _unflattened_linear(linear: Node, reshape: Node, sizes: Sizes) -> Node | None:
    """Turn reshape(linear(reshape(x))) into a linear that has the result's leading axes, so that its users can fuse."""
    if not is_op(linear, aten.linear) or not sole_user(linear):
        return None
    flat = first_input(linear)
    if not is_op(flat, aten.reshape):
        return None
    x = first_input(flat)
    shape = (*shape_of(reshape)[:-1], shape_of(flat)[-1])
    if any(map(written_by, nodes_between(flat, reshape))):
        return None
    if not same_shape(shape_of(x), shape):
        only_splits_rows = ndim_of(reshape) > ndim_of(linear) and same(shape_of(reshape)[-1], shape_of(linear)[-1])
        if not (only_splits_rows and sole_user(flat) and sizes.can_build(*shape)):
            return None
        x = emit(reshape, aten.reshape.default, x, sizes.build_shape(shape, reshape))
    return emit(reshape, aten.linear.default, x, arg(linear, "weight"), arg(linear, "bias"))


def _to_reshape(node: Node, sizes: Sizes) -> Node | None:
    """Give a reshape or an expand its explicit shape, and merge a reshape with the one before it."""
    if not is_op(node, *RESHAPES, aten.expand, aten.expand_as) or not sizes.can_build(*shape_of(node)):
        return None
    source = first_input(node)
    shape = sizes.build_shape(shape_of(node), node)
    if not is_op(node, *RESHAPES):
        return emit(node, aten.expand.default, source, shape)
    if is_op(source, aten.reshape) and aliased_input(source):
        source = first_input(source)
    if linear := _unflattened_linear(source, node, sizes):
        return linear
    if source is first_input(node) and is_op(node, aten.view.default, aten.reshape):
        return emit_equal(node, aten.reshape.default, source, shape)
    return emit(node, aten.reshape.default, source, shape)


def _to_slice(node: Node, sizes: Sizes) -> Node | None:
    """Turn one result of a split or an unbind into a slice or a select."""
    split = node.all_input_nodes[0] if node.all_input_nodes else None
    if not is_op(split, *SPLITS, aten.unbind.int) or not is_tensor(node):
        return None
    source = first_input(split)
    dim = int_arg(split, "dim")
    if is_op(split, aten.unbind):
        return emit(node, aten.select.int, source, dim, item_index(node))
    parts = fake_tensors(split)
    index = item_index(node) % len(parts)
    edges = [0, *itertools.accumulate(part.shape[dim] for part in parts)]
    start, end = edges[index : index + 2]
    parts_overlap = is_op(split, aten.tensor_split) and not same(edges[-1], shape_of(source)[dim])
    if parts_overlap or not sizes.can_build(start, end):
        return None
    return emit(node, aten.slice.Tensor, source, dim, sizes.build(start, node), sizes.build(end, node), 1)


def _is_temporary(node: Node) -> bool:
    """Tell whether the graph has computed a value, and only the value's one user can reach its memory."""
    source = aliased_input(node)
    return node.op == "call_function" and sole_user(node) is not None and (source is None or _is_temporary(source))


def _to_cat(node: Node, sizes: Sizes) -> Node | None:
    """Drop the empty parts of a concatenation, such as the empty tensor that a growing KV cache starts from."""
    if not is_op(node, aten.cat.default, aten.concat.default, aten.concatenate.default):
        return None
    parts = [part for part in nodes_arg(node, "tensors") if not same(fake_tensor(part).numel(), 0)]
    if not parts or any(dtype_of(part) != dtype_of(node) for part in parts):
        return None
    if len(parts) > 1:
        new = emit(node, aten.cat.default, parts, arg(node, "dim"))
    else:
        (part,) = parts
        if _is_temporary(part) and same_layout(fake_tensor(part), fake_tensor(node)):
            return part
        new = emit(node, aten.clone.default, part, memory_format=torch.contiguous_format)
    # Even an empty part helps to decide whether the result is channels-last.
    return new if same_layout(fake_tensor(new), fake_tensor(node)) else None


def _transposed(weight: Node, before: Node) -> Node:
    """Return the transpose of a matrix, and reuse the source of one that is a transpose itself."""
    if is_op(weight, *TRANSPOSES):
        source = first_input(weight)
        original, flipped = fake_tensor(source), fake_tensor(weight)
        if original.shape == flipped.shape[::-1] and original.stride() == flipped.stride()[::-1]:
            return source
    return emit(before, aten.t.default, weight)


def _to_linear(node: Node, sizes: Sizes) -> Node | None:
    """Turn a matmul with a constant weight, as in GPT-2's Conv1D, into a linear."""
    bias = None
    if is_op(node, aten.addmm.default) and not node.kwargs:
        bias = first_input(node)
        x, weight = node_arg(node, "mat1"), node_arg(node, "mat2")
    elif is_op(node, aten.mm.default):
        x, weight = first_input(node), node_arg(node, "mat2")
    elif is_op(node, aten.matmul.default):
        x, weight = first_input(node), node_arg(node, "other")
    else:
        return None
    if not is_constant(weight) or ndim_of(weight) != 2 or not dtype_of(weight).is_floating_point:
        return None
    if bias is not None and not same_shape(shape_of(bias), shape_of(weight)[1:]):
        return None
    return emit(node, aten.linear.default, x, _transposed(weight, node), bias)


# Each rule returns the node that replaces the given one, or None. The first that applies is taken.
RULES: list[Callable[[Node, Sizes], Node | None]] = [_drop_no_op, _to_cast, _to_reshape, _to_slice, _to_cat, _to_linear]


def _canonicalize_node(node: Node, sizes: Sizes) -> None:
    for rule in RULES:
        new = rule(node, sizes)
        if new is None:
            continue
        fill_defaults(new)
        if rule in (_to_slice, _to_reshape):
            new = _drop_no_op(new, sizes) or new
        substitute(node, new)
        node.graph.erase_node(node)
        return


def canonicalize(module: GraphModule) -> None:
    """Rewrite a captured graph into canonical form, in place. A fake mode must be active."""
    graph = module.graph
    sizes = Sizes(graph)
    for node in graph.nodes:
        fill_defaults(node)
    fold_constants(module)
    fill_by_mask(module)
    mark_written_inputs(graph)
    for node in list(graph.nodes):
        if node.op == "call_function" and not isinstance(fake_value(node), torch.SymInt):
            sizes.localize(node)
            _canonicalize_node(node, sizes)
    eliminate_dead_code(graph)
    copy_by_index(graph, sizes)
    simplify_writes(graph)
    assemble_by_cat(graph, sizes)
    defer_counters(graph, sizes)
    eliminate_dead_code(graph)
