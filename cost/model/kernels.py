"""How long a kernel takes: one timing model for each kind of kernel, with a few physical parameters.

A model takes its fitted parameters `p`, the GPU's rates for a format, and the sizes of one call. It returns seconds.
Sizes are numbers in an estimate, and arrays while fitting. config/kernel_fits.py lists each kind's parameters.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorcast.config.hardware import Hardware
from tensorcast.config.kernel_choice import FEW_TOKENS, GEMV_TOKENS, SCAN_CHUNK, choose_attention, choose_experts
from tensorcast.config.kernel_fits import COLLECTIVE_KINDS, KERNEL_FORMATS

Parameters = Mapping[str, float]
Values = float | NDArray[np.float64]
OURS = "tensorcast"  # the name of our own engine
US = 1e-6  # a microsecond
# The output tiles that a GEMM may use, and the area of the largest.
TILE_ROWS, TILE_COLUMNS = np.array([(64, 32), (64, 64), (64, 128), (128, 64), (128, 128), (128, 256), (256, 128)]).T
TILE_AREAS = TILE_ROWS * TILE_COLUMNS
LARGEST_TILE = 128 * 256
ATTENTION_EFFICIENCY = 0.6  # attention's share of the tensor cores' peak, rounded from the fits of single kernels
NARROW_HEAD = 64
USUAL_HEAD = 160  # at most; a larger head no longer fits the tiles of 128
SCAN_STATE = 128 * 128  # the values of a usual head's state


class Rates(NamedTuple):
    """A GPU's datasheet figures for one format."""

    bandwidth: float
    peak: float  # FLOPs a second of the tensor core that multiplies this format
    sms: int
    link: Values
    bytes_per_value: float  # of a weight or a cached value, with its share of the scales
    quantizes_input: bool


def rates_of(gpu: Hardware, format: str) -> Rates:
    tensor_core, bytes_per_value, quantizes_input = KERNEL_FORMATS[format]
    peak = gpu.peak_flops(tensor_core)
    return Rates(gpu.bandwidth, peak, gpu.sms, gpu.link_in_node, bytes_per_value, quantizes_input)


def _overlapped(a: Values, b: Values, p: Parameters) -> Values:
    """Combine two times that partly overlap. An `overlap` of 1 gives their sum, and a large one gives the longer."""
    longer = np.maximum(np.maximum(a, b), 1e-30)
    return longer * ((a / longer) ** p["overlap"] + (b / longer) ** p["overlap"]) ** (1 / p["overlap"])


def _memory_time(moved: Values, p: Parameters, gpu: Rates) -> Values:
    return moved / (gpu.bandwidth * p["memory"])


def _compute_time(flops: Values, p: Parameters, gpu: Rates) -> Values:
    return flops / (gpu.peak * p["compute"])


def _occupancy_limited(moved: Values, programs: Values, p: Parameters, gpu: Rates) -> Values:
    """Return the time to move some bytes. With fewer programs than SMs, part of the bandwidth is unused."""
    return _memory_time(moved, p, gpu) * (1 + p["idle_sms"] * np.log1p(gpu.sms / programs))


def stream(p: Parameters, gpu: Rates, moved: Values) -> Values:
    """Time a memory-bound kernel, such as a norm."""
    return _overlapped(p["launch_us"] * US, _memory_time(moved, p, gpu), p)


def _gemm_bytes(gpu: Rates, m: Values, n: Values, k: Values) -> Values:
    return n * k * gpu.bytes_per_value + 2 * m * (k + n)


