"""Inputs for attention and the steps before it."""

from collections.abc import Callable

import torch
from torch import Tensor

from tensorcast import ops
from tensorcast.formats import Format
from tensorcast.kernels.cases.source import Cases, Source
from tensorcast.kernels.registry import FORMATS
from tensorcast.ops.library import Op
from tensorcast.ops.quantize import quantize_rows


def _cache(draw: Source, element: str, *shape: int) -> tuple[Tensor, Tensor | None]:
    return quantize_rows(draw(*shape), str(Format(element))) if element else (draw(*shape), None)


def _cache_write(draw: Source) -> Cases:
    for element in "fp8", "int8":
        yield (
            draw(2, 2, 3, 48).transpose(1, 2),
            *_cache(draw, element, 2, 3, 9, 48),
            torch.tensor([7, 2], device=draw.device),
        )


def _qk_rope(draw: Source) -> Cases:
    for batch, tokens, size, rotary, table, interleaved, style in [
        (2, 5, 128, 128, 128, False, "early"),
        (3, 1, 80, 48, 24, False, "offset"),
        (1, 3, 64, 32, 32, True, "none"),
        (2, 2, 64, 48, 24, True, "early"),
        (2, 0, 128, 128, 128, False, "early"),
    ]:
        q, k = (draw(batch, tokens, heads, size).transpose(1, 2) for heads in (9, 3))
        angles = draw(batch, 1, tokens, table, std=3)
        norm, other = draw.norm(size, style), draw.norm(size, style)
        yield q, k, angles.cos(), angles.sin(), rotary, interleaved, norm.weight, other.weight, *norm[2:]


def _qk_rope_cache(draw: Source) -> Cases:
    for index, args in enumerate(_qk_rope(draw)):
        batch, heads, tokens, size = args[1].shape
        positions = torch.arange(tokens).flip(0) * 2 if index == 2 else torch.tensor(4)
        for element in "", ("fp8", "int8")[index % 2]:
            (k, k_scales), (v, v_scales) = (_cache(draw, element, batch, heads, 11, width) for width in (size, 48))
            yield *args, draw(batch, heads, tokens, 48), k, v, positions.to(draw.device), k_scales, v_scales


def _masks(draw: Source, tokens: int, keys: int) -> dict[str, Tensor]:
    """For two sequences: a window behind left padding (some rows see nothing), holes, and their additive forms."""
    key, query = torch.arange(keys), torch.arange(tokens)[:, None] + keys - tokens - 9
    window = (key <= query) & (key > query - 170) & (key >= torch.tensor([0, keys - tokens]).view(2, 1, 1, 1))
    holes = window & (torch.rand(window.shape, generator=draw.generator) < 0.7)
    masks = {"window": window, "holes": holes}
    if draw.dtype != torch.bool:
        masks["additive"] = torch.where(window[:1], 0.0, torch.finfo(draw.dtype).min).to(draw.dtype)
        masks["bias"] = draw(*window.shape).cpu().masked_fill(~holes, -torch.inf)
    return {name: mask.to(draw.device) for name, mask in masks.items()}


def _mask_spans(draw: Source) -> Cases:
    yield from ((mask,) for mask in _masks(draw, 12, 2100).values() if mask.dtype == draw.dtype)
    if draw.dtype != torch.bool:
        yield (torch.full((1, 1, 1, 5), torch.finfo(draw.dtype).min, dtype=draw.dtype, device=draw.device),)


def _attention(draw: Source) -> Cases:
    for tokens, keys, heads, kv_heads, size, v_size, masking, softcap, cache in [
        (1, 300, 8, 2, 128, 128, "window", 0.0, ""),
        (1, 200, 3, 3, 80, 48, "bias", 0.0, ""),
        (1, 40, 6, 1, 64, 64, "none", 5.0, ""),
        (3, 90, 4, 2, 256, 256, "holes", 0.0, ""),
        (150, 400, 6, 2, 128, 128, "window", 0.0, ""),
        (140, 140, 5, 5, 64, 64, "causal", 0.0, ""),
        (70, 230, 4, 2, 32, 32, "additive", 5.0, ""),
        (40, 100, 2, 1, 8, 8, "bias", 0.0, ""),
        (1, 300, 8, 2, 128, 128, "window", 0.0, "fp8"),
        (50, 200, 4, 2, 64, 48, "window", 0.0, "int8"),
        (0, 20, 2, 1, 64, 64, "none", 0.0, ""),
    ]:
        q = draw(2, tokens, heads, size).transpose(1, 2)
        (k, k_scales), (v, v_scales) = (_cache(draw, cache, 2, kv_heads, keys, n) for n in (size, v_size))
        mask, sinks = _masks(draw, tokens, keys).get(masking), draw(heads) + 3 if kv_heads == 2 and not cache else None
        yield q, k, v, mask, None, size**-0.5, masking == "causal", softcap, k_scales, v_scales, sinks


def _latent_attention(draw: Source) -> Cases:
    for tokens, keys, heads, size, rank, masking, cache in [
        (1, 150, 16, 128, 512, "window", ""),
        (3, 90, 6, 24, 96, "holes", "fp8"),
        (4, 70, 16, 16, 512, "window", ""),
        (2, 40, 20, 16, 512, "additive", "int8"),
        (130, 130, 2, 32, 64, "causal", ""),
        (0, 20, 2, 16, 32, "none", ""),
    ][slice(None) if draw.format == "none" else slice(1, 2)]:
        q, q_rope = draw(2, tokens, heads, size + size // 2).transpose(1, 2).split(size, -1)
        (latent, scales), (k_rope, rope_scales) = (_cache(draw, cache, 2, 1, keys, n) for n in (rank, size // 2))
        scheme, masked = FORMATS[draw.format], (_masks(draw, tokens, keys).get(masking), None)
        weight = draw.record(scheme, heads * (size + 40), rank)[:4]
        flags = (1.5 * size) ** -0.5, masking == "causal"
        yield q, latent, k_rope, *masked, *flags, q_rope, scales, rope_scales, *weight, str(scheme.weights)


CASES: dict[Op, Callable[[Source], Cases]] = {
    ops.cache.cache_write: _cache_write,
    ops.rope.rope: lambda draw: ((q, *rest[:4]) for q, _, *rest in _qk_rope(draw)),
    ops.rope.qk_rope: _qk_rope,
    ops.rope.qk_rope_cache: _qk_rope_cache,
    ops.attention.mask_spans: _mask_spans,
    ops.attention.attention: _attention,
    ops.attention.latent_attention: _latent_attention,
}
