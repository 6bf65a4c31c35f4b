"""A folder or Hub repository of safetensors files. A file is open only while one weight is read from it."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from tensorcast.errors import TensorcastError, first_line
from tensorcast.files import read_json
from tensorcast.hub import find_file
from tensorcast.models.sources import INDEX, WEIGHTS
from tensorcast.models.tokenizer import TOKENIZER_FILES as TOKENIZER_FILES
from tensorcast.models.tokenizer import has_tokenizer as has_tokenizer

EXTRA = "tensorcast.extra"  # safetensors too, under a name that other readers pass over


class Entry(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it: "BF16", "F8_E4M3", "I32"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise TensorcastError(f"{path} is truncated, damaged or unreadable: {first_line(error)}") from error


def _files(model: str) -> tuple[Path, list[Path]]:
    """The file that stands for the checkpoint in messages, and those that hold its tensors."""
    if single := find_file(model, WEIGHTS):
        return single, [single]
    if index := find_file(model, INDEX):
        listed = read_json(index, "index").get("weight_map")
        if not isinstance(listed, dict) or not all(isinstance(n, str) and n == Path(n).name for n in listed.values()):
            raise TensorcastError(f"{index} needs a weight_map from tensors to files in its own folder")
        shards = {name: find_file(model, name) for name in dict.fromkeys(listed.values())}
        if missing := [name for name, path in shards.items() if path is None]:
            raise TensorcastError(f"{index} lists {missing[0]}, which is missing")
        return index, list(filter(None, shards.values()))
    found = (
        sorted(p for p in Path(model).iterdir() if p.suffix.lower() == ".safetensors") if os.path.isdir(model) else []
    )
    if not found:
        raise TensorcastError(f"{model} has no {WEIGHTS} or {INDEX}; pickled weights are never read")
    return found[0], found


class Tensors:
    """`entries` is keyed by the model's names for the tensors, which start as the checkpoint's own."""

    def __init__(self, model: str) -> None:
        self.label, paths = _files(model)
        self.entries: dict[str, Entry] = {}
        self._open: Callable[[Path], Any] = _opened
        for path in filter(None, (*paths, find_file(model, EXTRA))):
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118
                    part = file.get_slice(key)
                    self.entries[key] = Entry(path, key, tuple(part.get_shape()), part.get_dtype())

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise TensorcastError(f"{self.label} lacks the tensor {name}")
        return self.entries[name]

    def problem(self, name: str, cause: str) -> TensorcastError:
        return TensorcastError(f"{self.entry(name).key} in {self.entry(name).path} {cause}")

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """For a stack's many tensors. Opening a file parses its header, and keeping it open keeps its pages mapped."""
        with contextlib.ExitStack() as files:
            self._open = functools.cache(lambda path: contextlib.nullcontext(files.enter_context(_opened(path))))
            files.callback(setattr, self, "_open", _opened)
            yield

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None, device: Any = "cpu") -> Tensor:
        """A tensor in memory of its own. Axes of size 1 may be missing from the stored shape."""
        entry = self.entry(name)
        if [size for size in entry.shape if size != 1] != [size for size in shape if size != 1]:
            raise self.problem(name, f"has shape {list(entry.shape)}, where the config implies {list(shape)}")
        with self._open(entry.path) as file:
            values = file.get_tensor(entry.key).reshape(shape).to(device, dtype, copy=True)
        narrowed = dtype == torch.float16 and entry.dtype != "F16" and values.numel()
        if narrowed and torch.stack(values.aminmax()).isinf().any():
            raise self.problem(name, "holds values beyond float16's range; load it as bfloat16")
        return values
