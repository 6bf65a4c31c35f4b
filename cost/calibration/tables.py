"""Reads CSV tables of measured kernel times. docs/cost-model.md lists the file names and their columns."""

import csv
import inspect
import io
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tensorcast.config.formats import QUANT_DTYPES
from tensorcast.config.kernel_fits import COLLECTIVE_KINDS, KERNEL_FORMATS
from tensorcast.cost.model.collectives import sent_bytes
from tensorcast.cost.model.kernels import MODELS
from tensorcast.utils.errors import TensorcastError, require_choice
from tensorcast.utils.files import read_text

# The widths of DeepSeek's latent attention (MLA), which the tables assume.
LATENT = 512
ROPE = 64
HEAD = 128
# Other engines' names for our formats. They call a weight-only FP4 format "w4a16_" and its dtype.
FORMAT_ALIASES = {
    "int4wo": "w4a16",
    "fp16": "bf16",
    **{f"w4a16_{dtype.name}": dtype.weight_only_scheme for dtype in QUANT_DTYPES.values() if dtype.is_fp4},
}
WHOLE_NUMBER = re.compile(r"0*[1-9][0-9]{0,17}([.,]00?)?")
DECIMAL_NUMBER = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
AMBIGUOUS_COMMA = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")


class Family(NamedTuple):
    """Kernels that share one set of parameters."""

    engine: str
    kind: str
    format: str


class Sample(NamedTuple):
    sizes: tuple[float, ...]  # the arguments of the kind's timing model
    seconds: float


Samples = dict[Family, list[Sample]]


class MeasuredCall(NamedTuple):
    kind: str
    format: str
    sizes: tuple[float, ...]


class Row(dict[str, str]):
    """One line of a table. Thousands separators are an error, because 1,536 and 1.536 each have two readings."""

    def numbers(self, *columns: str) -> list[float]:
        for column in columns:
            if not WHOLE_NUMBER.fullmatch(self[column]):
                raise ValueError(f"{column} must be a positive whole number without separators, not {self[column]!r}")
        return [float(self[column].replace(",", ".")) for column in columns]

    def seconds(self) -> float:
        text = self["latency_us"]
        if DECIMAL_NUMBER.fullmatch(text) and not AMBIGUOUS_COMMA.fullmatch(text):
            microseconds = float(text.replace(",", "."))
            if 0 < microseconds < math.inf:
                return microseconds * 1e-6
        raise ValueError(f"latency_us must be a positive number without separators of thousands, not {text!r}")


def _gemm(row: Row) -> MeasuredCall:
    return MeasuredCall("gemm", row["dtype"], tuple(row.numbers("m", "n", "k")))


def _decode(row: Row) -> MeasuredCall:
    batch, keys, heads, kv_heads, head_dim = row.numbers("batch", "kv_len", "q_heads", "kv_heads", "head_dim")
    return MeasuredCall("decode", row["kv_dtype"], (batch, keys, heads, kv_heads, 2 * head_dim, 2 * head_dim))


def _prefill(row: Row) -> MeasuredCall:
    batch, tokens, heads, kv_heads, head_dim = row.numbers("batch", "seq_len", "q_heads", "kv_heads", "head_dim")
    return MeasuredCall("prefill", row["dtype"], (batch, tokens, (tokens + 1) / 2, heads, kv_heads, 2 * head_dim))


def _latent_decode(row: Row) -> MeasuredCall:
    batch, keys, heads = row.numbers("batch", "kv_len", "q_heads")
    return MeasuredCall("latent_decode", row["kv_dtype"], (batch, keys, heads, 1, 2 * LATENT + ROPE, LATENT + ROPE))


def _latent_prefill(row: Row) -> MeasuredCall | None:
    """Read TensorRT-LLM's rows only, because only they measure attention on expanded heads."""
    batch, tokens, heads = row.numbers("batch", "seq_len", "q_heads")
    if not row["source"].startswith("trtllm"):
        return None
    sizes = batch, tokens, (tokens + 1) / 2, heads, heads, 2 * HEAD + ROPE
    return MeasuredCall("latent_prefill", row["kv_dtype"], sizes)


def _experts(row: Row) -> MeasuredCall:
    columns = "tokens", "hidden", "inter", "topk", "experts", "tp", "ep"
    tokens, hidden, intermediate, top_k, count, tp_size, ep_size = row.numbers(*columns)
    format = row["dtype"]
    skewed = float(row["routing"] != "balanced")
    return MeasuredCall("experts", format, (tokens, hidden, intermediate / tp_size, top_k, count, 1 / ep_size, skewed))


