"""The result of an estimate. All of its times, FLOPs and bytes come from one list of events."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorcast.config.hardware import Hardware
from tensorcast.config.options import Options
from tensorcast.cost import text
from tensorcast.cost.chrome_trace import trace_event
from tensorcast.cost.formatting import show_bytes
from tensorcast.cost.model.events import Event, StepCost, timeline
from tensorcast.cost.model.kernels import OURS
from tensorcast.cost.model.memory import Memory, MemoryTally
from tensorcast.cost.model.reserve import Reserve, graph_bytes, nccl_bytes, runtime_bytes
from tensorcast.utils.module_paths import without_numbers

Run = tuple[Event, int]  # an event, and the number of times that it runs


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
class StageCost:
    """One stage of a pipeline, on one of its ranks. Its time includes the send to the next stage."""

    layers: range
    latency_s: float
    memory: Memory

    def to_dict(self) -> dict[str, Any]:
        return {"layers": list(self.layers), "latency_s": self.latency_s, "memory": self.memory.to_dict()}


def _total(name: str, runs: Sequence[Run]) -> OpCost:
    seconds_by_bound: dict[str, float] = defaultdict(float)
    for event, count in runs:
        seconds_by_bound[event.bound] += event.latency_s * count
    return OpCost(
        name=name,
        calls=sum(count for _, count in runs),
        latency_s=sum(seconds_by_bound.values()),
        flops=sum(event.flops * count for event, count in runs),
        bytes=sum(event.bytes * count for event, count in runs),
        bound=max(seconds_by_bound, key=seconds_by_bound.__getitem__),
        absorbed=tuple(dict.fromkeys(op for event, _ in runs for op in event.absorbed)),
    )


def _totals_by(runs: Iterable[Run], name_of: Callable[[Event], str]) -> list[OpCost]:
    """Add up the events that have the same name. The slowest group comes first."""
    groups: dict[str, list[Run]] = defaultdict(list)
    for event, count in runs:
        groups[name_of(event)].append((event, count))
    totals = [_total(name, group) for name, group in groups.items()]
    return sorted(totals, key=lambda op: -op.latency_s)


class Estimate:
    """The time and memory of one rank. docs/estimates.md lists the attributes.

    In a pipeline, the time is that of one batch through all stages, and the memory is that of the fullest stage.
    """

    def __init__(self) -> None:
        self.hardware: Hardware | None = None
        self.notes: list[str] = []  # what the figures assume or leave out
        self.unpriced_ops: list[str] = []  # ops that ran outside every graph
        self._steps: list[StepCost] = []
        self._stages: list[tuple[range, Estimate]] = []  # of a pipeline, each with its layers
        self._tally = MemoryTally()
        self._sizes_that_fit: Callable[[], list[str]] = list  # in words; called only for a step that does not fit
        self._omits_memory = False  # a note then says which memory
        self._quant_understood = True  # if not, the weights count as unquantized, so `fits` can still be trusted

    # Building an estimate

    def _add_step(self, step: StepCost, options: Options) -> None:
        self.hardware = options.hardware
        self._steps.append(step if options.cuda_graphs else step._replace(cuda_graph=None))
        self._tally.add(step)
        self._add_notes(step.notes)

    def _add_notes(self, notes: Iterable[str]) -> None:
        self.notes += [note for note in notes if note not in self.notes]

    def _omit(self, reasons: Sequence[str]) -> None:
        """Mark the estimate as incomplete, if there is any reason why a part of the model is in no figure."""
        self._omits_memory = self._omits_memory or bool(reasons)
        self._add_notes(reasons)

    def _reserve_full_length_cache(self, full_length_bytes: int, engine: str) -> None:
        """Reserve the rest of a prepared model's static cache, as sliding-window layers count only their window."""
        padding = full_length_bytes - self._tally.kv_cache_bytes
        if padding > 0 and engine == OURS:
            self._tally.cache_padding = padding
            self.notes.append(
                "A sliding-window layer needs only its window of tokens, and under tensorcast.generate holds no more. "
                "The static cache of a prepared model's own generate gives every layer the whole length, which takes "
                f"{show_bytes(full_length_bytes)}; the difference is reserved."
            )

    # Time

    @property
    def _runs(self) -> list[Run]:
        return [run for step in self._steps for run in step.runs]

    @property
    def _events(self) -> list[Event]:
        return list(timeline(self._steps))

    @property
    def latency_s(self) -> float:
        return sum((step.seconds for step in self._steps), 0.0)

    @property
    def roofline_s(self) -> float:
        """The time of all ops one after another, at the datasheet rates."""
        return sum(event.roofline_s * count for event, count in self._runs)

    def _share_of_time(self, seconds_of: Callable[[Event], float]) -> float:
        runs = self._runs
        part = sum(seconds_of(event) * count for event, count in runs)
        total = sum(event.latency_s * count for event, count in runs)
        return min(round(part / (total or 1.0), 3), 1.0)

    @property
    def expected_error(self) -> float:
        """The sum of the kernels' mean errors, as a share of the time. It assumes that no error cancels another."""
        return self._share_of_time(lambda event: event.uncertainty_s)

    @property
    def carried_over(self) -> float:
        """The share of the time whose parameters were not measured for this GPU, engine and format."""
        return self._share_of_time(lambda event: event.extrapolated_s)

    @property
    def flops(self) -> int:
        return sum(event.flops * count for event, count in self._runs)

    @property
    def bytes(self) -> int:
        return sum(event.bytes * count for event, count in self._runs)

    @property
    def ops(self) -> list[OpCost]:
        """The totals for each op, slowest first."""
        return _totals_by(self._runs, lambda event: event.name)

    @property
    def modules(self) -> list[OpCost]:
        """The totals for each module, slowest first. Layers that differ only in their number count as one module."""
        runs = ((event, 1) for event in self._events)
        return _totals_by(runs, lambda event: without_numbers(event.module) or "(outside any module)")

    # Memory and completeness

    @property
    def unknown_ops(self) -> list[str]:
        return sorted({event.name for event, _ in self._runs if not event.known})

    @property
    def _counts_all_memory(self) -> bool:
        """Whether every tensor is in the figures. Work outside the graphs has weights and results of its own."""
        return bool(self._steps) and not self.unpriced_ops and not self._omits_memory

    @property
    def complete(self) -> bool:
        has_fallbacks = any(step.has_fallbacks for step in self._steps)
        return self._counts_all_memory and self._quant_understood and not self.unknown_ops and not has_fallbacks

    def _reserve(self, gpu: Hardware) -> Reserve:
        collectives = {collective for step in self._steps for collective in step.collectives}
        # Calls of one graph share their list of block calls. At equal sizes they also share a CUDA graph.
        cuda_graphs = {(id(step.calls), step.cuda_graph): step.cuda_graph for step in self._steps if step.cuda_graph}
        return Reserve(
            runtime=runtime_bytes(gpu),
            nccl=nccl_bytes(collectives, gpu),
            cuda_graphs=graph_bytes(cuda_graphs.values()),
            cache_padding=self._tally.cache_padding,
        )

    def _stage_estimates(self) -> list[tuple[range, "Estimate"]]:
        """Return the stages that `estimate_step` has set, or else collect them from the steps of compiled calls."""
        if self._stages:
            return self._stages
        stages = []
        first_cut = next((step.stages for step in self._steps if step.stages), ())
        for number, (layers, _) in enumerate(first_cut):
            stage = Estimate()
            stage.hardware = self.hardware
            for step in self._steps:  # every stage runs a graph that has too few layers to be cut
                own = step.stages[number][1] if number < len(step.stages) else step
                stage._steps.append(own._replace(cuda_graph=step.cuda_graph))
            stage._tally = self._tally.only_inputs_of(stage._steps)
            stages.append((layers, stage))
        return stages

    @property
    def stages(self) -> list[StageCost]:
        """The stages of a pipeline. The list is empty without one."""
        return [StageCost(layers, stage.latency_s, stage.memory) for layers, stage in self._stage_estimates()]

    @property
    def memory(self) -> Memory:
        stages = self.stages
        if stages:
            fullest = max((stage.memory for stage in stages), key=lambda memory: memory.needed)
            return dataclasses.replace(fullest, fits=fullest.fits and self._counts_all_memory)
        if self.hardware is None:
            return Memory.on(0, 0, 0, 0, Reserve(), counted=False)
        return Memory.on(
            self.hardware.memory,
            self._tally.weight_bytes,
            self._tally.kv_cache_bytes,
            self._tally.activations,
            self._reserve(self.hardware),
            self._counts_all_memory,
        )

    # Output

    def summary(self) -> str:
        """Say whether it fits, how long it takes, what limits it, and how far to trust that."""
        return text.summary(self)

    def table_averages(self, by: str = "op") -> str:
        """Return a table with one row for each "op" or each "module"."""
        return text.table(self, by)

    def get_trace_events(self) -> list[dict[str, Any]]:
        """Return events in Chrome's trace format, which Perfetto opens."""
        return [trace_event(event) for event in self._events]

    def to_dict(self) -> dict[str, Any]:
        return {
            "latency_s": self.latency_s,
            "roofline_s": self.roofline_s,
            "expected_error": self.expected_error,
            "carried_over": self.carried_over,
            "flops": self.flops,
            "bytes": self.bytes,
            "complete": self.complete,
            "unknown_ops": self.unknown_ops,
            "unpriced_ops": self.unpriced_ops,
            "notes": self.notes,
            "memory": self.memory.to_dict(),
            "stages": [stage.to_dict() for stage in self.stages],
            "ops": [dataclasses.asdict(op) for op in self.ops],
            "modules": [dataclasses.asdict(module) for module in self.modules],
        }

    def to_html(self, title: str = "tensorcast estimate") -> str:
        """Return one self-contained page with the summary, the memory, a roofline plot, a timeline and the tables."""
        from tensorcast.cost.page import render  # jinja2 is slow to import

        return render(self, title)

    def __str__(self) -> str:
        return f"{self.summary()}\n\n{self.table_averages()}"
