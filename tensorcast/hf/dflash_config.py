"""Reads a DFlash draft's config, as z-lab's checkpoints or transformers' own assistant models have it."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from tensorcast.hf.configs import parse_config
from tensorcast.hf.introspection import FULL_ATTENTION, SLIDING_ATTENTION
from tensorcast.utils.errors import TensorcastError, require_choice, require_count

DEFAULT_BLOCK_SIZE = 16
MAX_BLOCK_SIZE = 128
# The fields of a draft that say the same in a Qwen3 config, whose layers a draft has.
LAYER_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "hidden_act", "rms_norm_eps", "attention_bias", "max_position_embeddings", "layer_types"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
)


def _target_layer_ids(fields: Mapping[str, Any], target_layers: int, origin: str) -> list[int]:
    """Return the layers whose results the draft reads. Unnamed ones are spread from the second to the third last."""
    trained_for = fields.get("num_target_layers")
    ids = fields.get("target_layer_ids")
    if ids is None and trained_for == target_layers:
        count = fields["num_hidden_layers"]
        spread = (round(1 + number * (target_layers - 4) / (count - 1)) for number in range(count))
        ids = [target_layers // 2] if count == 1 else list(spread)
    if not (isinstance(ids, list | tuple) and ids and all(type(n) is int and 0 <= n < target_layers for n in ids)):
        raise TensorcastError(
            f"target_layer_ids in {origin} must list some of the model's {target_layers} layers: {ids}"
        )
    return list(ids)


def _window(fields: Mapping[str, Any], origin: str) -> int | None:
    """Return how many positions a token of a sliding layer sees up to its own, if there is such a layer."""
    layer_types = fields.get("layer_types")
    if not isinstance(layer_types, list) or SLIDING_ATTENTION not in layer_types:
        return None
    window: Any = fields.get("sliding_window") or fields.get("swa_window_size")
    require_count(f"sliding_window in {origin}", window)
    return window if "dflash_config" in fields else window + 1  # transformers counts the distance


def dflash_config(fields: Mapping[str, Any], target: PreTrainedConfig, origin: str) -> PreTrainedConfig:
    """Return a Qwen3 config for the draft's layers, with its own fields, or raise if it cannot draft for `target`."""
    nested = fields.get("dflash_config")
    fields = {**fields, **nested} if isinstance(nested, dict) else fields
    if "speculators_config" in fields:
        raise TensorcastError(f"{origin} is in the speculators format, which is not read; use the original draft")
    if "mask_token_id" not in fields:
        raise TensorcastError(f"{origin} has no mask_token_id, so it is no DFlash draft; a whole model is a 'draft'")
    window = _window(fields, origin)
    layers = {name: fields[name] for name in LAYER_FIELDS if fields.get(name) is not None}
    if isinstance(layers.get("hidden_size"), int) and layers.get("num_attention_heads"):
        layers.setdefault("head_dim", layers["hidden_size"] // layers["num_attention_heads"])
    layers |= {"vocab_size": target.vocab_size, "sliding_window": window, "use_sliding_window": window is not None}
    config: Any = parse_config({"model_type": "qwen3", **layers})[1]
    if config.hidden_size != target.hidden_size:
        raise TensorcastError(
            f"{origin} drafts for a model of width {config.hidden_size}, and this one has {target.hidden_size}"
        )
    for layer_type in config.layer_types:
        require_choice(f"layer type in {origin}", layer_type, (FULL_ATTENTION, SLIDING_ATTENTION))

    config.target_layer_ids = _target_layer_ids(fields, target.num_hidden_layers, origin)
    config.mask_token_id = fields["mask_token_id"]
    require_count(f"mask_token_id in {origin}", config.mask_token_id, 0, target.vocab_size - 1)
    config.block_size = fields.get("block_size", DEFAULT_BLOCK_SIZE)
    require_count(f"block_size in {origin}", config.block_size, 2, MAX_BLOCK_SIZE)
    is_causal = fields.get("is_causal", fields.get("causal"))
    if is_causal is None:
        config.causal_layer_types = [SLIDING_ATTENTION] if "dflash_config" in fields else []
    else:
        config.causal_layer_types = [FULL_ATTENTION, SLIDING_ATTENTION] if is_causal else []
    return config
