"""Turns a conversation into token ids, through the model's chat template."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from tensorcast.utils.errors import TensorcastError, first_line

Message = dict[str, Any]  # has at least "role" and "content"
NEXT_TURN: Mapping[str, Any] = {"add_generation_prompt": True}


def _as_parts(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def apply_template(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], label: str, in_parts: bool, settings: Mapping[str, Any]
) -> str:
    """Render a conversation. With `in_parts`, each content is a list of parts, as multimodal templates need."""
    if in_parts:
        messages = [message | {"content": _as_parts(message["content"])} for message in messages]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **settings)
    except Exception as error:  # a template is a program, and raises errors of many classes
        raise TensorcastError(f"the chat template refuses {label}: {first_line(error)}") from error
    if in_parts and any(repr(message["content"]) in text for message in messages):
        raise TensorcastError("the chat template takes no parts")  # it has printed the list as Python does
    return text


def _render(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], label: str, in_parts: bool, settings: Mapping[str, Any]
) -> str:
    """Apply the chat template, and raise an error if it drops the messages of any role but the assistant."""
    text = apply_template(tokenizer, messages, label, in_parts, settings)
    roles = dict.fromkeys(message["role"] for message in messages if message["content"])
    roles.pop("assistant", None)
    for role in roles:
        changed = [
            message | {"content": f"{message['content']}."} if message["role"] == role else message
            for message in messages
        ]
        if apply_template(tokenizer, changed, label, in_parts, settings) == text:
            raise TensorcastError(f"the chat template leaves out what {role!r} says in {label}")
    return text


def formats_chats_in_code(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Tell whether a tokenizer has its chat format in code and not in a template, as mistral-common's has."""
    return type(tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template


def has_chat_format(tokenizer: PreTrainedTokenizerBase) -> bool:
    return formats_chats_in_code(tokenizer) or bool(tokenizer.chat_template)


def starts_with_bos(tokenizer: PreTrainedTokenizerBase, text: str) -> bool:
    return tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)


def encode_chat(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    label: str,
    settings: Mapping[str, Any] = NEXT_TURN,
    add_special_tokens: bool | None = None,
) -> list[int]:
    """Return the token ids of a conversation of texts. `label` names it in errors, and the template gets `settings`."""
    if formats_chats_in_code(tokenizer):  # such a tokenizer does not read its control tokens back from text
        try:
            return tokenizer.apply_chat_template(messages, return_dict=True, **settings)["input_ids"]
        except Exception as error:  # the tokenizer's library has error classes of its own
            raise TensorcastError(f"the tokenizer's chat format refuses {label}: {first_line(error)}") from error
    from_processor = getattr(tokenizer, "_tensorcast_processor_template", False)
    try:
        text = _render(tokenizer, messages, label, False, settings)
    except TensorcastError as first_error:
        try:
            text = _render(tokenizer, messages, label, True, settings)
        except TensorcastError:
            raise first_error from None
        from_processor = True
    if add_special_tokens is None:
        # A tokenizer adds no special tokens to a chat. A processor does, unless the template has added the BOS token.
        add_special_tokens = from_processor and not starts_with_bos(tokenizer, text)
    return tokenizer(text, add_special_tokens=add_special_tokens).input_ids
