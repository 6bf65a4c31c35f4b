import json

import pytest
import safetensors.torch
import torch
import transformers

import tensorcast as tc
from tensorcast.checkpoints.matrices import linears_of
from tensorcast.hf.prepared import quantized_weight
from tensorcast.testing import assert_op_counts
from tests.checkpoints import writers
from tests.helpers import CLOSE, greedy, run_python, tiny_model

IDS = torch.tensor([[5, 9, 2, 77, 30]])
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "data_type": "int"}
FP8 = {"quant_method": "fp8", "weight_block_size": [64, 64], "activation_scheme": "dynamic"}
MXFP4 = {"targets": ["re:.*_proj"], "weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}}
FOREIGN = {
    "gptq": (writers.gptq(4), GPTQ),
    "gptq act-order": (writers.gptq(4, True), GPTQ | {"desc_act": True}, "quantize_config.json"),
    "gptq 3 bits": (writers.gptq(3), GPTQ | {"bits": 3}),
    "gptq 8 bits": (writers.gptq(8), GPTQ | {"bits": 8}),
    "awq": (writers.awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "auto-round": (writers.gptq(4), AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}),
    "auto-round v2": (writers.gptq(4, packer="qlinear_torch"), AUTO_ROUND | {"packing_format": "auto_round"}),
    "auto-round awq": (writers.awq, AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
    "modelopt nvfp4": (writers.modelopt_nvfp4, {"quantization": {"quant_algo": "NVFP4"}}, "hf_quant_config.json"),
    "modelopt fp8": (writers.modelopt_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "torchao mxfp4": (writers.torchao_mxfp4, {"quant_method": "compressed-tensors", "config_groups": {"g": MXFP4}}),
    "transformers fp8": (writers.transformers_fp8, FP8),
}
WEIGHTS_ONLY = {"modelopt nvfp4": "nvfp4_w4a16", "modelopt fp8": "fp8_w8a16", "transformers fp8": "fp8_w8a16"}


def assert_same_weights(loaded, expected, **tolerances):
    for name, (_, width) in linears_of(loaded):
        if name != "lm_head":
            scheme, record = quantized_weight(loaded, name)
            assert loaded.get_submodule(name).weight.is_meta
            found = record.dequantize(scheme.weights, width).cpu()
            torch.testing.assert_close(
                found, expected.get_submodule(name).weight.float(), **{"rtol": 5e-7, "atol": 0} | tolerances
            )


@pytest.mark.parametrize("family", FOREIGN)
def test_a_checkpoint_loads_with_the_weights_that_its_writer_gives(family, tmp_path):
    expected = writers.write_checkpoint(tmp_path, *FOREIGN[family])
    model = tc.load(tmp_path, quant=WEIGHTS_ONLY.get(family))
    assert_same_weights(model, expected)
    torch.testing.assert_close(model(IDS.to(model.device)).logits.cpu(), expected(IDS).logits, **CLOSE)


INT, GROUPS = {"type": "int", "num_bits": 4}, {"strategy": "group", "group_size": 32}
COMPRESSED = {
    "packed with zero points": (INT | GROUPS | {"symmetric": False}, None),
    "int8 static": ({"strategy": "channel"}, {"strategy": "tensor", "symmetric": False}),
    "float static": ({"type": "float", "strategy": "tensor"}, {"type": "float", "strategy": "tensor"}),
    "w4a8": "w4a8",
    "fp8_block": "fp8_block",
    "nvfp4": "nvfp4",
}


@pytest.mark.parametrize("kind", COMPRESSED)
@pytest.mark.slow
def test_compressed_tensors_loads_with_its_own_weights_and_activations(kind, tmp_path):
    references = pytest.importorskip("tests.references")
    fields = COMPRESSED[kind]
    expected = writers.write_compressed(tmp_path, *(references.arguments(fields, 32) if fields == kind else fields))
    model = tc.load(tmp_path, device="cpu")
    # That library unpacks FP4 into bf16.
    assert_same_weights(model, expected, **{"rtol": 2**-7} if kind == "nvfp4" else {})
    if kind != "nvfp4":
        torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, **CLOSE)
    if "static" in kind:
        assert_op_counts(tc.reports(model)[0], {"tensorcast.static_quantize": 7}, after="quantize")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_sixteen_bit_shards_are_quantized_as_prepare_would(family, tmp_path):
    model = tiny_model(family)
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    loaded = tc.load(tmp_path, quant="w4a8", device="cpu")
    assert torch.equal(greedy(loaded, IDS), greedy(tc.prepare(model, quant="w4a8"), IDS))
    assert tc.reports(loaded)[0].applied["quantize"] == {"w4a8": 14 if family == "qwen3" else 8}


def test_equal_static_scales_are_applied_once_and_none_dequantizes(tmp_path):
    expected = writers.write_checkpoint(tmp_path, *FOREIGN["modelopt fp8"])
    model, plain = (tc.load(tmp_path, quant=quant, device="cpu") for quant in (None, "none"))
    model(IDS)
    assert_op_counts(tc.reports(model)[0], {"tensorcast.static_quantize": 4}, after="quantize")
    torch.testing.assert_close(plain.state_dict(), expected.state_dict())
    with pytest.raises(tc.TensorcastError, match="never quantized again"):
        tc.load(tmp_path, quant="w4a16")


def edit_tensors(folder, change):
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


CODES = "model.layers.0.self_attn.q_proj.weight"
SCALE = f"{CODES}_scale_inv"
DAMAGE = {
    "model.safetensors is truncated": lambda f: (p := f / "model.safetensors").write_bytes(p.read_bytes()[:-9]),
    "model.safetensors lacks the tensor model.norm.weight": lambda f: edit_tensors(
        f, lambda t: t.pop("model.norm.weight")
    ),
    f"model.safetensors lacks the tensor {SCALE}": lambda f: edit_tensors(f, lambda t: t.pop(SCALE)),
    "model.safetensors has shape": lambda f: edit_tensors(f, lambda t: t.update({SCALE: torch.ones(3, 3)})),
    "model.safetensors holds NaN": lambda f: edit_tensors(f, lambda t: t[SCALE].fill_(torch.nan)),
    "model.safetensors is torch.int32": lambda f: edit_tensors(f, lambda t: t.update({SCALE: t[SCALE].int()})),
    "q_proj.weight in .* holds NaN": lambda f: edit_tensors(f, lambda t: t[CODES].view(torch.uint8)[9, 9].fill_(255)),
    "q_proj.weight in .* has scales": lambda f: edit_tensors(f, lambda t: t.update({CODES: t[CODES].bfloat16()})),
    "is malformed .*too many": lambda f: edit_config(f, quantization_config=FP8 | {"weight_block_size": [64] * 3}),
    "config.json: unknown quantization method 'hqq'": lambda f: edit_config(
        f, quantization_config={"quant_method": "hqq"}
    ),
    "config.json: its quantization_config is malformed": lambda f: edit_config(
        f, quantization_config={"quant_method": "gptq"}
    ),
    "config.json declares none": lambda f: edit_config(f, quantization_config=None),
    "config.json has format version 2": lambda f: edit_config(f, tensorcast={"version": 2}),
    "config.json: its tensorcast section is malformed": lambda f: edit_config(f, tensorcast={"version": 1, "head": 3}),
    "pickled weights are never read": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_raises_with_its_file_and_the_cause(message, tmp_path):
    writers.write_checkpoint(tmp_path, *FOREIGN["transformers fp8"])
    DAMAGE[message](tmp_path)
    with pytest.raises(tc.TensorcastError, match=message):
        tc.load(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(tc.TensorcastError, match="in its own folder"):
        tc.load(tmp_path)


@pytest.mark.slow
def test_an_estimate_uses_the_declared_quantization(tmp_path):
    tiny_model(**writers.WIDE).config.save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*.mlp*"]}}'
    )
    declared, plain = (tc.estimate_step(tmp_path, hardware="h100", quant=quant) for quant in (None, "none"))
    attention = 128 * 128 * 3
    assert plain.memory.weights - declared.memory.weights == attention * (2 - 4.5 / 8) - 4 * 384 - 2 * 4
    assert "nvfp4" in declared.notes[-1]


@pytest.mark.skipif(not writers.Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak of resident memory")
@pytest.mark.slow
def test_loading_peaks_below_the_packed_model_and_three_of_its_largest_tensor(tmp_path):
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "head_dim": 128,
        "num_hidden_layers": 4,
        "dtype": torch.bfloat16,
    }
    with torch.device("meta"):
        model = tiny_model(**sizes)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.view(-1)[:] = torch.randn(64).repeat(parameter.numel() // 64)
    model.save_pretrained(tmp_path / "large")
    tiny_model().save_pretrained(tmp_path / "small")
    growth = int(run_python("-m", "tests.scripts.peak", str(tmp_path / "small"), str(tmp_path / "large")).stdout)
    packed = sum(p.nbytes * (4.125 / 16 if "proj.weight" in name else 1) for name, p in model.named_parameters())
    assert packed / 2 < growth < packed + 3 * 2048 * 8192 * 2


def test_buffers_are_those_of_from_pretrained(tmp_path):
    tiny_model("gemma3_text").save_pretrained(tmp_path)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    loaded = tc.load(tmp_path, dtype="bfloat16", device="cpu")
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_tensors_give_the_type_that_a_config_leaves_out_and_float16_must_hold_them(tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path)
    for named, expected in (None, torch.float32), ("float8_e4m3fn", torch.float32), ("bfloat16", torch.bfloat16):
        edit_config(tmp_path, dtype=named)
        assert tc.load(tmp_path).dtype == expected
    edit_tensors(tmp_path, lambda t: t["model.norm.weight"][3].fill_(-1e6))
    with pytest.raises(tc.TensorcastError, match=r"model\.norm\.weight in .* beyond float16"):
        tc.load(tmp_path, dtype="float16")


def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(tmp_path):
    model = tiny_model("qwen3", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    for factor in 1, 2:
        head = model.lm_head.weight * factor
        edit_tensors(tmp_path, lambda t, head=head: t.update({"lm_head.weight": head}))
        loaded = tc.load(tmp_path, device="cpu")
        assert torch.equal(loaded.lm_head.weight, head)
        assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (factor == 1)
    codes = torch.randn(101, 64).to(torch.float8_e4m3fn)
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": codes, "lm_head.weight_scale_inv": torch.ones(1)}))
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    assert torch.equal(quantized_weight(tc.load(tmp_path, device="cpu"), "lm_head")[1].qweight.float(), codes.float())


def test_declared_quantization_without_codes_gets_a_warning(tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=FP8)
    with pytest.warns(match="every stored linear is unquantized"):
        tc.load(tmp_path)


def test_our_section_is_passed_over_where_another_tool_has_quantized_again(tmp_path):
    pytest.importorskip("compressed_tensors")
    expected = writers.write_compressed(tmp_path, INT | GROUPS)
    (group,) = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"]
    edit_config(tmp_path, tensorcast={"version": 1, "schemes": {group: ["int4 1x128", "", None, False, ""]}})
    assert_same_weights(tc.load(tmp_path), expected)
