"""Sets `meta["cost"]` on every node: its FLOPs, bytes and roofline time."""

from dataclasses import dataclass
from typing import Any

import sympy
from torch.fx import Graph, Node

from tensorcast.cost.collectives import algorithms, at_full_rate
from tensorcast.cost.formulas import LOOKUPS, Work, is_fusible, node_bytes, work_of
from tensorcast.cost.hardware import Hardware
from tensorcast.cost.masks import mark_masks
from tensorcast.graph.aliasing import is_free
from tensorcast.graph.nodes import is_op, op_name
from tensorcast.graph.program import Program

ZERO = sympy.Integer(0)
NO_WORK = Work(ZERO)


@dataclass(frozen=True)
class Cost:
    """Sympy expressions. Times are zero without hardware. A node that launches nothing has no name."""

    name: str = ""
    absorbed: tuple[str, ...] = ()
    work: Work = NO_WORK
    compute_s: Any = ZERO
    memory_s: Any = ZERO
    link_s: Any = ZERO
    latency_s: Any = ZERO
    stored: bool = True  # False for a value that never leaves a fused kernel

    @property
    def flops(self) -> Any:
        return sympy.sympify(self.work.flops)

    @property
    def bytes(self) -> Any:
        return sympy.sympify(self.work.bytes + self.work.side_bytes)


def _timed(name: str, absorbed: tuple[str, ...], work: Work, gpu: Hardware | None) -> Cost:
    if gpu is None:
        return Cost(name, absorbed, work)
    compute = sympy.sympify(work.flops) / (getattr(gpu, work.unit) or gpu.bf16)
    memory, wire = sympy.sympify(work.bytes) / gpu.bandwidth, ZERO
    if work.group > 1:
        kind, _, sizes = work.calls[0]
        wire = sympy.Min(*algorithms(kind, sizes[0], work.group, work.stride, gpu, at_full_rate).values())
    roofline = sympy.Max(compute, memory, evaluate=not (compute + memory).free_symbols) if work.flops != 0 else memory
    return Cost(name, absorbed, work, compute, memory, wire, roofline + work.side_bytes / gpu.bandwidth + wire)


def _kernels(graph: Graph) -> list[set[Node]]:
    """Connected fusible ops, and the views between them, that no other kernel separates."""
    done: list[set[Node]] = []
    growing: list[set[Node]] = []
    for node in graph.nodes:
        joined = [group for group in growing if not group.isdisjoint(node.all_input_nodes)]
        if is_free(node) and node.op == "call_function":
            for group in joined[:1]:
                group.add(node)
        elif node.op == "call_function" and is_fusible(node):
            growing = [*(group for group in growing if group not in joined), {node}.union(*joined)]
        elif node.op not in ("placeholder", "get_attr"):
            done, growing = done + growing, []
    return done


def _escapes(node: Node, group: set[Node]) -> bool:
    return any(user not in group or (is_free(user) and _escapes(user, group)) for user in node.users)


def _price_kernel(group: set[Node], gpu: Hardware | None) -> None:
    nodes = sorted(node for node in group if not is_free(node))
    reads = {
        source: node if is_op(node, *LOOKUPS) and source is node.args[0] else source
        for node in nodes
        for source in node.all_input_nodes
        if source not in group
    }
    stored = [node for node in nodes if _escapes(node, group) or not node.users]
    for node in nodes:
        node.meta["cost"] = Cost(stored=node in stored)
    names = tuple(op_name(node.target) for node in nodes)
    label = ("inductor.fused", names) if len(nodes) > 1 else (names[0], ())
    nodes[-1].meta["cost"] = _timed(*label, Work(node_bytes(*reads.values(), *stored)), gpu)


def annotate(program: Program, gpu: Hardware | None) -> None:
    for module, calls in program.modules():
        mark_masks(module.graph, calls)
        for node in module.graph.nodes:
            node.meta["cost"] = Cost()
            if not is_free(node) and not is_fusible(node):
                node.meta["cost"] = _timed(op_name(node.target), node.meta.get("absorbed", ()), work_of(node), gpu)
        for group in _kernels(module.graph):
            _price_kernel(group, gpu)
