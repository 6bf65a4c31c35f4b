"""Runs the vision tower when a step first needs an image, and fills that step's image inputs."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tensorcast.engine.image_step import (
    FEATURE_ROWS,
    FIRST_GROUP_ROW,
    FIRST_ROPE_ROW,
    IMAGE_DATA,
    IMAGE_FEATURES,
    ImageLayout,
)
from tensorcast.engine.images import Image, PromptImages
from tensorcast.engine.kv_cache import KVCacheLayout
from tensorcast.engine.paged_forward import POSITIONS, REQ_INDICES
from tensorcast.engine.scheduler import ScheduledRequest
from tensorcast.engine.transfer import Transfers
from tensorcast.hf import vision
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.utils.errors import first_line

KEPT_FEATURE_BYTES = 2**28  # of images that are done with, for a request that repeats one or is computed again

FeatureKey = tuple[str, bytes]  # a request's `cache_salt`, and the digest of an image


class ImageRunner:
    """Owns the static image inputs of the steps, which hold up to `max_tokens`, and the features of recent images."""

    def __init__(
        self, prepared: Prepared, layout: KVCacheLayout, max_tokens: int, max_num_reqs: int, transfers: Transfers
    ) -> None:
        self._prepared = prepared
        self._layout = ImageLayout.of(prepared.model)
        self._layer_types = layout.layer_types
        self._transfers = transfers
        self._num_rows = FIRST_GROUP_ROW + len(layout.specs)
        self._rope_offsets = np.zeros(max_num_reqs, np.int64)  # by each running request's row of the block tables
        self._recent: OrderedDict[FeatureKey, Tensor] = OrderedDict()  # the least recently used first
        device = transfers.device
        with torch.inference_mode(False):
            shape = 1 + max_tokens, *self._layout.feature_shape
            self._features = torch.zeros(shape, dtype=self._layout.dtype, device=device)
            self._data = torch.zeros(self._num_rows * max_tokens, dtype=torch.long, device=device)
        self.fixed = {IMAGE_FEATURES: self._features}

    def varying(self, num_tokens: int) -> dict[str, Tensor]:
        """Return the views of the static inputs for a step of this size."""
        return {IMAGE_DATA: self._data[: self._num_rows * num_tokens].view(self._num_rows, num_tokens)}

    def forget(self) -> None:
        """Drop all features, because the tower's weights may have changed."""
        self._recent.clear()

    def admit(self, parts: Sequence[ScheduledRequest]) -> None:
        for part in parts:
            images = part.request.images
            self._rope_offsets[part.req_index] = 0 if images is None else images.rope_offset

    def fill(self, token_data: np.ndarray, parts: Sequence[ScheduledRequest]) -> None:
        """Upload the image inputs of a step. Padding gets those of the token that it repeats."""
        positions, req_indices = token_data[POSITIONS], token_data[REQ_INDICES]
        data = np.zeros((self._num_rows, len(positions)), np.int64)
        data[FIRST_ROPE_ROW:FIRST_GROUP_ROW] = positions + self._rope_offsets[req_indices]
        data[FIRST_GROUP_ROW:] = positions
        next_row = 1
        unfinished = set()
        for part in parts:
            prompt = part.request.images
            if prompt is None or part.start >= part.request.num_prompt_tokens:
                continue
            (tokens,) = np.nonzero((req_indices == part.req_index) & (positions < part.request.num_prompt_tokens))
            if prompt.rope_positions is not None:
                data[FIRST_ROPE_ROW:FIRST_GROUP_ROW, tokens] = prompt.rope_positions[:, positions[tokens]]
            for image in prompt.between(part.start, part.stop):
                first, last = np.searchsorted(image.positions, (part.start, part.stop))
                key = part.request.cache_salt, image.digest
                self._features[next_row : next_row + last - first] = self._features_of(key, image, prompt)[first:last]
                own = tokens[np.isin(positions[tokens], image.positions)]
                data[FEATURE_ROWS, own] = next_row + np.searchsorted(image.positions, positions[own]) - first
                next_row += last - first
                for group, layer_type in enumerate(self._layer_types):
                    if layer_type in prompt.bidirectional:
                        data[FIRST_GROUP_ROW + group, own] = image.stop - 1
                if image.stop > part.stop:
                    unfinished.add(key)
        if next_row > 1:
            self._evict(unfinished)
        self._transfers.upload(data, self.varying(len(positions))[IMAGE_DATA])

    def _features_of(self, key: FeatureKey, image: Image, prompt: PromptImages) -> Tensor:
        """Return an image's features. If the tower fails they are NaN, which ends that request and no other."""
        features = self._recent.pop(key, None)
        if features is None and prompt.error is None:
            try:
                with self._prepared.lock:
                    features = vision.image_features(self._prepared.model, image.inputs)
            except Exception as error:  # from the model's own code
                prompt.error = first_line(error)
        if features is None:
            return self._features.new_full((), math.nan).expand(len(image.positions), *self._layout.feature_shape)
        self._recent[key] = features
        return features

    def _evict(self, unfinished: set[FeatureKey]) -> None:
        done = [key for key in self._recent if key not in unfinished]
        kept_bytes = sum(self._recent[key].nbytes for key in done)
        for key in done:
            if kept_bytes > KEPT_FEATURE_BYTES:
                kept_bytes -= self._recent.pop(key).nbytes
