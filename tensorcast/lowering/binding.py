"""Lifts weight transforms out of a graph. Their results become inputs, which the weight store and KV caches supply."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from tensorcast.graph.nodes import inputs_of, scale_groups
from tensorcast.graph.rewrite import erase_dead
from tensorcast.weights.binding import Binding, Derived
from tensorcast.weights.owned import OwnedCache, local_cache
from tensorcast.weights.store import WeightStore, needs_original
from tensorcast.weights.transforms import NO_HEADS, TransformStep, WeightTransform, transform_results


def _is_cache(source: Node) -> bool:
    return source.meta["role"] == "cache"


def _lift(graph: Graph, results: dict[WeightTransform, list[Node]], source: Node, first_op: Node) -> None:
    """Add an input for each transform of `source`, and use it in place of the nodes that compute that transform."""
    role = "buffer" if _is_cache(source) else "derived"
    for nodes in results.values():
        with graph.inserting_before(first_op):
            lifted = graph.placeholder(f"{source.name}_derived")
        lifted.target = lifted.name
        lifted.meta = {"val": nodes[0].meta["val"], "role": role, "written": source.meta["written"]}
        for node in nodes:
            node.replace_all_uses_with(lifted)


def has_kept_sources(graph: Graph, inputs: Sequence[object], store: WeightStore) -> bool:
    """Tell whether a transform reads a weight that is not freed, and whose values may therefore change."""
    transformed = transform_results(graph)
    for source, value in zip(inputs_of(graph), inputs, strict=True):
        is_weight = source in transformed and not _is_cache(source)
        if is_weight and isinstance(value, Tensor) and store.freed_name(value) is None:
            return True
    return False


def held_forms(graph: Graph) -> dict[Node, dict[WeightTransform, list[Node]]]:
    """Return the transforms of each weight and owned KV cache, with their nodes. A cache with none is held whole."""
    transformed = transform_results(graph)
    for source in inputs_of(graph):
        if _is_cache(source) and source not in transformed:
            form = NO_HEADS if source.meta.get("in_other_stage") else (TransformStep(Tensor.contiguous, ()),)
            transformed[source] = {form: [source]}
    return transformed


def bind_weights(module: GraphModule, store: WeightStore) -> Callable[[Sequence[object]], Derived] | None:
    """Turn the results of transforms into inputs, and return the function that gives them from the other inputs."""
    graph = module.graph
    transformed = held_forms(graph)
    if not transformed:
        return None
    positions = {node: index for index, node in enumerate(inputs_of(graph))}
    first_op = inputs_of(graph)[-1].next
    weights = [source for source in transformed if not _is_cache(source)]
    caches = [source for source in transformed if _is_cache(source)]
    for source in (*weights, *caches):
        _lift(graph, transformed[source], source, first_op)
    erase_dead(node for results in transformed.values() for nodes in results.values() for node in nodes)
    module.recompile()
    binding = Binding(
        store,
        {positions[source]: list(transformed[source]) for source in weights},
        [positions[source] for source in weights if source.meta["role"] == "input"],
        [[positions[source] for source in group] for group in scale_groups(weights)],
    )
    cache_transforms = [(positions[source], list(transformed[source])) for source in caches]
    if not cache_transforms:
        return binding

    def with_caches(inputs: Sequence[object]) -> Derived:
        weights, addresses, repack = binding(inputs)
        buffers = (
            buffer
            for position, transforms in cache_transforms
            for buffer in local_cache(inputs[position], transforms)  # type: ignore[arg-type]
        )
        return Derived((*weights, *buffers), addresses, repack)

    return with_caches


def check_placeholders(graph: Graph, inputs: Sequence[object], store: WeightStore) -> None:
    """Raise if a graph reads the placeholder of a freed weight directly, and not through a transform."""
    for node, value in zip(inputs_of(graph), inputs, strict=False):
        name = store.freed_name(value) if node.users and isinstance(value, Tensor) else None
        if name:
            raise needs_original(name)


def reads_placeholders(inputs: Sequence[object], store: WeightStore) -> bool:
    """Tell whether a graph takes a freed weight or a KV cache of `prepare`, which only the compiled graph can use."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    return any(store.freed_name(tensor) or OwnedCache.of(tensor) for tensor in tensors)
