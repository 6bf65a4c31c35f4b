"""What the serving model needs to know about an engine's steps."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from tensorcast.config.speculative import Speculative
from tensorcast.cost.model.events import Event, StepCost
from tensorcast.cost.model.memory import Memory
from tensorcast.estimator.trace_store import CostTrace
from tensorcast.planner.steady_state import BatchMix, Workload


class Scenario(NamedTuple):
    """The requests' lengths and the server's settings, as a user gives them. None stands for the engine's default."""

    input_len: int
    output_len: int
    prefill_chunk: int | None = None
    max_batch: int | None = None
    cached_len: int = 0  # the tokens at the start of each prompt that the prefix cache holds
    speculative: Speculative | None = None
    acceptance: float | None = None  # the chance that a draft token is accepted, if all before it were
    cache_tokens: int | None = None
    sizes_cache: bool = False  # whether our engine is given the `max_batch` and `cache_tokens` that each batch needs

    @property
    def tokens_per_step(self) -> float:
        """Return the mean number of tokens that a request gains in a decode step."""
        if self.speculative is None or self.acceptance is None:
            return 1
        return sum(self.acceptance**accepted for accepted in range(self.speculative.tokens + 1))

    def workload(self, prefill_chunk: int) -> Workload:
        return Workload(self.input_len, self.output_len, prefill_chunk, self.cached_len, self.tokens_per_step)


class Step(NamedTuple):
    """What one step of one data-parallel rank computes. A mean over steps may have fractions."""

    decodes: float
    context: float  # the tokens that the KV cache holds for each decode
    prefill_tokens: float = 0
    prefills: float = 0  # the prompts that those tokens belong to
    prefill_context: float = 0  # the tokens that the KV cache holds for each of those prompts


class StepTime(NamedTuple):
    """A step's seconds, by what they are spent on."""

    weights: float = 0.0
    compute: float = 0.0
    attention: float = 0.0
    communication: float = 0.0
    small_kernels: float = 0.0
    host: float = 0.0

    @property
    def seconds(self) -> float:
        return sum(self)

    def scaled(self, factor: float) -> "StepTime":
        return StepTime(*(part * factor for part in self))


class TimedSteps(NamedTuple):
    """The steps of our own engine under a steady load."""

    mix: BatchMix[float]
    mixed_s: float  # the mean time of a step that carries prompt tokens
    decode: StepCost  # at the mean of the growing context
    prefill_chunk: int


class Steps(Protocol):
    """The steps of one layout of a model, on one engine."""

    trace: CostTrace
    workload: Workload
    notes: list[str]

    def step_cost(self, step: Step) -> StepCost:
        """Return the times of a step's kernels, through all pipeline stages."""

    def stage_times(self, step: Step) -> list[StepTime]:
        """Return the time that each pipeline stage takes for a step."""

    def memory(self, batch: int, counted: bool) -> Memory:
        """Count every sequence at its full length, and the activations of the largest step, on the fullest stage."""

    def has_cache(self) -> bool:
        """Tell whether the model keeps anything of a text between its steps."""


def total_time(times: Iterable[StepTime]) -> StepTime:
    return StepTime(*map(sum, zip(*times, strict=True)))


def _cause(event: Event) -> str:
    """Name the field of `StepTime` that a compute kernel counts towards."""
    if event.category == "attention":
        return "attention"
    if not event.flops:
        return "small_kernels"
    return "compute" if event.bound == "compute" else "weights"


def time_of(cost: StepCost) -> StepTime:
    """Add up a step's kernels by cause. Communication counts only where it does not overlap with other kernels."""
    seconds = dict.fromkeys(StepTime._fields, 0.0)
    for event, count in cost.runs:
        if not event.is_collective:
            seconds[_cause(event)] += event.latency_s * count
    return StepTime(**seconds | {"communication": max(cost.seconds - sum(seconds.values()), 0.0)})
