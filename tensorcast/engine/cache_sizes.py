"""Divides the KV cache's memory among its groups. The planner follows the same rules, so they need no torch."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorcast.engine.kv_cache_spec import KVCacheSpec
from tensorcast.engine.scheduler import StepLimits

STATE_SHARE = 0.5  # of an engine's cache, what the state slots may take if the keys and values want the rest
REQUESTS_PER_SNAPSHOT = 8  # in a closed list of requests, whose snapshots serve shared prefixes and preemptions
MIN_SNAPSHOTS = 32  # of recurrent states, for which the prefix cache wants room beside a full batch


def total_bytes(num_blocks: Sequence[int], block_bytes: Sequence[int]) -> int:
    return sum(count * size for count, size in zip(num_blocks, block_bytes, strict=True))


def blocks_to_run_at_once(
    specs: Sequence[KVCacheSpec], block_size: int, lengths: Sequence[int], limits: StepLimits, cache_tokens: int | None
) -> list[int]:
    """Return the blocks of each group with which the longest of these requests run together, within `cache_tokens`."""
    longest = sorted(lengths)[-limits.max_num_reqs :]
    num_blocks = []
    for spec in specs:
        if spec.recurrent:
            num_blocks.append(len(longest) + math.ceil(len(longest) / REQUESTS_PER_SNAPSHOT))
            continue
        count = sum(spec.max_num_blocks(length, limits.prefill_chunk, block_size) + 1 for length in longest)
        num_blocks.append(count if cache_tokens is None else min(count, math.ceil(cache_tokens / block_size)))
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


class CacheDemand(NamedTuple):
    """What an `Engine` would allocate if memory allowed."""

    blocks: list[int]  # of each group
    claimed_slots: int  # the state slots that may take memory which the keys and values want; 0 without states

    @classmethod
    def of_engine(
        cls,
        specs: Sequence[KVCacheSpec],
        block_size: int,
        limits: StepLimits,
        max_length: int,
        cache_tokens: int | None,
        prefix_cache: bool,
    ) -> "CacheDemand":
        """Ask for `cache_tokens`, or else for a full batch of full length. Given tokens go before snapshots."""
        max_batch = limits.max_num_reqs
        if cache_tokens is None:
            blocks = blocks_to_run_at_once(specs, block_size, [max_length] * max_batch, limits, None)
        else:
            blocks = [math.ceil(cache_tokens / block_size)] * len(specs)
        if not specs[-1].recurrent:
            return cls(blocks, 0)
        blocks[-1] = max_batch + (max(max_batch, MIN_SNAPSHOTS) if prefix_cache else 0)
        return cls(blocks, blocks[-1] if cache_tokens is None else max_batch)

    def fill(self, block_bytes: Sequence[int], budget: int) -> list[int]:
        """Return the blocks of each group within a budget. A state slot may be as large as hundreds of blocks."""
        if not self.claimed_slots:
            return fill_memory(self.blocks, block_bytes, budget)
        *kv_wanted, slots_wanted = self.blocks
        *kv_bytes, slot_bytes = block_bytes
        claimed = min(int(STATE_SHARE * budget), self.claimed_slots * slot_bytes)
        state_budget = max(claimed, budget - total_bytes(kv_wanted, kv_bytes), min(slot_bytes, budget), 0)
        num_slots = min(slots_wanted, state_budget // slot_bytes)
        kv_blocks = fill_memory(kv_wanted, kv_bytes, budget - num_slots * slot_bytes) if kv_wanted else []
        return [*kv_blocks, num_slots]

    def least_budget(self, block_bytes: Sequence[int], kv_bytes: int, num_slots: int) -> int:
        """Return a budget from which on `fill` gives a hybrid model these bytes of keys and values, and these slots."""
        slot_bytes = block_bytes[-1]
        states = num_slots * slot_bytes
        kv_wanted = total_bytes(self.blocks[:-1], block_bytes[:-1])
        for_states = min(states / STATE_SHARE, states + kv_wanted)
        for_kv = min(kv_bytes / (1 - STATE_SHARE), kv_bytes + self.claimed_slots * slot_bytes)
        return math.ceil(max(for_states, for_kv, states + kv_bytes))
