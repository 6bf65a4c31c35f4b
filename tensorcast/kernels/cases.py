"""Seeded inputs for each op, in any working type and format. A new kernel is tested by registering it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tensorcast import ops
from tensorcast.ops.library import Op
from tensorcast.ops.norm import Norm
from tensorcast.ops.quantize import to_fp8_rows

Cases = Iterator[tuple[Any, ...]]


@dataclass(frozen=True)
class Source:
    dtype: torch.dtype
    format: str
    device: torch.device
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def __call__(self, *shape: int, std: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * std).to(self.device, self.dtype)

    def norm(self, width: int, style: str) -> Norm:
        return {
            "none": Norm(),
            "early": Norm(self(width), None, "rms", 1e-6, 0.0, True),
            "offset": Norm(self(width), None, "rms", 1e-5, 1.0, False),
            "bare": Norm(None, None, "rms", 1e-2),
            "layer": Norm(self(width), self(width), "layer", 1e-5),
        }[style]

    def rows(self) -> Iterator[tuple[Tensor, Tensor, Norm]]:
        """Two operands and a norm, at one tile, two tiles and ragged widths, dense, strided and empty."""
        yield self(37, 128), self(37, 128), self.norm(128, "early")
        yield self(2, 3, 700)[..., :320] + 1, self(2, 3, 640)[..., ::2], self.norm(320, "layer")
        yield self(2, 4811)[:, 4:], self(2, 4807), self.norm(4807, "offset")
        yield self(1, 7), self(1, 7), self.norm(7, "bare")
        yield self(0, 128), self(0, 128), self.norm(128, "early")


def _activations() -> list[str]:
    return [name for name in ops.activation.ACTIVATIONS if name != "none"] + ["gelu"]


def _fused_linear(draw: Source) -> Cases:
    layouts = [  # widths, K, norm, bias, activation, gated, residual
        ((96, 33, 40), 200, "early", True, "none", False, False),
        ((80, 80), 256, "offset", False, "silu", True, False),
        ((96,), 77, "layer", True, "gelu_tanh", True, True),
        ((48,), 2304, "none", False, "none", False, True),
        ((32, 32), 1088, "bare", True, "gelu", True, False),
    ]
    for tokens in (0, 1, 5, 40, 70):
        for widths, k, style, bias, activation, gated, residual in layouts:
            x, x_scale, norm = draw(1, tokens, k), None, draw.norm(k, style)
            weights: Any = [draw(n, k, std=k**-0.5) for n in widths]
            scales: Any = [None] * len(widths)
            if draw.format != "none":
                weights, scales = map(list, zip(*map(to_fp8_rows, weights), strict=True))
            if draw.format == "fp8":
                (x, x_scale), norm = to_fp8_rows(x), Norm()
            biases = [draw(n) if bias else None for n in widths]
            added = draw(1, tokens, ops.linear.output_widths(weights, gated)[0]) if residual else None
            yield x, x_scale, weights, scales, biases, *norm, activation, gated, added, draw.dtype


def _fp8_linear(draw: Source) -> Cases:
    for x, x_scale, weights, scales, biases, *_ in _fused_linear(draw):
        if weights[0].shape == (96, 200):
            yield x, x_scale, weights[0], scales[0], biases[0], draw.dtype


def _qk_rope(draw: Source) -> Cases:
    for batch, tokens, size, rotary, table, interleaved, style in [
        (2, 5, 128, 128, 128, False, "early"),
        (3, 1, 80, 48, 24, False, "offset"),
        (1, 3, 64, 32, 32, True, "none"),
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
        caches = draw(batch, heads, 11, size), draw(batch, heads, 11, 48)
        yield *args, draw(batch, heads, tokens, 48), *caches, positions.to(draw.device)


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
    for tokens, keys, heads, kv_heads, size, v_size, masking, softcap in [
        (1, 300, 8, 2, 128, 128, "window", 0.0),
        (1, 200, 3, 3, 80, 48, "bias", 0.0),
        (1, 40, 6, 1, 64, 64, "none", 5.0),
        (3, 90, 4, 2, 256, 256, "holes", 0.0),
        (150, 400, 6, 2, 128, 128, "window", 0.0),
        (140, 140, 5, 5, 64, 64, "causal", 0.0),
        (70, 230, 4, 2, 32, 32, "additive", 5.0),
        (40, 100, 2, 1, 8, 8, "bias", 0.0),
        (0, 20, 2, 1, 64, 64, "none", 0.0),
    ]:
        q = draw(2, tokens, heads, size).transpose(1, 2)
        k, v = draw(2, kv_heads, keys, size), draw(2, kv_heads, keys, v_size)
        yield q, k, v, _masks(draw, tokens, keys).get(masking), None, size**-0.5, masking == "causal", softcap


def _with_activations(draw: Source) -> Iterator[tuple[Tensor, Tensor, Norm, str]]:
    return ((*row, name) for row, name in zip(draw.rows(), _activations(), strict=True))


CASES: dict[Op, Callable[[Source], Cases]] = {
    ops.norm.rms_norm: lambda draw: ((x, n.weight, *n[3:]) for x, _, n in draw.rows() if n.kind == "rms"),
    ops.norm.layer_norm: lambda draw: ((x, n.weight, n.bias, n.eps) for x, _, n in draw.rows()),
    ops.norm.norm_activation: lambda draw: ((x, *n, name) for x, _, n, name in _with_activations(draw)),
    ops.norm.norm_quantize: lambda draw: ((x, *n) for x, _, n in draw.rows()),
    ops.norm.add_norm: lambda draw: ((x, y, *n) for x, y, n in draw.rows()),
    ops.norm.add_norm_quantize: lambda draw: ((x, y, *n) for x, y, n in draw.rows()),
    ops.quantize.dynamic_quantize_fp8: lambda draw: ((x,) for x, _, _ in draw.rows()),
    ops.activation.gated_activation: lambda draw: ((x, y, name) for x, y, _, name in _with_activations(draw)),
    ops.activation.gated_quantize: lambda draw: ((x, y, name) for x, y, _, name in _with_activations(draw)),
    ops.linear.fused_linear: _fused_linear,
    ops.linear.fp8_linear: _fp8_linear,
    ops.rope.rope: lambda draw: ((q, *rest[:4]) for q, _, *rest in _qk_rope(draw)),
    ops.rope.qk_rope: _qk_rope,
    ops.rope.qk_rope_cache: _qk_rope_cache,
    ops.attention.mask_spans: _mask_spans,
    ops.attention.attention: _attention,
}
