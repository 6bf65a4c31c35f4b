"""Unmodified transformers models through plain torch.compile."""

import copy

import pytest
import torch
import transformers

import tensorcast as tc
from tensorcast.hf.caches import cache_keyword, static_cache
from tensorcast.testing import assert_matches_eager, assert_op_counts
from tests.helpers import CLOSE, FAMILIES, SMOL, greedy, padded_batch, randomize, slow_except, tiny_model

NORMS_A_LAYER = {"qwen3": 4, "gemma2": 4, "gemma3_text": 6}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
OTHERS = {
    "gpt2": ({"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 101}, {"layer_norm": 5, "attention": 2}),
    "bert": (SMALL | {"vocab_size": 101}, {"layer_norm": 5, "attention": 2}),
    "t5": ({"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}, {"rms_norm": 12, "attention": 6}),
    "vit": (SMALL | {"image_size": 32, "patch_size": 8}, {"layer_norm": 5, "attention": 2}),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [3, 2]}, {"attention": 0}),
}


def assert_recognized(report, layers, norms):
    counts = {"rms_norm": norms * layers + 1, "rope": 2 * layers, "attention": layers, "gated_activation": layers}
    assert_op_counts(report, {f"tensorcast.{op}": count for op, count in counts.items()}, after="recognize")
    assert_op_counts(report, {"aten.rsqrt": 0, "aten.softmax": 0, "aten.linear": 0})
    assert report.count("tensorcast.fused_linear") == 4 * layers + 1


@pytest.mark.parametrize("family", slow_except(FAMILIES, "llama", "mistral", "gemma3_text"))
def test_decoder_matches_eager_with_and_without_left_padding(family, device):
    model, (ids, mask) = tiny_model(family).to(device), padded_batch(device)
    assert_recognized(assert_matches_eager(model, ids[:1], **CLOSE), 2, NORMS_A_LAYER.get(family, 2))
    report = assert_matches_eager(lambda: model(ids, attention_mask=mask).logits * mask[..., None], **CLOSE)
    assert_recognized(report, 2, NORMS_A_LAYER.get(family, 2))


@pytest.mark.parametrize("family", slow_except(FAMILIES, "qwen2", "qwen3", "phi3", "gemma2"))
def test_prepared_decoder_generates_eagers_logits_from_left_padded_prompts(family, device):
    model, (ids, mask) = tiny_model(family).to(device), padded_batch(device)
    settings = {"output_logits": True, "return_dict_in_generate": True}
    expected = greedy(model, ids, mask, **settings)
    torch.testing.assert_close(greedy(tc.prepare(model), ids, mask, **settings).logits, expected.logits, **CLOSE)
    assert [report.calls for report in tc.reports(model)] == [1, 5]
    assert_op_counts(tc.reports(model)[-1], {"tensorcast.qk_rope_cache": 2, "aten.index_copy_": 0})
    assert tc.reports(model)[-1].replays > 0 or device == "cpu"


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.slow
def test_compile_config_reaches_the_backend_with_transformers_own_static_cache(family, device):
    model, (ids, mask) = tiny_model(family, sliding_window=9, num_hidden_layers=1).to(device), padded_batch(device)
    expected, backend = greedy(model, ids, mask), tc.get_backend()
    config = transformers.CompileConfig(backend=backend)
    config._compile_all_devices = True
    assert torch.equal(greedy(model, ids, mask, cache_implementation="static", compile_config=config), expected)
    assert sum(report.calls for report in backend.reports) == 5


@pytest.mark.slow
def test_decoding_with_a_growing_cache_stops_compiling(device):
    model, ids, backend = tiny_model("qwen3").to(device), torch.randint(101, (2, 3), device=device), tc.get_backend()
    expected = greedy(model, ids, tokens=20)
    model.forward = torch.compile(model.forward, backend=backend)
    assert torch.equal(greedy(model, ids, tokens=20), expected)
    assert len(backend.reports) <= 3
    assert_recognized(backend.reports[-1], 2, 4)
    assert backend.reports[-1].blocks == [2]


@pytest.mark.slow
def test_dynamic_shapes_keep_every_pattern(device):
    model, backend = tiny_model("qwen3").to(device), tc.get_backend()
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for shape in (3, 5), (2, 9), (5, 70):
        ids = torch.randint(101, shape, device=device)
        torch.testing.assert_close(compiled(ids).logits, model(ids).logits, **CLOSE)
    (report,) = backend.reports
    assert_recognized(report, 2, 4)


def test_a_static_cache_is_left_as_eager_leaves_it(device):
    model = tiny_model("qwen3").to(device)
    cache = {cache_keyword(model): static_cache(model, 2, 16)}
    for tokens in 5, 1:
        report = assert_matches_eager(model, torch.randint(101, (2, tokens), device=device), kwargs=cache, **CLOSE)
        assert_op_counts(report, {"tensorcast.qk_rope_cache": 2, "tensorcast.mask_spans": 1})
    assert [int(layer.cumulative_length) for layer in cache[cache_keyword(model)].layers] == [6, 6]


def other_inputs(model, device="cpu"):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, *[getattr(model.config, "image_size", 64)] * 2, device=device)}
    ids, mask = (tensor.flip(1) for tensor in padded_batch(device))
    decoder = {"decoder_input_ids": ids[:, :4], "use_cache": False} if model.config.is_encoder_decoder else {}
    return {"input_ids": ids, "attention_mask": mask} | decoder


