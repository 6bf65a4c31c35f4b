"""Smoothing finds the op before each linear by the graph's structure, and never changes what a model computes."""

import pytest
import torch
from torch import nn

from tensorcast.calibration import calibrator, experts
from tensorcast.calibration.api import calibrate_weights
from tests.calibration.common import plain_inputs, relative_error, smoothed_copy, token_ids
from tests.helpers import FAMILIES, MIXTURES, randomize, slow_except, tiny_model
from tests.hybrids import HYBRIDS, hybrid_model


@pytest.fixture(autouse=True)
def random_scales(monkeypatch):
    """Scale every free channel, where a search might leave a random model alone."""

    def find_smoothing(channels, is_free, *_):
        return torch.where(is_free, torch.randn(len(is_free)).exp(), 1.0)

    monkeypatch.setattr(calibrator, "find_smoothing", find_smoothing)
    monkeypatch.setattr(experts, "find_smoothing", find_smoothing)


def smooth(model, samples):
    return calibrate_weights(model, samples, "w8a16", "rtn", smooth=True)


MERGED = "self_attn.qkv_proj", "mlp.gate_up_proj"
FAMILY_NAMES = list(dict.fromkeys([*FAMILIES, "gpt2", "gpt_neox", "opt", *MIXTURES, *HYBRIDS]))


@pytest.mark.parametrize("family", slow_except(FAMILY_NAMES, "phi3", "qwen3_moe"))
def test_a_smoothed_model_gives_the_same_logits(family):
    sizes = {"ffn_dim": 96} if family == "opt" else {}
    model = hybrid_model(family) if family in HYBRIDS else tiny_model(family, **sizes)
    result = smooth(model, token_ids(tokens=64 if family in HYBRIDS else 24))
    ids = token_ids(2, 12)
    assert relative_error(smoothed_copy(model, result)(ids).logits, model(ids).logits) < 2e-5
    assert any("norm" in name or ".ln_" in name for name in result.factors)
    if family == "phi3":  # the rows of v and of up, in merged projections
        rows = {name: result.factors[f"model.layers.0.{name}.weight"][1].values for name in MERGED}
        assert (rows["self_attn.qkv_proj"].flatten() != 1).tolist() == [False] * 96 + [True] * 32
        assert (rows["mlp.gate_up_proj"].flatten() != 1).tolist() == [False] * 96 + [True] * 96
    if family == "qwen3_moe":
        assert result.factors["model.layers.0.mlp.experts.down_proj"][0].values.shape == (8, 1, 32)
        assert "model.layers.0.mlp.gate.weight" in result.factors  # the router reads the smoothed channels too


class Pair(nn.Module):
    def __init__(self, function, has_idle_linear=False):
        super().__init__()
        self.first = nn.Linear(64, 64)
        self.second = nn.Linear(64, 64)
        self.gain = nn.Parameter(torch.ones(64))
        self.idle = nn.Linear(64, 64) if has_idle_linear else None
        self.function = function

    def forward(self, x):
        return self.function(self, x, self.first(x))


def overwritten(model, x, y):
    y[:, :8] = 1
    return model.second(y)


CASES = {
    "relu": (lambda m, x, y: m.second(y.relu()), "first.weight"),
    "product": (lambda m, x, y: m.second(x.sigmoid() * y), "first.weight"),
    "gain": (lambda m, x, y: m.second(y.tanh() * m.gain), "gain"),
    "shuffle": (lambda m, x, y: m.second(y.view(-1, 8, 8).transpose(1, 2).flatten(1)), "first.weight"),
    "gelu": (lambda m, x, y: m.second(nn.functional.gelu(y)), None),
    "square": (lambda m, x, y: m.second(y * y), None),
    "residual": (lambda m, x, y: m.second(y) + y, None),
    "tokens_as_channels": (lambda m, x, y: m.second(y.view(-1, 64, 64).transpose(1, 2)), None),
    "weight_used_twice": (lambda m, x, y: m.second(y) + m.first(x.sin()), None),
    "overwritten": (overwritten, None),
}


@pytest.mark.parametrize("case", CASES)
def test_scales_are_folded_only_through_ops_that_commute_with_them(case):
    function, source = CASES[case]
    model = randomize(Pair(function))
    (x,) = plain_inputs(128)
    result = smooth(model, [x])
    assert result.factors.keys() - {"first.bias"} == ({source, "second.weight"} if source else set())
    assert relative_error(smoothed_copy(model, result)(x), model(x)) < 1e-5


def test_nothing_is_folded_beside_a_linear_that_the_samples_do_not_reach():
    model = randomize(Pair(CASES["relu"][0], has_idle_linear=True))
    assert not smooth(model, plain_inputs(128)).factors


@pytest.mark.slow
def test_a_16_bit_gain_with_an_offset_is_divided_by_exactly_the_scale_that_its_readers_get():
    model = tiny_model("gemma3_text").bfloat16()
    result = smooth(model, token_ids())
    name = "model.layers.0.input_layernorm.weight"
    before = model.get_parameter(name)
    scales = result.factors["model.layers.0.self_attn.q_proj.weight"][0].values.flatten()
    torch.testing.assert_close((1 + result.smoothed(name, before).float()) * scales, 1 + before.float())
