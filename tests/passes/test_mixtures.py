"""Unmodified mixtures of experts, latent attention, hybrids and multimodal towers."""

import copy

import pytest
import torch
import transformers

import tensorcast as tc
from tensorcast.hf.caches import cache_keyword, static_cache
from tensorcast.hf.configs import find_config
from tensorcast.hf.prepared import quantized_weight
from tensorcast.testing import assert_matches_eager, assert_op_counts, compile_and_report
from tensorcast.weights.owned import OwnedCache
from tests.helpers import CLOSE, MIXTURES, greedy, padded_batch, randomize, slow_except, tiny_model

LOGITS = {"output_logits": True, "return_dict_in_generate": True}
TWO_LAYERS = "qwen3_moe", "gpt_oss", "qwen3_5_moe_text"  # The first has a repeated block, the others two kinds.
LEFTOVERS = {"aten.sort": 0, "aten.topk": 0, "aten.bmm": 0, "aten._grouped_mm": 0, "aten.softmax": 0}


def assert_fused(report, family, layers=2):
    full = layers // 2 if family == "qwen3_5_moe_text" else layers
    assert_op_counts(report, {"tensorcast.moe": layers, "tensorcast.attention": full}, after="recognize")
    attention = "tensorcast.latent_attention" if family == "deepseek_v3" else "tensorcast.attention"
    counts = {"tensorcast.moe": layers, "tensorcast.route": layers, attention: full}
    assert_op_counts(report, counts | {"tensorcast.norm_activation": layers - full} | LEFTOVERS)


@pytest.mark.parametrize("family", slow_except(MIXTURES, "qwen3_moe", "mixtral", "deepseek_v3", "qwen3_5_moe_text"))
def test_a_prepared_mixture_generates_eagers_logits_from_left_padded_prompts(family, device):
    hybrid = family == "qwen3_5_moe_text"
    layers = 2 if family in TWO_LAYERS else 1
    model = tiny_model(family, num_hidden_layers=layers).to(device)
    ids, mask = padded_batch(device)
    expected = greedy(model, ids, mask, tokens=2 if hybrid else 6, **LOGITS)
    found = greedy(tc.prepare(model), ids, mask, tokens=len(expected.logits), **LOGITS)
    torch.testing.assert_close(found.logits, expected.logits, **CLOSE)
    assert len(tc.reports(model)) == 2
    for report in tc.reports(model):
        assert_fused(report, family, layers)
    assert tc.reports(model)[-1].replays > 0 or device == "cpu" or hybrid


@pytest.mark.parametrize(
    ("family", "implementation", "dtype"),
    [
        ("qwen3_moe", "grouped_mm", torch.bfloat16),
        ("mixtral", "batched_mm", torch.float32),
        ("gpt_oss", "grouped_mm", torch.bfloat16),
        ("gpt_oss", "batched_mm", torch.float32),
        ("deepseek_v3", "batched_mm", torch.bfloat16),
    ],
)
@pytest.mark.slow
def test_each_implementation_of_the_experts_is_recognized_in_each_type(family, implementation, dtype):
    one = {"num_hidden_layers": 1} | ({"layer_types": ["sliding_attention"]} if family == "gpt_oss" else {})
    model, ids = tiny_model(family, experts_implementation=implementation, **one).to(dtype), torch.randint(101, (2, 9))
    found, report = compile_and_report(model, ids)
    assert_fused(report, family, 1)
    assert_op_counts(report, {"aten.linear": 0})
    assert_as_close_as_eager(found.logits, model(ids).logits, model.float()(ids).logits)


def assert_as_close_as_eager(found, eager, exact):
    """Compare the median token's error, because rounding can send one token to another expert."""
    ours, theirs = ((x.float() - exact).norm(dim=-1).median() for x in (found, eager))
    assert ours <= max(1.5 * theirs, 1e-5 * exact.norm(dim=-1).median())


def test_token_counts_share_one_graph_and_may_be_zero(device):
    block, backend = tiny_model("glm4_moe").model.layers[0].mlp.to(device), tc.get_backend()
    compiled = torch.compile(block, backend=backend, dynamic=True)
    for shape in (2, 3), (3, 40):
        x = torch.randn(*shape, 64, device=device)
        torch.testing.assert_close(compiled(x), block(x), **CLOSE)
    (report,) = backend.reports
    assert_op_counts(report, {"tensorcast.moe": 1, "tensorcast.route": 1})
    ids, none = torch.zeros(0, 2, dtype=torch.long, device=device), torch.zeros(0, 64, device=device)
    result, report = compile_and_report(block.experts, none, ids, none[:, :2])
    assert (result.shape, report.count("tensorcast.moe")) == ((0, 64), 1)


