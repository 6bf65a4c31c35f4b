"""Times launch settings on this GPU, and writes the fastest as an architecture file for tensorcast/kernels/tuning.

    python -m benchmarks.tune gemv:w4a16:8B attention --write tensorcast/kernels/tuning/sm90.json

Each candidate is compiled in a worker process, checked against the op's body, and timed in a CUDA graph.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

from benchmarks import tune_calls
from benchmarks.tune_calls import LAYERS, MIXTURES, TimedCall
from tensorcast import ops
from tensorcast._compat.fx_nodes import OpOverload, written_parameters
from tensorcast.config.architectures import TableRow
from tensorcast.config.kernel_choice import TmaTile
from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import Gpu, gpu_of, launching_for
from tensorcast.kernels.integers import cdiv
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
    Table,
    Tile,
)
from tensorcast.kernels.registry import FORMATS, kernels_of
from tensorcast.ops.registry import op_spec
from tensorcast.tools.bench.timing import COLD_BYTES, time_in_graph
from tensorcast.tools.verify.errors import relative_error

SHOWN = 8  # candidates that are printed for each shape

Shape = tuple[Any, ...]  # the arguments of a family's `make_call`
Setting = Attention | ChunkScan | ExpertTile | Gemm | Gemv | Heads | PagedTile | Rows | ScanStep | Tile | TmaTile


class Candidate(NamedTuple):
    """Settings to try together on one shape. Each replaces the rows of a table. The baseline has no settings."""

    shape: Shape
    settings: tuple[tuple[str, Setting], ...]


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


def wide_gemm_candidates(scheme: str) -> Iterator[Candidate]:
    for name, layer in LAYERS.items():
        for rows, warps, stages in (64, 4, 4), (128, 8, 3), (128, 8, 5), (256, 16, 4), (128, 4, 3):
            setting = Gemm(max(rows // 2 if layer.gated else rows, 64), 128, 1, warps, stages)
            yield _candidate((name, 2048, scheme), setting, "wide_gemm", "wide_gemm_gated")


def tma_candidates(scheme: str) -> Iterator[Candidate]:
    """Time each tile of this GPU's table. A rule chooses among them, so the results are printed but not written."""
    tiles = [TmaTile(**row) for row in _this_gpu().architecture.tables["gemm_tma"]]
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
    for heads, warps in (1, 4), (2, 4), (4, 4), (8, 4):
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


class Timing(NamedTuple):
    family: str
    candidate: Candidate
    seconds: float


class Lookup(NamedTuple):
    table: Table[Any]
    sizes: tuple[int, ...]


def _this_gpu() -> Gpu:
    return gpu_of(torch.empty(0, device="cuda"))


def _as_row(setting: Setting) -> dict[str, int]:
    row = setting._asdict()
    if isinstance(setting, Attention):
        del row["splits"]
    return row


@functools.cache
def _gpu_with(gpu: Gpu, candidate: Candidate) -> Gpu:
    """Return a GPU whose tables give a candidate's settings for every size."""
    architecture = gpu.architecture
    tables = {**architecture.tables, **{table: [_as_row(setting)] for table, setting in candidate.settings}}
    limits = architecture.limits._replace(gemm_tma_min_fill=0.0)
    return dataclasses.replace(gpu, architecture=dataclasses.replace(architecture, tables=tables, limits=limits))


def _kernel_of(family: str) -> Callable[..., Any]:
    return next(kernel.run for kernel in kernels_of(FAMILIES[family].op) if kernel.name == FAMILIES[family].kernel)


def _run(family: str, candidate: Candidate, calls: Sequence[TimedCall]) -> Any:
    run = _kernel_of(family)
    with launching_for(_gpu_with(_this_gpu(), candidate)):
        for call in calls:
            result = run(*call.args)
    return result


@functools.lru_cache(maxsize=1)
def _example(family: str, shape: Shape) -> TimedCall:
    return FAMILIES[family].make_call(*shape)


def _compiles(job: tuple[str, Candidate]) -> bool:
    family, candidate = job
    try:
        _run(family, candidate, [_example(family, candidate.shape)])
    except (triton.OutOfResources, triton.CompilationError) as error:
        print(f"{type(error).__name__}: {job}", flush=True)
        return False
    return True


def _checked_part(family: str, shape: Shape, result: Any) -> torch.Tensor:
    """Return the part of a result that is compared: the defined scales of the masked layout, or else the first."""
    return result[1][:, : shape[1]] if family == "masked" else result[0]


def _with_own_state(op: OpOverload, call: TimedCall) -> TimedCall:
    """Copy the arguments that an op writes to."""
    written = written_parameters(op)
    named = zip(op_spec(op).argument_names, call.args, strict=False)
    return call._replace(args=tuple(value.clone() if name in written else value for name, value in named))


def time_shape(family: str, shape: Shape, candidates: Sequence[Candidate]) -> list[Timing]:
    """Time the candidates for one shape, on more inputs than L2 holds, and print the fastest."""
    op, _, make_call, _ = FAMILIES[family]
    first = make_call(*shape)
    copies = min(max(int(COLD_BYTES / first.moved_bytes), 3), 23)
    calls = [_with_own_state(op, first), *(make_call(*shape) for _ in range(copies))]
    calls *= cdiv(12, len(calls))
    expected = _checked_part(family, shape, op_spec(op).body(*_with_own_state(op, first).args))
    timings = []
    for candidate in candidates:
        found = _run(family, candidate, [_with_own_state(op, first)])
        error = relative_error(_checked_part(family, shape, found), expected, torch.bfloat16)
        if error > 2:  # the body rounds too
            print(f"WRONG by {error:.1f} times the allowance: {family} {candidate}", flush=True)
            continue
        seconds = time_in_graph(functools.partial(_run, family, candidate, calls)) / len(calls)
        timings.append(Timing(family, candidate, seconds))
    ranked = sorted(timings, key=lambda timing: timing.seconds)
    for timing in ranked[:SHOWN] + [timing for timing in ranked[SHOWN:] if not timing.candidate.settings]:
        settings = ", ".join(map(str, dict.fromkeys(setting for _, setting in timing.candidate.settings))) or "baseline"
        rate = first.moved_bytes / timing.seconds / 1e12
        print(f"{family} {shape}: {timing.seconds * 1e6:.1f} us, {rate:.2f} TB/s, {settings}", flush=True)
    return timings


