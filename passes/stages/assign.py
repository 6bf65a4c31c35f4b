"""Decides which stage of a pipeline runs each op of a graph.

An op runs in the stage of its layer, or in a later one if an operand is ready only there. So values only ever travel
forward. Ops that depend on no weight, such as masks and RoPE's angles, belong to no stage: each repeats those it needs.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch.fx import Graph, Node

from tensorcast.graph.aliasing import aliased_input, root_of, storages, written_by
from tensorcast.graph.layers import positions_of, weights_of
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import int_arg, is_op
from tensorcast.ops.registry import traits_of
from tensorcast.ops.stages import enter_stage
from tensorcast.weights.transforms import is_transform, origin_of


def is_view(node: Node) -> bool:
    """Tell whether a node moves no data, so that any stage can repeat it on its own copy of the memory."""
    is_alias = node.op == "call_function" and aliased_input(node) is not None and not written_by(node)
    return is_alias or is_transform(node)


def memory_of(node: Node) -> Node:
    """Return the node that allocated a value, or the graph input that it derives from."""
    return origin_of(root_of(node))


def is_owned_cache(node: Node) -> bool:
    return meta_of(node).get("role") == "cache"


class Assignment:
    """`stages` has the stage of each op that has one. Views have none, and nor have the ops that stages repeat."""

    def __init__(self, graph: Graph, layer_stages: Mapping[str, int], known: Mapping[Node, int] | None = None) -> None:
        """`layer_stages` has each layer's stage by its path. No op runs before the stage that is `known` for it."""
        self.stages: dict[Node, int] = {}
        # For each value that a later stage reads: the stages that must send it on to their next.
        self.senders: dict[Node, set[int]] = defaultdict(set)
        self._writers: dict[int, int] = {}  # the last stage that has written to each storage
        self._readers: dict[int, int] = {}  # the last stage that has read it
        positions = positions_of(graph, layer_stages)
        for node in graph.nodes:
            if node.op in ("call_function", "call_module") and not is_view(node):
                self._assign(node, max(positions[node], 0), (known or {}).get(node))

    def holder(self, value: Node) -> int | None:
        """Return the stage that has the latest contents of an allocation, or None if every stage can compute them."""
        candidates = [self.stages.get(value), *map(self._writers.get, storages(value))]
        return max((stage for stage in candidates if stage is not None), default=None)

    def _earliest_stages(self, node: Node, sources: list[Node], layer_stage: int) -> Iterator[int | None]:
        """Yield the stages before which an op cannot run."""
        held = [self.holder(source) for source in sources]
        overwritten = [self._readers.get(storage) for storage in storages(*written_by(node))]
        yield from held + overwritten
        if is_op(node, enter_stage):
            yield int_arg(node, "stage")
        elif node.target is not operator.getitem and not traits_of(node.target).is_collective:
            has_stage = any(stage is not None for stage in held + overwritten)
            if has_stage or weights_of(node) or any(map(is_owned_cache, sources)) or node.op == "call_module":
                yield layer_stage

    def _assign(self, node: Node, layer_stage: int, known: int | None) -> None:
        sources = list(dict.fromkeys(map(memory_of, node.all_input_nodes)))
        earliest = [stage for stage in (known, *self._earliest_stages(node, sources, layer_stage)) if stage is not None]
        if not earliest:
            return
        stage = self.stages[node] = max(earliest)
        for source in sources:
            holder = self.holder(source)
            if holder is not None and holder < stage:
                self.senders[source].update(range(holder, stage))
            for storage in storages(source):
                self._readers[storage] = max(self._readers.get(storage, 0), stage)
        self._writers |= dict.fromkeys(storages(*map(memory_of, written_by(node))), stage)