def _delta_rule(row: Row) -> MeasuredCall:
    """Read a kernel of a delta-rule layer. Its convolution covers the queries, the keys and the values."""
    columns = "batch_size", "seq_len", "num_v_heads", "num_k_heads", "head_k_dim", "head_v_dim"
    batch, tokens, heads, key_heads, key_size, value_size = sizes = tuple(row.numbers(*columns))
    require_choice("phase", row["phase"], ("context", "generation"))
    is_decode = row["phase"] == "generation"
    if "conv" not in row["kernel"]:
        return MeasuredCall("delta_step" if is_decode else "delta_chunks", "bf16", sizes)
    channels = 2 * key_heads * key_size + heads * value_size
    return MeasuredCall("conv_step" if is_decode else "conv", "bf16", (batch, tokens, channels, *row.numbers("d_conv")))


def _collective(row: Row) -> MeasuredCall | None:
    kind = row.get("op", "all_reduce").replace("alltoall", "all_to_all")
    tensor_bytes, ranks = row.numbers("bytes", "ranks")
    require_choice("collective", kind, COLLECTIVE_KINDS)
    is_in_cuda_graph = row.get("mode", "graph") == "graph"
    is_int8_sum = kind == "all_reduce" and row.get("dtype") == "int8"
    if not is_in_cuda_graph or is_int8_sum:
        return None
    return MeasuredCall(kind, "bf16", (sent_bytes(kind, tensor_bytes, ranks), ranks))


def _any_kernel(row: Row) -> MeasuredCall:
    """Read a row as `as_table` writes it."""
    kind = row["kind"]
    require_choice("kind", kind, MODELS)
    sizes = tuple(map(float, row["sizes"].split()))
    _, _, *size_names = inspect.signature(MODELS[kind]).parameters
    if len(sizes) != len(size_names) or not all(0 <= size < math.inf for size in sizes):
        raise ValueError(f"these are not the sizes of a call of {kind}")
    return MeasuredCall(kind, row["dtype"], sizes)


def as_table(samples: Samples) -> str:
    """Return the text of a kernels_GPU.csv, whose sizes are the arguments of each kind's timing model."""
    lines = ["source,kind,dtype,sizes,latency_us\n"]
    for family, members in samples.items():
        for sizes, seconds in members:
            sizes_text = " ".join(f"{size:.10g}" for size in sizes)
            lines.append(f"{','.join(family)},{sizes_text},{seconds * 1e6:.2f}\n")
    return "".join(lines)


RowReader = Callable[[Row], MeasuredCall | None]
# {gpu} stands for a profile's name. A table without it has a column named "gpu".
TABLES: dict[str, RowReader] = {
    "gemm_{gpu}": _gemm,
    "attn_decode_{gpu}": _decode,
    "attn_prefill_{gpu}": _prefill,
    "mla_decode_{gpu}": _latent_decode,
    "mla_prefill_{gpu}": _latent_prefill,
    "moe_{gpu}": _experts,
    "kernels_{gpu}": _any_kernel,
    "delta_rule": _delta_rule,
    "nccl": _collective,
    "custom_allreduce": _collective,
}


def _rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Yield each row that is not blank with its line number, in lower case."""
    text = read_text(path)
    header, _, _ = text.partition("\n")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=max(",;\t", key=header.count))
    try:
        columns = [name.strip().lower() for name in next(reader, [])]
        for line in reader:
            cells = [cell.strip().lower() for cell in line]
            if any(cells):
                yield reader.line_num, Row(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise TensorcastError(f"{path}, line {reader.line_num}: {error}") from error


def _read_table(path: Path, read_row: RowReader, gpu: str) -> Iterator[tuple[Family, Sample]]:
    for line, row in _rows(path):
        if row.get("gpu", gpu) != gpu:
            continue
        try:
            call = read_row(row)
            if call is None:
                continue
            format = FORMAT_ALIASES.get(call.format, call.format)
            require_choice("dtype", format, KERNEL_FORMATS)
            sample = Sample(call.sizes, row.seconds())
            engine, _, _version = row["source"].partition("-")
        except KeyError as error:
            raise TensorcastError(f"{path}, line {line}: it has no {error}, which the first line must name") from error
        except (ValueError, TensorcastError) as error:
            raise TensorcastError(f"{path}, line {line}: {error}") from error
        yield Family(engine, call.kind, format), sample


def read_tables(folder: Path, gpu: str) -> Samples:
    """Read one GPU's samples from all tables in a folder."""
    if not folder.is_dir():
        raise TensorcastError(f"{folder} is not a folder of measurement tables")
    gpu = gpu.lower()
    files = {path.name.lower(): path for path in folder.iterdir()}
    samples: Samples = defaultdict(list)
    for name, read_row in TABLES.items():
        path = files.get(f"{name.format(gpu=gpu)}.csv")
        if path is not None:
            for family, sample in _read_table(path, read_row, gpu):
                samples[family].append(sample)
    return dict(samples)
