"""`ModelState`: a prepared model as a trace saw it, with a quick check that nothing has changed since."""

import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable

import numpy as np
from torch import Tensor, nn

from tensorcast._compat.dynamo import function_modes, global_modes
from tensorcast.hf.describe import Description, Reads
from tensorcast.utils.extensions import user_extensions
from tensorcast.weights.freed import FreedWeights

_dtype_and_shape = operator.attrgetter("dtype", "shape")


def skipped_attributes(model: nn.Module) -> set[str]:
    """Return the attributes through which calls reach tensorcast, and which a trace goes past."""
    return {"forward", *vars(model).get("_tensorcast_patches", ())}


class ModelState:
    """A digest of a model's code, attributes and tensor layouts, and its tensors by name. Values play no part.

    It keeps no weight and no module alive.
    """

    def __init__(self, model: nn.Module, forward: Callable[..., object], freed: FreedWeights, reads: Reads) -> None:
        with freed.as_placeholders():
            description = Description(model, forward, reads, skipped_attributes(model))
        self.reads = reads
        self.digest = description.digest
        self.is_storable = description.is_storable
        self._is_complete = description.is_complete
        self._modes = global_modes(), function_modes()
        self._extensions = user_extensions()

        # What is watched. A removed module would stay alive through its views, so its end empties these lists.
        self._views: list[Collection[object]] = description.views
        self._attributes = description.attributes
        self._items = description.items
        self._held: list[object] = []  # so that no other object gets the id of one that was replaced
        places = self._views, self._attributes, self._items, self._held

        def forget(_: object) -> None:
            for place in places:
                place.clear()

        self._tensors = {name: weakref.ref(tensor, forget) for name, tensor in description.tensors.items()}
        self._modules = [weakref.ref(module, forget) for module in description.modules.values()]
        self._freed = [ref.shown for ref in freed.refs]
        self._objects: tuple[object, ...] = ()
        self._layouts: tuple[object, ...] = ()

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a graph may read, with the placeholder of each freed weight."""
        alive = ((name, reference()) for name, reference in self._tensors.items())
        return {name: tensor for name, tensor in alive if tensor is not None}

    def watch(self) -> None:
        """Remember the present objects, for `is_current`. The freed weights must not be swapped for placeholders."""
        if not self._is_complete:
            return
        values = self._values()
        self._held[:] = [value for value in values if not isinstance(value, Tensor | nn.Module)]
        self._objects = self._identify(values)
        self._layouts = self._tensor_layouts()

    def has_same_tensors(self) -> bool:
        """Tell whether a graph can still safely read the tensors: they are alive, and lie where and as they did."""
        return self._is_complete and bool(self._views) and self._layouts == self._tensor_layouts()

    def is_current(self) -> bool:
        """Tell whether every place that the digest covers still holds the very same object."""
        if self._modes != (global_modes(), function_modes()) or self._extensions != user_extensions():
            return False
        return self.has_same_tensors() and self._objects == self._identify(self._values())

    def _values(self) -> list[object]:
        filled: Iterable[Collection[object]] = filter(None, self._views)  # most are empty
        values = list(itertools.chain.from_iterable(filled))
        values += [getattr(owner, key, None) for owner, key in self._attributes]
        values += [scope.get(key) for scope, key in self._items]
        return values

    def _identify(self, values: list[object]) -> tuple[object, ...]:
        classes = map(type, itertools.chain(self._freed, map(operator.call, self._modules)))
        ids = np.fromiter(values, object, len(values)).tobytes()  # many times faster than calling `id`
        return ids, list(map(len, self._views)), list(classes)

    def _tensor_layouts(self) -> tuple[object, ...]:
        """Return what `Module.to` may change in a parameter that stays the same object."""
        tensors: list[Tensor] = list(map(operator.call, self._tensors.values()))  # type: ignore[arg-type]
        return tuple(list(map(read, tensors)) for read in (Tensor.data_ptr, Tensor.stride, _dtype_and_shape))
