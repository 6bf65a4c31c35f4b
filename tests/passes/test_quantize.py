"""The passes that quantize linears and KV caches."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

import tensorcast as tc
from tensorcast.config.formats import SCHEMES
from tensorcast.hf.caches import cache_keyword
from tensorcast.ops.quantize import quantizer_for
from tensorcast.testing import assert_op_counts, compile_and_report
from tensorcast.weights.owned import OwnedCache
from tensorcast.weights.quantized import quantize_weight
from tests.helpers import (
    CLOSE,
    greedy,
    padded_batch,
    randomize,
    round_together,
    round_weights,
    through_fp8,
    tiny_config,
    tiny_model,
)

IDS = torch.tensor([[5, 9, 2, 77, 30], [8, 1, 99, 4, 4]])


Output = collections.namedtuple("Output", ["logits"])


class Layer(nn.Module):
    """A Llama layer with biases and without RoPE. Dynamo traces it several times faster than transformers' own."""

    def __init__(self, hidden, intermediate):
        super().__init__()
        self.input_layernorm = nn.RMSNorm(hidden, eps=1e-6)
        self.post_attention_layernorm = nn.RMSNorm(hidden, eps=1e-6)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(hidden, hidden) for _ in range(4))
        self.mlp = LlamaMLP(tiny_config(hidden_size=hidden, intermediate_size=intermediate))

    def forward(self, x):
        normed = self.input_layernorm(x)
        projected = self.q_proj(normed), self.k_proj(normed), self.v_proj(normed)
        q, k, v = (y.unflatten(-1, (3, -1)).transpose(1, 2) for y in projected)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o_proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, layers, hidden=72, intermediate=200):
        super().__init__()
        self.embed_tokens = nn.Embedding(101, hidden)
        self.layers = nn.Sequential(*(Layer(hidden, intermediate) for _ in range(layers)))
        self.norm = nn.RMSNorm(hidden, eps=1e-6)
        self.lm_head = nn.Linear(hidden, 101, bias=False)

    def forward(self, ids):
        return Output(self.lm_head(self.norm(self.layers(self.embed_tokens(ids)))))


def relative_error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_quantizes_every_linear_but_the_head_at_ragged_widths(name, device):
    scheme = SCHEMES[name]
    if name == "nvfp4_w4a16":  # two of transformers' layers are one block, and each must keep its own global scales
        layers = 2
        model = tiny_model(hidden_size=72, intermediate_size=200).to(device)
    else:
        layers = 1
        model = randomize(Decoder(layers)).to(device)
    result, report = compile_and_report(model, IDS.to(device), quant=name)
    linears = {f"tensorcast.{scheme.weights.qdtype}_linear": 7 * layers, "aten.linear": 1}
    assert_op_counts(report, linears, after="quantize")
    skipped = [(skip.module, skip.weight_bytes) for skip in report.skipped if skip.stage == "quantize"]
    assert skipped == [("lm_head", 101 * 72 * 4)]

    def rounding(weight):
        return quantize_weight(weight, scheme).dequantize(scheme.weights, weight.shape[1])

    rounded = copy.deepcopy(model)
    round_together(rounded, scheme.weights.qdtype == "nvfp4", rounding)
    expected = rounded(IDS.to(device)).logits
    if not scheme.activations.qdtype:
        torch.testing.assert_close(result.logits, expected, **CLOSE)
        return
    assert_op_counts(report, {quantizer_for(scheme.inputs, False): 4}, after="quantize")
    assert_op_counts(report, {"tensorcast.norm_quantize": 2, "tensorcast.gated_quantize": 1})
    limit = {"int8": 0.02, "fp8": 0.06}.get(scheme.activations.qdtype, 0.25)
    assert 0 < relative_error(result.logits, expected) < limit


