"""Test inputs for sparse attention and its indexer."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tensorcast.config.kernel_choice import UNQUANTIZED
from tensorcast.ops import sparse as ops
from tensorcast.tools.verify.cases.attention import (
    Heads,
    LatentHeads,
    PagedStep,
    draw_latent_queries,
    draw_paged_cache,
    draw_pages,
    draw_projection,
)
from tensorcast.tools.verify.cases.source import Source, cases_for

KEYS = 150


@cases_for(ops.index_scores)
def _index_scores(draw: Source) -> Iterator[ops.IndexScoresArgs[Tensor]]:
    for tokens, heads, size in (1, 64, 128), (5, 6, 24), (0, 4, 16):
        q = draw(2, heads, tokens, size).transpose(1, 2)
        yield ops.IndexScoresArgs(q, draw(2, KEYS, size), draw(2, tokens, heads).float(), size**-0.5)


@cases_for(ops.paged_top_keys)
def _paged_top_keys(draw: Source) -> Iterator[ops.PagedTopKeysArgs[Tensor]]:
    """The operands are small integers. So the scores are exact in any order of summing, and many of them tie."""
    steps = [
        (PagedStep([300, 3, 39, 40]), 64, 128, 40),
        (PagedStep([70], [(0, 5), (20, 4)], window=50, block_size=5), 3, 8, 3),
    ]
    if draw.device.type == "cuda":  # more keys than one pass of the selection's loop takes
        steps.append((PagedStep([9000, 2047], [(2040, 20)], window=9999), 64, 128, 2048))
    for step, heads, size, count in steps:
        pages = draw_pages(draw, step)
        tokens = len(pages.positions)
        k, _ = draw_paged_cache(draw, pages, "", 1, size)
        q, weights = draw(1, tokens, heads, size), draw(1, tokens, heads).float()
        yield ops.PagedTopKeysArgs(q.round(), k.round(), weights.round(), 0.25, pages, count)


def _selection(draw: Source, tokens: int, count: int) -> Tensor:
    """Draw a selection for two sequences. Rows have gaps and short ends, and the last is empty."""
    selected = torch.rand(2, tokens, KEYS, generator=draw.generator).argsort()[..., :count]
    selected[torch.rand(selected.shape, generator=draw.generator) < 0.1] = ops.NO_KEY
    selected[0, :, count // 2 :] = ops.NO_KEY
    selected[1, 1:][-1:] = ops.NO_KEY
    return selected.to(draw.device, torch.int32)


@cases_for(ops.sparse_attention)
def _sparse_attention(draw: Source) -> Iterator[ops.SparseAttentionArgs[Tensor]]:
    cases = (1, 128, Heads(3, 3, 192, 128)), (3, 37, Heads(4, 2, 64, 48, 5.0, "fp8")), (0, 8, Heads(2, 1, 16, 16))
    for tokens, count, shape in cases:
        q = draw(2, tokens, shape.heads, shape.size).transpose(1, 2)
        k, k_scales = draw.cache(shape.cache, 2, shape.kv_heads, KEYS, shape.size)
        v, v_scales = draw.cache(shape.cache, 2, shape.kv_heads, KEYS, shape.value_size)
        sinks = draw(shape.heads) + 3 if shape.kv_heads == 2 else None
        selected = _selection(draw, tokens, count)
        yield ops.SparseAttentionArgs(q, k, v, selected, shape.size**-0.5, shape.softcap, k_scales, v_scales, sinks)


@cases_for(ops.sparse_latent_attention)
def _sparse_latent_attention(draw: Source) -> Iterator[ops.SparseLatentAttentionArgs[Tensor]]:
    """A quantized projection takes only the first case."""
    cases = [
        (2, 20, LatentHeads(6, 24, 96, "fp8")),
        (1, 128, LatentHeads(16, 128, 512)),
        (2, 70, LatentHeads(72, 16, 512)),
    ]
    for tokens, count, shape in cases if draw.format == UNQUANTIZED else cases[:1]:
        q, q_rope = draw_latent_queries(draw, 2, tokens, shape)
        latent, latent_scales = draw.cache(shape.cache, 2, 1, KEYS, shape.rank)
        k_rope, rope_scales = draw.cache(shape.cache, 2, 1, KEYS, shape.size // 2)
        selected = _selection(draw, tokens, count)
        scale = (1.5 * shape.size) ** -0.5
        projection = draw_projection(draw, shape)
        yield ops.SparseLatentAttentionArgs(
            q, latent, k_rope, selected, scale, q_rope, latent_scales, rope_scales, projection
        )
