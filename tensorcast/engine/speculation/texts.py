"""`Texts`: the running requests' tokens on the device, which is the first to know how many drafts were accepted."""

from typing import NamedTuple

import torch
from torch import Tensor

NO_DRAFT = -1  # a drafter has no guess for this place, or for any later one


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
