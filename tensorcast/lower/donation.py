"""Lets a linear add into its residual's own memory, where nothing reads that residual again."""

import operator

from torch import Tensor
from torch.fx import Graph, Node

from tensorcast.graph.nodes import args_of
from tensorcast.ops.linear import fused_linear

RESIDUAL = [argument.name for argument in fused_linear._schema.arguments].index("residual")


def donate(tensor: Tensor) -> Tensor:
    tensor._tensorcast_donated = True  # type: ignore[attr-defined]
    return tensor


def _is_linear(node: Node) -> bool:
    return node.meta.get("op") is fused_linear


def donate_residuals(graph: Graph) -> None:
    """The residual must be another linear's result that only our ops have read, because those make no views."""
    for node in list(filter(_is_linear, graph.nodes)):
        residual = args_of(node)[RESIDUAL]
        if residual is None or residual is node.args[0] or residual.target is not operator.getitem:
            continue
        if _is_linear(residual.args[0]) and all("op" in user.meta and user <= node for user in residual.users):
            with graph.inserting_before(node):
                node.update_arg(RESIDUAL, graph.call_function(donate, (residual,)))
