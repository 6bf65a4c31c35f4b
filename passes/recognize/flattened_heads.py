"""Gives the norm after a scan its token axis back, where a model has flattened the tokens and the heads into rows.

Such rows can neither be split by head nor be shown to keep the tokens apart.
"""

import operator

from torch.fx import Node

from tensorcast.graph.aliasing import written_by
from tensorcast.graph.nodes import (
    aten,
    first_input,
    is_op,
    is_pointwise,
    is_tensor,
    ndim_of,
    operand_of,
    same,
    same_shape,
    shape_of,
)
from tensorcast.graph.rewrite import Replacement, emit
from tensorcast.graph.sizes import Sizes
from tensorcast.ops.activation import gated_activation
from tensorcast.ops.norm import rms_norm
from tensorcast.ops.recurrent_delta import gated_delta_rule, paged_gated_delta_rule
from tensorcast.passes.registry import node_rewrite


def _is_scan_result(node: Node) -> bool:
    return is_op(operand_of(node, operator.getitem) or node, gated_delta_rule, paged_gated_delta_rule)


def _row_ops(last: Node) -> tuple[list[Node], list[Node]] | None:
    """Return the reshapes into rows from which only row-wise ops compute `last`, and those ops, in order."""
    reshapes, ops = set(), set()
    pending = [last]
    while pending:
        node = pending.pop()
        if not same_shape(shape_of(node), shape_of(last)) or written_by(node):
            return None
        if is_op(node, aten.reshape):
            reshapes.add(node)
        elif is_pointwise(node) or is_op(node, rms_norm, gated_activation, aten.to.dtype):
            ops.add(node)
            pending += [x for x in node.all_input_nodes if is_tensor(x) and ndim_of(x) > 1 and x not in ops]
        else:
            return None
    is_closed = all(user in ops for node in ops - {last} for user in node.users)
    return (sorted(reshapes), sorted(ops)) if is_closed and len(last.users) == 1 else None


@node_rewrite("unflatten_heads", stage="recognize", after="gated_activation")
def unflatten_heads(node: Node) -> Node | None:
    """Turn reshape(f(reshape(scan, [-1, V]), ...)) into reshape(f(scan, ...)), where f works on each row."""
    last = operand_of(node, aten.reshape)
    found = _row_ops(last) if last is not None and ndim_of(last) == 2 else None
    if last is None or found is None:
        return None
    reshapes, ops = found
    scan = next(filter(_is_scan_result, map(first_input, reshapes)), None)
    if scan is None or not (ops and same(shape_of(scan)[-1], shape_of(last)[-1])):
        return None
    sizes = Sizes(node.graph)
    if not sizes.can_build(*shape_of(scan)):
        return None

    vectors = [x for op in ops for x in op.all_input_nodes if x not in ops and x not in reshapes]
    replacement = Replacement([node], [*map(first_input, reshapes), *vectors])
    new = {}
    for reshape in reshapes:
        source = new[reshape] = first_input(reshape)
        if not same_shape(shape_of(source), shape_of(scan)):
            new[reshape] = emit(node, aten.reshape.default, source, sizes.build_shape(shape_of(scan), node))
    for op in ops:
        args = [new.get(value, value) if isinstance(value, Node) else value for value in op.args]
        new[op] = emit(node, op.target, *args, **op.kwargs)
        new[op].meta = op.meta | {"val": new[op].meta["val"]}
    result = emit(node, node.target, new[last], *node.args[1:])
    replacement.commit([result], None)
    return result
