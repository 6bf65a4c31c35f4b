"""Renders a frontier as one HTML page. Its plot is inline SVG, so it has no script and loads nothing."""

from typing import TYPE_CHECKING

from tensorcast.cost.formatting import show_bytes, show_seconds
from tensorcast.cost.page import BOTTOM, COLOURS, LEFT, RIGHT, TOP, LogAxis, fill

if TYPE_CHECKING:
    from tensorcast.search.frontier import Frontier, FrontierPoint

X_INTERVALS = 5
X_MARGIN = 0.05  # of the range of costs
LOWEST_DIVERGENCE = 1e-3  # times the largest; points below it lie on the bottom edge
LISTED_LAYERS = 15


def render(frontier: "Frontier", title: str) -> str:
    plotted = [*frontier, *frontier.uniform.values()]
    costs = [frontier.cost_of(point) for point in plotted]
    margin = X_MARGIN * (max(costs) - min(costs) or max(costs))
    low, high = min(costs) - margin, max(costs) + margin
    largest = max(frontier.max_divergence, *(point.divergence for point in plotted))
    y = LogAxis([min(largest * LOWEST_DIVERGENCE, frontier.max_divergence), largest], BOTTOM, TOP)

    def x(cost: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (cost - low) / (high - low), 1)

    def place(point: "FrontierPoint") -> tuple[float, float]:
        return x(frontier.cost_of(point)), round(y(max(point.divergence, y.ticks[0])), 1)

    is_time = frontier.objective == "time"
    x_ticks = [low + (high - low) * step / X_INTERVALS for step in range(X_INTERVALS + 1)]
    layers = sorted(frontier.layers.items(), key=lambda item: -max(item[1].values(), default=0))
    return fill(
        "frontier.html",
        colours=dict(zip(frontier.uniform, COLOURS, strict=False)),
        title=title,
        frontier=frontier,
        place=place,
        x_label=f"predicted time on {frontier.hardware}" if is_time else "size of the weights",
        x_ticks=[(x(tick), show_seconds(tick) if is_time else show_bytes(round(tick))) for tick in x_ticks],
        y_ticks=[(y(tick), f"{tick:g}") for tick in y.ticks],
        limit=y(frontier.max_divergence),
        layers=layers[:LISTED_LAYERS],
        labels=list(dict.fromkeys(label for _, by_scheme in layers for label in by_scheme)),
    )
