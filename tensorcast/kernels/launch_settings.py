"""Chooses each kernel's tile sizes, warps and stages. Nothing is tuned at run time.

The values come from the GPU's file in `tuning/`. This module looks them up, and then fits them to the shape and to the
GPU's SM count and shared memory. The tables gemv_int4_mma and rope and the limit attention_combine_values were timed
within whole layers, where a kernel's registers decide how early the next one starts.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tensorcast.config.architectures import Architecture
from tensorcast.config.formats import QuantFormat
from tensorcast.config.kernel_choice import FEW_TOKENS, choose_attention
from tensorcast.kernels.gpu import Gpu
from tensorcast.kernels.integers import cdiv, next_power_of_2, previous_power_of_2
from tensorcast.utils.errors import TensorcastError

# The interpreter takes about as long for any program, so it gets few large ones.
INTERPRETER_BLOCK_N = 64
INTERPRETER_ROWS = 16


class Rows(NamedTuple):
    rows: int
    warps: int


class Warps(NamedTuple):
    warps: int


class Heads(NamedTuple):
    heads: int
    warps: int


class Tile(NamedTuple):
    rows: int
    block: int
    warps: int


class Gemv(NamedTuple):
    block_n: int  # channels of one weight
    block_k: int  # columns
    warps: int


class Gemm(NamedTuple):
    block_n: int
    block_k: int
    splits: int  # of K; in a table, the most
    warps: int
    stages: int


class ExpertTile(NamedTuple):
    block_m: int


class Attention(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    splits: int = 1  # of the keys; it follows from the shape, so tables leave it out


class PagedTile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    programs_per_sm: int  # the keys are split until the launch has about this many


class SharedSplits(NamedTuple):
    """The splits of the keys that the decodes of a step with prefills share. The GPU counts those decodes."""

    total: int
    most: int  # for one decode
    decodes: int  # the most that there could be


class ScanStep(NamedTuple):
    block_v: int  # rows of a head's state [V, K]
    warps: int


class ChunkScan(NamedTuple):
    chunk: int  # tokens
    block_v: int
    warps: int
    stages: int


class IndexTile(NamedTuple):
    block_n: int
    warps: int
    stages: int
    programs_per_sm: int  # each token's keys are split until the launch has about this many


class Block(NamedTuple):
    block: int
    warps: int


class PagedShape(NamedTuple):
    """One launch of paged attention. The contexts' lengths are on the device, so no setting can depend on them."""

    queries: int  # for each KV head
    kv_heads: int  # the total over all sequences
    row_bytes: int
    cache_itemsize: int
    is_prefill: bool
    is_latent: bool
    wide_heads: bool = False


class GemmShape(NamedTuple):
    tokens: int
    block_m: int
    channels: int
    k: int
    itemsize: int  # of a stored word of the weights
    x_itemsize: int
    compute_itemsize: int
    mma_8bit: bool  # the tensor cores multiply the 8-bit codes as they are
    gated: bool


Setting = TypeVar("Setting")
KeyTile = TypeVar("KeyTile", Attention, PagedTile)


@dataclass(frozen=True, eq=False)
class Table(Generic[Setting]):
    """One table of the architecture files. A row may bound each of the `keys` by an entry "max_KEY"."""

    name: str
    setting: Callable[..., Setting]
    keys: tuple[str, ...] = ()

    def find(self, gpu: Gpu, *sizes: int) -> Setting | None:
        """Return the setting of the first row whose bounds all hold, if there is one."""
        return _first_match(self, gpu.architecture, sizes)

    def look_up(self, gpu: Gpu, *sizes: int) -> Setting:
        """Return the setting of the first row whose bounds all hold, in a table that covers every size."""
        found = self.find(gpu, *sizes)
        if found is None:
            raise TensorcastError(f"table {self.name} in {gpu.architecture.name}.json needs a last row without bounds")
        return found


