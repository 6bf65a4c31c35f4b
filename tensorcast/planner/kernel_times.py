"""Adds up the kernels of another engine's step by kind, for `engine_overheads` to turn into the step's time.

A kernel that is measured alone includes fixed costs that a server fuses or overlaps. So each call is split into its
launch, whose time is fitted to whole servers, and the time that grows with its sizes.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Generic, NamedTuple

from tensorcast.config.formats import QUANT_DTYPES
from tensorcast.config.hardware import Hardware
from tensorcast.config.kernel_fits import COLLECTIVE_KINDS
from tensorcast.config.parallel import ParallelConfig
from tensorcast.cost.model.cost_graph import CostGraph, CostOp
from tensorcast.cost.model.fit_selection import FitSelector
from tensorcast.cost.model.kernels import ATTENTION_EFFICIENCY, MODELS, rates_of, regimes
from tensorcast.cost.model.timing import (
    ACTIVATION_BYTES,
    LINEAR_SIZES,
    MAX_DECODE_TOKENS,
    REMEMBERED_CALLS,
    timer_for,
)
from tensorcast.cost.model.work import KernelCall, LinearSizes, Work
from tensorcast.planner.steady_state import Value

# Shares of the datasheet rates, rounded from the fits of single kernels.
STREAM_EFFICIENCY = 0.8
CACHE_EFFICIENCY = 0.85
QUANTIZED_CACHE_EFFICIENCY = 0.65
EXPERTS_EFFICIENCY = 0.7
QUERY_TILE = 16  # the rows that the queries of one KV head are padded to
# To use FP4 tensor cores, the engines also quantize the experts' activations, where that needs no calibrated scale.
WITH_FP4_ACTIVATIONS = {
    dtype.weight_only_scheme: dtype.full_scheme
    for dtype in QUANT_DTYPES.values()
    if dtype.is_fp4 and not dtype.has_global_scale
}
SMALLEST_GEMM = 16, 128, 128
SMALLEST_MESSAGE = 1024
# The host's time for a call, where a GEMM or attention takes 1.
LAUNCH_WEIGHTS = {"stream": 0.5, "rows": 0.5, "quantize": 0, "layout_copy": 0}
DISPATCH_OPS = "tensorcast.pack_rows", "tensorcast.dispatch", "tensorcast.combine"


class KernelTimes(NamedTuple, Generic[Value]):
    """A step's kernels: seconds without their launches, and the launches as counts."""

    weights_s: Value  # linears that are bound by memory
    compute_s: Value  # linears that are bound by compute
    linears: Value
    cache_s: Value  # decode attention
    cache_reads: Value
    attention_s: Value  # prefill attention and recurrent layers, with their launches
    experts_s: Value  # as measured alone, with their launches
    least_experts_s: Value  # at the datasheet's bandwidth
    computing_experts: Value  # the layers of experts that are bound by compute
    expert_layers: Value
    small_s: Value
    all_reduce_s: Value
    all_reduces: Value
    all_reduce_rounds: Value  # log2 of the ranks, for each all-reduce
    exchange_s: Value  # the other collectives
    exchanges: Value
    network_s: Value  # collectives that span nodes, with their launches
    launches: Value  # of all kinds, by LAUNCH_WEIGHTS


NO_KERNELS = KernelTimes[float](*[0.0] * len(KernelTimes._fields))
Parts = dict[str, float]  # some fields of KernelTimes


def with_cache_reads(mixed: KernelTimes[float], decode: KernelTimes[float]) -> KernelTimes[float]:
    """Add a decode step's reads of the cache to a step that already counts its tokens."""
    return mixed._replace(cache_s=mixed.cache_s + decode.cache_s, cache_reads=mixed.cache_reads + decode.cache_reads)


