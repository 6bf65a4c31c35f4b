"""The ranked list of plans that `plan` returns."""

from collections.abc import Iterable

from tabulate import tabulate

from tensorcast.planner import summary
from tensorcast.planner.plan import Plan
from tensorcast.planner.question import Question

PRINTED_PLANS = 10


class Plans(list[Plan]):
    """The best plan of each layout and precision, and the plans on the Pareto frontier. The best comes first."""

    def __init__(self, plans: Iterable[Plan], question: Question, notes: Iterable[str] = ()) -> None:
        super().__init__(plans)
        self._question = question
        self.notes = list(notes)

    @property
    def frontier(self) -> list[Plan]:
        """Return the plans on the Pareto frontier, with the lowest latency first."""
        return sorted((plan for plan in self if plan.frontier), key=lambda plan: plan.limited_tpot_s)

    @property
    def best_by_hardware(self) -> dict[str, Plan]:
        """Return the best plan that uses only one kind of GPU, for each kind that has one."""
        return summary.best_by_hardware(self)

    def to_html(self, title: str | None = None) -> str:
        """Return a self-contained report. It names a local model by its folder alone."""
        from tensorcast.planner.page import render  # this imports jinja2

        return render(self, self._question, self.notes, title)

    def __str__(self) -> str:
        if not self:
            return "no plans"
        question = self._question
        printed = summary.leading(self, PRINTED_PLANS)
        heading = f"{question.names.model}: {summary.traffic_text(question)}"
        lines = [heading, "", *summary.recommendation_lines(self[0], question), ""]
        lines.append(tabulate(summary.table_rows(printed), "keys", disable_numparse=True))
        if len(self) > len(printed):
            lines.append(f"and {len(self) - len(printed)} more, which the JSON and the HTML report list")
        lines += [*summary.table_legend([plan for _, plan in printed]), ""]

        leaders = set(map(id, [self[0], *self.best_by_hardware.values()]))
        for rank, plan in printed:
            if len(plan.launches) == 1 or id(plan) in leaders:
                for command, where in plan.launches:
                    lines.append(f"{rank}: {command}  # {where}" if where else f"{rank}: {command}")
        return "\n".join([*lines, "", *self.notes])
