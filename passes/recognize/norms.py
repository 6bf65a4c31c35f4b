"""Recognizes RMSNorm and LayerNorm. The statistics are matched first, and then casts and the gain join one by one."""

import math
from typing import NamedTuple, TypeGuard

import torch
from torch.fx import Node
from torch.fx.node import Argument

from tensorcast.graph.nodes import (
    alike,
    arg,
    aten,
    dtype_of,
    fake_value,
    first_input,
    ints_arg,
    is_last_axis,
    is_number,
    is_op,
    list_arg,
    ndim_of,
    operand_of,
    optional_node_arg,
    same,
    same_shape,
    shape_of,
    sole_user,
)
from tensorcast.graph.rewrite import Declined, emit, replace
from tensorcast.ops.norm import LayerNormArgs, RMSNormArgs, layer_norm, rms_norm
from tensorcast.passes.matchers import (
    HALF_DTYPES,
    before_upcast,
    both_orders,
    is_tensor_node,
    other_operand,
    tensor_orders,
    with_constant,
)
from tensorcast.passes.registry import node_rewrite

POWER_OPS = {2: aten.square, 0.5: aten.sqrt, -0.5: aten.rsqrt}


class _MeanSquare(NamedTuple):
    x: Node
    reduction: Node


class _Denominator(NamedTuple):
    """sqrt(mean(x^2) + eps)."""

    x: Node  # as it is squared, which may be after an upcast
    reduction: Node
    eps: Argument
    unsqueezes: int  # how often `unsqueeze` restores the reduced axis


class _Statistics(NamedTuple):
    """x * gain / sqrt(mean(x^2) + eps)."""

    x: Node
    gain: Node | None  # only if it multiplies x before the division
    eps: float


def _base_of(node: object, exponent: float) -> Node | None:
    """Return x if the node is x ** exponent, for an exponent of 2, 0.5 or -0.5."""
    if is_op(node, POWER_OPS[exponent]) or (is_op(node, aten.pow.Tensor_Scalar) and arg(node, "exponent") == exponent):
        return first_input(node)
    if is_op(node, aten.mul.Tensor):
        left, right = arg(node, "self"), arg(node, "other")
        if exponent == 2 and before_upcast(left) is before_upcast(right):
            return first_input(node)
        if exponent == -0.5 and right == 1:  # 1 / x is traced as reciprocal(x) * 1.
            return _base_of(left, exponent)
    return _base_of(first_input(node), 0.5) if exponent == -0.5 and is_op(node, aten.reciprocal) else None


def _is_l2_norm(node: object) -> TypeGuard[Node]:
    if is_op(node, aten.linalg_vector_norm.default, aten.linalg_norm.default):
        return arg(node, "ord") in (2, None)
    return is_op(node, aten.norm.ScalarOpt_dim) and arg(node, "p") in (2, None)


def _divides_by_width(node: Node, x: Node, exponent: float) -> bool:
    """Tell whether a mul or a div divides by this power of the size of x's last axis."""
    factor = fake_value(arg(node, "other"))
    width = shape_of(x)[-1]
    if is_number(factor):
        return math.isclose(factor, int(width) ** (exponent if is_op(node, aten.div) else -exponent), rel_tol=1e-12)
    return not isinstance(factor, torch.Tensor) and exponent == 1 and is_op(node, aten.div) and same(factor, width)


def _mean_square(node: object) -> _MeanSquare | None:
    """Match mean(x^2), sum(x^2) / width or norm(x)^2 / width."""
    if is_op(node, aten.mean.dim):
        x = _base_of(first_input(node), 2)
        return _MeanSquare(x, node) if x is not None and ndim_of(x) else None
    if not is_op(node, aten.div.Tensor, aten.mul.Tensor):
        return None
    total = arg(node, "self")
    length = _base_of(total, 2)
    if _is_l2_norm(length):
        x, reduction = first_input(length), length
    elif is_op(total, aten.sum.dim_IntList):
        x, reduction = _base_of(first_input(total), 2), total
    else:
        return None
    return _MeanSquare(x, reduction) if x is not None and ndim_of(x) and _divides_by_width(node, x, 1) else None


