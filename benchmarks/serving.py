"""Fits what each engine adds to its kernels' times, and scores `estimate_serving` on held-out runs.

Usage: python -m benchmarks.serving TABLE [--check]. TABLE is a CSV file of measured servers. With --check nothing is
written, and a stale tensorcast/planner/engines.json or an error above its target fails.
"""

import csv
import json
import sys
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares
from tabulate import tabulate

import tensorcast as tc
from tensorcast.config.options import cost_options
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.steady_state import (
    NO_OVERHEADS,
    OVERHEADS_FILE,
    BatchMix,
    Overheads,
    StepTimes,
    latency,
)
from tensorcast.planner.steps import Scenario

Fit = dict[str, Any]  # one engine's entry in engines.json

TARGETS = {"dense": 0.09, "mixtures": 0.15}  # for the median error of the time per output token
START = Overheads(500, -5, 10, 1, 0.1, 3, 1)
SCALE = Overheads(500, 10, 5, 0.2, 0.1, 5, 0.2)
LOWER_BOUNDS = Overheads(0, -12, 0, 0.5, 0, 0, 0.1)
UPPER_BOUNDS = Overheads(20000, 100, 100, 2, 1, 20, 2)
REGULARIZATION = 0.1  # pulls each parameter towards START
NOISE = 0.05  # the relative error beyond which the robust loss becomes linear
TTFT_WEIGHT = 0.15
FOLDS = 4
MIN_RUNS = 5  # for a format of experts to get a factor of its own
NO_FIT = NO_OVERHEADS._asdict() | {"experts": {}}


class Run(NamedTuple):
    """One measured server, with our times for its steps."""

    row: dict[str, str]
    experts_format: str | None
    running: int
    mix: BatchMix[float]
    times: StepTimes[float]


def _layout(row: dict[str, str]) -> tc.ParallelConfig:
    """Read a row's layout. Experts on more ranks than attention mean data-parallel attention."""
    tp, moe_tp, moe_ep = (max(int(row[name]), 1) for name in ("tp", "moe_tp", "moe_ep"))
    if moe_tp * moe_ep == 1:
        return tc.ParallelConfig(tensor_parallel_size=tp)
    return tc.ParallelConfig(tensor_parallel_size=tp, expert_parallel_size=moe_ep, expert_tensor_parallel_size=moe_tp)


def read_runs(path: Path) -> list[Run]:
    runs = []
    for row in csv.DictReader(path.read_text().splitlines()):
        spec = ModelSpec.find(row["model"].removesuffix("-FP8"), None, None)
        quant = row["gemm_dtype"] or None
        options = {"hardware": row["gpu"], "engine": row["framework"], "quant": quant, "parallel": _layout(row)}
        model = ServingModel(spec, cost_options(options), Scenario(int(row["isl"]), int(row["osl"])))
        running = model.num_running(int(row["batch"]))
        mix, times, *_ = model.steps.timed(running)
        runs.append(Run(row, model.experts_format, running, mix, times))
    return runs


class RunArrays:
    """Several runs, with one array for each of their figures."""

    def __init__(self, runs: Sequence[Run]) -> None:
        def column(name: str) -> np.ndarray:
            return np.array([run.row[name] for run in runs], float)

        self.experts_formats = [run.experts_format for run in runs]
        self.running = np.array([run.running for run in runs])
        self.mix = BatchMix(*np.array([run.mix for run in runs]).T)
        self.times = StepTimes(*np.array([run.times for run in runs]).T)
        self.batch = column("batch")
        self.output_len = column("osl")
        self.tpot_s = column("tpot_ms") / 1e3
        self.ttft_s = column("ttft_ms") / 1e3

    def ratios(self, fit: Fit) -> np.ndarray:
        """Return predicted over measured times: one row per output token, and one to the first token."""
        experts = np.array([fit["experts"].get(name, 1) for name in self.experts_formats])
        overheads = Overheads(**fit | {"experts": experts})
        predicted = latency(self.running, self.output_len, self.mix, self.times, overheads)
        ttft = predicted.queued_ttft(self.output_len, self.batch, self.running)
        return np.array([predicted.tpot / self.tpot_s, ttft / self.ttft_s])


