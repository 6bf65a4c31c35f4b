"""Gives each node this rank's slices of its inputs, and inserts an all-gather where it needs a split value whole."""

from typing import TypeVar

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tensorcast._compat.fx_nodes import OpOverload
from tensorcast.config.formats import parse_format
from tensorcast.graph.aliasing import is_constant, root_of
from tensorcast.graph.layouts import is_custom_op, pin_inputs
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import (
    aten,
    fake_tensor,
    fake_tensors,
    first_input,
    int_arg,
    is_op,
    is_ours,
    is_tensor,
    list_arg,
    ndim_of,
    op_name,
    same,
    same_layout,
    set_arg,
    shape_of,
)
from tensorcast.graph.rewrite import emit, evaluate
from tensorcast.ops.collectives import all_gather
from tensorcast.ops.linear import Linear
from tensorcast.ops.moe import ExpertWeights
from tensorcast.passes.context import PassContext
from tensorcast.passes.linears import read_linear
from tensorcast.passes.shard.placement import Ranges, Split, locate
from tensorcast.passes.shard.plan import ShardingPlan, is_head
from tensorcast.passes.shard.rules import rule_of, why_no_rule_applies
from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.weights.transforms import take, take_nibbles

Weights = TypeVar("Weights", Linear[Node], ExpertWeights[Node])


def _is_contiguous(tensor: torch.Tensor) -> bool:
    """Tell whether a fake tensor is contiguous, and add no guard on its sizes."""
    return same_layout(tensor, tensor.new_empty(tensor.shape))


def _blocking_op(reader: Node) -> Node | None:
    """Return the op that no rule can split, if `reader` is one or leads to one through views and pointwise ops."""
    seen = {reader}
    pending = [reader]
    while pending:
        node = pending.pop(0)
        if not isinstance(node.target, OpOverload) or not fake_tensors(node):
            continue
        if why_no_rule_applies(node) and not is_ours(node):  # our quantizers and experts need whole rows by design
            return node
        if node.target.is_view or rule_of(node) == "pointwise":
            pending += [user for user in node.users if user not in seen]
            seen.update(node.users)
    return None


