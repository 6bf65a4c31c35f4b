"""Traces one step of a named model on the meta device, with batch, tokens and the cache's length as symbols."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from transformers.cache_utils import StaticLayer

from tensorcast import _torch, pipeline
from tensorcast.backend import Backend, prepare_costs
from tensorcast.cost.listing import Listing, sizes_of
from tensorcast.cost.sheets import Held
from tensorcast.cost.terms import SIZE, Terms
from tensorcast.estimates import whole_weights
from tensorcast.graph.nodes import tensors_in
from tensorcast.models import caches
from tensorcast.models.checks import check_effect, check_globs
from tensorcast.models.configs import position_limit
from tensorcast.named.layers import Layers, keep_one_of_each
from tensorcast.named.repeat import repeated
from tensorcast.named.store import Capture
from tensorcast.named.subject import Subject
from tensorcast.named.towers import language_model
from tensorcast.named.whole import step_inputs, with_declared
from tensorcast.options import Options, QuantConfig
from tensorcast.report import Report


class _Traced(_torch.PassesThroughDynamo):
    """Ends the compile, as nothing will run."""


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
    for layer in next(kwargs[name] for name in caches.CACHE_KEYWORDS if name in kwargs).layers:
        if isinstance(layer, StaticLayer) and layer.is_initialized:
            layer.max_cache_len = layer.keys.shape[2]


class Trace:
    """The graph as far as the passes before sharding take it. Each layout and type of KV cache goes on from there."""

    def __init__(self, subject: Subject, sizes: dict[str, int], started: bool, options: Options) -> None:
        model, self.idle_bytes, towers = language_model(subject.fields, subject.layers)
        options, declared = with_declared(model, options, subject.unquantized)
        check_globs(model, options)
        self.sizes, self.notes, self.weight_bytes = sizes, declared + towers, sum(x.nbytes for x in model.parameters())
        self.layers, quant = (
            (Layers(), options.quant) if "blocks" in options.disable else keep_one_of_each(model, options.quant)
        )
        self.model, self.options, self.report = model, dataclasses.replace(options, quant=quant), Report()
        ids, kwargs = step_inputs(model, **sizes, started=started, owned=True)
        cache = kwargs[caches.cache_keyword(model)]
        self.started = started if caches.has_states(cache) else None
        self.ones = {name for name in ("batch", "capacity") if sizes[name] == 1}  # which cannot be symbols
        self.marked = _mark_axes(ids, cache, sizes)
        model.register_forward_pre_hook(_follow_buffers, with_kwargs=True)
        with (
            contextlib.suppress(_Traced),
            torch.no_grad(),
            _torch.meta_constants_allowed(),
            _torch.without_fake_cache(),
        ):
            _torch.compile_afresh(model, self._compile, fullgraph=True)(ids, **kwargs)

    @staticmethod
    def _passes(options: Options) -> tuple[Any, Any]:
        """Those before sharding, and the rest."""
        passes = Backend(options).passes
        place = [name for name, _ in passes].index("shard")
        return passes[:place], passes[place:]

    def _compile(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        _torch.specialize_floats(module, always=True)
        self.inputs, self.mode = _torch.fake_inputs(module), _torch.fake_mode_of(inputs)
        self.axes = [[self.marked.get(id(x), {}).get(axis) for axis in range(len(sizes_of(x)))] for x in inputs]
        with _torch.refusals_pass_through():
            self.program = pipeline.outlined(
                module, inputs, self.mode, self.options, self.report, self.model, self.layers.copies
            )
            with _torch.faking(self.mode):
                pipeline.run_passes(self.program, self._passes(self.options)[0], self.options, 0, self.report)
        self.guards = _torch.symbol_facts(self.inputs, self.axes)[1]  # later passes only add those of sizes of 1
        raise _Traced("the step is traced")

    def _guard(self, names: Mapping[Any, str], fixed: set[str]) -> Any:
        terms, sizes = Terms(), self.sizes
        symbols = {symbol: terms.step(SIZE, name) for symbol, name in names.items()}
        facts = [terms.step("Equality", terms.step(SIZE, name), terms.number(sizes[name])) for name in sorted(fixed)]
        kind = terms.step(
            "StrictGreaterThan" if sizes["tokens"] > 1 else "Equality", terms.step(SIZE, "tokens"), terms.number(1)
        )
        terms.step("And", kind, *facts, *(terms.add(guard, symbols) for guard in self.guards))
        return terms.steps

    def capture(self, asked: Options) -> Capture:
        """Under the layout and the type of KV cache in `asked`."""
        quant = self.options.quant or QuantConfig()
        quant = dataclasses.replace(quant, kv_cache=asked.kv_cache or quant.kv_cache)
        options = dataclasses.replace(self.options, quant=quant, parallel=asked.parallel)
        program, report = self.program.copy(), copy.deepcopy(self.report)
        with _torch.faking(self.mode):
            pipeline.run_passes(program, self._passes(options)[1], options, 0, report)
            pipeline.finish(program)
        check_effect([report], options)
        prepare_costs(program, None)
        names, _, fixed = _torch.symbol_facts(self.inputs, self.axes)
        fixed |= self.ones
        listing = Listing(program, names)
        sheet, whole_cache = repeated(listing, listing.sheet(options), self.layers)
        left = [
            dataclasses.replace(x, weight_bytes=x.weight_bytes * program.copies_of(x.module)) for x in report.skipped
        ]
        sheet = sheet._replace(
            held=[*sheet.held, Held("weights", "towers", listing.terms.number(self.idle_bytes))],
            notes=[*sheet.notes, *whole_weights(left, self.weight_bytes), *self.notes],
        )
        limit = position_limit(self.model.config)
        return Capture(sheet, self._guard(names, fixed), sorted(fixed), self.started, whole_cache, limit)
