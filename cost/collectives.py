"""The algorithms that a collective can take over nodes and links. Sizes may be numbers or sympy expressions."""

import math
from collections.abc import Callable
from typing import Any

from tensorcast.cost.hardware import Hardware
from tensorcast.cost.kernels import sent_bytes

Phase = Callable[[str, Any, float, float], Any]  # the time of a kind of collective, from wire bytes, ranks and link


def at_full_rate(kind: str, wire: Any, ranks: float, link: float) -> Any:
    return wire / link


def algorithms(kind: str, whole: Any, ranks: int, stride: int, gpu: Hardware, phase: Phase) -> dict[str, Any]:
    """Each one's time, for a tensor of `whole` bytes and ranks that lie `stride` apart."""
    inside, between = gpu.link_in_node, gpu.link_between_nodes or gpu.link_in_node

    def ring(kind: str, size: Any, count: int, link: float) -> Any:
        return phase(kind, sent_bytes(kind, size, count), count, link)

    if ranks * stride <= gpu.gpus_per_node:
        return {"ring": ring(kind, whole, ranks, inside)}
    near = min(max(gpu.gpus_per_node // stride, 1), ranks)
    if kind == "all_to_all":
        return {"direct": phase(kind, whole * (ranks - near) / ranks, ranks, between)}
    found = {"ring": ring(kind, whole, ranks, between)}
    if kind == "all_reduce":
        found["tree"] = phase(kind, 2 * whole, 1 + math.log2(ranks), between)
    if near > 1:
        local = ("reduce_scatter", "all_gather") if kind == "all_reduce" else (kind,)
        across = ring(kind, whole / near, math.ceil(ranks / near), between)
        found["hierarchical"] = across + sum(ring(step, whole, near, inside) for step in local)
    return found
