"""A draft head accounts for each of its stored tensors, and what cannot draft for a model is a clear error."""

import pytest
import torch
from torch import nn

import tensorcast as tc
from tensorcast.checkpoints.draft_heads import load_dflash, load_mtp
from tensorcast.config.options import Options
from tensorcast.engine.kept import kept_state
from tests.checkpoints.writers import transformers_fp8
from tests.engine.draft_heads import (
    LAYERS,
    dflash_draft,
    edit_checkpoint,
    mtp_reference,
    recorded_drafts,
    save_as_z_lab,
    save_with_mtp,
)
from tests.helpers import random_prompts, tiny_model

MTP = f"model.layers.{LAYERS}"


def adding(name, *shape):
    return lambda stored: stored.update({name: torch.ones(shape)})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (adding(f"{MTP}.gate.weight", 4), rf"{MTP}.gate.weight in .* has no place"),
        (adding(f"{MTP}.eh_proj.weight", 64, 64), rf"{MTP}.eh_proj.weight in .* has shape \[64, 64\]"),
        (lambda stored: stored.pop(f"{MTP}.hnorm.weight"), "lacks the tensor hnorm.weight"),
        (lambda stored: stored.pop(f"{MTP}.eh_proj.weight"), "has no multi-token prediction layer"),
    ],
)
def test_a_damaged_mtp_layer_is_an_error_only_for_speculation(tmp_path, edit, message):
    edit_checkpoint(save_with_mtp(tmp_path), edit)
    model = tc.load(tmp_path, device="cpu")
    with pytest.raises(tc.TensorcastError, match=message):
        tc.Engine(model, speculative="mtp")


def test_of_several_mtp_layers_the_first_is_read(tmp_path):
    def add_second(stored):
        own = {name: x for name, x in stored.items() if name.startswith(MTP)}
        stored |= {name.replace(MTP, f"model.layers.{LAYERS + 1}"): 2 * x for name, x in own.items()}
        first.append(own[f"{MTP}.eh_proj.weight"])

    first = []
    edit_checkpoint(save_with_mtp(tmp_path), add_second, num_nextn_predict_layers=2)
    model = tiny_model("glm4_moe").from_pretrained(tmp_path)
    assert torch.equal(load_mtp(model, Options()).eh_proj.weight, first[0])


@pytest.mark.slow
def test_an_fp8_mtp_layer_keeps_its_codes(tmp_path):
    def quantize(stored, keeps_codes):
        for name in [name for name in stored if "_proj." in name and "eh_proj" not in name and "weight" in name]:
            linear = nn.Linear(1, 1)
            linear.weight.data = stored[name]
            codes, stored[name] = transformers_fp8(linear)
            stored |= {name.removesuffix("weight") + key: x.clone() for key, x in codes.items() if keeps_codes}

    sizes = {"intermediate_size": 64, "moe_intermediate_size": 64, "num_key_value_heads": 4}
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 64]}
    for name, fields in ("rounded", {}), ("fp8", {"quantization_config": declared}):
        torch.manual_seed(0)
        folder = save_with_mtp(tmp_path / name, **sizes)
        edit_checkpoint(folder, lambda stored, fields=fields: quantize(stored, bool(fields)), **fields)
    _, drafts_after = mtp_reference(tmp_path / "rounded")
    model = tc.load(tmp_path / "fp8", device="cpu")
    with recorded_drafts() as recorded:
        tc.generate(model, random_prompts(9, 4), 16, speculative=tc.Speculative("mtp", 1, adaptive=False))
    agree = [drafts == drafts_after(text, 1) for text, drafts in recorded]
    assert sum(agree) > 0.6 * len(agree)  # the activations are rounded too
    report = kept_state(model._tensorcast).runner.drafter.layer.step.report
    assert sum(report.applied["quantize"].values()) >= 7


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"hidden_size": 128}, None, "drafts for a model of width 128, and this one has 64"),
        ({"dflash_config": {"mask_token_id": 101, "target_layer_ids": [0, 1]}}, None, "mask_token_id"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 3]}}, None, "some of the model's 3 layers"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0]}}, None, "fc.weight in .* has shape"),
        ({"dflash_config": None}, None, "it is no DFlash draft"),
        ({"block_size": 1}, None, "block_size"),
        ({"layer_types": ["sliding_attention"] * 2}, None, "sliding_window"),
        ({"layer_types": 5}, None, "no valid qwen3 config"),
        ({"speculators_config": {}}, None, "speculators format"),
        ({}, adding("layers.0.attention_conv.base_kernel", 2), "attention_conv.base_kernel in .* has no place"),
        ({}, lambda stored: stored.pop("hidden_norm.weight"), "lacks the tensor hidden_norm.weight"),
    ],
)
def test_a_dflash_draft_that_does_not_fit_is_an_error(tmp_path, fields, tensors, message):
    edit_checkpoint(save_as_z_lab(dflash_draft(), tmp_path), tensors, **fields)
    with pytest.raises(tc.TensorcastError, match=message):
        tc.Engine(tiny_model(num_hidden_layers=3), speculative=tc.Speculative("dflash", model=tmp_path))


def test_later_z_lab_configs_are_read(tmp_path):
    nested = {"mask_token_id": 7, "block_size": 4, "num_target_layers": 12}
    sliding = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
    folder = save_as_z_lab(dflash_draft(), tmp_path, dflash_config=nested, **sliding)
    config = load_dflash(folder, tiny_model(num_hidden_layers=12), Options()).config
    assert (config.target_layer_ids, config.block_size, config.sliding_window) == ([1, 9], 4, 5)
    assert config.causal_layer_types == ["sliding_attention"]


def test_a_drafter_of_the_wrong_kind_is_an_error(tmp_path):
    dflash = save_as_z_lab(dflash_draft(), tmp_path)
    refusals = [
        ("mtp", "was not loaded from one"),
        ("dflash", "needs a draft model"),
        (tc.Speculative("dflash", model=tiny_model()), "no DFlash draft"),
        (tc.Speculative("dflash", model=3), "a Hub id, a folder or a module"),
        (tc.Speculative("draft", model=dflash), "use the speculative method 'dflash'"),
        (tc.Speculative("draft", model=3), "takes a transformers model"),
        (tc.Speculative("draft", model=tiny_model(vocab_size=200)), "has 200 tokens, and the model's 101"),
    ]
    model = tiny_model()
    for speculative, message in refusals:
        with pytest.raises(tc.TensorcastError, match=message):
            tc.generate(model, [[1, 2]], 2, speculative=speculative)
