"""Finds the regions of a graph that ranks can compute in slices, such as an MLP or an attention layer.

A region ends in a row-parallel linear, whose input features are split and whose result is a partial sum. From there,
the request for a split travels backwards through each op's sharding rule until it meets column-parallel linears, which
produce that split from their own rows of the weight. Everything in between is split with them, without a collective.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Node

from tensorcast.graph.aliasing import storages, weight_source, written_by
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import (
    alike,
    arg,
    aten,
    fake_tensors,
    first_input,
    int_arg,
    is_op,
    is_tensor,
    last_axis_slice,
    ndim_of,
    same_shape,
    shape_of,
)
from tensorcast.graph.rewrite import has_effect
from tensorcast.ops.attention import attention
from tensorcast.ops.linear import Linear
from tensorcast.ops.quantize import QUANTIZERS
from tensorcast.ops.recurrent_conv import causal_conv
from tensorcast.ops.recurrent_ops import PAGED_RECURRENT
from tensorcast.passes.linears import read_linear, unquantized_input
from tensorcast.passes.shard.placement import Split, locate, union
from tensorcast.passes.shard.rules import HEAD_AXIS, final_state_split, input_splits, rule_of
from tensorcast.passes.shard.token_exchange import is_token_reshape


@dataclass
class Region:
    splits: dict[Node, Split] = field(default_factory=dict)  # the nodes that each rank computes a slice of
    input_splits: dict[Node, dict[Node, Split]] = field(default_factory=dict)  # the slices that those nodes read

    def add(self, node: Node, split: Split, inputs: dict[Node, Split]) -> None:
        self.splits[node] = split
        self.input_splits[node] = inputs


def shardable_linear(node: Node) -> Linear[Node] | None:
    """Return the operands of a linear that has a fixed weight of static shape, and is not a router."""
    linear = read_linear(node)
    if linear is None or not weight_source(linear.weight) or meta_of(node).get("part") == "router":
        return None
    return linear if all(isinstance(size, int) for size in shape_of(linear.weight)) else None


def linears_after_quantizer(node: Node) -> list[Node]:
    """Return the linears that read a quantizer's results. Each occurs twice: for the codes and for the scales."""
    if not is_op(node, *QUANTIZERS):
        return []
    return [linear for item in node.users for linear in item.users]


def is_channel_permutation(node: Node) -> bool:
    """Tell whether a node permutes the last axis, as the input of a weight in act-order needs."""
    return is_op(node, aten.index_select) and int_arg(node, "dim") == -1 and alike(node, first_input(node))


def _is_cache_slice(node: Node) -> bool:
    """Tell whether a node gives attention some of the KV cache's tokens, as in a prefill without a mask."""
    slices_tokens = is_op(node, aten.slice) and arg(node, "dim") in (2, -2)
    return slices_tokens and all(is_op(user, attention) for user in node.users)


def _is_splittable_cache(node: Node, split: Split) -> bool:
    """Tell whether a node is a cache that tensorcast owns, of which each rank can keep just its own heads."""
    if meta_of(node).get("role") != "cache":
        return False
    if all(is_op(user, *PAGED_RECURRENT) for user in node.users):
        return True
    if split.dim != HEAD_AXIS:
        return False
    return all(is_op(user, aten.index_copy_, attention) or _is_cache_slice(user) for user in node.users)


def _covers_axis(node: Node, split: Split) -> bool:
    return locate(((0, fake_tensors(node)[0].shape[split.dim]),), split.gathered) is not None


