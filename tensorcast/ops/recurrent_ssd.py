"""Mamba 2's selective scan, the state space duality (SSD). Each head has a state S of [P, N]:

S = decay_t * S + step_t * x_t b_t^T
y_t = S c_t + skip * x_t
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from tensorcast.ops import recurrent
from tensorcast.ops.arguments import OpArgs, T
from tensorcast.ops.common import like_first
from tensorcast.ops.recurrent import Decay, Sequences
from tensorcast.ops.registry import Traits, define


class SSDInputs(NamedTuple, Generic[T]):
    """The scan's inputs besides its decay. A group of b and c serves consecutive heads."""

    x: T  # [B, T, heads, P]
    b: T  # [B, T, groups, N]
    c: T
    skip: T | None = None  # [heads], Mamba's D
    dt_min: float | None = None  # the step is clamped after its softplus
    dt_max: float | None = None


@dataclass(slots=True)
class SSDArgs(OpArgs, Generic[T]):
    """The arguments of `ssd_scan`."""

    inputs: SSDInputs[T]
    decay: Decay[T]
    initial: T | None  # [B, heads, P, N]


@dataclass(slots=True)
class PagedSSDArgs(OpArgs, Generic[T]):
    """The arguments of `paged_ssd_scan`."""

    inputs: SSDInputs[T]
    decay: Decay[T]
    state: T  # [slots, heads, P, N] in fp32
    sequences: Sequences[T]
    # [T]; if it is given, only the tokens where it is not 0 have their step clamped. transformers clamps the steps of
    # a prompt, but not those of generated tokens.
    clamped: T | None


def _like_state(inputs: SSDInputs[Tensor]) -> Tensor:
    batch, _, heads, head_size = inputs.x.shape
    return inputs.x.new_empty((batch, heads, head_size, inputs.b.shape[-1]), dtype=recurrent.state_dtype(inputs.x))


def _advance_chunk(written: Tensor, b: Tensor, c: Tensor, log_decay: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the results of some tokens, whose inputs are [B, heads, tokens, ...], and the state after them."""
    between = recurrent.pairwise_decays(log_decay)
    since_start = log_decay.cumsum(-1).exp()[..., None]
    out = since_start * (c @ state.mT) + (between * (c @ b.mT)) @ written
    return out, since_start[:, :, -1:] * state + (between[:, :, -1, :, None] * written).mT @ b


def apply_ssd(args: SSDArgs[Tensor], clamped: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Run the scan. `clamped` is [B, T]."""
    inputs = args.inputs
    _, tokens, heads, _ = inputs.x.shape
    x, b, c = (recurrent.by_head(tensor, heads) for tensor in (inputs.x, inputs.b, inputs.c))
    steps = recurrent.time_steps(args.decay).to(x.dtype)
    if inputs.dt_min is not None or inputs.dt_max is not None:
        limited = steps.clamp(inputs.dt_min, inputs.dt_max)
        steps = limited if clamped is None else torch.where(clamped[..., None] != 0, limited, steps)
    log_decay = recurrent.log_decays(args.decay, steps).mT
    written = x * steps.mT[..., None]

    out = like_first(inputs.x)
    state = _like_state(inputs)
    state = state.zero_() if args.initial is None else state.copy_(args.initial)
    for start in range(0, tokens, recurrent.BODY_CHUNK):
        chunk = slice(start, start + recurrent.BODY_CHUNK)
        result, state = _advance_chunk(
            written[:, :, chunk], b[:, :, chunk], c[:, :, chunk], log_decay[:, :, chunk], state
        )
        if inputs.skip is not None:
            result = result + inputs.skip[:, None, None] * x[:, :, chunk]
        out[:, chunk] = result.transpose(1, 2)
    return out, state.contiguous()


@define(
    lambda args: (like_first(args.inputs.x), _like_state(args.inputs)),
    traits=Traits(category="attention"),
)
def ssd_scan(args: SSDArgs[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the results [B, T, heads, P] of Mamba 2's scan, and the final states in fp32."""
    return apply_ssd(args)


@define(
    lambda args: like_first(args.inputs.x),
    mutates=("state",),
    traits=Traits(category="attention", body_syncs=True),
)
def paged_ssd_scan(args: PagedSSDArgs[Tensor]) -> Tensor:
    """Apply `ssd_scan` to each sequence in a row of tokens, and update its state slot."""
    inputs, decay = args.inputs, args.decay

    def advance(pick: Callable[[Tensor], Tensor], initial: Tensor) -> tuple[Tensor, Tensor]:
        picked = inputs._replace(x=pick(inputs.x), b=pick(inputs.b), c=pick(inputs.c))
        clamped = None if args.clamped is None else pick(args.clamped[None])
        return apply_ssd(SSDArgs(picked, decay._replace(dt=pick(decay.dt)), initial), clamped)

    return recurrent.advance_sequences(advance, args.state, args.sequences, like_first(inputs.x))
