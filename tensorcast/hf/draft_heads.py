"""Draft heads: a few decoder layers that draft tokens from a model's hidden states, with its embedding and its head.

A head is built from transformers' own causal model for its config, so its layers, norms and RoPE are the
architecture's. It loses that model's embedding and output head, and gains a projection of the target's hidden states.
"""

import copy
import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from tensorcast.hf.caches import cache_keyword
from tensorcast.hf.introspection import RECURRENT_LAYER_TYPES
from tensorcast.hf.layer_list import per_layer_lists
from tensorcast.hf.loading import build_with_buffers
from tensorcast.utils.errors import TensorcastError

# Fields that make a model's first layers dense, and their values for one layer with experts, and for one without.
DENSE_LAYER_FIELDS = {"first_k_dense_replace": (0, 1), "mlp_only_layers": ([], [0]), "decoder_sparse_step": (1, 1)}
# A later layer may borrow these from an earlier one, so a head's layer takes the entry of the model's first.
BORROWED_LAYER_FIELDS = ("indexer_types",)


class DraftHead(nn.Module):
    """What both kinds of head share. Their `forward` returns all tokens' hidden states in place of logits.

    `input_ids` gives only the number of tokens. Without their other inputs, as in a trial capture, they take zeros.
    """

    base_model_prefix: ClassVar[str] = "model"
    config: Any
    model: Any
    cache_keyword: str  # the decoder's

    def get_input_embeddings(self) -> None:
        return None

    def get_output_embeddings(self) -> None:
        return None

    def _zeros_for(self, input_ids: Tensor) -> Tensor:
        return input_ids.new_zeros((*input_ids.shape, self.config.hidden_size), dtype=self.config.dtype)

    def _decode(self, inputs: Tensor, cache: Cache | None, **kwargs: object) -> CausalLMOutput:
        outputs = self.model(inputs_embeds=inputs, **{self.cache_keyword: cache}, **kwargs)
        return CausalLMOutput(logits=outputs.last_hidden_state)


class MtpHead(DraftHead):
    """A multi-token prediction layer. From a token's hidden state and the next token, it predicts the one after."""

    def add_projection(self) -> None:
        width = self.config.hidden_size
        self.enorm = copy.deepcopy(self.model.norm)
        self.hnorm = copy.deepcopy(self.model.norm)
        self.eh_proj = nn.Linear(2 * width, width, bias=False, device="meta", dtype=self.config.dtype)

    def forward(
        self,
        input_ids: Tensor,
        embeddings: Tensor | None = None,
        hidden_states: Tensor | None = None,
        cache: Cache | None = None,
        logits_to_keep: Tensor | None = None,
        **kwargs: object,
    ) -> CausalLMOutput:
        embeddings = self._zeros_for(input_ids) if embeddings is None else embeddings
        hidden_states = embeddings if hidden_states is None else hidden_states
        joined = torch.cat([self.enorm(embeddings), self.hnorm(hidden_states)], dim=-1)
        return self._decode(self.eh_proj(joined), cache, **kwargs)


class DFlashHead(DraftHead):
    """A block-diffusion draft. One pass fills a block of mask tokens, which attend to each other and to the context.

    The context is the target's hidden states, from which each layer projects keys and values for its cache.
    """

    def add_projection(self) -> None:
        width = self.config.hidden_size
        inputs = len(self.config.target_layer_ids) * width
        self.fc = nn.Linear(inputs, width, bias=False, device="meta", dtype=self.config.dtype)
        self.hidden_norm = copy.deepcopy(self.model.norm)

    def forward(
        self,
        input_ids: Tensor,
        embeddings: Tensor | None = None,
        hidden_states: Tensor | None = None,
        cache: Cache | None = None,
        logits_to_keep: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutput:
        """Run a block of `embeddings`, or write the context for the target's `hidden_states` to the cache."""
        if hidden_states is not None:
            return self._write_context(hidden_states, cache, kwargs["position_ids"], kwargs["attention_mask"])
        if embeddings is not None:
            return self._decode(embeddings, cache, **kwargs)
        zeros = self._zeros_for(input_ids)  # a trial capture must see every use of each weight, so it does both
        context = self._write_context(zeros.repeat(1, 1, len(self.config.target_layer_ids)), None, input_ids, None)
        return CausalLMOutput(logits=torch.cat([context.logits, self._decode(zeros, cache, **kwargs).logits], dim=-1))

    def _write_context(
        self, hidden_states: Tensor, cache: Cache | None, position_ids: Tensor, masks: Tensor | dict[str, Tensor] | None
    ) -> CausalLMOutput:
        """Pass the context through each layer's attention, of which only the write to the cache is wanted.

        The passes shard and quantize a cache for the attention that reads it. The caller drops the result afterwards.
        """
        context = self.hidden_norm(self.fc(hidden_states))
        rotation = self.model.rotary_emb(context, position_ids)
        results = []
        for layer, layer_type in zip(self.model.layers, self.config.layer_types, strict=True):
            mask = masks[layer_type] if isinstance(masks, dict) else masks
            # This goes past transformers' hook for attention weights, which Dynamo traces only inside the decoder.
            results.append(layer.self_attn.forward(context, rotation, mask, **{self.cache_keyword: cache})[0])
        return CausalLMOutput(logits=torch.cat(results, dim=-1))


@functools.cache
def _head_class(kind: type, model_class: type) -> type:
    return type(kind.__name__, (kind, model_class), {"__module__": __name__})


def build_head(kind: type[MtpHead | DFlashHead], config: PreTrainedConfig, device: torch.device) -> PreTrainedModel:
    """Build a head with its parameters on the meta device, and with real buffers."""
    head: Any = build_with_buffers(config, device)
    decoder = getattr(head, "model", None)
    if not all(hasattr(decoder, name) for name in ("embed_tokens", "layers", "norm")):
        raise TensorcastError(f"no draft head is built from a {config.model_type}: it is no plain stack of layers")
    head.cache_keyword = cache_keyword(head)
    del head.lm_head, head.model.embed_tokens
    head.__class__ = _head_class(kind, type(head))  # type: ignore[arg-type]
    head.add_projection()
    return head.eval()


def mtp_config(config: PreTrainedConfig, has_experts: bool) -> PreTrainedConfig:
    """Return the config of a model that has one layer, of the kind of a multi-token prediction layer."""
    layer_types = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    attending = [number for number, kind in enumerate(layer_types) if kind not in RECURRENT_LAYER_TYPES]
    if not attending:
        raise TensorcastError("a multi-token prediction layer needs attention, and this model has none")
    own: Any = copy.deepcopy(config)
    for name, values in per_layer_lists(config).items():
        if "layer" in name or "type" in name:
            is_first = name in BORROWED_LAYER_FIELDS or ("mlp" in name and not has_experts)
            entry = values[0 if is_first else attending[-1]]
            setattr(own, name, list(getattr(config, f"mtp_{name}", None) or [entry])[:1])
    for name, (with_experts, without) in DENSE_LAYER_FIELDS.items():
        if hasattr(own, name):
            setattr(own, name, with_experts if has_experts else without)
    own.num_hidden_layers = 1
    own.tie_word_embeddings = False
    return own