class KernelCounter:
    """Splits the calls of one engine on one GPU."""

    def __init__(self, gpu: Hardware, engine: str) -> None:
        self.gpu = gpu
        self._engine = engine
        self._timer = timer_for(gpu, engine)
        self._fits = FitSelector(gpu, engine)
        self._parts = functools.lru_cache(REMEMBERED_CALLS)(self._split)
        self._gemm_seconds = functools.lru_cache(REMEMBERED_CALLS)(self._time_gemm)

    def count(self, graph: CostGraph, values: Sequence[float], layout: ParallelConfig) -> KernelTimes[float]:
        """Add up the kernels of a graph, at the sizes that `values` gives its terms."""
        sums = NO_KERNELS._asdict()
        for block, runs in Counter(call.block for call in graph.calls).items():
            for call in _block_calls(graph.blocks[block], values, layout):
                for name, amount in self._parts(call).items():
                    sums[name] += runs * amount
                sums["launches"] += runs * LAUNCH_WEIGHTS.get(call.kind, 1)
        return KernelTimes(**sums)

    def _measured(self, call: KernelCall) -> float:
        return self._timer.time([call]).seconds

    def _streaming(self, moved: float) -> float:
        return moved / (self.gpu.bandwidth * STREAM_EFFICIENCY)

    def _split(self, call: KernelCall) -> Parts:
        kind, format, sizes = call
        if kind == "linear":
            return self._linear(format, sizes)
        if kind == "gemm":
            return self._gemm(format, *sizes)
        if kind == "layout_copy":
            return {}
        if kind == "matmul":
            return {"compute_s": self._measured(call)}
        if kind in ("stream", "rows", "quantize"):
            return {"small_s": self._streaming(sizes[0])}
        if kind == "latent_decode":
            return self._cache_read(format, *sizes)
        if kind == "attention" and sizes[1] <= MAX_DECODE_TOKENS:
            batch, tokens, _, keys, heads, kv_heads, width = sizes
            return self._cache_read(format, batch, keys, heads * tokens, kv_heads, width, width)
        if kind == "experts":
            return self._experts(call)
        if kind in COLLECTIVE_KINDS or kind == "send":
            return self._collective(call)
        return {"attention_s": self._measured(call)}

    def _time_gemm(self, format: str, *sizes: float) -> float:
        """Time a GEMM. One on quantized inputs takes the 16-bit fit, because its own includes quantizing them."""
        rates = rates_of(self.gpu, format)
        kinds = tuple(regimes(self._engine, "gemm", sizes))
        fit = self._fits.select(kinds, "bf16" if rates.quantizes_input else format).fit
        return float(MODELS[fit.kind](dict(fit.parameters), rates._replace(quantizes_input=False), *sizes))

    def _gemm(self, format: str, m: float, n: float, k: float) -> Parts:
        format = "bf16" if format == "fp32" else format  # servers run routers in 16 bits
        rows, *rest = SMALLEST_GEMM
        seconds = self._gemm_seconds(format, m, n, k) - self._gemm_seconds(format, min(m, rows), *rest)
        rates = rates_of(self.gpu, format)
        is_computing = 2 * m / rates.peak > rates.bytes_per_value / rates.bandwidth
        return {"compute_s" if is_computing else "weights_s": max(seconds, 0.0), "linears": 1}

    def _linear(self, format: str, sizes: Sequence[float]) -> Parts:
        """Other engines merge sibling weights into one GEMM, and run the norm and the activation on their own."""
        linear = LinearSizes(*sizes[:LINEAR_SIZES])
        channels = sum(sizes[LINEAR_SIZES:])
        has_epilogue = bool(linear.activation or linear.gated)
        values = linear.tokens * (2 * linear.k * linear.norm + 1.5 * channels * has_epilogue)
        small = {"small_s": self._streaming(values * ACTIVATION_BYTES)}
        return self._gemm(format, linear.tokens, channels, linear.k) | small

    def _cache_read(
        self, format: str, batch: float, keys: float, queries: float, kv_heads: float, width: float, cached_width: float
    ) -> Parts:
        bytes_per_value = rates_of(self.gpu, format).bytes_per_value
        efficiency = CACHE_EFFICIENCY if bytes_per_value >= 2 else QUANTIZED_CACHE_EFFICIENCY
        memory = batch * kv_heads * keys * cached_width * bytes_per_value / (self.gpu.bandwidth * efficiency)
        flops = 2 * batch * max(queries, QUERY_TILE * kv_heads) * keys * width
        compute = flops / (self.gpu.bf16 * ATTENTION_EFFICIENCY)
        return {"cache_s": (memory**3 + compute**3) ** (1 / 3), "cache_reads": 1}

    def _experts(self, call: KernelCall) -> Parts:
        if self.gpu.fp4:
            call = call._replace(format=WITH_FP4_ACTIVATIONS.get(call.format, call.format))
        if call.format == "fp8" and not self._fits.has_own("experts", "fp8"):
            # The one measured kernel for a single scale is slow on Hopper, which says nothing of other engines'.
            call = min(call, call._replace(format="fp8_block"), key=self._measured)
        tokens, hidden, intermediate, top_k, count, share, _ = call.sizes
        rates = rates_of(self.gpu, call.format)
        expert_size = 3 * hidden * intermediate
        chosen = count * (1 - (1 - min(top_k / count, 1)) ** tokens)
        memory = max(chosen * share, 1) * expert_size * rates.bytes_per_value / rates.bandwidth
        compute = 2 * tokens * top_k * share * expert_size / (rates.peak * EXPERTS_EFFICIENCY)
        return {
            "experts_s": self._measured(call),
            "least_experts_s": max(memory, compute),
            "computing_experts": compute > memory,
            "expert_layers": 1,
        }

    def _collective(self, call: KernelCall) -> Parts:
        _, ranks, stride = call.sizes
        seconds = self._measured(call)
        if ranks * stride > self.gpu.gpus_per_node:
            return {"network_s": seconds}
        growing = max(seconds - self._measured(call._replace(sizes=(SMALLEST_MESSAGE, ranks, stride))), 0.0)
        if call.kind == "all_reduce":
            return {"all_reduce_s": growing, "all_reduces": 1, "all_reduce_rounds": math.log2(ranks)}
        return {"exchange_s": growing, "exchanges": 1}


