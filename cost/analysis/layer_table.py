"""Records what each layer of a program holds and hands on, so that its cost graph can be cut into pipeline stages."""

from collections import defaultdict
from collections.abc import Sequence

from torch.fx import Node

from tensorcast.cost.analysis.builder import CostGraphBuilder
from tensorcast.cost.analysis.sizes import node_bytes
from tensorcast.cost.model.cost_graph import ResidentTensor
from tensorcast.cost.model.expressions import Term
from tensorcast.cost.model.stages import BEFORE_LAYERS, LayerTable, PlacedTensor
from tensorcast.graph.aliasing import is_free, root_of
from tensorcast.graph.layers import (
    find_layers,
    layers_sharing_caches,
    member_of,
    positions_of,
    readers_of,
    tied_layers,
    weights_of,
)
from tensorcast.graph.nodes import inputs_of, is_tensor
from tensorcast.weights.transforms import is_transform, origin_of, transform_results


class LayerPlaces:
    """Where the ops and inputs of a program lie among its layers. Those of a shortened model are its kinds of layer."""

    def __init__(self, builder: CostGraphBuilder) -> None:
        self._builder = builder
        self._graph = builder.program.top.graph
        self._inputs = inputs_of(self._graph)
        self._transformed = transform_results(self._graph)
        self.paths = list(builder.program.copies) or find_layers(builder.program.inlined().graph)
        self._numbers = {path: number for number, path in enumerate(self.paths)}
        self._positions = positions_of(self._graph, self._numbers)

    def _place(self, reader: Node) -> int:
        position = self._positions[reader]
        is_in_layer = member_of(reader) in self._numbers
        is_after_layers = not is_in_layer and position == len(self.paths) - 1
        return len(self.paths) if is_after_layers else position

    def of(self, tensor: ResidentTensor) -> list[int]:
        """Return the layers that read one form of a graph input. An input that changes with each call has none."""
        source = self._inputs[int(tensor.source)]
        if tensor.kind == "activations":
            return []
        forms = self._transformed.get(source, {})
        derived = {reader for nodes in forms.values() for node in nodes for reader in readers_of(node)}
        readers = set(readers_of(source)) - derived
        if tensor.transform in forms:
            readers = {reader for node in forms[tensor.transform] for reader in readers_of(node)}
        return sorted({self._place(reader) for reader in readers if reader.op != "output"})

    def table(self, placed: Sequence[PlacedTensor]) -> LayerTable:
        tied = tied_layers(layers_sharing_caches(self._graph, self._numbers))
        return LayerTable(self.paths, self._sent(), tied, placed)

    def _sent(self) -> list[Term]:
        """Return, for each layer, the bytes that are computed from weights up to its end, and read after it."""
        from_weights: set[Node] = set()
        last_reads: dict[Node, int] = defaultdict(lambda: BEFORE_LAYERS)
        for node in self._graph.nodes:
            if node.op not in ("call_function", "call_module") or is_transform(node):
                continue
            sources = [source for source in node.all_input_nodes if source in from_weights]
            if sources or (weights_of(node) and origin_of(root_of(node)).op != "placeholder"):
                from_weights.add(node)
            if node.op == "call_module" or not is_free(node):
                for root in map(root_of, filter(is_tensor, sources)):
                    last_reads[root] = max(last_reads[root], self._place(node))
        values = [value for value in last_reads if origin_of(value).op != "placeholder"]
        sizes = []
        for layer in range(len(self.paths)):
            crossing = [value for value in values if self._place(value) <= layer < last_reads[value]]
            sizes.append(self._builder.term(node_bytes(*crossing)))
        return sizes


def layer_table(builder: CostGraphBuilder, resident: Sequence[ResidentTensor]) -> LayerTable:
    """Return the table of a program that has all of its layers."""
    places = LayerPlaces(builder)
    return places.table([PlacedTensor(tensor, places.of(tensor)) for tensor in resident])
