"""Turns a prompt into token ids, through the model's chat template if it has one."""

from transformers import PreTrainedTokenizerBase

from tensorcast.cli.prompts import Message, Prompt
from tensorcast.hf.chat import encode_chat, has_chat_format
from tensorcast.utils.errors import TensorcastError


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, index: int, chat: bool) -> list[int]:
    """Return the token ids of a prompt. `index` names it in errors, and `chat` is false under `--raw`."""
    if chat and has_chat_format(tokenizer):
        messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return encode_chat(tokenizer, messages, f"prompt {index}")
    if isinstance(prompt, str):
        return tokenizer(prompt).input_ids
    cause = "the model has no chat template" if chat else "--raw takes plain text"
    raise TensorcastError(f"prompt {index} is a conversation, but {cause}")
