"""The launch settings of the GEMM for 4-bit weights. Its price depends on them too, and reads them without torch."""

from typing import NamedTuple

ANY = 2**62
SPLIT_STEPS = 4  # the fewest steps of `block_k` that a split of K takes
SHORT_STEPS = 16  # up to these, one program an SM is faster than several that split them further
FULL = 0.9  # the share of the SMs that this one program each must cover
MOST_SPLITS, MOST_RESIDENT = 8, 4
HOPPER_SHARED_MEMORY = 232448


class Gemm(NamedTuple):
    block_n: int
    block_k: int
    splits: int
    warps: int
    stages: int


# (bytes of a column of the tokens' tile, channels); the first row whose bounds both hold is taken
NIBBLE_STAGES = [((64, 2048), 6), ((64, 8192), 8), ((ANY, ANY), 4)]


def nibble_gemm(
    block_m: int, channels: int, k: int, sms: int, shared_memory: int = HOPPER_SHARED_MEMORY, gated: bool = False,
    x_itemsize: int = 2,
) -> Gemm:  # fmt: skip
    """K is split among as many programs as the SMs hold at once. A second wave would leave most of them idle."""
    column = block_m * x_itemsize
    tile = Gemm(64, 128, 1, 4, next(n for (size, width), n in NIBBLE_STAGES if column <= size and channels <= width))
    rows = tile.block_n * (1 + gated)
    blocks, steps = -(-channels // rows), k // tile.block_k
    resident = min(shared_memory // (tile.stages * tile.block_k * (rows // 2 + column)), MOST_RESIDENT)
    splits = sms // blocks
    if splits * blocks < FULL * sms or steps > splits * SHORT_STEPS:
        splits = resident * sms // blocks
    return tile._replace(splits=max(min(splits, steps // SPLIT_STEPS, MOST_SPLITS), 1))
