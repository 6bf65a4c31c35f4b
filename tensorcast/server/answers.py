"""Sends a request's answer, whole or as server-sent events. A whole answer is the join of the chunks of its stream."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tensorcast.server.errors import as_api_error
from tensorcast.server.generation import Delta, Generation, Job
from tensorcast.server.link import to_json
from tensorcast.server.protocol import StreamOptions
from tensorcast.server.settings import CLIENT_TIMEOUT_S

Choice = dict[str, Any]
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
CHUNKS_PER_WRITE = 256  # so that a large backlog does not hold up the other streams


class Answer(Protocol):
    """One route's form of an answer."""

    job: Job
    id_prefix: str
    whole_object: str
    chunk_object: str

    def chunks(self, delta: Delta) -> list[Choice]:
        """Return the choice of each chunk that a delta makes."""

    def join(self, chunks: list[Choice]) -> Choice:
        """Return the whole choice that has these chunks."""


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def join_lists(parts: Iterable[dict[str, list[Any]] | None]) -> dict[str, list[Any]] | None:
    """Join the lists that have the same name. Return None if there are none."""
    joined: dict[str, list[Any]] = {}
    for part in parts:
        for name, items in (part or {}).items():
            joined.setdefault(name, []).extend(items)
    return joined or None


def join_shared_fields(chunks: list[Choice]) -> Choice:
    """Join what the choices of both routes have."""
    choice = {name: chunks[-1][name] for name in ("index", "finish_reason", "stop_reason")}
    choice["logprobs"] = join_lists(chunk["logprobs"] for chunk in chunks)
    for name in "token_ids", "prompt_token_ids", "prompt_logprobs":
        if any(name in chunk for chunk in chunks):
            choice[name] = [item for chunk in chunks for item in chunk.get(name, ())]
    return choice


def _envelope(generation: Generation, answer: Answer, kind: str) -> dict[str, Any]:
    name = generation.job.request.model or generation.model.names[0]
    return {"id": f"{answer.id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": name}


async def whole_response(generation: Generation, answer: Answer) -> Response:
    chunks: dict[int, list[Choice]] = {}
    num_tokens = 0
    async for deltas in generation.deltas():
        for delta in deltas:
            num_tokens += delta.token is not None
            chunks.setdefault(delta.choice, []).extend(answer.chunks(delta))
    choices = [answer.join(chunks[index]) for index in sorted(chunks)]
    body = _envelope(generation, answer, answer.whole_object) | {"choices": choices}
    if answer.whole_object == "chat.completion":  # vLLM has these beside the choices of a chat
        body |= {name: choices[0][name] for name in ("prompt_token_ids", "prompt_logprobs") if name in choices[0]}
    return json_response(body | {"usage": generation.usage(num_tokens)})


class EventStream(Response):
    """Streams an answer. An error is sent as an event, and a client that stops reading is dropped."""

    def __init__(self, generation: Generation, answer: Answer) -> None:
        super().__init__()
        self._generation = generation
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        async for events in self._events():
            async with asyncio.timeout(CLIENT_TIMEOUT_S):
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        async with asyncio.timeout(CLIENT_TIMEOUT_S):
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _events(self) -> AsyncIterator[str]:
        generation, answer = self._generation, self._answer
        options = generation.job.request.stream_options or StreamOptions()
        start = f'data: {to_json(_envelope(generation, answer, answer.chunk_object))[:-1]},"choices":['
        end = '],"usage":null}\n\n' if options.include_usage else "]}\n\n"
        num_tokens = 0
        try:
            async for deltas in generation.deltas():
                events = []
                for delta in deltas:
                    num_tokens += delta.token is not None
                    if options.continuous_usage_stats:
                        end = f'],"usage":{to_json(generation.usage(num_tokens))}}}\n\n'
                    for choice in answer.chunks(delta):
                        events.append(f"{start}{to_json(choice)}{end}")
                    if len(events) >= CHUNKS_PER_WRITE:
                        yield "".join(events)
                        events = []
                        await asyncio.sleep(0)
                if events:
                    yield "".join(events)
        except Exception as error:
            yield f"data: {to_json(as_api_error(error).to_json())}\n\n"
            return
        if options.include_usage:
            yield f'{start}],"usage":{to_json(generation.usage(num_tokens))}}}\n\n'
