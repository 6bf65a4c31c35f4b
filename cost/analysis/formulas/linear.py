"""Formulas for our linears and quantizers."""

import sympy
from torch.fx import Node

from tensorcast import ops
from tensorcast.config.formats import parse_format, tensor_core_for
from tensorcast.config.kernel_choice import FEW_TOKENS
from tensorcast.cost.analysis.formulas.common import cost_of, kernel_format, quantized_tensor_core, tensor_core_of
from tensorcast.cost.analysis.sizes import node_bytes, operand_bytes, product, rows_of
from tensorcast.cost.model.work import KernelCall, LinearSizes, Work
from tensorcast.graph.nodes import dtype_of, expression, shape_of
from tensorcast.ops.linear import FusedLinearArgs, QuantizedLinearArgs, RefineLogitsArgs


def _scratch_bytes(args: FusedLinearArgs[Node], sizes: LinearSizes, channels: sympy.Expr) -> sympy.Expr:
    """Return the bytes of a linear's intermediate results, on a GPU where nothing is fused for many tokens."""
    scratch = sympy.Integer(0)
    if sizes.norm:
        scratch += node_bytes(args.x)
    if args.format and not tensor_core_for(parse_format(args.format), parse_format(args.x_format)):
        scratch += channels * sizes.k * args.dtype.itemsize  # the dequantized weights
    if sizes.gated or sizes.activation:
        scratch += sizes.tokens * channels * args.dtype.itemsize
    return sympy.Piecewise((0, sizes.tokens <= FEW_TOKENS), (scratch, True))


def _linear(node: Node, args: FusedLinearArgs[Node]) -> Work:
    *token_axes, k = shape_of(args.x)
    sizes = LinearSizes(
        tokens=product(*token_axes),
        k=expression(k),
        norm=int(args.norm.kind != "none"),
        activation=int(args.activation != "none"),
        gated=int(args.gated),
        bias=int(any(bias is not None for bias in args.biases)),
        residual=int(args.residual is not None),
        fp32=int(args.dtype.itemsize >= 4),
        tanh_gelu=int(args.activation == "gelu_tanh"),
    )
    widths = [expression(shape_of(weight)[0]) for weight in args.weights]
    scratch = _scratch_bytes(args, sizes, sum(widths))
    return Work(
        bytes=operand_bytes(node),
        flops=2 * sizes.tokens * sum(widths) * sizes.k,
        tensor_core=quantized_tensor_core(args.format, args.x_format, args.dtype),
        side_bytes=2 * scratch,  # written once and read once
        scratch=scratch,
        calls=(KernelCall("linear", kernel_format(args.format, args.x_format, args.dtype), (*sizes, *widths)),),
    )


@cost_of(ops.linear.fused_linear)
def fused_linear(node: Node) -> Work:
    return _linear(node, FusedLinearArgs.of(node))


@cost_of(*ops.linear.QUANTIZED_LINEARS.values())
def quantized_linear(node: Node) -> Work:
    return _linear(node, QuantizedLinearArgs.of(node).as_fused())


@cost_of(ops.linear.refine_logits)
def refine_logits(node: Node) -> Work:
    """Each token reads and multiplies `count` rows of the weight."""
    args = RefineLogitsArgs.of(node)
    rows = sympy.Min(args.count, expression(shape_of(args.weight)[0]))
    weight_values = product(*shape_of(args.x)) * rows
    moved = node_bytes(node, args.logits, args.x) + weight_values * dtype_of(args.weight).itemsize
    return Work(moved, 2 * weight_values, tensor_core_of(dtype_of(args.x)))


@cost_of(*ops.quantize.QUANTIZERS)
def quantize(node: Node) -> Work:
    moved = operand_bytes(node)
    return Work(moved, calls=(KernelCall("quantize", "bf16", (moved, rows_of(node.all_input_nodes[0]))),))
