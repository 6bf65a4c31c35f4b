"""Simulates ranks as threads of one process, for tests.

One thread runs at a time, because Dynamo is not thread-safe. It lets the next one run when it waits for a collective.
"""

import contextlib
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tensorcast._compat.fake_tensors import init_fake_devices
from tensorcast._compat.frames import outside_compiled_calls
from tensorcast.config.parallel import ParallelConfig
from tensorcast.distributed import groups
from tensorcast.distributed.communicator import Splits, Wait, members
from tensorcast.utils.errors import TensorcastError, require_count

T = TypeVar("T")


class _Contribution(NamedTuple):
    """What one rank passes to a collective."""

    tensor: Tensor
    splits: Splits


class SimulatedWorld:
    """The state that the simulated ranks share."""

    def __init__(self, size: int) -> None:
        self.running = size  # the ranks that have not returned yet
        self.turn = threading.Condition()  # held by the one thread that runs
        self.outside_compiled_calls = outside_compiled_calls()
        # The collectives that some ranks have started, by their group, their number in that group and their kind.
        self.started: defaultdict[tuple[range, int, str], dict[int, _Contribution]] = defaultdict(dict)
        self.sent: defaultdict[tuple[int, int], deque[Tensor]] = defaultdict(deque)  # by sender and receiver
        self.waiting: dict[int, Callable[[], bool]] = {}  # for each waiting rank, whether it can go on

    def is_deadlocked(self) -> bool:
        return len(self.waiting) == self.running and not any(is_ready() for is_ready in self.waiting.values())

    def wait_until(self, rank: int, is_ready: Callable[[], bool]) -> None:
        """Let the other ranks run until `is_ready()`, or until no rank can go on."""
        self.waiting[rank] = is_ready
        self.turn.notify_all()
        with self.outside_compiled_calls():
            self.turn.wait_for(lambda: is_ready() or self.is_deadlocked())
        del self.waiting[rank]


def _result(kind: str, contributions: list[_Contribution], index: int) -> Tensor:
    """Compute the result of a collective for the group's rank number `index`."""
    if kind == "all_to_all":
        return torch.cat([tensor.split(list(sent))[index] for tensor, (_, sent) in contributions])
    if kind == "broadcast":
        return contributions[contributions[0].splits[0][0]].tensor
    stacked = torch.stack([contribution.tensor for contribution in contributions])
    if kind == "all_gather":
        return stacked.flatten(0, 1)
    total = stacked.sum(0)
    return total if kind == "all_reduce" else total.tensor_split(len(contributions))[index]


@dataclass
class SimulatedCommunicator:
    """The `Communicator` of a rank that is a thread."""

    own_rank: int
    size: int
    world: SimulatedWorld
    collectives: Counter[range] = field(default_factory=Counter)  # how many this rank has started in each group

    def rank(self) -> int:
        return self.own_rank

    def world_size(self) -> int:
        return self.size

    def uses_nccl(self) -> bool:
        return False

    def join(self, config: ParallelConfig, device: torch.device) -> None:
        """Do nothing, because threads need no connection."""

    def group(self, size: int, stride: int, device: torch.device) -> "SimulatedGroup":
        return SimulatedGroup(self, members(size, stride, self.own_rank))

    def exchange_at_compile(self, config: ParallelConfig, text: str) -> str:
        """Return the rank's own text, because threads share one set of extensions."""
        return text


@dataclass
class SimulatedGroup:
    communicator: SimulatedCommunicator
    members: range

    def start(self, kind: str, out: Tensor, x: Tensor, overlap: bool = False, splits: Splits = ()) -> Wait:
        world = self.communicator.world
        rank = self.communicator.own_rank
        self.communicator.collectives[self.members] += 1
        key = self.members, self.communicator.collectives[self.members], kind
        arrived = world.started[key]
        arrived[rank] = _Contribution(x.clone(), splits)

        def all_arrived() -> bool:
            return len(arrived) == len(self.members)

        if all_arrived():
            del world.started[key]

        def wait() -> None:
            world.wait_until(rank, all_arrived)
            if not all_arrived():
                absent = ", ".join(str(member) for member in self.members if member not in arrived)
                raise TensorcastError(f"rank {rank} lost another rank: {absent} never came to its {kind}")
            result = _result(kind, [arrived[member] for member in self.members], self.members.index(rank))
            out.copy_(result.view(out.shape))

        return wait

    def transfer(self, kind: str, x: Tensor, peer: int) -> Wait:
        """A send waits until it is received, as it may on real ranks, so that a wrong order is a deadlock here too."""
        if kind == "broadcast":
            return self.start(kind, x, x, splits=[[peer]])
        world = self.communicator.world
        rank = self.communicator.own_rank
        other = self.members[peer]
        is_send = kind == "send"
        queue = world.sent[rank, other] if is_send else world.sent[other, rank]
        if is_send:
            queue.append(x.clone())

        def is_ready() -> bool:
            return bool(queue) != is_send

        def wait() -> None:
            world.wait_until(rank, is_ready)
            if not is_ready():
                raise TensorcastError(f"rank {rank} lost another rank: {other} never came to its {kind}")
            if not is_send:
                x.copy_(queue.popleft())

        return wait


def compile_as_rank(rank: int, world_size: int) -> contextlib.AbstractContextManager[None]:
    """Make this thread compile graphs for one rank. To run their collectives, call them inside `run_ranks`."""
    return groups.using(SimulatedCommunicator(rank, world_size, SimulatedWorld(world_size)))


def run_ranks(world_size: int, function: Callable[[int], T]) -> list[T]:
    """Call `function(rank)` as each rank of a sharded model, in this process and without gradients.

    Return the results in rank order, or raise the first error. Ranks that deadlock fail at once.
    """
    require_count("world_size", world_size)
    init_fake_devices()
    world = SimulatedWorld(world_size)
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    def run(rank: int) -> None:
        with groups.using(SimulatedCommunicator(rank, world_size, world)), world.turn, torch.no_grad():
            try:
                results[rank] = function(rank)
            except BaseException as error:
                errors.append(error)
            world.running -= 1
            world.turn.notify_all()

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(world_size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[rank] for rank in range(world_size)]
