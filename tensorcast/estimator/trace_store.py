"""Keeps cost traces in memory and on disk. An entry that is missing, damaged or unwritable only means tracing again."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from tensorcast.config.engine_defaults import MatrixWork
from tensorcast.cost.model.cost_graph import CostGraph
from tensorcast.cost.model.evaluator import CostEvaluator
from tensorcast.cost.model.expressions import ExprProgram, Term, evaluator, is_storable
from tensorcast.cost.model.stages import LayerTable, StageGraph
from tensorcast.estimator.sizes import StepSizes
from tensorcast.utils.disk_cache import DiskCache
from tensorcast.utils.lru import LRUCache

MAX_KEYS = 512  # in memory
MAX_ENTRIES_PER_KEY = 16  # for prefill, decode, and other sizes at which the model takes another path
ON_DISK = DiskCache("steps")
# Kinds of tensor in a `LayerTable`, from which a stage of a pipeline gets its own figures.
WHOLE_CACHE = "whole cache"
CACHE_GROUP = "cache group {}"


class CacheGroup(NamedTuple):
    """One KV cache group of the engine: the fields of its `KVCacheSpec`, and its bytes on a rank."""

    window: int
    chunked: bool
    recurrent: bool
    size: Term


@dataclass(frozen=True)
class CostTrace:
    """The cost graph of a model's step, and the sizes for which it holds."""

    graph: CostGraph
    guard: ExprProgram  # its last step tells whether the graph holds
    fixed: list[str]  # the sizes that are constants in the graph
    started: bool | None  # whether recurrent states continue a text; None if there are none
    whole_cache: Term  # the bytes of a KV cache that gives every layer the whole length
    limit: int | None  # of positions
    omitted: list[str]  # notes on the parts of the model that are in no figure
    quant_understood: bool  # whether the graph has all the quantization that the config declares
    layer_table: LayerTable
    cache_groups: Sequence[CacheGroup] = ()  # of the engine's paged step
    matrix_work: MatrixWork | None = None  # of the engine's paged step, which chooses its prefill chunk from it
    # These two are set when a trace is cut into the stages of a pipeline, and are never stored.
    pipeline: tuple["CostTrace", ...] = ()
    stage_layers: range | None = None

    @property
    def stages(self) -> tuple["CostTrace", ...]:
        """The trace of each stage of a pipeline. Without a pipeline, this trace is the only one."""
        return self.pipeline or (self,)

    def of_stage(self, stage: StageGraph) -> "CostTrace":
        """Return the trace of one stage that was cut from this trace's graph."""
        totals = stage.totals
        groups = [group._replace(size=totals[CACHE_GROUP.format(n)]) for n, group in enumerate(self.cache_groups)]
        return replace(
            self, graph=stage.graph, whole_cache=totals[WHOLE_CACHE], cache_groups=groups, stage_layers=stage.layers
        )

    @functools.cached_property
    def evaluator(self) -> CostEvaluator:
        return CostEvaluator(self.graph)

    @functools.cached_property
    def _evaluate_guard(self) -> Callable[[Mapping[str, float]], list[float]]:
        return evaluator(self.guard)

    def holds_for(self, step: StepSizes) -> bool:
        if self.started not in (None, step.context > 0):
            return False
        try:
            return bool(self._evaluate_guard(step.traced(self.fixed))[-1])
        except ZeroDivisionError:  # in a guard of Dynamo's, at a size that another guard excludes
            return False

    def to_json(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self) if field.name not in ("pipeline", "stage_layers")]

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "CostTrace":
        graph, *rest, table, stored_groups, work = values
        rest.append(LayerTable.from_json(table))
        trace = cls(CostGraph.from_json(graph), *rest)
        groups = [CacheGroup(*group) for group in stored_groups]
        return trace if work is None else replace(trace, cache_groups=groups, matrix_work=MatrixWork(*work))


Entry = CostTrace | str  # a string is the error that the passes raise for these options, at any sizes
_in_memory: LRUCache[str, list[Entry]] = LRUCache(MAX_KEYS)


def _read(key: str) -> list[Entry]:
    body = ON_DISK.read(key)
    if body is None:
        return []
    return [entry if isinstance(entry, str) else CostTrace.from_json(entry) for entry in json.loads(body)]


def _is_storable(entry: Entry) -> bool:
    return isinstance(entry, str) or (is_storable(entry.graph.expressions) and is_storable(entry.guard))


def _write(key: str, entries: Iterable[Entry]) -> None:
    stored = [entry if isinstance(entry, str) else entry.to_json() for entry in entries]
    ON_DISK.write(key, json.dumps(stored, separators=(",", ":")).encode())


def _first_for(entries: Iterable[Entry], step: StepSizes) -> Entry | None:
    return next((entry for entry in entries if isinstance(entry, str) or entry.holds_for(step)), None)


def find(key: str, step: StepSizes) -> Entry | None:
    """Return an entry that holds for a step, from memory or else from disk."""
    known = _in_memory.get(key) or []
    found = _first_for(known, step)
    if found is not None:
        return found
    stored = _read(key)
    if stored:
        unstored = [entry for entry in known if not _is_storable(entry)]
        _in_memory[key] = (unstored + stored)[:MAX_ENTRIES_PER_KEY]
    return _first_for(stored, step)


def keep(key: str, entry: Entry) -> None:
    """Add an entry. One that calls a Python function for its sizes is kept in memory only."""
    entries = [entry, *(_in_memory.get(key) or [])][:MAX_ENTRIES_PER_KEY]
    _in_memory[key] = entries
    if _is_storable(entry):
        _write(key, filter(_is_storable, entries))
