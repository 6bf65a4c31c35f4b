"""Times our kernels on this GPU over a grid of shapes, for `tensorcast calibrate`. No shape is taken from a model."""

import copy
import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorcast._compat.fx_nodes import OpOverload
from tensorcast.config.formats import QUANT_DTYPES, SCHEMES, QuantFormat, Scheme
from tensorcast.cost.calibration.tables import LATENT, ROPE, Family, Sample, Samples
from tensorcast.cost.model.kernels import OURS
from tensorcast.graph.nodes import tensors_in
from tensorcast.kernels.registry import implementation_for
from tensorcast.ops.attention import (
    AttentionArgs,
    LatentAttentionArgs,
    LatentProjection,
    attention,
    latent_attention,
    mask_spans,
)
from tensorcast.ops.linear import FusedLinearArgs, Linear, fused_linear
from tensorcast.ops.moe import ExpertWeights, Gate, MoEArgs, moe
from tensorcast.ops.norm import RMSNormArgs, rms_norm
from tensorcast.ops.quantize import quantize_rows
from tensorcast.ops.recurrent_conv import paged_causal_conv
from tensorcast.ops.recurrent_delta import paged_gated_delta_rule
from tensorcast.ops.recurrent_ssd import paged_ssd_scan
from tensorcast.tools.bench.recurrent_calls import Heads, Step, conv_call, delta_rule_call, moved_bytes, ssd_call
from tensorcast.tools.bench.timing import COLD_BYTES, time_in_graph, time_sustained
from tensorcast.utils import progress
from tensorcast.utils.errors import TensorcastError, require_choice
from tensorcast.weights.quantized import QuantizedWeight, quantize_weight

CALLS = 12  # in a row, so that each kernel starts while the one before ends, as in a model
COOLDOWN_S = 0.3
MAX_COMPILE_WORKERS = 15
WORKER_GPU_BYTES = 2**32
UNUSED_SLOTS = 256  # at the end of each KV cache
LATENT_HEAD_SIZE = 128

# The grid. A GEMM's shape is its weight's rows and columns.
GEMM_SHAPES = [
    (1024, 1024),
    (3072, 2048),
    (2048, 6144),
    (5120, 5120),
    (10240, 3072),
    (4096, 14336),
    (28672, 4096),
    (65536, 2048),
]
GEMM_TOKENS = 1, 3, 16, 24, 32, 64, 96, 384, 1536, 4096
MORE_GEMV_SHAPES = [(512, 4096), (8192, 8192), (16384, 1024), (2560, 9728)]
MOE_SHAPES = [(2048, 512, 8, 96), (3072, 1024, 4, 64), (4096, 3072, 2, 8)]  # hidden, intermediate, top-k, experts
MOE_TOKENS = 1, 2, 4, 12, 40, 160, 640, 2560, 8192
HEAD_SHAPES = [(24, 8, 128), (48, 4, 128), (32, 8, 64)]  # heads, KV heads, head size
DECODE_STEPS = list(itertools.product((1, 3, 12, 48), (200, 900, 3000, 12000)))  # batch, keys
PREFILL_STEPS = list(itertools.product((1, 3), (128, 384, 1024, 2560, 4096, 8192)))  # batch, tokens
SCAN_HEADS = {  # heads, key heads, key size, value size
    "delta": [(8, 4, 128, 128), (40, 20, 128, 128), (24, 24, 64, 128)],
    "ssd": [(16, 2, 128, 64), (96, 4, 128, 64), (48, 1, 64, 64)],
}
CONV_SHAPES = [(1536, 4), (9216, 4), (4096, 3)]  # channels, width
RECURRENT_DECODES = [(batch, 1) for batch in (1, 3, 12, 48, 160)]  # sequences, tokens
RECURRENT_PREFILLS = [(1, 48), (1, 384), (1, 1536), (1, 6144), (3, 1024), (12, 24), (12, 320)]

