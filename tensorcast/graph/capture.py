"""Turns Dynamo's graph into pre-dispatch ATen, where linears, activations and attention are still single ops."""

import functools
import itertools
import operator
import re
from collections import Counter
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tensorcast._compat.fake_tensors import (
    FakeTensorMode,
    fake_like,
    faking,
    is_plain_fake,
    is_symbolic,
    unset_fake_temporarily,
)
from tensorcast._compat.frames import has_static_address, source_name
from tensorcast._compat.fx import MODE_SWITCHES, starts_forward_ad
from tensorcast._compat.fx_nodes import OpOverload, is_fake, rename_node
from tensorcast._compat.tensors import storage_id
from tensorcast.graph.meta import Role, meta_of
from tensorcast.graph.nodes import SCALARS, aten, fake_value, inputs_of, is_op, op_name, tensors_in
from tensorcast.graph.trace import layout_of, trace
from tensorcast.utils.errors import first_line
from tensorcast.weights.owned import OwnedCache, original_strides

# Dynamo names a value by the code that reaches it from a local or a global: L['self']._modules['mlp'].
_VARIABLE = re.compile(r"[LG]\['(\w+)'\]")
_MODULE_INTERNALS = re.compile(r"\.(_modules|_parameters|_buffers|__self__|__dict__|_orig_mod)\b")


class Uncapturable(Exception):
    """Raised for a graph that the passes cannot work on. The message completes "because ..."."""


class DataDependent(Uncapturable):
    """Raised for a graph with a size or a number that depends on a tensor's values."""


