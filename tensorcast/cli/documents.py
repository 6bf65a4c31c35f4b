"""Reads a text to calibrate or evaluate on: a plain file, or JSON lines of chats or texts. It imports no torch."""

import re
from pathlib import Path

from tensorcast.cli.prompts import Prompt, check_text, fields_of, numbered_lines, read_message
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.files import parse_json, read_text

MAX_BYTES = 256 * 2**20
JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
JSON_LINE = re.compile(r'\s*\{.*"(messages|conversations?|text|prompt)"\s*:', re.IGNORECASE)  # for a pipe
FORMS = 'an object with "messages", "conversations", "text", or "prompt" and "completion", or a list of messages'
CHAT_FIELDS = "messages", "conversations", "conversation"
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def _from_sharegpt(message: object) -> object:
    fields = fields_of(message)
    if "role" in fields or not isinstance(fields.get("from"), str):
        return message
    speaker = str(fields["from"]).lower()
    return {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": fields.get("value")}


def _document(value: object, place: str) -> Prompt:
    if isinstance(value, dict):
        fields = fields_of(value)
        chat = next((fields[name] for name in CHAT_FIELDS if fields.get(name)), None)
        prompt, completion = fields.get("prompt"), fields.get("completion") or fields.get("response")
        if isinstance(prompt, str) and isinstance(completion, str):
            prompt = f"{prompt}\n{completion}"
        elif isinstance(prompt, list) and isinstance(completion, list):
            prompt = prompt + completion
        value = chat or fields.get("text", prompt)
    if isinstance(value, str):
        return check_text(value, place)
    if not isinstance(value, list) or not value:
        raise TensorcastError(f"{place} must be {FORMS}")
    return check_text([read_message(_from_sharegpt(message), place, FORMS) for message in value], place)


def _json_values(text: str, path: Path) -> dict[str, object]:
    """Return the values of JSON lines, or the items of one JSON list, by their place in the file."""
    lines = numbered_lines(text, path)
    first = next(iter(lines.values())).strip()
    if first not in ("[", "{") and (len(lines) > 1 or first.startswith("{")) and not first.endswith(","):
        return {place: parse_json(line, place) for place, line in lines.items()}
    values = parse_json(text, str(path))
    if not isinstance(values, list) or all(fields_of(value).keys() & {"role", "from"} for value in values):
        values = [values]  # the whole file is one document
    return {f"item {index} of {path}": value for index, value in enumerate(values)}


def read_documents(path: Path, what: str) -> list[Prompt]:
    """Return a file's texts and conversations. A plain file is one text."""
    text = read_text(path, what, MAX_BYTES)
    if not text.strip():
        return [text]
    if path.suffix.lower() not in JSON_SUFFIXES and not JSON_LINE.match(text):
        return [text]
    return [_document(value, place) for place, value in _json_values(text, path).items()]
