"""Traces the engine's step, and checks that it keeps the requests in its row apart."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from transformers import PreTrainedModel

from tensorcast._compat.dynamo import traced_code
from tensorcast._compat.dynamo_errors import exception_in_traced_code
from tensorcast._compat.fake_tensors import make_dynamic
from tensorcast._compat.frames import Untraceable
from tensorcast.compiler.checks import check_effect
from tensorcast.compiler.recurrent import noting_declined_calls
from tensorcast.engine import tracing
from tensorcast.engine.image_step import IMAGE_DATA, IMAGE_FEATURES, ImageLayout
from tensorcast.engine.kv_cache import SOURCE_PREFIX, KVCacheLayout, source_of
from tensorcast.engine.layers import cache_argument, find_cache_layout
from tensorcast.engine.pageable import Unpageable, check_graph
from tensorcast.engine.paged_forward import PagedForward, StepTensors, num_token_rows
from tensorcast.engine.token_axis import describe_token_mixing
from tensorcast.engine.user_code import scan_model
from tensorcast.graph.nodes import arg, fake_tensors, inputs_of, is_op, outputs_of
from tensorcast.graph.program import Program
from tensorcast.graph.repeat import NotRepeatable
from tensorcast.graph.report import Report, Skip
from tensorcast.hf.cache_checks import raise_cache_not_quantized
from tensorcast.hf.caches import INDEX_KEYS, LayerTensors, probe_kv_shapes
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.image_view import image_view
from tensorcast.hf.model_trace import DynamoIsOff, ModelTrace, capture_only, trace_model
from tensorcast.hf.paged_calls import tracing_paged_calls
from tensorcast.hf.short_model import ShortModel, hidden_state_modules
from tensorcast.hf.vision import UnknownImageInputs
from tensorcast.lowering.binding import held_forms
from tensorcast.ops.recurrent_ssd import paged_ssd_scan
from tensorcast.utils.errors import first_line
from tensorcast.utils.libraries import traces_user_code
from tensorcast.weights.transforms import WeightTransform

# The sources of a step's inputs, besides those of the KV cache.
BLOCK_TABLE = "<block table>"  # followed by the group's number
LAST_TOKEN_IDS = "<last token ids>"
TOKEN_DATA = "<token data>"
QUERY_START_LOC = "<query start loc>"
LOGITS_INDICES = "<logits indices>"

logger = logging.getLogger(__name__)


class TraceSizes(NamedTuple):
    """The sizes at which a step is traced. They become symbols, and the defaults differ so that none is shared."""

    tokens: int = 61
    query_starts: int = 34
    logits: int = 37
    requests: int = 7
    table_width: int = 12
    num_blocks: tuple[int, ...] = (17, 19, 23, 29, 41)  # for as many KV cache groups as there can be


class _FoundUserCode(NotRepeatable):
    """Starts the trace again with the stricter cache, once it turns out that a function has been patched."""


def example_inputs(
    layout: KVCacheLayout, sizes: TraceSizes, device: torch.device
) -> tuple[StepTensors, dict[str, Tensor]]:
    """Return inputs whose sizes Dynamo will make symbolic, and the same by source."""

    def zeros(*shape: int, dtype: torch.dtype = torch.long, static_axes: int = 0) -> Tensor:
        tensor = torch.zeros(shape, dtype=dtype, device=device)
        make_dynamic(tensor, range(static_axes, len(shape)))
        return tensor

    with torch.inference_mode(False):
        caches = layout.placeholders(sizes.num_blocks, device)
        for source, tensor in layout.tensors().items():
            make_dynamic(caches[source], [tensor.slot_axis])
        tensors = StepTensors(
            kv_caches=[{name: caches[source_of(n, name)] for name in layer} for n, layer in enumerate(layout.layers)],
            block_tables=[zeros(sizes.requests, sizes.table_width, dtype=torch.int32) for _ in layout.specs],
            last_token_ids=zeros(sizes.requests),
            token_data=zeros(num_token_rows(len(layout.specs)), sizes.tokens, static_axes=1),
            query_start_loc=zeros(sizes.query_starts),
            logits_indices=zeros(sizes.logits),
        )
    named = caches | {f"{BLOCK_TABLE}.{group}": table for group, table in enumerate(tensors.block_tables)}
    named[LAST_TOKEN_IDS] = tensors.last_token_ids
    named[TOKEN_DATA] = tensors.token_data
    named[QUERY_START_LOC] = tensors.query_start_loc
    named[LOGITS_INDICES] = tensors.logits_indices
    return tensors, named


@dataclasses.dataclass
class _Tracer:
    """One attempt to trace a model's step, with all its layers or with those of `short`."""

    prepared: Prepared
    short: ShortModel | None
    has_user_code: bool
    block_size: int
    sizes: TraceSizes
    image_forward: Callable[..., object] | None  # that of an `image_view`, for a step that takes images
    hidden_layers: Sequence[int]
    has_states: bool = False  # known once the cache's layout is

    def trace(self) -> tuple[ModelTrace, KVCacheLayout]:
        model: PreTrainedModel = self.prepared.model
        layout = find_cache_layout(model, self.block_size, self._find_kv_shapes)
        self.has_states = layout.specs[-1].recurrent
        forward = PagedForward.of(model, self.prepared.__wrapped__, layout, cache_argument(model), self.has_user_code)
        if self.short and [layout.layers[number] for number in self.short.layers.traced_as] != layout.layers:
            raise NotRepeatable("layers that are built alike have different KV caches")

        tensors, named = example_inputs(layout, self.sizes, model.device)
        if self.image_forward is not None:
            if self.has_user_code:
                raise Unpageable("it has images and runs code that is not transformers' own")
            image_layout = ImageLayout.of(model)
            images = image_layout.example(len(layout.specs), self.sizes.tokens, model.device)
            forward = dataclasses.replace(forward, images=image_layout)
            tensors = tensors._replace(images=images)
            named |= {IMAGE_FEATURES: images.features, IMAGE_DATA: images.data}
        outlines = []

        def inspect(module: GraphModule, inputs: Sequence[object]) -> None:
            if not self.has_user_code and traces_user_code(module, traced_code()):
                raise _FoundUserCode
            if len(outputs_of(module.graph)) > 1:  # besides the logits, tensors that it stores in Python objects
                tracing.check_side_effects()
            if self.has_user_code:
                tracing.check_capture()
                outlines.append(_outline(module, inputs, tensors))

        trace = trace_model(
            self.prepared,
            self.short,
            forward.step,
            [tensors],
            named,
            inspect,
            self.image_forward,
            last_stage_keeps_results=True,
            returned_modules=hidden_state_modules(model, self.hidden_layers),
        )
        if trace.program is None:
            raise Unpageable(trace.report.skipped[-1].reason)
        # All stages of a pipeline must come to the same verdict, so each checks the graph from before the cut.
        own = trace.program.inlined().graph
        flat = trace.report.programs["fuse"].inlined().graph if self.prepared.options.has_pipeline else own
        groups = groups_by_source(layout)
        check_graph(flat, [groups.get(node.meta.get("source", "")) for node in inputs_of(flat)])
        if self.has_user_code:
            _check_token_axis(trace.report.programs["recognize"])
            self._compare_with_one_token(forward, layout, outlines[-1])
        check_effect([trace.report], self.prepared.options)

        for source, forms in held_caches(flat).items():
            is_quantized = any(x.itemsize == 1 for nodes in forms.values() for x in fake_tensors(nodes[0]))
            stays_wide = layout.specs[groups[source]].recurrent or source.endswith(INDEX_KEYS)
            if self.prepared.requires_quantized_cache and not (is_quantized or stays_wide):
                raise_cache_not_quantized(trace.report)
        specs = [*layout.specs[:-1], layout.specs[-1]._replace(depends_on_prompt_end=_clamps_prompts(flat))]
        held_as = {source: list(forms) for source, forms in held_caches(own).items()}
        return trace, dataclasses.replace(layout, specs=specs, forms=held_as)

    def _find_kv_shapes(self) -> list[LayerTensors]:
        """Return what each layer keeps of one token. User code is traced, because a run could change state."""
        model = self.prepared.model if self.short is None else self.short.copy(opaque_numbers=False)
        if self.has_user_code:
            forward = self.prepared.__wrapped__ if self.short is None else model.forward
            layers = tracing.trace_kv_shapes(self.prepared, forward, cache_argument(self.prepared.model))
        else:
            layers = probe_kv_shapes(model)
        if self.short is None:
            return layers
        if len(layers) != len(self.short.layers.traced_as):
            raise NotRepeatable("its layers do not have one KV cache each")
        return [layers[number] for number in self.short.layers.traced_as]

    def _compare_with_one_token(self, forward: PagedForward, layout: KVCacheLayout, outline: tracing.Outline) -> None:
        """Trace a step of one token, and raise `Unpageable` if it differs from the step of many."""
        sizes = self.sizes._replace(tokens=1, query_starts=2, logits=1)
        model: PreTrainedModel = self.prepared.model
        tensors, _ = example_inputs(layout, sizes, model.device)

        def compare(module: GraphModule, inputs: Sequence[object]) -> None:
            tracing.check_side_effects()
            if self.short is not None:
                self.short.remove_markers(module)
            if _outline(module, inputs, tensors) != outline:
                raise Unpageable(tracing.BRANCHES)

        capture_only(self.prepared, self.short, forward.step, [tensors], compare)


