"""Multi-head latent attention (MLA): absorbs the up-projection that expands the cached latent into keys and values."""

from torch.fx import Node

from tensorcast.graph.aliasing import is_constant
from tensorcast.graph.nodes import (
    arg,
    aten,
    dtype_of,
    first_input,
    is_op,
    last_axis_slice,
    operand_of,
    same,
    same_shape,
    shape_of,
)
from tensorcast.graph.rewrite import Declined, replace
from tensorcast.ops.attention import AttentionArgs, LatentAttentionArgs, LatentProjection, attention, latent_attention
from tensorcast.ops.linear import Linear
from tensorcast.passes.linears import read_linear, unquantized_input
from tensorcast.passes.matchers import last_axis_parts, swaps
from tensorcast.passes.registry import node_rewrite


def _nope_and_rope(node: Node, nope_size: int) -> tuple[Node, Node] | None:
    """Match the cat of the unrotated part of a query or a key, which has this size, and its rotated part."""
    parts = last_axis_parts(node)
    return parts if parts and same(shape_of(parts[0])[-1], nope_size) else None


def _up_projection(heads: Node) -> Linear[Node] | None:
    """Return the linear whose result [B, 1, S, H * D] these heads [B, H, S, D] are a view of."""
    split = first_input(heads) if swaps(heads, 1, 2) else None
    result = operand_of(split, aten.reshape)
    linear = None if result is None else read_linear(result)
    if linear is None:
        return None
    batch, tokens, head_count, head_size = shape_of(split)
    return linear if same_shape(shape_of(result), (batch, 1, tokens, head_count * head_size)) else None


def _shared_head(heads: Node) -> Node:
    """Return the one head that these repeat. Under tensor parallelism, a rank has a slice of the repeats."""
    if is_op(heads, aten.slice) and arg(heads, "dim") in (1, -3):
        return operand_of(first_input(heads), aten.expand) or heads
    return operand_of(heads, aten.expand) or heads


# A KV cache can be quantized only once attention reads it directly, so the rewrite runs in that stage too.
@node_rewrite("latent_attention", stage="quantize_cache", before="quantize_caches")
# It cannot see through the copies and the scaling that `attention_operands` removes.
@node_rewrite("latent_attention", stage="fuse", after="attention_operands")
def fuse_latent_attention(node: Node) -> Node | None:
    """Turn attention whose keys and values are slices of one up-projection into `latent_attention`."""
    if not is_op(node, attention):
        return None
    args = AttentionArgs[Node].of(node)
    values = last_axis_slice(args.v)
    linear = _up_projection(values.source) if values else None
    if values is None or linear is None:
        return None
    heads = values.source
    nope_size = values.start  # Each head has the unrotated part of its key, and then its value.
    queries, keys = _nope_and_rope(args.q, nope_size), _nope_and_rope(args.k, nope_size)
    if queries is None or keys is None:
        return None
    q_nope, q_rope = queries
    k_nope, repeated_k_rope = keys
    if last_axis_slice(k_nope) != (heads, 0, nope_size, 1):
        return None
    k_rope = _shared_head(repeated_k_rope)
    latent = unquantized_input(linear)
    uses_all_rows = values.step == 1 and nope_size + values.length == shape_of(heads)[-1]
    has_own_heads = uses_all_rows and same(shape_of(args.q)[1], shape_of(heads)[1])
    if not has_own_heads or not same_shape(shape_of(k_rope)[:3], shape_of(latent)[:3]):
        raise Declined("its heads do not each have their own rows of the up-projection, and share the rest of a key")
    if (
        args.softcap
        or args.sinks is not None
        or args.key_bias
        or linear.bias is not None
        or not is_constant(linear.weight)
    ):
        raise Declined("it has a soft cap, sinks or a position bias, or its up-projection has a bias or is computed")
    if is_op(latent, aten.index_select) or len({dtype_of(x) for x in (q_nope, q_rope, latent, k_rope)}) > 1:
        raise Declined("its up-projection's columns are in another order, or its operands differ in type")
    fused = LatentAttentionArgs(
        q=q_nope,
        latent=latent,
        k_rope=k_rope,
        mask=args.mask,
        spans=args.spans,
        scale=args.scale,
        causal=args.causal,
        q_rope=q_rope,
        latent_scales=None,
        rope_scales=None,
        projection=LatentProjection(linear.weight, linear.scale, linear.zero, linear.global_scale, linear.format),
    )
    return replace(node, latent_attention, *fused.flat())
