"""Models with their tokenizers, for the command line, and the judging of quantization on a text."""

from typing import Any

import torch

from tensorcast.checkpoints.load import load
from tensorcast.checkpoints.plan import linears_of
from tensorcast.checkpoints.tensors import has_tokenizer
from tensorcast.errors import TensorcastError
from tensorcast.hub import folder_of
from tensorcast.models.configs import find_config, load_tokenizer, position_limit
from tensorcast.models.prepared import uninstall
from tensorcast.options import Options
from tensorcast.quality import Quality, logits_of, measure_quality, quantized_twin, windows_of
from tensorcast.ranks.groups import own_device


def working_type(device: torch.device) -> torch.dtype | None:
    """The checkpoint's own on a GPU. Most CPUs are faster in fp32."""
    return None if device.type == "cuda" else torch.float32


def tokenizer_of(name: str) -> Any:
    if not has_tokenizer(folder := folder_of(name)):
        raise TensorcastError(f"{folder} has no tokenizer; put the model's tokenizer.json beside its weights")
    return load_tokenizer(folder)


def _check_vocabulary(ids: torch.Tensor, model: Any) -> None:
    size = model.get_input_embeddings().weight.shape[0]
    if (ids >= size).any():
        raise TensorcastError(f"the tokenizer gives token {int(ids.max())}, but {model.name_or_path} has only {size}")


def judge_text(name: str, reference: str | None, text: str, window: int, max_tokens: int, quant: Any) -> Quality:
    """A model under `quant` against itself unquantized, or a quantized checkpoint against its `reference`."""
    device, source = own_device(), reference or name
    if getattr(find_config(source, built_in=False), "quantization_config", None):
        raise TensorcastError(f"{source} is quantized; name the unquantized model with --reference")
    ids = tokenizer_of(source)(text[: 64 * max_tokens], return_tensors="pt").input_ids[0, :max_tokens].to(device)
    exact = uninstall(load(source, dtype=working_type(device), device=device))
    _check_vocabulary(ids, exact)
    windows = windows_of(ids, min(window, position_limit(exact.config) or window))
    if reference is None:
        return measure_quality(exact, quantized_twin(exact, Options(quant=quant), windows), exact, windows)
    model = load(name, dtype=exact.dtype, device=device, quant=quant)
    if dict(linears_of(model)) != dict(linears_of(exact)):
        raise TensorcastError(f"{name} and {reference} are different models: their linears differ in name or shape")
    return measure_quality(exact, logits_of(model, model, model._tensorcast.options), model, windows)
