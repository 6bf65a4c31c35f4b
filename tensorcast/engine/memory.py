"""Finds how much memory the KV cache may take."""

import math
import os
from collections.abc import Sequence

import torch

from tensorcast.config.engine_defaults import GPU_MEMORY_UTILIZATION
from tensorcast.distributed.groups import gather_in_dp_rank
from tensorcast.engine.cache_sizes import total_bytes
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.model_runner import ModelRunner

DEFAULT_CPU_CACHE_BYTES = 2**32  # where the system does not tell its memory
SMALL_SHARE = 0.25  # a cache that takes less than this of the free memory needs no profile of a step


def _cpu_cache_bytes() -> int:
    """Return a quarter of the host's memory."""
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return DEFAULT_CPU_CACHE_BYTES
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


def _free_gpu_bytes(device: torch.device) -> int:
    ranks_per_gpu = math.ceil(int(os.environ.get("LOCAL_WORLD_SIZE", 1)) / torch.cuda.device_count())
    return int(torch.cuda.mem_get_info(device)[0] * GPU_MEMORY_UTILIZATION / ranks_per_gpu)


def free_bytes(runner: ModelRunner) -> int:
    """Return the memory that the KV cache and the steps have between them on this rank."""
    if runner.device.type == "cuda":
        return _free_gpu_bytes(runner.device)
    return _cpu_cache_bytes() // runner.parallel.world_size


def least_of_group(runner: ModelRunner, numbers: list[int]) -> list[int]:
    """Return the least of each number over the ranks of a DP rank, which must agree on the number of blocks."""
    return [min(values) for values in zip(*gather_in_dp_rank(numbers, runner.parallel), strict=True)]


def cache_budget(
    runner: ModelRunner, wanted: Sequence[int], largest: StepShape, reserved_bytes: int
) -> tuple[int, list[int]]:
    """Return the bytes that the KV cache may take besides its null blocks, and the bytes of a block of each group.

    On a GPU, it profiles the `largest` step. It leaves room for that step's working memory twice, for eager steps and
    for the pool of the CUDA graphs, and for `reserved_bytes`.
    """
    device = runner.device
    block_bytes = [-size for size in least_of_group(runner, [-size for size in runner.block_bytes()])]
    if device.type != "cuda":
        return free_bytes(runner) - sum(block_bytes), block_bytes

    reserved_bytes += runner.reserved_bytes()
    (budget,) = least_of_group(runner, [_free_gpu_bytes(device) - reserved_bytes])
    if total_bytes(wanted, block_bytes) > SMALL_SHARE * budget:
        runner.bind()
        torch.cuda.empty_cache()
        reserved_before = torch.cuda.memory_reserved(device)
        runner.run_dummy(largest)
        working_bytes = torch.cuda.memory_reserved(device) - reserved_before  # torch's allocator now keeps these
        (budget,) = least_of_group(runner, [_free_gpu_bytes(device) - working_bytes - reserved_bytes])
    return budget - sum(block_bytes), block_bytes
