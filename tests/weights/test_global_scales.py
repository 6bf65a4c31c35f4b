"""NVFP4 weights that other engines fuse share one global scale, whether they are prepared, loaded or compiled."""

import copy

import pytest
import torch

import tensorcast as tc
from tensorcast.hf.prepared import quantized_weight
from tests.helpers import CLOSE, tiny_model

IDS = torch.tensor([[5, 9, 2, 77]])
FUSED = [["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["mlp.gate_proj", "mlp.up_proj"]]
ALONE = [["self_attn.o_proj"], ["mlp.down_proj"]]


def uneven_model():
    """Make a model whose sibling weights differ in magnitude, so that their own global scales would differ."""
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].self_attn.v_proj.weight.data /= 4
    model.model.layers[0].mlp.up_proj.weight.data *= 3
    return model


def assert_global_scales(prepared, original):
    for names in FUSED + ALONE:
        paths = [f"model.layers.0.{name}" for name in names]
        amax = max(original.get_submodule(path).weight.abs().max().item() for path in paths)
        found = {quantized_weight(prepared, path)[1].global_scale[0].item() for path in paths}
        assert list(found) == [pytest.approx(amax / (448 * 6))]


@pytest.mark.slow
def test_prepare_load_and_compile_round_alike(tmp_path):
    model, other = uneven_model(), uneven_model()
    model.save_pretrained(tmp_path)
    prepared = tc.prepare(copy.deepcopy(model), quant="nvfp4_w4a16")
    assert_global_scales(prepared, model)
    assert_global_scales(tc.load(tmp_path, quant="nvfp4_w4a16", device="cpu"), model)
    compiled = torch.compile(model, backend=tc.get_backend(quant="nvfp4_w4a16"))
    torch.testing.assert_close(compiled(IDS).logits, prepared(IDS).logits, **CLOSE)

    prepared.load_state_dict(other.state_dict())
    assert_global_scales(prepared, other)
    for parameter, new in zip(model.parameters(), other.parameters(), strict=True):
        parameter.data.copy_(new)
    torch.testing.assert_close(compiled(IDS).logits, prepared(IDS).logits, **CLOSE)


@pytest.mark.filterwarnings("ignore:.*outside its graphs")
def test_linears_outside_the_graphs_share_a_scale_too():
    mlp = uneven_model().model.layers[0].mlp
    mlp.forward = torch.compiler.disable(mlp.forward)
    tc.prepare(mlp, quant="nvfp4_w4a16")(torch.randn(2, 64))
    amax = mlp.up_proj.weight.abs().max().item()
    for name in "gate_proj", "up_proj":
        assert quantized_weight(mlp, name)[1].global_scale[0].item() == pytest.approx(amax / (448 * 6))
