"""The memory of one rank: how it is added up over the steps of an estimate, and whether it fits."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from tensorcast.cost.formatting import show_bytes
from tensorcast.cost.model.events import StepCost
from tensorcast.cost.model.reserve import Reserve


@dataclass(frozen=True)
class Memory:
    """One rank's bytes. It `fits` if what is `used` and what is `reserved` are known to be within the capacity."""

    weights: int
    kv_cache: int
    activations: int
    capacity: int
    fits: bool
    reserve: Reserve

    @classmethod
    def on(
        cls, capacity: int, weights: int, kv_cache: int, activations: int, reserve: Reserve, counted: bool = True
    ) -> Self:
        """Decide whether the bytes fit in `capacity`. If not everything is `counted`, they are only lower bounds."""
        needed = weights + kv_cache + activations + reserve.total
        return cls(weights, kv_cache, activations, capacity, counted and needed <= capacity, reserve)

    @property
    def used(self) -> int:
        return self.weights + self.kv_cache + self.activations

    @property
    def reserved(self) -> int:
        return self.reserve.total

    @property
    def needed(self) -> int:
        return self.used + self.reserved

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"reserved": self.reserved}

    def _verdict(self, gpu: str) -> str:
        """Say whether it fits, with the bytes that it needs on that GPU."""
        if self.needed > self.capacity:
            verdict = "does not fit:"
        elif self.fits:
            verdict = "fits:"
        else:
            verdict = "may not fit: at least"
        return f"Memory  {verdict} {show_bytes(self.needed)} of {show_bytes(self.capacity)} on each {gpu}"

    def _parts(self) -> str:
        """List what takes the memory."""
        reserves = {
            "the CUDA runtime": self.reserve.runtime,
            "NCCL": self.reserve.nccl,
            "CUDA graphs": self.reserve.cuda_graphs,
            "cache padding": self.reserve.cache_padding,
            "the engine's headroom": self.reserve.headroom,
        }
        reserved = ", ".join(f"{show_bytes(size)} for {name}" for name, size in reserves.items() if size)
        return (
            f"weights {show_bytes(self.weights)}, KV cache {show_bytes(self.kv_cache)}, "
            f"activations {show_bytes(self.activations)}; reserved: {reserved}"
        )


@dataclass
class MemoryTally:
    """Adds up memory over the steps of an estimate. A tensor that several steps read counts once."""

    weights: dict[tuple[object, object], int] = field(default_factory=dict)  # by storage and transform
    caches: dict[tuple[object, object], int] = field(default_factory=dict)  # those that the graphs write in place
    parameters: dict[object, int] = field(default_factory=dict)  # all of the model's by storage, whether read or not
    read: set[object] = field(default_factory=set)  # the storage of every graph input
    other_weights: int = 0  # outside the model that ran, such as a vision encoder's
    returned_cache: int = 0
    activations: int = 0
    cache_padding: int = 0

    def add(self, step: StepCost) -> None:
        input_activations = 0
        for kind, storage, transform, size in step.inputs:
            self.read.add(storage)
            if kind == "weights":
                self.weights[storage, transform] = size
            elif kind == "kv_cache":
                self.caches[storage, transform] = size
            else:
                input_activations += size
        self.returned_cache = max(self.returned_cache, step.returned_cache)
        self.activations = max(self.activations, step.peak + input_activations)

    def only_inputs_of(self, steps: Sequence[StepCost]) -> "MemoryTally":
        """Return the tally of one stage of a pipeline, which has only the weights and caches that its steps read."""
        own = {(source.storage, source.transform) for step in steps for source in step.inputs}
        weights = {key: size for key, size in self.weights.items() if key in own}
        caches = {key: size for key, size in self.caches.items() if key in own}
        return dataclasses.replace(self, weights=weights, caches=caches)

    @property
    def unread_weights(self) -> int:
        """Return the bytes of the parameters that no graph reads, which the GPU holds all the same."""
        return sum(size for storage, size in self.parameters.items() if storage not in self.read)

    @property
    def weight_bytes(self) -> int:
        return sum(self.weights.values()) + self.unread_weights + self.other_weights

    @property
    def kv_cache_bytes(self) -> int:
        return sum(self.caches.values()) + self.returned_cache
