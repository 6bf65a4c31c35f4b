"""What the engine asks of a drafter, and what it tells one.

A step calls `propose` if it verifies drafts, then runs the model and accepts tokens, and then calls `observe`. Neither
may wait for the device. A drafter affects only the speed: whatever it proposes, the output is the model's own.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from tensorcast.engine.model_input import StepShape
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.engine.scheduler import ScheduledRequest
from tensorcast.kernels.speculation_state import Texts


class DraftContext(NamedTuple):
    """What a drafter works with. The tensors keep their addresses."""

    runner: ModelRunner  # of the model that verifies
    texts: Texts
    # A drafter's cache has a slot for each position of a text, in the blocks that this table names. So the prefix cache
    # and preemption cover it too. Entries past a request's blocks are stale.
    block_table: Tensor  # int32 [requests, blocks]
    host_block_table: np.ndarray
    draft_lengths: Sequence[int]  # every `num_drafts` that `propose` may be asked for


class DraftBatch(NamedTuple):
    """The requests of a step that verifies drafts. All of them decode.

    The host does not know their lengths: `part.start` is only the least position that a last token can have.
    """

    parts: list[ScheduledRequest]
    num_drafts: int
    req_indices: Tensor  # int64 [parts]
    slot_stops: Tensor  # int64 [parts]: positions from here on have no slot, and may be past the model's context
    # Takes logits [rows, any vocabulary], and int64 [2, rows] with each row's `req_index` and the position of the token
    # to choose. Returns int64 [rows]. It applies the request's settings and the noise of the model's own draw at that
    # position, so that similar logits give the same token. Penalties count the earlier `Texts.drafts`. It launches two
    # kernels, and must not be captured in a CUDA graph.
    choose: Callable[[Tensor, Tensor], Tensor]


class FinishedStep(NamedTuple):
    """A step that has been launched, with its sampling. `Texts` has its new tokens. The tensors last until the next.

    The token after a row's is at `positions + 1` in its text. A row whose `positions + 1` is not below the text's
    length was a rejected draft. If the step has sampled for a request, its last row that stands has `length - 2`.
    """

    shape: StepShape  # with `run_length` > 1, part i has the rows from `i * run_length` on
    parts: list[ScheduledRequest]  # in the order of their rows; a decode's `start` is a lower bound
    admitted: list[ScheduledRequest]  # those that are new in their `req_index`; the prefix cache had all before `start`
    token_data: Tensor  # [rows, tokens] as in `paged_forward.py`, with true positions; an input id may be negative
    query_start_loc: Tensor
    slot_mapping: Callable[[], Tensor]  # [tokens] in the drafter's cache; padding has slots of the null block


class Drafter:
    """The defaults are those of a drafter that has no weights and no cache."""

    hidden_layers: tuple[int, ...] = ()  # of the verifying model, whose hidden states the drafter reads
    lookahead = 0  # the slots that `propose` wants from a last token's on, if those are more than `num_drafts + 1`

    def attach(self, context: DraftContext) -> None:
        """Compile, and allocate all but the cache. This comes first, and again if the engine gets another runner."""
        self.context = context

    def block_bytes(self) -> int:
        """Return the bytes that its cache takes for one block on this rank. It is asked before `attach`."""
        return 0

    def reserved_bytes(self) -> int:
        """Return the device memory that its steps will take besides the cache."""
        return 0

    def allocate(self, num_blocks: int) -> None:
        """Replace its cache by one with this many blocks, and the null block. `bind` follows."""

    def bind(self, keeps_memory: bool) -> None:
        """Look up its weights, as `ModelRunner.bind` does."""

    def unbind(self) -> None:
        """Let go of its weights at the end of a call of `generate`."""

    def warm_up(self) -> None:
        """Compile every kernel and capture every CUDA graph. Only an `Engine` calls it, while no request has blocks."""

    def propose(self, batch: DraftBatch) -> None:
        """Write the first `num_drafts` columns of the batch's rows of `Texts.drafts`, the same on all ranks."""
        raise NotImplementedError

    def observe(self, step: FinishedStep) -> None:
        """Follow a step. Every step is shown, including prefills and those without drafts."""


class DraftLengthPolicy(Protocol):
    """Chooses how many tokens a step drafts. All ranks must choose alike, so it may not read a clock."""

    def choose(self, parts: Sequence[ScheduledRequest], allowed: Sequence[int]) -> int:
        """Return 0 or one of `allowed`, which is in rising order, for a step in which these requests decode."""

    def record(self, asked: np.ndarray, drafted: np.ndarray, accepted: np.ndarray) -> None:
        """Learn from a finished step, for each request: the drafts that it had room for, got, and kept."""
