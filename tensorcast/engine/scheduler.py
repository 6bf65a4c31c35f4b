"""Decides which tokens each step computes. It touches no tensor.

Requests are served first come, first served, with chunked prefill. When the cache is full, the newest request is
preempted. It is recomputed later, from whatever the prefix cache still has of it.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tensorcast.config.engine_defaults import MAX_PREFILLS, MIN_LOGITS, PrefillChunks, padded_size, prefill_budget
from tensorcast.engine.kv_cache_manager import KVCacheManager, TableEntry
from tensorcast.engine.request import Request
from tensorcast.utils.errors import TensorcastError

if TYPE_CHECKING:  # the planner runs the scheduler without torch
    from tensorcast.hf.long_rope import LongRope

NOT_SCORED = range(0)
REMEMBERED_OUTPUTS = 32  # the lengths of this many finished outputs predict those of the running ones


class StepLimits(NamedTuple):
    """How large a step can be."""

    max_num_reqs: int
    prefill_chunk: int  # the most prefill tokens; decode tokens are not counted
    max_logits: int  # rows of logits: one for each request that samples, and the rest for prompts' logprobs
    least_chunk: int | None = None  # beside decodes, a light load may get a chunk down to this size
    num_stages: int = 1  # of a pipeline, which has as many steps in flight, and shares the decodes among them
    max_verified_tokens: int = 0  # in a step that verifies drafts, with its padding

    @classmethod
    def of_engine(cls, max_batch: int, chunks: PrefillChunks, max_length: int) -> "StepLimits":
        """Return the limits of an `Engine` whose requests have up to `max_length` tokens."""
        prefill_chunk = min(chunks.most, max_length * max_batch)
        return cls(max_batch, prefill_chunk, padded_size(max(max_batch, MIN_LOGITS)), chunks.least)

    def covers(self, other: "StepLimits") -> bool:
        """Tell whether each step within the other limits is within these."""
        has_rows = self.max_num_reqs >= other.max_num_reqs and self.max_logits >= other.max_logits
        can_verify = self.max_verified_tokens >= other.max_verified_tokens
        return has_rows and can_verify and self.prefill_chunk >= other.prefill_chunk


class ScheduledRequest(NamedTuple):
    """The consecutive tokens of one request in one step: a decode token or a chunk of its prefill."""

    request: Request
    epoch: int  # the request's, when this was scheduled
    req_index: int
    start: int  # the position of the first token
    stop: int
    samples: bool  # whether a new token is sampled after the last
    scored: range  # the positions whose logits give a logprob of the prompt
    state_slots: tuple[int, int]  # of its recurrent state: the one that it starts from, and the one that it writes


class ScheduledStep(NamedTuple):
    parts: list[ScheduledRequest]
    admitted: list[ScheduledRequest]  # the parts of the requests that start, or return after a preemption
    table_entries: list[TableEntry]


@dataclass
class Counters:
    prompt_tokens: int = 0  # of the requests that have started
    cached_tokens: int = 0  # those of them that the prefix cache had
    generated_tokens: int = 0
    preemptions: int = 0
    drafted: int = 0  # the draft tokens that have been verified
    accepted: int = 0  # those of them that are in the output


class Scheduler:
    """Schedules decodes and chunked prefills, and allocates blocks as each request grows."""

    def __init__(
        self, kv_cache: KVCacheManager, limits: StepLimits, counters: Counters, long_rope: "LongRope | None" = None
    ) -> None:
        self.kv_cache = kv_cache
        self.limits = limits
        self.counters = counters
        self.long_rope = long_rope
        self.free_req_indices = list(reversed(range(limits.max_num_reqs)))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.output_lengths: deque[int] = deque(maxlen=REMEMBERED_OUTPUTS)
        self._has_unfinished_prefills = False

    def check_fits(self, request: Request) -> None:
        """Raise if a request would not fit even in an empty cache."""
        if request.min_chunk > self.limits.prefill_chunk:
            raise TensorcastError(
                f"{request.label} has an image of {request.min_chunk} tokens that all attend to each other, so "
                f"prefill_chunk must be at least that, and it is {self.limits.prefill_chunk}"
            )
        block_size = self.kv_cache.block_size
        if self.kv_cache.states is not None and not self.kv_cache.states.pool.num_blocks:
            raise TensorcastError(f"{request.label} can never fit: no memory is left for its recurrent state")
        for spec, pool in zip(self.kv_cache.specs, self.kv_cache.pools, strict=True):
            needed = spec.max_num_blocks(request.max_computed_tokens, self.limits.prefill_chunk, block_size)
            if needed > pool.num_blocks:
                raise TensorcastError(
                    f"{request.label} can never fit: its {request.num_prompt_tokens} tokens and "
                    f"{request.max_new_tokens} new ones need {needed} blocks of {block_size} tokens, and the cache "
                    f"has {pool.num_blocks}"
                )

    def longest_request(self, limit: int) -> int:
        """Return the most tokens, up to `limit`, with which a request fits in the cache."""
        block_size = self.kv_cache.block_size
        for spec, pool in zip(self.kv_cache.specs, self.kv_cache.pools, strict=True):
            if spec.max_num_blocks(limit - 1, self.limits.prefill_chunk, block_size) > pool.num_blocks:
                limit = pool.num_blocks * block_size + 1  # the last token is not computed
        return limit

    def add(self, request: Request, first: bool = False) -> None:
        """Queue a request that holds no blocks. The results of its steps in flight, if it has any, are dropped."""
        request.epoch += 1
        request.req_index = None
        request.num_computed_tokens = 0
        request.num_pending_tokens = 0
        request.num_scored_tokens = len(request.prompt_logprobs)
        if self.long_rope is not None:
            _choose_rotation(request, self.long_rope)
        if first:
            self.waiting.appendleft(request)
        else:
            self.waiting.append(request)

    def restart_if_long(self, request: Request) -> None:
        """Queue a request again once the host has the token with which it has grown past LongRoPE's switch."""
        if request.num_computed_tokens == request.restarts_at and not request.num_pending_tokens:
            self.add(request, first=True)

    def remove(self, request: Request) -> None:
        """Take a request out, wherever it is, and free its blocks. Later results for it are dropped."""
        request.epoch += 1
        if request.req_index is not None:
            self._release(request)
        elif not request.num_computed_tokens:  # or else it only waits for its last results
            self.waiting.remove(request)

    @property
    def has_prompts_to_compute(self) -> bool:
        return self._has_unfinished_prefills or bool(self.waiting and self.free_req_indices)

    def count_decodes(self) -> int:
        return min(sum(request.num_uncomputed_tokens == 1 for request in self.running), self._microbatch_size())

    def _microbatch_size(self) -> int:
        return math.ceil(len(self.running) / self.limits.num_stages)

    def choose_chunk(self, num_decodes: int) -> int:
        """Return the prefill chunk for the next step. Without decodes to share the step with, it is the largest."""
        least, most = self.limits.least_chunk, self.limits.prefill_chunk
        if least is None or least >= most or not num_decodes:
            return most
        usual_output = sum(self.output_lengths) / len(self.output_lengths) if self.output_lengths else math.inf
        return PrefillChunks(least, most).for_load(self._tokens_per_step(usual_output))

    def _tokens_per_step(self, usual_output: float) -> float:
        """Return the tokens that the mean step needs to keep up with the requests that run or have a place to.

        To keep a request's place filled, each of its decode steps must bring that share of a prompt like its own.
        """
        requests = itertools.chain(self.running, itertools.islice(self.waiting, len(self.free_req_indices)))
        return sum(
            1 + request.num_prompt_tokens / max(min(request.max_new_tokens, usual_output), 1) for request in requests
        )

    def choose_budget(self, pads_steps: bool) -> int:
        """Return the prefill tokens that the next step may take, so that a step with a CUDA graph has no padding."""
        if not (pads_steps and self.has_prompts_to_compute):
            return self.limits.prefill_chunk
        num_decodes = self.count_decodes()
        return prefill_budget(num_decodes, self.choose_chunk(num_decodes))

    def schedule(self, budget: int) -> ScheduledStep:
        """Schedule one step: one token for each decoding request, plus up to `budget` prefill tokens."""
        parts: list[ScheduledRequest] = []
        admitted = []
        budget = min(budget, self.limits.prefill_chunk)
        spare_logits = self.limits.max_logits - len(self.running)
        num_prefills = 0
        room = self.limits.prefill_chunk  # an image that cannot be divided may exceed the budget, but not this
        num_stalled = 0  # the running requests that wait for such room, or for a later step
        self._has_unfinished_prefills = False
        microbatch_size = self._microbatch_size() if self.limits.num_stages > 1 else 0
        while True:
            index = len(parts) + num_stalled
            is_new = index == len(self.running)
            if microbatch_size and not is_new and _waits_for_later_step(self.running[index], parts, microbatch_size):
                num_stalled += 1
                continue
            part = None if is_new else self._decode_within_block(self.running[index])
            if part is not None:
                parts.append(part)
                continue
            if is_new and not (budget and spare_logits and num_prefills < MAX_PREFILLS and self._admit(room)):
                break
            request = self.running[index]
            spare_logits -= is_new
            num_tokens = request.num_uncomputed_tokens
            if num_tokens > 1:
                num_tokens = max(min(num_tokens, budget), 1) if num_prefills < MAX_PREFILLS else 1
                num_tokens = _limit_to_logits(request, num_tokens, 1 + spare_logits)
                num_tokens = self.kv_cache.trim_chunk(request, num_tokens)
                if request.images is not None:
                    usable = room if num_prefills < MAX_PREFILLS else 0
                    num_tokens = request.images.fit_chunk(request.num_computed_tokens, num_tokens, usable)
                if not num_tokens:
                    num_stalled += 1
                    self._has_unfinished_prefills = True
                    continue
                budget = max(budget - num_tokens, 0)
                room -= num_tokens
                num_prefills += num_tokens > 1
            if not self._allocate_or_preempt(request, num_tokens):
                break
            part = self._advance(request, num_tokens)
            spare_logits -= max(len(part.scored) + part.samples - 1, 0)
            self._has_unfinished_prefills |= not part.samples
            parts.append(part)
            if is_new:
                admitted.append(part)
        return self._end_step(parts, admitted)

    def _end_step(self, parts: list[ScheduledRequest], admitted: list[ScheduledRequest]) -> ScheduledStep:
        for part in parts:  # steps run in order, so the next one may reuse what this one is the last to read
            if part.stop in (part.request.max_computed_tokens, part.request.restarts_at):
                self._release(part.request)
            elif self.kv_cache.has_windows:
                self.kv_cache.release_passed_blocks(part.request)
        return ScheduledStep(parts, admitted, self.kv_cache.end_step())

    def _decode_within_block(self, request: Request) -> ScheduledRequest | None:
        """Do `_advance` quickly for a decode token that needs no new block, as nearly all do. Otherwise return None."""
        start = request.num_computed_tokens
        num_known = len(request.token_ids)
        block_size = self.kv_cache.block_size
        is_decoding = request.num_prompt_tokens <= start == num_known + request.num_pending_tokens - 1
        if not (is_decoding and start % block_size):
            return None
        assert request.req_index is not None
        request.num_computed_tokens = start + 1
        request.num_pending_tokens += 1
        if num_known // block_size > request.num_offered_blocks:
            self.kv_cache.offer_full_blocks(request)
        in_place = request.state_slot, request.state_slot
        return ScheduledRequest(request, request.epoch, request.req_index, start, start + 1, True, NOT_SCORED, in_place)

    def _admit(self, room: int) -> bool:
        """Start the first waiting request, if all its tokens fit and leave a block for each running request.

        It must get tokens in this step, so the step needs `room` for any image that cannot be divided.
        """
        if not (self.waiting and self.free_req_indices) or self.waiting[0].min_chunk > room:
            return False
        request = self.waiting[0]
        if not self.kv_cache.admit(request, self.free_req_indices[-1], self.limits.prefill_chunk, len(self.running)):
            return False
        request.req_index = self.free_req_indices.pop()
        self.running.append(self.waiting.popleft())
        return True

    def _allocate_or_preempt(self, request: Request, num_tokens: int) -> bool:
        """Preempt the newest requests until this one has its blocks. Return False if it was preempted itself."""
        while request.req_index is not None:
            if self.kv_cache.allocate(request, request.req_index, num_tokens):
                return True
            newest = self.running[-1]
            self._release(newest)
            self.add(newest, first=True)
            self.counters.preemptions += 1
        return False

    def _advance(self, request: Request, num_tokens: int) -> ScheduledRequest:
        """Count a request's next tokens as computed, and describe them for the model runner."""
        assert request.req_index is not None
        state_slots = self.kv_cache.state_slots(request)
        start = request.num_computed_tokens
        stop = request.num_computed_tokens = start + num_tokens
        samples = stop == len(request.token_ids) + request.num_pending_tokens
        request.num_pending_tokens += samples
        scored = range(request.num_scored_tokens, min(stop, request.num_tokens_to_score))
        request.num_scored_tokens += len(scored)
        self.kv_cache.offer_full_blocks(request)
        return ScheduledRequest(request, request.epoch, request.req_index, start, stop, samples, scored, state_slots)

    def _release(self, request: Request) -> None:
        """Take a running request out of the batch, and free its blocks and its row."""
        assert request.req_index is not None
        self.kv_cache.release(request)
        self.free_req_indices.append(request.req_index)
        self.running.remove(request)
        request.req_index = None


def _waits_for_later_step(request: Request, parts: list[ScheduledRequest], microbatch_size: int) -> bool:
    """In a pipeline, a request waits until its token is back from the last stage, and then for a step with room."""
    return bool(request.num_pending_tokens) or (request.num_uncomputed_tokens == 1 and len(parts) >= microbatch_size)


def _choose_rotation(request: Request, long_rope: "LongRope") -> None:
    """Decide how LongRoPE rotates a request's tokens, as transformers would for that request alone."""
    length = len(request.token_ids) if long_rope.recomputes else request.num_prompt_tokens
    long_from = 0 if length > long_rope.switch else long_rope.switch
    if long_from != request.long_from:
        request.block_hashes = []
    request.long_from = long_from
    request.restarts_at = long_from if long_rope.recomputes and long_from else None


def _limit_to_logits(request: Request, num_tokens: int, num_logits: int) -> int:
    """Shorten a chunk of a prompt whose logprobs are wanted, so that it needs at most this many rows of logits."""
    if request.num_scored_tokens == request.num_tokens_to_score:
        return num_tokens
    return min(num_tokens, request.num_scored_tokens + num_logits - request.num_computed_tokens)