def needs_gradients(module: GraphModule) -> bool:
    """Tell whether Dynamo's graph computes a tensor that autograd tracks."""
    values = (node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder")
    return any(t.requires_grad and t.grad_fn is not None for value in values for t in tensors_in(value))


def _check_value(value: object) -> None:
    tensors = tensors_in(value)
    if any(t.layout != torch.strided or t.is_nested for t in tensors):
        raise Uncapturable("it has sparse or nested tensors")
    if any(t.is_neg() for t in tensors):
        raise Uncapturable("it has a negated view, such as z.conj().imag, whose sign a kernel would not see")
    symbolic = [value] if isinstance(value, SCALARS) else list(filter(is_symbolic, tensors))
    if symbolic and free_unbacked_symbols(symbolic):
        raise DataDependent("a size or number in it depends on a tensor's values")


def _check_dynamo_graph(module: GraphModule, inputs: Sequence[object]) -> None:
    uses_autocast = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    grad_enabled = torch.is_grad_enabled()
    for node in module.graph.nodes:
        switch = MODE_SWITCHES.get(node.target)
        if switch == "autocast":
            given = dict(zip(("device_type", "dtype", "enabled"), node.args, strict=False))
            uses_autocast |= bool(given.get("enabled", True))
        elif switch == "grad":
            (grad_enabled,) = node.args
        if starts_forward_ad(node.target):
            raise Uncapturable("it takes forward-mode derivatives")
        _check_value(node.meta.get("example_value"))
    if uses_autocast:
        raise Uncapturable("it runs under autocast; convert the model with .to(dtype) instead")
    if grad_enabled != torch.is_grad_enabled():
        raise Uncapturable("it leaves the gradient mode changed")
    for tensor in tensors_in(list(inputs)):
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_fake(tensor):
            raise Uncapturable(f"an input is a {type(tensor).__name__}, not a plain tensor")


def check_traced_graph(module: GraphModule) -> None:
    """Raise Uncapturable unless a traced graph holds only ops that the passes understand."""
    for node in module.graph.nodes:
        if node.op == "get_attr" and is_fake(operator.attrgetter(node.target)(module)):
            raise Uncapturable("a value in it, such as the result of torch.vmap, escapes tracing")
        if node.op != "call_function" or node.target is operator.getitem or isinstance(fake_value(node), SCALARS):
            continue
        if not isinstance(node.target, OpOverload):
            raise Uncapturable(f"it calls {op_name(node.target)}, which is not a plain op")
        if torch.Tag.inplace_view in node.target.tags and not is_op(node, aten.detach_):
            raise Uncapturable(f"{op_name(node.target)} changes a tensor's shape in place")


@functools.lru_cache(maxsize=64)  # Consecutive nodes mostly come from one module.
def readable_path(source: str) -> str:
    """Turn Dynamo's `L['self']._modules['mlp']._parameters['weight']` into "mlp.weight"."""
    root = _VARIABLE.match(source)
    variable = root[1] if root else ""
    rest = source[root.end() :] if root else source
    parts = re.findall(r"\w+", _MODULE_INTERNALS.sub("", rest))
    if variable == "args" and parts:
        return ".".join(parts[1:]) or f"arg{parts[0]}"
    return ".".join(parts) or variable


def innermost_module(node: Node) -> str:
    """Return the path of the model's innermost module that runs a node. One reached through a global does not count."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    in_model = [path for path in paths if path.partition("]")[0] == paths[0].partition("]")[0]]
    if not in_model or _VARIABLE.fullmatch(in_model[-1]):
        return ""
    return readable_path(in_model[-1])


def _runs_in_adapter(node: Node) -> bool:
    """Tell whether a node runs in a peft adapter. Each of peft's layers lists the children that belong to it."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    for (outer, layer_class), (inner, _) in itertools.pairwise(stack):
        children = getattr(layer_class, "adapter_layer_names", ())
        if any(child in inner.removeprefix(outer) for child in children):
            return True
    return False


def _role(placeholder: Node, real: object) -> Role:
    if OwnedCache.of(real):
        return "cache"
    if isinstance(real, torch.nn.Parameter):
        return "parameter"
    return "buffer" if has_static_address(placeholder) else "input"


def _to_fake(real: Tensor, fake_mode: FakeTensorMode) -> Tensor:
    """Convert a tensor. The placeholder of a KV cache gets the strides of the dense buffer that kernels will see."""
    fake = fake_mode.from_tensor(real)
    return fake.new_empty(fake.shape) if OwnedCache.of(real) and not real.is_contiguous() else fake


def _fake_inputs(module: GraphModule, inputs: Sequence[object], fake_mode: FakeTensorMode) -> list[object]:
    """Convert the inputs. That is slow, so a parameter that shares no memory copies an earlier one of its layout."""
    examples = [node.meta.get("example_value") for node in inputs_of(module.graph)]
    tensors_per_storage = Counter(map(storage_id, tensors_in(examples)))
    by_layout: dict[Hashable, Tensor] = {}

    def convert(real: object, example: object) -> object:
        if not isinstance(real, Tensor) or is_fake(real):
            return real
        if type(real) is not torch.nn.Parameter or not isinstance(example, Tensor):
            return _to_fake(real, fake_mode)
        if not is_plain_fake(example) or is_symbolic(example) or tensors_per_storage[storage_id(example)] > 1:
            return _to_fake(real, fake_mode)
        key = (*layout_of(example), example.is_inference())
        if key not in by_layout:
            by_layout[key] = _to_fake(real, fake_mode)
            return by_layout[key]
        with unset_fake_temporarily(), torch.inference_mode(by_layout[key].is_inference()):
            return fake_like(by_layout[key], None).requires_grad_(example.requires_grad)

    return list(map(convert, inputs, examples))


def _as_if_not_freed(real: object, fake: object) -> object:
    strides = original_strides(real)
    if strides is None or not isinstance(fake, Tensor):
        return fake
    return fake.new_empty_strided(fake.shape, strides)


def capture(
    module: GraphModule, inputs: Sequence[object], fake_mode: FakeTensorMode, hides_freeing: bool = False
) -> GraphModule:
    """Trace Dynamo's graph to ATen ops with fake values, module paths and input roles. Its inputs stay the same.

    With `hides_freeing`, a freed weight has its original layout. Each stage of a pipeline frees other weights, and all
    must cut the same graph, or one would send values in another layout or order than the next expects.
    """
    _check_dynamo_graph(module, inputs)
    fakes = _fake_inputs(module, inputs, fake_mode)
    if hides_freeing:
        fakes = list(map(_as_if_not_freed, inputs, fakes))
    try:
        with faking(fake_mode):
            traced = trace(module, fakes)
    except Exception as error:
        raise Uncapturable(f"it cannot be traced to ATen ops: {first_line(error)}") from error
    check_traced_graph(traced)
    for node in traced.graph.nodes:
        in_adapter = is_op(node, aten.linear) and _runs_in_adapter(node)
        node.meta = {"val": fake_value(node), "module": innermost_module(node)}
        if in_adapter:
            meta_of(node)["adapter"] = True
    for node, original, real, fake in zip(inputs_of(traced.graph), inputs_of(module.graph), inputs, fakes, strict=True):
        name = readable_path(source_name(original))
        meta_of(node).update({"role": _role(original, real), "name": name, "module": ""})
        if fake_value(node) is None:
            meta_of(node)["val"] = fake
        rename_node(node, re.sub(r"\W", "_", name if isinstance(real, Tensor) else original.name) or "x")
        node.target = node.name
    traced.graph.set_codegen(torch.fx.graph.CodeGen())
    return traced
