"""Normal forms for in-place ops. After them, only a node's position orders it against a write."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tensorcast._torch import unset_fake_temporarily
from tensorcast.graph.aliasing import aliased_input, storages, written_by, written_storages
from tensorcast.graph.nodes import alike, args_of, aten, expression, inputs_of, is_op, is_tensor, sole_user, val
from tensorcast.graph.rewrite import emit, substitute
from tensorcast.graph.sizes import Sizes


def fold_constants(module: GraphModule) -> None:
    """`torch.tensor(..., device=...)` is traced as a copy from the host, which a CUDA graph cannot hold."""
    for fresh in module.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        constant, last = args_of(fresh)[0], fresh
        while is_op(sole_user(last), aten.to, aten._to_copy, aten.detach_):
            last = sole_user(last)
        if constant.op == "get_attr" and sole_user(constant):
            with unset_fake_temporarily():
                setattr(module, constant.target, getattr(module, constant.target).to(val(last).device, val(last).dtype))
            constant.meta["val"] = val(last).new_empty(val(last).shape)
            substitute(last, emit(last, aten.clone.default, constant))
            while last is not constant:
                last, erased = args_of(last)[0], last
                module.graph.erase_node(erased)


def mark_written_inputs(graph: Graph) -> None:
    written = written_storages(graph)
    for node in inputs_of(graph):
        node.meta["written"] = bool(storages(node) & written)


def _out_of_place(node: Any) -> Any:
    """The functional twin of a pointwise write to a temporary that nothing else can see afterwards."""
    target, name = node.args[0], node.target._opname
    twin = getattr(getattr(aten, name[:-1], None), node.target._overloadname, None)
    if (
        node.target.namespace != "aten"
        or not name.endswith("_")
        or torch.Tag.pointwise not in getattr(twin, "tags", ())
    ):
        return None
    if target.op != "call_function" or aliased_input(target):
        return None
    if any(user is not node and (user > node or aliased_input(user) is target) for user in target.users):
        return None
    new = emit(node, twin, *node.args, **node.kwargs)
    return new if alike(new, node) else None


def simplify_writes(graph: Graph) -> None:
    for node in list(graph.nodes):
        targets = written_by(node)
        if len(targets) != 1 or not is_tensor(node) or storages(node) != storages(*targets):
            continue
        if targets[0] is node.args[0] and (new := _out_of_place(node)):
            substitute(node, new)
            graph.erase_node(node)
        elif alike(node, targets[0]):
            node.replace_all_uses_with(targets[0])


def defer_counters(graph: Graph, sizes: Sizes) -> None:
    """Each layer of a static cache advances its own length. Do them all in one kernel, after their last readers."""
    last_use: dict[int, Node] = {s: node for node in graph.nodes for s in storages(*node.all_input_nodes)}
    groups: defaultdict[Any, list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        counter, step = args_of(node)
        plain = type(val(step)) in (int, torch.SymInt) and sizes.can_build(val(step)) and not node.kwargs
        if plain and counter.op == "placeholder" and all(last_use[s] is node for s in storages(counter)):
            groups[expression(val(step)), val(counter).dtype, val(counter).device].append(node)
    end = graph.output_node()
    for nodes in groups.values():
        step = sizes.build(val(nodes[0].args[1]), end)
        emit(end, aten._foreach_add_.Scalar, [node.args[0] for node in nodes], step)
        for node in nodes:
            graph.erase_node(node)
