"""The engine's loop on a simulated clock: the host launches each step while the GPU still runs the one before."""

import functools
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import numpy as np

from tensorcast.config.sampling import SamplingParams
from tensorcast.engine.kv_cache_spec import KVCacheSpec
from tensorcast.engine.request import Request
from tensorcast.engine.scheduler import ScheduledRequest, StepLimits
from tensorcast.planner.simulation.counted_cache import CountedCache
from tensorcast.planner.simulation.scheduler import SkippingScheduler, Step
from tensorcast.planner.simulation.steady_decodes import SimulatedRequest
from tensorcast.planner.simulation.traffic import Floats, Traffic

STEPS_IN_FLIGHT = 2  # as on a GPU


class Host(NamedTuple):
    """The CPU's seconds, during which the GPU may run an earlier step."""

    step_s: float = 0.0  # to schedule and launch a step, and to hand out its tokens
    sequence_s: float = 0.0  # for each request in a step
    request_s: float = 0.0  # to add a request
    prompt_token_s: float = 0.0  # to check and hash a token of a new prompt
    check_s: float = 0.0  # after the launch that follows an arrival, to see whether the model has changed


class Server(NamedTuple):
    """What one scheduler works with."""

    specs: Sequence[KVCacheSpec]
    num_blocks: Sequence[int]
    block_size: int
    limits: StepLimits
    pads_steps: bool
    prefix_cache: bool
    host: Host
    imbalance: float = 0.0  # of decode attention; see `priced_context`


class DecodeLine(NamedTuple):
    """A decode step's seconds as a line in its mean context, which holds below `stop`."""

    intercept: float
    slope: float  # never negative
    stop: float


class Prices(Protocol):
    """The GPU's time for steps."""

    def seconds(self, step: Step) -> float:
        """Return the time of any step. That of one without prefills lies on its `decode_line`."""

    def decode_line(self, decodes: int, context: float) -> DecodeLine:
        """Return the line for steps of this many decodes near this mean context."""


class Served(NamedTuple):
    """What became of one server's requests."""

    first_token_s: Floats
    last_token_s: Floats
    preemptions: int
    most_running: int
    busy_s: float  # the GPU's time in steps
    keeps_up: bool  # whether a request of the later half found the queue empty


@functools.lru_cache(maxsize=2**14)
def _params(max_new_tokens: int) -> SamplingParams:
    return SamplingParams(max_new_tokens=max_new_tokens)


def new_request(number: int, input_len: int, output_len: int, cached_len: int = 0) -> SimulatedRequest:
    token_ids = cast("list[int]", range(input_len))
    return SimulatedRequest(number, "the request", token_ids, _params(output_len), cached_len=cached_len)


def new_scheduler(server: Server) -> SkippingScheduler:
    cache = CountedCache(server.specs, server.num_blocks, server.block_size, server.prefix_cache)
    return SkippingScheduler(cache, server.limits, server.pads_steps, server.imbalance)


