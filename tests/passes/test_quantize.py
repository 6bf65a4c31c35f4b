import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tensorcast as tc
from tensorcast.ops.quantize import to_fp8_rows
from tensorcast.testing import assert_op_counts, compile_and_report
from tests.helpers import CLOSE, randomize, round_weights, through_fp8, tiny_model


def test_weight_only_fp8_equals_eager_on_rounded_weights_and_spares_the_head(device):
    model, ids = tiny_model().to(device), torch.randint(101, (2, 5), device=device)
    result, report = compile_and_report(model, ids, quant="fp8_w8a16")
    torch.testing.assert_close(result.logits, round_weights(copy.deepcopy(model))(ids).logits, **CLOSE)
    counts = {"tensorcast.fp8_linear": 14, "tensorcast.dynamic_quantize_fp8": 0, "aten.linear": 1}
    assert_op_counts(report, counts, after="quantize")
    assert [(s.module, s.weight_bytes) for s in report.skipped if s.stage == "quantize"] == [("lm_head", 101 * 64 * 4)]


@pytest.mark.parametrize("tokens", [0, 1, 7, 90])
def test_fp8_rounds_each_token_and_each_row_of_the_weight(tokens, device):
    layer, x = randomize(nn.Linear(48, 32)).to(device), torch.randn(tokens, 48, device=device)
    result, report = compile_and_report(layer, x, quant="fp8")
    # Hopper's matrix unit keeps 14 bits of an FP8 sum.
    close = {"rtol": 2e-3, "atol": 2e-3} if device == "cuda" else {}
    torch.testing.assert_close(result, through_fp8(x) @ through_fp8(layer.weight).T + layer.bias, **close)
    assert_op_counts(report, {"tensorcast.fp8_linear": 1, "tensorcast.dynamic_quantize_fp8": 1}, after="quantize")


def test_an_input_that_linears_share_is_quantized_once():
    _, report = compile_and_report(tiny_model(), torch.randint(101, (2, 5)), quant="fp8")
    assert_op_counts(report, {"tensorcast.fp8_linear": 14, "tensorcast.dynamic_quantize_fp8": 8}, after="quantize")


def test_globs_choose_schemes_layer_by_layer():
    config = tc.QuantConfig("fp8_w8a16", modules={"lm_head": "fp8"}, exclude=["model.layers.1.mlp"])
    _, report = compile_and_report(tiny_model(num_hidden_layers=3), torch.randint(101, (2, 5)), quant=config)
    assert report.applied["quantize"] == {"fp8_w8a16": 18, "fp8": 1}
    assert {skip.module.rpartition(".")[0] for skip in report.skipped} == {"model.layers.1.mlp"}


def test_a_convolution_is_named_as_left_alone():
    _, report = compile_and_report(nn.Conv1d(4, 4, 3), torch.randn(1, 4, 8), quant="fp8")
    assert [(skip.op, skip.weight_bytes) for skip in report.skipped] == [("aten.conv1d", 192)]


def test_tiny_and_zero_rows_stay_finite():
    rows = torch.tensor([0, 1e-6, 1]).half()[:, None].expand(3, 32)
    assert torch.equal(through_fp8(rows), rows)


@given(st.integers(1, 9), st.integers(1, 70), st.floats(-20, 20))
def test_rounding_is_within_half_a_code(rows, width, exponent):
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(width)) * 10**exponent
    _, scales = to_fp8_rows(x)
    assert ((through_fp8(x) - x).abs() <= torch.maximum(x.abs() / 16, scales / 1024) * 1.001).all()
