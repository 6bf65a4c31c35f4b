"""Runs the recurrent kernels on hard inputs, and prints each check's error as JSON. Up to 1 passes.

The checks run on a GPU, or in Triton's interpreter if this is run as a script.
"""

import dataclasses
import json
import random

import torch

from tensorcast.kernels.gpu import gpu_of, launching_for
from tensorcast.kernels.launch import poisoned_outputs
from tensorcast.kernels.registry import kernels_of
from tensorcast.ops.recurrent import NULL_SLOT, Decay
from tensorcast.ops.recurrent_conv import PagedConvArgs, paged_causal_conv
from tensorcast.ops.recurrent_delta import DeltaRuleArgs, PagedDeltaRuleArgs, gated_delta_rule, paged_gated_delta_rule
from tensorcast.ops.recurrent_ssd import PagedSSDArgs, paged_ssd_scan
from tensorcast.ops.registry import op_spec
from tensorcast.tools.verify.cases import Source
from tensorcast.tools.verify.cases import recurrent as cases
from tensorcast.tools.verify.errors import relative_error

HEADS = cases.Heads(key_heads=1, heads=2, key_size=16, value_size=16)


def error_of(op, args, dtype):
    """Compare the results and the states with the body's in fp64. A state may be NaN only where the body's is."""
    exact = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args.flat()]
    expected = op_spec(op).body(*exact)
    with poisoned_outputs():
        found = kernels_of(op)[0].run(*args.flat())
    if hasattr(args, "state"):
        exact_state = type(args).from_flat(exact).state
        assert torch.equal(args.state.isnan(), exact_state.isnan())
        found, expected = (found, args.state.nan_to_num()), (expected, exact_state.nan_to_num())
    return max(relative_error(a.flatten(2), b.flatten(2), dtype) for a, b in zip(found, expected, strict=True))


def equal_keys(draw):
    """With one key, no decay and a beta near 1, a power series for the inverse would overflow.

    Each result is then the sum of a whole chunk of rounded updates that cancel, so it is allowed twice the usual error.
    """
    inputs, decay = cases.delta_rule_inputs(draw, 1, 100, HEADS)
    inputs = inputs._replace(k=inputs.k[:, :1].expand_as(inputs.k), beta=inputs.beta + 4)
    return error_of(gated_delta_rule, DeltaRuleArgs(inputs, Decay(torch.zeros_like(decay.dt)), None), draw.dtype) / 2


def sudden_forgetting(draw):
    """After a token that erases the state, the small decays of the next ones must still count."""
    inputs, decay = cases.delta_rule_inputs(draw, 1, 100, HEADS)
    logs = -0.05 * decay.dt.float().abs()
    logs[:, 3] = -1e7
    logs[:, 70] = -1e30
    return error_of(gated_delta_rule, DeltaRuleArgs(inputs, Decay(logs), None), draw.dtype)


def _random_step(draw, seed):
    """Return a step whose sequences begin, go on in place or leave a snapshot, and the slots that it reads."""
    choose = random.Random(seed)
    lengths = [1] * 3 + choose.sample([2, 3, 15, 16, 17, 63, 64, 65], 3)
    slots = choose.sample(range(1, 16), 12)
    parts = []
    for length in lengths:
        write = slots.pop()
        parts.append(cases.Part(choose.choice([NULL_SLOT, write, slots.pop()]), write, length))
    sequences = cases.step_sequences(draw, parts[:3], parts[3:], padding=choose.randrange(40))
    return sequences, {part.read for part in parts} - {NULL_SLOT}


def random_steps(draw, seeds=(0,)):
    """Every slot that is not read holds NaN, as does the padding. One program takes all sequences of a head in turn."""
    gpu = gpu_of(draw(1))
    limits = gpu.architecture.limits._replace(scan_step_programs_per_sm=1, chunk_scan_programs_per_sm=1)
    gpu = dataclasses.replace(gpu, sms=1, architecture=dataclasses.replace(gpu.architecture, limits=limits))
    errors = []
    for seed in seeds:
        sequences, read = _random_step(draw, seed)
        tokens = len(sequences.positions)
        padding = tokens - int((sequences.positions == sequences.positions[-1]).flip(0).cumprod(0).sum()) + 1
        states = draw(16, 2, 16, 16).float() / 8
        calls = {
            paged_gated_delta_rule: PagedDeltaRuleArgs(
                *cases.delta_rule_inputs(draw, 1, tokens, HEADS), states.clone(), sequences
            ),
            paged_ssd_scan: PagedSSDArgs(*cases.mamba_inputs(draw, 1, tokens, HEADS), states, sequences, None),
            paged_causal_conv: PagedConvArgs(cases.conv_inputs(draw, 1, tokens, 48, 4), draw(16, 3, 48), sequences),
        }
        for op, args in calls.items():
            args.state[[slot for slot in range(16) if slot not in read]] = torch.nan
            for operand in args.flat():
                if torch.is_tensor(operand) and operand.ndim > 2 and operand is not args.state:
                    operand[:, padding:] = torch.nan
            with launching_for(gpu):
                errors.append(error_of(op, args, draw.dtype))
    return max(errors)


CHECKS = equal_keys, sudden_forgetting, random_steps

if __name__ == "__main__":
    from tests.scripts.interpreter import speed_up

    speed_up()
    source = Source(torch.float16, "none", torch.device("cpu"))
    print(json.dumps({check.__name__: check(source) for check in CHECKS}))