@pytest.mark.parametrize("tokens", [1, 300])
def test_all_tokens_may_go_to_one_expert_and_none_to_the_others(tokens, device):
    experts = tiny_model("gpt_oss").model.layers[0].mlp.experts.to(device)
    x, weights = torch.randn(tokens, 64, device=device), torch.rand(tokens, 2, device=device)
    report = assert_matches_eager(experts, x, torch.full((tokens, 2), 5, device=device), weights, **CLOSE)
    assert_op_counts(report, {"tensorcast.moe": 1})


def with_quantized_weights(model, prepared):
    """Give `model` the values of the quantized weights."""
    for name, parameter in model.named_parameters():
        if pair := quantized_weight(prepared, name):
            transposed = parameter.ndim == 3 and model.config.model_type == "gpt_oss"
            values = pair[1].dequantize(pair[0].weights, parameter.shape[-1 - transposed])
            parameter.copy_(values.mT if transposed else values)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("family", "quant"), [("deepseek_v3", "nvfp4_w4a16"), ("gpt_oss", "w4a16")])
def test_experts_and_absorbed_projections_are_quantized_and_routers_are_not(family, quant, device):
    original, (ids, mask) = tiny_model(family).to(device), padded_batch(device)
    model = tc.prepare(copy.deepcopy(original), quant=quant)
    expected = greedy(with_quantized_weights(original, model), ids, mask, tokens=2, **LOGITS)
    torch.testing.assert_close(greedy(model, ids, mask, tokens=2, **LOGITS).logits, expected.logits, **CLOSE)
    report, mlp = tc.reports(model)[-1], model.model.layers[1].mlp
    assert_fused(report, family)
    assert report.applied["quantize"][f"{quant} experts"] == 4
    assert mlp.experts.down_proj.is_meta and not (mlp.router if family == "gpt_oss" else mlp.gate).weight.is_meta


@pytest.mark.slow
def test_a_glob_can_name_experts_or_one_of_their_stacks():
    """It runs in bf16, where transformers uses a grouped GEMM that checks the strides of the freed weights."""
    quant = tc.QuantConfig(modules={"*.0.mlp.experts.down_proj": "fp8", "*.experts": "w4a16"})
    model = tc.prepare(tiny_model("mixtral").bfloat16(), quant=quant)
    assert model(torch.ones(1, 3).long()).logits.isfinite().all()
    assert tc.reports(model)[0].applied["quantize"] == {"fp8 experts": 1, "w4a16 experts": 3}


@pytest.mark.parametrize("kv_cache", [None, "int8"])
@pytest.mark.slow
def test_the_cache_holds_the_latent_and_decode_never_expands_it(kv_cache, device):
    layers = 2 if kv_cache else 1  # A quantized cache changes the inputs of a repeated block.
    model = tiny_model("deepseek_v3", num_hidden_layers=layers, first_k_dense_replace=layers).to(device)
    ids, mask = padded_batch(device)
    expected = greedy(model, ids, mask, tokens=2, **LOGITS).logits
    found = greedy(tc.prepare(model, quant=tc.QuantConfig(kv_cache=kv_cache)), ids, mask, tokens=2, **LOGITS)
    assert (found.logits[1] - expected[1]).norm() < (0.03 if kv_cache else 1e-4) * expected[1].norm()
    layer = found[cache_keyword(model)].layers[0]
    held = [OwnedCache.of(x.placeholder).buffers[0] if kv_cache else x for x in (layer.keys, layer.values)]
    assert [(x.shape[1], x.shape[3], x.itemsize) for x in held] == [(1, n, 1 if kv_cache else 4) for n in (32, 8)]
    report = tc.reports(model)[-1]
    assert_op_counts(report, {"tensorcast.latent_attention": layers, "tensorcast.qk_rope_cache": layers, "aten.cat": 1})


