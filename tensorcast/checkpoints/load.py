"""`load`: turns a checkpoint into a prepared model, which is traced before its first weight is read."""

import dataclasses
import math
import os
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tensorcast.checkpoints import plan
from tensorcast.checkpoints.accounting import Accounting
from tensorcast.checkpoints.cache_scales import read_cache_scales
from tensorcast.checkpoints.generation import read_generation_settings
from tensorcast.checkpoints.input_scales import InputScale, find_input_scales
from tensorcast.checkpoints.layers import find_layers
from tensorcast.checkpoints.lora import Adapter, find_adapter
from tensorcast.checkpoints.matrices import linears_of
from tensorcast.checkpoints.merging import load_whole
from tensorcast.checkpoints.names import rename_tensors
from tensorcast.checkpoints.readers import FLOAT_TYPES
from tensorcast.checkpoints.schemes import Config, Declaration
from tensorcast.checkpoints.section import Section, read_section
from tensorcast.checkpoints.stacks import ExpertStack, stacks_of
from tensorcast.checkpoints.tensors import Tensors
from tensorcast.checkpoints.weight_loader import placeholder_model, read_weights, untie_stored_head
from tensorcast.checkpoints.weights import StoredWeight, find_buffers, find_weights
from tensorcast.compiler.checks import check_globs
from tensorcast.config.formats import Scheme
from tensorcast.config.options import Options, overrides_declared
from tensorcast.distributed.groups import own_device
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.configs import has_causal_class, parse_config, takes_images
from tensorcast.hf.fields import find_fields, read_fields
from tensorcast.hf.hub import CONFIG, is_local, pinned, split_revision
from tensorcast.hf.prepared import check_options, install, prepare
from tensorcast.hf.sources import Sources, find_sources
from tensorcast.utils.errors import TensorcastError, first_line, require_choice

DTYPES = ("bfloat16", "float16", "float32")


def _compute_dtype(dtype: torch.dtype | str | None, default: torch.dtype | str) -> torch.dtype:
    name = str(default if dtype in (None, "auto") else dtype).removeprefix("torch.")
    require_choice("dtype", name, DTYPES)
    return getattr(torch, name)


