"""Measures the server's own CPU time, behind a stand-in for the engine that gives tokens at a GPU's pace."""

import collections
import itertools
import random
import time
from types import SimpleNamespace
from typing import Any

from benchmarks.server.client import Load
from benchmarks.server.processes import over_http
from tensorcast.config.parallel import ParallelConfig
from tensorcast.config.sampling import SamplingParams
from tensorcast.engine.request import Output, RequestStats
from tensorcast.server.link import EngineInfo
from tensorcast.server.worker import serve_engine

STREAMS = 128
RATE = 6000  # tokens a second
VOCAB_SIZE = 128_256
LOADS = {"completions": Load(STREAMS, 1024, 256), "chat with reasoning": Load(STREAMS, 1024, 256, is_chat=True)}
LONE = Load(1, 1024, 1, cycles=300)


class PacedEngine:
    """Gives each request a random token at every step. A step that leaves no request running takes no time."""

    stats = SimpleNamespace(
        running=0, waiting=0, free_blocks=1, total_blocks=1, prompt_tokens=0, cached_tokens=0, preemptions=0
    )

    def __init__(self) -> None:
        self.gaps: list[float] = []  # from the end of each full step to the start of the next
        self._ids = itertools.count()
        self._tokens = itertools.cycle(random.Random(0).choices(range(256, VOCAB_SIZE), k=10_007))
        self._arrived: collections.deque[tuple[int, int]] = collections.deque()
        self._left: dict[int, int] = {}
        self._started = RequestStats(0, 0, 0.0, 0.0)
        self._deadline = self._returned = 0.0

    def add(self, prompt: list[int], params: SamplingParams, **_: Any) -> int:
        request = next(self._ids)
        self._arrived.append((request, params.max_new_tokens or 1))
        return request

    def abort(self, request: int) -> None:
        self._arrived.append((request, 1))

    def has_work(self) -> bool:
        return bool(self._left or self._arrived)

    def step(self) -> list[Output]:
        now = time.perf_counter()
        if len(self._left) == STREAMS:
            self.gaps.append(now - self._returned)
        while self._arrived:
            self._left.update([self._arrived.popleft()])
        outputs = [
            Output(request, [next(self._tokens)], finish="length" if left == 1 else None, stats=self._started)
            for request, left in self._left.items()
        ]
        self._left = {request: left - 1 for request, left in self._left.items() if left > 1}
        self._deadline = max(self._deadline + STREAMS / RATE, now) if self._left else now
        time.sleep(max(self._deadline - time.perf_counter(), 0))
        self._returned = time.perf_counter()
        return outputs


def measure_cpu_time() -> None:
    engine: Any = PacedEngine()
    info = EngineInfo(8192, [], [], None)
    lone, *served = over_http([LONE, *LOADS.values()], VOCAB_SIZE, lambda: serve_engine(engine, info, ParallelConfig()))
    print(f"a lone request of {LONE.input_len} tokens: {lone.result.first_token_s * 1e3:.2f} ms to the first token")
    for name, (result, front_end_s, engine_s, client_s) in zip(LOADS, served, strict=True):
        costs = f"front end {front_end_s * 1e6:.0f}, engine's process {engine_s * 1e6:.0f}, client {client_s * 1e6:.0f}"
        print(f"{name}: {result.rate:.0f} of {RATE} tokens/s; CPU microseconds a token: {costs}")
    gaps = sorted(engine.gaps)
    median, p99 = gaps[len(gaps) // 2], gaps[len(gaps) * 99 // 100]
    print(
        f"the server takes {median * 1e3:.2f} ms between steps of {STREAMS / RATE * 1e3:.1f} ms; p99 {p99 * 1e3:.2f} ms"
    )
