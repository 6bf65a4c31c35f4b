"""Canonical forms for in-place ops. Afterwards, only a node's position orders it against a write."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.types import Number

from tensorcast._compat.fake_tensors import unset_fake_temporarily
from tensorcast._compat.fx_nodes import OpOverload, base_name, overload_name
from tensorcast.graph.aliasing import aliased_input, nodes_between, storages, written_by, written_storages
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import (
    LastAxisSlice,
    Size,
    alike,
    arg,
    as_node,
    aten,
    dtype_of,
    expression,
    fake_size,
    fake_tensor,
    fake_value,
    first_input,
    inputs_of,
    is_op,
    is_tensor,
    last_axis_slice,
    list_arg,
    ndim_of,
    node_arg,
    op_of,
    same_layout,
    same_shape,
    shape_of,
    sole_user,
    symbols_in,
)
from tensorcast.graph.rewrite import emit, substitute
from tensorcast.graph.sizes import Sizes

SCATTERS = aten.scatter_, aten.index_copy_, aten.index_put_
ALLOCATIONS = aten.empty_like, aten.zeros_like, aten.full_like, aten.new_empty, aten.empty


def _next_cast(node: Node) -> Node | None:
    user = sole_user(node)
    if is_op(user, aten.to, aten._to_copy, aten.detach_) and first_input(user) is node:
        return user if same_layout(fake_tensor(user), fake_tensor(node)) else None
    return None


def fold_constants(module: GraphModule) -> None:
    """Store each constant on its final device and in its final dtype.

    `torch.tensor(..., device=...)` is traced as a copy from the host, which a CUDA graph cannot capture.
    """
    for fresh in module.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        constant = first_input(fresh)
        if constant.op != "get_attr" or not sole_user(constant):
            continue
        chain = [fresh]
        while cast := _next_cast(chain[-1]):
            chain.append(cast)
        value = getattr(module, str(constant.target))
        with unset_fake_temporarily():
            for step in chain:  # Each cast may round, so none is skipped.
                value = value.to(fake_tensor(step).device, dtype_of(step))
        setattr(module, str(constant.target), value)
        last = chain[-1]
        meta_of(constant)["val"] = fake_tensor(last).new_empty(shape_of(last))
        substitute(last, emit(last, aten.clone.default, constant))
        for step in reversed(chain):
            module.graph.erase_node(step)


def _constant_number(module: GraphModule, node: Node) -> Number | None:
    """Return the value of a constant without axes, which is how a number in an indexed assignment is traced."""
    if not is_op(node, aten.clone) or first_input(node).op != "get_attr" or not sole_user(node):
        return None
    constant = getattr(module, str(first_input(node).target))
    with unset_fake_temporarily():
        return None if constant.ndim or constant.is_meta else constant.item()


def fill_by_mask(module: GraphModule) -> None:
    """Turn `x[mask] = 0` into `masked_fill_`. The number is traced as a tensor on the host, which bars a CUDA graph."""
    for node in module.graph.find_nodes(op="call_function", target=aten.index_put_.default):
        target = first_input(node)
        *skipped, mask = list_arg(node, "indices")
        if arg(node, "accumulate") or any(skipped) or not is_tensor(mask) or dtype_of(mask) != torch.bool:
            continue
        number = _constant_number(module, node_arg(node, "values"))
        if number is None or fake_tensor(mask).device != fake_tensor(target).device:
            continue
        for _ in range(ndim_of(target) - len(skipped) - ndim_of(mask)):
            mask = emit(node, aten.unsqueeze.default, mask, -1)
        substitute(node, emit(node, aten.masked_fill_.Scalar, target, mask, number))
        module.graph.erase_node(node)


def _indexed_axis(index_put: Node) -> int | None:
    """Return the axis along which an `index_put_` overwrites whole slices, as `index_copy_` would."""
    indices = list_arg(index_put, "indices")
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if arg(index_put, "accumulate") or len(axes) != 1:
        return None
    (axis,) = axes
    target = fake_tensor(first_input(index_put))
    index = fake_tensor(indices[axis])
    values = fake_tensor(arg(index_put, "values"))
    if index.ndim != 1 or index.dtype not in (torch.int32, torch.int64) or not target.is_floating_point():
        return None
    if target.itemsize < 2 or values.dtype != target.dtype or not target.device == index.device == values.device:
        return None
    slices = *target.shape[:axis], index.shape[0], *target.shape[axis + 1 :]
    return axis if same_shape(_padded_shape(values, target.ndim), slices) else None


def _padded_shape(tensor: torch.Tensor, ndim: int) -> tuple[Size, ...]:
    """Return a shape with leading ones up to this rank."""
    return (1,) * (ndim - tensor.ndim) + tuple(tensor.shape)


def _wrap_negative(index: Node, size: Size, before: Node, sizes: Sizes) -> Node:
    """Emit an int64 index in which negative entries count from the end."""
    if dtype_of(index) != torch.int64:
        index = emit(before, aten.to.dtype, index, torch.int64, False, False, None)
    from_end = emit(before, aten.add.Tensor, index, sizes.build(size, before))
    return emit(before, aten.where.self, emit(before, aten.lt.Scalar, index, 0), from_end, index)


def _with_leading_ones(values: Node, ndim: int, before: Node) -> Node:
    """Restore the leading axes of size 1 that an indexed assignment drops from its value."""
    source = first_input(values) if is_op(values, aten.reshape) and aliased_input(values) else values
    if same_shape(shape_of(source), _padded_shape(fake_tensor(values), ndim)):
        return source
    while ndim_of(values) < ndim:
        values = emit(before, aten.unsqueeze.default, values, 0)
    return values


def copy_by_index(graph: Graph, sizes: Sizes) -> None:
    """Turn `cache[:, :, positions] = k` into `index_copy_`.

    That op takes no negative positions. They are wrapped as soon as they are known, so that all layers share the
    result and stay equal to one another.
    """
    wrapped: dict[Hashable, Node] = {}
    last_writes: dict[int, Node] = {}  # by storage
    last_input = inputs_of(graph)[-1:]
    for node in list(graph.nodes):
        axis = _indexed_axis(node) if is_op(node, aten.index_put_.default) else None
        if axis is None or not sizes.can_build(shape_of(node)[axis]):
            last_writes |= dict.fromkeys(storages(*written_by(node)), node)
            continue
        target = first_input(node)
        size = shape_of(node)[axis]
        index = as_node(list_arg(node, "indices")[axis])
        ready_after = max([index, *last_input, *(last_writes.get(storage, index) for storage in storages(index))])
        key = index, ready_after, expression(size)
        if key not in wrapped:
            wrapped[key] = _wrap_negative(index, size, ready_after.next, sizes)
        values = _with_leading_ones(node_arg(node, "values"), ndim_of(target), node)
        copy = emit(node, aten.index_copy_.default, target, axis, wrapped[key], values)
        substitute(node, copy)
        graph.erase_node(node)
        last_writes |= dict.fromkeys(storages(target), copy)


def mark_written_inputs(graph: Graph) -> None:
    written = written_storages(graph)
    for node in inputs_of(graph):
        meta_of(node)["written"] = bool(storages(node) & written)


def _functional_op(op: OpOverload) -> OpOverload | None:
    """Return `aten.add.Tensor` for `aten.add_.Tensor`."""
    name = base_name(op)
    if op.namespace != "aten" or not name.endswith("_"):
        return None
    return getattr(getattr(aten, name[:-1], None), overload_name(op), None)


def _out_of_place(write: Node) -> Node | None:
    """Emit the functional form of a write to a temporary that nothing else reads afterwards, if that adds no copy."""
    target = first_input(write)
    functional_op = _functional_op(op_of(write))
    if functional_op is None:
        return None
    fills_new_tensor = is_op(write, *SCATTERS) and is_op(target, *ALLOCATIONS) and not aliased_input(target)
    if torch.Tag.pointwise not in functional_op.tags and not fills_new_tensor:
        return None
    root = target
    while is_op(root, aten.reshape) and aliased_input(root) and sole_user(first_input(root)):
        root = first_input(root)
    if root.op != "call_function" or aliased_input(root):
        return None
    other_users = [user for user in target.users if user is not write]
    if any(user > write or aliased_input(user) is target for user in other_users):
        return None
    new = emit(write, functional_op, *write.args, **write.kwargs)
    return new if alike(new, write) else None


def simplify_writes(graph: Graph) -> None:
    """Make writes to temporaries functional. Let the users of any other write read its target, and not its result."""
    for node in list(graph.nodes):
        targets = written_by(node)
        if len(targets) != 1 or not is_tensor(node) or storages(node) != storages(*targets):
            continue
        (target,) = targets
        new = _out_of_place(node) if node.args and node.args[0] is target else None
        if new is not None:
            substitute(node, new)
            graph.erase_node(node)
        elif alike(node, target):
            node.replace_all_uses_with(target)


class _SliceCopy(NamedTuple):
    view: Node
    write: Node  # the `copy_` into the view
    part: LastAxisSlice


def _is_static_slice(view: Node) -> bool:
    """Tell whether a slice has a static last axis. Reading symbolic bounds would compile a graph for each length."""
    if not is_op(view, aten.slice):
        return False
    return not symbols_in(shape_of(view)[-1]) and not symbols_in(shape_of(first_input(view))[-1])


def _slice_copies(buffer: Node) -> list[_SliceCopy]:
    """Return the copies into slices of a new tensor's last axis, in order, if they all precede its first read."""
    copies: list[_SliceCopy] = []
    users = sorted(buffer.users)
    for view in users:
        write = sole_user(view)
        if not is_op(write, aten.copy_) or first_input(write) is not view or write.users or not _is_static_slice(view):
            break
        part = last_axis_slice(view)
        if part is None or (copies and write < copies[-1].write):
            return []
        copies.append(_SliceCopy(view, write, part))
    if len(copies) < 2:
        return []
    writes = [copy.write for copy in copies]
    is_read_early = any(reader < writes[-1] for reader in users[len(copies) :])
    has_other_write = any(written_by(node) for node in nodes_between(buffer, writes[-1]) if node not in writes)
    return [] if is_read_early or has_other_write else copies


