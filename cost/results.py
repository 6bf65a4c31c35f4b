"""An estimate, its table and its trace. Every figure comes from one list of events."""

import contextlib
import dataclasses
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tabulate import tabulate

from tensorcast.cost.hardware import Hardware
from tensorcast.errors import TensorcastError, require_count


class Event(NamedTuple):
    """One launch of one op."""

    name: str
    module: str
    latency_s: float
    flops: int
    bytes: int
    message_bytes: int
    group_size: int
    bound: str
    absorbed: tuple[str, ...]
    known: bool


class Step(NamedTuple):
    """One call of one graph."""

    events: list[Event]
    inputs: list[tuple[str, Any, int]]  # each one's kind of memory, identity and bytes
    returned_cache: int
    peak: int
    notes: list[str]


@dataclass(frozen=True)
class OpCost:
    """All calls of one op. `bound` is what limits most of their time: "memory", "compute" or "communication"."""

    name: str
    calls: int
    latency_s: float
    flops: int
    bytes: int
    bound: str
    absorbed: tuple[str, ...]


@dataclass(frozen=True)
class Memory:
    weights: int
    kv_cache: int
    activations: int
    capacity: int
    fits: bool


def _total(events: list[Event]) -> OpCost:
    bound = max({e.bound for e in events}, key=lambda kind: (sum(e.latency_s for e in events if e.bound == kind), kind))
    absorbed = tuple(dict.fromkeys(name for event in events for name in event.absorbed))
    seconds, flops, moved = (sum(getattr(e, field) for e in events) for field in ("latency_s", "flops", "bytes"))
    return OpCost(events[0].name, len(events), seconds, flops, moved, bound, absorbed)


def show_bytes(count: float) -> str:
    return next(
        (f"{count / 10**p:.2f} {u}B" for p, u in ((12, "T"), (9, "G"), (6, "M"), (3, "k")) if count >= 10**p),
        f"{count:.0f} B",
    )


def show_seconds(seconds: float) -> str:
    return (
        f"{seconds:.3f} s"
        if seconds >= 1
        else f"{seconds * 1e3:.3f} ms"
        if seconds >= 1e-3
        else f"{seconds * 1e6:.2f} us"
    )


