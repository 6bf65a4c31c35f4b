"""From a Hub id, a folder or a config.json to a transformers model. No remote code runs, and nothing is unpickled."""

import copy
import difflib
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tensorcast.checkpoints.tensors import find_file
from tensorcast.errors import TensorcastError, first_line, require_count
from tensorcast.files import folder_of, read_json
from tensorcast.models import catalog

MAX_LAYERS = 1024
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
DIMENSIONS = "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size"


def _download(name: str) -> Path:
    try:
        return Path(transformers.utils.cached_file(name, "config.json"))
    except Exception as error:
        near = difflib.get_close_matches(name, list(catalog.MODELS), n=3)
        raise TensorcastError(
            f"{name!r} is no file or folder, is not built in, and the Hub did not give it ({first_line(error)[:160]}); "
            f"pass its config.json, or a built-in model such as {', '.join(near or list(catalog.MODELS)[3:6])}"
        ) from error


def _config_path(name: str) -> Path | None:
    """The config of a model on this machine."""
    path = Path(name).expanduser()
    if os.path.isdir(path):
        return find_file(str(path), "config.json") or path / "config.json"
    local = os.path.exists(path) or name.lower().endswith(".json") or os.path.isabs(path) or name.startswith(".")
    return path if local else None


def _fields_of(model: str | os.PathLike[str], built_in: bool) -> dict[str, Any]:
    """With the quantization that ModelOpt, AutoGPTQ or AutoAWQ may declare in a file of their own."""
    name = os.fspath(model)
    path = _config_path(name)
    if path is None and built_in and (known := catalog.look_up(name)):
        return known
    fields = transformers.PreTrainedConfig._decode_special_floats(read_json(path or _download(name), "config"))
    text = fields.get("text_config")
    declared = fields.get("quantization_config") or (
        text.get("quantization_config") if isinstance(text, dict) else None
    )
    if declared is not None and not isinstance(declared, dict):
        raise TensorcastError(f"the quantization_config of {name} must be a JSON object")
    beside = name if path is None else str(path.parent) if path.name.lower() == "config.json" else None
    for file, method in SIDE_FILES.items():
        if beside and (not declared or declared.get("quant_method") == method) and (side := find_file(beside, file)):
            own = read_json(side, "quantization config")
            nested = own.get("quantization")
            declared = {"quant_method": method, **(nested if isinstance(nested, dict) else own), **(declared or {})}
    return fields | ({"quantization_config": declared} if declared else {})


def _model_type(fields: dict[str, Any]) -> str:
    """A model that brings its own code may still name a class that transformers has."""
    kind, classes = fields.get("model_type"), fields.get("architectures")
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return kind
    for known, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if isinstance(classes, list) and name in classes:
            return known
    raise TensorcastError(
        f"transformers {transformers.__version__} knows no model_type {kind!r} or architectures {classes!r}, and "
        "remote code is never run; upgrade transformers, or build the model and pass it to tensorcast.estimate"
    )


def find_config(model: Any, layers: int | None = None, built_in: bool = True) -> Any:
    """The config of a model's language part, cut to its first `layers` if that is given."""
    if isinstance(model, transformers.PreTrainedConfig):
        fields = model.to_dict()
    elif isinstance(model, str | os.PathLike):
        fields = _fields_of(model, built_in)
    else:
        raise TensorcastError(f"a model is a Hub id, a folder, a config.json or a transformers config, not {model!r}")
    kind = _model_type(fields)
    for part in (fields, fields.get("text_config")):
        count = part.get("num_hidden_layers") if isinstance(part, dict) else None
        if isinstance(count, int) and not 0 < count <= MAX_LAYERS:
            raise TensorcastError(f"num_hidden_layers is {count}; 1 to {MAX_LAYERS} work")
    try:
        whole = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(fields) | {"model_type": kind})
    except Exception as error:
        raise TensorcastError(f"this is no valid {kind} config: {' '.join(str(error).split())[:300]}") from error
    if whole.is_encoder_decoder:
        raise TensorcastError(f"{kind} has an encoder; pass the model and its inputs to tensorcast.estimate")
    config = whole.get_text_config(decoder=True)
    stored = [config.attribute_map.get(name, name) for name in DIMENSIONS] if config is whole else []
    if missing := [
        name for name in stored if name not in fields and isinstance(getattr(type(config), name, None), int)
    ]:
        raise TensorcastError(f"this {kind} config lacks {', '.join(missing)}, and a model's size is never guessed")
    _check_heads(config)
    config.dtype = config.dtype or whole.dtype or torch.bfloat16
    if declared := fields.get("quantization_config"):
        config.quantization_config = declared
    return config if layers is None else _first_layers(config, layers)


def _check_heads(config: Any) -> None:
    heads, shared = (vars(config).get(name) for name in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(shared, int) and (shared < 1 or heads % shared):
        raise TensorcastError(
            f"num_key_value_heads is {shared}, and it must divide num_attention_heads, which is {heads}"
        )


def _first_layers(config: Any, layers: int) -> Any:
    require_count("layers", layers)
    total = config.num_hidden_layers
    if layers > total:
        raise TensorcastError(f"the model has {total} layers, so layers cannot be {layers}")
    for name, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == total and ("layer" in name or "type" in name):
            setattr(config, name, value[:layers])
    config.num_hidden_layers = layers
    return config


def build_model(config: Any, device: str | torch.device) -> Any:
    """A causal language model with random weights, or with none on the meta device."""
    try:
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=config.dtype, trust_remote_code=False
            ).eval()
    except torch.OutOfMemoryError as error:
        raise TensorcastError(f"the model does not fit on {device}; try fewer layers") from error
    except Exception as error:
        problem = f"transformers cannot build a causal language model from this {config.model_type} config"
        raise TensorcastError(f"{problem}: {first_line(error)[:200]}") from error


def load_tokenizer(name: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(folder_of(name), trust_remote_code=False)
    except Exception as error:
        raise TensorcastError(f"cannot load the tokenizer of {name!r}: {first_line(error)[:240]}") from error