def held_caches(graph: Graph) -> dict[str, dict[WeightTransform, list[Node]]]:
    """Return the forms in which a graph holds each tensor of the KV cache, by its source."""
    return {node.meta["source"]: forms for node, forms in held_forms(graph).items() if node.meta["role"] == "cache"}


def groups_by_source(layout: KVCacheLayout) -> dict[str, int]:
    """Return the KV cache group of each input that is a cache or a block table."""
    tables = {f"{BLOCK_TABLE}.{group}": group for group in range(len(layout.specs))}
    return tables | {source: tensor.group for source, tensor in layout.tensors().items()}


def _clamps_prompts(graph: Graph) -> bool:
    """Tell whether a scan clamps the time steps of prompts, and not those of generated tokens."""
    return any(is_op(node, paged_ssd_scan) and arg(node, "clamped") is not None for node in graph.nodes)


def _outline(module: GraphModule, inputs: Sequence[object], tensors: StepTensors) -> tracing.Outline:
    nodes = [tracing.input_node(module, inputs, tensor) for tensor in (tensors.token_data, tensors.logits_indices)]
    return tracing.outline_for_one_token(module, [node.meta["example_value"].shape[-1] for node in nodes])


def _check_token_axis(recognized: Program) -> None:
    graph = recognized.inlined().graph
    by_source = {node.meta.get("source"): node for node in inputs_of(graph)}
    mixing = describe_token_mixing(graph, by_source[TOKEN_DATA], by_source[LOGITS_INDICES])
    if mixing:
        raise Unpageable(mixing)


