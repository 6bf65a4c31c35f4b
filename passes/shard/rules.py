"""Sharding rules: which slices of an op's inputs does a rank need to compute one slice of its result?

`register_sharding` attaches a rule to an op. A rule is one of these:

- "pointwise": the result may be split along any axis. The inputs broadcast against it.
- "rowwise": the same, for any axis but the last.
- "replicated": the op needs its inputs whole, as does an op without a rule.
- A function `rule(axis, *args, **kwargs)` of the result's split axis and the op's fake arguments. It returns a dict
  from argument names to the axis of each that is split likewise, or None if the op cannot be split along `axis`.
- A `RangeRule`, for built-in ops such as `reshape`, whose inputs are split at other indices than their result.

An input that a rule does not name is needed whole. The split of a scan, which also returns its final state, is that of
its first result.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from torch.fx import Node
from torch.fx.node import map_arg

from tensorcast._compat.fx_nodes import OpOverload, parameters_of, written_parameters
from tensorcast.config.formats import parse_format
from tensorcast.graph.nodes import (
    arg,
    aten,
    axis_order,
    fake_tensors,
    fake_value,
    first_input,
    int_arg,
    is_op,
    is_pointwise,
    is_tensor,
    item_of,
    item_source,
    keyword_defaults,
    list_arg,
    ndim_of,
    node_arg,
    op_name,
    op_of,
    same,
    shape_of,
)
from tensorcast.ops.activation import gated_activation
from tensorcast.ops.attention import AttentionArgs, attention
from tensorcast.ops.linear import QUANTIZED_LINEARS
from tensorcast.ops.norm import layer_norm, rms_norm
from tensorcast.ops.recurrent import Decay
from tensorcast.ops.recurrent_conv import ConvInputs, causal_conv, paged_causal_conv
from tensorcast.ops.recurrent_delta import DeltaInputs, gated_delta_rule, paged_gated_delta_rule
from tensorcast.ops.recurrent_ops import recurrent_args, state_of
from tensorcast.ops.recurrent_ssd import SSDInputs, paged_ssd_scan, ssd_scan
from tensorcast.ops.registry import find_spec, register_sharding
from tensorcast.ops.rope import rope
from tensorcast.ops.spec import ShardingRule
from tensorcast.passes.linears import read_linear
from tensorcast.passes.shard.placement import Misaligned, Ranges, Split, indices, merged
from tensorcast.utils.errors import TensorcastError, first_line

InputSplits = list[tuple[Node, Split]]
HEAD_AXIS = 1  # of queries, keys and values: [batch, heads, tokens, head size]
SCAN_HEAD_AXIS = 2  # of a scan's inputs and result: [batch, tokens, heads, head size], and of a convolution's channels
STATE_HEAD_AXIS = 1
PLAIN_SCANS = gated_delta_rule, ssd_scan


@dataclass(frozen=True)
class RangeRule:
    """A built-in rule, which takes the node and the split of its result, and may move the split's ranges."""

    function: Callable[[Node, Split], InputSplits | None]

    def __call__(self, node: Node, split: Split) -> InputSplits | None:
        return self.function(node, split)


def _rule_for(*ops: OpOverload) -> Callable[[Callable[[Node, Split], InputSplits | None]], RangeRule]:
    def register(function: Callable[[Node, Split], InputSplits | None]) -> RangeRule:
        rule = RangeRule(function)
        for op in ops:
            register_sharding(op, rule)
        return rule

    return register


def _broadcast(node: Node, split: Split, operands: Iterable[Node | None]) -> InputSplits:
    """Split the operands that have the result's split axis. The others broadcast along it, and stay whole."""
    from_right = split.dim - ndim_of(node)
    found = []
    for operand in operands:
        if operand is None or not is_tensor(operand) or ndim_of(operand) < -from_right:
            continue
        if same(shape_of(operand)[from_right], shape_of(node)[from_right]):
            found.append((operand, split.on(ndim_of(operand) + from_right)))
    return found


@_rule_for(aten.expand.default)
def _pointwise(node: Node, split: Split) -> InputSplits:
    return _broadcast(node, split, node.all_input_nodes)


