"""Renders plans as one HTML page for a reader who decides on the purchase, with a plot of the Pareto frontier."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorcast.cost.page import BOTTOM, COLOURS, LEFT, RIGHT, TOP, Tick, fill
from tensorcast.planner import summary
from tensorcast.planner.digits import show_rough, show_time, show_times
from tensorcast.planner.expected_error import COVERAGE
from tensorcast.planner.launch import ENGINE_TITLES
from tensorcast.planner.plan import Plan
from tensorcast.planner.question import HOURS_IN_MONTH, Question

MIN_LABEL_DISTANCE = 22  # pixels
MAX_PLOTTED_COST = 5  # times the best plan's; a plan that costs more is drawn at the top edge
LISTED_PLANS = 8  # the rest are folded away


class Point(NamedTuple):
    x: float
    y: float
    plan: Plan


class Plot(NamedTuple):
    points: list[Point]
    labels: list[tuple[float, float, int]]
    front: list[tuple[float, float]]
    best_bar: tuple[float, float]  # the ends of the best plan's range of latencies
    limit: float | None
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    y_label: str
    better: str  # the corner where the best plans lie
    is_clipped: bool


def _ticks(largest: float) -> list[float]:
    """Return axis ticks in round steps, from 0 to past `largest`."""
    unit = 10 ** math.floor(math.log10(largest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if largest / (unit * factor) <= 8)
    return [step * count for count in range(int(largest / step) + 2)]


def _heights(plans: Sequence[Plan], question: Question) -> tuple[list[float], str]:
    """Return each plan's y value and the axis' label: what it costs, or without prices what it takes or gives."""
    if question.prices and question.request_rate:
        return [plan.cost_per_month or 0 for plan in plans], "cost a month"
    if question.prices:
        return [plan.cost_per_million_tokens or 0 for plan in plans], "cost of a million output tokens"
    if question.request_rate:
        return [plan.gpus for plan in plans], "GPUs"
    return [plan.tokens_per_s_per_gpu for plan in plans], "output tokens a second for each GPU"


def _labels(points: Sequence[Point]) -> list[tuple[float, float, int]]:
    """Label the plans on the frontier with their ranks, except where two labels would overlap."""
    labels: list[tuple[float, float, int]] = []
    for rank, point in enumerate(points, 1):
        overlaps = any(math.dist((point.x, point.y), (x, y)) <= MIN_LABEL_DISTANCE for x, y, _ in labels)
        if point.plan.frontier and not overlaps:
            labels.append((point.x, point.y, rank))
    return labels


def _plot(plans: Sequence[Plan], question: Question) -> Plot:
    heights, y_label = _heights(plans, question)
    is_cost = bool(question.prices or question.request_rate)
    best_range = plans[0].error.tpot.around(plans[0].limited_tpot_s)
    slowest_s = max(best_range[1], *(plan.limited_tpot_s for plan in plans))
    limit_s = question.limits.tpot_s if question.limits.tpot_s <= 2 * slowest_s else 0
    x_ticks = _ticks(max(slowest_s, limit_s, 1e-6) * 1e3)
    y_ticks = _ticks(min(max(heights), MAX_PLOTTED_COST * heights[0]))

    def x(seconds: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * seconds * 1e3 / x_ticks[-1], 1)

    def y(height: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * min(height / y_ticks[-1], 1), 1)

    points = [Point(x(plan.limited_tpot_s), y(height), plan) for plan, height in zip(plans, heights, strict=True)]
    return Plot(
        points=points,
        labels=_labels(points),
        front=sorted((point.x, point.y) for point in points if point.plan.frontier),
        best_bar=(x(best_range[0]), x(best_range[1])),
        limit=x(limit_s) if limit_s else None,
        x_ticks=[(x(tick / 1e3), f"{tick:g}") for tick in x_ticks],
        y_ticks=[(y(tick), f"{tick / 1e3:,g}k" if y_ticks[-1] > 1e4 and tick else f"{tick:,g}") for tick in y_ticks],
        y_label=y_label,
        better="lower left" if is_cost else "upper left",
        is_clipped=max(heights) > y_ticks[-1],
    )


def _question_rows(question: Question, model: str) -> dict[str, str]:
    kinds = ", ".join(question.hardware)
    rows = {
        "Model": f"{model}, served by {ENGINE_TITLES[question.engine]}",
        "Traffic": summary.traffic_text(question),
        "Limits": summary.limits_text(question),
        "GPUs": kinds,
    }
    if question.gpus:
        rows["GPUs"] += f"; {'at most ' if question.request_rate else ''}{question.gpus:,} of them"
    if question.prices:
        rows["Price of a GPU hour"] = ", ".join(f"{name} {price:g}" for name, price in question.prices.items())
    speculative = question.scenario.speculative
    if speculative:
        accepted = f"{question.scenario.acceptance:.0%}"
        rows["Speculation"] = f"{speculative.tokens} draft tokens by {speculative.method}, each accepted at {accepted}"
    return rows


def render(plans: Sequence[Plan], question: Question, notes: Sequence[str], title: str | None) -> str:
    """Return the page. `plans` are ranked."""
    shared_names = question.names.without_paths()
    for path, name in zip(question.names, shared_names, strict=True):
        notes = [note.replace(path, name) if path and name else note for note in notes]
    ranked = list(enumerate(plans, 1))
    ranks = {id(plan): rank for rank, plan in ranked}
    by_hardware = summary.best_by_hardware(plans)
    leading = summary.leading(plans, LISTED_PLANS)
    best = plans[0]
    return fill(
        "plans.html",
        colours=dict(zip(question.hardware, COLOURS, strict=False)),
        title=title or f"GPU plan for {shared_names.model}",
        question=question,
        question_rows=_question_rows(question, shared_names.model),
        engine=ENGINE_TITLES[question.engine],
        plans=plans,
        best=best,
        monthly_range=summary.monthly_range(best),
        risks=summary.risks_of(best),
        by_hardware=[(name, ranks.get(id(by_hardware.get(name))), by_hardware.get(name)) for name in question.hardware],
        plot=_plot(plans, question),
        first_rows=summary.table_rows(leading),
        all_rows=summary.table_rows(ranked),
        legend=summary.table_legend([plan for _, plan in leading]),
        full_legend=summary.table_legend(plans),
        notes=notes,
        coverage=f"{COVERAGE:.0%}",
        hours=HOURS_IN_MONTH,
        rough=show_rough,
        time=show_time,
        times=show_times,
    )
