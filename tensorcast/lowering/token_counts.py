"""Exchanges the token counts of the DP ranks once for each call of a graph, on the host, before any kernel starts.

The shard pass adds a `token_counts` node wherever tokens move between DP ranks. Lowering replaces all of them by one
extra input of the graph, so that a step needs one message and can be captured as a CUDA graph.
"""

import operator
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument

from tensorcast.config.parallel import ParallelConfig
from tensorcast.distributed import step_sync
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import aten, fake_value, inputs_of, is_op, list_arg, op_name
from tensorcast.graph.rewrite import erase_dead
from tensorcast.lowering.weight_identity import WeightIdentity
from tensorcast.ops import tokens
from tensorcast.ops.collectives import group_of
from tensorcast.ops.registry import traits_of
from tensorcast.ops.stages import TRANSFERS


def of_any_size(graph: Graph) -> set[Node]:
    """Return the nodes whose shapes depend on other DP ranks' token counts, so that nothing may specialize on them."""
    found: set[Node] = set()
    variable: set[Node] = set()  # those whose results still have such a shape
    for node in graph.nodes:
        if is_op(node, *tokens.COUNTING) or not variable.isdisjoint(node.all_input_nodes):
            found.add(node)
            restores_own_shape = is_op(node, aten.reshape) and -1 not in list_arg(node, "shape")
            if not restores_own_shape:
                variable.add(node)
    return found


def collective_span(node: Node) -> int:
    """Return how many consecutive ranks a collective's group spans, or 0 for any other node."""
    op = meta_of(node).get("op", node.target)
    if not traits_of(op).is_collective:
        return 0
    size, stride = group_of(op, [fake_value(argument) for argument in node.args])
    return size * stride


class _Dispatch(NamedTuple):
    """Where an expert-parallel layer gets the token counts of its ranks from."""

    site: int  # which of the graph's `token_counts` nodes
    groups: tuple[int, ...]  # the other arguments of `tokens.shares`


@dataclass
class Counts:
    """Computes, from a graph's inputs, the extra input that `lift_counts` has added."""

    own_counts: Callable[..., Sequence[int]]  # takes the inputs at `positions`
    positions: list[int]
    structure_hash: int  # of the collectives between DP ranks
    parts_hash: int  # of the layers that they share
    weights: WeightIdentity  # of those layers
    config: ParallelConfig
    dispatches: list[_Dispatch]

    def __call__(self, inputs: Sequence[object]) -> step_sync.Counts:
        own = self.own_counts(*(inputs[position] for position in self.positions))
        config = self.config
        if not config.dp_ranks_share_layers:
            return tuple((count,) for count in own)
        parts = self.parts_hash ^ self.weights(inputs)
        return step_sync.exchange(own, self.structure_hash, config.tensor_parallel_size, config.stage_size, parts)

    def reads_routes(self, counts: step_sync.Counts) -> bool:
        """Tell whether the host must read the experts' routes in this step, which rules out a CUDA graph."""
        distinct = {(counts[site], groups) for site, groups in self.dispatches}
        return not all(tokens.is_decode(tokens.shares(by_dp_rank, *groups)) for by_dp_rank, groups in distinct)


def _extract_own_counts(graph: Graph, sites: Sequence[Node]) -> tuple[GraphModule, list[int]]:
    """Return a small graph that computes this rank's count at each site, and the positions of its inputs."""
    small = Graph()
    input_positions = {node: position for position, node in enumerate(inputs_of(graph))}
    positions: list[int] = []
    copies: dict[Node, Node] = {}

    def copy(value: Argument) -> Argument:
        if not isinstance(value, Node):
            return value
        if value not in copies and value in input_positions:
            positions.append(input_positions[value])
            copies[value] = small.placeholder(value.name)
        elif value not in copies:
            copies[value] = small.node_copy(value, copy)
        return copies[value]

    small.output(tuple(copy(site.args[0]) for site in sites))
    return GraphModule({}, small), positions


def _structure_hash(graph: Graph, sites: Sequence[Node], tp_size: int) -> int:
    """Hash the collectives that reach beyond a TP group, which every DP rank must run in the same order."""
    structure: list[object] = [len(sites)]
    for node in graph.nodes:
        span = collective_span(node)
        if span and tp_size % span and meta_of(node)["op"] not in TRANSFERS:
            structure.append((op_name(meta_of(node)["op"]), span))
    return zlib.crc32(repr(structure).encode())


def _dispatches(graph: Graph, site_numbers: dict[Node, int]) -> list[_Dispatch]:
    found = []
    for node in graph.find_nodes(op="call_function", target=tokens.dispatch_sizes):
        _, shares, *_ = node.args
        site, *groups = shares.args
        found.append(_Dispatch(site_numbers[site], tuple(groups)))
    return found


def lift_counts(module: GraphModule, config: ParallelConfig) -> Counts | None:
    """Add the token counts as a last input, if the graph uses them or must compare its shared layers."""
    graph = module.graph
    inputs = inputs_of(graph)
    sites = graph.find_nodes(op="call_function", target=tokens.token_counts)
    parts_hash = inputs[0].meta.get(tokens.SHARED_PARTS) if inputs else None
    if not sites and parts_hash is None:
        return None
    site_numbers = {site: number for number, site in enumerate(sites)}
    own_counts, positions = _extract_own_counts(graph, sites)
    counts = Counts(
        own_counts=own_counts,
        positions=positions,
        structure_hash=_structure_hash(graph, sites, config.tensor_parallel_size),
        parts_hash=parts_hash or 0,
        weights=WeightIdentity(inputs[0].meta[tokens.SHARED_WEIGHTS] if parts_hash else []),
        config=config,
        dispatches=_dispatches(graph, site_numbers),
    )
    with graph.inserting_after(inputs[-1]):
        new_input = graph.placeholder("token_counts")
    new_input.target = new_input.name
    new_input.meta = {"val": (), "role": "input", "written": False}
    for site, number in site_numbers.items():
        sources = site.all_input_nodes
        site.target = operator.getitem
        site.args = (new_input, number)
        erase_dead(sources)
    module.recompile()
    return counts


def unsharded_where_parts_differ(compiled: Callable[..., object], module: GraphModule) -> Callable[..., object]:
    """Fall back to Dynamo's own graph in calls in which the DP ranks cannot share a layer. It needs the whole weights.

    The ranks find that out together, before anything is launched, so none is left waiting for a collective.
    """

    def run(*inputs: object) -> object:
        try:
            return compiled(*inputs)
        except step_sync.PartsDiffer as cause:
            warnings.warn(f"tensorcast runs this call unsharded and uncompiled, because {cause}", stacklevel=1)
        with torch.no_grad():
            return module.forward(*inputs)

    return run