def _calls_of(work: Work, values: Sequence[float]) -> list[KernelCall]:
    """Return the calls of an op that launch something at these sizes."""
    if not work.calls:
        sized = work.map_sizes(lambda term: values[int(term)])
        return [call for call in sized.kernel_calls() if call.sizes[0]]
    launched = [call for call in work.calls if values[int(call.sizes[0])]]
    return [KernelCall(kind, format, tuple(values[int(term)] for term in sizes)) for kind, format, sizes in launched]


def _block_calls(block: Sequence[CostOp], values: Sequence[float], layout: ParallelConfig) -> list[KernelCall]:
    """Return the calls that another engine makes for a block of ops.

    Where all ranks of the experts have the same tokens, our graph gives each rank a part of them to dispatch. Other
    engines run each rank's experts on all of them, and sum the results in an all-reduce.
    """
    ranks = layout.tensor_parallel_size
    has_same_tokens = layout.expert_parallel_size > 1 and layout.stage_size == ranks and not layout.sequence_parallel
    ops = [op for op in block if not (has_same_tokens and op.name in DISPATCH_OPS)]
    calls = [call for op in ops for call in _calls_of(op.work, values)]
    experts = [call for call in calls if call.kind == "experts"]
    if not (has_same_tokens and experts):
        return calls

    def is_exchange(call: KernelCall) -> bool:
        return call.kind in COLLECTIVE_KINDS and (call.kind, call.sizes[1]) != ("all_reduce", ranks)

    outputs = [tokens * hidden * ACTIVATION_BYTES for tokens, hidden, *_ in (call.sizes for call in experts)]
    all_reduces = [KernelCall("all_reduce", "bf16", (size, ranks, 1)) for size in outputs]
    return [call for call in calls if not is_exchange(call)] + all_reduces


@functools.lru_cache(maxsize=32)
def counter_for(gpu: Hardware, engine: str) -> KernelCounter:
    """Return a shared counter, which remembers the calls that it has split."""
    return KernelCounter(gpu, engine)
