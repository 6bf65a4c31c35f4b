"""Remembers the results of calls on fake tensors, for passes that run on many copies of one graph.

With symbolic sizes a fake call takes milliseconds, and most calls are the same under every parallel layout.
"""

import contextlib
import contextvars
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast._compat.fake_tensors import fake_like, is_data_dependent, is_plain_fake, size_key
from tensorcast._compat.fx import unobserved
from tensorcast._compat.fx_nodes import OpOverload
from tensorcast._compat.tensors import storage_id

CONSTANTS = int, float, str, type(None), torch.dtype, torch.device, torch.memory_format, torch.layout


class _NotMemoizable(Exception):
    """Raised for a call that must run each time."""


class _Template(NamedTuple):
    """The first result of a call. For each of its tensors, `sources` has the operand that it is a view of, or None."""

    result: object
    sources: list[int | None]


def _parts(result: object) -> Sequence[object]:
    return result if isinstance(result, list | tuple) else [result]


def _is_pure(target: Callable[..., object]) -> bool:
    """Tell whether a call's fake result follows from its arguments alone, and leaves their layouts as they are."""
    if isinstance(target, OpOverload):
        return torch.Tag.inplace_view not in target.tags
    return target is not operator.getitem and (getattr(target, "__module__", None) or "").startswith("tensorcast.")


def _template(result: object, memories: list[int]) -> _Template:
    """Raise unless the result is only plain tensors, none of which shares new memory with another."""
    if type(result) not in (list, tuple) and not isinstance(result, Tensor):
        raise _NotMemoizable
    sources: list[int | None] = []
    new_memories = set()
    for tensor in _parts(result):
        if not isinstance(tensor, Tensor) or not is_plain_fake(tensor) or is_data_dependent(tensor):
            raise _NotMemoizable
        memory = storage_id(tensor)
        if memory in new_memories:
            raise _NotMemoizable
        if memory in memories:
            sources.append(memories.index(memory))
        else:
            sources.append(None)
            new_memories.add(memory)
    return _Template(result, sources)


class FakeMemo:
    """The fake results of one fake mode. Two calls are equal if their targets, constants and tensor layouts are.

    Passes find aliases by their storage. So within one `use`, no two calls get the same new memory, and a view always
    lies in the memory of its own operand.
    """

    def __init__(self) -> None:
        self._templates: dict[Hashable, _Template] = {}
        self._results: dict[Hashable, object] = {}
        self._calls = Counter[Hashable]()  # in the present use

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """Serve the passes on one copy of the graph. Its fake values must not meet those of another copy."""
        self._calls.clear()
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def _describe(self, value: object, operands: list[Tensor]) -> Hashable:
        """Return a key for an argument, and append its tensors to `operands`."""
        if isinstance(value, CONSTANTS):
            return repr(value)  # 1, 1.0 and True are equal, but give other dtypes
        if isinstance(value, torch.SymInt):
            return size_key(value)
        if isinstance(value, list | tuple):
            return tuple(self._describe(item, operands) for item in value)
        if not isinstance(value, Tensor) or not is_plain_fake(value):
            raise _NotMemoizable
        operands.append(value)
        sizes = *value.shape, *value.stride(), value.storage_offset()
        return value.dtype, value.fake_device, value.requires_grad, *map(size_key, sizes)  # type: ignore[attr-defined]

    def call(self, target: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        operands: list[Tensor] = []
        try:
            arguments = self._describe([args, *kwargs.items()], operands)
        except _NotMemoizable:
            return target(*args, **kwargs)
        memories = list(map(storage_id, operands))
        key = target, arguments, *map(memories.index, memories)

        template = self._templates.get(key)
        first_result = None
        if template is None:
            first_result = target(*args, **kwargs)
            try:
                template = self._templates[key] = _template(first_result, memories)
            except _NotMemoizable:
                return first_result

        viewed = [memories[source] for source in template.sources if source is not None]
        if None in template.sources:
            self._calls[key] += 1
        instance = key, self._calls[key], *viewed
        if instance not in self._results:
            self._results[instance] = _copy(template, operands) if first_result is None else first_result
        return self._results[instance]


def _copy(template: _Template, operands: list[Tensor]) -> object:
    """Return a result like the template's, in new memory or in that of these operands."""
    tensors = []
    for tensor, source in zip(_parts(template.result), template.sources, strict=True):
        assert isinstance(tensor, Tensor)
        with unobserved():
            tensors.append(fake_like(tensor, None if source is None else operands[source]))
    return type(template.result)(tensors) if isinstance(template.result, list | tuple) else tensors[0]


_active: contextvars.ContextVar[FakeMemo | None] = contextvars.ContextVar("fake_memo", default=None)


def fake_call(target: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call a function on fake values, through the memo that is in use if there is one."""
    memo = _active.get()
    if memo is None or not _is_pure(target):
        return target(*args, **kwargs)
    return memo.call(target, args, kwargs)