def _side_by_side(buffer: Node, copies: list[_SliceCopy]) -> Node | None:
    """Emit the `cat` of the copies' sources, if they fill the last axis from left to right."""
    filled = 0
    for view, write, part in copies:
        if part.start != filled or part.step != 1 or not alike(view, arg(write, "src")):
            return None
        filled += part.length
    if filled != shape_of(buffer)[-1]:
        return None
    return emit(copies[-1].write.next, aten.cat.default, [arg(copy.write, "src") for copy in copies], -1)


def _interleaved(buffer: Node, copies: list[_SliceCopy], sizes: Sizes) -> Node | None:
    """Emit the flattened `stack` of two sources, if they fill the even and then the odd channels."""
    width = shape_of(buffer)[-1]
    parts = [(copy.part.start, 2 * copy.part.length, copy.part.step) for copy in copies]
    if parts != [(0, width, 2), (1, width, 2)] or not sizes.can_build(*shape_of(buffer)):
        return None
    even, odd = (arg(copy.write, "src") for copy in copies)
    if not alike(even, odd) or not same_shape(shape_of(even), shape_of(copies[0].view)):
        return None
    if fake_tensor(even).device != fake_tensor(buffer).device:
        return None
    position = copies[-1].write.next
    pairs = emit(position, aten.stack.default, [even, odd], -1)
    whole = emit(position, aten.reshape.default, pairs, sizes.build_shape(shape_of(buffer), position))
    if dtype_of(whole) == dtype_of(buffer):
        return whole
    return emit(position, aten.to.dtype, whole, dtype_of(buffer), False, False, None)


