"""Fuses the gated residuals and modulated norms of diffusion transformers, with the quantizer that may follow."""

from typing import NamedTuple

from torch.fx import Node

from tensorcast.graph.nodes import (
    alike,
    aten,
    dtype_of,
    fake_tensor,
    first_input,
    is_op,
    ndim_of,
    same,
    same_shape,
    shape_of,
    sole_user,
)
from tensorcast.graph.rewrite import Declined, emit_on, replace
from tensorcast.ops.modulation import GatedAddArgs, ModulatedNormArgs, gated_add, modulated_norm
from tensorcast.ops.quantize import QUANTIZERS, QuantizeArgs, Quantizer
from tensorcast.passes.fuse.rows import codes_and_scales
from tensorcast.passes.linears import read_linear
from tensorcast.passes.matchers import before_upcast, other_operand, read_norm, skip_ops, tensor_orders, with_constant
from tensorcast.passes.registry import node_rewrite


class _Residual(NamedTuple):
    x: Node
    branch: Node
    gate: Node | None


def _is_channel_vector(vector: Node, x: Node) -> bool:
    """Tell whether a value has a float for each channel of x, and is on its device."""
    own = fake_tensor(vector)
    fits = own.ndim > 0 and same(own.shape[-1], shape_of(x)[-1])
    return fits and own.is_floating_point() and own.itemsize <= 4 and own.device == fake_tensor(x).device


def _is_shared_by_tokens(vector: Node, x: Node) -> bool:
    return ndim_of(vector) < ndim_of(x) or not same_shape(shape_of(vector), shape_of(x))


def _with_downcast(node: Node) -> Node:
    """Return the cast to 16 bits that is a node's only user, or else the node."""
    user = sole_user(node)
    is_downcast = is_op(user, aten.to.dtype) and dtype_of(user).is_floating_point and dtype_of(user).itemsize == 2
    return user if user is not None and is_downcast and dtype_of(node).itemsize == 4 else node


def _read_residual(total: Node) -> _Residual | None:
    """Match x + gate * branch, or else x + branch. The sum may be taken in fp32 and then rounded to x's dtype."""
    summed = (
        first_input(total) if is_op(total, aten.to.dtype) and _with_downcast(first_input(total)) is total else total
    )
    plain = None
    for x, term in tensor_orders(summed, aten.add.Tensor):
        x = before_upcast(x)
        if not alike(x, total) or ndim_of(x) < 2:
            continue
        for branch, gate in tensor_orders(term, aten.mul.Tensor) if sole_user(term) else ():
            if alike(before_upcast(branch), x) and _is_channel_vector(gate, x):
                return _Residual(x, before_upcast(branch), before_upcast(gate))
        if alike(before_upcast(term), x):
            plain = _Residual(x, before_upcast(term), None)
    return plain


def _without_offset(factor: Node) -> tuple[Node, float]:
    """Match scale + constant, which may have got its token axis afterwards. Any other factor has an offset of 0."""
    if is_op(factor, aten.unsqueeze):
        scale, offset = _without_offset(first_input(factor))
        return (factor, 0.0) if scale is first_input(factor) else (emit_on(factor, scale, factor), offset)
    return with_constant(factor, aten.add.Tensor) or (factor, 0.0)


def _vector_of(node: Node, op: object) -> Node | None:
    """Return the vector that a node's only user multiplies it by, or adds to it."""
    user = sole_user(node)
    vector = other_operand(user, op, node)
    if vector is None or vector is node or not same_shape(shape_of(user), shape_of(node)):
        return None
    return vector if _is_channel_vector(vector, node) else None


def _read_modulation(node: Node, args: ModulatedNormArgs[Node]) -> tuple[Node, ModulatedNormArgs[Node]]:
    """Follow a norm through * (1 + scale) + shift. Return the last node, and the arguments with what was found.

    A factor counts only if it has an offset or a shift. Gates and gains have their own fusions.
    """
    factor = _vector_of(node, aten.mul.Tensor)
    product = sole_user(node)
    if factor is None or product is None:
        return node, args
    scale, offset = _without_offset(factor)
    shift = _vector_of(product, aten.add.Tensor)
    if not offset and (shift is None or not _is_shared_by_tokens(shift, node)):
        return node, args
    last = product if shift is None else next(iter(product.users))
    return last, args.replace(scale=before_upcast(scale), scale_offset=offset, shift=before_upcast(shift))


# A gated norm has the first claim on a product. The rewrites that follow would take the norm, or the add, alone.
@node_rewrite(
    "modulated_norm",
    stage="fuse",
    after=("norm_gate", "rejoined_slices", "unit_factor"),
    before=("linear_residual", "norm_quantize"),
)
def fuse_modulated_norm(node: Node) -> Node | None:
    """Fuse a norm with its scale and shift, with the residual add before it, and with the quantizer after it."""
    norm = read_norm(node)
    if norm is None or ndim_of(node) < 2:
        return None
    source = first_input(node)
    x = before_upcast(source)
    norm = norm._replace(weight=before_upcast(norm.weight), bias=before_upcast(norm.bias))
    last, args = _read_modulation(node, ModulatedNormArgs(x, None, None, norm, None, 0.0, None, Quantizer("")))
    result = _with_downcast(last)
    residual = _read_residual(x)
    is_gated = residual is not None and residual.gate is not None and _is_gated_linear(residual)
    if not alike(result, x) or (args.scale is None and not is_gated):
        return None
    results = [result]
    user = sole_user(result)
    if is_op(user, *QUANTIZERS) and first_input(user) is result and codes_and_scales(user):
        results = codes_and_scales(user)
        args = args.replace(quantizer=QuantizeArgs[Node].of(user).quantizer)
    if residual is not None and x not in (args.scale, args.shift):  # or the op would read its own result
        # These read the sum before the scale and the shift may exist.
        dying = [node, source] if source is not x and sole_user(source) else [node]
        try:
            return replace([*results, x], modulated_norm, *args.replace(**residual._asdict()).flat(), dying=dying)
        except Declined:
            if args.scale is None:
                raise
    return replace(results, modulated_norm, *args.flat())


def _is_gated_linear(residual: _Residual) -> bool:
    """Tell whether tokens share the gate, and the branch comes from a linear, which Inductor could not fuse."""
    is_linear = read_linear(skip_ops(residual.branch, aten.slice, aten.reshape)) is not None
    return is_linear and residual.gate is not None and _is_shared_by_tokens(residual.gate, residual.x)


# It takes the gated adds that no norm has absorbed, while their linears are still unfused.
@node_rewrite("gated_add", stage="fuse", after="modulated_norm", before="linear_residual")
def fuse_gated_add(node: Node) -> Node | None:
    """Fuse x + gate * linear(...)."""
    total = _with_downcast(node) if is_op(node, aten.add.Tensor) else None
    residual = None if total is None else _read_residual(total)
    if total is None or residual is None or residual.gate is None or not _is_gated_linear(residual):
        return None
    return replace(total, gated_add, *GatedAddArgs(residual.x, residual.branch, residual.gate).flat())
