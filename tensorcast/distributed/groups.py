"""Gives the rest of tensorcast this rank's number, device and groups, through the current `Communicator`."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

import torch

from tensorcast.config.parallel import ParallelConfig
from tensorcast.distributed.communicator import Communicator, Group
from tensorcast.distributed.process_groups import TorchCommunicator
from tensorcast.utils.code_hash import hash_code
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.extensions import describe_difference, user_extensions

_DEFAULT = TorchCommunicator()
_communicator: ContextVar[Communicator] = ContextVar("communicator", default=_DEFAULT)


@contextlib.contextmanager
def using(communicator: Communicator) -> Iterator[None]:
    """Use another communicator in this thread."""
    token = _communicator.set(communicator)
    try:
        yield
    finally:
        _communicator.reset(token)


def rank() -> int:
    return _communicator.get().rank()


def world_size() -> int:
    return _communicator.get().world_size()


def uses_nccl() -> bool:
    return _communicator.get().uses_nccl()


def group(size: int, stride: int, device: torch.device) -> Group:
    """Return this rank's group of `size` ranks that lie `stride` apart."""
    communicator = _communicator.get()
    if communicator.world_size() % (size * stride):
        raise TensorcastError(f"{world_size()} ranks do not form groups of {size} that lie {stride} apart")
    return communicator.group(size, stride, device)


def gather_numbers(numbers: list[int], size: int, stride: int = 1) -> list[list[int]]:
    """All-gather a list of integers over `size` ranks. It runs on the hosts, and waits for no GPU."""
    own = torch.tensor([numbers], dtype=torch.int64, device="cpu")
    everyone = own.new_empty((size, len(numbers)))
    wait = group(size, stride, own.device).start("all_gather", everyone, own)
    wait()
    return everyone.tolist()


def gather_in_dp_rank(numbers: list[int], config: ParallelConfig) -> list[list[int]]:
    """All-gather integers over the ranks that pass the same inputs: one TP group in each stage of a pipeline."""
    everyone = [numbers]
    for size, stride in _dp_rank_groups(config):
        flat = gather_numbers([number for own in everyone for number in own], size, stride)
        everyone = [row[start : start + len(numbers)] for row in flat for start in range(0, len(row), len(numbers))]
    return everyone


def _dp_rank_groups(config: ParallelConfig) -> list[tuple[int, int]]:
    """Return the size and stride of the TP group and of the pipeline group, where they have several ranks."""
    shapes = (config.tensor_parallel_size, 1), (config.pipeline_parallel_size, config.stage_size)
    return [(size, stride) for size, stride in shapes if size > 1]


def leads_dp_rank(config: ParallelConfig) -> bool:
    """Tell whether this is the first of the ranks that pass the same inputs."""
    return rank() % config.tensor_parallel_size == 0 and config.stage_of(rank()) == 0


def broadcast_bytes(message: bytes, size: int, stride: int = 1, source: int = 0) -> bytes:
    """Return the message of the group's rank number `source`. The others pass an empty one."""
    (length,) = gather_numbers([len(message)], size, stride)[source]
    if not length:
        return b""
    data = torch.frombuffer(bytearray(message or length), dtype=torch.uint8)
    wait = group(size, stride, data.device).transfer("broadcast", data, source)
    wait()
    return data.numpy().tobytes()


def broadcast_in_dp_rank(message: bytes, config: ParallelConfig) -> bytes:
    """Return the message of the first of the ranks that pass the same inputs. The others pass an empty one."""
    for size, stride in _dp_rank_groups(config):
        message = broadcast_bytes(message, size, stride)
    return message


def own_device() -> torch.device:
    """Select and return this rank's GPU, or return the CPU. Ranks share GPUs where there are too few."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def check_world(config: ParallelConfig) -> None:
    """Raise an error unless there are as many ranks as the layout needs."""
    wanted = config.world_size
    found = world_size()
    if found != wanted:
        processes = "process" if wanted == 1 else "processes"
        verb = "is" if found == 1 else "are"
        raise TensorcastError(
            f"the ParallelConfig needs {wanted} {processes} and there {verb} {found}; start them with "
            f"torchrun --nproc-per-node {wanted}, use a world_size of {found}, or use target='cost'"
        )


def _describe_pass(function: Callable[..., object]) -> str:
    """Describe one of a backend's own passes by its name and code. Its state may differ by rank."""
    function = getattr(function, "function", function)  # a `Pass` wraps one
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"pass {name!r} (hash {hash_code(code).digest[:12]})"


def _check_extensions(config: ParallelConfig, passes: Sequence[Callable[..., object]]) -> None:
    """Raise an error if another rank compiles with other extensions, which could give it a different graph."""
    own = [registration.first_description() for registration in user_extensions()]
    own += [_describe_pass(function) for function in passes]
    first = _communicator.get().exchange_at_compile(config, json.dumps([rank(), own]))
    other_rank, theirs = json.loads(first)
    if theirs != own:
        raise TensorcastError(
            f"ranks {rank()} and {other_rank} have different extensions: {describe_difference(own, theirs)}. Register "
            "the same ones on every rank, with the same closures and globals"
        )


def join(config: ParallelConfig, values: Iterable[object], passes: Sequence[Callable[..., object]] = ()) -> None:
    """Prepare this rank to run a sharded graph. Call it for each graph that is compiled.

    It starts the process group if the application has not, and checks that the ranks have the same extensions.
    `values` are the graph's inputs, which give the device, and `passes` are the backend's own.
    """
    check_world(config)
    gpus = (value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda)
    _communicator.get().join(config, next(gpus, torch.device("cpu")))
    _check_extensions(config, passes)
