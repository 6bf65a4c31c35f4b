"""A KV cache manager that counts blocks and does not name them, so that a long prompt is as quick as a short one."""

import math
from collections.abc import Sequence

from tensorcast.engine.kv_cache_manager import KVCacheManager, TableEntry
from tensorcast.engine.kv_cache_spec import NULL_BLOCK, KVCacheSpec
from tensorcast.engine.request import Request
from tensorcast.planner.simulation.steady_decodes import SimulatedRequest, SteadyDecodes


class CountedCache(KVCacheManager):
    """Gives the scheduler the answers that the engine's manager gives for prompts that share no text.

    The prefix cache then serves only a request that returns after a preemption. It finds the blocks of full attention
    that have not been evicted. A model with recurrent states, or with windows only, is taken to find none.
    """

    def __init__(self, specs: Sequence[KVCacheSpec], num_blocks: Sequence[int], block_size: int, prefix_cache: bool):
        super().__init__(specs, num_blocks, block_size, prefix_cache, expects_more_requests=True)
        self.decodes = SteadyDecodes(block_size)
        # All groups take blocks together, and only windows give any back early. Those that have left the windows of
        # steady decodes are counted only when they are needed.
        self._num_taken = 0
        self._room = [pool.num_blocks for pool in self.pools]  # each group's blocks, and those that are back early
        self._least_room = min(self._room, default=math.inf)
        self._free_slots = math.inf if self.states is None else self.states.pool.num_blocks
        self._none_passed = (0,) * len(self.specs)

        # A pool hands out its empty blocks first, and then evicts cached ones in the order of their release.
        whole = [pool.num_blocks for spec, pool in zip(self.specs, self.pools, strict=True) if not spec.window]
        self._keeps_preempted = prefix_cache and self.states is None and bool(whole)
        self._num_empty = min(whole, default=0)
        self._num_cached = 0  # ever, and so the place of the next in that order
        self._num_evicted = 0

    @property
    def num_free(self) -> float:
        """The blocks that each group is known to have."""
        return self._least_room - self._num_taken

    def has_blocks(self, count: int) -> bool:
        """Tell whether each group has this many free blocks."""
        if count <= self._least_room - self._num_taken:
            return True
        return all(self._group_has(group, count) for group in range(len(self._room)))

    def _group_has(self, group: int, count: int) -> bool:
        if count > self._room[group] - self._num_taken and self.specs[group].window:
            for request in self.decodes.requests.values():
                self.decodes.update(request)
                self.release_passed_blocks(request)
        return count <= self._room[group] - self._num_taken

    def take_blocks(self, count: int) -> None:
        """Take this many free blocks from each group."""
        self._num_taken += count
        self._num_empty -= count
        if self._num_empty < 0:
            self._num_evicted -= self._num_empty
            self._num_empty = 0

    def _lacking_group(self, request: Request, prefill_chunk: int, spare_blocks: int) -> KVCacheSpec | None:
        """Return a group in which a request's tokens do not fit beside a spare block for each running request."""
        num_tokens = min(len(request.token_ids), request.max_computed_tokens)
        spare_blocks += len(self.decodes.requests)
        for group, spec in enumerate(self.specs):
            needed = spec.max_num_blocks(num_tokens, prefill_chunk, self.block_size) + spare_blocks
            if not self._group_has(group, needed):
                return spec
        return None

    def stays_full(self, request: Request, prefill_chunk: int) -> bool:
        """Tell whether a request cannot start before another ends. A window may free blocks in any step."""
        if not self._free_slots:
            return True
        lacking = self._lacking_group(request, prefill_chunk, 0)
        return lacking is not None and not lacking.window

    def admit(self, request: SimulatedRequest, req_index: int, prefill_chunk: int, spare_blocks: int) -> bool:  # type: ignore[override]
        if not self._free_slots or self._lacking_group(request, prefill_chunk, spare_blocks):
            return False
        self._free_slots -= 1
        request.passed_blocks = self._none_passed
        if request.cached_len or request.evictable:
            self._start_after_prefix(request)
        if self.states is not None:
            self._plan_snapshots(request, 0)
        return True

    def _start_after_prefix(self, request: SimulatedRequest) -> None:
        num_kept = len(range(max(request.evictable.start, self._num_evicted), request.evictable.stop))
        num_reused = min(num_kept, (len(request.token_ids) - 1) // self.block_size)
        self._num_cached -= num_reused
        self._num_empty += num_reused  # so that taking them evicts nothing
        request.num_computed_tokens = request.cached_len or num_reused * self.block_size
        request.cached_len = 0
        self.take_blocks(-(-request.num_computed_tokens // self.block_size))
        self.release_passed_blocks(request)

    def allocate(self, request: Request, req_index: int, num_new_tokens: int) -> bool:
        computed = request.num_computed_tokens
        count = -computed // self.block_size - -(computed + num_new_tokens) // self.block_size
        if not self.has_blocks(count):
            return False
        self.take_blocks(count)
        return True

    def release_passed_blocks(self, request: SimulatedRequest) -> None:  # type: ignore[override]
        passed = [spec.first_position(request.num_computed_tokens) // self.block_size for spec in self.specs]
        for group, count in enumerate(passed):
            self._room[group] += count - request.passed_blocks[group]
        self._least_room = min(self._room, default=math.inf)
        request.passed_blocks = passed

    def release(self, request: SimulatedRequest) -> None:  # type: ignore[override]
        num_blocks = -(-request.num_computed_tokens // self.block_size)
        self._num_taken -= num_blocks
        if self.has_windows:
            self._room = [room - passed for room, passed in zip(self._room, request.passed_blocks, strict=True)]
            self._least_room = min(self._room)
        self._free_slots += 1
        if self._keeps_preempted:
            num_full = min(request.num_computed_tokens, len(request.token_ids)) // self.block_size
            request.evictable = range(self._num_cached, self._num_cached + num_full)
            self._num_cached += num_full
            self._num_empty += num_blocks - num_full

    def state_slots(self, request: Request) -> tuple[int, int]:
        return NULL_BLOCK, NULL_BLOCK

    def offer_full_blocks(self, request: Request) -> None:
        """Do nothing, because no other request has the same text."""

    def end_step(self) -> list[TableEntry]:
        return []
