"""Traces a prepared model and runs the passes on it, without running it and without keeping Dynamo's guards.

Each input of the resulting program has a `source`: the name of a tensor of the model or of the caller. So the program
can be stored, and bound to the same model in another process.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.fx import GraphModule

from tensorcast._compat import dynamo
from tensorcast._compat.frames import BackendError, PassesThroughDynamo, compile_afresh, errors_pass_through
from tensorcast.compiler.report_costs import new_report
from tensorcast.compiler.weight_names import Sources
from tensorcast.graph.capture import DataDependent
from tensorcast.graph.program import Program
from tensorcast.graph.repeat import NotRepeatable
from tensorcast.graph.report import Report
from tensorcast.hf.describe import Description, Reads, names_in_user_functions
from tensorcast.hf.model_state import ModelState, skipped_attributes
from tensorcast.utils.errors import TensorcastError

if TYPE_CHECKING:
    from tensorcast.hf.compiled_forward import Prepared
    from tensorcast.hf.short_model import ShortModel

Inspect = Callable[[GraphModule, Sequence[object]], object]  # sees Dynamo's graph and its inputs, during the capture


class DataDependentError(BackendError):
    """The backend's error for a graph in which a size or a number depends on a tensor's values."""


class DynamoIsOff(Exception):
    """Raised where a stance, a setting or a dispatch mode keeps Dynamo from tracing."""


class _Captured(PassesThroughDynamo):
    """Ends a capture before anything runs."""


@contextlib.contextmanager
def marking_data_dependence() -> Iterator[None]:
    """Give such an error a type of its own inside the backend, because Dynamo drops an error's causes."""
    try:
        yield
    except TensorcastError as error:
        cause = error.__cause__
        while cause is not None and not isinstance(cause, DataDependent):
            cause = cause.__cause__
        if cause is None:
            raise
        raise DataDependentError(str(error)) from error


@dataclass
class ModelTrace:
    program: Program | None  # None if the last of `report.skipped` says why the passes could not take the graph
    report: Report
    state: ModelState
    unnamed: dict[str, Tensor] = field(default_factory=dict)  # the inputs that no other process could find


def _call_if_tracing(*args: object, function: Callable[..., object]) -> object:
    if not torch.compiler.is_dynamo_compiling():
        raise DynamoIsOff
    return function(*args)


def capture_only(
    prepared: "Prepared",
    short: "ShortModel | None",
    function: Callable[..., object],
    args: Sequence[object],
    inspect: Inspect,
    forward: Callable[..., object] | None = None,
) -> None:
    """Let Dynamo capture `function(forward, *args)`, and show its graph to `inspect`. None of it takes effect.

    `forward` is the model's by default, and may be that of a shallow copy.
    """
    inspectors = [inspect]  # Dynamo keeps a backend for good, and must not keep the model with it

    def backend(module: GraphModule, inputs: Sequence[object]) -> None:
        with marking_data_dependence(), errors_pass_through():
            inspectors[0](module, inputs)
        raise _Captured

    forward = forward or prepared.__wrapped__
    forward = forward if short is None else short.forward_like(forward)
    compiled = compile_afresh(_call_if_tracing, backend, fullgraph=True)
    try:
        with torch.no_grad(), prepared.supervisor.calling(), prepared.freed.as_placeholders():
            compiled(forward, *args, function=function)
    except _Captured:
        pass
    finally:
        inspectors.clear()


def _reads_of_frame(module: GraphModule) -> Reads:
    """Return what Dynamo has read, and what the functions that it has left whole in its graph may read."""
    names = dynamo.names_read() | names_in_user_functions(node.target for node in module.graph.nodes)
    return Reads(tuple(sorted(names)), tuple(sorted(dynamo.globals_read())))


def trace_model(
    prepared: "Prepared",
    short: "ShortModel | None",
    function: Callable[..., object],
    args: Sequence[object],
    named: Mapping[str, Tensor],
    inspect: Inspect | None = None,
    forward: Callable[..., object] | None = None,
    last_stage_keeps_results: bool = False,
    returned_modules: Sequence[str] = (),
) -> ModelTrace:
    """Trace `function(forward, *args)`, and run the model's passes on it. `named` has the tensors among `args`.

    With `short`, only one layer of each kind is traced, or else `NotRepeatable` says why that would not be right.
    The program returns the results of `returned_modules` after the function's own.
    """
    model = prepared.model
    report = new_report(prepared.options, model)
    unnamed: dict[str, Tensor] = {}
    results: list[tuple[Program | None, Reads]] = []

    def rewrite(module: GraphModule, inputs: Sequence[object]) -> None:
        reads = _reads_of_frame(module)
        description = Description(model, prepared.__wrapped__, reads, skipped_attributes(model))
        if short is not None:
            short.check_capture(description)
            short.remove_markers(module)
        if inspect is not None:
            inspect(module, inputs)
        names = {id(tensor): name for name, tensor in (description.tensors | dict(named)).items()}
        for value in inputs:
            if isinstance(value, Tensor) and id(value) not in names:
                names[id(value)] = f"<unnamed>.{len(unnamed)}"
                unnamed[names[id(value)]] = value
        if short is not None and unnamed:
            raise NotRepeatable("it reads tensors that belong to no module")
        repeated = None if short is None else short.layers
        input_names = [names.get(id(value)) for value in inputs]
        sources = Sources(input_names, repeated, last_stage_keeps_results, returned_modules)
        results.append((prepared.backend.rewrite(module, inputs, report, sources), reads))

    capture_only(prepared, short, function, args, rewrite, forward)
    gc.collect()  # Dynamo's frames form a cycle, and hold the original weights and the callers' KV caches
    program, reads = results.pop()
    return ModelTrace(program, report, prepared.state(reads), unnamed)
