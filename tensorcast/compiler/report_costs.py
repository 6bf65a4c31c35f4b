"""Makes reports that can cost their own graphs, for `to_networkx`, `to_html` and the dumps."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import sympy
import torch
from torch import nn
from torch.fx import Node

from tensorcast._compat.fake_tensors import hints
from tensorcast.config.hardware import Hardware, find_hardware
from tensorcast.config.options import Options
from tensorcast.cost.analysis.annotate import annotate
from tensorcast.cost.analysis.sizes import CONTEXT, NO_WINDOW, ONLY_DECODES, WINDOW
from tensorcast.cost.model.runtime import open_runtimes
from tensorcast.cost.model.timing import timer_for
from tensorcast.cost.model.work import Work, roofline
from tensorcast.graph.nodes import expression, fake_tensors, fake_value, inputs_of, op_name
from tensorcast.graph.program import Program
from tensorcast.graph.report import Report
from tensorcast.graph.viewer.stage import Costs, NodeCost

DEFAULT_HARDWARE = "h100"
FULL_CONTEXT = 2**40  # fills any static cache
PAGED_CONTEXT = 1024  # a paged cache has no capacity for each sequence, so some length must be assumed


def _example_sizes(program: Program) -> dict[sympy.Symbol, int]:
    """Return the value that each symbolic size had in the call that was compiled."""
    found: dict[sympy.Symbol, int] = {}
    for node in inputs_of(program.top.graph):
        sizes = [fake_value(node), *(size for tensor in fake_tensors(node) for size in tensor.shape)]
        symbolic = [size for size in sizes if isinstance(size, torch.SymInt) and expression(size).is_Symbol]
        found |= dict(zip(map(expression, symbolic), hints(symbolic), strict=True))
    return found


def _evaluate(term: sympy.Expr | float, values: Mapping[sympy.Symbol, int]) -> float:
    if not isinstance(term, sympy.Basic):
        return term
    number = term.xreplace({symbol: sympy.Integer(values.get(symbol, 1)) for symbol in term.free_symbols})
    return int(number) if number.is_Integer else float(number)


@dataclass(frozen=True)
class ReportCosts:
    """A report's cost model. It evaluates the cost target's formulas at the sizes of the call that was compiled."""

    hardware: Hardware | None
    engine: str
    context: int | None  # the tokens in the KV cache, if they are known

    def __call__(self, program: Program) -> Costs:
        gpu = self.hardware or find_hardware(DEFAULT_HARDWARE)
        assumptions = [] if self.hardware else [f"No hardware was given, so times are for the {gpu.name}."]
        if any("eager_work" in node.meta for node in program.top.graph.nodes):
            assumptions.append("The graph was not captured. Each op of Dynamo's graph is costed as if it ran unfused.")
            return Costs(self._uncaptured_costs(program, gpu), gpu.name, assumptions)

        # Annotating writes to the nodes, and the cost target may still read the original's.
        annotated = program.copy()
        annotate(annotated, None)
        values = _example_sizes(program)
        if values:
            sizes = ", ".join(sorted(f"{symbol} = {value}" for symbol, value in values.items()))
            assumptions.append(f"Symbolic sizes are as in the compiled call: {sizes}.")
        context, note = self._context(annotated, values)
        if note:
            assumptions.append(note)

        @functools.cache
        def cost_of(node: Node, window: int) -> NodeCost:
            cost = node.meta["cost"]
            assumed = {CONTEXT: sympy.Integer(context), WINDOW: sympy.Integer(window)} | ONLY_DECODES
            work = cost.work.map_sizes(functools.partial(_evaluate, values=values | assumed))
            flops, moved = cost.flops.xreplace(assumed), cost.bytes.xreplace(assumed)
            formula = f"{flops} FLOPs, {moved} bytes" if flops.free_symbols or moved.free_symbols else ""
            return self._timed(cost.name, work, gpu, formula)

        by_node = {}
        for original, (node, call) in zip(program.walk(), annotated.walk(), strict=True):
            if node.meta["cost"].name:
                by_node[original] = cost_of(node, call.meta["window"] if call else NO_WINDOW)
        return Costs(by_node, gpu.name, assumptions)

    def _context(self, annotated: Program, values: dict[sympy.Symbol, int]) -> tuple[int, str]:
        """Return the tokens that the KV cache is taken to hold, and a sentence that says so if any cost uses them."""
        nodes = annotated.nodes()
        moved = sympy.Add(*(node.meta["cost"].bytes for node in nodes))
        if CONTEXT not in moved.free_symbols:
            return 0, ""
        if self.context is not None:
            return self.context, f"The KV cache holds {self.context} tokens of each sequence."
        unwindowed = values | {WINDOW: 4 * FULL_CONTEXT} | ONLY_DECODES
        full, fuller = (_evaluate(moved, unwindowed | {CONTEXT: size}) for size in (FULL_CONTEXT, 2 * FULL_CONTEXT))
        if full == fuller:
            return FULL_CONTEXT, "The KV cache is taken to be full."
        return PAGED_CONTEXT, f"The paged KV cache is taken to hold {PAGED_CONTEXT} tokens of each sequence."

    def _uncaptured_costs(self, program: Program, gpu: Hardware) -> dict[tuple[Node, Node | None], NodeCost]:
        costs = {}
        for node, call in program.walk():
            work = node.meta["eager_work"]
            if work:
                costs[node, call] = self._timed(op_name(node.target), Work(work.bytes, work.flops), gpu)
        return costs

    def _timed(self, name: str, work: Work, gpu: Hardware, formula: str = "") -> NodeCost:
        limits = roofline(work, gpu)
        moved = round(work.bytes + work.side_bytes)
        has_work = moved or work.flops or work.message
        seconds = timer_for(gpu, self.engine).time(work.kernel_calls()).seconds if has_work else 0.0
        return NodeCost(round(work.flops), moved, seconds, limits.total, limits.bound, name, work.known, formula)


def _title(options: Options, model: nn.Module | None) -> str:
    parts = ["Graph" if model is None else type(model).__name__]
    if options.quant and options.quant.scheme:
        parts.append(options.quant.scheme)
    if options.parallel.tensor_parallel_size > 1:
        parts.append(f"TP {options.parallel.tensor_parallel_size}")
    if options.has_pipeline:
        parts.append(f"PP {options.parallel.pipeline_parallel_size}")
    if options.parallel.expert_parallel_size > 1:
        parts.append(f"EP {options.parallel.expert_parallel_size}")
    if options.parallel.world_size > 1:
        parts.append(f"one of {options.parallel.world_size} ranks")
    return ", ".join(parts)


def new_report(options: Options, model: nn.Module | None = None) -> Report:
    """Return an empty report for a graph that is about to be compiled."""
    runtimes = open_runtimes() if options.target == "cost" else ()
    context = runtimes[-1]._context if runtimes else None
    return Report(ReportCosts(options.hardware, options.engine, context), _title(options, model))
