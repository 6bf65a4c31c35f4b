"""Turns a user's samples into the batches that a model is called with."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tensorcast._compat.fx import tree_leaves
from tensorcast.hf.prepared import example_inputs_of
from tensorcast.utils.errors import TensorcastError, first_line

BATCH_TOKENS = 2048  # short rows are batched up to this many tokens
MAX_WINDOW = 2048  # rows that must be cut anyway are cut to at most this length
KINDS = "samples are token ids, or a list of example inputs: a tensor, a tuple or a dict for each call"


class Batch(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    @property
    def is_text(self) -> bool:
        """Tell whether the only argument is token ids [rows, tokens]."""
        is_one_tensor = len(self.args) == 1 and not self.kwargs and isinstance(self.args[0], Tensor)
        return is_one_tensor and _is_integer(self.args[0]) and self.args[0].ndim == 2


def takes_token_ids(model: nn.Module) -> bool:
    """Tell whether a model is one of transformers' that can be called with token ids alone."""
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return example_inputs_of(model) is not None and not is_encoder_decoder


def _is_integer(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _rows_in(sample: object) -> list[Tensor] | None:
    """Return the rows of token ids in a sample, without any padding. Return None if it holds something else."""
    if isinstance(sample, np.ndarray) and sample.dtype.kind in "iu":
        sample = torch.from_numpy(sample.astype(np.int64))
    if isinstance(sample, Tensor):
        is_ids = _is_integer(sample) and sample.ndim in (1, 2)
        return list(torch.atleast_2d(sample).long().cpu()) if is_ids else None
    if isinstance(sample, Mapping):
        if "input_ids" not in sample or set(sample) - {"input_ids", "attention_mask", "labels"}:
            return None
        rows = _rows_in(sample["input_ids"])
        if rows is None or sample.get("attention_mask") is None:
            return rows
        mask = sample["attention_mask"]
        masks = _rows_in(mask.long() if isinstance(mask, Tensor) else mask)
        if masks is None or list(map(len, masks)) != list(map(len, rows)):
            raise TensorcastError("a sample's attention_mask must have the shape of its input_ids")
        return [row[mask != 0] for row, mask in zip(rows, masks, strict=True)]
    if not isinstance(sample, list | tuple):
        return None
    if all(_is_integer(item) and not getattr(item, "ndim", 0) for item in sample):
        return [torch.tensor(list(map(int, sample)), dtype=torch.long)]
    parts = [_rows_in(item) for item in sample]
    return None if any(part is None for part in parts) else [row for part in parts for row in part or ()]


def _windows(rows: Sequence[Tensor], positions: int | None) -> Tensor:
    """Stack rows of one length. Others are joined, and cut into equal windows that are no longer than the longest."""
    longest = max(map(len, rows))
    is_one_text = len(rows) == 1 and longest > MAX_WINDOW
    if all(len(row) == longest for row in rows) and longest <= (positions or longest) and not is_one_text:
        return torch.stack(list(rows))
    text = torch.cat(list(rows))
    count = math.ceil(len(text) / min(longest, positions or longest, MAX_WINDOW))
    return text[: len(text) // count * count].view(count, -1)


def _token_batches(model: Any, rows: Sequence[Tensor]) -> list[Batch]:
    """Batch token ids so that all batches have one shape, and so share one graph."""
    rows = [row for row in rows if len(row)]
    if not rows:
        raise TensorcastError("the samples hold no tokens")
    config = model.config.get_text_config() if takes_token_ids(model) else None
    windows = _windows(rows, getattr(config, "max_position_embeddings", None))
    vocabulary = max(module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding))
    for token in map(int, windows.aminmax()):
        if not 0 <= token < vocabulary:
            raise TensorcastError(f"the samples hold the token id {token}, and the model has {vocabulary} tokens")
    count, length = windows.shape
    size = max(size for size in range(1, max(BATCH_TOKENS // length, 1) + 1) if count % size == 0)
    return [Batch((ids,), {}) for ids in windows.split(size)]


def _is_one_call(model: nn.Module, samples: object) -> bool:
    """Tell whether the samples are the arguments of a single call, as `prepare`'s `example_inputs` are."""
    if isinstance(samples, Tensor | Mapping):
        return True
    parameters = inspect.signature(model.forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if not isinstance(samples, tuple) or not all(isinstance(sample, Tensor) for sample in samples[:1]):
        return False
    return 1 < len(required) <= len(samples)


def _example(model: nn.Module, sample: object) -> Batch:
    if isinstance(sample, Tensor) and takes_token_ids(model):
        raise TensorcastError(f"token ids must be integers [rows, tokens], not {sample.dtype} {list(sample.shape)}")
    if isinstance(sample, Tensor):
        batch = Batch((sample,), {})
    elif isinstance(sample, Mapping):
        batch = Batch((), dict(sample))
    elif isinstance(sample, tuple | list):
        batch = Batch(tuple(sample), {})
    else:
        advice = "; tokenize the text first" if isinstance(sample, str) else ""
        raise TensorcastError(f"{KINDS}, not a {type(sample).__name__}{advice}")
    if not batch.tensors:
        raise TensorcastError(f"{KINDS}, and one of these holds no tensor")
    try:
        inspect.signature(model.forward).bind(*batch.args, **batch.kwargs)
    except TypeError as error:
        raise TensorcastError(f"a sample does not fit the model's forward: {first_line(error)}") from error
    return batch


def _are_token_rows(model: nn.Module, samples: object) -> bool:
    """Tell whether integers among the samples are text, which may be batched and cut freely."""
    if not any(isinstance(module, nn.Embedding) for module in model.modules()):
        return False
    if takes_token_ids(model):
        return True
    if isinstance(samples, Tensor | np.ndarray):
        return samples.ndim == 2
    # A tuple or a dict names the arguments of a call.
    return isinstance(samples, list) and not any(isinstance(sample, tuple | Mapping) for sample in samples)


def read_samples(model: nn.Module, samples: object) -> list[Batch]:
    """Return the calls that some samples stand for. docs/calibration.md lists the forms that they may have."""
    if isinstance(samples, str | bytes) or not isinstance(samples, Iterable):
        advice = "; tokenize the text first" if isinstance(samples, str | bytes) else ""
        raise TensorcastError(f"{KINDS}, not a {type(samples).__name__}{advice}")
    if not isinstance(samples, Tensor | np.ndarray | Mapping | tuple):
        samples = list(samples)
    if isinstance(samples, list) and samples and all(isinstance(sample, Batch) for sample in samples):
        return samples
    rows = _rows_in(samples) if _are_token_rows(model, samples) else None
    if rows is not None:
        return _token_batches(model, rows)
    batches = [_example(model, sample) for sample in ([samples] if _is_one_call(model, samples) else samples)]
    if not batches:
        raise TensorcastError("there are no samples")
    return batches
