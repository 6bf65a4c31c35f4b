"""Which kernel runs a linear, a mixture of experts, attention or a scan, decided from plain numbers.

The launchers and the cost model both ask this module, so an estimate describes the kernels that would run. It does not
import torch. It assumes contiguous, aligned operands; a launcher also checks the real tensors.
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tensorcast.config.architectures import Architecture, find_architecture
from tensorcast.config.formats import SCHEMES

GEMV_TOKENS = 1  # up to this many tokens, a linear is a GEMV
FEW_TOKENS = 64  # up to this many tokens, a linear is our small GEMM
GEMV_PAIRS = 16  # up to this many (token, expert) pairs, each pair is a GEMV
DECODE_QUERIES = 32  # up to this many queries for each KV head, attention uses its decode tiles
SCAN_STEP_TOKENS = 8  # up to this many tokens in a sequence, a scan takes them one by one
SCAN_CHUNK = 64  # the most tokens in a chunk of a scan
ABSORBED_TOKENS = 128  # above this many new tokens in a sequence, expanding a latent costs less than absorbing
ANY_TOKENS = range(2**62)

# The largest sizes that the kernels take. ops/kernel_limits.py applies them to a call.
MAX_GRID = 65535  # programs along any axis but the first
MAX_ROW_WIDTH = 65536  # a program holds a whole row in registers
MAX_MASKED_BLOCK = 4096
MAX_REFINED_LOGITS = 2**22
MAX_ROUTED_EXPERTS = 4096  # a program holds a token's scores in registers
MAX_SCAN_KEY_SIZE = 256  # a program holds whole rows of the state in registers
MAX_CONV_WIDTH = 16  # the loop over a filter is unrolled
MAX_ROPE_HEAD_SIZE = 1024
MAX_HEAD_SIZE = 512  # of attention's keys and values, and of a latent
MAX_LATENT_HEAD_PART = 256
MAX_INDEXER_SIZE = 128  # of its heads, and their number; a program holds a token's queries

UNQUANTIZED = "none"
ALL_SCHEMES = (UNQUANTIZED, *SCHEMES)
WEIGHT_ONLY_SCHEMES = (UNQUANTIZED, *(name for name, scheme in SCHEMES.items() if not scheme.activations.qdtype))
CUBLAS_FP8_SCHEME = "fp8"  # the only quantized operands that cuBLAS multiplies for us: FP8 with a scale for each row


def _beats_cublas(name: str) -> bool:
    """Return whether our GEMM should take a scheme at any token count.

    cuBLAS would need both operands dequantized. That gives up the 8-bit tensor cores. It also rounds each value with
    its global scale in it, an error that the next layer's 4-bit input magnifies.
    """
    scheme = SCHEMES[name]
    if scheme.inputs.emulated:
        return scheme.weights.info.has_global_scale
    return bool(scheme.inputs.qdtype) and name != CUBLAS_FP8_SCHEME


WIDE_GEMM_SCHEMES = tuple(filter(_beats_cublas, SCHEMES))


class LinearKernel(NamedTuple):
    """The calls that one of a linear's kernels takes, and what it does within one launch."""

    name: str  # as reports show it
    priority: int
    tokens: range
    schemes: tuple[str, ...] = ALL_SCHEMES
    takes_fp32: bool = True
    fuses_norm: bool = False  # otherwise a row kernel normalizes the input first
    fuses_epilogue: bool = True  # one launch covers all weights, the activation, the gate and the residual
    dequantizes: bool = False  # it first writes the weights out in the compute dtype, except in CUBLAS_FP8_SCHEME


GEMV = LinearKernel("gemv", 3, range(1, GEMV_TOKENS + 1), fuses_norm=True)
SMALL_GEMM = LinearKernel("gemm", 2, range(1, FEW_TOKENS + 1))
WIDE_GEMM = LinearKernel("wide_gemm", 1, ANY_TOKENS[FEW_TOKENS + 1 :], WIDE_GEMM_SCHEMES, takes_fp32=False)
TMA_GEMM = LinearKernel(
    "dense", 1, range(FEW_TOKENS + 1, 2**31), WEIGHT_ONLY_SCHEMES, takes_fp32=False, dequantizes=True
)
CUBLAS = LinearKernel("cublas", 0, ANY_TOKENS, fuses_epilogue=False, dequantizes=True)


class LinearShape(NamedTuple):
    """A linear with its epilogue."""

    tokens: int
    k: int
    widths: Sequence[int]  # the output channels of each weight; a gate and its up projection both count
    scheme: str = UNQUANTIZED  # as `formats.scheme_like` names it
    fp32: bool = False  # the compute dtype is not 16 bits wide
    activation: bool = False
    gated: bool = False
    bias: bool = False
    residual: bool = False
    tanh_gelu: bool = False  # the activation is GELU's tanh approximation


class TmaTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


def choose_linear(shape: LinearShape, capability: int | None, sms: int) -> LinearKernel:
    """Return the kernel that runs a linear. A GPU of unknown capability is assumed to lack the TMA GEMM."""
    for kernel in (GEMV, SMALL_GEMM, WIDE_GEMM):
        if _takes(kernel, shape):
            return kernel
    architecture = None if capability is None else find_architecture(capability)
    if architecture and _takes(TMA_GEMM, shape) and choose_tma_tile(shape, architecture, sms):
        return TMA_GEMM
    return CUBLAS


