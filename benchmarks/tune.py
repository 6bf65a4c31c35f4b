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

from benchmarks.tune_calls import TimedCall
from benchmarks.tune_candidates import FAMILIES, Candidate, Setting, Shape, this_gpu
from tensorcast._compat.fx_nodes import OpOverload, written_parameters
from tensorcast.config.architectures import TableRow
from tensorcast.kernels.gpu import Gpu, launching_for
from tensorcast.kernels.integers import cdiv
from tensorcast.kernels.launch_settings import (
    Attention,
    Table,
)
from tensorcast.kernels.registry import kernels_of
from tensorcast.ops.registry import op_spec
from tensorcast.tools.bench.timing import COLD_BYTES, time_in_graph
from tensorcast.tools.verify.errors import relative_error

SHOWN = 8  # candidates that are printed for each shape


class Timing(NamedTuple):
    family: str
    candidate: Candidate
    seconds: float


class Lookup(NamedTuple):
    table: Table[Any]
    sizes: tuple[int, ...]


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
    with launching_for(_gpu_with(this_gpu(), candidate)):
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
        candidates = dict.fromkeys(FAMILIES[family].candidates(scheme or "none"))
        shapes = list(dict.fromkeys(candidate.shape for candidate in candidates))
        for candidate in sorted(candidates, key=lambda candidate: shapes.index(candidate.shape)):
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
        gpu = this_gpu()
        write_architecture(args.write, gpu, torch.cuda.get_device_name(), best_settings(timings, gpu))


if __name__ == "__main__":
    main()
