"""Ranks as processes, which communicate through torch.distributed over NCCL or gloo."""

import atexit
import contextlib
import datetime
import logging
import os
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from tensorcast._compat.collectives import single_tensor_collective
from tensorcast.config.parallel import ParallelConfig
from tensorcast.distributed.communicator import Splits, Wait, members
from tensorcast.distributed.launch import STORE
from tensorcast.utils.errors import TensorcastError, first_line

CPU = torch.device("cpu")
NO_GPU = -1

logger = logging.getLogger(__name__)
# NCCL cannot shut down while a CUDA graph holds its collectives, so these are reset at exit.
captured_graphs: "weakref.WeakSet[torch.cuda.CUDAGraph]" = weakref.WeakSet()


def _initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def _rank() -> int:
    return dist.get_rank() if _initialized() else int(os.environ.get("RANK", 0))


@contextlib.contextmanager
def _reporting_lost_ranks(timeout_s: float) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TensorcastError(
            f"rank {_rank()} lost another rank, which ended or did not answer within timeout_s={timeout_s:g}: "
            f"{first_line(error)[-200:]}"
        ) from error


@dataclass
class TorchGroup:
    handle: "dist.ProcessGroup"
    on_host: bool  # gloo supports only some collectives on GPU tensors, so with gloo they all go through the host
    timeout_s: float

    def start(self, kind: str, out: Tensor, x: Tensor, overlap: bool = False, splits: Splits = ()) -> Wait:
        result = out.cpu() if self.on_host else out
        operands: tuple[object, ...] = (result,)
        if x is not out:
            operands = (result, x.cpu() if self.on_host else x, *splits)
        with _reporting_lost_ranks(self.timeout_s):
            work = single_tensor_collective(kind)(*operands, group=self.handle, async_op=overlap)

        def wait() -> None:
            with _reporting_lost_ranks(self.timeout_s):
                if work is not None:
                    work.wait()
            if result is not out:
                out.copy_(result)

        return wait

    def transfer(self, kind: str, x: Tensor, peer: int) -> Wait:
        data = x.cpu() if self.on_host else x
        rank = dist.get_global_rank(self.handle, peer)
        with _reporting_lost_ranks(self.timeout_s):
            if kind == "broadcast":
                work = dist.broadcast(data, rank, group=self.handle, async_op=True)
            else:
                work = (dist.isend if kind == "send" else dist.irecv)(data, rank, group=self.handle)

        def wait() -> None:
            with _reporting_lost_ranks(self.timeout_s):
                work.wait()
            if data is not x and kind != "send":
                x.copy_(data)

        return wait


@dataclass
class _World:
    """What tensorcast has created inside torch's default process group."""

    gpu_backend: str
    timeout_s: float = ParallelConfig.timeout_s
    groups: dict[tuple[int, int, str], TorchGroup] = field(default_factory=dict)  # by size, stride and backend
    joined: set[tuple[ParallelConfig, str]] = field(default_factory=set)  # layouts, each with its device type
    compiles: Counter[ParallelConfig] = field(default_factory=Counter)


# The application may destroy the default process group and create another, which then starts afresh.
_worlds: "weakref.WeakKeyDictionary[dist.ProcessGroup, _World]" = weakref.WeakKeyDictionary()


def _default_group() -> "dist.ProcessGroup":
    if not _initialized() or dist.group.WORLD is None:
        raise TensorcastError("a collective needs a process group; run under torchrun with a ParallelConfig")
    return dist.group.WORLD


def _world() -> _World:
    default = _default_group()
    if default not in _worlds:
        _worlds[default] = _World("gloo" if dist.get_backend() == "gloo" else "nccl")
    return _worlds[default]


def _rendezvous_store(world_size: int) -> "dist.Store | None":
    """Return the store at which the ranks meet, or None if torchrun's environment variables name it."""
    if STORE in os.environ:
        return dist.FileStore(os.environ[STORE], world_size)
    if world_size == 1:
        return dist.HashStore()
    if "MASTER_ADDR" not in os.environ:
        raise TensorcastError("MASTER_ADDR does not say where the ranks meet; start them with torchrun")
    return None


def _gpu_id(device: torch.device) -> int:
    """Return a number that identifies the physical GPU and fits an int64."""
    if device.type != "cuda":
        return NO_GPU
    return uuid.UUID(str(torch.cuda.get_device_properties(device).uuid)).int >> 65


