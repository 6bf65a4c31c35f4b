"""Reads the tables of measured servers, and turns each row into the arguments of `estimate_serving`.

The tables merge several sources, so some rows are repeated, misspelled or incomplete. The rules that repair or drop a
row look only at the tables, never at an estimate.
"""

import csv
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import tensorcast as tc

Row = dict[str, str]

# Checkpoints of one architecture count as one model, and are left out of a fit together.
MODELS = {
    "DeepSeek": "DeepSeek-R1",
    "Llama-3.1-8B": "Llama-3.1-8B",
    "Qwen3-235B": "Qwen3-235B-A22B",
    "Qwen3-32B": "Qwen3-32B",
    "Qwen3.5-397B": "Qwen3.5-397B-A17B",
    "gpt-oss-120b": "gpt-oss-120b",
}
DENSE = "Llama-3.1-8B", "Qwen3-32B"
OWN_FORMAT = ("gpt-oss-120b",)  # released in MXFP4 alone, which the tables list as nvfp4 or fp8
LARGEST_AGGREGATED = 8  # GPUs; the table's larger "aggregated" servers repeat the figures of its split ones


class Run(NamedTuple):
    model: str  # a key of MODELS
    arguments: dict[str, Any]  # of `estimate_serving`
    tpot_s: float
    ttft_s: float
    row: Row

    @property
    def is_split(self) -> bool:
        return "prefill" in self.arguments


def _size(row: Row, column: str) -> int:
    return max(int(row.get(column) or 1), 1)


def _is_squared(row: Row) -> bool:
    """Tell whether a row gives n GPUs with expert parallelism as n x n, as in tp 64, moe_tp 8 and moe_ep 8."""
    moe_ep = _size(row, "moe_ep")
    return row.get("mode") == "agg" and row["attn_dp"] != "" and moe_ep > 1 and _size(row, "moe_tp") == moe_ep


def layout_of(row: Row, pool: str = "") -> tc.ParallelConfig:
    """Read the layout of a row, or of its pool "prefill_" or "decode_"."""
    tp, pp, dp, moe_tp, moe_ep = (_size(row, pool + name) for name in ("tp", "pp", "attn_dp", "moe_tp", "moe_ep"))
    assert pp == 1, "no pipeline has been measured"
    if _is_squared(row):
        tp, moe_tp = min(tp, moe_ep), 1
    elif not row[pool + "attn_dp"] and _size(row, "concurrency") == tp * _size(row, "batch"):
        tp = 1  # TensorRT-LLM's tp_size counts the ranks of data-parallel attention too
    if row[pool + "moe_ep"] == "0" and dp > 1:
        moe_ep = tp * dp  # vLLM's data-parallel ranks share the experts
    if moe_tp * moe_ep == 1:
        return tc.ParallelConfig(tensor_parallel_size=tp)
    return tc.ParallelConfig(tensor_parallel_size=tp, expert_parallel_size=moe_ep, expert_tensor_parallel_size=moe_tp)


def _run(row: Row, configs: Path) -> Run:
    model = next(name for name in MODELS if name in row["model"])
    arguments: dict[str, Any] = {
        "model": str(configs / MODELS[model]),
        "hardware": row["gpu"],
        "engine": row["framework"],
        "quant": None if model in OWN_FORMAT else row["gemm_dtype" if model in DENSE else "moe_dtype"] or None,
        "input_len": int(row["isl"]),
        "output_len": int(row["osl"]),
    }
    if row.get("mode") == "disagg":
        prefill = tc.Pool(layout_of(row, "prefill_"), workers=int(row["prefill_workers"]))
        arguments |= {"parallel": layout_of(row, "decode_"), "prefill": prefill}
        arguments |= {"batch": int(row["decode_batch"]), "workers": int(row["decode_workers"])}
    else:
        layout = layout_of(row)
        batch = int(row["batch"])
        if _is_squared(row):
            batch = int(row["concurrency"]) * layout.tensor_parallel_size // layout.world_size
        arguments |= {"parallel": layout, "batch": batch}
    return Run(model, arguments, float(row["tpot_ms"]) / 1e3, float(row["ttft_ms"]) / 1e3, row)


def read_runs(folder: Path) -> tuple[list[Run], Counter[str]]:
    """Return each distinct run of serving.csv and fleet.csv, and how many rows were dropped for which reason."""
    rows = [row for name in ("serving", "fleet") for row in csv.DictReader((folder / f"{name}.csv").open())]
    runs: dict[tuple[float, float], Run] = {}
    dropped = Counter[str]()
    for row in sorted(rows, key=_is_squared):
        if row.get("mode") == "disagg" and not row["decode_workers"]:
            dropped["split, without the number of workers"] += 1
            continue
        if row.get("mode") == "agg" and layout_of(row).world_size > LARGEST_AGGREGATED:
            dropped["split, but listed as aggregated"] += 1
            continue
        run = _run(row, folder.parent / "models")
        if runs.setdefault((round(run.tpot_s, 5), round(run.ttft_s, 3)), run) is not run:
            dropped["repeated"] += 1
    return list(runs.values()), dropped
