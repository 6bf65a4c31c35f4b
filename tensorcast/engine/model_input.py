"""Lays out a step's decodes and prefills in one row, and packs all its inputs into one array for one upload."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from tensorcast.config.engine_defaults import MAX_PREFILLS, padded_size
from tensorcast.engine.kv_cache_spec import NULL_BLOCK, KVCacheSpec
from tensorcast.engine.paged_forward import (
    FIRST_GROUP_ROW,
    INPUT_IDS,
    IS_LONG,
    IS_PROMPT,
    POSITIONS,
    REQ_INDICES,
    num_token_rows,
)
from tensorcast.engine.scheduler import ScheduledRequest, StepLimits

ON_DEVICE = -1  # in place of a token that was sampled and has not reached the host

Array = TypeVar("Array", np.ndarray, Tensor)


class StepShape(NamedTuple):
    """The sizes of a step's inputs. Each shape has a CUDA graph of its own."""

    tokens: int
    has_prefills: bool
    logits: int
    run_length: int = 1  # in a step that verifies drafts, the rows of each request

    @classmethod
    def padded(cls, num_tokens: int, has_prefills: bool, limits: StepLimits) -> "StepShape":
        size = padded_size(num_tokens)
        return cls(size, has_prefills, min(size, limits.max_logits))

    def _lengths(self, num_groups: int) -> tuple[int, int, int, int]:
        num_query_starts = 2 + MAX_PREFILLS * self.has_prefills
        return num_token_rows(num_groups) * self.tokens, num_query_starts, self.logits, 2 * self.logits

    def packed_length(self, num_groups: int) -> int:
        return sum(length + length % 2 for length in self._lengths(num_groups))

    def unpack(self, packed: Array, num_groups: int) -> tuple[Array, Array, Array, Array]:
        """Return views of the token data, `query_start_loc`, `logits_indices` and the sampler's rows."""
        views = []
        start = 0
        for length in self._lengths(num_groups):
            views.append(packed[start : start + length])
            start += length + length % 2  # each begins at a multiple of 16 bytes
        token_data, query_start_loc, logits_indices, sampled_rows = views
        return token_data.reshape(-1, self.tokens), query_start_loc, logits_indices, sampled_rows.reshape(2, -1)


def padded_shapes(limits: StepLimits) -> list[StepShape]:
    """Return every shape that a padded step can have, largest first."""
    most = {False: limits.max_num_reqs, True: limits.max_num_reqs - 1 + limits.prefill_chunk}
    shapes = []
    for has_prefills, max_tokens in most.items():
        num_tokens = 1 + has_prefills
        while num_tokens <= max_tokens:
            shapes.append(StepShape.padded(num_tokens, has_prefills, limits))
            num_tokens = shapes[-1].tokens + 1
    return sorted(shapes, reverse=True)


class ModelInput(NamedTuple):
    """One step, on the host. Its logits have a row for each of `sampled`, and then those of the `scored` prompts."""

    shape: StepShape
    packed: np.ndarray
    sampled: list[ScheduledRequest]
    scored: list[ScheduledRequest]


def dummy_input(shape: StepShape, num_groups: int) -> ModelInput:
    """Return a step that consists of padding, and so writes only to the null block."""
    packed = np.zeros(shape.packed_length(num_groups), np.int64)
    _, query_start_loc, _, _ = shape.unpack(packed, num_groups)
    query_start_loc[1 + shape.has_prefills :] = shape.tokens
    return ModelInput(shape, packed, [], [])


