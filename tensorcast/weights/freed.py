"""Frees original weights once they are quantized or sharded, and leaves objects in their place that raise if read."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, SupportsIndex

import torch
from torch import Tensor, nn

from tensorcast._compat.fx import tree_leaves
from tensorcast._compat.fx_nodes import OpOverload
from tensorcast._compat.parameters import disabled_torch_function, mark_as_parameter, parameter_table
from tensorcast._compat.tensors import make_wrapper
from tensorcast.config.options import enclosing
from tensorcast.weights.owned import placeholder_weight
from tensorcast.weights.quantized import largest_magnitude
from tensorcast.weights.store import ScaleGroup, WeightStore, needs_original
from tensorcast.weights.transforms import WeightTransform


class FreedParameter(Tensor):
    """What a module shows for a freed weight: it has the shape, dtype and device, but no data, and any use raises."""

    label: str  # the parameter's name, for errors
    real_device: torch.device
    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    def __new__(cls, like: Tensor, label: str) -> Self:
        self = make_wrapper(cls, like.shape, dtype=like.dtype, device=torch.device("meta"))
        self.label = label
        self.real_device = like.device
        mark_as_parameter(self)
        return self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.real_device

    @property
    def data(self) -> Tensor:
        return FreedParameter(self, self.label)

    @data.setter
    def data(self, _: Tensor) -> None:
        raise needs_original(self.label)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: tuple[object, ...] = (), kwargs: object = None
    ) -> Tensor:
        own = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FreedParameter))
        if func is torch.ops.aten.detach.default:
            return FreedParameter(own, own.label)
        if func is torch.ops.aten.copy_.default and args[0] is args[1]:
            return own
        raise needs_original(own.label)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str:
        raise needs_original(self.label)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"FreedParameter({self.label}, shape={list(self.shape)}, dtype={self.dtype})"


@dataclass
class ParameterRef:
    """One module's reference to a freed weight."""

    parameters: dict[str, Tensor | None]  # the module's own table
    name: str
    placeholder: Tensor  # what a compiled call sees, and the key of the derived weights in the store
    shown: FreedParameter  # what the module holds between calls

    @property
    def is_freed(self) -> bool:
        """Tell whether the user has neither replaced the weight nor swapped another tensor into the same object."""
        return self.parameters[self.name] is self.shown and type(self.shown) is FreedParameter

    def load(self, store: WeightStore, _: nn.Module, state: dict[str, object], prefix: str, *__: object) -> None:
        """Repack from the new values before `load_state_dict` runs, and leave it nothing to copy."""
        values = state.get(prefix + self.name)
        if self.is_freed and isinstance(values, Tensor) and values.shape == self.shown.shape:
            if not (isinstance(values, FreedParameter) and values.label is self.shown.label):
                store.replace_values(self.placeholder, values.to(self.placeholder.device, self.placeholder.dtype))
            state[prefix + self.name] = self.shown


def owners_of(model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
    """Return, by each parameter's id, the modules that hold it and its names there. A tied one has several."""
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in parameter_table(module).items():
            if parameter is not None:
                owners.setdefault(id(parameter), []).append((module, name))
    return owners


def _rescale_group(
    group: ScaleGroup, names: Sequence[str], _: nn.Module, state: dict[str, object], prefix: str, *__: object
) -> None:
    """Find a group's new global scale, before `load_state_dict` repacks its weights one by one.

    A weight that is not loaded cannot be rounded again, so the old scale is kept unless a loaded one needs more.
    """
    loaded = [state.get(prefix + name) for name in names]
    values = [x for x in loaded if isinstance(x, Tensor) and not x.is_meta and x.numel()]
    if len(values) == len(names):
        group.amax = largest_magnitude(values)


class FreedWeights:
    """Quantizes or shards a model's weights and frees them, a few at a time, so that the model is never held twice.

    After an interrupt, each weight is either whole or freed, and `free` goes on from there.
    """

    def __init__(self, model: nn.Module, store: WeightStore) -> None:
        self.model = model
        self.store = store
        self.refs: list[ParameterRef] = []

    def free(self, transforms: Mapping[str, Sequence[WeightTransform]], scale_groups: Sequence[Sequence[str]]) -> None:
        """Free the named weights, and keep the results of their transforms."""
        owners = owners_of(self.model)
        for names in scale_groups:
            self._share_scale(names)
        for name, wanted in transforms.items():
            original = self.model.get_parameter(name)
            if not isinstance(original, FreedParameter):
                self.store.fetch(original, wanted)
                self._swap(original, name, owners[id(original)])

    def _share_scale(self, names: Sequence[str]) -> None:
        """Give these weights one global scale, and have their common parent renew it when it loads a state dict."""
        weights = [self.model.get_parameter(name) for name in names]
        if any(isinstance(weight, FreedParameter) for weight in weights):
            return
        group = self.store.share_scale(weights)
        if group is not None:
            ancestors = [set(enclosing(name)[:-1]) for name in names]
            parent = max(set.intersection(*ancestors), key=len, default="")
            inner_names = [name.removeprefix(parent).lstrip(".") for name in names]
            hook = functools.partial(_rescale_group, group, inner_names)
            self.model.get_submodule(parent).register_load_state_dict_pre_hook(hook)

    def _swap(self, original: Tensor, name: str, owners: Sequence[tuple[nn.Module, str]]) -> None:
        """Put a `FreedParameter` in place of a weight, in every module that holds it."""
        with torch.inference_mode(False):
            placeholder = placeholder_weight(original.shape, original, original.stride())
            shown = FreedParameter(original, name)
        self.store.hand_over(original, placeholder, name)
        refs = [ParameterRef(parameter_table(module), own_name, placeholder, shown) for module, own_name in owners]
        self.refs += refs  # a reference does nothing until its module shows the freed weight
        for ref, (module, _) in zip(refs, owners, strict=True):
            module.register_load_state_dict_pre_hook(functools.partial(ref.load, self.store))
        _show_freed(refs)
        self.store.forget(original)

    def placeholder_for(self, weight: Tensor) -> Tensor:
        """Return the tensor under which the store knows a weight."""
        return next((ref.placeholder for ref in self.refs if ref.shown is weight and ref.is_freed), weight)

    @contextlib.contextmanager
    def as_placeholders(self) -> Iterator[None]:
        """Swap the placeholders in for a compiled call, because Dynamo cannot mix meta tensors with real ones.

        A weight that the user has since replaced is left in place.
        """
        # This is `is_freed`, inlined because it runs for every weight at every step.
        swapped = [
            ref for ref in self.refs if ref.parameters[ref.name] is ref.shown and type(ref.shown) is FreedParameter
        ]
        try:
            for ref in swapped:
                ref.parameters[ref.name] = ref.placeholder
            yield
        finally:
            _show_freed(swapped)


def _show_freed(refs: Sequence[ParameterRef]) -> None:
    """Give each module its `FreedParameter`, even if an interrupt arrives between two of them."""
    try:
        for ref in refs:
            ref.parameters[ref.name] = ref.shown
    except BaseException:
        _show_freed(refs)
        raise
