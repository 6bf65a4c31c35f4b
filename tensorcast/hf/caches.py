"""Static KV caches for transformers models."""

import contextlib
import inspect
import logging
import threading
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel, StaticCache, cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer
from transformers.utils import ModelOutput

from tensorcast._compat.nn_modules import bypass_hooks
from tensorcast.hf.meta import meta_copies
from tensorcast.hf.tracing_support import use_batched_experts
from tensorcast.utils.errors import TensorcastError
from tensorcast.weights.cache_view import CacheView, placeholder_of
from tensorcast.weights.owned import OwnedCache, placeholder_tensor

ATTENTION_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer}  # cache layers that hold only keys and values
# Cache layers that hold recurrent states, alone or beside keys and values. Any of them may stay empty.
RECURRENT_LAYERS = {
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    getattr(cache_utils, "DummyLayer", cache_utils.LinearAttentionLayer),  # transformers 5.17 has none
}
# The cache layer that also holds the keys of sparse attention's indexer. transformers 5.17 has the second name.
INDEXED_LAYER = getattr(cache_utils, "DynamicCompressedLayer", None) or getattr(
    cache_utils, "DynamicIndexedLayer", None
)
CACHE_KEYWORDS = "cache", "past_key_values", "cache_params", "state"
# The names of a layer's tensors. That of a state is followed by its index, because a layer may have several.
KEYS, VALUES, CONV_STATE, RECURRENT_STATE = "keys", "values", "conv", "recurrent"
INDEX_KEYS = "index"
LayerTensors = dict[str, Tensor]

_probed: weakref.WeakKeyDictionary[PreTrainedModel, tuple[object, list[LayerTensors]]] = weakref.WeakKeyDictionary()


class OwnedStaticCache(StaticCache):
    """A static cache whose layers show placeholders, behind which lie the quantized or sharded keys and values."""

    _tensorcast_owned = True
    is_checked = False  # whether a call has shown that all of it is quantized

    def key_value_tensors(self) -> list[Tensor]:
        """Return the keys and values of the attention layers."""
        layers = [layer for layer in self.layers if isinstance(layer, StaticLayer)]
        return [tensor for layer in layers for tensor in (layer.keys, layer.values)]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Reorder the batch for beam search. It works in place, so that captured CUDA graphs stay valid."""
        for layer in self.layers:
            if not isinstance(layer, StaticLayer) and hasattr(layer, "reorder_cache"):
                layer.reorder_cache(beam_idx)
        for tensor in self.key_value_tensors():
            owned = OwnedCache.of(placeholder_of(tensor))
            for buffer in owned.buffers if owned else ():
                data = buffer.view(torch.uint8) if buffer.itemsize == 1 else buffer  # FP8 lacks some index kernels
                data.copy_(data.index_select(0, beam_idx.to(data.device)))

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last `-tokens_to_remove` tokens, as assisted decoding does with rejected drafts."""
        for layer in self.layers:
            if hasattr(layer, "crop"):
                layer.crop(tokens_to_remove)
            elif tokens_to_remove > 0:
                raise TensorcastError("crop takes the number of tokens to remove as a negative number")
            else:  # a StaticLayer of transformers 5.17
                layer.cumulative_length.add_(tokens_to_remove)


