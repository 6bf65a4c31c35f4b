"""`estimate`: the cost of one call of any module or function."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tensorcast._compat.frames import BackendCompilerFailed, compile_afresh, uncompiled
from tensorcast.compiler.backend import Backend
from tensorcast.compiler.checks import check_effect, check_globs
from tensorcast.config.options import cost_options
from tensorcast.cost.analysis.resident import count_resident_memory
from tensorcast.cost.model.estimate import Estimate
from tensorcast.cost.model.runtime import Runtime
from tensorcast.estimator import vision_tower
from tensorcast.estimator.known_values import RecordedCall
from tensorcast.estimator.notes import skipped_weight_notes
from tensorcast.hf.meta import MetaOperands, meta_copies
from tensorcast.ops.registry import find_spec
from tensorcast.utils.errors import TensorcastError, first_line

MAX_CAUSE_LENGTH = 240


class CallFailed(TensorcastError):
    """The estimated function itself raised an error. `causes` has one line for each distinct way that it failed."""

    def __init__(self, *causes: str) -> None:
        super().__init__(*causes)
        self.causes = tuple(dict.fromkeys(causes))

    def __str__(self) -> str:
        return (
            f"the call fails on the meta device ({'; then: '.join(self.causes)}); if it needs tensors' values, call it "
            "on real inputs through get_backend(target='cost') inside a Runtime"
        )


def _is_raised_by_torch(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(modules) and modules[-1].startswith("torch.")


def _wrapped_error(error: BaseException) -> BaseException | None:
    """Return the error that torch has wrapped in this one, if any."""
    if type(error).__module__.startswith("torch."):
        return error.__cause__ or error.__context__
    if type(error) is RuntimeError and _is_raised_by_torch(error):
        return error.__cause__
    return None


def cause_of(error: BaseException) -> str:
    """Return the first line of the original error. Dynamo wraps it in an account that is too long to quote."""
    while inner := _wrapped_error(error):
        error = inner
    return first_line(error)[:MAX_CAUSE_LENGTH]


def estimate_meta_call(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    backend: Backend,
    context: int | None,
    tower: RecordedCall | None = None,
) -> Estimate:
    """Compile and run a call whose tensors are all on the meta device, and return its estimate.

    `tower` is the work of a vision tower that precedes the call.
    """
    if isinstance(function, torch.nn.Module):
        check_globs(function, backend.options)
        backend.owner = function
    with Runtime(context=context) as estimate, torch.no_grad():
        try:
            if tower is not None:
                compile_afresh(tower.graph, backend)(*tower.inputs)
            result = compile_afresh(function, backend)(*args, **kwargs)
        except (TensorcastError, BackendCompilerFailed):
            raise
        except Exception as error:
            raise CallFailed(cause_of(error)) from error
    count_resident_memory(estimate, function, args, kwargs, result)

    reports = backend.reports
    check_effect(reports, backend.options)
    estimate.hardware = backend.options.hardware
    if tower is not None:
        estimate.notes.append(vision_tower.NOTE)
    if len(reports) > 1 + (tower is not None):
        estimate.notes.append(f"It breaks into {len(reports)} graphs, and nothing is fused across them.")
    skips = [skip for report in reports for skip in report.skipped]
    estimate.notes += skipped_weight_notes(skips, sum(report.weight_bytes for report in reports))
    return estimate


def _as_function(op: Callable[..., object]) -> Callable[..., object]:
    """Wrap an op in a plain function, because a custom op cannot be copied."""
    return lambda *args, **kwargs: op(*args, **kwargs)


def estimate(
    function: Callable[..., object],
    *args: object,
    kwargs: Mapping[str, object] | None = None,
    context: int | None = None,
    **options: Any,
) -> Estimate:
    """Estimate `function(*args, **kwargs)`, using copies of all three on the meta device.

    `context` is the number of tokens that a static KV cache holds. `options` are the backend's.
    """
    settings = cost_options(options)
    if not callable(function):
        raise TensorcastError(
            f"estimate takes a module or a function, not {function!r}; estimate_step takes a model's name"
        )
    if find_spec(function) is not None:
        function = _as_function(function)
    function = uncompiled(function)
    image_call = vision_tower.split_image_call(function, args, kwargs or {})
    if image_call is not None:
        args, kwargs = (), image_call.text

    def attempt() -> Estimate:
        backend = Backend(settings)
        meta_function, (meta_args, meta_kwargs) = meta_copies(function, (args, dict(kwargs or {})))
        tower = None if image_call is None else vision_tower.record_tower(meta_function, image_call.tower)
        return estimate_meta_call(meta_function, meta_args, meta_kwargs, backend, context, tower)

    try:
        return attempt()
    except CallFailed as error:
        first_causes = error.causes
    # The function may have mixed its inputs with a tensor that it made without a device, so make those on meta too.
    # This is not tried first, because a function may also read the values of such a tensor.
    try:
        with torch.device("meta"), MetaOperands():
            return attempt()
    except CallFailed as error:
        raise CallFailed(*first_causes, *error.causes) from error.__cause__
