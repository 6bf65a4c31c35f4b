"""The function that the engine compiles: one step of an unmodified model, over a paged KV cache.

The model sees a batch of one, whose row holds the tokens of many requests. Only the mask keeps them apart, and in
recurrent layers the state slots.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from tensorcast.engine.image_step import ImageLayout, ImageTensors, last_visible_positions
from tensorcast.engine.kv_cache import KVCacheLayout
from tensorcast.hf.caches import KEYS
from tensorcast.hf.introspection import RECURRENT_LAYER_TYPES, SPARSE_LAYER_TYPES, attention_implementation
from tensorcast.hf.long_rope import LongRope
from tensorcast.hf.paged_cache import PagedCache, StrictPagedCache
from tensorcast.hf.paged_calls import TracedStep, traced_steps
from tensorcast.ops.paged import paged_mask

EXTRA_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"  # a config may turn them on

# The rows of `token_data`. After these, each KV cache group has a row of first positions and a row of slots. The group
# of recurrent states has the slots that are read and those that are written. IS_PROMPT is filled only with that group.
# IS_LONG marks the tokens that LongRoPE rotates as those of a long text.
INPUT_IDS, POSITIONS, REQ_INDICES, IS_PROMPT, IS_LONG, FIRST_GROUP_ROW = range(6)


def num_token_rows(num_groups: int) -> int:
    return FIRST_GROUP_ROW + 2 * num_groups


class StepTensors(NamedTuple):
    """The inputs of a step besides the weights. All but the KV cache and the block tables are int64."""

    kv_caches: list[dict[str, Tensor]]  # each layer's tensors: see `KVCacheLayout`
    block_tables: list[Tensor]  # for each KV cache group, [requests, blocks] in int32
    last_token_ids: Tensor  # [requests]; it supplies each input id that is negative
    token_data: Tensor  # [rows, tokens]
    query_start_loc: Tensor  # see `Pages`
    logits_indices: Tensor  # the tokens whose logits are returned
    images: ImageTensors | None = None
    last_positions: Tensor | None = None  # [groups, tokens], if tokens also see later ones, as in a DFlash block


@dataclass(frozen=True)
class PagedForward:
    """Builds the masks and the cache object of a step, and calls a model's `forward` with them."""

    layer_types: Sequence[str]  # of each KV cache group of attention layers
    layer_groups: Sequence[int | None]  # the group of each layer's keys and values
    has_states: bool  # whether the group of recurrent states follows those
    block_size: int
    mask_dtype: torch.dtype
    cache_keyword: str
    takes_logits_to_keep: bool
    disabled_outputs: dict[str, bool]
    long_rope: LongRope | None
    is_strict: bool  # whether the cache rejects what a user's own code may try with it
    images: ImageLayout | None = None  # if the step takes images

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        forward: Callable[..., ModelOutput],
        layout: KVCacheLayout,
        cache_keyword: str,
        is_strict: bool = False,
    ) -> "PagedForward":
        """Return the step of a model whose cache has this layout."""
        text_config = model.config.get_text_config()
        enabled = [name for name in EXTRA_OUTPUTS if getattr(model.config, name, 0) or getattr(text_config, name, 0)]
        return cls(
            layer_types=[
                name for name, spec in zip(layout.layer_types, layout.specs, strict=True) if not spec.recurrent
            ],
            layer_groups=[layer[KEYS].group if KEYS in layer else None for layer in layout.layers],
            has_states=layout.specs[-1].recurrent,
            block_size=layout.block_size,
            mask_dtype=model.dtype if attention_implementation(text_config) == "eager" else torch.bool,
            cache_keyword=cache_keyword,
            takes_logits_to_keep="logits_to_keep" in inspect.signature(forward).parameters,
            disabled_outputs=dict.fromkeys(enabled, False),
            long_rope=layout.long_rope,
            is_strict=is_strict,
        )

    def step(self, forward: Callable[..., ModelOutput], tensors: StepTensors) -> Tensor:
        """Return the logits [len(logits_indices), vocabulary], and write the step's keys, values and states."""
        token_data = tensors.token_data
        input_ids = token_data[INPUT_IDS]
        positions = token_data[POSITIONS]
        req_indices = token_data[REQ_INDICES]
        masks: dict[str, Tensor | None] = {}
        slot_mappings = []
        for group, layer_type in enumerate(self.layer_types):
            first_positions = token_data[FIRST_GROUP_ROW + 2 * group]
            slot_mappings.append(token_data[FIRST_GROUP_ROW + 2 * group + 1])
            keys = tensors.kv_caches[self.layer_groups.index(group)][KEYS]
            last_positions = positions if tensors.images is None else last_visible_positions(tensors.images, group)
            if tensors.last_positions is not None:
                last_positions = tensors.last_positions[group]
            rows = req_indices, first_positions, last_positions, tensors.query_start_loc
            pages = tensors.block_tables[group], *rows, self.block_size
            masks[layer_type] = paged_mask(*pages, keys.shape[2], self.mask_dtype)
            if group == 0:
                traced_steps.append(TracedStep(pages, keys.shape[2], self.long_rope, token_data[IS_LONG]))
        sequences = is_prompt = None
        if self.has_states:
            first_row = num_token_rows(len(self.layer_types))
            sequences = token_data[first_row], token_data[first_row + 1], positions, tensors.query_start_loc
            is_prompt = token_data[IS_PROMPT]
            masks.update(dict.fromkeys(RECURRENT_LAYER_TYPES if masks else ()))  # they would mark padding
        cache_class = StrictPagedCache if self.is_strict else PagedCache
        by_layer = [None if group is None else slot_mappings[group] for group in self.layer_groups]
        cache = cache_class(tensors.kv_caches, by_layer, positions, sequences, is_prompt)
        keywords: dict[str, object] = {**self.disabled_outputs, self.cache_keyword: cache}
        keywords["position_ids"] = positions[None]
        if self.images is not None and tensors.images is not None:
            keywords |= self.images.keywords(tensors.images)
        if self.takes_logits_to_keep:
            keywords["logits_to_keep"] = tensors.logits_indices
        takes_dict = len(masks) > 1 or any(layer_type in SPARSE_LAYER_TYPES for layer_type in masks)
        logits = forward(
            input_ids=torch.where(input_ids < 0, tensors.last_token_ids[req_indices], input_ids)[None],
            attention_mask=masks if takes_dict else next(iter(masks.values()), None),
            use_cache=True,
            return_dict=True,
            **keywords,
        ).logits[0]
        has_rotated = traced_steps.pop().has_rotated if self.layer_types else False
        if self.long_rope is not None and not has_rotated:
            raise NotImplementedError("its LongRoPE module is called through a hook or a wrapper")
        return logits if self.takes_logits_to_keep else logits[tensors.logits_indices]
