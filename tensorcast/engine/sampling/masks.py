"""Applies the token masks of constrained requests to their logits, with plain PyTorch ops."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tensorcast.engine.transfer import Transfers

MAX_MASKED_LOGITS = 2**23  # rows are taken in parts, whose temporaries have up to 6 bytes for each logit
WORD_BYTES = 4  # masks are uploaded as int32

TokenMasks = Mapping[int, np.ndarray]  # by row of the logits; token i is allowed if bit i % 8 of byte i // 8 is set


def is_allowed(mask: np.ndarray, token: int) -> bool:
    byte, bit = divmod(token, 8)
    return 0 <= byte < len(mask) and bool(mask[byte] >> bit & 1)


def masked_logits(logits: Tensor, masks: TokenMasks, transfers: Transfers) -> Tensor:
    """Return a copy of logits [rows, vocabulary] with -inf for each token that its row's mask does not allow."""
    vocab_size = logits.shape[1]
    width = math.ceil(vocab_size / (8 * WORD_BYTES)) * WORD_BYTES
    packed = np.zeros((len(masks), width), np.uint8)
    for target, mask in zip(packed, masks.values(), strict=True):
        target[: len(mask)] = mask[:width]
    all_bytes = transfers.upload(packed.view(np.int32)).view(torch.uint8)
    all_rows = transfers.upload(np.array(list(masks), np.int64))
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)

    result = logits.detach().clone()
    part_size = max(MAX_MASKED_LOGITS // vocab_size, 1)
    for rows, mask_bytes in zip(all_rows.split(part_size), all_bytes.split(part_size), strict=True):
        bits = (mask_bytes[:, :, None] >> shifts).bitwise_and_(1).flatten(1)[:, :vocab_size]
        result.index_copy_(0, rows, result.index_select(0, rows).masked_fill_(bits == 0, -math.inf))
    return result
