"""The images of a prompt: where their tokens lie, what identifies them, and where a chunk of the prefill may end."""

import array
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Image:
    """One image of a prompt, or all of them if the processor's tensors cannot be divided among them."""

    positions: np.ndarray  # of its placeholder tokens in the prompt, in order
    inputs: Mapping[str, "Tensor"]  # what the model takes for a prompt of these tokens alone
    digest: bytes  # a SHA-256 hash of those

    @property
    def start(self) -> int:
        return int(self.positions[0])

    @property
    def stop(self) -> int:
        return int(self.positions[-1]) + 1


@dataclass(eq=False)
class PromptImages:
    """What a request has besides its tokens."""

    inputs: Mapping[str, "Tensor"]  # the processor's tensors for the whole prompt, without the ids and their mask
    images: list[Image]
    rope_positions: np.ndarray | None = None  # [3, prompt tokens], in a model with M-RoPE
    bidirectional: frozenset[str] = frozenset()  # the layer types in which an image's tokens all see each other
    why_unpageable: str | None = None
    error: str | None = None  # of the vision tower

    @property
    def rope_offset(self) -> int:
        """What to add to the position of a token after the prompt, to get its M-RoPE positions."""
        positions = self.rope_positions
        return 0 if positions is None else int(positions.max()) + 1 - positions.shape[1]

    @property
    def min_chunk(self) -> int:
        """The tokens of the largest image that must be computed within one step, or 0."""
        return max(len(image.positions) for image in self.images) if self.bidirectional else 0

    def between(self, start: int, stop: int) -> list[Image]:
        """Return the images that lie, at least in part, between two positions."""
        return [image for image in self.images if image.start < stop and start < image.stop]

    def block_salt(self, start: int, stop: int) -> bytes:
        """Return what a block's hash must cover besides its tokens, which are the same for any image."""
        parts = [image.digest + array.array("q", [image.start]).tobytes() for image in self.between(start, stop)]
        return hashlib.sha256(b"".join(parts)).digest() if parts else b""

    def fit_chunk(self, start: int, num_tokens: int, room: int) -> int:
        """Return the length of a chunk that ends inside no image whose tokens see each other.

        A chunk that holds text stops before such an image. One that begins with it takes it whole if the step has
        `room` for that many more prefill tokens, and is otherwise empty.
        """
        stop = start + num_tokens
        for image in self.images if self.bidirectional else ():
            if image.start < stop < image.stop:
                if start < image.start:
                    return image.start - start
                return image.stop - start if image.stop - start <= room else 0
        return num_tokens
