"""RMSNorm and LayerNorm. The statistics are matched first; the casts and the gain around them join one by one."""

import math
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
    named_args,
    same,
    same_shape,
    sole_user,
    val,
)
from tensorcast.graph.rewrite import Declined, emit, replace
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


def _is_length(node: Any) -> bool:
    """Whether a node is sqrt(sum(x^2))."""
    if not is_op(node, aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim, aten.linalg_norm.default):
        return False
    return node.args[1] in (2, None)


def _divides_by_width(node: Any, x: Node, exponent: float) -> bool:
    """Whether a product or a quotient divides by this power of the length of x's last axis."""
    factor, width = val(node.args[1]), val(x).shape[-1]
    if not is_number(factor):
        return not is_tensor(factor) and exponent == 1 and is_op(node, aten.div) and same(factor, width)
    return math.isclose(factor, int(width) ** (exponent if is_op(node, aten.div) else -exponent), rel_tol=1e-12)


def _mean_square(node: Any) -> tuple[Node, Node] | None:
    """For mean(x^2): x, and the reduction."""
    total = node.args[0] if is_op(node, aten.div.Tensor, aten.mul.Tensor) else node
    if total is not node and _is_length(length := _power(total, 2)):
        x, total = length.args[0], length
    elif is_op(total, aten.mean.dim if total is node else aten.sum.dim_IntList):
        x = _power(total.args[0], 2)
    else:
        return None
    if x is None or val(x).ndim == 0 or (total is not node and not _divides_by_width(node, x, 1)):
        return None
    return x, total


def _over_last_axis(reduction: Node, restored: int = 0) -> bool:
    """Whether it reduces the last axis alone, which it keeps or which one `unsqueeze` has `restored`."""
    given = named_args(reduction)
    dims, keeps = given.get("dim") or [], given.get("keepdim", False)
    return len(dims) == 1 and is_last_axis(args_of(reduction)[0], dims[0]) and keeps + restored == 1


def _unsqueezed(node: Any, restored: int = 0) -> tuple[Any, int]:
    """Look through a new last axis, and count it."""
    found = is_op(node, aten.unsqueeze) and is_last_axis(node, node.args[1])
    return (node.args[0], restored + 1) if found else (node, restored)


def _uncentred(node: Any) -> Node | None:
    """For x - mean(x): x."""
    if not is_op(node, aten.sub.Tensor) or node.kwargs:
        return None
    mean, restored = _unsqueezed(node.args[1])
    if not is_op(mean, aten.mean.dim) or unwidened(mean.args[0]) is not unwidened(node.args[0]):
        return None
    return mean.args[0] if _over_last_axis(mean, restored) and alike(mean.args[0], node) else None


def _is_same(a: Any, b: Any) -> bool:
    """Whether two nodes are one value, which the source may widen or centre anew at each use."""
    if (x := _uncentred(a)) and (y := _uncentred(b)) and alike(a, b):
        a, b = x, y
    return unwidened(a) is unwidened(b)


def _variance(node: Any, centred: Node) -> tuple[Node, Node] | None:
    """var(x) is the mean square of x - mean(x)."""
    varies = is_op(node, aten.var.dim, aten.var.correction)
    if not varies or unwidened(node.args[0]) is not unwidened(_uncentred(centred)):
        return None
    given = named_args(node)
    if given.get("unbiased", given.get("correction")) != 0:
        raise Declined("its variance is unbiased; the op divides by the width")
    return centred, node


def _length_in(node: Any) -> Node | None:
    """The length of a vector, behind the constants that scale, shift or bound it."""
    steps = aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.clamp_min, aten.clamp, aten.expand
    while is_op(node, *steps):
        node = node.args[0]
    return node if _is_length(node) else None


def _divisors(node: Any) -> list[tuple[Any, Any, float]]:
    """Readings of a node as a value times a power of a mean square: the value, that factor and the exponent."""
    if is_op(node, aten.mul.Tensor):
        return [(x, scale, -0.5) for x, scale in both_orders(node)]
    return [(node.args[0], node.args[1], 0.5)] if is_op(node, aten.div.Tensor) else []


