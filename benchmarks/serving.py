"""Fits tensorcast/planner/engines.json to measured servers, and scores `estimate_serving` with each model left out.

Usage: python -m benchmarks.serving TABLES [--check]. TABLES is the folder of serving.csv and fleet.csv, beside the
folder "models" of their configs. With --check nothing is fitted or written: a sample of the runs is estimated with the
stored fit, which fails if an error misses its target or has moved since the fit.
"""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from tabulate import tabulate

import tensorcast as tc
from benchmarks.measured_servers import Run, read_runs
from benchmarks.serving_fit import ENGINES, PRIORS, Fit, fit_engines, sample_of
from tensorcast.config.hardware import find_hardware
from tensorcast.planner.engine_overheads import FITS_FILE, fits
from tensorcast.planner.expected_error import COVERAGE, FEATURES, features_of
from tensorcast.planner.steps import Scenario
from tensorcast.utils.files import write_text

FIGURES = "tpot", "ttft", "throughput"
TPOT_TARGET = 0.12  # for the median error over all aggregated runs
GROUP_TARGET = 0.20  # the same for each model, and for split serving
TTFT_TARGET = 0.35
LEAST_RUNS = 5  # for a GPU or a feature to count as measured on an engine
CHECKED_MODELS = "DeepSeek", "Qwen3-32B", "gpt-oss-120b"
STALE = 0.005  # the change in a mean error that calls for a new fit


def ratios(runs: Sequence[Run], engines: dict[str, Fit]) -> np.ndarray:
    """Return measured over estimated values, with a row for each run and a column for each of FIGURES."""
    rows = []
    with mock.patch.dict(fits(), engines=engines):
        for run in runs:
            found = tc.estimate_serving(**run.arguments)
            later_tokens = run.arguments["output_len"] - 1
            # With a fixed number of requests in flight, the throughput is inverse to a request's time.
            throughput = (found.ttft_s + later_tokens * found.tpot_s) / (run.ttft_s + later_tokens * run.tpot_s)
            rows.append((run.tpot_s / found.tpot_s, run.ttft_s / found.ttft_s, throughput))
    return np.array(rows)


def median_errors(measured_over_estimated: np.ndarray) -> np.ndarray:
    return np.median(abs(1 / measured_over_estimated - 1), axis=0)


def ranges(measured_over_estimated: np.ndarray) -> np.ndarray:
    """Return the low and the high factor of each figure's central range."""
    return np.quantile(measured_over_estimated, [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2], axis=0)


def score(runs: Sequence[Run], left_out: np.ndarray) -> list[str]:
    """Print the errors, and return the targets that they miss.

    A run counts as covered by the range that the other models' errors give, so its own model has no part in that.
    """
    models = np.array([run.model for run in runs])
    is_split = np.array([run.is_split for run in runs])
    covered = np.zeros(len(runs), bool)
    for model in set(models):
        low, high = ranges(left_out[models != model, 0])
        covered |= (models == model) & (low <= left_out[:, 0]) & (left_out[:, 0] <= high)

    groups = {model: (models == model) & ~is_split for model in sorted(set(models))}
    groups |= {"all aggregated": ~is_split, "split": is_split, "all": is_split | ~is_split}
    rows = []
    problems = []
    for name, selected in groups.items():
        tpot, ttft, throughput = median_errors(left_out[selected])
        rows.append((name, selected.sum(), tpot, ttft, throughput, covered[selected].mean()))
        if tpot > (TPOT_TARGET if name == "all aggregated" else GROUP_TARGET):
            problems.append(f"{name}: the time per output token misses its target")
        if name in ("all aggregated", "all") and ttft > TTFT_TARGET:
            problems.append(f"{name}: the time to first token misses its target")
    print(tabulate(rows, ("left out", "runs", "TPOT", "TTFT", "throughput", "TPOT in range"), floatfmt=".1%"))
    return problems


def _error(left_out: np.ndarray) -> dict[str, Any]:
    bounds = ranges(left_out).T.round(2).tolist()
    return {"median": round(float(median_errors(left_out)[0]), 3), **dict(zip(FIGURES, bounds, strict=True))}


