"""The sizes of one step of a language model."""

from typing import NamedTuple

from tensorcast.cost.hardware import Hardware
from tensorcast.cost.kernels import OURS


class StepSizes(NamedTuple):
    batch: int
    tokens: int
    context: int

    def named(self) -> dict[str, int]:
        """As a sheet calls them."""
        return self._asdict() | {"capacity": self.context + self.tokens}

    def traced(self) -> dict[str, int]:
        """The sizes to capture at. Dynamo takes a size of 1 for a constant, and a full cache for a special case."""
        return {"batch": max(self.batch, 2), "tokens": self.tokens, "capacity": self.tokens + max(self.context, 2)}

    def past(self, limit: int | None) -> list[str]:
        if not limit or (length := self.context + self.tokens) <= limit:
            return []
        return [f"The config allows {limit} positions, and this step has {length}."]


def workspace(gpu: Hardware, engine: str) -> int:
    """Bytes that count among a step's activations whatever its sizes."""
    return int(gpu.workspace or 0) if engine == OURS else 0