def _keeps_only_last_axis(reduction: Node, unsqueezes: int) -> bool:
    """Tell whether a reduction is over the last axis alone, which it keeps or which one `unsqueeze` restores."""
    dims = ints_arg(reduction, "dim")
    restored = bool(arg(reduction, "keepdim")) + unsqueezes
    return len(dims) == 1 and is_last_axis(first_input(reduction), dims[0]) and restored == 1


def _before_unsqueeze(node: Argument, count: int = 0) -> tuple[Argument, int]:
    """Walk back over a new last axis, and add it to the count."""
    if is_op(node, aten.unsqueeze) and is_last_axis(node, arg(node, "dim")):
        return first_input(node), count + 1
    return node, count


def _before_centering(node: object) -> Node | None:
    """Return x if the node is x - mean(x)."""
    if not is_op(node, aten.sub.Tensor) or node.kwargs:
        return None
    mean, unsqueezes = _before_unsqueeze(arg(node, "other"))
    if not is_op(mean, aten.mean.dim):
        return None
    x = first_input(mean)
    is_own_mean = before_upcast(x) is before_upcast(arg(node, "self"))
    return x if is_own_mean and _keeps_only_last_axis(mean, unsqueezes) and alike(x, node) else None


def _is_same(a: Node, b: Node) -> bool:
    """Tell whether two nodes are one value, which the model may upcast or center anew at each use."""
    x, y = _before_centering(a), _before_centering(b)
    if x is not None and y is not None and alike(a, b):
        return before_upcast(x) is before_upcast(y)
    return before_upcast(a) is before_upcast(b)


def _variance(node: object, centered: Node) -> _MeanSquare | None:
    """Match var(x), which is the mean square of `centered`, x - mean(x)."""
    if not is_op(node, aten.var.dim, aten.var.correction):
        return None
    if before_upcast(first_input(node)) is not before_upcast(_before_centering(centered)):
        return None
    if arg(node, "unbiased" if is_op(node, aten.var.dim) else "correction") != 0:
        raise Declined("its variance is unbiased; the op divides by the width")
    return _MeanSquare(centered, node)


def _l2_norm_in(node: object) -> Node | None:
    """Return the L2 norm behind any steps that scale, shift, clamp or expand it."""
    while is_op(node, aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.clamp_min, aten.clamp, aten.expand):
        node = arg(node, "self")
    return node if _is_l2_norm(node) else None


def _quotient_readings(node: Node) -> list[tuple[Node, Node, float]]:
    """Read a node as x * m ** -0.5 or x / m ** 0.5. Return x, the other operand and the exponent that it must have."""
    if is_op(node, aten.div.Tensor):
        x, divisor = arg(node, "self"), arg(node, "other")
        return [(x, divisor, 0.5)] if is_tensor_node(x) and is_tensor_node(divisor) else []
    return [(x, factor, -0.5) for x, factor in tensor_orders(node, aten.mul.Tensor)]


def _denominator(x: Node, operand: Node, exponent: float) -> _Denominator | None:
    """Match `operand` as (mean(x^2) + eps) ** exponent."""
    root, unsqueezes = _before_unsqueeze(operand)
    if exponent > 0:
        length = _l2_norm_in(root)
        if length is not None and _is_same(first_input(length), x) and ndim_of(x):
            is_scaled = is_op(root, aten.mul.Tensor, aten.div.Tensor) and arg(root, "self") is length
            if not (is_scaled and isinstance(root, Node) and _divides_by_width(root, x, 0.5)):
                raise Declined("it divides by a length, with its epsilon or its scale outside the root")
            return _Denominator(first_input(length), length, 0.0, unsqueezes)
        without_eps = _mean_square(_base_of(operand_of(root, aten.add.Tensor), 0.5))
        if without_eps and _is_same(without_eps.x, x):
            raise Declined("its epsilon is outside the root")
    inner, unsqueezes = _before_unsqueeze(_base_of(root, exponent), unsqueezes)
    readings = both_orders(inner, aten.add.Tensor) or [(inner, 0.0)]
    for term, eps in readings:
        mean, count = _before_unsqueeze(term, unsqueezes)
        found = _mean_square(mean) or _variance(mean, x)
        if found and _is_same(found.x, x):
            return _Denominator(found.x, found.reduction, eps, count)
    return None


