"""Proves from a graph's ops that each token's result depends on no other token, except through the paged ops.

The token axis is the one whose size is the step's symbolic token count. An op may touch it only if a rule here shows
that it keeps each token's values in that token's row. So an op without a rule sends the model to transformers' loop.
"""

import math
import operator
from collections.abc import Callable

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from tensorcast.graph.aliasing import root_of, written_by
from tensorcast.graph.nodes import (
    SCALARS,
    aten,
    expression,
    fake_tensor,
    fake_value,
    first_input,
    int_arg,
    is_op,
    is_ours,
    is_pointwise,
    list_arg,
    named_args,
    ndim_of,
    op_name,
    outputs_of,
    same,
    shape_of,
    tensors_in,
)
from tensorcast.ops.attention import ATTENTIONS
from tensorcast.ops.paged import paged_bias, paged_mask
from tensorcast.ops.recurrent_ops import PAGED_RECURRENT
from tensorcast.ops.sparse import index_scores, selection_mask, top_keys

# Ops that take a shape, and give every token the same values.
NEW_TENSORS = aten.zeros, aten.ones, aten.full, aten.new_zeros, aten.new_ones, aten.new_full
TAKE_SIZES = *NEW_TENSORS, aten.reshape, aten.expand, aten.repeat, paged_mask, paged_bias, selection_mask
# Ops that keep tokens apart whenever their result has exactly one token axis.
KEEP_ROWS = (
    *(aten.transpose, aten.permute, aten.t, aten.mT, aten.movedim, aten.unsqueeze, aten.stack, aten.expand),
    *(aten.repeat, aten.alias, aten.detach, aten.copy_, aten.fill_, aten.zero_, aten.masked_fill_, aten.outer),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.one_hot, aten.floor_divide),
    *(aten.__and__, aten.__or__, aten.relu6, aten.hardswish, aten.log_sigmoid, aten.max.other, aten.min.other),
    *(aten.layer_norm, aten.rms_norm, operator.getitem),
)
# Ops that work along the axes in their `dim` or `dims`, or along all if that is empty.
ALONG_AXES = (
    *(aten.sum, aten.mean, aten.prod, aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin),
    *(aten.var, aten.std, aten.var_mean, aten.norm, aten.linalg_norm, aten.linalg_vector_norm, aten.logsumexp),
    *(aten.softmax, aten.log_softmax, aten.cumsum, aten.flip, aten.roll, aten.topk, aten.sort, aten.any, aten.all),
    *(aten.slice, aten.select, aten.narrow, aten.cat, aten.glu, aten.repeat_interleave.self_int),
    *(aten.gather, aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_),
)


def is_cache_length(node: object) -> bool:
    """Tell whether a node stands for the cache's length, of which each sequence has its own."""
    if not is_op(node, aten.sub) or not is_op(node.args[1], aten.arange):
        return False
    return root_of(first_input(node)).op == "placeholder"


def _makes_positions(arange: Node) -> bool:
    """Tell whether an `arange` is only added to the cache's length, which gives the tokens' positions."""
    return all(
        is_cache_length(user) or (user.target is aten.add.Tensor and any(map(is_cache_length, user.args)))
        for user in arange.users
    )


