"""Plans, and their table, JSON and commands."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from tensorcast.cost.results import show_bytes, show_seconds
from tensorcast.options import QuantConfig
from tensorcast.parallel import ParallelConfig
from tensorcast.planning.batches import Limits
from tensorcast.planning.commands import layout_flags
from tensorcast.planning.serving import ServingEstimate

ROWS = 10


@dataclass(frozen=True, kw_only=True)
class Plan(ServingEstimate):
    """A serving estimate, with the settings that give it."""

    parallel: ParallelConfig
    quant: Any  # as the backend takes it, with the type of the KV cache
    gpus: int
    cost_per_million_tokens: float | None
    command: str
    frontier: bool = False  # whether no other plan has both more throughput and less time per output token

    @property
    def _precision(self) -> tuple[str | None, str | None]:
        """The scheme and the KV cache's type. None stands for the model's own."""
        if not isinstance(self.quant, QuantConfig):
            return self.quant, None
        return self.quant.scheme if type(self.quant.scheme) is str else None, self.quant.kv_cache

    def to_dict(self) -> dict[str, Any]:
        scheme, cache = self._precision
        return super().to_dict() | {"parallel": dataclasses.asdict(self.parallel), "quant": scheme, "kv_cache": cache}

    def _row(self) -> dict[str, str]:
        (scheme, cache), cost = self._precision, self.cost_per_million_tokens
        return {
            "GPUs": f"{self.gpus} x {self.hardware.name}",
            "layout": " ".join(layout_flags(self.parallel)).replace("--", "") or "tp 1",
            "precision": (scheme or "own") + f", {cache} cache" * bool(cache),
            "batch": str(self.batch),
            "tokens/s/GPU": f"{self.tokens_per_s_per_gpu:.0f}",
            "TPOT": show_seconds(self.tpot_s),
            "TTFT": show_seconds(self.ttft_s),
            "memory": show_bytes(self.memory.used),
            **({} if cost is None else {"per 1M tokens": f"{cost:.3g}"}),
            "bottleneck": self.bottleneck,
        }

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self._row().items())


class Plans(list[Plan]):
    """Best first: the best batch of each layout and precision, and the plans of the frontier."""

    def __init__(self, plans: Iterable[Plan] = (), limits: Limits | None = None, notes: Iterable[str] = ()) -> None:
        super().__init__(plans)
        self._limits, self.notes = limits or Limits(), list(notes)

    @property
    def frontier(self) -> list[Plan]:
        """The quickest first."""
        return sorted((plan for plan in self if plan.frontier), key=lambda plan: plan.tpot_s)

    def to_html(self, title: str = "tensorcast plan") -> str:
        """One page that needs no other file: the frontier's plot, and each plan with its command."""
        from tensorcast.planning.page import render

        return render(self, title)

    def __str__(self) -> str:
        rows = [{"": str(rank), **plan._row()} for rank, plan in enumerate(self[:ROWS], 1)]
        more = [f"and {len(self) - ROWS} more, which the JSON and the HTML report list"] * (len(self) > ROWS)
        commands = [f"{rank}: {plan.command}" for rank, plan in enumerate(self[:ROWS], 1)]
        table = tabulate(rows, "keys", disable_numparse=True)
        return "\n".join([table, *more, "", *commands, "", *self.notes])
