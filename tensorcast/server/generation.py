"""One request while it runs: its sequences, whose tokens become text here and wait until the client takes them."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorcast.config.sampling import SamplingParams
from tensorcast.server.detokenizer import Detokenizer, StopStrings
from tensorcast.server.errors import ApiError
from tensorcast.server.link import Logprobs, SequenceOutput
from tensorcast.server.metrics import SequenceTimer
from tensorcast.server.model import ServedModel
from tensorcast.server.protocol import GenerationRequest
from tensorcast.server.sampling import stop_strings


@dataclass(frozen=True)
class Job:
    """What a request asks of the engine. Each prompt gets `request.n` sequences."""

    request: GenerationRequest
    prompts: list[list[int]]
    params: list[SamplingParams]  # for each prompt
    continues_prompt: bool  # whether the new text is decoded as the rest of the prompt's, and not as a text of its own
    kept_ids: frozenset[int] = frozenset()  # special tokens that are not skipped
    tensors: bytes = b""  # of the images, where there is one prompt


class Delta(NamedTuple):
    """What one token adds to a choice. Only the end of a choice can come without a token."""

    choice: int
    token: int | None
    text: str  # it lags behind the tokens while a character or a stop string may be incomplete
    offset: int  # where the token's own text starts in the choice's
    logprobs: Logprobs | None
    prompt_logprobs: list[Logprobs] | None  # in a choice's first delta
    finish: str | None
    stop_reason: str | int | None  # the stop string, or the stop token if it is not one of the model's own


class _Sequence:
    """Follows one choice. It runs as each output arrives, so a stop string ends it however slowly the client reads."""

    def __init__(self, generation: "Generation", index: int, skipped: Collection[int], timer: SequenceTimer) -> None:
        job, model = generation.job, generation.model
        prompt = job.prompts[index // job.request.n]
        strings = stop_strings(job.request, model.engine)
        self.num_tokens = 0
        self.is_finished = False
        self._generation = generation
        self._index = index
        self._request = job.request
        self._num_prompt_tokens = len(prompt)
        self._stop_tokens = frozenset(job.params[0].stop_tokens or ())
        self._detokenizer = Detokenizer(model.vocabulary, skipped, prompt if job.continues_prompt else ())
        self._stops = StopStrings(strings, job.request.include_stop_str_in_output) if strings else None
        self._timer = timer
        self._offset = 0

    def receive(self, output: SequenceOutput, now: float) -> None:
        if output.finish in ("error", "abort"):
            self.fail(ApiError(output.error or "the engine has aborted the request", status=500))
            return
        if output.cached_tokens and self._index % self._request.n == 0:
            self._generation.cached_tokens += output.cached_tokens
        self._timer.record_output(len(output.tokens), output.queue_s, now)
        if not output.tokens:
            self._add(None, None, output.prompt_logprobs, output.finish)
        for place, token in enumerate(output.tokens):
            finish = output.finish if place == len(output.tokens) - 1 else None
            logprobs = output.logprobs[place] if output.logprobs else None
            if not self.is_finished:
                self._add(token, logprobs, None if place else output.prompt_logprobs, finish)

    def fail(self, error: ApiError) -> None:
        self.end("error")
        self._generation.fail(error)

    def end(self, reason: str) -> None:
        if not self.is_finished:
            self.is_finished = True
            self._timer.record_end(reason, self._num_prompt_tokens, self.num_tokens)
            self._generation.release(self._index)

    def _add(
        self, token: int | None, logprobs: Logprobs | None, prompt_logprobs: list[Logprobs] | None, finish: str | None
    ) -> None:
        stop_reason: str | int | None = None
        is_stop_token = finish == "stop" and token in self._stop_tokens
        if is_stop_token and token in self._request.stop_token_ids:
            stop_reason = token
        text = ""
        if token is not None:
            self.num_tokens += 1
            if self._request.include_stop_str_in_output or not is_stop_token:
                text = self._detokenizer.add(token)
        if finish:
            text += self._detokenizer.flush()
        offset = self._offset
        self._offset += len(text)
        if self._stops is not None:
            text = self._stops.add(text, may_stop=self.num_tokens > (self._request.min_tokens or 0))
            if self._stops.match is not None:
                finish, stop_reason = "stop", self._stops.match
            elif finish:
                text += self._stops.flush()
        self._generation.push(Delta(self._index, token, text, offset, logprobs, prompt_logprobs, finish, stop_reason))
        if finish:
            self.end(finish)


class Generation:
    """Runs a job. `close` must be called in the end, and frees whatever still runs."""

    def __init__(self, model: ServedModel, job: Job, arrived: float) -> None:
        self.model = model
        self.job = job
        self.cached_tokens = 0
        self._prompt_tokens = sum(map(len, job.prompts))
        self._deltas: list[Delta] = []
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()
        self._is_accepted = False
        skipped = model.special_ids - job.kept_ids if job.request.skip_special_tokens else frozenset()
        queued = time.perf_counter()
        self._sequences = [
            _Sequence(self, index, skipped, SequenceTimer(model.client.metrics, arrived, queued))
            for index in range(len(job.prompts) * job.request.n)
        ]
        self._num_unfinished = len(self._sequences)
        self._keys = model.client.register(self._sequences)

    async def start(self) -> None:
        """Wait until the engine has accepted the job, or raise its refusal."""
        job = self.job
        await self.model.client.add(self._keys, job.prompts, job.params, job.request.cache_salt, job.tensors)
        self._is_accepted = True

    def close(self) -> None:
        self.model.client.release(self._keys)
        for sequence in self._sequences if self._is_accepted else ():
            sequence.end("abort")
        self._sequences = []  # they refer to this object, and the cycle would wait for the garbage collector

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Yield all that has arrived since the last time, until every choice has finished or one has failed."""
        while self._num_unfinished or self._deltas or self._error:
            await self._has_news.wait()
            self._has_news.clear()
            deltas, self._deltas = self._deltas, []
            if deltas:
                yield deltas
            if self._error is not None:
                raise self._error

    def usage(self, completion_tokens: int) -> dict[str, Any]:
        """Return OpenAI's `usage`, in which a prompt counts once however many choices it has."""
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def push(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._has_news.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._has_news.set()

    def release(self, index: int) -> None:
        self._num_unfinished -= 1
        self.model.client.release([self._keys[index]])
