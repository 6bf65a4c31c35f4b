"""Writes an annotated program as a `CostGraph`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import sympy
from torch.fx import Graph, Node

from tensorcast.config.options import Options
from tensorcast.cost.analysis import memory
from tensorcast.cost.analysis.op_work import absorbed_cost_notes, fallback_notes, user_kernel_notes
from tensorcast.cost.analysis.sizes import CONTEXT, NO_WINDOW, ONLY_DECODES, WINDOW, node_bytes, sizes_of
from tensorcast.cost.model.cost_graph import CostGraph, CostOp, ResidentTensor
from tensorcast.cost.model.events import BlockCall
from tensorcast.cost.model.expressions import ExprBuilder, Term
from tensorcast.graph.meta import module_of
from tensorcast.graph.nodes import expression, fake_value, inputs_of, is_ours, is_tensor, node_inputs
from tensorcast.graph.program import Program, module_path
from tensorcast.ops.registry import op_spec, traits_of

T = TypeVar("T")
Symbols = Mapping[sympy.Symbol, Term]
EQUAL_TOKEN_COUNTS = "Every data-parallel rank is taken to have as many tokens as this one."


class _WrittenBlock(NamedTuple):
    number: int
    peak: Term  # of the activations inside it


def bind_symbols(graph: Graph, values: Iterable[Sequence[T]]) -> dict[sympy.Symbol, T]:
    """Given a value for each size of each graph input, return the value of each size that is a plain symbol."""
    bound = {}
    for node, node_values in zip(inputs_of(graph), values, strict=True):
        for size, value in zip(sizes_of(fake_value(node)), node_values, strict=True):
            if expression(size).is_Symbol:
                bound[expression(size)] = value
    return bound


def _emulated_tensor_cores(nodes: Iterable[Node]) -> list[str]:
    """Return the tensor cores that some GEMM's formats are meant for, where our kernels unpack the operands instead."""
    found = set()
    for node in filter(is_ours, nodes):
        weights, inputs = op_spec(node.target).formats(node.args)
        tensor_core = node.meta["cost"].work.tensor_core
        if weights.info.is_emulated and inputs.emulated and tensor_core == weights.info.tensor_core:
            found.add(tensor_core)
    return sorted(found)


class CostGraphBuilder:
    """Builds one program's cost graph. `symbols` needs a term for each of the program's symbols before `build`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.terms = ExprBuilder()
        self.symbols = {CONTEXT: self.terms.size("context")} | dict.fromkeys(ONLY_DECODES, self.terms.number(0))
        self.returned_cache = memory.returned_cache(program)
        self._blocks: list[list[CostOp]] = []
        self._peaks = {self.terms.number(0)}  # the activations at each point of the program
        self._written: dict[object, _WrittenBlock] = {}

    def term(self, size: sympy.Expr) -> Term:
        return self.terms.add(size, self.symbols)

    def build(self, options: Options) -> CostGraph:
        """Return the cost graph. It shares its expressions with `terms`, so callers may still add to them."""
        calls = list(self._calls())
        nodes = self.program.nodes()
        notes = [EQUAL_TOKEN_COUNTS] if options.parallel.dp_ranks_share_layers else []
        return CostGraph(
            expressions=self.terms.steps,
            blocks=self._blocks,
            calls=calls,
            resident=list(self.resident_tensors()),
            returned_cache=self.term(node_bytes(*self.returned_cache)),
            peak=self.terms.step("Max", *self._peaks),
            outputs=self.term(node_bytes(*memory.allocated_outputs(self.program))),
            emulated_tensor_cores=_emulated_tensor_cores(nodes),
            notes=notes + absorbed_cost_notes(nodes),
            own_engine_notes=[] if "kernels" in options.disable else user_kernel_notes(nodes),
            fallback_notes=fallback_notes(nodes),
        )

    def resident_tensors(self) -> Iterator[ResidentTensor]:
        for index, (node, forms) in enumerate(memory.resident_forms(self.program).items()):
            if is_tensor(node):
                for transform, size in forms.items():
                    yield ResidentTensor(memory.kind_of(node), index, self.term(size), transform)

    def _add_block(self, nodes: Iterable[Node], symbols: Symbols) -> int:
        """Write the ops among some nodes as a new block, and return its index."""
        ops: list[CostOp] = []
        collectives: dict[Node, int] = {}
        waits_for: list[int] = []  # a view of a collective's result passes the wait on to the next op
        for node in nodes:
            waits_for += [collectives[source] for source in node.all_input_nodes if source in collectives]
            cost = node.meta["cost"]
            if not cost.name:
                continue
            if cost.work.is_collective:
                collectives[node] = len(ops)
            work = cost.work.map_sizes(lambda size: self.terms.add(size, symbols))
            ops.append(CostOp(cost.name, traits_of(node.target).category, cost.absorbed, work, tuple(waits_for)))
            waits_for = []
        self._blocks.append(ops)
        return len(self._blocks) - 1

    def _live_bytes(self, graph: Graph, symbols: Symbols) -> dict[Node, Term]:
        live = memory.live_bytes(graph, self.returned_cache, lambda size: self.terms.add(size, symbols))
        return {node: self.terms.sum(sizes) for node, sizes in live.items()}

    def _called_block(self, call: Node, graph: Graph) -> _WrittenBlock:
        """Write a block once for each set of sizes and windows that it is called with."""
        arguments = [[self.term(expression(size)) for size in sizes_of(fake_value(x))] for x in node_inputs(call)]
        symbols = self.symbols | bind_symbols(graph, arguments) | {WINDOW: self.terms.number(call.meta["window"])}
        key = graph, *symbols.items()
        if key not in self._written:
            peak = self.terms.step("Max", self.terms.number(0), *set(self._live_bytes(graph, symbols).values()))
            self._written[key] = _WrittenBlock(self._add_block(graph.nodes, symbols), peak)
        return self._written[key]

    def _calls(self) -> Iterator[BlockCall]:
        """Yield each call of a block. The ops between two calls become blocks too, one for each layer."""
        program = self.program
        live = self._live_bytes(program.top.graph, self.symbols | {WINDOW: self.terms.number(NO_WINDOW)})
        self._peaks.update(live.values())

        def call_and_layer(node: Node) -> tuple[Node | None, int | None]:
            return node if node.op == "call_module" else None, program.layer_of(node)

        def modules_of(nodes: Iterable[Node], call: Node | None) -> list[str]:
            return [module_path(module_of(node), call) for node in nodes if node.meta["cost"].name]

        blocks = program.blocks
        running = [node for node in program.top.graph.nodes if node.op in ("call_module", "call_function")]
        for (call, layer), group in itertools.groupby(running, call_and_layer):
            if call is not None:
                graph = blocks[str(call.target)].graph
                block = self._called_block(call, graph)
                self._peaks.add(self.terms.sum([live[call], block.peak]))
                yield BlockCall(block.number, modules_of(graph.nodes, call), layer)
                continue
            nodes = list(group)
            modules = modules_of(nodes, None)
            if modules:
                yield BlockCall(self._add_block(nodes, self.symbols), modules, layer)
