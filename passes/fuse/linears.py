"""Builds `fused_linear`: a norm before the GEMM, several weights on one input (QKV, gate and up), and an epilogue."""

import operator
from collections.abc import Sequence

from torch.fx import Node

from tensorcast.config.formats import parse_format
from tensorcast.graph.aliasing import is_constant
from tensorcast.graph.nodes import (
    arg,
    aten,
    dtype_of,
    fake_tensors,
    first_input,
    is_op,
    item_of,
    operand_of,
    shape_of,
    sole_user,
)
from tensorcast.graph.rewrite import Declined, replace
from tensorcast.ops.activation import GatedArgs, gated_activation
from tensorcast.ops.linear import MAX_WEIGHTS, FusedLinearArgs, Linear, fused_linear
from tensorcast.passes.linears import read_linear, unquantized_input
from tensorcast.passes.matchers import before_upcast, pairing, read_activation, residual_terms, single_use_norm
from tensorcast.passes.registry import node_rewrite


def _fusible_linear(node: Node) -> Linear[Node] | None:
    """Match a linear that is not fused yet. Kernels may prefetch its weight, so that must be constant."""
    linear = read_linear(node)
    return linear if linear is not None and is_constant(linear.weight) else None


def _side_by_side(nodes: Sequence[Node]) -> FusedLinearArgs[Node] | None:
    """Join unfused linears that have the same input, format and dtypes, and all or none of which have a bias."""
    linears = []
    kinds = set()
    for node in nodes:
        linear = _fusible_linear(node)
        if linear is None:
            return None
        linears.append(linear)
        kinds.add(
            (linear.x, linear.x_scale, linear.format, linear.bias is None, dtype_of(linear.weight), dtype_of(node))
        )
    return FusedLinearArgs.from_linears(linears, dtype_of(nodes[0])) if len(kinds) == 1 else None


def _producer(result: Node) -> FusedLinearArgs[Node] | None:
    """Match the linear, fused or not, whose only result this is."""
    fused = operand_of(result, operator.getitem)
    if is_op(fused, fused_linear) and len(fake_tensors(fused)) == 1:
        return FusedLinearArgs[Node].of(fused)
    return _side_by_side([result])


def _replace(results: Sequence[Node], args: FusedLinearArgs[Node]) -> Node:
    return replace(results, fused_linear, *args.replace(dtype=dtype_of(results[0])).flat())


# A gated norm has the first claim on the gate.
@node_rewrite("linear_gate", stage="fuse", after="norm_gate")
def fuse_gate(node: Node) -> Node | None:
    """Fuse a gated activation with its gate and up projections, which are two linears or the halves of one."""
    if not is_op(node, gated_activation):
        return None
    gated = GatedArgs[Node].of(node)
    if gated.gate is gated.up or not sole_user(gated.gate) or not sole_user(gated.up):
        return None
    halves = pairing(gated.gate, gated.up)
    if halves and halves.kind == "halves" and len(halves.source.users) == 2:
        args = _side_by_side([halves.source])
        if args and shape_of(gated.gate)[-1] % max(parse_format(args.format).rows, 1):
            raise Declined("a tile of scales straddles its gate and up halves")
    else:
        args = _side_by_side([gated.gate, gated.up])
        gate, up = _fusible_linear(gated.gate), _fusible_linear(gated.up)
        if args is None and gate and up and unquantized_input(gate) is unquantized_input(up):
            raise Declined("its gate and up projections differ in their format, or only one has a bias")
    if args is None:
        return None
    return _replace([node], args.replace(activation=gated.activation, gated=True))


# A gated norm has the first claim on the activation.
@node_rewrite("linear_activation", stage="fuse", after="norm_gate")
def fuse_activation(node: Node) -> Node | None:
    """Fuse a linear with the activation of its result."""
    activation = read_activation(node)
    args = _producer(activation.x) if activation else None
    if activation is None or args is None:
        return None
    if not sole_user(activation.x):
        raise Declined("the result of its linear is also used elsewhere")
    if args.activation != "none" or args.gated or args.residual is not None:
        return None
    return _replace([node], args.replace(activation=activation.name))


