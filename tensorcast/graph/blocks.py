"""Finds the repeated layers of a graph and outlines each into calls of one block, which is then compiled once.

The graph is cut into segments after each residual add. Two segments are the same block if all their ops, constants,
connections, shapes, strides and quantization schemes agree. Names play no part.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tensorcast.graph.aliasing import storages
from tensorcast.graph.meta import meta_of, module_of
from tensorcast.graph.nodes import (
    alike,
    aten,
    fake_tensors,
    fake_value,
    inputs_of,
    is_op,
    is_tensor,
    same,
    sole_user,
    symbol_inputs,
)
from tensorcast.graph.program import Program
from tensorcast.graph.subgraphs import Subgraph

MATMULS = aten.linear, aten.matmul, aten.addmm, aten.mm, aten.bmm, aten.conv1d, aten.conv2d, aten._grouped_mm
INPUT_META = ("role", "name", "written", "scheme")  # the keys that a block's inputs take from their first arguments
SizeInputs = Mapping[sympy.Symbol, Node]


class Segment(NamedTuple):
    """A candidate for a block."""

    subgraph: Subgraph
    signature: Hashable  # equal for segments that are the same block, and unique for one that cannot be a block

    @property
    def nodes(self) -> list[Node]:
        return self.subgraph.nodes


def _is_sum(node: Node | None) -> bool:
    return is_op(node, aten.add.Tensor) and len(node.all_input_nodes) == 2 and alike(*node.all_input_nodes)


def _is_residual(terms: list[int], matmuls: int) -> bool:
    """Tell whether one term of a sum is computed from another through a matmul. Each term is its set of ancestors."""
    for stream, branch in itertools.combinations(sorted(terms), 2):
        derives_from_stream = stream & branch == stream
        if derives_from_stream and branch & ~stream & matmuls:
            return True
    return False


def _scales_stream(node: Node, total: Node) -> bool:
    """Tell whether a node multiplies a residual sum, which nothing else reads, by an input of one number."""
    if not is_op(node, aten.mul.Tensor) or sole_user(total) is not node:
        return False
    factors = [source for source in node.all_input_nodes if source is not total and source.op == "placeholder"]
    return any(is_tensor(factor) and same(fake_tensors(factor)[0].numel(), 1) for factor in factors)


def cut_at_residuals(graph: Graph) -> list[list[Node]]:
    """Return runs of nodes that each end in a residual add: x + f(x) and any further terms, with a matmul inside f.

    A learned scaling of that sum stays in its run, so that it can be fused with the add.
    """
    ancestors: dict[Node, int] = {}  # Sets of nodes are bit masks, with one bit for each position in the graph.
    open_sums: dict[Node, list[int]] = {}  # the terms of the sums that only feed another sum
    matmuls = 0
    runs: list[list[Node]] = []
    current: list[Node] = []
    for index, node in enumerate(graph.nodes):
        ancestors[node] = 1 << index
        for source in node.all_input_nodes:
            ancestors[node] |= ancestors[source]
        if is_op(node, *MATMULS):
            matmuls |= 1 << index
        if node.op == "call_function":
            continues_run = runs and not current and _scales_stream(node, runs[-1][-1])
            (runs[-1] if continues_run else current).append(node)
        if not _is_sum(node):
            continue
        terms = [term for source in node.all_input_nodes for term in open_sums.get(source, [ancestors[source]])]
        if _is_sum(sole_user(node)):
            open_sums[node] = terms
        elif _is_residual(terms, matmuls):
            runs.append(current)
            current = []
    return runs


def _input_meta(node: Node) -> dict[str, object]:
    """Return the metadata that a block keeps about an input.

    The first layer's residual stream may be a graph input. It gets none, so that the layer equals the others.
    """
    meta = meta_of(node)
    is_plain_input = meta.get("role") == "input" and not meta["written"]
    if is_plain_input and any(is_op(user, aten.add.Tensor) for user in node.users):
        return {}
    return {key: node.meta[key] for key in INPUT_META if key in node.meta}


def _inputs_signature(subgraph: Subgraph) -> Hashable:
    """Describe the inputs' layouts, roles and shared memory, with symbolic sizes numbered by first use."""
    renamed = {symbol: sympy.Symbol(f"size{index}") for index, symbol in enumerate(subgraph.symbols)}
    memories: dict[frozenset[int], int] = {}

    def describe_size(size: object) -> object:
        return (size.node.expr.xreplace(renamed), size.node.hint) if isinstance(size, torch.SymInt) else size

    def describe(node: Node) -> Hashable:
        layouts = tuple((t.dtype, t.device, *map(describe_size, (*t.shape, *t.stride()))) for t in fake_tensors(node))
        memory = memories.setdefault(frozenset(storages(node)), len(memories))
        meta = _input_meta(node)
        value = layouts or describe_size(fake_value(node))
        return value, memory, meta.get("role"), meta.get("written"), meta.get("scheme")

    return tuple(map(describe, subgraph.inputs))