class LocalGraph:
    """Edits a graph for one rank. Each method inserts its new nodes just before the node `before` or `node`."""

    def __init__(self, plan: ShardingPlan, context: PassContext) -> None:
        self.plan = plan
        self.context = context
        self._all_gathers: dict[Node, Node] = {}
        self._unsharded = {node: fake_tensors(node)[0] for node in plan.splits}
        # The caller can observe the strides of these values, which their all-gather must restore.
        self._observed = {node for node in plan.splits if "pinned" in root_of(node).meta}

    def own_index(self, split: Split) -> int:
        """Return this rank's position in the group of a split."""
        return self.context.rank % split.ranks

    def take_ranges(self, x: Node, dim: int, ranges: Ranges, before: Node) -> Node:
        """Return some ranges of one axis. A weight is sliced once, ahead of time, so the whole can be freed."""
        if ranges == ((0, shape_of(x)[dim]),):
            return x
        stays_whole = dim == 0 and any(is_op(user, aten.embedding) for user in x.users)  # a tied embedding table
        if is_constant(x) and not (stays_whole and len(ranges) == 1):
            return emit(before, take, x, dim, ranges)
        parts = [emit(before, aten.slice.Tensor, x, dim, start, stop, 1) for start, stop in ranges]
        return parts[0] if len(parts) == 1 else emit(before, aten.cat.default, parts, dim)

    def _report_all_gather(self, reader: Node) -> None:
        blocker = _blocking_op(reader)
        if blocker is None:
            self.context.skip(reader, "it needs a split value whole, so the ranks all-gather it")
        else:
            self.context.skip(blocker, f"{why_no_rule_applies(blocker)}, so the ranks all-gather its input")

    def whole(self, x: Node, before: Node, planned: bool = False) -> Node:
        """Return the whole of a value, by an all-gather if it is split. The report names any that is not `planned`."""
        split = self.plan.splits.get(x)
        if split is None:
            return x
        if x in self._all_gathers:
            return self._all_gathers[x]
        everything = ((0, self._unsharded[x].shape[split.dim]),)
        result = x
        if split.ranks == 1 or any(own != everything for own in split.ranges):
            result = emit(before, all_gather, x, split.dim, split.sizes, 1)
            result = self.take_ranges(result, split.dim, locate(everything, split.gathered) or (), before)
            if not planned and before.op != "output" and not is_head(x):
                self._report_all_gather(before)
        if x in self._observed and not planned:
            meta_of(result)["pinned"] = self._unsharded[x]
        self._all_gathers[x] = result
        return result

    def slice_of(self, x: Node, wanted: Split | None, before: Node) -> Node:
        """Return this rank's slice of a value, or the whole if `wanted` is None. It all-gathers only if it must."""
        held = self.plan.splits.get(x)
        if held and not is_tensor(x):  # a scan, whose users take its results as they are split
            return x
        if held and wanted and (wanted.dim, wanted.ranks) == (held.dim, held.ranks):
            positions = [locate(want, have) for want, have in zip(wanted.ranges, held.ranges, strict=True)]
            if None not in positions:  # on every rank, since all must agree on whether there is a collective
                return self.take_ranges(x, held.dim, positions[self.own_index(held)] or (), before)
        x = self.whole(x, before)
        if wanted is None:
            return x
        return self.take_ranges(x, wanted.dim, wanted.ranges[self.own_index(wanted)], before)

    def _dense_if_whole_was(self, x: Node, local: Node, before: Node) -> Node:
        """Copy a strided slice of a contiguous value, because a user's op may rely on what it got unsharded."""
        whole = self._unsharded.get(x, fake_tensor(x))
        if _is_contiguous(whole) and not _is_contiguous(fake_tensor(local)):
            return emit(before, aten.clone.default, local, memory_format=torch.contiguous_format)
        return local

    def localize(self, node: Node) -> None:
        """Give a node the slices of its inputs that the plan names, and the whole of the others."""
        wanted = self.plan.input_splits.get(node, {})
        local_inputs = {x: self.slice_of(x, wanted.get(x), node) for x in node.all_input_nodes}
        split = self.plan.splits.get(node)
        is_split_custom_op = split is not None and is_custom_op(node)
        if is_split_custom_op:
            local_inputs |= {x: self._dense_if_whole_was(x, local_inputs[x], node) for x in wanted}
        node.args = map_arg(node.args, local_inputs.__getitem__)
        node.kwargs = map_arg(node.kwargs, local_inputs.__getitem__)
        if is_split_custom_op:
            pin_inputs([node])
        if split is None:
            return
        size = split.sizes[self.own_index(split)]
        _resize_arguments(node, split, size)
        meta_of(node).pop("pinned", None)
        meta_of(node)["placement"] = split
        _evaluate_slice(node, split.dim, size)

    def split_cache(self, cache: Node, before: Node) -> None:
        """Replace a KV cache input, or a recurrent state, by this rank's heads of it."""
        split = self.plan.splits.pop(cache)
        local = emit(before, take, cache, split.dim, split.ranges[self.own_index(split)])
        cache.replace_all_uses_with(local, lambda user: user is not local)
        meta_of(local)["placement"] = split
        self.plan.splits[local] = split
        for user in local.users:
            wanted = self.plan.input_splits[user]
            wanted[local] = wanted.pop(cache)

    def row_parallel_weights(self, node: Node, weights: Weights, split: Split) -> Weights:
        """Return this rank's input features of a weight, with the scales and zero points of their groups.

        Only the first rank keeps the bias, so that the all-reduce adds it once.
        """
        if split.ranks == 1:
            return weights
        format = parse_format(weights.format)
        index = self.own_index(split)
        last_axis = ndim_of(weights.weight) - 1
        if format.is_4bit:
            weight = emit(node, take_nibbles, weights.weight, split.ranges[index])
        else:
            weight = self.slice_of(weights.weight, split.on(last_axis), node)
        weights = weights._replace(weight=weight, bias=weights.bias if index == 0 else None)
        if not format.group:
            return weights
        scales, group = split.for_scales(last_axis, format.group)
        return weights._replace(
            scale=self._optional_slice(weights.scale, scales, node),
            zero=self._optional_slice(weights.zero, scales, node),
            format=str(format._replace(group=group)),
        )

    def column_parallel_experts(self, node: Node, weights: ExpertWeights[Node], split: Split) -> ExpertWeights[Node]:
        """Return this rank's output features of every expert's weight."""
        format = parse_format(weights.format)
        scales, tile_rows = split.for_scales(1, max(format.rows, 1))
        return weights._replace(
            weight=self.slice_of(weights.weight, split, node),
            global_scale=self._optional_slice(weights.global_scale, split, node),
            bias=self._optional_slice(weights.bias, split, node),
            scale=self._optional_slice(weights.scale, scales, node),
            zero=self._optional_slice(weights.zero, scales, node),
            format=str(format._replace(rows=min(format.rows, tile_rows))),
        )

    def _optional_slice(self, x: Node | None, wanted: Split, before: Node) -> Node | None:
        return None if x is None else self.slice_of(x, wanted, before)


def _resize_arguments(node: Node, split: Split, size: int) -> None:
    """Update the arguments that state the size of the split axis, which is `size` on this rank."""
    linear = read_linear(node)
    if is_op(node, aten.reshape, aten.expand):
        name = "shape" if is_op(node, aten.reshape) else "size"
        shape = list_arg(node, name)
        shape[split.dim] = size
        set_arg(node, name, shape)
    elif is_op(node, aten.slice) and int_arg(node, "dim") % ndim_of(node) == split.dim:
        node.args = (first_input(node), split.dim, 0, size, 1)
    elif linear and parse_format(linear.format).rows > 1:
        format = parse_format(linear.format)
        _, tile_rows = split.for_scales(0, format.rows)
        set_arg(node, "format", str(format._replace(rows=tile_rows)))


def _evaluate_slice(node: Node, dim: int, size: int) -> None:
    """Recompute a node's fake value from its sliced inputs, and check the result, which catches many wrong rules."""
    expected = list(fake_tensors(node)[0].shape)
    expected[dim] = size
    problem = f"the sharding rule of {op_name(node.target)} is wrong for axis {dim}"
    try:
        evaluate(node)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise TensorcastError(f"{problem}: the op fails on the slices of its inputs: {first_line(error)}") from error
    found = fake_tensors(node)[0].shape
    # The other axes are not compared, because they may now count the tokens of several DP ranks.
    if len(found) != len(expected) or not same(found[dim], size):
        raise TensorcastError(f"{problem}: the slices of its inputs give shape {list(found)}, not {expected}")
