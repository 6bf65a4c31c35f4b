"""Keeps twice as many clients on a server as it holds: good ones, slow ones, ones that leave, and malformed bodies."""

import asyncio
import collections
import json
import random
from urllib.parse import urlsplit

from tests.server.running import KEY

KINDS = "whole", "stream", "stream", "slow", "leaves_early", "leaves_midway", "half_a_body", "malformed"
MALFORMED = b"", b"{", b"[]", b"\xff\xfe", b"[" * 5000, b'{"prompt": 3}', b'{"prompt": [-1]}', b'{"prompt": "\\ud800"}'


def _unchunked(data):
    parts = []
    while data:
        length, _, data = data.partition(b"\r\n")
        parts.append(data[: int(length, 16)])
        data = data[int(length, 16) + 2 :]
    return b"".join(parts)


async def _visit(url, kind, rng, max_tokens):
    """Make one request over a socket of its own, check its answer, and return its status or None."""
    count = rng.randint(1, max_tokens)
    is_stream = kind in ("stream", "slow", "leaves_midway")
    prompt = rng.choices(range(3, 100), k=rng.randint(1, 2 * max_tokens))
    fields = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "temperature": 1, "stream": is_stream}
    body = rng.choice(MALFORMED) if kind == "malformed" else json.dumps(fields | {"return_token_ids": True}).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: {url.netloc}\r\nAuthorization: Bearer {KEY}\r\nConnection: close\r\n"
    )
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    try:
        writer.write(
            f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body[: 5 if kind == "half_a_body" else None]
        )
        if kind in ("leaves_early", "half_a_body"):
            await asyncio.sleep(rng.random() / 20)
            return None
        status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
        if kind == "leaves_midway" and status == 200:
            await reader.read(1)
            return None
        data = b""
        while part := await reader.read(200 if kind == "slow" else 2**16):
            data += part
            await asyncio.sleep(0.01 if kind == "slow" else 0)
    finally:
        writer.close()
    if status != 200:
        assert status == json.loads(data)["error"]["code"] == (400 if kind == "malformed" else 429)
        return status
    assert kind != "malformed"
    *events, end, _ = _unchunked(data).split(b"\n\n") if is_stream else (data, b"data: [DONE]", b"")
    choices = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
    assert sum(len(choice["token_ids"]) for choice in choices) == count
    assert (choices[-1]["finish_reason"], end) == ("length", b"data: [DONE]")
    return status


def soak(server, capacity, num_answers, max_tokens, seed=0):
    """Run until that many requests have been answered in full. Return how often each status came."""
    statuses = collections.Counter()

    async def client(rng):
        while statuses[200] < num_answers:
            kind = rng.choice(KINDS)
            while (status := await _visit(urlsplit(server.url), kind, rng, max_tokens)) == 429:
                statuses[status] += 1
                await asyncio.sleep(0.1)
            statuses[status] += 1

    async def run():
        async with asyncio.timeout(900):
            await asyncio.gather(*(client(random.Random(f"{seed} {index}")) for index in range(2 * capacity)))

    asyncio.run(run())
    server.wait_until_idle()
    return statuses
