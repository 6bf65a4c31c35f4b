"""Finds the KV cache groups of a model's layers before anything is compiled, or why its cache cannot be paged."""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from tensorcast.engine.kv_cache import CacheTensor, KVCacheLayout
from tensorcast.engine.kv_cache_spec import KVCacheSpec
from tensorcast.engine.pageable import Unpageable
from tensorcast.hf.caches import (
    ATTENTION_LAYERS,
    CACHE_KEYWORDS,
    CONV_STATE,
    INDEX_KEYS,
    INDEXED_LAYER,
    KEYS,
    RECURRENT_LAYERS,
    VALUES,
    LayerTensors,
    probe_kv_shapes,
)
from tensorcast.hf.introspection import (
    CHUNKED_ATTENTION,
    FULL_ATTENTION,
    RECURRENT_LAYER_TYPES,
    SLIDING_ATTENTION,
    SPARSE_LAYER_TYPES,
    builds_mask_for,
    forward_parameters,
)
from tensorcast.hf.long_rope import LONG_ROPE, LongRope, UnknownLongRope, find_long_rope
from tensorcast.utils.errors import first_line

PAGEABLE_LAYER_TYPES = {FULL_ATTENTION, SLIDING_ATTENTION, CHUNKED_ATTENTION, *SPARSE_LAYER_TYPES}
LENGTH_DEPENDENT_ROPES = "dynamic", LONG_ROPE
OTHER_STATE = "its layers keep other state than keys, values and that of the recurrent ops"
STATE_GROUP = "recurrent states"  # in place of a layer type
TOKEN_AXIS = 2  # of keys and values


def _check_masks(model: PreTrainedModel, layer_types: set[str]) -> None:
    """Check that the model's own masks are of the kinds that the paged masks replace."""
    layers = [module for module in model.get_decoder().modules() if getattr(module, "layer_idx", None) is not None]
    config = model.config.get_text_config(decoder=True)
    if any(getattr(part, "is_causal", True) is False for part in (config, *layers)):
        raise Unpageable("it has cross-attention, or other attention that is not causal")
    for layer_type in sorted(layer_types):
        if not builds_mask_for(model, layer_type):
            raise Unpageable(f"its config asks for {layer_type}, for which its code makes no mask")


def _read_rope(model: PreTrainedModel) -> LongRope | None:
    """Return a model's LongRoPE, if it has one. Any other RoPE must not depend on a text's length."""
    rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    if rope.get("rope_type") == LONG_ROPE:
        try:
            return find_long_rope(model)
        except UnknownLongRope as cause:
            raise Unpageable(f"its LongRoPE changes with the longest text in a step, and {cause}") from cause
    for part in rope, *rope.values():  # there may be one for each layer type
        if isinstance(part, dict) and part.get("rope_type") in LENGTH_DEPENDENT_ROPES:
            raise Unpageable(f"its RoPE, of type {part['rope_type']}, changes with the longest text in a step")
    return None


def _probe(find_kv_shapes: Callable[[], list[LayerTensors]], cache_layers: list[object]) -> list[LayerTensors]:
    """Return what each layer keeps of one token, if it can be paged."""
    try:
        layers = find_kv_shapes()
    except Unpageable:
        raise
    except Exception as error:  # from the model's own code, which may expect any kind of cache
        raise Unpageable(f"it does not run on a plain cache of keys and values ({first_line(error)})") from error
    tensors = [pair for layer in layers for pair in layer.items()]
    if not tensors or any(tensor.ndim != (3 if name.startswith(CONV_STATE) else 4) for name, tensor in tensors):
        raise Unpageable(OTHER_STATE)
    if any((KEYS in layer) != (VALUES in layer) for layer in layers):
        raise Unpageable(OTHER_STATE)
    pairs = zip(layers, cache_layers, strict=False)
    if len(layers) != len(cache_layers) or any(type(kind) in ATTENTION_LAYERS and not layer for layer, kind in pairs):
        raise Unpageable("some of its layers keep no keys and values of their own")
    return layers


