"""Learns what the Python code of a user's model does from Dynamo's traces, in which none of it takes effect."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from transformers import DynamicCache, PreTrainedModel

from tensorcast._compat import dynamo
from tensorcast._compat.fake_tensors import hints
from tensorcast._compat.frames import compile_afresh, source_name
from tensorcast._compat.fx import tree_leaves
from tensorcast.compiler.recurrent import tracing_recurrent_ops
from tensorcast.engine.pageable import Unpageable
from tensorcast.graph.capture import innermost_module, readable_path
from tensorcast.graph.nodes import SCALARS, Size, expression, inputs_of
from tensorcast.hf.caches import LayerTensors, tensors_of_layer
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.model_trace import DynamoIsOff
from tensorcast.hf.short_model import lasting_changes
from tensorcast.ops.recurrent_ops import PAGED_RECURRENT
from tensorcast.utils.libraries import is_library_file, is_library_module

Outline = list[tuple[object, str]]  # each op of a graph, and its arguments
BRANCHES = "its code branches on the number of tokens in a step or in the cache"


def check_side_effects() -> None:
    """Raise `Unpageable` if the code that Dynamo is capturing has side effects."""
    for name in lasting_changes():
        raise Unpageable(f"its code changes {readable_path(name)}, which outlives a step")
    if dynamo.draws_python_randoms():
        raise Unpageable("its code draws random numbers")


def check_capture() -> None:
    """Raise `Unpageable` if the Python code that Dynamo is capturing keeps state or has read a dynamic size."""
    check_side_effects()
    if dynamo.branches_on_sizes():
        raise Unpageable(BRANCHES)


def _library_module(node: Node) -> str | None:
    """Return the path of the innermost module that runs a node, unless the node comes from a user's code."""
    path = innermost_module(node)
    if not path:
        return None
    module_class = next(
        kind for name, kind in reversed(node.meta["nn_module_stack"].values()) if readable_path(name) == path
    )
    innermost_file = re.findall(r'^ *File "(.+)", line \d+', node.meta.get("stack_trace") or "", re.MULTILINE)[-1:]
    return path if is_library_module(module_class.__module__) and all(map(is_library_file, innermost_file)) else None


def outline_for_one_token(module: GraphModule, counts: Sequence[Size]) -> Outline:
    """List the ops of Dynamo's graph with their arguments, as they are if these token counts are 1.

    Dynamo takes a dynamic size to be at least 2, so `if tokens == 1` leaves no guard. It shows only as a difference
    between the outlines of the graph for many tokens and the graph for one. transformers' own recurrent layers have
    such a branch, both sides of which call the same paged op, so their ops are left out.
    """
    ones = {expression(count): 1 for count in counts}

    def size_name(size: Size) -> int | str:
        for_one = expression(size).subs(ones)
        return int(for_one) if for_one.is_Integer else "a size"

    names: dict[Node, object] = {}
    outline: Outline = []
    recurrent_layers = {_library_module(node) for node in module.graph.nodes if node.target in PAGED_RECURRENT} - {None}
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymInt):
            names[node] = size_name(value)
        elif isinstance(value, torch.Size):
            names[node] = tuple(map(size_name, value))
        elif isinstance(value, SCALARS):
            names[node] = value
        elif node.op == "placeholder":
            names[node] = source_name(node)
        elif _library_module(node) in recurrent_layers:
            names[node] = _library_module(node)
        else:
            names[node] = f"%{len(outline)}"
            arguments = map_arg((node.args, node.kwargs), names.__getitem__)  # type: ignore[arg-type]
            outline.append((node.target, repr(arguments)))
    return outline


def input_node(module: GraphModule, inputs: Sequence[object], tensor: Tensor) -> Node:
    """Return the placeholder through which a graph takes this tensor."""
    for node, given in zip(inputs_of(module.graph), inputs, strict=True):
        if given is tensor:
            return node
    raise Unpageable("its logits are not those that logits_to_keep asks for")


def trace_kv_shapes(prepared: Prepared, forward: Callable[..., object], keyword: str) -> list[LayerTensors]:
    """Return what each layer keeps of one token, as meta tensors, without running the model's code."""
    model: PreTrainedModel = prepared.model

    def first_step(forward: Callable[..., object], ids: Tensor) -> list[LayerTensors]:
        if not torch.compiler.is_dynamo_compiling():
            raise DynamoIsOff
        cache = DynamicCache(config=model.config)
        forward(input_ids=ids, position_ids=torch.zeros_like(ids), use_cache=True, **{keyword: cache})
        return [tensors_of_layer(layer) for layer in cache.layers]

    def backend(module: GraphModule, inputs: Sequence[object]) -> Callable[..., list[Tensor]]:
        check_side_effects()
        results = [node.meta["example_value"] for node in tree_leaves(module.graph.output_node().args)]
        shapes = [hints(result.shape) for result in results]
        return lambda *_: [torch.empty(shape, device="meta") for shape in shapes]

    ids = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    with torch.no_grad(), prepared.freed.as_placeholders(), tracing_recurrent_ops(prepared.options):
        return compile_afresh(first_step, backend, fullgraph=True)(forward, ids)
