"""Adapts transformers' `generate` to a prepared model: its KV cache, its masks, its encoder and its own compile."""

import copy
import functools
import inspect
import types
from typing import Any

from transformers import (
    Cache,
    DynamicCache,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    cache_utils,
    masking_utils,
)
from transformers.cache_utils import DynamicLayer
from transformers.generation import GenerationMode

from tensorcast.config.options import Options
from tensorcast.hf import lockstep
from tensorcast.hf.cache_checks import check_caches_are_owned, is_cache, raise_unquantizable
from tensorcast.hf.caches import ATTENTION_LAYERS, cache_keyword, grow_cache, static_cache
from tensorcast.hf.encoders import ENCODER_STEPS, run_encoders
from tensorcast.hf.introspection import CHUNKED_ATTENTION, declares_static_cache, uses_attention_interface

MIN_CAPACITY = 256
PLAIN_MODES = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE
# The values of `cache_implementation` that choose only a layout in the device's memory.
REPLACEABLE_IMPLEMENTATIONS = None, "dynamic", "static", "sliding_window", "hybrid", "hybrid_chunked"
# Layers that are the same in a static and in a dynamic cache. transformers 5.17 has no DummyLayer.
STATE_LAYERS = {getattr(cache_utils, name, None) for name in ("LinearAttentionLayer", "DummyLayer")}


def generate_patches(model: PreTrainedModel, options: Options) -> dict[str, object]:
    """Return, by name, the methods of `generate` that a prepared model replaces."""
    patches: dict[str, object] = {
        "_prepare_cache_for_generation": types.MethodType(prepare_cache, model),
        "_valid_auto_compile_criteria": types.MethodType(_never_compile, model),
    }
    if options.quant is not None:
        step = next(name for name in ENCODER_STEPS if hasattr(model, name))
        patches[step] = functools.partial(run_encoders, model, step)
    if _needs_mask_workaround(model):
        patches["create_masks_for_generate"] = _create_masks
    if options.parallel.has_several_dp_ranks:
        patches["generate"] = types.MethodType(lockstep.generate, model)
    return patches


