"""Hands the runs of ATen ops between our kernels to Inductor, which fuses them."""

import dataclasses
import operator
from collections.abc import Callable

import torch
from torch.fx import Graph, GraphModule, Node

from tensorcast._compat import inductor
from tensorcast.config.options import Options
from tensorcast.graph.aliasing import is_free, root_of, written_by
from tensorcast.graph.meta import module_of
from tensorcast.graph.nodes import (
    aten,
    fake_tensor,
    fake_value,
    first_input,
    is_op,
    is_tensor,
    node_inputs,
    op_name,
    same,
)
from tensorcast.graph.report import KernelChoice, Report, Skip
from tensorcast.graph.rewrite import eliminate_dead_code
from tensorcast.graph.subgraphs import Subgraph
from tensorcast.lowering.inductor_cache import compile_or_load
from tensorcast.lowering.kernel_selection import has_kernels
from tensorcast.lowering.token_counts import of_any_size
from tensorcast.lowering.user_ops import is_user_op
from tensorcast.utils import progress
from tensorcast.utils.errors import first_line
from tensorcast.weights.transforms import is_transform


def _hoist_weight_transforms(graph: Graph) -> set[Node]:
    """Move weight transforms and constants to the top, where they interrupt no subgraph, and return them."""
    hoisted = set(graph.find_nodes(op="get_attr"))
    for node in filter(is_transform, graph.nodes):
        while node.op != "placeholder":
            hoisted.add(node)
            node = node.all_input_nodes[0]
    start = next(node for node in graph.nodes if node.op != "placeholder" and node not in hoisted)
    for node in sorted(hoisted):
        start.prepend(node)
    return hoisted


def _is_for_inductor(node: Node, options: Options) -> bool:
    """Tell whether Inductor may have a node. Under CUDA graphs a user's op stays out, so that it can be watched."""
    is_only_allocated = is_op(node, aten.empty_permuted)  # as for a pipeline's receive; Inductor must not merge two
    if node.op != "call_function" or has_kernels(node) or is_only_allocated:
        return False
    return not (is_user_op(node.target) and options.cuda_graphs)


def _find_runs(graph: Graph, options: Options) -> list[list[Node]]:
    """Return the runs of consecutive nodes that Inductor could fuse, each with at least two kernels.

    A write to memory from outside a run stays eager, because Inductor would write a copy and then copy that back.
    """
    hoisted = _hoist_weight_transforms(graph)
    eager = of_any_size(graph)
    runs: list[list[Node]] = [[]]
    for node in graph.nodes:
        unpacks_earlier_result = node.target is operator.getitem and first_input(node) not in runs[-1]
        if node in hoisted or unpacks_earlier_result:
            continue
        fits = _is_for_inductor(node, options) and node not in eager
        if fits and all(root_of(target) in runs[-1] for target in written_by(node)):
            runs[-1].append(node)
        elif runs[-1]:
            runs.append([])
    return [run for run in runs if sum(not is_free(node) for node in run) > 1]


def _is_outer_product(node: Node) -> bool:
    """Tell whether a matrix product has an inner size of 1, as that of RoPE's angles has.

    A 16-bit product does not count, because if it were fused it would skip the rounding that eager gives it.
    """
    if not is_op(node, aten.matmul.default, aten.bmm.default, aten.mm.default):
        return False
    left, right = map(fake_tensor, node_inputs(node))
    return min(left.ndim, right.ndim) > 1 and same(left.shape[-1], 1) and left.itemsize >= 4


def _module_for_inductor(subgraph: Subgraph) -> GraphModule:
    """Extract a subgraph without our metadata."""
    module = subgraph.extract()
    for node in [node for node in module.graph.nodes if _is_outer_product(node)]:
        inductor.fuse_outer_product(node)
    for node in module.graph.nodes:
        node.meta = {}
    eliminate_dead_code(module.graph)
    module.recompile()
    return module


def _opaque(compiled: Callable[..., object]) -> Callable[..., object]:
    """Wrap Inductor's result in a plain function, whose name FX can write into generated code."""

    def inductor(*inputs: object) -> object:
        return compiled(*inputs)

    return inductor


def _distinct_fakes(nodes: list[Node]) -> list[object]:
    """Return the nodes' fake values. Two nodes may have the very same tensor, which AOTAutograd would pass once."""
    values: list[object] = []
    for value in map(fake_value, nodes):
        if isinstance(value, torch.Tensor) and any(value is earlier for earlier in values):
            value = value.detach()
        values.append(value)
    return values


def _compile_run(run: list[Node], names: list[str]) -> None:
    """Replace a run by one call of Inductor's code."""
    inside = set(run)
    left_outside: set[Node] = set()  # views of the run's inputs, and sizes, are cheaper to compute again
    for node in run:
        if is_free(node) and all(source in left_outside or source not in inside for source in node.all_input_nodes):
            left_outside.add(node)
    subgraph = Subgraph.of(run)
    subgraph = dataclasses.replace(subgraph, outputs=[node for node in subgraph.outputs if node not in left_outside])
    module = _module_for_inductor(subgraph)
    fakes = _distinct_fakes(subgraph.inputs)
    owns_outputs = all(is_tensor(node) and root_of(node) in inside for node in subgraph.outputs)
    with torch.no_grad():
        compiled = compile_or_load(module, fakes) if owns_outputs else inductor.compile_graph(module, fakes)[0]
    call, items = subgraph.replace_with(_opaque(compiled))
    call.meta = {
        "module": module_of(run[-1]),
        "absorbed": tuple(names),
        "val": tuple(map(fake_value, subgraph.outputs)),
    }
    for node, item in zip(subgraph.outputs, items, strict=True):
        item.meta = dict(node.meta)


def compile_subgraphs(module: GraphModule, options: Options, report: Report) -> None:
    """Compile each run of a graph with Inductor. A run on which Inductor fails stays eager, and is reported."""
    for run in _find_runs(module.graph, options):
        names = [op_name(node.target) for node in run if not is_free(node)]
        what = f"{len(names)} ops from {names[0]} to {names[-1]}"
        where = module_of(run[-1])
        progress.show(f"Inductor compiles {what}")
        try:
            _compile_run(run, names)
        except inductor.FAILURES as error:
            report.skipped.append(Skip("lower", where, what, f"they run eagerly: Inductor failed: {first_line(error)}"))
        else:
            report.kernels.append(KernelChoice(what, where, "inductor", "no op of ours"))
