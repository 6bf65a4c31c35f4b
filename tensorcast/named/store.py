"""Keeps captured steps in memory and on disk. An entry that is missing, damaged or unwritable only costs a capture."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from tensorcast.cost.sheets import Pricer, Sheet
from tensorcast.cost.terms import Steps, evaluator
from tensorcast.named.sizes import StepSizes

MAX_ENTRIES, MAX_VARIANTS = 512, 16
LIBRARIES = "torch", "transformers", "sympy"


@dataclass(frozen=True)
class Capture:
    """A step's sheet, and the sizes for which the model takes the same path."""

    sheet: Sheet
    guard: Steps  # its last step says whether the sheet holds
    fixed: list[str]  # the sizes that the model made constants of
    started: bool | None  # whether recurrent states continue a text; None without any
    whole_cache: int  # the term for a cache that gives every layer the whole length
    limit: int | None  # of positions

    @functools.cached_property
    def pricer(self) -> Pricer:
        return Pricer(self.sheet)

    @functools.cached_property
    def _guard(self) -> Any:
        return evaluator(self.guard)

    def holds_for(self, step: StepSizes) -> bool:
        return self.started in (None, step.context > 0) and bool(self._guard(step.traced())[-1])


_known: dict[str, list[Capture]] = {}


def folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tensorcast")
    return Path(os.path.expanduser(os.environ.get("TENSORCAST_CACHE_DIR") or shared), "steps")


@functools.cache
def _code() -> str:
    """Stands for all the code that a capture runs, and with that for an entry's format."""
    digest = hashlib.sha256(repr(list(map(importlib.metadata.version, LIBRARIES))).encode())
    for parent, folders, files in os.walk(Path(__file__).parent.parent, followlinks=True):
        folders.sort()
        for name in sorted(name for name in files if name.endswith(".py")):
            digest.update(Path(parent, name).read_bytes())
    return digest.hexdigest()


def key_of(*facts: Any) -> str:
    return hashlib.sha256(repr((_code(), facts)).encode(errors="backslashreplace")).hexdigest()


def _seal(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode()


def _read(key: str) -> list[Capture]:
    try:
        seal, _, body = (folder() / key).read_bytes().partition(b"\n")
    except OSError:
        return []
    entries = json.loads(body) if seal == _seal(key, body) else []
    return [Capture(Sheet.from_json(sheet), *rest) for sheet, *rest in entries]


def _write(key: str, captures: list[Capture]) -> None:
    """Readers see the old file or the new one. The files written longest ago make room."""
    body = json.dumps(list(map(astuple, captures)), separators=(",", ":")).encode()
    folder().mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder(), delete=False) as file:
        file.write(_seal(key, body) + b"\n" + body)
    os.replace(file.name, folder() / key)
    for path in sorted(folder().iterdir(), key=lambda path: path.stat().st_mtime)[:-MAX_ENTRIES]:
        path.unlink()


def find(key: str | None, step: StepSizes) -> Capture | None:
    if key is None:
        return None
    if found := next((capture for capture in _known.get(key, ()) if capture.holds_for(step)), None):
        return found
    _remember(key, _read(key) or _known.get(key, []))
    return next((capture for capture in _known[key] if capture.holds_for(step)), None)


def _remember(key: str, captures: list[Capture]) -> None:
    _known[key] = captures[:MAX_VARIANTS]
    if len(_known) > MAX_ENTRIES:
        del _known[next(iter(_known))]


def keep(key: str | None, capture: Capture) -> None:
    if key is not None:
        _remember(key, [capture, *_known.get(key, ())])
        with contextlib.suppress(OSError, TypeError):  # the latter for a term that only sympy can evaluate
            _write(key, _known[key])
