"""The result of `simulate`."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tabulate import tabulate

from tensorcast.planner.expected_error import ExpectedError
from tensorcast.planner.simulation.traffic import Floats
from tensorcast.utils.errors import TensorcastError

SHOWN = "mean", "p50", "p90", "p95", "p99", "max"
PERCENTILE = re.compile(r"p(100|\d\d?(\.\d+)?)")


class Percentiles(Mapping[str, float]):
    """The distribution of a time over the requests. Besides the keys that it lists, it takes any such as "p99.9"."""

    def __init__(self, samples: Floats) -> None:
        self.samples = samples  # in the order of the requests; NaN for one that has no such time
        self._known = samples[~np.isnan(samples)]

    def percentile(self, percent: float) -> float:
        """Return the time that this share of the requests stay within, or 0 if none has one."""
        if isinstance(percent, bool) or not isinstance(percent, int | float) or not 0 <= percent <= 100:
            raise TensorcastError(f"a percentile must be a number from 0 to 100, not {percent!r}")
        return float(np.percentile(self._known, percent)) if self._known.size else 0.0

    def __getitem__(self, key: str) -> float:
        if key == "mean":
            return float(self._known.mean()) if self._known.size else 0.0
        if key == "max":
            return self.percentile(100)
        if not (isinstance(key, str) and PERCENTILE.fullmatch(key)):
            raise KeyError(key)
        return self.percentile(float(key[1:]))

    def __iter__(self) -> Iterator[str]:
        return iter(SHOWN)

    def __len__(self) -> int:
        return len(SHOWN)

    def __repr__(self) -> str:
        return repr(dict(self))


def _rounded(value: float, digits: int = 3) -> str:
    """Show no more digits than a simulation can know, and no exponent."""
    decimals = digits - 1 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def _show_time(seconds: float) -> str:
    return f"{_rounded(seconds)} s" if seconds >= 1 else f"{_rounded(seconds * 1e3)} ms"


@dataclass(frozen=True, kw_only=True)
class Simulation:
    """The latencies of simulated requests, and the load on the servers."""

    ttft_s: Percentiles
    tpot_s: Percentiles  # of each request's mean time per output token after the first
    e2e_s: Percentiles
    num_requests: int
    duration_s: float  # from the first arrival to the last token
    requests_per_s: float
    tokens_per_s: float  # of output
    gpus: int
    utilization: float  # the share of that time in which the GPUs that decode run a step
    most_running: int  # at once, on any one scheduler that decodes
    preemptions: int
    keeps_up: bool  # False if some queue was never empty while the later half of the requests arrived
    complete: bool
    error: ExpectedError  # that of a serving estimate, which has the same step times
    notes: tuple[str, ...] = dataclasses.field(repr=False)

    @property
    def tokens_per_s_per_gpu(self) -> float:
        return self.tokens_per_s / self.gpus

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as data that JSON can hold."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        times = {name: dict(value) for name, value in fields.items() if isinstance(value, Percentiles)}
        return fields | times | {"tokens_per_s_per_gpu": self.tokens_per_s_per_gpu, "error": self.error.to_dict()}

    def __str__(self) -> str:
        times = {"TTFT": self.ttft_s, "TPOT": self.tpot_s, "End to end": self.e2e_s}
        rows = [[name, *map(_show_time, time.values())] for name, time in times.items() if time["max"]]
        lines = [
            tabulate(rows, ["", *SHOWN], colalign=["left", *["right"] * len(SHOWN)], disable_numparse=True),
            "",
            f"Served  {self.num_requests:,} request{'s' * (self.num_requests > 1)} in "
            f"{_show_time(self.duration_s)}: {_rounded(self.requests_per_s)} a second, and "
            f"{_rounded(self.tokens_per_s_per_gpu)} tokens a second for each GPU",
            f"Load    {self.gpus} GPU{'s' * (self.gpus > 1)}, busy {self.utilization:.0%} of the time; a batch of up "
            f"to {self.most_running}; {self.preemptions:,} preemptions",
            f"Error   about {self.error.median:.0%} on TPOT, and more on waits, which soar near the highest rate",
        ]
        if not self.keeps_up:
            lines.append("The queue never cleared while the later half of the requests arrived, so waits keep growing.")
        return "\n".join([*lines, *self.notes])
