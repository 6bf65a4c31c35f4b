"""Finds where a scale for each input channel of a linear can be folded, so that the model computes the same.

The source is a norm, an earlier linear or a product with a learned vector. Its channels are followed forward as a
tensor of channel numbers, through the ops that commute with a positive scale: views, products, ReLU and attention's
values. A channel can be scaled if only linears read it in the end, and those take the inverse into their columns.
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from tensorcast.calibration.sites import parameter_name
from tensorcast.calibration.values import Factor
from tensorcast.graph.aliasing import weight_source, written_by
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import aten, dtype_of, fake_tensor, is_op, is_tensor, ndim_of, shape_of
from tensorcast.ops.activation import GatedArgs, gated_activation
from tensorcast.ops.attention import AttentionArgs, attention
from tensorcast.ops.moe import MoEArgs, moe
from tensorcast.ops.norm import LayerNormArgs, RMSNormArgs, layer_norm, rms_norm
from tensorcast.passes.linears import read_linear

RESHAPES = aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze
REARRANGEMENTS = (
    *(aten.transpose, aten.permute, aten.t, aten.expand, aten.slice, aten.select, aten.narrow),
    *(aten.split, aten.split_with_sizes, aten.chunk, aten.unbind, operator.getitem),
)
ELEMENTWISE = aten.to, aten.contiguous, aten.clone, aten.detach, aten.dropout, aten.relu, aten.leaky_relu, aten.neg

Channels = Tensor | list[Tensor]  # for each element of a value, the source's channel that it is proportional to


class Axis(NamedTuple):
    """One axis of a parameter that nothing but one op reads."""

    name: str
    shape: tuple[int, ...]  # the parameter's, with 1 for the other axes
    offset: float = 0.0  # a norm's gain is offset + weight

    def factor(self, values: Tensor) -> Factor:
        return Factor(values.reshape(self.shape), self.offset)


@dataclass
class Fold:
    """The parameters that change when a site's input channels are divided by scales."""

    source: list[Axis]  # these are divided, with one scale for each of the source's channels
    readers: list[tuple[Axis, Tensor]]  # these are multiplied; the tensor has the source's channel of each column
    channels: Tensor  # the source's channel of each column of the site's input
    is_free: Tensor  # for each of the source's channels, whether it may be scaled

    def factors(self, scales: Tensor) -> list[tuple[str, Factor]]:
        """Return the changes of the parameters, given a scale for each of the source's channels."""
        divided = [(axis.name, axis.factor(1 / scales)) for axis in self.source]
        return divided + [(axis.name, axis.factor(scales[channels])) for axis, channels in self.readers]


def own_axis(value: object, axis: int, offset: float = 0.0) -> Axis | None:
    """Describe an axis of a value, if that is a parameter or a transpose of one, and has no other use."""
    name = parameter_name(value)
    source = weight_source(value)
    if name is None or source is None or not isinstance(value, Node) or not dtype_of(value).is_floating_point:
        return None
    view, parameter = fake_tensor(value), fake_tensor(source)
    node = value
    while len(node.users) == 1 and node is not source:
        (node,) = node.all_input_nodes
    if len(node.users) != 1 or view.numel() != parameter.numel() or meta_of(source)["owned"].head:
        return None
    layouts = list(zip(parameter.shape, parameter.stride(), strict=True))
    wanted = view.shape[axis], view.stride(axis)
    if layouts.count(wanted) != 1:
        return None
    return Axis(name, tuple(layout[0] if layout == wanted else 1 for layout in layouts), offset)


def _source_axes(node: Node) -> list[Axis] | None:
    """Return the parameters that scale each channel of a node's result, if it has such."""
    layer = read_linear(node)
    if layer is not None:
        axes = [own_axis(value, 0) for value in (layer.weight, layer.bias) if value is not None]
    elif is_op(node, rms_norm):
        rms = RMSNormArgs.of(node)
        axes = [own_axis(rms.weight, -1, rms.offset)]
    elif is_op(node, layer_norm):
        norm = LayerNormArgs.of(node)
        axes = [own_axis(norm.weight, -1), *([] if norm.bias is None else [own_axis(norm.bias, -1)])]
    elif is_op(node, aten.mul.Tensor):
        vectors = [x for x in node.all_input_nodes if parameter_name(x) and shape_of(x) == shape_of(node)[-1:]]
        axes = [own_axis(vector, 0) for vector in vectors[:1]]
    else:
        return None
    found = [axis for axis in axes if axis is not None]
    is_whole = all(torch.Size(axis.shape).numel() == shape_of(node)[-1] for axis in found)
    return found if found and len(found) == len(axes) and is_whole else None


def _scalable_operands(node: Node) -> list[Node]:
    """Return the operands of which any one can pass a scale on to a node's result."""
    if is_op(node, *RESHAPES, *REARRANGEMENTS, *ELEMENTWISE, aten.div.Tensor):
        operands = [node.args[0]]
    elif is_op(node, aten.mul.Tensor):
        operands = list(node.args)
    elif is_op(node, gated_activation):
        operands = [GatedArgs.of(node).up]
    elif is_op(node, attention):
        operands = [AttentionArgs.of(node).v]
    else:
        return []
    if (is_tensor(node) and not dtype_of(node).is_floating_point) or is_op(node, aten.view.dtype):
        return []
    return [x for x in operands if isinstance(x, Node) and node.args.count(x) == 1]