def cache_keyword(model: PreTrainedModel) -> str:
    """Return the keyword by which a model takes its cache. It depends on the model and on transformers' release."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_KEYWORDS if name in parameters), "past_key_values")


def static_cache(model: PreTrainedModel, batch: int, capacity: int, owned: bool = False) -> StaticCache:
    """Return an allocated static cache for `batch` sequences of up to `capacity` tokens.

    Sliding-window layers get the whole capacity too. Their window is then only in the mask, and no shape ever changes.
    If `owned`, the model sees placeholders, and each rank holds only its own heads behind them.
    """
    cache_class = OwnedStaticCache if owned else StaticCache
    cache = cache_class(config=model.config, max_cache_len=capacity)
    for index, layer in enumerate(cache.layers):
        if type(layer) is StaticSlidingWindowLayer:  # its subclasses hold more than keys and values
            cache.layers[index] = StaticLayer(max_cache_len=capacity)
    with torch.inference_mode(False):
        for layer, tensors in zip(cache.layers, probe_kv_shapes(model), strict=False):
            if isinstance(layer, StaticLayer) and KEYS in tensors and VALUES in tensors:
                _allocate(layer, tensors[KEYS], tensors[VALUES], model, batch, owned)
    cache._tensorcast_grows = True
    return cache


def _allocate(
    layer: StaticLayer, keys: Tensor, values: Tensor, model: PreTrainedModel, batch: int, owned: bool
) -> None:
    """Allocate a layer before the first call, so that the graph takes its buffers as inputs and writes into them."""

    def empty(example: Tensor) -> Tensor:
        shape = 0 if owned else batch, example.shape[1], 0, example.shape[3]
        return torch.empty(shape, dtype=model.dtype, device=model.device)

    def placeholder(like: Tensor) -> Tensor:
        return OwnedCache().attach(placeholder_tensor((batch, *like.shape[1:]), like, torch.nan))

    layer.lazy_initialization(empty(keys), empty(values))
    if owned:
        layer.batch_size = batch
        layer.keys = placeholder(layer.keys)
        layer.values = placeholder(layer.values)


def grow_cache(cache: StaticCache, capacity: int) -> None:
    """Raise the capacity of a cache from `static_cache`, which a caller may pass back to continue a longer text."""
    for layer in cache.layers:
        if isinstance(layer, StaticLayer) and layer.is_initialized and layer.max_cache_len < capacity:
            with torch.inference_mode(False):
                keys = _with_capacity(layer.keys, capacity)
                values = _with_capacity(layer.values, capacity)
            vars(layer).update(keys=keys, values=values, max_cache_len=capacity)


def _with_capacity(tensor: Tensor, capacity: int) -> Tensor:
    def padded(buffer: Tensor) -> Tensor:
        longer = buffer.new_zeros((*buffer.shape[:2], capacity, buffer.shape[3]))
        longer[:, :, : buffer.shape[2]] = buffer
        return longer

    tensor = placeholder_of(tensor)
    owned = OwnedCache.of(tensor)
    if owned is None:
        return padded(tensor)
    placeholder = placeholder_tensor((*tensor.shape[:2], capacity, tensor.shape[3]), tensor, torch.nan)
    return CacheView.of(OwnedCache(list(map(padded, owned.buffers)), owned.transforms).attach(placeholder))


def tensors_of_layer(layer: object) -> LayerTensors:
    """Return the keys, the values and the recurrent states that a layer of a cache holds, by name."""
    tensors = {KEYS: getattr(layer, "keys", None), VALUES: getattr(layer, "values", None)}
    index_keys = getattr(layer, "compressed_states", {}).get("indexer", getattr(layer, "indexer_keys", None))
    tensors[INDEX_KEYS] = None if index_keys is None else index_keys[:, None]
    for kind, attribute in (CONV_STATE, "conv_states"), (RECURRENT_STATE, "recurrent_states"):
        states = getattr(layer, attribute, None)
        if isinstance(states, dict):
            tensors.update({f"{kind}{index}": state for index, state in states.items()})
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _run_for_kv_shapes(model: PreTrainedModel) -> list[LayerTensors]:
    """Return what each layer keeps of one token, on the meta device.

    They come from a run of the model, because the fields of a config can mislead.
    """
    try:
        meta_model, _ = meta_copies(model, ())
        cache = DynamicCache(config=meta_model.config)
        _run_one_token(meta_model, cache, 1)
        return list(map(tensors_of_layer, cache.layers))
    except (RuntimeError, NotImplementedError):  # the model reads the values of its tensors
        return _kv_shapes_from_config(model)


def probe_kv_shapes(model: PreTrainedModel) -> list[LayerTensors]:
    """Return what `_run_for_kv_shapes` finds. It runs again if the weights have other shapes, as after pruning."""
    shapes = [parameter.shape for parameter in model.parameters()]
    if model not in _probed or _probed[model][0] != shapes:
        _probed[model] = shapes, _run_for_kv_shapes(model)
    return _probed[model][1]


def _kv_shapes_from_config(model: PreTrainedModel) -> list[LayerTensors]:
    """Return the shapes that transformers reads from the config. If it finds none, the first call allocates."""
    num_layers = model.config.get_text_config(decoder=True).num_hidden_layers
    heads_and_sizes = model._get_static_cache_init_shape() or ()
    by_layer = [value if isinstance(value, list) else [value] * num_layers for value in heads_and_sizes]
    examples = [torch.empty(1, heads, 1, size, device="meta") for heads, size in zip(*by_layer, strict=True)]
    return [{KEYS: example, VALUES: example} for example in examples]


@contextlib.contextmanager
def _without_kernel_advice() -> Iterator[None]:
    """Drop this thread's warnings that a scan runs in plain PyTorch. That is true only of a run on the meta device."""
    thread = threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_other_thread)


def _run_one_token(meta_model: PreTrainedModel, cache: Cache | None, batch: int) -> ModelOutput:
    """Run a meta copy of a model on one token. This changes the copy's config."""
    vars(meta_model.config)["pad_token_id"] = None  # or the model looks for padding in the values
    use_batched_experts(meta_model)
    for module in meta_model.modules():
        bypass_hooks(module)  # users' hooks must not see meta tensors
        if getattr(getattr(module, "config", None), "output_router_logits", False):
            module.config.output_router_logits = False  # transformers collects them with hooks
    with torch.no_grad(), _without_kernel_advice():
        ids = torch.zeros((batch, 1), dtype=torch.long, device="meta")
        return meta_model(ids, use_cache=True, **{cache_keyword(meta_model): cache})


def has_plain_cache(model: PreTrainedModel) -> bool:
    """Tell whether a model's own cache holds only keys and values."""
    return all(type(layer) in ATTENTION_LAYERS for layer in DynamicCache(config=model.config).layers)


def has_states(cache: Cache) -> bool:
    """Tell whether a cache has recurrent state, whose layers compute a text's first step differently from the rest."""
    return any(hasattr(layer, "has_previous_state") for layer in cache.layers)


def start_states(model: PreTrainedModel, cache: Cache, batch: int, started: bool) -> None:
    """Allocate the recurrent state of a meta cache, as it is within a text if `started`, and otherwise before one."""
    if any(type(layer) is not StaticLayer for layer in cache.layers):
        _run_one_token(meta_copies(model, ())[0], cache, batch)
        if not started:
            cache.reset()


def grown_cache(model: PreTrainedModel, batch: int, context: int) -> Cache | None:
    """Return the cache that a meta model makes for itself, as it is after `context` tokens, or None if it has none."""
    outputs = _run_one_token(meta_copies(model, ())[0], None, batch)
    cache = getattr(outputs, cache_keyword(model), None)
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        if isinstance(layer, DynamicLayer) and layer.is_initialized:
            more_keys = layer.keys[:, :, :1].expand(-1, -1, context - 1, -1)
            more_values = layer.values[:, :, :1].expand(-1, -1, context - 1, -1)
            layer.update(more_keys, more_values)
    return cache
