"""Keeps each finished step of a calibration, so that the same call can resume after an interrupt."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.utils.staging import replace_file
from tensorcast.utils.version import __version__
from tensorcast.weights.quantized import QuantizedWeight

Step = dict[str, Tensor]

logger = logging.getLogger(__name__)
_unfinished = WeakIdKeyDictionary()  # by model: the key and the steps of its last calibration, until that ends


def _checksum(tensor: Tensor) -> bytes:
    """Sum a tensor's bytes in runs, which is many times faster than hashing them, and misses few changes."""
    data = tensor.detach().contiguous().flatten().view(torch.uint8)
    words = data if len(data) % 8 or data.storage_offset() % 8 else data.view(torch.int64)
    if len(words) <= 2**16:
        return words.cpu().numpy().tobytes()
    whole = len(words) // 1024 * 1024
    runs = words[:whole].view(-1, 1024)
    return torch.cat([runs.sum(0), runs.sum(1), words[whole:].long()]).cpu().numpy().tobytes()


def calibration_key(settings: object, tensors: Iterable[Tensor]) -> str:
    """Return a digest of all that a calibration depends on: its settings, the model's tensors and the samples."""
    digest = hashlib.sha256(repr((__version__, settings)).encode())
    for tensor in tensors:
        digest.update(repr((tensor.shape, tensor.dtype)).encode())
        digest.update(_checksum(tensor))
    return digest.hexdigest()[:24]


def as_step(records: dict[str, QuantizedWeight]) -> Step:
    """Flatten records, which are given by their weights' names."""
    fields = ((name, field, part) for name, record in records.items() for field, part in record._asdict().items())
    return {f"{name}:{field}": part for name, field, part in fields if part is not None}


def record_in(step: Step, name: str) -> QuantizedWeight:
    """Undo `as_step` for one weight."""
    return QuantizedWeight._make(step.get(f"{name}:{field}") for field in QuantizedWeight._fields)


class Journal:
    """The steps of one calibration. They stay in memory with the model, and in a `folder` outlive the process."""

    def __init__(self, model: nn.Module, key: str, folder: str | os.PathLike[str] | None) -> None:
        self.model = model
        self.key = key
        self.folder = None if folder is None else Path(os.path.expanduser(folder))
        earlier_key, steps = _unfinished.get(model, (None, {}))
        self.steps: dict[str, Step] = steps if earlier_key == key else {}
        _unfinished[model] = key, self.steps

    def close(self) -> None:
        """Forget the steps in memory. The files stay."""
        _unfinished.pop(self.model, None)

    def step(self, name: str, compute: Callable[[], Step]) -> Step:
        """Return a step's tensors, on the CPU. They are computed only if no earlier call has done so."""
        path = None if self.folder is None else self.folder / f"{self.key}-{name}.safetensors"
        stored = None if path is None else _read(path)
        step = self.steps.get(name) or stored
        if step is None:
            step = {label: tensor.to("cpu", copy=True).contiguous() for label, tensor in compute().items()}
        self.steps[name] = step
        if path is not None and stored is None:
            try:
                replace_file(path, safetensors.torch.save(step))
            except OSError as error:
                raise TensorcastError(f"cannot write {path}: {error.strerror}") from error
        return step


def _read(path: Path) -> Step | None:
    """Return a stored step. One that is missing or damaged is computed again."""
    if not path.is_file():
        return None
    try:
        return {label: tensor.clone() for label, tensor in safetensors.torch.load_file(path).items()}
    except (OSError, safetensors.SafetensorError) as error:
        logger.info("%s is computed again: %s", path, first_line(error))
        return None
