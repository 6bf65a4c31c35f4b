"""The state of speculative decoding on the device, which its kernels and its PyTorch path share.

This module works without Triton.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NO_DRAFT = -1  # a drafter has no guess for this place, or for any later one
LONGEST_NGRAM = 8  # the most tokens at a text's end that are compared with its earlier ones

# The columns of the result of accepting. The samples follow.
NUM_NEW, NUM_DRAFTED, FIRST_SAMPLE = range(3)


class Texts(NamedTuple):
    """A row for each `req_index`. The tensors keep their addresses, so a CUDA graph may hold them.

    A request that decodes has its last token at position `lengths - 1`, and the model has yet to compute that one.
    """

    token_ids: Tensor  # int32 [requests, positions]: the prompt and the output; what follows them is stale
    lengths: Tensor  # int64 [requests]
    drafts: Tensor  # int64 [requests, most drafts]: the guesses for the positions from `lengths` on

    @classmethod
    def allocate(cls, max_num_reqs: int, max_length: int, max_drafts: int, device: torch.device) -> "Texts":
        with torch.inference_mode(False):
            return cls(
                torch.zeros((max_num_reqs, max_length + 1), dtype=torch.int32, device=device),
                torch.ones(max_num_reqs, dtype=torch.long, device=device),
                torch.full((max_num_reqs, max_drafts), NO_DRAFT, dtype=torch.long, device=device),
            )


class StepRows(NamedTuple):
    """The views of a step's inputs that depend on the requests' lengths. All are int64 and contiguous."""

    input_ids: Tensor  # [tokens]; -1 - j stands for the j-th token after a request's last one
    positions: Tensor
    req_indices: Tensor
    is_long: Tensor
    group_rows: Tensor  # [2 * KV cache groups, tokens]: each group's first positions and its slot mapping
    image_rows: Tensor | None  # [rows, tokens]: the inputs of a step with images that move with the position
    sampled_rows: Tensor  # [2, logits]: each row's request, and the position of the token that it samples
    run_length: int


class Paging(NamedTuple):
    """What turns a position into the inputs of attention."""

    block_tables: Tensor  # int32 [at least the groups of attention layers, requests, blocks]
    windows: Tensor  # int64 [those groups, 2]: the window or 0, and whether it is chunked
    block_size: int
    long_from: int | None  # LongRoPE's switch


class ScratchStates(NamedTuple):
    """The recurrent states of all layers. Token t of a verifying step leaves its own in slot `first_scratch + t`."""

    tensors: Sequence[Tensor]  # contiguous, with the slots along the first axis
    addresses: Tensor  # int64 [tensors, 2]: where each begins, and the 16-bit words in one slot
    first_scratch: int
    most_words: int
    is_aligned: bool  # whether every slot begins at a multiple of 16 bytes

    @classmethod
    def of(cls, tensors: Sequence[Tensor], first_scratch: int) -> "ScratchStates":
        rows = [(tensor.data_ptr(), tensor[0].nbytes // 2) for tensor in tensors]
        with torch.inference_mode(False):
            addresses = torch.tensor(rows, device=tensors[0].device)
        is_aligned = all(address % 16 == 0 and words % 8 == 0 for address, words in rows)
        return cls(tensors, addresses, first_scratch, max(words for _, words in rows), is_aligned)
