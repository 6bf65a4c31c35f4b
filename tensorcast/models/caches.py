"""Static KV caches for transformers models, and the hook that gives one to `generate`."""

import inspect
import weakref
from typing import Any

import torch
from transformers import DynamicCache, StaticCache, masking_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer
from transformers.generation import GenerationMode

from tensorcast.models.meta import meta_copies
from tensorcast.weights.owned import OwnedCache, hollow

MIN_CAPACITY = 256
CACHE_KEYWORDS = "cache", "past_key_values", "cache_params", "state"

_probed: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def cache_keyword(model: Any) -> str:
    takes = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_KEYWORDS if name in takes), "past_key_values")


def _guessed(model: Any) -> list[Any]:
    """For a model that needs tensors' values: transformers' reading of the config. Without it, a call allocates."""
    shape, count = model._get_static_cache_init_shape(), model.config.get_text_config(decoder=True).num_hidden_layers
    sizes = [size if isinstance(size, list) else [size] * count for size in shape or ()]
    return [[torch.empty(1, heads, 1, size, device="meta")] * 2 for heads, size in zip(*sizes, strict=True)]


def _run_one_token(twin: Any, cache: Any, batch: int) -> Any:
    """On a meta copy of a model, whose config this changes."""
    vars(twin.config)["pad_token_id"] = None  # or it looks for padding
    twin.config._experts_implementation = "batched_mm"  # the grouped product takes only bf16 on meta
    with torch.no_grad():
        ids = torch.zeros((batch, 1), dtype=torch.long, device="meta")
        return twin(ids, use_cache=True, **{cache_keyword(twin): cache})


def has_states(cache: Any) -> bool:
    """Whether some layer tells the start of a text from its later steps."""
    return any(hasattr(layer, "has_previous_state") for layer in cache.layers)


def start_states(model: Any, cache: Any, batch: int, started: bool) -> None:
    """Give a meta cache whatever its layers keep besides keys and values, as it is before a text or within one."""
    if any(type(layer) is not StaticLayer for layer in cache.layers):
        _run_one_token(meta_copies(model, ())[0], cache, batch)
        if not started:
            cache.reset()


def grown_cache(model: Any, batch: int, context: int) -> Any:
    """The cache that a meta model makes for itself, as it is after `context` tokens. None if it keeps nothing."""
    cache = getattr(_run_one_token(meta_copies(model, ())[0], None, batch), cache_keyword(model), None)
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        if isinstance(layer, DynamicLayer) and layer.is_initialized:
            layer.update(*(x[:, :, :1].expand(-1, -1, context - 1, -1) for x in (layer.keys, layer.values)))
    return cache


def one_token(model: Any) -> list[Any]:
    """Each layer's keys and values for one token, from a run on the meta device, because config fields can mislead."""
    if model not in _probed:
        try:
            twin, _ = meta_copies(model, ())
            cache = DynamicCache(config=twin.config)
            _run_one_token(twin, cache, 1)
            _probed[model] = [(getattr(layer, "keys", None), getattr(layer, "values", None)) for layer in cache.layers]
        except (RuntimeError, NotImplementedError):
            _probed[model] = _guessed(model)
    return _probed[model]


def _allocate(cache: Any, model: Any, batch: int, owned: bool) -> None:
    """Allocate before the first call, so that the graph takes the buffers as inputs and writes into them."""
    for layer, pair in zip(cache.layers, one_token(model), strict=False):
        if isinstance(layer, StaticLayer) and pair[0] is not None:
            shapes = [(0 if owned else batch, t.shape[1], 0, t.shape[3]) for t in pair]
            layer.lazy_initialization(*(torch.empty(shape, dtype=model.dtype, device=model.device) for shape in shapes))
            if owned:
                stand_ins = (hollow((batch, *t.shape[1:]), t, torch.nan) for t in (layer.keys, layer.values))
                layer.batch_size, (layer.keys, layer.values) = batch, (OwnedCache().attach(t) for t in stand_ins)


