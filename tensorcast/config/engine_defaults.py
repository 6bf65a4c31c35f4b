"""The engine's defaults, the sizes of its steps, and the check of its settings.

The planner and the command line share them with the engine, and need no torch here.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from tensorcast.config.hardware import Hardware
from tensorcast.utils.errors import TensorcastError, require_count

BLOCK_SIZE = 16  # tokens in a block of the paged KV cache
MAX_BLOCK_SIZE = 2**16
PREFILL_CHUNK = 512  # the most prefill tokens in a step on a CPU, and the least that is chosen for a GPU
MAX_PREFILL_CHUNK = 4096  # the most that is chosen, because every decoding request waits for the whole step
MAX_BATCH = 256  # the most requests that run at once
MAX_REQUESTS = 2**16  # the largest `max_batch`
MAX_LENGTH = 2**20  # tokens in one request, whatever the model allows
MIN_LOGITS = 256  # rows of logits in a step, so that a prompt's logprobs come quickly in an engine of any size
MAX_PREFILLS = 32  # the most prompts that have tokens in one step
GPU_MEMORY_UTILIZATION = 0.95  # the share of the free memory that the KV cache and the steps' working memory take
MATH_PER_WEIGHT_READ = 4  # a full chunk's matrix products take at least this many times as long as reading the weights
MIN_DEMAND_MET = 5 / 6  # a chunk that falls this little short of the load is faster than one of twice the size
WORKING_MEMORY_SHARE = 0.1  # of the memory beside the weights, the most that a chosen chunk takes from the KV cache


class MatrixWork(NamedTuple):
    """What the linears and experts of one rank do in a step of many tokens."""

    weight_bytes: int
    bytes_per_step: int  # moved whatever the token count: the weights, and any dequantized copy of them
    flops_per_token: Mapping[str, int]  # by the kind of tensor core; the output head is left out
    working_bytes_per_token: int  # of the op that needs most


class PrefillChunks(NamedTuple):
    """The range of the most prefill tokens in a step. A chunk that the user gives is both ends."""

    least: int
    most: int

    def for_load(self, tokens_per_step: float) -> int:
        """Return the chunk beside decodes, for a load whose mean step must have this many tokens to keep up.

        A step reads the weights anyway, so its first few hundred tokens are nearly free. The smallest chunk that keeps
        up spreads the prompts over the most steps. It also stalls the decoding requests least.
        """
        chunk = self.least
        while chunk < min(MIN_DEMAND_MET * tokens_per_step, self.most):
            chunk *= 2
        return min(chunk, self.most)


SMALLEST_CHUNKS = PrefillChunks(PREFILL_CHUNK, PREFILL_CHUNK)


def choose_prefill_chunks(work: MatrixWork, gpu: Hardware) -> PrefillChunks:
    """Return the default range of prefill chunks, whose ends are powers of two.

    Each step reads all weights, so a chunk must have enough tokens to pay for that. A mixture of experts needs more of
    them, because a token uses few of the weights. The largest chunk leaves little of a step's time to that reading.
    """
    token_s = sum(flops / gpu.peak_flops(tensor_core) for tensor_core, flops in work.flops_per_token.items())
    if not token_s:
        return SMALLEST_CHUNKS
    break_even_tokens = work.bytes_per_step / gpu.bandwidth / token_s

    # The working memory is held twice: by eager steps, and by the pool of the CUDA graphs.
    room = WORKING_MEMORY_SHARE * (gpu.memory - work.weight_bytes)
    affordable = room / (2 * work.working_bytes_per_token) - MAX_BATCH

    def chunk_of(wanted: float) -> int:
        chunk = PREFILL_CHUNK
        while chunk < wanted and 2 * chunk <= min(affordable, MAX_PREFILL_CHUNK):
            chunk *= 2
        return chunk

    # `prefill_budget` may give decodes part of a chunk.
    return PrefillChunks(chunk_of(break_even_tokens), chunk_of(MATH_PER_WEIGHT_READ * break_even_tokens + MAX_BATCH))


def _size_step(num_tokens: int) -> int:
    """Return the distance between the padded sizes near this number of tokens."""
    next_power_of_two = 1 << (num_tokens - 1).bit_length()
    if num_tokens <= 64:
        return next_power_of_two
    if num_tokens <= 256:
        return next_power_of_two // 4
    return max(128, next_power_of_two // 16)


def padded_size(num_tokens: int) -> int:
    """Round up to a CUDA graph size.

    The sizes are the powers of two up to 64, then 96, 128, 192 and 256, the multiples of 128 up to 2048, and eight for
    each doubling above that.
    """
    step = _size_step(num_tokens)
    return -(-num_tokens // step) * step


@functools.lru_cache(maxsize=4096)
def prefill_budget(num_decodes: int, prefill_chunk: int) -> int:
    """Return the token budget of chunked prefill: the whole chunk, or a little less where that avoids padding."""
    total = num_decodes + prefill_chunk
    size = padded_size(total)
    trimmed = size - _size_step(total) - num_decodes
    return trimmed if size > total and 2 * trimmed >= prefill_chunk else prefill_chunk


def check_engine_sizes(
    max_batch: object, cache_tokens: object, prefill_chunk: object, block_size: object, prefix_cache: object
) -> None:
    """Raise if one of the engine's settings has the wrong type or is out of range."""
    require_count("max_batch", max_batch)
    require_count("block_size", block_size, most=MAX_BLOCK_SIZE)
    if cache_tokens is not None:
        require_count("cache_tokens", cache_tokens)
    if prefill_chunk is not None:
        require_count("prefill_chunk", prefill_chunk)
    if not isinstance(prefix_cache, bool):
        raise TensorcastError(f"prefix_cache must be True or False, not {prefix_cache!r}")
