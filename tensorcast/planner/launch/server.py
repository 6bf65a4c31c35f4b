"""What a launch command is written from, and the parts of commands that the engines share."""

import json
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tensorcast.config.hardware import Hardware
from tensorcast.config.parallel import ParallelConfig
from tensorcast.cost.model.memory import Memory
from tensorcast.hf import catalog
from tensorcast.hf.hub import CONFIG, at_revision, split_revision
from tensorcast.planner.precision import Precision, Quant, as_quant_config
from tensorcast.planner.steps import Scenario

Role = Literal["prefill", "decode"] | None  # None stands for a server that does both

FIRST_NODE = "FIRST_NODE"  # the user replaces these words
NODE_RANK = "NODE_RANK"
UNNAMED = "MODEL"
ROUTER_PORT = 8000
WORKER_PORTS = {"prefill": 8100, "decode": 8200}
MAX_HOST_GPUS = 16  # a profile with larger nodes describes an NVLink rack
RACK_HOST_GPUS = 4  # in each compute tray of such a rack


class Launch(NamedTuple):
    """One shell command of a plan."""

    command: str
    where: str = ""  # on which machines it runs, and how often


class ModelNames(NamedTuple):
    """The names under which a command finds the model and its draft model."""

    model: str
    draft: str | None = None

    def without_paths(self) -> "ModelNames":
        """Keep only the last part of each local path, for a report that goes to others."""
        return ModelNames(_last_part(self.model), self.draft and _last_part(self.draft))


class Server(NamedTuple):
    """One pool of equal replicas."""

    names: ModelNames
    scenario: Scenario
    gpu: Hardware
    parallel: ParallelConfig  # of one replica
    replicas: int
    role: Role
    quant: Quant
    precision: Precision
    checkpoint_scheme: str | None  # None if the model's own weights have 16 bits
    max_running: int  # the most requests that each data-parallel rank admits
    prefill_chunk: int
    memory: Memory
    memory_fraction: float
    max_length: int | None  # of a request, where the KV cache holds fewer tokens than the model allows
    cache_tokens: int | None = None  # where our engine needs them to divide its cache as the plan does

    @property
    def hosts(self) -> int:
        """Return the fewest equal machines that hold one replica."""
        ranks = self.parallel.replica_size
        fewest = -(-ranks // gpus_per_host(self.gpu))
        return next(count for count in range(fewest, ranks + 1) if ranks % count == 0)

    @property
    def decode_tokens(self) -> int:
        """Return the tokens in the largest decode step of a data-parallel rank."""
        speculative = self.scenario.speculative
        return self.max_running * (speculative.tokens + 1 if speculative else 1)

    @property
    def new_scheme(self) -> str | None:
        """Return the scheme that the plan asks for, unless the checkpoint has it already."""
        scheme = as_quant_config(self.quant).scheme
        return None if scheme == (self.checkpoint_scheme or "none") else scheme

    @property
    def quantizes_on_load(self) -> bool:
        """Tell whether the plan asks for FP8 from 16-bit weights, which some engines make as they load them."""
        return self.new_scheme == "fp8" and self.checkpoint_scheme is None and not self.precision.details

    @property
    def suits_deepep(self) -> bool:
        """Tell whether tokens travel between Hopper nodes to block-FP8 experts, which DeepEP was made for.

        The engines' defaults would gather every token on every rank.
        """
        layout = self.parallel
        dispatches = layout.data_parallel_size > 1 and layout.expert_parallel_size == layout.stage_size
        spans_nodes = layout.stage_size > self.gpu.gpus_per_node
        return dispatches and spans_nodes and self.precision.experts == "fp8_block" and self.gpu.capability == 90

    def checkpoint(self, can_quantize: bool) -> tuple[str, str | None]:
        """Return the checkpoint to serve and its revision. One that must be quantized first gets a word to replace."""
        is_changed = self.new_scheme is not None or bool(self.precision.details)
        if is_changed and not (can_quantize and self.quantizes_on_load):
            return f"{(self.precision.experts or self.precision.weights).upper()}_CHECKPOINT", None
        return split_revision(self.names.model)

    def where(self, machine: str = "") -> str:
        """Say how often a command runs, and on which machine of a replica."""
        kind = f"{self.role} worker" if self.role else "replica"
        if self.replicas > 1:
            workers = f"each of the {self.replicas} {kind}s"
        else:
            workers = f"the {kind}" if self.role or machine else ""
        return f"on {machine} of {workers}" if machine else workers and f"for {workers}"


def gpus_per_host(gpu: Hardware) -> int:
    return gpu.gpus_per_node if gpu.gpus_per_node <= MAX_HOST_GPUS else RACK_HOST_GPUS


def _last_part(name: str) -> str:
    return os.path.basename(name.rstrip(os.sep)) if os.path.isabs(name) else name


def name_for_command(model: object) -> str:
    """Return the Hub id or the absolute path under which a command finds the model."""
    if not isinstance(model, str | os.PathLike):
        return getattr(model, "name_or_path", "") or UNNAMED
    name = os.path.expanduser(model)
    if os.path.exists(name):
        path = os.path.abspath(name)
        return os.path.dirname(path) if os.path.basename(path) == CONFIG else path
    repository, revision = split_revision(name)
    return at_revision(catalog.hub_id(repository), revision)


def flags(*settings: tuple[str, object]) -> list[str]:
    """Return the words for pairs of a flag and its value. True gives the bare flag, and None or False nothing."""
    words = []
    for flag, value in settings:
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, json.dumps(value) if isinstance(value, dict) else str(value)]
    return words


def above_one(size: int) -> int | None:
    return size if size > 1 else None


def share(fraction: float) -> str:
    """Format a share of the memory. It is rounded down, so that it never asks for more than was planned."""
    return f"{max(int(fraction * 100 + 1e-9), 1) / 100:g}"


def worker_addresses(server: Server) -> list[str]:
    """Return the host and port of each worker in a pool. The user replaces the hosts' names."""
    assert server.role is not None
    port = WORKER_PORTS[server.role]
    return [f"{server.role.upper()}_HOST_{number}:{port}" for number in range(1, server.replicas + 1)]


def listening(server: Server) -> list[str]:
    """Return the flags with which the router can reach a pool's worker from another machine."""
    return ["--host", "0.0.0.0", "--port", str(WORKER_PORTS[server.role])] if server.role else []


def worker_urls(servers: Sequence[Server]) -> list[str]:
    """Return a router's flags for all workers, in the form that vLLM's and SGLang's routers share."""
    return [
        word for server in servers for at in worker_addresses(server) for word in (f"--{server.role}", f"http://{at}")
    ]
