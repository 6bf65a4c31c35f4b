"""`search_quant` keeps its limit, prices as the cost model does, and gives a config that other tools can run."""

import copy
import dataclasses
import json

import pytest
import torch
from torch import nn

import tensorcast as tc
from tests.helpers import randomize, tiny_model
from tests.hybrids import hybrid_model

SLOW = pytest.mark.slow


def name_of(quant, module):
    return getattr(quant.scheme_of(module, None), "name", "none")


def divergence(model, quantized, ids):
    with torch.no_grad():
        exact, rounded = (own(ids, use_cache=False).logits.log_softmax(-1) for own in (model, quantized))
    return (exact.exp() * (exact - rounded)).sum(-1).mean().item()


class TwoBranches(nn.Module):
    """Errors of `loud` count a hundred times as much as those of `quiet`."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        return self.loud(x) + 0.1 * self.quiet(x.tanh())


def test_only_the_sensitive_layer_gets_more_bits():
    model = randomize(TwoBranches())
    before = copy.deepcopy(model.state_dict())
    x = torch.randn(1024, 256)
    quant = tc.search_quant(model, x, "h100", 5e-4, objective="size", schemes=["w4a16", "w8a16"], method="imatrix")
    assert (name_of(quant, "loud"), name_of(quant, "quiet")) == ("w8a16", "w4a16")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert quant == eval(repr(quant), {"QuantConfig": tc.QuantConfig})
    assert quant == tc.QuantConfig(**json.loads(json.dumps(dataclasses.asdict(quant))))

    frontier = quant.frontier
    sizes = [point.weight_bytes for point in frontier]
    assert sizes == sorted(sizes) and frontier[-1].divergence == 0 and frontier.chosen in frontier
    assert frontier.chosen.weight_bytes == 256 * (256 + 4) + 256 * (128 + 4) + 2 * 256 * 2  # codes, scales and biases
    assert "chosen" in str(frontier) and json.dumps(frontier.to_dict())
    page = frontier.to_html("<b>a model</b>")
    assert page.count("<circle") == len(frontier) and "&lt;b&gt;a model" in page

    fresh = torch.randn(256, 256)
    exact = model(fresh)
    error = (tc.calibrate_model(model, x, quant, "imatrix")(fresh) - exact).square().sum() / exact.square().sum()
    assert frontier.chosen.measured and frontier.chosen.divergence == pytest.approx(error.item(), rel=0.2)
    assert dict(tc.reports(model)[0].applied["quantize"]) == {"w4a16": 1, "w8a16": 1}


@SLOW
def test_a_mix_keeps_its_limit_on_other_text_and_runs_in_transformers(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = tiny_model("qwen3", tie_word_embeddings=False)
    ids, other = torch.randint(101, (2, 16, 64))
    quant = tc.search_quant(model, ids, max_divergence=0.004, objective="size", quant="w4a16")
    chosen = quant.frontier.chosen
    assert len(chosen.shares) > 1 and 0.001 < chosen.divergence <= 0.004
    for layer in range(2):
        attention = {name_of(quant, f"model.layers.{layer}.self_attn.{name}_proj") for name in "qkv"}
        mlp = {name_of(quant, f"model.layers.{layer}.mlp.{name}_proj") for name in ("gate", "up")}
        assert len(attention) == len(mlp) == 1
    config = copy.deepcopy(model.config)
    config.dtype = torch.bfloat16
    whole = tc.estimate_step(config, quant=quant, hardware="h100")
    assert chosen.latency_s == pytest.approx(whole.latency_s, rel=0.005)
    assert chosen.weight_bytes == pytest.approx(whole.memory.weights, rel=0.005)

    quantized = tc.calibrate_model(copy.deepcopy(model), ids, quant)
    assert divergence(model, quantized, other) == pytest.approx(chosen.divergence, rel=0.3)
    tc.save(quantized, tmp_path / "mixed")
    assert "not_for_vllm" not in (tmp_path / "mixed" / "config.json").read_text()
    theirs = type(model).from_pretrained(tmp_path / "mixed")
    torch.testing.assert_close(theirs(other).logits, quantized(other).logits, rtol=1e-4, atol=1e-4)


@SLOW
def test_the_users_rules_stay_and_their_siblings_follow():
    model = tiny_model("qwen3", num_hidden_layers=1).bfloat16()
    base = tc.QuantConfig("w4a16", group_size=32, modules={"*.up_proj": "fp8"}, exclude="*.k_proj", kv_cache="fp8")
    quant = tc.search_quant(model, torch.randint(101, (600,)), "h100", 10, objective="size", quant=base, method="rtn")
    names = [name_of(quant, name) for name, module in model.model.named_modules(prefix="model") if "proj" in name]
    assert names == ["none", "none", "none", "w4a16", "fp8", "fp8", "w4a16"]
    assert quant.kv_cache == "fp8" and quant.scheme_of("model.layers.0.mlp.down_proj", None).weights.group == 32


@SLOW
def test_a_hybrid_with_experts_is_searched_for_time_and_saved_for_every_tool(tmp_path):
    model = hybrid_model("qwen3_5_moe_text")
    ids = torch.randint(101, (8, 32))
    quant = tc.search_quant(model, ids, "h100", 0.05, schemes=["w4a16", "fp8_w8a16"], method="imatrix", batch=4)
    chosen = quant.frontier.chosen
    assert chosen.divergence <= 0.05 and chosen.latency_s < quant.frontier.uniform["none"].latency_s
    tc.save(tc.calibrate_model(model, ids, quant, "imatrix"), tmp_path / "mixed")
    written = (tmp_path / "mixed" / "config.json").read_text()
    assert "not_for_vllm" not in written and "open_with_tensorcast_load" not in written


@SLOW
def test_a_limit_that_no_scheme_meets_quantizes_nothing_and_says_so():
    model, x = randomize(TwoBranches()).bfloat16(), torch.randn(256, 256).bfloat16()
    with pytest.warns(UserWarning, match="quantizes no layer"), torch.inference_mode():
        quant = tc.search_quant(model, [x[:128], x[128:]], "h100", 1e-12, method="rtn")
    assert quant == tc.QuantConfig("none") and quant.frontier.chosen.divergence == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_divergence": 0}, "max_divergence"),
        ({"max_divergence": float("nan")}, "max_divergence"),
        ({"hardware": "h1000"}, "h100"),
        ({"objective": "speed"}, "objective"),
        ({"method": "gtpq"}, "gptq"),
        ({"schemes": ["w3a16"]}, "w4a16"),
        ({"schemes": []}, "names nothing"),
        ({"batch": 0}, "batch"),
        ({"bacth": 2}, "bacth"),
        ({"model": "a/name"}, "torch.nn.Module"),
        ({"samples": "some text"}, "tokenize"),
        ({"samples": [[1, 2, 3]]}, "at least 172 tokens .* have 3;"),
        ({"quant": tc.QuantConfig(exclude="*.qproj")}, "matches no module"),
    ],
)
def test_bad_arguments_are_refused_before_any_calibration(changes, message):
    arguments = {"model": tiny_model(num_hidden_layers=1), "samples": torch.randint(101, (4, 64))} | changes
    with pytest.raises(tc.TensorcastError, match=message):
        tc.search_quant(**arguments)