@_rule_for(aten.cat.default, aten.softmax.int)
def _along_other_axes(node: Node, split: Split) -> InputSplits | None:
    return None if int_arg(node, "dim") % ndim_of(node) == split.dim else _pointwise(node, split)


@_rule_for(aten.pad.default)
def _along_unpadded_axes(node: Node, split: Split) -> InputSplits | None:
    return _pointwise(node, split) if split.dim < ndim_of(node) - len(list_arg(node, "pad")) // 2 else None


@_rule_for(aten.matmul.default)
def _along_batch_axes(node: Node, split: Split) -> InputSplits | None:
    return _pointwise(node, split) if split.dim < ndim_of(node) - 2 else None


@_rule_for(aten.reshape.default, aten.unsqueeze.default)
def _reshape(node: Node, split: Split) -> InputSplits | None:
    """Split the input's axis that starts at the same element as the result's, as channels do for heads."""
    source = first_input(node)
    before = shape_of(source)
    after = shape_of(node)
    leading = math.prod(after[: split.dim])
    if same(leading, 0):  # a DP rank without tokens must reach the same plan as the others
        trailing = math.prod(after[split.dim :])
        candidates = [dim for dim in range(len(before)) if same(math.prod(before[dim:]), trailing)]
    else:
        candidates = [dim for dim in range(len(before)) if same(math.prod(before[:dim]), leading)]
    if not candidates or not isinstance(before[candidates[-1]], int):
        return None
    dim = candidates[-1]  # the other candidates have size 1
    if 0 in (dim, split.dim):  # heads that are merged with tokens could be split for one token, but not for more
        return None

    def source_index(index: int) -> int:
        if index * before[dim] % after[split.dim]:
            raise Misaligned
        return index * before[dim] // after[split.dim]

    return [(source, split.mapped(dim, source_index))]


@_rule_for(aten.transpose.int, aten.permute.default, aten.t.default)
def _permute(node: Node, split: Split) -> InputSplits:
    return [(first_input(node), split.on(axis_order(node)[split.dim]))]


@_rule_for(aten.slice.Tensor)
def _slice(node: Node, split: Split) -> InputSplits | None:
    source = first_input(node)
    if int_arg(node, "dim") % ndim_of(node) != split.dim:
        return [(source, split)]
    size = shape_of(source)[split.dim]
    start = arg(node, "start")
    if arg(node, "step") != 1 or not isinstance(start, int | None) or not isinstance(size, int):
        return None
    offset = range(size)[start:].start
    return [(source, split.mapped(split.dim, lambda index: index + offset))]


@_rule_for(aten.select.int)
def _select(node: Node, split: Split) -> InputSplits:
    source = first_input(node)
    removed = int_arg(node, "dim") % ndim_of(source)
    return [(source, split.on(split.dim + 1 if split.dim >= removed else split.dim))]


@_rule_for(aten.linear.default, *QUANTIZED_LINEARS.values())
def _column_parallel(node: Node, split: Split) -> InputSplits | None:
    """Split a linear's output features: each rank has some rows of the weight, and the whole input."""
    linear = read_linear(node)
    if linear is None or split.dim != ndim_of(node) - 1:
        return None
    found = [(tensor, split.on(0)) for tensor in (linear.weight, linear.global_scale, linear.bias) if tensor]
    if linear.format:
        scales, _ = split.for_scales(0, max(parse_format(linear.format).rows, 1))
        found += [(tensor, scales) for tensor in (linear.scale, linear.zero) if tensor]
    return found


