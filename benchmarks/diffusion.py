"""Checks and then times one step of diffusion transformers, against Inductor with its CUDA graphs.

Usage: python -m benchmarks.diffusion [--tiny] [--ops] [FAMILY ...]
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch
from tabulate import tabulate
from torch import Tensor

import tensorcast as tc
from benchmarks.diffusion_models import FAMILIES, build, cast
from tensorcast.tools.bench import breakdown
from tensorcast.tools.bench.accuracy import Logits, distance, is_as_accurate
from tensorcast.tools.bench.contenders import RIVALS, WARMUP_CALLS
from tensorcast.tools.bench.timing import time_calls
from tensorcast.tools.bench.workers import ask, first_answers, workers

QUANTS = {"bf16": None, "fp8": "fp8"}  # our contenders
MAX_RATIOS = {("flux", "bf16"): 0.88, ("flux", "fp8"): 0.7}  # of our time to Inductor's in bf16; 1 for the others
ROUNDS = 3  # in each, every contender is timed once
Call = Callable[[], Tensor]


def _outputs(call: Call) -> Logits:
    return call().flatten(1).float().cpu().numpy()


@torch.no_grad()
def prepare(name: str, contender: str, tiny: bool) -> tuple[Call, dict[str, float], list[tc.Report]]:
    """Compile a contender. Return its call, its reports, and its and its baseline's distances from fp32.

    The baseline is eager in bf16, or for a quantized model the PyTorch bodies of our ops without any fusion.
    """
    with torch.device("cpu" if tiny else "cuda"):
        model, inputs = build(name, tiny)
    exact = _outputs(lambda: model(**inputs)[0])
    inputs = cast(model, inputs, torch.bfloat16)

    def through(module: Callable[..., tuple[Tensor]]) -> Call:
        return lambda: module(**inputs)[0]

    baseline = model
    quant = QUANTS.get(contender)
    if quant:
        unfused = tc.get_backend(quant=quant, disable=("fuse", "kernels", "inductor"), cuda_graphs=False)
        baseline = torch.compile(copy.deepcopy(model), backend=unfused)
    distances = {"baseline": distance(_outputs(through(baseline)), exact)}
    backend = tc.get_backend(quant=quant)
    call = through(torch.compile(model, **(RIVALS["inductor"] if contender == "inductor" else {"backend": backend})))
    for _ in range(WARMUP_CALLS):
        distances["own"] = distance(_outputs(call), exact)
    return call, distances, backend.reports


@torch.no_grad()
def _run_contender(name: str, contender: str, pipe: Connection) -> None:
    """Run in a worker process: send the distances from fp32, a time for each "time", and then the table of ops."""
    call, distances, reports = prepare(name, contender, tiny=False)
    torch.cuda.empty_cache()
    pipe.send(distances)
    while pipe.recv() == "time":
        pipe.send(time_calls(call))
    rows = [row for report in reports for row in breakdown.measure(report, call)]
    pipe.send(breakdown.show_rows(breakdown.beside(rows, ())))


def _is_right(distances: dict[str, float]) -> bool:
    return "error" not in distances and is_as_accurate(distances["own"], distances["baseline"])


def check_tiny(names: list[str]) -> bool:
    """Check our contenders on tiny models on the CPU, and time nothing."""
    found = {(name, contender): prepare(name, contender, tiny=True)[1] for name in names for contender in QUANTS}
    rows = [(*key, distances["own"], distances["baseline"]) for key, distances in found.items()]
    print(tabulate(rows, ("model", "contender", "distance from fp32", "the baseline's"), floatfmt=".4f"))
    return all(map(_is_right, found.values()))


def compare(names: list[str], show_ops: bool) -> bool:
    """Print the times, and return whether all are within their limits. Where one is not, print each op's time."""
    contenders = ["inductor", *QUANTS]
    rows = []
    with workers([(name, contender) for name in names for contender in contenders]) as pipes:
        for key, pipe in pipes.items():
            pipe.send((_run_contender, *key))
        distances = first_answers(pipes, str)
        for key, found in distances.items():
            print(*key, "distances from fp32:" if _is_right(found) else "IS NOT TIMED:", found, flush=True)
        for name in names:
            times = {contender: [] for contender in contenders if _is_right(distances[name, contender])}
            for _ in range(ROUNDS):
                for contender, found in times.items():
                    found.append(ask(pipes[name, contender], "time", f"{name}, with {contender}"))
            inductors = statistics.median(times.pop("inductor", [float("nan")]))
            for contender, found in times.items():
                ours = statistics.median(found)
                limit = MAX_RATIOS.get((name, contender), 1.0)
                rows.append((name, contender, ours * 1e3, inductors * 1e3, ours / inductors, limit))
                if show_ops or ours > limit * inductors:
                    print(name, contender, ask(pipes[name, contender], "ops", name), sep="\n", flush=True)
    print(tabulate(rows, ("model", "weights", "tensorcast, ms", "Inductor, ms", "ratio", "limit"), floatfmt=".3f"))
    return len(rows) == len(names) * len(QUANTS) and all(ratio <= limit for *_, ratio, limit in rows)


def main(argv: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)}; by default flux and wan")
    parser.add_argument("--tiny", action="store_true", help="only check the numbers, on tiny models on the CPU")
    parser.add_argument("--ops", action="store_true", help="print each op's time even where the limit is met")
    args = parser.parse_args(argv)
    names = args.names or ["flux", "wan"]
    if unknown := [name for name in names if name not in FAMILIES]:
        parser.error(f"there is no family named {unknown[0]}")
    return check_tiny(names) if args.tiny else compare(names, args.ops)


if __name__ == "__main__":
    sys.exit(not main())
