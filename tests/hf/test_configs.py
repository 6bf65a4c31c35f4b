import json

import pytest

import tensorcast as tc
from tensorcast.hf.catalog import MODELS
from tensorcast.hf.configs import build_model, find_config
from tests.helpers import tiny_config

BILLIONS = {
    "Qwen3-0.6B": 0.60, "Qwen3-8B": 8.19, "Qwen3-32B": 32.76, "Qwen3-30B-A3B": 30.53, "Qwen3-235B-A22B": 235.09,
    "Qwen2.5-7B": 7.62, "meta-llama/Meta-Llama-3.1-8B-Instruct": 8.03, "llama-3.1-70b": 70.55, "Llama-3.1-405B": 405.85,
    "Mistral-7B-Instruct-v0.3": 7.25, "Mixtral-8x7B-v0.1": 46.70, "Phi-4": 14.66, "DeepSeek-V3.1": 671.03,
    "Kimi-K2": 1026.41, "GLM-4.5": 352.80, "gpt-oss-20b": 20.91, "Qwen3.5-27B": 26.90, "Qwen3.5-35B-A3B": 34.66,
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": 31.58, "gemma-4-26B-A4B": 25.23,
}  # fmt: skip


@pytest.mark.parametrize("name", BILLIONS)
def test_built_in_models_have_their_published_size(name):
    model = build_model(find_config(name), "meta")
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e9, 2) == BILLIONS[name]


def test_every_built_in_model_can_be_cut_short():
    assert all(len(build_model(find_config(name, 2), "meta").model.layers) == 2 for name in MODELS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "Config.JSON").write_text(tiny_config().to_json_string(), encoding=encoding, newline="\r\n")
    assert find_config(tmp_path).hidden_size == find_config(str(tmp_path / "Config.JSON")).hidden_size == 64


def test_an_unknown_type_is_built_from_its_named_class_without_remote_code(tmp_path):
    remote = {
        "model_type": "mine",
        "architectures": ["LlamaForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "evil.Model"},
    }
    (tmp_path / "config.json").write_text(json.dumps(tiny_config().to_dict() | remote))
    assert type(build_model(find_config(tmp_path), "meta")).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[]", "JSON object"),
        pytest.param('{"a":' * 5000 + "1" + "}" * 5000, "nested", id="very deep"),
        pytest.param('{"a":' * 40 + "1" + "}" * 40, "nested", id="deep"),
        ('{"model_type": "mine"}', "remote code"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000000}', "1 to 1024"),
        ('{"model_type": "llama"}', "lacks"),
    ],
)
def test_a_bad_config_is_an_error(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(tc.TensorcastError, match=message):
        find_config(tmp_path)


def test_key_heads_must_divide_query_heads():
    with pytest.raises(tc.TensorcastError, match="num_key_value_heads is 3"):
        find_config(tiny_config(num_key_value_heads=3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_key_value_heads": None}, "lacks num_key_value_heads"),
        ({"moe_intermediate_size": None}, "lacks moe_intermediate_size"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"num_experts_per_tok": 500}, "there are 8 experts"),
        (
            {"model_type": "qwen3_vl", "hidden_size": None, "num_hidden_layers": None, "num_attention_heads": None},
            "lacks",
        ),
    ],
)
def test_a_missing_or_impossible_size_is_an_error(changes, message, tmp_path):
    fields = tiny_config("qwen3_moe").to_dict() | changes
    (tmp_path / "config.json").write_text(
        json.dumps({key: value for key, value in fields.items() if value is not None})
    )
    with pytest.raises(tc.TensorcastError, match=message):
        find_config(tmp_path)


def test_a_model_whose_weights_are_needed_is_not_pointed_to_the_built_in_ones(monkeypatch):
    monkeypatch.setattr("tensorcast.hf.hub.find_file", lambda *_: None)
    with pytest.raises(tc.TensorcastError, match="pass a folder with its weights"):
        find_config("Qwen3-8B", built_in=False)
