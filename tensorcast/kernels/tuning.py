"""Launch settings, found with benchmarks/tune.py on an H100. Nothing is tuned at run time."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from triton import cdiv, next_power_of_2

from tensorcast.kernels.launch import Gpu

T = TypeVar("T")
ANY = 2**62


class Rows(NamedTuple):
    rows: int
    warps: int


class Gemv(NamedTuple):
    block_n: int
    block_k: int
    warps: int
    run: int = 8


class Gemm(NamedTuple):
    block_n: int
    block_k: int
    splits: int
    warps: int
    stages: int


class Attention(NamedTuple):
    block_m: int
    block_n: int
    splits: int
    warps: int
    stages: int


# Each table is read top down, and the first row whose bounds all hold is taken.
# (width,)
ROWS = [
    ((128,), Rows(16, 8)),
    ((512,), Rows(4, 4)),
    ((5120,), Rows(1, 4)),
    ((8192,), Rows(1, 8)),
    ((ANY,), Rows(1, 16)),
]
# (bytes a weight, K, channels); `block_n` counts the channels of one weight
GEMV = [
    ((1, 1024, 4096), Gemv(4, 1024, 1)),
    ((1, 1024, 16384), Gemv(4, 1024, 2)),
    ((1, 1024, ANY), Gemv(4, 512, 2)),
    ((1, 2048, 2048), Gemv(2, 2048, 1)),
    ((1, 4096, 2048), Gemv(2, 2048, 8)),
    ((1, 4096, 4096), Gemv(4, 1024, 2)),
    ((1, 4096, 8192), Gemv(4, 2048, 2)),
    ((1, ANY, ANY), Gemv(2, 4096, 4)),
    ((ANY, 1024, 4096), Gemv(8, 1024, 2)),
    ((ANY, 1024, 16384), Gemv(4, 512, 2)),
    ((ANY, 1024, ANY), Gemv(8, 512, 2)),
    ((ANY, 4096, 4096), Gemv(2, 2048, 4)),
    ((ANY, 4096, ANY), Gemv(2, 1024, 2)),
    ((ANY, ANY, ANY), Gemv(2, 4096, 2)),
]
# (bytes a weight, K, channels)
GEMM = [
    ((ANY, 2048, 2048), Gemm(16, 256, 2, 4, 5)),
    ((ANY, ANY, 2048), Gemm(32, 128, 4, 4, 5)),
    ((1, 4096, 4096), Gemm(32, 256, 2, 4, 5)),
    ((1, ANY, 4096), Gemm(32, 256, 4, 4, 3)),
    ((1, ANY, 8192), Gemm(64, 256, 1, 4, 5)),
    ((1, ANY, ANY), Gemm(32, 128, 1, 4, 5)),
    ((ANY, ANY, 4096), Gemm(32, 256, 1, 4, 5)),
    ((ANY, ANY, ANY), Gemm(64, 128, 1, 4, 5)),
]
# (bytes of a key and its value,)
DECODE = [((512,), Attention(16, 64, 1, 4, 2)), ((ANY,), Attention(16, 32, 1, 4, 2))]
PREFILL = [
    ((512,), Attention(64, 64, 1, 4, 3)),
    ((1024,), Attention(64, 32, 1, 4, 2)),
    ((ANY,), Attention(16, 16, 1, 4, 1)),
]
MAX_SPLITS = 32


def _look_up(table: Sequence[tuple[tuple[int, ...], T]], *sizes: int) -> T:
    return next(row for bounds, row in table if all(size <= bound for size, bound in zip(sizes, bounds, strict=True)))


def rows(count: int, width: int, gpu: Gpu) -> Rows:
    found = _look_up(ROWS, width)
    return found if count >= found.rows * gpu.sms else found._replace(rows=1)


def gemv(channels: int, k: int, itemsize: int, gated: bool) -> Gemv:
    found = _look_up(GEMV, itemsize, k, channels)
    return found._replace(block_k=min(found.block_k, next_power_of_2(k)))


def gemm(block_m: int, channels: int, k: int, itemsize: int, x_itemsize: int, gated: bool, gpu: Gpu) -> Gemm:
    """Shared memory holds each stage's operands as stored, and one more copy in the type that is multiplied."""
    found, wide = _look_up(GEMM, itemsize, k, channels), max(x_itemsize, 2)
    rows = found.block_n * (1 + gated)
    longest = next_power_of_2(gpu.shared_memory // (3 * (rows + block_m) * wide) + 1) // 2
    block_k = max(min(found.block_k if wide == 2 else 64, next_power_of_2(k), longest), 32)
    spare = gpu.shared_memory - block_k * (rows + block_m) * wide
    stages = max(min(found.stages, spare // (block_k * (rows * itemsize + block_m * x_itemsize))), 1)
    return found._replace(block_k=block_k, splits=max(min(found.splits, k // (4 * block_k)), 1), stages=stages)


def attention(rows: int, pairs: int, keys: int, row_bytes: int, gpu: Gpu) -> Attention:
    """`rows` queries share each of `pairs` KV heads. With too few of those to fill the GPU, the keys are split."""
    found = _look_up(DECODE if rows <= 32 else PREFILL, row_bytes)
    programs = pairs * cdiv(rows, found.block_m)
    splits = min(2 * gpu.sms // programs, cdiv(keys, found.block_n), MAX_SPLITS)
    stages = min(found.stages, gpu.shared_memory // (found.block_n * row_bytes) - 1)
    return found._replace(splits=next_power_of_2(max(splits, 1) + 1) // 2, stages=max(stages, 1))
