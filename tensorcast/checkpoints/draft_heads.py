"""Loads the drafters of speculative decoding as `load` does a model: every stored tensor is used, or is an error."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tensorcast.checkpoints.load import Checkpoint, load, open_checkpoint, stream_weights
from tensorcast.checkpoints.names import rename_tensors
from tensorcast.checkpoints.schemes import Declaration
from tensorcast.checkpoints.stacks import stacks_of
from tensorcast.checkpoints.tensors import Tensors
from tensorcast.checkpoints.weight_loader import fill_with_placeholders
from tensorcast.config.options import Options, QuantConfig
from tensorcast.config.parallel import ParallelConfig
from tensorcast.hf.dflash_config import dflash_config
from tensorcast.hf.draft_heads import DFlashHead, MtpHead, build_head, mtp_config
from tensorcast.hf.fields import find_fields, read_fields
from tensorcast.hf.hub import CONFIG, is_local, pinned
from tensorcast.hf.loading import commit_of
from tensorcast.hf.prepared import prepare
from tensorcast.hf.sources import Sources, find_sources
from tensorcast.utils.errors import TensorcastError

DECODER = r"(?:(?:model|language_model)\.)*"
# The start of a stored name, and what a head calls it. The first that fits counts.
MTP_NAMES = {
    **dict.fromkeys(("enorm.", "pre_fc_norm_embedding."), "enorm."),
    **dict.fromkeys(("hnorm.", "pre_fc_norm_hidden."), "hnorm."),
    **dict.fromkeys(("eh_proj.", "fc."), "eh_proj."),
    **dict.fromkeys(("shared_head.norm.", "norm."), "model.norm."),
    "": "model.layers.0.",
}
DFLASH_NAMES = {
    "encoder.fc.": "fc.",
    "encoder.output_norm_enc.": "hidden_norm.",
    "layers.": "model.layers.",
    "norm.": "model.norm.",
    "": "",
}
COPIES_OF_THE_TARGETS = "embed_tokens.", "shared_head.head.", "lm_head."


def _renamed(name: str, table: Mapping[str, str]) -> str:
    old = next(start for start in table if name.startswith(start))
    return table[old] + name.removeprefix(old)


def _head_options(target: Options, scheme: str | None = None) -> Options:
    """Return the options of a drafter that is split like its target, and has the same kind of KV cache."""
    parallel = dataclasses.replace(target.parallel, sequence_parallel=False)
    return dataclasses.replace(target, quant=QuantConfig(scheme, kv_cache=target.kv_cache), parallel=parallel)


def _separate_model_options(target: Options) -> Options:
    """Return the options of a drafter that is no part of the target's checkpoint, and is split like its attention."""
    sizes = target.parallel
    parallel = ParallelConfig(
        world_size=sizes.world_size, tensor_parallel_size=sizes.tensor_parallel_size, timeout_s=sizes.timeout_s
    )
    return dataclasses.replace(_head_options(target), parallel=parallel)


def _stream_head(head: PreTrainedModel, checkpoint: Checkpoint, options: Options, device: torch.device) -> Any:
    fill_with_placeholders(head, device)
    stacks = stacks_of(head)
    checkpoint.tensors.strays = []
    checkpoint.tensors.unstored = []
    if not rename_tensors(checkpoint.tensors, head, stacks):
        raise TensorcastError(f"{checkpoint.tensors.label} stores tensors that the draft head merges or splits")
    with torch.no_grad():
        return stream_weights(head, stacks, checkpoint, options, dequantize=False)


def _checkpoint_of(model: PreTrainedModel) -> str:
    """Return the folder or the pinned Hub id that a model's weights were read from."""
    sources = getattr(model, "_tensorcast_sources", None)
    if sources:
        return sources[-1]
    if not model.name_or_path:
        raise TensorcastError(
            "'mtp' reads its layer from the model's checkpoint, and this model was not loaded from one"
        )
    revision = None if is_local(model.name_or_path) else commit_of(model.config)
    return find_sources(pinned(model.name_or_path, revision)).weights


def _mtp_names(keys: Iterable[str], config: PreTrainedConfig) -> dict[str, str]:
    """Return the head's name for each stored tensor of the first multi-token prediction layer.

    That layer is numbered after the model's last, or lies under "mtp". Any later ones are left out.
    """
    first = re.compile(rf"{DECODER}(?:layers\.{config.num_hidden_layers}\.|mtp\.(?:layers\.0\.|(?!layers\.)))(.+)")
    inner_names = {key: match[1] for key in keys if (match := first.fullmatch(key))}
    shared = () if getattr(config, "mtp_use_dedicated_embeddings", False) else COPIES_OF_THE_TARGETS
    return {key: _renamed(name, MTP_NAMES) for key, name in inner_names.items() if not name.startswith(shared)}