def _attention_type(cache_layer: object, declared: str | None) -> str:
    """Return the layer type whose mask a layer's attention takes. One that is also recurrent declares another."""
    if declared is not None and type(cache_layer) in (*ATTENTION_LAYERS, INDEXED_LAYER):
        return declared
    return SLIDING_ATTENTION if getattr(cache_layer, "is_sliding", False) else FULL_ATTENTION


def _state_tensor(name: str, example: Tensor, group: int, dtype: torch.dtype) -> CacheTensor:
    """Describe a state as the paged ops take it. transformers keeps one input more than a convolution needs."""
    if name.startswith(CONV_STATE):
        _, channels, width = example.shape
        return CacheTensor(group, (1, width - 1, channels), 0, dtype)
    return CacheTensor(group, (1, *example.shape[1:]), 0, torch.promote_types(dtype, torch.float32))


def cache_argument(model: PreTrainedModel) -> str:
    """Return the keyword by which a model's `forward` takes its cache."""
    parameters = forward_parameters(model)
    names = [name for name in CACHE_KEYWORDS if name in parameters]
    if not names or {"position_ids", "kwargs"}.isdisjoint(parameters):
        raise Unpageable("it takes no KV cache, or no positions")
    declared = inspect.signature(model.forward).parameters
    return next((name for name in names if name in declared), names[0])


def find_cache_layout(
    model: PreTrainedModel, block_size: int, find_kv_shapes: Callable[[], list[LayerTensors]] | None = None
) -> KVCacheLayout:
    """Return the KV cache groups of a model and the tensors of each layer, or raise `Unpageable`.

    `find_kv_shapes` returns what each layer keeps of one token. The default runs the model on the meta device.
    """
    if getattr(model.config, "is_encoder_decoder", False):
        raise Unpageable("it has an encoder")
    cache_argument(model)
    config = model.config.get_text_config(decoder=True)
    cache_layers = DynamicCache(config=model.config).layers
    declared = getattr(config, "layer_types", None) or [None] * len(cache_layers)
    attention_types = list(map(_attention_type, cache_layers, declared))
    has_known_layers = all(
        type(layer) in (*ATTENTION_LAYERS, *RECURRENT_LAYERS, INDEXED_LAYER) for layer in cache_layers
    )
    if not (has_known_layers and PAGEABLE_LAYER_TYPES.issuperset(attention_types)):
        raise Unpageable(OTHER_STATE)
    long_rope = _read_rope(model)
    probed = _probe(find_kv_shapes or functools.partial(probe_kv_shapes, model), cache_layers)
    if any(kind in RECURRENT_LAYER_TYPES and not kept for kind, kept in zip(declared, probed, strict=False)):
        raise Unpageable("its recurrent layers keep their state outside the cache")

    specs = {}
    for examples, cache_layer, layer_type in zip(probed, cache_layers, attention_types, strict=True):
        if KEYS in examples:
            window = getattr(cache_layer, "sliding_window", 0)
            specs[layer_type] = KVCacheSpec(window, chunked=layer_type == CHUNKED_ATTENTION)
    _check_masks(model, set(specs))

    layers: list[dict[str, CacheTensor]] = [{} for _ in probed]
    for layer, examples, layer_type in zip(layers, probed, attention_types, strict=True):
        for name, example in examples.items():
            if name in (KEYS, VALUES, INDEX_KEYS):
                _, heads, _, head_size = example.shape
                layer[name] = CacheTensor(
                    list(specs).index(layer_type), (1, heads, 1, head_size), TOKEN_AXIS, model.dtype
                )
            else:
                specs[STATE_GROUP] = KVCacheSpec(recurrent=True)
                layer[name] = _state_tensor(name, example, len(specs) - 1, model.dtype)
    return KVCacheLayout(list(specs.values()), list(specs), layers, block_size, long_rope=long_rope)
