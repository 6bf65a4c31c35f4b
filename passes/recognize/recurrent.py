"""Moves the small ops before a scan into it: the gates of its decay and of beta, and the repetition of its heads."""

from torch.fx import Node

from tensorcast.graph.aliasing import aliased_input
from tensorcast.graph.nodes import (
    arg,
    aten,
    fake_tensor,
    first_input,
    is_op,
    ndim_of,
    operand_of,
    same,
    same_layout,
    same_shape,
    shape_of,
)
from tensorcast.graph.rewrite import Replacement, erase_dead, nodes_in
from tensorcast.ops.recurrent import Decay
from tensorcast.ops.recurrent_delta import (
    DeltaInputs,
    gated_delta_rule,
    paged_gated_delta_rule,
)
from tensorcast.ops.recurrent_ops import recurrent_args
from tensorcast.ops.recurrent_ssd import paged_ssd_scan, ssd_scan
from tensorcast.passes.matchers import before_upcast, tensor_orders, with_constant
from tensorcast.passes.registry import node_rewrite

HEAD_AXIS = 2
SOFTPLUS_DEFAULTS = 1, 20  # its beta and its threshold


def _before_round_trip(node: Node) -> Node:
    """Return the earliest value of which this is an identical view, as after an expand and a select."""
    found = source = node
    while viewed := aliased_input(source):
        source = viewed
        ours, theirs = fake_tensor(node), fake_tensor(source)
        if same_shape(ours.shape, theirs.shape) and same_layout(ours, theirs):
            found = source if same(ours.storage_offset(), theirs.storage_offset()) else found
    return found


def _is_per_head(vector: Node, per_token: Node) -> bool:
    return ndim_of(per_token) == 3 and same_shape(shape_of(vector), shape_of(per_token)[-1:])


def _with_gate(decay: Decay[Node]) -> Decay[Node]:
    """Match a log decay that is given as A * softplus(dt + dt_bias)."""
    if decay != Decay(decay.dt):
        return decay
    for rates, steps in tensor_orders(before_upcast(decay.dt), aten.mul.Tensor):
        is_softplus = is_op(steps, aten.softplus) and (arg(steps, "beta"), arg(steps, "threshold")) == SOFTPLUS_DEFAULTS
        if not (is_softplus and _is_per_head(rates, steps)):
            continue
        for dt, bias in tensor_orders(first_input(steps), aten.add.Tensor):
            if _is_per_head(bias, dt) and same_shape(shape_of(dt), shape_of(steps)):
                return Decay(before_upcast(dt), rates, before_upcast(bias), softplus=True)
        return Decay(before_upcast(first_input(steps)), rates, softplus=True)
    return decay


def _with_log_rates(decay: Decay[Node]) -> Decay[Node]:
    """Match an A that is -exp(a)."""
    if decay.a is None or decay.a_is_log:
        return decay
    logs = operand_of(operand_of(_before_round_trip(decay.a), aten.neg), aten.exp)
    return decay if logs is None else decay._replace(a=before_upcast(logs), a_is_log=True)


def _with_beta_gate(inputs: DeltaInputs[Node]) -> DeltaInputs[Node]:
    """Match a beta that is a sigmoid, or a multiple of one."""
    if inputs.beta_sigmoid:
        return inputs
    beta = before_upcast(inputs.beta)
    beta, factor = with_constant(beta, aten.mul.Tensor) or (beta, 1.0)
    logits = operand_of(beta, aten.sigmoid)
    if logits is None:
        return inputs
    return inputs._replace(beta=before_upcast(logits), beta_sigmoid=True, beta_scale=inputs.beta_scale * factor)


def _before_repeated_heads(node: Node) -> Node:
    """Match `repeat_interleave` along the heads, or the same as an expand and a reshape."""
    if is_op(node, aten.repeat_interleave.self_int) and arg(node, "dim") in (HEAD_AXIS, HEAD_AXIS - 4):
        return first_input(node)
    unsqueezed = operand_of(operand_of(node, aten.reshape), aten.expand)
    if not is_op(unsqueezed, aten.unsqueeze) or arg(unsqueezed, "dim") not in (HEAD_AXIS + 1, HEAD_AXIS - 4):
        return node
    source = first_input(unsqueezed)
    before, after = shape_of(source), shape_of(node)
    return source if same_shape((*before[:HEAD_AXIS], *before[3:]), (*after[:HEAD_AXIS], *after[3:])) else node


def _with_grouped_heads(inputs: DeltaInputs[Node]) -> DeltaInputs[Node]:
    q, k = map(_before_repeated_heads, (inputs.q, inputs.k))
    return inputs._replace(q=q, k=k) if same_shape(shape_of(q), shape_of(k)) else inputs


@node_rewrite("scan_gates", stage="recognize")
def absorb_scan_gates(node: Node) -> Node | None:
    """Give a scan the raw projections of its gates, so that no kernel runs between them and it."""
    if not is_op(node, gated_delta_rule, paged_gated_delta_rule, ssd_scan, paged_ssd_scan):
        return None
    args = recurrent_args(node)
    if isinstance(args.inputs, DeltaInputs):
        args = args.replace(inputs=_with_grouped_heads(_with_beta_gate(args.inputs)), decay=_with_gate(args.decay))
    else:  # a decode step expands these, and every graph must read and shard the parameters in the same way
        args.inputs = args.inputs._replace(skip=args.inputs.skip and _before_round_trip(args.inputs.skip))
        args.decay = args.decay._replace(dt_bias=args.decay.dt_bias and _before_round_trip(args.decay.dt_bias))
    flat = args.replace(decay=_with_log_rates(args.decay)).flat()
    if flat == node.args:
        return None
    Replacement([node], nodes_in(flat)).check_user_kernels(node.target)
    absorbed = node.all_input_nodes
    node.args = flat
    erase_dead(absorbed)
    return node
