"""Symbolic sizes as nodes. Each use computes its size afresh from the graph's inputs, so it depends on no tensor."""

import functools
import operator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from tensorcast.graph.nodes import expression, symbol_inputs, val
from tensorcast.graph.rewrite import emit

OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class Sizes:
    def __init__(self, graph: Graph) -> None:
        self.inputs = symbol_inputs(graph)

    def can_build(self, *sizes: Any) -> bool:
        terms = (term for size in sizes for term in sympy.preorder_traversal(expression(size)))
        return all(term.is_Integer or term in self.inputs or type(term).__name__ in OPERATORS for term in terms)

    def build(self, size: Any, before: Node) -> Any:
        return size if isinstance(size, int) else self._build(expression(size), before)

    def _build(self, term: sympy.Expr, before: Node) -> Any:
        if term.is_Integer:
            return int(term)
        if term.is_Symbol:
            return self.inputs[term]
        operands = [self._build(operand, before) for operand in term.args]
        return functools.reduce(functools.partial(emit, before, OPERATORS[type(term).__name__]), operands)

    def localize(self, user: Node) -> None:
        def rebuilt(node: Node) -> Any:
            size = val(node)
            return self.build(size, user) if type(size) in (int, torch.SymInt) and self.can_build(size) else node

        user.args, user.kwargs = torch.fx.map_arg(user.args, rebuilt), torch.fx.map_arg(user.kwargs, rebuilt)
