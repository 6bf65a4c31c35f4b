"""Quantizes linears and experts.

Schemes are planned first, on the whole graph, so that only layers with the same plan are outlined into one block.
"""

import operator

from torch.fx import Graph, GraphModule, Node

from tensorcast.config.formats import REFINED_LOGITS, REMAINDER, Scheme
from tensorcast.config.options import QuantConfig
from tensorcast.graph.aliasing import is_constant, is_free, nodes_between, root_of, weight_source, written_by
from tensorcast.graph.meta import meta_of, module_of
from tensorcast.graph.nodes import aten, dtype_of, is_op, is_pointwise, is_tensor, ndim_of, shape_of
from tensorcast.graph.rewrite import emit, substitute
from tensorcast.ops.linear import Linear, RefineLogitsArgs, refine_logits
from tensorcast.ops.moe import ExpertWeights, MoEArgs, moe
from tensorcast.ops.quantize import QuantizeArgs, Quantizer, quantizer_for
from tensorcast.passes.context import PassContext
from tensorcast.passes.linears import is_stack, quantize_input, read_linear, weight_bytes, write_linear
from tensorcast.weights.adapters import plain_name
from tensorcast.weights.quantized import QuantizedWeight
from tensorcast.weights.roles import ADAPTER
from tensorcast.weights.transforms import quantize_weight

UNPLANNED = "it was added after schemes were planned"
NOT_FIXED = "its weight is computed or written in the graph"

# The results of the quantizers made so far, by their input, their format and any static scale.
_QuantizedInputs = dict[tuple[object, ...], dict[str, Node]]


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _linear_scheme(node: Node, source: Node | None, config: QuantConfig) -> Scheme | str:
    """Return a linear's scheme, or the reason that it has none.

    Globs see the name of the weight's own module, unless the weight is tied and the linear runs in another module.
    """
    role = meta_of(source).get("owned") if source else None
    if meta_of(node).get("adapter") or (role and role.adapter):
        return ADAPTER
    owner = _parent(meta_of(source)["name"]) if source else ""
    if role:
        name = role.head or owner
    elif owner.startswith(module_of(node)):
        name = owner
    else:
        name = module_of(node)
    return config.scheme_of(name, meta_of(node).get("part"))


def _group_global_scales(linears: list[tuple[Node, Node]]) -> None:
    """Give one global scale to the weights that read the same input in one module, such as q, k and v.

    vLLM fuses those into one matrix, and keeps only one of their global scales. `linears` are inputs and weights.
    """
    numbers: dict[tuple[Node, str], int] = {}
    for x, weight in linears:
        module = _parent(plain_name(meta_of(weight)["name"]))
        number = numbers.setdefault((root_of(x), _parent(module)), len(numbers))
        meta_of(weight).setdefault("scale_group", number)


def plan_schemes(graph: Graph, config: QuantConfig) -> None:
    """Set `scheme` on each linear, and on each input that could be a stack of experts.

    Globs see a stack's own name. Its scheme stays on the input, because its products are not yet recognized.
    """
    with_global_scales = []
    for node in graph.nodes:
        if node.op == "placeholder" and is_stack(node):
            meta_of(node)["scheme"] = config.scheme_of(meta_of(node)["name"], None)
        layer = read_linear(node)
        if layer is None:
            continue
        source = weight_source(layer.weight)
        scheme = meta_of(node)["scheme"] = _linear_scheme(node, source, config)
        if source and isinstance(scheme, Scheme) and scheme.weights.info.has_global_scale:
            with_global_scales.append((layer.x, source))
    _group_global_scales(with_global_scales)


def usable_scheme(node: Node, layer: Linear[Node]) -> Scheme | str:
    """Return the scheme that was planned for a linear, or the reason to leave the linear alone."""
    scheme = meta_of(node).get("scheme", UNPLANNED)
    if not isinstance(scheme, Scheme):
        return scheme
    if not weight_source(layer.weight):
        return NOT_FIXED
    if dtype_of(layer.weight).itemsize < 2 or 0 in shape_of(layer.weight):
        return "its weight is empty or already 8 bits wide"
    return scheme


def _emit_quantized_weight(before: Node, weight: Node, scheme: Scheme) -> QuantizedWeight[Node]:
    """Insert the transform that quantizes a weight, with a node for each field that the scheme has."""
    record = emit(before, quantize_weight, weight, *scheme.as_arguments())
    fields = enumerate(record.meta["val"])
    return QuantizedWeight._make(None if x is None else emit(before, operator.getitem, record, i) for i, x in fields)


