"""Estimates every config in a folder, for decode and prefill on 1 and 4 ranks.

Usage: python -m benchmarks.configs FOLDER [NAME ...]. FOLDER has a folder for each model, and a README.md whose table
gives each one's name and parameters, as in "| Qwen3-8B | 8.19B |". It fails on an estimate that is incomplete, or whose
16-bit weights do not match that count.
"""

import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import tensorcast as tc

STEPS = {"decode": {"context": 4096}, "prefill": {"tokens": 2048}}
ROUNDING = 0.005e9  # of the listed counts
EXTRA = 3e-4  # of the parameters: buffers, and routers that are held in fp32


def problems(folder: Path, parameters: float | None) -> Iterator[str]:
    for ranks, (name, step) in itertools.product((1, 4), STEPS.items()):
        parallel = tc.ParallelConfig(tensor_parallel_size=ranks)
        found = tc.estimate_step(folder, **step, hardware="h100", parallel=parallel)
        print(f"{folder.name}, {name} on {ranks}: {found.latency_s * 1e3:.1f} ms, {found.memory}", flush=True)
        if not found.complete:
            yield f"{name} on {ranks} has no price for {', '.join(found.unknown_ops + found.unpriced_ops)}"
    held = tc.estimate_step(folder, **STEPS["decode"], hardware="h100", quant="none").memory.weights / 2
    if parameters and abs(held - parameters) > ROUNDING + EXTRA * parameters:
        yield f"it holds {held / 1e9:.3f}B parameters, not {parameters / 1e9}B"


def main(root: Path, names: list[str]) -> int:
    listed = re.findall(r"^\| (\S+) \| ([\d.]+)B", (root / "README.md").read_text(), re.MULTILINE)
    counts = {name: float(billions) * 1e9 for name, billions in listed}
    folders = [root / name for name in names] or sorted(path for path in root.iterdir() if path.is_dir())
    found = [f"{folder.name}: {problem}" for folder in folders for problem in problems(folder, counts.get(folder.name))]
    print(*found, f"{len(folders)} models, {len(found)} problems", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
