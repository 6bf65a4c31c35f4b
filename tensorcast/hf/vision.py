"""Asks a transformers vision-language model what its text decoder gets for an image.

The model's own `forward` runs up to the call of its decoder, on a shallow copy in which that call only records its
arguments. So the vision tower, the projector and the masks are the model's own, whatever its family.
"""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tensorcast._compat.nn_modules import children_of, shallow_copy
from tensorcast._compat.parameters import parameter_table
from tensorcast.hf.caches import CACHE_KEYWORDS
from tensorcast.weights.freed import FreedParameter

PIXELS = "pixel_values"
GRID = "image_grid_thw"  # each image's patches along time, height and width, where `pixel_values` has a row for each
TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"  # 1 marks a token of an image
DEEPSTACK = "deepstack_visual_embeds"  # features that are added to the image tokens after each of the first layers
# What a decoder may take. The engine's step supplies these, or they do not depend on an image's pixels.
DECODER_PARAMETERS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", "per_layer_inputs"),
    *("use_cache", "logits_to_keep", "labels", "return_dict", "output_attentions", "output_hidden_states"),
    *("output_router_logits", "visual_pos_masks", DEEPSTACK, *CACHE_KEYWORDS),
}


class UnknownImageInputs(Exception):
    """Says why a model's images are more than features in place of some tokens' embeddings."""


class _DecoderReached(Exception):
    """Ends a model's `forward` at the call of its decoder."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        super().__init__()
        self.keywords = keywords


def image_token_id(config: PreTrainedConfig) -> int | None:
    """Return the id of the token that stands in a prompt for each of an image's features."""
    token = getattr(config, "image_token_id", None)
    return token if isinstance(token, int) else None


def has_vision_tower(model: nn.Module) -> bool:
    config = getattr(model, "config", None)
    has_features = any(hasattr(part, "get_image_features") for part in (model, getattr(model, "base_model", None)))
    return has_features and getattr(config, "vision_config", None) is not None and image_token_id(config) is not None


def decoder_path(model: PreTrainedModel) -> str:
    """Return the name of the module that holds the text layers."""
    decoder = model.get_decoder()
    path = next((name for name, module in model.named_modules() if module is decoder), "")
    if not path or hasattr(decoder, "get_image_features"):
        raise UnknownImageInputs("it has no text decoder of its own")
    return path


def _tower_modules(model: PreTrainedModel) -> list[nn.Module]:
    """Return the modules outside the decoder and the output head."""
    text = {model.get_decoder(), model.get_output_embeddings()}
    return [module for _, module in model.named_modules(memo=text)]


def tower_weights(model: PreTrainedModel) -> list[Tensor]:
    """Return the tower's parameters, and its buffers of floats."""
    tensors = [x for part in _tower_modules(model) for x in (*part.parameters(False), *part.buffers(False))]
    return [tensor for tensor in tensors if tensor.is_floating_point() and not tensor.is_meta]


