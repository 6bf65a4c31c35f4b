"""Test inputs for linears."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.config.kernel_choice import ALL_SCHEMES, UNQUANTIZED
from tensorcast.ops.linear import (
    QUANTIZED_LINEARS,
    FusedLinearArgs,
    Linear,
    QuantizedLinearArgs,
    RefineLogitsArgs,
    fused_linear,
    output_widths,
    refine_logits,
)
from tensorcast.ops.norm import Norm
from tensorcast.tools.verify.cases.source import Source, cases_for, quantized_input, with_groups
from tensorcast.weights.quantized import quantize_weight


class Layer(NamedTuple):
    widths: tuple[int, ...]
    k: int
    norm: str
    activation: str = "none"
    bias: bool = False
    gated: bool = False
    residual: bool = False
    group: int | None = None  # a group size and zero points, for the schemes that allow others
    zeros: bool = False


LAYERS = [
    Layer((96, 33, 40), 200, "llama", bias=True, group=0, zeros=True),
    Layer((160, 160), 256, "gemma", "silu", gated=True),
    Layer((256,), 173, "layer", "gelu_tanh", bias=True, gated=True, residual=True, group=64, zeros=True),
    Layer((48,), 2688, "none", residual=True),  # five splits of K, the last nearly empty
    Layer((32, 32), 1088, "unweighted", "gelu", bias=True, gated=True, group=32),
    Layer((144, 48, 16, 16), 1536, "gemma", bias=True),
]
TRANSPOSED_LAYERS = [  # their weights are stored as [K, N], as GPT-2's are
    Layer((50,), 173, "layer", "gelu_tanh", bias=True),
    Layer((48,), 2688, "gemma", residual=True),
    Layer((16,), 256, "none", bias=True, residual=True),
]
INT4_MMA_LAYERS = [  # these have the whole tiles that the GEMV needs for its tensor-core mainloop
    Layer((40, 24, 17), 1152, "gemma", bias=True, group=128, zeros=True),
    Layer((32, 32), 4096, "llama", "silu", gated=True, group=256),
    Layer((66,), 5120, "unweighted", "gelu", bias=True, gated=True, residual=True, group=0, zeros=True),
]


def _draw_layer(draw: Source, layer: Layer, tokens: int) -> FusedLinearArgs[Tensor]:
    scheme = with_groups(draw.scheme, layer.group, layer.zeros)
    x, x_scale = quantized_input(draw(1, tokens, layer.k), scheme)
    norm = draw.norm(layer.k, layer.norm)
    records = [draw.weight(scheme, width, layer.k) for width in layer.widths]
    weights = [record.qweight for record in records]
    return FusedLinearArgs(
        x=x,
        x_scale=x_scale,
        weights=weights,
        scales=[record.scales for record in records],
        zeros=[record.zeros for record in records],
        global_scales=[record.global_scale for record in records],
        biases=[draw(width) if layer.bias else None for width in layer.widths],
        format=str(scheme.weights),
        x_format=str(scheme.inputs),
        norm=Norm() if scheme.activations.qdtype else norm,
        activation=layer.activation,
        gated=layer.gated,
        residual=draw(1, tokens, output_widths(weights, layer.gated)[0]) if layer.residual else None,
        dtype=draw.dtype,
    )


@cases_for(fused_linear)
def _fused_linear(draw: Source) -> Iterator[FusedLinearArgs[Tensor]]:
    """A quantized format gets every layer for one bf16 token, and otherwise every third, in turns."""
    is_unquantized = draw.format == UNQUANTIZED
    first_turn = ALL_SCHEMES.index(draw.format) + draw.dtype.itemsize // 4
    for turn, tokens in enumerate((0, 1, 5, 40, 150), first_turn):
        is_bf16_decode = tokens == 1 and draw.dtype == torch.bfloat16
        layers = LAYERS + INT4_MMA_LAYERS if is_bf16_decode and draw.format == "w4a16" else LAYERS
        for index, layer in enumerate(layers):
            if is_unquantized or is_bf16_decode or (turn + index) % 3 == 0:
                yield _draw_layer(draw, layer, tokens)
        for layer in TRANSPOSED_LAYERS if is_unquantized and tokens == 1 else ():
            args = _draw_layer(draw, layer, tokens)
            yield args.replace(weights=[weight.T.contiguous().T for weight in args.weights])
        if is_unquantized:  # fp32 results, as a router has them
            weight = draw(24, 128)
            yield FusedLinearArgs.from_linears([Linear(draw(tokens, 128), None, weight)], torch.float32)


@cases_for(*QUANTIZED_LINEARS.values())
def _quantized_linear(draw: Source) -> Iterator[QuantizedLinearArgs[Tensor]]:
    scheme = draw.scheme
    for tokens in 1, 20, 70:
        x, x_scale = quantized_input(draw(tokens, 192), scheme)
        record = quantize_weight(draw(48, 192), scheme)
        linear = Linear(
            x,
            x_scale,
            record.qweight,
            record.scales,
            record.zeros,
            record.global_scale,
            bias=draw(48),
            format=str(scheme.weights),
            x_format=str(scheme.inputs),
        )
        yield QuantizedLinearArgs(linear, draw.dtype)


@cases_for(refine_logits)
def _refine_logits(draw: Source) -> Iterator[RefineLogitsArgs[Tensor]]:
    for tokens, vocabulary, k in (1, 5000, 96), (3, 100, 4200), (0, 64, 8):
        yield RefineLogitsArgs(
            logits=(draw(tokens, vocabulary) * 4).round(),  # with many ties
            x=draw(tokens, k),
            weight=draw(vocabulary, k, std=k**-0.5),
            bias=draw(vocabulary) if vocabulary < 128 else None,
            count=128,
        )
