"""Keeps the requests that only decode, so that any number of their steps takes a constant time to simulate."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from tensorcast.engine.request import Request


@dataclass(eq=False)
class SimulatedRequest(Request):
    """A request without a text. Its `token_ids` are a range, of which only the length matters."""

    cached_len: int = 0  # the tokens that it need not compute when it first starts
    lead: int = 0  # among the steady decodes: its computed tokens, less their step count
    passed_blocks: Sequence[int] = ()  # for each KV cache group, those that have fallen out of its window
    evictable: range = range(0)  # after a preemption: the places of its blocks in the order of eviction


class SteadyDecodes:
    """Requests that each compute one token in every step. One's counts are brought up to date only when asked for."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.requests: dict[int, SimulatedRequest] = {}  # by id, oldest first
        self.context = 0  # the computed tokens of all
        self._steps = 0
        self._starting_blocks = [0] * block_size  # how many start a new block, by the step count modulo the block size
        self._ends: list[tuple[int, int]] = []  # a heap of each one's last step and id; some of them have left since
        self._leads: list[tuple[int, int]] = []  # a heap of the same kind, of each one's negated lead and id

    def add(self, request: SimulatedRequest) -> None:
        request.lead = request.num_computed_tokens - self._steps
        self.requests[request.id] = request
        self.context += request.num_computed_tokens
        self._starting_blocks[-request.lead % self.block_size] += 1
        heapq.heappush(self._ends, (request.max_computed_tokens - request.lead, request.id))
        heapq.heappush(self._leads, (-request.lead, request.id))

    def longest_context(self) -> int:
        """Return the most computed tokens of any request, or 0 if there is none."""
        while self._leads:
            negated_lead, request_id = self._leads[0]
            request = self.requests.get(request_id)
            if request is not None and request.lead == -negated_lead:
                return request.lead + self._steps
            heapq.heappop(self._leads)
        return 0

    def update(self, request: SimulatedRequest) -> None:
        """Count the tokens that a request has computed and sampled here."""
        num_new_tokens = request.lead + self._steps - request.num_computed_tokens
        request.num_computed_tokens += num_new_tokens
        request.num_pending_tokens += num_new_tokens

    def _take(self, request: SimulatedRequest) -> SimulatedRequest:
        self.update(request)
        self.context -= request.num_computed_tokens
        self._starting_blocks[-request.lead % self.block_size] -= 1
        return request

    def pop_newest(self) -> SimulatedRequest:
        return self._take(self.requests.popitem()[1])

    def steps_to_first_end(self) -> int:
        """Return the steps up to and including the next that is a request's last. There must be a request."""
        while True:
            last_step, request_id = self._ends[0]
            request = self.requests.get(request_id)
            if request is not None and request.max_computed_tokens - request.lead == last_step:
                return last_step - self._steps
            heapq.heappop(self._ends)

    def new_blocks(self, num_steps: int) -> int:
        """Return the blocks of each KV cache group that the next steps need."""
        first = self._steps % self.block_size
        if num_steps == 1:
            return self._starting_blocks[first]
        rounds, rest = divmod(num_steps, self.block_size)
        stop = first + rest
        count = rounds * len(self.requests) + sum(self._starting_blocks[first:stop])
        return count if stop <= self.block_size else count + sum(self._starting_blocks[: stop - self.block_size])

    def advance(self, num_steps: int) -> list[SimulatedRequest]:
        """Run steps, of which only the last may end requests. Take those out and return them."""
        self._steps += num_steps
        self.context += num_steps * len(self.requests)
        ended = []
        while self.requests and self._ends[0][0] <= self._steps and not self.steps_to_first_end():
            _, request_id = heapq.heappop(self._ends)
            ended.append(self._take(self.requests.pop(request_id)))
        return ended
