"""The inputs that a step with images has besides those of `StepTensors`, and how they reach the model."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tensorcast._compat.fake_tensors import make_dynamic
from tensorcast.hf import vision
from tensorcast.hf.image_view import FEATURES, ROWS

# Their sources.
IMAGE_DATA = "<image data>"
IMAGE_FEATURES = "<image features>"

# The rows of the image data. After these, each KV cache group has a row with the last position that each token sees.
FEATURE_ROWS, FIRST_ROPE_ROW, FIRST_GROUP_ROW = 0, 1, 4
TRACED_FEATURE_ROWS = 43  # a size that no other input is traced at


class ImageTensors(NamedTuple):
    features: Tensor  # [rows, 1 + deep-stack depth, hidden]; row 0 is zeros, and stands for text
    data: Tensor  # [rows, tokens] in int64


@dataclass(frozen=True)
class ImageLayout:
    """The form of a model's `ImageTensors`."""

    feature_shape: tuple[int, int]
    dtype: torch.dtype
    has_multimodal_rope: bool

    @classmethod
    def of(cls, model: PreTrainedModel) -> "ImageLayout":
        shape = 1 + vision.deepstack_depth(model), model.config.get_text_config().hidden_size
        return cls(shape, model.dtype, vision.has_multimodal_rope(model))

    def example(self, num_groups: int, num_tokens: int, device: torch.device) -> ImageTensors:
        """Return inputs whose numbers of rows and of tokens Dynamo will make symbolic."""
        with torch.inference_mode(False):
            features = torch.zeros((TRACED_FEATURE_ROWS, *self.feature_shape), dtype=self.dtype, device=device)
            data = torch.zeros((FIRST_GROUP_ROW + num_groups, num_tokens), dtype=torch.long, device=device)
        make_dynamic(features, [0])
        make_dynamic(data, [1])
        return ImageTensors(features, data)

    def keywords(self, tensors: ImageTensors) -> dict[str, Tensor]:
        """Return the keywords for the `forward` of an `image_view`."""
        keywords = {FEATURES: tensors.features, ROWS: tensors.data[FEATURE_ROWS]}
        if self.has_multimodal_rope:
            keywords["position_ids"] = tensors.data[FIRST_ROPE_ROW:FIRST_GROUP_ROW, None]
        return keywords


def last_visible_positions(tensors: ImageTensors, group: int) -> Tensor:
    """Return the last position that each token attends to in a KV cache group: its own, or the last of its image."""
    return tensors.data[FIRST_GROUP_ROW + group]