def gemm(p: Parameters, gpu: Rates, m: Values, n: Values, k: Values) -> Values:
    """Time a tensor-core GEMM of x[m, k] and W[n, k], in whole waves of the tile that suits it best."""
    rows = np.asarray(m, float)[..., None]
    columns = np.asarray(n, float)[..., None]
    tiles = np.ceil(rows / TILE_ROWS) * np.ceil(columns / TILE_COLUMNS)
    waves = np.where(tiles < gpu.sms, tiles / gpu.sms, np.ceil(tiles / gpu.sms))  # with few tiles, K is split
    padded_outputs = (waves * gpu.sms * TILE_AREAS * (LARGEST_TILE / TILE_AREAS) ** p["small_tiles"]).min(-1)
    compute = _compute_time(2 * padded_outputs * k, p, gpu)

    programs = np.ceil(m / 128) * np.ceil(n / 32)
    memory = _occupancy_limited(_gemm_bytes(gpu, m, n, k), programs, p, gpu)
    activations = m * (k if gpu.quantizes_input else n)
    extra_passes = (p["activations"] * activations + p["unpacking"] * n * k) / gpu.bandwidth
    fixed_us = p["launch_us"] + p["serial_us"] * np.sqrt(k / 256) + p["split_us"] * np.log2(np.minimum(m, 128))
    return fixed_us * US + extra_passes + _overlapped(memory, compute, p)


def few_gemm(p: Parameters, gpu: Rates, m: Values, n: Values, k: Values) -> Values:
    """Time a GEMM of a few tokens, in which the weights fill the tensor core's rows and each program loops over K."""
    memory = _occupancy_limited(_gemm_bytes(gpu, m, n, k), np.ceil(n / 32), p, gpu)
    padded_tokens = p["row_tile"] + 2 ** np.ceil(np.log2(np.maximum(m, 16)))
    compute = _compute_time(2 * padded_tokens * n * k, p, gpu)
    fixed_us = p["launch_us"] + p["serial_us"] * np.sqrt(k / 256) + p["split_us"] * np.log2(m)
    return fixed_us * US + _overlapped(memory, compute, p)


def gemv(p: Parameters, gpu: Rates, m: Values, n: Values, k: Values) -> Values:
    """Time a GEMV, which streams the weights past one token. For narrow formats, `memory` includes unpacking them."""
    return p["serial_us"] * US + stream(p, gpu, n * k * gpu.bytes_per_value)


def decode(
    p: Parameters,
    gpu: Rates,
    batch: Values,
    keys: Values,
    queries: Values,
    kv_heads: Values,
    width: Values,
    cached_width: Values,
) -> Values:
    """Time decode attention, which splits the keys among programs.

    Each of a sequence's `queries` spends 2 * `width` FLOPs on a key. A key takes `cached_width` values in the KV cache.
    """
    sequence_heads = batch * kv_heads
    padded_queries = np.maximum(queries / kv_heads, p["row_tile"])
    splits = np.clip(gpu.sms / sequence_heads, 1, np.maximum(keys / 128, 1))
    programs = sequence_heads * splits

    cache_bytes = sequence_heads * keys * cached_width * gpu.bytes_per_value
    memory = _occupancy_limited(cache_bytes + batch * queries * width * 2 * p["activations"], programs, p, gpu)
    compute = _compute_time(2 * np.maximum(programs, gpu.sms) / splits * padded_queries * keys * width, p, gpu)
    program_us = p["program_us"] * sequence_heads / gpu.sms * width / 256
    serial_us = p["serial_us"] * np.minimum(keys / 128, 4) * width / 256
    fixed_us = p["launch_us"] + program_us + p["split_us"] * np.log2(splits) + serial_us
    return fixed_us * US + _overlapped(memory, compute, p)


