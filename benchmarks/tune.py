"""Times launch settings on this GPU, for the tables in tensorcast/kernels/tuning.py.

Usage: python benchmarks/tune.py [FAMILY[:SCHEME[:SHAPES]] ...], such as gemv:w4a16:8B. The families are gemv, gemm,
wide, attention and rows.
Each variant is compiled in a worker process, checked against the op's body, and timed in a CUDA graph.
"""

import copy
import functools
import itertools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton

from tensorcast import ops
from tensorcast.bench.timing import time_in_graph
from tensorcast.kernels import KERNELS, tuning
from tensorcast.kernels.registry import FORMATS
from tensorcast.kernels.verify import relative_error
from tensorcast.ops.norm import Norm
from tensorcast.weights.packed import Packed, pack

COLD_BYTES = 300e6  # several times L2
LINEARS = {  # widths, K, role
    "8B qkv": ((4096, 1024, 1024), 4096, "norm"),
    "8B o": ((4096,), 4096, "residual"),
    "8B gate+up": ((12288, 12288), 4096, "gate"),
    "8B down": ((4096,), 12288, "residual"),
    "8B plain": ((24576,), 4096, "none"),
    "0.6B qkv": ((2048, 1024, 1024), 1024, "norm"),
    "0.6B o": ((1024,), 2048, "residual"),
    "0.6B gate+up": ((3072, 3072), 1024, "gate"),
    "0.6B down": ((1024,), 3072, "residual"),
    "0.6B head": ((151936,), 1024, "norm"),
}


