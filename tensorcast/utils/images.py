"""Decodes an image file with Pillow, which is optional. Nothing here imports torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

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


def decode_image(
    file: Path | IO[bytes], label: str, formats: Sequence[str] | None = None, max_pixels: int | None = None
) -> "Image":
    """Return an image in RGB as a viewer shows it: turned as its EXIF data says, and on white where it is clear."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise TensorcastError("images need Pillow; pip install pillow") from error
    try:
        with Image.open(file, formats=None if formats is None else list(formats)) as stored:
            if max_pixels is not None and stored.width * stored.height > max_pixels:
                raise ValueError(f"it has {stored.width} x {stored.height} pixels, and {max_pixels:,} are left for it")
            image = _in_8_bits(ImageOps.exif_transpose(stored), stored.format)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:  # Pillow's decoders raise errors of many classes
        is_other_format = formats and isinstance(error, Image.UnidentifiedImageError)
        cause = f"it is none of {', '.join(formats or ())}" if is_other_format else first_line(error)
        raise TensorcastError(f"cannot read {label}: {cause}") from error