def assemble_by_cat(graph: Graph, sizes: Sizes) -> None:
    """Turn `out = empty(...); out[..., :n] = a; out[..., n:] = b` into `cat([a, b], -1)`.

    Writes to `out[..., 0::2]` and `out[..., 1::2]` become a `stack`.
    """
    for buffer in [node for node in graph.nodes if is_op(node, *ALLOCATIONS)]:
        copies = _slice_copies(buffer)
        if not copies:
            continue
        whole = _side_by_side(buffer, copies) or _interleaved(buffer, copies, sizes)
        if whole is not None and same_layout(fake_tensor(whole), fake_tensor(buffer)):
            for view, write, _ in copies:
                graph.erase_node(write)
                graph.erase_node(view)
            substitute(buffer, whole)


def defer_counters(graph: Graph, sizes: Sizes) -> None:
    """Advance the length counters of a static KV cache's layers in one kernel, at the end of the graph."""
    last_use = {storage: node for node in graph.nodes for storage in storages(*node.all_input_nodes)}
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        counter = first_input(node)
        adds_size = type(fake_value(arg(node, "other"))) in (int, torch.SymInt) and not node.kwargs
        if counter.op != "placeholder" or not adds_size:
            continue
        step = fake_size(arg(node, "other"))
        if sizes.can_build(step) and all(last_use[storage] is node for storage in storages(counter)):
            groups[expression(step), dtype_of(counter), fake_tensor(counter).device].append(node)
    end = graph.output_node()
    for nodes in groups.values():
        increment = sizes.build(fake_size(arg(nodes[0], "other")), end)
        emit(end, aten._foreach_add_.Scalar, [first_input(node) for node in nodes], increment)
        for node in nodes:
            graph.erase_node(node)
