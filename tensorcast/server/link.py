"""The messages between the front end and a rank. Each is a JSON list that starts with its kind, and optional bytes.

To a rank:    ["add", fields of `AddRequest`], with an image prompt's tensors
              ["wake"], when another rank that it steps with gets an "add"
              ["abort", keys]
              ["stop"]
From a rank:  ["hello", secret, rank, fields of `EngineInfo`]
              ["added", first key, number of sequences, error or null]
              ["step", fields of each `SequenceOutput`, fields of `EngineLoad`]
              ["signal"], when it has got SIGTERM
              ["failed", error]

A key names one sequence: the choices of the first prompt come first. Nothing is pickled.
"""

import asyncio
import json
import socket
import struct
import threading
from typing import Any, NamedTuple

ADDRESS = "TENSORCAST_FRONT_END"  # the environment variable that tells a rank its `Address`
HEADER = struct.Struct("<QQ")  # the lengths of the JSON and of the bytes
Logprobs = list[tuple[int, float]]  # first the token that is in the text, and then the most likely in order

to_json = json.JSONEncoder(separators=(",", ":")).encode


class Address(NamedTuple):
    host: str
    port: int
    secret: str  # proves that a connection comes from a rank


class EngineInfo(NamedTuple):
    """What the front end must know of the model and its generation config."""

    max_length: int
    stop_tokens: list[int]
    stop_strings: list[str]
    max_new_tokens: int | None


class AddRequest(NamedTuple):
    first_key: int
    prompts: list[list[int]]
    params: list[dict[str, Any]]  # for each prompt, from `SamplingParams.to_json`
    n: int  # sequences for each prompt, with consecutive seeds
    cache_salt: str


class SequenceOutput(NamedTuple):
    """An engine's `Output`, for the sequence with this key."""

    key: int
    tokens: list[int]
    finish: str | None = None
    logprobs: list[Logprobs] | None = None
    error: str | None = None
    prompt_logprobs: list[Logprobs] | None = None
    cached_tokens: int | None = None  # this and the time in the queue come with the first output
    queue_s: float | None = None


class EngineLoad(NamedTuple):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # the share of the blocks that requests hold
    prompt_tokens: int = 0  # this and the rest are totals
    cached_tokens: int = 0
    preemptions: int = 0
    drafted: int = 0
    accepted: int = 0


def encode(message: list[Any], data: bytes = b"") -> bytes:
    text = to_json(message).encode()
    return b"".join((HEADER.pack(len(text), len(data)), text, data))


async def receive(reader: asyncio.StreamReader) -> list[Any]:
    """Return a rank's next message, or raise EOFError."""
    length, _ = HEADER.unpack(await reader.readexactly(HEADER.size))
    return json.loads(await reader.readexactly(length))


class Link:
    """A blocking connection, on which any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._send_lock = threading.Lock()

    def send(self, message: list[Any]) -> None:
        frame = encode(message)
        with self._send_lock:
            self._connection.sendall(frame)

    def receive(self, max_bytes: int | None = None) -> tuple[list[Any], bytes]:
        """Return the next message and its bytes, or raise EOFError."""
        lengths = HEADER.unpack(self._read(HEADER.size))
        if max_bytes is not None and sum(lengths) > max_bytes:
            raise EOFError("the message is too long")
        return json.loads(self._read(lengths[0])), self._read(lengths[1])

    def _read(self, length: int) -> bytes:
        parts = []
        while length:
            parts.append(self._connection.recv(length, socket.MSG_WAITALL))
            if not parts[-1]:
                raise EOFError("the connection is closed")
            length -= len(parts[-1])
        return b"".join(parts)
