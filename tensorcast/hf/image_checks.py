"""Checks that all that a model does for an image is what the engine's step does, by running it up to its decoder.

The step replaces the embeddings of the image's placeholder tokens, and may let those tokens see each other.
"""

import inspect
import weakref
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tensorcast.hf.introspection import FULL_ATTENTION, SLIDING_ATTENTION
from tensorcast.hf.vision import DECODER_PARAMETERS, TOKEN_TYPES, UnknownImageInputs, decoder_keywords
from tensorcast.weights.freed import FreedParameter

TWO_IMAGES = [0, 1, 1, 0, 1, 1]  # as token types
LATER_IN_OWN_IMAGE = [[1, 2], [4, 5]]  # pairs of a query and a key
KEPT_NEIGHBOURS = 4  # on each side of a special token

# For each model, the special tokens of the prompts that have passed `check_embeddings`.
_checked_tokens: weakref.WeakKeyDictionary[PreTrainedModel, set[int]] = weakref.WeakKeyDictionary()


def _visible_keys(mask: object, tokens: int) -> Tensor:
    """Return a mask as booleans [queries, keys]."""
    if mask is None or (isinstance(mask, Tensor) and mask.ndim == 2):
        return torch.ones(tokens, tokens, dtype=torch.bool, device="cpu").tril()
    if not isinstance(mask, Tensor):
        raise UnknownImageInputs("its attention masks are not tensors")
    return (mask if mask.dtype == torch.bool else mask.eq(0))[0, 0].cpu()


def _masks_for(model: PreTrainedModel, type_names: tuple[str, ...], token_types: list[int]) -> dict[str, Tensor]:
    """Return each layer type's visible keys in a prompt with these token types."""
    types = torch.tensor([token_types])
    keywords = decoder_keywords(model, {"input_ids": torch.zeros_like(types), **dict.fromkeys(type_names, types)})
    positions = keywords.get("position_ids")
    if positions is not None and positions.flatten()[: len(token_types)].tolist() != list(range(len(token_types))):
        raise UnknownImageInputs("its positions do not count from 0")
    masks = keywords.get("attention_mask")
    by_type = masks if isinstance(masks, Mapping) else dict.fromkeys((FULL_ATTENTION, SLIDING_ATTENTION), masks)
    return {layer_type: _visible_keys(mask, len(token_types)) for layer_type, mask in by_type.items()}


def bidirectional_layer_types(model: PreTrainedModel, type_names: tuple[str, ...]) -> frozenset[str]:
    """Return the layer types in which an image's tokens all see each other, given these kinds of token type ids.

    Raises `UnknownImageInputs` if the decoder takes more for an image than the engine's step gives it.
    """
    parameters = inspect.signature(model.get_decoder().forward).parameters
    named = [name for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD]
    unknown = [name for name in named if name not in DECODER_PARAMETERS]
    if unknown:
        raise UnknownImageInputs(f"its decoder takes {unknown[0]}")
    masks = _masks_for(model, type_names, TWO_IMAGES)
    later_keys = {layer_type: mask.triu(1).nonzero().tolist() for layer_type, mask in masks.items()}
    if any(pairs not in ([], LATER_IN_OWN_IMAGE) for pairs in later_keys.values()):
        raise UnknownImageInputs("its tokens see later ones outside their own image")
    return frozenset(layer_type for layer_type, pairs in later_keys.items() if pairs)


def check_window(model: PreTrainedModel, type_names: tuple[str, ...], image_tokens: int) -> None:
    """Check that the sliding window limits how far back, but not how far ahead, an image's tokens see each other."""
    window = getattr(model.config.get_text_config(), "sliding_window", None)
    if not window or image_tokens <= window:
        return
    mask = _masks_for(model, type_names, [1] * (window + 1))[SLIDING_ATTENTION]
    if (~mask).nonzero().tolist() != [[window, 0]]:
        raise UnknownImageInputs("its sliding window is another one within an image")


def _special_tokens(config: PreTrainedConfig) -> set[int]:
    """Return the token ids that a config names. A model's code can single out no others."""
    fields = [value for name, value in vars(config).items() if "token_id" in name or "token_index" in name]
    values = [value for field in fields for value in (field if isinstance(field, list | tuple) else [field])]
    return {value for value in values if isinstance(value, int)}


def _without_long_text(inputs: Mapping[str, Tensor], special: set[int]) -> dict[str, Tensor]:
    """Return the ids and the types of the tokens near a special one. The masks of a whole prompt could be huge."""
    is_special = torch.isin(inputs["input_ids"], torch.tensor(list(special), device="cpu"))
    is_near = F.max_pool1d(is_special.float(), 2 * KEPT_NEIGHBOURS + 1, stride=1, padding=KEPT_NEIGHBOURS)[0] > 0
    return {name: inputs[name][:, is_near] for name in ("input_ids", *TOKEN_TYPES) if name in inputs}


def check_embeddings(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> None:
    """Check that a prompt's images replace the embeddings of their placeholders, and change no others.

    This runs the vision tower, and so only for a prompt with a special token that no earlier one had.
    """
    special = _special_tokens(model.config).intersection(inputs["input_ids"][0].tolist())
    checked = _checked_tokens.setdefault(model, set())
    if special <= checked:
        return
    text_inputs = _without_long_text(inputs, special)
    try:
        (with_images,) = decoder_keywords(model, {**inputs, **text_inputs})["inputs_embeds"]
        (without,) = decoder_keywords(model, text_inputs)["inputs_embeds"]
    except UnknownImageInputs:
        raise
    except Exception:  # from the tower, which will fail again and end the request
        return
    is_image = text_inputs["input_ids"][0].eq(model.config.image_token_id).to(without.device)
    has_same_tokens = with_images.shape == without.shape
    if not (has_same_tokens and with_images[~is_image].allclose(without[~is_image], 0, 0, equal_nan=True)):
        raise UnknownImageInputs("they change the embeddings of other tokens than their placeholders")
    is_freed = isinstance(getattr(model.get_input_embeddings(), "weight", None), FreedParameter)
    if is_freed and with_images[is_image].isnan().any():
        raise UnknownImageInputs("their features are added to embeddings that are sharded or quantized")
    checked |= special