def find_region(start: Node, start_split: Split, reader: Node, taken: Collection[Node], written: set[int]) -> Region:
    """Return the region that gives `reader` this split of its input `start`. It is empty if no linear can produce it.

    Nodes in `taken` belong to other regions, and `written` holds the storages that the graph writes to.
    """
    requests: defaultdict[Node, dict[Node, Split]] = defaultdict(dict)  # for each node, the split that each user wants
    for user in start.users:
        if user is reader or reader in linears_after_quantizer(user):
            requests[start][user] = start_split
    region = Region()
    pending = {start}
    while pending:
        node = max(pending)  # the latest in the graph, so that all of its users have made their requests
        pending.remove(node)
        split = union(requests[node].values())
        if split is None or node in taken:
            continue
        inputs = {} if _is_splittable_cache(node, split) else input_splits(node, split)
        if inputs is None or (read_linear(node) and not shardable_linear(node)):
            continue
        escapes = any(user not in region.splits and user not in requests[start] for user in node.users)
        if escapes and not _covers_axis(node, split):  # an all-gather could not give the other users their input
            continue
        # A KV cache that the caller can see stays whole. The request passes through it, and so only the new keys and
        # values are gathered.
        cache = node.all_input_nodes[0] if written_by(node) or _is_cache_slice(node) else node
        caller_sees = storages(node) & written or (escapes and is_op(node, aten.cat))
        if _is_splittable_cache(cache, split) or not caller_sees:
            region.add(node, split, inputs)
            if final := final_state_split(node, split):
                region.add(*final, {node: split})
        elif not (is_op(node, aten.cat, aten.index_copy_) or _is_cache_slice(node)):
            continue
        if read_linear(node):
            continue  # it is column-parallel, and the region starts here
        for source, source_split in inputs.items():
            writers = [user for user in source.users if source in written_by(user) and user < node]
            for producer in (source, *writers):
                requests[producer][node] = source_split
                pending.add(producer)
    return _downstream_of_linears(region)


def _downstream_of_linears(region: Region) -> Region:
    """Keep the nodes that follow from a split linear or cache. It is cheaper to compute the rest whole and slice it.

    A convolution is split even where its input comes whole from a cache, so that all graphs split its weight alike.
    """
    kept = Region()
    for node in sorted(region.splits):
        inputs = region.input_splits[node]
        is_start = read_linear(node) or node.op == "placeholder" or is_op(node, causal_conv)
        if is_start or any(source in kept.splits for source in inputs):
            kept.add(node, region.splits[node], inputs)
    return kept if any(map(read_linear, kept.splits)) else Region()


def _is_same_on_all_dp_ranks(node: Node) -> bool:
    """Tell whether a value follows from the model's weights and buffers alone."""
    seen = {node}
    pending = [node]
    while pending:
        current = pending.pop()
        meta = meta_of(current)
        is_fixed = is_tensor(current) and meta.get("role") in ("parameter", "buffer") and not meta.get("written")
        if not is_fixed and has_effect(current):  # which is true of every other graph input
            return False
        pending += set(current.all_input_nodes) - seen
        seen.update(current.all_input_nodes)
    return True


def has_rank_specific_bias(node: Node) -> bool:
    """Tell whether a linear's bias may differ between DP ranks, as one that is computed from their tokens does."""
    linear = read_linear(node)
    if linear is None or linear.bias is None or _is_same_on_all_dp_ranks(linear.bias):
        return False
    # A plain function may take both its weight and its bias as arguments.
    sources = weight_source(linear.weight), weight_source(linear.bias)
    return not all(source and meta_of(source)["role"] == "input" for source in sources)


def _original_input(linear: Linear[Node]) -> Node:
    """Return a linear's input as it was before any reshape, permutation of channels or quantization."""
    x = unquantized_input(linear)
    while is_token_reshape(x) or is_channel_permutation(x):
        x = first_input(x)
    return x


def _is_per_token_op(node: Node, region: Region) -> bool:
    """Tell whether a node is pointwise or slices channels, and reads only fixed vectors from outside the region."""
    if rule_of(node) != "pointwise" and not last_axis_slice(node):
        return False
    outside = [x for x in node.all_input_nodes if x not in region.splits]
    return all(is_tensor(x) and ndim_of(x) <= 1 and _is_same_on_all_dp_ranks(x) for x in outside)


def treats_tokens_independently(region: Region, last: Node) -> bool:
    """Tell whether a region could run on the tokens of other DP ranks, as an MLP can and attention cannot.

    One tensor must enter through its column-parallel linears, and leave only through the row-parallel one, `last`.
    """
    linears = {}
    for node in region.splits:
        linear = read_linear(node)
        if linear is not None:
            linears[node] = linear
    if any(map(has_rank_specific_bias, (*linears, last))):
        return False
    for node in region.splits:
        if node not in linears and not _is_per_token_op(node, region):
            return False
        for user in node.users:
            if user not in region.splits and user is not last and linears_after_quantizer(user) != [last, last]:
                return False
    same_tokens = all(same_shape(shape_of(node)[:-1], shape_of(last)[:-1]) for node in linears)
    return same_tokens and len(set(map(_original_input, linears.values()))) == 1
