"""Looks through what a model does to a mask before attention gets it, such as inverting it or making it additive."""

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from tensorcast.graph.nodes import (
    arg,
    aten,
    dtype_of,
    first_input,
    has_arg,
    is_number,
    is_op,
    ndim_of,
    same,
    same_shape,
    shape_of,
)

VIEWS = aten.unsqueeze, aten.select, aten.reshape, aten.contiguous
NEGATIONS = aten.logical_not, aten.bitwise_not


class _Entries(NamedTuple):
    """The two values that a mask holds: where its source shows a key, and where it hides one."""

    source: Node | None  # None for a constant
    shown: float
    hidden: float


def _constant(value: object) -> _Entries | None:
    if is_op(value, aten.new_zeros) and not ndim_of(value):
        value = 0.0
    elif is_op(value, aten.full, aten.scalar_tensor) and not ndim_of(value):
        value = arg(value, "fill_value" if is_op(value, aten.full) else "s")
    return _Entries(None, value, value) if is_number(value) else None


def _choice(operands: tuple[object, object, object], sources: tuple[object, ...]) -> _Entries | None:
    """Evaluate where(condition, a, b)."""
    condition, a, b = (_entries(operand, sources) for operand in operands)
    if condition is None or a is None or b is None or {a.source, b.source} - {None, condition.source}:
        return None
    return _Entries(condition.source, (a if condition.shown else b).shown, (a if condition.hidden else b).hidden)


def _entries(node: object, sources: tuple[object, ...]) -> _Entries | None:
    if is_op(node, *sources):
        return _Entries(node, 1, 0) if dtype_of(node) == torch.bool else _Entries(node, 0, -math.inf)
    if is_op(node, aten.where) and has_arg(node, "other"):
        return _choice((arg(node, "condition"), arg(node, "self"), arg(node, "other")), sources)
    if not is_op(node, *VIEWS, *NEGATIONS, aten.to.dtype, aten.lt.Scalar, aten.eq.Scalar):
        return _constant(node)
    inner = _entries(first_input(node), sources)
    if inner is None:
        return None
    source, shown, hidden = inner
    if is_op(node, *VIEWS):
        return inner if same_shape(shape_of(node)[-2:], shape_of(first_input(node))[-2:]) else None
    if dtype_of(node) != torch.bool:
        return inner if is_op(node, aten.to.dtype) and dtype_of(node).is_floating_point else None
    if is_op(node, aten.to.dtype):
        return _Entries(source, shown != 0, hidden != 0)
    bound = 0 if is_op(node, *NEGATIONS) else arg(node, "other")
    if not is_number(bound):
        return None
    if is_op(node, aten.lt):
        return _Entries(source, shown < bound, hidden < bound)
    return _Entries(source, shown == bound, hidden == bound)


def mask_source(mask: object, *sources: object) -> Node | None:
    """Return the call of one of these ops whose mask hides the same keys as `mask`, which must add nothing else.

    Where an additive mask hides with a finite number, the two differ for a query that sees no key at all.
    """
    found = _entries(mask, sources)
    if found is None or found.source is None:
        return None
    if not same(math.prod(shape_of(mask)[:-2]), math.prod(shape_of(found.source)[:-2])):
        return None
    if ndim_of(mask) > 2 and not same(shape_of(mask)[0], shape_of(found.source)[0]):
        return None
    if dtype_of(mask) == torch.bool:
        return found.source if found.shown and not found.hidden else None
    return found.source if found.shown == 0 and found.hidden <= torch.finfo(dtype_of(mask)).min else None
