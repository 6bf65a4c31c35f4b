"""Loads models and tokenizers by name for the command line, and measures a quantized model's quality on a text."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tensorcast.checkpoints.load import load
from tensorcast.checkpoints.save import save
from tensorcast.checkpoints.schemes import Declaration
from tensorcast.config.options import Options, QuantConfig
from tensorcast.distributed.groups import own_device
from tensorcast.hf.configs import find_config, position_limit
from tensorcast.hf.hub import folder_of
from tensorcast.hf.patches import uninstall
from tensorcast.hf.tokenizer import has_tokenizer, load_tokenizer
from tensorcast.tools.documents import Document, encode_documents, warn_of_calibration_text
from tensorcast.tools.quality import Quality, linear_shapes, logits_of, measure_quality, windows_of
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.staging import staging_folder


def compute_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype to load a model in: None on a GPU, for the checkpoint's own. Most CPUs are faster in fp32."""
    return None if device.type == "cuda" else torch.float32


def tokenizer_of(name: str) -> PreTrainedTokenizerBase:
    """Load the tokenizer of a Hub id or a folder."""
    folder = folder_of(name)
    if not has_tokenizer(folder):
        raise TensorcastError(f"{folder} has no tokenizer; put the model's tokenizer.json beside its weights")
    return load_tokenizer(folder)


def check_vocabulary(ids: torch.Tensor, model: PreTrainedModel, name: str) -> None:
    """Raise for a token id that the model, which may be on the meta device, has no embedding for."""
    size = model.get_input_embeddings().weight.shape[0]
    if (ids >= size).any():
        raise TensorcastError(f"the tokenizer gives token {int(ids.max())}, but {name} has only {size}")


def _load_as_saved(
    name: str, quant: str | QuantConfig | None, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    """Return the model that `tensorcast quantize` would write, loaded to compute in `dtype`.

    Group scales have the checkpoint's dtype, so rounding depends on it. The model is therefore quantized in that dtype,
    and then saved and loaded again in the other one, as a user's would be.
    """
    if Options(quant=quant).quant is None:
        return load(name, dtype=dtype, device=device, quant=quant)
    model = load(name, device=device, quant=quant)
    if model.dtype == dtype:
        return model
    with staging_folder(Path(tempfile.gettempdir())) as folder:
        try:
            save(model, folder / "model")
        except TensorcastError:  # no checkpoint format or no disk space can hold it, so score it as it is
            return model
        return load(folder / "model", dtype=dtype, device=device)


def is_quantized(name: str) -> bool:
    """Tell whether a checkpoint's config declares quantized weights."""
    declared = getattr(find_config(name, built_in=False), "quantization_config", None)
    return bool(declared and Declaration(declared, name).quantizes_weights)


def _load_exact(name: str) -> PreTrainedModel:
    device = own_device()
    return uninstall(load(name, dtype=compute_dtype(device), device=device))


def measure_checkpoint(folder: str, reference: str, windows: Sequence[torch.Tensor]) -> Quality:
    """Score a quantized checkpoint against the model that it was made from."""
    exact = _load_exact(reference)
    model = load(folder, dtype=exact.dtype, device=exact.device)
    logits = logits_of(model, model, model._tensorcast.options)
    return measure_quality(exact, logits, model, [ids.to(exact.device) for ids in windows], ranks_layers=False)


def measure_text_quality(
    name: str,
    reference: str | None,
    documents: Sequence[Document],
    window: int,
    max_tokens: int,
    quant: str | QuantConfig | None,
) -> Quality:
    """Score a model under `quant` against itself unquantized, or a quantized checkpoint against its `reference`."""
    source = reference or name
    if is_quantized(source):
        raise TensorcastError(f"{source} is quantized; name the unquantized model with --reference")
    ids = encode_documents(tokenizer_of(source), documents, max_tokens)
    exact = _load_exact(source)
    check_vocabulary(ids, exact, exact.name_or_path)
    windows = windows_of(ids.to(exact.device), min(window, position_limit(exact.config) or window))
    model = _load_as_saved(name, quant, exact.dtype, exact.device)
    if linear_shapes(model) != linear_shapes(exact):
        raise TensorcastError(f"{name} and {reference} are different models: their linears differ in name or shape")
    warn_of_calibration_text(model._tensorcast.calibration_text, documents, ids)
    return measure_quality(exact, logits_of(model, model, model._tensorcast.options), model, windows)
