"""Runs jobs in waves of processes, which compile side by side and are then timed one at a time."""

import contextlib
import multiprocessing.connection
import os
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from benchmarks.models.families import Model
from tensorcast.tools.bench.workers import receive

MEMORY_SHARE = 0.9  # of the GPU's free memory
PROCESS_BYTES = 2e9  # beside its weights: CUDA's context, the caches and the activations
TIMING_TIMEOUT_S = 120

Result = dict[str, Any]  # a failure is {"error": its cause}
# It yields once when it is ready to be timed, and then yields its result.
Work = Callable[[Model], Iterator[Result | None]]


class Job(NamedTuple):
    work: Work
    model: Model
    extra_bytes: float = 0


def _serve(pipe: Connection) -> None:
    """Run in a process: wait for a job, get ready, wait to be told to go, and send the result."""
    with torch.no_grad(), contextlib.suppress(EOFError):
        job = pipe.recv()
        try:
            for message in job.work(job.model):
                torch.cuda.empty_cache()
                pipe.send(message)
                pipe.recv()
        except Exception as error:
            pipe.send({"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"})
            raise


class _Worker:
    """A process that has started to import, and has no job yet."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end,))
        self._process.start()
        other_end.close()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


@contextlib.contextmanager
def _started(count: int) -> Iterator[list[_Worker]]:
    with contextlib.ExitStack() as cleanup:
        workers = []
        for _ in range(count):
            workers.append(_Worker())
            cleanup.callback(workers[-1].stop)
        yield workers


def pack(sizes: Sequence[float], room: float, most: int) -> list[list[int]]:
    """Return the indices of the jobs of each wave. The largest go first, each into the first wave that has room."""
    waves: list[list[int]] = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        has_room = (wave for wave in waves if len(wave) < most and sum(sizes[i] for i in (*wave, index)) <= room)
        wave = next(has_room, None)
        if wave is None:
            waves.append([index])
        else:
            wave.append(index)
    return waves


def _run_wave(jobs: Sequence[Job], workers: Sequence[_Worker], timeout_s: float) -> list[Result]:
    """Run jobs side by side. One that is not ready within `timeout_s` is ended, so that it disturbs no timing."""
    deadline = time.monotonic() + timeout_s
    results: list[Result | None] = [{"error": f"not ready after {timeout_s:.0f} s"}] * len(jobs)
    for job, worker in zip(jobs, workers, strict=True):
        worker.pipe.send(job)
    waiting = {worker.pipe: index for index, worker in enumerate(workers)}
    while waiting and time.monotonic() < deadline:
        for pipe in multiprocessing.connection.wait(list(waiting), deadline - time.monotonic()):
            results[waiting.pop(pipe)] = receive(pipe)
    for worker, result in zip(workers, results, strict=True):
        if result is not None:
            worker.stop()
    for index, worker in enumerate(workers):
        if results[index] is None:
            worker.pipe.send("go")
            is_done = worker.pipe.poll(TIMING_TIMEOUT_S)
            results[index] = receive(worker.pipe) if is_done else {"error": "its timing did not end"}
            worker.stop()
    return results


def run_jobs(jobs: Sequence[Job], timeout_s: float) -> Iterator[tuple[Job, Result]]:
    """Yield each job with its result, in as few waves as the GPU's memory and the CPU's cores allow."""
    room = MEMORY_SHARE * torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else float("inf")
    sizes = [job.model.weight_bytes() + job.extra_bytes + PROCESS_BYTES for job in jobs]
    for wave in pack(sizes, room, len(os.sched_getaffinity(0))):
        chosen = [jobs[index] for index in wave]
        with _started(len(chosen)) as workers:
            yield from zip(chosen, _run_wave(chosen, workers, timeout_s), strict=True)


def run_in_turn(jobs: Sequence[Job], timeout_s: float) -> Iterator[tuple[Job, Result]]:
    """Yield each job with its result. Each has the GPU to itself, but all their processes import at the start."""
    with _started(len(jobs)) as workers:
        for job, worker in zip(jobs, workers, strict=True):
            yield job, _run_wave([job], [worker], timeout_s)[0]
