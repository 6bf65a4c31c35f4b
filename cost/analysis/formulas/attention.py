"""Formulas for attention: over a static KV cache, over a latent cache (MLA), and over a paged cache."""

from collections.abc import Sequence
from typing import NamedTuple

import sympy
from torch.fx import Node

from tensorcast import ops
from tensorcast.config.kernel_choice import ABSORBED_TOKENS
from tensorcast.cost.analysis.formulas.common import cost_of, tensor_core_of
from tensorcast.cost.analysis.masks import attention_operands
from tensorcast.cost.analysis.sizes import (
    CONTEXT,
    NO_WINDOW,
    PREFILL_CONTEXT,
    PREFILL_TOKENS,
    PREFILLS,
    node_bytes,
    product,
)
from tensorcast.cost.model.work import KernelCall, Work
from tensorcast.graph.aliasing import root_of
from tensorcast.graph.nodes import aten, dtype_of, expression, shape_of
from tensorcast.ops.attention import AttentionArgs, LatentAttentionArgs, LatentProjection
from tensorcast.ops.paged import PagedAttentionArgs, PagedLatentAttentionArgs, paged_args
from tensorcast.weights.transforms import origin_of

CACHE_FORMATS = {1: "fp8", 2: "bf16"}  # by the bytes of a cached value
LATENT_TILE_QUERIES = 64  # the queries that share one reading of the latents in a prefill


class Keys(NamedTuple):
    """How many of a sequence's keys an attention op works on."""

    visible: sympy.Expr  # to one query, on average
    read: sympy.Expr  # by any query
    read_share: sympy.Expr  # of the whole cache


def cache_format(cache: Node) -> str:
    return CACHE_FORMATS.get(dtype_of(cache).itemsize, "fp32")


def is_static_cache(node: Node) -> bool:
    return bool(origin_of(root_of(node)).meta.get("written"))


def causal_keys(
    tokens: sympy.Expr, live: sympy.Expr, window: sympy.Expr | int, evaluate: bool
) -> tuple[sympy.Expr, sympy.Expr]:
    """Return the keys that the last `tokens` of `live` tokens see on average, and those that any of them sees."""
    most = sympy.Min(live, window, evaluate=evaluate)  # what the last query sees
    # The early queries see 0, 1, 2, ... keys fewer.
    early_queries = sympy.Min(sympy.Max(most - live + tokens, 0, evaluate=evaluate), most, evaluate=evaluate)
    visible = most - early_queries * (early_queries - 1) / (2 * tokens)
    return visible, sympy.Min(live, most + tokens - 1, evaluate=evaluate)


def _keys(node: Node) -> Keys:
    """Count the keys. Under a mask, a static cache is read up to its live length, and new tokens attend causally."""
    operands = attention_operands(node)
    tokens = expression(shape_of(operands.q)[-2])
    capacity = expression(shape_of(operands.k)[-2])
    is_causal = operands.causal or node.meta.get("causal")
    live = capacity
    if operands.mask is not None and is_static_cache(operands.k):
        live = sympy.Min(CONTEXT + tokens, capacity)
        is_causal = True

    visible = read = live
    if is_causal and tokens != 0:
        visible, read = causal_keys(tokens, live, node.meta.get("window", live), evaluate=True)
    return Keys(visible, read, read / capacity if capacity != 0 else 0)


def _attention(node: Node, key_tables: tuple[Node | None, ...], sinks: Node | None) -> Work:
    q, k, v, _, _ = attention_operands(node)
    keys = _keys(node)
    queries = product(*shape_of(q)[:-1])
    width = product(shape_of(q)[-1] + shape_of(v)[-1])
    moved = node_bytes(q, node, sinks) + node_bytes(k, v, *key_tables) * keys.read_share
    work = Work(moved, 2 * queries * keys.visible * width, tensor_core_of(dtype_of(q)))
    if queries * product(shape_of(k)[-2]) == 0:
        return work
    # SDPA also takes tensors without axes for the batch and the heads.
    batch = product(*shape_of(q)[:-3])
    heads = product(*shape_of(q)[-3:-2])
    kv_heads = product(*shape_of(k)[-3:-2])
    sizes = batch, product(shape_of(q)[-2]), keys.visible, keys.read, heads, kv_heads, width
    return work._replace(calls=(KernelCall("attention", cache_format(k), sizes),))


@cost_of(aten.scaled_dot_product_attention)
def sdpa(node: Node) -> Work:
    return _attention(node, (), None)


@cost_of(ops.attention.attention)
def attention(node: Node) -> Work:
    args = AttentionArgs.of(node)
    return _attention(node, (args.k_scales, args.v_scales, args.key_bias), args.sinks)


def _projection_bytes(projection: LatentProjection[Node]) -> sympy.Expr:
    return node_bytes(projection.weight, projection.weight_scale, projection.zero, projection.global_scale)


