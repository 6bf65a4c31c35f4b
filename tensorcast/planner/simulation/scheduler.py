"""The engine's scheduler, relieved of the requests that only decode."""

import bisect
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from tensorcast.engine.request import Request
from tensorcast.engine.scheduler import Counters, ScheduledRequest, Scheduler, StepLimits
from tensorcast.planner.simulation.counted_cache import CountedCache
from tensorcast.planner.simulation.steady_decodes import SimulatedRequest

FULL_LAUNCH = 64  # more decodes than this take turns on the SMs, which evens their lengths out


def priced_context(total: int, longest: int, decodes: int, imbalance: float) -> float:
    """Return the cached tokens of as many equal decodes that take as long as these.

    A kernel that gives every decode the same number of splits waits for the longest. `imbalance` is the share of the
    way from the mean context to the longest that it then pays for.
    """
    return total + imbalance * (longest * decodes - total) * FULL_LAUNCH / max(decodes, FULL_LAUNCH)


class Step(NamedTuple):
    """What a step's price and its results depend on."""

    decodes: int
    context: float  # the cached tokens of all decodes, as `priced_context` counts them
    prefills: int
    prefill_tokens: int
    prefill_keys: float  # the keys that all those tokens attend to, without windows
    sampled: Sequence[ScheduledRequest]  # the parts that give a token, less those of steady decodes
    ended: Sequence[Request]


class _Load:
    """The lengths of the requests that run or have a place to, which are the oldest unfinished ones."""

    def __init__(self, max_num_reqs: int) -> None:
        self._prompts = np.zeros(max_num_reqs)
        self._outputs = np.ones(max_num_reqs)
        self._free_places = list(range(max_num_reqs))
        self._places: dict[int, int] = {}
        self._others: deque[Request] = deque()
        self._prompt_tokens = 0
        self._prompt_tokens_per_step = 0.0  # if every output has its full length

    def add(self, request: Request) -> None:
        if not self._free_places:
            self._others.append(request)
            return
        place = self._places[request.id] = self._free_places.pop()
        self._prompts[place] = request.num_prompt_tokens
        self._outputs[place] = request.max_new_tokens
        self._prompt_tokens += request.num_prompt_tokens
        self._prompt_tokens_per_step += request.num_prompt_tokens / request.max_new_tokens

    def remove(self, request: Request) -> None:
        place = self._places.pop(request.id)
        self._prompts[place] = 0
        self._prompt_tokens -= request.num_prompt_tokens
        self._prompt_tokens_per_step -= request.num_prompt_tokens / request.max_new_tokens
        self._free_places.append(place)
        if self._others:
            self.add(self._others.popleft())

    def tokens_per_step(self, usual_output: float, light: float) -> float:
        """Return what `Scheduler._tokens_per_step` does, or else a quick upper bound that is below `light`."""
        bound = len(self._places) + self._prompt_tokens_per_step + self._prompt_tokens / usual_output
        if bound < light:
            return bound
        steps = np.minimum(self._outputs, usual_output)
        return len(self._places) + float(self._prompts.dot(np.reciprocal(steps, out=steps)))


