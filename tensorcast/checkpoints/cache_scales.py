"""Writes and reads the static scales of an FP8 KV cache, which vLLM and transformers use.

Our own cache has a scale for each head of each token, so these only pass through a model on their way to a checkpoint.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tensorcast.checkpoints.schemes import Config
from tensorcast.checkpoints.tensors import Tensors
from tensorcast.weights.adapters import plain_name

CacheScales = dict[str, tuple[Tensor, Tensor]]  # of keys and of values, by the attention module's path
SUFFIXES = "k_scale", "v_scale"
STATIC_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


def kv_cache_scheme(model: PreTrainedModel) -> Config | None:
    """Return the `kv_cache_scheme` of a prepared model that has static scales. vLLM reads only FP8 there."""
    prepared = model._tensorcast
    return STATIC_FP8_CACHE if prepared.cache_scales and prepared.options.kv_cache == "fp8" else None


def cache_scale_tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that belong to `kv_cache_scheme`, by their names in the model."""
    if kv_cache_scheme(model) is None:
        return
    for module, scales in model._tensorcast.cache_scales.items():
        for suffix, scale in zip(SUFFIXES, scales, strict=True):
            yield plain_name(f"{module}.{suffix}"), scale


def read_cache_scales(model: PreTrainedModel, tensors: Tensors) -> CacheScales:
    """Return the scales that `save` wrote, so that the model keeps them when it is saved again."""
    found = {}
    for module, _ in model.named_modules():
        names = [f"{module}.{suffix}" for suffix in SUFFIXES]
        if all(name in tensors for name in names):
            keys, values = (tensors.read(name, 1, dtype=torch.float32) for name in names)
            found[module] = keys, values
    return found