def _shut_down() -> None:
    for graph in list(captured_graphs):
        graph.reset()
    if _initialized():
        dist.destroy_process_group()


def abort_nccl() -> None:
    """Abort this rank's NCCL communicators, which releases GPU kernels that wait for a lost rank.

    An abort may block until the CUDA graphs that use the communicator are gone, so each gets its own thread.
    """
    if not _initialized():
        return
    for group in list(_world().groups.values()):
        if not group.on_host:
            threading.Thread(target=group.handle.abort, name="tensorcast-abort", daemon=True).start()


class TorchCommunicator:
    """The `Communicator` of a rank that is a process. Its state belongs to torch's default process group."""

    def rank(self) -> int:
        return _rank()

    def world_size(self) -> int:
        return dist.get_world_size() if _initialized() else int(os.environ.get("WORLD_SIZE", 1))

    def uses_nccl(self) -> bool:
        return _initialized() and _world().gpu_backend == "nccl"

    def group(self, size: int, stride: int, device: torch.device, renew: bool = False) -> TorchGroup:
        """Return a group, and create it on first use, or with `renew` if the timeout has changed.

        Creating a group is itself a collective, so every rank must first ask for it at the same point.
        """
        world = _world()
        backend = world.gpu_backend if device.type == "cuda" else "gloo"
        key = size, stride if size > 1 else 1, backend
        if key not in world.groups or (renew and world.groups[key].timeout_s != world.timeout_s):
            all_groups = dict.fromkeys(members(size, stride, rank) for rank in range(self.world_size()))
            timeout = datetime.timedelta(seconds=world.timeout_s)
            with _reporting_lost_ranks(world.timeout_s):
                handle, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in all_groups], timeout, backend)
            world.groups[key] = TorchGroup(handle, backend == "gloo", world.timeout_s)
        return world.groups[key]

    def join(self, config: ParallelConfig, device: torch.device) -> None:
        """Create the groups at a layout's first graph only, because one rank may compile a later graph alone."""
        if not _initialized():
            self._init_process_group(config, device)
        world = _world()
        if (config, device.type) in world.joined:
            return
        world.timeout_s = config.timeout_s
        wanted = [(size, stride, device) for size, stride in config.group_shapes]
        for_hosts = [(size, 1) for size in (config.tensor_parallel_size, config.stage_size, config.replica_size)]
        for_hosts.append((config.pipeline_parallel_size, config.stage_size))
        wanted += [(size, stride, CPU) for size, stride in for_hosts]
        for size, stride, place in wanted:
            if size > 1:
                self.group(size, stride, place, renew=True)
        world.joined.add((config, device.type))

    def exchange_at_compile(self, config: ParallelConfig, text: str) -> str:
        """All ranks compile a layout's first graph. Only the ranks of one DP rank compile the same later ones."""
        world = _world()
        number = world.compiles[config]
        world.compiles[config] += 1
        if number and config.ranks_per_dp_rank == 1:
            return text
        peers = config.dp_rank_of(self.rank()) if number else "all"
        key = f"tensorcast/{config}/{number}/{peers}"
        try:
            return _default_group().get_group_store().compare_set(key, "", text).decode()
        except dist.DistError as error:  # the store's host was a rank of another replica, which has finished
            logger.warning("cannot compare extensions with the other ranks: %s", first_line(error))
            return text

    def _init_process_group(self, config: ParallelConfig, device: torch.device) -> None:
        """Start with gloo, and use NCCL for GPU tensors if every rank has a GPU of its own, as NCCL requires."""
        store = _rendezvous_store(config.world_size)
        timeout = datetime.timedelta(seconds=config.timeout_s)
        with _reporting_lost_ranks(config.timeout_s):
            dist.init_process_group("gloo", timeout=timeout, world_size=config.world_size, rank=_rank(), store=store)
        atexit.register(_shut_down)
        world = _world()
        world.timeout_s = config.timeout_s
        own_gpu = torch.tensor([_gpu_id(device)], dtype=torch.int64, device=CPU)
        gpus = own_gpu.new_empty(config.world_size)
        self.group(config.world_size, 1, CPU).start("all_gather", gpus, own_gpu)()
        if len(set(gpus.tolist()) - {NO_GPU}) == config.world_size and dist.is_nccl_available():
            world.gpu_backend = "nccl"
        logger.info("rank %d of %d has joined, using %s", _rank(), config.world_size, world.gpu_backend)