@pytest.mark.parametrize("family", OTHERS)
@pytest.mark.slow
def test_other_architectures_match_eager(family, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fields, counts = OTHERS[family]
    model = randomize(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **fields))).to(
        device
    )
    report = assert_matches_eager(model, kwargs=other_inputs(model, device), **CLOSE)
    assert_op_counts(report, {f"tensorcast.{op}": count for op, count in counts.items()}, after="recognize")


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "google/vit-base-patch16-224",
        "microsoft/resnet-50",
    ],
)
def test_pretrained_models_match_eager(name):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, use_safetensors=True)
    assert assert_matches_eager(model, kwargs=other_inputs(model), **CLOSE).blocks


@pytest.mark.slow
@pytest.mark.hub
def test_smollm_gives_eagers_greedy_tokens_with_everything_recognized():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(
        "The three primary colours are", return_tensors="pt"
    ).input_ids
    expected = greedy(model, ids, tokens=16)
    assert torch.equal(greedy(tc.prepare(model), ids, tokens=16), expected)
    for report in tc.reports(model):
        assert_recognized(report, 30, 2)
        assert report.blocks == [30]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_logits_are_about_as_near_fp32_as_eagers(family):
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "head_dim": 128, "vocab_size": 4001}
    half = tiny_model(family, **sizes).cuda()
    for parameter in half.parameters():
        parameter.data = parameter.data.bfloat16()
    full = copy.deepcopy(half).float()

    def logits(model, forward, batch):
        ids = torch.randint(4001, (batch, 104), generator=torch.Generator().manual_seed(0)).cuda()
        cache = {cache_keyword(model): static_cache(model, batch, 128)}
        steps = [forward(part.clone(), **cache).logits.float() for part in ids.split([100, 1, 1, 1, 1], 1)]
        return steps[0], torch.cat(steps[1:], 1)

    for batch in 1, 6:
        torch.compiler.reset()
        ours = logits(half, torch.compile(half, backend=tc.get_backend()), batch)
        for exact, eager, compiled in zip(logits(full, full, batch), logits(half, half, batch), ours, strict=True):
            assert (compiled - exact).norm() <= 1.5 * (eager - exact).norm()


def test_a_linear_on_flattened_heads_takes_its_residual(device):
    """GPT-2 flattens the heads and the batch in two reshapes, which become one."""
    config = transformers.GPT2Config(**OTHERS["gpt2"][0])
    model = randomize(transformers.GPT2Model(config)).to(device)
    ids = torch.randint(101, (2, 5), device=device)
    report = assert_matches_eager(lambda: model(ids, use_cache=False).last_hidden_state, **CLOSE)
    assert report.applied["fuse"]["linear_residual"] == 4
