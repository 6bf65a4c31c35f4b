"""What stands between an expert's two products."""

from typing import Any

from torch.fx import Node

from tensorcast.graph.nodes import aten, both_orders, is_number, is_op, pairing
from tensorcast.graph.rewrite import Declined
from tensorcast.ops.activation import gated_activation
from tensorcast.ops.moe import Gate
from tensorcast.passes.recognize.activations import activation_of


def _unclamped(node: Any) -> tuple[Any, Any, Any]:
    """The value, and its lower and upper limits."""
    return node.args if is_op(node, aten.clamp.default) else (node, None, None)


def _with_constant(node: Any, op: Any, neutral: float) -> tuple[Any, float]:
    operands = both_orders(node) if is_op(node, op) else []
    return next(((x, float(constant)) for x, constant in operands if is_number(constant)), (node, neutral))


def _activated(node: Any) -> tuple[Any, str, float] | None:
    """The argument, the activation and its alpha."""
    if name := activation_of(node):
        return node.args[0], name, 1.0
    squared = is_op(node, aten.square) or (is_op(node, aten.pow.Tensor_Scalar) and node.args[1] == 2)
    if squared and activation_of(node.args[0]) == "relu":
        return node.args[0].args[0], "relu2", 1.0
    for x, curve in both_orders(node) if is_op(node, aten.mul.Tensor) else []:
        inner, alpha = _with_constant(curve.args[0], aten.mul.Tensor, 1.0) if is_op(curve, aten.sigmoid) else (None, 0)
        if inner is x and alpha > 0:
            return x, "silu", alpha
    return None


def _gated(activated: tuple[Node, str, float], late: Any, up: Any) -> tuple[Node, Gate] | None:
    gate, below, early = _unclamped(activated[0])
    up, offset = _with_constant(up, aten.add.Tensor, 0.0)
    up, low, limit = _unclamped(up)
    found = pairing(gate, up)
    unlimited = all(bound is None for bound in (early, late, low, limit))
    limited = is_number(limit) and limit > 0 and low == -limit and {early, late} == {None, limit}
    if found is None or below is not None or not (unlimited or limited):
        return None
    return found[0], Gate(activated[1], found[1], activated[2], float(limit or 0), late is not None, offset)


def read_gate(node: Any) -> tuple[Any, Gate]:
    """The first product's result, and what is done to it."""
    if is_op(node, gated_activation) and (found := _gated((node.args[0], node.args[2], 1.0), None, node.args[1])):
        return found
    for curve, up in both_orders(node) if is_op(node, aten.mul.Tensor) else []:
        curve, below, late = _unclamped(curve)
        if below is None and (activated := _activated(curve)) and (found := _gated(activated, late, up)):
            return found
    if (activated := _activated(node)) and activated[2] == 1:
        return activated[0], Gate(activated[1], "none")
    raise Declined("its experts' activation is none that the op has")
