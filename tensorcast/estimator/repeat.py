"""Expands the cost graph of a model that was cut to one layer of each kind into the whole model's."""

import operator
from collections import defaultdict
from collections.abc import Collection, Sequence

from torch.fx import Node

from tensorcast.cost.analysis.builder import CostGraphBuilder
from tensorcast.cost.analysis.layer_table import LayerPlaces
from tensorcast.cost.analysis.masks import cache_windows
from tensorcast.cost.analysis.memory import allocated_outputs, is_weight
from tensorcast.cost.analysis.sizes import node_bytes
from tensorcast.cost.model.cost_graph import ResidentTensor
from tensorcast.cost.model.events import BlockCall
from tensorcast.cost.model.expressions import Term
from tensorcast.cost.model.stages import LayerTable, PlacedTensor
from tensorcast.estimator.layers import LayerKinds
from tensorcast.estimator.trace_store import WHOLE_CACHE
from tensorcast.graph.layers import readers_of
from tensorcast.graph.meta import module_of
from tensorcast.graph.nodes import first_input, inputs_of
from tensorcast.graph.program import Program
from tensorcast.utils.module_paths import without_numbers


def repeated_calls(calls: Sequence[BlockCall], layers: LayerKinds) -> list[BlockCall]:
    """Repeat each kept layer's calls for every layer of its kind. Ops between the kept layers run once, before all."""
    if {call.layer for call in calls} - {None} != set(layers.kinds):
        raise ValueError("its layers cannot be told apart in the graph")
    last = max((index for index, call in enumerate(calls) if call.layer is not None), default=0)
    repeated = [call for call in calls[:last] if call.layer is None]
    for number, kind in enumerate(layers.kinds):
        kept_path = f"{layers.path}.{kind}"
        own_path = f"{layers.path}.{number}"
        for call in calls:
            if call.layer == kind:
                repeated.append(BlockCall(call.block, [path.replace(kept_path, own_path, 1) for path in call.modules]))
    return repeated + [call for call in calls[last:] if call.layer is None]


def repeated_table(table: LayerTable, layers: LayerKinds) -> LayerTable:
    """Give each layer of the whole model what the table has for the kept layer of its kind."""
    kinds = layers.kinds
    if not kinds:
        return table
    kept = range(len(table.paths))
    resident = []
    for tensor, places in table.resident:
        if len(places) == 1 and places[0] in kept:
            resident += [PlacedTensor(tensor, [number]) for number, kind in enumerate(kinds) if kind == places[0]]
        else:
            readers = [number for number, kind in enumerate(kinds) if kind in places]
            outside = [min(place, 0) or len(kinds) for place in places if place not in kept]
            resident.append(PlacedTensor(tensor, readers + outside))
    paths = [f"{layers.path}.{number}" for number in range(len(kinds))]
    return LayerTable(paths, [table.sent[kind] for kind in kinds], (), resident)


def _copies(program: Program, source: Node, is_cache: bool) -> int:
    """Count an input's copies. A weight belongs to the layer that names it, and a cache to the first that uses it."""
    if is_weight(source):
        return program.copies_of(source.meta["name"])
    readers = [reader for reader in readers_of(source) if program.layer_of(reader) is not None]
    if readers and (is_cache or source.meta["written"]):
        return program.copies_of(module_of(min(readers)))
    return 1


def repeated_memory(
    builder: CostGraphBuilder,
    resident: Sequence[ResidentTensor],
    cache_inputs: Collection[int],
    full_length_inputs: Collection[int],
    places: LayerPlaces,
) -> tuple[list[ResidentTensor], Term, list[PlacedTensor]]:
    """Return the total of each kind of memory, the size of a KV cache without windows, and each kept layer's share.

    `cache_inputs` are the indices of the inputs that the cache holds. The `full_length_inputs` among them are as long
    as its capacity.
    """
    program = builder.program
    terms = builder.terms
    inputs = inputs_of(program.top.graph)
    windows = cache_windows(program)
    capacity = terms.size("capacity")
    sizes: dict[str, list[Term]] = defaultdict(list)
    shares: dict[tuple[str, tuple[int, ...]], list[Term]] = defaultdict(list)
    for tensor in resident:
        index = int(tensor.source)
        kind = "kv_cache" if index in cache_inputs else tensor.kind
        copies = terms.number(_copies(program, inputs[index], kind == "kv_cache"))
        readers = tuple(places.of(tensor._replace(kind=kind)))
        one_layer = {kind: tensor.size, WHOLE_CACHE: tensor.size} if kind == "kv_cache" else {kind: tensor.size}
        if index in full_length_inputs and inputs[index] in windows:
            kept_tokens = terms.step("Min", capacity, terms.number(windows[inputs[index]]))
            one_layer[kind] = terms.step("FloorDiv", terms.step("Mul", tensor.size, kept_tokens), capacity)
        for name, size in one_layer.items():
            sizes[name].append(terms.step("Mul", size, copies))
            shares[name, readers].append(size)
    whole_cache = terms.sum(sizes.pop(WHOLE_CACHE, []))
    totals = [ResidentTensor(kind, kind, terms.sum(parts)) for kind, parts in sizes.items()]
    placed = [
        PlacedTensor(ResidentTensor(kind, kind, terms.sum(parts)), readers) for (kind, readers), parts in shares.items()
    ]
    return totals, whole_cache, placed


def states_in_modules(builder: CostGraphBuilder) -> ResidentTensor:
    """Count what the layers return besides the logits. Some keep their recurrent states as attributes, in no cache."""
    sizes = []
    for node in allocated_outputs(builder.program) - builder.returned_cache:
        producer = first_input(node) if node.target is operator.getitem else node
        module = module_of(producer)
        is_in_layer = without_numbers(module) != module
        if is_in_layer:
            sizes.append(builder.term(node_bytes(node) * builder.program.copies_of(module)))
    return ResidentTensor("kv_cache", "states in modules", builder.terms.sum(sizes))
