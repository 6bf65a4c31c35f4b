"""Turns a request's text, conversation and images into the engine's prompt. It runs in the front end's threads."""

import base64
import binascii
import inspect
import io
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import from_json
from transformers import PreTrainedTokenizerBase

from tensorcast.hf import chat
from tensorcast.server.errors import ApiError
from tensorcast.server.protocol import ContentPart, Conversation, ImageUrl, Message, ToolCall
from tensorcast.server.settings import MAX_IMAGES, MAX_PIXELS
from tensorcast.utils.errors import first_line
from tensorcast.utils.images import decode_image

if TYPE_CHECKING:
    from PIL.Image import Image

DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
IMAGE_FORMATS = "PNG", "JPEG", "WEBP", "GIF"  # Pillow has many more, one of which runs Ghostscript
# `chat_template_kwargs` sets a template's variables. It must not reach these, which could replace the template itself.
RESERVED_NAMES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"} - {"kwargs"}
MAX_TOKEN_LENGTH = 64  # characters; more than a text has on average for each of its tokens
MIN_TEXT_LIMIT = 2**20  # characters


class Prompt(NamedTuple):
    token_ids: list[int]
    tensors: bytes = b""  # the processor's other results, as safetensors


def _read_image(part: ContentPart, earlier: Sequence["Image"]) -> "Image":
    url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
    header = DATA_URL.match(url or "")
    if url is None or header is None:
        raise ApiError("an image must be a base64 data URL; this server fetches no URL and reads no path", "messages")
    if len(earlier) == MAX_IMAGES:
        raise ApiError(f"a request may have at most {MAX_IMAGES} images", "messages")
    try:
        data = base64.b64decode("".join(url[header.end() :].split()), validate=True)
    except (binascii.Error, ValueError):
        raise ApiError(f"image {len(earlier)} is not valid base64", "messages") from None
    pixels_left = MAX_PIXELS - sum(image.width * image.height for image in earlier)
    return decode_image(io.BytesIO(data), f"image {len(earlier)}", IMAGE_FORMATS, pixels_left)


def _text_of(part: ContentPart) -> str:
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise ApiError(f"a part of type {part.type} needs the field {part.type}", "messages")
    return text


def _template_call(call: ToolCall) -> dict[str, Any]:
    """Return a tool call as templates take it, with its arguments as an object and not as JSON text."""
    fields = call.model_dump(exclude_none=True)
    arguments = call.function.arguments
    try:
        fields["function"]["arguments"] = from_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        raise ApiError(f"the arguments of the call of {call.function.name} are not valid JSON", "messages") from None
    return fields


class PromptEncoder:
    """Holds a model's tokenizer, and its processor or the reason why it takes no images."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, processor: Any, why_no_images: str, max_length: int) -> None:
        self.tokenizer = tokenizer
        self._processor = processor
        self._why_no_images = why_no_images
        self._max_length = max_length
        template = getattr(tokenizer, "chat_template", None) or ""
        self.template_text = "\n".join(template.values()) if isinstance(template, dict) else template
        self._template_words = frozenset(re.findall(r"\w+", self.template_text))
        self.renders_tools = "tools" in self._template_words or chat.formats_chats_in_code(tokenizer)

    def _check_length(self, num_characters: int) -> None:
        """Refuse a text that is far too long before it is tokenized, which would take seconds and gigabytes."""
        if num_characters > max(MIN_TEXT_LIMIT, MAX_TOKEN_LENGTH * self._max_length):
            length = f"the maximum context length is {self._max_length} tokens"
            raise ApiError(f"{length}, but the prompt has {num_characters} characters")

    def encode_text(self, text: str, add_special_tokens: bool | None) -> list[int]:
        self._check_length(len(text))
        return self.tokenizer(text, add_special_tokens=add_special_tokens is not False).input_ids

    def encode_conversation(self, request: Conversation) -> Prompt:
        if not chat.has_chat_format(self.tokenizer):
            raise ApiError("the model has no chat template; use /v1/completions, or serve it with --chat-template")
        images: list[Image] = []
        messages = [self._template_message(message, images) for message in request.messages]
        settings = self._template_settings(request)
        self._check_length(len(json.dumps([messages, settings], ensure_ascii=False)))
        if images:
            return self._encode_with_images(messages, images, settings, request.add_special_tokens)
        return Prompt(chat.encode_chat(self.tokenizer, messages, "the messages", settings, request.add_special_tokens))

    def _template_message(self, message: Message, images: list["Image"]) -> chat.Message:
        """Return a message as templates take it, and append its images to the list."""
        if message.content is None and message.role != "assistant":
            raise ApiError(f"a message of role {message.role} needs content", "messages")
        fields = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
        if message.role == "developer" and "developer" not in self._template_words:
            fields["role"] = "system"
        if message.tool_calls:
            fields["tool_calls"] = list(map(_template_call, message.tool_calls))
        reasoning = message.reasoning or message.reasoning_content
        if reasoning:
            fields |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)  # templates differ
        if not isinstance(message.content, list):
            return fields | {"content": message.content or message.refusal or ""}
        if all(part.type != "image_url" for part in message.content):
            return fields | {"content": "\n".join(map(_text_of, message.content))}
        if self._processor is None:
            raise ApiError(f"this server takes no images, because {self._why_no_images}", "messages")
        parts = []
        for part in message.content:
            if part.type == "image_url":
                images.append(_read_image(part, images))
            parts.append({"type": "image"} if part.type == "image_url" else {"type": "text", "text": _text_of(part)})
        return fields | {"content": parts}

    def _template_settings(self, request: Conversation) -> dict[str, Any]:
        reserved = RESERVED_NAMES.intersection(request.chat_template_kwargs)
        if reserved:
            raise ApiError(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        if request.continue_final_message and request.add_generation_prompt:
            raise ApiError("continue_final_message cannot go with add_generation_prompt", "continue_final_message")
        settings: dict[str, Any] = {"add_generation_prompt": request.add_generation_prompt is not False}
        if request.continue_final_message:
            settings = {"add_generation_prompt": False, "continue_final_message": True}
        if request.tools:
            settings["tools"] = [tool.model_dump(exclude_none=True) for tool in request.tools]
        return settings | self._reasoning_settings(request.reasoning_effort) | request.chat_template_kwargs

    def _reasoning_settings(self, effort: str | None) -> dict[str, Any]:
        if effort is None:
            return {}
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        known = {name: value for name, value in variables.items() if name in self._template_words}
        if not known:
            raise ApiError("the model's chat template has no setting for reasoning_effort", "reasoning_effort")
        return known

    def _encode_with_images(
        self, messages: list[chat.Message], images: list["Image"], settings: dict[str, Any], add_special: bool | None
    ) -> Prompt:
        """Render the text ourselves, so that the processor sees only decoded images and has nothing to fetch."""
        import safetensors.torch
        import torch

        template = getattr(self._processor, "chat_template", None)
        text = chat.apply_template(
            self.tokenizer, messages, "the messages", True, {"chat_template": template} | settings
        )
        if add_special is None:
            add_special = not chat.starts_with_bos(self.tokenizer, text)
        try:
            inputs = self._processor(text=[text], images=[images], add_special_tokens=add_special, return_tensors="pt")
            tensors = {name: torch.as_tensor(value).clone().contiguous() for name, value in inputs.items()}
        except Exception as error:  # processors raise errors of many classes
            raise ApiError(f"the model's processor refuses the messages: {first_line(error)}", "messages") from error
        token_ids = tensors.pop("input_ids")[0].tolist()
        return Prompt(token_ids, safetensors.torch.save(tensors))