@pytest.mark.parametrize("tokens", [0, 1, 7, 90])
def test_fp8_rounds_each_token_and_each_row_of_the_weight(tokens, device):
    layer = randomize(nn.Linear(48, 32)).to(device)
    x = torch.randn(tokens, 48, device=device)
    result, report = compile_and_report(layer, x, quant="fp8")
    torch.testing.assert_close(result, through_fp8(x) @ through_fp8(layer.weight).T + layer.bias)
    assert_op_counts(report, {"tensorcast.fp8_linear": 1, "tensorcast.dynamic_quantize_fp8": 1}, after="quantize")


@pytest.mark.parametrize("name", ["w8a8", "w4a16", "nvfp4"])
def test_fp16_sums_do_not_overflow_and_siblings_keep_their_own_scales(name, device):
    first, second = (nn.Linear(1024, 1, bias=False).to(device, torch.float16) for _ in range(2))
    first.weight.fill_(0.5)
    second.weight.fill_(0.125)
    results, report = compile_and_report(lambda x: (first(x), second(x)), torch.ones_like(first.weight), quant=name)
    assert [result.item() for result in results] == pytest.approx([512, 128], rel=0.07 if name == "w4a16" else 0.01)
    assert report.count("tensorcast.fused_linear") == 1


def test_globs_choose_schemes_layer_by_layer():
    modules = {"lm_head": "fp8", "*.o_proj": tc.QuantConfig("w4a16", group_size=16)}
    config = tc.QuantConfig("fp8_w8a16", modules=modules, exclude=["layers.1.mlp"])
    _, report = compile_and_report(randomize(Decoder(layers=3)), IDS, quant=config)
    assert report.applied["quantize"] == {"fp8_w8a16": 15, "w4a16": 3, "fp8": 1}
    assert {skip.module.rpartition(".")[0] for skip in report.skipped} == {"layers.1.mlp"}


class Broken(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_a_prepared_models_globs_hold_after_graph_breaks():
    model = randomize(nn.Sequential(Broken(8, 8), Broken(8, 8)))
    x = torch.randn(3, 8)
    expected = model[1](round_weights(copy.deepcopy(model[0]))(x))
    torch.testing.assert_close(tc.prepare(model, quant=tc.QuantConfig("fp8_w8a16", exclude="1"))(x), expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scheme": "mxfp4", "group_size": 64}, "applies to w8a16"),
        ({"scheme": "fp8", "symmetric": False}, "applies to w8a16"),
        ({"scheme": "w4a16", "static": True}, "applies to w8a8"),
        ({"scheme": "w4a16", "group_size": 0}, "at least 2"),
        ({"head": "best"}, "row, block, residual, refined"),
        ({"kv_cache": "int4"}, "fp8, int8"),
    ],
)
def test_a_setting_that_cannot_apply_is_rejected(fields, message):
    with pytest.raises(tc.TensorcastError, match=message):
        tc.QuantConfig(**fields)


def test_a_weight_of_another_op_is_named_as_left_alone():
    _, report = compile_and_report(nn.Conv1d(4, 4, 3), torch.randn(1, 4, 8), quant="fp8")
    assert [(skip.op, skip.weight_bytes) for skip in report.skipped] == [("aten.conv1d", 192)]


def test_an_unversioned_input_used_as_a_weight_is_quantized_at_every_call():
    with torch.inference_mode():
        product = torch.compile(lambda x, w: F.linear(x, w), backend=tc.get_backend(quant="fp8"))
        weight = torch.ones(1, 4)
        assert [product(torch.ones(1, 4), weight.mul_(2)).item() for _ in range(2)] == pytest.approx([8, 16])


def test_a_refined_head_is_exact_on_its_top_logits_and_a_residual_one_is_near(device):
    model = randomize(nn.Sequential(nn.Embedding(3000, 64), nn.RMSNorm(64), nn.Linear(64, 3000, bias=False))).to(device)
    ids = IDS.to(device)
    exact = model(ids)
    refined, report = compile_and_report(model, ids, quant=tc.QuantConfig(head="refined"))
    residual, other = compile_and_report(model, ids, quant=tc.QuantConfig(head="residual"))
    torch.testing.assert_close(refined.topk(20), exact.topk(20), **CLOSE)
    assert 0.01 < relative_error(refined, exact) < 0.03
    assert relative_error(residual, exact) < 0.005
    assert (report.count("tensorcast.refine_logits"), other.count("tensorcast.int4_linear", after="quantize")) == (1, 1)


