"""`register_rewrite`: checks a user's pattern and replacement, and declares them as a rewrite."""

import functools
import inspect
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from tensorcast.graph.capture import Uncapturable
from tensorcast.graph.nodes import alike, inputs_of, op_name, outputs_of
from tensorcast.graph.rewrite import has_effect
from tensorcast.passes.patterns.replacing import PatternRewrite, describe, writes_to_inputs
from tensorcast.passes.patterns.tracing import TensorFunction
from tensorcast.passes.registry import (
    ALL_OTHERS,
    MIDDLE_STAGES,
    STAGES,
    Names,
    add_user_rewrite,
    as_names,
    declared_rewrites,
)
from tensorcast.utils.errors import TensorcastError, require_choice
from tensorcast.utils.extensions import Registration

SCALAR_TYPES = int, float, str, torch.dtype, type(None)


def register_rewrite(
    pattern: TensorFunction,
    replacement: TensorFunction,
    example_inputs: Sequence[object],
    *,
    name: str | None = None,
    before: Names | None = None,
    after: Names | None = None,
) -> Registration:
    """Replace `pattern` by `replacement` in the graphs that are compiled from now on.

    Both are PyTorch functions with the same positional arguments that return one tensor or several. `example_inputs`
    has a value for each argument. The pattern also matches at other shapes and dtypes, and a scalar argument matches
    any value. `name`, which defaults to the pattern's, is for reports and for `disable`.

    The rewrite runs at the start of the stage "recognize" and again at its end, so before quantization and sharding.
    `before` and `after` take the names of stages or of other rewrites, and make it run once, there.
    """
    name = getattr(pattern, "__name__", type(pattern).__name__) if name is None else name
    if not isinstance(name, str) or not name:
        raise TensorcastError(f"a rewrite's name must be a non-empty string, not {name!r}")
    examples = _checked_examples(example_inputs)
    _check_callable("pattern", pattern, examples)
    _check_callable("replacement", replacement, examples)
    place = _place(as_names(before), as_names(after))
    stages = ["recognize", "fuse"] if place.stage == "fuse" else ["recognize"]
    rewrite = PatternRewrite(pattern, replacement, examples, stages)
    _check_traces(rewrite, name)
    by_default = not as_names(before) and not as_names(after)
    early = place.stage == "recognize" and not place.after
    return add_user_rewrite(
        name,
        functools.partial(rewrite.apply, early=early, final=not by_default),
        stage=place.stage,
        before=place.before,
        after=place.after,
        again=rewrite.apply if by_default else None,
        crossed_blocks=rewrite.crossed_blocks,
        values=(pattern, replacement, *map(_example_key, examples)),
    )


def _example_key(example: object) -> object:
    return (tuple(example.shape), str(example.dtype)) if isinstance(example, Tensor) else repr(example)


def _checked_examples(example_inputs: object) -> tuple[object, ...]:
    examples = (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs
    if not isinstance(examples, list | tuple) or not any(isinstance(example, Tensor) for example in examples):
        raise TensorcastError("example_inputs must be a tuple with a value for each argument, and at least one tensor")
    for position, example in enumerate(examples):
        if isinstance(example, Tensor) and (example.layout != torch.strided or example.is_nested):
            raise TensorcastError(f"example input {position} is sparse or nested, and the passes see no such tensor")
        if not isinstance(example, (Tensor, *SCALAR_TYPES)):
            raise TensorcastError(
                f"example input {position} is a {type(example).__name__}; give a tensor, a number, a string, a dtype "
                "or None"
            )
    return tuple(examples)


def _check_callable(role: str, function: object, examples: Sequence[object]) -> None:
    if not callable(function):
        raise TensorcastError(f"the {role} must be a function of tensors, not {function!r}")
    try:
        signature = inspect.signature(function)
    except ValueError:
        return  # Built-in functions have none. Tracing shows whether they take the examples.
    try:
        signature.bind(*examples)
    except TypeError as error:
        raise TensorcastError(
            f"the {role} takes the arguments {signature}, but there are {len(examples)} example inputs; the pattern, "
            "the replacement and example_inputs must agree"
        ) from error


def _trace(rewrite: PatternRewrite, function: TensorFunction, subject: str) -> Graph:
    try:
        graph = rewrite.trace_example(function)
    except Uncapturable as error:
        raise TensorcastError(f"{subject} cannot be traced on the example inputs, because {error}") from error
    if writes_to_inputs(graph):
        raise TensorcastError(f"{subject} writes to one of its inputs; it must return its results")
    return graph


def _check_traces(rewrite: PatternRewrite, name: str) -> None:
    """Raise unless the pattern can be matched, and the replacement can stand in for it on the example inputs."""
    subject = f"the pattern of {name!r}"
    pattern = _trace(rewrite, rewrite.pattern, subject)
    replacement = _trace(rewrite, rewrite.replacement, f"the replacement of {name!r}")
    wanted, given = outputs_of(pattern), outputs_of(replacement)
    for node in pattern.nodes:
        if node.op == "call_function" and has_effect(node):
            raise TensorcastError(f"{subject} calls {op_name(node.target)}, which writes in place or is random")
    if any(output.op == "placeholder" for output in wanted) or len(set(wanted)) < len(wanted):
        raise TensorcastError(f"{subject} returns an input unchanged, or one result twice")
    positions = [position for position, example in enumerate(rewrite.examples) if isinstance(example, Tensor)]
    for position, node in zip(positions, inputs_of(pattern), strict=True):
        if not node.users:
            raise TensorcastError(f"{subject} does not use the values of argument {position}, so no match can find it")
    if len(wanted) != len(given):
        raise TensorcastError(f"{subject} has {len(wanted)} results, but the replacement has {len(given)}")
    for own, other in zip(wanted, given, strict=True):
        if not alike(own, other):
            raise TensorcastError(
                f"{subject} gives {describe(own)} on the example inputs, but the replacement gives {describe(other)}; "
                "they must agree in shape, dtype and device"
            )


class _Place(NamedTuple):
    """Where a rewrite runs, as the registry takes it."""

    stage: str
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


def _place(before: tuple[str, ...], after: tuple[str, ...]) -> _Place:
    """Choose the stage for a rewrite that must run before and after these stages and rewrites."""
    stages: dict[str, list[int]] = {stage: [index] for index, stage in enumerate(STAGES)}
    for rewrite in declared_rewrites():
        stages.setdefault(rewrite.name, []).append(STAGES.index(rewrite.stage))
    for name in (*before, *after):
        require_choice("stage or rewrite", name, stages)
    # A stage's name puts the rewrite at that stage's own start or end.
    earliest = max((max(stages[name]) for name in after), default=0)
    latest = min((min(stages[name]) for name in before), default=len(STAGES))
    # Patterns run between capture and lowering, and not in "quantize_cache", which most compilations skip.
    allowed = [stage for stage in MIDDLE_STAGES if stage not in ("quantize_cache", "pipeline")]
    fitting = [stage for stage in allowed if earliest <= STAGES.index(stage) <= latest]
    fitting = [stage for stage in fitting if not (stage in before and stage in after)]
    if not fitting:
        raise TensorcastError(
            f"no place is both after {list(after)} and before {list(before)} within the stages {', '.join(allowed)}"
        )
    stage = fitting[-1] if before and not after else fitting[0]
    return _Place(stage, _within(stage, before), _within(stage, after))


def _within(stage: str, names: tuple[str, ...]) -> tuple[str, ...]:
    """Turn the name of the chosen stage into all its rewrites, and drop other stages, which are in order anyway."""
    return tuple(ALL_OTHERS if name == stage else name for name in names if name == stage or name not in STAGES)
