"""Gets the cost trace for a step: from the store if it is there, and otherwise by tracing the model."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tensorcast.config.hardware import find_hardware
from tensorcast.config.options import Options
from tensorcast.cost.model.kernels import OURS
from tensorcast.cost.model.stages import cut_into_stages
from tensorcast.cost.model.work import InvalidCost
from tensorcast.estimator import trace_store
from tensorcast.estimator.cache_keys import extensions_key
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.sizes import StepSizes
from tensorcast.estimator.trace_store import CostTrace, Entry
from tensorcast.utils.disk_cache import key_of
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.gc_utils import gc_paused
from tensorcast.utils.lru import LRUCache

if TYPE_CHECKING:
    from tensorcast.estimator.trace import ModelTrace

logger = logging.getLogger(__name__)

# This batch is traced first. One rank's share of a small batch may be 1, which Dynamo would make a constant.
LARGE_BATCH = 1031
MAX_MODEL_TRACES = 8
ANY_STEP = StepSizes(1, 1, 0)
NOT_PAGED = "not paged: "  # it starts an entry that gives the cause

# Parallel layouts share these, so that a search over layouts runs Dynamo once.
_model_traces: LRUCache[str, "ModelTrace"] = LRUCache(MAX_MODEL_TRACES)


class NotOneGraph(TensorcastError):
    """The model cannot be traced as one graph that holds for other sizes. The message is the cause."""


class NotPaged(TensorcastError):
    """The engine would run the model in transformers' own cache. The message is the cause."""


class TraceCache:
    """The cost traces of one model under one set of options. Call it with a step to get a trace that holds for it."""

    def __init__(self, spec: ModelSpec, options: Options) -> None:
        self._spec = spec
        self._parallel = options.parallel
        # These three change no graph: a pipeline's stages are cut from the trace of all layers.
        layout = dataclasses.replace(options.parallel, world_size=None, timeout_s=1, pipeline_parallel_size=1)
        self._options = options
        if options.parallel.pipeline_parallel_size > 1:
            self._options = dataclasses.replace(options, parallel=layout)
        self._extensions = extensions_key(spec, options)
        self._key = self._key_of(options.quant, layout)
        self._used: list[CostTrace] = []

    def _key_of(self, *facts: object) -> str | None:
        if self._extensions is None:
            return None
        return key_of(self._spec, self._extensions, self._options.disable, *facts)

    def __call__(self, step: StepSizes) -> CostTrace:
        for trace in self._used:
            if trace.holds_for(step):
                return trace
        trace = self._in_stages(_find_or_make(self._key, step, functools.partial(self._static_entry, step)))
        self._used.append(trace)
        return trace

    def paged(self) -> CostTrace:
        """Return the trace of the engine's step, which holds for all sizes, or raise `NotPaged`."""
        return self._in_stages(_find_or_make(self._key and key_of(self._key, "paged"), ANY_STEP, self._paged_entry))

    def _in_stages(self, trace: CostTrace) -> CostTrace:
        """Add the stages of a pipeline to a trace, and the sends between them to its graph."""
        if self._parallel.pipeline_parallel_size == 1:
            return trace
        gpu = find_hardware(self._options.hardware)
        broadcasts = self._options.engine == OURS and trace.matrix_work is None  # as a prepared model's forward does
        whole, stages = cut_into_stages(trace.graph, trace.layer_table, self._parallel, gpu, broadcasts)
        return dataclasses.replace(trace, graph=whole, pipeline=tuple(map(trace.of_stage, stages)))

    def _entry(self, trace_class: Callable[..., "ModelTrace"], *arguments: object) -> Entry:
        """Trace the model, unless that was done for another layout, and run the rest of the passes."""
        requested = self._options
        options = Options(
            target="cost",
            hardware=requested.hardware,
            quant=requested.quant and dataclasses.replace(requested.quant, kv_cache=None),
            disable=requested.disable,
            passes=requested.passes,
        )
        key = self._key_of(options.quant, trace_class.__name__, arguments)
        trace = _model_traces.get(key) if key else None
        if trace is None:
            trace = trace_class(self._spec, *arguments, options)
        if key:
            _model_traces[key] = trace
        try:
            return trace.finish(requested)
        except InvalidCost:
            raise
        except TensorcastError as error:
            return str(error)

    def _static_entry(self, step: StepSizes) -> Entry:
        from tensorcast.estimator.static_trace import StaticTrace  # this imports torch

        started = step.context > 0
        with _as_not_one_graph():
            entry = self._entry(StaticTrace, step.traced() | {"batch": LARGE_BATCH}, started)
            if isinstance(entry, CostTrace) and not entry.holds_for(step):
                entry = self._entry(StaticTrace, step.traced(entry.fixed), started)
            return entry

    def _paged_entry(self) -> Entry:
        from tensorcast.engine.pageable import Unpageable  # these import torch
        from tensorcast.estimator.paged_trace import PagedTrace

        with _as_not_one_graph():
            try:
                return self._entry(PagedTrace)
            except Unpageable as cause:
                return NOT_PAGED + cause.reason


def _find_or_make(key: str | None, step: StepSizes, make: Callable[[], Entry]) -> CostTrace:
    entry = trace_store.find(key, step) if key else None
    if entry is None:
        logger.debug("no cached trace holds for %s", step)
        with gc_paused():
            entry = make()
        if key:
            trace_store.keep(key, entry)
    if isinstance(entry, CostTrace):
        return entry
    if entry.startswith(NOT_PAGED):
        raise NotPaged(entry.removeprefix(NOT_PAGED))
    raise TensorcastError(entry)


@contextlib.contextmanager
def _as_not_one_graph() -> Iterator[None]:
    """Turn any failure to trace a model's own code into `NotOneGraph`."""
    from tensorcast._compat.frames import BackendError
    from tensorcast.estimator.estimate import cause_of

    try:
        yield
    except (BackendError, InvalidCost):
        raise
    except Exception as error:
        if isinstance(error, TensorcastError) and error.__cause__ is None:  # the options are at fault
            raise
        raise NotOneGraph(cause_of(error)) from error
