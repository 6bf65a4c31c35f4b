"""Captures one step of a named model on the meta device, with batch, tokens and the cache's length as symbols."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from transformers.cache_utils import StaticLayer

from tensorcast import _torch
from tensorcast.backend import Backend, prepare_costs
from tensorcast.checkpoints.plan import declared_quant
from tensorcast.cost.listing import Listing, sizes_of
from tensorcast.cost.results import Estimate
from tensorcast.cost.sheets import Held
from tensorcast.cost.terms import SIZE, Terms
from tensorcast.errors import TensorcastError
from tensorcast.estimates import cause_of, price_call, whole_weights
from tensorcast.graph.nodes import tensors_in
from tensorcast.graph.program import Program
from tensorcast.models import caches, configs
from tensorcast.models.checks import check_effect, check_globs
from tensorcast.named.layers import Layers, keep_one_of_each
from tensorcast.named.repeat import repeated
from tensorcast.named.sizes import StepSizes
from tensorcast.named.store import Capture
from tensorcast.named.towers import language_model
from tensorcast.options import Options, QuantConfig, cost_options
from tensorcast.report import Report


class _Captured(_torch.PassesThroughDynamo):
    """Ends the compile, as nothing will run."""


def _with_declared(model: Any, given: Mapping[str, Any]) -> tuple[Options, list[str]]:
    """The options, under the quantization that the config declares unless they name a scheme or "none"."""
    options, declared = cost_options(given), getattr(model.config, "quantization_config", None)
    asked = options.quant or QuantConfig()
    if not declared or given.get("quant") == "none" or asked != QuantConfig(head=asked.head, kv_cache=asked.kv_cache):
        return options, []
    try:
        quant = declared_quant(model, "the config", asked)
    except TensorcastError as error:
        return options, [f"The declared quantization is not priced, so linears count as {model.dtype}; {error}."]
    names = ", ".join(dict.fromkeys(scheme.name for _, scheme in quant.modules)) or "no linear"
    cache = f", and its KV cache to {quant.kv_cache}" if quant.kv_cache != asked.kv_cache else ""
    note = f"The config quantizes {'to ' * bool(quant.modules)}{names}{cache}; quant='none' overrides it."
    return dataclasses.replace(options, quant=quant), [note]


def _inputs(model: Any, options: Options, batch: int, tokens: int, capacity: int, started: bool) -> tuple[Any, Any]:
    try:
        cache = caches.static_cache(model, batch, capacity, owned=options.changes_cache)
        caches.start_states(model, cache, batch, started)
    except Exception as error:
        raise TensorcastError(f"transformers cannot build a static cache for this model: {cause_of(error)}") from error
    return torch.zeros((batch, tokens), dtype=torch.long, device="meta"), cache


def _arguments(model: Any, cache: Any) -> dict[str, Any]:
    return {caches.cache_keyword(model): cache, "use_cache": True, "logits_to_keep": 1}


def price_whole(
    fields: dict[str, Any], layers: int | None, step: StepSizes, given: Mapping[str, Any]
) -> tuple[Estimate, list[Report]]:
    """From every layer at exactly these sizes, in as many graphs as it takes. With their reports."""
    model, idle, towers = language_model(fields, layers)
    options, notes = _with_declared(model, given)
    ids, cache = _inputs(model, options, step.batch, step.tokens, step.context + step.tokens, step.context > 0)
    result = price_call(model, (ids,), _arguments(model, cache), backend := Backend(options), step.context)
    result._resident["weights"]["towers"] = idle
    result.notes += notes + towers + step.past(getattr(model.config, "max_position_embeddings", None))
    return result, backend.reports


def _mark_axes(ids: torch.Tensor, cache: Any, sizes: Mapping[str, int]) -> dict[int, dict[int, str]]:
    """Makes them symbols, and returns their names by tensor and axis."""
    tensors = [(ids, {0: "batch", 1: "tokens"})]
    for layer in cache.layers:
        for tensor in (x for x in tensors_in(vars(layer)) if x.ndim > 1):
            grows = isinstance(layer, StaticLayer) and tensor.ndim > 2
            tensors.append((tensor, {0: "batch"} | ({tensor.ndim - 2: "capacity"} if grows else {})))
    marked: dict[int, dict[int, str]] = {}
    for tensor, names in tensors:
        marked[id(tensor)] = {axis: name for axis, name in names.items() if tensor.shape[axis] == sizes[name] > 1}
        _torch.make_dynamic(tensor, list(marked[id(tensor)]))
    return marked


def _follow_buffers(model: Any, _: Any, kwargs: Mapping[str, Any]) -> None:
    """Inside the graph, takes each layer's length from its keys, because a number would be a constant."""
    for layer in kwargs["cache" if "cache" in kwargs else "past_key_values"].layers:
        if isinstance(layer, StaticLayer) and layer.is_initialized:
            layer.max_cache_len = layer.keys.shape[2]