def draw(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@functools.lru_cache(maxsize=2)
def packed_weights(name: str, scheme: str) -> list[Packed]:
    widths, k, _ = LINEARS[name]
    weights = [draw(n, k) * k**-0.5 for n in widths]
    return [Packed(weight, None) if scheme == "none" else pack(weight, FORMATS[scheme]) for weight in weights]


def linear_call(name: str, tokens: int, scheme: str) -> tuple[tuple[Any, ...], int]:
    (widths, k, role), formats = LINEARS[name], (str(FORMATS[scheme].weights), str(FORMATS[scheme].inputs))
    records = copy.deepcopy(packed_weights(name, scheme))
    x = ops.quantize.quantize_rows(draw(tokens, k), formats[1]) if formats[1] else (draw(tokens, k), None)
    norm = Norm() if role in ("residual", "none") or formats[1] else Norm(draw(k), None, "rms", 1e-6, 0.0, True)
    gate = ("silu", True) if role == "gate" else ("none", False)
    residual = draw(tokens, widths[0]) if role == "residual" else None
    operands = list(map(list, zip(*records, strict=True)))[:4]
    args = *x, *operands, [None] * len(widths), *formats, *norm, *gate, residual, torch.bfloat16
    return args, sum(part.nbytes for record in records for part in record if part is not None)


def attention_call(batch: int, heads: int, tokens: int, live: int) -> tuple[tuple[Any, ...], int]:
    keys = 2048 * triton.cdiv(live, 2048)
    mask = torch.ones(tokens, keys, dtype=torch.bool, device="cuda").tril(live - tokens)[None, None]
    q, k, v = draw(batch, heads, tokens, 128), draw(batch, 8, keys, 128), draw(batch, 8, keys, 128)
    args = q, k, v, mask, ops.attention.mask_spans(mask), 128**-0.5, False, 0.0, None, None
    return args, q.nbytes + 2 * k.nbytes * live // keys


def rows_call(rows: int, width: int) -> tuple[tuple[Any, ...], int]:
    return (draw(rows, width), draw(width), None, "rms", 1e-6, 0.0, True, "gelu"), 4 * rows * width


def gemv_variants(scheme: str) -> Iterator[tuple[Any, ...]]:
    planes = 4 if FORMATS[scheme].weights.nibbles else 1
    for name, (_, k, role) in LINEARS.items():
        for n, runs, warps in itertools.product((2, 4, 8, 16), (1, 2, 4), (1, 2, 4, 8)):
            block_k, held = 256 * planes * runs * warps, n * runs * (1 + (role == "gate"))  # runs of 8 words a thread
            if 4 <= held <= 16 and 512 <= block_k <= min(k, 4096):
                yield (name, 1, scheme), tuning.Gemv(n, block_k, warps)


def gemm_variants(scheme: str, tokens: int = 32) -> Iterator[tuple[Any, ...]]:
    steps = [(128, 4), (128, 8)] if FORMATS[scheme].weights.nibbles else [(128, 5), (256, 4)]
    tiles = [(16, 4), (32, 4), (64, 4), (128, 4), (128, 8)][2 * FORMATS[scheme].weights.nibbles :]
    for name, (widths, _, role) in LINEARS.items():
        for (n, warps), (k, stages), splits in itertools.product(tiles, steps, (1, 2, 4, 8)):
            programs = sum(widths) // (n << (role == "gate")) * splits
            if (
                96 <= programs <= 800
                and not (role == "gate" and (n, warps) == (128, 4))
                and (n > 32 or sum(widths) < 4096 or splits == 1)
            ):
                yield (name, tokens, scheme), tuning.Gemm(n, k, splits, warps, stages)


def wide_variants(scheme: str) -> Iterator[tuple[Any, ...]]:
    for name, (_, _, role) in LINEARS.items():
        for n, warps, stages in (64, 4, 4), (128, 8, 3), (128, 8, 5), (256, 16, 4), (128, 4, 3):
            yield (name, 2048, scheme), tuning.Gemm(max(n >> (role == "gate"), 64), 128, 1, warps, stages)


def attention_variants(_: str) -> Iterator[tuple[Any, ...]]:
    for shape, splits in {
        (1, 32, 1, 1030): (8, 16, 32),
        (1, 32, 1, 32000): (16, 32, 64),
        (32, 32, 1, 1030): (1, 2, 4),
    }.items():
        for setting in itertools.product((32, 64, 128), splits, (2, 4, 8), (1, 2, 3)):
            yield shape, tuning.Attention(16, *setting)
    for m, n, warps, stages in itertools.product((64, 128), (64, 128), (4, 8), (2, 3)):
        yield (1, 32, 2048, 2048), tuning.Attention(m, n, 1, warps, stages)


def rows_variants(_: str) -> Iterator[tuple[Any, ...]]:
    for width, rows, warps in itertools.product(
        (128, 320, 1024, 4800, 6144), (1, 2, 4, 8, 16, 32, 64), (1, 2, 4, 8, 16)
    ):
        if 8 <= rows * width // (32 * warps) <= 80:
            yield (38400, width), tuning.Rows(rows, warps)


FAMILIES: dict[str, tuple[Any, str, Callable[..., Any], Callable[[str], Any]]] = {
    "gemv": (ops.linear.fused_linear, "gemv", linear_call, gemv_variants),
    "gemm": (ops.linear.fused_linear, "gemm", linear_call, gemm_variants),
    "wide": (ops.linear.fused_linear, "wide_gemm", linear_call, wide_variants),
    "attention": (ops.attention.attention, "flash", attention_call, attention_variants),
    "rows": (ops.norm.norm_activation, "rows", rows_call, rows_variants),
}


def run(family: str, setting: Any, calls: list[tuple[Any, ...]]) -> Any:
    op, name, *_ = FAMILIES[family]
    kernel = next(kernel for kernel in KERNELS[op] if kernel.name == name)
    with mock.patch.object(tuning, family.replace("wide", "gemm"), lambda *_: setting):
        for args in calls:
            result = kernel.run(*args)
    return result


def check(job: tuple[str, Any, Any]) -> bool:
    family, shape, setting = job
    op, _, make, _ = FAMILIES[family]
    args, _ = make(*shape)
    try:
        actual = run(family, setting, [args])[0]
    except (triton.OutOfResources, triton.CompilationError) as error:
        print(f"{type(error).__name__}: {job}", flush=True)
        return False
    error = relative_error(actual, op(*args)[0], torch.bfloat16)
    if error > 1:
        print(f"WRONG by {error:.1f} times the allowance: {job}", flush=True)
    return error <= 1


def main() -> None:
    jobs = []
    for wanted in sys.argv[1:] or FAMILIES:
        family, scheme, prefix, *_ = *wanted.split(":"), "", ""
        variants = dict.fromkeys(FAMILIES[family][3](scheme or "none"))
        jobs += [(family, *variant) for variant in variants if str(variant[0][0]).startswith(prefix)]
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 15)) as pool:
        jobs = list(itertools.compress(jobs, pool.map(check, jobs, chunksize=4)))
    for (family, shape), group in itertools.groupby(jobs, lambda job: job[:2]):
        make = FAMILIES[family][2]
        size = make(*shape)[1]
        calls = [make(*shape)[0] for _ in range(min(max(int(COLD_BYTES / size), 4), 24))]
        calls *= triton.cdiv(12, len(calls))
        timed = sorted(
            (time_in_graph(lambda job=job, calls=calls: run(job[0], job[2], calls)) / len(calls), tuple(job[2]))
            for job in group
        )
        best = "  ".join(f"{seconds * 1e6:.1f} {setting}".replace(", ", ",") for seconds, setting in timed[:7])
        print(f"{family} {shape}: {size / timed[0][0] / 1e12:.2f} TB/s; us by setting: {best}", flush=True)


if __name__ == "__main__":
    main()
