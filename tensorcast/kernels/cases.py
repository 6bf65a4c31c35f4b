"""Seeded inputs for each op, in any working type and format. A new kernel is tested by registering it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tensorcast import ops
from tensorcast.formats import Format, Scheme, parse_format
from tensorcast.kernels.registry import FORMATS
from tensorcast.ops.library import Op
from tensorcast.ops.norm import Norm
from tensorcast.ops.quantize import quantize_rows
from tensorcast.weights.packed import Packed, pack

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


LAYOUTS = [  # widths, K, norm, bias, activation, gated, residual; then a group size and zero points, where they apply
    ((96, 33, 40), 200, "early", True, "none", False, False, 0, True),
    ((160, 160), 256, "offset", False, "silu", True, False, None, False),
    ((256,), 173, "layer", True, "gelu_tanh", True, True, 64, True),
    ((48,), 2304, "none", False, "none", False, True, None, False),
    ((32, 32), 1088, "bare", True, "gelu", True, False, 32, False),
]


def _variant(scheme: Scheme, group: int | None, zeros: bool) -> Scheme:
    weights = scheme.weights
    if group is None or not (weights.element.startswith("int") or scheme == FORMATS["fp8_w8a16"]):
        return scheme
    return scheme._replace(
        weights=weights._replace(
            group=group, zeros=zeros and not scheme.activations.element and weights.element != "fp8"
        )
    )


def _fused_linear(draw: Source) -> Cases:
    """A quantized format meets every layout at one token in bf16, and otherwise those whose turn it is."""
    first = list(FORMATS).index(draw.format) + draw.dtype.itemsize // 4
    for turn, tokens in enumerate((0, 1, 5, 40, 150)):
        for index, (widths, k, style, bias, activation, gated, residual, *variant) in enumerate(LAYOUTS):
            if draw.format != "none" and (first + turn + index) % 3 and (tokens, draw.dtype) != (1, torch.bfloat16):
                continue
            scheme = _variant(FORMATS[draw.format], *variant)  # type: ignore[arg-type]
            x, x_scale, norm = draw(1, tokens, k), None, draw.norm(k, style)
            weights = [draw(n, k, std=k**-0.5) for n in widths]
            records = [pack(weight, scheme) if scheme.weights.element else Packed(weight, None) for weight in weights]
            if scheme.activations.element:
                (x, x_scale), norm = quantize_rows(x, str(scheme.inputs)), Norm()
            operands = [[record[field] for record in records] for field in range(4)]
            biases = [draw(n) if bias else None for n in widths]
            added = draw(1, tokens, ops.linear.output_widths(weights, gated)[0]) if residual else None
            formats = str(scheme.weights), str(scheme.inputs)
            yield x, x_scale, *operands, biases, *formats, *norm, activation, gated, added, draw.dtype


def _lone_linear(draw: Source) -> Cases:
    scheme = FORMATS[draw.format]
    for tokens in 1, 20, 70:
        x = (
            quantize_rows(draw(tokens, 192), str(scheme.inputs))
            if scheme.activations.element
            else (draw(tokens, 192), None)
        )
        yield *x, *pack(draw(48, 192), scheme)[:4], draw(48), str(scheme.weights), str(scheme.inputs), draw.dtype


def _refine_logits(draw: Source) -> Cases:
    for tokens, size, k in (1, 5000, 96), (3, 100, 4200), (0, 64, 8):
        tied = (draw(tokens, size) * 4).round()
        yield tied, draw(tokens, k), draw(size, k, std=k**-0.5), draw(size) if size < 128 else None, 128


QUANTIZED = [  # a format, and whether it has a static scale
    ("fp8 1x0", False), ("fp8 1x128", False), ("fp8 1x32 pow2 wide", False), ("int8 1x0", False),
    ("int8 1x0 wide", False), ("int8 1x0 zeros wide", False), ("mxfp4 1x32 wide", False), ("nvfp4 1x16 wide", False),
    ("nvfp4 1x16 wide", True), ("fp8 0x0", True), ("int8 0x0 zeros wide", True),
]  # fmt: skip


def _quantizer_arguments(draw: Source, text: str, static: bool) -> tuple[Any, ...]:
    scale, zero = (torch.tensor([value], device=draw.device) for value in (0.017, -3.0))
    return text, scale if static else None, zero if static and parse_format(text).zeros else None


def _quantizer(op: Op, draw: Source) -> Cases:
    for text, static in QUANTIZED:
        if ops.quantize.quantizer_for(parse_format(text), static) is op:
            yield from ((x, *_quantizer_arguments(draw, text, static)) for x, _, _ in draw.rows())
            yield (
                torch.cat([draw(1, 64) * 0, draw(1, 64) * 1e-6, draw(1, 64) * 1e4]),
                *_quantizer_arguments(draw, text, static),
            )


def _then_quantized(cases: Callable[[Source], Cases], first: int) -> Callable[[Source], Cases]:
    def extended(draw: Source) -> Cases:
        formats = itertools.islice(itertools.cycle(QUANTIZED), first, None, 2)
        return (
            (*args, *_quantizer_arguments(draw, *format)) for args, format in zip(cases(draw), formats, strict=False)
        )

    return extended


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
        mask = _masks(draw, tokens, keys).get(masking)
        yield q, k, v, mask, None, size**-0.5, masking == "causal", softcap, k_scales, v_scales


def _with_activations(draw: Source) -> Iterator[tuple[Tensor, Tensor, Norm, str]]:
    return ((*row, name) for row, name in zip(draw.rows(), _activations(), strict=True))


CASES: dict[Op, Callable[[Source], Cases]] = {
    ops.norm.rms_norm: lambda draw: ((x, n.weight, *n[3:]) for x, _, n in draw.rows() if n.kind == "rms"),
    ops.norm.layer_norm: lambda draw: ((x, n.weight, n.bias, n.eps) for x, _, n in draw.rows()),
    ops.norm.norm_activation: lambda draw: ((x, *n, name) for x, _, n, name in _with_activations(draw)),
    ops.norm.norm_quantize: _then_quantized(lambda draw: ((x, *n) for x, _, n in draw.rows()), 0),
    ops.norm.add_norm: lambda draw: ((x, y, *n) for x, y, n in draw.rows()),
    ops.norm.add_norm_quantize: _then_quantized(lambda draw: ((x, y, *n) for x, y, n in draw.rows()), 1),
    **{op: functools.partial(_quantizer, op) for op in ops.quantize.QUANTIZERS},
    ops.cache.cache_write: _cache_write,
    ops.activation.gated_activation: lambda draw: ((x, y, name) for x, y, _, name in _with_activations(draw)),
    ops.activation.gated_quantize: _then_quantized(
        lambda draw: ((x, y, name) for x, y, _, name in _with_activations(draw)), 3
    ),
    ops.linear.fused_linear: _fused_linear,
    **dict.fromkeys(ops.linear.QUANTIZED_LINEARS.values(), _lone_linear),
    ops.linear.refine_logits: _refine_logits,
    ops.rope.rope: lambda draw: ((q, *rest[:4]) for q, _, *rest in _qk_rope(draw)),
    ops.rope.qk_rope: _qk_rope,
    ops.rope.qk_rope_cache: _qk_rope_cache,
    ops.attention.mask_spans: _mask_spans,
    ops.attention.attention: _attention,
}
