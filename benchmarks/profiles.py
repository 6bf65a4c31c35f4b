"""Refits the shipped hardware profiles, and prints their error on shapes that were left out of the fit.

Usage: python -m benchmarks.profiles TABLES [--check]

TABLES is a folder of other engines' measurements. Ours are in benchmarks/measured. With --check nothing is written,
and the command fails if a profile is stale or an error is above its target.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from tabulate import tabulate

from tensorcast.config.hardware import FOLDER, Hardware, built_in_names, find_hardware
from tensorcast.config.kernel_fits import Fit
from tensorcast.cost.calibration.fit import by_regime, calibrated, errors
from tensorcast.cost.calibration.tables import Samples, read_tables
from tensorcast.cost.model.kernels import OURS

OUR_TABLES = Path(__file__).with_name("measured")
SCORED_GPUS = "h100", "h200"
# The mean absolute error that each group of kernels should have on those GPUs.
TARGETS = {"gemm": 0.10, "prefill": 0.10, "decode": 0.13, "experts": 0.13, "nccl": 0.07}
# Regimes are scored together with the kind that they are a special case of.
GENERAL_KINDS = {
    "gemv": "gemm",
    "few_gemm": "gemm",
    "few_experts": "experts",
    "wide_decode": "decode",
    "narrow_prefill": "prefill",
    "wide_prefill": "prefill",
}
MAX_DRIFT = 0.01  # between the predictions of a shipped fit and a fresh one


def datasheet(name: str) -> Hardware:
    """Read a built-in profile without its fits, which may not load after a timing model has changed."""
    values = json.loads((FOLDER / f"{name}.json").read_text())
    return Hardware(**{key: value for key, value in values.items() if key not in ("version", "kernels")})


def _group_of(fit: Fit) -> str:
    if fit.engine == "nccl":
        return "nccl"
    kind = GENERAL_KINDS.get(fit.kind, fit.kind)
    return f"our {kind}" if fit.engine == OURS else kind


def scores(gpu: Hardware) -> dict[str, float]:
    """Return each group's mean error, with fits weighted by their samples."""
    groups: dict[str, list[Fit]] = defaultdict(list)
    for fit in gpu.kernels:
        if fit.error is not None:
            groups[_group_of(fit)].append(fit)
    return {
        group: float(np.average([fit.error for fit in fits], weights=[fit.samples for fit in fits]))
        for group, fits in groups.items()
    }


def is_current(shipped: Hardware, fresh: Hardware, samples: Samples) -> bool:
    """Compare two profiles by their predictions, because another release of the solver may find other parameters."""
    shipped_fits = {fit.family: dict(fit.parameters) for fit in shipped.kernels}
    fresh_fits = {fit.family: dict(fit.parameters) for fit in fresh.kernels}
    if shipped_fits.keys() != fresh_fits.keys():
        return False
    for family, members in by_regime(samples).items():
        shipped_errors = errors(family, shipped, shipped_fits[family], members)
        fresh_errors = errors(family, shipped, fresh_fits[family], members)
        if not np.abs(shipped_errors - fresh_errors).mean() < MAX_DRIFT:
            return False
    return True


def main(tables: Path, check: bool) -> int:
    scores_by_gpu = {}
    problems = []
    for name in built_in_names():
        samples = read_tables(tables, name) | read_tables(OUR_TABLES, name)
        fresh = calibrated(datasheet(name), samples)
        if not check:
            fresh.save(FOLDER / f"{name}.json")
        elif not is_current(find_hardware(name), fresh, samples):
            problems.append(f"{name}.json is stale")
        if samples:
            scores_by_gpu[name] = scores(fresh)

    groups = dict.fromkeys(group for gpu_scores in scores_by_gpu.values() for group in gpu_scores)
    rows = [[group, *(gpu_scores.get(group) for gpu_scores in scores_by_gpu.values())] for group in groups]
    print(tabulate(rows, ["", *scores_by_gpu], floatfmt=".1%"))
    for name in SCORED_GPUS:
        for group, target in TARGETS.items():
            if scores_by_gpu[name][group] > target:
                problems.append(f"{group} on {name} misses its target of {target:.0%}")
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--check", action="store_true")
    sys.exit(main(**vars(parser.parse_args())))
