"""Models a continuous-batching server whose batch is always full.

It gives the mix of prefill and decode in an average step, and the latency that follows from the times of such steps.
"""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

# An estimate passes numbers. The fit of the overheads passes arrays, with one element for each measured run.
Value = TypeVar("Value", float, NDArray[np.float64])


class Workload(NamedTuple):
    input_len: int
    output_len: int
    prefill_chunk: int  # the most prompt tokens in one step
    cached_len: int = 0  # the tokens at the start of each prompt that need no prefill
    tokens_per_step: float = 1  # that a request gains in a decode step; more than 1 with speculation

    @property
    def new_tokens(self) -> int:
        """Return the tokens of a prompt that must be prefilled."""
        return self.input_len - self.cached_len

    @property
    def num_chunks(self) -> int:
        """Return the number of steps that chunked prefill needs for one prompt."""
        return -(-self.new_tokens // self.prefill_chunk)

    @property
    def decode_steps(self) -> float:
        """Return the number of steps from a request's first token to its last."""
        return max((self.output_len - 1) / self.tokens_per_step, min(self.output_len - 1, 1))

    @property
    def mean_context(self) -> int:
        """Return the tokens that a request has in the KV cache at its average decode step."""
        return self.input_len + (self.output_len - 1) // 2

    @property
    def saturating_batch(self) -> int:
        """Return the batch size at which every step carries a full prefill chunk. Further requests only wait."""
        steps = self.decode_steps + self.num_chunks
        return math.ceil(steps * self.prefill_chunk / self.new_tokens)


class BatchMix(NamedTuple, Generic[Value]):
    """The steps during the life of one request, in which every other request of the batch is replaced once."""

    steps: Value
    mixed_steps: Value  # the steps that carry prompt tokens
    prompt_tokens: Value  # in each mixed step
    decodes: Value  # the decoding requests in a step


def batch_mix(batch: int, workload: Workload) -> BatchMix[float]:
    """Spread the prompts of evenly arriving requests over the decode steps.

    Once every step is mixed, each step takes more prompt tokens. Once each takes a full chunk, requests wait.
    """
    decode_steps = workload.decode_steps
    prompt_tokens = batch * workload.new_tokens
    steps = max(decode_steps + workload.num_chunks, prompt_tokens / workload.prefill_chunk)
    mixed_steps = min(batch * workload.num_chunks, steps)
    return BatchMix(steps, mixed_steps, prompt_tokens / mixed_steps, batch * decode_steps / steps)


class Queueing(NamedTuple, Generic[Value]):
    """What a request waits for before its first token, besides its own prefill."""

    queue: Value  # the share of the other requests' prompts that it waits behind
    wait_prefills: Value  # the further steps with prompt tokens that it waits for
    front_end_s: Value  # tokenizing, and the way to the scheduler and back
    dp_spread: Value  # 0 if data-parallel ranks prefill in the same steps, and 1 if each stalls the others in turn


@dataclass(frozen=True)
class Latency(Generic[Value]):
    ttft: Value
    step: Value  # the mean time from one of a request's decode steps to the next
    stalled: Value  # the part of `step` that other requests' prompts add
    end_to_end: Value  # from a request's admission to its last token

    def queued_ttft(self, batch: Value, running: Value) -> Value:
        """Return the time to first token with the wait for admission, when only `running` requests run at once."""
        return self.ttft + self.end_to_end * (batch / running - 1)


def latency(
    batch: Value,
    dp_ranks: Value,
    decode_steps: Value,
    mix: BatchMix[Value],
    decode_s: Value,
    mixed_s: Value,
    waits: Queueing[Value],
) -> Latency[Value]:
    """Return the mean latency of a request, from the times of a step without prompt tokens and of one with them.

    `batch` requests run on each of `dp_ranks` data-parallel ranks that step together.
    """
    mixed_s = np.maximum(mixed_s, decode_s)
    own_prefill_steps = mix.steps - decode_steps
    counted_steps = np.maximum(decode_steps, 1)
    mixed_steps = mix.mixed_steps * dp_ranks**waits.dp_spread
    delay = np.minimum(mixed_steps - own_prefill_steps, counted_steps) * (mixed_s - decode_s)
    stalled = delay / counted_steps
    step = decode_s + stalled

    others = batch * dp_ranks - 1
    step_in_progress = np.minimum(others, 0.5) * step
    waiting = step_in_progress + np.minimum(waits.wait_prefills, others) * mixed_s + waits.queue * delay
    ttft = waits.front_end_s + waiting + own_prefill_steps * mixed_s
    return Latency(ttft, step, stalled, ttft + decode_steps * step)


def queue_wait(service_s: float, utilization: float) -> float:
    """Return the mean wait in a queue with random arrivals and equal service times (M/D/1)."""
    return service_s * utilization / (2 * (1 - utilization))


def pool_ttft(
    in_flight: Value, supply: Value, prompt_s: Value, full_step_s: Value, decode_s: Value, waits: Queueing[Value]
) -> Value:
    """Return the mean time to first token when a prefill pool can `supply` so many prompts a second.

    A prompt takes `prompt_s` alone, with its transfer, and a request then decodes for `decode_s`. The requests in
    flight that do not decode are waiting, so by Little's law a slow pool sets a lower bound.
    """
    others = in_flight - 1
    waiting = waits.wait_prefills * full_step_s * others / in_flight + waits.queue * others / supply
    return np.maximum(waits.front_end_s + prompt_s + waiting, in_flight / supply - decode_s)
