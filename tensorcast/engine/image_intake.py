"""Checks a prompt that is a processor's output, and divides its tensors among its images."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tensorcast.engine.images import Image, PromptImages
from tensorcast.hf import image_checks, vision
from tensorcast.hf.introspection import SLIDING_ATTENTION, forward_parameters
from tensorcast.hf.vision import GRID, PIXELS, TOKEN_TYPES, UnknownImageInputs
from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.weights.adapters import base_model

IDS = "input_ids"
MASK = "attention_mask"
OTHER_MEDIA = "video", "audio", "input_features"  # in the names of a processor's other results
NO_PLACEHOLDERS = "the model has no vision tower whose features replace placeholder tokens"


def _as_tensor(value: Any, name: str, label: str) -> Tensor:
    """Copy a processor's result to the host, so that the caller may reuse its own."""
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor | np.ndarray):
            value = torch.stack([torch.as_tensor(item) for item in value])
        return torch.as_tensor(value).detach().to("cpu", copy=True).contiguous()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TensorcastError(f"{name} of {label} must be a tensor: {first_line(error)}") from error


def _one_row(value: object, name: str, label: str) -> Tensor:
    """Return something that a processor gives for each token, as [tokens]."""
    tensor = _as_tensor(value, name, label)
    if tensor.ndim == 2 and len(tensor) > 1:
        raise TensorcastError(f"{label} is a batch of {len(tensor)}; call the processor once for each prompt")
    if tensor.ndim not in (1, 2) or (tensor.is_floating_point() and tensor.numel()):
        raise TensorcastError(f"{name} of {label} must be one row of integers, not {tensor.dtype} {list(tensor.shape)}")
    return tensor.flatten().long()


def read_mapping(prompt: Mapping[str, object], label: str) -> tuple[list[int], dict[str, Tensor]]:
    """Return the token ids of a tokenizer's or a processor's output, and its other tensors. Padding is dropped."""
    given = {name: value for name, value in prompt.items() if value is not None}
    if IDS not in given:
        raise TensorcastError(f"{label} must be a list of token ids, or a processor's output with {IDS}")
    rows = {name: _one_row(given.pop(name), name, label) for name in (IDS, MASK, *TOKEN_TYPES) if name in given}
    for name, row in rows.items():
        if len(row) != len(rows[IDS]):
            raise TensorcastError(f"{label} has {len(rows[IDS])} tokens, but {len(row)} entries in its {name}")
    kept = rows.pop(MASK, torch.ones_like(rows[IDS])) != 0
    for name in given:
        if any(word in str(name) for word in OTHER_MEDIA):
            raise TensorcastError(f"{label} has {name}, but only images are supported; model.generate takes the others")
    if given and PIXELS not in given:
        raise TensorcastError(f"{label} has {next(iter(given))} but no {PIXELS}")
    token_ids = rows.pop(IDS)[kept].tolist()
    if not given:
        return token_ids, {}
    inputs = {name: _as_tensor(value, name, label) for name, value in given.items()}
    return token_ids, inputs | {name: row[kept][None] for name, row in rows.items()}


