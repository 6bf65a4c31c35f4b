"""The families of kernels that can be tuned, each with the shapes and the launch settings to try."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks import tune_calls
from benchmarks.tune_calls import LAYERS, MIXTURES, TimedCall
from tensorcast import ops
from tensorcast._compat.fx_nodes import OpOverload
from tensorcast.config.kernel_choice import TmaTile
from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import Gpu, gpu_of
from tensorcast.kernels.launch_settings import (
    Attention,
    ChunkScan,
    ExpertTile,
    Gemm,
    Gemv,
    Heads,
    PagedTile,
    Rows,
    ScanStep,
    Tile,
)
from tensorcast.kernels.registry import FORMATS

Shape = tuple[Any, ...]  # the arguments of a family's `make_call`
Setting = Attention | ChunkScan | ExpertTile | Gemm | Gemv | Heads | PagedTile | Rows | ScanStep | Tile | TmaTile


class Candidate(NamedTuple):
    """Settings to try together on one shape. Each replaces the rows of a table. The baseline has no settings."""

    shape: Shape
    settings: tuple[tuple[str, Setting], ...]


def this_gpu() -> Gpu:
    return gpu_of(torch.empty(0, device="cuda"))


def _candidate(shape: Shape, setting: Setting, *tables: str) -> Candidate:
    return Candidate(shape, tuple((table, setting) for table in tables))


def gemv_candidates(scheme: str) -> Iterator[Candidate]:
    columns = launch_settings.columns_per_word(FORMATS[scheme].weights)
    for name, layer in LAYERS.items():
        for block_n, vectors, warps in itertools.product((2, 4, 8, 16), (1, 2, 4), (1, 2, 4, 8)):
            block_k = 256 * columns * vectors * warps
            thread_vectors = block_n * vectors * (2 if layer.gated else 1)  # of 8 words each
            fits = 4 <= thread_vectors <= 16 and 512 <= block_k <= min(layer.k, 4096)
            if fits and (vectors == 1 or scheme != "w4a16"):
                setting = Gemv(block_n, block_k, warps)
                yield _candidate((name, 1, scheme), setting, "gemv", "gemv_int4", "gemv_int4_mma", "gemv_fp4")


def gemm_candidates(scheme: str) -> Iterator[Candidate]:
    tiles = [(64, 4), (128, 4), (128, 8)]
    steps = [(128, 4), (128, 8)]
    if not FORMATS[scheme].weights.is_4bit:
        tiles = [(16, 4), (32, 4), *tiles]
        steps = [(128, 5), (256, 4)]
    for name, layer in LAYERS.items():
        channels = sum(layer.widths)
        for (block_n, warps), (block_k, stages), splits in itertools.product(tiles, steps, (1, 2, 4, 8)):
            programs = channels // (2 * block_n if layer.gated else block_n) * splits
            spills = layer.gated and (block_n, warps) == (128, 4)
            splits_needlessly = block_n <= 32 and channels >= 4096 and splits > 1
            if 96 <= programs <= 800 and not spills and not splits_needlessly:
                setting = Gemm(block_n, block_k, splits, warps, stages)
                yield _candidate((name, 32, scheme), setting, "gemm", "gemm_8bit_mma", "gemm_4bit")
                if not (FORMATS[scheme].weights.is_4bit or FORMATS[scheme].inputs.qdtype):
                    yield _candidate((name, 64, scheme), setting, "gemm_64_tokens")


def wide_gemm_candidates(scheme: str) -> Iterator[Candidate]:
    for name, layer in LAYERS.items():
        for rows, warps, stages in (64, 4, 4), (128, 8, 3), (128, 8, 5), (256, 16, 4), (128, 4, 3):
            setting = Gemm(max(rows // 2 if layer.gated else rows, 64), 128, 1, warps, stages)
            yield _candidate((name, 2048, scheme), setting, "wide_gemm", "wide_gemm_gated")


def tma_candidates(scheme: str) -> Iterator[Candidate]:
    """Time each tile of this GPU's table. A rule chooses among them, so the results are printed but not written."""
    tiles = [TmaTile(**row) for row in this_gpu().architecture.tables["gemm_tma"]]
    merged_layers = [name for name, layer in LAYERS.items() if len(layer.widths) > 1]
    for name, tokens, tile in itertools.product(merged_layers, (128, 512, 2048), tiles):
        yield _candidate((name, tokens, scheme), tile, "gemm_tma")


