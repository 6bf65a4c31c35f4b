"""Reads the files of `--image`, and makes one prompt of them and a text with the model's processor."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.utils.images import decode_image

if TYPE_CHECKING:
    from PIL.Image import Image


def read_image(name: str) -> "Image":
    """Return a local image in RGB. This does not import torch."""
    return decode_image(Path(name).expanduser(), f"the image {name}")


def encode_with_images(processor: Any, text: str, images: Sequence["Image"], chat: bool) -> Mapping[str, object]:
    """Return the processor's output for the images and then the text. Without `chat`, the text must place them."""
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    try:
        if not chat:
            return processor(text=text, images=list(images), return_tensors="pt")
        settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template([{"role": "user", "content": content}], **settings)
    except Exception as error:  # processors and templates raise errors of many classes
        raise TensorcastError(f"the model's processor refuses the prompt: {first_line(error)}") from error
