"""Activations that are written out in arithmetic, and the gate of an MLP."""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from tensorcast.graph.nodes import alike, aten, both_orders, is_number, is_op, sole_user
from tensorcast.graph.rewrite import replace
from tensorcast.ops.activation import gated_activation


def _sigmoid(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2


CURVES = {aten.tanh.default: math.tanh, aten.erf.default: math.erf, aten.sigmoid.default: _sigmoid}
ARITHMETIC: dict[Any, Callable[..., float]] = {
    aten.add.Tensor: operator.add,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.pow.Tensor_Scalar: math.pow,
    **CURVES,
}
KNOWN: list[tuple[Any, dict[str, Any], Callable[[float], float]]] = [
    (aten.silu.default, {}, lambda x: x * _sigmoid(x)),
    (aten.gelu.default, {}, lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2)))),
    (
        aten.gelu.default,
        {"approximate": "tanh"},
        lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
]
PROBES = [-1e4, -30.0, *(step / 4 + 0.01 for step in range(-24, 25)), 30.0, 1e4]
LONGEST = 12


def activation_of(node: Any) -> str | None:
    """The name that `ops.activation` has for this node's function."""
    if is_op(node, aten.gelu.default):
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    return node.target._opname if is_op(node, aten.silu.default, aten.relu.default) else None


def _formula(node: Node) -> tuple[Node, list[Node]] | None:
    """The nearest value that `node` is a smooth curve of, and the steps from there."""
    frontier = {node}
    steps: list[Node] = []
    while len(steps) < LONGEST:
        step = max(frontier)
        if len(frontier) == 1 and any(done.target in CURVES for done in steps):
            return step, steps[::-1]
        if step.target not in ARITHMETIC or step.kwargs or not all(is_number(a) or alike(a, node) for a in step.args):
            return None
        steps.append(step)
        frontier = frontier - {step} | set(step.all_input_nodes)
    return None


def _value(x: Node, steps: list[Node], at: float) -> float:
    values: dict[Any, Any] = {x: at}
    try:
        for step in steps:
            values[step] = ARITHMETIC[step.target](*(values.get(operand, operand) for operand in step.args))
    except (ArithmeticError, ValueError):
        return math.nan
    return values[steps[-1]]


def recognize_activation(node: Node) -> Node | None:
    """These formulas are short and smooth, so their values at some points identify them however they are arranged."""
    if is_op(node, aten.mul.Tensor, aten.div.Tensor) and (found := _formula(node)):
        for op, kwargs, curve in KNOWN:
            if all(abs(_value(*found, at) - curve(at)) <= 1e-8 * abs(at) for at in PROBES):
                new = replace(node, op, found[0])
                new.kwargs = kwargs
                return new
    return None


def recognize_gate(node: Node) -> Node | None:
    for activated, up in both_orders(node) if is_op(node, aten.mul.Tensor) else []:
        if (name := activation_of(activated)) and sole_user(activated) and alike(activated, up) and up is not activated:
            return replace(node, gated_activation, activated.args[0], up, name)
    return None
