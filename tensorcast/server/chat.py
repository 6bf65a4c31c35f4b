"""`/v1/chat/completions`: answers a conversation."""

import secrets
import string
from dataclasses import dataclass
from typing import Any

from tensorcast.server.answers import Choice, join_shared_fields
from tensorcast.server.errors import ApiError
from tensorcast.server.generation import Delta, Job
from tensorcast.server.logprobs import LogprobWriter
from tensorcast.server.message_parsers import ARGUMENTS, CALL, CONTENT, REASONING, MessageParser, Piece
from tensorcast.server.model import ServedModel
from tensorcast.server.protocol import ChatRequest
from tensorcast.server.sampling import sampling_params
from tensorcast.server.tool_choice import choose_format

CALL_ID_LENGTH = 9  # some chat templates take back only ids of exactly nine letters and digits


def _new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))


@dataclass
class _ChoiceState:
    parser: MessageParser
    is_started: bool = False
    num_calls: int = 0


class ChatAnswer:
    """Checks and encodes a request when it is made, and then writes its choices."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: ServedModel) -> None:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        if request.max_completion_tokens is not None:
            request.max_tokens = request.max_completion_tokens
        if request.max_tokens == 0:
            raise ApiError("max_tokens must be at least 1", "max_tokens")
        token_ids, tensors = model.encoder.encode_conversation(request)
        if request.truncate_prompt_tokens and len(token_ids) > request.truncate_prompt_tokens:
            if tensors:
                raise ApiError("a prompt with images cannot be truncated", "truncate_prompt_tokens")
            token_ids = token_ids[-request.truncate_prompt_tokens :]
        settings = {"logprobs": request.top_logprobs if request.logprobs else None}
        settings["prompt_logprobs"] = request.prompt_logprobs
        constraint, new_parser, kept_ids = choose_format(request, model, token_ids)
        params = sampling_params(request, model.engine, len(token_ids), None, **settings, **constraint)
        self.job = Job(request, [token_ids], [params], request.continue_final_message, kept_ids, tensors)
        self._request = request
        self._logprobs = LogprobWriter(model.vocabulary, request.return_tokens_as_token_ids)
        self._states = [_ChoiceState(new_parser()) for _ in range(request.n)]

    def chunks(self, delta: Delta) -> list[Choice]:
        request = self._request
        state = self._states[delta.choice]
        chunks = [] if state.is_started else [self._first_chunk(delta)]
        state.is_started = True
        change: dict[str, Any] = {}
        for piece in state.parser.feed(delta.text, delta.finish is not None):
            if piece.text:
                self._add_piece(change, piece, state)
        choice: Choice = {"index": delta.choice, "delta": change, "logprobs": None, "finish_reason": delta.finish}
        if delta.logprobs is not None:
            choice["logprobs"] = self._logprobs.for_chat(delta.logprobs, request.top_logprobs)
        if request.return_token_ids:
            choice["token_ids"] = [] if delta.token is None else [delta.token]
        if delta.finish:
            choice["stop_reason"] = delta.stop_reason
            if delta.finish == "stop" and state.num_calls and not isinstance(delta.stop_reason, str):
                choice["finish_reason"] = "tool_calls"
        if change or delta.finish or request.logprobs or request.return_token_ids:
            chunks.append(choice)
        return chunks

    def _first_chunk(self, delta: Delta) -> Choice:
        change = {"role": "assistant", "content": ""}
        choice: Choice = {"index": delta.choice, "delta": change, "logprobs": None, "finish_reason": None}
        if self._request.return_token_ids:
            choice["prompt_token_ids"] = self.job.prompts[0]
        count = self._request.prompt_logprobs
        if count is not None:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(delta.prompt_logprobs or [], count)
        return choice

    def _add_piece(self, change: dict[str, Any], piece: Piece, state: _ChoiceState) -> None:
        if piece.kind == CONTENT or (piece.kind == REASONING and self._request.include_reasoning):
            change[piece.kind] = change.get(piece.kind, "") + piece.text
        state.num_calls += piece.kind == CALL
        if state.num_calls > 1 and not self._request.parallel_tool_calls:
            return
        index = state.num_calls - 1
        if piece.kind == CALL:
            function = {"name": piece.text, "arguments": ""}
            call = {"index": index, "id": _new_call_id(), "type": "function", "function": function}
            change.setdefault("tool_calls", []).append(call)
        elif piece.kind == ARGUMENTS:
            calls = change.setdefault("tool_calls", [{"index": index, "function": {"arguments": ""}}])
            calls[-1]["function"]["arguments"] += piece.text

    def join(self, chunks: list[Choice]) -> Choice:
        changes = [chunk["delta"] for chunk in chunks]
        calls: list[dict[str, Any]] = []
        for call in (call for change in changes for call in change.get("tool_calls", ())):
            if call.pop("index") == len(calls):
                calls.append(call)
            else:
                calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        content = "".join(change.get(CONTENT, "") for change in changes)
        reasoning = "".join(change.get(REASONING, "") for change in changes)
        message: dict[str, Any] = {"role": "assistant", "content": (content or None) if calls else content}
        message |= {"refusal": None, "reasoning": reasoning or None}
        if calls:
            message["tool_calls"] = calls
        return {"message": message} | join_shared_fields(chunks)
