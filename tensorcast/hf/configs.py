"""Builds a transformers config and model from a Hub id, a folder or a file. It runs no remote code or pickle."""

import contextlib
import copy
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tensorcast.hf.config_keys import check_config_keys
from tensorcast.hf.fields import ADAPTER_FIELD, find_fields
from tensorcast.utils.errors import TensorcastError, first_line, require_count

MAX_LAYERS = 1024
POSITION_LIMITS = "max_position_embeddings", "max_seq_len", "max_target_positions"
EXPERTS = "num_experts", "num_local_experts", "n_routed_experts"
DIMENSIONS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "vocab_size",
    "num_key_value_heads",
    *EXPERTS,
    "num_experts_per_tok",
    "moe_intermediate_size",
)


def _model_type(fields: dict[str, Any]) -> str:
    """Return the model type. A model that brings its own code may still name a class that transformers has."""
    kind = fields.get("model_type")
    classes = fields.get("architectures")
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return kind
    for known, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if isinstance(classes, list) and name in classes:
            return known
    raise TensorcastError(
        f"transformers {transformers.__version__} knows no model_type {kind!r} or architectures {classes!r}, and "
        "remote code is never run; upgrade transformers, or build the model and pass it to tensorcast.estimate"
    )


def find_config(model: object, layers: int | None = None, built_in: bool = True) -> PreTrainedConfig:
    """Return the config of a model's language part, cut to its first `layers` if that is given."""
    return parse_config(find_fields(model, built_in), layers)[1]


def parse_config(fields: dict[str, Any], layers: int | None = None) -> tuple[PreTrainedConfig, PreTrainedConfig]:
    """Return the checked config for these fields, and its language part, which may be the config itself."""
    fields = PreTrainedConfig._decode_special_floats(fields)
    kind = _model_type(fields)
    for part in (fields, fields.get("text_config")):
        count = part.get("num_hidden_layers") if isinstance(part, dict) else None
        if isinstance(count, int) and not 0 < count <= MAX_LAYERS:
            raise TensorcastError(f"num_hidden_layers is {count}; 1 to {MAX_LAYERS} work")
    try:
        whole = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(fields) | {"model_type": kind})
    except Exception as error:
        raise TensorcastError(f"this is no valid {kind} config: {' '.join(str(error).split())[:300]}") from error
    check_config_keys(fields, whole)
    if whole.is_encoder_decoder:
        raise TensorcastError(f"{kind} has an encoder; pass the model and its inputs to tensorcast.estimate")
    config = whole.get_text_config(decoder=True)
    missing = defaulted_sizes(fields, config)
    if missing and (config is whole or set(missing) >= set(DIMENSIONS[:3])):
        raise TensorcastError(f"this {kind} config lacks {', '.join(missing)}, and a model's size is never guessed")
    _check_sizes(config)
    whole.dtype = config.dtype = config.dtype or whole.dtype or torch.bfloat16
    if fields.get("quantization_config"):
        config.quantization_config = fields["quantization_config"]
    for name in "tensorcast", ADAPTER_FIELD:
        if name in fields:
            setattr(config, name, fields[name])
    return whole, config if layers is None else _first_layers(config, layers)


def defaulted_sizes(fields: dict[str, Any], config: PreTrainedConfig) -> list[str]:
    """Return the sizes that the fields leave to the class's defaults. transformers omits those in a nested config."""
    given = {name for part in (fields, *fields.values()) if _describes(part, fields, config) for name in part}
    stored = {config.attribute_map.get(name, name) for name in given}
    names = dict.fromkeys(config.attribute_map.get(name, name) for name in DIMENSIONS)
    return [name for name in names if name not in stored and isinstance(getattr(type(config), name, None), int)]


def _describes(part: object, fields: dict[str, Any], config: PreTrainedConfig) -> bool:
    """Tell whether a part of the fields belongs to the language model's config."""
    if not isinstance(part, dict):
        return False
    return part is fields or part is fields.get("text_config") or part.get("model_type") == config.model_type


