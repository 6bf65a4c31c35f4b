"""Prices millions of steps from a few hundred evaluations of the cost model, which take a millisecond each."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tensorcast.config.engine_defaults import MAX_PREFILLS, padded_size
from tensorcast.planner.simulation.loop import DecodeLine, Prices
from tensorcast.planner.simulation.scheduler import Step
from tensorcast.planner.steps import StepTime

SIGNIFICANT_BITS = 5  # of the sizes by which a prefill's attention is looked up


def _nodes(first: int, per_doubling: int) -> list[int]:
    """Return sizes from `first` to beyond any that a step has, evenly spaced between powers of two."""
    shares = [1 + part / per_doubling for part in range(per_doubling)]
    return sorted({math.floor(first * 2**power * share) for power in range(34) for share in shares})


def _with_jumps(sizes: list[int]) -> list[int]:
    """Add the sizes at which a step's time jumps, because it outgrows a CUDA graph or the tiles of its kernels."""
    return sorted({*sizes, *(size + 1 for size in sizes if size == padded_size(size))})


CONTEXTS = [0, *_nodes(64, 2)]
PREFILL_CONTEXTS = [0, *_nodes(128, 1)]
STEP_TOKENS = _with_jumps(_nodes(2, 4))
PREFILL_TOKENS = _with_jumps(_nodes(2, 2))
HOST_TOKENS = [tokens for tokens in _nodes(16, 2) if tokens <= 2**15]
PREFILLS = [1, 2, 3, 4, 8, MAX_PREFILLS]
DECODES_BESIDE_PREFILLS = [0, *_nodes(1, 1)[::2]]
DECODES = _with_jumps(_nodes(1, 4))


class StepSeconds(Protocol):
    def __call__(
        self, decodes: int, context: int, prefill_tokens: int = 0, prefills: int = 0, prefill_context: int = 0, /
    ) -> float:
        """Return the time of one step. Each context is the mean of the tokens that the KV cache holds already."""


def _around(nodes: Sequence[int], size: float) -> list[tuple[int, float]]:
    """Return the one or two nodes around a size, with their weights in a linear interpolation."""
    index = bisect.bisect(nodes, size)
    low = nodes[index - 1]
    if low == size:
        return [(low, 1.0)]
    share = (size - low) / (nodes[index] - low)
    return [(low, 1 - share), (nodes[index], share)]


def _interpolate(function: Callable[..., float], *axes: list[tuple[int, float]]) -> float:
    total = 0.0
    for corner in itertools.product(*axes):
        sizes, weights = zip(*corner, strict=True)
        total += math.prod(weights) * function(*sizes)
    return total


def _rounded(size: int) -> int:
    shift = size.bit_length() - SIGNIFICANT_BITS
    return size if shift <= 0 else (size + (1 << shift - 1)) >> shift << shift


def _rounded_up(size: int) -> int:
    """Round so that a size stays on its side of a jump."""
    shift = max(size.bit_length() - SIGNIFICANT_BITS - 1, 0)
    return -(-size >> shift) << shift


