"""Typed accessors and predicates for single FX nodes.

FX types every argument as one wide union. The accessors here read an argument by its name in the op's schema and
return it with its real type:

    if is_op(value, aten.softmax.int):
        scores = first_input(value)
        axis = int_arg(value, "dim") % fake_tensor(scores).ndim
"""

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard, cast

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import Argument

from tensorcast._compat.fx import tree_leaves
from tensorcast._compat.fx_nodes import OpOverload, OpOverloadPacket, parameters_of, qualified_name

aten = torch.ops.aten
Size = int | torch.SymInt
SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)
_UNTAGGED_POINTWISE = aten.to, aten.contiguous, aten.masked_fill, aten.where, aten.square, aten.gelu, aten.rsub


# Which op a node calls


def is_op(node: object, *targets: object) -> TypeGuard[Node]:
    """Tell whether a value is a node that calls one of the targets. A packet, as `aten.add`, covers all overloads."""
    if not isinstance(node, Node):
        return False
    target = node.target
    return target in targets or (isinstance(target, OpOverload) and target.overloadpacket in targets)


def op_of(node: Node) -> OpOverload:
    """Return the op of a node that is known to call one."""
    assert isinstance(node.target, OpOverload), f"{node.name} calls no op"
    return node.target


def op_name(target: object) -> str:
    """Return the name that reports use for a call target, such as "aten.linear" or "tensorcast.rms_norm"."""
    if isinstance(target, OpOverload):
        target = target.overloadpacket
    if isinstance(target, OpOverloadPacket):
        return qualified_name(target).replace("::", ".")
    return getattr(target, "__name__", str(target))


def is_ours(node: Node) -> bool:
    """Tell whether a node calls one of `torch.ops.tensorcast`."""
    return getattr(node.target, "namespace", None) == "tensorcast"


def is_pointwise(node: Node) -> bool:
    """Tell whether each element of a node's result depends only on the same element of its inputs."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or is_op(node, *_UNTAGGED_POINTWISE)


# Arguments by schema name


def arg(node: Node, name: str) -> Argument:
    """Return the argument with this name in the op's schema, or its default. An unknown name is a KeyError."""
    parameter = parameters_of(node.target)[name]
    args = node.args
    if parameter.position < len(args):
        return args[parameter.position]
    return node.kwargs.get(name, parameter.default)


def has_arg(node: Node, name: str) -> bool:
    """Tell whether the op's schema has a parameter with this name."""
    return name in parameters_of(node.target)


def set_arg(node: Node, name: str, value: Argument) -> None:
    """Change one argument in place. The node's fake value is not updated."""
    position = parameters_of(node.target)[name].position
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def keyword_defaults(node: Node, function: Callable[..., object]) -> dict[str, Argument]:
    """Return the op's default for each keyword-only argument that a function takes. A node may leave those out."""
    try:
        named = inspect.signature(function).parameters
    except ValueError:  # some built-in callables have no signature
        return {}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
    return {
        name: parameter.default
        for name, parameter in parameters_of(op_of(node)).items()
        if parameter.keyword_only and (takes_any or name in named)
    }


def named_args(node: Node) -> dict[str, Any]:
    """Return the arguments that a node was given, by their names in the op's schema."""
    return dict(zip(parameters_of(node.target), node.args, strict=False)) | dict(node.kwargs)


def as_node(value: object) -> Node:
    """Return an argument that is known to be a node."""
    assert isinstance(value, Node), f"{value!r} is not a node"
    return value


def first_input(node: Node) -> Node:
    """Return a node's first argument, which schemas call `self`, `input` or `x`, or the source of a `getitem`."""
    return as_node(node.args[0])


def node_arg(node: Node, name: str) -> Node:
    """Return an argument of type `Tensor`. For `other` of add or mul, which may be a number, use `arg`."""
    return as_node(arg(node, name))


def optional_node_arg(node: Node, name: str) -> Node | None:
    """Return an argument of type `Tensor?`."""
    value = arg(node, name)
    return None if value is None else as_node(value)


