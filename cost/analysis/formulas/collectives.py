"""The formula for all-reduce, the other collectives, and the ops between pipeline stages."""

from torch.fx import Node

from tensorcast._compat.fx_nodes import base_name
from tensorcast.cost.analysis.formulas.common import cost_of
from tensorcast.cost.analysis.sizes import node_bytes
from tensorcast.cost.model.work import KernelCall, Work
from tensorcast.graph.nodes import fake_value, first_input, is_op, op_of
from tensorcast.ops.collectives import all_gather, all_reduce, all_to_all, group_of, reduce_scatter
from tensorcast.ops.stages import TRANSFERS, enter_stage


@cost_of(all_reduce, all_gather, reduce_scatter, all_to_all)
def collective(node: Node) -> Work:
    ranks, stride = group_of(node.target, [fake_value(argument) for argument in node.args])
    message = node_bytes(first_input(node))
    tensor_bytes = node_bytes(node) if is_op(node, all_gather) else message
    call = KernelCall(base_name(op_of(node)), "bf16", (tensor_bytes, ranks, stride))
    return Work(0, calls=(call,), message=message, group=ranks, stride=stride)


@cost_of(*TRANSFERS)
def transfer(node: Node) -> Work:
    _, stride = group_of(node.target, [fake_value(argument) for argument in node.args])
    message = node_bytes(first_input(node))
    return Work(0, calls=(KernelCall("send", "bf16", (message, 2, stride)),), message=message, group=2, stride=stride)


@cost_of(enter_stage)
def stage_entry(node: Node) -> Work:
    return Work(0)
