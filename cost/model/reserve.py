"""The memory that a GPU needs besides a step's tensors. docs/estimates.md says where each figure comes from."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from tensorcast.config.hardware import Hardware

MIB = 2**20
# Measured by benchmarks/memory.py on an H100 and rounded up: the driver, the CUDA context with its loaded kernels and
# instantiated graphs, and the free space in the allocator's partly used segments.
RUNTIME = (480 + 768 + 640) * MIB
NCCL_LIBRARY = 176 * MIB  # measured: what the first communicator takes beyond the later ones
NCCL_COMMUNICATOR = 390 * MIB  # measured with one rank
# Buffers for peers cannot be measured on one GPU. These are from reports to NCCL's maintainers.
NCCL_RINGS = 688 * MIB  # for each communicator
NCCL_PEER = 448 * MIB  # for each peer in the node that an all-to-all reaches
MAX_NCCL_PEERS = 7  # assumed: in a larger NVLink domain, more peers share as many channels
NVLINK_4 = 450e9  # the link that NCCL_PEER was reported for; NCCL opens fewer channels on a slower one
# The limits of lowering/cuda_graphs.py, which imports torch. A test keeps them equal.
MAX_CUDA_GRAPH_OUTPUTS = 2**29  # for one graph; or a fiftieth of its inputs, if that is more
MAX_HELD_OUTPUTS = 2**31  # for all graphs together, besides the latest
SERVING_CUDA_GRAPHS = 24  # CUDA graphs, each with a full batch of logits, for a server whose own rule is not modeled


@dataclass(frozen=True)
class Reserve:
    """The bytes that each GPU must keep free, by purpose."""

    runtime: int = 0
    nccl: int = 0
    cuda_graphs: int = 0
    cache_padding: int = 0  # allocated for the cache, beyond what its tokens need
    headroom: int = 0  # what the engine leaves free when it sizes its cache

    @property
    def total(self) -> int:
        return self.runtime + self.nccl + self.cuda_graphs + self.cache_padding + self.headroom


class Collective(NamedTuple):
    """One kind of collective, among `ranks` that lie `stride` apart."""

    kind: str
    ranks: int
    stride: int


class CudaGraphMemory(NamedTuple):
    """The bytes of one captured CUDA graph."""

    activations: int  # at their peak
    outputs: int


def runtime_bytes(gpu: Hardware) -> int:
    """Return the memory that the CUDA runtime takes: the profile's own figure, or else the H100's."""
    return int(gpu.runtime_memory or RUNTIME)


def nccl_bytes(collectives: Collection[Collective], gpu: Hardware) -> int:
    """Return what NCCL holds on one rank. Each distinct group of ranks has a communicator of its own."""
    groups = {(collective.ranks, collective.stride) for collective in collectives}
    if not groups:
        return 0
    peers = 0
    for kind, ranks, stride in collectives:
        if kind == "all_to_all":
            peers += min(gpu.ranks_in_node(ranks, stride) - 1, MAX_NCCL_PEERS)
    per_peer = int(NCCL_PEER * min(gpu.link_in_node / NVLINK_4, 1))
    return NCCL_LIBRARY + len(groups) * (NCCL_COMMUNICATOR + NCCL_RINGS) + peers * per_peer


def fits_cuda_graph(output_bytes: int, input_bytes: int) -> bool:
    """Tell whether a call's outputs may be small enough to be copied out of a CUDA graph at each replay."""
    return output_bytes <= max(MAX_CUDA_GRAPH_OUTPUTS, input_bytes / 50)


def graph_bytes(cuda_graphs: Collection[CudaGraphMemory]) -> int:
    """Return the size of the pool that CUDA graphs share: the largest one's activations, and each one's outputs."""
    if not cuda_graphs:
        return 0
    outputs = [graph.outputs for graph in cuda_graphs]
    held_outputs = min(sum(outputs), MAX_HELD_OUTPUTS + max(outputs))
    return max(graph.activations for graph in cuda_graphs) + held_outputs
