"""Lays out a drafter's passes. The host says how far a token lies from its text's end, which only the device knows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorcast.engine.kv_cache import KVCacheLayout
from tensorcast.engine.model_input import StepShape, dummy_input
from tensorcast.engine.model_runner import MAX_SHAPES
from tensorcast.engine.paged_forward import FIRST_GROUP_ROW, INPUT_IDS, IS_PROMPT, POSITIONS, REQ_INDICES
from tensorcast.engine.speculation.drafter import DraftContext
from tensorcast.engine.speculation.head_traces import EMBEDDINGS, HIDDEN_STATES, LAST_POSITIONS, TOKEN_IDS
from tensorcast.engine.step_trace import LOGITS_INDICES, QUERY_START_LOC, TOKEN_DATA
from tensorcast.utils.lru import LRUCache


class Span(NamedTuple):
    """Consecutive tokens of one request."""

    req_index: int
    offset: int  # of the first, from a position that only the device knows
    length: int
    state_slots: tuple[int, int] = (0, 0)  # the recurrent state that is read, and the one that is written
    is_prompt: bool = False


class Views(NamedTuple):
    """The static inputs for one shape of pass."""

    packed: Tensor
    token_data: Tensor
    varying: dict[str, Tensor]  # by source


class DraftInputs:
    """The static inputs that the graphs of one drafter share. `widths` are those of EMBEDDINGS and HIDDEN_STATES."""

    def __init__(
        self,
        context: DraftContext,
        layout: KVCacheLayout,
        shapes: Sequence[StepShape],
        widths: dict[str, int],
        dtype: torch.dtype,
    ) -> None:
        self._context = context
        self._specs = layout.specs
        self._block_size = layout.block_size
        self._widths = widths
        self._views: LRUCache[StepShape, Views] = LRUCache(MAX_SHAPES)
        most_tokens = max(shape.tokens for shape in shapes)
        largest = StepShape(most_tokens, True, max(shape.logits for shape in shapes))
        device = context.runner.device
        with torch.inference_mode(False):
            self._packed = torch.zeros(largest.packed_length(len(self._specs)), dtype=torch.long, device=device)
            self._last_positions = torch.zeros(len(self._specs) * most_tokens, dtype=torch.long, device=device)
            self._vectors = {
                source: torch.zeros((most_tokens, width), dtype=dtype, device=device)
                for source, width in widths.items()
            }

    def views(self, shape: StepShape) -> Views:
        views = self._views.get(shape)
        if views is None:
            with torch.inference_mode(False):
                views = self._views[shape] = self._make_views(shape)
        return views

    def varying(self, shape: StepShape) -> dict[str, Tensor]:
        return self.views(shape).varying

    def _make_views(self, shape: StepShape) -> Views:
        num_groups = len(self._specs)
        packed = self._packed[: shape.packed_length(num_groups)]
        token_data, query_start_loc, logits_indices, _ = shape.unpack(packed, num_groups)
        varying = {
            TOKEN_DATA: token_data,
            QUERY_START_LOC: query_start_loc,
            LOGITS_INDICES: logits_indices,
            TOKEN_IDS: token_data[INPUT_IDS][None],
            LAST_POSITIONS: self._last_positions[: num_groups * shape.tokens].view(num_groups, -1),
        }
        varying |= {source: vectors[: shape.tokens][None] for source, vectors in self._vectors.items()}
        return Views(packed, token_data, varying)

    def vectors(self, source: str, num_tokens: int) -> Tensor:
        """Return the input EMBEDDINGS or HIDDEN_STATES, as [tokens, width]."""
        assert source in (EMBEDDINGS, HIDDEN_STATES)
        return self._vectors[source][:num_tokens]

    def upload_dummy(self, shape: StepShape) -> None:
        """Write a pass that consists of padding."""
        self._context.runner.transfers.upload(dummy_input(shape, len(self._specs)).packed, self.views(shape).packed)

    def _lay_out(self, shape: StepShape, spans: Sequence[Span], logits_rows: Sequence[int]) -> np.ndarray:
        """Pack a pass with offsets in place of positions. In place of an input id, a real token has 1 and padding 0."""
        packed = dummy_input(shape, len(self._specs)).packed
        token_data, query_start_loc, logits_indices, _ = shape.unpack(packed, len(self._specs))
        req_indices, offsets, counts, state_slots, is_prompt = map(np.array, zip(*spans, strict=True))
        ends = np.cumsum(counts)
        real = token_data[:, : ends[-1]]
        real[REQ_INDICES] = req_indices.repeat(counts)
        real[POSITIONS] = np.arange(ends[-1]) + (offsets - ends + counts).repeat(counts)
        real[IS_PROMPT] = is_prompt.repeat(counts)
        token_data[:, ends[-1] :] = real[:, -1:]
        real[INPUT_IDS] = 1
        if self._specs[-1].recurrent:
            real[-2:] = state_slots.T.repeat(counts, axis=1)
        if shape.has_prefills:  # the last takes in the padding, and empty ones follow it
            query_start_loc[2 : 1 + len(spans)] = ends[:-1]
        logits_indices[: len(logits_rows)] = logits_rows
        return packed

    def place(
        self,
        shape: StepShape,
        spans: Sequence[Span],
        origins: Tensor,
        last_positions: Tensor,
        logits_rows: Sequence[int] = (),
        least_positions: Tensor | None = None,
    ) -> Tensor:
        """Write a pass but for its input ids, and return its token data. The tensors have an entry for each request.

        The spans' offsets count from `origins`. A token past its request's last position repeats that position, and
        writes to the null block. No token attends to anything before its request's least position.
        """
        packed, token_data, _ = self.views(shape)
        self._context.runner.transfers.upload(self._lay_out(shape, spans, logits_rows), packed)
        req_indices, positions = token_data[REQ_INDICES], token_data[POSITIONS]
        wanted = positions + origins[req_indices]
        torch.minimum(wanted, last_positions[req_indices], out=positions).clamp_(min=0)
        blocks = self._context.block_table[req_indices, positions // self._block_size]
        has_slot = token_data[INPUT_IDS] * (positions == wanted)
        slots = torch.add(positions % self._block_size, blocks * has_slot, alpha=self._block_size)
        self.fill_groups(token_data, slots, least_positions)
        return token_data

    def fill_groups(self, token_data: Tensor, slots: Tensor, least_positions: Tensor | None) -> None:
        """Write each KV cache group's first positions and slot mapping. All groups have the same blocks."""
        positions = token_data[POSITIONS]
        least = None if least_positions is None else torch.minimum(least_positions[token_data[REQ_INDICES]], positions)
        for group, spec in enumerate(self._specs):
            if spec.recurrent:
                continue
            first = least
            if spec.window:
                first = spec.first_position(positions)  # type: ignore[type-var]
                first = first if least is None else torch.maximum(first, least)
            if first is not None:
                token_data[FIRST_GROUP_ROW + 2 * group].copy_(first)
            token_data[FIRST_GROUP_ROW + 2 * group + 1].copy_(slots)
