"""The stages of a compilation, and the declarations of the rewrites that work on a whole graph.

capture         trace to ATen ops, canonicalize, plan the quantization, and outline repeated layers as blocks
recognize       find norms, RoPE, attention, gates and experts (declared in passes/recognize)
quantize        replace linears and experts by quantized ones
shard           keep this rank's part of each op, and insert all-reduce and the other collectives
quantize_cache  store the KV cache in 8 bits
fuse            join ops into the fused ops that have kernels (declared in passes/fuse)
pipeline        keep this rank's stage of a pipeline, and insert the sends and receives
finish          restore the layouts that a caller can observe, and check the placements
schedule        move independent work next to the collectives
lower           rewrite the flat graph of kernels; an estimate leaves this stage out
"""

from collections.abc import Callable

from torch.fx import Graph, GraphModule

from tensorcast.config.formats import Scheme
from tensorcast.config.options import Options
from tensorcast.graph.blocks import outline_blocks
from tensorcast.graph.canonicalize import canonicalize
from tensorcast.graph.hidden_states import return_hidden_states
from tensorcast.graph.layouts import pin_layouts, restore_layouts
from tensorcast.graph.repeat import repeat_layers
from tensorcast.graph.streams import densify_streams
from tensorcast.lowering.donation import donate_residuals
from tensorcast.lowering.kernel_selection import any_user_kernel, mark_user_kernels
from tensorcast.lowering.narrowing import narrow_linears
from tensorcast.lowering.overlap import begin_collectives, hoist_independent_work
from tensorcast.passes import fuse, recognize, weight_copies  # noqa: F401 (importing them declares their rewrites)
from tensorcast.passes.context import PassContext
from tensorcast.passes.fuse.paged import sink_paged_masks
from tensorcast.passes.linears import mark_parts
from tensorcast.passes.patterns import register_rewrite
from tensorcast.passes.quantize import plan_schemes, quantize_linears
from tensorcast.passes.quantize_cache import quantize_caches
from tensorcast.passes.registry import ALL_OTHERS, GraphFunction, Rewrite, declare, graph_rewrite
from tensorcast.passes.shard import check_placements, shard_tensors
from tensorcast.passes.stages import blocks_across_stages, cut_stages, plan_stages

# `register_rewrite` is exported from here, because it needs all built-in rewrites to be declared.
__all__ = ["SWITCHES", "has_stage", "register_rewrite"]

SWITCHES = ("kernels", "inductor", "lone_ranks", "recurrent_ops")  # what `disable` takes besides stages and rewrites


def has_stage(stage: str, options: Options) -> bool:
    """Tell whether a built-in stage is part of a compilation with these options."""
    if stage == "pipeline":  # an estimate describes all stages, and cuts its cost graph instead
        return options.has_pipeline and options.target == "triton"
    return stage != "quantize_cache" or bool(options.kv_cache)


def _on_graph(function: Callable[[Graph], int | None]) -> GraphFunction:
    """Adapt a function of a graph, which returns its count or None."""
    return lambda module, _: function(module.graph)


@graph_rewrite("canonicalize", stage="capture", before=ALL_OTHERS, required="every pass relies on its canonical forms")
def _canonicalize(module: GraphModule, _: PassContext) -> int:
    before = set(module.graph.nodes)
    canonicalize(module)
    return len(before.difference(module.graph.nodes))


graph_rewrite("densify_streams", stage="capture")(_on_graph(densify_streams))
graph_rewrite("sink_paged_masks", stage="capture", after="densify_streams")(_on_graph(sink_paged_masks))


@graph_rewrite(
    "mark_parts",
    stage="capture",
    after="sink_paged_masks",
    required="without it, the output head and the routers would be quantized and sharded like any linear",
)
def _mark_parts(module: GraphModule, _: PassContext) -> int:
    mark_parts(module.graph)
    return sum(bool(node.meta.get("part")) for node in module.graph.nodes)


@graph_rewrite(
    "plan_schemes",
    stage="capture",
    after="mark_parts",
    when=lambda options: options.quant,
    required="the stage 'quantize' needs it; disable that stage instead",
)
def _plan_schemes(module: GraphModule, context: PassContext) -> int:
    assert context.options.quant is not None
    plan_schemes(module.graph, context.options.quant)
    return sum(isinstance(node.meta.get("scheme"), Scheme) for node in module.graph.nodes)


@graph_rewrite("blocks", stage="capture", after="plan_schemes")
def _outline_blocks(_: GraphModule, context: PassContext) -> int:
    assert context.program is not None
    return outline_blocks(context.program)


@graph_rewrite(
    "repeat_layers", stage="capture", after="blocks", required="disable 'blocks' instead, which traces every layer"
)
def _repeat_layers(module: GraphModule, context: PassContext) -> int:
    program = context.program
    if program is None or program.repeated is None or module is not program.top:
        return 0
    count = repeat_layers(module.graph, program.repeated)
    program.repeated = None
    program.copies = {}
    return count


@graph_rewrite("hidden_states", stage="capture", after="repeat_layers", required="a drafter reads them")
def _return_hidden_states(module: GraphModule, context: PassContext) -> int:
    program = context.program
    if program is None or not program.returned_modules or module is not program.top:
        return 0
    return return_hidden_states(module.graph, program.returned_modules)


@graph_rewrite(
    "pin_layouts", stage="capture", after=ALL_OTHERS, required="results would get other strides than eager's"
)
def _pin_layouts(module: GraphModule, _: PassContext) -> int:
    pin_layouts(module.graph)
    return sum("pinned" in node.meta for node in module.graph.nodes)


@graph_rewrite("forget_absorbed", stage="recognize", after=ALL_OTHERS)
def _forget_absorbed(module: GraphModule, _: PassContext) -> None:
    """Drop the record of the ops that a recognized op replaced, so that dumps list only what fusions absorb."""
    for node in module.graph.nodes:
        node.meta.pop("absorbed", None)


graph_rewrite("quantize_linears", stage="quantize", required="disable its stage, 'quantize', instead")(quantize_linears)
graph_rewrite("shard_tensors", stage="shard", required="disable its stage, 'shard', instead")(shard_tensors)
declare(
    Rewrite(
        "plan_stages",
        "shard",
        plan_stages,
        after=(ALL_OTHERS,),
        when=lambda options: options.has_pipeline,
        required="a pipeline needs it",
        crossed_blocks=blocks_across_stages,
    )
)
graph_rewrite("cut_stages", stage="pipeline", required="a pipeline needs it")(cut_stages)
graph_rewrite("quantize_caches", stage="quantize_cache", required="disable its stage, 'quantize_cache', instead")(
    quantize_caches
)


@graph_rewrite("keep_user_kernels", stage="fuse", before=ALL_OTHERS, when=lambda _: any_user_kernel())
def _keep_user_kernels(module: GraphModule, context: PassContext) -> int:
    return mark_user_kernels(module.graph, context.options)


graph_rewrite("restore_layouts", stage="finish", required="results would get other strides than eager's")(
    _on_graph(restore_layouts)
)
graph_rewrite(
    "check_placements",
    stage="finish",
    after="restore_layouts",
    required="it keeps a partial sum from being used before its all-reduce",
)(_on_graph(check_placements))

graph_rewrite("hoist_independent_work", stage="schedule")(_on_graph(hoist_independent_work))

graph_rewrite("narrowed_linear", stage="lower")(_on_graph(narrow_linears))
graph_rewrite("donated_residual", stage="lower", after="narrowed_linear")(_on_graph(donate_residuals))
graph_rewrite("overlapped_collective", stage="lower", after="donated_residual")(_on_graph(begin_collectives))
