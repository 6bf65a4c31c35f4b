"""Collectives over this rank's tensor-parallel group: a run of `group_size` consecutive ranks."""

import atexit
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tensorcast.errors import TensorcastError
from tensorcast.ops.library import define, like_first

_groups: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def process_group(size: int) -> Any:
    """Every rank must make its first call for a size at the same point, because that call creates the groups."""
    if size == dist.get_world_size():
        return None
    known = _groups.setdefault(dist.group.WORLD, {})
    if size not in known:
        known[size] = dist.new_subgroups(size)[0]
    return known[size]


def rank_in_group(size: int) -> int:
    return (dist.get_rank() if dist.is_available() and dist.is_initialized() else int(os.environ.get("RANK", 0))) % size


def join_group(world_size: int, inputs: Sequence[Any]) -> None:
    """Check that this process is one of `world_size`. Under torchrun, start the process group if no one has."""
    started = dist.is_available() and dist.is_initialized()
    found = dist.get_world_size() if started else int(os.environ.get("WORLD_SIZE", 1))
    if found != world_size:
        raise TensorcastError(
            f"the ParallelConfig needs {world_size} processes and there {'is' if found == 1 else 'are'} {found}; start "
            f"them with torchrun --nproc-per-node {world_size}, use a world_size of {found}, or use target='cost'"
        )
    if not started:
        dist.init_process_group("nccl" if any(getattr(x, "is_cuda", False) for x in inputs) else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


@define(like_first)
def all_reduce(x: Tensor, group_size: int) -> Tensor:
    """The sum over the group."""
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=process_group(group_size))
    return total


def _like_gathered(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return x.new_empty((*x.shape[:dim], sum(sizes), *x.shape[dim + 1 :]))


@define(_like_gathered)
def all_gather(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """The ranks' tensors joined along `dim`, where rank r brings `sizes[r]`. Padding never leaves this op."""
    padded = x.new_zeros((*x.shape[:dim], max(sizes), *x.shape[dim + 1 :]))
    padded.narrow(dim, 0, x.shape[dim]).copy_(x)
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group=process_group(len(sizes)))
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim).contiguous()


COLLECTIVES = all_reduce, all_gather