def prefill(
    p: Parameters,
    gpu: Rates,
    batch: Values,
    tokens: Values,
    visible_keys: Values,
    heads: Values,
    kv_heads: Values,
    width: Values,
) -> Values:
    """Time prefill attention, in which a query sees `visible_keys` on average.

    A program takes 128 queries. Under a causal mask the last program sees the most keys, and may finish last.
    """
    tile = np.minimum(np.maximum(tokens, p["row_tile"]), 128)
    programs = batch * heads * np.ceil(tokens / 128)
    keys_per_sm = programs * (visible_keys + tile / 2) / gpu.sms
    keys_of_last_program = np.minimum(2 * visible_keys, visible_keys + tokens / 2) * p["skew"]
    flops = 2 * _overlapped(keys_per_sm, keys_of_last_program, p) * tile * width * gpu.sms
    narrow_head_penalty = np.maximum(256 / width, 1) ** p["small_tiles"]
    compute = _compute_time(flops, p, gpu) * narrow_head_penalty

    memory = _memory_time(batch * tokens * width * (2 * heads + p["activations"] * kv_heads), p, gpu)
    fixed_us = p["launch_us"] + p["program_us"] * programs / gpu.sms * width / 256 + p["serial_us"] * width / 256
    return fixed_us * US + _overlapped(memory, compute, p)


def experts(
    p: Parameters,
    gpu: Rates,
    tokens: Values,
    hidden: Values,
    intermediate: Values,
    top_k: Values,
    count: Values,
    share: Values,
    skewed: Values,
) -> Values:
    """Time one rank's `share` of `count` gated experts. If routing is `skewed`, it is the busiest rank."""
    imbalance = share ** -(p["skew"] * skewed)
    pairs = tokens * top_k * np.minimum(share * imbalance, 1)
    expert_size = 3 * hidden * intermediate
    independent_tokens = tokens ** (1 - p["small_tiles"] * skewed / 3)
    chosen_experts = count * (1 - (1 - np.minimum(top_k / count, 1)) ** independent_tokens)
    local_experts = np.maximum(np.minimum(chosen_experts * share * imbalance, count * share), 1)

    weight_bytes = local_experts * expert_size * gpu.bytes_per_value
    memory = _occupancy_limited(weight_bytes, local_experts * intermediate / 32, p, gpu)
    compute = _compute_time(2 * (pairs + local_experts * p["row_tile"]) * expert_size, p, gpu)
    extra_values = p["activations"] * pairs * (hidden + intermediate) + p["sorting"] * tokens * top_k * hidden
    fixed_us = p["launch_us"] + p["serial_us"] * hidden / 1024
    return fixed_us * US + extra_values * 2 / gpu.bandwidth + _overlapped(memory, compute, p)


def _scan_bytes(
    gpu: Rates, tokens: Values, heads: Values, key_heads: Values, key_size: Values, value_size: Values
) -> tuple[Values, Values]:
    """Return the bytes that one sequence moves: for its fp32 state, and for its queries, keys, values and results."""
    activations = 2 * tokens * (key_heads * key_size + heads * value_size) * gpu.bytes_per_value
    return 8 * heads * key_size * value_size, activations


def scan_step(
    p: Parameters,
    gpu: Rates,
    sequences: Values,
    tokens: Values,
    heads: Values,
    key_heads: Values,
    key_size: Values,
    value_size: Values,
) -> Values:
    """Time a scan that takes its tokens one by one. The first token hides behind the state's way to and from memory."""
    state, activations = _scan_bytes(gpu, tokens, heads, key_heads, key_size, value_size)
    waves = np.maximum(sequences * heads * key_size * value_size / (SCAN_STATE * gpu.sms), 1)
    later_tokens_us = p["program_us"] * waves * np.maximum(tokens - 1, 0)
    return later_tokens_us * US + stream(p, gpu, sequences * (state + activations))


def scan_chunks(
    p: Parameters,
    gpu: Rates,
    sequences: Values,
    tokens: Values,
    heads: Values,
    key_heads: Values,
    key_size: Values,
    value_size: Values,
) -> Values:
    """Time a scan by chunks. A sequence's chunks follow each other, so with few heads their number sets the time."""
    chunks = np.ceil(tokens / SCAN_CHUNK)
    state, activations = _scan_bytes(gpu, tokens, heads, key_heads, key_size, value_size)
    products = 3 * key_size * value_size + 2 * SCAN_CHUNK * (key_size + value_size)
    compute = _compute_time(2 * sequences * heads * chunks * SCAN_CHUNK * products, p, gpu)
    serial = p["serial_us"] * US * chunks * np.sqrt(key_size / 128)
    memory = _memory_time(sequences * (state + p["activations"] * activations), p, gpu)
    program_us = p["program_us"] * sequences * heads / gpu.sms
    return program_us * US + _overlapped(p["launch_us"] * US + serial, memory + compute, p)


