"""What the serving model needs to know about an engine's steps."""

from typing import NamedTuple, Protocol

from tensorcast.cost.model.events import Event, StepCost
from tensorcast.cost.model.memory import Memory
from tensorcast.estimator.trace_store import CostTrace
from tensorcast.planner.steady_state import BatchMix, StepTimes, Workload


class Scenario(NamedTuple):
    """The requests' lengths and the server's settings, as a user gives them. None stands for the engine's default."""

    input_len: int
    output_len: int
    prefill_chunk: int | None = None
    max_batch: int | None = None


class TimedSteps(NamedTuple):
    mix: BatchMix[float]
    times: StepTimes[float]
    decode: StepCost  # at the mean of the growing context
    prefill_chunk: int


class Steps(Protocol):
    """The steps of one layout of a model, on one engine."""

    trace: CostTrace
    workload: Workload
    notes: list[str]

    def timed(self, batch: int) -> TimedSteps:
        """Return the steps while `batch` requests run."""

    def memory(self, batch: int, counted: bool) -> Memory:
        """Count every sequence at its full length, and the activations of the largest step."""

    def has_cache(self) -> bool:
        """Tell whether the model keeps anything of a text between its steps."""


def events_of(step: StepCost, category: str) -> list[tuple[Event, int]]:
    """Return the compute kernels of one category in a step, with the number of times that each runs."""
    return [(event, count) for event, count in step.runs if event.category == category and not event.is_collective]


def total_seconds(runs: list[tuple[Event, int]]) -> float:
    return sum(event.latency_s * count for event, count in runs)
