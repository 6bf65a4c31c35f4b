"""Keeps the quantized and sharded forms of weights for one backend, for as long as each source lives.

A source is an original weight, and its results are its quantized or sharded tensors. To repack is to compute the
results again, into the same buffers.
"""

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tensorcast._compat.tensors import version_of
from tensorcast.config.formats import Scheme
from tensorcast.utils.errors import TensorcastError
from tensorcast.weights.fingerprint import fingerprint
from tensorcast.weights.quantized import QuantizedWeight, largest_magnitude
from tensorcast.weights.transforms import PARTS, GivenFields, WeightTransform, apply_transforms, quantize_weight

Layout = tuple[torch.Size, torch.dtype, torch.device]
# A weight may be used by several backends, and `refresh` must reach all of their stores.
_stores: weakref.WeakSet["WeightStore"] = weakref.WeakSet()


@dataclass(eq=False)
class ScaleGroup:
    """Weights that share one global scale, because other engines fuse them into one matrix with one scale."""

    members: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # a set of sources
    amax: Tensor | None = None  # the largest magnitude among them


@dataclass
class Entry:
    """One source's results, and what the source looked like when they were made."""

    layout: Layout
    stamp: tuple[int, int] | None = None  # its address and version; None asks for a repack
    sample: bytes = b""  # its fingerprint
    made: dict[WeightTransform, Tensor] = field(default_factory=dict)
    given: GivenFields = field(default_factory=dict)
    scheme: Scheme | None = None  # of `given`, if calibration made that
    group: ScaleGroup | None = None
    freed_name: str | None = None  # set when the source is only a placeholder for a freed original

    @property
    def follows_source(self) -> bool:
        """Tell whether the results were rounded from the source's values, and so can be rounded from them again."""
        return self.freed_name is None and not {"qweight", PARTS} & self.given.keys()


def _layout(source: Tensor) -> Layout:
    return source.shape, source.dtype, source.device


def _stamp(source: Tensor) -> tuple[int, int]:
    return hash((source.data_ptr(), source.stride())), version_of(source)


def _input_scales(given: GivenFields) -> dict[str, Tensor | None]:
    """Keep only the static input scales, which stay valid when the weight's values change."""
    return {name: value for name, value in given.items() if name.startswith("input_")}


def needs_original(name: str) -> TensorcastError:
    """Make the error for a use of a weight that has been freed."""
    return TensorcastError(
        f"this needs the original {name}, which prepare() freed after quantizing or sharding it; merge adapters and "
        "edit weights before prepare(), call the prepared model's own forward or generate, or use "
        "torch.compile(backend='tensorcast'), which keeps the originals"
    )


