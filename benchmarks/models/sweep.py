"""Runs some layers of each family at its real widths, and prints the table for docs/coverage.md."""

import time
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from benchmarks.models.families import FAMILIES, Model
from benchmarks.models.measure import MIN_CORRELATION, Run
from benchmarks.models.waves import Job, Result, run_jobs

MAX_RATIO = 2
COLUMNS = "Model", "Type", "Layers", "ms a token", "Floor, ms", "Over the floor", "Notes"


def measure(model: Model) -> Iterator[Result | None]:
    start = time.monotonic()
    run = Run(model)
    correlation = run.correlation(run.sample(1, 48))
    run.get_ready_to_time([1])
    run.decode(1)
    ready_s = time.monotonic() - start
    yield None
    yield {"decode": run.decode(1), "correlation": correlation, "notes": list(run.notes), "ready_s": ready_s}


def row_of(model: Model, result: Result) -> tuple[list[object], bool]:
    """Return a model's row of the table, and whether it is right and fast enough."""
    config = model.config()
    described = [model.name, config.model_type, config.num_hidden_layers]
    if "error" in result:
        return [*described, "", "", "", f"FAILED: {result['error']}"], False
    decode = result["decode"]
    is_right = result["correlation"] > MIN_CORRELATION
    notes = result["notes"] + ([] if is_right else [f"WRONG: a correlation of {result['correlation']:.2f} with eager"])
    times = f"{decode.seconds * 1e3:.3f}", f"{decode.floor_s * 1e3:.3f}", f"{decode.ratio:.2f}x"
    return [*described, *times, ". ".join(notes)], is_right and (model.is_tiny or decode.ratio <= MAX_RATIO)


def main(names: Sequence[str], is_tiny: bool, timeout_s: float) -> int:
    jobs = [Job(measure, Model(name, is_tiny=is_tiny)) for name in names or FAMILIES]
    rows = {}
    missed = []
    for job, result in run_jobs(jobs, timeout_s):
        rows[job], is_met = row_of(job.model, result)
        missed += [] if is_met else [job.model.name]
        print(*rows[job], f"(ready after {result['ready_s']:.0f} s)" if "ready_s" in result else "", flush=True)
    print(tabulate([rows[job] for job in jobs], COLUMNS, "github", disable_numparse=True))
    print(f"{len(jobs) - len(missed)} of {len(jobs)} pass. Above {MAX_RATIO}x, wrong or failed:", *missed or ["none"])
    return int(bool(missed))