def _snapshot(value: object) -> object:
    """Copy plain data, with an id in place of any other object."""
    if isinstance(value, dict):
        return [(key, _snapshot(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_snapshot, value))
    return value if isinstance(value, int | float | str) else id(value)


def tower_settings(model: PreTrainedModel) -> object:
    """Return a snapshot of what decides the features besides the weights, such as hooks and the active adapters."""
    decoder = model.get_decoder()
    # The modules around the decoder keep the state of the last call, such as the offsets of M-RoPE.
    return _snapshot([vars(module) for module in _tower_modules(model) if decoder not in module.modules()])


def deepstack_depth(model: PreTrainedModel) -> int:
    """Return after how many of the first layers an image adds further features."""
    if DEEPSTACK not in inspect.signature(model.get_decoder().forward).parameters:
        return 0
    indexes = getattr(model.config.vision_config, "deepstack_visual_indexes", ())
    return min(len(indexes), model.config.get_text_config().num_hidden_layers)


def has_multimodal_rope(model: PreTrainedModel) -> bool:
    """Tell whether a token has three positions: in time, in height and in width (M-RoPE)."""
    return hasattr(model.base_model, "get_rope_index")


def multimodal_positions(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the M-RoPE positions [3, tokens] of one prompt. This does not run the vision tower."""
    function = model.base_model.get_rope_index
    parameters = inspect.signature(function).parameters
    positions, _ = function(**{name: value for name, value in inputs.items() if name in parameters})
    if positions.shape != (3, *inputs["input_ids"].shape):
        raise UnknownImageInputs("its RoPE has other positions than time, height and width")
    return positions[:, 0]


def count_image_tokens(config: PreTrainedConfig, inputs: Mapping[str, Tensor]) -> int | None:
    """Return how many features a tower with this config usually gives. Some add more, such as one for each row."""
    vision = config.vision_config
    if GRID in inputs and hasattr(vision, "spatial_merge_size"):
        return int(inputs[GRID].prod(-1).sum()) // vision.spatial_merge_size**2
    if "image_position_ids" in inputs and hasattr(vision, "pooling_kernel_size"):
        return int((inputs["image_position_ids"] != -1).all(-1).sum()) // vision.pooling_kernel_size**2
    each = getattr(config, "mm_tokens_per_image", None)
    return None if each is None else each * len(inputs[PIXELS])


def copy_to_decoder(model: PreTrainedModel) -> tuple[Any, Any]:
    """Return shallow copies of a model and of its decoder, which the first holds. Neither is prepared."""
    root = module = shallow_copy(model)
    patches = vars(root).get("_tensorcast_patches", ())
    for name in [name for name in vars(root) if name in ("forward", *patches) or name.startswith("_tensorcast")]:
        del vars(root)[name]
    for name in decoder_path(model).split("."):
        child = children_of(module)[name] = shallow_copy(getattr(module, name))
        module = child
    return root, module


def _with_readable_table(embedding: nn.Embedding) -> nn.Embedding:
    """Copy an embedding whose weight has been freed, with NaN for it. Images' features should replace those rows."""
    weight = embedding.weight
    copy = shallow_copy(embedding, own_parameters=True)
    unknown = torch.full((), math.nan, dtype=weight.dtype, device=weight.device)
    parameter_table(copy)["weight"] = unknown.expand(weight.shape)
    return copy


def _record_call(*args: object, **keywords: object) -> NoReturn:
    if args or keywords.get("inputs_embeds") is None:
        raise UnknownImageInputs("it does not give its decoder embeddings")
    raise _DecoderReached(keywords)


def decoder_keywords(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """Run a model up to its decoder, and return the keywords of that call."""
    root, decoder = copy_to_decoder(model)
    vars(decoder)["forward"] = _record_call
    children = children_of(decoder)
    for name, child in children.items():
        if isinstance(child, nn.Embedding) and isinstance(child.weight, FreedParameter):
            children[name] = _with_readable_table(child)
    keywords = {}
    for name, value in inputs.items():
        keywords[name] = value.to(model.device, model.dtype if name == PIXELS and value.is_floating_point() else None)
    try:
        with torch.no_grad():
            root.forward(**keywords, use_cache=False)
    except _DecoderReached as reached:
        return reached.keywords
    raise UnknownImageInputs("its forward does not call its decoder")


def image_features(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> Tensor:
    """Run the vision tower. Return [image tokens, 1 + deep-stack depth, hidden]: the embeddings, and what is added."""
    keywords = decoder_keywords(model, inputs)
    embeddings = keywords["inputs_embeds"]
    (rows,) = inputs["input_ids"][0].eq(model.config.image_token_id).nonzero(as_tuple=True)
    added = (keywords.get(DEEPSTACK) or [])[: deepstack_depth(model)]
    return torch.stack([embeddings[0, rows.to(embeddings.device)], *added], 1)
