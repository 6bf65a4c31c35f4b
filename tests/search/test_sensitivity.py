"""Estimated sensitivities are close to the divergence that is measured, and weights are grouped as kernels need."""

import copy

import pytest
import torch
import transformers
from torch import nn

from tensorcast.calibration.samples import Batch
from tensorcast.compiler.eager.linears import quantized_linear
from tensorcast.config.formats import SCHEMES
from tensorcast.search.divergence import Divergence
from tensorcast.search.groups import find_groups
from tensorcast.search.sensitivity import Sensitivity, WeightSensitivity
from tensorcast.weights.quantized import quantize_weight
from tests.helpers import randomize, tiny_model


def groups_of(model, batch, mix_experts=False):
    skipped = "embed", "wte", "wpe", "lm_head", "gate.weight", "router", "bias"
    names = [name for name, x in model.named_parameters() if x.ndim > 1 and not any(word in name for word in skipped)]
    return find_groups(model, names, lambda: model(*batch.args), mix_experts)


def text(count=8):
    return [Batch((torch.randint(101, (1, 48)),), {}) for _ in range(count)]


def measured_sensitivity(model, batches, scheme):
    model.requires_grad_(False)
    groups = groups_of(model, batches[0])
    format = SCHEMES["w4a16"].weights
    weights = {}
    for weight in (weight for group in groups for weight in group):
        parameter = model.get_parameter(weight.name)
        record = quantize_weight(weight.as_rows(parameter), SCHEMES["w4a16"])
        weights[weight.name] = WeightSensitivity(weight, parameter, format, record)
    sensitivity = Sensitivity(model, weights, [scheme])
    sensitivity.measure(Divergence(model, batches[0]), batches)
    return groups, sensitivity


def with_rounded(model, group, scheme):
    rounded = copy.deepcopy(model)
    for weight in group:
        values = weight.as_rows(rounded.get_parameter(weight.name))
        record = quantize_weight(values, scheme)
        values.copy_(record.dequantize(scheme.weights, weight.shape[-1]))
        if scheme.activations.qdtype:
            linear = rounded.get_submodule(weight.module)
            linear.forward = lambda x, record=record, bias=linear.bias: quantized_linear(x, scheme, record, bias)
    return rounded


def mlp():
    return randomize(nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32)))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3", "w4a16"),
        ("qwen3", "fp8_w8a16"),
        ("qwen3", "w8a8"),
        ("qwen3", "nvfp4"),
        ("mlp", "fp8"),
        ("qwen3_moe", "w4a16"),
        ("gpt_oss", "w4a16"),
    ],
)
def test_each_group_is_estimated_within_a_factor_of_what_it_causes(family, name):
    changes = {"layer_types": ["full_attention"]} if family == "gpt_oss" else {}
    model = mlp() if family == "mlp" else tiny_model(family, num_hidden_layers=1, **changes)
    batches = [Batch((torch.randn(32, 64),), {}) for _ in range(8)] if family == "mlp" else text()
    groups, sensitivity = measured_sensitivity(model, batches, SCHEMES[name])
    divergence = Divergence(model, batches[0])
    assert divergence.of_logits == (family != "mlp")
    factor = 1.5 if name == "w4a16" else 2  # other formats get the error that is to be expected, and not their own
    has_router = any(group[0].is_stack for group in groups)  # an error before it also changes the choice of experts
    for group in (group for group in groups if group[0].is_stack or not has_router):
        real = divergence.measure(model, with_rounded(model, group, SCHEMES[name]), batches)
        assert 1 / factor < sensitivity.divergence_of(group, SCHEMES[name]) / real < factor, group
    assert all(parameter.grad is None and not parameter.requires_grad for parameter in model.parameters())


def test_the_activations_of_experts_count():
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    groups, sensitivity = measured_sensitivity(model, text(2), SCHEMES["fp8"])
    both, weights_only = (sensitivity.divergence_of(groups[-1], SCHEMES[name]) for name in ("fp8", "fp8_w8a16"))
    assert 1.5 < both / weights_only < 3


def short_names(groups):
    return [[weight.module.rpartition(".")[2] for weight in group] for group in groups]


def test_linears_with_one_input_and_all_experts_share_a_scheme():
    model = tiny_model("qwen3_moe")
    attention, experts = [["q_proj", "k_proj", "v_proj"], ["o_proj"]], ["gate_up_proj", "down_proj"]
    assert short_names(groups_of(model, text(1)[0])) == [*attention, experts * 2, *attention]
    assert short_names(groups_of(model, text(1)[0], mix_experts=True)) == [*attention, experts] * 2


def test_sharing_follows_the_input_and_not_the_names():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            return self.b(self.a(x) * self.c(x))

    assert short_names(groups_of(Branches(), Batch((torch.randn(2, 8),), {}))) == [["a", "c"], ["b"]]


def test_a_weight_that_is_held_transposed_is_seen_by_its_rows():
    config = transformers.GPT2Config(vocab_size=101, n_embd=32, n_layer=1, n_head=2)
    groups = groups_of(transformers.GPT2LMHeadModel(config), text(1)[0])
    assert [group[0].shape for group in groups] == [(96, 32), (32, 32), (128, 32), (32, 128)]
