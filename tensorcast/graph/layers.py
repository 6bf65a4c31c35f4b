"""Finds the layers of a graph, which a pipeline divides among its stages.

A layer is a member of a list of modules, whatever the list is called. Code without modules may keep weights in a list.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from torch.fx import Graph, Node

from tensorcast.graph.aliasing import aliased_input, is_free, weight_source
from tensorcast.graph.meta import meta_of, module_of
from tensorcast.graph.nodes import fake_tensor, inputs_of, is_tensor, ndim_of
from tensorcast.utils.module_paths import list_member
from tensorcast.weights.transforms import is_transform


def _weight_behind(node: Node) -> Node | None:
    """Do as `weight_source`, also in an inlined block, whose fake values are views of its first call's weights."""
    while node.op == "call_function" and len(node.all_input_nodes) == 1 and not node.kwargs:
        if not (getattr(node.target, "is_view", False) or is_transform(node) or aliased_input(node)):
            return None
        node = node.all_input_nodes[0]
    return weight_source(node)


def weights_of(node: Node) -> list[Node]:
    """Return the parameters that an op reads, as they are or through views and transforms."""
    sources = map(_weight_behind, node.all_input_nodes)
    return [source for source in sources if source is not None and meta_of(source)["role"] == "parameter"]


def member_of(node: Node) -> str | None:
    """Return the path of the outermost member of a list that an op runs in, or else that holds one of its weights."""
    own = list_member(module_of(node))
    if own is not None:
        return own
    members = (list_member(meta_of(weight).get("name", "")) for weight in weights_of(node))
    return next(filter(None, members), None)


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def find_layers(graph: Graph) -> list[str]:
    """Return the paths of a graph's layers, in running order.

    Of several lists, they are the last whose members hold several matrices each, with any such lists beside it. So a
    language model has the same layers with and without its vision tower.
    """
    matrices: dict[str, set[Node]] = defaultdict(set)
    for node in graph.nodes:
        member = None if node.op in ("placeholder", "output") else member_of(node)
        if member is not None:
            matrices[member].update(weight for weight in weights_of(node) if ndim_of(weight) > 1)
    lists: dict[str, list[str]] = defaultdict(list)
    for member in filter(matrices.__getitem__, matrices):
        lists[_parent(member)].append(member)
    if not lists:
        return []

    def is_deep(path: str) -> bool:
        return sum(len(matrices[member]) for member in lists[path]) > len(lists[path]) > 1

    def size(path: str) -> int:
        return sum(int(fake_tensor(weight).numel()) for member in lists[path] for weight in matrices[member])

    deep = list(filter(is_deep, lists))
    chosen = [path for path in deep if _parent(path) == _parent(deep[-1])] or [max(lists, key=size)]
    return [member for member in matrices if matrices[member] and _parent(member) in chosen]


def positions_of(graph: Graph, numbers: Mapping[str, int]) -> dict[Node, int]:
    """Return the entry of `numbers` for the layer that each op runs in or after. Ops before the first layer get -1."""
    positions = {}
    latest = -1
    for node in graph.nodes:
        is_weight = _weight_behind(node) is not None  # passes may put a view or a transform of one anywhere
        if node.op in ("call_function", "call_module") and not is_weight:
            latest = numbers.get(member_of(node) or "", latest)
        positions[node] = latest
    return positions


def readers_of(node: Node) -> Iterator[Node]:
    """Yield the ops that read a value, directly or through views and transforms."""
    for user in node.users:
        if user.op == "call_function" and is_free(user):
            if is_tensor(user) or any(map(is_tensor, user.users)):  # a size reads no data
                yield from readers_of(user)
        else:
            yield user


def layers_sharing_caches(graph: Graph, numbers: Mapping[str, int]) -> Iterator[tuple[int, int]]:
    """Yield the first and the last of the layers that use each KV cache, [batch, heads, tokens, size]."""
    for source in inputs_of(graph):
        if meta_of(source).get("written") and is_tensor(source) and ndim_of(source) == 4:
            members = (member_of(reader) or "" for reader in readers_of(source))
            layers = [numbers[member] for member in members if member in numbers]
            if layers:
                yield min(layers), max(layers)


def tied_layers(spans: Iterable[tuple[int, int]]) -> list[int]:
    """Return the layers that must stay with the one before them, so that no span of layers is cut."""
    return sorted(set(itertools.chain.from_iterable(range(first + 1, last + 1) for first, last in spans)))
