"""The functions that Dynamo traces in place of transformers' own. They take the same arguments, and call our ops.

The engine's cache hands a model `StateSlots` where another cache has a state tensor, and these then call the paged ops.
"""

import math

import torch
from torch import Tensor

from tensorcast.ops.recurrent_conv import causal_conv, paged_causal_conv
from tensorcast.ops.recurrent_delta import gated_delta_rule, paged_gated_delta_rule
from tensorcast.ops.recurrent_ssd import paged_ssd_scan, ssd_scan

CONV_ACTIVATIONS = {None: "none", "silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"}


class StateSlots:
    """One recurrent state of all the engine's requests. It is no tensor, so any other use of it fails the trace."""

    def __init__(self, state: Tensor, sequences: tuple[Tensor, ...], is_prompt: Tensor) -> None:
        self.state = state
        self.sequences = sequences  # the fields of `Sequences`
        self.is_prompt = is_prompt

    def clone(self) -> "StateSlots":
        """Return the same slots. transformers updates a copy of a state, and then stores that."""
        return self


class ContinuedInput:
    """The input of a convolution and the slots that hold what came before it, in place of their concatenation."""

    def __init__(self, x: Tensor, slots: StateSlots) -> None:
        self.x = x
        self.slots = slots


def _convolve(
    x: Tensor, before: StateSlots | Tensor | None, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """Convolve x [B, channels, T]. Our ops have the channels last, which is how they lie in memory."""
    inputs = x.transpose(1, 2), weight, bias, CONV_ACTIVATIONS[activation]
    if isinstance(before, StateSlots):
        return paged_causal_conv(*inputs, before.state, *before.sequences).transpose(1, 2)
    return causal_conv(*inputs, before).transpose(1, 2)


def conv(
    hidden_states: Tensor | ContinuedInput,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: object,
) -> Tensor:
    if isinstance(hidden_states, ContinuedInput):
        return _convolve(hidden_states.x, hidden_states.slots, weight, bias, activation)
    return _convolve(hidden_states, None, weight, bias, activation)


def conv_update(
    hidden_states: Tensor,
    conv_state: Tensor | StateSlots,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    if isinstance(conv_state, StateSlots):
        return _convolve(hidden_states, conv_state, weight, bias, activation)
    kept = conv_state.shape[2]
    before = conv_state.transpose(1, 2)[:, kept - weight.shape[1] + 1 :]
    result = _convolve(hidden_states, before, weight, bias, activation)
    conv_state.copy_(torch.cat([conv_state, hidden_states], 2)[:, :, -kept:])
    return result


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | StateSlots | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor | StateSlots | None]:
    scale = int(query.shape[-1]) ** -0.5
    inputs = query, key, value, beta, scale, use_qk_l2norm_in_kernel, False, 1.0
    decay = g, None, None, False, False
    if isinstance(initial_state, StateSlots):
        out = paged_gated_delta_rule(*inputs, *decay, initial_state.state, *initial_state.sequences)
        final = initial_state
    else:
        out, final = gated_delta_rule(*inputs, *decay, initial_state)
    return out.to(query.dtype), final if output_final_state else None


def ssd(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | StateSlots | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: object,
) -> Tensor | tuple[Tensor, Tensor | StateSlots]:
    dt_min = None if dt_softplus and dt_limit[0] <= 0 else float(dt_limit[0])
    dt_max = None if dt_limit[1] == math.inf else float(dt_limit[1])
    inputs = hidden_states, B, C, D, dt_min, dt_max
    decay = dt, A, dt_bias, dt_softplus, False
    if isinstance(initial_states, StateSlots):
        clamped = None if dt_min is None and dt_max is None else initial_states.is_prompt
        out = paged_ssd_scan(*inputs, *decay, initial_states.state, *initial_states.sequences, clamped)
        final = initial_states
    else:
        out, final = ssd_scan(*inputs, *decay, initial_states)
    return (out, final) if return_final_states else out


def ssd_update(
    state: Tensor | StateSlots,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    **_: object,
) -> Tensor:
    """Advance by one token. `dt`, `A`, `D` and `dt_bias` are expanded from one value for each head."""
    inputs = hidden_states[:, None], B[:, None], C[:, None], None if D is None else D[:, 0], None, None
    decay = dt[:, None, :, 0], A[:, 0, 0], None if dt_bias is None else dt_bias[:, 0], dt_softplus, False
    if isinstance(state, StateSlots):
        return paged_ssd_scan(*inputs, *decay, state.state, *state.sequences, None)[:, 0]
    out, final = ssd_scan(*inputs, *decay, state)
    state.copy_(final)
    return out[:, 0]
