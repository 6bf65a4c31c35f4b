"""Answers questions about a transformers model from its private attributes and from its source code."""

import inspect
import sys

from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_chunked_causal_mask, create_sliding_window_causal_mask

# The values in a config's `layer_types` for layers that keep only keys and values.
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
CHUNKED_ATTENTION = "chunked_attention"
SPARSE_LAYER_TYPES = "indexed_attention", "deepseek_sparse_attention"  # the second is that of transformers 5.17
RECURRENT_LAYER_TYPES = "linear_attention", "conv"  # the keys under which models look up recurrent layers' masks
MASK_FUNCTIONS = {SLIDING_ATTENTION: create_sliding_window_causal_mask, CHUNKED_ATTENTION: create_chunked_causal_mask}
# `generate` and every method that it may call, public or private.
GENERATION_METHODS = tuple(
    name for name in vars(GenerationMixin) if not name.startswith("__") and callable(getattr(GenerationMixin, name))
)


def attention_implementation(config: PreTrainedConfig) -> str | None:
    """Return the attention that a config selects, such as "sdpa" or "eager"."""
    return config._attn_implementation


def uses_default_cache(model: PreTrainedModel) -> bool:
    """Tell whether `generate` gives a model a `DynamicCache`. RWKV, for one, keeps a state of its own kind."""
    return model._supports_default_dynamic_cache()


def declares_static_cache(model: PreTrainedModel) -> bool:
    """Tell whether transformers declares that a model can read a static cache in all of its layers."""
    return getattr(model, "_can_compile_fullgraph", False)


def uses_attention_interface(model: PreTrainedModel) -> bool:
    """Tell whether a model's attention and masks go through transformers' shared functions."""
    return getattr(model, "_supports_attention_backend", False)


def builds_mask_for(model: PreTrainedModel, layer_type: str) -> bool:
    """Tell whether a model's code builds the mask of a layer type, which it does if it imports the mask function.

    A config may name a sliding window that the model's code ignores.
    """
    function = MASK_FUNCTIONS.get(layer_type)
    if function is None:
        return True
    classes = {base for module in model.modules() for base in type(module).__mro__}
    return any(hasattr(sys.modules.get(base.__module__), function.__name__) for base in classes)


def forward_parameters(model: PreTrainedModel) -> list[str]:
    """Return the names that `forward` takes, with its parents' where a subclass takes `**kwargs`."""
    names: list[str] = []
    for base in type(model).__mro__:
        if "forward" in vars(base):
            parameters = inspect.signature(vars(base)["forward"]).parameters
            names += parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return names
