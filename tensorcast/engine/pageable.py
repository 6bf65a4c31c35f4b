"""Checks that a compiled step keeps the requests in its row apart, and reads the KV cache only through block tables."""

from collections.abc import Mapping, Sequence

from torch.fx import Graph, Node

from tensorcast._compat.frames import PassesThroughDynamo
from tensorcast.engine.token_axis import is_cache_length
from tensorcast.graph.aliasing import root_of, written_by
from tensorcast.graph.nodes import (
    aten,
    dtype_of,
    inputs_of,
    is_op,
    is_tensor,
    named_args,
    node_arg,
    op_name,
    operand_of,
    shape_of,
)
from tensorcast.ops.attention import ATTENTIONS
from tensorcast.ops.paged import PAGED, paged_args, paged_bias, paged_mask
from tensorcast.ops.recurrent_ops import PAGED_RECURRENT, PLAIN_RECURRENT
from tensorcast.ops.sparse import SPARSE, PagedTopKeysArgs, distinct_keys, paged_top_keys, sparse_args
from tensorcast.weights.transforms import is_transform, origin_of

# Ops that combine values along the axes that they are given, or along all if they are given none.
ALONG_AXES = (
    *(aten.sum, aten.mean, aten.prod, aten.amax, aten.amin, aten.max, aten.min, aten.median, aten.logsumexp),
    *(aten.var, aten.std, aten.var_mean, aten.norm, aten.linalg_vector_norm, aten.softmax, aten.log_softmax),
    *(aten.cumsum, aten.cumprod, aten.cummax, aten.flip, aten.roll),
)
# Ops that combine neighbours, or take statistics, along the axes after the first.
SPATIAL = (
    *(aten.conv1d, aten.conv2d, aten.avg_pool1d, aten.avg_pool2d, aten.max_pool1d, aten.max_pool2d),
    *(aten.instance_norm, aten.group_norm),
)


class Unpageable(PassesThroughDynamo):
    """Says why a model needs transformers' cache. With `one_at_a_time`, its prompts may not share a batch either."""

    def __init__(self, reason: str, one_at_a_time: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.one_at_a_time = one_at_a_time


def _mixes_tokens(node: Node) -> bool:
    """Tell whether an op combines activations along the token axis, which is their only axis of a dynamic size."""
    if not is_op(node, *ALONG_AXES, *SPATIAL) or is_op(node, aten.max.other, aten.min.other):
        return False
    source = node.args[0]
    if not is_tensor(source) or not dtype_of(source).is_floating_point:
        return False
    shape = shape_of(source)
    arguments = named_args(node)
    axes = arguments.get("dim", arguments.get("dims"))
    if isinstance(axes, int):
        axes = [axes]
    elif not axes:
        axes = range(1 if is_op(node, *SPATIAL) else 0, len(shape))
    return bool(shape) and any(not isinstance(shape[axis], int) for axis in axes)


def _adds_arange(node: Node) -> bool:
    return is_op(node, aten.add) and any(is_op(operand, aten.arange) for operand in node.args)


def _why_unpageable(node: Node, groups: Mapping[Node, int | None]) -> str | None:
    """Say why an op is wrong over a paged cache. `groups` has the KV cache group of each cache and block table."""

    def group_of(source: Node) -> int | None:
        return groups.get(origin_of(source))

    if is_op(node, paged_mask, paged_bias, *ATTENTIONS, aten.scaled_dot_product_attention):
        return "its attention is not of a form that can follow a block table"
    if is_op(node, *PLAIN_RECURRENT):
        return f"{op_name(node.target)} in it does not continue from the state in its cache"
    if is_op(node, *PAGED_RECURRENT):
        is_only_user = len(node_arg(node, "state").users) == 1
        return None if is_only_user else "it advances a recurrent state twice in a step"
    if is_op(node, *PAGED):
        attention = paged_args(node)
        read_groups = set(map(group_of, (*attention.caches, attention.pages.block_tables)))
        if None in read_groups or len(read_groups) > 1:
            return "its attention reads more than a layer's own cache and mask"
        return None
    if is_op(node, *SPARSE):
        selected = sparse_args(node).selected
        indexer = operand_of(selected, distinct_keys) or selected
        if not is_op(indexer, paged_top_keys):
            return "its sparse attention selects keys in a way that cannot follow a block table"
        indexing = PagedTopKeysArgs[Node].of(indexer)
        read_groups = set(map(group_of, (*sparse_args(node).caches, indexing.k, indexing.pages.block_tables)))
        return (
            "its sparse attention reads more than one kind of cache"
            if None in read_groups or len(read_groups) > 1
            else None
        )
    if is_op(node, paged_top_keys, distinct_keys):  # they give slots, where the model expects positions
        is_attended = all(is_op(user, *SPARSE, distinct_keys) for user in node.users)
        return None if is_attended else "it uses the keys that its indexer selects for more than attention"
    written = written_by(node)
    if any(group_of(target) is None and origin_of(root_of(target)).op == "placeholder" for target in written):
        return "it writes to state besides its KV cache"
    read = [source for source in node.all_input_nodes if source not in written]
    if not is_transform(node) and any(group_of(source) is not None for source in read):
        return f"{op_name(node.target)} reads its whole KV cache"
    if is_cache_length(node) and not all(map(_adds_arange, node.users)):
        return "it uses the length of its cache for more than positions"
    return None


def check_graph(graph: Graph, input_groups: Sequence[int | None]) -> None:
    """Raise `Unpageable` unless a rewritten step, with its blocks inlined, is right over a paged cache.

    `input_groups` has the KV cache group of each input that is a cache or a block table, and None for the others.
    """
    groups = dict(zip(inputs_of(graph), input_groups, strict=True))
    for node in graph.nodes:
        reason = _why_unpageable(node, groups) if node.op == "call_function" else None
        if reason:
            raise Unpageable(reason)
        if _mixes_tokens(node):
            raise Unpageable(f"{op_name(node.target)} in it mixes the tokens of a step", one_at_a_time=True)
    if not any(is_op(node, *PAGED, *SPARSE, *PAGED_RECURRENT) for node in graph.nodes):
        raise Unpageable("it has no attention")