def conv(p: Parameters, gpu: Rates, sequences: Values, tokens: Values, channels: Values, width: Values) -> Values:
    """Time a short causal convolution. Each sequence also reads and writes its last `width` - 1 inputs."""
    moved = 2 * sequences * (tokens + p["activations"] * (width - 1)) * channels * gpu.bytes_per_value
    return p["serial_us"] * US * np.minimum(tokens, 8) + stream(p, gpu, moved)


def collective(p: Parameters, gpu: Rates, sent: Values, ranks: Values) -> Values:
    """Time a collective in which a rank sends `sent` bytes over one link.

    It starts `serial_us` later once each peer's chunk outgrows `eager_kb`. A message that is longer on the wire than
    `bulk_us` is pipelined, and filling the pipeline takes the geometric mean of that length and `fill_us`.
    """
    chunk_kb = sent / np.maximum(ranks - 1, 1) / 1024
    rendezvous_us = p["serial_us"] * chunk_kb**2 / (chunk_kb**2 + p["eager_kb"] ** 2)
    start_us = p["launch_us"] + p["step_us"] * (ranks - 1) + rendezvous_us
    wire_us = sent / gpu.link / US * (1 + p["few_ranks"] / ranks)
    filling_us = np.sqrt(wire_us * p["fill_us"]) * wire_us**3 / (wire_us**3 + p["bulk_us"] ** 3)
    return (start_us + wire_us / p["link"] + filling_us) * US


def sustained(p: Parameters, gpu: Rates, burst_us: Values) -> Values:
    """Time a GEMM that runs without a pause, given its time in a short burst. The power limit lowers the clock."""
    return burst_us * US / p["clock"]


MODELS: dict[str, Callable[..., Values]] = {
    "stream": stream,
    "gemm": gemm,
    "few_gemm": few_gemm,
    "gemv": gemv,
    "decode": decode,
    "wide_decode": decode,
    "latent_decode": decode,
    "prefill": prefill,
    "narrow_prefill": prefill,
    "wide_prefill": prefill,
    "latent_prefill": prefill,
    "experts": experts,
    "few_experts": experts,
    "delta_step": scan_step,
    "ssd_step": scan_step,
    "delta_chunks": scan_chunks,
    "ssd_chunks": scan_chunks,
    "conv_step": conv,
    "conv": conv,
    "sustained": sustained,
    **dict.fromkeys(COLLECTIVE_KINDS, collective),
}


def regimes(engine: str, kind: str, sizes: Sequence[float]) -> list[str]:
    """Return the kinds of fit that can time a call, the most specific first.

    Other engines are assumed to change kernels at about the sizes where ours does.
    """
    if kind == "gemm":
        tokens = sizes[0]
        if tokens <= GEMV_TOKENS:
            return ["gemv", "few_gemm", kind]
        if tokens <= FEW_TOKENS:
            return ["few_gemm", kind]
    elif kind == "decode":
        _, _, queries, kv_heads, _, _ = sizes
        if choose_attention(queries / kv_heads) == "prefill":
            return ["wide_decode", kind]
    elif kind == "prefill" and engine != OURS:  # they compile a kernel with its own tiles for each head size
        head_size = sizes[-1] / 2
        if head_size <= NARROW_HEAD:
            return ["narrow_prefill", kind]
        if head_size > USUAL_HEAD:
            return ["wide_prefill", kind]
    elif kind == "experts":
        tokens, _, _, top_k, _, share, _ = sizes
        if choose_experts(tokens * top_k, share if engine == OURS else 1) == "gemv":
            return ["few_experts", kind]
    return [kind]
