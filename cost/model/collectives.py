"""The ring, tree and hierarchical algorithms for a collective. Sizes may be numbers or sympy expressions."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from tensorcast.config.hardware import Hardware

if TYPE_CHECKING:
    import sympy

Quantity: TypeAlias = "float | sympy.Expr"
# Times one phase, from the kind of collective, the bytes that a rank sends, the number of ranks and the link's rate.
PhaseTimer = Callable[[str, Quantity, float, float], Quantity]


def sent_bytes(kind: str, tensor_bytes: Quantity, ranks: float) -> Quantity:
    """Return the bytes that one rank sends: all but its own part of the tensor, and twice that in an all-reduce."""
    if kind == "send":  # from one pipeline stage to the next
        return tensor_bytes
    rounds = 2 if kind == "all_reduce" else 1
    return rounds * tensor_bytes * (ranks - 1) / ranks


def at_full_rate(kind: str, sent: Quantity, ranks: float, link: float) -> Quantity:
    """Time a phase at the datasheet rate of its link, as the roofline does."""
    return sent / link


def algorithms(
    kind: str, tensor_bytes: Quantity, ranks: int, stride: int, gpu: Hardware, time_phase: PhaseTimer
) -> dict[str, Quantity]:
    """Return the time of each algorithm that can run a collective among ranks that lie `stride` apart."""
    local_ranks = gpu.ranks_in_node(ranks, stride)
    local_link = gpu.link_among(local_ranks)

    def ring(kind: str, size: Quantity, count: int, link: float) -> Quantity:
        return time_phase(kind, sent_bytes(kind, size, count), count, link)

    if ranks * stride <= gpu.gpus_per_node:
        return {"ring": ring(kind, tensor_bytes, ranks, local_link)}

    if kind == "all_to_all":
        remote_ranks = ranks - local_ranks
        link = gpu.network
        if remote_ranks:
            # The chunks for this node leave the GPU at the same time, which on PCIe is through the same slot.
            link = min(link, gpu.link_in_node * remote_ranks / (ranks - 1))
        return {"direct": time_phase(kind, tensor_bytes * remote_ranks / ranks, ranks, link)}

    times = {"ring": ring(kind, tensor_bytes, ranks, gpu.network)}
    if kind == "all_reduce":
        times["tree"] = time_phase(kind, 2 * tensor_bytes, 1 + math.log2(ranks), gpu.network)
    if local_ranks > 1:
        # A node's data leaves through the network adapters of its ranks, so the node with the fewest is the slowest.
        fewest_ranks = ranks % local_ranks or local_ranks
        between_nodes = ring(kind, tensor_bytes / fewest_ranks, math.ceil(ranks / local_ranks), gpu.network)
        local_phases = ("reduce_scatter", "all_gather") if kind == "all_reduce" else (kind,)
        within_node = sum(ring(phase, tensor_bytes, local_ranks, local_link) for phase in local_phases)
        times["hierarchical"] = between_nodes + within_node
    return times