@node_rewrite("linear_relu2", stage="fuse", after="linear_activation")
def fuse_squared_relu(node: Node) -> Node | None:
    """Fuse a linear whose activation is a ReLU with the square of its result."""
    is_square = is_op(node, aten.square) or (is_op(node, aten.pow.Tensor_Scalar) and arg(node, "exponent") == 2)
    args = _producer(first_input(node)) if is_square and sole_user(first_input(node)) else None
    if args is None or args.activation != "relu" or args.gated or args.residual is not None:
        return None
    return _replace([node], args.replace(activation="relu2"))


# The residual is the last step of the epilogue. The sum of routed and shared experts belongs to the MoE.
@node_rewrite("linear_residual", stage="fuse", after=("linear_gate", "linear_relu2", "moe_residual"))
def fuse_residual(node: Node) -> Node | None:
    """Fuse a linear with the residual add of its result."""
    for branch, stream in residual_terms(node):
        args = _producer(branch)
        if args is not None and args.residual is None:
            return _replace([node], args.replace(residual=stream))
    return None


# An op with several results has no epilogue, and MLA's up-projection belongs to its attention.
# Where the merged op can stand depends on where its results are read, so the fusions that move readers come first.
@node_rewrite("linear_merge", stage="fuse", after=("linear_residual", "latent_attention", "cache_write", "route"))
def merge_siblings(node: Node) -> Node | None:
    """Merge linears that read the same input, such as the projections of queries, keys and values."""
    linear = read_linear(node)
    if linear is None:
        return None
    siblings = [user for user in sorted(linear.x.users) if user >= node and _side_by_side([node, user])][:MAX_WEIGHTS]
    args = _side_by_side(siblings) if len(siblings) > 1 else None
    return None if args is None else _replace(siblings, args)


# It takes the linears that are left.
@node_rewrite("linear_widened", stage="fuse", after="linear_merge")
def absorb_upcasts(node: Node) -> Node | None:
    """Run a linear of two upcast 16-bit operands, as routers have, on those operands. We accumulate in fp32 anyway."""
    linear = read_linear(node) if is_op(node, aten.linear) else None
    if linear is None:
        return None
    x, weight = before_upcast(linear.x), before_upcast(linear.weight)
    if weight is linear.weight or dtype_of(x) != dtype_of(weight) or not is_constant(weight):
        return None
    return _replace([node], FusedLinearArgs.from_linears([linear._replace(x=x, weight=weight)], dtype_of(node)))


# It takes the linears that are left.
@node_rewrite("linear_alone", stage="fuse", after="linear_widened")
def convert_single_linear(node: Node) -> Node | None:
    """Make even a single linear a `fused_linear`, whose kernels are faster for few tokens. Quantized ones have them."""
    args = _side_by_side([node]) if is_op(node, aten.linear) else None
    return None if args is None else _replace([node], args)


# A norm has a single user only once its linears are merged and converted. An embedding's sum has the first claim on it.
@node_rewrite("linear_norm", stage="fuse", after=("linear_alone", "embed_sum_norm"))
def fuse_norm(node: Node) -> Node | None:
    """Fuse a linear with the norm of its input."""
    args: FusedLinearArgs[Node] | None
    if is_op(node, fused_linear):
        args = FusedLinearArgs[Node].of(node)
        items = [item_of(node, index) for index in range(len(fake_tensors(node)))]
    else:
        args = _side_by_side([node])
        items = [node]
    results = [item for item in items if item is not None]
    if args is None or len(results) < len(items) or args.norm.kind != "none" or args.residual is args.x:
        return None
    norm = single_use_norm(args.x)
    return None if norm is None else _replace(results, args.replace(x=first_input(args.x), norm=norm))
