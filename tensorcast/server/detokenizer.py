"""Turns tokens into text as they arrive, and cuts that text at a stop string."""

import functools
import re
from collections.abc import Callable, Collection, Sequence

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

INCOMPLETE = "\ufffd"  # what a part of a character decodes to
CONTEXT_TOKENS = 8  # of a prompt; they decide whether the first new token has a space, or completes a character
MAX_HELD_TOKENS = 64  # without a whole character at their end; more are given out as they are
CONTINUATION_BYTES = frozenset(bytes([byte]) for byte in range(0x80, 0xC0))  # of UTF-8
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}  # in byte-level BPE


class Vocabulary:
    """Decodes a tokenizer's ids. An id that it lacks, as a model's padded head has them, gives no text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.size = len(tokenizer)
        added = getattr(tokenizer, "added_tokens_decoder", None)
        flagged = [number for number, token in added.items() if token.special] if isinstance(added, dict) else []
        special_ids = sorted({*tokenizer.all_special_ids, *flagged})
        self.special_tokens = dict(zip(special_ids, tokenizer.convert_ids_to_tokens(special_ids), strict=True))
        self.decode: Callable[[list[int]], str] = self._decode_in_python
        if (
            getattr(type(tokenizer), "_decode", None) is PreTrainedTokenizerFast._decode
        ):  # then this is the same, faster
            self.decode = functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[:1]
        self._anchor_text = self.decode(self._anchor)
        self.token_bytes = functools.cache(self._find_bytes)

    def _decode_in_python(self, token_ids: list[int]) -> str:
        known = [token for token in token_ids if token < self.size]
        return self._tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _find_bytes(self, token: int) -> bytes:
        """Return the bytes of a token in the middle of a text, where it keeps its leading space."""
        text = self.decode([*self._anchor, token]).removeprefix(self._anchor_text)
        if INCOMPLETE in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            byte = BYTE_TOKEN.fullmatch(piece)
            if byte:
                return bytes.fromhex(byte[1])
            if all(character in BYTE_OF_CHARACTER for character in piece):
                return bytes(BYTE_OF_CHARACTER[character] for character in piece)
        return text.encode()

    def token_text(self, token: int) -> str:
        """Return a token as logprobs show it. A part of a character is written as OpenAI does: `bytes:\\xe2\\x80`."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Detokenizer:
    """Gives the text that each token adds. It decodes a short window, since a token's text depends on those before."""

    def __init__(self, vocabulary: Vocabulary, skipped: Collection[int], context: Sequence[int] = ()) -> None:
        self._decode = vocabulary.decode
        self._skipped = skipped
        self._window = [token for token in context[-CONTEXT_TOKENS:] if token not in skipped]
        # With byte fallback, a window that starts inside a character would spoil the bytes that follow.
        while self._window and vocabulary.token_bytes(self._window[0])[:1] in CONTINUATION_BYTES:
            del self._window[0]
        self._num_given = len(self._window)  # the window's tokens whose text has been given out
        self._given = self._decode(self._window)

    def add(self, token: int) -> str:
        """Return the new text. It is empty while a character lacks some of its bytes."""
        if token in self._skipped:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        is_incomplete = text.endswith(INCOMPLETE) or text == self._given
        if is_incomplete and len(self._window) - self._num_given < MAX_HELD_TOKENS:
            return ""
        return self._advance(text)

    def flush(self) -> str:
        """Return what is still held at the end."""
        return self._advance(self._decode(self._window)) if len(self._window) > self._num_given else ""

    def _advance(self, text: str) -> str:
        given = self._given
        while not text.startswith(given):  # its last character was incomplete
            given = given[:-1]
        del self._window[: self._num_given]
        self._num_given = len(self._window)
        self._given = self._decode(self._window)
        return text[len(given) :]


class StopStrings:
    """Passes text on until a stop string, and holds back an end that may turn out to begin one."""

    def __init__(self, strings: Sequence[str], keeps_match: bool) -> None:
        self.match: str | None = None
        self._strings = strings
        self._keeps_match = keeps_match
        self._held = ""

    def add(self, new_text: str, may_stop: bool = True) -> str:
        """Return the text that is certain to come before any stop string. Without `may_stop`, none ends here."""
        text = self._held + new_text
        matches = []
        for string in self._strings if may_stop else ():
            start = text.find(string, max(len(self._held) - len(string) + 1, 0))
            if start >= 0:
                matches.append((start, len(string), string))
        if matches:
            start, length, self.match = min(matches)
            self._held = ""
            return text[: start + length if self._keeps_match else start]
        safe = min(_start_of_partial_match(text, string) for string in self._strings)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


def _start_of_partial_match(text: str, string: str) -> int:
    """Return where the longest end of `text` starts that is a proper prefix of `string`."""
    start = text.find(string[0], max(len(text) - len(string) + 1, 0))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return len(text) if start < 0 else start
