"""Latent attention: keys and values that one linear makes from what the cache holds."""

from typing import Any

from torch.fx import Node

from tensorcast.graph.aliasing import is_constant
from tensorcast.graph.nodes import (
    aten,
    is_op,
    last_axis_parts,
    last_axis_slice,
    operand_of,
    same,
    same_shape,
    swaps,
    val,
)
from tensorcast.graph.rewrite import Declined, replace
from tensorcast.ops.attention import attention, latent_attention
from tensorcast.passes.linears import read_linear, unquantized_input


def _parts(node: Any, first: int) -> tuple[Node, Node] | None:
    """The two parts of a cat along the last axis, of which the first is this wide."""
    parts = last_axis_parts(node)
    return tuple(parts) if parts and same(val(parts[0]).shape[-1], first) else None


def _expansion(heads: Any) -> Any:
    """The linear whose result for [B, S] tokens these heads [B, H, S, .] are."""
    split: Any = heads.args[0] if swaps(heads, 1, 2) else None
    linear = operand_of(split, aten.reshape)
    if not read_linear(linear):
        return None
    batch, tokens, count, size = val(split).shape
    return linear if same_shape(val(linear).shape, (batch, 1, tokens, count * size)) else None


def _shared(heads: Any) -> Any:
    """The one head that these repeat. A rank has a slice of the repeats."""
    whole = heads.args[0] if is_op(heads, aten.slice) and heads.args[1] in (1, -3) else heads
    return operand_of(whole, aten.expand) or heads


def fuse_latent_attention(node: Any) -> Node | None:
    values = last_axis_slice(node.args[2]) if is_op(node, attention) else None
    if values is None or (linear := _expansion(values[0])) is None:
        return None
    q, k, _, mask, spans, scale, causal, softcap, *_, sinks = node.args
    heads, size, v_size, step = values
    queries, keys, layer = _parts(q, size), _parts(k, size), read_linear(linear)
    if not (queries and keys and layer) or last_axis_slice(keys[0]) != (heads, 0, size, 1):
        return None
    shared, latent = _shared(keys[1]), unquantized_input(layer)
    whole = step == 1 and size + v_size == val(heads).shape[-1] and same(val(q).shape[1], val(heads).shape[1])
    if not whole or not same_shape(val(shared).shape[:3], val(latent).shape[:3]):
        raise Declined("its heads do not each have their own rows of the up-projection, and share the rest of a key")
    if softcap or sinks is not None or layer.bias is not None or not is_constant(layer.weight):
        raise Declined("it has a soft cap or sinks, or its up-projection has a bias or is computed")
    if is_op(latent, aten.index_select) or len({val(x).dtype for x in (*queries, latent, shared)}) > 1:
        raise Declined("its up-projection's columns are in another order, or its operands differ in type")
    flags = mask, spans, scale, causal
    return replace(
        node, latent_attention, queries[0], latent, shared, *flags, queries[1], None, None, *layer[2:6], layer.format
    )
