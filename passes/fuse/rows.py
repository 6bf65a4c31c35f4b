"""Fusions that make one pass over each token's row."""

from typing import Any

from torch.fx import Node

from tensorcast.graph.nodes import alike, args_of, aten, both_orders, is_last_axis, is_op, item_of, sole_user
from tensorcast.graph.rewrite import emit, replace
from tensorcast.ops import activation, norm, quantize
from tensorcast.ops.norm import Norm


def read_norm(node: Any) -> Norm | None:
    if is_op(node, norm.rms_norm):
        return Norm(node.args[1], None, "rms", *node.args[2:])
    return Norm(node.args[1], node.args[2], "layer", node.args[3]) if is_op(node, norm.layer_norm) else None


def private_norm(node: Any) -> Norm | None:
    """A norm that has one user, so that fusing it repeats no work."""
    return read_norm(node) if isinstance(node, Node) and sole_user(node) else None


def slice_before_norm(node: Node) -> Node | None:
    """Prefill keeps only the last token's logits. Normalize that token alone, next to the head."""
    if not is_op(node, aten.slice) or is_last_axis(node, node.args[1]) or not private_norm(whole := args_of(node)[0]):
        return None
    if "pinned" in whole.meta:
        return None
    return replace(node, whole.target, emit(node, node.target, whole.args[0], *node.args[1:]), *whole.args[1:])


def _results(node: Node) -> Any:
    """The nodes that unpack a quantizer's codes and scales."""
    items = [item_of(node, index) for index in range(2)]
    return items if None not in items and len(node.users) == 2 else None


def fuse_norm_quantize(node: Node) -> Node | None:
    if is_op(node, *quantize.QUANTIZERS) and (found := private_norm(source := args_of(node)[0])):
        return _results(node) and replace(_results(node), norm.norm_quantize, source.args[0], *found, *node.args[1:])
    return None


def fuse_gated_quantize(node: Node) -> Node | None:
    if is_op(node, *quantize.QUANTIZERS) and is_op(source := args_of(node)[0], activation.gated_activation):
        return (
            sole_user(source)
            and _results(node)
            and replace(_results(node), activation.gated_quantize, *source.args, *node.args[1:])
        )
    return None


def fuse_add_norm(node: Node) -> Node | None:
    total: Any = node.args[0] if node.args else None
    if not is_op(total, aten.add.Tensor) or not both_orders(total) or not alike(*args_of(total)):
        return None
    if found := read_norm(node):
        return replace([node, total], norm.add_norm, *args_of(total), *found)
    if is_op(node, norm.norm_quantize) and _results(node):
        return replace([*_results(node), total], norm.add_norm_quantize, *args_of(total), *node.args[1:])
    return None
