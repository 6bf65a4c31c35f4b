"""Describes how a model is sharded over ranks. Nothing here imports torch.

A TP group is `tensor_parallel_size` consecutive ranks that split the attention heads and see the same tokens. Each TP
group is one DP rank, with its own tokens and KV cache. Other parts of the model may have groups of other sizes.

A pipeline repeats that layout for each of its stages, on consecutive blocks of `stage_size` ranks. The ranks at the
same place in each block form a pipeline group, and their TP groups together are one DP rank.
"""

import functools
import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tensorcast.utils.errors import TensorcastError, require_choice, require_count, require_positive

MAX_WORLD = 2**16
MAX_TIMEOUT_S = 10**6
# The sizes that default to `tensor_parallel_size`.
PARTS = ("o_proj_tensor_parallel_size", "mlp_tensor_parallel_size", "lmhead_tensor_parallel_size")
FLAGS = {
    "--world-size": "world_size",
    "--tp": "tensor_parallel_size",
    "--pp": "pipeline_parallel_size",
    "--o-proj-tp": "o_proj_tensor_parallel_size",
    "--mlp-tp": "mlp_tensor_parallel_size",
    "--lmhead-tp": "lmhead_tensor_parallel_size",
    "--ep": "expert_parallel_size",
    "--expert-tp": "expert_tensor_parallel_size",
}
_DERIVED: Any = None  # the default of a size that `__post_init__` derives from the others


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """The number of consecutive ranks that each part of a model is split over. docs/sharding.md has the fields."""

    world_size: int = _DERIVED
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    o_proj_tensor_parallel_size: int = _DERIVED
    mlp_tensor_parallel_size: int = _DERIVED
    lmhead_tensor_parallel_size: int = _DERIVED
    expert_parallel_size: int = 1
    expert_tensor_parallel_size: int = _DERIVED
    embedding_parallel: str | None = None
    sequence_parallel: bool = False
    fp8_dispatch: bool = False
    timeout_s: float = 600.0

    def __post_init__(self) -> None:
        self._check_size("tensor_parallel_size")
        self._check_size("pipeline_parallel_size")
        for name in PARTS:
            self._check_size(name, default=self.tensor_parallel_size)
        self._check_size("expert_parallel_size")
        common_factor = math.gcd(self.mlp_tensor_parallel_size, self.expert_parallel_size)
        self._check_size("expert_tensor_parallel_size", default=self.mlp_tensor_parallel_size // common_factor)
        self._check_size("world_size", default=self.replica_size)
        sizes = self._sizes | {"pipeline_parallel_size": self.pipeline_parallel_size}
        for name, size in sizes.items():
            if self.world_size % size:
                raise TensorcastError(
                    f"{name} {size} does not divide world_size {self.world_size}; "
                    f"sizes that do: {', '.join(map(str, divisors(self.world_size)))}"
                )
        if self.world_size % self.replica_size:
            raise TensorcastError(
                f"pipeline_parallel_size {self.pipeline_parallel_size} with {self.stage_size} ranks in each stage "
                f"needs a world_size of {self.replica_size} or a multiple of it, not {self.world_size}"
            )
        if self.embedding_parallel is not None:
            require_choice("embedding_parallel", self.embedding_parallel, ("col", "row"))
        self._check_switch("sequence_parallel", needs="tensor_parallel_size")
        self._check_switch("fp8_dispatch", needs="expert_parallel_size")
        require_positive("timeout_s, in seconds,", self.timeout_s, MAX_TIMEOUT_S)

    def _check_size(self, name: str, default: int | None = None) -> None:
        """Check a size, after setting it to `default` if it is None."""
        if getattr(self, name) is None:
            object.__setattr__(self, name, default)
        require_count(name, getattr(self, name), most=MAX_WORLD)

    def _check_switch(self, name: str, needs: str) -> None:
        value = getattr(self, name)
        if not isinstance(value, bool):
            raise TensorcastError(f"{name} must be True or False, not {value!r}")
        if value and getattr(self, needs) == 1 and self.world_size > 1:
            raise TensorcastError(f"{name} needs {needs} above 1")

    @property
    def _sizes(self) -> dict[str, int]:
        """Return every group size that must divide the world size, by its name in errors."""
        names = "tensor_parallel_size", *PARTS, "expert_parallel_size", "expert_tensor_parallel_size"
        sizes = {name: getattr(self, name) for name in names}
        all_experts = self.expert_parallel_size * self.expert_tensor_parallel_size
        sizes["expert_parallel_size x expert_tensor_parallel_size"] = all_experts
        return sizes

    @functools.cached_property
    def stage_size(self) -> int:
        """Return the number of ranks that hold one stage of a pipeline, or without a pipeline the whole model."""
        return math.lcm(*self._sizes.values())

    @property
    def replica_size(self) -> int:
        """Return the number of ranks that hold one copy of the model. Replicas exchange nothing with each other."""
        return self.stage_size * self.pipeline_parallel_size

    @property
    def ranks_per_dp_rank(self) -> int:
        """Return the number of ranks that pass the same inputs: one TP group in each stage."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def data_parallel_size(self) -> int:
        """Return the number of DP ranks, each of which has its own tokens."""
        return self.world_size // self.ranks_per_dp_rank

    def stage_of(self, rank: int) -> int:
        """Return the pipeline stage that a rank runs."""
        return rank // self.stage_size % self.pipeline_parallel_size

    def dp_rank_of(self, rank: int) -> int:
        """Return the DP rank that a rank belongs to. Ranks with the same number must pass the same inputs."""
        return (rank // self.replica_size * self.stage_size + rank % self.stage_size) // self.tensor_parallel_size

    def stage_layers(self, num_layers: int, tied: Collection[int] = ()) -> list[range]:
        """Divide a model's layers among the stages. Those in `tied` stay with the layer before them.

        Layers that are left over go to the stages before the last, which also has the output head.
        """
        stages = self.pipeline_parallel_size
        starts = [layer for layer in range(1, num_layers) if layer not in tied]
        if len(starts) < stages - 1:
            sharing = f", of which those that share a KV cache must stay together, in {len(starts) + 1} groups"
            raise TensorcastError(
                f"pipeline_parallel_size {stages} needs as many layers, and this model has {num_layers}"
                f"{sharing if tied else ''}; sizes up to {len(starts) + 1} work"
            )
        bounds = [0]
        for remaining in range(stages, 1, -1):
            # A stage takes a layer more only once all the later ones, except the last, need one too.
            wanted = bounds[-1] + (num_layers - bounds[-1] + 1) // remaining
            later = [start for start in starts if start > bounds[-1]]
            bounds.append(min((abs(start - wanted), start) for start in later[: len(later) - remaining + 2])[1])
        return list(itertools.starmap(range, itertools.pairwise([*bounds, num_layers])))

    @property
    def has_several_dp_ranks(self) -> bool:
        """Tell whether there is more than one DP rank, so that one may be left without tokens."""
        return self.data_parallel_size > 1

    @property
    def dp_ranks_share_layers(self) -> bool:
        """Tell whether some layer runs on the tokens of several DP ranks, which must then step together."""
        return self.stage_size > self.tensor_parallel_size

    @property
    def group_shapes(self) -> list[tuple[int, int]]:
        """Return the size and stride of every process group that a graph of this layout can use."""
        tp_size = self.tensor_parallel_size
        shapes = {(tp_size, 1), (self.expert_parallel_size, self.expert_tensor_parallel_size)}
        shapes.add((self.pipeline_parallel_size, self.stage_size))
        for size in 1, self.expert_tensor_parallel_size, *(getattr(self, name) for name in PARTS):
            span = math.lcm(tp_size, size)
            shapes.add((size, 1))  # for the part's all-reduce
            shapes.add((span // tp_size, tp_size))  # to gather tokens on the way into the part
            shapes.add((span // size, size))  # to gather them on the way back
        return sorted(shapes)
