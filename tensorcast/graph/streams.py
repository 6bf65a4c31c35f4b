"""Gives a residual stream dense rows. One that starts as a transposed convolution would stay so through every layer."""

from torch.fx import Graph, Node

from tensorcast.graph.aliasing import aliased_input
from tensorcast.graph.layouts import pin_layouts, restore_layouts
from tensorcast.graph.nodes import alike, aten, is_op, same, val
from tensorcast.graph.rewrite import emit, evaluate


def _strided_stream(node: Node) -> Node | None:
    """In the sum of a linear and a stream that the graph made: that stream, if it is strided and no one can tell."""
    terms = node.all_input_nodes if is_op(node, aten.add.Tensor) else []
    if len(terms) != 2 or not alike(*terms) or not any(is_op(term, aten.linear) for term in terms):
        return None
    made = (term for term in terms if term.op == "call_function" and val(term).ndim and not aliased_input(term))
    strided = (term for term in made if not same(val(term).stride(-1), 1) and not same(val(term).shape[-1], 1))
    return next((term for term in strided if "pinned" not in term.meta), None)


def _evaluate_from(node: Node) -> None:
    while node.op != "output":
        if node.op == "call_function":
            evaluate(node)
        node = node.next


def densify_streams(graph: Graph) -> None:
    if (first := next(filter(None, map(_strided_stream, graph.nodes)), None)) is None:
        return
    pin_layouts(graph)
    for node in list(graph.nodes):
        if stream := _strided_stream(node):
            users, dense = list(stream.users), emit(stream.next, aten.contiguous.default, stream)
            for user in users:
                user.replace_input_with(stream, dense)
            _evaluate_from(dense)
    restore_layouts(graph)
    _evaluate_from(first)
