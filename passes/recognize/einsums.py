"""Reads the einsums that attention is written with."""

from typing import Any

from torch.fx import Node

from tensorcast.graph.nodes import (
    aten,
    is_op,
    same,
    val,
)
from tensorcast.graph.rewrite import emit


def subscripts(node: Any) -> list[tuple[Node, str, Node, str, str]]:
    """An einsum of two 4-D operands over one axis, either way round: each with its letters, then the result's."""
    if not is_op(node, aten.einsum) or len(node.args[1]) != 2 or "->" not in node.args[0]:
        return []
    terms = node.args[0].replace(" ", "").replace("->", ",").split(",")
    a, b, out = (term.replace("...", "0123"[len(term) - 3 :]) for term in terms)
    x, y = node.args[1]
    if any(val(t).ndim != 4 for t in (x, y, node)) or any(len(set(term)) != 4 for term in (a, b, out)):
        return []
    summed = list(set(a + b) - set(out))
    if len(summed) != 1 or summed[0] not in set(a) & set(b):
        return []
    whole = same(val(x).shape[a.index(summed[0])], val(y).shape[b.index(summed[0])])
    return [(x, a, y, b, out), (y, b, x, a, out)] if whole else []


def arranged(x: Node, have: str, want: str, before: Node) -> Node:
    order = [have.index(letter) for letter in want]
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if len(moved) == 2:
        return emit(before, aten.transpose.int, x, *moved)
    return emit(before, aten.permute.default, x, order) if moved else x
