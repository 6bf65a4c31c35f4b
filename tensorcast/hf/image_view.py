"""A shallow copy of a vision-language model that takes its images' features from a buffer, by each token's row in it.

transformers places features by a boolean mask, whose sizes depend on values, so that could not be one graph. The copy
shares the model's weights, and its code but for the two lines here. Row 0 of the buffer is zeros, and stands for text.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tensorcast._compat.nn_modules import children_of, shallow_copy
from tensorcast.hf.layer_list import layer_list_path
from tensorcast.hf.vision import UnknownImageInputs, copy_to_decoder, deepstack_depth

# The keywords that the copy's `forward` takes. transformers hands keywords that it does not know down to each layer.
FEATURES = "tensorcast_image_features"  # [rows, 1 + deep-stack depth, hidden]
ROWS = "tensorcast_image_rows"  # [tokens]


@functools.cache
def _placing_features(decoder_class: Any, hands_on: bool) -> type:
    """Return a class of decoder that replaces the embeddings of image tokens, and may hand the buffer on."""

    class Decoder(decoder_class):
        def forward(self, *args: object, **kwargs: Any) -> object:
            if ROWS in kwargs:
                features, rows = kwargs[FEATURES], kwargs[ROWS]
                kwargs["inputs_embeds"] = torch.where(rows[:, None] > 0, features[rows, 0], kwargs["inputs_embeds"])
                if not hands_on:
                    del kwargs[FEATURES], kwargs[ROWS]
            return decoder_class.forward(self, *args, **kwargs)

    return Decoder


@functools.cache
def _adding_features(layer_class: Any, depth: int) -> type:
    """Return a class of layer that adds the deep-stack features of one depth to its result."""

    class Layer(layer_class):
        def forward(self, *args: object, **kwargs: Any) -> Tensor:
            hidden_states = layer_class.forward(self, *args, **kwargs)
            return hidden_states + kwargs[FEATURES][kwargs[ROWS], depth] if ROWS in kwargs else hidden_states

    return Layer


def image_view(model: PreTrainedModel) -> nn.Module:
    """Return the copy, whose `forward` also takes FEATURES and ROWS."""
    root, decoder = copy_to_decoder(model)
    depth = deepstack_depth(model)
    decoder.__class__ = _placing_features(decoder.__class__, depth > 0)
    if depth:
        name = layer_list_path(decoder, model.config.get_text_config().num_hidden_layers)
        if name not in children_of(decoder):
            raise UnknownImageInputs("its decoder has no list of layers to add deep-stack features to")
        layers = children_of(decoder)[name] = shallow_copy(getattr(decoder, name))
        for number in range(depth):
            layer = children_of(layers)[str(number)] = shallow_copy(layers[number])
            layer.__class__ = _adding_features(layer.__class__, 1 + number)
    return root
