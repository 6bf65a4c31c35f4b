"""Adds drafts to a step of decodes, and gives them slots, while the host has yet to learn how many were accepted.

A request's `num_computed_tokens` then counts one token for each step in flight, and so is a lower bound. The true count
is higher by up to its `num_unverified_tokens`. Blocks are allocated for the most, and shared or freed for the least.
Rejected drafts need no rollback: no token attends past its own position, and the next step overwrites their slots.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorcast.engine.kv_cache_manager import KVCacheManager
from tensorcast.engine.request import Request
from tensorcast.engine.scheduler import Counters, ScheduledRequest, ScheduledStep, Scheduler, StepLimits

if TYPE_CHECKING:
    from tensorcast.engine.speculation.drafter import DraftLengthPolicy
    from tensorcast.hf.long_rope import LongRope


class DraftRules(NamedTuple):
    """What a step may draft."""

    lengths: Sequence[int]  # of the drafts of a step, in rising order
    max_tokens: int  # in a step that verifies
    lookahead: int  # see `Drafter`
    max_length: int  # that the block tables have room for
    runs_ahead: bool = True  # whether a step is scheduled before the last one's results have arrived

    def lengths_for(self, num_requests: int) -> list[int]:
        return [length for length in self.lengths if num_requests * (length + 1) <= self.max_tokens]


class DraftPlan(NamedTuple):
    """The drafts of one step. The lists have an entry for each of its parts."""

    run_length: int
    num_drafts: list[int]  # fewer than `run_length - 1` near a request's end, and when blocks are scarce
    slot_stops: list[int]


class DraftingKVCacheManager(KVCacheManager):
    """A request may hold blocks beyond its computed tokens."""

    def num_allocated_blocks(self, request: Request) -> int:
        last_block = next(reversed(request.block_tables[0]), -1) if self.pools else -1
        return max(super().num_allocated_blocks(request), last_block + 1)

    def reserve(self, request: Request, req_index: int, stop: int, spare_blocks: int) -> int:
        """Give a request slots up to `stop`, as far as that leaves `spare_blocks` free. Return where its slots end."""
        if not self.pools:
            return stop
        num_blocks = self.num_allocated_blocks(request)
        if stop > num_blocks * self.block_size:
            num_blocks += max(min(pool.num_free for pool in self.pools) - spare_blocks, 0)
            stop = min(stop, num_blocks * self.block_size)
            self.allocate(request, req_index, stop - request.num_computed_tokens)
        return stop

    def _hash_of_computed(self, request: Request) -> bytes | None:
        """While drafts are in flight, a recurrent state belongs to no known text."""
        return None if request.num_unverified_tokens else super()._hash_of_computed(request)


class DraftingScheduler(Scheduler):
    """Schedules as usual. If a step has only decodes, `plan` then has its drafts."""

    kv_cache: DraftingKVCacheManager

    def __init__(
        self,
        kv_cache: DraftingKVCacheManager,
        limits: StepLimits,
        counters: Counters,
        long_rope: "LongRope | None",
        rules: DraftRules,
        policy: "DraftLengthPolicy",
    ) -> None:
        super().__init__(kv_cache, limits, counters, long_rope)
        self.rules = rules
        self.policy = policy
        self.plan: DraftPlan | None = None

    def add(self, request: Request, first: bool = False) -> None:
        request.num_unverified_tokens = 0
        super().add(request, first)

    def settle(self, request: Request, num_drafts: int, num_accepted: int) -> None:
        """Count the drafts that a step has accepted as computed, and free what the request no longer reads."""
        request.num_unverified_tokens -= num_drafts
        request.num_computed_tokens += num_accepted
        if request.req_index is None or not num_accepted:
            return
        if request.num_computed_tokens in (request.max_computed_tokens, request.restarts_at):
            self._release(request)
        elif self.kv_cache.has_windows:
            self.kv_cache.offer_full_blocks(request)
            self.kv_cache.release_passed_blocks(request)

    def _end_step(self, parts: list[ScheduledRequest], admitted: list[ScheduledRequest]) -> ScheduledStep:
        self.plan = self._plan_drafts(parts) if parts and not admitted else None
        return super()._end_step(parts, admitted)

    def _plan_drafts(self, parts: list[ScheduledRequest]) -> DraftPlan | None:
        allowed = self.rules.lengths_for(len(parts))
        if not (allowed and all(map(_is_decode, parts))):
            return None
        wanted = self.policy.choose(parts, allowed)
        if not wanted:
            return None
        reserved = [self._reserve(part, wanted) for part in parts]
        num_drafts, slot_stops = map(list, zip(*reserved, strict=True))
        most = max(num_drafts)
        if not most:
            return None
        return DraftPlan(1 + next(length for length in allowed if length >= most), num_drafts, slot_stops)

    def _reserve(self, part: ScheduledRequest, wanted: int) -> tuple[int, int]:
        """Return how many drafts a request has room for, and where its slots end.

        If the next step is scheduled before this one's result is known, its token needs a slot after all the drafts.
        So that step never has to wait, or to preempt.
        """
        request = part.request
        last_position = part.start + request.num_unverified_tokens
        num_other_slots = 1 + self.rules.runs_ahead
        stop = last_position + num_other_slots + (wanted if request.takes_drafts else 0)
        stop = min(stop, request.max_computed_tokens, request.restarts_at or stop)
        slot_stop = max(stop, min(last_position + self.rules.lookahead, self.rules.max_length))
        slot_stop = self.kv_cache.reserve(request, part.req_index, slot_stop, len(self.running) - 1)
        num_drafts = max(min(stop, slot_stop) - last_position - num_other_slots, 0)
        request.num_unverified_tokens += num_drafts
        return num_drafts, slot_stop


def _is_decode(part: ScheduledRequest) -> bool:
    return part.samples and part.stop - 1 == part.start >= part.request.num_prompt_tokens