def _stored_dtype(fields: Config, config: PreTrainedConfig, tensors: Tensors) -> torch.dtype | str:
    """Return the config's dtype. If it names none to compute in, return that of the largest unquantized tensor."""
    parts = fields, fields.get("text_config") or {}
    named = any(part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    floats = [entry for entry in tensors.entries.values() if entry.dtype in FLOAT_TYPES]
    if not floats or (named and str(config.dtype).removeprefix("torch.") in DTYPES):
        return config.dtype
    return FLOAT_TYPES[max(floats, key=lambda entry: math.prod(entry.shape)).dtype]


def _device(device: torch.device | str | int | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise TensorcastError(f"cannot use the device {device!r}: {first_line(error)}") from error


@dataclasses.dataclass
class Checkpoint:
    """What is known before any weight is read."""

    origin: str  # its config.json, for messages
    whole: PreTrainedConfig  # the config, with any towers
    tensors: Tensors
    declaration: Declaration | None
    section: Section | None  # what `save` adds to the config
    adapter: Adapter | None


def _config_to_build(whole: PreTrainedConfig, text: PreTrainedConfig, images: bool | None) -> PreTrainedConfig:
    """Return the config of the language model alone, or with `images` the whole one.

    By default it is the whole one only where transformers has no class for the language model alone.
    """
    if not isinstance(images, bool | None):
        raise TensorcastError(f"images must be True, False or None, not {images!r}")
    if images and not takes_images(whole):
        raise TensorcastError(f"images=True needs a checkpoint with a vision tower, and this is a {whole.model_type}")
    if images or (images is None and takes_images(whole) and not has_causal_class(text)):
        return whole
    return text


def empty_model(model: str) -> PreTrainedModel:
    """Return the model that `load` would fill, with a placeholder for each weight."""
    whole, text = parse_config(find_fields(model, built_in=False))
    return placeholder_model(_config_to_build(whole, text, None), torch.device("cpu"))


def open_checkpoint(
    sources: Sources, fields: Config, dtype: torch.dtype | str | None
) -> tuple[Checkpoint, PreTrainedConfig]:
    """Return a checkpoint and the config of its language model. Errors that need no weights come first."""
    origin = os.path.join(sources.weights, CONFIG)
    whole, config = parse_config(fields)
    section = read_section(config, origin)
    declared = fields.get("quantization_config")
    declaration = Declaration(declared, origin) if declared else None
    if declaration:
        declaration.check_fields()
    for name in "quantization_config", "compression_config", "tensorcast", "transformers_weights":
        vars(whole).pop(name, None)
        vars(config).pop(name, None)
    if getattr(whole, "tie_word_embeddings", False):  # a multimodal model's head belongs to the outer config
        config.tie_word_embeddings = True
    adapter = find_adapter(sources)
    tensors = Tensors(sources.weights, fields.get("transformers_weights"), is_saved=section is not None)
    whole.dtype = config.dtype = _compute_dtype(dtype, _stored_dtype(fields, config, tensors))
    return Checkpoint(origin, whole, tensors, declaration, section, adapter), config


def _with_stored(settings: Options, checkpoint: Checkpoint, schemes: dict[str, Scheme]) -> Options:
    """Return the user's options under the checkpoint's own quantization."""
    quant = settings.quant
    if schemes or (checkpoint.section and quant is None):
        quant = plan.combine(schemes, checkpoint.section, quant)
    return dataclasses.replace(settings, quant=plan.with_declared_cache(quant, checkpoint.declaration, settings.quant))


def _apply_input_scales(
    model: PreTrainedModel, scales: list[InputScale], weights: list[StoredWeight], kept: set[str], adapted: bool
) -> None:
    """Fold each scale into its linear's weights, unless those keep their codes or an adapter reads the same input."""
    named = {weight.name: weight for weight in weights}
    for scale in scales:
        weight = named[f"{scale.linear}.weight"]
        if weight.name in kept or adapted or weight.column_scales is not None:
            scale.install(model)
        else:
            weight.column_scales = scale.factors


def stream_weights(
    model: PreTrainedModel, stacks: list[ExpertStack], checkpoint: Checkpoint, settings: Options, dequantize: bool
) -> PreTrainedModel:
    """Replace a model's placeholders one tensor at a time, once every stored tensor is accounted for."""
    tensors = checkpoint.tensors
    adapter = checkpoint.adapter
    untie_stored_head(model, tensors)
    layers = find_layers(model, stacks, tensors, checkpoint.declaration, checkpoint.origin)
    weights = find_weights(model, tensors, stacks, layers, plan.stored_schemes(layers, checkpoint.section))
    buffers = find_buffers(model, tensors)
    scales = find_input_scales(model, tensors, dict(linears_of(model)))
    used = {name for weight in weights for name in weight.tensor_names}
    accounting = Accounting(model, checkpoint.whole, tensors, quantized=checkpoint.declaration is not None)
    accounting.check(tensors.entries.keys() - used - buffers.keys() - {scale.tensor for scale in scales})
    accounting.check_files()
    for name, buffer in buffers.items():
        buffer.copy_(tensors.read(name, *buffer.shape))

    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    schemes: dict[str, Scheme] = {}
    kept = set()  # the weights that stay quantized as they are stored
    for weight in weights:
        if weight.scheme and id(weight.parameter) not in tables and not dequantize:
            schemes |= dict.fromkeys(weight.modules, weight.scheme)
            kept.add(weight.name)
    if not dequantize:
        settings = _with_stored(settings, checkpoint, schemes)
    check_globs(model, settings)
    _apply_input_scales(model, scales, weights, kept, adapted=adapter is not None)
    if adapter:
        replacements = adapter.inject(model)
        accounting.check_adapter(adapter.fill(model), adapter.path)
        for weight in weights:
            if id(weight.parameter) in replacements:
                weight.replace(replacements[id(weight.parameter)])
                kept.discard(weight.name)
    prepared = Prepared(model, model.forward, settings)
    read_weights(prepared, weights, kept)
    return install(prepared)


def _load_at_once(empty: PreTrainedModel, checkpoint: Checkpoint, cause: str, device: torch.device) -> PreTrainedModel:
    """Return the unprepared model, for a checkpoint that cannot be read one tensor at a time."""
    if checkpoint.declaration and checkpoint.declaration.quantizes_weights:
        raise TensorcastError(f"{cause}; that is not read from a quantized checkpoint")
    model = load_whole(empty, checkpoint.whole, checkpoint.tensors, cause).to(device)
    if adapter := checkpoint.adapter:
        accounting = Accounting(model, checkpoint.whole, checkpoint.tensors, quantized=False)
        replacements = adapter.inject(model)
        accounting.check_adapter(adapter.fill(model), adapter.path)
        for name, parameter in model.named_parameters():
            if id(parameter) in replacements:
                checkpoint.tensors.entries[name] = replacements[id(parameter)]
                parameter.copy_(checkpoint.tensors.read(name, *parameter.shape))
    return model


def _record_sources(model: PreTrainedModel, sources: Sources) -> None:
    model.name_or_path = split_revision(sources.weights)[0]
    model._tensorcast_sources = tuple(os.path.realpath(name) if is_local(name) else name for name in sources.names)
    for config in getattr(model, "peft_config", {}).values():
        config.base_model_name_or_path = model.name_or_path


def load(
    model: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    revision: str | None = None,
    images: bool | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Return a prepared causal language model from a Hub id or a folder of safetensors. Takes the backend's options.

    16-bit weights are quantized as `quant` says while they are read, and a quantized checkpoint keeps its codes. A LoRA
    adapter is applied. The defaults are the checkpoint's dtype, and the GPU if there is one: under torchrun, this
    rank's. `revision` is a Hub model's branch, tag or commit. With `images`, a multimodal model keeps its vision tower.
    """
    settings = check_options(options)
    asked_for_cache = bool(settings.kv_cache)
    device = _device(own_device() if device is None and settings.parallel.world_size > 1 else device)
    if not isinstance(model, str | os.PathLike):
        raise TensorcastError(f"load takes a Hub id or a folder, not a {type(model).__name__}; prepare takes a model")
    if settings.quant and settings.quant.needs_calibration:
        raise TensorcastError(
            "static activations need calibrating; load the model without quant, then use calibrate_model, or prepare "
            "with example_inputs"
        )
    sources = find_sources(pinned(model, revision))
    fields = read_fields(sources.weights)
    generation = read_generation_settings(sources, fields)
    checkpoint, config = open_checkpoint(sources, fields, dtype)
    built = placeholder_model(_config_to_build(checkpoint.whole, config, images), device)
    dequantize = overrides_declared(options.get("quant"))
    stacks = stacks_of(built)
    cause = None
    if not rename_tensors(checkpoint.tensors, built, stacks):
        cause = f"{checkpoint.tensors.label} stores tensors that the model merges or splits"
    elif checkpoint.adapter and checkpoint.adapter.changes_base:
        cause = f"{checkpoint.adapter.origin} has an init_lora_weights that changes the base weights"
    with torch.no_grad():
        if cause is None:
            loaded = stream_weights(built, stacks, checkpoint, settings, dequantize)
        else:
            settings = settings if dequantize else _with_stored(settings, checkpoint, {})
            loaded = prepare(_load_at_once(built, checkpoint, cause, device), **options | {"quant": settings.quant})
    if not asked_for_cache:  # a call that cannot use the checkpoint's own KV scheme gets an exact cache
        loaded._tensorcast.requires_quantized_cache = False
    if checkpoint.section and not dequantize:
        loaded._tensorcast.calibration_text = checkpoint.section.calibration_text
        if loaded._tensorcast.options.kv_cache == checkpoint.section.kv_cache:
            loaded._tensorcast.cache_scales = read_cache_scales(loaded, checkpoint.tensors)
    generation.attach(loaded)
    _record_sources(loaded, sources)
    return loaded
