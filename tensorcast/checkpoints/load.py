"""`load`: a checkpoint as a prepared model, which is captured before its first weight is read."""

import dataclasses
import math
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from tensorcast.checkpoints import plan
from tensorcast.checkpoints.filling import hollow_model, read_weights, untie_stored_head
from tensorcast.checkpoints.names import rename_tensors
from tensorcast.checkpoints.readers import FLOAT_TYPES
from tensorcast.checkpoints.schemes import quantizes_cache
from tensorcast.checkpoints.section import read_section
from tensorcast.checkpoints.stacks import stacks_of
from tensorcast.checkpoints.tensors import Tensors
from tensorcast.errors import TensorcastError, first_line, require_choice
from tensorcast.files import read_json
from tensorcast.hub import find_file, pinned, split_revision
from tensorcast.models.checks import check_globs
from tensorcast.models.configs import find_config
from tensorcast.models.prepared import Prepared, check_options, install, prepare
from tensorcast.options import Options, overrides_declared
from tensorcast.ranks.groups import own_device

DTYPES = ("bfloat16", "float16", "float32")


def _working_type(dtype: Any, default: Any) -> torch.dtype:
    name = str(default if dtype in (None, "auto") else dtype).removeprefix("torch.")
    require_choice("dtype", name, DTYPES)
    return getattr(torch, name)


def _stored_type(name: str, config: Any, tensors: Tensors) -> Any:
    """The config's type, or where it names none to work in, that of the largest unquantized tensor."""
    fields = read_json(find_file(name, "config.json") or Path(name, "config.json"), "config")
    parts = fields, fields.get("text_config") or {}
    named = any(part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    floats = [entry for entry in tensors.entries.values() if entry.dtype in FLOAT_TYPES]
    if not floats or (named and str(config.dtype).removeprefix("torch.") in DTYPES):
        return config.dtype
    return FLOAT_TYPES[max(floats, key=lambda entry: math.prod(entry.shape)).dtype]


def _device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise TensorcastError(f"cannot use the device {device!r}: {first_line(error)}") from error


def _through_transformers(name: str, label: object, config: Any, device: torch.device, options: dict[str, Any]) -> Any:
    warnings.warn(f"{name} stores tensors that the model merges, so transformers loads it whole first", stacklevel=3)
    try:
        model, problems = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=config.dtype,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:
        raise TensorcastError(f"transformers cannot load {name}: {first_line(error)[:240]}") from error
    if missing := problems["missing_keys"]:  # transformers fills these with random values
        raise TensorcastError(f"{label} lacks the tensor {min(missing)}")
    if mismatched := problems["mismatched_keys"]:
        key, found, wanted = min(mismatched)
        raise TensorcastError(f"{label} gives {key} the shape {list(found)}, where the config implies {list(wanted)}")
    return prepare(model.to(device).eval(), **options)


def load(
    model: str | os.PathLike[str], *, dtype: Any = None, device: Any = None, revision: str | None = None, **options: Any
) -> Any:
    """A prepared causal language model from a Hub id or a folder of safetensors. Takes the backend's options.

    16-bit weights are quantized as `quant` says while they are read, and a quantized checkpoint keeps its codes. The
    defaults are the checkpoint's dtype, and the GPU if there is one: under torchrun, this rank's.
    """
    settings = check_options(options)
    device = _device(own_device() if device is None and settings.parallel.world_size > 1 else device)
    if not isinstance(model, str | os.PathLike):
        raise TensorcastError(f"load takes a Hub id or a folder, not a {type(model).__name__}; prepare takes a model")
    if settings.quant and settings.quant.needs_calibration:
        raise TensorcastError(
            "static activations need calibrating; load the model without quant, then prepare it with example_inputs"
        )
    name = pinned(model, revision)
    config = find_config(name, built_in=False)
    origin, tensors = os.path.join(name, "config.json"), Tensors(name)
    config.dtype, own = _working_type(dtype, _stored_type(name, config, tensors)), read_section(config, origin)
    declared = vars(config).pop("quantization_config", None)
    vars(config).pop("tensorcast", None)
    built = hollow_model(config, device)
    stacks = stacks_of(built)
    if not rename_tensors(tensors, built, stacks):
        if declared:
            raise TensorcastError(
                f"{tensors.label} has quantized tensors that the model merges or splits; those are not read"
            )
        return _through_transformers(name, tensors.label, config, device, options)
    untie_stored_head(built, tensors)
    layers = plan.find_layers(built, stacks, tensors, declared, origin)
    schemes = plan.stored_schemes(layers, own)
    if (layers or (own and settings.quant is None)) and not overrides_declared(options.get("quant")):
        settings = dataclasses.replace(settings, quant=plan.combine(schemes, own, settings.quant))
    _note_cache_scales(declared, settings)
    check_globs(built, settings)
    prepared = Prepared(built, built.forward, settings)
    with torch.no_grad():
        read_weights(prepared, tensors, stacks, layers, schemes)
    built.name_or_path = split_revision(name)[0]
    built._tensorcast_sources = (name,)
    if path := find_file(name, "generation_config.json"):
        try:
            built.generation_config = transformers.GenerationConfig.from_dict(read_json(path, "generation config"))
        except (TypeError, ValueError) as error:
            raise TensorcastError(f"{path} is not valid: {first_line(error)}") from error
    return install(prepared)


def _note_cache_scales(declared: Any, settings: Options) -> None:
    if declared and quantizes_cache(declared) and not settings.kv_cache:
        warnings.warn(
            "this checkpoint's KV cache scales are not used; QuantConfig(kv_cache='fp8') finds its own", stacklevel=3
        )
