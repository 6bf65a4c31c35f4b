"""What the scans and the causal convolution cost, and how their fits are read and carried over."""

import dataclasses

import pytest
import torch

import tensorcast as tc
from tensorcast.config.hardware import find_hardware
from tensorcast.cost.calibration.tables import Family, read_tables
from tensorcast.cost.model.timing import Timer
from tensorcast.ops.recurrent import Decay
from tensorcast.ops.recurrent_delta import DeltaInputs, gated_delta_rule
from tensorcast.utils.errors import TensorcastError

HEADS = 48, 16, 128, 128


class DeltaRule(torch.nn.Module):
    def forward(self, q, k, v, beta, dt, state):
        return gated_delta_rule(*DeltaInputs(q, k, v, beta, 0.1), *Decay(dt), state)


def estimate(batch, tokens, key_size=128):
    shapes = [(16, key_size), (16, key_size), (48, 128), (48,), (48,)]
    operands = [torch.empty(batch, tokens, *shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    state = torch.empty(batch, 48, key_size, 128, device="meta")
    return tc.estimate(DeltaRule(), *operands, state, hardware="h100")


def test_a_decode_step_is_bound_by_its_state_and_a_prefill_grows_with_its_length():
    decode = estimate(64, 1)
    state_bytes = 2 * 64 * 48 * 128 * 128 * 4
    assert decode.complete and decode.flops == 0 and decode.bytes == pytest.approx(state_bytes, rel=0.01)
    assert 1 < decode.latency_s / (state_bytes / 3.35e12) < 1.3
    short, long = estimate(1, 4096), estimate(1, 65536)
    assert long.flops == 16 * short.flops > 0 and 12 < long.latency_s / short.latency_s < 17


def test_a_state_that_no_kernel_takes_makes_the_estimate_incomplete():
    assert not estimate(1, 1, key_size=512).complete


def test_mambas_scan_counts_as_carried_over_where_only_the_delta_rule_was_measured():
    h100 = find_hardware("h100")
    timer = Timer(dataclasses.replace(h100, kernels=tuple(fit for fit in h100.kernels if fit.engine == "vllm")), "vllm")
    delta, ssd = (timer.kernel(kind, "bf16", 1, 4096, *HEADS) for kind in ("delta_chunks", "ssd_chunks"))
    assert delta.extrapolated_s == 0 and ssd.extrapolated_s == ssd.seconds > 0


def test_a_table_of_a_delta_rule_layers_kernels_is_read_by_kind(tmp_path):
    header = (
        "kernel,phase,batch_size,seq_len,d_conv,num_k_heads,head_k_dim,num_v_heads,head_v_dim,gpu,source,latency_us\n"
    )
    rows = "causal_conv1d_fn,context,2,5,4,16,128,48,128,h100,vllm-1,4\n"
    rows += "scan,generation,3,1,4,16,128,48,128,h100,vllm-1,5\n"
    (tmp_path / "delta_rule.csv").write_text(header + rows)
    assert {family: sample.sizes for family, (sample,) in read_tables(tmp_path, "h100").items()} == {
        Family("vllm", "conv", "bf16"): (2, 5, 10240, 4),
        Family("vllm", "delta_step", "bf16"): (3, 1, *HEADS),
    }
    (tmp_path / "delta_rule.csv").write_text(header + rows.replace("context", "prompt"))
    with pytest.raises(TensorcastError, match=r"line 2.*phase"):
        read_tables(tmp_path, "h100")