def position_limit(config: PreTrainedConfig) -> int | None:
    """Return the longest text that a model takes, if it has a limit. RoPE scaling may extend the config's count."""
    config = config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) or 0 for name in POSITION_LIMITS)
    limit = next((limit for limit in limits if limit > 0), None)  # -1 means no limit
    rope = getattr(config, "rope_parameters", None) or {}
    if not limit or rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return limit
    trained = rope.get("original_max_position_embeddings") or limit
    return max(limit, int(trained * (rope.get("factor") or 1)))


def _check_sizes(config: PreTrainedConfig) -> None:
    sizes = {name: value for name, value in vars(config).items() if type(value) is int}
    for name in {"hidden_size", "num_attention_heads", "vocab_size"} & set(sizes):
        require_count(f"the config's {name}", sizes[name])
    experts = max(sizes.get(name, 0) for name in EXPERTS)
    if 0 < experts < sizes.get("num_experts_per_tok", 0):
        raise TensorcastError(f"num_experts_per_tok is {sizes['num_experts_per_tok']}, and there are {experts} experts")
    heads = vars(config).get("num_attention_heads")
    kv_heads = vars(config).get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(kv_heads, int) and (kv_heads < 1 or heads % kv_heads):
        raise TensorcastError(
            f"num_key_value_heads is {kv_heads}, and it must divide num_attention_heads, which is {heads}"
        )


def _first_layers(config: PreTrainedConfig, layers: int) -> PreTrainedConfig:
    require_count("layers", layers)
    total = config.num_hidden_layers
    if layers > total:
        raise TensorcastError(f"the model has {total} layers, so layers cannot be {layers}")
    for name, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == total and ("layer" in name or "type" in name):
            setattr(config, name, value[:layers])
    overrides = config.to_dict().get("per_layer_config")
    config.num_hidden_layers = layers
    if overrides:
        config.per_layer_config = {number: fields for number, fields in overrides.items() if int(number) < layers}
    return config


class _SkipInitialization(TorchFunctionMode):
    """Skips random initialization, which does nothing to a meta tensor and takes half the time of building a model."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        _: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (torch.nn.init.kaiming_uniform_, torch.nn.init.uniform_, torch.nn.init.normal_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def _unlisted_causal_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """Find the causal model for a decoder's config, which transformers lists only under the whole model's config."""
    family = importlib.import_module(type(config).__module__.rpartition(".")[0] or "transformers")
    classes = (getattr(family, name, None) for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    return next((kind for kind in classes if getattr(kind, "config_class", None) is type(config)), None)


def has_causal_class(config: PreTrainedConfig) -> bool:
    """Tell whether transformers has a class that generates text for a language model's config."""
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _unlisted_causal_class(config) is not None


def takes_images(config: PreTrainedConfig) -> bool:
    """Tell whether a config is that of a model with a vision tower, which generates text."""
    has_tower = getattr(config, "vision_config", None) is not None
    return has_tower and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def build_model(
    config: PreTrainedConfig,
    device: str | torch.device,
    auto_class: type[PreTrainedModel] = transformers.AutoModelForCausalLM,
) -> PreTrainedModel:
    """Build a causal language model with random weights, or with none on the meta device."""
    try:
        with torch.device(device), _SkipInitialization() if device == "meta" else contextlib.nullcontext():
            if auto_class is transformers.AutoModelForCausalLM and type(config) not in auto_class._model_mapping:
                model_class = _unlisted_causal_class(config)
                if model_class is not None:
                    return model_class._from_config(config, dtype=config.dtype).eval()
            return auto_class.from_config(config, dtype=config.dtype, trust_remote_code=False).eval()
    except torch.OutOfMemoryError as error:
        raise TensorcastError(f"the model does not fit on {device}; try fewer layers") from error
    except Exception as error:
        problem = f"transformers cannot build a causal language model from this {config.model_type} config"
        raise TensorcastError(f"{problem}: {first_line(error)[:200]}") from error
