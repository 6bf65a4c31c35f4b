"""Lists the parallel layouts that a search tries.

They depend only on the model and the GPUs, so a search under other latency limits reuses the cached traces.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tensorcast.config.hardware import Hardware
from tensorcast.config.parallel import PARTS, ParallelConfig, divisors
from tensorcast.cost.model.reserve import runtime_bytes

MAX_EXPERT_RANKS = 256
MAX_SPREAD = 16  # times the fewest GPUs that hold the weights; beyond it, a wider layout frees next to no memory
USUAL_TP = 8  # even in an NVLink rack, wider tensor parallelism is tried only where the weights need it
FAST_LINK = 100e9  # bytes a second; PCIe is below it


def _layout(attention: int, o_proj: int, mlp_and_head: int, expert_ranks: int = 1) -> ParallelConfig:
    """Build a layout from the tensor-parallel size of each part, and the expert-parallel size."""
    sizes: dict[str, Any] = dict(zip(PARTS, (o_proj, mlp_and_head, mlp_and_head), strict=True))
    if expert_ranks > 1:
        sizes |= {"expert_parallel_size": expert_ranks, "expert_tensor_parallel_size": 1}
    return ParallelConfig(tensor_parallel_size=attention, **sizes)


def _group_sizes(gpus: int, gpu: Hardware) -> list[int]:
    """Return the sizes that divide the GPUs, and that lie in one node or fill whole nodes."""
    node = gpu.gpus_per_node
    return [size for size in divisors(gpus) if size <= node or size % node == 0 or size == gpus]


def _fitting_sizes(gpus: int, gpu: Hardware, weight_bytes: int) -> list[int]:
    """Return the sizes at which a rank's share of the weights fits, or else the largest size."""
    room = gpu.memory - runtime_bytes(gpu)
    return [size for size in _group_sizes(gpus, gpu) if weight_bytes / size <= room] or [gpus]


def _attention_sizes(gpus: int, gpu: Hardware) -> list[int]:
    return [size for size in _group_sizes(gpus, gpu) if size <= min(gpu.gpus_per_node, USUAL_TP)]


def usual_layouts(gpus: int, gpu: Hardware, weight_bytes: int, has_experts: bool) -> Iterator[ParallelConfig]:
    """Yield plain tensor parallelism, then data-parallel attention for a dense model or expert parallelism."""
    fitting = _fitting_sizes(gpus, gpu, weight_bytes)
    attention_sizes = _attention_sizes(gpus, gpu)
    widest = max(attention_sizes[-1], fitting[0])
    for size in fitting:
        if size <= max(widest, 2 * fitting[0]):
            yield _layout(size, size, size)
    if has_experts:
        for expert_ranks in fitting:
            if 1 < expert_ranks <= min(MAX_SPREAD * fitting[0], MAX_EXPERT_RANKS):
                yield from _expert_layouts(expert_ranks, attention_sizes, is_wide=expert_ranks > widest)
    else:
        for size in attention_sizes:
            if size < widest and widest % size == 0:
                yield _layout(size, size, widest)


def _expert_layouts(expert_ranks: int, attention_sizes: list[int], is_wide: bool) -> Iterator[ParallelConfig]:
    """Yield each size of attention's groups. Wide expert parallelism gets only unsplit attention."""
    sizes = [size for size in attention_sizes if expert_ranks % size == 0]
    for size in sizes[:1] if is_wide else sizes:
        yield _layout(size, size, size, expert_ranks)
    yield _layout(1, sizes[-1], sizes[-1], expert_ranks)


def pipeline_layouts(
    gpus: int, gpu: Hardware, weight_bytes: int, has_experts: bool, is_possible: Callable[[ParallelConfig], bool]
) -> Iterator[ParallelConfig]:
    """Yield pipelines over the two smallest numbers of GPUs that hold the weights.

    A stage is as wide as it can be in one node. Without NVLink, stages of one GPU are tried too.
    """
    for ranks in _fitting_sizes(gpus, gpu, weight_bytes)[:2]:
        widths = [size for size in _attention_sizes(gpus, gpu) if size < ranks and ranks % size == 0]
        narrowest = widths[:1] if gpu.link_in_node < FAST_LINK else []
        for width in (*widths[-1:], *narrowest):
            stages = [_layout(width, width, width, ep) for ep in ((1, width) if has_experts else (1,))]
            pipelines = [
                dataclasses.replace(x, world_size=ranks, pipeline_parallel_size=ranks // width) for x in stages
            ]
            yield from itertools.islice(filter(is_possible, pipelines), 1)


def all_layouts(gpus: int, has_experts: bool) -> Iterator[ParallelConfig]:
    """Yield every combination of tensor-parallel and expert-parallel sizes that divide the GPUs."""
    sizes = divisors(gpus)
    expert_sizes = sizes if has_experts else [1]
    for attention, expert_ranks in itertools.product(sizes, expert_sizes):
        for part_sizes in itertools.product(sizes, repeat=len(PARTS)):
            parts: dict[str, Any] = dict(zip(PARTS, part_sizes, strict=True))
            yield ParallelConfig(tensor_parallel_size=attention, expert_parallel_size=expert_ranks, **parts)
