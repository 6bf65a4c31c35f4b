"""Builds a shallow copy of a model in which only the first layer of each kind runs, so that tracing it is quick.

The model's own loop still calls every layer. Each call leaves a marker in Dynamo's graph, from which
`ShortModel.remove_markers` proves that a skipped layer would have done what the traced one did:

- The two are built alike, in every attribute but their numbers.
- The traced layer cannot use its number, except to index the KV cache.
- The two get the same arguments, besides the result of the layer before, which nothing else reads.
"""

import functools
import itertools
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from transformers import Cache

from tensorcast._compat import dynamo
from tensorcast._compat.nn_modules import (
    BOOKKEEPING,
    HOOK_TABLES,
    SUBMODULE_TABLE,
    TENSOR_TABLES,
    all_modules,
    bypass_hooks,
    children_of,
    shallow_copy,
)
from tensorcast.compiler.forward_hooks import user_hooks
from tensorcast.config.options import Options
from tensorcast.graph.capture import innermost_module
from tensorcast.graph.nodes import tensors_in
from tensorcast.graph.repeat import NotRepeatable, RepeatedLayers
from tensorcast.graph.trace import layout_of
from tensorcast.hf.describe import SCALARS, Description
from tensorcast.hf.layer_list import (
    find_number_attributes,
    layer_list_path,
    lists_every_layer,
    only_indexes_cache,
    per_layer_lists,
    weight_names,
)
from tensorcast.hf.paged_cache import LayerNumber
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.libraries import is_library_file, is_library_module


class _Learned:
    """What a traced layer tells the skipped ones of its kind: the keywords of its caches, and its further results.

    A skipped layer returns those very tensors. Any use of them is then a second tensor that leaves the traced layer.
    """

    call: tuple[tuple[str, ...], tuple[Tensor | None, ...] | None]


@torch.compiler.allow_in_graph
def _marker(number: int, stream: Tensor, args: tuple[object, ...], kwargs: dict[str, object]) -> Tensor:
    """Record a layer's arguments in Dynamo's graph. A KV cache cannot be one, so `True` stands for it."""
    return stream


def _without_caches(args: tuple[object, ...]) -> tuple[object, ...]:
    return tuple([isinstance(value, Cache) or value for value in args])


def _traced_forward(number: int, learned: _Learned) -> Callable[..., object]:
    """Return a method that runs a layer between two markers, and notes the form of its call for the skipped ones."""

    def forward(self: Any, hidden_states: Tensor, *args: object, **kwargs: object) -> object:
        caches = {name: True for name, value in kwargs.items() if isinstance(value, Cache)}
        _marker(number, hidden_states, _without_caches(args), {**kwargs, **caches})
        result = type(self).forward(self, hidden_states, *args, **kwargs)
        stream, *others = result if isinstance(result, tuple) else [result]
        if not all(other is None or isinstance(other, Tensor) for other in others):
            raise TypeError("a layer returns more than tensors")
        _marker(number, stream, _without_caches(args), {**kwargs, **caches})
        learned.call = tuple(caches), tuple(others) if isinstance(result, tuple) else None
        return result

    return forward


def _skipped_forward(number: int, learned: _Learned) -> Callable[..., object]:
    """Return a function that only leaves a marker. Dynamo's time for each layer is that of these few lines."""

    def forward(hidden_states: Tensor, *args: object, **kwargs: object) -> object:
        cache_keywords, other_results = learned.call
        for name in cache_keywords:
            kwargs[name] = isinstance(kwargs[name], Cache)
        stream = _marker(number, hidden_states, args and _without_caches(args), kwargs)
        return stream if other_results is None else (stream, *other_results)

    return forward


def lasting_changes() -> list[str]:
    """Return the older Python objects that the frame being captured changes.

    The libraries' own globals do not count, because each call resets them.
    """
    return [
        name
        for name in dynamo.mutated_objects(ignored=_Learned)
        if not is_library_module(dynamo.module_of_global(name))
    ]


def _signature(value: object, depth: int = 0) -> object:
    """Describe an attribute, so that layers with equal ones run the same ops. Unknown objects must be identical."""

    def of_each(values: Collection[object]) -> object:
        return tuple([_signature(item, depth + 1) for item in values])

    if type(value) in SCALARS:
        return repr(value)
    if depth > 16:  # it refers back to itself
        return id(value)
    if isinstance(value, Tensor):
        return type(value), *layout_of(value)
    if isinstance(value, nn.Module) and not children_of(value):  # such as a function that a Hub kernel may replace
        return _module_signature(value, (), depth + 1)
    if isinstance(value, dict):
        return type(value), of_each(value.keys()), of_each(value.values())
    if isinstance(value, list | tuple | set):
        return type(value), of_each(value)
    if type(value) is functools.partial:  # such as the activation of which each layer has a copy
        return functools.partial, of_each((value.func, value.args, value.keywords))
    if isinstance(value, types.FunctionType):  # such as a hook that each layer has a copy of
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = *cells, value.__defaults__, value.__kwdefaults__, value.__globals__, *vars(value).values()
        # A copied layer would read the same tensors through a function, so whatever may hold one must be identical.
        plain = [part if type(part) in SCALARS or type(part) is types.FunctionType else id(part) for part in parts]
        return value.__code__, tuple(vars(value)), of_each(plain)
    return id(value)


