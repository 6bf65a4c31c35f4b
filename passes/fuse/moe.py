"""Fuses into a mixture of experts the adds that follow it: of the shared experts, and of the residual stream."""

from torch.fx import Node

from tensorcast.graph.aliasing import aliased_input
from tensorcast.graph.nodes import aten, dtype_of, first_input, is_op, operand_of, same, same_shape, shape_of, sole_user
from tensorcast.graph.rewrite import emit, replace
from tensorcast.graph.sizes import Sizes
from tensorcast.ops.moe import MoEArgs, moe
from tensorcast.passes.matchers import residual_terms, tensor_orders
from tensorcast.passes.registry import node_rewrite


def _split_sigmoid_gate(shared: Node) -> tuple[Node, Node | None]:
    """Match sigmoid(gate) * x with one gate for each token, as Qwen's shared expert has. Return x and the gate."""
    for factor, x in tensor_orders(shared, aten.mul.Tensor) if sole_user(shared) else ():
        gate = operand_of(factor, aten.sigmoid)
        if gate is None or not dtype_of(gate) == dtype_of(x) == dtype_of(shared):
            continue
        if same_shape(shape_of(x), shape_of(shared)) and same_shape(shape_of(gate), (*shape_of(x)[:-1], 1)):
            return x, gate
    return shared, None


def _with_tokens_of(result: Node, args: MoEArgs[Node]) -> MoEArgs[Node] | None:
    """Give the operands that have a row for each token the leading axes of `result`."""
    sizes = Sizes(result.graph)
    *token_axes, width = shape_of(result)
    if not (same(width, shape_of(args.x)[-1]) and sizes.can_build(*token_axes)):
        return None

    def reshaped(x: Node | None) -> Node | None:
        if x is None:
            return None
        return emit(result, aten.reshape.default, x, sizes.build_shape([*token_axes, shape_of(x)[-1]], result))

    return args.replace(
        x=reshaped(args.x), residual=reshaped(args.residual), residual_gate=reshaped(args.residual_gate)
    )


# The fused op belongs to the module of the add, and a declined router should be reported in that of the experts.
@node_rewrite("moe_residual", stage="fuse", after="route")
def fuse_residual(node: Node) -> Node | None:
    """Fuse `moe` with the add of its result to the result of the shared experts, or to the residual stream."""
    for branch, addend in residual_terms(node):
        routed = first_input(branch) if is_op(branch, aten.reshape) else branch
        if not (is_op(routed, moe) and sole_user(routed)) or aliased_input(node):
            continue
        given = MoEArgs[Node].of(routed)
        args = given if routed is branch else _with_tokens_of(node, given)
        if args is None or args.stream is not None:
            continue
        if args.residual is not None:
            return replace(node, moe, *args.replace(stream=addend).flat())
        residual, gate = _split_sigmoid_gate(addend)
        return replace(node, moe, *args.replace(residual=residual, residual_gate=gate).flat())
    return None