def attention_candidates(scheme: str) -> Iterator[Candidate]:
    for shape in (1, 32, 1, 1030), (1, 32, 1, 32000), (32, 32, 1, 1030):
        for block_n, warps, stages in itertools.product((32, 64, 128), (2, 4, 8), (1, 2, 3)):
            yield _candidate(shape, Attention(16, block_n, warps, stages), "decode_attention")
    for block_m, block_n, warps, stages in itertools.product((64, 128), (64, 128), (4, 8), (2, 3)):
        yield _candidate((1, 32, 2048, 2048), Attention(block_m, block_n, warps, stages), "prefill_attention")


def latent_candidates(scheme: str) -> Iterator[Candidate]:
    for (block_n, stages), warps in itertools.product([(32, 2), (32, 3), (32, 5), (64, 2), (64, 3)], (4, 8)):
        yield _candidate((32, 16, 4096), Attention(16, block_n, warps, stages), "latent_attention")
    for block_m, block_n in itertools.product((32, 64), (32, 64)):
        yield _candidate((32, 128, 4096), Attention(block_m, block_n, 8, 2), "latent_attention")


def _paged_candidates(shapes: Sequence[Shape], tiles: Sequence[PagedTile], table: str) -> Iterator[Candidate]:
    """A shape is a model, its decodes, its prefill tokens, and the tokens that each request has in the cache."""
    for shape in shapes:
        yield Candidate(shape, ())
        for tile in tiles:
            yield _candidate(shape, tile, table)


