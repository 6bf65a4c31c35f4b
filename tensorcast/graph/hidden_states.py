"""Makes a graph also return the results of some of its modules, such as the hidden states that a drafter reads.

A hook would do that only for the layers that were traced. This runs once the others have been written out.
"""

from collections.abc import Sequence

from torch.fx import Graph, Node

from tensorcast.graph.meta import module_of
from tensorcast.graph.nodes import dtype_of, is_tensor, ndim_of, outputs_of
from tensorcast.utils.errors import TensorcastError


def _result_of(graph: Graph, path: str) -> Node:
    """Return the last tensor [batch, tokens, width] that a module computes and hands on."""

    def is_inside(node: Node) -> bool:
        return f"{module_of(node)}.".startswith(f"{path}.")

    for node in reversed(graph.nodes):
        is_handed_on = is_inside(node) and not all(map(is_inside, node.users))
        if is_handed_on and is_tensor(node) and ndim_of(node) == 3 and dtype_of(node).is_floating_point:
            return node
    raise TensorcastError(f"{path} hands on no hidden states of the shape [batch, tokens, width]")


def return_hidden_states(graph: Graph, paths: Sequence[str]) -> int:
    """Append the result of each of these modules to the graph's outputs, and return how many there are."""
    results = [_result_of(graph, path) for path in paths]
    graph.output_node().args = ((*outputs_of(graph), *results),)
    return len(results)