def test_static_activations_are_calibrated_on_the_examples():
    layer = randomize(nn.Linear(16, 4))
    x = torch.randn(5, 16)
    config = tc.QuantConfig("fp8", static=True)
    scale = x.abs().max() / 448
    with pytest.raises(tc.TensorcastError, match="example_inputs"):
        tc.prepare(layer, quant=config)
    expected = F.linear(
        (2 * x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale, through_fp8(layer.weight), layer.bias
    )
    torch.testing.assert_close(tc.prepare(layer, quant=config, example_inputs=[x])(2 * x), expected)


@pytest.mark.parametrize(("family", "qdtype", "limit"), [("qwen3", "fp8", 0.05), ("gpt2", "int8", 0.01)])
def test_a_prepared_models_cache_is_held_in_eight_bits(family, qdtype, limit, device):
    model = tiny_model(family, num_hidden_layers=1).to(device)
    ids, mask = padded_batch(device)
    settings = {"tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = greedy(model, ids, mask, **settings).logits[0]
    found = greedy(tc.prepare(model, quant=tc.QuantConfig(kv_cache=qdtype)), ids, mask, **settings)
    assert 1e-4 < relative_error(found.logits[0], expected) < limit
    keys = found[cache_keyword(model)].layers[0].keys
    assert [x.itemsize for x in OwnedCache.of(keys.placeholder).buffers] == [1, 4]
    counts = {"tensorcast.qk_rope_cache": 1} if family == "qwen3" else {"tensorcast.kv_cache_write": 1}
    assert_op_counts(tc.reports(model)[-1], counts | {"aten.index_copy_": 0})


def test_a_quantized_cache_takes_a_prompt_without_padding():
    model = tiny_model("qwen3", num_hidden_layers=1)
    ids = torch.randint(2, 101, (1, 5))
    settings = {"tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = torch.stack(greedy(model, ids, **settings).logits)
    found = torch.stack(greedy(tc.prepare(model, quant=tc.QuantConfig(kv_cache="int8")), ids, **settings).logits)
    assert (found - expected).norm() < 0.03 * expected.norm()
    assert [report.applied["quantize_cache"]["int8"] for report in tc.reports(model)] == [1, 1]


def test_a_named_cache_that_cannot_be_quantized_is_rejected():
    model = tc.prepare(tiny_model(num_hidden_layers=1), quant=tc.QuantConfig(kv_cache="int8"))
    with pytest.raises(tc.TensorcastError, match="kv_cache cannot be applied"):
        greedy(model, torch.tensor([[3, 4]]), tokens=1, cache_implementation="offloaded")


def test_plain_compile_rejects_a_quantized_cache_and_an_estimate_counts_it():
    config = tc.QuantConfig(kv_cache="fp8")
    with pytest.raises(tc.TensorcastError, match="prepare"):
        tc.get_backend(quant=config)
    found = tc.estimate_step(tiny_config(), context=9, hardware="h100", quant=config)
    assert found.complete and found.memory.kv_cache == 10 * 2 * 2 * 2 * (16 + 4)


def test_a_glob_that_could_change_nothing_is_rejected():
    with pytest.raises(tc.TensorcastError, match="matches no linear or experts"):
        tc.prepare(tiny_model(), quant=tc.QuantConfig("w4a16", modules={"model.embed_tokens": "fp8"}))
    with pytest.raises(tc.TensorcastError, match="may set only a scheme"):
        tc.QuantConfig(modules={"model.*": tc.QuantConfig("w4a16", exclude=["*.mlp"])})