def _digest(inputs: Mapping[str, Tensor]) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in sorted(inputs.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _divide(inputs: Mapping[str, Tensor], count: int) -> list[dict[str, Tensor]] | None:
    """Divide tensors among `count` images. Each must have a row for each image, or for each patch of their grids."""
    patches = inputs[GRID].prod(-1).tolist() if GRID in inputs else []
    parts = {}
    for name, tensor in inputs.items():
        if name == PIXELS and len(patches) == count:
            parts[name] = tensor.split(patches)
        elif tensor.ndim and len(tensor) == count:
            parts[name] = tensor.split(1)
        else:
            return None
    return [{name: own[index] for name, own in parts.items()} for index in range(count)]


class ImageIntake:
    """Turns a processor's tensors into `PromptImages`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = base_model(model)
        self._bidirectional: dict[tuple[str, ...], frozenset[str]] = {}  # by the names of the token types

    @property
    def token_id(self) -> int | None:
        """The id of an image's placeholder tokens, if the model has a vision tower."""
        return vision.image_token_id(self._model.config) if vision.has_vision_tower(self._model) else None

    def why_no_image_step(self) -> str | None:
        """Return why the model's prompts, with or without images, cannot run on a step that takes images."""
        if self.token_id is None:
            return NO_PLACEHOLDERS
        text = torch.zeros((1, 4), dtype=torch.long, device="cpu")
        try:
            image_checks.bidirectional_layer_types(self._model, ())
            if vision.has_multimodal_rope(self._model):
                vision.multimodal_positions(self._model, dict.fromkeys((IDS, *TOKEN_TYPES), text))
        except Exception as error:  # from the model's own code, or `UnknownImageInputs`
            return str(error) if isinstance(error, UnknownImageInputs) else f"its code raises {first_line(error)}"
        return None

    def read(self, token_ids: list[int], inputs: Mapping[str, Tensor], label: str) -> PromptImages:
        """Return a prompt's images, or raise if its tokens and its tensors do not go together."""
        if self.token_id is None:
            if PIXELS in forward_parameters(self._model):
                return PromptImages(inputs, [], why_unpageable=NO_PLACEHOLDERS)
            raise TensorcastError(
                f"{label} has images, but this {type(self._model).__name__} has no vision tower; for a checkpoint with "
                "one, pass images=True to tensorcast.load"
            )
        ids = torch.tensor([token_ids])
        (positions,) = np.nonzero(ids[0].numpy() == self.token_id)
        per_image = {name: tensor for name, tensor in inputs.items() if name not in TOKEN_TYPES}
        self._check(per_image, len(positions), label)
        runs = np.split(positions, np.nonzero(np.diff(positions) > 1)[0] + 1)
        parts = _divide(per_image, len(runs))
        if parts is None:
            runs, parts = [positions], [per_image]
        per_token = {IDS: ids} | {name: inputs[name] for name in TOKEN_TYPES if name in inputs}

        images = []
        for run, part in zip(runs, parts, strict=True):
            own = {name: row[:, run[0] : run[-1] + 1] for name, row in per_token.items()}
            images.append(Image(run, part | own, _digest(part | own)))
            self._check_count(images[-1], label)
        found = PromptImages(inputs, images)
        try:
            self._add_attention_and_positions(found, ids, label)
            image_checks.check_embeddings(self._model, {IDS: ids, **inputs})
        except UnknownImageInputs as error:
            found.why_unpageable = str(error)
        return found

    def _check(self, inputs: Mapping[str, Tensor], num_placeholders: int, label: str) -> None:
        parameters = forward_parameters(self._model)
        for name in inputs:
            if name not in parameters:
                raise TensorcastError(f"{label} has {name}, which the model does not take")
        pixels = inputs[PIXELS]
        if pixels.ndim < 2 or not pixels.numel() or not pixels.is_floating_point() or not pixels.isfinite().all():
            raise TensorcastError(f"{PIXELS} of {label} must be finite floats, as the model's processor gives them")
        if not num_placeholders:
            raise TensorcastError(f"{label} has images, but no token {self.token_id} for them; use the chat template")
        if GRID in parameters:
            grid = inputs.get(GRID)
            if grid is None or grid.ndim != 2 or grid.shape[1] != 3 or grid.is_floating_point() or (grid < 1).any():
                raise TensorcastError(f"{label} needs {GRID}, with three sizes for each image")
            if int(grid.prod(-1).sum()) != len(pixels):
                raise TensorcastError(f"{GRID} of {label} does not describe the {len(pixels)} patches of its {PIXELS}")

    def _check_count(self, image: Image, label: str) -> None:
        """Raise if an image has a wrong number of tokens. Where it is not the usual one, the model decides."""
        count = len(image.positions)
        usual = vision.count_image_tokens(self._model.config, image.inputs)
        if usual in (None, count):
            return
        try:
            vision.decoder_keywords(self._model, image.inputs)
        except Exception as error:  # from the model's own code
            raise TensorcastError(f"{label} has {count} image tokens where its pixels give {usual} features") from error

    def _add_attention_and_positions(self, found: PromptImages, ids: Tensor, label: str) -> None:
        names = tuple(name for name in TOKEN_TYPES if name in found.inputs)
        if any(
            not torch.equal(found.inputs[name].ne(0), torch.from_numpy(ids.numpy() == self.token_id)) for name in names
        ):
            raise UnknownImageInputs("its token types mark other tokens than those of its images")
        try:
            if names not in self._bidirectional:
                self._bidirectional[names] = image_checks.bidirectional_layer_types(self._model, names)
            if vision.has_multimodal_rope(self._model):
                found.rope_positions = vision.multimodal_positions(self._model, {IDS: ids, **found.inputs}).numpy()
        except UnknownImageInputs:
            raise
        except Exception as error:  # from the model's own code
            raise TensorcastError(f"the model does not take {label}: {first_line(error)}") from error
        found.bidirectional = self._bidirectional[names]
        if found.bidirectional and any(image.stop - image.start > len(image.positions) for image in found.images):
            raise UnknownImageInputs("its pixels cannot be divided among its images")
        if SLIDING_ATTENTION in found.bidirectional:
            image_checks.check_window(self._model, names, found.min_chunk)
