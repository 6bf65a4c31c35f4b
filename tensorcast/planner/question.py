"""What a user asks `plan` for."""

from typing import NamedTuple

from tensorcast.planner.batches import Limits
from tensorcast.planner.launch.server import ModelNames
from tensorcast.planner.steps import Scenario

DEFAULT_MARGIN = 0.1
HOURS_IN_MONTH = 730


class Question(NamedTuple):
    names: ModelNames
    engine: str
    scenario: Scenario
    hardware: tuple[str, ...]  # the names of the GPUs to compare
    gpus: int | None  # with a request rate, the most to use
    request_rate: float | None
    limits: Limits
    percentile: float | None  # that the limits apply to; None stands for the mean
    margin: float  # the share of each limit that is kept free
    prices: dict[str, float]  # of an hour on one GPU, by its name
    memory_fraction: float
    disaggregate: bool

    @property
    def targets(self) -> Limits:
        """The limits less the margin, which is what the estimates must meet."""
        return self.limits.scaled(1 - self.margin)

    @property
    def random_arrivals(self) -> bool:
        """Whether requests arrive at random. With only a number of GPUs to fill, the batch is always full instead."""
        return bool(self.request_rate or self.disaggregate)

    @property
    def statistic(self) -> str:
        return "mean" if self.percentile is None else f"p{self.percentile:g}"
