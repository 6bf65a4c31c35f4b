"""Sequence parallelism: between the linears, each rank of an attention group keeps a share of the tokens.

An all-reduce becomes a reduce-scatter. Residual sums and norms follow on the share, and what needs all tokens gathers
them. A repeated block takes and gives its residual stream as a share.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tensorcast.graph.aliasing import storages
from tensorcast.graph.nodes import (
    alike,
    args_of,
    aten,
    inputs_of,
    is_op,
    is_pointwise,
    is_tensor,
    same,
    same_shape,
    val,
)
from tensorcast.graph.rewrite import emit, evaluate, has_effect, substitute
from tensorcast.ops.collectives import all_gather, reduce_scatter
from tensorcast.ops.norm import layer_norm, rms_norm
from tensorcast.passes.shard.sums import Term
from tensorcast.passes.shard.tokens import Tokens, as_rows

SHARE = "a share of the tokens"


class Shares:
    def __init__(self, tokens: Tokens) -> None:
        self.tokens, self.ranks, self.index = tokens, tokens.own, tokens.rank % tokens.own
        self.known: dict[Node, Node] = {}  # by the whole value that is gathered from each

    def _count(self, shape: Sequence[Any], index: int) -> Any:
        return (math.prod(shape[:-1]) + self.ranks - 1 - index) // self.ranks

    def _sizes(self, shape: Sequence[Any], before: Node) -> list[Any]:
        return [self.tokens.size(self._count(shape, index), before) for index in range(self.ranks)]

    def _like(self, whole: Any) -> Any:
        return whole.new_empty((self._count(whole.shape, self.index), whole.shape[-1]))

    def of(self, x: Node, before: Node) -> Node:
        if x in self.known:
            return self.known[x]
        sizes = self._sizes(val(x).shape, before)
        start: Any = 0
        for size in sizes[: self.index]:
            start = emit(before, operator.add, start, size) if isinstance(size, Node) else start + size
        rows = emit(before, aten.contiguous.default, as_rows(x, before))
        return emit(before, aten.narrow.default, rows, 0, start, sizes[self.index])

    def gather(self, share: Node, shape: Sequence[Any], before: Node) -> Node:
        share.meta["placement"] = SHARE
        whole = self.tokens.shaped(emit(before, all_gather, share, 0, self._sizes(shape, before), 1), shape, before)
        self.known[whole] = share
        return whole

    def retype(self, node: Node, before: Node) -> None:
        """An input, or a block's result, holds a share from now on."""
        users, shape, written = list(node.users), val(node).shape, storages(node) & self.tokens.written
        node.meta["val"], pinned = self._like(val(node)), node.meta.pop("pinned", None)
        whole = self.gather(node, shape, before)
        whole.meta |= {} if pinned is None else {"pinned": pinned}
        for user in users:
            user.replace_input_with(node, whole)
        if written:
            del self.known[whole]  # the share does not see the write

    def scatter(self, total: Node, term: Term) -> None:
        rows = term._replace(node=as_rows(term.node, total)).marked().node
        share = emit(total, reduce_scatter, rows, 0, self._sizes(val(total).shape, total), self.index)
        substitute(total, self.gather(share, val(total).shape, total))

    def follow(self, node: Node) -> None:
        inputs = node.all_input_nodes
        rowwise = is_op(node, rms_norm, layer_norm) or (is_pointwise(node) and not has_effect(node))
        if not rowwise or self.known.keys().isdisjoint(inputs) or storages(node, *inputs) & self.tokens.written:
            return
        wide = [x for x in inputs if is_tensor(x) and val(x).ndim > 1]
        if all(same_shape(val(x).shape, val(node).shape) for x in wide):
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: self.of(x, node) if x in wide else x)
            substitute(node, self.gather(emit(node, node.target, *args, **kwargs), val(node).shape, node))

    def call(self, node: Node, block: GraphModule) -> None:
        given = [x.meta.get("placement") == SHARE for x in inputs_of(block.graph)]
        node.args = tuple(self.of(x, node) if share else x for x, share in zip(args_of(node), given, strict=True))
        results = [x.meta.get("placement") == SHARE for x in args_of(block.graph.output_node())[0]]
        node.meta["val"] = tuple(self._like(x) if share else x for x, share in zip(val(node), results, strict=True))
        for item in [item for item in node.users if results[args_of(item)[1]]]:
            self.retype(item, item.next)
            evaluate(item)


def share_sequences(module: GraphModule, terms: dict[Node, Term], tokens: Tokens, repeated: bool) -> None:
    """Decode, with one token a sequence, has too little between its linears to gain."""
    graph, shares, nodes = module.graph, Shares(tokens), list(module.graph.nodes)
    terms = {
        total: term
        for total, term in terms.items()
        if total.users and term[1:] == (tokens.own, True) and val(total).ndim > 1 and not same(val(total).shape[-2], 1)
    }
    terms = {total: term for total, term in terms.items() if not storages(total) & tokens.written}
    for stream in inputs_of(graph) if repeated else ():
        summed = "role" not in stream.meta and any(is_op(user, aten.add.Tensor) for user in stream.users)
        if summed and not storages(stream) & tokens.written and any(alike(stream, total) for total in terms):
            shares.retype(stream, inputs_of(graph)[-1].next)
    for node in nodes:
        if node in terms:
            shares.scatter(node, terms[node])
        elif node.op == "call_module":
            shares.call(node, getattr(module, str(node.target)))
        elif node.op == "call_function":
            shares.follow(node)
        elif node.op == "output" and repeated:
            node.args = (tuple(shares.known.get(x, x) for x in args_of(node)[0]),)
