"""Formulas for mixtures of experts."""

import sympy
from torch.fx import Node

from tensorcast import ops
from tensorcast.config.kernel_choice import GEMV_PAIRS
from tensorcast.cost.analysis.formulas.common import cost_of, kernel_format, quantized_tensor_core
from tensorcast.cost.analysis.sizes import node_bytes, operand_bytes, product
from tensorcast.cost.model.work import KernelCall, Work
from tensorcast.graph.nodes import dtype_of, expression, fake_value, first_input, shape_of
from tensorcast.ops.moe import MaskedGroupedLinearArgs, MoEArgs


def _dispatched_tokens(capacity: Node) -> sympy.Expr:
    """Return the tokens of all ranks that dispatch to this one. A capacity is computed from their counts."""
    counts = fake_value(first_input(capacity))
    assert isinstance(counts, list | tuple)
    return sum(map(expression, counts))


@cost_of(ops.moe.moe)
def moe(node: Node) -> Work:
    """Only the experts that some token chooses are read. Tokens are assumed to choose uniformly."""
    args = MoEArgs.of(node)
    dtype = dtype_of(args.x)
    hidden = expression(shape_of(args.x)[-1])
    tokens, top_k = map(expression, shape_of(args.ids))
    experts, up_rows = map(expression, shape_of(args.up.weight)[:2])
    intermediate = args.gate.channels(up_rows)
    pairs = tokens * top_k
    if isinstance(args.capacity, Node):
        tokens = _dispatched_tokens(args.capacity)
        pairs = tokens * top_k * sympy.Float(args.share)

    unread_share = sympy.Pow(sympy.Max(1.0 - top_k * args.share / experts, 0.0), tokens, evaluate=False)
    weight_bytes = node_bytes(*args.up.tensors, *args.down.tensors) * (1 - unread_share)
    # Each pair has its intermediate channels. A grouped GEMM also writes each pair's output before they are summed.
    scratch = pairs * (intermediate + sympy.Piecewise((0, pairs <= GEMV_PAIRS), (hidden, True))) * dtype.itemsize
    # The timing model is for gated experts, which have three matrices of this width.
    gated_intermediate = (up_rows + intermediate) / 3
    sizes = tokens, hidden, gated_intermediate, top_k, experts / sympy.Float(args.share), args.share, 0
    return Work(
        bytes=weight_bytes
        + node_bytes(args.x, args.ids, args.weights, args.residual, args.residual_gate, args.stream, node),
        flops=2 * pairs * hidden * (up_rows + intermediate),
        tensor_core=quantized_tensor_core(args.up.format, args.up.x_format, dtype),
        side_bytes=2 * scratch,
        scratch=scratch,
        calls=(KernelCall("experts", kernel_format(args.up.format, args.up.x_format, dtype), sizes),),
    )


@cost_of(ops.moe.masked_grouped_linear)
def masked_grouped_linear(node: Node) -> Work:
    """The number of live rows is a tensor's value, so every row counts as live."""
    args = MaskedGroupedLinearArgs.of(node)
    flops = 2 * product(*shape_of(node), shape_of(args.x)[-1])
    return Work(operand_bytes(node), flops, quantized_tensor_core(args.format, args.x_format, args.dtype))
