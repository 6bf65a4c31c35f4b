"""Measures steady loads against TensorRT-LLM's published rates."""

import contextlib
import time
from collections import defaultdict
from typing import NamedTuple
from unittest import mock

import numpy as np

import tensorcast as tc
from benchmarks.engine.bench import LARGE_SERVED, LLAMA, Bench
from tensorcast.engine.bound_step import BoundStep


class Load(NamedTuple):
    """The rates are in tokens a second. TensorRT-LLM's is NVIDIA's own, for release 1.0.0rc3 on an H100, over HTTP."""

    in_flight: int
    input_len: int
    output_len: int
    published: int
    earlier: int  # ours, before the engine had a stored step


LOADS = {
    LLAMA: [
        Load(8, 1024, 256, 913, 1169),
        Load(32, 1024, 256, 2781, 3254),
        Load(128, 1024, 256, 5155, 5405),
        Load(64, 4096, 256, 1460, 1448),
        Load(128, 2048, 128, 1935, 1880),
    ],
    LARGE_SERVED: [Load(8, 1024, 128, 388, 420), Load(32, 1024, 256, 1116, 1234)],
}
MAX_CYCLES = 4  # of a served load


class _Measured(Exception):
    """Ends a load as soon as it has been measured."""


class Cycle(NamedTuple):
    rate: float  # tokens a second
    longest_wait_s: float  # for any token


def _run_cycles(bench: Bench, load: Load) -> list[Cycle]:
    """Run a load until it is steady: until all steps of a cycle have replayed a CUDA graph that was there before.

    `generate` runs a step eagerly when it first meets its size, and captures it the next time. The first cycle begins
    when the first request ends, and lasts until as many more have ended as are in flight.
    """
    report = tc.reports(bench.model)[-1]
    in_flight = bench.scaled(load.in_flight)
    prompts = [bench.prompt(load.input_len) for _ in range((MAX_CYCLES + 1) * in_flight + 1)]
    outputs = defaultdict(list)
    times: list[float] = []
    ends: list[int] = []  # for each request that has ended, the place of its last token in `times`
    warm_ups: list[int] = []  # the eager steps and the captures until each of those ends
    cycles: list[Cycle] = []

    def on_token(index: int, token: int, finished: bool) -> None:
        outputs[index].append(token)
        times.append(time.perf_counter())
        if not finished:
            return
        ends.append(len(times) - 1)
        warm_ups.append(report.calls - report.replays + captures.call_count)
        if len(ends) > (len(cycles) + 1) * in_flight:
            waits = np.diff(times[ends[-1 - in_flight] :])
            cycles.append(Cycle(len(waits) / waits.sum(), waits.max()))
            if len(cycles) == MAX_CYCLES or warm_ups[-1] == warm_ups[-1 - in_flight]:
                bench.keep(prompts[index], outputs[index])
                raise _Measured

    counting = mock.patch.object(BoundStep, "_capture", autospec=True, side_effect=BoundStep._capture)
    with counting as captures, contextlib.suppress(_Measured):
        bench.run(prompts, bench.scaled(load.output_len), in_flight, on_token)
    captures.reset_mock()  # or it would keep the KV cache alive
    return cycles


def serve(bench: Bench) -> None:
    bench.prepare()
    for name in bench.interfaces():
        for load in LOADS[bench.spec]:
            *earlier_cycles, (rate, longest_wait) = _run_cycles(bench, load)
            ratios = (
                f"{rate / load.published:.3f}x TensorRT-LLM (at least 1.05), {rate / load.earlier:.3f}x our earlier"
            )
            sizes = f"{load.in_flight} x {load.input_len} x {load.output_len}"
            text = f"{name}, {sizes}: {rate:.0f} tokens/s, {ratios}; longest wait {longest_wait * 1e3:.0f} ms"
            text += "".join(f"; an earlier cycle gave {cycle.rate:.0f}" for cycle in earlier_cycles)
            bench.show(text, bool(rate >= max(1.05 * load.published, load.earlier)))