def _statistics(node: Node) -> _Statistics | None:
    for numerator, operand, exponent in _quotient_readings(node):
        readings: list[tuple[Argument, Argument]] = [(numerator, None), *both_orders(numerator, aten.mul.Tensor)]
        for value, gain in readings:
            found = _denominator(value, operand, exponent) if is_tensor_node(value) else None
            if found is None:
                continue
            x = found.x
            if not _keeps_only_last_axis(found.reduction, found.unsqueezes):
                raise Declined("it does not average over the last axis alone")
            if not is_number(found.eps):
                raise Declined("its epsilon is a tensor")
            if dtype_of(x) in HALF_DTYPES or not alike(x, node) or dtype_of(found.reduction) != dtype_of(x):
                raise Declined("it squares and averages in 16 bits, where the op uses fp32")
            if gain is not None and not (_is_gain(gain, x) and alike(numerator, node)):
                raise Declined("it first multiplies by something that is no gain, or rounds that product to 16 bits")
            if not dtype_of(x).is_floating_point:
                return None
            return _Statistics(x, gain if isinstance(gain, Node) else None, float(found.eps))
    return None


def _is_gain(weight: object, x: Node) -> TypeGuard[Node]:
    """Tell whether a value is a float vector with an entry for each channel of x."""
    if not is_tensor_node(weight):
        return False
    return same_shape(shape_of(weight), shape_of(x)[-1:]) and dtype_of(weight).is_floating_point


def _require_one_axis(node: Node) -> None:
    if len(list_arg(node, "normalized_shape")) != 1:
        raise Declined("it normalizes over more than one axis")


def _constant_eps(eps: Argument) -> float:
    if not is_number(eps):
        raise Declined("its epsilon is computed")
    return float(eps)


def _grow_rms_norm(norm: Node) -> Node | None:
    """Absorb the norm's one user, if that is the cast back to 16 bits or the gain."""
    args = RMSNormArgs[Node].of(norm)
    user = sole_user(norm)
    narrow = before_upcast(args.x)
    if is_op(user, aten.to.dtype) and narrow is not args.x and alike(user, narrow):
        return replace(user, rms_norm, *args.replace(x=narrow, round_first=False).flat())
    gain = other_operand(user, aten.mul.Tensor, norm)
    if user is None or args.weight is not None or not alike(user, norm) or not _is_gain(gain, args.x):
        return None
    offset = args.offset
    if is_op(gain, aten.add.Tensor) and dtype_of(gain) == dtype_of(args.x):
        gain, offset = with_constant(gain, aten.add.Tensor) or (gain, 0.0)  # Gemma's gain is 1 + weight.
    grown = args.replace(weight=before_upcast(gain), offset=offset, round_first=dtype_of(args.x) in HALF_DTYPES)
    return replace(user, rms_norm, *grown.flat())


