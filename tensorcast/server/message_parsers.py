"""Divides an answer's text into content, reasoning and tool calls, as it arrives."""

import json
import re
from typing import Any, NamedTuple, Protocol

CONTENT = "content"
REASONING = "reasoning"
CALL = "call"  # starts a tool call; its text is the function's name
ARGUMENTS = "arguments"  # continues the last one
# What the fields of response templates are to a client. The text of any other field is content.
KIND_OF_FIELD = {"reasoning_content": REASONING, "reasoning": REASONING, "thinking": REASONING, "tool_calls": CALL}
CALL_HEADER = re.compile(r'\{"name": "([^"]+)", "arguments": ')


class Piece(NamedTuple):
    kind: str
    text: str


class MessageParser(Protocol):
    def feed(self, text: str, is_last: bool) -> list[Piece]:
        """Return the pieces that this text makes certain."""


class PlainText:
    """Takes all the text as content."""

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        return [Piece(CONTENT, text)]


class NamedCall:
    """Takes all the text as the arguments of one function."""

    def __init__(self, name: str) -> None:
        self._start = [Piece(CALL, name)]

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        start, self._start = self._start, []
        return [*start, Piece(ARGUMENTS, text)]


class CallLines:
    """Reads what the grammar of required calls allows: `{"name": "f", "arguments": {...}}` on each line."""

    def __init__(self) -> None:
        self._held = ""
        self._is_in_arguments = False

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        pieces = []
        for index, line in enumerate(text.split("\n")):
            if index:
                self._held, self._is_in_arguments = "", False
            self._held += line
            header = None if self._is_in_arguments else CALL_HEADER.match(self._held)
            if header:
                pieces.append(Piece(CALL, header[1]))
                self._held, self._is_in_arguments = self._held[header.end() :], True
            if self._is_in_arguments:
                arguments = self._held.removesuffix("}")  # the last brace of a line closes the call itself
                pieces.append(Piece(ARGUMENTS, arguments))
                self._held = self._held[len(arguments) :]
        return pieces


def _call_pieces(value: Any) -> list[Piece]:
    """Return the pieces of a call that transformers has parsed, or of a list of them."""
    if isinstance(value, list):
        return [piece for call in value for piece in _call_pieces(call)]
    function = value.get("function", value)
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    if not isinstance(name, str):
        raise TypeError("a function's name must be a string")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return [Piece(CALL, name), Piece(ARGUMENTS, text)]


class TemplateParser:
    """Follows the events of transformers' response parser. From a malformed tool call on, all is content.

    Whitespace around reasoning and tool calls is dropped. That around the whole answer is dropped too, as transformers
    does, unless `keeps_edges` is set.
    """

    def __init__(self, parser: Any, keeps_edges: bool) -> None:
        self._parser = parser
        self._keeps_edges = keeps_edges
        self._unparsed = ""  # the text after the last that is in a piece
        self._space = ""  # held back until more text follows in the same region
        self._is_at_start = not keeps_edges
        self._kinds_with_text: set[str] = set()

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        if self._parser is None:
            return [Piece(CONTENT, text)]
        self._unparsed += text
        pieces: list[Piece] = []
        try:
            for event in self._parser.feed(text):
                pieces += self._follow(event)
            for event in self._parser.finalize()[1] if is_last else ():
                pieces += self._follow(event)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            self._parser = None
            return [*pieces, Piece(CONTENT, self._space + self._unparsed)]
        if is_last and self._keeps_edges:
            pieces.append(Piece(CONTENT, self._space))
        return pieces

    def _follow(self, event: dict[str, Any]) -> list[Piece]:
        kind = KIND_OF_FIELD.get(event["field"], CONTENT)
        if event["type"] == "region_chunk" and kind != CALL:
            self._unparsed = self._unparsed.partition(event["text"])[2]
            return self._trimmed(kind, event["text"])
        if kind == CONTENT:
            return []
        if event["type"] == "region_open" and kind == REASONING:
            self._space, self._is_at_start = "", True
        if event["type"] != "region_close":
            return []
        pieces = _call_pieces(event["value"]) if kind == CALL else []
        self._unparsed = ""
        self._space, self._is_at_start = "", CONTENT not in self._kinds_with_text
        return pieces

    def _trimmed(self, kind: str, text: str) -> list[Piece]:
        text = text.lstrip() if self._is_at_start else self._space + text
        ready = text.rstrip()
        self._space = text[len(ready) :]
        if ready:
            self._is_at_start = False
            self._kinds_with_text.add(kind)
        return [Piece(kind, ready)]
