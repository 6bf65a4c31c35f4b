"""Traces one step of a named model on the meta device, and turns it into a cost graph for any parallel layout."""

import abc
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

import torch
from torch import Tensor
from torch.fx import GraphModule

from tensorcast._compat.fake_tensors import (
    fake_inputs,
    fake_mode_of,
    faking,
    meta_constants_allowed,
    symbol_facts,
    without_fake_cache,
)
from tensorcast._compat.frames import PassesThroughDynamo, compile_afresh, errors_pass_through, specialize_floats
from tensorcast.compiler.checks import check_effect, check_globs
from tensorcast.compiler.pass_manager import SHORTENED, PassManager
from tensorcast.compiler.recurrent import tracing_recurrent_ops
from tensorcast.config.options import Options, QuantConfig
from tensorcast.cost.analysis.annotate import annotate
from tensorcast.cost.analysis.builder import CostGraphBuilder
from tensorcast.cost.analysis.layer_table import LayerPlaces
from tensorcast.cost.analysis.sizes import sizes_of
from tensorcast.cost.model.cost_graph import CostGraph, ResidentTensor
from tensorcast.cost.model.expressions import Term
from tensorcast.cost.model.stages import LayerTable, PlacedTensor
from tensorcast.estimator.declared_quant import with_declared_quant
from tensorcast.estimator.dynamic_axes import AxisNames
from tensorcast.estimator.layers import LayerKinds, keep_one_of_each
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.multimodal import language_model
from tensorcast.estimator.notes import cross_attention_notes, skipped_weight_notes
from tensorcast.estimator.repeat import repeated_calls, repeated_memory, repeated_table, states_in_modules
from tensorcast.estimator.trace_store import CostTrace
from tensorcast.graph.fake_memo import FakeMemo
from tensorcast.graph.program import Program
from tensorcast.graph.report import Report

FIRST_LAYOUT_STAGE = "shard"  # the stages before it depend on neither the parallel layout nor the KV cache's dtype


class _Traced(PassesThroughDynamo):
    """Ends the compilation once the graph is captured, as nothing will run."""