def _takes(kernel: LinearKernel, shape: LinearShape) -> bool:
    takes_dtype = kernel.takes_fp32 or not shape.fp32
    return takes_dtype and math.ceil(shape.tokens) in kernel.tokens and shape.scheme in kernel.schemes


def has_cublas_gelu(shape: LinearShape) -> bool:
    """Return whether cuBLAS can apply the activation. It has that only for a 16-bit GEMM with a bias."""
    has_16bit_operands = shape.scheme in WEIGHT_ONLY_SCHEMES and not shape.fp32
    return shape.tanh_gelu and shape.bias and has_16bit_operands and not (shape.gated or shape.residual)


def needs_epilogue_kernel(shape: LinearShape) -> bool:
    """Return whether one of our kernels must follow cuBLAS.

    cuBLAS can add a bias or a residual, but not both, and its FP8 GEMM can add only a bias.
    """
    if has_cublas_gelu(shape):
        return False
    adds_residual = not shape.bias and shape.scheme != CUBLAS_FP8_SCHEME
    return shape.activation or shape.gated or (shape.residual and not adds_residual)


def choose_tma_tile(shape: LinearShape, architecture: Architecture, sms: int) -> TmaTile | None:
    """Return the TMA GEMM's tile for a linear of many tokens, or None where cuBLAS does as well.

    It is the smallest tile that needs only one wave of programs. Failing that it is the largest tile, provided that its
    waves are nearly full. In a gated linear the gate and the up projection each get half of the table's `block_n`.
    """
    is_one_cublas_call = len(shape.widths) == 1 and not needs_epilogue_kernel(shape)
    if is_one_cublas_call or not architecture.features.tma_gemm:
        return None
    widths = [sum(shape.widths) // 2] if shape.gated else shape.widths
    if shape.k % 8 or not all(widths):
        return None

    def count_waves(tile: TmaTile) -> int:
        column_tiles = sum(math.ceil(width / tile.block_n) for width in widths)
        return math.ceil(math.ceil(shape.tokens / tile.block_m) * column_tiles / sms)

    *smaller, largest = _tma_tiles(architecture, shape.gated)
    for tile in smaller:
        if count_waves(tile) == 1:
            return tile
    fill = shape.tokens * sum(widths) / (count_waves(largest) * sms * largest.block_m * largest.block_n)
    if fill < architecture.limits.gemm_tma_min_fill or any(width % 16 for width in widths):
        return None
    return largest


@functools.cache
def _tma_tiles(architecture: Architecture, gated: bool) -> list[TmaTile]:
    tiles = [TmaTile(**row) for row in architecture.tables["gemm_tma"]]
    return [tile._replace(block_n=tile.block_n // 2) for tile in tiles] if gated else tiles


def choose_experts(pairs: float, share: float = 1.0, dispatched: bool = False) -> Literal["gemv", "grouped", "masked"]:
    """Return how a mixture of experts runs for this many (token, expert) pairs, of which `share` are this rank's.

    - "gemv": each pair streams its expert's weights.
    - "grouped": the pairs are sorted by expert into tiles, for a grouped GEMM on tensor cores.
    - "masked": the same GEMM on a buffer of fixed capacity, for tokens that other ranks have `dispatched` here.
    """
    if dispatched:
        return "masked"
    return "gemv" if pairs <= GEMV_PAIRS and share >= 1 else "grouped"


def why_no_flash_attention(key_size: int, value_size: int, scale: float) -> str | None:
    """Return why attention must run its PyTorch body, or None if flash attention takes it."""
    if key_size > MAX_HEAD_SIZE or value_size > MAX_HEAD_SIZE:
        return f"the head size is above {MAX_HEAD_SIZE}"
    return "the scale is not positive" if scale <= 0 else None


def why_no_latent_attention(rank: int, head_parts: Sequence[int], scale: float) -> str | None:
    """Do the same for latent attention. A head's parts are its plain key, its rotated key and its value."""
    if rank > MAX_HEAD_SIZE or any(size > MAX_LATENT_HEAD_PART for size in head_parts):
        return f"the latent is above {MAX_HEAD_SIZE}, or a part of a head above {MAX_LATENT_HEAD_PART}"
    return why_no_flash_attention(rank, rank, scale)


def choose_attention(queries_per_kv_head: float) -> Literal["decode", "prefill"]:
    """Return which tiles flash attention uses. The queries of one KV head are its query heads times the new tokens."""
    return "decode" if queries_per_kv_head <= DECODE_QUERIES else "prefill"


def choose_latent_attention(tokens: float) -> Literal["absorbed", "expanded"]:
    """Return whether latent attention (MLA) absorbs its weight into the queries, or expands the cached latents."""
    return "absorbed" if tokens <= ABSORBED_TOKENS else "expanded"


def choose_scan(tokens: float, is_16_bit: bool, is_ragged: bool = False) -> str:
    """Return whether a scan goes by "chunks" on tensor cores, or by "steps" of one token.

    A few steps take no longer than reading and writing the state. An engine step's prefills are ragged, and always go
    by chunks, so that short prompts compile no kernel of their own.
    """
    return "chunks" if is_16_bit and (is_ragged or tokens > SCAN_STEP_TOKENS) else "steps"