def list_arg(node: Node, name: str) -> list[Argument]:
    """Return a list argument, such as a shape whose symbolic sizes are nodes. None gives an empty list."""
    values = arg(node, name)
    if values is None:
        return []
    return list(values) if isinstance(values, list | tuple) else [values]


def nodes_arg(node: Node, name: str) -> list[Node]:
    """Return an argument of type `Tensor[]`."""
    return [as_node(value) for value in list_arg(node, name)]


def int_arg(node: Node, name: str) -> int:
    """Return an argument of type `int`, such as an axis. For a `SymInt`, use `fake_size(arg(node, name))`."""
    value = arg(node, name)
    assert isinstance(value, int), f"{name} of {node.name} is not a constant integer"
    return value


def ints_arg(node: Node, name: str) -> list[int]:
    """Return an argument of type `int[]`, such as the axes of a reduction. None gives an empty list."""
    return cast(list[int], list_arg(node, name))


def node_inputs(node: Node) -> list[Node]:
    """Return the arguments, in order and with repeats, of a node that takes only nodes, such as a call of a block."""
    return [as_node(value) for value in node.args]


def operand_of(node: object, *targets: object) -> Node | None:
    """Return the first argument of a node that calls one of the targets, or else None."""
    if is_op(node, *targets) and isinstance(node.args[0], Node):
        return node.args[0]
    return None


# Fake values


def fake_value(value: object) -> object:
    """Return a node's fake value: a tensor, a size, a sequence of those, or None. A constant is its own value."""
    return value.meta.get("val") if isinstance(value, Node) else value


def fake_tensor(node: object) -> Tensor:
    """Return the fake tensor of a node that is known to give one."""
    return as_node(node).meta["val"]


def fake_tensors(node: Node) -> list[Tensor]:
    """Return the fake tensors that a node gives, whether there are none, one or several."""
    return tensors_in(node.meta.get("val"))


def fake_size(value: object) -> Size:
    """Return the value of an argument of type `SymInt`, which is an integer or a node that computes one."""
    size = fake_value(value)
    assert isinstance(size, int | torch.SymInt), f"{value!r} is not a size"
    return size


def shape_of(node: object) -> torch.Size:
    return fake_tensor(node).shape


def dtype_of(node: object) -> torch.dtype:
    return fake_tensor(node).dtype


def ndim_of(node: object) -> int:
    return fake_tensor(node).ndim


def is_tensor(node: object) -> bool:
    """Tell whether a value is a node that gives one tensor."""
    return isinstance(fake_value(node), Tensor)


def is_number(value: object) -> TypeGuard[float]:
    """Tell whether an argument is a constant int or float."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors in a nested value."""
    if isinstance(value, Tensor):
        return [value]
    if value is None or isinstance(value, SCALARS):
        return []
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


# Sizes, shapes and strides. These comparisons add no guard.


def same(a: object, b: object) -> bool:
    """Tell whether two sizes are equal for every input of the graph."""
    equal = a == b
    return equal if isinstance(equal, bool) else statically_known_true(equal)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def alike(a: object, b: object) -> bool:
    """Tell whether two nodes give tensors of the same shape, dtype and device."""
    x, y = fake_value(a), fake_value(b)
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return False
    return x.dtype == y.dtype and x.device == y.device and same_shape(x.shape, y.shape)


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Tell whether two tensors of one shape have the same strides. Axes of size 1 do not count."""
    return all(same(size, 1) or same(x, y) for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def expression(size: Size) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def symbols_in(value: object) -> list[sympy.Symbol]:
    """Return the symbols in a fake value's sizes, strides and offsets, in order of first use."""
    sizes: list[Size] = [value] if isinstance(value, torch.SymInt) else []
    for tensor in tensors_in(value):
        sizes += [*tensor.shape, *tensor.stride(), tensor.storage_offset()]
    found = [sorted(size.node.expr.free_symbols, key=str) for size in sizes if isinstance(size, torch.SymInt)]
    return list(dict.fromkeys(symbol for symbols in found for symbol in symbols))


