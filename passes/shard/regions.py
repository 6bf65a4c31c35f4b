"""Finds what can be computed in parts.

A linear whose input is split gives a partial sum. From each such linear, the wish for a split travels back through
the graph until it meets linears that can make it from their own rows. Whatever lies between is split with them.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Node

from tensorcast.graph.aliasing import storages, weight_source, written_by
from tensorcast.graph.nodes import (
    alike,
    args_of,
    aten,
    is_op,
    is_pointwise,
    is_tensor,
    last_axis_slice,
    same_shape,
    val,
)
from tensorcast.graph.rewrite import has_effect
from tensorcast.ops.activation import gated_activation
from tensorcast.ops.attention import attention
from tensorcast.ops.quantize import QUANTIZERS
from tensorcast.passes.linears import Linear, read_linear, unquantized_input
from tensorcast.passes.shard.placement import Split, locate, union
from tensorcast.passes.shard.rules import needs_of
from tensorcast.passes.shard.tokens import regroups


@dataclass
class Region:
    held: dict[Node, Split] = field(default_factory=dict)  # values that are computed in parts
    needs: dict[Node, dict[Node, Split]] = field(default_factory=dict)  # the parts of inputs that those nodes read


def shardable(node: Node) -> Linear | None:
    layer = read_linear(node)
    fixed = layer is not None and weight_source(layer.weight) and node.meta.get("part") != "router"
    return layer if fixed and all(isinstance(size, int) for size in val(layer.weight).shape) else None  # type: ignore[union-attr]


def _is_window(node: Node) -> bool:
    """Some of a cache's tokens on their way into attention, as a prefill without a mask reads them."""
    return is_op(node, aten.slice) and node.args[1] in (2, -2) and all(is_op(user, attention) for user in node.users)


def _is_owned_cache(node: Node, split: Split) -> bool:
    plain = all(is_op(user, aten.index_copy_, attention) or _is_window(user) for user in node.users)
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
        cache = args_of(node)[0] if written_by(node) or _is_window(node) else node
        if _is_owned_cache(cache, split) or not (storages(node) & written or (escapes and is_op(node, aten.cat))):
            region.held[node], region.needs[node] = split, needs
        elif not (is_op(node, aten.cat, aten.index_copy_) or _is_window(node)):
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


def _is_common(node: Node) -> bool:
    """Whether all attention groups have the same value: it follows from the model's weights and buffers alone."""
    seen, pending = {node}, [node]
    while pending:
        x = pending.pop()
        fixed = is_tensor(x) and x.meta.get("role") in ("parameter", "buffer") and not x.meta.get("written")
        if not fixed and has_effect(x):
            return False
        pending += set(x.all_input_nodes) - seen
        seen.update(x.all_input_nodes)
    return True


def has_private_bias(node: Node) -> bool:
    """Tell whether a linear's bias may differ between groups, as one that follows from their tokens does."""
    layer = read_linear(node)
    if layer is None or layer.bias is None or _is_common(layer.bias):
        return False
    sources = weight_source(layer.weight), weight_source(layer.bias)
    return not all(source and source.meta["role"] == "input" for source in sources)  # a function of its weights


def _entrance(layer: Linear) -> Node:
    """A linear's input, before it is regrouped, reordered or quantized."""
    x = unquantized_input(layer)
    while regroups(x) or reorders(x):
        x = args_of(x)[0]
    return x


def reorders(node: Node) -> bool:
    """Whether a node permutes channels, as a weight in act-order needs."""
    return is_op(node, aten.index_select) and args_of(node)[1] == -1 and alike(node, node.args[0])


def treats_tokens_alone(region: Region, row: Node) -> bool:
    """Whether a region could run on any tokens: one tensor enters through its linears, and leaves through `row`."""
    layers = {node: layer for node in region.held if (layer := read_linear(node))}
    if any(map(has_private_bias, (*layers, row))):
        return False
    for node in region.held:
        others = [x for x in node.all_input_nodes if x not in region.held]
        light = is_pointwise(node) or is_op(node, gated_activation, aten.clone) or last_axis_slice(node)
        if not (node in layers or (light and all(is_tensor(x) and val(x).ndim <= 1 and _is_common(x) for x in others))):
            return False
        if not all(user in region.held or user is row or code_readers(user) == [row, row] for user in node.users):
            return False
    shapes = all(same_shape(val(node).shape[:-1], val(row).shape[:-1]) for node in layers)
    return shapes and len(set(map(_entrance, layers.values()))) == 1
