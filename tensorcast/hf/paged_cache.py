"""Presents the engine's paged KV cache to a model through the interface of transformers' `Cache`."""

from typing import NoReturn

import torch
from torch import Tensor
from transformers import Cache

from tensorcast.compiler.recurrent.substitutes import ContinuedInput, StateSlots
from tensorcast.hf.caches import CONV_STATE, INDEX_KEYS, KEYS, RECURRENT_STATE, VALUES
from tensorcast.hf.paged_calls import traced_steps


class LayerNumber:
    """Takes the place of a layer's number while that layer is traced for others too. It only indexes a `PagedCache`.

    Arithmetic, comparisons and lookups raise, so the graph cannot depend on the number.
    """

    def __init__(self, number: int) -> None:
        self._tensorcast_value = number

    def _reject(self, *_: object) -> NoReturn:
        raise TypeError("a layer uses its number for more than its KV cache")

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __repr__ = __format__ = _reject  # type: ignore[assignment]


def _number(layer_idx: int | LayerNumber) -> int:
    return layer_idx._tensorcast_value if isinstance(layer_idx, LayerNumber) else layer_idx


class _RecurrentLayer:
    """What a model of transformers 5.17 reads from `cache.layers[n]`."""

    record_past = False

    def __init__(self, cache: "PagedCache", number: int) -> None:
        self.conv_states = cache.state_slots(number, CONV_STATE)
        self.recurrent_states = cache.state_slots(number, RECURRENT_STATE)


class _RecurrentLayers:
    def __init__(self, cache: "PagedCache") -> None:
        self.cache = cache

    def __getitem__(self, layer_idx: int | LayerNumber) -> _RecurrentLayer:
        return _RecurrentLayer(self.cache, _number(layer_idx))


class PagedCache(Cache):
    """Writes a step's keys and values to the slots in each layer's slot mapping, and returns the whole cache.

    In place of a recurrent state it returns `StateSlots`, which only the recurrent ops take. Every text counts as
    begun, because a new one starts from the null slot's zero state.
    """

    def __init__(
        self,
        kv_caches: list[dict[str, Tensor]],
        slot_mappings: list[Tensor | None],
        positions: Tensor,
        sequences: tuple[Tensor, ...] | None = None,
        is_prompt: Tensor | None = None,
    ) -> None:
        self.layers: object = [] if sequences is None else _RecurrentLayers(self)
        self.kv_caches = kv_caches
        self.slot_mappings = slot_mappings
        self.positions = positions
        self.sequences = sequences
        self.is_prompt = is_prompt

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int | LayerNumber, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        number = _number(layer_idx)
        key_cache, value_cache = self.kv_caches[number][KEYS], self.kv_caches[number][VALUES]
        slot_mapping = self.slot_mappings[number]
        assert slot_mapping is not None
        key_cache.index_copy_(2, slot_mapping, keys)
        value_cache.index_copy_(2, slot_mapping, values)
        return key_cache, value_cache

    def update_indexer(self, keys: Tensor, layer_idx: int | LayerNumber) -> Tensor:
        """Write the keys [1, T, D] of sparse attention's indexer, and return their whole cache [1, slots, D]."""
        number = _number(layer_idx)
        cache = self.kv_caches[number][INDEX_KEYS]
        slot_mapping = self.slot_mappings[number]
        assert slot_mapping is not None
        cache.index_copy_(2, slot_mapping, keys[:, None])
        return cache[:, 0]

    def update_compressed_states(
        self, states: Tensor, layer_idx: int | LayerNumber, attention_mask: Tensor, query_length: int
    ) -> Tensor:
        """Do as `update_indexer`. A model that compresses groups of tokens passes more arguments, and so fails."""
        return self.update_indexer(states, layer_idx)

    def state_slots(self, number: int, kind: str) -> dict[int, StateSlots]:
        """Return a layer's states of one kind, by their index."""
        assert self.sequences is not None and self.is_prompt is not None
        return {
            int(name[len(kind) :]): StateSlots(state, self.sequences, self.is_prompt)
            for name, state in self.kv_caches[number].items()
            if name.startswith(kind)
        }

    def has_previous_state(self, layer_idx: int | LayerNumber | None = None, state_idx: int | None = None) -> bool:
        return True

    def get_conv_state(self, layer_idx: int | LayerNumber, state_idx: int = 0) -> StateSlots:
        return self.state_slots(_number(layer_idx), CONV_STATE)[state_idx]

    def get_recurrent_state(self, layer_idx: int | LayerNumber, state_idx: int = 0) -> StateSlots:
        return self.state_slots(_number(layer_idx), RECURRENT_STATE)[state_idx]

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int | LayerNumber, state_idx: int = 0, **_: object
    ) -> ContinuedInput:
        return ContinuedInput(conv_states, self.get_conv_state(layer_idx, state_idx))

    def update_recurrent_state(
        self, recurrent_states: object, layer_idx: int | LayerNumber, state_idx: int = 0, **_: object
    ) -> StateSlots:
        """Check that the model stores the state that a scan has just updated in place."""
        own = self.get_recurrent_state(layer_idx, state_idx)
        if not isinstance(recurrent_states, StateSlots) or recurrent_states.state is not own.state:
            raise TypeError("a layer stores a recurrent state that no scan has updated")
        return own

    def is_recording_past(self, layer_idx: int | LayerNumber) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | LayerNumber | None = None) -> int:
        return 0

    def increase_count(self, layer_idx: int | LayerNumber, state_idx: int) -> None:
        """Do nothing, because the scheduler counts the tokens."""

    def get_seq_length(self, layer_idx: int = 0) -> Tensor | int:
        """Return what a model must add to 0, 1, 2... to get its tokens' positions.

        A model that has built its ALiBi needs no positions. It uses a number here to slice that bias's one row.
        """
        if traced_steps and traced_steps[-1].has_alibi:
            return 0
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)


class StrictPagedCache(PagedCache):
    """The cache for a user's own code. It raises at any attempt to tell a prefill from a decode step."""

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("layers", "kv_caches", "slot_mappings", "positions", "sequences", "is_prompt"):
            raise AttributeError("a paged cache holds only keys, values and recurrent states")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self.kv_caches)

    @property
    def is_initialized(self) -> bool:
        raise RuntimeError("a paged cache holds sequences that have begun beside others that have not")
