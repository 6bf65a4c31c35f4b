"""RMSNorm and LayerNorm. The statistics are matched first; the casts and the gain around them join one by one."""

from typing import Any

import torch
from torch.fx import Node

from tensorcast.graph.nodes import (
    alike,
    args_of,
    aten,
    both_orders,
    is_last_axis,
    is_number,
    is_op,
    is_tensor,
    same,
    same_shape,
    sole_user,
    val,
)
from tensorcast.graph.rewrite import Declined, replace
from tensorcast.ops.norm import layer_norm, rms_norm

HALF_TYPES = (torch.float16, torch.bfloat16)


def unwidened(node: Any) -> Any:
    """The 16-bit value behind a cast to fp32, which loses nothing."""
    widens = is_op(node, aten.to.dtype) and val(node).dtype == torch.float32 and val(node.args[0]).dtype in HALF_TYPES
    return node.args[0] if widens else node


def _power(node: Any, exponent: float) -> Any:
    """The base, if `node` raises it to this exponent."""
    if is_op(node, aten.pow.Tensor_Scalar) and node.args[1] == exponent:
        return node.args[0]
    if is_op(node, {2: aten.square, 0.5: aten.sqrt, -0.5: aten.rsqrt}[exponent]):
        return node.args[0]
    if exponent == 2 and is_op(node, aten.mul.Tensor) and unwidened(node.args[0]) is unwidened(node.args[1]):
        return node.args[0]
    if exponent == -0.5 and is_op(node, aten.mul.Tensor) and node.args[1] == 1:  # 1 / x is traced as (1 / x) * 1
        return _power(node.args[0], exponent)
    return _power(node.args[0], 0.5) if exponent == -0.5 and is_op(node, aten.reciprocal) else None


def _mean_square(node: Any) -> tuple[Node, Node] | None:
    """For mean(x^2): x, and the reduction."""
    total = node.args[0] if is_op(node, aten.div.Tensor, aten.mul.Tensor) else node
    if not is_op(total, aten.mean.dim if total is node else aten.sum.dim_IntList):
        return None
    x = _power(total.args[0], 2)
    if x is None or val(x).ndim == 0:
        return None
    if total is not node:
        factor, width = val(node.args[1]), val(x).shape[-1]
        if is_tensor(factor) or not (same(factor, width) if is_op(node, aten.div) else factor == 1 / width):
            return None
    return x, total


def _statistics(node: Node) -> tuple[Node, float] | None:
    """For x / sqrt(mean(x^2) + eps): x and eps."""
    if is_op(node, aten.mul.Tensor):
        candidates = [(x, _power(scale, -0.5)) for x, scale in both_orders(node)]
    elif is_op(node, aten.div.Tensor):
        candidates = [(node.args[0], _power(node.args[1], 0.5))]
    else:
        return None
    for scaled, inner in candidates:
        terms = both_orders(inner) if is_op(inner, aten.add.Tensor) else [(inner, 0.0)]
        for mean, eps in terms:
            found = _mean_square(mean)
            if found is None or unwidened(found[0]) is not unwidened(scaled):
                continue
            x, reduction = found
            _, dims, keeps = args_of(reduction)
            if not (dims and len(dims) == 1 and is_last_axis(x, dims[0]) and keeps):
                raise Declined("it does not average over the last axis alone")
            if not is_number(eps):
                raise Declined("its epsilon is a tensor")
            if val(x).dtype in HALF_TYPES or not alike(x, node) or val(reduction).dtype != val(x).dtype:
                raise Declined("it squares and averages in 16 bits, where the op uses fp32")
            return (x, float(eps)) if val(x).is_floating_point() else None
    return None


def _is_gain(weight: Any, x: Node) -> bool:
    return is_tensor(weight) and same_shape(val(weight).shape, val(x).shape[-1:]) and val(weight).is_floating_point()


def _absorb_next(norm: Node) -> Node | None:
    x, weight, eps, offset, _ = args_of(norm)
    user = sole_user(norm)
    if is_op(user, aten.to.dtype) and unwidened(x) is not x and alike(user, unwidened(x)):
        return replace(user, rms_norm, unwidened(x), weight, eps, offset, False)
    if weight is not None or not is_op(user, aten.mul.Tensor) or not alike(user, norm):
        return None
    gain = next((other for own, other in both_orders(user) if own is norm), None)
    if not _is_gain(gain, x):
        return None
    if is_op(gain, aten.add.Tensor) and val(gain).dtype == val(x).dtype:
        gain, offset = next(((w, c) for w, c in both_orders(gain) if is_number(c)), (gain, 0.0))
    return replace(user, rms_norm, x, unwidened(gain), eps, float(offset), val(x).dtype in HALF_TYPES)


def _single_axis(node: Node) -> None:
    if len(args_of(node)[1]) != 1:
        raise Declined("it normalizes over more than one axis")


def recognize_rms_norm(node: Node) -> Node | None:
    if is_op(node, aten.rms_norm.default) and alike(node, node.args[0]) and val(node).is_floating_point():
        _single_axis(node)
        x, _, weight, eps = args_of(node)
        eps = torch.finfo(torch.promote_types(val(x).dtype, torch.float32)).eps if eps is None else eps
        norm = replace(node, rms_norm, x, weight, float(eps), 0.0, False)
    elif found := _statistics(node):
        norm = replace(node, rms_norm, found[0], None, found[1], 0.0, False)
    else:
        return None
    while grown := _absorb_next(norm):
        norm = grown
    return norm


def recognize_layer_norm(node: Node) -> Node | None:
    if not is_op(node, aten.layer_norm.default):
        return None
    _single_axis(node)
    x, _, weight, bias, eps, _ = args_of(node)
    return replace(node, layer_norm, x, weight, bias, float(eps))
