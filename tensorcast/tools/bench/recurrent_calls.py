"""Calls of the recurrent ops for timing, with operands that are laid out as in an engine step."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.config.engine_defaults import MAX_PREFILLS
from tensorcast.ops.recurrent import Decay, Sequences
from tensorcast.ops.recurrent_conv import ConvInputs, PagedConvArgs
from tensorcast.ops.recurrent_delta import DeltaInputs, PagedDeltaRuleArgs
from tensorcast.ops.recurrent_ssd import PagedSSDArgs, SSDInputs

Draw = Callable[..., Tensor]  # takes a shape, and returns normal bf16 values


class Step(NamedTuple):
    decodes: int
    prefills: int = 0
    length: int = 0  # of each prefill

    @classmethod
    def of(cls, sequences: int, tokens: int) -> "Step":
        """Return a step of only decodes, or of only prefills."""
        return cls(sequences) if tokens == 1 else cls(0, sequences, tokens)

    @property
    def tokens(self) -> int:
        return self.decodes + self.prefills * self.length

    @property
    def slots(self) -> int:
        return 1 + self.decodes + self.prefills

    def sequences(self, device: torch.device) -> Sequences[Tensor]:
        """Give each sequence a slot of its own, which it updates in place."""
        lengths = torch.tensor([1] * self.decodes + [self.length] * self.prefills)
        slots = torch.arange(1, self.slots).to(device).repeat_interleave(lengths.to(device), output_size=self.tokens)
        ends = [self.decodes + index * self.length for index in range(self.prefills + 1)]
        ends += ends[-1:] * (-self.prefills % MAX_PREFILLS)
        return Sequences(slots, slots, torch.arange(self.tokens).to(device), torch.tensor([0, *ends]).to(device))


class Heads(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size


def _scan_operands(draw: Draw, step: Step, heads: Heads) -> tuple[Tensor, Tensor, Tensor, Decay[Tensor]]:
    """Return q, k and v as slices of a convolution's result, and decays from very slow to fast."""
    key_width = heads.key_heads * heads.key_size
    merged = torch.nn.functional.silu(draw(1, step.tokens, heads.channels), inplace=True)
    q, k, v = merged.split([key_width, key_width, heads.heads * heads.value_size], -1)
    q, k = (x.unflatten(-1, (heads.key_heads, -1)) for x in (q, k))
    rates = torch.linspace(-6, -1, heads.heads, device=q.device)
    decay = Decay(draw(1, step.tokens, heads.heads), rates, draw(heads.heads), softplus=True, a_is_log=True)
    return q, k, v.unflatten(-1, (heads.heads, -1)), decay


def delta_rule_call(draw: Draw, step: Step, heads: Heads) -> PagedDeltaRuleArgs[Tensor]:
    q, k, v, decay = _scan_operands(draw, step, heads)
    beta = draw(1, step.tokens, heads.heads)
    inputs = DeltaInputs(q, k, v, beta, heads.key_size**-0.5, normalize_qk=True, beta_sigmoid=True)
    state = draw(step.slots, heads.heads, heads.key_size, heads.value_size).float().div_(8)
    return PagedDeltaRuleArgs(inputs, decay, state, step.sequences(q.device))


def ssd_call(draw: Draw, step: Step, heads: Heads) -> PagedSSDArgs[Tensor]:
    c, b, x, decay = _scan_operands(draw, step, heads)
    state = draw(step.slots, heads.heads, heads.value_size, heads.key_size).float()
    return PagedSSDArgs(SSDInputs(x, b, c, draw(heads.heads)), decay, state, step.sequences(x.device), None)


def conv_call(draw: Draw, step: Step, channels: int, width: int) -> PagedConvArgs[Tensor]:
    inputs = ConvInputs(draw(1, step.tokens, channels), draw(channels, width), None, "silu")
    return PagedConvArgs(inputs, draw(step.slots, width - 1, channels), step.sequences(inputs.x.device))


def moved_bytes(args: PagedDeltaRuleArgs[Tensor] | PagedSSDArgs[Tensor] | PagedConvArgs[Tensor]) -> int:
    """Return about how many bytes a call reads and writes."""
    operands = [x for x in args.inputs if isinstance(x, Tensor) and x.ndim > 2]
    return sum(x.nbytes for x in operands) + max(x.nbytes for x in operands) + 2 * args.state[1:].nbytes
