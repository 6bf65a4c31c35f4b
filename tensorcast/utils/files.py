"""Reads and writes the small input and output files of users, with errors that name the file."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.staging import replace_file

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32
DESCRIPTOR_FOLDERS = "/dev/fd/", "/proc/"
PathLike = str | os.PathLike[str]


def _too_deep(value: object, max_depth: int) -> bool:
    """Tell whether JSON is nested so deeply that later recursive code, such as a deep copy, could overflow."""
    containers = [value] if isinstance(value, (dict, list)) else []
    for _ in range(max_depth):
        children: list[object] = []
        for container in containers:
            children.extend(container.values() if isinstance(container, dict) else container)
        containers = [child for child in children if isinstance(child, (dict, list))]
    return bool(containers)


def _read(path: Path, what: str, max_bytes: int) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise TensorcastError(f"cannot read the {what} {path}: {error.strerror}") from error
    if len(data) > max_bytes:
        raise TensorcastError(f"the {what} {path} is larger than {max_bytes // 2**20} MiB")
    return data


def parse_json(text: str | bytes, place: str, max_depth: int = MAX_DEPTH) -> Any:
    """Parse JSON. An error names `place`, and the line and column."""
    too_deep = TensorcastError(f"{place} is nested more than {max_depth} levels deep")
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise too_deep from error
    except json.JSONDecodeError as error:
        where = f"column {error.colno}"
        if "\n" in error.doc:
            where = f"line {error.lineno}, {where}"
        problem = f"{error.msg.removesuffix(' at')} at {where}" if error.doc.strip() else "it is empty"
        raise TensorcastError(f"{place} is not valid JSON: {problem}") from error
    except ValueError as error:  # a bad encoding, or a number of thousands of digits
        raise TensorcastError(f"{place} is not valid JSON: {error}") from error
    if _too_deep(value, max_depth):
        raise too_deep
    return value


def read_json(path: Path, what: str, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    """Read a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    value = parse_json(_read(path, what, max_bytes), f"the {what} {path}")
    if not isinstance(value, dict):
        raise TensorcastError(f"the {what} {path} must hold a JSON object")
    return value


def read_text(path: Path, what: str = "text", max_bytes: int = MAX_BYTES) -> str:
    """Read text in the encodings that `read_json` reads. Line ends become newlines."""
    data = _read(path, what, max_bytes)
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        problem = f"is not {error.encoding.upper()} (byte {error.start})"
        raise TensorcastError(f"{path} {problem}; save it as UTF-8") from error


def same_folder(one: PathLike, other: PathLike) -> bool:
    """Tell whether two paths lead to one existing folder."""
    one, other = os.path.expanduser(one), os.path.expanduser(other)
    return os.path.isdir(one) and os.path.isdir(other) and os.path.samefile(one, other)


def _same_file(one: PathLike, other: PathLike) -> bool:
    """Tell whether two paths lead to one regular file, or will once it is created."""
    one, other = os.path.expanduser(one), os.path.expanduser(other)
    if os.path.exists(one) and os.path.exists(other):
        return os.path.isfile(one) and os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _in_hub_cache(path: Path) -> bool:
    """Tell whether a path leads into a cached Hub repository, whose files must stay as they were downloaded."""
    real = Path(os.path.realpath(path))
    return any(place.name.startswith("models--") and (place / "snapshots").is_dir() for place in (real, *real.parents))


def check_writable(*paths: PathLike | None, folder: bool = False, inputs: Iterable[PathLike] = ()) -> None:
    """Raise an error if an output cannot be written, or would replace one of `inputs` or another output.

    Call it before the slow work whose results go there.
    """
    outputs = [path for path in paths if path]
    inputs = list(inputs)
    for index, given in enumerate(outputs):
        path = Path(os.path.expanduser(given)).absolute()
        nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
        needs_folder = folder or nearest != path
        if nearest.is_dir() != needs_folder:
            problem = "is not a folder" if needs_folder else "is a folder"
            raise TensorcastError(f"cannot write {given}: {nearest} {problem}")
        if not os.access(nearest, os.W_OK):
            raise TensorcastError(f"cannot write {given}: {nearest} is read-only")
        if _in_hub_cache(path):
            raise TensorcastError(f"cannot write {given}: it is in the Hugging Face cache, which holds the originals")
        for source in inputs:
            if _same_file(given, source):
                raise TensorcastError(f"cannot write {given}: it would replace the input {source}; name another file")
        if any(_same_file(given, earlier) for earlier in outputs[:index]):
            raise TensorcastError(f"cannot write two outputs to {given}; name a file for each")


def _standard_descriptor(path: Path) -> int | None:
    """Return 1 or 2 if `path` is this process's standard output or error, which the shell may have sent to a file."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _write(path: Path, data: bytes) -> None:
    descriptor = _standard_descriptor(path)
    if descriptor is not None:
        sys.stdout.flush()
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(data)
    elif path.exists() and (not path.is_file() or str(path).startswith(DESCRIPTOR_FOLDERS)):
        with path.open("ab") as stream:  # a pipe, a device or an open file, which cannot be replaced
            stream.write(data)
    else:
        check_writable(path)
        replace_file(path, data)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8. A file is replaced atomically, and keeps its permissions."""
    try:
        _write(Path(os.path.expanduser(path)), text.encode(errors="backslashreplace"))
    except OSError as error:
        raise TensorcastError(f"cannot write {path}: {error.strerror}") from error
