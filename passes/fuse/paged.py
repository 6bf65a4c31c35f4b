"""Turns attention over a whole pool, under the mask of a block table, into attention that follows the table."""

from typing import Any

from torch.fx import Graph, Node

from tensorcast.graph.aliasing import nodes_between, storages, written_by
from tensorcast.graph.nodes import args_of, is_op, same, val
from tensorcast.graph.rewrite import Declined, emit, erase_dead, replace
from tensorcast.ops.attention import ATTENTIONS, attention
from tensorcast.ops.paged import paged_attention, paged_latent_attention, paged_mask


def sink_paged_masks(graph: Graph) -> None:
    """Give each user a mask of its own, so that a block holds the mask together with its attention."""
    for mask in graph.find_nodes(op="call_function", target=paged_mask):
        read, last = storages(*mask.all_input_nodes), mask
        for user in sorted(mask.users):
            if any(storages(*written_by(node)) & read for node in nodes_between(last.prev, user)):
                break
            user.replace_input_with(mask, last := emit(user, paged_mask, *args_of(mask)))
        erase_dead([mask])


def fuse_paged_attention(node: Any) -> Node | None:
    if not is_op(node, *ATTENTIONS) or not is_op(node.args[3], paged_mask):
        return None
    q, k, v, mask, _, scale, _, *rest = node.args
    if not same(val(q).shape[0], 1) or not same(val(q).shape[2], val(mask).shape[2]):
        raise Declined("its queries are not the one row of tokens that its mask describes")
    target = paged_attention if is_op(node, attention) else paged_latent_attention
    return replace(node, target, q, k, v, *mask.args[:6], scale, *rest)
