"""Cuts a cost graph into the stages of a pipeline. This needs no torch, so one trace serves pipelines of any depth."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensorcast.config.hardware import Hardware
from tensorcast.config.parallel import ParallelConfig
from tensorcast.cost.model.cost_graph import CostGraph, CostOp, ResidentTensor
from tensorcast.cost.model.events import BlockCall
from tensorcast.cost.model.expressions import NUMBER, Term
from tensorcast.cost.model.work import KernelCall, Work
from tensorcast.utils.module_paths import list_member

BEFORE_LAYERS = -1  # the place of the embedding; the head's place is the number of layers
HELD_KINDS = "weights", "kv_cache", "activations"  # a table's tensors of any other kind are only added up
SEND = "tensorcast.send"
BROADCAST = "tensorcast.broadcast"


class PlacedTensor(NamedTuple):
    tensor: ResidentTensor
    layers: Sequence[int]  # those that read it; with none, every stage holds it


class LayerTable(NamedTuple):
    """What a cost graph does not say about its layers."""

    paths: Sequence[str]
    sent: Sequence[Term]  # for each layer, the bytes that a stage sends if it ends there
    tied: Sequence[int]  # the layers that cannot start a stage, because they share a cache with an earlier one
    resident: Sequence[PlacedTensor]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "LayerTable":
        *rest, resident = fields
        placed = [PlacedTensor(ResidentTensor(*tensor), layers) for tensor, layers in resident]
        return cls._make([*rest, placed])


class StageGraph(NamedTuple):
    layers: range
    graph: CostGraph  # it ends with the send to the next stage
    totals: dict[str, Term]  # of the kinds of tensor that are only added up


class PipelineGraphs(NamedTuple):
    """All of these graphs have the same expressions."""

    whole: CostGraph  # one batch on its way through all stages, and the memory of all of them together
    stages: list[StageGraph]


def _transfer(name: str, size: Term, ranks: range, stride: int, gpu: Hardware, terms: list[Any]) -> CostOp:
    """Return the op that moves a tensor between stages. It crosses the network unless all `ranks` share a node."""
    node = gpu.gpus_per_node
    if ranks[0] // node != ranks[-1] // node:
        stride = max(stride, node)
    terms += [(NUMBER, 0), (NUMBER, 2), (NUMBER, stride)]
    zero, two, distance = range(len(terms) - 3, len(terms))
    call = KernelCall("send", "bf16", (size, two, distance))
    work = Work(zero, zero, side_bytes=zero, scratch=zero, calls=(call,), message=size, group=2, stride=stride)
    return CostOp(name, "other", (), work, ())


def _pieces(graph: CostGraph, stage_of: dict[str, int]) -> Iterator[tuple[int, BlockCall, range]]:
    """Yield the stage of each run of ops in a call. An op outside the layers stays with the one before it."""
    stage = 0
    for call in graph.calls:
        stages = {module: stage_of.get(list_member(module) or "", 0) for module in set(call.modules)}
        running = list(itertools.accumulate((stages[module] for module in call.modules), max, initial=stage))[1:]
        start = 0
        for stage, ops in itertools.groupby(running):
            stop = start + len(list(ops))
            yield stage, call, range(start, stop)
            start = stop


def _part_of(block: Sequence[CostOp], ops: range) -> list[CostOp]:
    return [
        op._replace(waits_for=tuple(index - ops.start for index in op.waits_for if index in ops))
        for op in block[ops.start : ops.stop]
    ]


def _with_calls(graph: CostGraph, blocks: Sequence[Sequence[CostOp]], calls: Sequence[BlockCall]) -> CostGraph:
    """Return a graph of these calls, with only the blocks that they run."""
    numbers = {block: number for number, block in enumerate(dict.fromkeys(call.block for call in calls))}
    renumbered = [call._replace(block=numbers[call.block]) for call in calls]
    return graph._replace(blocks=[blocks[block] for block in numbers], calls=renumbered)


def _resident(table: LayerTable, layers: range, terms: list[Any]) -> list[ResidentTensor]:
    """Return what the stage with these layers holds. The first also has the embedding, and the last the head."""
    first = layers.start or BEFORE_LAYERS
    stop = layers.stop + (layers.stop == len(table.paths))
    sizes: dict[ResidentTensor, list[Term]] = defaultdict(list)
    for tensor, readers in table.resident:
        if not readers or any(first <= reader < stop for reader in readers):
            sizes[tensor._replace(size=0)].append(tensor.size)
    resident = []
    for tensor, parts in sizes.items():
        terms.append(("Add", *parts))
        resident.append(tensor._replace(size=len(terms) - 1))
    return resident


def cut_into_stages(
    graph: CostGraph, table: LayerTable, parallel: ParallelConfig, gpu: Hardware, broadcasts: bool
) -> PipelineGraphs:
    """Return the graph of each stage of the first replica, and one of the whole pipeline.

    With `broadcasts`, every rank gets the graph's results. A server's last stage returns only the sampled tokens.
    """
    layers = parallel.stage_layers(len(table.paths), table.tied)
    stage_of = {table.paths[layer]: stage for stage, own in enumerate(layers) for layer in own}
    terms = list(graph.expressions)
    graph = graph._replace(expressions=terms)
    blocks = list(graph.blocks)
    calls: list[list[BlockCall]] = [[] for _ in layers]

    def add_block(stage: int, ops: Sequence[CostOp], modules: Sequence[str]) -> None:
        calls[stage].append(BlockCall(len(blocks), modules))
        blocks.append(ops)

    for stage, call, ops in _pieces(graph, stage_of):
        if len(ops) == len(call.modules):
            calls[stage].append(call)
        else:
            add_block(stage, _part_of(blocks[call.block], ops), call.modules[ops.start : ops.stop])

    size = parallel.stage_size
    for stage, own in enumerate(layers[:-1]):
        both_stages = range(stage * size, (stage + 2) * size)
        add_block(stage, [_transfer(SEND, table.sent[own[-1]], both_stages, size, gpu, terms)], [""])
    if broadcasts:
        add_block(-1, [_transfer(BROADCAST, graph.outputs, range(parallel.replica_size), size, gpu, terms)], [""])

    terms.append((NUMBER, 0))
    nothing = len(terms) - 1
    stages = []
    for own, own_calls in zip(layers, calls, strict=True):
        resident = _resident(table, own, terms)
        totals = defaultdict(lambda: nothing, {tensor.kind: tensor.size for tensor in resident})
        held = [tensor for tensor in resident if tensor.kind in HELD_KINDS]
        stages.append(StageGraph(own, _with_calls(graph, blocks, own_calls)._replace(resident=held), totals))
    return PipelineGraphs(_with_calls(graph, blocks, list(itertools.chain(*calls))), stages)
