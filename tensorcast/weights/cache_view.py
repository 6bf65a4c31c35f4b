"""What users see of a KV cache that `prepare` owns: its real keys and values, never the placeholders' NaN."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, SupportsIndex, TypeVar

import numpy as np
import torch
from torch import Tensor

from tensorcast._compat.fx import tree_leaves, tree_map_only
from tensorcast._compat.fx_nodes import OpOverload, parameters_of, written_parameters
from tensorcast._compat.parameters import disabled_torch_function
from tensorcast._compat.tensors import make_wrapper
from tensorcast.utils.errors import TensorcastError
from tensorcast.weights.owned import OwnedCache
from tensorcast.weights.transforms import take

aten = torch.ops.aten
FIELDS = "keys", "values"  # of a layer of transformers' caches
Value = TypeVar("Value")


def _read(placeholder: Tensor) -> Tensor:
    """Return the values that attention sees behind a placeholder."""
    owned = OwnedCache.of(placeholder)
    assert owned is not None
    if not owned.buffers:
        return placeholder.new_zeros(placeholder.shape)
    if any(step.function is take for transform in owned.transforms for step in transform):
        raise TensorcastError(
            "this KV cache is sharded, so each rank holds only its own heads and layers; pass it back to the prepared "
            "model, or give generate a cache of your own to read"
        )
    if len(owned.buffers) == 1:
        return owned.buffers[0].clone()
    codes, scales = sorted(owned.buffers, key=lambda buffer: buffer.itemsize)
    return (codes.float() * scales).to(placeholder.dtype)


class CacheView(Tensor):
    """A layer's keys or values, dequantized when they are read. A write would be lost, so it raises."""

    read: Callable[[], Tensor]
    placeholder: Tensor | None  # None for a slice
    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    def __new__(cls, like: Tensor, read: Callable[[], Tensor], placeholder: Tensor | None = None) -> Self:
        with torch.inference_mode(False):
            self = make_wrapper(cls, like.shape, dtype=like.dtype, device=like.device)
        self.read = read
        self.placeholder = placeholder
        return self

    @classmethod
    def of(cls, placeholder: Tensor) -> "CacheView":
        return cls(placeholder, functools.partial(_read, placeholder), placeholder)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        owned = OwnedCache.of(args[0].placeholder) if func is aten.zero_.default else None
        if owned is not None:  # as in `Cache.reset`
            for buffer in owned.buffers:
                buffer.zero_()
            return args[0]
        given = dict(zip(parameters_of(func), args, strict=False)) | kwargs
        written = [given.get(name) for name in written_parameters(func)]
        if any(isinstance(target, CacheView) for target in tree_leaves(written)):
            raise TensorcastError(
                "this KV cache is quantized or sharded, and only the prepared model that made it can write to it"
            )
        args, kwargs = tree_map_only(CacheView, lambda view: view.read(), (args, kwargs))
        result = func(*args, **kwargs)
        if func.is_view:
            return tree_map_only(Tensor, lambda part: CacheView(part, part.clone), result)
        return result

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.read() if self.placeholder is None else CacheView.of(copy.deepcopy(self.placeholder, memo))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"CacheView(shape={list(self.shape)}, dtype={self.dtype})"

    def tolist(self) -> list[object]:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.read().numpy(force=force)


def placeholder_of(tensor: Value) -> Value | Tensor:
    """Return the placeholder behind a whole view. Anything else is returned as it is."""
    return tensor.placeholder if isinstance(tensor, CacheView) and tensor.placeholder is not None else tensor


@contextlib.contextmanager
def caches_as_placeholders(arguments: Iterable[Any]) -> Iterator[None]:
    """Put placeholders into the owned caches among a call's arguments, and put their views back afterwards."""
    caches = [value for value in arguments if getattr(value, "_tensorcast_grows", False)]
    places = [(vars(layer), name) for cache in caches for layer in cache.layers for name in FIELDS]
    views = []
    try:
        for fields, name in places:
            held = fields.get(name)
            if isinstance(held, Tensor) and OwnedCache.of(placeholder_of(held)):
                views.append((fields, name, held if isinstance(held, CacheView) else CacheView.of(held)))
                fields[name] = placeholder_of(held)
        yield
    finally:
        for fields, name, view in views:
            fields[name] = view
