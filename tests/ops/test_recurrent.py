"""The chunked bodies of the recurrent ops equal their recurrences, and the paged ops equal the plain ones."""

import pytest
import torch
import torch.nn.functional as F

from tensorcast.ops.recurrent import NULL_SLOT, Decay, Sequences
from tensorcast.ops.recurrent_conv import ConvArgs, ConvInputs, causal_conv, paged_causal_conv
from tensorcast.ops.recurrent_delta import DeltaInputs, gated_delta_rule, paged_gated_delta_rule
from tensorcast.ops.recurrent_ssd import SSDArgs, SSDInputs, paged_ssd_scan, ssd_scan
from tensorcast.ops.registry import op_spec
from tests.ops.test_completeness import assert_body_agrees_with_fake

PLAIN_OF = {paged_gated_delta_rule: gated_delta_rule, paged_ssd_scan: ssd_scan, paged_causal_conv: causal_conv}


def operands(op, batch, tokens):
    """Return a plain op's inputs, with the decay of a scan."""
    if op is causal_conv:
        return [ConvInputs(torch.randn(batch, tokens, 160)[..., 32:128], torch.randn(96, 4), torch.randn(96), "silu")]
    q, k, v = torch.randn(batch, tokens, 8, 32).split([2, 2, 4], 2)
    decay = Decay(torch.randn(batch, tokens, 4), torch.randn(4) - 2, torch.randn(4), softplus=True, a_is_log=True)
    if op is ssd_scan:
        return [SSDInputs(v, k, q, torch.randn(4), dt_min=0.3), decay]
    return [DeltaInputs(q, k, v, torch.randn(batch, tokens, 4), 32**-0.5, normalize_qk=True, beta_sigmoid=True), decay]


def states(op, count):
    return torch.randn(count, 3, 96) if op is causal_conv else torch.randn(count, 4, 32, 32)


def calls(op):
    """Return a prefill of more than one chunk, and a decode step."""
    torch.manual_seed(0)
    view = op_spec(op).args
    return [view(*operands(op, 1, 70), None), view(*operands(op, 2, 1), states(op, 2))]


def paged_call(op):
    """Return a step of two decodes, a prefill that begins, and a padded one that continues from a snapshot."""
    torch.manual_seed(0)
    read_slots = [3, 1, *[NULL_SLOT] * 2, *[5] * 8]
    write_slots = [3, 2, *[4] * 2, *[6] * 8]
    positions = [9, 4, 0, 1, *range(16, 21), *[20] * 3]
    sequences = Sequences._make(map(torch.tensor, [read_slots, write_slots, positions, [0, 2, 4, 12, 12]]))
    unclamped = [None] if op is paged_ssd_scan else []
    return op_spec(op).args(*operands(PLAIN_OF[op], 1, 12), states(PLAIN_OF[op], 8), sequences, *unclamped)


@pytest.mark.parametrize("op", [*PLAIN_OF, *PLAIN_OF.values()], ids=str)
def test_a_body_agrees_with_its_fake(op):
    assert_body_agrees_with_fake(op)


def test_the_delta_rule_equals_its_recurrence():
    for args in calls(gated_delta_rule):
        inputs, decay = args.inputs, args.decay
        q, k = (F.normalize(x, dim=-1).repeat_interleave(2, 2) for x in (inputs.q, inputs.k))
        kept = (F.softplus(decay.dt + decay.dt_bias) * -decay.a.exp()).exp()
        state = torch.zeros(len(q), 4, 32, 32) if args.initial is None else args.initial
        expected = []
        for t in range(q.shape[1]):
            state = state * kept[:, t, :, None, None]
            error = inputs.v[:, t] - torch.einsum("bhkv,bhk->bhv", state, k[:, t])
            state = state + torch.einsum("bhk,bhv,bh->bhkv", k[:, t], error, inputs.beta[:, t].sigmoid())
            expected.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t] * inputs.scale))
        torch.testing.assert_close(gated_delta_rule(*args.flat()), (torch.stack(expected, 1), state))


def test_the_ssd_scan_equals_its_recurrence():
    for single in calls(ssd_scan):
        args = SSDArgs.from_flat([x.double() if torch.is_tensor(x) else x for x in single.flat()])
        inputs, decay = args.inputs, args.decay
        b, c = (x.repeat_interleave(2, 2) for x in (inputs.b, inputs.c))
        steps = F.softplus(decay.dt + decay.dt_bias).clamp(min=inputs.dt_min)
        state = b.new_zeros(len(b), 4, 32, 32) if args.initial is None else args.initial
        expected = []
        for t in range(b.shape[1]):
            state = state * (steps[:, t] * -decay.a.exp()).exp()[..., None, None]
            state = state + torch.einsum("bh,bhp,bhn->bhpn", steps[:, t], inputs.x[:, t], b[:, t])
            expected.append(torch.einsum("bhpn,bhn->bhp", state, c[:, t]) + inputs.skip[:, None] * inputs.x[:, t])
        torch.testing.assert_close(ssd_scan(*args.flat()), (torch.stack(expected, 1), state))


def test_the_convolution_equals_torchs():
    for args in calls(causal_conv):
        x, weight, bias, _ = args.inputs
        history = F.pad(x, (0, 0, 3, 0)) if args.initial is None else torch.cat([args.initial, x], 1)
        expected = F.silu(F.conv1d(history.mT, weight[:, None], bias, groups=len(weight))).mT
        torch.testing.assert_close(causal_conv(*args.flat()), expected)


def run_plain(op, args, tokens, initial):
    inputs = args.inputs._make(x[:, tokens] if torch.is_tensor(x) and x.ndim > 2 else x for x in args.inputs)
    if op is paged_causal_conv:
        return causal_conv(*ConvArgs(inputs, initial).flat()), torch.cat([initial, inputs.x], 1)[:, -3:]
    decay = args.decay._replace(dt=args.decay.dt[:, tokens])
    return PLAIN_OF[op](*inputs, *decay, initial)


@pytest.mark.parametrize("op", PLAIN_OF, ids=str)
def test_a_paged_op_advances_each_sequence_from_its_slot_and_ignores_padding(op):
    args = paged_call(op)
    args.state[NULL_SLOT] = torch.nan
    expected_state = args.state.clone()
    found = op(*args.flat())

    expected = torch.zeros_like(found)
    for start, stop, read, write in (0, 1, 3, 3), (1, 2, 1, 2), (2, 4, NULL_SLOT, 4), (4, 9, 5, 6):
        initial = expected_state[read, None].nan_to_num()
        expected[:, start:stop], expected_state[write, None] = run_plain(op, args, slice(start, stop), initial)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(args.state, expected_state, equal_nan=True)