def lookups_of(family: str, candidate: Candidate, gpu: Gpu) -> set[Lookup]:
    """Return where a call looks up the tables that a candidate replaces. Nothing is launched."""
    replaced = dict(candidate.settings)
    with (
        mock.patch.object(Table, "find", autospec=True, side_effect=Table.find) as find,
        launching_for(_gpu_with(gpu, candidate), lambda launch: None),
    ):
        _kernel_of(family)(*_example(family, candidate.shape).args)
    lookups = (Lookup(table, tuple(sizes)) for (table, _, *sizes), _ in find.call_args_list)
    return {lookup for lookup in lookups if lookup.table.name in replaced}


def best_settings(timings: Sequence[Timing], gpu: Gpu) -> dict[Lookup, Setting]:
    """Choose a setting for each lookup. Where several shapes share one, the least mean slowdown wins."""
    fastest: dict[tuple[str, Shape], float] = defaultdict(lambda: math.inf)
    for family, candidate, seconds in timings:
        fastest[family, candidate.shape] = min(fastest[family, candidate.shape], seconds)
    slowdowns: dict[Lookup, dict[Setting, dict[Shape, float]]] = defaultdict(lambda: defaultdict(dict))
    for family, candidate, seconds in timings:
        for lookup in lookups_of(family, candidate, gpu):
            by_shape = slowdowns[lookup][dict(candidate.settings)[lookup.table.name]]
            slowdown = seconds / fastest[family, candidate.shape]
            by_shape[candidate.shape] = min(slowdown, by_shape.get(candidate.shape, math.inf))

    def rank(item: tuple[Setting, dict[Shape, float]]) -> tuple[int, float]:
        """A setting that did not run on every shape comes last."""
        return -len(item[1]), sum(item[1].values())

    return {lookup: min(settings.items(), key=rank)[0] for lookup, settings in slowdowns.items()}


def with_row(rows: Sequence[TableRow], lookup: Lookup, setting: Setting) -> list[TableRow]:
    """Insert a row whose bounds are the measured sizes, just before the row that those sizes get now."""
    bounds = {f"max_{key}": size for key, size in zip(lookup.table.keys, lookup.sizes, strict=True)}
    matches = (all(size <= row.get(name, math.inf) for name, size in bounds.items()) for row in rows)
    position = next((index for index, is_match in enumerate(matches) if is_match), len(rows))
    later = [row for row in rows[position:] if any(row.get(name) != size for name, size in bounds.items())]
    return [*rows[:position], bounds | _as_row(setting), *later]


def format_json(value: object, indent: str = "") -> str:
    """Format an architecture file with one table row on each line."""
    inner = indent + "  "
    if isinstance(value, Mapping) and value:
        entries = [f"{inner}{json.dumps(key)}: {format_json(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(entries) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return "[\n" + ",\n".join(inner + json.dumps(row) for row in value) + f"\n{indent}]"
    return json.dumps(value)


def write_architecture(path: Path, gpu: Gpu, gpu_name: str, best: Mapping[Lookup, Setting]) -> None:
    """Update an architecture file, or create one that inherits from the file that this GPU uses now."""
    if path.exists():
        data = json.loads(path.read_bytes())
    else:
        described = {"name": gpu_name, "sms": gpu.sms, "shared_memory": gpu.shared_memory}
        data = {"inherits": gpu.architecture.name, "gpu": described}
    tables = data.setdefault("tables", {})
    for lookup, setting in best.items():
        name = lookup.table.name
        tables[name] = with_row(tables.get(name, gpu.architecture.tables[name]), lookup, setting)
    path.write_text(format_json(data) + "\n")


def _jobs(selections: Sequence[str]) -> Iterator[tuple[str, Candidate]]:
    for selection in selections:
        family, _, rest = selection.partition(":")
        scheme, _, prefix = rest.partition(":")
        for candidate in dict.fromkeys(FAMILIES[family].candidates(scheme or "none")):
            if str(candidate.shape[0]).startswith(prefix):
                yield family, candidate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("selections", nargs="*", metavar="FAMILY[:SCHEME[:SHAPES]]", help=", ".join(FAMILIES))
    parser.add_argument("--write", type=Path, metavar="FILE", help="the architecture file to update or create")
    args = parser.parse_args()
    jobs = list(_jobs(args.selections or list(FAMILIES)))
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 15)) as pool:
        jobs = list(itertools.compress(jobs, pool.map(_compiles, jobs, chunksize=3)))
    timings = []
    for (family, shape), group in itertools.groupby(jobs, lambda job: (job[0], job[1].shape)):
        timings += time_shape(family, shape, [candidate for _, candidate in group])
    if args.write:
        gpu = _this_gpu()
        write_architecture(args.write, gpu, torch.cuda.get_device_name(), best_settings(timings, gpu))


if __name__ == "__main__":
    main()