def _pass_on(node: Node, channels: Channels) -> Channels:
    """Return the channels of a node's result, given those of its scalable operand."""
    if is_op(node, *REARRANGEMENTS):
        assert callable(node.target)
        return node.target(channels, *node.args[1:], **node.kwargs)
    assert isinstance(channels, Tensor)
    if is_op(node, *RESHAPES):
        return channels.reshape(shape_of(node))
    if is_op(node, attention):
        heads = shape_of(node)[1]
        return channels[:, :, :1].repeat_interleave(heads // channels.shape[1], 1).expand(shape_of(node))
    return channels.expand(shape_of(node))


def _is_constant_along(channels: Tensor, axis: int) -> bool:
    return channels.stride(axis) == 0 or torch.equal(channels, channels.narrow(axis, 0, 1).expand_as(channels))


def _columns(channels: Channels) -> Tensor | None:
    """Return the channel of each column, if all rows agree."""
    if not isinstance(channels, Tensor) or not channels.numel():
        return None
    while channels.ndim > 1 and _is_constant_along(channels, 0):
        channels = channels[0]
    return channels.long() if channels.ndim == 1 else None


def _reader_axis(node: Node, x: Node) -> Axis | None:
    """Return the columns of the weight that a node multiplies x by, if that is its only use of x."""
    layer = read_linear(node)
    if node.args.count(x) != 1:
        return None
    if layer is not None and layer.x is x:
        return own_axis(layer.weight, -1)
    if is_op(node, moe) and MoEArgs.of(node).x is x:
        return own_axis(MoEArgs.of(node).up.weight, -1)
    return None


def _can_pass(node: Node, operand: Node, channels: Channels) -> bool:
    if operand not in _scalable_operands(node) or any(
        x is not operand and not is_tensor(x) for x in node.all_input_nodes
    ):
        return False
    return not is_op(node, attention) or (isinstance(channels, Tensor) and _is_constant_along(channels, 2))


def _follow(source: Node, axes: list[Axis], x: Node) -> Fold | None:
    """Follow a source's channels to all their readers. Return the fold, if it can scale some of x."""
    count = shape_of(source)[-1]
    reached: dict[Node, Channels] = {source: torch.arange(count, dtype=torch.int32).expand(shape_of(source))}
    is_free = torch.ones(count, dtype=torch.bool)
    readers = []
    pending = set(source.users)
    while pending:
        node = min(pending)
        pending.remove(node)
        if written_by(node):
            return None
        for operand in [operand for operand in node.all_input_nodes if operand in reached]:
            channels = reached[operand]
            axis = _reader_axis(node, operand)
            columns = None if axis is None else _columns(channels)
            if axis is not None and columns is not None:
                readers.append((axis, columns))
            elif node not in reached and _can_pass(node, operand, channels):
                reached[node] = _pass_on(node, channels)
                pending.update(node.users)
            else:
                for part in [channels] if isinstance(channels, Tensor) else channels:
                    distinct = part[tuple(slice(None) if stride else slice(1) for stride in part.stride())]
                    is_free[distinct.flatten()] = False
    columns = _columns(reached[x]) if x in reached else None
    if columns is None or not is_free[columns].any():
        return None
    return Fold(axes, readers, columns, is_free)


def find_fold(x: Node) -> Fold | None:
    """Return how to fold a scale for each channel of x into the nearest op before it that can take one."""
    candidates = [x]
    for node in candidates:
        axes = _source_axes(node) if is_tensor(node) and ndim_of(node) else None
        fold = None if axes is None else _follow(node, axes, x)
        if fold is not None:
            return fold
        candidates += [operand for operand in _scalable_operands(node) if operand not in candidates]
    return None


@dataclass
class ExpertFold:
    """The parameters that change when the channels between each expert's two projections are divided by scales."""

    pairing: str  # as in `Gate`
    up: list[tuple[Axis, Axis]]  # of the first projection and its bias: the axes of the experts and of the rows
    down: tuple[Axis, Axis]  # the axes of the experts and of the columns

    def factors(self, scales: Tensor) -> list[tuple[str, Factor]]:
        """Return the changes of the parameters, given scales [E, channels]. The gate's rows stay as they are."""
        rows = 1 / scales
        if self.pairing != "none":
            rows = torch.stack([torch.ones_like(rows), rows], 1 if self.pairing == "halves" else 2).flatten(1)
        return [*(_over_two_axes(rows, *axes) for axes in self.up), _over_two_axes(scales, *self.down)]


def _over_two_axes(values: Tensor, first: Axis, second: Axis) -> tuple[str, Factor]:
    is_in_order = first.shape >= second.shape  # each shape has one size above 1
    shape = torch.broadcast_shapes(first.shape, second.shape)
    return first.name, Factor((values if is_in_order else values.T).reshape(shape))


def find_expert_fold(node: Node) -> ExpertFold | None:
    """Return how to fold scales between the projections of the op `moe`, if its gate commutes with them."""
    args = MoEArgs.of(node)
    gate = args.gate
    if gate.limit or gate.offset or (gate.pairing == "none" and gate.activation != "relu"):
        return None
    wanted = [(args.down.weight, 2), *((value, 1) for value in (args.up.weight, args.up.bias) if value is not None)]
    found = []
    for value, axis in wanted:
        experts, channels = own_axis(value, 0), own_axis(value, axis)
        if experts is None or channels is None:
            return None
        found.append((experts, channels))
    return ExpertFold(gate.pairing, found[1:], found[0])
