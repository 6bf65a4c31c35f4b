"""Fusions that make one pass over each token's row: a residual add, a norm or a gate, and activation quantization."""

from torch.fx import Node

from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import alike, aten, first_input, is_op, item_of, selects_rows
from tensorcast.graph.rewrite import emit_on, replace
from tensorcast.ops.norm import (
    AddNormArgs,
    AddNormQuantizeArgs,
    NormQuantizeArgs,
    add_norm,
    add_norm_quantize,
    layer_norm,
    norm_quantize,
    rms_norm,
)
from tensorcast.ops.quantize import QUANTIZERS, QuantizeArgs
from tensorcast.passes.matchers import read_norm, single_use_norm, tensor_orders
from tensorcast.passes.registry import node_rewrite


# It moves a norm next to its real user, so it precedes every rewrite that fuses a norm.
@node_rewrite("slice_before_norm", stage="fuse", before=("embed_sum_norm", "norm_activation", "qk_rope"))
def slice_before_norm(node: Node) -> Node | None:
    """Turn norm(x)[:, -1:] into norm(x[:, -1:]), and likewise for a list of rows. Prefill keeps few tokens' logits."""
    if not selects_rows(node):
        return None
    norm = first_input(node)
    if not single_use_norm(norm) or "pinned" in meta_of(norm):
        return None
    _, *settings = norm.args
    return replace(node, norm.target, emit_on(node, first_input(norm), node), *settings)


def codes_and_scales(quantizer: Node) -> list[Node]:
    """Return the nodes that unpack a quantizer's two results, or nothing unless those are its only users."""
    codes, scales = item_of(quantizer, 0), item_of(quantizer, 1)
    return [codes, scales] if codes and scales and len(quantizer.users) == 2 else []


# A norm saves more with its gate or its embedding, and latent attention reads the norm without its quantizer.
@node_rewrite("norm_quantize", stage="fuse", after=("embed_sum_norm", "norm_gate", "latent_attention"))
def fuse_norm_quantize(node: Node) -> Node | None:
    """Fuse a norm with the quantizer of its result."""
    if not is_op(node, *QUANTIZERS):
        return None
    args = QuantizeArgs[Node].of(node)
    norm = single_use_norm(args.x)
    results = codes_and_scales(node)
    if norm is None or not results:
        return None
    return replace(results, norm_quantize, *NormQuantizeArgs(first_input(args.x), norm, args.quantizer).flat())


# It takes only the adds and norms that no linear or MoE has absorbed, since those launch no kernel for them.
@node_rewrite("add_norm", stage="fuse", after=("linear_residual", "linear_norm", "norm_fold", "norm_quantize"))
def fuse_add_norm(node: Node) -> Node | None:
    """Fuse a residual add with the norm that follows it. The sum stays available as a second result."""
    if not is_op(node, rms_norm, layer_norm, norm_quantize):
        return None
    total = first_input(node)
    orders = tensor_orders(total, aten.add.Tensor)
    if not orders or not alike(*orders[0]):
        return None
    x, residual = orders[0]
    if norm := read_norm(node):
        return replace([node, total], add_norm, *AddNormArgs(x, residual, norm).flat())
    results = codes_and_scales(node)
    if not results:
        return None
    args = NormQuantizeArgs[Node].of(node)
    fused = AddNormQuantizeArgs(x, residual, args.norm, args.quantizer)
    return replace([*results, total], add_norm_quantize, *fused.flat())
