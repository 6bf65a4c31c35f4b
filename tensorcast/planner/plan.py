"""One way to serve a model."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tensorcast.config.parallel import ParallelConfig
from tensorcast.planner.digits import counted, show_rough, show_time
from tensorcast.planner.launch.own import layout_flags
from tensorcast.planner.launch.server import Launch
from tensorcast.planner.precision import Quant, as_quant_config
from tensorcast.planner.serving_estimate import ServingEstimate


def layout_cells(parallel: ParallelConfig) -> dict[str, str]:
    """Return the sizes of one replica by their column. DP counts the groups whose attention runs on other tokens."""
    settings = [setting.split() for setting in " ".join(layout_flags(parallel)).split("--") if setting]
    return {
        "DP": str(parallel.replica_size // parallel.ranks_per_dp_rank),
        "TP": str(parallel.tensor_parallel_size),
        "EP": str(parallel.expert_parallel_size),
        "PP": str(parallel.pipeline_parallel_size),
        "other": ", ".join(" ".join(words) for words in settings if words[0] not in ("tp", "ep", "pp")),
    }


def _pool_text(replicas: int, noun: str, parallel: ParallelConfig, gpu: str) -> str:
    sizes = layout_cells(parallel)
    others = sizes.pop("other")
    layout = ", ".join(filter(None, [*(f"{name} {size}" for name, size in sizes.items()), others]))
    return f"{counted(replicas, noun)} of {parallel.replica_size} x {gpu} ({layout})"


@dataclass(frozen=True, kw_only=True)
class Plan(ServingEstimate):
    """A serving estimate, with the settings that give it. In split serving they are the decode pool's."""

    engine: str
    parallel: ParallelConfig
    quant: Quant  # with the dtype of the KV cache
    precision: str  # the formats that really run
    replicas: int
    gpus: int  # of all pools
    gpus_range: tuple[int, int | None]  # at the fast and the slow end of the error; None if no number would do
    request_rate: float  # as it was asked for, or else the most that these GPUs serve
    cost_per_million_tokens: float | None  # of output, at that rate
    cost_per_month: float | None
    percentile: float | None
    percentile_tpot_s: float | None
    percentile_ttft_s: float | None
    command: str
    launches: tuple[Launch, ...] = dataclasses.field(repr=False)  # the lines of `command`, with where each one runs
    launches_without_paths: tuple[Launch, ...] = dataclasses.field(repr=False)
    risks: tuple[str, ...] = dataclasses.field(repr=False)
    frontier: bool = False  # whether no other plan is both cheaper for each token and faster

    def to_dict(self) -> dict[str, Any]:
        """Return plain data. `parallel` and `quant_config` hold the arguments of ParallelConfig and QuantConfig."""
        config = as_quant_config(self.quant)
        data = super().to_dict() | {
            "parallel": dataclasses.asdict(self.parallel),
            "quant": config.scheme,
            "quant_config": dataclasses.asdict(config),
            "launches": [launch._asdict() for launch in self.launches],
        }
        del data["launches_without_paths"]
        return data

    @property
    def limited_tpot_s(self) -> float:
        """The time per output token that a limit applies to: at the percentile if there is one, and else the mean."""
        return self.tpot_s if self.percentile_tpot_s is None else self.percentile_tpot_s

    @property
    def limited_ttft_s(self) -> float:
        return self.ttft_s if self.percentile_ttft_s is None else self.percentile_ttft_s

    @property
    def served_tokens_per_s_per_gpu(self) -> float:
        """The throughput at `request_rate`. It is less than at the plan's batch, if the rate leaves GPUs idle."""
        return self.tokens_per_s_per_gpu * self.request_rate / self.requests_per_s

    @property
    def gpus_by_kind(self) -> dict[str, int]:
        kinds = {self.hardware.name: self.replicas * self.parallel.replica_size}
        if self.prefill:
            name = self.prefill.hardware.name
            kinds[name] = kinds.get(name, 0) + self.prefill.gpus
        return kinds

    def gpus_text(self) -> str:
        return " + ".join(f"{count:,} x {name}" for name, count in self.gpus_by_kind.items())

    def range_text(self) -> str:
        fewest, most = self.gpus_range
        if most is None:
            return f"{fewest:,} or more"
        return f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"

    def layout_text(self) -> str:
        if self.prefill is None:
            return _pool_text(self.replicas, "replica", self.parallel, self.hardware.name)
        prefill = _pool_text(self.prefill.workers, "prefill worker", self.prefill.parallel, self.prefill.hardware.name)
        return f"{prefill} and {_pool_text(self.replicas, 'decode worker', self.parallel, self.hardware.name)}"

    def rows(self) -> list[dict[str, str]]:
        """Return this plan's row of the table by column, and a second one for a prefill pool."""
        statistic = "" if self.percentile is None else f" p{self.percentile:g}"
        is_mixed = len(self.gpus_by_kind) > 1
        row = {
            "GPUs": self.gpus_text(),
            "range": self.range_text(),
            "pool": "" if self.prefill is None else f"decode {self.hardware.name if is_mixed else ''}".strip(),
            "replicas": str(self.replicas),
            **layout_cells(self.parallel),
            "precision": self.precision,
            "batch": str(self.batch),
            "tokens/s/GPU": show_rough(self.served_tokens_per_s_per_gpu),
            f"TPOT{statistic}": show_time(self.limited_tpot_s),
            f"TTFT{statistic}": show_time(self.limited_ttft_s),
            "error": f"±{self.error.median:.0%}{'*' if self.error.unmeasured else ''}",
        }
        if self.cost_per_million_tokens is not None and self.cost_per_month is not None:
            row["per 1M tokens"] = show_rough(self.cost_per_million_tokens)
            row["per month"] = show_rough(self.cost_per_month, digits=3)
        if self.prefill is None:
            return [row]
        pool = self.prefill
        name = f"prefill {pool.hardware.name if is_mixed else ''}".strip()
        cells = {"pool": name, "replicas": str(pool.workers), **layout_cells(pool.parallel), "batch": str(pool.batch)}
        return [row, dict.fromkeys(row, "") | cells]

    def __str__(self) -> str:
        statistic = "" if self.percentile is None else f" at p{self.percentile:g}"
        parts = [
            f"{self.gpus_text()} (likely {self.range_text()}) as {self.layout_text()}",
            f"{self.precision}; batch {self.batch}",
            f"TPOT {show_time(self.limited_tpot_s)} and TTFT {show_time(self.limited_ttft_s)}{statistic}",
            f"{show_rough(self.served_tokens_per_s_per_gpu)} tokens/s/GPU",
            f"error ±{self.error.median:.0%}{', never measured like this' if self.error.unmeasured else ''}",
        ]
        if self.cost_per_million_tokens is not None:
            parts.append(f"{show_rough(self.cost_per_million_tokens)} per 1M tokens")
        return "; ".join(parts)
