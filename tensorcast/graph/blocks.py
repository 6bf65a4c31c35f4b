"""Finds the stretches of a graph that repeat, and turns each into calls of one block.

A graph is cut after each residual sum. Two stretches are the same block when every op, constant, connection, shape,
stride and planned format agrees; no name is looked at.
"""

import itertools
import operator
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from tensorcast.graph.aliasing import storages
from tensorcast.graph.nodes import alike, aten, is_op, sole_user, symbol_inputs, symbols_in, tensors_in, val
from tensorcast.graph.program import Program
from tensorcast.graph.rewrite import emit

PRODUCTS = aten.linear, aten.matmul, aten.addmm, aten.mm, aten.bmm, aten.conv1d, aten.conv2d, aten._grouped_mm
INPUT_FACTS = ("role", "name", "written", "scheme")


@dataclass
class Stretch:
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    signature: Any  # equal for stretches that are the same block; unique for one that cannot be a block


def _is_sum(node: Any) -> bool:
    return is_op(node, aten.add.Tensor) and len(node.all_input_nodes) == 2 and alike(*node.all_input_nodes)


def _segments(graph: Graph) -> list[list[Node]]:
    """Runs of nodes that end in a residual sum: x + f(x) and any further terms, with a matrix product inside f."""
    ancestors: dict[Node, int] = {}  # sets of nodes, as bits
    unfinished: dict[Node, list[int]] = {}  # the terms of sums that only feed another sum
    products, segments, current = 0, [], []
    for index, node in enumerate(graph.nodes):
        ancestors[node] = 1 << index
        for source in node.all_input_nodes:
            ancestors[node] |= ancestors[source]
        products |= is_op(node, *PRODUCTS) << index
        if node.op == "call_function":
            current.append(node)
        if not _is_sum(node):
            continue
        terms = [term for source in node.all_input_nodes for term in unfinished.get(source, [ancestors[source]])]
        if _is_sum(sole_user(node)):
            unfinished[node] = terms
        elif any(x & f == x and f & ~x & products for x, f in itertools.combinations(sorted(terms), 2)):
            segments.append(current)
            current = []
    return segments


def _input_facts(node: Node) -> dict[str, Any]:
    """The first layer's stream may be a graph input, and that should not set it apart from the others."""
    plain = node.meta.get("role") == "input" and not node.meta["written"]
    if plain and any(is_op(user, aten.add.Tensor) for user in node.users):
        return {}
    return {key: node.meta[key] for key in INPUT_FACTS if key in node.meta}


def _describe(nodes: list[Node], sizes: dict[sympy.Symbol, Node]) -> Stretch:
    inside = {node: index for index, node in enumerate(nodes)}
    used = list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside))
    outputs = [node for node in nodes if any(user not in inside for user in node.users)]
    symbols = list(dict.fromkeys(symbol for source in used for symbol in symbols_in(val(source))))
    inputs = list(dict.fromkeys([*(sizes[symbol] for symbol in symbols if symbol in sizes), *used]))
    if storages(*outputs) & storages(*inputs) or not all(isinstance(val(node), torch.Tensor) for node in outputs):
        return Stretch(nodes, inputs, outputs, object())
    renamed = {symbol: sympy.Symbol(f"size{index}") for index, symbol in enumerate(symbols)}
    outside = {node: index for index, node in enumerate(inputs)}
    memories: dict[Any, int] = {}

    def size(value: Any) -> Any:
        return (value.node.expr.xreplace(renamed), value.node.hint) if isinstance(value, torch.SymInt) else value

    def fact(node: Node) -> Any:
        tensors = [(t.dtype, t.device, *map(size, (*t.shape, *t.stride()))) for t in tensors_in(val(node))]
        memory = memories.setdefault(frozenset(storages(node)), len(memories))
        return (
            tuple(tensors) or size(val(node)),
            memory,
            tuple(_input_facts(node).get(key) for key in ("role", "written", "scheme")),
        )

    def operand(value: Any) -> Any:
        return (inside.get(value), outside.get(value)) if isinstance(value, Node) else value

    ops = tuple(
        (
            node.target,
            repr(map_aggregate((node.args, node.kwargs), operand)),
            node.meta.get("scheme"),
            node.meta.get("part"),
        )
        for node in nodes
    )
    return Stretch(nodes, inputs, outputs, (ops, tuple(map(fact, inputs)), tuple(inside[node] for node in outputs)))