def _module_signature(module: nn.Module | None, numbers: Collection[str], depth: int = 0) -> object:
    """Describe a module and its submodules, but for the attributes that `_with_opaque_numbers` replaces."""
    if module is None:
        return None
    attributes = vars(module)
    own = {key: item for key, item in attributes.items() if key not in BOOKKEEPING and key != SUBMODULE_TABLE}
    own.update({key: "number" for key in numbers if type(own.get(key)) is int})
    own.update({key: list(attributes[key].values()) for key in HOOK_TABLES})
    children = tuple((key, _module_signature(child, numbers)) for key, child in children_of(module).items())
    return type(module), _signature(own, depth), children


def _path_of_layers(model: Any, count: int) -> str | None:
    """Return the path of the decoder's layers. A vision tower may have a list of the same length."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    prefix = next((name for name, module in model.named_modules() if module is decoder), "")
    path = layer_list_path(model.get_submodule(prefix), count)
    return f"{prefix}.{path}" if prefix and path else path or layer_list_path(model, count)


def hidden_state_modules(model: Any, indices: Sequence[int]) -> list[str]:
    """Return the paths of the modules that give these entries of transformers' `hidden_states`.

    Entry n is the result of the first n layers. The last entry is the decoder's result, after its final norm.
    """
    if not indices:
        return []
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    layers = _path_of_layers(model, count)
    decoder = layers and layers.rpartition(".")[0]
    if not decoder:
        raise TensorcastError(f"a drafter cannot read this model's hidden states: it has no list of {count} layers")
    return [decoder if index == count else f"{layers}.{index - 1}" for index in indices]


def _with_opaque_numbers(module: nn.Module, numbers: Collection[str]) -> Any:
    copy = shallow_copy(module)
    attributes = vars(copy)
    attributes.update({key: LayerNumber(attributes[key]) for key in numbers if type(attributes.get(key)) is int})
    children = children_of(copy)
    children.update({key: _with_opaque_numbers(child, numbers) for key, child in children.items() if child is not None})
    return copy


@dataclass(frozen=True)
class ShortModel:
    """Says which of a model's layers stand for the others, and makes copies of the model that run only those."""

    model: nn.Module
    layers: RepeatedLayers
    number_attributes: Collection[str]

    @classmethod
    def of(
        cls, model: Any, forward: Callable[..., object], options: Options, prefixes: Sequence[str] = ()
    ) -> "ShortModel | None":
        """Return None if every layer must be traced anyway. `prefixes` are those of `RepeatedLayers`."""
        is_plain = getattr(forward, "__self__", None) is model and hasattr(model, "config")
        if not is_plain or "blocks" in options.disable or user_hooks(model):
            return None
        config = model.config.get_text_config(decoder=True)
        path = _path_of_layers(model, getattr(config, "num_hidden_layers", 0))
        if path is None or any("forward" in vars(module) for module in all_modules(model)[1:]):
            return None
        layers = list(model.get_submodule(path))
        numbers = find_number_attributes(layers)
        config_lists = [values for values in per_layer_lists(config).values() if not lists_every_layer(values)]
        first_of_kind: dict[object, int] = {}
        traced_as = [0]  # the first layer reads the embeddings, and not another layer's result
        for number, layer in itertools.islice(enumerate(layers), 1, None):
            entries = [repr(values[number]) for values in config_lists]
            rules = map(options.quant.rule_for, weight_names(layer, f"{path}.{number}")) if options.quant else ()
            kind = _module_signature(layer, numbers), *entries, *rules
            traced_as.append(first_of_kind.setdefault(kind, number))
        if len(set(traced_as)) == len(layers):
            return None
        return cls(model, RepeatedLayers(path, traced_as, prefixes), numbers)

    def copy(self, opaque_numbers: bool) -> Any:
        """Return the copy, for one call. With `opaque_numbers`, it takes only a `PagedCache`, or none."""
        learned = {number: _Learned() for number in self.layers.traced_as}
        layers = []
        for number, layer in enumerate(self.model.get_submodule(self.layers.path).children()):
            traced_as = self.layers.traced_as[number]
            if traced_as == number:
                layer = _with_opaque_numbers(layer, self.number_attributes if opaque_numbers and number else ())
                vars(layer)["forward"] = types.MethodType(_traced_forward(number, learned[number]), layer)
            else:
                layer = shallow_copy(layer)
                vars(layer).update({table: {} for table in (SUBMODULE_TABLE, *TENSOR_TABLES)})
                vars(layer)["forward"] = _skipped_forward(number, learned[traced_as])
                bypass_hooks(layer)
            layers.append(layer)

        root = parent = shallow_copy(self.model)
        patches = vars(root).get("_tensorcast_patches", ())
        for name in [name for name in vars(root) if name in patches or name.startswith("_tensorcast")]:
            del vars(root)[name]
        *parents, list_name = self.layers.path.split(".")
        for name in parents:
            child = children_of(parent)[name] = shallow_copy(getattr(parent, name))
            parent = child
        del children_of(parent)[list_name]
        vars(parent)[list_name] = layers  # Dynamo is slow to slice a ModuleList
        return root

    def forward_like(self, forward: Any) -> Callable[..., object]:
        """Return the model's `forward`, as the method of a copy to trace."""
        return types.MethodType(forward.__func__, self.copy(opaque_numbers=True))

    def check_capture(self, description: Description) -> None:
        """Raise if the traced code keeps state, or can reach a layer's tensors other than through that layer."""
        if lasting_changes():
            raise NotRepeatable("its code changes Python objects")
        if dynamo.draws_python_randoms():
            raise NotRepeatable("its code draws random numbers")
        # A `LayerNumber` cannot stop `isinstance`, or code that catches its error. The libraries do neither.
        for code in dynamo.traced_code():
            if not is_library_file(code.co_filename) and not only_indexes_cache(code, self.number_attributes):
                raise NotRepeatable(f"{code.co_qualname} uses a layer's number for more than its KV cache")
        for name in filter(self.layers.layer_of, description.tensors_with_attributes):
            raise NotRepeatable(f"its code reads an attribute of {name}")
        for name in description.aliases.values():
            if self.layers.layer_of(name) or f"{self.layers.path}.".startswith(f"{name}." if name else ""):
                raise NotRepeatable(f"something else refers to {name or 'the model'}")
        shared: list[set[tuple[str, str]]] = [set() for _ in self.layers.traced_as]
        for alias, name in description.aliases.items():
            number = self.layers.layer_of(alias)
            if number is not None:
                shared[number].add((self.layers.renamer(number, 0)(alias), name))
        for number, traced in enumerate(self.layers.traced_as):
            if shared[number] != shared[traced]:
                raise NotRepeatable(f"layers {traced} and {number} differ in which tensors they share with others")

    def remove_markers(self, module: GraphModule) -> None:
        """Check Dynamo's graph of a copy, and turn it into the graph of the traced layers alone."""
        graph = module.graph
        markers = graph.find_nodes(op="call_function", target=_marker)
        traced_as = self.layers.traced_as
        expected = [number for number, kind in enumerate(traced_as) for _ in range(2 if kind == number else 1)]
        if [marker.args[0] for marker in markers] != expected:
            raise NotRepeatable("its layers do not run once each, in order")
        calls = [list(group) for _, group in itertools.groupby(markers, lambda marker: marker.args[0])]
        for number in range(1, len(calls)):
            self._check_call(number, calls[number - 1], calls[number], calls[traced_as[number]][0])
        for marker in reversed(markers):
            marker.replace_all_uses_with(marker.args[1])  # type: ignore[arg-type]
            graph.erase_node(marker)
        module.recompile()

    def _check_call(self, number: int, before: list[Node], markers: list[Node], traced: Node) -> None:
        """Check the markers of a layer against those of the layer before it, and of the traced layer of its kind."""
        stream = _result_of(before)
        if _ops_between(before[-1], markers[0]) or markers[0].args[1] is not stream:
            raise NotRepeatable(f"code runs between layers {number - 1} and {number}")
        if any(repr(marker.args[2:]) != repr(traced.args[2:]) for marker in markers):
            raise NotRepeatable(f"layer {number} changes its arguments, or gets others than the layers of its kind")
        ops = _ops_between(markers[0], markers[-1])
        if any(self.layers.layer_of(innermost_module(node)) != number for node in ops):
            raise NotRepeatable(f"layer {number} runs modules that are not its own")
        is_other_argument = stream in _nodes_in(markers[0].args[2:])
        if is_other_argument or any(user > markers[-1] for user in stream.users):
            raise NotRepeatable(f"more than the next layer reads the result of layer {number - 1}")
        layouts = [layout_of(tensors_in(node.meta["example_value"])[0]) for node in (stream, _result_of(markers))]
        if layouts[0] != layouts[1]:
            raise NotRepeatable(f"layer {number} changes the shape or the layout of its input")


def _result_of(markers: list[Node]) -> Node:
    """Return the node that a layer hands on, which for a skipped layer is its marker."""
    return markers[0] if len(markers) == 1 else _nodes_in(markers[-1].args[1])[0]


def _nodes_in(arguments: Any) -> list[Node]:
    nodes: list[Node] = []
    torch.fx.map_arg(arguments, nodes.append)
    return nodes


def _ops_between(first: Node, last: Node) -> list[Node]:
    ops = []
    node = first.next
    while first is not last and node is not last:
        if node.op != "placeholder":
            ops.append(node)
        node = node.next
    return ops
