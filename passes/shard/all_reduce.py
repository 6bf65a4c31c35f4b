"""Inserts the all-reduce that turns the partial sums of a row-parallel linear, or of split experts, into a value.

Partial sums that are added to each other, such as those of routed and shared experts, share one all-reduce.
"""

from typing import NamedTuple

from torch.fx import Graph, Node

from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import (
    alike,
    arg,
    aten,
    first_input,
    has_arg,
    is_op,
    is_tensor,
    item_of,
    same_shape,
    shape_of,
    sole_user,
)
from tensorcast.graph.rewrite import emit
from tensorcast.ops.collectives import all_reduce, reduce_scatter
from tensorcast.ops.linear import fused_linear
from tensorcast.ops.moe import moe
from tensorcast.passes.matchers import tensor_orders
from tensorcast.passes.shard.placement import PARTIAL
from tensorcast.passes.shard.token_exchange import TokenExchange, flatten_tokens, is_token_reshape
from tensorcast.utils.errors import TensorcastError


class LocalResult(NamedTuple):
    """What this rank has computed for the tokens of its group of `group_size` ranks."""

    node: Node
    group_size: int
    is_partial: bool  # the value is the sum of `node` over the group

    def marked(self, node: Node) -> Node:
        """Give a node that holds this result its placement, and return it."""
        if self.is_partial:
            meta_of(node)["placement"] = PARTIAL
        return node

    def flattened(self, before: Node) -> Node:
        return self.marked(flatten_tokens(self.node, before))


class AllReduceInserter:
    def __init__(self, exchange: TokenExchange) -> None:
        self.exchange = exchange
        self.sources: dict[Node, LocalResult] = {}  # for each value that took a collective, what it was made from

    def insert_all_reduce(self, result: LocalResult, node: Node) -> None:
        """Replace `node` by the all-reduce of a partial sum, and bring its tokens back to their TP group."""
        total = result.node
        if result.is_partial:
            total = emit(node, all_reduce, result.marked(result.node), result.group_size)
        total = self.exchange.bring_back(total, result.group_size, shape_of(node), node)
        self.exchange.substitute(node, total)
        if result.is_partial or result.group_size != self.exchange.tp_size:
            self.sources[total] = result

    def delay_past(self, node: Node) -> None:
        """Move the all-reduces before `node` to after it, if it is linear in their results and their only user."""
        result = self._on_local_results(node)
        if result is not None:
            self.insert_all_reduce(result, node)  # the earlier all-reduces are now dead code

    def _source(self, value: object) -> LocalResult | None:
        return self.sources.get(value) if isinstance(value, Node) and sole_user(value) else None

    def _on_local_results(self, node: Node) -> LocalResult | None:
        """Compute a reshape, a sum or a product with a gate before the all-reduce."""
        if is_token_reshape(node):
            return self._source(first_input(node))
        if not is_op(node, aten.add.Tensor, aten.mul.Tensor):
            return None
        for a, b in tensor_orders(node, node.target):
            first = self._source(a)
            second = self._source(b)
            if first is None or a is b or not alike(a, node):
                continue
            if is_op(node, aten.add) and second and alike(a, b) and _same_group(first, second):
                return first._replace(node=emit(node, node.target, first.flattened(node), second.flattened(node)))
            if second is None and _is_gate_before_add(node, b):
                gate = self.exchange.send(b, first.group_size, node)
                return first._replace(node=emit(node, node.target, first.flattened(node), gate))
        return None


def _same_group(a: LocalResult, b: LocalResult) -> bool:
    return a.group_size == b.group_size and a.is_partial == b.is_partial


def _is_gate_before_add(node: Node, factor: Node) -> bool:
    """Tell whether a node multiplies each token by one number and is then added, as a gated shared expert is."""
    if not (is_op(node, aten.mul) and is_tensor(factor) and is_op(sole_user(node), aten.add.Tensor)):
        return False
    return same_shape(shape_of(factor), (*shape_of(node)[:-1], 1))


def _is_partial(value: object) -> bool:
    result = item_of(value, 0) if is_op(value, fused_linear) else value
    return isinstance(result, Node) and meta_of(result).get("placement") == PARTIAL


def _is_linear_in(user: Node, partial: Node) -> bool:
    if is_op(user, fused_linear, moe):
        addends = [arg(user, name) for name in ("residual", "stream") if has_arg(user, name)]
        return partial in addends and arg(user, "x") is not partial
    if is_op(user, aten.add.Tensor, aten.mul.Tensor):
        both_partial = _is_partial(arg(user, "self")) and _is_partial(arg(user, "other"))
        return both_partial == is_op(user, aten.add.Tensor)
    return is_op(user, aten.reshape)


def check_placements(graph: Graph) -> None:
    """Raise an error if a partial sum is used before its all-reduce, except by being scaled or added to another."""
    for node in graph.nodes:
        if meta_of(node).get("placement") != PARTIAL:
            continue
        for user in node.users:
            stays_partial = _is_partial(user) and _is_linear_in(user, node)
            if not stays_partial and not is_op(user, all_reduce, reduce_scatter):
                where = "the graph's output" if user.op == "output" else user.name
                raise TensorcastError(f"the partial sum {node.name} reaches {where} before an all-reduce")