class _Trace:
    """One whole graph of a model, after the passes."""

    program: Program
    names: dict[Any, str]  # of its symbols
    guards: list[Any]
    fixed: set[str]

    def __init__(self, model: Any, options: Options, layers: Layers, step: StepSizes) -> None:
        self.backend, self.report, self.copies = Backend(options, model), Report(), layers.copies
        ids, cache = _inputs(model, options, **step.traced(), started=step.context > 0)
        self.stateful, self.marked = caches.has_states(cache), _mark_axes(ids, cache, step.traced())
        model.register_forward_pre_hook(_follow_buffers, with_kwargs=True)
        try:
            with torch.no_grad(), _torch.meta_constants_allowed():
                _torch.compile_afresh(model, self._compile, fullgraph=True)(ids, **_arguments(model, cache))
        except _Captured:
            check_effect([self.report], options)

    def _compile(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        with _torch.refusals_pass_through():
            self.program = self.backend.rewrite(module, inputs, self.report, self.copies)
        prepare_costs(self.program, None)
        axes = [[self.marked.get(id(x), {}).get(axis) for axis in range(len(sizes_of(x)))] for x in inputs]
        self.names, self.guards, self.fixed = _torch.symbol_facts(module, axes)
        raise _Captured("the step is captured")


def _guard(trace: _Trace, sizes: Mapping[str, int]) -> Any:
    terms = Terms()
    symbols = {symbol: terms.step(SIZE, name) for symbol, name in trace.names.items()}
    facts = [terms.step("Equality", terms.step(SIZE, name), terms.number(sizes[name])) for name in trace.fixed]
    terms.step("And", terms.number(True), *facts, *(terms.add(guard, symbols) for guard in trace.guards))
    return terms.steps


def _capture(fields: dict[str, Any], depth: int | None, step: StepSizes, given: Mapping[str, Any]) -> Capture:
    model, idle, towers = language_model(fields, depth)
    options, notes = _with_declared(model, given)
    check_globs(model, options)
    weights = sum(weight.nbytes for weight in model.parameters())
    layers, quant = (Layers(), options.quant) if "blocks" in options.disable else keep_one_of_each(model, options.quant)
    trace = _Trace(model, dataclasses.replace(options, quant=quant), layers, step)
    listing = Listing(trace.program, trace.names)
    sheet, whole_cache = repeated(listing, listing.sheet(options), layers)
    copies = trace.program.copies_of
    skipped = [dataclasses.replace(x, weight_bytes=x.weight_bytes * copies(x.module)) for x in trace.report.skipped]
    sheet = sheet._replace(
        held=[*sheet.held, Held("weights", "towers", listing.terms.number(idle))],
        notes=[*sheet.notes, *whole_weights(skipped, weights), *notes, *towers],
    )
    started = step.context > 0 if trace.stateful else None
    limit = getattr(model.config, "max_position_embeddings", None)
    return Capture(sheet, _guard(trace, step.traced()), sorted(trace.fixed), started, whole_cache, limit)


def capture_step(
    fields: dict[str, Any], layers: int | None, step: StepSizes, given: Mapping[str, Any]
) -> Capture | Estimate:
    """A model that allows no such capture is priced whole instead."""
    try:
        if not cost_options(given).dumps:
            return _capture(fields, layers, step, given)
        notes = []
    except Exception as error:
        if isinstance(error, _torch.Refusal) or (isinstance(error, TensorcastError) and not error.__cause__):
            raise
        notes = [f"It is captured whole for each estimate, because one graph for all sizes fails: {cause_of(error)}"]
    try:
        result, _ = price_whole(fields, layers, step, given)
    except TensorcastError as error:
        whole = getattr(configs.whole_and_text(fields)[1], "layer_types", None) if layers and error.__cause__ else None
        if lost := [kind for kind in dict.fromkeys(whole or ()) if kind not in (whole or ())[:layers]]:
            enough = max(map(list(whole or ()).index, lost)) + 1
            raise TensorcastError(
                f"layers={layers} keeps no {' or '.join(lost)} layer, and layers={enough} would; {error}"
            ) from error
        raise
    result.notes += notes
    return result
