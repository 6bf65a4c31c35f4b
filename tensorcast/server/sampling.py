"""Turns a request's fields into the engine's `SamplingParams`."""

from typing import Any

from tensorcast.config.sampling import MAX_LOGIT_BIASES, SamplingParams
from tensorcast.server.errors import ApiError
from tensorcast.server.link import EngineInfo
from tensorcast.server.protocol import GenerationRequest, StructuredOutputs

SAME_NAMES = "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"
MAX_BIAS = 100


def read_constraint(request: GenerationRequest) -> dict[str, Any]:
    """Return the field of `SamplingParams` that constrains the text, with its value, or else nothing."""
    structured = request.structured_outputs or StructuredOutputs()
    candidates: list[tuple[str, object]] = [
        ("json_schema", structured.json_schema),
        ("json_object", structured.json_object or None),
        ("regex", structured.regex),
        ("choices", structured.choice),
        ("grammar", structured.grammar),
    ]
    if request.structured_outputs and all(value is None for _, value in candidates):
        raise ApiError("structured_outputs needs json, json_object, regex, choice or grammar", "structured_outputs")
    candidates += [
        ("json_schema", request.guided_json),
        ("regex", request.guided_regex),
        ("choices", request.guided_choice),
        ("grammar", request.guided_grammar),
    ]
    wanted = request.response_format
    if wanted and wanted.type == "json_object":
        candidates.append(("json_object", True))
    elif wanted and wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise ApiError("a response_format of type json_schema needs json_schema.schema", "response_format")
        candidates.append(("json_schema", wanted.json_schema.json_schema))
    given = [(name, value) for name, value in candidates if value is not None]
    if len(given) > 1:
        raise ApiError("give only one of response_format, structured_outputs and the guided_ fields", "response_format")
    return dict(given)


def _logit_bias(biases: dict[str, Any] | None) -> dict[int, float] | None:
    if biases is None:
        return None
    if len(biases) > MAX_LOGIT_BIASES:
        raise ApiError(f"logit_bias may have at most {MAX_LOGIT_BIASES} tokens", "logit_bias")
    for token, bias in biases.items():
        is_token = token.isascii() and token.isdecimal() and len(token) <= 10
        if not (is_token and type(bias) in (int, float) and abs(bias) <= MAX_BIAS):
            raise ApiError(f"logit_bias must map token ids to numbers from -{MAX_BIAS} to {MAX_BIAS}", "logit_bias")
    return {int(token): bias for token, bias in biases.items()}


def _count_new_tokens(given: int | None, default: int | None, num_prompt_tokens: int, max_length: int) -> int:
    """Return the most new tokens. A default is cut to the room that the prompt leaves, and a given count must fit."""
    room = max_length - num_prompt_tokens
    if room < (1 if given is None else given):
        asked = "" if given is None else f", and {given} new ones are asked for"
        message = f"the maximum context length is {max_length} tokens, but the prompt has {num_prompt_tokens}{asked}"
        raise ApiError(message, "max_tokens" if room > 0 else None)
    return min(room, default or room) if given is None else given


def stop_strings(request: GenerationRequest, engine: EngineInfo) -> list[str]:
    """Return the strings at which the front end stops a request. An empty one could never be matched."""
    if request.stop is None:
        return engine.stop_strings
    return [string for string in ([request.stop] if isinstance(request.stop, str) else request.stop) if string]


def sampling_params(
    request: GenerationRequest, engine: EngineInfo, num_prompt_tokens: int, default_tokens: int | None, **more: Any
) -> SamplingParams:
    """Return one prompt's settings. `default_tokens` applies if neither the request nor the config has a limit."""
    if request.best_of not in (None, request.n):
        raise ApiError("best_of is supported only if it equals n", "best_of")
    if request.stream_options and not request.stream:
        raise ApiError("stream_options needs stream to be true", "stream_options")
    if request.stream and request.prompt_logprobs is not None:
        raise ApiError("prompt_logprobs cannot be streamed; use echo with logprobs", "prompt_logprobs")
    default_tokens = engine.max_new_tokens or default_tokens
    max_new_tokens = _count_new_tokens(request.max_tokens, default_tokens, num_prompt_tokens, engine.max_length)
    if (request.min_tokens or 0) > max_new_tokens:
        raise ApiError(f"min_tokens is more than the {max_new_tokens} tokens that may be generated", "min_tokens")
    return SamplingParams(
        **{name: getattr(request, name) for name in SAME_NAMES},
        max_new_tokens=max_new_tokens,
        min_new_tokens=request.min_tokens,
        top_k=None if request.top_k is None else max(request.top_k, 0),
        seed=None if request.seed is None else request.seed % 2**64,
        stop_tokens=sorted({*request.stop_token_ids, *(() if request.ignore_eos else engine.stop_tokens)}),
        stop_strings=(),  # matching them takes a tokenizer, which would hold up the engine's loop
        logit_bias=_logit_bias(request.logit_bias),
        **more,
    )