class _TokenAxis:
    """Follows the token axis through a graph, with one rule for each family of ops."""

    def __init__(self, token_data: Node, logits_indices: Node) -> None:
        self.logits_indices = logits_indices
        self.counts = {expression(shape_of(token_data)[1]), expression(shape_of(logits_indices)[0])}
        self.cache_written = False
        self.rules: list[tuple[tuple[object, ...], Callable[[Node], bool]]] = [
            (KEEP_ROWS, lambda node: True),
            (ALONG_AXES, self._works_along_other_axes),
            ((aten.reshape,), self._reshapes_within_rows),
            ((aten.linear, aten.matmul, aten.mm, aten.bmm), self._contracts_channels),
            ((aten.einsum,), lambda node: sum(map(self.has_tokens, list_arg(node, "tensors"))) == 1),
            ((aten.embedding,), lambda node: not self.has_tokens(first_input(node))),
            ((aten.index_select,), self._selects_within_rows),
            ((aten.index,), self._indexes_within_rows),
            ((aten.pad, aten.constant_pad_nd), self._pads_later_axes),
            # `check_graph` sees that these follow the block table.
            ((paged_mask, paged_bias, index_scores, top_keys, selection_mask, *ATTENTIONS), lambda node: True),
        ]

    def _token_sizes(self, tensor: Tensor) -> dict[int, sympy.Expr]:
        """Return, by axis, the sizes that depend on the number of tokens or of logits."""
        sizes = enumerate(map(expression, tensor.shape))
        return {axis: size for axis, size in sizes if size.free_symbols & self.counts}

    def has_tokens(self, node: object) -> bool:
        return any(map(self._token_sizes, tensors_in(fake_value(node))))

    def _axis(self, node: object) -> int | None:
        return next(iter(self._token_sizes(tensors_in(fake_value(node))[0])), None)

    def _has_one_axis(self, tensor: Tensor) -> bool:
        sizes = list(self._token_sizes(tensor).values())
        return len(sizes) == 1 and sizes[0] in self.counts

    def _works_along_other_axes(self, node: Node) -> bool:
        arguments = named_args(node)
        given = arguments.get("dim", arguments.get("dims"))
        axes = [given] if isinstance(given, int) else given
        sources = [source for source in node.all_input_nodes if isinstance(fake_value(source), Tensor)]
        token_axes = {self._axis(source) for source in sources}
        if not axes or len(token_axes) > 1:
            return False
        return token_axes.isdisjoint(axis % ndim_of(sources[0]) for axis in axes)

    def _reshapes_within_rows(self, node: Node) -> bool:
        source = first_input(node)
        outer_size_before = math.prod(shape_of(source)[: self._axis(source)])
        outer_size_after = math.prod(shape_of(node)[: self._axis(node)])
        return self.has_tokens(source) and same(outer_size_before, outer_size_after)

    def _contracts_channels(self, node: Node) -> bool:
        return isinstance(shape_of(first_input(node))[-1], int)

    def _selects_within_rows(self, node: Node) -> bool:
        source = first_input(node)
        return self._axis(source) != int_arg(node, "dim") % ndim_of(source)

    def _indexes_within_rows(self, node: Node) -> bool:
        """Allow a lookup in a table, a choice of channels that all tokens share, and the selection of logits."""
        source = first_input(node)
        given = {axis: index for axis, index in enumerate(list_arg(node, "indices")) if index is not None}
        if not self.has_tokens(source):
            return True
        if given == {self._axis(source): self.logits_indices}:
            return True
        return self._axis(source) not in given and not any(map(self.has_tokens, given.values()))

    def _pads_later_axes(self, node: Node) -> bool:
        padded_axes = len(list_arg(node, "pad")) // 2
        return self._axis(node) in range(ndim_of(node) - padded_axes)

    def _keeps_rows(self, node: Node) -> bool:
        if not all(map(self._has_one_axis, tensors_in(fake_value(node)))):
            return is_op(node, *NEW_TENSORS) and not self.has_tokens(node)
        for targets, rule in self.rules:
            if is_op(node, *targets):
                return rule(node)
        if is_ours(node):  # norms, RoPE, activations, routers and experts all work on the last axis
            sources = filter(self.has_tokens, node.all_input_nodes)
            return all(isinstance(tensor.shape[-1], int) for x in sources for tensor in tensors_in(fake_value(x)))
        return is_pointwise(node) or is_op(node, *NEW_TENSORS)

    def describe_mixing(self, node: Node) -> str | None:
        """Say why an op may depend on the rest of the step. Call it on the nodes in their order."""
        name = op_name(node.target)
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            return f"{name} in it draws random numbers"
        if getattr(node.target, "namespace", "aten") not in ("aten", "tensorcast"):
            return f"it calls {name}, which may do anything"
        if is_op(node, *PAGED_RECURRENT):
            return None if self._axis(node) == 1 else f"{name} in it does not run along the tokens of a step"
        if any(root_of(target).op == "placeholder" for target in written_by(node)):
            self.cache_written = self.cache_written or is_op(node, aten.index_copy_)
            return None if is_op(node, aten.index_copy_) else f"{name} in it writes to state that outlives a step"
        if is_op(node, aten.arange) and self.has_tokens(node):
            # Once a layer has written, transformers' cache counts the new tokens in its length.
            is_right = node.target is aten.arange.default and _makes_positions(node) and not self.cache_written
            return None if is_right else "it numbers the tokens of a step with arange"
        if not is_op(node, *TAKE_SIZES) and any(isinstance(fake_value(x), SCALARS) for x in node.all_input_nodes):
            return f"{name} in it takes a count of tokens as a number"
        if self.logits_indices in node.all_input_nodes and not is_op(node, aten.index):
            return f"{name} in it reads logits_to_keep"
        if any(map(self.has_tokens, (node, *node.all_input_nodes))) and not self._keeps_rows(node):
            return f"{name} in it may mix the tokens of a step"
        return None


def describe_token_mixing(graph: Graph, token_data: Node, logits_indices: Node) -> str | None:
    """Describe the first op that may mix tokens, in a recognized graph with the given inputs of a step."""
    axis = _TokenAxis(token_data, logits_indices)
    if len(axis.counts) < 2 or not all(count.is_Symbol for count in axis.counts):
        return "its code fixes the number of tokens in a step"
    for node in graph.nodes:
        if node.op == "call_function" and not isinstance(fake_value(node), SCALARS):
            reason = axis.describe_mixing(node)
            if reason:
                return reason
    logits = fake_tensor(outputs_of(graph)[0])
    if not same(logits.shape[0], shape_of(logits_indices)[0]):
        return "its logits are not those that logits_to_keep asks for"
    return None
