"""The sentences and table rows about a list of plans, which the terminal and the report share."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from tensorcast.config.engine_defaults import MAX_BATCH
from tensorcast.cost.model.kernels import OURS
from tensorcast.planner.digits import show_limit, show_rough, show_time, show_times
from tensorcast.planner.launch import ENGINE_TITLES
from tensorcast.planner.launch.own import layout_flags
from tensorcast.planner.plan import Plan
from tensorcast.planner.question import Question

PLACEHOLDERS = {
    "FIRST_NODE": "the address of a replica's first node",
    "NODE_RANK": "a node's number in its replica, from 0",
    "THIS_HOST": "the address of the machine that the command runs on",
    "HOSTFILE": "an MPI host file with the replica's nodes",
    "PREFILL_HOST_1": "the first prefill worker's address (and so on for the others)",
    "DRAFT_MODEL": "the draft model",
}


def best_by_hardware(plans: Iterable[Plan]) -> dict[str, Plan]:
    best: dict[str, Plan] = {}
    for plan in plans:
        if len(plan.gpus_by_kind) == 1:
            best.setdefault(plan.hardware.name, plan)
    return best


def best_by_mode(plans: Iterable[Plan]) -> dict[bool, Plan]:
    """Return the best plan with one pool under False, and the best with two under True."""
    best: dict[bool, Plan] = {}
    for plan in plans:
        best.setdefault(plan.prefill is not None, plan)
    return best


def _layout_key(plan: Plan) -> Hashable:
    """Return what plans have in common if they differ only in their load."""
    prefill = plan.prefill and (plan.prefill.hardware.name, *layout_flags(plan.prefill.parallel))
    return plan.hardware.name, plan.precision, tuple(layout_flags(plan.parallel)), prefill


def leading(plans: Sequence[Plan], count: int) -> list[tuple[int, Plan]]:
    """Return with their ranks the best plans of the first `count` layouts, and the best of each GPU and mode."""
    firsts: dict[Hashable, Plan] = {}
    for plan in plans:
        firsts.setdefault(_layout_key(plan), plan)
    always = [*best_by_hardware(plans).values(), *best_by_mode(plans).values()]
    wanted = set(map(id, [*list(firsts.values())[:count], *always]))
    return [(rank, plan) for rank, plan in enumerate(plans, 1) if id(plan) in wanted]


def table_rows(ranked: Iterable[tuple[int, Plan]]) -> list[dict[str, str]]:
    """Return the rows of some plans with their ranks, without the columns that none of them fills."""
    rows = []
    for rank, plan in ranked:
        rows += [{"": "" if index else str(rank), **row} for index, row in enumerate(plan.rows())]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    return [{name: row[name] for name in columns} for row in rows]


def table_legend(plans: Sequence[Plan]) -> list[str]:
    lines = [
        "The range is the GPUs needed at the fast and the slow end of the estimate. The error is the median on TPOT."
    ]
    causes = dict.fromkeys(cause for plan in plans for cause in plan.error.unmeasured)
    return [*lines, f"* A wider error is assumed. {' '.join(causes)}"] if causes else lines


def traffic_text(question: Question) -> str:
    scenario = question.scenario
    rate = f"{question.request_rate:,.10g} requests a second, each with " if question.request_rate else ""
    cached = f" ({scenario.cached_len:,} of them cached)" if scenario.cached_len else ""
    return f"{rate}{scenario.input_len:,} tokens in{cached} and {scenario.output_len:,} out"


def limits_text(question: Question) -> str:
    limits = {"per output token": question.limits.tpot_s, "to the first token": question.limits.ttft_s}
    given = [f"{show_limit(seconds)} {name}" for name, seconds in limits.items() if seconds < math.inf]
    if not given:
        return "none"
    statistic = "on average" if question.percentile is None else f"for {question.percentile:g}% of requests"
    return f"{' and '.join(given)} {statistic}, with a margin of {question.margin * 100:g}%"


def monthly_range(plan: Plan) -> str | None:
    """Return the monthly bill at both ends of the range of GPU counts, or None if they are equal."""
    fewest, most = plan.gpus_range
    if plan.cost_per_month is None or fewest == most:
        return None
    for_one_gpu = plan.cost_per_month / plan.gpus
    low = show_rough(fewest * for_one_gpu)
    return f"{low} to {show_rough(most * for_one_gpu)}" if most else f"{low} or more"


def risks_of(plan: Plan) -> list[str]:
    if plan.gpus_range[1] is not None:
        return list(plan.risks)
    return [*plan.risks, "At the slow end of its range, this layout misses a limit with any number of GPUs."]


def recommendation_lines(best: Plan, question: Question) -> list[str]:
    tpot_s, ttft_s = best.limited_tpot_s, best.limited_ttft_s
    tpot = f"{show_time(tpot_s)} ({show_times(best.error.tpot.around(tpot_s))})"
    ttft = f"{show_time(ttft_s)} ({show_times(best.error.ttft.around(ttft_s))})"
    tokens = show_rough(best.request_rate * question.scenario.output_len)
    lines = [
        f"Best    {best.gpus_text()} with {ENGINE_TITLES[best.engine]}; this traffic likely takes {best.range_text()}",
        f"Layout  {best.layout_text()}, in {best.precision}",
        f"Speed   {question.statistic} TPOT {tpot}, {question.statistic} TTFT {ttft}",
        f"Limits  {limits_text(question)}",
        f"Load    {show_rough(best.request_rate)} requests and {tokens} output tokens a second; "
        f"{best.memory.needed / best.memory.capacity:.0%} of the memory; bottleneck: {best.bottleneck}",
    ]
    if best.cost_per_month is not None and best.cost_per_million_tokens is not None:
        bounds = monthly_range(best)
        month = show_rough(best.cost_per_month, digits=3) + (f" ({bounds})" if bounds else "")
        lines.append(f"Cost    {month} a month, and {show_rough(best.cost_per_million_tokens)} for 1M output tokens")
    return lines + [f"Risk    {risk}" for risk in risks_of(best)]


def _unit_cost(plan: Plan) -> float:
    """Return what a request a second costs, in money or else in GPUs."""
    return (plan.cost_per_month or plan.gpus) / plan.request_rate


def _split_notes(plans: Sequence[Plan], question: Question) -> Iterator[str]:
    """Say whether split serving pays."""
    best = best_by_mode(plans)
    if question.engine == OURS:
        yield "tensorcast's engine has no split serving, so only single pools were tried; name another engine for it."
    elif True not in best:
        yield "No plan with separate prefill and decode pools meets the limits on these GPUs."
    elif False not in best:
        yield "Only separate prefill and decode pools meet the limits."
    else:
        ratio = _unit_cost(best[True]) / _unit_cost(best[False])
        verdict = ", which is within the error" if abs(ratio - 1) < best[True].error.median else ""
        change = (
            f"{abs(ratio - 1):.0%} {'less' if ratio < 1 else 'more'} than" if round(ratio, 2) != 1 else "as much as"
        )
        yield f"For each token, the best split plan costs {change} the best plan with one pool{verdict}."


def _rival_notes(plans: Sequence[Plan]) -> Iterator[str]:
    """Name the other kinds of GPU whose best plan costs so nearly the same that the estimate cannot tell them apart."""
    best = plans[0]
    for name, rival in best_by_hardware(plans).items():
        if name not in best.gpus_by_kind and _unit_cost(rival) / _unit_cost(best) - 1 < best.error.median:
            yield f"The best plan on the {name} is within the error of the first, so either may be cheaper in practice."


def search_notes(
    plans: Sequence[Plan], question: Question, errors: Iterable[str], binding_limit: Callable[[str], str]
) -> list[str]:
    """Return the notes on a whole search.

    `errors` are those of the layouts that it left out, and `binding_limit` says why a kind of GPU has no plan.
    """
    best = plans[0]
    notes = list(_split_notes(plans, question)) if question.disaggregate else []
    found = {name for plan in plans for name in plan.gpus_by_kind}
    without_plan = [name for name in question.hardware if name not in best_by_hardware(plans)]
    notes += [f"No plan on the {name} alone meets the limits: {binding_limit(name)}." for name in without_plan]
    if question.prices:
        notes += _rival_notes(plans)
    elif len(found) > 1:
        notes.append("Without prices, every kind of GPU is taken to cost the same.")
    if question.percentile is not None:
        notes.append("Percentiles come from a simulation of equal requests with Poisson arrivals, dealt round robin.")
    if question.engine != OURS and (best.replicas > 1 or best.prefill):
        notes.append("Servers that share a machine each need their own GPUs (CUDA_VISIBLE_DEVICES) and ports.")
    commands = " ".join(plan.command for plan in plans)
    replaced = [f"{word} by {meaning}" for word, meaning in PLACEHOLDERS.items() if word in commands]
    if replaced:
        notes.append(f"In the commands, replace {'; '.join(replaced)}.")
    notes += [note for note in best.notes if note not in best.risks]
    notes += [f"A layout was not tried: {error}." for error in dict.fromkeys(errors)]
    if question.engine == OURS and question.scenario.max_batch is None and best.batch == MAX_BATCH:
        notes.append(f"The engine runs {MAX_BATCH} requests at once by default; give max_batch to try more.")
    return notes
