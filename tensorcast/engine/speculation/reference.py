"""The bookkeeping of speculative decoding in PyTorch. It defines what the kernels compute, and runs where they cannot.

Nothing here waits for the device.
"""

import sys
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast.kernels.gpu import find_gpu
from tensorcast.kernels.sampling_state import COUNT_SHIFT, MAX_COUNT, RowParams, SamplingState
from tensorcast.kernels.speculation_state import (
    FIRST_SAMPLE,
    LONGEST_NGRAM,
    NO_DRAFT,
    NUM_NEW,
    Paging,
    ScratchStates,
    StepRows,
    Texts,
)


def implementation(device: torch.device, use_kernels: bool) -> ModuleType:
    """Return the launchers of the kernels if those can run, and otherwise this module."""
    if not use_kernels or isinstance(find_gpu(device), str):
        return sys.modules[__name__]
    from tensorcast.kernels import speculation  # it imports Triton

    return speculation


def place_tokens(rows: StepRows, texts: Texts, paging: Paging, vocab_size: int) -> None:
    """Replace the host's lower bounds in a step's inputs by the true positions, and fill in the tokens and drafts.

    A missing draft repeats the request's last token. Padding keeps its slot in the null block.
    """
    sampling_requests, sampled_positions = rows.sampled_rows
    offsets = torch.arange(len(sampling_requests), device=sampling_requests.device) % rows.run_length
    sampled_positions.copy_(texts.lengths[sampling_requests] + offsets)

    offsets = -1 - rows.input_ids
    is_placed = offsets >= 0
    last_positions = texts.lengths[rows.req_indices] - 1
    positions = torch.where(is_placed, last_positions + offsets, rows.positions)
    drafts = texts.drafts[rows.req_indices, (offsets - 1).clamp(min=0)]
    is_draft = (offsets > 0) & (drafts >= 0) & (drafts < vocab_size)
    token_ids = torch.where(is_draft, drafts, texts.token_ids[rows.req_indices, last_positions])
    rows.input_ids.copy_(torch.where(is_placed, token_ids, rows.input_ids))
    if rows.image_rows is not None:
        rows.image_rows.add_(positions - rows.positions)
    rows.positions.copy_(positions)
    if paging.long_from is not None:
        rows.is_long.masked_fill_(is_placed & (positions >= paging.long_from), 1)

    for group, (window, is_chunked) in enumerate(paging.windows):
        first_positions, slots = rows.group_rows[2 * group : 2 * group + 2]
        chunk_starts = positions // window.clamp(min=1) * window
        first = torch.where(is_chunked != 0, chunk_starts, (positions - window + 1).clamp(min=0)) * (window > 0)
        first_positions.copy_(torch.where(is_placed, first, first_positions))
        true_slots = slots_of(paging.block_tables[group], rows.req_indices, positions, paging.block_size)
        slots.copy_(torch.where(is_placed & (slots >= paging.block_size), true_slots, slots))


def slots_of(block_table: Tensor, req_indices: Tensor, positions: Tensor, block_size: int) -> Tensor:
    return block_table[req_indices, positions // block_size].long() * block_size + positions % block_size


def count_tokens(token_state: Tensor, rows: Tensor, token_ids: Tensor, is_counted: Tensor) -> None:
    """Count the selected ones of `token_ids` [rows, any] in these rows of `token_state`. The rows must differ."""
    for column, is_selected in zip(token_ids.T, is_counted.T, strict=True):
        before = token_state[rows, column]
        has_room = before >> COUNT_SHIFT < MAX_COUNT
        token_state[rows, column] = torch.where(is_selected & has_room, before + (1 << COUNT_SHIFT), before)


def accept(
    sampled: Tensor, req_indices: Tensor, num_drafts: Tensor, run_length: int, texts: Texts, state: SamplingState
) -> Tensor:
    """Append each request's samples to its text, up to and including the first that differs from its draft.

    `sampled` and `req_indices` have `run_length` entries for each request. `num_drafts` has one, which is read only if
    there can be drafts. Returns [requests, 2 + run_length]: the number of new tokens, that of drafts, and the samples.
    """
    sampled = sampled.view(-1, run_length)
    requests = req_indices[: sampled.numel() : run_length]
    offsets = torch.arange(run_length, device=sampled.device)
    drafts = texts.drafts[requests, : run_length - 1]
    is_draft = (
        (drafts >= 0) & (drafts < state.token_state.shape[1]) & (offsets[:-1] < num_drafts[: len(requests), None])
    )
    counts = 1 + (is_draft & (drafts == sampled[:, :-1])).cumprod(1).sum(1, keepdim=True)
    results = torch.cat([counts, is_draft.cumprod(1).sum(1, keepdim=True), sampled], 1)

    token_ids = sampled.clamp(min=0)
    has_token_state = state.params[requests, RowParams._fields.index("has_token_state"), None] != 0
    count_tokens(state.token_state, requests, token_ids, (offsets < counts) & has_token_state)
    kept = torch.minimum(offsets, counts - 1)  # the rejected ones write the last new token again
    texts.token_ids[requests[:, None], texts.lengths[requests, None] + kept] = token_ids.gather(1, kept).int()
    texts.lengths[requests] += counts[:, 0]
    state.last_token_ids[requests] = token_ids.gather(1, counts - 1)[:, 0]
    return results


def keep_states(results: Tensor, state_slots: Tensor, states: ScratchStates) -> None:
    """Copy the recurrent states after each request's last accepted token to its own slot."""
    run_length = results.shape[1] - FIRST_SAMPLE
    first_tokens = torch.arange(len(results), device=results.device) * run_length
    sources = states.first_scratch + first_tokens + results[:, NUM_NEW] - 1
    for tensor in states.tensors:
        tensor[state_slots] = tensor[sources]


def draft_ngrams(req_indices: Tensor, texts: Texts, longest_text: int) -> None:
    """Draft what followed the longest earlier match of each text's end, and of equal matches the latest.

    Where that reaches the text's end, it repeats. No text is longer than `longest_text`.
    """
    token_ids = texts.token_ids[:, :longest_text][req_indices]
    width = token_ids.shape[1]
    last = texts.lengths[req_indices, None] - 1
    ends = torch.arange(width, device=token_ids.device)
    padded = F.pad(token_ids, (LONGEST_NGRAM, 0), value=-1)
    matches = ends < last
    matched = torch.zeros_like(token_ids)
    for shift in range(LONGEST_NGRAM, 0, -1):
        earlier = padded[:, shift : shift + width]
        matches = matches & (earlier == earlier.gather(1, last)) & (earlier >= 0)
        matched += matches
    best = torch.where(matched > 0, matched * width + ends, 0).amax(1, keepdim=True)
    match_ends = best % width
    offsets = torch.arange(texts.drafts.shape[1], device=token_ids.device) % (last - match_ends).clamp(min=1)
    following = token_ids.gather(1, (match_ends + 1 + offsets).clamp(max=width - 1))
    texts.drafts[req_indices] = torch.where(best > 0, following.long(), NO_DRAFT)