class Estimate:
    """The cost for one rank. Times are roofline bounds from datasheet rates, with ops one after another."""

    def __init__(self) -> None:
        self.hardware: Hardware | None = None
        self.notes: list[str] = []  # what the figures assume or leave out
        self.unpriced_ops: list[str] = []  # ops that ran outside every graph
        self._events: list[Event] = []
        self._resident: dict[str, dict[Any, int]] = {"weights": {}, "kv_cache": {}}
        self._returned_cache = 0
        self._activations = 0

    @property
    def latency_s(self) -> float:
        return sum(event.latency_s for event in self._events)

    @property
    def flops(self) -> int:
        return sum(event.flops for event in self._events)

    @property
    def bytes(self) -> int:
        return sum(event.bytes for event in self._events)

    @property
    def unknown_ops(self) -> list[str]:
        return sorted({event.name for event in self._events if not event.known})

    @property
    def complete(self) -> bool:
        return not self.unknown_ops and not self.unpriced_ops

    @property
    def memory(self) -> Memory:
        weights, cache = (sum(held.values()) for held in self._resident.values())
        used = weights, cache + self._returned_cache, self._activations
        capacity = self.hardware.memory if self.hardware else 0
        return Memory(*used, capacity, sum(used) <= capacity)

    @property
    def ops(self) -> list[OpCost]:
        """The slowest first."""
        groups: dict[str, list[Event]] = {}
        for event in self._events:
            groups.setdefault(event.name, []).append(event)
        return sorted(map(_total, groups.values()), key=lambda op: -op.latency_s)

    def table_averages(self) -> str:
        total = self.latency_s or 1.0
        rows = [
            (op.name, op.calls, show_seconds(op.latency_s), show_seconds(op.latency_s / op.calls),
             f"{op.latency_s / total:.1%}", f"{op.flops / 1e9:.2f}", show_bytes(op.bytes), op.bound,
             ", ".join(op.absorbed))
            for op in self.ops
        ]  # fmt: skip
        headers = "op", "calls", "total", "average", "share", "GFLOP", "moved", "bound", "absorbed"
        layout = (
            {"colalign": ("left", *["right"] * 6, "left", "left"), "maxcolwidths": [*[None] * 8, 44]} if rows else {}
        )
        return tabulate(rows, headers, disable_numparse=True, **layout)  # type: ignore[arg-type]

    def get_trace_events(self) -> list[dict[str, Any]]:
        """Chrome's trace events, in microseconds. Collectives have a track of their own."""
        trace, now = [], 0.0
        for event in self._events:
            args = {key: getattr(event, key) for key in ("module", "flops", "bytes", "bound")}
            args["absorbed"] = list(event.absorbed)
            collective = event.group_size > 1
            if collective:
                args |= {"message_size_bytes": event.message_bytes, "group_size": event.group_size}
            place = {"cat": "communication" if collective else "compute", "pid": 0, "tid": int(collective)}
            trace.append(
                {"name": event.name, "ph": "X", "ts": now, "dur": event.latency_s * 1e6, **place, "args": args}
            )
            now += event.latency_s * 1e6
        return trace

    def to_dict(self) -> dict[str, Any]:
        names = "latency_s", "flops", "bytes", "complete", "unknown_ops", "unpriced_ops", "notes"
        parts = {"memory": dataclasses.asdict(self.memory), "ops": [dataclasses.asdict(op) for op in self.ops]}
        return {name: getattr(self, name) for name in names} | parts

    def __str__(self) -> str:
        memory, gpu = self.memory, self.hardware.name if self.hardware else "GPU"
        used = memory.weights + memory.kv_cache + memory.activations
        lines = [
            self.table_averages(),
            "",
            f"Time    at least {show_seconds(self.latency_s)} (the roofline bound on each {gpu})",
            f"Memory  {show_bytes(used)} of {show_bytes(memory.capacity)}: {'fits' if memory.fits else 'does not fit'} "
            f"(weights {show_bytes(memory.weights)}, KV cache {show_bytes(memory.kv_cache)}, "
            f"activations {show_bytes(memory.activations)})",
        ]
        if self.unknown_ops:
            lines.append(f"Incomplete: no formula for {', '.join(self.unknown_ops)}")
        if self.unpriced_ops:
            lines.append(f"Incomplete: no price for {', '.join(self.unpriced_ops)}")
        return "\n".join([*lines, *self.notes])


_open: ContextVar[tuple["Runtime", ...]] = ContextVar("runtimes", default=())
open_runtimes = _open.get


class Runtime(Estimate):
    """Gathers every cost-target call made inside its `with`. `context` is the tokens that a static cache holds."""

    def __init__(self, *, context: int | None = None) -> None:
        super().__init__()
        if context is not None:
            require_count("context", context, 0)
        self._context, self._exits = context, contextlib.ExitStack()
        self._alive: dict[int, Any] = {}  # a weight is known by its storage's address, so none may be reused yet

    def __enter__(self) -> Self:
        from tensorcast._torch import meta_constants_allowed

        self._exits.enter_context(meta_constants_allowed())
        _open.set((*(runtime for runtime in _open.get() if runtime is not self), self))
        return self

    def __exit__(self, *_: object) -> None:
        _open.set(tuple(runtime for runtime in _open.get() if runtime is not self))
        self._alive.clear()
        self._exits.close()

    def _add(self, step: Step, hardware: Hardware, weights: Sequence[Any]) -> None:
        if self.hardware is not None and self.hardware != hardware:
            raise TensorcastError(f"this Runtime prices for {self.hardware.name}; open another for {hardware.name}")
        self.hardware = hardware
        self._events += step.events
        self.notes += [note for note in step.notes if note not in self.notes]
        passing = sum(size for kind, _, size in step.inputs if kind == "activations")
        for kind, identity, size in step.inputs:
            self._resident.get(kind, {})[identity] = size
        self._alive |= {id(weight): weight for weight in weights}
        self._returned_cache = max(self._returned_cache, step.returned_cache)
        self._activations = max(self._activations, step.peak + passing)
