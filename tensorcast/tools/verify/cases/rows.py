"""Test inputs for the ops that work on each row alone."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast._compat.fx_nodes import OpOverload
from tensorcast.config.formats import QUANT_DTYPES, default_format, parse_format
from tensorcast.ops import activation, norm, quantize
from tensorcast.ops.norm import Fold, Norm, NormActivationArgs
from tensorcast.ops.quantize import QuantizeArgs, Quantizer
from tensorcast.tools.verify.cases.source import Source, cases_for


class Rows(NamedTuple):
    x: Tensor
    other: Tensor
    norm: Norm[Tensor]


class Quantization(NamedTuple):
    format: str
    static: bool = False

    def quantizer(self, draw: Source) -> Quantizer[Tensor]:
        if not self.static:
            return Quantizer(self.format)
        zero = torch.tensor([-3.0], device=draw.device) if parse_format(self.format).zeros else None
        return Quantizer(self.format, torch.tensor([0.017], device=draw.device), zero)


def _emulated_quantizations() -> Iterator[Quantization]:
    for dtype in QUANT_DTYPES.values():
        format = str(default_format(dtype)._replace(emulated=True))
        if dtype.is_emulated:
            yield Quantization(format)
        if dtype.has_global_scale:
            yield Quantization(format, static=True)


QUANTIZATIONS = [
    Quantization("fp8 1x0"),
    Quantization("fp8 1x128"),
    Quantization("fp8 1x32 pow2 wide"),
    Quantization("int8 1x0"),
    Quantization("int8 1x0 wide"),
    Quantization("int8 1x0 zeros wide"),
    *_emulated_quantizations(),
    Quantization("fp8 0x0", static=True),
    Quantization("int8 0x0 zeros wide", static=True),
]
ACTIVATIONS = [name for name in activation.ACTIVATIONS if name not in ("none", "sigmoid")]


def _rows(draw: Source) -> Iterator[Rows]:
    """Draw rows of one tile, of two tiles and of ragged widths, which are contiguous, strided or empty."""
    yield Rows(draw(37, 128), draw(37, 128), draw.norm(128, "llama"))
    yield Rows(draw(2, 3, 700)[..., :320] + 1, draw(2, 3, 640)[..., ::2], draw.norm(320, "layer"))
    yield Rows(draw(2, 4811)[:, 4:], draw(2, 4807), draw.norm(4807, "gemma"))
    yield Rows(draw(1, 7), draw(1, 7), draw.norm(7, "unweighted"))
    yield Rows(draw(0, 128), draw(0, 128), draw.norm(128, "llama"))


def _quantizers(draw: Source, first: int) -> Iterator[Quantizer[Tensor]]:
    """Yield every other quantizer endlessly, so that the fused ops cover them all between them."""
    for quantization in itertools.islice(itertools.cycle(QUANTIZATIONS), first, None, 2):
        yield quantization.quantizer(draw)


@cases_for(norm.rms_norm)
def _rms_norm(draw: Source) -> Iterator[norm.RMSNormArgs[Tensor]]:
    for x, _, rms in _rows(draw):
        if rms.kind == "rms":
            yield norm.RMSNormArgs(x, rms.weight, rms.eps, rms.offset, rms.round_first)


@cases_for(norm.layer_norm)
def _layer_norm(draw: Source) -> Iterator[norm.LayerNormArgs[Tensor]]:
    for rows in _rows(draw):
        yield norm.LayerNormArgs(rows.x, rows.norm.weight, rows.norm.bias, rows.norm.eps)


@cases_for(norm.norm_activation)
def _norm_activation(draw: Source) -> Iterator[NormActivationArgs[Tensor]]:
    for rows, name in zip(_rows(draw), ACTIVATIONS, strict=True):
        yield NormActivationArgs(rows.x, rows.norm, name)
    for style, gate_first in ("llama", False), ("gemma", True), ("llama", True):
        gated = draw.norm(96, style)._replace(weight=draw(3, 96) if gate_first else draw(96))
        yield NormActivationArgs(
            draw(5, 3, 96), gated, "silu", draw(5, 3, 200)[..., :96], gate_first, Fold(shape=[5, 288])
        )
    by_group = draw.norm(96, "llama")._replace(weight=draw(3, 96))
    yield NormActivationArgs(draw(5, 3, 96), by_group, "silu", draw(5, 400)[:, 16:304].unflatten(1, (3, 96)), True)
    patches = Fold([3, 1, 2, 2, 5, 3, 5, 40], [0, 1, 3, 5, 2, 4, 6, 7], [3, 1, 2, 3, 2000])
    yield NormActivationArgs(draw(3, 2, 10, 15, 40), draw.norm(40, "llama"), "gelu", fold=patches)
    yield NormActivationArgs(draw(6, 7, 24), draw.norm(24, "layer"), fold=Fold([6, 7, 24], [1, 0, 2], [7, 144]))


@cases_for(norm.embed_sum_norm)
def _embed_sum_norm(draw: Source) -> Iterator[norm.EmbedSumNormArgs[Tensor]]:
    for shape, width, style in ((2, 37, 11), 320, "llama"), ((1, 80), 70, "none"), ((0, 3), 64, "llama"):
        bags = shape[-1]
        ids = torch.randint(16, shape, generator=draw.generator).to(draw.device)
        starts = None if style == "none" else torch.arange(bags, device=draw.device) * 16
        yield norm.EmbedSumNormArgs(draw(16 * bags, width), ids, starts, draw.norm(width, style))


@cases_for(norm.norm_quantize)
def _norm_quantize(draw: Source) -> Iterator[norm.NormQuantizeArgs[Tensor]]:
    for rows, quantizer in zip(_rows(draw), _quantizers(draw, 0), strict=False):
        yield norm.NormQuantizeArgs(rows.x, rows.norm, quantizer)


@cases_for(norm.add_norm)
def _add_norm(draw: Source) -> Iterator[norm.AddNormArgs[Tensor]]:
    for rows in _rows(draw):
        yield norm.AddNormArgs(rows.x, rows.other, rows.norm)


@cases_for(norm.add_norm_quantize)
def _add_norm_quantize(draw: Source) -> Iterator[norm.AddNormQuantizeArgs[Tensor]]:
    for rows, quantizer in zip(_rows(draw), _quantizers(draw, 1), strict=False):
        yield norm.AddNormQuantizeArgs(rows.x, rows.other, rows.norm, quantizer)


@cases_for(activation.gated_activation)
def _gated_activation(draw: Source) -> Iterator[activation.GatedArgs[Tensor]]:
    for rows, name in zip(_rows(draw), ACTIVATIONS, strict=True):
        yield activation.GatedArgs(rows.x, rows.other, name)
    yield activation.GatedArgs(draw(1, 5, 3, 128)[..., 64:], draw(1, 5, 3, 64), "sigmoid")  # attention's output gate


@cases_for(activation.gated_quantize)
def _gated_quantize(draw: Source) -> Iterator[activation.GatedQuantizeArgs[Tensor]]:
    for args, quantizer in zip(_gated_activation(draw), _quantizers(draw, 3), strict=False):
        yield activation.GatedQuantizeArgs(args.gate, args.up, args.activation, quantizer)


def _quantize(op: OpOverload, draw: Source) -> Iterator[QuantizeArgs[Tensor]]:
    for quantization in QUANTIZATIONS:
        if quantize.quantizer_for(parse_format(quantization.format), quantization.static) is not op:
            continue
        for rows in _rows(draw):
            yield QuantizeArgs(rows.x, quantization.quantizer(draw))
        extremes = torch.cat([draw(1, 64) * 0, draw(1, 64) * 1e-6, draw(1, 64) * 1e4])
        yield QuantizeArgs(extremes, quantization.quantizer(draw))


for quantizer_op in quantize.QUANTIZERS:
    cases_for(quantizer_op)(functools.partial(_quantize, quantizer_op))
