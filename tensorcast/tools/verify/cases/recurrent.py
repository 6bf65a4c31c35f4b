"""Test inputs for the gated delta rule, Mamba 2's scan and the causal convolution."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.ops.recurrent import NULL_SLOT, Decay, Sequences
from tensorcast.ops.recurrent_conv import ConvArgs, ConvInputs, PagedConvArgs, causal_conv, paged_causal_conv
from tensorcast.ops.recurrent_delta import (
    DeltaInputs,
    DeltaRuleArgs,
    PagedDeltaRuleArgs,
    gated_delta_rule,
    paged_gated_delta_rule,
)
from tensorcast.ops.recurrent_ssd import PagedSSDArgs, SSDArgs, SSDInputs, paged_ssd_scan, ssd_scan
from tensorcast.tools.verify.cases.source import Source, cases_for

SLOTS = 9
LONG = 70  # tokens: more than a chunk


class Heads(NamedTuple):
    key_heads: int
    heads: int
    key_size: int
    value_size: int


USUAL = Heads(1, 2, 128, 128)
ODD = Heads(2, 6, 24, 40)
SMALL = Heads(1, 1, 16, 8)


class Part(NamedTuple):
    """One sequence of a step."""

    read: int
    write: int
    length: int = 1


def step_sequences(draw: Source, decodes: Sequence[Part], prefills: Sequence[Part], padding: int) -> Sequences[Tensor]:
    """Lay a step out as the engine does. The last prefill takes in the padding, and an empty one follows it."""
    rows = [(part.read, part.write, 16 + index) for part in (*decodes, *prefills) for index in range(part.length)]
    rows += rows[-1:] * padding
    starts = [0, *itertools.accumulate((part.length for part in prefills[:-1]), initial=len(decodes))]
    starts += [len(rows)] * 2 if prefills else []
    return Sequences._make(torch.tensor(row, device=draw.device) for row in (*zip(*rows, strict=True), starts))


def _decode_step(draw: Source) -> Sequences[Tensor]:
    """Return a decode in place, one that leaves a snapshot behind, and one of padding."""
    return step_sequences(draw, [Part(8, 8), Part(1, 2), Part(NULL_SLOT, NULL_SLOT)], [], 0)


def _mixed_step(draw: Source, longest: int, padding: int) -> Sequences[Tensor]:
    """Return a decode, and prefills that begin, continue in place and continue from a snapshot."""
    return step_sequences(draw, [Part(3, 3)], [Part(NULL_SLOT, 4, 3), Part(7, 7, 2), Part(5, 6, longest)], padding)


def _operands(draw: Source, batch: int, tokens: int, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
    """Draw q, k and v as slices of one tensor.

    They have a positive mean, as they do after SiLU. Keys that are alike make the delta rule's system of equations
    hard. And where q k is near 0, a result has no digits to compare.
    """
    key_width = heads.key_heads * heads.key_size
    merged = draw(batch, tokens, 2 * key_width + heads.heads * heads.value_size, std=0.5) + 0.5
    q, k, v = merged.split([key_width, key_width, heads.heads * heads.value_size], -1)
    return (
        q.unflatten(-1, (heads.key_heads, -1)),
        k.unflatten(-1, (heads.key_heads, -1)),
        v.unflatten(-1, (heads.heads, -1)),
    )


def _decay(draw: Source, batch: int, tokens: int, heads: int) -> Decay[Tensor]:
    """Draw decays from a head that forgets almost nothing in a chunk to one that forgets within a few tokens."""
    rates = torch.linspace(-5, 0, heads, device=draw.device)
    return Decay(draw(batch, tokens, 2 * heads)[..., heads:], rates, draw(heads, std=0.5), softplus=True, a_is_log=True)


def delta_rule_inputs(draw: Source, batch: int, tokens: int, heads: Heads) -> tuple[DeltaInputs[Tensor], Decay[Tensor]]:
    beta = draw(batch, tokens, heads.heads)
    operands = _operands(draw, batch, tokens, heads)
    inputs = DeltaInputs(*operands, beta, heads.key_size**-0.5, normalize_qk=True, beta_sigmoid=True)
    return inputs, _decay(draw, batch, tokens, heads.heads)


def mamba_inputs(draw: Source, batch: int, tokens: int, heads: Heads) -> tuple[SSDInputs[Tensor], Decay[Tensor]]:
    c, b, x = _operands(draw, batch, tokens, heads)
    return SSDInputs(x, b, c, draw(heads.heads)), _decay(draw, batch, tokens, heads.heads)


def _state(draw: Source, slots: int, heads: Heads) -> Tensor:
    """Draw states [slots, heads, V, K]."""
    return draw(slots, heads.heads, heads.value_size, heads.key_size, std=0.1).float()


def _steps(draw: Source) -> Iterator[tuple[Heads, Sequences[Tensor]]]:
    yield USUAL, _decode_step(draw)
    yield SMALL._replace(heads=2), _mixed_step(draw, LONG, padding=60)
    yield ODD._replace(key_heads=1, heads=1), _mixed_step(draw, 5, padding=0)


@cases_for(gated_delta_rule)
def _delta_rule(draw: Source) -> Iterator[DeltaRuleArgs[Tensor]]:
    one_head = USUAL._replace(heads=1)
    yield DeltaRuleArgs(*delta_rule_inputs(draw, 1, LONG, one_head), _state(draw, 1, one_head).mT.contiguous())
    inputs, decay = delta_rule_inputs(draw, 2, 1, ODD)
    yield DeltaRuleArgs(inputs._replace(beta_scale=2.0), decay, _state(draw, 2, ODD).mT.to(draw.dtype))
    # The caller has applied the gates and the norms.
    inputs, decay = delta_rule_inputs(draw, 2, 9, SMALL)
    bare = DeltaInputs(inputs.q, inputs.k / 4, inputs.v, inputs.beta.sigmoid(), 0.5)
    yield DeltaRuleArgs(bare, Decay(-decay.dt.abs().float()), None)
    yield DeltaRuleArgs(*delta_rule_inputs(draw, 1, 0, SMALL), _state(draw, 1, SMALL).mT)


@cases_for(paged_gated_delta_rule)
def _paged_delta_rule(draw: Source) -> Iterator[PagedDeltaRuleArgs[Tensor]]:
    for heads, sequences in _steps(draw):
        inputs, decay = delta_rule_inputs(draw, 1, len(sequences.positions), heads)
        yield PagedDeltaRuleArgs(inputs, decay, _state(draw, SLOTS, heads).mT.contiguous(), sequences)


@cases_for(ssd_scan)
def _mamba(draw: Source) -> Iterator[SSDArgs[Tensor]]:
    one_head = Heads(1, 1, 128, 64)
    yield SSDArgs(*mamba_inputs(draw, 1, LONG, one_head), _state(draw, 1, one_head))
    inputs, decay = mamba_inputs(draw, 2, 1, ODD)
    yield SSDArgs(inputs._replace(dt_min=0.5, dt_max=1.0), decay, _state(draw, 2, ODD).to(draw.dtype))
    inputs, decay = mamba_inputs(draw, 2, 9, SMALL)
    yield SSDArgs(inputs._replace(skip=None), Decay(decay.dt.abs(), -draw(1).abs()), None)


@cases_for(paged_ssd_scan)
def _paged_mamba(draw: Source) -> Iterator[PagedSSDArgs[Tensor]]:
    for heads, sequences in _steps(draw):
        tokens = len(sequences.positions)
        inputs, decay = mamba_inputs(draw, 1, tokens, heads)
        clamped = torch.arange(tokens, device=draw.device) % 2
        yield PagedSSDArgs(inputs._replace(dt_min=0.5), decay, _state(draw, SLOTS, heads), sequences, clamped)


def conv_inputs(draw: Source, batch: int, tokens: int, channels: int, width: int) -> ConvInputs[Tensor]:
    x = draw(batch, tokens, channels + 32)[..., 16:-16]
    return ConvInputs(x, draw(channels, width, std=0.5), draw(channels), "silu")


@cases_for(causal_conv)
def _conv(draw: Source) -> Iterator[ConvArgs[Tensor]]:
    yield ConvArgs(conv_inputs(draw, 2, 20, 144, 4), draw(2, 3, 144))
    yield ConvArgs(conv_inputs(draw, 2, 1, 100, 4), draw(2, 100, 4)[..., 1:].mT)
    yield ConvArgs(ConvInputs(draw(1, 37, 9).mT, draw(37, 3)), None)
    yield ConvArgs(conv_inputs(draw, 2, 0, 64, 2), None)


@cases_for(paged_causal_conv)
def _paged_conv(draw: Source) -> Iterator[PagedConvArgs[Tensor]]:
    steps = (_decode_step(draw), 272, 4), (_mixed_step(draw, 20, padding=15), 144, 4), (_mixed_step(draw, 5, 0), 37, 7)
    for sequences, channels, width in steps:
        inputs = conv_inputs(draw, 1, len(sequences.positions), channels, width)
        yield PagedConvArgs(inputs, draw(SLOTS, width - 1, channels), sequences)
