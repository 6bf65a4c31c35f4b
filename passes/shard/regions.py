"""Finds what can be computed in parts.

A linear whose input is split gives a partial sum. From each such linear, the wish for a split travels back through
the graph until it meets linears that can make it from their own rows. Whatever lies between is split with them.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Node

from tensorcast.graph.aliasing import storages, weight_source, written_by
from tensorcast.graph.nodes import args_of, aten, is_op, is_pointwise, is_tensor, last_axis_slice, val
from tensorcast.ops.activation import gated_activation
from tensorcast.ops.attention import attention
from tensorcast.ops.quantize import QUANTIZERS
from tensorcast.passes.linears import Linear, read_linear
from tensorcast.passes.shard.placement import Split, locate, union
from tensorcast.passes.shard.rules import needs_of


@dataclass
class Region:
    held: dict[Node, Split] = field(default_factory=dict)  # values that are computed in parts
    needs: dict[Node, dict[Node, Split]] = field(default_factory=dict)  # the parts of inputs that those nodes read


def shardable(node: Node) -> Linear | None:
    layer = read_linear(node)
    fixed = layer is not None and weight_source(layer.weight) and node.meta.get("part") != "router"
    return layer if fixed and all(isinstance(size, int) for size in val(layer.weight).shape) else None  # type: ignore[union-attr]


def _is_owned_cache(node: Node, split: Split) -> bool:
    plain = all(is_op(user, aten.index_copy_, attention) for user in node.users)
    return node.meta.get("role") == "cache" and split.dim == 1 and plain


def follow(start: Node, first: Split, row: Node, taken: Collection[Node], written: set[int]) -> Region:
    """The region that a wish for `first` of `start` reaches. It is empty if no linear there can make the split."""
    wishes: defaultdict[Node, dict[Node, Split]] = defaultdict(dict)
    wishes[start] = {user: first for user in start.users if user is row or row in code_readers(user)}
    region, pending = Region(), {start}
    while pending:
        node = max(pending)
        pending.remove(node)
        split = union(wishes[node].values())
        if split is None or node in taken:
            continue
        needs = {} if _is_owned_cache(node, split) else needs_of(node, split)
        if needs is None or (read_linear(node) and not shardable(node)):
            continue
        escapes = any(user not in region.held and user not in wishes[start] for user in node.users)
        if escapes and locate(((0, val(node).shape[split.dim]),), split.gathered) is None:
            continue
        # A cache that the caller can see stays whole: the wish passes on, and only new keys and values are gathered.
        cache = args_of(node)[0] if written_by(node) else node
        if _is_owned_cache(cache, split) or not (storages(node) & written or (escapes and is_op(node, aten.cat))):
            region.held[node], region.needs[node] = split, needs
        elif not is_op(node, aten.cat, aten.index_copy_):
            continue
        for source, part in needs.items() if not read_linear(node) else ():
            writers = [user for user in source.users if source in written_by(user) and user < node]
            for wished in (source, *writers):
                wishes[wished][node] = part
                pending.add(wished)
    return _rooted(region)


def code_readers(node: Node) -> list[Node]:
    """Two steps on: from a quantizer to the linears that read its codes."""
    quantizes = is_op(node, *QUANTIZERS)
    return [second for first in node.users for second in first.users] if quantizes else []


def _rooted(region: Region) -> Region:
    """Keep what follows from a split linear or cache. The rest is cheaper computed whole, and cut afterwards."""
    kept = Region()
    for node in sorted(region.held):
        if read_linear(node) or node.op == "placeholder" or any(source in kept.held for source in region.needs[node]):
            kept.held[node], kept.needs[node] = region.held[node], region.needs[node]
    return kept if any(map(read_linear, kept.held)) else Region()


def treats_tokens_alone(region: Region, row: Node) -> bool:
    """Whether a region could run on any tokens: they enter through its linears, and leave through `row` alone."""
    for node in region.held:
        others = [x for x in node.all_input_nodes if x not in region.held]
        light = is_pointwise(node) or is_op(node, gated_activation, aten.clone) or last_axis_slice(node)
        if not (read_linear(node) or (light and all(is_tensor(x) and val(x).ndim <= 1 for x in others))):
            return False
        if not all(user in region.held or user is row or code_readers(user) == [row, row] for user in node.users):
            return False
    return bool(region.held)
