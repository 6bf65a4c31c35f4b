"""Reads the files of `--image`, and makes one prompt of them and a text with the model's processor."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorcast.utils.errors import TensorcastError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS_OF_16_BITS = "PNG", "PPM"  # Pillow may open their 16-bit pixels in its 32-bit mode


def _in_8_bits(image: "Image", file_format: str | None) -> "Image":
    """Scale 16-bit grey to 8 bits. Pillow's own conversion clips, which leaves nearly every pixel white."""
    if image.mode == "F" or (image.mode == "I" and file_format not in FORMATS_OF_16_BITS):
        raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if not image.mode.startswith("I"):
        return image
    wide = image.convert("I")
    grey = wide.point([value >> 8 for value in range(2**16)], "L")
    if "transparency" in image.info:
        clear = grey.info.pop("transparency")
        grey.putalpha(wide.point([0 if value == clear else 255 for value in range(2**16)], "L"))
    return grey


def read_image(name: str) -> "Image":
    """Return a local image in RGB as a viewer shows it: turned as its EXIF data says, and on white where it is clear.

    This does not import torch.
    """
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise TensorcastError("--image needs Pillow; pip install pillow") from error
    try:
        with Image.open(Path(name).expanduser()) as stored:
            image = _in_8_bits(ImageOps.exif_transpose(stored), stored.format)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:  # Pillow's decoders raise errors of many classes
        raise TensorcastError(f"cannot read the image {name}: {first_line(error)}") from error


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