class StepPrices:
    """Interpolates in grids that are filled as they are needed.

    A step with prefills is the sum of three parts: that step with empty caches and one prompt, what the decodes' caches
    add, and what the prompts' number and caches change. Only attention depends on the last two.
    """

    def __init__(self, step_seconds: StepSeconds, pads_steps: bool) -> None:
        self._exact = functools.cache(step_seconds)
        self._pads_steps = pads_steps
        self._padded = functools.cache(padded_size) if pads_steps else int
        self._line = functools.cache(self._find_line)
        self._without_caches = functools.cache(self._find_without_caches)
        self._prefill_caches = functools.cache(self._find_prefill_caches)

    def _find_line(self, decodes: int, segment: int) -> DecodeLine:
        start, stop = CONTEXTS[segment - 1 : segment + 1]
        sizes = _around(DECODES, decodes)
        low, high = (_interpolate(self._exact, sizes, [(context, 1.0)]) for context in (start, stop))
        slope = max(high - low, 0) / (stop - start)
        return DecodeLine(low - slope * start, slope, stop)

    def decode_line(self, decodes: int, context: float) -> DecodeLine:
        return self._line(decodes, bisect.bisect(CONTEXTS, context))

    def _find_without_caches(self, tokens: int, decodes: int) -> float:
        """Return the first part, less the time of the decodes alone with empty caches."""

        def of_size(size: int) -> float:
            nodes = [count for count in DECODES_BESIDE_PREFILLS if count < size - 2] + [size - 2]
            counts = _around(nodes, min(decodes, size - 2))
            return _interpolate(lambda count: self._exact(count, 0, size - count, 1, 0), counts)

        seconds = of_size(tokens) if self._pads_steps else _interpolate(of_size, _around(STEP_TOKENS, tokens))
        return seconds - self.decode_line(decodes, 0).intercept if decodes else seconds

    def _find_prefill_caches(self, tokens: int, context: int, prefills: int) -> float:
        def change(tokens: int, context: int, prefills: int) -> float:
            decodes = self._padded(tokens) - tokens  # or else the prompt would be padded
            plain_s = self._exact(decodes, 0, tokens, 1, 0)
            return self._exact(decodes, 0, tokens, min(prefills, tokens // 2), context) - plain_s

        sizes = _around(PREFILL_TOKENS, tokens), _around(PREFILL_CONTEXTS, context), _around(PREFILLS, prefills)
        return _interpolate(change, *sizes)

    def seconds(self, step: Step) -> float:
        decodes, context, prefills, prefill_tokens, prefill_keys, _, _ = step
        seconds = 0.0
        if decodes:
            mean_context = context / decodes
            intercept, slope, _ = self._line(decodes, bisect.bisect(CONTEXTS, mean_context))
            seconds = intercept + slope * mean_context
        if not prefills:
            return seconds
        tokens = self._padded(decodes + prefill_tokens)  # the last prompt takes in the padding
        seconds += self._without_caches(tokens, decodes)
        # Equal prompts with this context would attend to as many keys.
        prefill_context = max(round(prefill_keys / prefill_tokens - prefill_tokens / prefills / 2), 0)
        if prefill_context or prefills > 1:
            seconds += self._prefill_caches(_rounded_up(tokens - decodes), _rounded(prefill_context), prefills)
        return seconds


class PricesWithHost:
    """Adds what another engine's host takes to the GPU's time, which alone is a sum of parts.

    A step with prompts is launched kernel by kernel, so the longer the GPU takes, the less of that shows.
    """

    def __init__(self, step_time: Callable[..., StepTime]) -> None:
        step_time = functools.cache(step_time)
        self._on_gpu = StepPrices(lambda *sizes: step_time(*sizes).seconds - step_time(*sizes).host, pads_steps=False)
        self._one_decode_s = step_time(1, 0).host
        self._sequence_s = step_time(2, 0).host - self._one_decode_s
        prefills = [step_time(0, 0, tokens, 1, 0) for tokens in HOST_TOKENS]
        self._gpu_s, self._host_s = np.array(sorted((time.seconds - time.host, time.host) for time in prefills)).T

    def _host_of_decodes(self, decodes: int) -> float:
        return self._one_decode_s + self._sequence_s * (decodes - 1)

    def decode_line(self, decodes: int, context: float) -> DecodeLine:
        intercept, slope, stop = self._on_gpu.decode_line(decodes, context)
        return DecodeLine(intercept + self._host_of_decodes(decodes), slope, stop)

    def seconds(self, step: Step) -> float:
        gpu_s = self._on_gpu.seconds(step)
        if not step.prefills:
            return gpu_s + self._host_of_decodes(step.decodes)
        return gpu_s + self._sequence_s * step.decodes + float(np.interp(gpu_s, self._gpu_s, self._host_s))


class SpeculativePrices(NamedTuple):
    """Spreads the time of a step that verifies drafts over the tokens that it gives on average, one to a step."""

    verifying: Prices
    tokens_per_step: float

    def decode_line(self, decodes: int, context: float) -> DecodeLine:
        intercept, slope, stop = self.verifying.decode_line(decodes, context)
        return DecodeLine(intercept / self.tokens_per_step, slope / self.tokens_per_step, stop)

    def seconds(self, step: Step) -> float:
        seconds = self.verifying.seconds(step)
        if not step.decodes:
            return seconds
        decoding_s = self.verifying.seconds(step._replace(prefills=0, prefill_tokens=0, prefill_keys=0))
        return seconds - decoding_s + decoding_s / self.tokens_per_step