class ModelTrace(abc.ABC):
    """A model's graph after the passes that come before sharding. `finish` continues it for any parallel layout.

    A subclass builds the inputs of its kind of step, sets `axis_names` and `cache_ids`, and then calls `_trace`.
    """

    axis_names: AxisNames  # of the inputs' dynamic axes
    cache_ids: Collection[int]  # of the tensors in the KV cache

    def __init__(self, spec: ModelSpec, options: Options) -> None:
        self.model, self.encoder_bytes, model_notes = language_model(spec.fields, spec.layers)
        options, quant_notes, self.quant_understood = with_declared_quant(self.model, options, spec.unquantized)
        check_globs(self.model, options)
        self.notes = quant_notes + model_notes
        self.weight_bytes = sum(weight.nbytes for weight in self.model.parameters())

        self.layers = LayerKinds()
        quant = options.quant
        if "blocks" not in options.disable:
            self.layers, quant = keep_one_of_each(self.model, quant)
        self.options = dataclasses.replace(options, quant=quant)
        self.report = Report()
        self._fake_memo = FakeMemo()  # shared by all layouts

    @abc.abstractmethod
    def finish(self, requested: Options) -> CostTrace:
        """Return the whole model's cost graph, under the parallel layout and the KV cache dtype in `requested`."""

    def _trace(self, function: Callable[..., object], *args: object, **kwargs: object) -> None:
        recurrent_ops = tracing_recurrent_ops(self.options)
        with (
            contextlib.suppress(_Traced),
            torch.no_grad(),
            meta_constants_allowed(),
            without_fake_cache(),
            recurrent_ops,
        ):
            compile_afresh(function, self._capture, fullgraph=True)(*args, **kwargs)

    def _symbol_names(self, value: object) -> list[str | None]:
        """Return the name of each size of a graph input, or None where the size is not marked as dynamic."""
        names = self.axis_names.get(id(value), {}) if isinstance(value, Tensor) else {}
        return [names.get(axis) if size > 1 else None for axis, size in enumerate(sizes_of(value))]

    def _classify_inputs(self, inputs: Sequence[object]) -> None:
        """Find the cache's tensors among the graph's inputs, and the weights that the graph never reads."""
        self.input_ids = list(map(id, inputs))
        self.input_axes = [self._symbol_names(value) for value in inputs]
        self.cache_inputs = {index for index, value in enumerate(inputs) if id(value) in self.cache_ids}
        read = set(self.input_ids)
        self.unread_weights = {name: x.nbytes for name, x in self.model.named_parameters() if id(x) not in read}

    def _capture(self, module: GraphModule, inputs: Sequence[object]) -> NoReturn:
        """Act as Dynamo's backend: capture the graph, run the first passes, and stop."""
        specialize_floats(module, always=True)
        self.fake_inputs = fake_inputs(module)
        self.fake_mode = fake_mode_of(inputs)
        self._classify_inputs(inputs)
        with errors_pass_through():
            manager = PassManager(self.options)
            self.program = manager.capture(module, inputs, self.fake_mode, self.report, self.model, self.layers.copies)
            with faking(self.fake_mode):
                manager.run(self.program, self.report, stop=FIRST_LAYOUT_STAGE)
        # Later passes only add guards that sizes are not 1.
        _, self.dynamo_guards, _ = symbol_facts(self.fake_inputs, self.input_axes)
        raise _Traced("the step is traced")

    def _run_remaining_passes(self, requested: Options) -> tuple[Program, Report, Options]:
        quant = self.options.quant or QuantConfig()
        quant = dataclasses.replace(quant, kv_cache=requested.kv_cache or quant.kv_cache)
        options = dataclasses.replace(self.options, quant=quant, parallel=requested.parallel)
        program = self.program.copy()
        report = copy.deepcopy(self.report)
        manager = PassManager(options)
        with faking(self.fake_mode), self._fake_memo.use():
            manager.run(program, report, start=FIRST_LAYOUT_STAGE)
            manager.finish(program, report)
        check_effect([report], options)
        manager.run_late("schedule", program, report)
        return program, report, options

    def _notes(self, program: Program, report: Report) -> list[str]:
        skips = [
            dataclasses.replace(skip, weight_bytes=skip.weight_bytes * program.copies_of(skip.module))
            for skip in report.skipped
        ]
        return [
            *skipped_weight_notes(skips, self.weight_bytes),
            *(f"{skip.reason}." for skip in skips if skip.reason.endswith(SHORTENED)),
            *self.notes,
            *cross_attention_notes(self.model, sum(self.unread_weights.values())),
        ]

    def _cost_graph(
        self, builder: CostGraphBuilder, report: Report, options: Options, full_length_inputs: Collection[int]
    ) -> tuple[CostGraph, Term, LayerTable]:
        """Return the cost graph of all layers, the bytes of a KV cache without windows, and the layers' table."""
        program = builder.program
        annotate(program, None)
        graph = builder.build(options)
        places = LayerPlaces(builder)
        resident, whole_cache, placed = repeated_memory(
            builder, graph.resident, self.cache_inputs, full_length_inputs, places
        )
        unread_bytes = sum(size * program.copies_of(name) for name, size in self.unread_weights.items())
        unread = ResidentTensor("weights", "unread", builder.terms.number(unread_bytes + self.encoder_bytes))
        on_all_stages = [unread, states_in_modules(builder)]
        placed += [PlacedTensor(tensor, ()) for tensor in on_all_stages]
        table = repeated_table(places.table(placed), self.layers)
        graph = graph._replace(
            calls=repeated_calls(graph.calls, self.layers),
            resident=[*resident, *on_all_stages],
            notes=[*graph.notes, *self._notes(program, report)],
        )
        return graph, whole_cache, table
