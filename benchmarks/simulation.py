"""Compares `tc.simulate` with the real engine under Poisson load, for a dense model, a mixture and a hybrid.

Usage: python -m benchmarks.simulation measure FOLDER [MODEL ...] [--seconds X] [--seed N] [--profile] [--tiny]
       python -m benchmarks.simulation score FOLDER [--steps]
       python -m benchmarks.simulation recorded|speed

    measure   on an idle GPU: runs a light and a heavy load on each model, with random weights and fewer layers
    score     on any machine: simulates the same requests, and fails if a percentile misses its target
    recorded  on any machine: simulates the fixed loads whose times on an H100 docs/performance.md gives
    speed     times simulations of 100,000 requests, and fails if one takes 20 s

`measure` writes FOLDER/requests.csv, with each request's measured times. For finding the cause of a gap, it also writes
FOLDER/MODEL.json, with the sizes and the GPU's time of each step, the host's time, and with `--profile` each kernel.
`score --steps` compares those steps with their prices. `--tiny` runs small models on the CPU, where times mean nothing.
"""

import argparse
import csv
import functools
import gc
import io
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tabulate import tabulate

import tensorcast as tc
from benchmarks.models import floor, waves
from benchmarks.models.families import Model
from tensorcast.config.options import cost_options
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.simulation.scheduler import Step
from tensorcast.planner.simulation.traffic import poisson_arrivals
from tensorcast.planner.simulation.workers import prices_of
from tensorcast.planner.steps import Scenario
from tensorcast.utils.files import write_text


class Case(NamedTuple):
    layers: int  # so that all three fit on one H100 together
    rates: dict[str, float]  # requests a second: about 40% and 75% of the most that the simulation sustains


CASES = {
    "Llama-3.1-8B": Case(16, {"light": 26, "heavy": 48}),
    "Qwen3-30B-A3B": Case(12, {"light": 37, "heavy": 69}),
    "Qwen3.5-27B": Case(16, {"light": 15, "heavy": 29}),
}
ENGINE = {"max_batch": 96, "cache_tokens": 98304}
TARGETS = {("tpot_s", "p50"): 0.05, ("ttft_s", "p50"): 0.15, ("tpot_s", "p99"): 0.25, ("ttft_s", "p99"): 0.25}
READY_TIMEOUT_S = 150
PROFILED_S = 1.2  # of arrivals at the heavy rate
SPEED_REQUESTS = 100_000
SPEED_TARGET_S = 20
SPEED_LOADS = [  # with the rate, and the lengths if they are not mixed
    ("Llama-3.1-8B", 2, None),
    ("Llama-3.1-8B", 60, None),
    ("Llama-3.1-8B", 18, (1024, 256)),
    ("Llama-3.1-8B", 3, (4096, 512)),
    ("Qwen3.5-27B", 4, None),
]

# From `benchmarks.engine` and `benchmarks.models targets` on an H100, through `generate`.
FP8 = tc.QuantConfig("fp8", kv_cache="fp8")
RECORDED_RATES = [  # the model, its precision, the requests in flight, their lengths, and tokens a second
    ("Llama-3.1-8B", None, 8, 1024, 256, 1185),
    ("Llama-3.1-8B", None, 32, 1024, 256, 3290),
    ("Llama-3.1-8B", None, 128, 1024, 256, 5585),
    ("Llama-3.1-8B", None, 64, 4096, 256, 1694),
    ("Llama-3.1-8B", None, 128, 2048, 128, 2111),
    ("Qwen3-32B", FP8, 8, 1024, 128, 441),
    ("Qwen3-32B", FP8, 32, 1024, 256, 1273),
]
RECORDED_MS = {  # a token at batches of 1 and 32 after 1,024 tokens, and the first token of 4,096
    "Qwen3.5-27B": (17.86, 23.76, 334),
    "Qwen3.5-35B-A3B": (2.80, 17.99, 74.2),
    "gemma-4-26B-A4B": (3.31, 18.77, 80.0),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (2.78, 18.51, 64.6),
    "gpt-oss-20b": (2.97, 14.50, 67.1),
}

Row = tuple[float, int, int]


