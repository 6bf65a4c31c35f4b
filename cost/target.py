"""The cost target: each call of the compiled graph adds its price, at that call's sizes, to the open `Runtime`s."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from tensorcast._torch import storage_id
from tensorcast.cost import memory
from tensorcast.cost.annotate import annotate
from tensorcast.cost.formulas import CONTEXT, WINDOW, Work, node_bytes
from tensorcast.cost.results import Event, Step, duration, open_runtimes
from tensorcast.cost.timing import Call, Time, Timer
from tensorcast.formats import parse_format
from tensorcast.graph.nodes import args_of, expression, inputs_of, is_ours, is_tensor, named_args, val
from tensorcast.graph.program import Program, module_path
from tensorcast.options import Options
from tensorcast.report import Report, Skip

FULL = 2**40  # a context that fills any cache
Sizes = tuple[tuple[Any, int], ...]  # symbols and their values


def _sizes_of(value: Any) -> Sequence[Any]:
    return value.shape if isinstance(value, torch.Tensor) else [value] if type(value) in (int, torch.SymInt) else []


def _bind(graph: Graph, given: Sequence[Sequence[int]], context: int, window: int = FULL) -> Sizes:
    pairs = zip(inputs_of(graph), given, strict=True)
    found = {
        expression(own): size for node, sizes in pairs for own, size in zip(_sizes_of(val(node)), sizes, strict=True)
    }
    return (CONTEXT, context), (WINDOW, window), *((symbol, size) for symbol, size in found.items() if symbol.is_Symbol)


def _value(term: Any, sizes: Sizes) -> float:
    return float(sympy.sympify(term).xreplace({symbol: sympy.Integer(size) for symbol, size in sizes}))


def _calls(work: Work, sizes: Sizes) -> list[Call]:
    moved = work.bytes + work.side_bytes
    plain = Call("product", work.unit.replace("int8", "w8a8").replace("fp4", "nvfp4"), (work.flops, moved))
    calls = work.calls or [plain if work.flops != 0 else Call("stream", "bf16", (moved,))]
    return [call._replace(sizes=tuple(_value(size, sizes) for size in call.sizes)) for call in calls]


def _event(node: Node, sizes: Sizes, timer: Timer) -> Event:
    cost = node.meta["cost"]
    times = {"memory": cost.memory_s, "compute": cost.compute_s, "communication": cost.link_s}
    flops, moved, message = (round(_value(term, sizes)) for term in (cost.flops, cost.bytes, cost.work.message))
    bound = max(times, key=lambda kind: _value(times[kind], sizes))
    time = timer.time(_calls(cost.work, sizes)) if moved or message else Time()
    return Event(
        cost.name, node.meta.get("module", ""), time.seconds, flops, moved, message, cost.work.group, bound,
        cost.absorbed, cost.work.known, _value(cost.latency_s, sizes), time.doubt_s, time.carried_s,
    )  # fmt: skip


class Pricer:
    """Evaluates an annotated program's expressions. A block is evaluated once for each set of sizes it meets."""

    def __init__(self, program: Program, timer: Timer) -> None:
        self.program, self.blocks, self.timer = program, program.blocks, timer
        self.forms = memory.resident_forms(program)
        self.returned = memory.returned_cache(program)
        self.live = {m.graph: memory.live_bytes(m.graph, self.returned) for m, _ in program.modules()}
        self.evaluate = functools.lru_cache(maxsize=256)(self._evaluate)
        costs = [node.meta["cost"] for module, _ in program.modules() for node in module.graph.nodes]
        self.reads_cache = any(CONTEXT in cost.bytes.free_symbols for cost in costs)

    def _evaluate(self, graph: Graph, sizes: Sizes) -> tuple[list[Event], int]:
        """A graph's events, and the peak of its activations. A collective holds up only what needs its result."""
        events, peak, now, link_free = [], 0, 0.0, 0.0
        arrivals: dict[Node, float] = {}
        value = functools.cache(lambda term: round(_value(term, sizes)))
        for node in graph.nodes:
            inner, inner_peak = list[Event](), 0
            now = max([now, *(arrivals.get(source, 0.0) for source in node.all_input_nodes)])
            if node.op == "call_module":
                block = self.blocks[node.target].graph
                given = [[value(expression(size)) for size in _sizes_of(val(arg))] for arg in args_of(node)]
                inner, inner_peak = self.evaluate(block, _bind(block, given, sizes[0][1], node.meta["window"]))
                inner = [event._replace(module=module_path(event.module, node)) for event in inner]
            elif node.meta["cost"].name:
                inner = [_event(node, sizes, self.timer)]
            sends = node.meta["cost"].work.group > 1
            start = max(now, link_free) if sends else now
            events += [event._replace(start_s=start + event.start_s) for event in inner]
            if sends:
                link_free = arrivals[node] = start + duration(inner)
            else:
                now += duration(inner)
            peak = max(peak, value(self.live[graph][node]) + inner_peak)
        return events, peak

    def _held(self, inputs: Sequence[Any], sizes: Sizes) -> Iterator[tuple[str, Any, int]]:
        value = functools.cache(lambda term: round(_value(term, sizes)))
        for (node, forms), tensor in zip(self.forms.items(), inputs, strict=True):
            for recipe, size in forms.items() if is_tensor(node) else ():
                yield memory.kind_of(node), (storage_id(tensor), tensor.storage_offset(), recipe), value(size)

    def _cached_tokens(self, inputs: Sequence[Any]) -> int | None:
        """A static cache counts its tokens in a scalar that the graph advances."""
        counters = [x for node, x in zip(self.forms, inputs, strict=True) if node.meta["written"] and x.ndim == 0]
        return next((int(x) for x in counters if x.dtype == torch.int64 and not x.is_meta), None)

    def step(self, inputs: Sequence[Any], context: int | None) -> Step:
        context = self._cached_tokens(inputs) if context is None else context
        graph = self.program.top.graph
        sizes = _bind(graph, [_sizes_of(x) for x in inputs], FULL if context is None else context)
        events, peak = self.evaluate(graph, sizes)
        unsure = self.reads_cache and context is None
        notes = ["The cache's live length is unknown, so it is priced as full; give context=."] if unsure else []
        return Step(
            events, list(self._held(inputs, sizes)), round(_value(node_bytes(*self.returned), sizes)), peak, notes
        )


