"""Runs the sigmoid gate on an attention's result as one op, which reads the gate where its projection left it."""

from torch.fx import Node

from tensorcast.graph.aliasing import aliased_input, root_of
from tensorcast.graph.nodes import alike, aten, first_input, is_op, operand_of, shape_of, sole_user
from tensorcast.graph.rewrite import Replacement, emit
from tensorcast.graph.sizes import Sizes
from tensorcast.ops.activation import GatedArgs, gated_activation
from tensorcast.ops.registry import traits_of
from tensorcast.passes.matchers import tensor_orders
from tensorcast.passes.registry import node_rewrite


# The first two decide whether attention's result needs a copy. The last would take the gated activation for an MLP's.
@node_rewrite("attention_gate", stage="fuse", after=("attention_operands", "paged_attention", "linear_gate"))
def fuse_attention_gate(node: Node) -> Node | None:
    """Turn attention(...) * sigmoid(gate) into `gated_activation`."""
    for attended, factor in tensor_orders(node, aten.mul.Tensor):
        gate = operand_of(factor, aten.sigmoid)
        if gate is None or not (alike(attended, factor) and sole_user(factor)):
            continue
        if traits_of(root_of(attended).target).category != "attention":
            continue
        if is_op(gate, aten.reshape) and not aliased_input(gate):  # each head's gate lies beside its query
            gate = first_input(gate)
        sizes = Sizes(node.graph)
        if not sizes.can_build(*shape_of(gate), *shape_of(node)):
            continue
        replacement = Replacement([node], [attended, gate])
        by_head = emit(node, aten.reshape.default, attended, sizes.build_shape(shape_of(gate), node))
        gated = emit(node, gated_activation, *GatedArgs(gate, by_head, "sigmoid").flat())
        replacement.commit([emit(node, aten.reshape.default, gated, sizes.build_shape(shape_of(node), node))], gated)
        return gated
    return None