@cost_of(ops.attention.latent_attention)
def latent_attention(node: Node) -> Work:
    """A few new tokens absorb the projection and attend to the latent itself. For many, the cache is expanded first."""
    args = LatentAttentionArgs.of(node)
    keys = _keys(node)
    batch, heads, tokens = map(expression, shape_of(args.q)[:3])
    capacity, rank = map(expression, shape_of(args.latent)[2:])
    rope = expression(shape_of(args.k_rope)[-1])
    projection = args.projection
    projected = expression(shape_of(projection.weight)[0])  # the width of all heads' keys and values
    absorbed_width = 2 * rank + rope
    expanded_width = projected / heads + rope

    def either(absorbed: sympy.Expr | int, expanded: sympy.Expr | int) -> sympy.Expr:
        return sympy.Piecewise((absorbed, tokens <= ABSORBED_TOKENS), (expanded, True))

    pairs = batch * heads * tokens * keys.visible
    flops = either(
        2 * batch * tokens * projected * rank + 2 * pairs * absorbed_width,
        2 * batch * capacity * projected * rank + 2 * pairs * expanded_width,
    )
    scratch = either(2 * batch * tokens * heads * rank, batch * capacity * projected) * dtype_of(args.q).itemsize
    cache_bytes = node_bytes(args.latent, args.k_rope, args.latent_scales, args.rope_scales) * keys.read_share

    # A call whose first size is 0 launches nothing.
    absorbed_batch = either(batch, 0)
    expanded_batch = either(0, batch)
    decode_sizes = absorbed_batch, keys.read, heads * tokens, 1, absorbed_width, rank + rope
    calls = (
        KernelCall("latent_decode", cache_format(args.latent), decode_sizes),
        KernelCall("gemm", "bf16", (expanded_batch * capacity, projected, rank)),
        KernelCall("latent_prefill", "bf16", (expanded_batch, tokens, keys.visible, heads, heads, expanded_width)),
    )
    return Work(
        bytes=node_bytes(args.q, args.q_rope, node) + _projection_bytes(projection) + cache_bytes,
        flops=flops,
        tensor_core=tensor_core_of(dtype_of(args.q)),
        side_bytes=2 * scratch,
        scratch=scratch,
        calls=calls,
    )


class PagedPart(NamedTuple):
    """The decodes of a paged step, or its prefills. The launcher gives each part a launch of its own."""

    sequences: sympy.Expr
    tokens: sympy.Expr  # of each sequence
    visible: sympy.Expr  # the keys that a query sees on average
    read: sympy.Expr  # the keys of a sequence that any query sees


def paged_parts(q: Node, token_axis: int, window: sympy.Expr | int) -> tuple[PagedPart, PagedPart]:
    # Sympy would take long to compare these symbols, and would find nothing to simplify.
    decode_keys = sympy.Min(CONTEXT + 1, window, evaluate=False)
    decodes = PagedPart(
        expression(shape_of(q)[token_axis]) - PREFILL_TOKENS, sympy.Integer(1), decode_keys, decode_keys
    )
    tokens = sympy.Max(PREFILL_TOKENS / sympy.Max(PREFILLS, 1, evaluate=False), 1, evaluate=False)
    return decodes, PagedPart(PREFILLS, tokens, *causal_keys(tokens, PREFILL_CONTEXT + tokens, window, evaluate=False))


def _paged_work(node: Node, parts: Sequence[PagedPart], width: sympy.Expr, calls: Sequence[KernelCall]) -> Work:
    """Return the work of paged attention in which a query spends 2 * `width` FLOPs on a key."""
    args = paged_args(node)
    heads = expression(shape_of(args.q)[1])
    slot_bytes = node_bytes(*args.caches, *args.cache_scales) / expression(shape_of(args.caches[0])[2])
    return Work(
        bytes=node_bytes(args.q, node) + slot_bytes * sum(part.sequences * part.read for part in parts),
        flops=2 * heads * width * sum(part.sequences * part.tokens * part.visible for part in parts),
        tensor_core=tensor_core_of(dtype_of(args.q)),
        calls=tuple(calls),
    )


@cost_of(ops.paged.paged_attention)
def paged_attention(node: Node) -> Work:
    args = PagedAttentionArgs.of(node)
    parts = paged_parts(args.q, 2, node.meta.get("window", NO_WINDOW))
    heads = expression(shape_of(args.q)[1])
    kv_heads = expression(shape_of(args.k)[1])
    width = product(shape_of(args.k)[-1] + shape_of(args.v)[-1])
    calls = [KernelCall("attention", cache_format(args.k), (*part, heads, kv_heads, width)) for part in parts]
    return _paged_work(node, parts, width, calls)


@cost_of(ops.paged.paged_latent_attention)
def paged_latent_attention(node: Node) -> Work:
    """Prefills absorb the projection too, so each tile of their queries is timed as one decoding sequence."""
    args = PagedLatentAttentionArgs.of(node)
    decodes, prefills = parts = paged_parts(args.q, 2, node.meta.get("window", NO_WINDOW))
    heads = expression(shape_of(args.q)[1])
    rank = expression(shape_of(args.latent)[-1])
    cached_width = rank + expression(shape_of(args.k_rope)[-1])
    width = rank + cached_width
    tile = sympy.Max(heads, LATENT_TILE_QUERIES)
    launches = [(decodes.sequences, decodes.read, heads), (PREFILL_TOKENS * heads / tile, prefills.visible, tile)]
    format = cache_format(args.latent)
    calls = [KernelCall("latent_decode", format, (*sizes, 1, width, cached_width)) for sizes in launches]
    return with_absorption(_paged_work(node, parts, width, calls), args.q, args.q_rope, args.projection, rank)


def with_absorption(work: Work, q: Node, q_rope: Node, projection: LatentProjection[Node], rank: sympy.Expr) -> Work:
    """Add to attention over latents the work of absorbing their projection into its queries and its result."""
    batch, heads, length = map(expression, shape_of(q)[:3])
    tokens = batch * length
    scratch = 2 * tokens * heads * rank * dtype_of(q).itemsize  # the absorbed queries and their results
    return work._replace(
        bytes=work.bytes + node_bytes(q_rope) + _projection_bytes(projection),
        flops=work.flops + 2 * tokens * expression(shape_of(projection.weight)[0]) * rank,
        side_bytes=2 * scratch,
        scratch=scratch,
    )