class SkippingScheduler(Scheduler):
    """Makes the engine's schedule at a cost that follows the prompts, and not the decodes.

    The oldest running requests leave `running` once they decode. They would be served first and get one token each, so
    that is done for all at once. The inherited code schedules the rest. It gets the newest of them back when blocks run
    out, and so decides every admission, chunk and preemption. In a pipeline, it schedules everything.
    """

    kv_cache: CountedCache

    def __init__(self, kv_cache: CountedCache, limits: StepLimits, pads_steps: bool, imbalance: float) -> None:
        super().__init__(kv_cache, limits, Counters())
        self.imbalance = imbalance
        self.pads_steps = pads_steps
        self.decodes = kv_cache.decodes
        self.steps_in_flight = 0  # whose tokens the host has not read
        self._last_chunk: ScheduledRequest | None = None  # if it was the only part of the last step, and did not sample
        self._last_budget = 0
        follows_load = pads_steps and limits.least_chunk is not None and limits.least_chunk < limits.prefill_chunk
        self._load = _Load(limits.max_num_reqs) if follows_load else None

    def arrive(self, request: SimulatedRequest) -> None:
        self.add(request)
        if self._load is not None:
            self._load.add(request)

    def count_decodes(self) -> int:
        if self.limits.num_stages > 1:
            return super().count_decodes()
        count = len(self.decodes.requests)
        for request in self.running:
            count += request.num_uncomputed_tokens == 1
        return count

    def _tokens_per_step(self, usual_output: float) -> float:
        assert self._load is not None and self.limits.least_chunk is not None
        return self._load.tokens_per_step(usual_output, light=self.limits.least_chunk)

    def _release(self, request: Request) -> None:
        """Give a request the tokens that the host has read by now, which are those that it keeps if it is preempted."""
        has_ended = request.num_computed_tokens == request.max_computed_tokens
        num_read = max(request.num_pending_tokens - self.steps_in_flight - has_ended, 0)
        request.token_ids = cast("list[int]", range(len(request.token_ids) + num_read))
        super()._release(request)
        if has_ended and self._load is not None:
            self._load.remove(request)

    def _advance_decodes(self, num_steps: int) -> list[SimulatedRequest]:
        ended = self.decodes.advance(num_steps)
        for request in ended:
            self.running.append(request)
            self._release(request)
        return ended

    def next_step(self) -> Step | None:
        """Schedule one step, or return None if no request can compute a token."""
        decodes = self.decodes
        running = cast("list[SimulatedRequest]", self.running)
        budget = self.choose_budget(self.pads_steps)
        new_blocks = decodes.new_blocks(1)
        while new_blocks and not self.kv_cache.has_blocks(new_blocks):
            running.insert(0, decodes.pop_newest())
            self.kv_cache.release_passed_blocks(running[0])
            new_blocks = decodes.new_blocks(1)
        self.kv_cache.take_blocks(new_blocks)
        parts = self.schedule(budget).parts
        self._last_chunk = parts[0] if len(parts) == 1 and not parts[0].samples else None
        self._last_budget = budget
        num_decodes = len(decodes.requests)
        if not (parts or num_decodes):
            return None

        context = decodes.context
        longest = decodes.longest_context()
        prefills = prefill_tokens = 0
        prefill_keys = 0.0
        sampled = []
        ended: list[Request] = [*self._advance_decodes(1)]
        for part in parts:
            request, _, _, start, stop, samples, _, _ = part
            num_tokens = stop - start
            if num_tokens == 1:
                num_decodes += 1
                context += start
                longest = max(longest, start)
            else:
                prefills += 1
                prefill_tokens += num_tokens
                prefill_keys += num_tokens * (start + stop) / 2
            if samples:
                sampled.append(part)
                if request.req_index is None:
                    ended.append(request)
        while running and running[0].num_pending_tokens and self.limits.num_stages == 1:
            decodes.add(running.pop(0))
        priced = priced_context(context, longest, num_decodes, self.imbalance)
        return Step(num_decodes, priced, prefills, prefill_tokens, prefill_keys, sampled, ended)

    def steady_context(self) -> float:
        """Return the `priced_context` of the steady decodes. Each step adds one token for each of them."""
        decodes = self.decodes
        return priced_context(decodes.context, decodes.longest_context(), len(decodes.requests), self.imbalance)

    def count_steady_steps(self) -> int:
        """Return how many of the next steps have only the present decodes, if no request arrives."""
        decodes = self.decodes
        if self.running or not decodes.requests:
            return 0
        has_place = self.waiting and self.free_req_indices
        if has_place and not self.kv_cache.stays_full(self.waiting[0], self.limits.prefill_chunk):
            return 0
        count = decodes.steps_to_first_end()
        num_free = self.kv_cache.num_free
        if count * len(decodes.requests) <= num_free or decodes.new_blocks(count) <= num_free:
            return count
        return bisect.bisect(range(1, count), num_free, key=decodes.new_blocks)

    def skip(self, num_steps: int) -> Sequence[Request]:
        """Schedule up to `count_steady_steps` steps at once, and return the requests that the last one ends."""
        self.kv_cache.take_blocks(self.decodes.new_blocks(num_steps))
        return self._advance_decodes(num_steps)

    def repeating_chunks(self) -> range:
        """Return the starts of the next chunks of a long prompt, while each step is like the last one.

        That holds until a request arrives or ends, blocks run out, or the end of the prompt comes within reach.
        """
        last, cache = self._last_chunk, self.kv_cache
        if last is None:
            return range(0)
        size = last.stop - last.start
        within_reach = last.request.num_prompt_tokens - self._last_budget - cache.block_size
        count = len(range(last.stop, within_reach, size))
        if not count or size == 1 or len(self.running) != 1 or (self.waiting and size < self._last_budget):
            return range(0)
        is_cut_for_snapshot = cache.states is not None and cache.prefix_cache
        if is_cut_for_snapshot and (last.start % cache.block_size or size % cache.block_size):
            return range(0)
        if self.decodes.requests:
            count = min(count, self.decodes.steps_to_first_end() - 1)
        most_blocks = self.decodes.new_blocks(count) + count * size // cache.block_size + 1
        if most_blocks > cache.num_free or self.choose_budget(self.pads_steps) != self._last_budget:
            return range(0)
        return range(last.stop, last.stop + count * size, size)

    def skip_chunks(self, chunks: range) -> None:
        """Schedule the first few of the `repeating_chunks` at once."""
        (request,) = cast("list[SimulatedRequest]", self.running)
        num_tokens = len(chunks) * chunks.step
        self._allocate_or_preempt(request, num_tokens)
        self._advance(request, num_tokens)
        if self.kv_cache.has_windows:
            self.kv_cache.release_passed_blocks(request)
        self.skip(len(chunks))
        self._last_chunk = None
