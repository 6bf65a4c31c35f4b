"""The front end's side of the links: it spreads requests over the DP ranks, and hands out what the engines return."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tensorcast.config.sampling import SamplingParams
from tensorcast.server import link
from tensorcast.server.errors import ApiError, as_api_error
from tensorcast.server.link import AddRequest, EngineLoad, SequenceOutput
from tensorcast.server.metrics import Metrics
from tensorcast.server.settings import ServerSettings

WAKE = link.encode(["wake"])


class Receiver(Protocol):
    """Takes the outputs of one sequence."""

    def receive(self, output: SequenceOutput, now: float) -> None: ...

    def fail(self, error: ApiError) -> None: ...


@dataclass
class _DpRank:
    leader: asyncio.StreamWriter
    peers: list[asyncio.StreamWriter]  # the other ranks that step with it
    keys: set[int] = field(default_factory=set)  # of its unfinished sequences
    load: EngineLoad = field(default_factory=EngineLoad)


class EngineClient:
    """Talks to every rank. `on_end` is called when one is lost or has got a signal, so that the server stops."""

    def __init__(self, settings: ServerSettings, metrics: Metrics) -> None:
        self.metrics = metrics
        self.failure: str | None = None
        self.num_held = 0  # the sequences of the requests that have been accepted and not yet answered
        self.on_end: Callable[[], None] = lambda: None
        self._settings = settings
        self._writers: list[asyncio.StreamWriter] = []
        self._readers: list[asyncio.Task[None]] = []
        self._dp_ranks: dict[int, _DpRank] = {}  # by the rank of the leader
        self._receivers: dict[int, Receiver] = {}
        self._answers: dict[int, asyncio.Future[ApiError | None]] = {}  # to each "add", by its first key
        self._next_key = 0

    async def connect(self, connections: Sequence[socket.socket]) -> None:
        """Take over the ranks' connections, which are in the order of the ranks."""
        parallel = self._settings.engine.parallel
        streams = [await asyncio.open_connection(sock=connection, limit=2**24) for connection in connections]
        self._writers = [writer for _, writer in streams]
        ranks = range(len(streams))

        def group_of(rank: int) -> int:
            return rank // parallel.replica_size if parallel.dp_ranks_share_layers else parallel.dp_rank_of(rank)

        for dp_rank in range(parallel.data_parallel_size):
            leader = next(rank for rank in ranks if parallel.dp_rank_of(rank) == dp_rank)
            peers = [self._writers[rank] for rank in ranks if rank != leader and group_of(rank) == group_of(leader)]
            self._dp_ranks[leader] = _DpRank(self._writers[leader], peers)
        self._readers = [asyncio.create_task(self._read(rank, reader)) for rank, (reader, _) in enumerate(streams)]

    async def close(self) -> None:
        """Tell the ranks to exit once they are idle. After a failure, they exit when their link closes."""
        for task in self._readers:
            task.cancel()
        for writer in self._writers if self.failure is None else ():
            writer.write(link.encode(["stop"]))
            with contextlib.suppress(OSError):
                await writer.drain()

    @contextlib.contextmanager
    def hold(self, num_sequences: int) -> Iterator[None]:
        """Keep places for a request until it has been answered, or refuse it if the queue is full."""
        capacity = self._settings.capacity
        if num_sequences > capacity:
            raise ApiError(f"the request has {num_sequences} sequences, and the server holds at most {capacity}", "n")
        if self.num_held + num_sequences > capacity:
            raise ApiError(f"the server is full, with {self.num_held} sequences; try again later", status=429)
        self.num_held += num_sequences
        try:
            yield
        finally:
            self.num_held -= num_sequences

    def check_alive(self) -> None:
        if self.failure is not None:
            raise ApiError(self.failure, status=503)

    def register(self, receivers: Sequence[Receiver]) -> range:
        """Return a key for each sequence of a request. Each must be released in the end."""
        keys = range(self._next_key, self._next_key + len(receivers))
        self._next_key = keys.stop
        self._receivers.update(zip(keys, receivers, strict=True))
        return keys

    async def add(
        self, keys: range, prompts: list[list[int]], params: list[SamplingParams], cache_salt: str, tensors: bytes
    ) -> None:
        """Send a request to the DP rank with the fewest sequences, and wait until its engine has accepted it."""
        self.check_alive()
        dp_rank = min(self._dp_ranks.values(), key=lambda candidate: len(candidate.keys))
        dp_rank.keys.update(keys)
        fields = AddRequest(
            keys[0], prompts, [each.to_json() for each in params], len(keys) // len(prompts), cache_salt
        )
        dp_rank.leader.write(link.encode(["add", *fields], tensors))
        for peer in dp_rank.peers:
            peer.write(WAKE)
        self._answers[keys[0]] = asyncio.get_running_loop().create_future()
        try:
            refusal = await self._answers[keys[0]]
        finally:
            del self._answers[keys[0]]
        if refusal is not None:
            raise refusal

    def release(self, keys: Sequence[int]) -> None:
        """Take no more outputs of these sequences, and abort those that are unfinished."""
        for key in keys:
            self._receivers.pop(key, None)
        for dp_rank in self._dp_ranks.values():
            unfinished = dp_rank.keys.intersection(keys)
            dp_rank.keys -= unfinished
            if unfinished and self.failure is None:
                dp_rank.leader.write(link.encode(["abort", sorted(unfinished)]))

    def fail(self, cause: str) -> None:
        """Fail every request, present and future."""
        if self.failure is not None:
            return
        self.failure = cause
        for key in self._answers:
            self._answer(key, ApiError(cause, status=503))
        for receiver in list(self._receivers.values()):
            receiver.fail(ApiError(cause, status=503))
        self.on_end()

    def _answer(self, key: int, refusal: ApiError | None) -> None:
        answer = self._answers.get(key)
        if answer is not None and not answer.done():
            answer.set_result(refusal)

    async def _read(self, rank: int, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                kind, *fields = await link.receive(reader)
                if kind == "step":
                    self._take_step(self._dp_ranks[rank], *fields)
                elif kind == "added":
                    self._take_answer(self._dp_ranks[rank], *fields)
                elif kind == "signal":
                    self.on_end()
                else:
                    self.fail(f"the engine has failed on rank {rank}: {fields[0]}")
        except (EOFError, OSError):
            self.fail(f"the engine has lost rank {rank}")
        except Exception as error:
            self.fail(f"the server cannot read rank {rank}: {error!r}")

    def _take_answer(self, dp_rank: _DpRank, first_key: int, count: int, refusal: str | None) -> None:
        if first_key not in self._answers:  # its client has left, and the abort may have overtaken the request
            dp_rank.leader.write(link.encode(["abort", list(range(first_key, first_key + count))]))
        self._answer(first_key, None if refusal is None else ApiError(refusal))

    def _take_step(self, dp_rank: _DpRank, rows: list[list[Any]], load_fields: list[Any]) -> None:
        previous = dp_rank.load
        dp_rank.load = EngineLoad(*load_fields)
        self.metrics.record_load([each.load for each in self._dp_ranks.values()], dp_rank.load, previous)
        now = time.perf_counter()
        outputs = [SequenceOutput(*row) for row in rows]
        outputs.sort(key=lambda output: output.queue_s is None)  # first tokens do not wait for the other streams
        for output in outputs:
            if output.finish is not None:
                dp_rank.keys.discard(output.key)
            receiver = self._receivers.get(output.key)
            if receiver is None:
                continue
            try:
                receiver.receive(output, now)
            except Exception as error:  # a tokenizer that cannot decode one answer must not end the others
                receiver.fail(as_api_error(error))
