"""What the recurrent ops share: the decay of a state, and how the engine's row of tokens maps to state slots.

Each recurrence is two ops. The plain one takes a batch of sequences and an optional initial state. The paged one takes
the engine's single row of decodes and prefills, and updates each sequence's state slot in place.
"""

import itertools
from collections.abc import Callable
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast.ops.arguments import T
from tensorcast.ops.common import widen
from tensorcast.ops.paged import run_length

NULL_SLOT = 0  # reading it gives a zero state, and writing it stores nothing
BODY_CHUNK = 64  # the tokens that the bodies of the scans take at a time


class Decay(NamedTuple, Generic[T]):
    """How much of a head's state each token keeps: exp(step * A), where step is dt + dt_bias or its softplus."""

    dt: T  # [B, T, heads]
    a: T | None = None  # [heads]; A is 1 without it
    dt_bias: T | None = None  # [heads]
    softplus: bool = False
    a_is_log: bool = False  # A is -exp(a)


class Sequences(NamedTuple, Generic[T]):
    """Says which tokens of the engine's row form a sequence, and where each sequence keeps its state.

    A sequence whose first token is t starts from slot read_slots[t], and leaves its state in slot write_slots[t]. The
    two differ when the old state stays in the prefix cache. No sequence writes a slot that another one uses, but
    under `decode_runs` a decode starts from the slot that the one before it writes.
    """

    read_slots: T
    write_slots: T
    # Padding repeats the last position, so a prefill has 1 + its last position - its first position real tokens. The
    # rest advance no state, and their results are zero.
    positions: T
    query_start_loc: T  # see `Pages`


def time_steps(decay: Decay[Tensor]) -> Tensor:
    """Return the step [B, T, heads] of each token, in fp32."""
    steps = widen(decay.dt) if decay.dt_bias is None else widen(decay.dt) + decay.dt_bias
    return F.softplus(steps) if decay.softplus else steps


def log_decays(decay: Decay[Tensor], steps: Tensor) -> Tensor:
    """Return step * A."""
    if decay.a is None:
        return steps
    rates = decay.a.to(steps.dtype)
    return steps * (-rates.exp() if decay.a_is_log else rates)


def pairwise_decays(log_decay: Tensor) -> Tensor:
    """For [..., tokens], return [..., i, j]: how much of what token j wrote is left after token i, or 0 if j > i.

    Each span is summed by itself, because a difference of two running sums loses the small ones.
    """
    tokens = log_decay.shape[-1]
    spans = log_decay[..., None].expand(*log_decay.shape, tokens).tril(-1).cumsum(-2)
    return spans.exp().tril()


def by_head(x: Tensor, heads: int) -> Tensor:
    """Turn [B, T, groups, D] into [B, heads, T, D] in fp32. A group serves consecutive heads."""
    return widen(x).transpose(1, 2).repeat_interleave(heads // x.shape[2], 1)


def state_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of a scan's state for inputs like x."""
    return torch.promote_types(x.dtype, torch.float32)


# Takes a function that picks a batch of sequences [B, T, ...] out of a row [1, tokens, ...], and their states.
# Returns their results and their new states.
Advance = Callable[[Callable[[Tensor], Tensor], Tensor], tuple[Tensor, Tensor]]


def advance_sequences(advance: Advance, state: Tensor, sequences: Sequences[Tensor], out: Tensor) -> Tensor:
    """Run a recurrence on the decodes as one batch, and on each prefill. Fill `out` and update the state slots."""
    _, decodes, *prefill_ends = sequences.query_start_loc.tolist()
    positions = sequences.positions.tolist()
    length = run_length.get()
    batches = [torch.arange(offset, decodes, length)[:, None] for offset in range(min(length, decodes))]
    for start, stop in itertools.pairwise([decodes, *prefill_ends]):
        if start < stop:
            batches.append(torch.arange(start, start + 1 + positions[stop - 1] - positions[start])[None])

    out.zero_()
    for batch in batches:
        tokens = batch.to(state.device)
        read_slots = sequences.read_slots[tokens[:, 0]]
        write_slots = sequences.write_slots[tokens[:, 0]]
        initial = state[read_slots]
        initial[read_slots == NULL_SLOT] = 0
        out[0, tokens], final = advance(lambda row: row[0, tokens], initial)  # noqa: B023 (it is called at once)
        is_stored = write_slots != NULL_SLOT
        state[write_slots[is_stored]] = final[is_stored].to(state.dtype)
    return out
