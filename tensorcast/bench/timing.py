"""Clocks for GPU work."""

import statistics
import time
from collections.abc import Callable

import torch

RUNS, CALLS = 5, 8


def time_calls(call: Callable[[], object], reset: Callable[[], object]) -> float:
    """Seconds a call, host time included: the median of five runs of eight calls."""
    runs = []
    for _ in range(RUNS):
        reset()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
        runs.append((time.perf_counter() - start) / CALLS)
    return statistics.median(runs)


def time_in_graph(work: Callable[[], object]) -> float:
    """Seconds of GPU time for `work`, replayed from a CUDA graph: the median of five runs."""
    work()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        work()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(RUNS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(events[run].elapsed_time(events[run + 1]) for run in range(RUNS)) / 1e3
