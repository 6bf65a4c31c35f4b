"""Traces the graphs of a draft head, and those of the target's embedding and output head, which a draft head borrows.

The latter two are graphs of the target, so they read its weights in whatever quantized or sharded form it keeps them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tensorcast._compat.fake_tensors import make_dynamic
from tensorcast._compat.frames import Untraceable
from tensorcast.engine.kv_cache import KVCacheLayout
from tensorcast.engine.layers import cache_argument, find_cache_layout
from tensorcast.engine.pageable import Unpageable, check_graph
from tensorcast.engine.paged_forward import PagedForward, StepTensors
from tensorcast.engine.paged_step import PagedStep, find_traced
from tensorcast.engine.step_trace import TraceSizes, example_inputs, groups_by_source, held_caches
from tensorcast.graph.nodes import inputs_of, outputs_of
from tensorcast.graph.rewrite import eliminate_dead_code
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.model_trace import ModelTrace, trace_model
from tensorcast.hf.paged_calls import tracing_paged_calls
from tensorcast.hf.stored_traces import StoredTraces
from tensorcast.utils.errors import first_line

# The sources of the inputs that these graphs have besides those of a paged step.
TOKEN_IDS = "<token ids>"  # [1, tokens]
EMBEDDINGS = "<embeddings>"  # [1, tokens, width]; also what the output head takes
HIDDEN_STATES = "<hidden states>"  # [1, tokens, width of all that the drafter reads]
LAST_POSITIONS = "<last positions>"  # [KV cache groups, tokens]
KEYWORDS = {EMBEDDINGS: "embeddings", HIDDEN_STATES: "hidden_states"}  # of a head's `forward`

Traced = tuple[ModelTrace, KVCacheLayout]
HeadTracer = Callable[[Prepared, int, TraceSizes], Traced]  # also takes the block size


def _example(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an input whose second axis, which counts the tokens, Dynamo will make symbolic."""
    with torch.inference_mode(False):
        tensor = torch.zeros(shape, dtype=dtype, device=device)
    make_dynamic(tensor, [1])
    return tensor


def _embed(table: nn.Module, token_ids: Tensor) -> Tensor:
    """Look tokens up. Heads are trained without the norm that some embeddings have."""
    return F.embedding(token_ids, table.weight) if hasattr(table, "embed_norm") else table(token_ids)  # type: ignore[arg-type]


def _unembed(head: nn.Module, hidden_states: Tensor) -> Tensor:
    return head(hidden_states)[0]


def trace_embedding(target: Prepared, block_size: int, sizes: TraceSizes) -> Traced:
    model: Any = target.model
    token_ids = _example((1, sizes.tokens), torch.long, model.device)
    trace = trace_model(target, None, _embed, [token_ids], {TOKEN_IDS: token_ids}, None, model.get_input_embeddings())
    return trace, KVCacheLayout([], [], [], block_size)


def trace_output_head(target: Prepared, block_size: int, sizes: TraceSizes) -> Traced:
    model: Any = target.model
    width = model.config.get_text_config(decoder=True).hidden_size
    states = _example((1, sizes.tokens, width), model.dtype, model.device)
    trace = trace_model(target, None, _unembed, [states], {EMBEDDINGS: states}, None, model.get_output_embeddings())
    return trace, KVCacheLayout([], [], [], block_size)


def _head_step(forward: Any, paged: PagedForward, tensors: StepTensors, keywords: dict[str, Tensor]) -> Tensor:
    return paged.step(functools.partial(forward, **keywords), tensors)


def _trace_head(
    prepared: Prepared,
    block_size: int,
    sizes: TraceSizes,
    widths: Mapping[str, int],
    sees_later_tokens: bool = False,
    returned_modules: tuple[str, ...] = (),
) -> Traced:
    """Trace a head's paged step, whose further inputs have these widths. It returns hidden states [tokens, width]."""
    head: Any = prepared.model
    layout = find_cache_layout(head, block_size)
    paged = PagedForward.of(head, prepared.__wrapped__, layout, cache_argument(head))
    tensors, named = example_inputs(layout, sizes, head.device)
    named |= {source: _example((1, sizes.tokens, width), head.dtype, head.device) for source, width in widths.items()}
    if sees_later_tokens:
        named[LAST_POSITIONS] = _example((len(layout.specs), sizes.tokens), torch.long, head.device)
        tensors = tensors._replace(last_positions=named[LAST_POSITIONS])
    arguments = paged, tensors, {KEYWORDS[source]: named[source] for source in widths}
    with tracing_paged_calls(head):
        trace = trace_model(prepared, None, _head_step, arguments, named, returned_modules=returned_modules)
    if trace.program is None:
        return trace, layout
    graph = trace.program.inlined().graph
    groups = groups_by_source(layout)
    check_graph(graph, [groups.get(node.meta.get("source", "")) for node in inputs_of(graph)])
    return trace, dataclasses.replace(layout, forms={source: list(x) for source, x in held_caches(graph).items()})


def trace_mtp(prepared: Prepared, block_size: int, sizes: TraceSizes) -> Traced:
    head: Any = prepared.model
    return _trace_head(prepared, block_size, sizes, dict.fromkeys(KEYWORDS, head.config.hidden_size))


def trace_dflash_block(prepared: Prepared, block_size: int, sizes: TraceSizes) -> Traced:
    head: Any = prepared.model
    return _trace_head(prepared, block_size, sizes, {EMBEDDINGS: head.config.hidden_size}, sees_later_tokens=True)


def trace_dflash_context(prepared: Prepared, block_size: int, sizes: TraceSizes) -> Traced:
    """Trace the write of the context. Its attention is dropped once the passes have laid the cache out for it."""
    head: Any = prepared.model
    widths = {HIDDEN_STATES: head.fc.in_features}
    trace, layout = _trace_head(prepared, block_size, sizes, widths, returned_modules=("hidden_norm",))
    if trace.program is not None:
        top = trace.program.top
        top.graph.output_node().args = (tuple(outputs_of(top.graph)[1:]),)
        eliminate_dead_code(top.graph)
        top.recompile()
    return trace, layout


def find_graph(
    prepared: Prepared, tracer: HeadTracer, block_size: int, steps: list[PagedStep], sizes: TraceSizes | None
) -> PagedStep:
    """Return what a tracer gives for the model as it is now, or raise `Unpageable`. `steps` are those in memory."""

    def trace() -> Traced:
        try:
            traced, layout = tracer(prepared, block_size, sizes or TraceSizes())
        except Untraceable as error:
            raise Unpageable(f"a step is not one graph ({first_line(error)})") from error
        if traced.program is None:
            raise Unpageable(traced.report.skipped[-1].reason)
        return traced, layout

    return find_traced(prepared, steps, StoredTraces(prepared, tracer.__name__, block_size, sizes), sizes, trace)
