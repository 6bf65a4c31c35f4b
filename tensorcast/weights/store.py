"""Keeps what recipes make, for every graph that needs it, for as long as the source lives."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tensorcast._torch import version_of, versions_of
from tensorcast.errors import TensorcastError
from tensorcast.formats import Scheme
from tensorcast.picking import addresses_of, picker
from tensorcast.weights.packed import Packed
from tensorcast.weights.recipes import Recipe, cook, pack


@dataclass
class Entry:
    """One source's results. `released` names the weight when the source is only a stand-in for a freed original."""

    form: tuple[Any, ...]
    stamp: tuple[int, int]
    made: dict[Recipe, Tensor] = field(default_factory=dict)
    released: str | None = None
    given: dict[str, Any] = field(default_factory=dict)  # fields of the packed record; see `cook`


_entries: Any = WeakIdKeyDictionary()
_lock = threading.RLock()


def _form(source: Tensor) -> tuple[Any, ...]:
    return source.shape, source.dtype, source.device


def _stamp(source: Tensor) -> tuple[int, int]:
    return source.data_ptr(), version_of(source)


def _input_scales(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name.startswith("input_")}


def repack(key: Tensor, values: Tensor) -> None:
    """Remake `key`'s results from `values`, in the same buffers, so that recorded CUDA graphs stay valid."""
    with _lock, torch.no_grad():
        entry = _entries.get(key)
        if entry is not None and entry.form != _form(key):
            del _entries[key]
        elif entry is not None:
            entry.given = _input_scales(entry.given)
            for buffer, fresh in zip(entry.made.values(), cook(values, list(entry.made), entry.given), strict=True):
                buffer.copy_(fresh)
            entry.stamp = _stamp(key)


def fetch(source: Tensor, recipes: Sequence[Recipe]) -> list[Tensor]:
    with _lock:
        entry = _entries.get(source)
        if entry is not None and (entry.stamp, entry.form) != (_stamp(source), _form(source)):
            repack(source, source)
        entry = _entries.setdefault(source, Entry(_form(source), _stamp(source)))
        if missing := [recipe for recipe in recipes if recipe not in entry.made]:
            if entry.released:
                raise needs_original(entry.released)
            entry.made.update(zip(missing, cook(source, missing, entry.given), strict=True))
        return [entry.made[recipe] for recipe in recipes]


def give(source: Tensor, given: Mapping[str, Any], recipes: Sequence[Recipe] = ()) -> None:
    """Supply fields of `source`'s packed record, until it changes. With `recipes`, only their results are kept."""
    with _lock:
        made = dict(zip(recipes, cook(source, recipes, given), strict=True))
        _entries[source] = Entry(
            _form(source), _stamp(source), made, given=_input_scales(given) if made else dict(given)
        )


def packed_of(source: Tensor) -> tuple[Scheme, Packed] | None:
    """How `source` was last quantized, and the unsharded record."""
    with _lock:
        entry = _entries.get(source)
        recipes = [r for r in entry.made if len(r) > 1 and r[-2].function is pack] if entry else []
        if not recipes:
            return None
        recipes = [recipe for recipe in recipes if recipe[-2] == recipes[-1][-2]]
        fields = {Packed._fields[r[-1].args[0]]: made for r, made in zip(recipes, fetch(source, recipes), strict=True)}
        return Scheme.from_arguments(*recipes[-1][-2].args), Packed(**(_input_scales(entry.given) | fields))


def hand_over(source: Tensor, stand_in: Tensor, name: str) -> None:
    """Keep `source`'s results under `stand_in`, so that `source` can be freed."""
    with _lock:
        entry = _entries.pop(source)
        _entries[stand_in] = Entry(_form(stand_in), _stamp(stand_in), entry.made, name, entry.given)


def released_name(tensor: Tensor) -> str | None:
    entry = _entries.get(tensor)
    return entry and entry.released


def needs_original(name: str) -> TensorcastError:
    return TensorcastError(
        f"this needs the original {name}, which prepare() packed and freed; call the prepared model's own forward or "
        "generate, or use torch.compile(backend='tensorcast'), which keeps the originals"
    )


class Derived(NamedTuple):
    """A graph's derived weights. They are repacked in place, so their addresses are read only once."""

    tensors: tuple[Tensor, ...]
    addresses: bytes


class Binding:
    """Supplies one graph's derived weights. Each call checks the sources' identity, address and version."""

    def __init__(self, recipes: dict[int, list[Recipe]], unversioned: Sequence[int] = ()) -> None:
        self.recipes = recipes  # by the source's position among the graph's inputs
        self.unversioned = unversioned  # plain inputs: if torch counts no writes to one, it is packed at every call
        self.sources = picker(recipes)
        self.last: list[tuple[Any, Callable[..., Any], list[int], Derived, list[Any]]] = []

    def __call__(self, inputs: Sequence[Any]) -> Derived:
        sources = self.sources(inputs)
        for source in (inputs[position] for position in self.unversioned):
            if source.is_inference():
                repack(source, source)
        places = list(map(id, sources)), addresses_of(sources)
        for seen, counted, versions, derived, _ in self.last:
            if seen == places and versions == versions_of(counted(sources)):
                return derived
        results = [made for pair in zip(sources, self.recipes.values(), strict=True) for made in fetch(*pair)]
        derived = Derived(tuple(results), addresses_of(results))
        counted = picker(place for place, source in enumerate(sources) if not source.is_inference())
        versions = versions_of(counted(sources))
        # When a source dies its id may be reused, and its results must go with it.
        forget: Callable[[Any], None] = lambda _, last=self.last: last.clear()  # type: ignore[misc]  # noqa: E731
        self.last[:] = [(places, counted, versions, derived, [weakref.ref(source, forget) for source in sources])]
        return derived
