"""The sizes of one prefill or decode step of a language model."""

import bisect
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tensorcast.config.hardware import Hardware, find_hardware
from tensorcast.config.options import Options
from tensorcast.cost.model.estimate import Estimate
from tensorcast.cost.model.kernels import OURS
from tensorcast.utils.errors import TensorcastError, require_count

MAX_TOKENS = 2**32
MAX_ATTENTION_PAIRS = 2**52
NO_CACHE = (
    "Incomplete: this model keeps no cache that an estimate can fill, so the context is in no figure. If it reads the "
    "whole text again at each step, give that length as tokens."
)


class StepSizes(NamedTuple):
    batch: int
    tokens: int  # new tokens for each sequence
    context: int  # tokens that the KV cache holds already for each sequence

    def named(self) -> dict[str, int]:
        """Return the sizes by the names that a cost graph gives them."""
        return self._asdict() | {"capacity": self.context + self.tokens}

    def traced(self, fixed: Collection[str] = ()) -> dict[str, int]:
        """Return the sizes at which this step is traced and its guards are checked. The `fixed` ones stay exact.

        Dynamo specializes on a size of 1, and a full cache is a special case, so both are avoided.
        """
        sizes = {"batch": max(self.batch, 2), "tokens": self.tokens, "capacity": self.tokens + max(self.context, 2)}
        return sizes | {name: self.named()[name] for name in fixed}

    def past(self, limit: int | None) -> list[str]:
        """Return a note if the step goes beyond the model's limit of positions."""
        length = self.context + self.tokens
        if not limit or length <= limit:
            return []
        return [f"The config allows {limit} positions, and this step has {length}."]


class PagedSizes(NamedTuple):
    """The sizes of one step of the engine, by the names that its cost graph gives them."""

    tokens: int  # with padding
    logits: int  # rows
    batch: int  # the requests that the engine has room for
    capacity: int  # tokens that the KV cache has room for, for each of them
    table_width: int
    query_starts: int
    context: int  # tokens that the KV cache holds already for each decode
    prefills: float = 0
    prefill_tokens: int = 0  # of all prefills; the other tokens are decodes
    prefill_context: int = 0

    def named(self) -> dict[str, float]:
        return self._asdict() | {"slots": self.batch * self.capacity, "states": self.batch}


def check_step(batch: int, tokens: int, context: int) -> None:
    require_count("batch", batch)
    require_count("tokens", tokens)
    require_count("context", context, 0)
    cached_tokens = batch * (tokens + context)
    if cached_tokens > MAX_TOKENS or cached_tokens * tokens > MAX_ATTENTION_PAIRS:
        raise TensorcastError(f"batch x (tokens + context) may be at most {MAX_TOKENS}, and that times tokens 2**52")


def largest(fits: Callable[[int], bool], least: int, too_large: int) -> int | None:
    """Return the largest size in `range(least, too_large)` that fits, or None if not even `least` does."""
    if not fits(least):
        return None
    larger_sizes = range(least + 1, too_large)
    return least + bisect.bisect_left(larger_sizes, True, key=lambda size: not fits(size))


def largest_within(excess: Callable[[int], float], least: int, most: int, tolerance: float = 0.0) -> int | None:
    """Return the largest size up to `most` whose excess is at most 0, or None if that of `least` is above it.

    The excess must grow with the size. This interpolates, so a nearly linear one takes only a few calls. The result
    may fall short by the share `tolerance`.
    """
    low, low_excess = least, excess(least)
    if low_excess > 0:
        return None
    high, high_excess = most, excess(most)
    if high_excess <= 0:
        return most
    moves_of_one_end = 0  # in a row; positive for the low end
    while high - low > (step := max(int(low * tolerance), 1)):
        if abs(moves_of_one_end) >= 3:  # the excess is far from linear
            size = math.isqrt(low * high)
        else:
            size = int(low + (high - low) * low_excess / (low_excess - high_excess))
        size = max(min(size, high - step), low + step)
        size_excess = excess(size)
        if size_excess <= 0:
            low, low_excess, moves_of_one_end = size, size_excess, max(moves_of_one_end, 0) + 1
        else:
            high, high_excess, moves_of_one_end = size, size_excess, min(moves_of_one_end, 0) - 1
    return low


def workspace(gpu: Hardware, engine: str) -> int:
    """Return the bytes of cuBLAS's workspace, which count among a step's activations whatever its sizes."""
    return int(gpu.workspace or 0) if engine == OURS else 0


def finish_step(
    estimate: Estimate, step: StepSizes, options: Options, omitted: Sequence[str], quant_understood: bool
) -> None:
    """Add the workspace to a step's estimate, and mark it incomplete for whatever is in none of its figures."""
    estimate._tally.activations += workspace(find_hardware(options.hardware), options.engine)
    estimate._omit(omitted)
    estimate._quant_understood = quant_understood
    if step.context and not estimate._tally.kv_cache_bytes:
        estimate._omit([NO_CACHE])
