"""Every tensor, field and file of a checkpoint is used, known to be harmless, or an error."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.checkpoints.input_scales import scaled_modules
from tensorcast.checkpoints.zero_points import gptq_zero_points
from tests.checkpoints.editing import (
    IDS,
    assert_same_logits,
    compressed,
    dequantized,
    eager_logits,
    put_fields,
    put_tensors,
    saved_model,
    store_as_fp8,
    stored_tensors,
)
from tests.helpers import CLOSE, tiny_model

UP = "model.layers.0.mlp.up_proj"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    "name",
    [
        f"{UP}.bias",
        f"{UP}.lora_A.weight",
        f"{UP}.weight_scale",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.1.input_layernorm.weight",
        "model.layers.0.mlp.vision_gate.weight",
        "score.weight",
    ],
)
def test_a_tensor_without_a_place_raises_with_its_name(name, tmp_path):
    saved_model(tmp_path, "qwen2")
    put_tensors(tmp_path, {name: torch.ones(96)})
    with pytest.raises(tc.TensorcastError, match=f"{name} in .* has no place"):
        dequantized(tmp_path)


def test_tensors_that_change_no_logit_are_passed_over(tmp_path):
    model = saved_model(tmp_path, "qwen2")
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.k_scale", "mtp.fc.weight"]
    names += ["model.layers.1.input_layernorm.weight", "vision_tower.norm.weight", "v_head.summary.weight"]
    put_tensors(tmp_path, {name: torch.rand(8) for name in names} | {f"{UP}.bias": torch.zeros(96)})
    put_fields(tmp_path, num_nextn_predict_layers=1)
    assert_same_logits(dequantized(tmp_path), model)


def test_a_missing_router_bias_raises(tmp_path):
    saved_model(tmp_path, "deepseek_v3")
    put_tensors(tmp_path, {"model.layers.0.mlp.gate.e_score_correction_bias": None})
    with pytest.raises(tc.TensorcastError, match=r"lacks the tensor .*e_score_correction_bias"):
        dequantized(tmp_path)


def test_a_renamed_tensor_of_a_known_module_is_read(tmp_path):
    sizes = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "v_head_dim": 16}
    model = saved_model(tmp_path, "mimo_v2_flash", num_hidden_layers=2, **sizes)
    assert stored_tensors(tmp_path / "model.safetensors").keys() - model.state_dict().keys()
    torch.testing.assert_close(dequantized(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*loads it whole first")
def test_a_checkpoint_that_transformers_merges_is_accounted_for_too(tmp_path, monkeypatch):
    model = saved_model(tmp_path, "qwen2")
    monkeypatch.setattr("tensorcast.checkpoints.load.rename_tensors", lambda *_: False)
    assert_same_logits(dequantized(tmp_path), model)
    put_tensors(tmp_path, {f"{UP}.bias": torch.ones(96)})
    with pytest.raises(tc.TensorcastError, match=r"up_proj\.bias in .* has no place"):
        dequantized(tmp_path)


def test_the_index_decides_between_two_shards_and_may_be_large(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    listed = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    for shard in set(listed.values()) - {listed[f"{UP}.weight"]}:
        put_tensors(tmp_path, {f"{UP}.weight": torch.zeros(96, 64)}, shard)
    put_fields(tmp_path, INDEX, metadata={"padding": "x" * 2**25})
    assert_same_logits(dequantized(tmp_path), model)
    (tmp_path / INDEX).unlink()
    with pytest.raises(tc.TensorcastError, match=r"up_proj\.weight is stored twice"):
        dequantized(tmp_path)


def test_a_stale_file_beside_shards_raises_and_an_equal_one_does_not(tmp_path):
    model = saved_model(tmp_path / "single")
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    shutil.copy(tmp_path / "single" / "model.safetensors", tmp_path)
    assert_same_logits(dequantized(tmp_path), model)
    put_tensors(tmp_path, {"model.norm.weight": torch.ones(64)})
    with pytest.raises(tc.TensorcastError, match="stored twice"):
        dequantized(tmp_path)


def test_a_stray_file_raises_if_it_adds_to_the_model(tmp_path):
    model = saved_model(tmp_path, "qwen2")
    safetensors.torch.save_file({"layers.0.attention.wq.weight": torch.ones(2)}, tmp_path / "consolidated.safetensors")
    assert_same_logits(dequantized(tmp_path), model)
    safetensors.torch.save_file({f"{UP}.bias": torch.ones(96)}, tmp_path / "biases.safetensors")
    with pytest.raises(tc.TensorcastError, match=r"biases\.safetensors holds"):
        dequantized(tmp_path)


def test_a_quantized_copy_may_lie_beside_the_model(tmp_path):
    model = saved_model(tmp_path)
    copy = stored_tensors(tmp_path / "model.safetensors") | {f"{UP}.qweight": torch.ones(8, 96, dtype=torch.int32)}
    safetensors.torch.save_file(copy, tmp_path / "gptq_model-4bit-128g.safetensors")
    with pytest.warns(match=r"128g\.safetensors is not read"):
        assert_same_logits(dequantized(tmp_path), model)


def test_the_extra_file_of_a_model_that_was_written_over_is_not_read(tmp_path):
    model = saved_model(tmp_path)
    safetensors.torch.save_file({"lm_head.weight": torch.ones(101, 64)}, tmp_path / "tensorcast.extra")
    assert_same_logits(dequantized(tmp_path), model)


@pytest.mark.parametrize(
    "fields",
    [
        {"act_bits": 16, "act_group_size": 128, "act_sym": True, "act_dynamic": True, "act_data_type": "int"},
        {"packed_modules_mapping": {"gate_up_proj": ["gate_proj", "up_proj"]}},
        {"dynamic": {"+:.*up_proj": {"bits": 8, "hessian": {"chunk_size": 64}, "act_bits": 16, "act_sym": True}}},
    ],
)
def test_fields_that_quantizers_record_are_accepted(fields, tmp_path):
    model = saved_model(tmp_path)
    put_fields(tmp_path, quantization_config={"quant_method": "gptq", "bits": 4} | fields)
    with pytest.warns(match="every stored linear is unquantized"):
        assert_same_logits(dequantized(tmp_path), model)


def test_the_config_may_name_its_weights(tmp_path):
    model = saved_model(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    saved_model(tmp_path)
    put_fields(tmp_path, transformers_weights="tuned.safetensors")
    with pytest.warns(match=r"model\.safetensors is not read"):
        assert_same_logits(dequantized(tmp_path), model)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "sets rotation"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "sets is_marlin_format"),
        ({"quant_method": "gptq", "bits": 4, "Sym": False}, "sets Sym"),
        ({"quant_method": "gptq", "bits": 4, "act_sym": True, "act_bits": 8}, "sets act_bits"),
        ({"quant_method": "fp8", "activation_scheme": "smooth"}, "activation_scheme 'smooth'"),
        (compressed(weights={"sub_block_structure": [1, 4]}), "g.weights.sub_block_structure"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(config_groups={"g": {"targets": ["Linear"], "input_activations": {"num_bits": 8}}}), "activations"),
    ],
)
def test_a_field_that_may_change_the_model_raises(declared, message, tmp_path):
    saved_model(tmp_path)
    put_fields(tmp_path, quantization_config=declared)
    with pytest.raises(tc.TensorcastError, match=message):
        dequantized(tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_embedding_table_is_read(tied, tmp_path):
    model = saved_model(tmp_path, tie_word_embeddings=tied)
    store_as_fp8(tmp_path, model, "model.embed_tokens")
    put_fields(tmp_path, quantization_config=compressed(["Embedding"]))
    assert_same_logits(tc.load(tmp_path, device="cpu"), model)


def test_uncompressed_weights_are_rounded_by_their_stored_scales(tmp_path):
    weight = saved_model(tmp_path).get_submodule(UP).weight
    scales, zeros = torch.rand(96, 2) / 50 + 0.02, torch.randint(-3, 3, (96, 2), dtype=torch.int8)
    put_tensors(tmp_path, {f"{UP}.weight_scale": scales, f"{UP}.weight_zero_point": zeros})
    weights = {"num_bits": 4, "group_size": 32, "symmetric": False}
    put_fields(tmp_path, quantization_config=compressed([UP], weights, format="dense", quantization_status="frozen"))
    scales, zeros = scales.repeat_interleave(32, 1), zeros.repeat_interleave(32, 1)
    expected = ((weight / scales + zeros).round().clamp(-8, 7) - zeros) * scales
    torch.testing.assert_close(dequantized(tmp_path).get_submodule(UP).weight, expected)


def test_a_symmetric_layer_may_store_only_zero_points_of_zero(tmp_path):
    model = saved_model(tmp_path)
    store_as_fp8(tmp_path, model, UP)
    put_fields(tmp_path, quantization_config=compressed())
    put_tensors(tmp_path, {f"{UP}.weight_zero_point": torch.zeros(96, 1)})
    assert_same_logits(dequantized(tmp_path), model)
    put_tensors(tmp_path, {f"{UP}.weight_zero_point": torch.ones(96, 1)})
    with pytest.raises(tc.TensorcastError, match="the config says symmetric"):
        dequantized(tmp_path)


def words_of(values, bits):
    """Pack each row into 32-bit words through one long Python integer."""
    rows = [sum(value << bits * place for place, value in enumerate(row)) for row in values.tolist()]
    data = b"".join(row.to_bytes(values.shape[1] * bits // 8, "little") for row in rows)
    return torch.from_numpy(np.frombuffer(data, np.int32).copy()).view(len(rows), -1)


def stored_zero_points(zeros, bits, writer):
    if writer == "gptq_v2":
        return words_of(zeros, bits)
    if writer in ("autogptq", "gptqmodel:7.7.0") or (bits, writer) == (3, "gptqmodel:7.0.0"):
        return words_of((zeros - 1) % 2**bits, bits)
    if bits == 3:  # every third bit of a word, from its bit 2, 1 and 0 in turn
        constants = [sum(1 << bit for bit in range(start, 32, 3)) for start in (2, 1, 0, 2, 1, 0)]
        return words_of(zeros, bits) - torch.tensor(constants).int()
    return words_of(zeros, bits) - words_of(torch.ones_like(zeros), bits)


WRITERS = st.sampled_from(["gptq_v2", "autogptq", "gptqmodel:2.2.0", "gptqmodel:7.0.0", "gptqmodel:7.7.0"])


def config_of(writer):
    return {"checkpoint_format": writer} if writer == "gptq_v2" else {"meta": {"quantizer": [writer]}}


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@given(writer=WRITERS, claimed=WRITERS)
def test_gptq_zero_points_are_those_that_their_writer_meant(bits, writer, claimed):
    zeros = torch.randint(2**bits, (2, 64))
    found = gptq_zero_points(stored_zero_points(zeros, bits, writer), config_of(writer), bits, 64, symmetric=False)
    assert torch.equal(found.long(), zeros)
    middle = torch.full_like(zeros, 2 ** (bits - 1))
    found = gptq_zero_points(stored_zero_points(middle, bits, writer), config_of(claimed), bits, 64, symmetric=True)
    assert torch.equal(found.long(), middle)


SMOOTHED = {
    "act.scales": ("starcoder2", "model.layers.0.mlp.c_proj", "model.layers.0.mlp.act.scales", -1),
    "pre_quant_scale": ("llama", UP, f"{UP}.pre_quant_scale", 1),
}


@pytest.mark.parametrize("kind", SMOOTHED)
@pytest.mark.slow
def test_input_scales_are_applied(kind, tmp_path):
    family, linear, tensor, power = SMOOTHED[kind]
    model = saved_model(tmp_path, family)
    store_as_fp8(tmp_path, model, linear)
    weight = model.get_submodule(linear).weight
    scales = torch.rand(weight.shape[1]) * 3 + 0.25
    weight.mul_(scales**power)
    put_tensors(tmp_path, {tensor: scales})
    put_fields(tmp_path, quantization_config=compressed())
    folded, kept = dequantized(tmp_path), tc.load(tmp_path, device="cpu")
    assert_same_logits(folded, model)
    assert not scaled_modules(folded) and scaled_modules(kept) == [tensor.rpartition(".")[0]]
    torch.testing.assert_close(kept(IDS).logits, model(IDS).logits, **CLOSE)


@pytest.mark.parametrize(
    ("declared", "quant", "expected"),
    [
        ({"kv_cache_scheme": {"num_bits": 8, "type": "int"}}, None, "int8"),
        ({"kv_cache_quant_algo": "FP8"}, None, "fp8"),
        ({"kv_cache_quant_algo": "FP8"}, "none", None),
    ],
)
def test_a_declared_cache_is_the_one_that_runs(declared, quant, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorcast.hf.compiled_forward.Prepared.find_transforms", lambda *_: {})
    saved_model(tmp_path)
    put_tensors(tmp_path, {"model.layers.0.self_attn.v_scale": torch.tensor(0.1)})
    put_fields(tmp_path, quantization_config={"quant_method": "compressed-tensors"} | declared)
    assert tc.load(tmp_path, quant=quant, device="cpu")._tensorcast.options.kv_cache == expected


def test_a_callers_own_cache_is_exact_under_a_declared_scheme_and_an_error_under_a_requested_one(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorcast.hf.compiled_forward.Prepared.find_transforms", lambda *_: {})
    original = saved_model(tmp_path)
    put_fields(tmp_path, quantization_config={"quant_method": "compressed-tensors", "kv_cache_quant_algo": "FP8"})
    found = tc.load(tmp_path, device="cpu")(IDS, past_key_values=transformers.DynamicCache()).logits
    torch.testing.assert_close(found, original(IDS).logits, **CLOSE)
    requested = tc.load(tmp_path, device="cpu", quant=tc.QuantConfig(kv_cache="fp8"))
    with pytest.raises(tc.TensorcastError, match="kv_cache"):
        requested(IDS, past_key_values=transformers.DynamicCache())


def test_fp4_experts_of_an_fp8_checkpoint_are_read(tmp_path):
    saved_model(tmp_path, "qwen3_moe")
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    plain, packed = {}, {}
    for name, weight in stored_tensors(tmp_path / "model.safetensors").items():
        if ".experts." in name:
            codes = torch.randint(16, weight.shape)
            exponents = torch.randint(-6, -3, (len(weight), weight.shape[1] // 32))
            plain[name] = torch.cat([grid, -grid])[codes] * 2.0 ** exponents.repeat_interleave(32, 1)
            packed[name] = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.int8)
            packed[name.replace("weight", "scale")] = (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    put_tensors(tmp_path, plain)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits
    put_tensors(tmp_path, packed)
    put_fields(tmp_path, expert_dtype="fp4", quantization_config={"quant_method": "fp8"})
    torch.testing.assert_close(eager_logits(dequantized(tmp_path)), expected)