def test_latent_attention_is_absorbed_under_plain_compile_with_a_growing_cache(device):
    model = tiny_model("deepseek_v3", num_hidden_layers=1).to(device)
    ids = torch.randint(101, (2, 3)).to(device)
    backend = tc.get_backend()
    expected = greedy(model, ids, tokens=2, **LOGITS)
    model.forward = torch.compile(model.forward, backend=backend)
    torch.testing.assert_close(greedy(model, ids, tokens=2, **LOGITS).logits, expected.logits, **CLOSE)
    assert_fused(backend.reports[-1], "deepseek_v3", 1)


def test_a_state_space_layer_stays_right_around_its_gated_norm(device):
    sizes = {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 4, "num_hidden_layers": 1}
    model = tiny_model("mamba2", **sizes).to(device)
    report = assert_matches_eager(
        model, torch.randint(101, (2, 6), device=device), kwargs={"use_cache": False}, **CLOSE
    )
    assert_op_counts(report, {"tensorcast.norm_activation": 1, "tensorcast.gated_activation": 0})


def test_inklings_vision_tower_folds_in_its_norms_stores(device):
    config = transformers.InklingVisionConfig(text_hidden_size=48, patch_size=8, num_hidden_layers=5)
    model = randomize(transformers.InklingVisionModel(config)).to(device)
    report = assert_matches_eager(model, torch.randn(5, 2, 8, 8, 3, device=device), **CLOSE)
    assert_op_counts(report, {"tensorcast.norm_activation": 4, "aten.gelu": 0})
    assert report.applied["fuse"]["norm_fold"] == 1  # the later folds move no row, and are views


@pytest.mark.parametrize("tokens", [7, 0])
def test_inklings_audio_tower_is_one_op(tokens, device):
    config = transformers.InklingAudioConfig(n_mel_bins=80, mel_vocab_size=16, text_hidden_size=6144)
    model = randomize(transformers.InklingAudioModel(config)).to(device)
    report = assert_matches_eager(model, torch.randint(16, (tokens, 80), device=device), **CLOSE)
    assert report.ops() == ["tensorcast.embed_sum_norm"]


SCOUT = {
    "hidden_size": 5120, "intermediate_size": 8192, "num_attention_heads": 40, "num_key_value_heads": 8,
    "head_dim": 128, "num_local_experts": 4,
}  # fmt: skip
QWEN35 = {
    "hidden_size": 2048, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 256,
    "num_experts_per_tok": 8, "num_attention_heads": 16, "head_dim": 256, "layer_types": ["full_attention"],
}  # fmt: skip
REAL = {  # a layer at its real widths; the largest have fewer experts
    "qwen3_moe": ("Qwen3-30B-A3B", {}),
    "mixtral": ("Mixtral-8x7B-v0.1", {"num_local_experts": 4}),
    "deepseek_v3": ("DeepSeek-V3", {"first_k_dense_replace": 0, "n_routed_experts": 32}),
    "glm4_moe": ("GLM-4.5", {"first_k_dense_replace": 0, "n_routed_experts": 40}),
    "gpt_oss": ("gpt-oss-20b", {}),
    "llama4_text": (None, SCOUT),
    "qwen3_5_moe_text": (None, QWEN35),
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", REAL)
def test_a_layer_at_real_widths_is_as_close_to_fp32_in_bf16_as_eager(family):
    name, changes = REAL[family]
    changes = changes | {"num_hidden_layers": 1, "vocab_size": 1024}
    config = find_config(name, 1) if name else transformers.AutoConfig.for_model(family, **changes)
    for key, value in changes.items():
        setattr(config, key, value)
    vars(config).pop("quantization_config", None)
    with torch.device("cuda"):
        model = randomize(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    steps, backend = [torch.randint(1024, (2, n), device="cuda") for n in (160, *[1] * 8)], tc.get_backend()

    def logits(forward):
        cache = {cache_keyword(model): static_cache(model, 2, 256)}
        found = [forward(ids, **cache).logits for ids in steps]
        return found[0], torch.cat(found[1:], 1)

    results = logits(torch.compile(model, backend=backend, dynamic=False)), logits(model), logits(model.float())
    for found, eager, exact in zip(*results, strict=True):
        assert_as_close_as_eager(found, eager, exact)
    for report in backend.reports:
        assert_op_counts(report, {"tensorcast.moe": 1, "tensorcast.route": 1} | LEFTOVERS)
        assert not [choice for choice in report.kernels if choice.kernel == "PyTorch body"]
    assert backend.reports[-1].replays > 0
    model.to("meta")
    torch.cuda.empty_cache()
