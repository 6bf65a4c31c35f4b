"""Frees original weights once their packed forms exist, and leaves something in their place that cannot be misread."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tensorcast import _torch
from tensorcast.weights import store
from tensorcast.weights.owned import hollow_weight
from tensorcast.weights.recipes import Recipe


class Released(Tensor):
    """What a module shows for a freed weight: its shape, type and device, no data, and an error for any use."""

    label: str
    home: torch.device
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, label: str) -> "Released":
        self: Any = _torch.make_wrapper(cls, like.shape, dtype=like.dtype, device=torch.device("meta"))
        self.label, self.home, self._is_param = label, like.device, True
        return self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.home

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        own = next(leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, Released))
        if func is torch.ops.aten.detach.default:
            return Released(own, own.label)
        if func is torch.ops.aten.copy_.default and args[0] is args[1]:
            return own
        raise store.needs_original(own.label)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise store.needs_original(self.label)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Released({self.label}, shape={list(self.shape)}, dtype={self.dtype})"


@dataclass
class Slot:
    """One module's reference to a freed weight. A compiled call sees `stand_in`, the key of the packed forms."""

    parameters: dict[str, Any]
    name: str
    stand_in: Tensor
    shown: Released

    def load(self, _: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
        """Before `load_state_dict`: repack from the new values, and leave it nothing to copy."""
        values = state.get(prefix + self.name)
        if isinstance(values, Tensor) and values.shape == self.shown.shape:
            if not (isinstance(values, Released) and values.label is self.shown.label):
                store.repack(self.stand_in, values.to(self.stand_in.device, self.stand_in.dtype))
            state[prefix + self.name] = self.shown


def owners_of(model: nn.Module) -> dict[int, list[tuple[Any, str]]]:
    """Where each parameter is held, by its id. A tied one is held in several places."""
    owners: dict[int, list[tuple[Any, str]]] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                owners.setdefault(id(parameter), []).append((module, name))
    return owners


def release(model: nn.Module, recipes: dict[str, list[Recipe]]) -> list[Slot]:
    """Pack and free the named weights one at a time, so that the model is never held twice."""
    owners = owners_of(model)
    slots = []
    for label, wanted in recipes.items():
        original = model.get_parameter(label)
        with torch.inference_mode(False):
            stand_in, shown = hollow_weight(original.shape, original), Released(original, label)
        store.fetch(original, wanted)
        store.hand_over(original, stand_in, label)
        for module, name in owners[id(original)]:
            slots.append(Slot(module._parameters, name, stand_in, shown))
            module._parameters[name] = shown  # type: ignore[assignment]
            module.register_load_state_dict_pre_hook(functools.partial(Slot.load, slots[-1]))
    return slots


@contextlib.contextmanager
def standing_in(slots: Sequence[Slot]) -> Iterator[None]:
    """Dynamo cannot mix meta tensors with real ones. A weight that the user has since replaced is left in place."""
    swapped = [slot for slot in slots if slot.parameters[slot.name] is slot.shown]
    for slot in swapped:
        slot.parameters[slot.name] = slot.stand_in
    try:
        yield
    finally:
        for slot in swapped:
            slot.parameters[slot.name] = slot.shown