def _is_unpacked(node: Node) -> bool:
    return is_ours(node) and parse_format((call := named_args(node)).get("x_format", call.get("up_x_format", ""))).wide


def _notes(program: Program, options: Options) -> Iterator[str]:
    gpu = options.hardware
    works = {(node.meta["cost"].work.unit, _is_unpacked(node)) for node, _ in program.walk()}
    for unit, unpacked in sorted(works):
        if getattr(gpu, unit) is None:
            yield f"The {gpu.name} has no {unit.upper()} matrix unit, so those products are priced as bf16."
        elif unpacked and unit == "fp4" and options.engine == "tensorcast":
            yield "tensorcast's kernels unpack FP4 to 16 bits, and are priced so. Other engines use the FP4 unit."
    if any((work := node.meta["cost"].work).group * work.stride > gpu.gpus_per_node for node, _ in program.walk()):
        link = (
            "its datasheet rate, which nothing here has measured" if gpu.link_between_nodes else "the rate within one"
        )
        yield f"A group spans nodes. The link between them is priced at {link}."
    if options.parallel._mixes_tokens:
        yield "Every attention group is taken to bring as many tokens as this one."


def price(module: GraphModule, program: Program | None, options: Options, report: Report) -> Callable[..., Any]:
    pricer = None
    if program is None:
        notes = [f"A graph is not priced, because {report.skipped[-1].reason}."]
        missing = Event("an uncaptured graph", "", 0.0, 0, 0, 0, 1, "memory", (), False)
    else:
        annotate(program, options.hardware)
        pricer, notes = Pricer(program, Timer(options.hardware, options.engine)), list(_notes(program, options))
        for node, call in program.walk():
            if not (cost := node.meta["cost"]).work.known:
                report.skipped.append(
                    Skip("cost", module_path(node.meta["module"], call), cost.name, "it has no formula")
                )

    def compiled(*inputs: Any) -> Any:
        report.calls += 1
        weights = [x for x in inputs if isinstance(x, torch.nn.Parameter)]
        for runtime in open_runtimes():
            step = pricer.step(inputs, runtime._context) if pricer else Step([missing], [], 0, 0, [])
            runtime._add(step._replace(notes=[*notes, *step.notes]), options.hardware, weights)
        return module(*inputs)

    return compiled
