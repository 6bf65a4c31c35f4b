"""Turns texts and conversations into windows of token ids, and recognizes a checkpoint's calibration text."""

import json
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tensorcast.hf.chat import Message, encode_chat, has_chat_format
from tensorcast.utils.text_fingerprint import TextFingerprint, digest_of

MAX_CHARACTERS_PER_TOKEN = 64  # so that a long text is not tokenized far past the part that is used
MIN_WINDOWS = 8  # a short text gets shorter windows, so that one of them is a small part to hold out
HELD_OUT_EVERY = 16
MAX_HELD_OUT_TOKENS = 8192
MAX_SHARED = 0.2  # of an evaluation text with the calibration text; licences and chat templates stay below this

Document = str | list[Message]


def _encode(tokenizer: PreTrainedTokenizerBase, document: Document, number: int, max_tokens: int) -> list[int]:
    if isinstance(document, list) and has_chat_format(tokenizer):
        return encode_chat(tokenizer, document, f"conversation {number}", {"add_generation_prompt": False})
    if isinstance(document, list):
        document = "".join(f"{message['content']}\n\n" for message in document)
    return tokenizer(document[: MAX_CHARACTERS_PER_TOKEN * max_tokens]).input_ids


def encode_documents(tokenizer: PreTrainedTokenizerBase, documents: Sequence[Document], max_tokens: int) -> Tensor:
    """Return the first `max_tokens` token ids of the documents, one after another."""
    if not has_chat_format(tokenizer) and any(isinstance(document, list) for document in documents):
        warnings.warn("the model has no chat template, so each conversation is read as plain text", stacklevel=2)
    ids: list[int] = []
    for number, document in enumerate(documents, 1):
        if len(ids) >= max_tokens:
            break
        ids += _encode(tokenizer, document, number, max_tokens)
    return torch.tensor(ids[:max_tokens], dtype=torch.long)


def equal_windows(ids: Tensor, length: int, tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """Cut token ids into rows. Where the text starts with the BOS token, each row does, as the model expects that."""
    length = min(length, len(ids) // MIN_WINDOWS)
    windows = ids[: len(ids) // length * length].view(-1, length).clone()
    if int(ids[0]) == tokenizer.bos_token_id:
        windows[:, 0] = ids[0]
    return windows


def hold_out_windows(windows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows to calibrate on, and some evenly spread others to measure the quality on."""
    count = max(min(len(windows) // HELD_OUT_EVERY, MAX_HELD_OUT_TOKENS // windows.shape[1]), 1)
    is_held_out = torch.zeros(len(windows), dtype=torch.bool)
    is_held_out[[(index + 1) * len(windows) // count - 1 for index in range(count)]] = True
    return windows[~is_held_out], windows[is_held_out]


def digest_of_documents(documents: Sequence[Document]) -> str:
    texts = (x if isinstance(x, str) else json.dumps([message["content"] for message in x]) for x in documents)
    return digest_of("".join(texts))


def warn_of_calibration_text(fingerprint: TextFingerprint | None, documents: Sequence[Document], ids: Tensor) -> None:
    """Warn if a model is about to be scored on the text that it was calibrated on, or on much of it."""
    if fingerprint is None:
        return
    share = fingerprint.share_in([ids.tolist()])
    is_same = fingerprint.digest == digest_of_documents(documents)
    if is_same or share > MAX_SHARED:
        part = "this" if is_same else f"about {share:.0%} of this text"
        warnings.warn(
            f"{part} is the model's calibration text, so its quality looks better than it is; score a separate text",
            stacklevel=2,
        )
