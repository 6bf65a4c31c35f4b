"""Runs the PyTorch body of an op that has no kernel for a call, and warns about it once on a GPU."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tensorcast._compat.fx import tree_leaves
from tensorcast._compat.tensors import without_ownership
from tensorcast.lowering.cuda_graph_pools import running_capture
from tensorcast.ops.registry import OpSpec

_warned: set[str] = set()


def warn_of_fallback(subject: str, reason: str) -> None:
    """Warn, once in a process, that something runs on a GPU without our kernels."""
    message = f"{subject} without a kernel, in plain PyTorch, which can be many times slower: {reason}"
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=1)


def _borrowed(value: Any) -> Any:
    """Return an argument whose tensors keep no memory alive, so that the CUDA graphs of a pool can still share it."""
    if isinstance(value, list | tuple):
        return [_borrowed(item) for item in value]
    return without_ownership(value) if isinstance(value, Tensor) and value.numel() else value


def _run_into(body: Callable[..., object], args: Sequence[object], outputs: Sequence[Tensor]) -> None:
    results = [result for result in tree_leaves(body(*args)) if result is not None]
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


def body_of(spec: OpSpec) -> Callable[..., object]:
    """Return the function that runs an op's body in a lowered graph.

    A body that reads values on the host cannot be captured. The CUDA graph then ends before it and another begins after
    it (piecewise capture), and each replay runs the body in between.
    """
    body, fake = spec.body, spec.fake
    if not spec.traits.body_syncs or fake is None:
        return body

    def run_between_graphs(*args: object) -> object:
        capture = running_capture.get()
        if capture is None:
            return body(*args)
        results = fake(*args)  # of real tensors, this allocates the results in the graphs' pool
        outputs = [result.zero_() for result in tree_leaves(results) if result is not None]  # so no piece is empty
        capture.interrupt(functools.partial(_run_into, body, _borrowed(args), _borrowed(outputs)))
        return results

    run_between_graphs.__name__ = body.__name__  # the generated code calls it by this name
    return run_between_graphs
