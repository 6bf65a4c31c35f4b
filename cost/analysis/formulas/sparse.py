"""Formulas for sparse attention and its indexer. Each token has its own keys, so it is timed as a decode."""

import sympy
from torch.fx import Node

from tensorcast.cost.analysis.formulas.attention import (
    cache_format,
    causal_keys,
    is_static_cache,
    paged_parts,
    with_absorption,
)
from tensorcast.cost.analysis.formulas.common import cost_of, tensor_core_of
from tensorcast.cost.analysis.sizes import CONTEXT, NO_WINDOW, node_bytes, product
from tensorcast.cost.model.work import KernelCall, Work
from tensorcast.graph.nodes import dtype_of, expression, shape_of
from tensorcast.ops import sparse as ops

SCORE_BYTES = 4


@cost_of(ops.index_scores)
def index_scores(node: Node) -> Work:
    """Every key is scored, also those of a static cache that hold no token yet."""
    args = ops.IndexScoresArgs.of(node)
    flops = 2 * product(*shape_of(args.q), shape_of(args.k)[1])
    return Work(node_bytes(args.q, args.k, args.weights, node), flops, tensor_core_of(dtype_of(args.q)))


@cost_of(ops.paged_top_keys)
def paged_top_keys(node: Node) -> Work:
    """One kernel scores the keys that a token sees, and another reads the scores and selects among them."""
    args = ops.PagedTopKeysArgs.of(node)
    parts = paged_parts(args.q, 1, NO_WINDOW)
    scores = sum(part.sequences * part.tokens * part.visible for part in parts)
    key_bytes = product(shape_of(args.k)[-1]) * dtype_of(args.k).itemsize
    moved = node_bytes(args.q, args.weights) + key_bytes * sum(part.sequences * part.read for part in parts)
    flops = 2 * scores * product(*shape_of(args.q)[2:])
    work = Work(moved + scores * SCORE_BYTES, flops, tensor_core_of(dtype_of(args.q)))
    selecting = scores * SCORE_BYTES + node_bytes(node)
    room = product(shape_of(args.q)[1], shape_of(args.pages.block_tables)[1], args.pages.block_size)
    return work._replace(
        side_bytes=selecting,
        scratch=sympy.Min(room, ops.MAX_SCORES, evaluate=False) * SCORE_BYTES,
        calls=(*work.kernel_calls(), KernelCall("stream", "bf16", (selecting,))),
    )


def _selections(node: Node) -> list[tuple[sympy.Expr, sympy.Expr, sympy.Expr]]:
    """Return, for each part of a step: its tokens, the mean keys that each selects, and the keys that it reads."""
    args = ops.sparse_args(node)
    count = expression(shape_of(args.selected)[-1])
    if node.meta.get("paged"):
        parts = zip(paged_parts(args.q, 2, count), paged_parts(args.q, 2, NO_WINDOW), strict=True)
        sizes = [(own.sequences, own.tokens, own.visible, dense.read) for own, dense in parts]
    else:
        batch, _, tokens, _ = map(expression, shape_of(args.q))
        live = expression(shape_of(args.caches[0])[2])
        if is_static_cache(args.caches[0]):
            live = sympy.Min(CONTEXT + tokens, live)
        visible = causal_keys(tokens, live, count, evaluate=False)[0] if tokens != 0 else live
        sizes = [(batch, tokens, visible, live)]
    return [
        (sequences * tokens, visible, sequences * sympy.Min(live, tokens * visible, evaluate=False))
        for sequences, tokens, visible, live in sizes
    ]


def _sparse_work(node: Node, width: sympy.Expr, calls: list[KernelCall]) -> Work:
    """Return the work of sparse attention in which a query spends 2 * `width` FLOPs on a key."""
    args = ops.sparse_args(node)
    batch, _, slots, _ = shape_of(args.caches[0])
    slot_bytes = node_bytes(*args.caches, *args.cache_scales) / product(batch, slots)
    selections = _selections(node)
    return Work(
        bytes=node_bytes(args.q, args.selected, node) + slot_bytes * sum(read for _, _, read in selections),
        flops=2 * product(shape_of(args.q)[1]) * width * sum(tokens * keys for tokens, keys, _ in selections),
        tensor_core=tensor_core_of(dtype_of(args.q)),
        calls=tuple(calls),
    )


@cost_of(ops.sparse_attention)
def sparse_attention(node: Node) -> Work:
    args = ops.SparseAttentionArgs.of(node)
    heads, kv_heads = product(shape_of(args.q)[1]), product(shape_of(args.k)[1])
    width = product(shape_of(args.k)[-1] + shape_of(args.v)[-1])
    launches = [(tokens, 1, keys, keys, heads, kv_heads, width) for tokens, keys, _ in _selections(node)]
    return _sparse_work(node, width, [KernelCall("attention", cache_format(args.k), sizes) for sizes in launches])


@cost_of(ops.sparse_latent_attention)
def sparse_latent_attention(node: Node) -> Work:
    args = ops.SparseLatentAttentionArgs.of(node)
    rank = product(shape_of(args.latent)[-1])
    cached_width = rank + product(shape_of(args.k_rope)[-1])
    width = rank + cached_width
    heads = product(shape_of(args.q)[1])
    launches = [(tokens, keys, heads, 1, width, cached_width) for tokens, keys, _ in _selections(node)]
    calls = [KernelCall("latent_decode", cache_format(args.latent), sizes) for sizes in launches]
    return with_absorption(_sparse_work(node, width, calls), args.q, args.q_rope, args.projection, rank)