# Users and results


def sole_user(node: Node) -> Node | None:
    """Return a node's user if it has exactly one."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def item_index(item: Node) -> int:
    """Return the index that a `getitem` node takes."""
    return cast(int, item.args[1])


def item_of(node: Node, index: int) -> Node | None:
    """Return the `getitem` node that takes this result of a node with several, if the graph uses it."""
    return next((user for user in node.users if user.target is operator.getitem and item_index(user) == index), None)


def item_source(item: object, index: int, *targets: object) -> Node | None:
    """Return the node that calls one of the targets and has `item` as its result number `index`, or else None."""
    if not is_op(item, operator.getitem) or item_index(item) != index:
        return None
    source = item.args[0]
    return source if is_op(source, *targets) else None


# Views


def is_last_axis(node: object, dim: object) -> bool:
    """Tell whether `dim` names the last axis of a node's tensor."""
    return dim in (-1, ndim_of(node) - 1)


def selects_rows(node: Node) -> bool:
    """Tell whether a node keeps some whole rows of a tensor, by a slice or by a list of indices along another axis."""
    if is_op(node, aten.slice):
        return not is_last_axis(first_input(node), arg(node, "dim"))
    if not is_op(node, aten.index):
        return False
    *leading, indices = cast(Sequence[Node | None], arg(node, "indices"))
    is_list = indices is not None and ndim_of(indices) == 1 and dtype_of(indices) in (torch.int32, torch.int64)
    return is_list and not any(leading) and not is_last_axis(first_input(node), len(leading))


class LastAxisSlice(NamedTuple):
    source: Node
    start: int
    length: int
    step: int


def last_axis_slice(node: object) -> LastAxisSlice | None:
    """Describe a slice of the last axis. This specializes the graph on the size of that axis."""
    if not is_op(node, aten.slice) or not is_last_axis(node, arg(node, "dim")):
        return None
    source = first_input(node)
    bounds = [arg(node, name) for name in ("start", "end", "step")]
    constants = [None if bound is None else int(fake_size(bound)) for bound in bounds]
    taken = range(int(shape_of(source)[-1]))[slice(*constants)]
    return LastAxisSlice(source, taken.start, len(taken), taken.step)


def axis_order(node: Node) -> list[int]:
    """Return, for each axis of a permuted or transposed tensor, the axis of the source that it comes from."""
    order = list(range(ndim_of(node)))
    if is_op(node, aten.numpy_T, aten.matrix_H):
        return order[::-1]
    if is_op(node, aten.mT):
        return [*order[:-2], order[-1], order[-2]]
    if is_op(node, aten.permute):
        return [order[axis] for axis in ints_arg(node, "dims")]
    a, b = (int_arg(node, "dim0"), int_arg(node, "dim1")) if is_op(node, aten.transpose) else (0, -1)
    order[a], order[b] = order[b], order[a]
    return order


# A graph's inputs and outputs


def inputs_of(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="placeholder")


def outputs_of(graph: Graph) -> list[Node]:
    """Return the nodes that a graph returns, in order and with repeats."""
    return [leaf for leaf in tree_leaves(graph.output_node().args) if isinstance(leaf, Node)]


def scale_groups(inputs: Iterable[Node]) -> list[list[Node]]:
    """Return the sets of weights among these inputs that share a global scale."""
    groups: dict[int, list[Node]] = {}
    for node in inputs:
        if "scale_group" in node.meta:
            groups.setdefault(node.meta["scale_group"], []).append(node)
    return [group for group in groups.values() if len(group) > 1]


def symbol_inputs(graph: Graph) -> dict[sympy.Symbol, Node]:
    """Return the first graph input that carries each symbolic size."""
    found = {}
    for node in reversed(inputs_of(graph)):
        size = fake_value(node)
        if isinstance(size, torch.SymInt) and expression(size).is_Symbol:
            found[expression(size)] = node
    return found
