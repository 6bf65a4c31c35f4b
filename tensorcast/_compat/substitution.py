"""Lets Dynamo trace one Python function in place of another, in this thread and for the length of a `with` block.

`torch.compiler.substitute_in_graph` would do so for every backend and for good, and takes only C functions.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, UserFunctionVariable, VariableTracker
from torch._guards import Source

Function = Callable[..., object]
# Gives a call's arguments: a tensor as a fake one, a constant as itself, and anything else as `OPAQUE`.
ReadArguments = Callable[[], tuple[list[object], dict[str, object]]]
FindSubstitute = Callable[[Function, ReadArguments], Function | None]

OPAQUE = object()


class _ThreadState(threading.local):
    finders: tuple[FindSubstitute, ...] = ()


_current = _ThreadState()


def _example(variable: VariableTracker) -> object:
    variable = variable.realize()
    if isinstance(variable, TensorVariable):
        return variable.as_proxy().node.meta["example_value"]
    return variable.as_python_constant() if variable.is_python_constant() else OPAQUE


@functools.cache
def _install() -> None:
    call_function = UserFunctionVariable.call_function

    @functools.wraps(call_function)
    def call_substitute(
        variable: UserFunctionVariable,
        translator: Any,
        args: Sequence[VariableTracker],
        kwargs: Mapping[str, VariableTracker],
    ) -> VariableTracker:
        def read_arguments() -> tuple[list[object], dict[str, object]]:
            return list(map(_example, args)), {name: _example(value) for name, value in kwargs.items()}

        for find in _current.finders if type(variable) is UserFunctionVariable else ():
            substitute = find(variable.fn, read_arguments)
            if substitute is not None:
                variable = UserFunctionVariable(substitute)  # type: ignore[arg-type]
                break
        return call_function(variable, translator, args, kwargs)  # type: ignore[arg-type]

    UserFunctionVariable.call_function = call_substitute  # type: ignore[method-assign, assignment]


def guard_global(module: str, path: Sequence[str], value: object) -> None:
    """Make the frame being captured depend on a chain of a module's attributes, as if the traced code had read it."""
    translator = InstructionTranslator.current_tx()
    source: Source = translator.import_source(module)
    for name in path:
        source = AttrSource(source, name)
    VariableTracker.build(translator, value, source).realize()


@contextlib.contextmanager
def substituting(find: FindSubstitute) -> Iterator[None]:
    """Ask `find` about each call of a Python function that Dynamo traces. It returns a substitute, or None."""
    _install()
    outer = _current.finders
    _current.finders = (*outer, find)
    try:
        yield
    finally:
        _current.finders = outer