def _kv_heads(query_heads: Ranges, group: int) -> Ranges:
    """Return the KV heads of a rank. Its query heads must form equal groups, so some KV heads may be repeated."""
    owners = (head // group for head in indices(query_heads))
    counts = [(kv_head, len(list(users))) for kv_head, users in itertools.groupby(owners)]
    local_group = math.gcd(*(count for _, count in counts))
    return merged((kv_head, kv_head + 1) for kv_head, count in counts for _ in range(count // local_group))


@_rule_for(attention)
def _attention(node: Node, split: Split) -> InputSplits | None:
    args: AttentionArgs[Node] = AttentionArgs.of(node)
    kv_heads = shape_of(args.k)[HEAD_AXIS]
    if split.dim != HEAD_AXIS or not isinstance(kv_heads, int):
        return None
    group = shape_of(args.q)[HEAD_AXIS] // kv_heads
    kv_split = Split(HEAD_AXIS, tuple(_kv_heads(own, group) for own in split.ranges))
    found = [
        (args.k, kv_split),
        (args.v, kv_split),
        *_broadcast(node, split, (args.q, args.mask, args.spans, args.key_bias)),
    ]
    if args.sinks is not None:
        found.append((args.sinks, split.on(0)))
    return found


def _on_axes(split: Split, *operands: tuple[Node | None, int]) -> InputSplits:
    return [(operand, split.on(axis)) for operand, axis in operands if operand is not None]


@_rule_for(causal_conv, paged_causal_conv)
def _convolution(node: Node, split: Split) -> InputSplits | None:
    args = recurrent_args(node)
    inputs: ConvInputs[Node] = args.inputs
    if split.dim != SCAN_HEAD_AXIS:
        return None
    return _on_axes(split, (inputs.x, 2), (inputs.weight, 0), (inputs.bias, 0), (state_of(args), 2))


def _scan_heads(
    node: Node, split: Split, grouped: tuple[Node, Node], *others: tuple[Node | None, int]
) -> InputSplits | None:
    """Split a scan by head. Each head of the `grouped` inputs serves several, as a KV head does."""
    args = recurrent_args(node)
    decay: Decay[Node] = args.decay
    heads, groups = shape_of(decay.dt)[SCAN_HEAD_AXIS], shape_of(grouped[0])[SCAN_HEAD_AXIS]
    if split.dim != SCAN_HEAD_AXIS or not isinstance(groups, int):
        return None
    by_group = Split(SCAN_HEAD_AXIS, tuple(_kv_heads(own, heads // groups) for own in split.ranges))
    by_head = _on_axes(
        split, *others, (decay.dt, 2), (decay.a, 0), (decay.dt_bias, 0), (state_of(args), STATE_HEAD_AXIS)
    )
    return [*by_head, *((operand, by_group) for operand in grouped)]


@_rule_for(gated_delta_rule, paged_gated_delta_rule)
def _delta_rule(node: Node, split: Split) -> InputSplits | None:
    inputs: DeltaInputs[Node] = recurrent_args(node).inputs
    return _scan_heads(node, split, (inputs.q, inputs.k), (inputs.v, 2), (inputs.beta, 2))


@_rule_for(ssd_scan, paged_ssd_scan)
def _ssd(node: Node, split: Split) -> InputSplits | None:
    inputs: SSDInputs[Node] = recurrent_args(node).inputs
    return _scan_heads(node, split, (inputs.b, inputs.c), (inputs.x, 2), (inputs.skip, 0))


def final_state_split(node: Node, split: Split) -> tuple[Node, Split] | None:
    """If a node is a scan whose final state is used, return that state with the split that the scan's gives it."""
    final = item_of(node, 1) if is_op(node, *PLAIN_SCANS) else None
    return None if final is None else (final, split.on(STATE_HEAD_AXIS))


_FIRST_RESULT = RangeRule(lambda node, split: [(first_input(node), split)])


@_rule_for(aten.index_copy_.default)
def _cache_write(node: Node, split: Split) -> InputSplits | None:
    if int_arg(node, "dim") % ndim_of(node) == split.dim:
        return None
    return [(first_input(node), split), (node_arg(node, "source"), split)]


register_sharding(aten.clone.default, "pointwise")
register_sharding(gated_activation, "pointwise")
register_sharding(rms_norm, "rowwise")
register_sharding(layer_norm, "rowwise")
register_sharding(rope, "rowwise")


def _bad_rule(node: Node, problem: str) -> TensorcastError:
    return TensorcastError(f"the sharding rule of {op_name(node.target)} {problem}")


def _split_argument(node: Node, split: Split, name: object, axis: object) -> InputSplits:
    """Check one entry of the dict that a user's rule has returned, and return the splits that it asks for."""
    names = parameters_of(node.target)
    if not isinstance(name, str) or name not in names:
        raise _bad_rule(node, f"names {name!r}, but the op's arguments are {', '.join(names)}")
    found = []
    for tensor in list_arg(node, name):
        if tensor is None or axis is None:
            continue
        if not isinstance(tensor, Node) or not is_tensor(tensor):
            raise _bad_rule(node, f"splits {name}, which is not a tensor")
        shape = shape_of(tensor)
        if isinstance(axis, bool) or not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
            raise _bad_rule(node, f"splits axis {axis!r} of {name}, which has {len(shape)} axes")
        size = shape_of(node)[split.dim]
        if same(shape[axis], size):
            found.append((tensor, split.on(axis % len(shape))))
        elif not same(shape[axis], 1):  # an axis of size 1 broadcasts
            raise _bad_rule(node, f"splits axis {axis} of {name}, whose size is {shape[axis]} and not {size}")
    return found


def _tensors_named(node: Node, names: Iterable[str]) -> set[Node]:
    return {tensor for name in names for tensor in list_arg(node, name) if isinstance(tensor, Node)}


def _apply_function(rule: Callable[..., object], node: Node, split: Split) -> InputSplits | None:
    args, kwargs = map_arg(node.args, fake_value), map_arg(node.kwargs, fake_value)  # type: ignore[arg-type]
    kwargs = {**keyword_defaults(node, rule), **kwargs}
    try:
        axes = rule(split.dim, *args, **kwargs)
    except Exception as error:
        call = f"rule(axis, {', '.join(parameters_of(node.target))})"
        raise _bad_rule(node, f"failed as {call}: {type(error).__name__}: {first_line(error)}") from error
    if axes is None:
        return None
    if not isinstance(axes, Mapping):
        raise _bad_rule(node, f"must return None or a dict from argument names to axes, not {axes!r}")
    found = [pair for name, axis in axes.items() for pair in _split_argument(node, split, name, axis)]
    if not found:
        return None  # with whole inputs, every rank computes the whole result
    whole = _tensors_named(node, [name for name in parameters_of(node.target) if axes.get(name) is None])
    return None if any(tensor in whole for tensor, _ in found) else found


def rule_of(node: Node) -> ShardingRule | None:
    """Return the rule of a node's op. An op that torch tags as pointwise needs no registered one."""
    if item_source(node, 0, *PLAIN_SCANS):
        return _FIRST_RESULT
    spec = find_spec(node.target)
    if spec is not None and spec.sharding is not None:
        return spec.sharding
    return "pointwise" if spec is not None and is_pointwise(node) else None


def why_no_rule_applies(node: Node) -> str | None:
    """Return why an op cannot be split along any axis, or None if it has a rule that may apply."""
    rule = rule_of(node)
    if rule is None:
        return "it has no sharding rule"
    if rule == "replicated":
        return "its sharding rule is 'replicated'"
    if not (is_tensor(node) or is_op(node, *PLAIN_SCANS)):
        return "sharding rules apply only to ops with one result"
    if not isinstance(rule, RangeRule) and written_parameters(op_of(node)):
        return "sharding rules do not apply to ops that write to an argument"
    return None


def input_splits(node: Node, split: Split) -> dict[Node, Split] | None:
    """Return the input splits from which a node computes this split of its result, or None if it cannot."""
    if why_no_rule_applies(node) or not isinstance(fake_tensors(node)[0].shape[split.dim], int):
        return None
    rule = rule_of(node)
    if isinstance(rule, RangeRule):
        found = rule(node, split)
    elif callable(rule):
        found = _apply_function(rule, node, split)
    elif rule == "rowwise" and split.dim == ndim_of(node) - 1:
        found = None
    else:
        found = _pointwise(node, split)
    if found is None or len(dict(found)) != len(set(found)):  # one input would be split in two ways
        return None
    return dict(found)
