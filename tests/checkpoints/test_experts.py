import pytest
import torch
import transformers

import tensorcast as tc
from tensorcast.checkpoints.stacks import stacks_of
from tensorcast.hf.caches import static_cache
from tensorcast.hf.configs import find_config
from tensorcast.hf.prepared import quantized_weight
from tests.checkpoints import writers
from tests.checkpoints.test_load import FOREIGN, IDS, WEIGHTS_ONLY, edit_config, edit_tensors
from tests.helpers import CLOSE, tiny_model

ONE = {"num_hidden_layers": 1}


def stack_values(model):
    pairs = {stack: quantized_weight(model, stack.name) for stack in stacks_of(model)}
    assert len(pairs) == 2 and all(model.get_parameter(stack.name).is_meta for stack in pairs)
    return {s.name: s.as_rows(record.dequantize(scheme.weights, s.shape[2])) for s, (scheme, record) in pairs.items()}


def assert_same_model(loaded, expected):
    for name, values in stack_values(loaded).items():
        torch.testing.assert_close(values.cpu(), expected.get_parameter(name), rtol=5e-7, atol=0)
    torch.testing.assert_close(loaded(IDS.to(loaded.device)).logits.cpu(), expected(IDS).logits, **CLOSE)


def ragged_fp8(linear):
    """Tiles of 64 rows, of which the gate's 96 end halfway through one."""
    rows, width = linear.weight.shape
    padded = torch.nn.Linear(128, 128)
    padded.weight.zero_()[:rows, :width] = linear.weight
    stored, values = writers.transformers_fp8(padded)
    return stored | {"weight": stored["weight"][:rows, :width]}, values[:rows, :width]


@pytest.mark.parametrize(
    ("family", "kind"),
    [("qwen3_moe", "modelopt nvfp4"), ("deepseek_v3", "transformers fp8"), ("mixtral", "gptq act-order")],
)
@pytest.mark.slow
def test_quantized_experts_load_with_the_weights_that_their_writer_gives(family, kind, tmp_path):
    writer, *declared = FOREIGN[kind]
    expected = writers.write_mixture(tmp_path, family, ragged_fp8 if "fp8" in kind else writer, *declared)
    assert_same_model(tc.load(tmp_path, quant=WEIGHTS_ONLY.get(kind)), expected)


def test_gpt_oss_blocks_load_as_transformers_unpacks_them(tmp_path):
    expected = tiny_model("gpt_oss", layer_types=["full_attention"], **ONE)
    expected.save_pretrained(tmp_path)
    experts = expected.model.layers[0].mlp.experts
    experts.limit, stored = 7.0, {}
    for name in "gate_up_proj", "down_proj":
        count, width, rows = getattr(experts, name).shape
        blocks = torch.randint(256, (count, rows, width // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        unpack = writers.library("transformers.integrations.mxfp4").convert_moe_packed_tensors
        getattr(experts, name).copy_(unpack(blocks, scales))
        key = f"model.layers.0.mlp.experts.{name}"
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        edit_tensors(tmp_path, lambda tensors, key=key: tensors.pop(key))
    edit_tensors(tmp_path, lambda tensors: tensors.update(stored))
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_same_model(tc.load(tmp_path), expected)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{key}_scales"))
    with pytest.raises(tc.TensorcastError, match=f"lacks the tensor {key}_scales"):
        tc.load(tmp_path)


@pytest.mark.parametrize(("family", "quant"), [("mixtral", "nvfp4"), ("llama4_text", "w4a16")])
@pytest.mark.slow
def test_experts_are_quantized_on_the_way_in_and_saved_as_they_are(family, quant, tmp_path):
    original = tiny_model(family, **ONE).bfloat16()
    original.save_pretrained(tmp_path / "plain")
    model = tc.load(tmp_path / "plain", quant=quant, device="cpu")
    tc.save(model, tmp_path / "saved")
    for other in tc.prepare(original, quant=quant), tc.load(tmp_path / "saved", device="cpu"):
        torch.testing.assert_close(stack_values(other), stack_values(model), rtol=0, atol=0)


def saved_again(folder, family, quant, **changes):
    tiny_model(family, **ONE, **changes).bfloat16().save_pretrained(folder / "plain")
    model = tc.load(folder / "plain", quant=quant, device="cpu")
    tc.save(model, folder / "saved")
    return model


def test_transformers_reads_saved_experts_whose_format_is_not_the_linears(tmp_path):
    writers.library("compressed_tensors")
    quant = tc.QuantConfig("fp8_w8a16", modules={"*.experts": "mxfp4_w4a16"})
    model = saved_again(tmp_path, "qwen3_moe", quant)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    for name, values in stack_values(model).items():
        torch.testing.assert_close(opened.get_parameter(name).float(), values.float())


def test_a_config_may_name_experts_as_the_checkpoint_does(tmp_path):
    model, folder = saved_again(tmp_path, "mixtral", tc.QuantConfig(modules={"*.experts": "w8a16"})), tmp_path / "saved"
    declared = find_config(folder).quantization_config
    declared["config_groups"]["group_0"]["targets"] = ["re:.*block_sparse_moe.experts"]
    edit_config(folder, quantization_config=declared, tensorcast=None)
    edit_tensors(folder, lambda t: t.update({key.replace(".mlp.", ".block_sparse_moe."): t.pop(key) for key in [*t]}))
    torch.testing.assert_close(stack_values(tc.load(folder, device="cpu")), stack_values(model), rtol=0, atol=0)


def test_a_config_may_hold_infinity_as_transformers_writes_it(tmp_path):
    transformers.Mamba2Config(time_step_limit=(0.0, torch.inf)).save_pretrained(tmp_path)
    assert find_config(tmp_path).time_step_limit[1] == torch.inf


def test_an_fp32_mixtures_cache_has_the_widths_of_its_keys_and_values():
    sizes = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "v_head_dim": 24}
    model = tiny_model("mimo_v2_flash", **sizes)
    assert {(layer.keys.shape[3], layer.values.shape[3]) for layer in static_cache(model, 1, 8).layers} == {(16, 24)}


def test_a_routers_bias_stays_fp32_and_layers_that_the_model_lacks_are_passed_over(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    edit_config(tmp_path, **ONE)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    loaded = tc.load(tmp_path, dtype="bfloat16", device="cpu")
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert loaded.model.layers[0].mlp.gate.e_score_correction_bias.dtype == torch.float32


def test_a_missing_expert_raises(tmp_path):
    tiny_model("mixtral", **ONE).save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.0.block_sparse_moe.experts.1.w2.weight"))
    with pytest.raises(tc.TensorcastError, match=r"model\.safetensors lacks the tensor .*experts\.1\.w2"):
        tc.load(tmp_path)