def _round_capacity(length: int) -> int:
    """Round up to one of eight sizes between powers of two, so that calls of similar length share their graphs."""
    step = max(MIN_CAPACITY, (1 << length.bit_length()) // 16)
    return -(-length // step) * step


def _why_not_static(model: PreTrainedModel, cache: Cache | None, allows_states: bool) -> str | None:
    """Say why a static cache cannot replace the one that transformers made, or return None if it can.

    transformers must declare that the class supports one. Older model code takes the length of the keys for that of
    the text, or has no mask for its sliding window.
    """
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    if cache is None or type(cache) is not DynamicCache:
        return "the model has a cache of its own kind"
    if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
        return "a wrapper builds the model's inputs, as peft's does to add virtual tokens"
    layer_classes = {type(layer) for layer in cache.layers}
    if declares_static_cache(model):
        supported = ATTENTION_LAYERS | STATE_LAYERS if allows_states else ATTENTION_LAYERS
    elif uses_attention_interface(model):
        supported = {DynamicLayer}
    else:
        return f"transformers does not declare that {type(model).__name__} can read a static cache"
    if layer_classes - supported:
        names = sorted(layer_class.__name__ for layer_class in layer_classes - supported)
        return f"the model's cache has a {names[0]}, which cannot be static in this call"
    if layer_classes and layer_classes.isdisjoint(ATTENTION_LAYERS):
        return "the model keeps no keys and values"
    return None


def _why_not_quantized(
    model: PreTrainedModel, config: GenerationConfig, cache: Cache | None, is_assisted: bool
) -> str | None:
    """Say why a quantized cache cannot replace the one that transformers made, or return None if it can."""
    if config.cache_implementation not in REPLACEABLE_IMPLEMENTATIONS:
        return f"cache_implementation={config.cache_implementation!r} asks for another cache"
    cause = _why_not_static(model, cache, allows_states=not is_assisted)  # assisted decoding rolls the cache back
    if cause is None and not model._tensorcast.whole:
        return "the model's forward is not captured as one graph"
    return cause


def prepare_cache(
    model: PreTrainedModel,
    generation_config: GenerationConfig,
    model_kwargs: dict[str, Any],
    generation_mode: GenerationMode,
    batch_size: int,
    max_cache_length: int,
) -> object:
    """Replace `_prepare_cache_for_generation`, and give `generate` a static cache where the model can read one.

    The arguments keep transformers' names, because a model's own `generate` may pass them as keywords. Without
    `kv_cache`, only greedy search and sampling get a static cache, and only if the caller passed and named none.
    Each `generate` comes here before its first token, so this also makes sharded ranks sample alike.
    """
    prepared = model._tensorcast
    config = generation_config
    if config.do_sample and prepared.options.parallel.ranks_per_dp_rank > 1:
        lockstep.seed_alike(model.device, prepared.options.parallel)
    quantizes = bool(prepared.options.kv_cache)
    is_assisted = generation_mode == GenerationMode.ASSISTED_GENERATION or getattr(config, "is_assistant", False)
    draft_room = max(config.prompt_lookup_num_tokens or 0, MIN_CAPACITY) if is_assisted else 0
    capacity = _round_capacity(max_cache_length + draft_room)

    given = [value for value in model_kwargs.values() if is_cache(value)]
    if prepared.requires_quantized_cache:
        check_caches_are_owned(given)
    for cache in given:
        if getattr(cache, "_tensorcast_grows", False):
            grow_cache(cache, capacity)

    def make_default(settings: GenerationConfig) -> object:
        original = type(model)._prepare_cache_for_generation
        return original(model, settings, model_kwargs, generation_mode, batch_size, max_cache_length)

    if given or config.use_cache is False:
        return make_default(config)

    keyword = cache_keyword(model)
    rows = batch_size * max(config.num_beams or 1, config.num_return_sequences or 1)
    if quantizes:
        dynamic = copy.copy(config)
        dynamic.cache_implementation = None
        result = make_default(dynamic)
        keyword = next((name for name, value in model_kwargs.items() if is_cache(value)), keyword)
        cause = _why_not_quantized(model, config, model_kwargs.get(keyword), is_assisted)
        if cause is None:
            model_kwargs[keyword] = static_cache(model, rows, capacity, owned=True)
            return result
        if prepared.requires_quantized_cache:
            raise_unquantizable(cause)
        model_kwargs.pop(keyword, None)

    result = make_default(config)
    if generation_mode in PLAIN_MODES and not is_assisted and config.cache_implementation is None:
        owned = prepared.whole and prepared.options.changes_cache
        for name, cache in model_kwargs.items():
            if is_cache(cache) and _why_not_static(model, cache, allows_states=False) is None:
                model_kwargs[name] = static_cache(model, rows, capacity, owned)
    return result


def _needs_mask_workaround(model: PreTrainedModel) -> bool:
    """Tell whether a model meets a bug of transformers 5.17, which passes its chunked mask an unknown argument."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    parameters = inspect.signature(masking_utils.create_chunked_causal_mask).parameters
    is_overridden = hasattr(type(model), "create_masks_for_generate")
    return CHUNKED_ATTENTION in layer_types and "block_sequence_ids" not in parameters and not is_overridden


def _create_masks(config: PreTrainedConfig, **given: object) -> dict[str, object]:
    """Replace `create_masks_for_generate`, and pass the mask functions only the arguments that all of them take."""
    config = config.get_text_config()
    functions = masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
    arguments = [given[name] for name in ("inputs_embeds", "attention_mask", "past_key_values", "position_ids")]
    return {layer_type: functions[layer_type](config, *arguments) for layer_type in set(config.layer_types)}


def _never_compile(model: PreTrainedModel, *_: object, **__: object) -> bool:
    """Replace `_valid_auto_compile_criteria`, because a prepared model's `forward` is compiled already."""
    return False