class WeightStore:
    """Runs each transform once. A changed source is repacked into the same buffers, so that CUDA graphs stay valid."""

    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()
        self.lock = threading.RLock()
        self.epoch = 0  # rises whenever a result that was handed out may no longer match its source
        _stores.add(self)

    def __reduce__(self) -> tuple[type["WeightStore"], tuple[()]]:
        """Copy or pickle as an empty store, because a copy of a model has other sources."""
        return WeightStore, ()

    def _entry(self, source: Tensor) -> Entry:
        """Return a source's entry. One whose shape, dtype or device has changed starts afresh."""
        entry = self._entries.get(source)
        if entry is None or entry.layout != _layout(source):
            entry = self._entries[source] = Entry(_layout(source))
        return entry

    def _apply(self, entry: Entry, values: Tensor, transforms: Sequence[WeightTransform]) -> list[Tensor]:
        return apply_transforms(values, transforms, entry.given, entry.group.amax if entry.group else None)

    def _overwrite_results(self, entry: Entry, values: Tensor) -> None:
        self.epoch += 1
        with torch.no_grad():
            for buffer, fresh in zip(entry.made.values(), self._apply(entry, values, list(entry.made)), strict=True):
                buffer.copy_(fresh)

    def _repack(self, source: Tensor) -> None:
        """Bring a source's results up to date, with those of the sources that share its global scale."""
        entry = self._entry(source)
        sources = [source]
        if entry.group is not None and source in entry.group.members:
            members = list(entry.group.members)
            if all(self._entry(member).follows_source for member in members):
                sources = members
                entry.group.amax = largest_magnitude(members)
        entries = [self._entry(each) for each in sources]
        for each in entries:
            each.stamp = None  # an interrupt then leaves none of them trusted
        for each, values in zip(entries, sources, strict=True):
            self._overwrite_results(each, values)
            each.sample = fingerprint(values)
            each.stamp = _stamp(values)

    def sync(self, sources: Sequence[Tensor], samples: Sequence[bytes]) -> None:
        """Repack the sources that have changed. `samples` are their present fingerprints."""
        with self.lock:
            entries = [self._entry(source) for source in sources]
            uncounted = False  # whether a source changed without its version counter
            for source, entry, sample in zip(sources, entries, samples, strict=True):
                if entry.stamp is not None and (entry.stamp, entry.sample) != (_stamp(source), sample):
                    uncounted |= entry.stamp == _stamp(source)
                    entry.stamp = None
                    entry.given = _input_scales(entry.given)
            if uncounted:
                # A small optimizer step changes few 16-bit values, so it may show in only some sources' samples.
                self.distrust(sources)
            for source, entry in zip(sources, entries, strict=True):
                if entry.stamp is None:
                    self._repack(source)

    def distrust(self, sources: Iterable[Tensor] | None = None) -> None:
        """Mark these sources, or all, as stale, so that they are quantized or sharded again before their next use."""
        with self.lock:
            entries = self._entries.values() if sources is None else map(self._entries.get, sources)
            for entry in entries:
                if entry is not None and entry.follows_source:
                    entry.stamp = None
            self.epoch += 1

    def invalidate(self, sources: Iterable[Tensor]) -> None:
        """Record that these sources were written to. A checkpoint's codes no longer describe them."""
        with self.lock:
            for entry in map(self._entries.get, sources):
                if entry is not None and entry.freed_name is None:
                    entry.stamp = None
                    entry.given = _input_scales(entry.given)
            self.epoch += 1

    def results(self, source: Tensor, transforms: Sequence[WeightTransform]) -> list[Tensor]:
        """Return the results for a source that is freed, or that `sync` has just seen."""
        with self.lock:
            entry = self._entry(source)
            missing = [transform for transform in transforms if transform not in entry.made]
            if missing and entry.freed_name is not None:
                raise needs_original(entry.freed_name)
            if missing:
                entry.made.update(zip(missing, self._apply(entry, source, missing), strict=True))
            return [entry.made[transform] for transform in transforms]

    def fetch(self, source: Tensor, transforms: Sequence[WeightTransform]) -> list[Tensor]:
        """Return the results for a source's present values."""
        with self.lock:
            if self.freed_name(source) is None:
                self.sync([source], [fingerprint(source)])
            return self.results(source, transforms)

    def share_scale(self, sources: Sequence[Tensor], amax: Tensor | None = None) -> ScaleGroup | None:
        """Give these sources one global scale. Their `amax` is needed only if they do not hold their values yet.

        Sources that are freed, or that have a checkpoint's codes, keep the scales that they have.
        """
        with self.lock:
            entries = [self._entry(source) for source in sources]
            groups = {entry.group for entry in entries}
            if len(groups) == 1 and None not in groups:
                return entries[0].group
            if not all(entry.follows_source for entry in entries):
                return None
            merged = ScaleGroup(amax=amax)
            earlier = [member for group in groups if group is not None for member in group.members]
            for member in (*sources, *earlier):
                merged.members[member] = None
                self._entry(member).group = merged
            self.distrust(merged.members)
            return merged

    def give(self, source: Tensor, given: GivenFields, transforms: Sequence[WeightTransform] = ()) -> None:
        """Set fields of `source`'s `QuantizedWeight`, such as a checkpoint's codes, until the source changes.

        With `transforms`, only their results are kept, and the source counts as freed.
        """
        with self.lock:
            entry = Entry(_layout(source), _stamp(source), fingerprint(source), given=dict(given))
            if transforms:
                entry.made = dict(zip(transforms, apply_transforms(source, transforms, given), strict=True))
                entry.given = _input_scales(given)
                entry.freed_name = "weight"
            self._entries[source] = entry
            self.epoch += 1

    def give_record(self, source: Tensor, scheme: Scheme, record: QuantizedWeight) -> None:
        """Set a calibrated record as `source`'s, until the source changes. It can be read before any graph has run."""
        with self.lock:
            self.give(source, record._asdict())
            self._entries[source].scheme = scheme

    def transform_into(
        self, placeholder: Tensor, values: Tensor, transforms: Sequence[WeightTransform], name: str
    ) -> None:
        """Keep the results for `values` under a placeholder that has no data. `name` is the weight's, for errors."""
        with self.lock:
            entry = self._entry(placeholder)
            entry.made = dict(zip(transforms, self._apply(entry, values, transforms), strict=True))
            entry.freed_name = name

    def hand_over(self, source: Tensor, placeholder: Tensor, name: str) -> None:
        """Keep `source`'s results under a placeholder too, so that `source` can be freed."""
        with self.lock:
            entry = self._entry(source)
            self._entries[placeholder] = Entry(
                _layout(placeholder), made=dict(entry.made), given=entry.given, group=entry.group, freed_name=name
            )
            if entry.group is not None:
                entry.group.members[placeholder] = None

    def forget(self, source: Tensor) -> None:
        """Drop what is kept for a source. Those that shared its global scale keep that scale."""
        with self.lock:
            entry = self._entries.pop(source, None)
            if entry is not None and entry.group is not None:
                entry.group.members.pop(source, None)
            self.epoch += 1

    def replace_values(self, placeholder: Tensor, values: Tensor) -> None:
        """Repack a freed weight from new values."""
        with self.lock:
            entry = self._entries[placeholder]
            entry.given = _input_scales(entry.given)
            self._overwrite_results(entry, values)

    def freed_name(self, tensor: Tensor) -> str | None:
        """Return the name of the freed weight that a placeholder stands for, or None for any other tensor."""
        entry = self._entries.get(tensor)
        return None if entry is None else entry.freed_name

    def quantized_weight_of(self, source: Tensor) -> tuple[Scheme, QuantizedWeight] | None:
        """Return how `source` is quantized, and its unsharded record."""
        with self.lock:
            entry = self._entries.get(source)
            if entry is None:
                return None
            # The transform of an unsharded field ends by quantizing, and then taking that field.
            transforms = [steps for steps in entry.made if len(steps) > 1 and steps[-2].function is quantize_weight]
            if not transforms and entry.scheme is not None:
                self.fetch(source, ())  # this drops the codes of a source that has changed
                return (entry.scheme, QuantizedWeight(**entry.given)) if "qweight" in entry.given else None
            if not transforms:
                return None
            if len({steps[:-1] for steps in transforms}) > 1:
                raise TensorcastError(
                    f"a weight of shape {list(source.shape)} is quantized in several parts or ways, so it has no one "
                    "quantized form; exclude it in the QuantConfig"
                )
            results = self.fetch(source, transforms)
            fields = _input_scales(entry.given)
            for steps, result in zip(transforms, results, strict=True):
                (index,) = steps[-1].args
                fields[QuantizedWeight._fields[index]] = result
            quantize_step = transforms[0][-2]
            return Scheme.from_arguments(*quantize_step.args), QuantizedWeight(**fields)


def invalidate_everywhere(sources: Sequence[Tensor]) -> None:
    """Tell the store of every backend that these sources were written to."""
    for store in list(_stores):
        store.invalidate(sources)