FORMATS = {"bf16": Scheme(QuantFormat()), **SCHEMES}
# Schemes with FP4 activations run on the weight-only kernels, and so need no samples of their own.
GEMM_FORMATS = [name for name, scheme in FORMATS.items() if not scheme.activations.is_4bit]
FP4_MOE_FORMAT = next(dtype.weight_only_scheme for dtype in QUANT_DTYPES.values() if dtype.has_exponent_scales)
MOE_FORMATS = "bf16", "fp8", "fp8_block", "w4a16", FP4_MOE_FORMAT


class Job(NamedTuple):
    """One point of the grid. The sizes are those that the cost model's formula for this kind of kernel takes."""

    kind: str
    format: str
    sizes: tuple[float, ...]


class Calls(NamedTuple):
    """An op, and several sets of arguments to rotate through so that none stays in the L2 cache."""

    op: OpOverload
    arguments: Sequence[Sequence[object]]


def draw(*shape: int) -> Tensor:
    """Return random bf16 values on the GPU."""
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _copies(size: float) -> range:
    """Return a range over as many copies of an operand of this many bytes as keep it out of the L2 cache."""
    return range(min(int(COLD_BYTES / size) + 1, 2 * CALLS))


@functools.lru_cache(maxsize=2)
def _weights(format: str, *shape: int) -> list[QuantizedWeight]:
    values = draw(*shape) * shape[-1] ** -0.5
    weight = QuantizedWeight(values, None) if format == "bf16" else quantize_weight(values, FORMATS[format])
    return [copy.deepcopy(weight) for _ in _copies(weight.qweight.nbytes)]


def _stream_calls(format: str, moved: int) -> Calls:
    """Return norms that read and write this many bytes in all."""
    width = 2048
    rows = moved // 4 // width
    calls = [RMSNormArgs(draw(rows, width), draw(width), eps=1e-6, round_first=True) for _ in _copies(moved)]
    return Calls(rms_norm, [call.flat() for call in calls])


def _gemm_calls(format: str, m: int, n: int, k: int) -> Calls:
    weight_format = str(FORMATS[format].weights)
    x_format = str(FORMATS[format].inputs)
    x, x_scale = quantize_rows(draw(m, k), x_format) if x_format else (draw(m, k), None)
    linears = [
        Linear(x, x_scale, w.qweight, w.scales, w.zeros, w.global_scale, format=weight_format, x_format=x_format)
        for w in _weights(format, n, k)
    ]
    return Calls(fused_linear, [FusedLinearArgs.from_linears([linear], torch.bfloat16).flat() for linear in linears])


def _expert_weights(format: str, *shape: int) -> ExpertWeights[Tensor]:
    weight = _weights(format, *shape)[0]
    scheme = FORMATS[format]
    return ExpertWeights(
        weight.qweight,
        weight.scales,
        weight.zeros,
        weight.global_scale,
        format=str(scheme.weights),
        x_format=str(scheme.inputs),
    )


def _moe_calls(format: str, tokens: int, hidden: int, intermediate: int, top_k: int, experts: int, *_: float) -> Calls:
    up = _expert_weights(format, experts, 2 * intermediate, hidden)
    down = _expert_weights(format, experts, hidden, intermediate)
    routes = [torch.rand(tokens, experts, device="cuda").topk(top_k) for _ in range(CALLS)]
    x = draw(tokens, hidden)
    return Calls(moe, [MoEArgs(x, ids, weights, up, down, Gate("silu")).flat() for weights, ids in routes])


def _decode_mask(keys: int) -> Tensor:
    return (torch.arange(keys + UNUSED_SLOTS, device="cuda") < keys)[None, None, None]


