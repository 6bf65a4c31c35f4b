"""Fuses the steps between the projections and attention: the QK norms, RoPE and the KV cache write."""

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from tensorcast.config.kernel_choice import MAX_ROPE_HEAD_SIZE
from tensorcast.graph.aliasing import storages, written_storages
from tensorcast.graph.meta import meta_of, module_of
from tensorcast.graph.nodes import (
    alike,
    arg,
    aten,
    dtype_of,
    fake_tensor,
    first_input,
    is_last_axis,
    is_number,
    is_op,
    item_of,
    named_args,
    ndim_of,
    node_arg,
    optional_node_arg,
    same,
    same_shape,
    set_arg,
    shape_of,
    sole_user,
)
from tensorcast.graph.rewrite import Declined, emit, emit_on, replace
from tensorcast.ops.attention import ATTENTIONS, AttentionArgs, attention, mask_spans
from tensorcast.ops.cache import KVWriteArgs, cache_write, kv_cache_write
from tensorcast.ops.common import COMPUTE_DTYPES
from tensorcast.ops.norm import Norm
from tensorcast.ops.rope import QKRopeArgs, QKRopeCacheArgs, RopeArgs, qk_rope, qk_rope_cache, rope
from tensorcast.passes.matchers import is_tensor_node, single_use_norm
from tensorcast.passes.registry import node_rewrite


def _before_copy(x: Node) -> Node:
    """Skip a copy that only attention reads, if the source's last axis is contiguous already."""
    is_copy = is_op(x, aten.contiguous, aten.clone) and sole_user(x)
    return first_input(x) if is_copy and same(fake_tensor(first_input(x)).stride(-1), 1) else x


def _before_scaling(q: Node) -> tuple[Node, float]:
    """Match views of x * factor, for a positive number. Emit the same views of x, and return them with the factor."""
    if is_op(q, aten.reshape, aten.transpose, aten.permute) and sole_user(q):
        source, factor = _before_scaling(first_input(q))
        return (q, 1.0) if source is first_input(q) else (emit_on(q, source, q), factor)
    if is_op(q, aten.mul) and sole_user(q) and alike(q, arg(q, "self")):
        number = arg(q, "other")
        if is_number(number) and 0 < number < math.inf:
            return first_input(q), number
    return q, 1.0


@node_rewrite("attention_operands", stage="fuse")
def fuse_operands(node: Node) -> Node | None:
    """Drop copies and a scaling before attention, which reads heads at any stride and has a scale of its own."""
    if not is_op(node, attention):
        return None
    args = AttentionArgs[Node].of(node)
    q, factor = _before_scaling(_before_copy(args.q))
    k, v = _before_copy(args.k), _before_copy(args.v)
    if q is args.q and k is args.k and v is args.v:
        return None
    return replace(node, attention, *args.replace(q=q, k=k, v=v, scale=args.scale * factor).flat())


class _CacheWrite(NamedTuple):
    """A write of new keys or values along the token axis of a KV cache."""

    node: Node
    rows: Node
    cache: Node
    scales: Node | None  # of a quantized cache
    positions: Node


def _read_cache_write(node: Node | None) -> _CacheWrite | None:
    if is_op(node, aten.index_copy_) and arg(node, "dim") in (2, -2):
        return _CacheWrite(node, node_arg(node, "source"), first_input(node), None, node_arg(node, "index"))
    if is_op(node, cache_write):
        rows, codes, scales, positions = (node_arg(node, name) for name in ("x", "codes", "scales", "positions"))
        return _CacheWrite(node, rows, codes, scales, positions)
    return None


def _same_table(a: Node, b: Node) -> bool:
    if is_op(a, aten.unsqueeze) and is_op(b, aten.unsqueeze) and arg(a, "dim") == arg(b, "dim"):
        return _same_table(first_input(a), first_input(b))
    return a is b