def prepare_inputs(
    parts: Sequence[ScheduledRequest],
    block_tables: np.ndarray,
    specs: Sequence[KVCacheSpec],
    block_size: int,
    pad_within: StepLimits | None,
) -> ModelInput:
    """Build a step: the decodes, longest context first, and then the prefills. `block_tables` has all groups'.

    Padding repeats the last real token, so it activates no other expert and changes no activation scale. Only its
    recurrent state differs, which is the null slot.
    """
    decodes = [part for part in parts if part.stop - part.start == 1]
    decodes.sort(key=operator.attrgetter("start"), reverse=True)
    prefills = [part for part in parts if part.stop - part.start > 1]
    ordered = decodes + prefills
    ends = list(itertools.accumulate([1] * len(decodes) + [part.stop - part.start for part in prefills]))
    num_tokens = ends[-1]

    sampled = [part for part in ordered if part.samples]
    scored = [part for part in ordered if part.scored]
    logits_rows = [end - 1 for part, end in zip(ordered, ends, strict=True) if part.samples]
    for part, end in zip(ordered, ends, strict=True) if scored else ():
        logits_rows += [end - part.stop + position for position in part.scored]

    if pad_within is None:
        shape = StepShape(num_tokens, bool(prefills), max(len(logits_rows), 1))
    else:
        shape = StepShape.padded(num_tokens, bool(prefills), pad_within)
    packed = np.zeros(shape.packed_length(len(specs)), np.int64)
    token_data, query_start_loc, logits_indices, sampled_rows = shape.unpack(packed, len(specs))

    _fill_tokens(token_data, decodes, prefills)
    if ordered[0].request.long_from is not None:
        long_from = np.repeat([part.request.long_from or 0 for part in ordered], np.diff([0, *ends]))
        token_data[IS_LONG, :num_tokens] = token_data[POSITIONS, :num_tokens] >= long_from
    token_data[:FIRST_GROUP_ROW, num_tokens:] = token_data[:FIRST_GROUP_ROW, num_tokens - 1, None]
    positions = token_data[POSITIONS]
    numbers, offsets = np.divmod(positions, block_size)
    for group, spec in enumerate(specs):
        if spec.recurrent:
            _fill_state_rows(token_data[:, :num_tokens], group, ordered)
            continue
        blocks = block_tables[group, token_data[REQ_INDICES], numbers].astype(np.int64)
        blocks[num_tokens:] = NULL_BLOCK
        token_data[FIRST_GROUP_ROW + 2 * group] = spec.first_position(positions)
        token_data[FIRST_GROUP_ROW + 2 * group + 1] = blocks * block_size + offsets  # the slot mapping

    # The last prefill takes in the padding, and empty prefills follow it.
    query_start_loc[1:] = shape.tokens
    query_start_loc[1 : 1 + len(prefills)] = [len(decodes), *ends[len(decodes) : -1]] if prefills else ()
    logits_indices[: len(logits_rows)] = logits_rows
    sampled_rows[0, : len(sampled)] = [part.req_index for part in sampled]
    sampled_rows[1, : len(sampled)] = [part.stop for part in sampled]
    return ModelInput(shape, packed, sampled, scored)


def _fill_tokens(token_data: np.ndarray, decodes: list[ScheduledRequest], prefills: list[ScheduledRequest]) -> None:
    start = len(decodes)
    token_data[INPUT_IDS, :start] = [
        part.request.token_ids[part.start] if part.start < len(part.request.token_ids) else ON_DEVICE
        for part in decodes
    ]
    token_data[POSITIONS, :start] = [part.start for part in decodes]
    token_data[REQ_INDICES, :start] = [part.req_index for part in decodes]
    for part in prefills:
        tokens = slice(start, start + part.stop - part.start)
        token_data[INPUT_IDS, tokens] = part.request.token_ids[part.start : part.stop]
        token_data[POSITIONS, tokens] = np.arange(part.start, part.stop)
        token_data[REQ_INDICES, tokens] = part.req_index
        start = tokens.stop


def _fill_state_rows(token_data: np.ndarray, group: int, parts: list[ScheduledRequest]) -> None:
    """Fill the rows that only recurrent layers read, for the real tokens."""
    by_part = np.array([(*part.state_slots, part.request.num_prompt_tokens) for part in parts])
    by_token = by_part.repeat([part.stop - part.start for part in parts], axis=0).T
    first_row = FIRST_GROUP_ROW + 2 * group
    token_data[first_row : first_row + 2] = by_token[:2]
    token_data[IS_PROMPT] = token_data[POSITIONS] < by_token[2]
