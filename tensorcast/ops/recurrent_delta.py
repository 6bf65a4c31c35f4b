"""The gated delta rule, the linear attention of Gated DeltaNet. Each value head has a state S of [K, V]:

S = decay_t * S
S = S + k_t (beta_t * (v_t - S^T k_t))^T
o_t = S^T q_t
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from tensorcast.ops import recurrent
from tensorcast.ops.arguments import OpArgs, T
from tensorcast.ops.common import like_first, widen
from tensorcast.ops.recurrent import Decay, Sequences
from tensorcast.ops.registry import Traits, define

L2_NORM_EPS = 1e-6


class DeltaInputs(NamedTuple, Generic[T]):
    """The delta rule's inputs besides its decay. A key head serves consecutive value heads."""

    q: T  # [B, T, key heads, K]
    k: T
    v: T  # [B, T, value heads, V]
    beta: T  # [B, T, value heads]
    scale: float  # of q
    normalize_qk: bool = False  # first divide q and k by sqrt(sum of squares + L2_NORM_EPS)
    beta_sigmoid: bool = False
    beta_scale: float = 1.0  # applied after the sigmoid


@dataclass(slots=True)
class DeltaRuleArgs(OpArgs, Generic[T]):
    """The arguments of `gated_delta_rule`."""

    inputs: DeltaInputs[T]
    decay: Decay[T]
    initial: T | None  # [B, value heads, K, V]


@dataclass(slots=True)
class PagedDeltaRuleArgs(OpArgs, Generic[T]):
    """The arguments of `paged_gated_delta_rule`."""

    inputs: DeltaInputs[T]
    decay: Decay[T]
    state: T  # [slots, value heads, K, V] in fp32
    sequences: Sequences[T]


def _like_state(inputs: DeltaInputs[Tensor]) -> Tensor:
    batch, _, heads, value_size = inputs.v.shape
    return inputs.v.new_empty((batch, heads, inputs.k.shape[-1], value_size), dtype=recurrent.state_dtype(inputs.v))


def _l2_normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def _advance_chunk(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the results of some tokens, whose inputs are [B, heads, tokens, ...], and the state after them.

    What a token writes depends on what the earlier ones wrote, which makes a triangular system of equations.
    """
    between = recurrent.pairwise_decays(log_decay)
    since_start = log_decay.cumsum(-1).exp()[..., None]
    beta = beta[..., None]
    written = beta * (v - since_start * (k @ state))
    if q.shape[2] > 1:
        written = torch.linalg.solve_triangular(beta * between * (k @ k.mT), written, upper=False, unitriangular=True)
    out = since_start * (q @ state) + (between * (q @ k.mT)) @ written
    return out, since_start[:, :, -1:] * state + (between[:, :, -1, :, None] * k).mT @ written


def apply_delta_rule(args: DeltaRuleArgs[Tensor]) -> tuple[Tensor, Tensor]:
    inputs = args.inputs
    _, tokens, heads, _ = inputs.v.shape
    q, k, v = (recurrent.by_head(x, heads) for x in (inputs.q, inputs.k, inputs.v))
    if inputs.normalize_qk:
        q, k = _l2_normalize(q), _l2_normalize(k)
    q = q * inputs.scale
    beta = widen(inputs.beta).to(v.dtype).mT
    beta = (beta.sigmoid() if inputs.beta_sigmoid else beta) * inputs.beta_scale
    log_decay = recurrent.log_decays(args.decay, recurrent.time_steps(args.decay)).to(v.dtype).mT

    out = like_first(inputs.v)
    state = _like_state(inputs)
    state = state.zero_() if args.initial is None else state.copy_(args.initial)
    for start in range(0, tokens, recurrent.BODY_CHUNK):
        chunk = slice(start, start + recurrent.BODY_CHUNK)
        result, state = _advance_chunk(
            q[:, :, chunk], k[:, :, chunk], v[:, :, chunk], beta[:, :, chunk], log_decay[:, :, chunk], state
        )
        out[:, chunk] = result.transpose(1, 2)
    return out, state.contiguous()


@define(
    lambda args: (like_first(args.inputs.v), _like_state(args.inputs)),
    traits=Traits(category="attention"),
)
def gated_delta_rule(args: DeltaRuleArgs[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the results [B, T, value heads, V] of the gated delta rule, and the final states in fp32."""
    return apply_delta_rule(args)


@define(
    lambda args: like_first(args.inputs.v),
    mutates=("state",),
    traits=Traits(category="attention", body_syncs=True),
)
def paged_gated_delta_rule(args: PagedDeltaRuleArgs[Tensor]) -> Tensor:
    """Apply `gated_delta_rule` to each sequence in a row of tokens, and update its state slot."""
    inputs, decay = args.inputs, args.decay

    def advance(pick: Callable[[Tensor], Tensor], initial: Tensor) -> tuple[Tensor, Tensor]:
        picked = inputs._replace(q=pick(inputs.q), k=pick(inputs.k), v=pick(inputs.v), beta=pick(inputs.beta))
        return apply_delta_rule(DeltaRuleArgs(picked, decay._replace(dt=pick(decay.dt)), initial))

    return recurrent.advance_sequences(advance, args.state, args.sequences, like_first(inputs.v))
