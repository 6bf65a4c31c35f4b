"""The result of a search: the configurations that no other beats in both cost and quality."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, overload

from tabulate import tabulate

from tensorcast.config.options import QuantConfig
from tensorcast.cost.formatting import show_bytes, show_seconds

PRINTED_POINTS = 8  # besides those that were measured


@dataclass(frozen=True)
class FrontierPoint:
    """One configuration."""

    quant: QuantConfig
    latency_s: float  # predicted
    weight_bytes: int  # of the whole model, with 16 bits for what is not quantized
    divergence: float
    measured: bool  # whether `divergence` is that of the calibrated model, or an estimate from the sensitivities
    shares: Mapping[str, float]  # of the searched weights, by scheme

    @property
    def mix(self) -> str:
        return ", ".join(f"{share:.0%} {label}" for label, share in self.shares.items())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Frontier(Sequence[FrontierPoint]):
    """A sequence of points, from the fastest or smallest to the most exact. Print it for a table."""

    points: Sequence[FrontierPoint]
    chosen: FrontierPoint
    uniform: Mapping[str, FrontierPoint]  # each scheme by itself, for comparison
    layers: Mapping[str, Mapping[str, float]]  # each group's estimated divergence alone, by scheme
    objective: str
    max_divergence: float
    measure: str  # what the divergence is, in words
    hardware: str

    @overload
    def __getitem__(self, index: int) -> FrontierPoint: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[FrontierPoint]: ...

    def __getitem__(self, index: int | slice) -> FrontierPoint | Sequence[FrontierPoint]:
        return self.points[index]

    def __len__(self) -> int:
        return len(self.points)

    def __iter__(self) -> Iterator[FrontierPoint]:
        return iter(self.points)

    def cost_of(self, point: FrontierPoint) -> float:
        """Return what the search has minimized."""
        return point.latency_s if self.objective == "time" else point.weight_bytes

    def row_of(self, point: FrontierPoint) -> dict[str, str]:
        return {
            "": "chosen" if point is self.chosen else "",
            f"time on {self.hardware}": show_seconds(point.latency_s),
            "size": show_bytes(point.weight_bytes),
            self.measure: f"{point.divergence:.3g} {'measured' if point.measured else 'estimated'}",
            "schemes": point.mix,
        }

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_html(self, title: str = "tensorcast mixed precision") -> str:
        """Return one self-contained page with a plot of the frontier, and the most sensitive layers."""
        from tensorcast.search.page import render  # jinja2 is slow to import

        return render(self, title)

    def __str__(self) -> str:
        spread = {round(step * (len(self) - 1) / (PRINTED_POINTS - 1)) for step in range(PRINTED_POINTS)}
        shown = [point for index, point in enumerate(self) if point.measured or index in spread]
        return tabulate([self.row_of(point) for point in shown], "keys", disable_numparse=True)
