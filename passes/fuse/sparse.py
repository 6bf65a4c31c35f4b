"""Turns attention under a mask of selected keys into sparse attention, and pages its indexer."""

import torch
from torch.fx import Node

from tensorcast.graph.nodes import (
    Size,
    arg,
    aten,
    dtype_of,
    expression,
    first_input,
    int_arg,
    is_op,
    same_shape,
    shape_of,
)
from tensorcast.graph.rewrite import Declined, emit, replace
from tensorcast.ops.attention import ATTENTIONS, AttentionArgs, LatentAttentionArgs, attention
from tensorcast.ops.paged import PagedMaskArgs, paged_mask
from tensorcast.ops.sparse import (
    IndexScoresArgs,
    PagedTopKeysArgs,
    SparseAttentionArgs,
    SparseLatentAttentionArgs,
    distinct_keys,
    index_scores,
    paged_top_keys,
    selection_mask,
    sparse_attention,
    sparse_latent_attention,
    top_keys,
)
from tensorcast.passes.mask_sources import mask_source
from tensorcast.passes.registry import node_rewrite


@node_rewrite("paged_indexer", stage="fuse")
def fuse_paged_indexer(node: Node) -> Node | None:
    """Turn the top-k of an indexer's scores of a whole paged cache into `paged_top_keys`."""
    mask = mask_source(arg(node, "mask"), paged_mask) if is_op(node, top_keys) else None
    if mask is None:
        return None
    scores = first_input(node)
    if not is_op(scores, index_scores):
        raise Declined("its scores are not those of `index_scores`")
    args = IndexScoresArgs[Node].of(scores)
    cache = first_input(args.k) if is_op(args.k, aten.select) and arg(args.k, "dim") == 1 else None
    if cache is None or not same_shape(shape_of(cache)[:2], (1, 1)):
        raise Declined("its keys are not a paged cache")
    pages = PagedMaskArgs[Node].of(mask).pages
    fused = PagedTopKeysArgs(args.q, cache, args.weights, args.scale, pages, int_arg(node, "count"))
    return replace(node, paged_top_keys, *fused.flat())


def _is_bounded(count: Size) -> bool:
    """Tell whether a size is a number, or the smaller of a number and another size. Each value compiles a kernel."""
    expr = expression(count)
    return expr.is_Integer or (expr.func.__name__ == "Min" and any(operand.is_Integer for operand in expr.args))


def _sparse(args: AttentionArgs[Node], selected: Node) -> SparseAttentionArgs[Node]:
    return SparseAttentionArgs(
        args.q, args.k, args.v, selected, args.scale, args.softcap, args.k_scales, args.v_scales, args.sinks
    )


def _sparse_latent(args: LatentAttentionArgs[Node], selected: Node) -> SparseLatentAttentionArgs[Node]:
    return SparseLatentAttentionArgs(
        args.q, *args.caches, selected, args.scale, args.q_rope, *args.cache_scales, args.projection
    )


# The first two match only the dense op.
@node_rewrite(
    "sparse_attention",
    stage="fuse",
    after=("attention_operands", "latent_attention", "paged_indexer"),
    before="mask_spans",
)
def fuse_sparse_attention(node: Node) -> Node | None:
    """Turn attention under a `selection_mask` into `sparse_attention` or `sparse_latent_attention`."""
    mask = mask_source(arg(node, "mask"), selection_mask) if is_op(node, *ATTENTIONS) else None
    if mask is None:
        return None
    selected = first_input(mask)
    batch, _, tokens, _ = shape_of(first_input(node))
    if not same_shape(shape_of(selected)[:-1], (batch, tokens)) or not _is_bounded(shape_of(selected)[-1]):
        raise Declined("its tokens do not each select a bounded number of keys")
    if dtype_of(arg(node, "mask")) != torch.bool and not is_op(selected, paged_top_keys):
        raise Declined("its mask is additive, so a token that selects no key would attend to all")
    if is_op(node, attention) and arg(node, "key_bias") is not None:
        raise Declined("it has a position bias")
    if not is_op(selected, top_keys, paged_top_keys):
        selected = emit(node, distinct_keys, selected, arg(mask, "keys"))
    if is_op(node, attention):
        return replace(node, sparse_attention, *_sparse(AttentionArgs[Node].of(node), selected).flat())
    return replace(node, sparse_latent_attention, *_sparse_latent(LatentAttentionArgs[Node].of(node), selected).flat())