def requests_at(rate: float, count: int, seed: int) -> list[Row]:
    """Return Poisson arrivals with log-normal lengths, whose medians are 700 tokens in and 100 out."""
    random = np.random.default_rng([seed, count])
    input_lens = random.lognormal(np.log(700), 0.7, count).clip(32, 4096).astype(int)
    output_lens = random.lognormal(np.log(100), 0.6, count).clip(8, 400).astype(int)
    columns = poisson_arrivals(count, rate, seed), input_lens, output_lens
    return list(zip(*(column.tolist() for column in columns), strict=True))


class Recorder:
    """Notes what an engine's steps compute, when the GPU runs them, and where the host's time goes."""

    def __init__(self, engine: tc.Engine) -> None:
        self.on_gpu = engine._core.runner.device.type == "cuda"
        self.start()
        core = engine._core
        launch, run = core._launch, core.runner._run

        def recorded_run(*arguments: Any) -> Any:
            self._marks.append(self._mark())
            return run(*arguments)

        def recorded_launch(step: Any) -> Any:
            launched = launch(step)
            self._marks.append(self._mark())
            decodes = [part.start for part in step.parts if part.stop - part.start == 1]
            prefills = [(part.start, part.stop) for part in step.parts if part.stop - part.start > 1]
            self._steps.append({"decodes": len(decodes), "context": sum(decodes), "prefills": prefills})
            return launched._replace(wait_for_tokens=self._timed("wait", launched.wait_for_tokens))

        core.runner._run, core._launch = recorded_run, recorded_launch
        core.launch = self._timed("launch", core.launch)
        for name in "add", "step", "_find_step", "_launch_on_current_model":
            setattr(engine, name, self._timed(name, getattr(engine, name)))
        engine._weights.matches = self._timed("matches", engine._weights.matches)

    def _mark(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start = self.now()
            result = function(*arguments)
            self._spans[name] += round(start, 6), round(self.now(), 6)
            return result

        return timed

    def now(self) -> float:
        return time.perf_counter() - self._start_s

    def start(self) -> None:
        self._steps: list[dict[str, Any]] = []
        self._spans: dict[str, list[float]] = defaultdict(list)  # the start and the end of each call
        self._marks = [self._mark()]
        self._start_s = time.perf_counter()

    def log(self) -> dict[str, Any]:
        if self.on_gpu:
            torch.cuda.synchronize()
        first, *marks = self._marks
        times = [round(first.elapsed_time(mark) / 1e3 if self.on_gpu else mark - first, 6) for mark in marks]
        for step, start_s, end_s in zip(self._steps, times[::2], times[1::2], strict=True):
            step |= {"start_s": start_s, "end_s": end_s}
        return {"steps": self._steps, "host": self._spans}


def run_load(engine: tc.Engine, recorder: Recorder, rows: list[Row], vocab_size: int) -> list[list[float]]:
    """Add each request before the first step after its arrival. Return the times of its first and last tokens."""
    random = np.random.default_rng()
    prompts = [random.integers(vocab_size, size=input_len).tolist() for _, input_len, _ in rows]
    params = [tc.SamplingParams(max_new_tokens=output_len, temperature=0.0) for _, _, output_len in rows]
    times: dict[int, list[float]] = {}
    gc.freeze()  # as servers do, so that no collection scans torch's objects in the middle of a load
    recorder.start()
    while len(times) < len(rows) or engine.has_work():
        now = recorder.now()
        while len(times) < len(rows) and rows[len(times)][0] <= now:
            request = engine.add(prompts[len(times)], params[len(times)])
            times[request] = []
        if engine.has_work():
            outputs = engine.step()
            now = recorder.now()
            for output in outputs:
                if output.error:
                    raise RuntimeError(output.error)
                times[output.request].append(now)
    assert [len(tokens) for tokens in times.values()] == [output_len for _, _, output_len in rows]
    return [[tokens[0], tokens[-1]] for tokens in times.values()]


def profile_kernels(run: Callable[[], object]) -> list[tuple[str, float, float]]:
    """Return each kernel's name, start and length, in microseconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    events = [event for event in profile.profiler.kineto_results.events() if event.device_type().name == "CUDA"]
    first_ns = min(event.start_ns() for event in events)
    return [(event.name()[:60], (event.start_ns() - first_ns) / 1e3, event.duration_ns() / 1e3) for event in events]


def measure_model(folder: Path, seconds: float, seed: int, profile: bool, spec: Model) -> Iterator[waves.Result | None]:
    model = spec.build()
    floor.spread_routing(model)
    engine = tc.Engine(model, **ENGINE)
    recorder = Recorder(engine)

    def run(rows: list[Row]) -> list[list[float]]:
        return run_load(engine, recorder, rows, model.config.vocab_size)

    def scaled(rows: list[Row]) -> list[Row]:
        return [(arrival_s, *map(spec.scaled, lengths)) for arrival_s, *lengths in rows]

    warm_up = scaled([(0.0, input_len, 16) for _, input_len, _ in requests_at(1, 24, seed)])
    run(warm_up)
    yield None

    run(warm_up)
    hardware = "h200" if recorder.on_gpu and "H200" in torch.cuda.get_device_name() else "h100"
    log: dict[str, Any] = {"blocks": engine._core.num_blocks, "limits": engine._core.limits, "loads": {}}
    table = []
    for load, rate in CASES[spec.name].rates.items():
        rows = scaled(requests_at(rate, max(round(rate * seconds), 2), seed))
        for row, times in zip(rows, run(rows), strict=True):
            table.append([spec.name, hardware, load, round(row[0], 6), *row[1:], *(round(time, 6) for time in times)])
        log["loads"][load] = recorder.log()
    save = functools.partial(write_text, folder / f"{spec.name}.json")
    log["requests"] = table
    save(json.dumps(log))  # in case the profiler ends the process
    if profile and recorder.on_gpu:
        try:
            rate = CASES[spec.name].rates["heavy"]
            rows = requests_at(rate, round(rate * PROFILED_S), seed)
            log["profile"] = {"kernels": profile_kernels(lambda: run(rows))} | recorder.log()
        except Exception as error:  # the loads are worth more than the profile
            print(f"{spec.name} has no profile: {error!r}")
    save(json.dumps(log, separators=(",", ":")))
    yield {"table": table}


def measure(folder: Path, names: list[str], seconds: float, seed: int, profile: bool, tiny: bool) -> int:
    os.environ["OMP_NUM_THREADS"] = "1"  # the processes share the cores
    folder.mkdir(parents=True, exist_ok=True)
    work = functools.partial(measure_model, folder, seconds, seed, profile)
    jobs = [waves.Job(work, Model(name, is_tiny=tiny, layers=CASES[name].layers)) for name in names or CASES]
    table = [["model", "hardware", "load", "arrival_s", "input_len", "output_len", "first_token_s", "last_token_s"]]
    failed = False
    for job, result in waves.run_jobs(jobs, READY_TIMEOUT_S * (4 if tiny else 1)):
        print(f"{job.model.name}: {result.get('error') or str(len(result['table'])) + ' requests'}", flush=True)
        failed |= "error" in result
        table += result.get("table", [])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(table)
    write_text(folder / "requests.csv", text.getvalue())
    return int(failed)


def compare_steps(name: str, hardware: str, log: dict[str, Any]) -> None:
    """Print the measured and the priced time of the steps, by their size."""
    spec = ModelSpec.find(name, CASES[name].layers, None)
    (prices,) = prices_of(
        ServingModel(spec, cost_options({"hardware": hardware}), Scenario(1, 1, None, ENGINE["max_batch"]))
    )
    by_size = defaultdict(list)
    for step in (step for load in log["loads"].values() for step in load["steps"]):
        tokens = sum(stop - start for start, stop in step["prefills"])
        keys = sum((stop - start) * (start + stop) / 2 for start, stop in step["prefills"])
        price = prices.seconds(Step(step["decodes"], step["context"], len(step["prefills"]), tokens, keys, (), ()))
        size = 1 << (step["decodes"] + tokens - 1).bit_length()
        by_size["mixed" if tokens else "decode", size].append((step["end_s"] - step["start_s"], price))
    rows = []
    for size, pairs in sorted(by_size.items()):
        measured_s, priced_s = np.mean(pairs, axis=0)
        rows.append([*size, len(pairs), measured_s * 1e3, priced_s * 1e3, f"{priced_s / measured_s - 1:+.1%}"])
    print(tabulate(rows, [name, "tokens up to", "steps", "measured, ms", "priced", "error"], floatfmt=".2f"), "\n")


def score(folder: Path, with_steps: bool) -> int:
    loads = defaultdict(list)
    for row in csv.DictReader(io.StringIO((folder / "requests.csv").read_text())):
        name, hardware, load, *numbers = row.values()
        loads[name, hardware, load].append(list(map(float, numbers)))
    rows = []
    num_missed = 0
    for (name, hardware, load), table in loads.items():
        arrival_s, _, output_len, first_token_s, last_token_s = np.array(table).T
        measured = {"ttft_s": first_token_s - arrival_s, "tpot_s": (last_token_s - first_token_s) / (output_len - 1)}
        requests = [row[:3] for row in table]
        simulated = tc.simulate(name, requests, hardware=hardware, layers=CASES[name].layers, **ENGINE)
        rows.append([name, f"{load}, {len(table)}"])
        for (field, percentile), target in TARGETS.items():
            seconds = np.percentile(measured[field], float(percentile[1:]))
            error = getattr(simulated, field)[percentile] / seconds - 1
            num_missed += abs(error) > target
            rows[-1].append(f"{seconds * 1e3:.3g} ms, {error:+.1%}" + " MISSED" * bool(abs(error) > target))
    for name, hardware in dict.fromkeys(key[:2] for key in loads) if with_steps else ():
        compare_steps(name, hardware, json.loads((folder / f"{name}.json").read_bytes()))
    print(tabulate(rows, ["model", "load, requests", *(" ".join(key) for key in TARGETS)]))
    return int(num_missed > 0 or not rows)


def recorded() -> int:
    """Print the simulation's error on each recorded load. A request starts whenever another ends."""
    for name, quant, in_flight, input_len, output_len, rate in RECORDED_RATES:
        requests = [(0, input_len, output_len)] * (4 * in_flight)
        ends = np.sort(tc.simulate(name, requests, hardware="h100", quant=quant, max_batch=in_flight).e2e_s.samples)
        simulated = in_flight * output_len / (ends[2 * in_flight] - ends[in_flight])
        print(f"{name}, {in_flight} x {input_len} x {output_len}: {rate} tokens a second, {simulated / rate - 1:+.1%}")
    for name, measured_ms in RECORDED_MS.items():
        settings = {"hardware": "h100", "quant": "none", "max_batch": 32, "prefix_cache": False, "cache_tokens": 40960}
        seconds = []
        for batch in 1, 32:  # the last request decodes while all others still do
            requests = [(0, 1024, 200)] * (batch - 1) + [(0, 1024, 49)]
            seconds.append(tc.simulate(name, requests, **settings).tpot_s.samples[-1])
        seconds.append(tc.simulate(name, [(0, 4096, 1)], **settings).ttft_s["max"])
        errors = [f"{ms} ms, {1e3 * time_s / ms - 1:+.1%}" for ms, time_s in zip(measured_ms, seconds, strict=True)]
        print(f"{name}: a token at batch 1 {errors[0]}; at batch 32 {errors[1]}; the first of 4,096 {errors[2]}")
    return 0


def speed() -> int:
    """Time simulations whose traces are cached. Each prices its steps anew."""
    slowest_s = 0.0
    for name, rate, lengths in SPEED_LOADS:
        rows = [(arrival_s, *(lengths or mixed)) for arrival_s, *mixed in requests_at(rate, SPEED_REQUESTS, seed=0)]
        tc.simulate(name, rows[:2], hardware="h100")
        start = time.process_time()
        found = tc.simulate(name, rows, hardware="h100")
        seconds = time.process_time() - start
        slowest_s = max(slowest_s, seconds)
        print(f"{name}, {lengths or 'mixed'}, {rate} a second, batch {found.most_running}: {seconds:.1f} s", flush=True)
    return int(slowest_s >= SPEED_TARGET_S)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    measuring, scoring, *_ = map(commands.add_parser, ("measure", "score", "recorded", "speed"))
    for command in measuring, scoring:
        command.add_argument("folder", type=Path)
    measuring.add_argument("names", nargs="*", metavar="MODEL", help=f"any of {', '.join(CASES)}")
    measuring.add_argument("--seconds", type=float, default=8, help="of each load")
    measuring.add_argument("--seed", type=int, default=0)
    measuring.add_argument("--profile", action="store_true")
    measuring.add_argument("--tiny", action="store_true")
    scoring.add_argument("--steps", action="store_true")
    args = parser.parse_args()
    if args.command == "recorded":
        return recorded()
    if args.command == "speed":
        return speed()
    if args.command == "score":
        return score(args.folder, args.steps)
    if not set(args.names) <= set(CASES):
        parser.error(f"the models are {', '.join(CASES)}")
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; --tiny runs without one")
    return measure(args.folder, args.names, args.seconds, args.seed, args.profile, args.tiny)


if __name__ == "__main__":
    sys.exit(main())