def load_mtp(target: PreTrainedModel, options: Options) -> PreTrainedModel:
    """Return the prepared multi-token prediction layer of a model's checkpoint. `options` are the model's."""
    source = _checkpoint_of(target)
    checkpoint, config = open_checkpoint(Sources(source), read_fields(source), target.dtype)
    tensors = checkpoint.tensors
    names = _mtp_names(tensors.entries, config)
    if not any(name.startswith("eh_proj.") for name in names.values()):
        raise TensorcastError(
            f"{tensors.label} has no multi-token prediction layer: neither mtp.fc nor "
            f"model.layers.{config.num_hidden_layers}.eh_proj; use another speculative method"
        )
    own = target.config.get_text_config(decoder=True)
    if own.hidden_size != config.hidden_size:
        raise TensorcastError(f"{source} no longer holds this model: it has a width of {config.hidden_size}")
    tensors.entries = {name: tensors.entries[key] for key, name in names.items()}
    head_config = mtp_config(config, has_experts=any(".experts." in name for name in names.values()))
    head = build_head(MtpHead, head_config, target.device)
    is_quantized = checkpoint.declaration is not None and checkpoint.declaration.quantizes_weights
    scheme = None if is_quantized or options.quant is None else options.quant.scheme
    checkpoint = dataclasses.replace(checkpoint, whole=head_config)
    return _stream_head(head, checkpoint, _head_options(options, scheme), target.device)


def _dflash_from_module(given: nn.Module, target: PreTrainedModel, options: Options) -> PreTrainedModel:
    """Return a head with the weights of a draft that is in memory, which stays as it is."""
    if not isinstance(getattr(given, "config", None), PreTrainedConfig):
        raise TensorcastError(f"a DFlash draft has a transformers config, and this {type(given).__name__} has none")
    config = dflash_config(given.config.to_dict(), target.config.get_text_config(decoder=True), "the draft's config")  # type: ignore[operator, union-attr]
    config.dtype = target.dtype
    head = build_head(DFlashHead, config, target.device)
    weights = {
        _renamed(name, DFLASH_NAMES): weight.to(target.device, target.dtype)
        for name, weight in given.state_dict().items()
        if not name.startswith(COPIES_OF_THE_TARGETS)
    }
    shapes = {name: weight.shape for name, weight in weights.items()}
    expected = {name: weight.shape for name, weight in head.state_dict().items()}
    for name, _ in sorted(shapes.items() ^ expected.items()):
        raise TensorcastError(f"the DFlash draft's {name} is missing, or has no place or another shape in its config")
    head.load_state_dict(weights, assign=True)
    return prepare(head, **vars(options))


def load_dflash(given: object, target: PreTrainedModel, options: Options) -> PreTrainedModel:
    """Return a prepared DFlash draft from a Hub id, a folder or a module. `options` are those of its target."""
    options = _separate_model_options(options)
    if isinstance(given, nn.Module):
        return _dflash_from_module(given, target, options)
    if not isinstance(given, str | os.PathLike):
        raise TensorcastError(
            f"'dflash' needs its draft as model=, which is a Hub id, a folder or a module, and not {given!r}"
        )
    source = pinned(given, None)
    fields = read_fields(source)
    origin = os.path.join(source, CONFIG)
    config = dflash_config(fields, target.config.get_text_config(decoder=True), origin)
    config.dtype = target.dtype
    declared = fields.get("quantization_config")
    declaration = Declaration(declared, origin) if declared else None
    if declaration:
        declaration.check_fields()
    tensors = Tensors(source, fields.get("transformers_weights"))
    names = {key: key.removeprefix("model.") for key in tensors.entries}
    tensors.entries = {
        _renamed(name, DFLASH_NAMES): tensors.entries[key]
        for key, name in names.items()
        if not name.startswith(COPIES_OF_THE_TARGETS)
    }
    head = build_head(DFlashHead, config, target.device)
    return _stream_head(head, Checkpoint(origin, config, tensors, declaration, None, None), options, target.device)


def load_draft_model(name: str | os.PathLike[str], target: PreTrainedModel, options: Options) -> PreTrainedModel:
    """Return a smaller model in its own weights' format, with its target's dtype and kind of KV cache."""
    if {"dflash_config", "target_layer_ids"} & find_fields(name, built_in=False).keys():
        raise TensorcastError(f"{name} is a DFlash draft; use the speculative method 'dflash'")
    return load(name, dtype=target.dtype, device=target.device, **vars(_separate_model_options(options)))
