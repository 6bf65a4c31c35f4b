"""The chunked bodies of the recurrent ops equal their recurrences, and the paged ops equal the plain ones."""

import pytest
import torch
import torch.nn.functional as F

from tensorcast.ops.recurrent import NULL_SLOT
from tensorcast.ops.recurrent_conv import ConvArgs, causal_conv, paged_causal_conv
from tensorcast.ops.recurrent_delta import gated_delta_rule, paged_gated_delta_rule
from tensorcast.ops.recurrent_ssd import SSDArgs, paged_ssd_scan, ssd_scan
from tensorcast.ops.registry import op_spec
from tests.ops.test_completeness import Draw, assert_body_agrees_with_fake

PLAIN_OF = {paged_gated_delta_rule: gated_delta_rule, paged_ssd_scan: ssd_scan, paged_causal_conv: causal_conv}


def calls(op):
    torch.manual_seed(0)
    spec = op_spec(op)
    return [spec.args.from_flat(flat) for flat in spec.test_inputs(Draw())]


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
    (args,) = calls(op)
    if op is paged_ssd_scan:
        args = args.replace(clamped=None)
    args.state[NULL_SLOT] = torch.nan
    expected_state = args.state.clone()
    found = op(*args.flat())

    expected = torch.zeros_like(found)
    for start, stop, read, write in (0, 1, 3, 3), (1, 2, 1, 2), (2, 4, NULL_SLOT, 4), (4, 9, 5, 6):
        initial = expected_state[read, None].nan_to_num()
        expected[:, start:stop], expected_state[write, None] = run_plain(op, args, slice(start, stop), initial)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(args.state, expected_state, equal_nan=True)