@functools.lru_cache(maxsize=4096)
def _first_match(table: Table[Setting], architecture: Architecture, sizes: tuple[int, ...]) -> Setting | None:
    for row in architecture.tables[table.name]:
        values = dict(row)
        bounds = [values.pop(f"max_{key}", math.inf) for key in table.keys]
        if all(size <= bound for size, bound in zip(sizes, bounds, strict=True)):
            return table.setting(**values)
    return None


ROWS = Table("rows", Rows, ("width",))
POST_NORM = Table("post_norm", Warps, ("width",))
ROPE = Table("rope", Heads, ("tokens",))
EMBEDDING = Table("embedding", Tile, ("tokens",))
MASKED_QUANTIZE = Table("masked_quantize", Tile)
GEMV = Table("gemv", Gemv, ("itemsize", "k", "channels"))
GEMV_TRANSPOSED = Table("gemv_transposed", Gemv, ("channels",))
GEMV_INT4 = Table("gemv_int4", Gemv, ("k", "channels"))
GEMV_INT4_MMA = Table("gemv_int4_mma", Gemv, ("k", "channels"))
GEMV_FP4 = Table("gemv_fp4", Gemv, ("group", "k", "channels"))
GEMM = Table("gemm", Gemm, ("itemsize", "k", "channels"))
GEMM_64_TOKENS = Table("gemm_64_tokens", Gemm, ("itemsize", "gated", "channels"))  # without a row, `gemm` applies
GEMM_8BIT_MMA = Table("gemm_8bit_mma", Gemm, ("k", "channels"))
GEMM_4BIT = Table("gemm_4bit", Gemm, ("column_bytes", "channels"))  # the bytes of one column of a tile of tokens
WIDE_GEMM = Table("wide_gemm", Gemm)
WIDE_GEMM_GATED = Table("wide_gemm_gated", Gemm)
DECODE_ATTENTION = Table("decode_attention", Attention, ("row_bytes",))  # the bytes of a key and its value
PREFILL_ATTENTION = Table("prefill_attention", Attention, ("row_bytes",))
WIDE_HEAD_PREFILL = Table("wide_head_prefill", Attention, ("shared_memory",))  # contiguous or paged
LATENT_ATTENTION = Table("latent_attention", Attention, ("queries",))  # the queries that share a latent
NARROW_LATENT_ATTENTION = Table("narrow_latent_attention", Attention)
PAGED_DECODE = Table("paged_decode", PagedTile, ("row_bytes", "cache_itemsize", "kv_heads"))
PAGED_PREFILL = Table("paged_prefill", PagedTile, ("row_bytes", "cache_itemsize", "queries"))  # of all heads
PAGED_LATENT_DECODE = Table("paged_latent_decode", PagedTile, ("row_bytes", "queries", "kv_heads"))
PAGED_LATENT_PREFILL = Table("paged_latent_prefill", PagedTile, ("row_bytes",))
INDEX_SCORES = Table("index_scores", IndexTile, ("key_bytes",))
TOP_KEYS = Table("top_keys", Block)
EXPERT_GEMV = Table("expert_gemv", Gemv, ("bits", "k"))
EXPERT_GEMV_SUMMED = Table("expert_gemv_summed", Gemv, ("bits", "k"))  # `block_k` covers all top-k experts
EXPERT_TILE = Table("expert_tile", ExpertTile, ("pairs_per_expert",))
GROUPED_GEMM = Table("grouped_gemm", Gemm, ("block_m", "bits"))
CONV_STEP = Table("conv_step", Tile, ("channels",))  # of all sequences
CONV = Table("conv", Tile, ("length",))
# In these, `rows` is V times the heads of all sequences. `transposed` is 1 if K is the state's contiguous axis.
SCAN_STEP = Table("scan_step", ScanStep, ("key_size", "transposed", "rows"))
CHUNK_SCAN = Table("chunk_scan", ChunkScan, ("key_size", "value_size", "tokens", "rows"))
CHUNK_MATRICES = Table("chunk_matrices", Heads, ("chunk", "tiles"))  # a tile is one chunk of one head


