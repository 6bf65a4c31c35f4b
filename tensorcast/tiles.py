"""The launch settings of the GEMM for 4-bit weights. Its price depends on them too, and reads them without torch."""

from typing import NamedTuple

ANY = 2**62
SPLIT_STEPS = 4  # the fewest steps of `block_k` that a split of K takes


class Gemm(NamedTuple):
    block_n: int
    block_k: int
    splits: int
    warps: int
    stages: int


# (K, channels); the first row whose bounds both hold is taken
GEMM_NIBBLES = [
    ((ANY, 2048), Gemm(64, 128, 4, 4, 6)),
    ((4096, 8192), Gemm(64, 128, 2, 4, 8)),
    ((ANY, 8192), Gemm(64, 128, 4, 4, 8)),
    ((ANY, ANY), Gemm(64, 128, 2, 4, 4)),
]