def _features(run: Run) -> set[str]:
    gpu = find_hardware(run.arguments["hardware"])
    layouts = [run.arguments["parallel"], *([run.arguments["prefill"].parallel] if run.is_split else [])]
    found = {name for layout in layouts for name in features_of(layout, gpu, Scenario(1, 1))}
    return found | {"split"} if run.is_split else found


def _measured(runs: Sequence[Run]) -> dict[str, list[str]]:
    gpus = Counter(run.arguments["hardware"] for run in runs)
    features = Counter(name for run in runs for name in _features(run))
    return {
        "gpus": sorted(name for name, count in gpus.items() if count >= LEAST_RUNS),
        "features": [name for name in FEATURES if features[name] >= LEAST_RUNS],
    }


def checked_runs(runs: Sequence[Run]) -> list[Run]:
    """Return a sample that needs few traces: each checked model's most common deployment, aggregated and split."""

    def deployment(run: Run) -> tuple[object, ...]:
        pool = run.arguments.get("prefill")
        return run.model, run.is_split, run.arguments["quant"], run.arguments["parallel"], pool and pool.parallel

    most_common: dict[tuple[object, ...], tuple[object, ...]] = {}
    for key, count in Counter(map(deployment, runs)).most_common():
        if key[0] in CHECKED_MODELS and count >= LEAST_RUNS:
            most_common.setdefault(key[:2], key)
    return [run for run in runs if deployment(run) in most_common.values()]


def _mean_errors(measured_over_estimated: np.ndarray) -> list[float]:
    return abs(np.log(measured_over_estimated)).mean(axis=0).round(4).tolist()


def _write(sections: dict[str, dict[str, Any]]) -> None:
    """Write JSON with one line for each entry of a section."""
    texts = []
    for name, entries in sections.items():
        lines = ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        texts.append(f'  "{name}": {{\n{lines}\n  }}')
    write_text(FITS_FILE, "{\n" + ",\n".join(texts) + "\n}\n")


def fit(runs: Sequence[Run]) -> list[str]:
    usual = {name: prior.usual for name, prior in PRIORS.items()}
    with mock.patch.dict(fits(), engines=dict.fromkeys(ENGINES, usual)):  # the stored fit may lack a new parameter
        samples = [sample_of(run) for run in runs]
    left_out = np.zeros((len(runs), len(FIGURES)))
    for model in sorted({run.model for run in runs}):
        others = [index for index, run in enumerate(runs) if run.model != model]
        engines = fit_engines([runs[index] for index in others], [samples[index] for index in others])
        left_out[[run.model == model for run in runs]] = ratios([run for run in runs if run.model == model], engines)

    engines = fit_engines(runs, samples)
    is_split = np.array([run.is_split for run in runs])
    runs_of = {engine: [run for run in runs if run.arguments["engine"] == engine] for engine in ENGINES}
    sections = {
        "engines": engines,
        "error": {"aggregated": _error(left_out[~is_split]), "split": _error(left_out[is_split])},
        "measured": {engine: _measured(own) for engine, own in runs_of.items()},
        "check": dict(zip(FIGURES, _mean_errors(ratios(checked_runs(runs), engines)), strict=True)),
    }
    _write(sections)
    return score(runs, left_out)


def check(runs: Sequence[Run]) -> list[str]:
    found = ratios(checked_runs(runs), fits()["engines"])
    tpot, ttft, _ = median_errors(found)
    print(f"{len(found)} runs: the median error is {tpot:.1%} per output token, and {ttft:.1%} to the first token")
    problems = ["the time per output token misses its target"] if tpot > GROUP_TARGET else []
    for figure, error in zip(FIGURES, _mean_errors(found), strict=True):
        if abs(error - fits()["check"][figure]) > STALE:
            problems.append(f"{FITS_FILE.name} is stale: the mean error of {figure} has moved to {error:.1%}")
    return problems


def main(folder: Path, only_check: bool) -> int:
    runs, dropped = read_runs(folder)
    print(f"{len(runs)} runs, without", "; ".join(f"{count} rows that are {why}" for why, count in dropped.items()))
    runs.sort(key=lambda run: (run.model, str(run.arguments["quant"])))  # few models are traced at a time
    problems = check(runs) if only_check else fit(runs)
    for problem in problems:
        print(problem)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), "--check" in sys.argv[2:]))
