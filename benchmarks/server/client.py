"""A load generator that only counts events, so that it is never the bottleneck. It imports no torch."""

import asyncio
import json
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

CYCLES = 2  # in each, as many requests end as are in flight
EVENT = b"data: {"
END = b"data: [DONE]\n\n\r\n0\r\n\r\n"


class Load(NamedTuple):
    in_flight: int
    input_len: int
    output_len: int
    cycles: int = CYCLES
    is_chat: bool = False

    @property
    def num_requests(self) -> int:
        return (self.cycles + 1) * self.in_flight + 1


class Result(NamedTuple):
    rate: float  # tokens a second
    first_token_s: float  # the median


class Tally:
    """Measures a load from the end of its first request, for whole cycles. The engine and HTTP share this clock."""

    def __init__(self, load: Load) -> None:
        self.load = load
        self.num_tokens = 0
        self._ends: list[tuple[float, int]] = []
        self._first_tokens: list[float] = []

    @property
    def is_done(self) -> bool:
        return len(self._ends) > self.load.cycles * self.load.in_flight

    def first_token(self, sent: float) -> None:
        if self._ends and not self.is_done:
            self._first_tokens.append(time.perf_counter() - sent)

    def end(self) -> None:
        if not self.is_done:
            self._ends.append((time.perf_counter(), self.num_tokens))

    def result(self) -> Result:
        (start, tokens_before), (stop, tokens) = self._ends[0], self._ends[-1]
        return Result((tokens - tokens_before) / (stop - start), statistics.median(self._first_tokens))


class _Connection(asyncio.Protocol):
    """Sends a request whenever its last has ended, over one connection."""

    def __init__(self, requests: Iterator[bytes], tally: Tally, finish: Callable[[str | None], None]) -> None:
        self._requests = requests
        self._tally = tally
        self._finish = finish

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        self._transport = transport

    def send(self) -> None:
        self._tail = b""  # a marker may be split between two reads
        self._count = 0
        self._sent = time.perf_counter()
        self._transport.write(next(self._requests))

    def data_received(self, data: bytes) -> None:
        if b'{"error"' in data:
            self._finish(data.decode(errors="replace"))
        count = (self._tail[1 - len(EVENT) :] + data).count(EVENT)
        self._tail = (self._tail + data)[-len(END) :]
        if count and not self._count:
            self._tally.first_token(self._sent)
        self._count += count
        self._tally.num_tokens += count
        if self._tail == END:
            self._tally.end()
            if self._count != self._tally.load.output_len and not self._tally.load.is_chat:
                self._finish(f"{self._count} tokens came, not {self._tally.load.output_len}")
            elif self._tally.is_done:
                self._finish(None)
            else:
                self.send()

    def connection_lost(self, error: Exception | None) -> None:
        self._finish("the server has closed a connection")


def _request(load: Load, prompt: list[int]) -> bytes:
    fields = {"max_tokens": load.output_len, "temperature": 0, "ignore_eos": True, "stream": True}
    if load.is_chat:
        path, fields["messages"] = "chat/completions", [{"role": "user", "content": "a" * len(prompt)}]
    else:
        path, fields["prompt"] = "completions", prompt
    body = json.dumps(fields).encode()
    return f"POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def run_load(port: int, load: Load, vocab_size: int, rng: random.Random) -> Tally:
    """Keep a load on a server on this machine until it has been measured, and then disconnect."""
    loop = asyncio.get_running_loop()
    prompts = (rng.choices(range(vocab_size), k=load.input_len) for _ in range(load.num_requests))
    requests = iter([_request(load, prompt) for prompt in prompts])
    tally = Tally(load)
    ended: asyncio.Future[str | None] = loop.create_future()

    def finish(error: str | None) -> None:
        if not ended.done():
            ended.set_result(error)

    opened = [
        await loop.create_connection(lambda: _Connection(requests, tally, finish), "127.0.0.1", port)
        for _ in range(load.in_flight)
    ]
    for _, connection in opened:
        connection.send()
    error = await ended
    for transport, _ in opened:
        transport.abort()
    if error is not None:
        raise RuntimeError(error)
    return tally