def paged_candidates(scheme: str) -> Iterator[Candidate]:
    """Vary the decode launch on steps of decodes, and the prefill launch on prefills and mixed steps."""
    loads = {
        "Llama-8B": [(1, 1100), (1, 32000), (8, 1100), (8, 32000), (32, 1100), (64, 4200), (128, 2100), (256, 1100)],
        "Qwen3-32B fp8": [(1, 4200), (8, 1100), (32, 1100), (64, 4200), (128, 2100), (256, 1100)],
        "Qwen3-0.6B": [(1, 1100), (32, 1100)],
    }
    shapes = [(model, batch, 0, context) for model, sizes in loads.items() for batch, context in sizes]
    steps = (32, 2, 2), (32, 4, 3), (64, 2, 2), (64, 4, 2), (64, 4, 3), (128, 4, 2), (128, 8, 2)
    tiles = [PagedTile(16, *step, programs) for step, programs in itertools.product(steps, (2, 4))]
    yield from _paged_candidates(shapes, tiles, "paged_decode")

    shapes = [(model, *step) for model in loads for step in ((0, 1024, 0), (32, 992, 1100), (0, 1024, 3072))]
    steps = (64, 32, 4, 3), (64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 8, 2), (128, 64, 8, 3), (128, 128, 8, 2)
    tiles = [PagedTile(*step, programs_per_sm=128 // step[0]) for step in steps]
    yield from _paged_candidates([*shapes, ("Llama-8B", 0, 1024, 31000)], tiles, "paged_prefill")


def wide_head_candidates(scheme: str) -> Iterator[Candidate]:
    """Vary paged attention for heads of 256 and 512 values."""
    loads = (1, 1023), (32, 1023)
    shapes = [(model, batch, 0, context) for model in ("Gemma-4 sliding", "Gemma-4 global") for batch, context in loads]
    steps = (16, 4, 3), (32, 4, 2), (32, 8, 2), (64, 8, 2)
    yield from _paged_candidates(shapes, [PagedTile(16, *step, 2) for step in steps], "paged_decode")
    prefill = "Gemma-4 global", 0, 2048, 2048
    yield Candidate(prefill, ())
    for step in (32, 32, 8, 2), (64, 16, 8, 3), (64, 32, 8, 2):
        yield _candidate(prefill, Attention(*step), "wide_head_prefill")


def paged_latent_candidates(scheme: str) -> Iterator[Candidate]:
    shapes = [("DeepSeek tp8", batch, 0, context) for batch, context in ((1, 32000), (32, 4200), (256, 1100))]
    steps = (32, 4, 3, 1), (32, 4, 2, 2), (64, 4, 2, 1), (64, 4, 3, 1), (64, 8, 3, 1)
    yield from _paged_candidates(shapes, [PagedTile(16, *step) for step in steps], "paged_latent_decode")
    wide_tiles = [PagedTile(block_m, block_n, 8, 2, 1) for block_m, block_n in itertools.product((32, 64), (32, 64))]
    yield from _paged_candidates([("DeepSeek", 32, 0, 4200)], wide_tiles, "paged_latent_decode")
    shapes = [("DeepSeek tp8", 32, 992, 1100), ("DeepSeek tp8", 0, 1024, 3072)]
    yield from _paged_candidates(shapes, wide_tiles, "paged_latent_prefill")


def _scan_candidates(model: str, value_size: int) -> Iterator[Candidate]:
    """A shape is a model, its decodes, its prefills and their length. Each of the three kernels is varied in turn."""
    steps = (16, 1), (16, 2), (32, 2), (32, 4), (64, 4), (64, 8), (128, 8)
    for shape in (model, 1), (model, 32):
        yield Candidate(shape, ())
        yield from (_candidate(shape, ScanStep(*step), "scan_step") for step in steps if step[0] <= value_size)
    shape = model, 0, 1, 2048
    yield Candidate(shape, ())
    for chunk, (block_v, warps), stages in itertools.product((32, 64), ((32, 4), (64, 4), (128, 8)), (3, 4)):
        if block_v <= value_size and (stages == 3 or chunk == 32):
            yield _candidate(shape, ChunkScan(chunk, block_v, warps, stages), "chunk_scan")
    for heads, warps in (1, 2), (4, 2), (1, 4), (2, 4), (4, 4), (8, 4):
        yield _candidate(shape, Heads(heads, warps), "chunk_matrices")


def delta_rule_candidates(scheme: str) -> Iterator[Candidate]:
    for model, heads in tune_calls.DELTA_RULE_MODELS.items():
        yield from _scan_candidates(model, heads.value_size)


def ssd_candidates(scheme: str) -> Iterator[Candidate]:
    for model, heads in tune_calls.SSD_MODELS.items():
        yield from _scan_candidates(model, heads.value_size)


def conv_candidates(scheme: str) -> Iterator[Candidate]:
    decode_tiles = [Tile(1, block, warps) for block, warps in ((64, 1), (256, 1), (256, 4), (512, 2), (1024, 4))]
    prefill_tiles = [Tile(8, 256, 1), Tile(8, 512, 4), Tile(16, 128, 1), Tile(16, 256, 2), Tile(16, 256, 4)]
    for decodes, tile in itertools.product((1, 32), decode_tiles):
        yield _candidate(("Qwen3.5-27B", decodes), tile, "conv_step")
    for tile in prefill_tiles:
        yield _candidate(("Qwen3.5-27B", 0, 1, 2048), tile, "conv")


def rows_candidates(scheme: str) -> Iterator[Candidate]:
    widths = 128, 320, 1024, 4800, 6144
    for width, rows, warps in itertools.product(widths, (1, 2, 4, 8, 16, 32, 64), (1, 2, 4, 8, 16)):
        if 8 <= rows * width // (32 * warps) <= 80:  # values in a thread
            yield _candidate((38400, width), Rows(rows, warps), "rows")


def expert_gemv_candidates(scheme: str) -> Iterator[Candidate]:
    """Vary each projection's setting in turn, with the other's as it is."""
    columns = launch_settings.columns_per_word(FORMATS[scheme].weights)
    for table, block_ks in {"expert_gemv": (512, 1024, 2048), "expert_gemv_summed": (1024, 2048, 8192)}.items():
        for block_n, vectors, warps in itertools.product((2, 4, 8, 16), (1, 2), (1, 2, 4, 8)):
            block_k = 256 * columns * vectors * warps
            if 4 <= block_n * vectors <= 16 and block_k in block_ks:
                for model in MIXTURES:
                    yield _candidate((model, 1, scheme), Gemv(block_n, block_k, warps), table)


def grouped_gemm_candidates(scheme: str) -> Iterator[Candidate]:
    block_ks = (128, 256) if FORMATS[scheme].weights.is_4bit else (64, 128, 256)
    for (block_n, warps), block_k, stages in itertools.product([(64, 4), (128, 4), (128, 8)], block_ks, (3, 5)):
        setting = Gemm(block_n, block_k, 1, warps, stages)
        yield Candidate(("Qwen3-30B", 32, scheme), (("expert_tile", ExpertTile(16)), ("grouped_gemm", setting)))
    tiles = [(64, 128, 4), (64, 256, 8), (128, 64, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8)]
    for (block_m, block_n, warps), stages in itertools.product(tiles, (3, 4)):
        setting = Gemm(block_n, block_ks[0], 1, warps, stages)
        yield Candidate(("Qwen3-30B", 2048, scheme), (("expert_tile", ExpertTile(block_m)), ("grouped_gemm", setting)))


def embedding_candidates(scheme: str) -> Iterator[Candidate]:
    tiles = Tile(1, 256, 1), Tile(1, 512, 1), Tile(4, 512, 4), Tile(16, 256, 4)
    for tokens, tile in itertools.product((20, 1200), tiles):
        yield _candidate((tokens,), tile, "embedding")


def masked_candidates(scheme: str) -> Iterator[Candidate]:
    tiles = Tile(1, 1024, 4), Tile(4, 1024, 4), Tile(8, 512, 4), Tile(16, 128, 4)
    for count, tile in itertools.product((1024, 60), tiles):
        yield _candidate((1024, count), tile, "masked_quantize")


class Family(NamedTuple):
    op: OpOverload
    kernel: str
    make_call: Callable[..., TimedCall]
    candidates: Callable[[str], Iterator[Candidate]]


FAMILIES = {
    "gemv": Family(ops.linear.fused_linear, "gemv", tune_calls.linear_call, gemv_candidates),
    "gemm": Family(ops.linear.fused_linear, "gemm", tune_calls.linear_call, gemm_candidates),
    "wide_gemm": Family(ops.linear.fused_linear, "wide_gemm", tune_calls.linear_call, wide_gemm_candidates),
    "gemm_tma": Family(ops.linear.fused_linear, "dense", tune_calls.linear_call, tma_candidates),
    "attention": Family(ops.attention.attention, "flash", tune_calls.attention_call, attention_candidates),
    "latent": Family(ops.attention.latent_attention, "latent", tune_calls.latent_call, latent_candidates),
    "paged": Family(ops.paged.paged_attention, "flash", tune_calls.paged_call, paged_candidates),
    "wide_heads": Family(ops.paged.paged_attention, "flash", tune_calls.paged_call, wide_head_candidates),
    "paged_latent": Family(
        ops.paged.paged_latent_attention, "latent", tune_calls.paged_latent_call, paged_latent_candidates
    ),
    "delta_rule": Family(
        ops.recurrent_delta.paged_gated_delta_rule, "scan", tune_calls.delta_rule_call, delta_rule_candidates
    ),
    "ssd": Family(ops.recurrent_ssd.paged_ssd_scan, "scan", tune_calls.ssd_call, ssd_candidates),
    "conv": Family(ops.recurrent_conv.paged_causal_conv, "conv", tune_calls.conv_call, conv_candidates),
    "rows": Family(ops.norm.norm_activation, "rows", tune_calls.rows_call, rows_candidates),
    "expert_gemv": Family(ops.moe.moe, "experts", tune_calls.moe_call, expert_gemv_candidates),
    "grouped_gemm": Family(ops.moe.moe, "experts", tune_calls.moe_call, grouped_gemm_candidates),
    "embedding": Family(ops.norm.embed_sum_norm, "embed", tune_calls.embedding_call, embedding_candidates),
    "masked": Family(ops.quantize.masked_per_token_quant, "masked", tune_calls.masked_call, masked_candidates),
}