def _ops_signature(subgraph: Subgraph) -> Hashable:
    """Describe the ops, their arguments and the outputs, with nodes numbered by position."""
    numbers = {node: index for index, node in enumerate([*subgraph.inputs, *subgraph.nodes])}

    def describe(node: Node) -> Hashable:
        arguments = repr(map_arg((node.args, node.kwargs), lambda source: {"node": numbers[source]}))
        return node.target, arguments, meta_of(node).get("scheme"), meta_of(node).get("part")

    return tuple(map(describe, subgraph.nodes)), tuple(numbers[node] for node in subgraph.outputs)


def _segment(nodes: list[Node], sizes: SizeInputs) -> Segment:
    subgraph = Subgraph.of(nodes, sizes)
    returns_view = storages(*subgraph.outputs) & storages(*subgraph.inputs)
    if returns_view or not all(map(is_tensor, subgraph.outputs)):
        return Segment(subgraph, object())
    return Segment(subgraph, (_ops_signature(subgraph), _inputs_signature(subgraph)))


def _count(segments: list[Segment], program: Program) -> Counter[Hashable]:
    """Count how often each signature runs in the full model."""
    counts: Counter[Hashable] = Counter()
    for segment in segments:
        counts[segment.signature] += program.copies_of(module_of(segment.nodes[-1]))
    return counts


def _within_last_layer(nodes: list[Node], program: Program) -> list[Node]:
    """Cut a run to its last layer, because each layer of a shortened model stands for its own number of layers."""
    last = program.layer_of(nodes[-1])
    return list(itertools.takewhile(lambda node: program.layer_of(node) == last, reversed(nodes)))[::-1]


def find_blocks(program: Program) -> list[list[Segment]]:
    """Return the instances of each block that occurs more than once."""
    graph = program.top.graph
    sizes = symbol_inputs(graph)
    segments = [_segment(_within_last_layer(run, program), sizes) for run in cut_at_residuals(graph)]
    counts = _count(segments, program)
    lengths = sorted({len(segment.nodes) for segment in segments}, reverse=True)
    for index, segment in enumerate(segments):
        # The first layer comes joined to the embedding and the masks, so try its tail.
        if counts[segment.signature] == 1:
            tails = (_segment(segment.nodes[-length:], sizes) for length in lengths if length < len(segment.nodes))
            segments[index] = next((tail for tail in tails if tail.signature in counts), segment)
    groups = defaultdict(list)
    for segment in _join_halves(segments, sizes, program):
        groups[segment.signature].append(segment)
    return [group for group in groups.values() if _count(group, program).total() > 1]


def _join_halves(segments: list[Segment], sizes: SizeInputs, program: Program) -> list[Segment]:
    """Join attention to the MLP that always follows it, so that fusions can cross the residual add between them."""
    followers: dict[Hashable, set[Hashable]] = defaultdict(set)
    for segment, following in itertools.zip_longest(segments, segments[1:]):
        is_adjacent = (
            following is not None
            and _next_op(segment.nodes[-1]) is following.nodes[0]
            and program.layer_of(segment.nodes[-1]) == program.layer_of(following.nodes[-1])
        )
        followers[segment.signature].add(following.signature if is_adjacent else None)
    counts = _count(segments, program)
    layer_start = next((segment.signature for segment in segments if counts[segment.signature] > 1), None)
    joined = []
    remaining = iter(segments)
    for segment in remaining:
        after = followers[segment.signature]
        has_one_partner = len(after) == 1 and not after & {None, segment.signature, layer_start}
        if counts[segment.signature] > 1 and has_one_partner:
            segment = _segment(segment.nodes + next(remaining).nodes, sizes)
        joined.append(segment)
    return joined


def _next_op(node: Node) -> Node:
    node = node.next
    while node.op == "get_attr":
        node = node.next
    return node


def _build_block(subgraph: Subgraph) -> GraphModule:
    block = subgraph.extract()
    for inner, outer in zip(inputs_of(block.graph), subgraph.inputs, strict=True):
        inner.meta |= _input_meta(outer)
    return block


def outline_blocks(program: Program) -> int:
    """Replace repeated segments by calls of blocks, and return the number of calls."""
    groups = find_blocks(program)
    instances = []
    for number, group in enumerate(groups):
        name = f"block{number}"
        program.top.add_module(name, _build_block(group[0].subgraph))
        instances += [(segment.subgraph, name, group[0].nodes) for segment in group]
    replaced: dict[Node, Node] = {}
    for subgraph, name, block_nodes in sorted(instances, key=lambda instance: instance[0].nodes[0]):
        call, items = subgraph.replace_with(name, [replaced.get(node, node) for node in subgraph.inputs])
        module = module_of(subgraph.nodes[-1])
        paths = {module_of(a): module_of(b) for a, b in zip(block_nodes, subgraph.nodes, strict=True)}
        call.meta = {"val": tuple(map(fake_value, subgraph.outputs)), "module": module, "modules": paths}
        for output, item in zip(subgraph.outputs, items, strict=True):
            item.meta = {"val": fake_value(output), "module": module}
            replaced[output] = item
    return len(instances)
