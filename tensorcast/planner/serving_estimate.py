"""The result of `estimate_serving`."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tensorcast.config.hardware import Hardware
from tensorcast.cost.formatting import show_seconds
from tensorcast.cost.model.memory import Memory


@dataclass(frozen=True, kw_only=True)
class ServingEstimate:
    """The mean latency and throughput of one tensor-parallel group. Throughput counts output tokens."""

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

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as data that JSON can hold."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"memory": self.memory.to_dict(), "hardware": self.hardware.name}

    def __str__(self) -> str:
        lines = [
            f"{self.memory._verdict(self.hardware.name)}, which holds a batch of {self.max_batch}",
            f"        {self.memory._parts()}",
            f"Time    {show_seconds(self.ttft_s)} to the first token, and {show_seconds(self.tpot_s)} for each other",
            f"Rate    {self.tokens_per_s_per_gpu:.0f} tokens a second for each GPU",
            f"Limit   {self.bottleneck}",
        ]
        return "\n".join([*lines, *self.notes])
