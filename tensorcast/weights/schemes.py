"""The quantization schemes that users can name."""

from typing import NamedTuple


class Scheme(NamedTuple):
    weights: str  # the stored format
    activations: str | None  # None leaves them in the working type


SCHEMES = {
    "fp8": Scheme("fp8", "fp8"),
    "fp8_w8a16": Scheme("fp8", None),
}
