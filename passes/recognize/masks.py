"""Folds the steps between attention's scores and its softmax, such as padding and a window, into one mask.

A bias that is the same for all queries, as ALiBi is, stays apart. The mask then needs no row for each head.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import Argument

from tensorcast.graph.nodes import (
    arg,
    aten,
    dtype_of,
    first_input,
    has_arg,
    is_number,
    is_op,
    ndim_of,
    node_arg,
    same,
    same_shape,
    shape_of,
)
from tensorcast.graph.rewrite import Declined, emit
from tensorcast.passes.matchers import is_tensor_node, tensor_orders

MAX_FILL = -1e9  # A score this low gets no weight beside any real one.
MAX_STEPS = 4


class MaskStep(NamedTuple):
    """One step on the scores: add `operand`, keep or hide the keys where it is true, or clamp from below at `fill`."""

    node: Node
    kind: Literal["add", "keep", "hide", "clamp"]
    operand: Node | None = None
    fill: Argument = None


def _constant(value: Argument) -> Argument:
    """Return the number in a 0-d tensor of one float constant. Return any other value as it is."""
    if is_op(value, aten.full, aten.scalar_tensor) and not ndim_of(value) and dtype_of(value).is_floating_point:
        return arg(value, "fill_value" if is_op(value, aten.full) else "s")
    return value


def _last_steps(node: Node) -> Iterator[tuple[Argument, MaskStep]]:
    """Yield each way to read a node as one step, with the scores that the step takes."""
    for scores, bias in tensor_orders(node, aten.add.Tensor):
        yield scores, MaskStep(node, "add", bias)
    if is_op(node, aten.masked_fill):
        yield first_input(node), MaskStep(node, "hide", node_arg(node, "mask"), _constant(arg(node, "value")))
    elif is_op(node, aten.where) and has_arg(node, "other"):
        condition = node_arg(node, "condition")
        yield arg(node, "self"), MaskStep(node, "keep", condition, _constant(arg(node, "other")))
        yield arg(node, "other"), MaskStep(node, "hide", condition, _constant(arg(node, "self")))
    elif is_op(node, aten.maximum, aten.max.other):
        yield first_input(node), MaskStep(node, "clamp", fill=_constant(arg(node, "other")))
    elif is_op(node, aten.clamp_min):
        yield first_input(node), MaskStep(node, "clamp", fill=_constant(arg(node, "min")))


def mask_readings(masked: Node, max_steps: int = MAX_STEPS) -> Iterator[tuple[Node, list[MaskStep]]]:
    """Yield each value that could be the unmasked scores, with the steps from there to `masked`."""
    yield masked, []
    if not max_steps:
        return
    for scores, step in _last_steps(masked):
        if is_tensor_node(scores):
            for inner, steps in mask_readings(scores, max_steps - 1):
                yield inner, [*steps, step]


def _fill_value(step: MaskStep, dtype: torch.dtype) -> float:
    """Return what the mask adds for a hidden key.

    A finite fill gives the keys of a fully hidden row equal weights. So does adding the dtype's lowest number, which
    absorbs any score.
    """
    if step.fill == -math.inf:
        return -math.inf
    lowest = torch.finfo(dtype).min
    if not (is_number(step.fill) and step.fill <= MAX_FILL and lowest < MAX_FILL):
        raise Declined("its mask fills in a value that is computed, above -1e9 or in fp16; -inf would work")
    return lowest


def joint_mask(steps: list[MaskStep], dtype: torch.dtype, before: Node) -> Node | None:
    """Emit one mask for the steps: what they make of scores that are all zero, or a boolean mask for one -inf fill."""
    mask = None
    for step in steps:
        if step.kind == "add":
            if dtype_of(step.operand) != dtype:
                raise Declined("its mask and its operands differ in type")
            mask = step.operand if mask is None else emit(before, aten.add.Tensor, mask, step.operand)
        elif step.kind == "clamp":
            if not is_number(step.fill) or step.fill != torch.finfo(dtype).min:
                raise Declined("it keeps its scores above something other than their type's lowest number")
            if mask is not None:
                mask = emit(before, aten.clamp_min.default, mask, step.fill)
        else:
            fill = _fill_value(step, dtype)
            if fill == -math.inf and len(steps) == 1:
                return step.operand if step.kind == "keep" else emit(before, aten.logical_not.default, step.operand)
            if mask is None:
                mask = emit(before, aten.new_zeros.default, step.operand, [], dtype=dtype)
            if step.kind == "keep":
                mask = emit(before, aten.where.ScalarOther, step.operand, mask, fill)
            else:
                mask = emit(before, aten.where.ScalarSelf, step.operand, fill, mask)
    return mask


def is_key_bias(bias: Node | None, q: Node, k: Node) -> bool:
    """Tell whether a value has an entry for each head and each key, and is the same for all queries."""
    if bias is None or ndim_of(bias) not in (3, 4) or ndim_of(q) != 4 or not dtype_of(bias).is_floating_point:
        return False
    heads = shape_of(q)[1]
    return not same(heads, 1) and same_shape(shape_of(bias)[-3:], (heads, 1, shape_of(k)[-2]))


def split_filled_bias(filled: Node, before: Node) -> tuple[Node | None, Node]:
    """Read bias.masked_fill(hidden, lowest) as that bias and a mask. With any other fill, all of it is the mask."""
    fill = arg(filled, "value")
    hidden = node_arg(filled, "mask")
    has_all_keys = ndim_of(hidden) > 0 and same(shape_of(hidden)[-1], shape_of(filled)[-1])
    if not (has_all_keys and is_number(fill) and fill <= min(torch.finfo(dtype_of(filled)).min, MAX_FILL)):
        return None, filled
    zero = emit(before, aten.new_zeros.default, hidden, [], dtype=dtype_of(filled))
    return first_input(filled), emit(before, aten.where.ScalarSelf, hidden, fill, zero)