# A written-out LayerNorm contains an RMSNorm.
@node_rewrite("rms_norm", stage="recognize", after="layer_norm")
def recognize_rms_norm(node: Node) -> Node | None:
    """Turn `F.rms_norm`, or x / sqrt(mean(x^2) + eps) with its casts and gain, into `rms_norm`."""
    if is_op(node, aten.rms_norm.default) and alike(node, first_input(node)) and dtype_of(node).is_floating_point:
        _require_one_axis(node)
        eps = arg(node, "eps")
        if eps is None:
            eps = torch.finfo(torch.promote_types(dtype_of(node), torch.float32)).eps
        args = RMSNormArgs(first_input(node), optional_node_arg(node, "weight"), _constant_eps(eps))
    elif found := _statistics(node):
        args = RMSNormArgs(found.x, before_upcast(found.gain), found.eps)
    else:
        return None
    norm = replace(node, rms_norm, *args.flat())
    while grown := _grow_rms_norm(norm):
        norm = grown
    return norm


def _absorb_downcast(cast: Node, args: LayerNormArgs[Node]) -> Node | None:
    """Absorb a cast to 16 bits. The op rounds once, at its end, so all its operands must be upcasts from that dtype."""
    narrow = LayerNormArgs(before_upcast(args.x), before_upcast(args.weight), before_upcast(args.bias), args.eps)
    dtypes = {dtype_of(operand) for operand in (narrow.x, narrow.weight, narrow.bias) if operand is not None}
    if dtypes != {dtype_of(cast)} or dtype_of(args.x) == dtype_of(cast):
        return None
    return replace(cast, layer_norm, *narrow.flat())


def _grow_layer_norm(norm: Node) -> Node | None:
    """Absorb the norm's one user, if that is the gain, the bias after the gain, or the cast back to 16 bits."""
    args = LayerNormArgs[Node].of(norm)
    user = sole_user(norm)
    if is_op(user, aten.to.dtype) and dtype_of(user) in HALF_DTYPES:
        return _absorb_downcast(user, args)
    if user is None or args.bias is not None or dtype_of(args.x) in HALF_DTYPES or not alike(user, norm):
        return None
    vector = other_operand(user, aten.mul.Tensor if args.weight is None else aten.add.Tensor, norm)
    if not _is_gain(vector, args.x):
        return None
    vector = _in_dtype_of(vector, args.x, user)
    grown = args.replace(weight=vector) if args.weight is None else args.replace(bias=vector)
    return replace(user, layer_norm, *grown.flat())


def _in_dtype_of(vector: Node, x: Node, before: Node) -> Node:
    return vector if dtype_of(vector) == dtype_of(x) else emit(before, aten.to.dtype, vector, dtype_of(x))


def _divides_centered_value(node: Node) -> bool:
    """Tell whether a node could be a LayerNorm. Any other is left to `rms_norm`, which then reports a near miss."""
    numerators: list[Argument] = [numerator for numerator, _, _ in _quotient_readings(node)]
    factors = [factor for numerator in numerators for factor, _ in both_orders(numerator, aten.mul.Tensor)]
    return any(map(_before_centering, [*numerators, *factors]))


@node_rewrite("layer_norm", stage="recognize")
def recognize_layer_norm(node: Node) -> Node | None:
    """Turn `F.layer_norm`, or an RMSNorm of x - mean(x) with its casts, gain and bias, into `layer_norm`."""
    if is_op(node, aten.layer_norm.default):
        _require_one_axis(node)
        weight, bias = optional_node_arg(node, "weight"), optional_node_arg(node, "bias")
        args = LayerNormArgs(first_input(node), weight, bias, _constant_eps(arg(node, "eps")))
        norm = replace(node, layer_norm, *args.flat())
        cast = sole_user(norm)
        return (_absorb_downcast(cast, args) if is_op(cast, aten.to.dtype) else None) or norm
    found = _statistics(node) if _divides_centered_value(node) else None
    x = _before_centering(found.x) if found else None
    if found is None or x is None:
        return None
    gain = None if found.gain is None else _in_dtype_of(found.gain, x, node)
    norm = replace(node, layer_norm, *LayerNormArgs(x, gain, None, found.eps).flat())
    while grown := _grow_layer_norm(norm):
        norm = grown
    return norm
