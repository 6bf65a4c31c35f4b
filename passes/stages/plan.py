"""Divides a graph's layers among the stages of a pipeline.

Every graph of a model must get the same division, because a rank holds only its own stage's weights. So it depends only
on the layers and on which of them share a KV cache, and the fusions that follow cannot reach across two stages.
"""

import warnings
from collections.abc import Iterator, Mapping

from torch.fx import Graph, GraphModule, Node

from tensorcast.config.parallel import ParallelConfig
from tensorcast.graph.aliasing import storages, written_storages
from tensorcast.graph.layers import find_layers, layers_sharing_caches, member_of, tied_layers, weights_of
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import aten, fake_value, is_op, is_tensor, ndim_of, tensors_in
from tensorcast.graph.program import Program
from tensorcast.graph.rewrite import emit, substitute
from tensorcast.ops.attention import ATTENTIONS, attention_args
from tensorcast.ops.stages import enter_stage
from tensorcast.passes.context import PassContext
from tensorcast.passes.stages.assign import Assignment
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.module_paths import list_member


def _layers_sharing_keys(graph: Graph, numbers: Mapping[str, int]) -> Iterator[tuple[int, int]]:
    """Yield each layer that projects keys or values, with a later one that attends to them.

    With a KV cache those layers share it, so they stay together in a graph without one too.
    """
    for attention in graph.nodes:
        reader = numbers.get(member_of(attention) or "") if is_op(attention, *ATTENTIONS) else None
        if reader is None:
            continue
        pending = list(attention_args(attention).caches)
        seen = set(pending)
        for node in pending:
            if any(ndim_of(weight) > 1 for weight in weights_of(node)):
                yield numbers.get(member_of(node) or "", reader), reader
                continue
            sources = [
                source for source in node.all_input_nodes if source not in seen and tensors_in(fake_value(source))
            ]
            seen.update(sources)
            pending += sources


def _divide_layers(graph: Graph, config: ParallelConfig) -> dict[str, int]:
    """Return the stage of each layer of a flat graph, by its path."""
    numbers = {path: number for number, path in enumerate(find_layers(graph))}
    tied = tied_layers([*layers_sharing_caches(graph, numbers), *_layers_sharing_keys(graph, numbers)])
    stages = config.stage_layers(len(numbers), tied)
    return {path: stage for stage, own in enumerate(stages) for path, number in numbers.items() if number in own}


def blocks_across_stages(program: Program, context: PassContext) -> set[str]:
    """Return the blocks of which one call has ops of two stages, as where a layer ends with a norm."""
    try:
        stages = _divide_layers(program.inlined().graph, context.options.parallel)
    except TensorcastError:  # `plan_stages` reports it
        return set()
    crossed = set()
    for call in program.top.graph.find_nodes(op="call_module"):
        members = map(list_member, meta_of(call)["modules"].values())
        if len({stages[member] for member in members if member in stages}) > 1:
            crossed.add(str(call.target))
    return crossed


def _is_language_model(graph: Graph) -> bool:
    has_head = any(meta_of(node).get("part") == "head" for node in graph.nodes)
    return has_head and any(is_op(node, aten.embedding) for node in graph.nodes)


def _mark_entries(graph: Graph, assignment: Assignment) -> None:
    """Pass each value that the next stage reads through `enter_stage`, unless something may write to it."""
    written = written_storages(graph)
    for value in assignment.senders:
        if value not in assignment.stages or not is_tensor(value) or storages(value) & written:
            continue
        stage = assignment.stages[value]
        later: list[Node] = sorted(user for user in value.users if assignment.stages.get(user, stage) > stage)
        if later:
            entry = emit(later[0], enter_stage, value, min(assignment.stages[user] for user in later))
            pinned = meta_of(value).get("pinned")
            substitute(value, entry, later)
            if pinned is not None:  # the earlier users may observe its strides too
                meta_of(value)["pinned"] = pinned


def plan_stages(module: GraphModule, context: PassContext) -> int:
    """Record the stage of each layer on the program, and return the number of stages."""
    program = context.program
    if program is None or module is not program.top:
        return 0
    config = context.options.parallel
    flat = program.inlined().graph
    try:
        program.stages = _divide_layers(flat, config)
    except TensorcastError as error:
        if _is_language_model(flat):
            raise
        # After a graph break, or in an encoder, this may be only a small part of the model.
        reason = f"every stage runs this graph whole, because {error}"
        context.skip(module.graph.output_node(), reason)
        warnings.warn(f"tensorcast: {reason}", stacklevel=1)
        return 0
    if context.options.target == "triton":  # an estimate cuts its cost graph instead
        _mark_entries(module.graph, Assignment(module.graph, program.stages))
    return config.pipeline_parallel_size