def _counts(stretches: list[Stretch], program: Program) -> Counter[Any]:
    counts: Counter[Any] = Counter()
    for stretch in stretches:
        counts[stretch.signature] += program.copies_of(stretch.nodes[-1].meta["module"])
    return counts


def _in_one_layer(nodes: list[Node], program: Program) -> list[Node]:
    """Layers that stand for different numbers of others share no stretch."""
    last = program.layer_of(nodes[-1])
    return list(itertools.takewhile(lambda node: program.layer_of(node) == last, reversed(nodes)))[::-1]


def find_blocks(program: Program) -> list[list[Stretch]]:
    """The instances of each block that occurs more than once."""
    graph = program.top.graph
    sizes = symbol_inputs(graph)
    stretches = [_describe(_in_one_layer(segment, program), sizes) for segment in _segments(graph)]
    counts = _counts(stretches, program)
    lengths = sorted({len(stretch.nodes) for stretch in stretches}, reverse=True)
    for index, stretch in enumerate(stretches):
        # The first layer comes joined to the embedding and the masks, so try its tail.
        if counts[stretch.signature] == 1:
            tails = (_describe(stretch.nodes[-n:], sizes) for n in lengths if n < len(stretch.nodes))
            stretches[index] = next((tail for tail in tails if tail.signature in counts), stretch)
    groups = defaultdict(list)
    for stretch in _join_halves(stretches, sizes, program):
        groups[stretch.signature].append(stretch)
    return [group for group in groups.values() if _counts(group, program).total() > 1]


def _join_halves(stretches: list[Stretch], sizes: dict[sympy.Symbol, Node], program: Program) -> list[Stretch]:
    """Join attention to the MLP that always follows it, so that fusions can cross the sum between them."""
    followers = defaultdict(set)
    for stretch, following in itertools.zip_longest(stretches, stretches[1:]):
        adjacent = (
            following is not None
            and _next_op(stretch.nodes[-1]) is following.nodes[0]
            and program.layer_of(stretch.nodes[-1]) == program.layer_of(following.nodes[-1])
        )
        followers[stretch.signature].add(following.signature if adjacent else None)
    counts = _counts(stretches, program)
    opening = next((stretch.signature for stretch in stretches if counts[stretch.signature] > 1), None)
    joined, rest = [], iter(stretches)
    for stretch in rest:
        after = followers[stretch.signature]
        if counts[stretch.signature] > 1 and len(after) == 1 and not after & {None, stretch.signature, opening}:
            stretch = _describe(stretch.nodes + next(rest).nodes, sizes)
        joined.append(stretch)
    return joined


def _next_op(node: Node) -> Node:
    while (node := node.next).op == "get_attr":
        pass
    return node


def _build(stretch: Stretch) -> GraphModule:
    graph, copies = Graph(), {}
    for node in stretch.inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = {"val": val(node)} | _input_facts(node)
    for node in stretch.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in stretch.outputs))
    return GraphModule({}, graph)


def outline_blocks(program: Program) -> None:
    """Replace repeated stretches by calls. A call's `modules` maps the block's module paths to its own."""
    top, graph, groups = program.top, program.top.graph, find_blocks(program)
    for number, group in enumerate(groups):
        top.add_module(f"block{number}", _build(group[0]))
    results: dict[Node, Node] = {}
    calls = [(stretch, number, group[0]) for number, group in enumerate(groups) for stretch in group]
    for stretch, number, model in sorted(calls, key=lambda call: call[0].nodes[0]):
        after = stretch.nodes[-1].next
        with graph.inserting_before(after):
            call = graph.call_module(f"block{number}", tuple(results.get(node, node) for node in stretch.inputs))
        paths = {a.meta["module"]: b.meta["module"] for a, b in zip(model.nodes, stretch.nodes, strict=True)}
        call.meta = {
            "val": tuple(map(val, stretch.outputs)),
            "module": stretch.nodes[-1].meta["module"],
            "modules": paths,
        }
        inside = set(stretch.nodes)
        for index, node in enumerate(stretch.outputs):
            results[node] = emit(after, operator.getitem, call, index)
            results[node].meta["module"] = call.meta["module"]
            node.replace_all_uses_with(results[node], lambda user, inside=inside: user not in inside)  # type: ignore[misc]
        for node in reversed(stretch.nodes):
            graph.erase_node(node)
