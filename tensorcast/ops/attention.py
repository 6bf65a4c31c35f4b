"""Attention with grouped heads (GQA), and multi-head latent attention (MLA).

Padding, sliding windows and the live length of a static KV cache all arrive in the mask.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from tensorcast.config.formats import parse_format
from tensorcast.ops import codes
from tensorcast.ops.arguments import OpArgs, T
from tensorcast.ops.common import widen
from tensorcast.ops.registry import Traits, define


@dataclass(slots=True)
class AttentionArgs(OpArgs, Generic[T]):
    """The arguments of `attention`."""

    q: T  # [B, H, T, D]
    k: T  # [B, H / group, S, D]
    v: T
    mask: T | None  # 4-D, boolean or additive; it broadcasts
    spans: T | None  # `mask_spans(mask)`, if the graph computes that once for all layers
    scale: float
    causal: bool  # query i sees the keys up to i; it excludes a mask
    softcap: float = 0.0  # 0 means none
    k_scales: T | None = None  # with scales, k and v are a quantized KV cache
    v_scales: T | None = None
    sinks: T | None = None  # [H]: one more score for each head, whose value is zero
    key_bias: T | None = None  # [B or 1, H, 1, S]: added to every query's scores before the mask, as ALiBi is

    @property
    def caches(self) -> tuple[T, T]:
        return self.k, self.v

    @property
    def cache_scales(self) -> tuple[T | None, T | None]:
        return self.k_scales, self.v_scales

    def with_caches(self, caches: tuple[T, T], scales: tuple[T | None, T | None] = (None, None)) -> Self:
        return self.replace(k=caches[0], v=caches[1], k_scales=scales[0], v_scales=scales[1])


class LatentProjection(NamedTuple, Generic[T]):
    """The linear that expands a latent into every head's key and value (`kv_b_proj`). It may be quantized."""

    weight: T  # [H (D + DV), R]
    weight_scale: T | None = None
    zero: T | None = None
    global_scale: T | None = None
    format: str = ""


@dataclass(slots=True)
class LatentAttentionArgs(OpArgs, Generic[T]):
    """The arguments of `latent_attention`. Those that `AttentionArgs` also has mean the same."""

    q: T
    latent: T  # [B, 1, S, R]
    k_rope: T  # the rotated end of the keys, which all heads share
    mask: T | None
    spans: T | None
    scale: float
    causal: bool
    q_rope: T  # the rotated end of each head's query
    latent_scales: T | None
    rope_scales: T | None
    projection: LatentProjection[T]

    @property
    def caches(self) -> tuple[T, T]:
        return self.latent, self.k_rope

    @property
    def cache_scales(self) -> tuple[T | None, T | None]:
        return self.latent_scales, self.rope_scales

    def with_caches(self, caches: tuple[T, T], scales: tuple[T | None, T | None] = (None, None)) -> Self:
        return self.replace(latent=caches[0], k_rope=caches[1], latent_scales=scales[0], rope_scales=scales[1])


@define(lambda mask: mask.new_empty((*mask.shape[:-1], 3), dtype=torch.int32))
def mask_spans(mask: Tensor) -> Tensor:
    """Summarize each row of a mask: its first live key, the end of its live keys, and whether the mask matters between.

    An additive row with no live key spans everything, because softmax then weights all keys alike.
    """
    size = mask.shape[-1]
    if mask.dtype == torch.bool:
        is_live = is_plain = mask
        end_if_empty = 0
    else:
        is_live = ~(mask <= torch.finfo(mask.dtype).min)
        is_plain = mask == 0
        end_if_empty = size
    index = torch.arange(size, device=mask.device)
    end = torch.where(is_live, index + 1, 0).amax(-1)
    first = torch.where(end > 0, torch.where(is_live, index, size).amin(-1), 0)
    end = torch.where(end > 0, end, end_if_empty)
    return torch.stack([first, end, is_plain.sum(-1) != end - first], -1).to(torch.int32).contiguous()


def like_attention(q: Tensor, value_size: int) -> Tensor:
    """Allocate a result [B, H, T, value_size]. In memory it is [B, T, H, ...], so merging the heads is a view."""
    batch, heads, tokens, _ = q.shape
    return q.new_empty((batch, tokens, heads, value_size)).transpose(1, 2)


