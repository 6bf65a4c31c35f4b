"""Decides how many blocks the KV cache gets."""

import bisect
import math
import os
from collections.abc import Sequence

import torch

from tensorcast.config.engine_defaults import GPU_MEMORY_UTILIZATION
from tensorcast.distributed.groups import gather_numbers
from tensorcast.engine.kv_cache import KVCacheLayout
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.engine.scheduler import StepLimits

DEFAULT_CPU_CACHE_BYTES = 2**32  # where the system does not tell its memory
SMALL_SHARE = 0.25  # a cache that takes less than this of the free memory needs no profile of a step
STATE_SHARE = 0.5  # of an engine's cache, what the state slots may take if the keys and values want the rest
REQUESTS_PER_SNAPSHOT = 8  # in a closed list of requests, whose snapshots serve shared prefixes and preemptions


def total_bytes(num_blocks: Sequence[int], block_bytes: Sequence[int]) -> int:
    return sum(count * size for count, size in zip(num_blocks, block_bytes, strict=True))


def blocks_to_run_at_once(
    layout: KVCacheLayout, lengths: Sequence[int], limits: StepLimits, cache_tokens: int | None
) -> list[int]:
    """Return the blocks of each group with which the longest of these requests run together, within `cache_tokens`."""
    longest = sorted(lengths)[-limits.max_num_reqs :]
    num_blocks = []
    for spec in layout.specs:
        if spec.recurrent:
            num_blocks.append(len(longest) + math.ceil(len(longest) / REQUESTS_PER_SNAPSHOT))
            continue
        count = sum(spec.max_num_blocks(length, limits.prefill_chunk, layout.block_size) + 1 for length in longest)
        num_blocks.append(count if cache_tokens is None else min(count, math.ceil(cache_tokens / layout.block_size)))
    return num_blocks


def divide_memory(wanted: Sequence[int], needed: Sequence[int], block_bytes: Sequence[int], budget: int) -> list[int]:
    """Return the number of blocks of each KV cache group, within a budget of bytes.

    Each group first gets the blocks `needed` by its longest request, and then an equal share of the rest of `wanted`.
    """
    needed = list(map(min, needed, wanted))
    needed_bytes = total_bytes(needed, block_bytes)
    wanted_bytes = total_bytes(wanted, block_bytes)
    if wanted_bytes <= budget:
        return list(wanted)
    if needed_bytes >= budget:
        return [count * max(budget, 0) // max(needed_bytes, 1) for count in needed]
    return [
        least + (most - least) * (budget - needed_bytes) // (wanted_bytes - needed_bytes)
        for least, most in zip(needed, wanted, strict=True)
    ]


def fill_memory(wanted: Sequence[int], block_bytes: Sequence[int], budget: int) -> list[int]:
    """Divide a budget for requests of unknown lengths. All groups get as many blocks, but none more than it wants."""

    def up_to(level: int) -> list[int]:
        return [min(count, level) for count in wanted]

    levels = range(max(wanted) + 1)
    return up_to(max(bisect.bisect(levels, budget, key=lambda level: total_bytes(up_to(level), block_bytes)) - 1, 0))


def fill_memory_with_states(wanted: Sequence[int], block_bytes: Sequence[int], budget: int) -> list[int]:
    """Do as `fill_memory` where the last group holds state slots. One may be as large as hundreds of blocks."""
    *kv_wanted, slots_wanted = wanted
    *kv_bytes, slot_bytes = block_bytes
    state_budget = max(int(STATE_SHARE * budget), budget - total_bytes(kv_wanted, kv_bytes), min(slot_bytes, budget), 0)
    num_slots = min(slots_wanted, state_budget // slot_bytes)
    kv_blocks = fill_memory(kv_wanted, kv_bytes, budget - num_slots * slot_bytes) if kv_wanted else []
    return [*kv_blocks, num_slots]


def _cpu_cache_bytes() -> int:
    """Return a quarter of the host's memory."""
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return DEFAULT_CPU_CACHE_BYTES
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


def _free_gpu_bytes(device: torch.device) -> int:
    ranks_per_gpu = math.ceil(int(os.environ.get("LOCAL_WORLD_SIZE", 1)) / torch.cuda.device_count())
    return int(torch.cuda.mem_get_info(device)[0] * GPU_MEMORY_UTILIZATION / ranks_per_gpu)


def _least_of_group(runner: ModelRunner, numbers: list[int]) -> list[int]:
    """Return the least of each number over the ranks of a TP group, which must agree on the number of blocks."""
    size = runner.parallel.tensor_parallel_size
    return numbers if size == 1 else [min(values) for values in zip(*gather_numbers(numbers, size), strict=True)]


def cache_budget(
    runner: ModelRunner, wanted: Sequence[int], largest: StepShape, reserved_bytes: int
) -> tuple[int, list[int]]:
    """Return the bytes that the KV cache may take besides its null blocks, and the bytes of a block of each group.

    On a GPU, it profiles the `largest` step. It leaves room for that step's working memory twice, for eager steps and
    for the pool of the CUDA graphs, and for `reserved_bytes`.
    """
    device = runner.device
    block_bytes = [-size for size in _least_of_group(runner, [-size for size in runner.layout.block_bytes()])]
    if device.type != "cuda":
        return _cpu_cache_bytes() // runner.parallel.world_size - sum(block_bytes), block_bytes

    (budget,) = _least_of_group(runner, [_free_gpu_bytes(device) - reserved_bytes])
    if total_bytes(wanted, block_bytes) > SMALL_SHARE * budget:
        runner.bind()
        torch.cuda.empty_cache()
        reserved_before = torch.cuda.memory_reserved(device)
        runner.run_dummy(largest)
        working_bytes = torch.cuda.memory_reserved(device) - reserved_before  # torch's allocator now keeps these
        (budget,) = _least_of_group(runner, [_free_gpu_bytes(device) - working_bytes - reserved_bytes])
    return budget - sum(block_bytes), block_bytes
