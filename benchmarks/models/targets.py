"""Measures whole models against their targets: decode over the floor, a long prefill, and agreement with fp32.

First, a few layers of each model run side by side. That fills the kernels' caches, and it is the depth at which the
prefill is compared with Inductor's, which would take many minutes to compile a whole hybrid. Then each whole model runs
alone.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from benchmarks.models.families import Model
from benchmarks.models.measure import Run, median_seconds
from benchmarks.models.waves import Job, Result, run_in_turn, run_jobs
from tensorcast.tools.bench.accuracy import is_as_accurate

# The most that a decode step may take over its floor, by batch.
TARGETS = {
    "Qwen3.5-27B": {1: 1.15, 32: 1.35},
    **{
        name: {1: 1.5, 32: 1.5}
        for name in ("Qwen3.5-35B-A3B", "gemma-4-26B-A4B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "gpt-oss-20b")
    },
}
BATCHES = 1, 32
MIN_PREFILL_SPEEDUP = 1.5
CHECKED_SEQUENCES = 4
CHECKED_TOKENS = 96  # of each
VERDICTS = {None: "", True: "  [met]", False: "  [MISSED]"}
ACTIVATION_BYTES = 1.5e9  # of a long prefill


class Line(NamedTuple):
    text: str
    is_met: bool | None  # None if it has no target
    is_timing: bool = False


def few_layers(model: Model) -> Iterator[Result | None]:
    """Compile all that the whole model will need, and time the prefill."""
    run = Run(model)
    run.sample(CHECKED_SEQUENCES, 4)
    run.get_ready_to_time(BATCHES)
    for batch in BATCHES:
        run.decode(batch)
    run.prefill_seconds()
    yield None
    yield {"prefill_s": run.prefill_seconds(), "eager_s": run.eager_prefill_seconds()}


def inductor(model: Model) -> Iterator[Result | None]:
    run = Run(model)
    run.get_ready_to_time([1])
    prefill = run.prefill_through(torch.compile(run.model))
    prefill()
    yield None
    yield {"prefill_s": median_seconds(prefill, warmups=1)}


def whole(model: Model) -> Iterator[Result | None]:
    start = time.monotonic()
    run = Run(model)
    sampled = run.sample(CHECKED_SEQUENCES, CHECKED_TOKENS)
    result = {"agreements": run.agreements(sampled), "checked": sampled.tops.numel()}
    run.get_ready_to_time(BATCHES)
    yield None
    result["eager_s"] = run.eager_prefill_seconds()
    result["prefill_s"] = run.prefill_seconds()
    result["decodes"] = [run.decode(batch) for batch in BATCHES]
    yield result | {"notes": list(run.notes), "seconds": time.monotonic() - start}


def _against(label: str, ours_s: float, peer: str, peer_s: float | None) -> Line:
    if peer_s is None:
        return Line(f"{label}: {ours_s * 1e3:.1f} ms, and {peer} runs out of memory", None)
    text = f"{ours_s * 1e3:.1f} ms, {peer_s / ours_s:.2f}x as fast as {peer}; at least {MIN_PREFILL_SPEEDUP}"
    return Line(f"{label}: {text}", peer_s >= MIN_PREFILL_SPEEDUP * ours_s, is_timing=True)


def few_layer_lines(ours: Result, theirs: Result | None) -> Iterator[Line]:
    if "error" in ours:
        yield Line(f"a few layers FAILED: {ours['error']}", False)
        return
    if theirs is not None and "error" not in theirs:
        yield _against("prefill of a few layers", ours["prefill_s"], "Inductor", theirs["prefill_s"])
    else:
        yield Line(f"Inductor: {theirs['error'] if theirs else 'not run'}", None)
        yield _against("prefill of a few layers", ours["prefill_s"], "eager", ours["eager_s"])


def whole_lines(name: str, result: Result) -> Iterator[Line]:
    if "error" in result:
        yield Line(f"the whole model FAILED: {result['error']}", False)
        return
    ours, eager = result["agreements"]
    # Two shares of this many positions differ by chance. Three standard deviations are allowed.
    share = (ours.same_top + eager.same_top) / 2
    chance = 3 * math.sqrt(2 * share * (1 - share) / result["checked"])
    is_right = ours.same_top >= eager.same_top - chance and is_as_accurate(ours.error, eager.error)
    tops = f"the top token is fp32's at {ours.same_top:.1%} of {result['checked']} places (eager: {eager.same_top:.1%})"
    yield Line(f"{tops}, and logprobs are off by {ours.error:.4f} (eager: {eager.error:.4f})", is_right)
    for decode in result["decodes"]:
        most = TARGETS[name][decode.batch]
        times = f"{decode.seconds * 1e3:.3f} ms, {decode.ratio:.3f}x the floor of {decode.floor_s * 1e3:.3f} ms"
        yield Line(f"decode at batch {decode.batch}: {times}; at most {most}", decode.ratio <= most, is_timing=True)
    yield _against("prefill", result["prefill_s"], "eager", result["eager_s"])
    yield Line(f"all that took {result['seconds']:.0f} s", None)
    yield from (Line(note, False) for note in result["notes"])


def _show(model: Model, lines: Iterator[Line]) -> bool:
    """Print a model's findings, and return whether all are met."""
    verdicts = []
    for line in lines:
        verdicts.append(None if line.is_timing and model.is_tiny else line.is_met)
        print(f"{model.name}: {line.text}{VERDICTS[verdicts[-1]]}", flush=True)
    return False not in verdicts


def main(names: Sequence[str], is_tiny: bool, timeout_s: float, with_inductor: bool) -> int:
    models = [Model(name, is_tiny=is_tiny) for name in names or TARGETS]
    works = [few_layers, inductor] if with_inductor else [few_layers]
    jobs = [Job(work, model, ACTIVATION_BYTES) for work in works for model in models]
    results = {job[:2]: result for job, result in run_jobs(jobs, timeout_s)}
    verdicts = [
        _show(model, few_layer_lines(results[few_layers, model], results.get((inductor, model)))) for model in models
    ]
    jobs = [Job(whole, model._replace(is_whole=True)) for model in models if "error" not in results[few_layers, model]]
    for job, result in run_in_turn(jobs, timeout_s):
        verdicts.append(_show(job.model, whole_lines(job.model.name, result)))
    return int(not all(verdicts))
