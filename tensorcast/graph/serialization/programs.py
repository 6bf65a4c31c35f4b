"""Takes graphs, programs and reports apart and builds them again."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from tensorcast._compat.fx import LazyGraphModule
from tensorcast.graph.aliasing import aliased_input, written_by
from tensorcast.graph.program import Program
from tensorcast.graph.report import Report
from tensorcast.graph.serialization.errors import NotStorable

# These attributes of a report belong to the running process, or follow from the others.
NOT_IN_A_STORED_REPORT = "cost_model", "graphs", "_cuda_graphs"


class NodeIndex:
    """Stands for a node in the arguments of a later one. It is no tuple, because FX would look inside."""

    def __init__(self, index: int) -> None:
        self.index = index


class StoredProgram(Program):
    """A restored program, whose graphs are built when they are first read."""

    def __init__(self, read_parts: Callable[[], list[Any]]) -> None:
        self._read_parts = read_parts
        self._evaluated = {}
        self.stages = {}  # only the passes read them, and those have run

    @functools.cached_property
    def top(self) -> GraphModule:  # type: ignore[override]
        return self._read_parts()[0]

    @functools.cached_property
    def copies(self) -> dict[str, int]:  # type: ignore[override]
        return self._read_parts()[1]


def _is_written(node: Node) -> bool:
    return any(node in written_by(user) or (aliased_input(user) is node and _is_written(user)) for user in node.users)


def _attribute(module: GraphModule, node: Node) -> object:
    """Return the constant or the block that a node names."""
    value = operator.attrgetter(str(node.target))(module)
    if isinstance(value, Tensor) and _is_written(node):
        raise NotStorable(f"a graph writes to its constant {node.target}, so a copy of that would not do")
    return value


def module_parts(module: GraphModule) -> tuple[object, ...]:
    """Return a module's constants and blocks by name, and then one tuple for each of its nodes."""
    attributes = {}
    indices: dict[Node, Any] = {}
    rows = []
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            attributes[node.target] = _attribute(module, node)
        args = map_arg(node.args, indices.__getitem__) if node.args else ()
        kwargs = map_arg(node.kwargs, indices.__getitem__) if node.kwargs else None
        rows.append((node.op, node.name, node.target, args, kwargs, tuple(node.meta), *node.meta.values()))
        indices[node] = NodeIndex(len(indices))
    return attributes, *rows


def module_from(attributes: dict[str, object], *rows: tuple[Any, ...]) -> GraphModule:
    graph = Graph()
    nodes: list[Node] = []

    def resolve(value: Any) -> Any:
        return nodes[value.index] if isinstance(value, NodeIndex) else value

    for op, name, target, args, kwargs, meta_keys, *meta_values in rows:
        args, kwargs = map_aggregate((args, kwargs), resolve)
        node = graph.create_node(op, target, args, kwargs, name)
        node.meta.update(zip(meta_keys, meta_values, strict=True))
        nodes.append(node)
    return LazyGraphModule(attributes, graph)


def report_parts(report: Report) -> tuple[dict[str, object]]:
    return ({name: value for name, value in vars(report).items() if name not in NOT_IN_A_STORED_REPORT},)


def report_from(attributes: dict[str, Any]) -> Report:
    report = Report()
    report.programs.update(attributes["programs"])  # `graphs` reads this very dict
    vars(report).update({name: value for name, value in attributes.items() if name != "programs"})
    return report


def earlier_programs(report: Report) -> list[Program]:
    """Return the programs that only a reader of the report needs: all but the final one."""
    return [*list(report.programs.values())[:-1], *(program for _, _, program in report.rewrite_programs)]
