"""Rotary position embedding (RoPE), alone and fused with the norms before it and the KV cache write after it."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from tensorcast.ops.arguments import OpArgs, T
from tensorcast.ops.cache import kv_cache_write
from tensorcast.ops.common import like_first, like_input
from tensorcast.ops.norm import Norm, normalize
from tensorcast.ops.registry import Traits, define


@dataclass(slots=True)
class RopeArgs(OpArgs, Generic[T]):
    """The arguments of `rope`."""

    x: T
    cos: T
    sin: T
    rotary: int  # how many of the first channels are rotated
    interleaved: bool  # a pair is two neighbours (GPT-J), and not two channels rotary / 2 apart (GPT-NeoX)


@dataclass(slots=True)
class QKRopeArgs(OpArgs, Generic[T]):
    """The arguments of `qk_rope`. The norms of the queries and the keys differ only in their weights."""

    q: T
    k: T
    cos: T
    sin: T
    rotary: int
    interleaved: bool
    q_weight: T | None
    k_weight: T | None
    kind: str
    eps: float
    offset: float
    round_first: bool

    @property
    def q_norm(self) -> Norm[T]:
        return Norm(self.q_weight, None, self.kind, self.eps, self.offset, self.round_first)

    @property
    def k_norm(self) -> Norm[T]:
        return Norm(self.k_weight, None, self.kind, self.eps, self.offset, self.round_first)


@dataclass(slots=True)
class QKRopeCacheArgs(QKRopeArgs[T]):
    """The arguments of `qk_rope_cache`: those of `qk_rope`, and then the cache write's."""

    v: T
    k_cache: T
    v_cache: T
    positions: T  # the slot mapping: each token's slot, or 0-d with the first of consecutive slots
    k_scales: T | None = None
    v_scales: T | None = None
    normalizes_values: bool = False  # each head of v first gets an RMSNorm with `eps` and no weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor, rotary: int, interleaved: bool) -> Tensor:
    rotated, kept = x[..., :rotary], x[..., rotary:]
    if cos.shape[-1] != rotary:  # the tables have one entry for each pair
        cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
        if interleaved:
            rotated = torch.cat([rotated[..., ::2], rotated[..., 1::2]], -1)
            interleaved = False
    if interleaved:
        partner = torch.stack([-rotated[..., 1::2], rotated[..., ::2]], -1).flatten(-2)
    else:
        partner = torch.cat([-rotated[..., rotary // 2 :], rotated[..., : rotary // 2]], -1)
    return torch.cat([rotated * cos + partner * sin, kept], -1).contiguous()


@define(like_input)
def rope(args: RopeArgs[Tensor]) -> Tensor:
    """Rotate the first `rotary` channels of x in pairs.

    The tables broadcast against x. They are `rotary` wide, or have one entry for each pair. In that case the result
    holds the first members of all pairs and then the second ones, even if they were neighbours.
    """
    return rotate(args.x, args.cos, args.sin, args.rotary, args.interleaved)


def _normalize_and_rotate(args: QKRopeArgs[Tensor]) -> tuple[Tensor, Tensor]:
    rotation = args.cos, args.sin, args.rotary, args.interleaved
    return rotate(normalize(args.q, args.q_norm), *rotation), rotate(normalize(args.k, args.k_norm), *rotation)


@define(lambda args: (like_first(args.q), like_first(args.k)))
def qk_rope(args: QKRopeArgs[Tensor]) -> tuple[Tensor, Tensor]:
    """Apply an optional RMSNorm to each head, and then RoPE, to queries and keys [B, heads, T, D]."""
    return _normalize_and_rotate(args)


@define(
    lambda args: like_first(args.q),
    mutates=("k_cache", "v_cache", "k_scales", "v_scales"),
    traits=Traits(overwrites_rows=True),
)
def qk_rope_cache(args: QKRopeCacheArgs[Tensor]) -> Tensor:
    """Compute `qk_rope`, write the keys and values into KV caches [B, heads, S, D], and return the queries.

    With scales, the caches are quantized.
    """
    q, k = _normalize_and_rotate(args)
    v = normalize(args.v, Norm(kind="rms", eps=args.eps)) if args.normalizes_values else args.v
    kv_cache_write(k, v, args.k_cache, args.v_cache, args.positions, args.k_scales, args.v_scales)
    return q
