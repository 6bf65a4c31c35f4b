"""Turns a call whose sizes depend on its integer inputs' values, such as an image's grid, into one graph without them.

The call runs once, eagerly. Its integer inputs stay real, and so does whatever is computed from them alone, so Python
can read those values. Weights and activations are on the meta device, and each op on them is recorded.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from tensorcast._compat.fx import tree_leaves

INDEXING = Tensor.__getitem__, Tensor.__setitem__
# These read only the shape of their second operand, so the result is known if the first is.
BY_SHAPE = {Tensor.expand_as: Tensor.expand, Tensor.view_as: Tensor.view, Tensor.reshape_as: Tensor.reshape}


class RecordedCall(NamedTuple):
    graph: GraphModule
    inputs: list[Tensor]  # on the meta device


def is_known(value: object) -> bool:
    """Tell whether an input is a tensor of integers or booleans that has values."""
    return isinstance(value, Tensor) and not (value.is_meta or value.is_floating_point() or value.is_complex())


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _on_host(value: Any) -> Any:
    """Replace a request for the meta device, in which a model moves a known tensor to its weights."""
    is_meta = (isinstance(value, torch.device) and value.type == "meta") or (isinstance(value, str) and value == "meta")
    return torch.device("cpu") if is_meta else value


def _resolve_masks(index: object) -> tuple[object, ...]:
    """Replace each known boolean mask in an index by the positions that it selects, whose number meta cannot find."""
    resolved: list[object] = []
    for part in index if isinstance(index, tuple) else (index,):
        is_mask = isinstance(part, Tensor) and part.dtype == torch.bool and not part.is_meta and part.ndim
        resolved += torch.nonzero(part, as_tuple=True) if is_mask else [part]  # type: ignore[call-overload]
    return tuple(resolved)


class _Recorder(TorchFunctionMode):
    """Computes the ops on known tensors, and adds the others to a graph."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.graph = Graph()
        self.inputs: list[Tensor] = []
        self._names = {id(tensor): name for name, tensor in (*root.named_parameters(), *root.named_buffers())}
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # by id; each tensor is kept, so that no other gets its id
        self._meta_copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Any, _: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in BY_SHAPE and len(args) == 2:
            func, args = BY_SHAPE[func], (args[0], args[1].shape)
        tensors = _tensors_in((args, kwargs))
        if not any(tensor.is_meta for tensor in tensors):
            result = func(*args, **kwargs)
            if not any(tensor.is_meta for tensor in _tensors_in(result)):
                return result
            if tensors or not any(tensor.is_floating_point() for tensor in _tensors_in(result)):
                return func(*map(_on_host, args), **{name: _on_host(value) for name, value in kwargs.items()})
        if func in INDEXING:
            args = args[0], _resolve_masks(args[1]), *args[2:]
        if func is Tensor.__setitem__ and not args[0].is_meta:
            raise RuntimeError("it writes activations into a tensor whose values decide sizes")
        args, kwargs = map_aggregate((tuple(args), kwargs), self._as_meta)  # type: ignore[assignment, misc]
        result = func(*args, **kwargs)
        if _tensors_in(result) or func is Tensor.__setitem__:
            self._bind(result, self._record(func, args, kwargs))
        return result

    def _as_meta(self, value: Any) -> Any:
        """Return what stands for a known tensor in an op on activations: a number, or an input of the graph."""
        if not isinstance(value, Tensor) or value.is_meta:
            return value
        if id(value) not in self._meta_copies:
            self._meta_copies[id(value)] = value, value.to("meta")
        is_index = value.ndim == 0 and value.dtype == torch.int64
        return int(value) if is_index else self._meta_copies[id(value)][1]

    def node_of(self, value: Any) -> Any:
        """Return the node that gives a tensor. One that no recorded op has made is a weight or an input."""
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            if id(value) in self._names:
                node = self.graph.get_attr(self._names[id(value)])
            else:
                first_op = next((node for node in self.graph.nodes if node.op != "placeholder"), None)
                with contextlib.nullcontext() if first_op is None else self.graph.inserting_before(first_op):
                    node = self.graph.placeholder(f"input_{len(self.inputs)}")
                self.inputs.append(value)
            self._nodes[id(value)] = value, node
        return self._nodes[id(value)][1]

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        args, kwargs = map_aggregate((tuple(args), kwargs), self.node_of)  # type: ignore[assignment, misc]
        name = func.__name__
        if name == "__get__":  # a property, such as `x.T`
            return self.graph.call_function(getattr, (args[0], func.__self__.__name__))
        if func in INDEXING:
            return self.graph.call_function(getattr(operator, name), tuple(args))
        if getattr(Tensor, name, None) is func:
            return self.graph.call_method(name, tuple(args), kwargs)
        return self.graph.call_function(func, tuple(args), kwargs)

    def _bind(self, result: object, node: Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[id(result)] = result, node
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self._bind(item, self.graph.call_function(operator.getitem, (node, index)))


def _has_effect(node: Node) -> bool:
    """Tell whether a recorded op may write to a tensor, which the name of such an op shows."""
    name = getattr(node.target, "__name__", str(node.target))
    return node.op in ("placeholder", "output") or name.endswith("_") or name == "setitem" or "out" in node.kwargs


def record_call(call: Callable[[], object], root: nn.Module) -> RecordedCall:
    """Run a call on meta tensors and known ones, and return its graph. `root` holds the weights that it reads."""
    recorder = _Recorder(root)
    with torch.no_grad(), recorder:
        result = call()
    recorder.graph.output([recorder.node_of(tensor) for tensor in _tensors_in(result) if tensor.is_meta])
    recorder.graph.eliminate_dead_code(_has_effect)  # or the weights of an unused head would count as freed
    return RecordedCall(GraphModule(root, recorder.graph), recorder.inputs)
