"""Reads a file of prompts. Nothing here imports torch."""

import json
from pathlib import Path
from typing import Any

from tensorcast.errors import TensorcastError
from tensorcast.files import parse_json, read_text

Prompt = str | list[dict[str, Any]]  # a user's words, or a conversation
FORMS = 'a string, an object with "prompt" or "messages", or a list of messages with "role" and "content"'


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    return {name.lower(): field for name, field in value.items()}


def _message(value: dict[str, Any]) -> dict[str, Any]:
    """Some templates pass over a role that they do not know, as "User" would be."""
    fields = _fields(value)
    return fields | {"role": role.strip().lower() if isinstance(role := fields.get("role"), str) else ""}


def _prompt(value: Any, place: str) -> Prompt:
    if isinstance(value, dict):
        value = _fields(value).get("messages") or _fields(value).get("prompt")
    if isinstance(value, list) and value and all(isinstance(message, dict) for message in value):
        value = list(map(_message, value))
        fits = all(message["role"] and "content" in message for message in value)
    else:
        fits = isinstance(value, str)
    if not fits:
        raise TensorcastError(f"{place} must be {FORMS}")
    return check_text(value, place)


def check_text(prompt: Prompt, place: str) -> Prompt:
    """Half of a surrogate pair, as JSON's escapes and a shell's stray bytes give, is nothing a tokenizer takes."""
    try:
        json.dumps(prompt, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise TensorcastError(f"{place} is not valid Unicode") from error
    return prompt


def read_prompts(path: Path) -> list[Prompt]:
    """A JSON list, JSON lines, or one prompt on each line, by the file's suffix. Blank lines do not count."""
    text, suffix = read_text(path), path.suffix.lower()
    lines = {f"line {number} of {path}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    prompts: list[Prompt] = list(lines.values())
    if suffix in (".jsonl", ".ndjson"):
        if text.lstrip().partition("\n")[0].strip() == "[":
            raise TensorcastError(f"{path} holds one JSON list, not a prompt on each line; name it .json")
        prompts = [_prompt(parse_json(line, place), place) for place, line in lines.items()]
    elif suffix == ".json":
        if not isinstance(values := parse_json(text, str(path)), list):
            raise TensorcastError(f"{path} must hold a JSON list of prompts; name a file of JSON lines .jsonl")
        prompts = [_prompt(value, f"prompt {index} of {path}") for index, value in enumerate(values)]
    if not prompts:
        raise TensorcastError(f"{path} has no prompts")
    return prompts
