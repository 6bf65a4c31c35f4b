"""Test inputs for attention: plain, latent (MLA) and paged."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.config.kernel_choice import UNQUANTIZED
from tensorcast.ops.attention import (
    AttentionArgs,
    LatentAttentionArgs,
    LatentProjection,
    attention,
    latent_attention,
    mask_spans,
)
from tensorcast.ops.paged import (
    PagedAttentionArgs,
    PagedLatentAttentionArgs,
    PagedMaskArgs,
    Pages,
    paged_attention,
    paged_latent_attention,
    paged_mask,
)
from tensorcast.ops.registry import op_spec
from tensorcast.tools.verify.cases.source import Source, cases_for

LATENT_VALUE_SIZE = 40


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    value_size: int
    softcap: float = 0.0
    cache: str = ""  # the dtype of a quantized KV cache
    has_key_bias: bool = False


class LatentHeads(NamedTuple):
    heads: int
    size: int  # the rotated part is half as wide
    rank: int
    cache: str = ""


class Context(NamedTuple):
    tokens: int
    keys: int
    mask: str  # one of `_masks`, "causal" or "none"


class PagedStep(NamedTuple):
    decodes: Sequence[int]  # the position of each decode token
    prefills: Sequence[tuple[int, int]] = ()  # the first position and the length of each prefill
    window: int = 999
    block_size: int = 16


ATTENTION_CASES = [
    (Context(1, 300, "window"), Heads(8, 2, 128, 128)),
    (Context(1, 200, "bias"), Heads(3, 3, 80, 48)),
    (Context(1, 40, "none"), Heads(6, 1, 64, 64, softcap=5.0)),
    (Context(3, 90, "holes"), Heads(4, 2, 256, 256)),
    (Context(150, 400, "window"), Heads(6, 2, 128, 128)),
    (Context(140, 140, "causal"), Heads(5, 5, 64, 64)),
    (Context(70, 230, "additive"), Heads(4, 2, 32, 32, softcap=5.0)),
    (Context(40, 100, "bias"), Heads(2, 1, 8, 8)),
    (Context(1, 300, "window"), Heads(8, 2, 128, 128, cache="fp8")),
    (Context(50, 200, "window"), Heads(4, 2, 64, 48, cache="int8")),
    (Context(1, 300, "window"), Heads(6, 6, 64, 64, has_key_bias=True)),
    (Context(70, 230, "additive"), Heads(4, 2, 32, 32, has_key_bias=True)),
    (Context(0, 20, "none"), Heads(2, 1, 64, 64)),
    (Context(1, 600, "none"), Heads(2, 1, 80, 160)),  # so many splits that several programs combine a row
    (Context(1, 70, "window"), Heads(8, 1, 512, 512)),
    (Context(9, 50, "window"), Heads(4, 1, 512, 320)),
]
# These fill a GPU without splitting the keys, and would take too long on a CPU.
UNSPLIT_CASES = [(Context(600, 700, mask), Heads(16, 2, 128, 128)) for mask in ("window", "holes", "additive", "bias")]
LATENT_CASES = [
    (Context(1, 150, "window"), LatentHeads(16, 128, 512)),
    (Context(3, 90, "holes"), LatentHeads(6, 24, 96, "fp8")),
    (Context(4, 70, "window"), LatentHeads(16, 16, 512)),
    (Context(2, 40, "additive"), LatentHeads(20, 16, 512, "int8")),
    (Context(130, 130, "causal"), LatentHeads(2, 32, 64)),
    (Context(0, 20, "none"), LatentHeads(2, 16, 32)),
]
PAGED_CASES = [
    (PagedStep([300]), Heads(8, 2, 128, 128)),
    (PagedStep([0, 15, 16, 130, 71], window=40), Heads(3, 3, 80, 48, softcap=5.0, cache="fp8")),
    (PagedStep([33, 140], [(0, 70), (150, 37), (5, 2)]), Heads(6, 2, 128, 128)),
    (PagedStep([], [(200, 3)], window=170, block_size=5), Heads(2, 1, 64, 64)),
    (PagedStep([9], [(90, 75)], window=100, block_size=32), Heads(4, 2, 64, 48, softcap=5.0, cache="int8")),
    (PagedStep([33, 140], [(0, 40), (70, 9)], window=99), Heads(4, 2, 64, 64, has_key_bias=True)),
    (PagedStep([40], [(3, 5)], block_size=1), Heads(2, 1, 32, 32)),
    (PagedStep([3, 70, 9, 0, 20], [(2, 3)]), Heads(8, 8, 32, 32)),
    (PagedStep([], window=9), Heads(2, 1, 64, 64)),
    (PagedStep([600]), Heads(2, 1, 80, 160)),
    (PagedStep([70], [(30, 9)]), Heads(8, 1, 512, 512)),
    (PagedStep([20], [(5, 9)]), Heads(4, 1, 512, 512, cache="fp8")),
]
PAGED_LATENT_CASES = [
    (PagedStep([150, 3]), LatentHeads(16, 128, 512)),
    (PagedStep([40], [(20, 9)]), LatentHeads(6, 24, 96, "fp8")),
    (PagedStep([17], [(0, 5), (60, 4)]), LatentHeads(40, 16, 512)),
]


def _masks(draw: Source, tokens: int, keys: int) -> dict[str, Tensor]:
    """Draw masks for two sequences, of which the second is padded on the left, so that some rows see nothing."""
    key = torch.arange(keys)
    query = torch.arange(tokens)[:, None] + keys - tokens - 9
    first_key = torch.tensor([0, keys - tokens]).view(2, 1, 1, 1)
    window = (key <= query) & (key > query - 170) & (key >= first_key)
    holes = window & (torch.rand(window.shape, generator=draw.generator) < 0.7)
    masks = {"window": window, "holes": holes}
    if draw.dtype != torch.bool:
        masks["additive"] = torch.where(window[:1], 0.0, torch.finfo(draw.dtype).min).to(draw.dtype)
        masks["bias"] = draw(*window.shape).cpu().masked_fill(~holes, -torch.inf)
    return {name: mask.to(draw.device) for name, mask in masks.items()}


@cases_for(mask_spans)
def _mask_spans(draw: Source) -> Iterator[tuple[Tensor]]:
    for mask in _masks(draw, 12, 2100).values():
        if mask.dtype == draw.dtype:
            yield (mask,)
    if draw.dtype != torch.bool:  # a row that hides every key
        yield (torch.full((1, 1, 1, 5), torch.finfo(draw.dtype).min, dtype=draw.dtype, device=draw.device),)


@cases_for(attention)
def _attention(draw: Source) -> Iterator[AttentionArgs[Tensor]]:
    for context, shape in ATTENTION_CASES + UNSPLIT_CASES if draw.device.type == "cuda" else ATTENTION_CASES:
        q = draw(2, context.tokens, shape.heads, shape.size).transpose(1, 2)
        k, k_scales = draw.cache(shape.cache, 2, shape.kv_heads, context.keys, shape.size)
        v, v_scales = draw.cache(shape.cache, 2, shape.kv_heads, context.keys, shape.value_size)
        mask = _masks(draw, context.tokens, context.keys).get(context.mask)
        sinks = draw(shape.heads) + 3 if shape.kv_heads == 2 and not shape.cache else None
        causal = context.mask == "causal"
        bias = draw(2, shape.heads, 1, context.keys) if shape.has_key_bias else None
        scale = shape.size**-0.5
        yield AttentionArgs(q, k, v, mask, None, scale, causal, shape.softcap, k_scales, v_scales, sinks, bias)


def draw_latent_queries(draw: Source, batch: int, tokens: int, shape: LatentHeads) -> Sequence[Tensor]:
    """Draw the plain and the rotated part of the queries, as views of one tensor."""
    return draw(batch, tokens, shape.heads, shape.size + shape.size // 2).transpose(1, 2).split(shape.size, -1)


def draw_projection(draw: Source, shape: LatentHeads) -> LatentProjection[Tensor]:
    record = draw.weight(draw.scheme, shape.heads * (shape.size + LATENT_VALUE_SIZE), shape.rank)
    return LatentProjection(record.qweight, record.scales, record.zeros, record.global_scale, str(draw.scheme.weights))


@cases_for(latent_attention)
def _latent_attention(draw: Source) -> Iterator[LatentAttentionArgs[Tensor]]:
    """A quantized projection takes only the second case."""
    for context, shape in LATENT_CASES if draw.format == UNQUANTIZED else LATENT_CASES[1:2]:
        q, q_rope = draw_latent_queries(draw, 2, context.tokens, shape)
        latent, latent_scales = draw.cache(shape.cache, 2, 1, context.keys, shape.rank)
        k_rope, rope_scales = draw.cache(shape.cache, 2, 1, context.keys, shape.size // 2)
        yield LatentAttentionArgs(
            q=q,
            latent=latent,
            k_rope=k_rope,
            mask=_masks(draw, context.tokens, context.keys).get(context.mask),
            spans=None,
            scale=(1.5 * shape.size) ** -0.5,
            causal=context.mask == "causal",
            q_rope=q_rope,
            latent_scales=latent_scales,
            rope_scales=rope_scales,
            projection=draw_projection(draw, shape),
        )


def draw_pages(draw: Source, step: PagedStep) -> Pages[Tensor]:
    """Lay a step out with shuffled blocks. Requests take the block table's rows backwards, and row 0 is unused."""
    requests = [*((position, 1) for position in step.decodes), *step.prefills]
    table_width = max((first + length for first, length in requests), default=0) // step.block_size + 1
    blocks = (len(requests) + 1) * table_width
    block_tables = torch.randperm(blocks, generator=draw.generator).view(-1, table_width).int()
    tokens = [
        (len(requests) - index, first + offset)
        for index, (first, length) in enumerate(requests)
        for offset in range(length)
    ]
    req_indices, positions = torch.tensor(tokens, dtype=torch.long).view(-1, 2).t()
    lengths = [0, len(step.decodes), *(length for _, length in step.prefills)]
    if step.prefills:
        lengths.append(0)  # an empty prefill, as padding gives
    return Pages(
        block_tables=block_tables.to(draw.device),
        req_indices=req_indices.contiguous().to(draw.device),
        first_positions=(positions - step.window + 1).clamp(min=0).to(draw.device),
        positions=positions.contiguous().to(draw.device),
        query_start_loc=torch.tensor(lengths).cumsum(0).to(draw.device),
        block_size=step.block_size,
    )


