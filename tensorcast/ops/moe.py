"""Mixtures of experts (MoE). A stack holds one projection of every expert, [E, N out, K in], in any linear's format."""

from dataclasses import dataclass
from typing import Annotated, Generic, NamedTuple, TypeVar

import sympy
import torch
from torch import Tensor

from tensorcast.ops.activation import ACTIVATIONS
from tensorcast.ops.arguments import OpArgs, Prefix, T
from tensorcast.ops.common import like_input, widen
from tensorcast.ops.linear import Linear, apply_linear
from tensorcast.ops.quantize import quantize_rows
from tensorcast.ops.registry import Traits, define

Size = TypeVar("Size", int, sympy.Expr)


class ExpertWeights(NamedTuple, Generic[T]):
    """One projection of all experts. Every tensor has a leading axis of experts."""

    weight: T
    scale: T | None = None
    zero: T | None = None
    global_scale: T | None = None
    perm: T | None = None  # [E, K]: the input column that each stored column is multiplied with
    bias: T | None = None
    format: str = ""
    x_format: str = ""  # the op quantizes this projection's input itself, with scales found for each token

    @property
    def tensors(self) -> tuple[T | None, ...]:
        return self.weight, self.scale, self.zero, self.global_scale, self.perm, self.bias


class Gate(NamedTuple):
    """What lies between an expert's two projections: activation(gate) * (up + offset)."""

    activation: str
    pairing: str = "halves"  # of the rows of gate and up: "halves", "neighbours", or "none" where there is no up
    alpha: float = 1.0  # for SiLU, it multiplies the argument of the sigmoid
    limit: float = 0.0  # unless it is 0, the gate is capped at it, and up is clamped to plus or minus it
    clamp_late: bool = False  # the cap follows the activation
    offset: float = 0.0

    def channels(self, rows: Size) -> Size:
        """Return the intermediate size, given the rows of the first projection."""
        return rows if self.pairing == "none" else rows // 2

    def apply(self, y: Tensor) -> Tensor:
        """Gate the result of the first projection."""
        if self.pairing == "none":
            return ACTIVATIONS[self.activation](y)
        gate, up = y.chunk(2, -1) if self.pairing == "halves" else (y[..., ::2], y[..., 1::2])
        if self.limit:
            up = up.clamp(-self.limit, self.limit)
        if self.limit and not self.clamp_late:
            gate = gate.clamp(max=self.limit)
        gate = ACTIVATIONS[self.activation](gate) if self.alpha == 1 else gate * torch.sigmoid(gate * self.alpha)
        if self.clamp_late:
            gate = gate.clamp(max=self.limit)
        return gate * (up + self.offset)


@dataclass(slots=True)
class MoEArgs(OpArgs, Generic[T]):
    """The arguments of `moe`. `share` and `capacity` are hints for a rank that holds only some of the experts."""

    x: T  # [..., H]
    ids: T  # [tokens, k]: the top-k experts of each token
    weights: T  # [tokens, k]
    up: Annotated[ExpertWeights[T], Prefix("up_")]
    down: Annotated[ExpertWeights[T], Prefix("down_")]
    gate: Gate
    weigh_input: bool = False  # the routing weight multiplies an expert's input, and not its result
    residual: T | None = None  # the residual stream, or the result of the shared experts
    share: float = 1.0  # about this share of the ids name one of the experts here
    capacity: int = 0  # unless it is 0, no expert is named more often than this; in a graph it may be a node
    residual_gate: T | None = None  # [..., 1]: its sigmoid multiplies the residual
    stream: T | None = None  # added after the residual, where that is the result of the shared experts


@dataclass(slots=True)
class MaskedGroupedLinearArgs(OpArgs, Generic[T]):
    """The arguments of `masked_grouped_linear`. Users call it directly, so its schema is public."""

    x: T  # [E, T, K]
    x_scale: T | None
    counts: T  # [E]
    weight: T
    scale: T | None
    zero: T | None
    global_scale: T | None
    bias: T | None
    format: str
    x_format: str
    dtype: torch.dtype

    @property
    def experts(self) -> ExpertWeights[T]:
        return ExpertWeights(
            self.weight, self.scale, self.zero, self.global_scale, None, self.bias, self.format, self.x_format
        )


def _apply_expert(
    stack: ExpertWeights[Tensor], expert: int, x: Tensor, x_scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    def own(part: Tensor | None) -> Tensor | None:
        return None if part is None else part[expert]

    linear = Linear(
        x=x if stack.perm is None else x[:, stack.perm[expert]],
        x_scale=x_scale,
        weight=stack.weight[expert],
        scale=own(stack.scale),
        zero=own(stack.zero),
        global_scale=own(stack.global_scale),
        bias=own(stack.bias),
        format=stack.format,
        x_format=stack.x_format,
    )
    return apply_linear(linear, dtype)


def _project(stack: ExpertWeights[Tensor], expert: int, x: Tensor) -> Tensor:
    codes, scales = quantize_rows(x, stack.x_format) if stack.x_format else (x, None)
    return _apply_expert(stack, expert, codes, scales, x.dtype)


def add_residuals(result: Tensor, args: MoEArgs[Tensor]) -> Tensor:
    """Add what `moe` adds to the sum over its routed experts."""
    if args.residual is not None:
        result = result + (
            args.residual if args.residual_gate is None else args.residual_gate.sigmoid() * args.residual
        )
    return (result if args.stream is None else result + args.stream).contiguous()


@define(
    like_input,
    traits=Traits(
        category="experts",
        body_syncs=True,
        fresh_output=True,
        weight_format_arg="up_format",
        input_format_arg="up_x_format",
    ),
)
def moe(args: MoEArgs[Tensor]) -> Tensor:
    """Sum weight * down(gate(up(x))) over each token's experts, in fp32. An id that names no expert adds nothing."""
    x = args.x
    rows = x.reshape(-1, x.shape[-1])
    total = widen(rows.new_zeros(rows.shape))
    for expert in args.ids.unique().tolist():
        if not 0 <= expert < len(args.up.weight):
            continue
        token, choice = torch.where(args.ids == expert)
        weight = args.weights[token, choice, None].to(total.dtype)
        inputs = (rows[token] * weight).to(x.dtype) if args.weigh_input else rows[token]
        hidden = args.gate.apply(_project(args.up, expert, inputs))
        y = _project(args.down, expert, hidden).to(total.dtype)
        total.index_add_(0, token, y if args.weigh_input else y * weight)
    return add_residuals(total.to(x.dtype).view(x.shape), args)


def _like_grouped(args: MaskedGroupedLinearArgs[Tensor]) -> Tensor:
    return args.x.new_empty((*args.x.shape[:2], args.weight.shape[1]), dtype=args.dtype)


@define(
    _like_grouped,
    direct=True,
    traits=Traits(category="experts", body_syncs=True, weight_format_arg="format", input_format_arg="x_format"),
)
def masked_grouped_linear(args: MaskedGroupedLinearArgs[Tensor]) -> Tensor:
    """Multiply each expert's first `counts` rows of x by its weight (a masked grouped GEMM).

    The other rows are not read, and their results are not defined.
    """
    out = _like_grouped(args).zero_()
    for expert, count in enumerate(args.counts.clamp(min=0).tolist()):
        scales = None if args.x_scale is None else args.x_scale[expert, :count]
        out[expert, :count] = _apply_expert(args.experts, expert, args.x[expert, :count], scales, args.dtype)
    return out