def latent_value_size(q: Tensor, projection: LatentProjection[Tensor]) -> int:
    """Return the size of a head's value. A head's rows of the projection are its key's and then its value's."""
    return projection.weight.shape[0] // q.shape[1] - q.shape[-1]


def like_latent(q: Tensor, projection: LatentProjection[Tensor]) -> Tensor:
    """Allocate the result of latent attention."""
    return like_attention(q, latent_value_size(q, projection))


def _dequantize_caches(args: AttentionArgs[Tensor] | LatentAttentionArgs[Tensor]) -> tuple[Tensor, Tensor]:
    first, second = args.caches
    first_scales, second_scales = args.cache_scales
    if first_scales is None or second_scales is None:
        return first, second
    return (first.float() * first_scales).to(args.q.dtype), (second.float() * second_scales).to(args.q.dtype)


def attend(args: AttentionArgs[Tensor]) -> Tensor:
    """Compute `attention`. The bodies of the other attention ops call this too."""
    q, mask = args.q, args.mask
    out = like_attention(q, args.v.shape[-1])
    if out.numel() == 0:
        return out
    group = q.shape[1] // args.k.shape[1]
    k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in _dequantize_caches(args))
    if not args.softcap and args.sinks is None and args.key_bias is None:
        return out.copy_(F.scaled_dot_product_attention(q, k, v, mask, is_causal=args.causal, scale=args.scale))
    scores = widen(q) @ widen(k).mT * args.scale
    if args.softcap:
        scores = torch.tanh(scores / args.softcap) * args.softcap
    if args.key_bias is not None:
        scores = scores + args.key_bias.to(scores.dtype)
    if args.causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if args.sinks is not None:
        scores = torch.cat([scores, args.sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    return out.copy_(weights[..., : k.shape[2]].to(v.dtype) @ v)


def attend_to_latent(args: LatentAttentionArgs[Tensor]) -> Tensor:
    """Compute `latent_attention`. The body of its paged form calls this too."""
    q = args.q
    weight, weight_scale, zero, global_scale, format = args.projection
    if weight_scale is not None:
        rank = args.latent.shape[-1]
        weight = codes.dequantize(weight, weight_scale, zero, global_scale, parse_format(format), rank).to(q.dtype)
    latent, k_rope = _dequantize_caches(args)
    to_keys, to_values = weight.unflatten(0, (q.shape[1], -1)).tensor_split([q.shape[-1]], 1)
    queries = torch.cat([torch.einsum("bhtd,hdr->bhtr", q, to_keys), args.q_rope], -1)
    keys = torch.cat([latent, k_rope], -1)
    mixed = attend(AttentionArgs(queries, keys, latent, args.mask, args.spans, args.scale, args.causal))
    return torch.einsum("bhtr,hdr->bthd", mixed, to_values).contiguous().transpose(1, 2)


@define(
    lambda args: like_attention(args.q, args.v.shape[-1]),
    defaults={"key_bias": None},
    traits=Traits(category="attention"),
)
def attention(args: AttentionArgs[Tensor]) -> Tensor:
    """Compute softmax(cap(q k^T * scale) + key_bias + mask) v."""
    return attend(args)


@define(
    lambda args: like_latent(args.q, args.projection),
    traits=Traits(category="attention", weight_format_arg="format"),
)
def latent_attention(args: LatentAttentionArgs[Tensor]) -> Tensor:
    """Compute `attention` whose keys and values are a projection of a latent, without expanding the latent.

    The projection's rows for keys are absorbed into the queries, and its rows for values into the result.
    """
    return attend_to_latent(args)


ATTENTIONS = attention, latent_attention


def attention_args(node: Node) -> AttentionArgs[Node] | LatentAttentionArgs[Node]:
    """Read a node that calls either of `ATTENTIONS`.

    Both views have `q`, `mask`, `spans`, `scale`, `causal`, `caches`, `cache_scales` and `with_caches`.
    """
    return LatentAttentionArgs.of(node) if node.target is latent_attention else AttentionArgs.of(node)
