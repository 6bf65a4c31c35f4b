"""Test inputs for mixtures of experts."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.config.formats import Scheme
from tensorcast.config.kernel_choice import ALL_SCHEMES, UNQUANTIZED
from tensorcast.ops.codes import spread
from tensorcast.ops.dispatch import dequantize_rows
from tensorcast.ops.moe import ExpertWeights, Gate, MaskedGroupedLinearArgs, MoEArgs, masked_grouped_linear, moe
from tensorcast.ops.quantize import masked_per_token_quant, quantize_rows
from tensorcast.ops.route import RouteArgs, Routing, route
from tensorcast.tools.verify.cases.source import Source, cases_for, quantized_input, with_groups

EXPERTS = 5
CLAMPED_SWIGLU = Gate("silu", "neighbours", alpha=1.702, limit=1.5, offset=1.0)
CLAMPED_GEGLU = Gate("gelu_tanh", limit=0.5, clamp_late=True)


class Mixture(NamedTuple):
    tokens: int
    top: int
    hidden: int
    intermediate: int
    gate: Gate
    bias: bool = False
    weigh_input: bool = False
    residual: bool = False
    gated_shared: bool = False  # the residual has a gate, and the residual stream follows it
    group: int | None = None  # a group size and zero points, for the schemes that allow others
    zeros: bool = False
    also_dispatched: bool = False  # run it in the masked layout too


MIXTURES = [
    Mixture(1, 3, 256, 192, Gate("silu"), residual=True, gated_shared=True),
    Mixture(2, 4, 72, 40, CLAMPED_SWIGLU, bias=True, group=32, zeros=True, also_dispatched=True),
    Mixture(23, 2, 256, 128, CLAMPED_GEGLU, weigh_input=True, residual=True, also_dispatched=True),
    Mixture(70, 3, 88, 52, CLAMPED_SWIGLU, bias=True, residual=True, gated_shared=True, group=32, zeros=True),
    Mixture(9, 1, 64, 64, Gate("relu2", "none"), weigh_input=True, group=0),
]
EMPTY_MIXTURE = Mixture(0, 2, 64, 64, Gate("silu"))


def _draw_experts(draw: Source, scheme: Scheme, rows: int, width: int, bias: bool) -> ExpertWeights[Tensor]:
    """Draw one projection. An unquantized one with a bias is transposed, and one with zero points is permuted."""
    record = draw.weight(scheme, EXPERTS, rows, width)
    is_transposed = bias and not scheme.weights.qdtype
    perm = None
    if scheme.weights.zeros:
        perm = torch.rand(EXPERTS, width, generator=draw.generator).argsort().to(draw.device)
    return ExpertWeights(
        weight=record.qweight.mT.contiguous().mT if is_transposed else record.qweight,
        scale=record.scales,
        zero=record.zeros,
        global_scale=record.global_scale,
        perm=perm,
        bias=draw(EXPERTS, rows) if bias else None,
        format=str(scheme.weights),
        x_format=str(scheme.inputs),
    )


def _draw_ids(draw: Source, tokens: int, top: int) -> Tensor:
    """Draw routes in which expert 0 gets the most tokens, expert 1 gets none, and one id names no expert."""
    ids = torch.randint(EXPERTS + 3, (tokens, top), generator=draw.generator)
    ids[(ids == 1) | (ids >= EXPERTS)] = 0
    ids[1:2, 0] = EXPERTS
    return ids.to(draw.device)


def _on_grid(x: Tensor, scheme: Scheme) -> Tensor:
    """Round x to values that the scheme's activations hold exactly."""
    codes, scales = quantized_input(x, scheme)
    if scales is None:
        return x
    if not scheme.inputs.emulated:
        scales = spread(scales, scheme.inputs, 0, x.shape[-1])
    return (codes.float() * scales).to(x.dtype)


def _draw_mixture(draw: Source, mixture: Mixture) -> MoEArgs[Tensor]:
    """Draw a call in which only the first product's input is quantized, and lies on its format's grid already.

    One code that rounding moved across a tie would hide any other error.
    """
    scheme = with_groups(draw.scheme, mixture.group, mixture.zeros)
    tokens, hidden, intermediate = mixture.tokens, mixture.hidden, mixture.intermediate
    ids = _draw_ids(draw, tokens, mixture.top)
    up_rows = intermediate if mixture.gate.pairing == "none" else 2 * intermediate
    up = _draw_experts(draw, scheme, up_rows, hidden, mixture.bias)
    down = _draw_experts(draw, Scheme(scheme.weights), hidden, intermediate, mixture.bias)
    weights = draw(tokens, mixture.top).float().sigmoid()
    x = _on_grid(draw(1, tokens, hidden), scheme)
    residual = draw(1, tokens, hidden) if mixture.residual else None
    weigh_input = mixture.weigh_input and not scheme.activations.qdtype
    args = MoEArgs(x, ids, weights, up, down, mixture.gate, weigh_input, residual)
    if mixture.gated_shared:
        args = args.replace(residual_gate=draw(1, tokens, 1), stream=draw(1, tokens, hidden))
    return args


