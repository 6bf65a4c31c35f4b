"""Captures CUDA graphs into the memory pools of one backend."""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import torch

from tensorcast._compat.cuda_graphs import recover_from_failed_capture
from tensorcast._compat.tensors import current_stream

Work = Callable[[], Sequence[object]]
# Captures some work without running it. Returns the function that replays it, and the outputs that a replay fills.
Capture = Callable[[Work], tuple[Callable[[], None], Sequence[object]]]

_capture_lock = threading.Lock()  # torch allows one capture at a time in a process


@functools.cache
def _capture_stream(device: torch.device, stream: int) -> torch.cuda.Stream:
    """Return the stream that captures the graphs which will replay on `stream`.

    All backends share it. cuBLAS keeps one workspace for each stream for the life of the process, and graphs that
    share a workspace must replay on one stream.
    """
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Hold off the garbage collector. If it freed another model's CUDA graphs during a capture, that would fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraphPool:
    """Captures the graphs that replay on one stream. They share memory, since their outputs are copied out at once."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self.device = device
        self.capture_stream = _capture_stream(device, stream)
        self.live: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self.failed: list[torch.cuda.CUDAGraph] = []  # kept alive, because torch's allocators may still refer to them

    def __call__(self, work: Work) -> tuple[Callable[[], None], Sequence[object]]:
        sibling = next(iter(self.live), None)
        capture = PiecewiseCapture(self, torch.cuda.graph_pool_handle() if sibling is None else sibling.pool())
        with _capture_lock, _without_collection(), torch.cuda.stream(self.capture_stream):
            capture.begin()
            token = running_capture.set(capture)
            try:
                outputs = work()
            finally:
                running_capture.reset(token)
                capture.end()
        self.live.update(capture.graphs)
        return capture.replayer(), outputs


class PiecewiseCapture:
    """One capture. It is a single CUDA graph, unless work that cannot be captured interrupts it."""

    def __init__(self, pool: CudaGraphPool, handle: tuple[int, int]) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self._pool = pool
        self._handle = handle
        self._steps: list[Callable[[], None]] = []
        self._open: torch.cuda.CUDAGraph | None = None

    def begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._handle, capture_error_mode="thread_local")  # type: ignore[arg-type]
        self._open = graph

    def end(self) -> None:
        graph, self._open = self._open, None
        if graph is None:  # an interruption has failed
            return
        try:
            graph.capture_end()
        except RuntimeError:
            self._pool.failed.append(graph)
            self._pool.live = weakref.WeakSet()  # later graphs start a new pool
            recover_from_failed_capture(self._pool.device, self._handle)
            raise
        self.graphs.append(graph)
        self._steps.append(graph.replay)

    def interrupt(self, eager_work: Callable[[], None]) -> None:
        """Have each replay call `eager_work` at this point. It does not run now, as nothing before it has."""
        self.end()
        self._steps.append(eager_work)
        self.begin()

    def replayer(self) -> Callable[[], None]:
        """Return the function that replays everything in order."""
        return self._steps[0] if len(self._steps) == 1 else functools.partial(_run_in_order, self._steps)


def _run_in_order(steps: Sequence[Callable[[], None]]) -> None:
    with torch.inference_mode():  # the eager work writes to tensors that may have been made in that mode
        for step in steps:
            step()


running_capture: ContextVar[PiecewiseCapture | None] = ContextVar("running_capture", default=None)


class CudaGraphPools:
    """One backend's pools, one for each device and stream. Whoever captures or replays holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._pools: dict[tuple[torch.device, int], CudaGraphPool] = {}

    def current(self, device: torch.device) -> Capture | None:
        """Return the pool of the current stream, or None while the caller is capturing a CUDA graph of its own."""
        if torch.cuda.is_current_stream_capturing():
            return None
        key = device, current_stream(device.index)
        return self._pools.get(key) or self._pools.setdefault(key, CudaGraphPool(*key))
