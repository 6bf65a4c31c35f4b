"""Attention with grouped heads. Padding, windows and a static cache's live length all arrive in the mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast.ops.library import define, widen


def _like_spans(mask: Tensor) -> Tensor:
    return mask.new_empty((*mask.shape[:-1], 3), dtype=torch.int32)


@define(_like_spans)
def mask_spans(mask: Tensor) -> Tensor:
    """For each row of a mask: its first live key, the end of its live keys, and whether the mask matters between.

    An additive row with no live key spans everything, because softmax then weighs the keys alike.
    """
    size = mask.shape[-1]
    live, plain = (mask, mask) if mask.dtype == torch.bool else (~(mask <= torch.finfo(mask.dtype).min), mask == 0)
    index = torch.arange(size, device=mask.device)
    first = torch.where(live, index, size).amin(-1)
    end = torch.where(live, index + 1, 0).amax(-1)
    first, end = torch.where(end > 0, first, 0), torch.where(end > 0, end, 0 if mask.dtype == torch.bool else size)
    return torch.stack([first, end, plain.sum(-1) != end - first], -1).to(torch.int32).contiguous()


def like_attention(q: Tensor, _: Any, v: Tensor, *__: Any) -> Tensor:
    """Tokens lie outside heads in memory, so merging the heads afterwards is a view."""
    batch, heads, tokens, _ = q.shape
    return q.new_empty((batch, tokens, heads, v.shape[-1])).transpose(1, 2)


@define(like_attention)
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None, scale: float, causal: bool,
    softcap: float, k_scales: Tensor | None, v_scales: Tensor | None,
) -> Tensor:  # fmt: skip
    """softmax(cap(q k^T scale) + mask) v, for q [B, H, T, D] and k, v [B, H / group, S, D].

    The mask is 4-D, boolean or additive, and broadcasts. `spans` is `mask_spans(mask)`, when the graph computes that
    once for all layers. `causal` lets query i see keys up to i, and excludes a mask. A `softcap` of 0 is none.
    With scales, k and v are a quantized cache.
    """
    out = like_attention(q, k, v)
    if out.numel() == 0:
        return out
    if k_scales is not None and v_scales is not None:
        k, v = (k.float() * k_scales).to(q.dtype), (v.float() * v_scales).to(q.dtype)
    k, v = (t if t.shape[1] == q.shape[1] else t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    if not softcap:
        return out.copy_(F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale))
    scores = torch.tanh(widen(q) @ widen(k).mT * scale / softcap) * softcap
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    return out.copy_(weights.to(v.dtype) @ v)
