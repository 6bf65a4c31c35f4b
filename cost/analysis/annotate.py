"""Sets `meta["cost"]` on every node of a program: its FLOPs, its bytes and its roofline time."""

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
from torch.fx import Graph, Node

from tensorcast.config.hardware import Hardware
from tensorcast.cost.analysis.masks import mark_masks, mark_paged_selections
from tensorcast.cost.analysis.op_work import LOOKUPS, is_fusible, work_of
from tensorcast.cost.analysis.sizes import node_bytes
from tensorcast.cost.model.work import KernelCall, Work, roofline
from tensorcast.graph.aliasing import is_free, root_of
from tensorcast.graph.nodes import aten, first_input, is_op, op_name
from tensorcast.graph.program import Program
from tensorcast.ops.attention import attention

ZERO = sympy.Integer(0)
NO_WORK = Work(ZERO)


@dataclass(frozen=True)
class SymbolicCost:
    """The cost of one node, as sympy expressions in the graph's sizes."""

    name: str = ""  # empty for a node that launches nothing
    absorbed: tuple[str, ...] = ()
    work: Work = NO_WORK
    latency_s: sympy.Expr = ZERO  # the roofline time, or 0 if no hardware is given
    stored: bool = True  # False for a value that never leaves a fused kernel

    @property
    def flops(self) -> sympy.Expr:
        return sympy.sympify(self.work.flops)

    @property
    def bytes(self) -> sympy.Expr:
        return sympy.sympify(self.work.bytes + self.work.side_bytes)


def _longest(times: Sequence[sympy.Expr]) -> sympy.Expr:
    return sympy.Max(*times, evaluate=not any(time.free_symbols for time in times))  # comparing symbols is slow


def _shortest(times: Sequence[sympy.Expr]) -> sympy.Expr:
    return sympy.Min(*times)


def _cost(name: str, absorbed: tuple[str, ...], work: Work, gpu: Hardware | None) -> SymbolicCost:
    if gpu is None:
        return SymbolicCost(name, absorbed, work)
    limits = roofline(work.map_sizes(sympy.sympify), gpu, _longest, _shortest)
    return SymbolicCost(name, absorbed, work, limits.total)


def _fused_kernels(graph: Graph) -> list[set[Node]]:
    """Group connected fusible ops, and the views between them, as long as no other kernel runs in between."""
    closed: list[set[Node]] = []
    growing: list[set[Node]] = []
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            continue
        is_call = node.op == "call_function"
        feeding = [group for group in growing if not group.isdisjoint(node.all_input_nodes)]
        if is_call and is_free(node):
            if feeding:
                feeding[0].add(node)
        elif is_call and is_fusible(node):
            growing = [group for group in growing if group not in feeding]
            growing.append({node}.union(*feeding))
        else:
            closed += growing
            growing = []
    return closed


def _is_read_outside(node: Node, group: set[Node]) -> bool:
    return any(user not in group or (is_free(user) and _is_read_outside(user, group)) for user in node.users)


def _copies_attention_output(node: Node) -> bool:
    """Tell whether a node only gives other strides to the result of our attention, which puts the tokens first."""
    return is_op(node, aten.clone) and is_op(root_of(first_input(node)), attention)


def _annotate_fused_kernel(group: set[Node], gpu: Hardware | None) -> None:
    """Give the kernel's whole cost to its last op. It moves only the values that enter or leave the group."""
    nodes = sorted(node for node in group if not is_free(node))
    reads: dict[Node, Node] = {}  # from each outer value to the node whose size is read of it
    for node in nodes:
        for source in node.all_input_nodes:
            if source not in group:
                is_looked_up = is_op(node, *LOOKUPS) and source is node.args[0]
                reads[source] = node if is_looked_up else source
    stored = [node for node in nodes if _is_read_outside(node, group) or not node.users]
    for node in nodes:
        node.meta["cost"] = SymbolicCost(stored=node in stored)

    work = Work(node_bytes(*reads.values(), *stored))
    if len(nodes) == 1 and _copies_attention_output(nodes[0]):
        work = work._replace(calls=(KernelCall("layout_copy", "bf16", (work.bytes,)),))
    names = tuple(op_name(node.target) for node in nodes)
    if len(nodes) == 1:
        nodes[0].meta["cost"] = _cost(names[0], (), work, gpu)
    else:
        nodes[-1].meta["cost"] = _cost("inductor.fused", names, work, gpu)


def annotate(program: Program, gpu: Hardware | None) -> None:
    """Give every node a `SymbolicCost`. Without a GPU, the times are 0."""
    mark_paged_selections(program)
    for module, calls in program.modules():
        mark_masks(module.graph, calls)
        for node in module.graph.nodes:
            if is_free(node) or is_fusible(node):
                node.meta["cost"] = SymbolicCost()
            else:
                node.meta["cost"] = _cost(op_name(node.target), node.meta.get("absorbed", ()), work_of(node), gpu)
        for group in _fused_kernels(module.graph):
            _annotate_fused_kernel(group, gpu)