def draw_paged_cache(
    draw: Source, pages: Pages[Tensor], qdtype: str, heads: int, size: int
) -> tuple[Tensor, Tensor | None]:
    """Draw a cache in which every slot that the step must not read holds NaN, as a freed block may."""
    slots = pages.block_tables.numel() * pages.block_size
    cache, scales = draw.cache(qdtype, 1, heads, slots, size)
    is_stale = ~op_spec(paged_mask).body(*PagedMaskArgs(pages, slots, torch.bool).flat())[0, 0].any(0)
    cache.view(torch.uint8)[:, :, is_stale] = 0xFF  # NaN in every floating-point type
    if scales is not None:
        scales[:, :, is_stale] = torch.nan
    return cache, scales


@cases_for(paged_attention)
def _paged_attention(draw: Source) -> Iterator[PagedAttentionArgs[Tensor]]:
    for step, shape in PAGED_CASES:
        pages = draw_pages(draw, step)
        q = draw(1, len(pages.positions), shape.heads, shape.size).transpose(1, 2)
        sinks = draw(shape.heads) + 3 if shape.kv_heads == 2 else None
        k, k_scales = draw_paged_cache(draw, pages, shape.cache, shape.kv_heads, shape.size)
        v, v_scales = draw_paged_cache(draw, pages, shape.cache, shape.kv_heads, shape.value_size)
        positions = pages.block_tables.shape[1] * pages.block_size
        bias = draw(1, shape.heads, 1, positions) if shape.has_key_bias else None
        yield PagedAttentionArgs(q, k, v, pages, shape.size**-0.5, shape.softcap, k_scales, v_scales, sinks, bias)


@cases_for(paged_latent_attention)
def _paged_latent_attention(draw: Source) -> Iterator[PagedLatentAttentionArgs[Tensor]]:
    """A quantized projection takes only the second case."""
    for step, shape in PAGED_LATENT_CASES if draw.format == UNQUANTIZED else PAGED_LATENT_CASES[1:2]:
        pages = draw_pages(draw, step)
        q, q_rope = draw_latent_queries(draw, 1, len(pages.positions), shape)
        latent, latent_scales = draw_paged_cache(draw, pages, shape.cache, 1, shape.rank)
        k_rope, rope_scales = draw_paged_cache(draw, pages, shape.cache, 1, shape.size // 2)
        scale = (1.5 * shape.size) ** -0.5
        projection = draw_projection(draw, shape)
        yield PagedLatentAttentionArgs(q, latent, k_rope, pages, scale, q_rope, latent_scales, rope_scales, projection)
