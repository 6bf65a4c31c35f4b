"""transformers' scans and convolutions become our ops under our backends, and only where that is right."""

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import tensorcast as tc
from tensorcast.testing import assert_matches_eager, assert_op_counts
from tests.helpers import CLOSE, greedy, padded_batch
from tests.hybrids import hybrid_model

CONV = "tensorcast.causal_conv"


def convolve(x, weight, activation="silu"):
    return qwen.causal_conv1d_fn(x, weight, activation=activation)


def conv_inputs():
    return torch.randn(2, 6, 5), torch.randn(6, 4)


def test_a_scan_takes_the_raw_gates_and_its_grouped_heads(device):
    layer = hybrid_model().model.layers[0].linear_attn.to(device)
    report = assert_matches_eager(layer, torch.randn(2, 70, 64, device=device), **CLOSE)
    assert_op_counts(report, {CONV: 1, "tensorcast.gated_delta_rule": 1, "tensorcast.fused_linear": 2})
    assert_op_counts(report, {"aten.sigmoid": 0, "aten.softplus": 0, "aten.exp": 0, "aten.repeat_interleave": 0})


def test_another_backend_still_traces_transformers_function():
    assert assert_matches_eager(convolve, *conv_inputs()).count(CONV) == 1
    targets = []

    def backend(module, _):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return module

    torch.compile(convolve, backend=backend)(*conv_inputs())
    assert any("conv1d" in target for target in targets) and not any("tensorcast" in target for target in targets)


def test_an_unknown_activation_or_the_switch_keeps_transformers_function():
    assert assert_matches_eager(convolve, *conv_inputs(), kwargs={"activation": "tanh"}).count(CONV) == 0
    assert assert_matches_eager(convolve, *conv_inputs(), disable="recurrent_ops").count(CONV) == 0


def test_a_function_of_the_same_name_that_computes_something_else_is_traced_as_it_is(monkeypatch):
    monkeypatch.setattr(qwen, "ACT2FN", {"silu": torch.tanh})
    assert assert_matches_eager(convolve, *conv_inputs()).count(CONV) == 0


def test_a_graph_is_compiled_again_once_a_helper_of_the_replaced_function_is_patched(monkeypatch):
    x, weight = conv_inputs()
    compiled = torch.compile(convolve, backend=tc.get_backend())
    compiled(x, weight)
    monkeypatch.setattr(qwen, "ACT2FN", {"silu": torch.tanh})
    torch.testing.assert_close(compiled(x, weight), convolve(x, weight))


def test_an_argument_that_the_op_lacks_keeps_transformers_function(monkeypatch):
    source = "def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None, gain=1):\n"
    source += "    return gain * plain_conv(hidden_states, weight, bias, activation)"
    scope = {"__name__": qwen.__name__, "plain_conv": qwen.causal_conv1d_fn}
    exec(compile(source, qwen.__file__, "exec"), scope)  # as if a later release of transformers had it
    scaled = scope["causal_conv1d_fn"]
    monkeypatch.setattr(qwen, "plain_conv", scope["plain_conv"], raising=False)
    assert_matches_eager(lambda x, weight: scaled(x, weight, gain=2), *conv_inputs())


@pytest.mark.filterwarnings("ignore:tensorcast leaves a graph")
def test_a_graph_that_needs_gradients_keeps_them():
    x, weight = conv_inputs()
    with torch.enable_grad():
        weight.requires_grad_()
        found = torch.autograd.grad(torch.compile(convolve, backend=tc.get_backend())(x, weight).sum(), weight)
        torch.testing.assert_close(found, torch.autograd.grad(convolve(x, weight).sum(), weight))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "scan"), [("olmo_hybrid", "gated_delta_rule"), ("mamba2", "ssd_scan")])
def test_a_prepared_hybrid_generates_from_transformers_cache(family, scan, device):
    model = hybrid_model(family).to(device)
    ids, mask = padded_batch(device)
    settings = {"tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = greedy(model, ids, mask, **settings).logits
    torch.testing.assert_close(greedy(tc.prepare(model), ids, mask, **settings).logits, expected, **CLOSE)
    for report in tc.reports(model):
        assert report.count(f"tensorcast.{scan}") and report.count(CONV) and not report.count("aten.softplus")
