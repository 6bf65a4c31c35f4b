"""Computes only the rows that are kept. If only a prompt's last logits are wanted, the last MLP sees one token."""

import operator

from torch.fx import Graph, Node

from tensorcast.graph.nodes import aten, is_op, selects_rows, sole_user
from tensorcast.ops.linear import FusedLinearArgs, fused_linear


def _is_linear(node: Node) -> bool:
    return node.meta.get("op") is fused_linear


def _is_known_from_the_start(selection: Node) -> bool:
    """Tell whether the kept rows are constants, or are listed by an input of the graph that is only used as indices."""
    _, *operands = selection.all_input_nodes
    if not is_op(selection, aten.index):
        return not operands
    return all(
        indices.op == "placeholder" and all(is_op(user, aten.index) for user in indices.users) for indices in operands
    )


def _kept_rows(result: Node) -> Node | None:
    """Return the selection of rows through which our linears read a result, if nothing else reads it."""
    selections = list(result.users)
    if not selections or not all(selects_rows(user) and all(map(_is_linear, user.users)) for user in selections):
        return None
    first = selections[0]
    are_equal = all(
        (user.target, user.args, user.kwargs) == (first.target, first.args, first.kwargs) for user in selections
    )
    return first if are_equal and _is_known_from_the_start(first) else None


def _select_like(selection: Node, source: Node) -> Node:
    assert callable(selection.target)
    return selection.graph.call_function(selection.target, (source, *selection.args[1:]), selection.kwargs)


def narrow_linears(graph: Graph) -> int:
    """Move such selections before the linears that compute their rows, in a lowered graph. Return how many moved."""
    count = 0
    for node in reversed(list(filter(_is_linear, graph.nodes))):
        args = FusedLinearArgs[Node].of(node)
        result = sole_user(node)
        if not is_op(result, operator.getitem) or args.x_scale is not None:
            continue
        selection = _kept_rows(result)
        if selection is None:
            continue
        with graph.inserting_before(node):
            args.x = _select_like(selection, args.x)
            if args.residual is not None:
                args.residual = _select_like(selection, args.residual)
        node.args = args.flat()
        for user in list(result.users):
            user.replace_all_uses_with(result)
            graph.erase_node(user)
        count += 1
    return count
