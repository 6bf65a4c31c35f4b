"""What `tensorcast quantize` runs: an optional search, calibration or plain rounding, the save, and a quality check."""

import gc
import math
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tensorcast.calibration.api import calibrate_model, tokens_needed
from tensorcast.checkpoints.load import empty_model, load
from tensorcast.checkpoints.save import check_target, save
from tensorcast.config.options import Options, QuantConfig
from tensorcast.hf.configs import position_limit
from tensorcast.search.api import search_quant
from tensorcast.search.frontier import Frontier
from tensorcast.search.held_out import tokens_needed_to_search
from tensorcast.tools.checkpoint_summary import CheckpointSummary, summarize
from tensorcast.tools.documents import (
    MAX_HELD_OUT_TOKENS,
    MIN_WINDOWS,
    Document,
    digest_of_documents,
    encode_documents,
    equal_windows,
    hold_out_windows,
    warn_of_calibration_text,
)
from tensorcast.tools.quality import Quality, windows_of
from tensorcast.tools.text import check_vocabulary, is_quantized, measure_checkpoint, tokenizer_of
from tensorcast.utils import progress
from tensorcast.utils.errors import TensorcastError
from tensorcast.weights.adapters import base_model

RESUME_SUFFIX = ".tensorcast-resume"


@dataclass(frozen=True)
class Job:
    """The arguments of the command."""

    model: str
    folder: str
    quant: str | QuantConfig | None
    calibration: Sequence[Document] | None
    evaluation: Sequence[Document] | None
    method: str
    window: int
    max_tokens: int
    search: Mapping[str, Any] | None  # the arguments of `search_quant`


class Result(NamedTuple):
    summary: CheckpointSummary
    quality: Quality | None


class _Texts(NamedTuple):
    samples: Tensor | None = None  # to calibrate on
    evaluation_ids: Tensor | None = None  # of a separate text
    evaluation: Sequence[Tensor] = ()  # its windows, or else those that are held out of calibration


def _read_texts(job: Job) -> _Texts:
    """Tokenize the texts, and refuse too short a one before any weight is read."""
    if job.calibration is None and job.evaluation is None:
        return _Texts()
    if is_quantized(job.model):
        raise TensorcastError(f"{job.model} is quantized; calibration and evaluation need the unquantized model")
    empty = empty_model(job.model)
    tokenizer = tokenizer_of(job.model)
    window = min(job.window, position_limit(empty.config) or job.window)
    texts = _Texts()
    if job.evaluation is not None:
        ids = encode_documents(tokenizer, job.evaluation, MAX_HELD_OUT_TOKENS)
        check_vocabulary(ids, empty, job.model)
        texts = _Texts(None, ids, windows_of(ids, window))
    if job.calibration is None:
        return texts

    ids = encode_documents(tokenizer, job.calibration, job.max_tokens)
    check_vocabulary(ids, empty, job.model)
    fitted = tokens_needed_to_search(empty) if job.search else tokens_needed(empty)
    needed = MIN_WINDOWS * math.ceil(fitted / (MIN_WINDOWS - 1))
    if len(ids) < needed:
        cause = "--calibration-tokens allows" if len(ids) == job.max_tokens else "the calibration text has"
        raise TensorcastError(
            f"calibrating this model needs at least {needed:,} tokens, and {cause} {len(ids):,}; "
            f"{32 * tokens_needed(empty):,} or more give better results"
        )
    samples = equal_windows(ids, window, tokenizer)
    if texts.evaluation:
        return texts._replace(samples=samples)
    samples, held_out = hold_out_windows(samples)
    return _Texts(samples, None, list(held_out[:, None]))


def _calibrated(job: Job, texts: _Texts, resume_dir: Path, show: Callable[[Frontier], None]) -> PreTrainedModel:
    assert job.calibration is not None
    model = load(job.model, device="cpu")  # calibration copies one block at a time to the GPU
    quant = job.quant
    if job.search:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the search quantizes no layer")
            quant = search_quant(model, texts.samples, quant=quant, method=job.method, **job.search)
        show(quant.frontier)
        if Options(quant=quant).quant is None:
            raise TensorcastError(
                "no layer is worth quantizing within this limit; raise --max-divergence, or try --objective size"
            )
    calibrate_model(model, texts.samples, quant or "none", job.method, resume_dir=resume_dir)
    prepared = base_model(model)._tensorcast
    prepared.calibration_text = prepared.calibration_text._replace(digest=digest_of_documents(job.calibration))
    if job.evaluation is not None and texts.evaluation_ids is not None:
        warn_of_calibration_text(prepared.calibration_text, job.evaluation, texts.evaluation_ids)
    return model


def _quality(job: Job, windows: Sequence[Tensor]) -> Quality | None:
    """Score the files that were written, as a user would load them."""
    try:
        with progress.shown("measuring the quality"):
            return measure_checkpoint(job.folder, job.model, windows)
    except torch.OutOfMemoryError:
        warnings.warn("the quality is not measured: the GPU cannot hold both models", stacklevel=2)
        return None


def quantize(job: Job, show_frontier: Callable[[Frontier], None]) -> Result:
    """Write the checkpoint. Until then, each finished step of a calibration is kept in a folder beside it."""
    target = check_target(job.folder)
    resume_dir = target.with_name(target.name + RESUME_SUFFIX)
    texts = _read_texts(job)
    is_calibrated = texts.samples is not None
    model = _calibrated(job, texts, resume_dir, show_frontier) if is_calibrated else load(job.model, quant=job.quant)
    save(model, job.folder)
    if is_calibrated:
        shutil.rmtree(resume_dir, ignore_errors=True)
    summary = summarize(model, job.folder)
    del model
    gc.collect()  # a prepared model and its forward refer to each other
    return Result(summary, _quality(job, texts.evaluation) if texts.evaluation else None)