def columns_per_word(format: QuantFormat) -> int:
    """Return how many of a weight's columns one stored element holds."""
    return 4 if format.is_4bit else 1


def _weight_bits(itemsize: int, format: QuantFormat) -> int:
    return 8 * itemsize // columns_per_word(format)


def rows(count: int, width: int, gpu: Gpu) -> Rows:
    """Choose the row kernel's settings. A program takes several rows only if there are enough to fill the GPU."""
    found = ROWS.look_up(gpu, width)
    if gpu.is_interpreter:
        return Rows(INTERPRETER_ROWS, found.warps)
    return found if count >= found.rows * gpu.sms else Rows(1, found.warps)


def rope(tokens: int, head_size: int, gpu: Gpu) -> Heads:
    """Choose RoPE's settings. The table is for heads of up to 128 values, and wider ones get more warps."""
    found = ROPE.look_up(gpu, tokens)
    return found._replace(warps=found.warps * max(next_power_of_2(head_size) // 128, 1))


def gemv(channels: int, k: int, itemsize: int, format: QuantFormat, gpu: Gpu) -> Gemv:
    if not format.is_4bit:
        found = GEMV.look_up(gpu, itemsize, k, channels)
    elif format.info.is_integer:
        found = GEMV_INT4.look_up(gpu, k, channels)
    else:
        found = GEMV_FP4.look_up(gpu, format.group, k, channels)
    block_n = INTERPRETER_BLOCK_N if gpu.is_interpreter else found.block_n
    return Gemv(block_n, min(found.block_k, max(next_power_of_2(k), 128)), found.warps)


def gemv_transposed(channels: int, k: int, gpu: Gpu) -> Gemv:
    found = GEMV_TRANSPOSED.look_up(gpu, channels)
    return found._replace(block_k=min(found.block_k, max(next_power_of_2(k), 128)))


def gemv_int4_mma(channels: int, k: int, gpu: Gpu) -> Gemv:
    """Choose the settings of the GEMV on tensor cores, in which each warp takes exactly 1024 columns a step."""
    found = GEMV_INT4_MMA.look_up(gpu, k, channels)
    warps = min(found.warps, next_power_of_2(k) // 1024)
    return Gemv(found.block_n, 1024 * warps, warps)


def gemm_block_m(tokens: int, gpu: Gpu) -> int:
    return min(max(next_power_of_2(tokens), 16), gpu.architecture.limits.gemm_max_block_m)


def gemm(shape: GemmShape, format: QuantFormat, x_group: int, gpu: Gpu) -> Gemm:
    if shape.tokens > FEW_TOKENS:
        found = (WIDE_GEMM_GATED if shape.gated else WIDE_GEMM).look_up(gpu)
    elif format.is_4bit:
        found = _gemm_4bit(shape, gpu)
    elif shape.mma_8bit:
        found = GEMM_8BIT_MMA.look_up(gpu, shape.k, shape.channels)
    else:
        found = _gemm_16bit_mma(shape, gpu)
    if shape.tokens > shape.block_m:  # the buffer of split-K holds one block of tokens
        found = found._replace(splits=1)
    return _fit_gemm(found, shape, format, x_group, gpu)


def _gemm_16bit_mma(shape: GemmShape, gpu: Gpu) -> Gemm:
    """Every program reads all tokens. With 64 of them, narrow tiles would read more of those than of the weights."""
    found = None
    if shape.block_m == FEW_TOKENS:
        found = GEMM_64_TOKENS.find(gpu, shape.itemsize, shape.gated, shape.channels)
    return found or GEMM.look_up(gpu, shape.itemsize, shape.k, shape.channels)


def _gemm_4bit(shape: GemmShape, gpu: Gpu) -> Gemm:
    """Split K among as many programs as the SMs hold at once. A second wave would leave most of them idle."""
    limits = gpu.architecture.limits
    column_bytes = shape.block_m * shape.x_itemsize
    found = GEMM_4BIT.look_up(gpu, column_bytes, shape.channels)
    weight_rows = 2 * found.block_n if shape.gated else found.block_n
    blocks = max(cdiv(shape.channels, weight_rows), 1)
    steps = shape.k // found.block_k
    splits = gpu.sms // blocks
    if splits * blocks < limits.split_k_min_fill * gpu.sms or steps > splits * limits.split_k_short_steps:
        program_bytes = found.stages * found.block_k * (weight_rows // 2 + column_bytes)
        resident = min(gpu.shared_memory // program_bytes, limits.split_k_max_resident)
        splits = resident * gpu.sms // blocks
    return found._replace(splits=min(splits, steps // limits.split_k_min_steps, found.splits))


def _fit_gemm(found: Gemm, shape: GemmShape, format: QuantFormat, x_group: int, gpu: Gpu) -> Gemm:
    """Fit a table's row to K, to the quantization groups and to shared memory.

    Shared memory holds each stage's operands as they are stored, and one more copy in the dtype that is multiplied.
    """
    block_n = INTERPRETER_BLOCK_N if gpu.is_interpreter else found.block_n
    weight_rows = 2 * block_n if shape.gated else block_n
    mma_itemsize = 1 if shape.mma_8bit else shape.compute_itemsize
    mma_column_bytes = (weight_rows + shape.block_m) * mma_itemsize

    block_k = found.block_k if mma_itemsize <= 2 else 64
    block_k = min(block_k, next_power_of_2(shape.k), previous_power_of_2(gpu.shared_memory // (3 * mma_column_bytes)))
    block_k = max(block_k, 32 * columns_per_word(format))
    if shape.mma_8bit or not format.is_4bit:  # a step should stay within one group
        block_k = math.gcd(block_k, x_group, 0 if format.group % 32 else format.group)

    stored_column_bytes = weight_rows * shape.itemsize // columns_per_word(format) + shape.block_m * shape.x_itemsize
    stages = min(found.stages, (gpu.shared_memory - block_k * mma_column_bytes) // (block_k * stored_column_bytes))
    splits = min(found.splits, shape.k // (gpu.architecture.limits.split_k_min_steps * block_k))
    return Gemm(block_n, block_k, max(splits, 1), found.warps, max(stages, 1))


def grouped_gemm(shape: GemmShape, format: QuantFormat, x_group: int, gpu: Gpu) -> Gemm:
    found = GROUPED_GEMM.look_up(gpu, shape.block_m, _weight_bits(shape.itemsize, format))
    return _fit_gemm(found, shape, format, x_group, gpu)


def expert_block_m(pairs: int, experts: int, gpu: Gpu) -> int:
    """Choose how many (token, expert) pairs a tile of the grouped GEMM holds."""
    return EXPERT_TILE.look_up(gpu, pairs // experts).block_m


def masked_block_m(capacity: int, gpu: Gpu) -> int:
    """Choose the pairs in a tile from a capacity alone, which is usually several times an expert's pairs."""
    return min(EXPERT_TILE.look_up(gpu, capacity // 4).block_m, 64)


def expert_gemv(k: int, summed: int, itemsize: int, format: QuantFormat, gpu: Gpu) -> Gemv:
    """Choose the settings of the experts' GEMV. A program takes one expert, or `summed` experts side by side."""
    found = (EXPERT_GEMV_SUMMED if summed else EXPERT_GEMV).look_up(gpu, _weight_bits(itemsize, format), k)
    experts = max(summed, 1)
    block_k = min(max(found.block_k, 128 * experts), max(next_power_of_2(k), 128) * experts)
    words = block_k // columns_per_word(format)
    block_n = INTERPRETER_BLOCK_N if gpu.is_interpreter else found.block_n
    return Gemv(block_n, block_k, max(min(found.warps, words // 256), 1))


def _fit_keys(found: KeyTile, row_bytes: int, gpu: Gpu) -> KeyTile:
    """Reduce a tile of keys and values, and its stages, until they fit shared memory beside one more tile."""
    block_n = max(min(found.block_n, previous_power_of_2(gpu.shared_memory // (2 * row_bytes))), 16)
    stages = max(min(found.stages, gpu.shared_memory // (block_n * row_bytes) - 1), 1)
    return found._replace(block_n=block_n, stages=stages)


def _split_keys(block_m: int, queries: int, kv_heads: int, programs: int, gpu: Gpu) -> int:
    """Return the number of key splits (split-KV) that gives the launch about this many programs."""
    wanted = programs // (kv_heads * cdiv(queries, block_m))
    return previous_power_of_2(max(min(wanted, gpu.architecture.limits.attention_max_splits), 1))


def _with_splits(found: Attention, queries: int, kv_heads: int, keys: int, programs: int, gpu: Gpu) -> Attention:
    """Split a known number of keys, so that each split has at least one tile of them."""
    most = previous_power_of_2(max(cdiv(keys, found.block_n), 1))
    return found._replace(splits=min(_split_keys(found.block_m, queries, kv_heads, programs, gpu), most))


def _fits_wide_latent_tiles(found: Attention | PagedTile, row_bytes: int, gpu: Gpu) -> bool:
    return 3 * found.block_n * row_bytes <= gpu.shared_memory


def _narrow_latent_tiles(row_bytes: int, gpu: Gpu) -> Attention:
    return _fit_keys(NARROW_LATENT_ATTENTION.look_up(gpu), row_bytes, gpu)


def attention(queries: int, kv_heads: int, keys: int, row_bytes: int, gpu: Gpu, wide_heads: bool = False) -> Attention:
    """Choose flash attention's settings. `kv_heads` is the total over all sequences, and `queries` is per KV head."""
    if choose_attention(queries) == "decode":
        found = DECODE_ATTENTION.look_up(gpu, row_bytes)
    elif wide_heads:
        found = WIDE_HEAD_PREFILL.look_up(gpu, gpu.shared_memory)
    else:
        found = PREFILL_ATTENTION.look_up(gpu, row_bytes)
    return _with_splits(_fit_keys(found, row_bytes, gpu), queries, kv_heads, keys, 2 * gpu.sms, gpu)


def latent_attention(queries: int, kv_heads: int, keys: int, row_bytes: int, gpu: Gpu) -> Attention:
    """Choose the settings of latent attention. Use narrow tiles if the table has no row, or three tiles do not fit."""
    found = LATENT_ATTENTION.find(gpu, queries)
    if found is not None and _fits_wide_latent_tiles(found, row_bytes, gpu):
        return _with_splits(found, queries, kv_heads, keys, gpu.sms, gpu)
    return _with_splits(_narrow_latent_tiles(row_bytes, gpu), queries, kv_heads, keys, 2 * gpu.sms, gpu)


def _as_paged(found: Attention) -> PagedTile:
    return PagedTile(found.block_m, found.block_n, found.warps, found.stages, programs_per_sm=2)


def _paged_tile(shape: PagedShape, gpu: Gpu) -> PagedTile:
    if choose_attention(shape.queries) == "decode":
        found = PAGED_DECODE.look_up(gpu, shape.row_bytes, shape.cache_itemsize, shape.kv_heads)
    elif shape.wide_heads:
        found = _as_paged(WIDE_HEAD_PREFILL.look_up(gpu, gpu.shared_memory))
    else:
        found = PAGED_PREFILL.look_up(gpu, shape.row_bytes, shape.cache_itemsize, shape.queries * shape.kv_heads)
    return _fit_keys(found, shape.row_bytes, gpu)


def _paged_latent_tile(shape: PagedShape, gpu: Gpu) -> PagedTile:
    if shape.is_prefill and choose_attention(shape.queries) == "prefill":
        found = PAGED_LATENT_PREFILL.find(gpu, shape.row_bytes)
    else:
        found = PAGED_LATENT_DECODE.find(gpu, shape.row_bytes, shape.queries, shape.kv_heads)
    if found is not None and _fits_wide_latent_tiles(found, shape.row_bytes, gpu):
        return found
    return _as_paged(_narrow_latent_tiles(shape.row_bytes, gpu))


def paged_attention(shape: PagedShape, gpu: Gpu) -> Attention:
    """Choose the settings of paged attention. A split that finds no keys in a short context ends at once."""
    found = _paged_latent_tile(shape, gpu) if shape.is_latent else _paged_tile(shape, gpu)
    splits = _split_keys(found.block_m, shape.queries, shape.kv_heads, found.programs_per_sm * gpu.sms, gpu)
    return Attention(found.block_m, found.block_n, found.warps, found.stages, splits)


def shared_splits(shape: PagedShape, decodes: int, programs_per_decode: int, gpu: Gpu) -> SharedSplits | None:
    """Choose the splits for decodes beside prefills, or None if one decode's programs fill the GPU.

    There is room for a whole batch, but few may be there, and one long context would then leave most SMs idle. Latent
    attention gets fewer splits, because its partial results are many times larger.
    """
    limits = gpu.architecture.limits
    programs_per_sm = 1 if shape.is_latent else limits.shared_split_programs_per_sm
    total = min(programs_per_sm * gpu.sms // programs_per_decode, decodes * limits.shared_max_splits)
    return SharedSplits(total, limits.shared_max_splits, decodes) if total > 1 else None


def conv(length: int, sequences: int, channels: int, width: int, gpu: Gpu) -> Tile:
    """Choose the convolution's tile. It covers a whole sequence, or at least the tokens that read the state."""
    found = CONV_STEP.look_up(gpu, sequences * channels) if length == 1 else CONV.look_up(gpu, length)
    rows = 1 if length == 1 else max(found.rows, next_power_of_2(width - 1))
    return Tile(rows, min(found.block, next_power_of_2(channels)), found.warps)


def scan_step(heads: int, key_size: int, value_size: int, is_transposed: bool, gpu: Gpu) -> ScanStep:
    """Choose the settings of the scan by tokens. `heads` is the total over all sequences."""
    found = SCAN_STEP.look_up(gpu, key_size, is_transposed, heads * value_size)
    return found._replace(block_v=min(found.block_v, next_power_of_2(value_size)))


def chunk_scan(heads: int, key_size: int, value_size: int, tokens: int, gpu: Gpu) -> ChunkScan:
    """Choose the settings of the scan by chunks, with as many stages as fit shared memory beside a result's tile."""
    found = CHUNK_SCAN.look_up(gpu, key_size, value_size, tokens, heads * value_size)
    block_v = min(found.block_v, max(next_power_of_2(value_size), 16))
    warps = max(found.warps * block_v // found.block_v, 1)

    def stage_bytes(chunk: int) -> int:
        return 2 * chunk * (2 * max(next_power_of_2(key_size), 16) + block_v + 2 * chunk + 8)

    room = gpu.shared_memory - 256 * block_v
    chunk = found.chunk if 2 * stage_bytes(found.chunk) <= room else found.chunk // 2
    return ChunkScan(chunk, block_v, warps, max(min(found.stages, room // stage_bytes(chunk)), 1))


def chunk_matrices(chunk: int, tiles: int, group: int, gpu: Gpu) -> Heads:
    """Choose how many of the `group` heads that share their keys one program takes."""
    found = CHUNK_MATRICES.look_up(gpu, chunk, tiles)
    return found._replace(heads=max(count for count in range(1, found.heads + 1) if group % count == 0))