def fit_engine(runs: Sequence[Run]) -> Fit:
    """Fit one engine's overheads by robust least squares on the logarithm of time."""
    arrays = RunArrays(runs)
    counts = Counter(run.experts_format for run in runs if run.experts_format)
    formats = sorted(name for name, count in counts.items() if count >= MIN_RUNS)
    shared = [name for name in Overheads._fields if name != "experts"]

    def as_vector(overheads: Overheads) -> np.ndarray:
        return np.array([getattr(overheads, name) for name in shared] + [overheads.experts] * len(formats), float)

    def as_fit(vector: Sequence[float]) -> Fit:
        experts = dict(zip(formats, vector[len(shared) :], strict=True))
        return dict(zip(shared, vector, strict=False)) | {"experts": experts}

    start = as_vector(START)
    scale = as_vector(SCALE)

    def residuals(vector: np.ndarray) -> np.ndarray:
        tpot, ttft = np.log(arrays.ratios(as_fit(vector)))
        return np.concatenate([tpot, TTFT_WEIGHT * ttft, REGULARIZATION * (vector - start) / scale])

    bounds = as_vector(LOWER_BOUNDS), as_vector(UPPER_BOUNDS)
    solution = least_squares(residuals, start, bounds=bounds, loss="soft_l1", f_scale=NOISE, x_scale=scale)
    return as_fit([float(f"{value:.3g}") for value in solution.x])


def fit_engines(runs: Sequence[Run]) -> dict[str, Fit]:
    engines = sorted({run.row["framework"] for run in runs})
    return {engine: fit_engine([run for run in runs if run.row["framework"] == engine]) for engine in engines}


def ratios(runs: Sequence[Run], fits: dict[str, Fit]) -> np.ndarray:
    return np.hstack([RunArrays([run]).ratios(fits.get(run.row["framework"], NO_FIT)) for run in runs])


def held_out_ratios(runs: Sequence[Run], folds: Sequence[Hashable]) -> np.ndarray:
    """Predict each run from a fit to the runs of the other folds."""
    result = np.zeros((2, len(runs)))
    for fold in set(folds):
        held_out = [index for index, own in enumerate(folds) if own == fold]
        training = [run for run, own in zip(runs, folds, strict=True) if own != fold]
        result[:, held_out] = ratios([runs[index] for index in held_out], fit_engines(training))
    return result


def _shape_fold(run: Run) -> int:
    shape = [run.row[name] for name in ("batch", "isl", "osl")]
    return zlib.crc32(repr(shape).encode()) % FOLDS


def score(runs: Sequence[Run]) -> list[str]:
    """Print the median errors, and return the targets that they miss."""
    trials = {
        "shapes left out": held_out_ratios(runs, [_shape_fold(run) for run in runs]),
        "a model left out": held_out_ratios(runs, [run.row["model"] for run in runs]),
        "kernels alone": ratios(runs, {}),
    }
    has_experts = np.array([run.experts_format is not None for run in runs])
    rows = []
    problems = []
    for trial, predicted in trials.items():
        for group, selected in ("dense", ~has_experts), ("mixtures", has_experts):
            tpot_error, ttft_error = np.median(abs(predicted[:, selected] - 1), 1)
            rows.append((trial, group, selected.sum(), tpot_error, ttft_error))
            if trial == "shapes left out" and tpot_error > TARGETS[group]:
                problems.append(f"{group} miss {TARGETS[group]:.0%}")
    print(tabulate(rows, ("median error", "", "runs", "per output token", "to first token"), floatfmt=".1%"))
    return problems


def main(path: Path, check: bool) -> int:
    runs = read_runs(path)
    problems = score(runs)
    fits = fit_engines(runs)
    if check:
        stored = json.loads(OVERHEADS_FILE.read_text())
        tpot_change, _ = abs(ratios(runs, stored) / ratios(runs, fits) - 1)
        if tpot_change.mean() > 0.01:
            problems.append(f"{OVERHEADS_FILE.name} is stale")
    else:
        lines = (f"  {json.dumps(engine)}: {json.dumps(fit)}" for engine, fit in fits.items())
        OVERHEADS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for problem in problems:
        print(problem)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), "--check" in sys.argv[2:]))
