"""The cost target. Each call of the compiled graph adds its cost, at that call's sizes, to the open `Runtime`s."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from tensorcast.config.hardware import find_hardware
from tensorcast.config.options import Options
from tensorcast.cost.analysis.builder import CostGraphBuilder, bind_symbols
from tensorcast.cost.analysis.layer_table import layer_table
from tensorcast.cost.analysis.resident import storage_key
from tensorcast.cost.analysis.sizes import CONTEXT, sizes_of
from tensorcast.cost.model.evaluator import CostEvaluator
from tensorcast.cost.model.events import BlockCall, BlockEvents, Event, InputMemory, StepCost
from tensorcast.cost.model.kernels import OURS
from tensorcast.cost.model.runtime import open_runtimes
from tensorcast.cost.model.stages import cut_into_stages
from tensorcast.cost.model.timing import timer_for
from tensorcast.graph.nodes import fake_value, inputs_of
from tensorcast.graph.program import Program, module_path
from tensorcast.graph.report import Report, Skip

FULL_CONTEXT = 2**40  # fills any static cache
UNKNOWN_CONTEXT = "The cache's live length is unknown, so it is estimated as full; give context=."


class _CallCosts:
    """Evaluates an annotated program's cost for the inputs of a call."""

    def __init__(self, program: Program, options: Options) -> None:
        self._timer = timer_for(find_hardware(options.hardware), options.engine)
        self._placeholders = inputs_of(program.top.graph)
        locations = [
            [(index, axis) for axis in range(len(sizes_of(fake_value(node))))]
            for index, node in enumerate(self._placeholders)
        ]
        self._locations = bind_symbols(program.top.graph, locations)  # the input and the axis that give each symbol

        builder = CostGraphBuilder(program)
        builder.symbols |= {symbol: builder.terms.size(str(symbol)) for symbol in self._locations}
        graph = builder.build(options)
        self._stages: list[tuple[range, CostEvaluator]] = []
        if program.stages:
            table = layer_table(builder, graph.resident)
            graph, stages = cut_into_stages(graph, table, options.parallel, self._timer.gpu, options.engine == OURS)
            self._stages = [(stage.layers, CostEvaluator(stage.graph)) for stage in stages]
        self._evaluator = CostEvaluator(graph)
        costs = [node.meta["cost"] for node in program.nodes()]
        self._needs_context = any(CONTEXT in cost.bytes.free_symbols for cost in costs)

    def _cached_tokens(self, inputs: Sequence[object]) -> int | None:
        """Read the length of a static cache, which is an integer scalar that the graph advances."""
        for node, value in zip(self._placeholders, inputs, strict=True):
            if not node.meta["written"] or not isinstance(value, Tensor):
                continue
            if value.ndim == 0 and value.dtype == torch.int64 and not value.is_meta:
                return int(value)
        return None

    def step(self, inputs: Sequence[object], context: int | None) -> StepCost:
        if context is None:
            context = self._cached_tokens(inputs)
        sizes = {str(symbol): int(sizes_of(inputs[index])[axis]) for symbol, (index, axis) in self._locations.items()}
        sizes["context"] = FULL_CONTEXT if context is None else context
        values = self._evaluator.values(sizes)
        step = self._evaluator.step(values, self._timer)

        # The cost graph knows an input by its index. Across graphs and calls, it is known by its storage.
        tensors: dict[object, Tensor] = {index: x for index, x in enumerate(inputs) if isinstance(x, Tensor)}

        def by_storage(step: StepCost) -> list[InputMemory]:
            return [source._replace(storage=storage_key(tensors[source.storage])) for source in step.inputs]

        stages = [(layers, evaluator.step(values, self._timer)) for layers, evaluator in self._stages]
        stages = [(layers, stage._replace(inputs=by_storage(stage))) for layers, stage in stages]
        memory = by_storage(step)
        # A parameter that the passes made needless is freed, so it must not count as an unread weight.
        memory += [InputMemory("weights", storage_key(x), None, 0) for x in inputs if isinstance(x, nn.Parameter)]
        notes = list(step.notes)
        if self._needs_context and context is None:
            notes.append(UNKNOWN_CONTEXT)
        return step._replace(inputs=memory, notes=notes, stages=stages)


def _uncaptured_step(report: Report) -> StepCost:
    placeholder = Event("an uncaptured graph", "", 0.0, 0, 0, 0, 1, "memory", (), known=False)
    note = f"A graph is not estimated, because {report.skipped[-1].reason}."
    return StepCost([BlockEvents([placeholder], 1)], [BlockCall(0, [""])], notes=[note])


def _report_unknown_ops(program: Program, report: Report) -> None:
    for node, call in program.walk():
        cost = node.meta["cost"]
        if not cost.work.known:
            report.skipped.append(Skip("cost", module_path(node.meta["module"], call), cost.name, "it has no formula"))


def compile_for_cost(
    module: GraphModule, program: Program | None, options: Options, report: Report
) -> Callable[..., Any]:
    """Return a function that runs Dynamo's graph unchanged, and adds the program's cost to the open Runtimes.

    `program` is annotated. It is None if the graph could not be captured.
    """
    costs = None
    if program is not None:
        costs = _CallCosts(program, options)
        _report_unknown_ops(program, report)

    def compiled(*inputs: object) -> object:
        report.calls += 1
        weights = [value for value in inputs if isinstance(value, nn.Parameter)]
        for runtime in open_runtimes():
            if costs is None:
                step = _uncaptured_step(report)
                runtime._omit(step.notes)
            else:
                step = costs.step(inputs, runtime._context)
            runtime._collect(step, options, weights)
        return module(*inputs)

    return compiled
