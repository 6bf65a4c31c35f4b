"""Helpers for tests of models and passes. A failed assertion prints the graph. docs/testing.md has examples."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tensorcast import _torch
from tensorcast.backend import get_backend
from tensorcast.dumps import show_program
from tensorcast.ranks.threads import run_ranks
from tensorcast.report import Report

__all__ = ["assert_matches_eager", "assert_op_counts", "assert_op_order", "compile_and_report", "run_ranks"]


def _fail(problem: str, report: Report, after: str | None = None) -> AssertionError:
    programs = report._programs
    graph = show_program(programs[after or list(programs)[-1]]) if programs else ""
    return AssertionError(f"{problem}\n\n{report}\n\n{graph}")


def compile_and_report(
    function: Callable[..., Any], *args: Any, kwargs: Mapping[str, Any] | None = None, dynamic: bool | None = None,
    **options: Any,
) -> tuple[Any, Report]:  # fmt: skip
    """Compile as one graph with these backend options and call it without gradients. Gives the result and report."""
    backend = get_backend(**options)
    with torch.no_grad():
        result = _torch.compile_afresh(function, backend, dynamic=dynamic, fullgraph=True)(*args, **(kwargs or {}))
    if not backend.reports:
        raise AssertionError("nothing was compiled: the function runs no tensor op")
    return result, backend.reports[-1]


def assert_op_counts(report: Report, counts: Mapping[Any, int], *, after: str | None = None) -> None:
    found = {op: report.count(op, after) for op in counts}
    if wrong := [f"{found[op]} x {op} in place of {count}" for op, count in counts.items() if found[op] != count]:
        raise _fail(f"the graph has {', '.join(wrong)}", report, after)


def assert_op_order(report: Report, names: Sequence[str], *, after: str | None = None) -> None:
    """The named ops run in this order, with any others between them."""
    rest = iter(report.ops(after))
    for index, name in enumerate(names):
        if name not in rest:
            raise _fail(f"no {name} {f'follows {names[index - 1]}' if index else 'is in the graph'}", report, after)


def _tensors(value: Any) -> list[torch.Tensor]:
    """A transformers cache is no pytree, so its keys and values are taken from its layers."""
    found = []
    for leaf in _torch.tree_leaves(value):
        layers = [] if isinstance(leaf, torch.nn.Module) else getattr(leaf, "layers", [])
        found += [leaf, *(getattr(layer, name, None) for layer in layers for name in ("keys", "values"))]
    return [leaf for leaf in found if isinstance(leaf, torch.Tensor)]


def assert_matches_eager(
    function: Callable[..., Any], *args: Any, kwargs: Mapping[str, Any] | None = None, dynamic: bool | None = None,
    rtol: float | None = None, atol: float | None = None, **options: Any,
) -> Report:  # fmt: skip
    """Results, and writes to the arguments, equal eager's within `torch.testing.assert_close`'s tolerances."""
    eager_args, eager_kwargs = copy.deepcopy((args, dict(kwargs or {})))
    with torch.no_grad():
        expected = function(*eager_args, **eager_kwargs)
    actual, report = compile_and_report(function, *args, kwargs=kwargs, dynamic=dynamic, **options)
    pairs = _tensors((actual, args, dict(kwargs or {}))), _tensors((expected, eager_args, eager_kwargs))
    try:
        torch.testing.assert_close(*pairs, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        raise _fail(f"the compiled result differs from eager's: {error}", report) from None
    return report