def _reduction(x: Any, scale: Any, exponent: float) -> tuple[Node, Node, Any, int] | None:
    """For (mean(x^2) + eps)^exponent: x as it is squared, the reduction, eps, and the count of restored axes."""
    scale, restored = _unsqueezed(scale)
    if exponent > 0 and (length := _length_in(scale)) and _is_same(length.args[0], x) and val(x).ndim:
        scaled = is_op(scale, aten.mul.Tensor, aten.div.Tensor) and scale.args[0] is length
        if not scaled or not _divides_by_width(scale, x, 0.5):
            raise Declined("it divides by a length, with its epsilon or its scale outside the root")
        return args_of(length)[0], length, 0.0, restored
    shifted = _mean_square(_power(scale.args[0], 0.5)) if exponent > 0 and is_op(scale, aten.add.Tensor) else None
    if shifted and _is_same(shifted[0], x):
        raise Declined("its epsilon is outside the root")
    inner, restored = _unsqueezed(_power(scale, exponent), restored)
    for term, eps in both_orders(inner) if is_op(inner, aten.add.Tensor) else [(inner, 0.0)]:
        mean, count = _unsqueezed(term, restored)
        found = _mean_square(mean) or _variance(mean, x)
        if found and _is_same(found[0], x):
            return *found, eps, count
    return None


def _statistics(node: Node) -> tuple[Node, Any, float] | None:
    """For x / sqrt(mean(x^2) + eps), where x may have met its gain already: x, that gain and eps."""
    for scaled, scale, exponent in _divisors(node):
        products = both_orders(scaled) if is_op(scaled, aten.mul.Tensor) else []
        for value, gain in [(scaled, None), *products]:
            if (found := _reduction(value, scale, exponent)) is None:
                continue
            x, reduction, eps, restored = found
            if not _over_last_axis(reduction, restored):
                raise Declined("it does not average over the last axis alone")
            if not is_number(eps):
                raise Declined("its epsilon is a tensor")
            if val(x).dtype in HALF_TYPES or not alike(x, node) or val(reduction).dtype != val(x).dtype:
                raise Declined("it squares and averages in 16 bits, where the op uses fp32")
            if gain is not None and not (_is_gain(gain, x) and alike(scaled, node)):
                raise Declined("it first multiplies by something that is no gain, or rounds that product to 16 bits")
            return (x, gain, float(eps)) if val(x).is_floating_point() else None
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
        x, gain, eps = found
        norm = replace(node, rms_norm, x, unwidened(gain), eps, 0.0, False)
    else:
        return None
    while grown := _absorb_next(norm):
        norm = grown
    return norm


def _absorb_affine(norm: Node) -> Node | None:
    """The op rounds once, at its end, so it takes a cast only when all its operands were widened from that type."""
    x, weight, bias, eps = args_of(norm)
    user = sole_user(norm)
    if is_op(user, aten.to.dtype) and val(user).dtype in HALF_TYPES:
        narrow = [unwidened(operand) for operand in (x, weight, bias)]
        exact = all(operand is None or val(operand).dtype == val(user).dtype for operand in narrow)
        return replace(user, layer_norm, *narrow, eps) if exact and val(x).dtype != val(user).dtype else None
    step = aten.mul.Tensor if weight is None else aten.add.Tensor
    if bias is not None or val(x).dtype in HALF_TYPES or not is_op(user, step) or not alike(user, norm):
        return None
    other = next((other for own, other in both_orders(user) if own is norm and _is_gain(other, x)), None)
    if other is None:
        return None
    if val(other).dtype != val(x).dtype:
        other = emit(user, aten.to.dtype, other, val(x).dtype)
    return replace(user, layer_norm, x, *((other, None) if weight is None else (weight, other)), eps)


def recognize_layer_norm(node: Node) -> Node | None:
    if is_op(node, aten.layer_norm.default):
        _single_axis(node)
        x, _, weight, bias, eps, _ = args_of(node)
        return replace(node, layer_norm, x, weight, bias, float(eps))
    values = [value for value, *_ in _divisors(node)]
    values += [factor for value in values if is_op(value, aten.mul.Tensor) for factor in value.args]
    found = _statistics(node) if any(map(_uncentred, values)) else None
    if found is None or (x := _uncentred(found[0])) is None:
        return None
    _, gain, eps = found
    if gain is not None and val(gain).dtype != val(x).dtype:
        gain = emit(node, aten.to.dtype, gain, val(x).dtype)
    norm = replace(node, layer_norm, x, gain, None, eps)
    while grown := _absorb_affine(norm):
        norm = grown
    return norm