def static_cache(model: Any, batch: int, capacity: int, owned: bool = False) -> Any:
    """Every attention layer gets the whole capacity. A window then lives in the mask, and no shape ever changes.

    If `owned`, the model sees stand-ins, and each rank holds only its own heads behind them.
    """
    cache = StaticCache(config=model.config, max_cache_len=capacity)
    for index, layer in enumerate(cache.layers):
        if type(layer) is StaticSlidingWindowLayer:  # its subclasses hold more than keys and values
            cache.layers[index] = StaticLayer(max_cache_len=capacity)
    with torch.inference_mode(False):
        _allocate(cache, model, batch, owned)
    cache._tensorcast_grows = True
    return cache


def _longer(tensor: Any, capacity: int) -> Any:
    def padded(buffer: Any) -> Any:
        longer = buffer.new_zeros((*buffer.shape[:2], capacity, buffer.shape[3]))
        longer[:, :, : buffer.shape[2]] = buffer
        return longer

    owned = OwnedCache.of(tensor)
    if owned is None:
        return padded(tensor)
    stand_in = hollow((*tensor.shape[:2], capacity, tensor.shape[3]), tensor, torch.nan)
    return OwnedCache(list(map(padded, owned.buffers)), owned.recipes).attach(stand_in)


def _grow(cache: Any, capacity: int) -> None:
    """A cache that `generate` returned may come back to continue a longer text."""
    for layer in cache.layers:
        if layer.max_cache_len < capacity and layer.is_initialized:
            with torch.inference_mode(False):
                layer.keys, layer.values = _longer(layer.keys, capacity), _longer(layer.values, capacity)
            layer.max_cache_len = capacity


def _rounded_up(length: int) -> int:
    """To one of eight steps between powers of two, so that calls of similar length share their graphs."""
    step = max(MIN_CAPACITY, 1 << length.bit_length() >> 4)
    return -(-length // step) * step


def _can_be_static(model: Any, cache: Any) -> bool:
    """Only where transformers vouches for it. Older code takes the keys' length for the text's, or masks no window."""
    kinds = {type(layer) for layer in cache.layers}
    if getattr(model, "_can_compile_fullgraph", False):
        return kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
    return kinds <= {DynamicLayer} and getattr(model, "_supports_attention_backend", False)


def prepare_cache(
    model: Any, generation_config: Any, model_kwargs: Any, generation_mode: Any, batch_size: int, max_cache_length: int
) -> Any:
    """Stands in for `_prepare_cache_for_generation`, whose arguments a model's own `generate` may pass by name.

    A cache that the caller gave or named is left alone.
    """
    settings, kwargs, mode, batch, length = (
        generation_config,
        model_kwargs,
        generation_mode,
        batch_size,
        max_cache_length,
    )
    for given in kwargs.values():
        if getattr(given, "_tensorcast_grows", False):
            _grow(given, _rounded_up(length))
    before = set(map(id, kwargs.values()))
    result = type(model)._prepare_cache_for_generation(model, settings, kwargs, mode, batch, length)
    plain = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) and not getattr(
        settings, "is_assistant", False
    )
    for name, cache in kwargs.items() if plain and settings.cache_implementation is None else ():
        fresh = type(cache) is DynamicCache and id(cache) not in before
        if fresh and _can_be_static(model, cache):
            owned = model._tensorcast.whole and model._tensorcast.options.changes_cache
            kwargs[name] = static_cache(model, batch * settings.num_return_sequences, _rounded_up(length), owned)
    return result


def needs_own_masks(model: Any) -> bool:
    """With a static cache, transformers 5.17 gives the function for chunked masks an argument that it does not take."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    takes = inspect.signature(masking_utils.create_chunked_causal_mask).parameters
    overridden = hasattr(type(model), "create_masks_for_generate")
    return "chunked_attention" in kinds and "block_sequence_ids" not in takes and not overridden


def own_masks(config: Any, **given: Any) -> dict[str, Any]:
    config, makers = config.get_text_config(), masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
    arguments = [given[name] for name in ("inputs_embeds", "attention_mask", "past_key_values", "position_ids")]
    return {kind: makers[kind](config, *arguments) for kind in set(config.layer_types)}  # type: ignore[operator]


def never_compile(model: Any, *_: Any, **__: Any) -> bool:
    """Stands in for `_valid_auto_compile_criteria`: a prepared model's forward is compiled already."""
    return False
