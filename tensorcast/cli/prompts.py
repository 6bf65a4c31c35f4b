"""Reads a file of prompts. Nothing here imports torch."""

import json
import re
import warnings
from pathlib import Path

from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.files import parse_json, read_text

Message = dict[str, object]  # has at least "role" and "content"
Prompt = str | list[Message]  # a user's text, or a conversation
FORMS = 'a string, an object with "prompt" or "messages", or a list of messages with "role" and "content"'
MAX_NAMED_FIELDS = 8  # in the warning about fields that are not read
# How a file of JSON lines and a JSON list begin. They tell the format of a pipe, which has no suffix.
JSON_LINE = re.compile(r'\s*\{.*"(prompt|messages)"\s*:', re.IGNORECASE)
JSON_LIST = re.compile(r'\s*\[\s*[\[{"]')


def fields_of(value: object) -> dict[str, object]:
    """Return a JSON object's fields by their lower-case names. Any other value has none."""
    return {name.lower(): field for name, field in value.items()} if isinstance(value, dict) else {}


def _content_text(content: object, place: str) -> str:
    """Join a message's content into one string, because some templates would print a list as Python does."""
    if content is None:
        return ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        text = fields_of(part).get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise TensorcastError(f'{place} has "content" that is neither a string nor a list of parts with "text"')
        texts.append(text)
    return "\n".join(texts)


def read_message(value: object, place: str, forms: str = FORMS) -> Message:
    """Check a message, and put its role in lower case, because some templates skip a role like "User"."""
    fields = fields_of(value)
    role = fields.get("role")
    content = fields.get("content")
    if not isinstance(role, str) or not role.strip() or (content is None and not fields.get("tool_calls")):
        raise TensorcastError(f"{place} must be {forms}")
    return fields | {"role": role.strip().lower(), "content": _content_text(content, place)}


def _warn_of_unread(first_places: dict[str, str]) -> None:
    named = [f"{name!r} (first in {place})" for name, place in first_places.items()]
    if len(named) > MAX_NAMED_FIELDS:
        named = [*named[:MAX_NAMED_FIELDS], "and more"]
    warnings.warn(f"these fields are not read: {', '.join(named)}", stacklevel=2)


def _read_values(values: dict[str, object]) -> list[Prompt]:
    """Turn JSON values into prompts. Each key says where its value is, for errors."""
    prompts: list[Prompt] = []
    unread: dict[str, str] = {}
    for place, value in values.items():
        if isinstance(value, dict):
            fields = fields_of(value)
            value = fields.pop("messages", None) or fields.pop("prompt", None)
            for name in fields:
                unread.setdefault(name, place)
        if isinstance(value, list) and value:
            prompts.append(check_text([read_message(message, place) for message in value], place))
        elif isinstance(value, str):
            prompts.append(check_text(value, place))
        else:
            raise TensorcastError(f"{place} must be {FORMS}")
    if unread:
        _warn_of_unread(unread)
    return prompts


def check_text(prompt: Prompt, place: str) -> Prompt:
    """Return the prompt if it is valid Unicode. JSON escapes and a shell's stray bytes can give unpaired surrogates."""
    try:
        json.dumps(prompt, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise TensorcastError(f"{place} is not valid Unicode") from error
    return prompt


def numbered_lines(text: str, path: Path) -> dict[str, str]:
    """Return the lines that are not blank, by their place in the file."""
    return {f"line {number} of {path}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}


def _read_json_lines(text: str, path: Path) -> list[Prompt]:
    if text.lstrip().partition("\n")[0].strip() == "[":
        raise TensorcastError(f"{path} holds one JSON list, not a prompt on each line; name it .json")
    return _read_values({place: parse_json(line, place) for place, line in numbered_lines(text, path).items()})


def _read_json_list(text: str, path: Path) -> list[Prompt]:
    values = parse_json(text, str(path))
    if not isinstance(values, list):
        raise TensorcastError(f"{path} must hold a JSON list of prompts; name a file of JSON lines .jsonl")
    if values and all({"role", "content"} <= fields_of(value).keys() for value in values):
        values = [values]  # the whole file is one conversation
    return _read_values({f"prompt {index} of {path}": value for index, value in enumerate(values)})


def _read_plain_lines(text: str, path: Path) -> list[Prompt]:
    if path.suffix.lower() in (".csv", ".tsv") or JSON_LIST.match(text):
        warnings.warn(f"each line of {path} is taken as a prompt, word for word; for fields, use .jsonl", stacklevel=2)
    return list(numbered_lines(text, path).values())


def read_prompts(path: Path) -> list[Prompt]:
    """Read a JSON list, JSON lines, or one prompt on each line that is not blank."""
    text = read_text(path)
    suffix = path.suffix.lower()
    if suffix == ".json":
        prompts = _read_json_list(text, path)
    elif suffix in (".jsonl", ".ndjson") or JSON_LINE.match(text):
        prompts = _read_json_lines(text, path)
    else:
        prompts = _read_plain_lines(text, path)
    if not prompts:
        raise TensorcastError(f"{path} has no prompts")
    return prompts