def _decode_calls(format: str, batch: int, keys: int, heads: int, kv_heads: int, width: int, stored: int) -> Calls:
    """`width` is a key's size plus a value's, and `stored` is how many of those numbers the KV cache holds."""
    q = draw(batch, heads, 1, width // 2)
    mask = _decode_mask(keys)
    spans = mask_spans(mask)
    calls = []
    for _ in _copies(2 * batch * kv_heads * keys * stored):
        k, v = draw(2, batch, kv_heads, keys + UNUSED_SLOTS, width // 2)
        calls.append(AttentionArgs(q, k, v, mask, spans, scale=0.1, causal=False).flat())
    return Calls(attention, calls)


def _latent_decode_calls(format: str, batch: int, keys: int, heads: int, *_: int) -> Calls:
    q, q_rope = draw(batch, heads, 1, LATENT_HEAD_SIZE + ROPE).split(LATENT_HEAD_SIZE, -1)
    mask = _decode_mask(keys)
    spans = mask_spans(mask)
    projection = LatentProjection(draw(heads * 2 * LATENT_HEAD_SIZE, LATENT) * LATENT**-0.5)
    calls = [
        LatentAttentionArgs(
            q=q,
            latent=draw(batch, 1, keys + UNUSED_SLOTS, LATENT),
            k_rope=draw(batch, 1, keys + UNUSED_SLOTS, ROPE),
            mask=mask,
            spans=spans,
            scale=0.07,
            causal=False,
            q_rope=q_rope,
            latent_scales=None,
            rope_scales=None,
            projection=projection,
        )
        for _ in _copies(2 * batch * keys * LATENT)
    ]
    return Calls(latent_attention, [call.flat() for call in calls])


def _prefill_calls(format: str, batch: int, tokens: int, seen: float, heads: int, kv_heads: int, width: int) -> Calls:
    q, k, v = (draw(batch, count, tokens, width // 2) for count in (heads, kv_heads, kv_heads))
    return Calls(attention, [AttentionArgs(q, k, v, mask=None, spans=None, scale=0.1, causal=True).flat()])


def _recurrent_calls(op: OpOverload, build: Callable[[], Any]) -> Calls:
    first = build()
    return Calls(op, [first.flat(), *(build().flat() for _ in _copies(moved_bytes(first))[1:])])


def _delta_rule_calls(format: str, sequences: int, tokens: int, *heads: int) -> Calls:
    step = Step.of(sequences, tokens)
    return _recurrent_calls(paged_gated_delta_rule, lambda: delta_rule_call(draw, step, Heads(*heads)))


def _ssd_calls(format: str, sequences: int, tokens: int, *heads: int) -> Calls:
    return _recurrent_calls(paged_ssd_scan, lambda: ssd_call(draw, Step.of(sequences, tokens), Heads(*heads)))


def _conv_calls(format: str, sequences: int, tokens: int, channels: int, width: int) -> Calls:
    return _recurrent_calls(paged_causal_conv, lambda: conv_call(draw, Step.of(sequences, tokens), channels, width))


CALLS_BY_KIND: dict[str, Callable[..., Calls]] = {
    "stream": _stream_calls,
    "gemm": _gemm_calls,
    "experts": _moe_calls,
    "decode": _decode_calls,
    "latent_decode": _latent_decode_calls,
    "prefill": _prefill_calls,
    **dict.fromkeys(("delta_step", "delta_chunks"), _delta_rule_calls),
    **dict.fromkeys(("ssd_step", "ssd_chunks"), _ssd_calls),
    **dict.fromkeys(("conv_step", "conv"), _conv_calls),
}


def _job_groups() -> Iterator[list[Job]]:
    """Yield the grid in groups of jobs that share their weights and most of their kernels."""
    for format, shape in itertools.product(MOE_FORMATS, MOE_SHAPES):
        yield [Job("experts", format, (tokens, *shape, 1, 0)) for tokens in MOE_TOKENS]
    for heads, kv_heads, size in HEAD_SHAPES:
        yield [Job("decode", "bf16", (*step, heads, kv_heads, 2 * size, 2 * size)) for step in DECODE_STEPS]
        yield [
            Job("prefill", "bf16", (batch, tokens, (tokens + 1) / 2, heads, kv_heads, 2 * size))
            for batch, tokens in PREFILL_STEPS
        ]
    for heads in 16, 128:
        widths = 2 * LATENT + ROPE, LATENT + ROPE
        yield [Job("latent_decode", "bf16", (*step, heads, 1, *widths)) for step in DECODE_STEPS]
    for name, shapes in SCAN_HEADS.items():
        for scan_heads in shapes:
            yield [Job(f"{name}_step", "bf16", (*step, *scan_heads)) for step in RECURRENT_DECODES]
            yield [Job(f"{name}_chunks", "bf16", (*step, *scan_heads)) for step in RECURRENT_PREFILLS]
    for filters in CONV_SHAPES:
        yield [Job("conv_step", "bf16", (*step, *filters)) for step in RECURRENT_DECODES]
        yield [Job("conv", "bf16", (*step, *filters)) for step in RECURRENT_PREFILLS]
    for format in GEMM_FORMATS:
        for n, k in GEMM_SHAPES:
            yield [Job("gemm", format, (m, n, k)) for m in GEMM_TOKENS]
        yield [Job("gemm", format, (1, n, k)) for n, k in MORE_GEMV_SHAPES]
    yield [Job("stream", "bf16", (2**power,)) for power in range(13, 30)]


def _prepare(job: Job) -> tuple[Callable[..., object], Sequence[Sequence[object]]]:
    """Return the kernel that a model would run for a job, and its sets of arguments."""
    op, arguments = CALLS_BY_KIND[job.kind](job.format, *job.sizes)
    return implementation_for(op, arguments[0]), arguments


def _compile(jobs: list[Job]) -> None:
    """Run each job once in a worker process, which leaves its kernels in Triton's disk cache."""
    for job in jobs:
        kernel, arguments = _prepare(job)
        if not all(result.isfinite().all() for result in tensors_in(kernel(*arguments[0]))):
            raise TensorcastError(f"the kernel for {job} gives no finite result; run tensorcast verify")
    torch.cuda.empty_cache()


def _back_to_back(job: Job) -> tuple[Callable[[], None], int]:
    """Return a function that launches a job's kernel several times in a row, and how many times."""
    kernel, arguments = _prepare(job)
    rotation = list(itertools.islice(itertools.cycle(arguments), max(len(arguments), CALLS)))

    def work() -> None:
        for args in rotation:
            kernel(*args)

    return work, len(rotation)


def _time(job: Job) -> float:
    work, count = _back_to_back(job)
    return time_in_graph(work) / count


def measure_sustained() -> Samples:
    """Time large GEMMs in a burst on a cool GPU, as the grid is timed, and then under sustained load."""
    samples = Samples()
    for format, (n, k) in itertools.product(("bf16", "fp8", "w8a8"), GEMM_SHAPES[3:]):
        work, count = _back_to_back(Job("gemm", format, (4096, n, k)))
        time.sleep(COOLDOWN_S)
        burst_us = time_in_graph(work) / count * 1e6
        sample = Sample((round(burst_us, 2),), time_sustained(work) / count)
        samples.setdefault(Family(OURS, "sustained", format), []).append(sample)
    return samples


def measure_kernels(kinds: Collection[str] = ()) -> Samples:
    """Compile the kernels of some kinds, or of the whole grid, in parallel. Then time each job alone."""
    for kind in kinds:
        require_choice("kind", kind, CALLS_BY_KIND)
    groups = [jobs for jobs in _job_groups() if not kinds or jobs[0].kind in kinds]
    samples = Samples()
    free_bytes, _ = torch.cuda.mem_get_info()
    workers = min(os.cpu_count() or 1, MAX_COMPILE_WORKERS, max(free_bytes // WORKER_GPU_BYTES, 1))
    with progress.shown("compiling kernels"):
        with multiprocessing.get_context("spawn").Pool(workers) as pool:
            for done, _result in enumerate(pool.imap_unordered(_compile, groups), 1):
                progress.show(f"compiled {done} of {len(groups)} groups of kernels")
        for done, jobs in enumerate(groups, 1):
            for job in jobs:
                samples.setdefault(Family(OURS, job.kind, job.format), []).append(Sample(job.sizes, _time(job)))
            torch.cuda.empty_cache()
            progress.show(f"timed {done} of {len(groups)} groups of kernels")
        return samples if kinds else samples | measure_sustained()