def _sum_of_steps(count: int, first_s: float, growth_s: float) -> float:
    return count * first_s + growth_s * (count * (count - 1) // 2)


def _steps_to_fill(gap_s: float, first_s: float, growth_s: float) -> int:
    """Return the fewest steps that take at least `gap_s`, if each takes `growth_s` longer than the last."""
    linear = first_s - growth_s / 2
    count = int(2 * gap_s / (linear + math.sqrt(linear * linear + 2 * growth_s * gap_s)))
    return count + (_sum_of_steps(count, first_s, growth_s) < gap_s)


class Loop:
    """Does what `Engine.step` does, for a caller that adds the requests that have arrived before each call."""

    def __init__(self, server: Server, prices: Prices, traffic: Traffic) -> None:
        self.host = server.host
        self.prices = prices
        self.scheduler = new_scheduler(server)
        self.arrivals: list[float] = [*traffic.arrival_s.tolist(), math.inf]
        self.lengths = zip(*(column.tolist() for column in traffic[1:]), strict=True)
        self.first_token_s = [math.inf] * len(traffic.arrival_s)
        self.last_token_s = [math.inf] * len(traffic.arrival_s)
        self.max_in_flight = max(STEPS_IN_FLIGHT, server.limits.num_stages)
        self.num_arrived = 0
        self.num_unfinished = 0
        self.last_to_find_no_queue = 0
        self.fewest_free_places = server.limits.max_num_reqs
        self.busy_s = 0.0
        self.now = -math.inf  # on the host
        self.gpu_free_at = -math.inf
        self.in_flight: deque[tuple[float, Sequence[ScheduledRequest], Sequence[Request]]] = deque()  # with their ends

    def run(self) -> Served:
        """Serve the requests, which are in the order of their arrival and each fit in the cache."""
        while self.num_unfinished or self.num_arrived < len(self.first_token_s):
            if not self.num_unfinished:
                self.now = max(self.now, self.arrivals[self.num_arrived])
            if self.arrivals[self.num_arrived] <= self.now:
                self._add_arrivals()
                self._launch()
                self.now += self.host.check_s
            elif self._skip():
                continue
            else:
                self._launch()
            if self.in_flight:
                self._collect()
        return Served(
            first_token_s=np.array(self.first_token_s),
            last_token_s=np.array(self.last_token_s),
            preemptions=self.scheduler.counters.preemptions,
            most_running=self.scheduler.limits.max_num_reqs - self.fewest_free_places,
            busy_s=self.busy_s,
            keeps_up=self.last_to_find_no_queue >= (self.num_arrived - 1) // 2,
        )

    def _add_arrivals(self) -> None:
        if not self.scheduler.waiting:
            self.last_to_find_no_queue = self.num_arrived
        deadline = self.now
        while self.arrivals[self.num_arrived] <= deadline:
            input_len, output_len, cached_len = next(self.lengths)
            self.scheduler.arrive(new_request(self.num_arrived, input_len, output_len, cached_len))
            self.now += self.host.request_s + self.host.prompt_token_s * input_len
            self.num_arrived += 1
            self.num_unfinished += 1

    def _launch(self) -> None:
        scheduler = self.scheduler
        while len(self.in_flight) < self.max_in_flight:
            scheduler.steps_in_flight = len(self.in_flight)
            step = scheduler.next_step()
            if step is None:
                return
            num_free_places = len(scheduler.free_req_indices) - len(step.ended)
            if num_free_places < self.fewest_free_places:
                self.fewest_free_places = num_free_places
            self.now += self.host.step_s + self.host.sequence_s * (step.decodes + step.prefills)
            self.in_flight.append((self._execute(step), step.sampled, step.ended))

    def _execute(self, step: Step) -> float:
        """Queue a step on the GPU, and return the time at which it ends."""
        seconds = self.prices.seconds(step)
        self.gpu_free_at = max(self.now, self.gpu_free_at) + seconds
        self.busy_s += seconds
        return self.gpu_free_at

    def _collect(self) -> None:
        end, sampled, ended = self.in_flight.popleft()
        now = self.now = max(self.now, end)
        for part in sampled:
            request = part.request
            if part.epoch == request.epoch and part.stop == request.num_prompt_tokens:
                self.first_token_s[request.id] = now
        for request in ended:
            self.last_token_s[request.id] = now
            self.scheduler.output_lengths.append(request.max_new_tokens)
            self.num_unfinished -= 1

    def _skip(self) -> bool:
        if len(self.in_flight) != 1:
            return False
        return self._skip_chunks() if self.scheduler.running else self._skip_decodes()

    def _skip_decodes(self) -> bool:
        """Run all decode steps up to the next arrival, end or lack of blocks. Return False if there are none.

        With one step in flight, the host reads each step's tokens when the next one starts. From one start to the next
        takes the longer of the GPU's time and the host's.
        """
        scheduler = self.scheduler
        count = scheduler.count_steady_steps()
        if not count:
            return False
        num_decodes = len(scheduler.decodes.requests)
        context = scheduler.steady_context() / num_decodes
        intercept, slope, stop = self.prices.decode_line(num_decodes, context)
        count = min(count, math.ceil(stop - context))
        first_s = intercept + slope * context
        host_s = self.host.step_s + self.host.sequence_s * num_decodes
        period_s, growth_s = (first_s, slope) if first_s >= host_s else (host_s, 0.0)
        if first_s < host_s and slope:
            count = min(count, math.ceil((host_s - first_s) / slope))

        self.now += host_s
        self._collect()
        gap_s = self.arrivals[self.num_arrived] - self.now
        if gap_s <= 0:
            count = 1
        elif gap_s < _sum_of_steps(count - 1, period_s, growth_s):
            count = 1 + _steps_to_fill(gap_s, period_s, growth_s)
        self.now += _sum_of_steps(count - 1, period_s, growth_s)
        self.gpu_free_at = self.now + first_s + slope * (count - 1)
        self.busy_s += _sum_of_steps(count, first_s, slope)
        scheduler.steps_in_flight = 1
        self.in_flight.append((self.gpu_free_at, (), scheduler.skip(count)))
        return True

    def _skip_chunks(self) -> bool:
        """Run the steps in which only a long prompt's position changes, up to the next arrival, if there are any."""
        _, sampled, ended = self.in_flight[0]
        chunks = range(0) if sampled or ended else self.scheduler.repeating_chunks()
        if not chunks:
            return False
        num_decodes, context = len(self.scheduler.decodes.requests), self.scheduler.steady_context()
        size = chunks.step
        host_s = self.host.step_s + self.host.sequence_s * (num_decodes + 1)
        count = 0
        while count < len(chunks) and self.now < self.arrivals[self.num_arrived]:
            keys = size * (chunks[count] + size / 2)
            seconds = self.prices.seconds(Step(num_decodes, context + count * num_decodes, 1, size, keys, (), ()))
            self.now = max(self.now + host_s, self.gpu_free_at)
            self.gpu_free_at = self.now + seconds
            self.busy_s += seconds
            count += 1
        self.scheduler.skip_chunks(chunks[:count])
        self.in_flight[0] = self.gpu_free_at, (), ()
        return True
