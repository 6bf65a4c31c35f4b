"""Removes copies around linears: a `cat` of their input, a `cat` that undoes a split, and a division by one."""

from torch.fx import Node

from tensorcast.config.formats import parse_format
from tensorcast.graph.aliasing import is_constant, storages, written_storages
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import (
    alike,
    arg,
    aten,
    dtype_of,
    fake_tensor,
    first_input,
    int_arg,
    is_number,
    is_op,
    nodes_arg,
    same,
    same_layout,
    shape_of,
    sole_user,
)
from tensorcast.graph.rewrite import Replacement, emit, erase_dead, replace, substitute
from tensorcast.ops.concat import ActivationQuantizeArgs, activation_quantize
from tensorcast.ops.quantize import QUANTIZERS, QuantizeArgs
from tensorcast.passes.fuse.rows import codes_and_scales
from tensorcast.passes.linears import read_linear
from tensorcast.passes.matchers import Activation, last_axis_parts, read_activation
from tensorcast.passes.registry import node_rewrite

COLUMN_ALIGNMENT = 64  # a slice of a weight's columns that starts at such a multiple is as fast to read as a weight


def _drop_copy(copy: Node, source: Node) -> Node | None:
    """Let a copy's users read its source, unless someone could tell the two apart."""
    is_observed = "pinned" in meta_of(copy) or storages(copy, source) & written_storages(copy.graph)
    if is_observed or not alike(copy, source) or not same_layout(fake_tensor(copy), fake_tensor(source)):
        return None
    substitute(copy, source)
    erase_dead([copy])
    return source


@node_rewrite("rejoined_slices", stage="fuse")
def drop_rejoined_slices(node: Node) -> Node | None:
    """Turn cat([x[:, :n], x[:, n:]], 1) into x. Blocks over joint text and image tokens hand them on in two parts."""
    parts = nodes_arg(node, "tensors") if is_op(node, aten.cat.default) else []
    if not parts or not all(is_op(part, aten.slice) and first_input(part) is first_input(parts[0]) for part in parts):
        return None
    source = first_input(parts[0])
    whole = fake_tensor(source)
    dim = int_arg(node, "dim") % whole.ndim
    offset = whole.storage_offset()
    for part in parts:
        is_along_dim = int_arg(part, "dim") % whole.ndim == dim and arg(part, "step") == 1
        if not is_along_dim or not same(fake_tensor(part).storage_offset(), offset):
            return None
        offset = offset + shape_of(part)[dim] * whole.stride(dim)
    return _drop_copy(node, source)


@node_rewrite("unit_factor", stage="fuse", before="linear_activation")
def drop_unit_factor(node: Node) -> Node | None:
    """Turn linear(...) / 1 into the linear. Many modules have such an output factor, which is 1 by default."""
    if not is_op(node, aten.div.Tensor, aten.mul.Tensor) or read_linear(arg(node, "self")) is None:
        return None
    factor = arg(node, "other")
    return _drop_copy(node, first_input(node)) if is_number(factor) and factor == 1 else None


def _before_activation(node: Node) -> Activation:
    return (read_activation(node) if sole_user(node) else None) or Activation(node, "none")


# A norm or a gate has the first claim on an activation. A linear's epilogue would leave the quantizer a kernel.
@node_rewrite("activation_quantize", stage="fuse", after=("norm_gate", "rejoined_slices"), before="linear_activation")
def fuse_activation_quantize(node: Node) -> Node | None:
    """Fuse a quantizer with the activation before it, or with a `cat` of two inputs and their activations."""
    if not is_op(node, *QUANTIZERS) or not codes_and_scales(node):
        return None
    args = QuantizeArgs[Node].of(node)
    format = parse_format(args.quantizer.format)
    if format.zeros or not sole_user(args.x):
        return None
    parts = last_axis_parts(args.x)
    if parts is not None:
        if not same(shape_of(parts[0])[-1] % max(format.group, 1), 0) or dtype_of(parts[0]) != dtype_of(parts[1]):
            return None
        first, second = map(_before_activation, parts)
        fused = ActivationQuantizeArgs(first.x, first.name, second.x, second.name, args.quantizer)
    elif activation := read_activation(args.x):
        fused = ActivationQuantizeArgs(activation.x, activation.name, None, "none", args.quantizer)
    else:
        return None
    return replace(codes_and_scales(node), activation_quantize, *fused.flat())


# The gated add after the linear must see it whole. The sum of the two products becomes the second one's residual.
@node_rewrite("linear_of_cat", stage="fuse", after="gated_add", before=("linear_activation", "linear_residual"))
def split_linear_of_cat(node: Node) -> Node | None:
    """Turn linear(cat([a, b], -1), w) into linear(a, w[:, :n]) + linear(b, w[:, n:]), for an unquantized weight."""
    linear = read_linear(node) if is_op(node, aten.linear) else None
    parts = last_axis_parts(linear.x) if linear and sole_user(linear.x) and is_constant(linear.weight) else None
    if linear is None or parts is None or any(dtype_of(part) != dtype_of(node) for part in parts):
        return None
    widths = [shape_of(part)[-1] for part in parts]
    if not all(isinstance(width, int) and width % COLUMN_ALIGNMENT == 0 for width in widths):
        return None
    user = sole_user(node)
    if read_activation(user) or is_op(user, aten.add.Tensor):
        return None  # that op would lose its place in the epilogue
    replacement = Replacement([node], [*parts, *node.all_input_nodes[1:]])
    replacement.check_user_kernels()
    left = emit(node, aten.slice.Tensor, linear.weight, 1, 0, widths[0], 1)
    right = emit(node, aten.slice.Tensor, linear.weight, 1, widths[0], sum(widths), 1)
    first = emit(node, aten.linear.default, parts[0], left, linear.bias)
    second = emit(node, aten.linear.default, parts[1], right, None)
    total = emit(node, aten.add.Tensor, first, second)
    replacement.commit([total], None)
    return total