def _are_heads_of_same_tokens(first: Node, second: Node) -> bool:
    """Tell whether two values are [B, heads, T, D] that differ at most in their number of heads."""
    a, b = fake_tensor(first), fake_tensor(second)
    return a.ndim == b.ndim == 4 and a.dtype == b.dtype and all(same(a.shape[dim], b.shape[dim]) for dim in (0, 2, 3))


def _head_norm(heads: Node) -> tuple[Node, Norm[Node]] | None:
    """Match the RMSNorm that made these heads, before or after their transpose."""
    source = heads
    if is_op(heads, aten.transpose) and sole_user(heads):
        moves_channels = any(is_last_axis(heads, arg(heads, name)) for name in ("dim0", "dim1"))
        source = heads if moves_channels else first_input(heads)
    norm = single_use_norm(source)
    return (source, norm) if norm and norm.kind == "rms" else None


def _without_norm(heads: Node, norm: Node) -> Node:
    return first_input(norm) if heads is norm else emit_on(heads, first_input(norm), heads)


def _differ_only_in_weights(a: Norm[Node], b: Norm[Node]) -> bool:
    return a._replace(weight=None) == b._replace(weight=None) and (a.weight is None) == (b.weight is None)


# Both remove ops between RoPE and attention, which decides where the fused op can stand.
@node_rewrite("qk_rope", stage="fuse", after=("attention_operands", "latent_attention"))
def fuse_qk_rope(node: Node) -> Node | None:
    """Fuse a RoPE with the next one, and with the RMSNorms of their heads. The keys are those that go into a cache."""
    if not is_op(node, rope):
        return None
    partner = next((other for other in node.graph.find_nodes(op="call_function", target=rope) if other > node), None)
    if partner is None or not _are_heads_of_same_tokens(node, partner):
        return None
    own, other = RopeArgs[Node].of(node), RopeArgs[Node].of(partner)
    same_channels = own.rotary == other.rotary and own.interleaved == other.interleaved
    if not (same_channels and _same_table(own.cos, other.cos) and _same_table(own.sin, other.sin)):
        raise Declined("the next RoPE has other tables, or rotates other channels")
    if ndim_of(own.cos) >= 3 and not same(shape_of(own.cos)[-3], 1):
        raise Declined("its tables differ from head to head")
    results = sorted([node, partner], key=lambda result: _read_cache_write(sole_user(result)) is not None)
    q, k = map(first_input, results)
    q_norm: Norm[Node] = Norm()
    k_norm: Norm[Node] = Norm()
    normed_q, normed_k = _head_norm(q), _head_norm(k)
    if normed_q and normed_k and _differ_only_in_weights(normed_q[1], normed_k[1]):
        q_source, q_norm = normed_q
        k_source, k_norm = normed_k
        q, k = _without_norm(q, q_source), _without_norm(k, k_source)
    args = QKRopeArgs(
        q=q,
        k=k,
        cos=own.cos,
        sin=own.sin,
        rotary=own.rotary,
        interleaved=own.interleaved,
        q_weight=q_norm.weight,
        k_weight=k_norm.weight,
        kind=q_norm.kind,
        eps=q_norm.eps,
        offset=q_norm.offset,
        round_first=q_norm.round_first,
    )
    return replace(results, qk_rope, *args.flat())


def _first_position(positions: Node) -> Node:
    """Return the 0-d start of arange(n) + start, so that no kernel computes the positions. Else return them."""
    if not is_op(positions, aten.add.Tensor) or positions.kwargs:
        return positions
    start = arg(positions, "other")
    if not is_op(arg(positions, "self"), aten.arange.default) or not is_tensor_node(start):
        return positions
    is_index = ndim_of(start) == 0 and dtype_of(start) == torch.int64
    return start if is_index and fake_tensor(start).device == fake_tensor(positions).device else positions


def _values_beside(keys: _CacheWrite, after: Node) -> _CacheWrite | None:
    """Return the next other write of this kind at the same positions."""
    others = [user for user in keys.positions.users if user is not keys.node and user.target is keys.node.target]
    values = _read_cache_write(min((user for user in others if user > after), default=None))
    return values if values is not None and values.positions is keys.positions else None


