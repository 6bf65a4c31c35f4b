"""Keeps one stage of a graph: it receives from the stage before, runs its own ops, and sends to the next.

Every rank still takes the whole graph's inputs and gets its results, so the code around the graph is the same on all.
"""

from collections.abc import Iterable

from torch.fx import Graph, GraphModule, Node

from tensorcast._compat.fake_tensors import hints
from tensorcast.config.parallel import ParallelConfig
from tensorcast.graph.aliasing import aliased_input, storages, written_by, written_storages
from tensorcast.graph.layouts import restore_layouts
from tensorcast.graph.meta import meta_of, module_of
from tensorcast.graph.nodes import aten, fake_tensor, first_input, inputs_of, is_op, is_tensor, op_name
from tensorcast.graph.rewrite import eliminate_dead_code, emit, substitute
from tensorcast.graph.sizes import Sizes
from tensorcast.ops.stages import TRANSFERS, broadcast, enter_stage, receive, send
from tensorcast.passes.context import PassContext
from tensorcast.passes.stages.assign import Assignment, is_owned_cache, is_view, memory_of
from tensorcast.utils.errors import TensorcastError


def _normalize(graph: Graph, sizes: Sizes) -> None:
    """Fix the layouts, compute sizes from the graph's inputs, and make readers of an in-place op read its operand."""
    restore_layouts(graph)
    for node in list(graph.nodes):
        meta_of(node).pop("pinned", None)
        if node.op == "call_function":  # a block takes only the graph's own sizes
            sizes.localize(node)
        written = aliased_input(node) if node.op == "call_function" and written_by(node) else None
        if written is not None:
            node.replace_all_uses_with(written)
    eliminate_dead_code(graph)


def _check_sendable(values: Iterable[Node], graph: Graph, sizes: Sizes) -> None:
    """Raise unless the other stages can allocate each of these values. All stages come to the same verdict."""
    written = written_storages(graph)
    seen: set[int] = set()
    for value in values:
        reason = None
        if is_owned_cache(value):
            reason = "it is a KV cache that layers of two stages use"
        elif not is_tensor(value):
            reason = "it is no tensor"
        elif not sizes.can_build(*fake_tensor(value).shape):
            reason = "its shape depends on the values of a tensor"
        elif value.op != "placeholder" and storages(value) & written & seen:
            reason = "it shares its memory with another such value, and is written to"
        if reason is not None:
            name = meta_of(value).get("name") or f"the result of {op_name(value.target)} in {module_of(value)!r}"
            raise TensorcastError(f"a pipeline cannot hand {name} to another stage, because {reason}")
        seen |= storages(value)


def _results(graph: Graph, assignment: Assignment) -> dict[Node, int]:
    """Return what the caller can see afterwards and only one stage has, with that stage. Owned caches stay there."""
    returned = map(memory_of, graph.output_node().all_input_nodes)
    written = [source for source in inputs_of(graph) if meta_of(source).get("written")]
    holders = {value: assignment.holder(value) for value in (*returned, *written) if not is_owned_cache(value)}
    return {value: stage for value, stage in holders.items() if stage is not None}


def _hoist_repeated_ops(graph: Graph, assignment: Assignment) -> Node:
    """Move the ops that belong to no stage before all others, and return the first of the others."""
    staged = set(assignment.stages)
    first = min(staged)
    for node in [node for node in graph.nodes if node > first and node.op != "output"]:
        if node in staged or not staged.isdisjoint(node.all_input_nodes):
            staged.add(node)
        else:
            first.prepend(node)
    return first


def _allocate_like(value: Node, before: Node, sizes: Sizes) -> Node:
    tensor = fake_tensor(value)
    strides = hints(tensor.stride())
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
    shape = sizes.build_shape(tensor.shape, before)
    return emit(before, aten.empty_permuted.default, shape, order, dtype=tensor.dtype, device=tensor.device)


def _keep_stage(graph: Graph, assignment: Assignment, stage: int, config: ParallelConfig, last_keeps: bool) -> None:
    """Insert a stage's transfers, and erase the ops of the other stages."""
    sizes = Sizes(graph)
    group = config.pipeline_parallel_size, config.stage_size
    results = _results(graph, assignment)
    _check_sendable(dict.fromkeys([*assignment.senders, *results]), graph, sizes)
    received = [value for value, senders in assignment.senders.items() if stage - 1 in senders]
    sent = [value for value, senders in assignment.senders.items() if stage in senders]
    first = _hoist_repeated_ops(graph, assignment)
    output = graph.output_node()

    local = {value: value for value in (*received, *sent, *results)}
    for value in local:
        if assignment.stages.get(value, stage) != stage:
            local[value] = _allocate_like(value, first, sizes)
            substitute(value, local[value])
    for value in received:
        emit(first, receive, local[value], stage - 1, *group)
    for value in sent:
        emit(output, send, local[value], stage + 1, *group)
    for value, holder in results.items():
        if not (last_keeps and holder == config.pipeline_parallel_size - 1):
            emit(output, broadcast, local[value], holder, *group)

    for node in reversed(graph.nodes):
        if (not node.users and is_view(node)) or assignment.stages.get(node, stage) != stage:
            graph.erase_node(node)
    eliminate_dead_code(graph)


def cut_stages(module: GraphModule, context: PassContext) -> None:
    """Keep this rank's stage, and mark the weights and KV caches that only other stages use."""
    program = context.program
    if program is None or module is not program.top or not program.stages:
        return
    graph = module.graph
    config = context.options.parallel
    _normalize(graph, Sizes(graph))
    stages = Assignment(graph, program.stages).stages
    for entry in [node for node in graph.nodes if is_op(node, enter_stage)]:
        substitute(entry, first_input(entry))
        graph.erase_node(entry)
    assignment = Assignment(graph, program.stages, stages)

    used = [source for source in inputs_of(graph) if source.users]
    _keep_stage(graph, assignment, config.stage_of(context.rank), config, program.last_stage_keeps_results)
    for source in used:
        if not source.users and meta_of(source).get("role") in ("parameter", "cache"):
            meta_of(source)["in_other_stage"] = True
    for name in [name for name in program.blocks if not program.calls(name)]:
        module.delete_submodule(name)
    context.applied.update(op_name(node.target).partition(".")[2] for node in graph.nodes if is_op(node, *TRANSFERS))
