"""Finds the uses of `torch.vmap` that change nothing, because they map elementwise arithmetic over a first axis.

Off a GPU, `associative_scan` is written out as such maps, and tracing cannot see into a map.
"""

import operator
from typing import Any

from torch.fx import Graph, Node

ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv, operator.neg
ENTER, LEAVE, ADD, REMOVE = "_vmap_increment_nesting", "_vmap_decrement_nesting", "_add_batch_dim", "_remove_batch_dim"
STEPS = "lazy_load_decompositions", ENTER, LEAVE, ADD, REMOVE


def _step(node: Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def _changes_nothing(node: Any, ranks: dict[Node, int]) -> bool:
    """`ranks` has the mapped values so far. Operands of one rank broadcast alike with and without their first axis."""
    if _step(node) == ADD:
        ranks[node] = node.args[0].meta["example_value"].ndim
        return node.args[1] == 0 and node.args[0] not in ranks
    if _step(node) == REMOVE:
        return node.args[0] in ranks and node.args[3] == 0
    operands = {ranks.get(source) for source in node.all_input_nodes}
    if operands <= {None}:
        return True
    ranks[node] = operands.pop() or 0
    return node.target in ARITHMETIC and not operands


def idle_vmap_steps(graph: Graph) -> set[Node]:
    """In Dynamo's graph, the nodes that may hand on their first operand. None, unless that holds for every map."""
    steps, ranks = {node for node in graph.nodes if _step(node) in STEPS}, dict[Node, int]()
    if not steps or any(_step(node) == ENTER and node.args[1] != "error" for node in steps):  # or it may draw at random
        return set()
    return steps if all(_changes_nothing(node, ranks) for node in graph.nodes) else set()
