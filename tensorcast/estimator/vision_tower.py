"""Separates the vision tower from a call of a vision-language model with images, so that both can be estimated.

The tower's sizes depend on the values of its integer inputs, such as an image's grid, which the meta device drops.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from tensorcast.estimator.known_values import RecordedCall, is_known, record_call
from tensorcast.hf import vision
from tensorcast.utils.errors import TensorcastError, first_line

NOTE = (
    "The vision tower is estimated as one compiled graph, without the work on the images' integer positions. "
    "tensorcast.generate runs it eagerly, which is slower."
)


class ImageCall(NamedTuple):
    """The keywords of a call with images."""

    text: dict[str, object]  # for the same call without them
    tower: dict[str, Tensor]  # for the model's code up to its decoder


def split_image_call(function: object, args: Sequence[object], kwargs: Mapping[str, Any]) -> ImageCall | None:
    """Divide the arguments of a vision-language model's call, or return None for any other call."""
    if not isinstance(function, nn.Module) or kwargs.get(vision.PIXELS) is None or len(args) > 1:
        return None
    if not vision.has_vision_tower(function):
        return None
    named = {name: value for name, value in kwargs.items() if value is not None}
    if args:
        named["input_ids"] = args[0]
    if not all(isinstance(named.get(name), Tensor) for name in ("input_ids", vision.PIXELS)):
        return None
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    of_images = {name: value for name, value in tensors.items() if name not in vision.DECODER_PARAMETERS}
    tower = {"input_ids": named["input_ids"], **of_images}
    for name, value in tower.items():
        if not value.is_floating_point() and not is_known(value):
            raise TensorcastError(f"{name} decides the sizes of the images, so it cannot be on the meta device")
    text = {name: value for name, value in named.items() if name not in of_images}
    return ImageCall(text, tower)


def record_tower(meta_model: Any, inputs: Mapping[str, Tensor]) -> RecordedCall:
    """Return the work of a model before its decoder."""
    inputs = {name: value.cpu().clone() if is_known(value) else value.to("meta") for name, value in inputs.items()}

    def features() -> list[object]:
        keywords = vision.decoder_keywords(meta_model, inputs)
        return [keywords["inputs_embeds"], keywords.get(vision.DEEPSTACK)]

    try:
        return record_call(features, meta_model)
    except Exception as error:  # from the model's own code
        raise TensorcastError(f"the vision tower cannot be estimated for these inputs: {first_line(error)}") from error