def _emit_input(
    node: Node, x: Node, scheme: Scheme, record: QuantizedWeight[Node], quantized_inputs: _QuantizedInputs
) -> tuple[Node, Node | None]:
    """Return a linear's input and its scales. An input that several linears share is quantized once."""
    if record.perm is not None:
        x = emit(node, aten.index_select.default, x, -1, record.perm)
    if not scheme.activations.qdtype:
        return x, None
    is_static = scheme.static is not None
    static_scale = (scheme.static, _parent(module_of(node))) if is_static else None
    key = x, scheme.inputs, static_scale
    found = quantized_inputs.get(key)
    if found is None or any(map(written_by, nodes_between(found["x"], node))):
        args = QuantizeArgs(x, Quantizer(str(scheme.inputs), record.input_scale, record.input_zero))
        found = quantized_inputs[key] = quantize_input(node, quantizer_for(scheme.inputs, is_static), *args.flat())
    return found["x"], found["x_scale"]


def _emit_linear(node: Node, layer: Linear[Node], scheme: Scheme, quantized_inputs: _QuantizedInputs) -> Node:
    """Insert the quantized form of a linear, with the second step of an output head if its policy has one."""
    record = _emit_quantized_weight(node, layer.weight, scheme)
    x, x_scale = _emit_input(node, layer.x, scheme, record, quantized_inputs)
    operands = Linear(
        x=x,
        x_scale=x_scale,
        weight=record.qweight,
        scale=record.scales,
        zero=record.zeros,
        global_scale=record.global_scale,
        bias=layer.bias,
        format=str(scheme.weights),
        x_format=str(scheme.inputs),
    )
    result = write_linear(node, operands)
    part = meta_of(result)["part"] = meta_of(node).get("part")
    if record.remainder_codes is not None:
        remainder = Linear(layer.x, None, record.remainder_codes, record.remainder_scales, format=str(REMAINDER))
        correction = write_linear(node, remainder)
        meta_of(correction)["part"] = part
        return emit(node, aten.add.Tensor, result, correction)
    if scheme.head == "refined":
        args = RefineLogitsArgs(result, layer.x, layer.weight, layer.bias, REFINED_LOGITS)
        return emit(node, refine_logits, *args.flat())
    return result


def _quantize_linear(node: Node, layer: Linear[Node], context: PassContext, quantized_inputs: _QuantizedInputs) -> None:
    scheme = usable_scheme(node, layer)
    if not isinstance(scheme, Scheme):
        context.skip(node, scheme, weight_bytes(layer.weight))
        return
    substitute(node, _emit_linear(node, layer, scheme, quantized_inputs))
    context.applied[f"{scheme.head} head" if scheme.head else scheme.name] += 1


def _quantize_stack(node: Node, stack: ExpertWeights[Node], context: PassContext) -> ExpertWeights[Node]:
    """Return the quantized form of one projection of all experts, or the same projection if it is left alone."""
    if stack.format:
        return stack
    source = weight_source(stack.weight)
    scheme = meta_of(source).get("scheme", UNPLANNED) if source else NOT_FIXED
    if not isinstance(scheme, Scheme):
        context.skip(node, scheme, weight_bytes(stack.weight))
        return stack
    if scheme.static is not None:
        context.skip(node, "experts find their activations' scales for each token, and use no static ones")
    scheme = scheme.dynamic
    record = _emit_quantized_weight(node, stack.weight, scheme)
    context.applied[f"{scheme.name} experts"] += 1
    return ExpertWeights(
        weight=record.qweight,
        scale=record.scales,
        zero=record.zeros,
        global_scale=record.global_scale,
        perm=record.perm,
        bias=stack.bias,
        format=str(scheme.weights),
        x_format=str(scheme.inputs),
    )


def _quantize_experts(node: Node, context: PassContext) -> None:
    args = MoEArgs.of(node)
    up = _quantize_stack(node, args.up, context)
    down = _quantize_stack(node, args.down, context)
    node.args = args.replace(up=up, down=down).flat()


def _report_other_weights(node: Node, context: PassContext) -> None:
    """Report the weights of an op such as a convolution, which a user may expect to be quantized."""
    if is_free(node) or is_pointwise(node) or is_op(node, aten.embedding, aten.index, aten.cat):
        return
    for operand in node.all_input_nodes:
        if is_tensor(operand) and ndim_of(operand) > 1 and is_constant(operand):
            context.skip(node, "only linears and recognized experts are quantized", weight_bytes(operand))


def quantize_linears(module: GraphModule, context: PassContext) -> None:
    """Quantize each linear and each mixture of experts by its planned scheme, and report the weights that are left."""
    if not context.options.quant:
        return
    quantized_inputs: _QuantizedInputs = {}
    for node in list(module.graph.nodes):
        layer = read_linear(node)
        if layer is not None:
            _quantize_linear(node, layer, context, quantized_inputs)
        elif is_op(node, moe):
            _quantize_experts(node, context)
        else:
            _report_other_weights(node, context)