def _writes_fit(keys: _CacheWrite, values: _CacheWrite) -> bool:
    """Tell whether two writes are of the same heads and tokens, into caches of one capacity."""
    k, v = keys.rows, values.rows
    rows_fit = ndim_of(k) == ndim_of(v) == 4 and same_shape(shape_of(v)[:3], shape_of(k)[:3])
    same_capacity = rows_fit and same(shape_of(keys.cache)[2], shape_of(values.cache)[2])
    return same_capacity and dtype_of(v) == dtype_of(k) and ndim_of(keys.positions) == 1


# It extends the op that `qk_rope` makes.
@node_rewrite("cache_write", stage="fuse", after="qk_rope")
def fuse_cache_write(node: Node) -> Node | None:
    """Fuse `qk_rope` with the writes of its keys, and of the values and their norm, into the KV cache."""
    if not is_op(node, qk_rope):
        return None
    q, k = item_of(node, 0), item_of(node, 1)
    keys = _read_cache_write(sole_user(k)) if k else None
    if q is None or keys is None or keys.cache is k:
        return None
    values = _values_beside(keys, after=node)
    if values is None:
        raise Declined("no values are written at the positions of its keys")
    if not _writes_fit(keys, values):
        raise Declined("its keys and values, or their caches, differ in shape or type")
    v = values.rows
    normed_v = _head_norm(v) if sole_user(v) else None
    normalizes_values = False
    if normed_v and normed_v[1].weight is None and normed_v[1].eps == arg(node, "eps"):
        v = _without_norm(v, normed_v[0])
        normalizes_values = True
    args = QKRopeCacheArgs(
        **named_args(node),
        v=v,
        k_cache=keys.cache,
        v_cache=values.cache,
        positions=_first_position(keys.positions),
        k_scales=keys.scales,
        v_scales=values.scales,
        normalizes_values=normalizes_values,
    )
    return replace(q, qk_rope_cache, *args.flat(), writes=[keys.node, values.node])


def _has_kernel(write: _CacheWrite) -> bool:
    size = shape_of(write.rows)[-1]
    is_narrow = isinstance(size, int) and size <= MAX_ROPE_HEAD_SIZE
    return is_narrow and dtype_of(write.rows) in COMPUTE_DTYPES and same(fake_tensor(write.cache).stride(-1), 1)


# It takes the writes that no RoPE has absorbed.
@node_rewrite("kv_cache_write", stage="fuse", after="cache_write")
def fuse_kv_cache_write(node: Node) -> Node | None:
    """Write the keys and the values of a layer without RoPE in one launch."""
    keys = _read_cache_write(node)
    values = keys and _values_beside(keys, after=node)
    if not (keys and values and _writes_fit(keys, values) and _has_kernel(keys) and _has_kernel(values)):
        return None
    rows = storages(keys.rows, values.rows)
    if storages(keys.cache) & storages(values.cache) or rows & storages(keys.cache, values.cache):
        raise Declined("its caches share memory with each other, or with the new keys and values")
    positions = _first_position(keys.positions)
    args = KVWriteArgs(keys.rows, values.rows, keys.cache, values.cache, positions, keys.scales, values.scales)
    module = module_of(node)
    write = replace([], kv_cache_write, *args.flat(), writes=[keys.node, values.node])
    meta_of(write)["module"] = module
    return write


# Paged attention has no mask.
@node_rewrite("mask_spans", stage="fuse", after="paged_attention")
def share_mask_spans(node: Node) -> Node | None:
    """Find the range of unmasked keys of each row once for each mask, and not once for each layer."""
    mask = optional_node_arg(node, "mask") if is_op(node, *ATTENTIONS) else None
    if mask is None or arg(node, "spans") is not None or storages(mask) & written_storages(node.graph):
        return None
    earlier = next((user for user in mask.users if is_op(user, mask_spans) and user < node), None)
    spans = earlier or emit(node, mask_spans, mask)
    meta_of(spans)["shared"] = True
    set_arg(node, "spans", spans)
    return spans
