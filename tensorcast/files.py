"""Reads and writes the small files that users bring and ask for."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from tensorcast.errors import TensorcastError

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [y for x in level if isinstance(x, dict | list) for y in (x.values() if isinstance(x, dict) else x)]
    return any(isinstance(x, dict | list) for x in level)


def _read(path: Path, what: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TensorcastError(f"cannot read the {what} {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise TensorcastError(f"the {what} {path} is larger than {MAX_BYTES // 2**20} MiB")
    return data


def parse_json(text: str | bytes, place: str) -> Any:
    too_deep = TensorcastError(f"{place} is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise too_deep from error
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, " * ("\n" in error.doc) + f"column {error.colno}"
        problem = f"{error.msg.removesuffix(' at')} at {where}" if error.doc.strip() else "it is empty"
        raise TensorcastError(f"{place} is not valid JSON: {problem}") from error
    except ValueError as error:  # its encoding, or a number of thousands of digits
        raise TensorcastError(f"{place} is not valid JSON: {error}") from error
    if _too_deep(value):
        raise too_deep
    return value


def read_json(path: Path, what: str) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    value = parse_json(_read(path, what), f"the {what} {path}")
    if not isinstance(value, dict):
        raise TensorcastError(f"the {what} {path} must hold a JSON object")
    return value


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte order mark. Line ends become newlines."""
    data = _read(path, "text")
    try:
        text = data.decode(next((name for mark, name in MARKS.items() if data.startswith(mark)), "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise TensorcastError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def same_folder(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    one, other = os.path.expanduser(one), os.path.expanduser(other)
    return os.path.isdir(one) and os.path.isdir(other) and os.path.samefile(one, other)


def check_writable(*paths: str | None, folder: bool = False) -> None:
    """Before the slow work whose result goes there."""
    for given in filter(None, paths):
        path = Path(os.path.expanduser(given)).absolute()
        nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
        if nearest.is_dir() != (folder or nearest != path):
            raise TensorcastError(f"cannot write {given}: {nearest} is {'' if nearest.is_dir() else 'not '}a folder")
        if not os.access(nearest, os.W_OK):
            raise TensorcastError(f"cannot write {given}: {nearest} is read-only")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    target = Path(os.path.expanduser(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
    except OSError as error:
        raise TensorcastError(f"cannot write {path}: {error.strerror}") from error
