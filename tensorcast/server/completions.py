"""`/v1/completions`: continues texts or lists of token ids."""

import itertools
from typing import Any, NamedTuple

from tensorcast.server.answers import Choice, join_lists, join_shared_fields
from tensorcast.server.detokenizer import Detokenizer
from tensorcast.server.errors import ApiError
from tensorcast.server.generation import Delta, Job
from tensorcast.server.link import to_json
from tensorcast.server.logprobs import LogprobWriter
from tensorcast.server.model import ServedModel
from tensorcast.server.protocol import CompletionRequest
from tensorcast.server.sampling import read_constraint, sampling_params
from tensorcast.server.settings import MAX_CONSTRAINT_TOTAL, MAX_PROMPTS

DEFAULT_TOKENS = 16  # OpenAI's


class _Echo(NamedTuple):
    text: str
    offsets: list[int]  # of the prompt's tokens in it


def list_prompts(request: CompletionRequest) -> list[str | list[int]]:
    """Return a request's prompts, of which there may be one or a batch."""
    prompt: Any = request.prompt
    prompts = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
    if len(prompts) > MAX_PROMPTS:
        raise ApiError(f"a request may have at most {MAX_PROMPTS} prompts, not {len(prompts)}", "prompt")
    return prompts


def _shared_constraint(request: CompletionRequest) -> dict[str, Any]:
    """Return the constraint of all the prompts, unless checking and sending a copy for each would stall the server."""
    constraint = read_constraint(request)
    num_prompts = len(list_prompts(request))
    if num_prompts > 1 and num_prompts * len(to_json(constraint)) > MAX_CONSTRAINT_TOTAL:
        limit = f"a constraint's length times the number of prompts may be at most {MAX_CONSTRAINT_TOTAL} characters"
        raise ApiError(f"{limit}; send fewer prompts in one request", "prompt")
    return constraint


class CompletionAnswer:
    """Checks and encodes a request when it is made, and then writes its choices."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, model: ServedModel) -> None:
        self._request = request
        self._model = model
        self._logprobs = LogprobWriter(model.vocabulary, request.return_tokens_as_token_ids)
        self._started: set[int] = set()
        self._echoes: list[_Echo] = []
        counts = request.prompt_logprobs, request.logprobs if request.echo else None
        prompt_logprobs = max((count for count in counts if count is not None), default=None)
        settings = {"logprobs": request.logprobs, "prompt_logprobs": prompt_logprobs, **_shared_constraint(request)}
        prompts = []
        params = []
        for prompt in list_prompts(request):
            whole = model.encoder.encode_text(prompt, request.add_special_tokens) if isinstance(prompt, str) else prompt
            token_ids = whole[-(request.truncate_prompt_tokens or 0) :]
            if not token_ids:
                raise ApiError("the prompt has no tokens", "prompt")
            prompts.append(token_ids)
            params.append(sampling_params(request, model.engine, len(token_ids), DEFAULT_TOKENS, **settings))
            if request.echo:
                is_as_given = isinstance(prompt, str) and len(token_ids) == len(whole)
                self._echoes.append(self._decode_prompt(token_ids, str(prompt) if is_as_given else None))
        self.job = Job(request, prompts, params, continues_prompt=True)

    def _decode_prompt(self, token_ids: list[int], text: str | None) -> _Echo:
        """Return a prompt's text as it was given, or else as its tokens decode."""
        special_tokens = self._model.vocabulary.special_tokens
        if text is None:
            skipped = self._model.special_ids if self._request.skip_special_tokens else frozenset()
        else:  # those that the tokenizer has added take no room in it
            skipped = frozenset(
                token for token in special_tokens.keys() & token_ids if special_tokens[token] not in text
            )
        detokenizer = Detokenizer(self._model.vocabulary, skipped)
        pieces = list(map(detokenizer.add, token_ids))
        offsets = list(itertools.accumulate(map(len, pieces[:-1]), initial=0))
        if (
            text is None
        ):  # a character that the prompt leaves incomplete comes with the first new token, if there is one
            text = "".join(pieces) + (detokenizer.flush() if self._request.max_tokens == 0 else "")
        return _Echo(text, offsets)

    def chunks(self, delta: Delta) -> list[Choice]:
        request = self._request
        choice: Choice = {"index": delta.choice, "text": delta.text, "logprobs": None, "finish_reason": delta.finish}
        if delta.finish:
            choice["stop_reason"] = delta.stop_reason
        if request.return_token_ids:
            choice["token_ids"] = [] if delta.token is None else [delta.token]
        if delta.token is not None and delta.logprobs is not None:
            start = len(self._echoes[delta.choice // request.n].text) if request.echo else 0
            choice["logprobs"] = self._logprobs.for_completion([delta.token], [delta.logprobs], [start + delta.offset])
        if delta.choice not in self._started:
            self._started.add(delta.choice)
            self._add_prompt(choice, delta)
        return [choice]

    def _add_prompt(self, choice: Choice, first: Delta) -> None:
        request = self._request
        token_ids = self.job.prompts[first.choice // request.n]
        rows = first.prompt_logprobs or []
        if request.return_token_ids:
            choice["prompt_token_ids"] = token_ids
        if request.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(rows, request.prompt_logprobs)
        if request.echo:
            echo = self._echoes[first.choice // request.n]
            choice["text"] = echo.text + choice["text"]
            if request.logprobs is not None:
                of_prompt = self._logprobs.for_completion(token_ids, [None, *rows], echo.offsets)
                choice["logprobs"] = join_lists([of_prompt, choice["logprobs"]])

    def join(self, chunks: list[Choice]) -> Choice:
        return {"text": "".join(chunk["text"] for chunk in chunks)} | join_shared_fields(chunks)
