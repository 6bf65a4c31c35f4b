"""Quantizes linears. Schemes are planned on the whole graph, so that only layers with the same plan form a block."""

import operator
from typing import Any

from torch.fx import Graph, GraphModule, Node

from tensorcast.graph.aliasing import is_constant, nodes_between, weight_source, written_by
from tensorcast.graph.nodes import aten, is_op, is_tensor, val
from tensorcast.graph.rewrite import emit, substitute
from tensorcast.ops.quantize import dynamic_quantize_fp8
from tensorcast.options import QuantConfig
from tensorcast.passes.context import Context
from tensorcast.passes.linears import Linear, read_linear, weight_bytes, write_linear
from tensorcast.weights.recipes import pack
from tensorcast.weights.schemes import SCHEMES

OTHER_PRODUCTS = (
    aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.einsum, aten._grouped_mm, aten.conv1d,
    aten.conv2d, aten.conv3d,
)  # fmt: skip


def plan_schemes(graph: Graph, config: QuantConfig) -> None:
    for node in graph.nodes:
        if layer := read_linear(node):
            source = weight_source(layer.weight)
            owner = node.meta["module"] or (source.meta["name"].rpartition(".")[0] if source else "")
            node.meta["scheme"] = config.named_scheme(owner) or (None if node.meta.get("part") else config.scheme)


def _objection(node: Node, layer: Linear) -> str | None:
    if node.meta.get("scheme") is None:
        return f"the {node.meta.get('part') or 'layer'} is quantized only when QuantConfig.modules names it"
    if node.meta["scheme"] == "none":
        return "the QuantConfig leaves it out"
    if not weight_source(layer.weight):
        return "its weight is computed or written in the graph"
    if val(layer.weight).itemsize < 2 or 0 in val(layer.weight).shape:
        return "its weight is empty or already 8 bits wide"
    return None


def _parts(pair: Node, before: Node) -> list[Node]:
    return [emit(before, operator.getitem, pair, index) for index in range(2)]


def quantize_linears(module: GraphModule, context: Context) -> None:
    """An input that several linears share is quantized once."""
    inputs: dict[Node, list[Node]] = {}
    for node in list(module.graph.nodes) if context.options.quant else ():
        layer = read_linear(node)
        if layer is None:
            others = node.all_input_nodes if is_op(node, *OTHER_PRODUCTS) else []
            for weight in (
                other for other in others if is_tensor(other) and val(other).ndim > 1 and is_constant(other)
            ):
                context.skip(node, "only linears with a 2-D weight are quantized", weight_bytes(weight))
        elif reason := _objection(node, layer):
            context.skip(node, reason, weight_bytes(layer.weight))
        else:
            scheme = SCHEMES[node.meta["scheme"]]
            x: list[Any] = [layer.x, None]
            if scheme.activations:
                if layer.x not in inputs or any(map(written_by, nodes_between(inputs[layer.x][0], node))):
                    inputs[layer.x] = _parts(emit(node, dynamic_quantize_fp8, layer.x), node)
                x = inputs[layer.x]
            weight = _parts(emit(node, pack, layer.weight, scheme.weights), node)
            new = write_linear(node, Linear._make((*x, *weight, layer.bias)))
            new.meta["part"] = node.meta.get("part")
            substitute(node, new)
            context.applied[node.meta["scheme"]] += 1
