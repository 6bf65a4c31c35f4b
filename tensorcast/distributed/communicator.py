"""The interface through which a rank talks to the others.

`process_groups.py` implements it with torch.distributed, and `testing/simulated_ranks.py` with threads.

A group is `size` ranks that lie `stride` apart, inside a block of size x stride consecutive ranks. With 8 ranks, size 2
and stride 2 give the groups (0, 2), (1, 3), (4, 6) and (5, 7).
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from tensorcast.config.parallel import ParallelConfig

Wait = Callable[[], object]  # blocks until the result of a collective is ready
Splits = Sequence[Sequence[int]]  # for an all-to-all: the sizes received from each rank, and those sent to each


class Group(Protocol):
    """The ranks that take part in a collective."""

    def start(self, kind: str, out: Tensor, x: Tensor, overlap: bool = False, splits: Splits = ()) -> Wait:
        """Start an "all_reduce", "all_gather", "reduce_scatter" or "all_to_all" of `x` into `out`.

        The tensors are contiguous, and are joined or split along their first axis. An all-reduce works in place, so
        its `out` is `x`. With `overlap`, other work may run before the returned function is called.
        """

    def transfer(self, kind: str, x: Tensor, peer: int) -> Wait:
        """Start a "send" of a contiguous tensor to the group's rank number `peer`.

        A "receive" or a "broadcast" from that rank overwrites the tensor.
        """


class Communicator(Protocol):
    """One rank's connection to all the others."""

    def rank(self) -> int: ...

    def world_size(self) -> int: ...

    def uses_nccl(self) -> bool:
        """Tell whether collectives on GPU tensors go through NCCL, so that a CUDA graph can capture them."""

    def join(self, config: ParallelConfig, device: torch.device) -> None:
        """Connect to the other ranks, and create every group that a graph of this layout can use."""

    def group(self, size: int, stride: int, device: torch.device) -> Group:
        """Return this rank's group for tensors on `device`."""

    def exchange_at_compile(self, config: ParallelConfig, text: str) -> str:
        """Publish a text about the graph being compiled, and return the one that was published first for it.

        It waits for no other rank.
        """


def members(size: int, stride: int, rank: int) -> range:
    """Return the ranks of the group that `rank` belongs to."""
    first = rank - rank % (size * stride) + rank % stride
    return range(first, first + size * stride, stride)
