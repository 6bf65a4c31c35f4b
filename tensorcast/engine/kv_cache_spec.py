"""`KVCacheSpec`: what the layers of one KV cache group keep of a text."""

import math
from typing import NamedTuple, TypeVar

import numpy as np

NULL_BLOCK = 0  # the block that padding writes to, which no request is given

Position = TypeVar("Position", int, np.ndarray)


class KVCacheSpec(NamedTuple):
    """How far back the layers of one KV cache group attend: in a sliding window, in fixed chunks, or to the start.

    The recurrent states of all layers form one more group, which comes last. Its block is a state slot, and stands for
    a whole text of any length.
    """

    window: int = 0  # 0 is full attention
    chunked: bool = False
    recurrent: bool = False
    depends_on_prompt_end: bool = False  # whether the states treat a prompt's tokens unlike generated ones

    def first_position(self, position: Position) -> Position:
        """Return the first position that a token at `position` attends to."""
        if not self.window:
            return position * 0
        if self.chunked:
            return position // self.window * self.window
        return (position - self.window + 1) * (position >= self.window)

    def slots_per_block(self, block_size: int) -> int:
        return 1 if self.recurrent else block_size

    def max_num_blocks(self, num_tokens: int, prefill_chunk: int, block_size: int) -> int:
        """Return the most blocks that a request holds at once while it grows to `num_tokens`."""
        if self.recurrent:
            return 1
        num_blocks = math.ceil(num_tokens / block_size)
        if not self.window:
            return num_blocks
        return min(num_blocks, math.ceil((self.window + prefill_chunk - 2) / block_size) + 1)
