"""Finds the globals that a function refers to. Dynamo cannot, where it traces a substitute for that function."""

from types import CodeType, FunctionType, ModuleType

GlobalPath = tuple[str, ...]  # a global's name, and for a Python module one of its attributes


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


def referenced_globals(function: FunctionType) -> dict[GlobalPath, object]:
    """Return what a function may read of its module's globals, also through that module's other functions."""
    scope = function.__globals__
    found: dict[GlobalPath, object] = {}
    functions = [function]
    for caller in functions:
        names = _names_in(caller.__code__)
        for name in names.intersection(scope):
            value = found[name,] = scope[name]
            if isinstance(value, ModuleType):
                found |= {(name, key): vars(value)[key] for key in names.intersection(vars(value))}
            elif isinstance(value, FunctionType) and value.__globals__ is scope and value not in functions:
                functions.append(value)
    return found
