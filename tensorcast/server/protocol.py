"""The bodies of requests: OpenAI's fields, and vLLM's extensions. A null means the default."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from tensorcast.config.engine_defaults import MAX_LENGTH
from tensorcast.config.sampling import MAX_LOGPROBS
from tensorcast.server import settings
from tensorcast.server.errors import ApiError

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # or a long list would make an error for each wrong item
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Field(max_length=settings.MAX_STOP_LENGTH)]
Schema = dict[str, Any]
MAX_FIELDS = 256  # in one object, whether or not they are known


class Fields(BaseModel):
    """Unknown fields are ignored, since clients send those of other servers. Known ones are honoured or refused."""

    model_config = ConfigDict(strict=True, extra="ignore")
    # The fields that we cannot honour, each with its values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_support(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"an object may have at most {MAX_FIELDS} fields")
        given = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.UNSUPPORTED.items():
            if name in given and given[name] not in harmless:
                raise ApiError(f"{name} is not supported by this server; leave it out", name)
        return given


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    UNSUPPORTED = {"include_obfuscation": (False,)}


class NamedSchema(Fields):
    json_schema: Schema = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Fields):
    json_schema: Schema | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    UNSUPPORTED = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }


class ModelRequest(Fields):
    model: str | None = None


class GenerationRequest(ModelRequest):
    """What chat completions and completions have in common."""

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    n: int = Field(1, ge=1, le=settings.MAX_CHOICES)
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    stop: StopString | Annotated[Items[StopString], Field(max_length=settings.MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Items[TokenId] = Field([], max_length=settings.MAX_STOP_TOKENS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=1)
    prompt_logprobs: NumLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str = Field("", max_length=settings.MAX_SALT_LENGTH)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    UNSUPPORTED = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "guided_decoding_backend": ("auto", "guidance"),
        "guided_whitespace_pattern": (),
        "kv_transfer_params": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "priority": (0,),
        "prompt_embeds": (),
        "repetition_detection": ({},),
        "spaces_between_special_tokens": (False,),
        "structural_tag": (),
        "truncation_side": ("left",),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
    }


class CompletionRequest(GenerationRequest):
    prompt: str | Items[TokenId] | Items[str] | Items[Items[TokenId]]
    echo: bool = False
    logprobs: NumLogprobs | None = None
    UNSUPPORTED = GenerationRequest.UNSUPPORTED | {"suffix": ("",), "max_completion_tokens": ()}


class ImageUrl(Fields):
    url: str
    UNSUPPORTED = {"detail": ("auto", "high")}


class ContentPart(Fields):
    type: Literal["text", "image_url", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class FunctionCall(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ContentPart] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    UNSUPPORTED = {"function_call": (), "audio": ()}


class Function(Fields):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class Conversation(Fields):
    """The fields that the chat template reads."""

    messages: Items[Message] = Field(min_length=1, max_length=settings.MAX_MESSAGES)
    tools: Items[Tool] = Field([], max_length=settings.MAX_TOOLS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    UNSUPPORTED = {"chat_template": (), "documents": ([],), "media_io_kwargs": ({},), "mm_processor_kwargs": ({},)}


class ChatRequest(GenerationRequest, Conversation):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    UNSUPPORTED = {
        **GenerationRequest.UNSUPPORTED,
        **Conversation.UNSUPPORTED,
        "audio": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "prediction": (),
        "prompt_cache_options": ({}, {"mode": "implicit"}),
        "prompt_cache_retention": ("in-memory", "in_memory"),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "thinking_token_budget": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }


class TokenizeRequest(ModelRequest, Conversation):
    prompt: str | None = None
    messages: Items[Message] = Field([], max_length=settings.MAX_MESSAGES)
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Items[TokenId] = Field(max_length=MAX_LENGTH)


Request = TypeVar("Request", bound=ModelRequest)


def parse(kind: type[Request], body: bytes) -> Request:
    """Return a request, or raise an error that names the field at fault."""
    try:
        fields = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("the body must be a JSON object")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        # A location also names the members of unions, such as "list[int]" or "str".
        path = [str(part) for part in problem["loc"] if isinstance(part, int) or _is_field_name(part)]
        raise ApiError(f"{'.'.join(path) or 'the body'}: {problem['msg']}", path[0] if path else None) from None


def _is_field_name(part: str) -> bool:
    return part.isidentifier() and part.islower() and part != "str"
