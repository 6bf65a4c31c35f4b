"""The result of `estimate_serving`."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tensorcast.config.hardware import Hardware
from tensorcast.config.options import QuantConfig
from tensorcast.config.parallel import ParallelConfig
from tensorcast.cost.formatting import show_seconds
from tensorcast.cost.model.memory import Memory
from tensorcast.planner.expected_error import ExpectedError


@dataclass(frozen=True, kw_only=True)
class PrefillPool:
    """The prefill side of a split deployment."""

    parallel: ParallelConfig
    quant: QuantConfig | None
    workers: int
    gpus: int  # of all workers
    batch: int  # the prompts in one step of a data-parallel rank
    prefill_chunk: int
    memory: Memory  # of one rank
    utilization: float  # the share of its time that the pool is busy
    transfer_s: float  # to send one prompt's KV cache to the decode pool
    hardware: Hardware = dataclasses.field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return _fields_of(self) | {
            "parallel": dataclasses.asdict(self.parallel),
            "quant": self.quant and dataclasses.asdict(self.quant),
        }

    def __str__(self) -> str:
        return (
            f"Prefill {self.workers} x {self.gpus // self.workers} {self.hardware.name}, {self.utilization:.0%} busy, "
            f"and {show_seconds(self.transfer_s)} to send a prompt's KV cache"
        )


@dataclass(frozen=True, kw_only=True)
class ServingEstimate:
    """The mean latency and throughput of a deployment. Throughput counts output tokens, and the GPUs of all pools."""

    ttft_s: float
    tpot_s: float
    tokens_per_s_per_gpu: float
    requests_per_s_per_gpu: float
    batch: int
    max_batch: int  # the largest batch that fits in memory
    prefill_chunk: int  # as given, or else the engine's default at this load
    memory: Memory  # of one rank
    bottleneck: str  # what takes most of the time per output token
    complete: bool
    hardware: Hardware = dataclasses.field(repr=False)
    notes: tuple[str, ...] = dataclasses.field(repr=False)
    error: ExpectedError = dataclasses.field(repr=False)
    requests_per_s: float  # of the whole deployment
    total_gpus: int
    workers: int = 1  # that decode
    kv_cache: str | None = None  # the dtype of the KV cache, if it is quantized
    prefill: PrefillPool | None = None

    @property
    def tpot_range_s(self) -> tuple[float, float]:
        return self.error.tpot.around(self.tpot_s)

    @property
    def ttft_range_s(self) -> tuple[float, float]:
        return self.error.ttft.around(self.ttft_s)

    @property
    def tokens_per_s_per_gpu_range(self) -> tuple[float, float]:
        return self.error.throughput.around(self.tokens_per_s_per_gpu)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as data that JSON can hold."""
        ranges = {name: getattr(self, name) for name in ("tpot_range_s", "ttft_range_s", "tokens_per_s_per_gpu_range")}
        nested = {"error": self.error.to_dict(), "prefill": self.prefill and self.prefill.to_dict()}
        return _fields_of(self) | nested | ranges

    def __str__(self) -> str:
        lines = [
            f"{self.memory._verdict(self.hardware.name)}, which holds a batch of {self.max_batch}",
            f"        {self.memory._parts()}",
            *([str(self.prefill)] if self.prefill else []),
            f"TTFT    {_with_range(self.ttft_s, self.ttft_range_s, 'ms', 1e3)} to the first token",
            f"TPOT    {_with_range(self.tpot_s, self.tpot_range_s, 'ms', 1e3)} for each other",
            f"Rate    {_with_range(self.tokens_per_s_per_gpu, self.tokens_per_s_per_gpu_range, 'tokens')} a second for "
            "each GPU",
            f"Limit   {self.bottleneck}",
            f"Error   {self.error}",
        ]
        return "\n".join([*lines, *self.notes])


def _fields_of(result: ServingEstimate | PrefillPool) -> dict[str, Any]:
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return fields | {"memory": result.memory.to_dict(), "hardware": result.hardware.name}


def _two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.10g}"


def _with_range(value: float, bounds: tuple[float, float], unit: str, scale: float = 1) -> str:
    low, high = (_two_digits(bound * scale) for bound in bounds)
    return f"{_two_digits(value * scale)} {unit} ({low} to {high})"