def _attempt(tracer: _Tracer) -> tuple[ModelTrace, KVCacheLayout]:
    """Trace, and turn whatever keeps Dynamo from tracing into `Unpageable`."""
    try:
        with noting_declined_calls() as declined, tracing_paged_calls(tracer.prepared.model):
            return tracer.trace()
    except _FoundUserCode:
        tracer.has_user_code = True
        return _attempt(tracer)
    except DynamoIsOff as error:
        raise Unpageable("Dynamo is turned off") from error
    except Untraceable as error:
        raised = exception_in_traced_code(error)
        if tracer.has_states and declined:
            raise Unpageable(f"its recurrent layers do not run on the paged ops: {declined[0]}") from error
        if tracer.has_states:
            cause = f"it raises {raised}" if raised else first_line(error)
            raise Unpageable(f"its recurrent layers do not run on the paged ops in one graph ({cause})") from error
        if raised:
            raise Unpageable(f"its code does not take several sequences in one row (it raises {raised})") from error
        raise Unpageable(f"a step is not one graph ({first_line(error)})") from error


def _note_whole_trace(report: Report, reason: str) -> None:
    report.skipped.append(Skip("capture", "", "", f"repeat_layers: every layer was traced, because {reason}"))


def _model_to_trace(prepared: Prepared, takes_images: bool) -> tuple[torch.nn.Module, Callable[..., object]]:
    """Return the model and its `forward`, or for a step that takes images, those of its `image_view`."""
    if not takes_images:
        return prepared.model, prepared.__wrapped__
    if getattr(prepared.__wrapped__, "__func__", None) is not type(prepared.model).forward:
        raise Unpageable("it has images, and its forward has been replaced")
    try:
        view = image_view(prepared.model)
    except UnknownImageInputs as error:
        raise Unpageable(f"it has images, and {error}") from error
    return view, view.forward


def trace_step(
    prepared: Prepared,
    block_size: int,
    sizes: TraceSizes | None,
    takes_images: bool = False,
    hidden_layers: Sequence[int] = (),
) -> tuple[ModelTrace, KVCacheLayout]:
    """Return a model's step after all passes, and the layout of its KV cache, or raise `Unpageable`.

    After its logits, the step returns the entries `hidden_layers` of transformers' `hidden_states`.
    """
    model, forward = _model_to_trace(prepared, takes_images)
    short = ShortModel.of(model, forward, prepared.options, [SOURCE_PREFIX])
    has_user_code = bool(scan_model(prepared.model).user_forwards)
    image_forward = forward if takes_images else None
    tracer = _Tracer(prepared, short, has_user_code, block_size, sizes or TraceSizes(), image_forward, hidden_layers)
    reason = None
    if short is not None:
        try:
            return _attempt(tracer)
        except (NotRepeatable, Unpageable) as error:  # the latter too may come from the layers that were left out
            reason = first_line(error)
            logger.info("every layer is traced, because %s", reason)
    tracer.short = None
    try:
        trace, layout = _attempt(tracer)
    except Unpageable as error:
        error.one_at_a_time |= tracer.has_user_code
        raise
    if reason is not None:
        _note_whole_trace(trace.report, reason)
    return trace, layout