@cases_for(moe)
def _moe(draw: Source) -> Iterator[MoEArgs[Tensor]]:
    """Without a GPU, the quantized formats take one mixture each, in turns."""
    mixtures = [*MIXTURES, EMPTY_MIXTURE]
    if draw.format != UNQUANTIZED and draw.device.type != "cuda":
        turn = ALL_SCHEMES.index(draw.format) + draw.dtype.itemsize // 2
        mixtures = [MIXTURES[turn % len(MIXTURES)]]
    for mixture in mixtures:
        args = _draw_mixture(draw, mixture)
        yield args
        if mixture.also_dispatched:
            yield args.replace(weigh_input=False, share=0.5, capacity=args.ids.numel())


@cases_for(dequantize_rows)
def _dequantize_rows(draw: Source) -> Iterator[tuple[object, ...]]:
    for tokens, width in (5, 640), (70, 200), (0, 128):
        codes, scales = quantize_rows(draw(tokens, width), "fp8 1x128")
        yield codes, scales, 128, draw.dtype


@cases_for(route)
def _route(draw: Source) -> Iterator[RouteArgs[Tensor]]:
    """A token's logits all differ, in any compute dtype."""
    bias = draw(60).float() / 4
    routings: list[tuple[int, int, Routing[Tensor]]] = [
        (5, 128, Routing(8, "softmax", weighing="sum")),
        (4, 60, Routing(6, "sigmoid", bias, 5, kept_groups=2, group_top=2, weighing="sum", eps=1e-20, scale=2.5)),
        (3, 32, Routing(3, "softmax", groups=4, kept_groups=2, fill=0.0, scale=16.0)),
        (2, 128, Routing(8, "softmax", weighing="sum", expert_scales=draw(128), logit_scale=0.3)),
        (3, 24, Routing(4, weighing="softmax")),
        (1, 16, Routing(1, weighing="sigmoid")),
        (0, 8, Routing(2)),
    ]
    for tokens, experts, routing in routings:
        ranks = torch.rand(tokens, experts, generator=draw.generator).argsort()
        yield RouteArgs((ranks / 32 - 1).to(draw.device, draw.dtype), routing, draw.dtype)


def _masked_rows(draw: Source, width: int) -> tuple[Tensor, Tensor]:
    """Draw rows in the masked layout, and their counts. The padding holds NaN, and one row is zero."""
    x = draw(EXPERTS, 37, width)
    x[3, 2] = 0
    counts = torch.tensor([37, 0, 1, 20, 16], dtype=torch.int32, device=draw.device)
    is_padding = torch.arange(37, device=draw.device) >= counts[:, None]
    return x.masked_fill(is_padding[..., None], torch.nan), counts


@cases_for(masked_per_token_quant)
def _masked_per_token_quant(draw: Source) -> Iterator[tuple[object, ...]]:
    for width, block_size, pow2 in (640, 128, False), (200, 48, True):
        x, counts = _masked_rows(draw, width)
        yield x, counts, block_size, pow2


@cases_for(masked_grouped_linear)
def _masked_grouped_linear(draw: Source) -> Iterator[MaskedGroupedLinearArgs[Tensor]]:
    x, counts = _masked_rows(draw, 256)
    x_scale = None
    if draw.format == "fp8_block":
        x, x_scale = masked_per_token_quant(x, counts)
    elif draw.scheme.activations.qdtype:
        x, x_scale = quantized_input(x.nan_to_num(), draw.scheme)
    stack = _draw_experts(draw, draw.scheme, 80, 256, bias=draw.format != UNQUANTIZED)
    yield MaskedGroupedLinearArgs(
        x,
        x_scale,
        counts,
        stack.weight,
        stack.scale,
        stack.zero,
        stack.global_scale,
        stack.bias,
        stack.format,
        stack.x_format,
        draw.dtype,
    )
