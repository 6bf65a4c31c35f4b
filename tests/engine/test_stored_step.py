"""A stored step serves an unchanged model without a trace, and never serves a changed one."""

import contextlib
import copy
import gc
import json
import os
import sys
import types
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.models.llama import modeling_llama

import tensorcast as tc
from tensorcast.compiler.pass_manager import PassManager
from tensorcast.engine.models import prepared_for, unchanged_step
from tensorcast.testing import run_ranks
from tests.helpers import CLOSE, layout, run_python, tiny_model

pytestmark = [pytest.mark.keeps_compiled, pytest.mark.filterwarnings("error:tensorcast cannot page")]
TEXT = [5, 17, 3, 88, 42, 9, 61]
SCALE = 1.0
VARIABLE = "TENSORCAST_TEST_SCALE"


def small_model(family="llama", **changes):
    torch.manual_seed(0)
    return tiny_model(family, **{"num_hidden_layers": 1} | changes)


def scores(model, **settings):
    return torch.tensor(tc.score(model, [TEXT], **settings)[0])


def eager_scores(model):
    ids = torch.tensor([TEXT])
    return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


@contextlib.contextmanager
def counting_traces():
    """Yield a list that gets an entry for each graph that goes through the passes."""
    traces = []
    rewrite = PassManager.rewrite
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PassManager, "rewrite", lambda *args: traces.append(1) or rewrite(*args))
        yield traces


@contextlib.contextmanager
def no_trace():
    with counting_traces() as traces:
        yield
    assert not traces


def check_change(model, change):
    """Check the results before a change, after it, and when it is undone. The last needs no trace."""
    before = eager_scores(model)
    torch.testing.assert_close(scores(model), before, **CLOSE)
    with pytest.MonkeyPatch.context() as patch:
        change(model, patch)
        after = eager_scores(model)
        assert not torch.allclose(before, after, atol=1e-3)
        torch.testing.assert_close(scores(model), after, **CLOSE)
    with no_trace():
        torch.testing.assert_close(scores(model), before, **CLOSE)


def layer(model):
    return model.model.layers[0]


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def halved_attention(module, query, *args, **kwargs):
    return transformers.integrations.sdpa_attention.sdpa_attention_forward(module, query / 2, *args, **kwargs)


class HalvedNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) / 2


def double(owner, name):
    return lambda model, patch: patch.setattr(owner, name, doubled(getattr(owner, name)))


def set_head(make_weight):
    return lambda model, patch: patch.setitem(model.lm_head._parameters, "weight", make_weight(model))


CHANGES = {
    "attribute": lambda model, patch: patch.setattr(layer(model).self_attn, "scaling", 1.0),
    "activation": lambda model, patch: patch.setitem(layer(model).mlp._modules, "act_fn", nn.Tanh()),
    "class": lambda model, patch: patch.setattr(model.model.norm, "__class__", HalvedNorm),
    "removed bias": lambda model, patch: patch.setitem(layer(model).mlp.up_proj._parameters, "bias", None),
    "tied weight": set_head(lambda model: model.model.embed_tokens.weight),
    "replaced weight": set_head(lambda model: nn.Parameter(torch.randn(101, 64) / 8)),
    "transposed weight": set_head(lambda model: nn.Parameter(torch.randn(64, 101).T / 8)),
    "rope frequencies": lambda model, patch: patch.setitem(model.model.rotary_emb._buffers, "inv_freq", torch.rand(8)),
    "rope scaling": lambda model, patch: patch.setattr(model.model.rotary_emb, "attention_scaling", 1.5),
    "library function": double(modeling_llama, "rotate_half"),
    "library method": double(modeling_llama.LlamaMLP, "forward"),
    "torch function": lambda model, patch: patch.setattr(functional, "silu", lambda x: x.tanh()),
    "torch builtin": double(torch, "rsqrt"),
    "tensor method": lambda model, patch: patch.setattr(torch.Tensor, "cos", lambda x: torch.cos(2 * x)),
    "attention function": lambda model, patch: patch.setitem(
        transformers.AttentionInterface._global_mapping, "sdpa", halved_attention
    ),
}
QUICK = ("attribute",)


def cases(table, quick=()):
    return [pytest.param(x, id=name, marks=() if name in quick else pytest.mark.slow) for name, x in table.items()]


@pytest.mark.parametrize("change", cases(CHANGES, QUICK))
def test_a_change_to_a_model_or_its_library_counts(change):
    check_change(small_model(), change)


class Scaled(nn.Module):
    """A user's module, whose factor comes from a function of the module."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.settings = types.SimpleNamespace(gain=1.0, gains=[1.0])
        self.weight = nn.Parameter(torch.ones(()))
        self.weight.gain = 1.0

    def forward(self, x):
        return x * self.weight * self.factor(self)


def from_closure(value=1.0):
    return lambda module: value


def from_local_import(module):
    import tensorcast_test_settings

    return tensorcast_test_settings.GAIN


class Settings:
    gain = 1.0


@torch.compiler.allow_in_graph
def opaque_factor(weight):
    return weight * opaque_gain()


def opaque_gain():
    return Settings.hidden_gain


Settings.hidden_gain = 1.0


def scaled(model):
    return layer(model).mlp.act_fn


def set_variable(model, patch):
    patch.setenv(VARIABLE, "3")


def set_closure(model, patch):
    patch.setattr(scaled(model).factor.__closure__[0], "cell_contents", 3.0)


USER_CHANGES = {
    "global": (lambda module: SCALE, lambda model, patch: patch.setitem(globals(), "SCALE", 3.0)),
    "closure": (from_closure(), set_closure),
    "source": (
        lambda module: 1.0,
        lambda model, patch: patch.setattr(scaled(model).factor, "__code__", (lambda module: 3.0).__code__),
    ),
    "class attribute": (lambda module: Settings.gain, lambda model, patch: patch.setattr(Settings, "gain", 3.0)),
    "object": (
        lambda module: module.settings.gain,
        lambda model, patch: patch.setattr(scaled(model).settings, "gain", 3.0),
    ),
    "absent attribute": (
        lambda module: getattr(module, "ex" + str(1), 1.0),
        lambda model, patch: patch.setattr(scaled(model), "ex1", 3.0, raising=False),
    ),
    "attribute of a weight": (
        lambda module: module.weight.gain,
        lambda model, patch: patch.setattr(scaled(model).weight, "gain", 3.0),
    ),
    "environ": (lambda module: float(os.environ.get(VARIABLE, "1")), set_variable),
    "getenv": (lambda module: float(os.getenv(VARIABLE, "1")), set_variable),
    "torch function": (lambda module: functional.softplus(module.weight), double(functional, "softplus")),
    "local import": (
        from_local_import,
        lambda model, patch: patch.setattr(sys.modules["tensorcast_test_settings"], "GAIN", 3.0),
    ),
    "function that Dynamo does not trace": (
        lambda module: opaque_factor(module.weight),
        lambda model, patch: patch.setattr(Settings, "hidden_gain", 3.0),
    ),
}


@pytest.mark.parametrize("case", cases(USER_CHANGES))
def test_a_change_to_what_user_code_reads_counts(case, monkeypatch):
    factor, change = case
    settings = types.ModuleType("tensorcast_test_settings")
    settings.GAIN = 1.0
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    model = small_model()
    layer(model).mlp.act_fn = Scaled(factor)
    check_change(model, change)


class ScaledSilu(TorchFunctionMode):
    def __init__(self, gain):
        self.gain = gain

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * self.gain if function is functional.silu else result


@pytest.mark.slow
def test_a_function_mode_applies_once():
    model = small_model()
    scores(model)
    for gain in 2.0, 3.0:
        with ScaledSilu(gain), pytest.warns(match="function mode ScaledSilu"):
            torch.testing.assert_close(scores(model), eager_scores(model), **CLOSE)


@pytest.mark.slow
def test_the_dtype_of_autocast_counts():
    model = small_model()
    layer(model).mlp.act_fn = Scaled(lambda module: 1.0 if torch.get_autocast_dtype("cpu") is torch.float16 else 3.0)
    for dtype in torch.float16, torch.bfloat16:
        with torch.autocast("cpu", dtype), pytest.warns(match="cannot page"):
            torch.testing.assert_close(scores(model), eager_scores(model), atol=0.1, rtol=0)


@pytest.mark.slow
def test_a_hook_or_a_wrapper_that_comes_later_runs():
    model = tc.prepare(small_model())
    before = scores(model)
    with nn.modules.module.register_module_forward_hook(lambda *_: None), pytest.warns(match="global forward hook"):
        torch.testing.assert_close(scores(model), before, **CLOSE)
    torch.testing.assert_close(scores(model), before, **CLOSE)

    def sharper(*args, forward=model.forward, **kwargs):
        outputs = forward(*args, **kwargs)
        outputs.logits = 2 * outputs.logits
        return outputs

    model.forward = sharper
    with pytest.warns(match="forward was replaced"):
        torch.testing.assert_close(scores(model), eager_scores(model), **CLOSE)


@pytest.mark.slow
def test_the_config_the_dtype_and_the_block_size_count():
    for window in 4, 2:
        model = small_model("mistral", sliding_window=window)
        torch.testing.assert_close(scores(model), eager_scores(model), **CLOSE)
    model.config.sliding_window = 3
    torch.testing.assert_close(scores(model), eager_scores(model), **CLOSE)
    torch.testing.assert_close(scores(model, block_size=2), eager_scores(model), **CLOSE)
    model.bfloat16()
    torch.testing.assert_close(scores(model), eager_scores(model), atol=0.1, rtol=0)


def scale_embeddings(gain):
    def scale(module, context):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default):
            with module.graph.inserting_after(node):
                product = module.graph.call_function(torch.ops.aten.mul.Tensor, (node, gain))
            node.replace_all_uses_with(product, lambda user, product=product: user is not product)

    return scale


OPTIONS = [
    {},
    {"quant": "fp8"},
    {"quant": "w4a16"},
    {"quant": tc.QuantConfig("w4a16", group_size=32)},
    {"quant": tc.QuantConfig("fp8", exclude="*.mlp")},
    {"quant": tc.QuantConfig("fp8", kv_cache="fp8")},
    {"passes": [scale_embeddings(2.0)]},
    {"passes": [scale_embeddings(3.0)]},
]


@pytest.mark.slow
def test_each_set_of_options_has_its_own_entry():
    first = [scores(tc.prepare(small_model(), **copy.deepcopy(options))) for options in OPTIONS]
    assert len({tuple(result.tolist()) for result in first}) == len(OPTIONS)
    with no_trace():
        for options, result in zip(OPTIONS, first, strict=True):
            assert torch.equal(scores(tc.prepare(small_model(), **copy.deepcopy(options))), result)


@pytest.mark.slow
def test_a_rewrite_counts_while_it_is_registered():
    model = small_model()
    before = scores(model)
    for gain in 2.0, 3.0:
        with tc.register_pass(scale_embeddings(gain), before="recognize"):
            reference = small_model()
            reference.model.embed_tokens.weight *= gain
            torch.testing.assert_close(scores(model), eager_scores(reference), **CLOSE)
    with no_trace():
        assert torch.equal(scores(model), before)


@pytest.mark.slow
def test_each_rank_has_its_own_entry():
    models = [small_model(num_hidden_layers=3) for _ in range(4)]
    expected = eager_scores(models[0])

    def rank(number):
        torch.testing.assert_close(scores(tc.prepare(models.pop(), parallel=layout(2, 2))), expected, **CLOSE)

    run_ranks(2, rank)
    with no_trace():
        run_ranks(2, rank)


@pytest.mark.slow
def test_damaged_and_exchanged_entries_are_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORCAST_CACHE_DIR", str(tmp_path))
    expected = scores(small_model())
    files = sorted((tmp_path / "models").iterdir(), key=lambda file: file.stat().st_size)
    index, entry = (file.read_bytes() for file in files)
    for contents in (index, entry[: len(entry) // 2]), (entry, index):
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content)
        with counting_traces() as traces:
            assert torch.equal(scores(small_model()), expected)
        assert len(traces) == 1
    with no_trace():
        assert torch.equal(scores(small_model()), expected)


def test_an_equal_model_needs_no_trace_and_an_unchanged_one_no_description():
    scores(small_model())
    model = small_model()
    model.lm_head.weight.normal_()
    with no_trace(), torch.inference_mode():
        torch.testing.assert_close(scores(model), eager_scores(model), **CLOSE)
    tc.generate(model, [TEXT], 2)
    step = unchanged_step(model, prepared_for(model), 16)
    model.generate(torch.tensor([TEXT]), max_new_tokens=2)
    model.load_state_dict(model.state_dict())
    tc.generate(model.eval(), [TEXT], 2)
    assert step is not None and unchanged_step(model, prepared_for(model), 16) is step


def test_a_step_holds_no_replaced_weight_and_no_dropped_model():
    model = small_model()
    scores(model)
    weight = weakref.ref(model.lm_head.weight)
    mlp = weakref.ref(layer(model).mlp.up_proj.weight)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight * 2)
    layer(model).mlp = copy.deepcopy(layer(model).mlp)
    torch.testing.assert_close(scores(model), eager_scores(model), **CLOSE)
    assert weight() is None and mlp() is None
    dropped = weakref.ref(model)
    del model
    gc.collect()
    assert dropped() is None


def score_in_this_process(folder, is_second):
    """Print the scores of some models, and each one's number of traces. A second process first does other things."""
    if is_second:
        import peft

        other = peft.get_peft_model(small_model("qwen2"), peft.LoraConfig(target_modules=["q_proj"]))
        other.generate(input_ids=torch.tensor([TEXT]), max_new_tokens=2)
        transformers.AttentionInterface.register("halved", halved_attention)
        os.chdir(folder)

    def used(model):
        if is_second:
            model.generate(torch.tensor([TEXT]), max_new_tokens=2)
            model(torch.tensor([TEXT]), output_hidden_states=True)
        return model

    builders = {
        "plain": lambda: used(small_model(num_hidden_layers=3)),
        "experts": lambda: tc.prepare(used(small_model("qwen3_moe", num_hidden_layers=3)), quant="w4a16"),
        "loaded": lambda: tc.load(f"{folder}/plain"),
        "quantized at loading": lambda: tc.load(f"{folder}/plain", quant=tc.QuantConfig("fp8", kv_cache="fp8")),
        "quantized checkpoint": lambda: tc.load(f"{folder}/quantized"),
    }
    results = {}
    for name, build in builders.items():
        with counting_traces() as traces, torch.inference_mode(is_second):
            results[name] = scores(build()).tolist(), len(traces)
    print(json.dumps(results))


@pytest.mark.slow
def test_a_second_process_traces_nothing(tmp_path):
    pytest.importorskip("peft")
    results = []
    for number in range(2):
        folder = tmp_path / f"models{number}"
        small_model("qwen3", num_hidden_layers=3).save_pretrained(folder / "plain")
        tc.save(tc.prepare(small_model(num_hidden_layers=3), quant="fp8"), folder / "quantized")
        code = f"from {__name__} import *; score_in_this_process({str(folder)!r}, {bool(number)})"
        variables = {"TENSORCAST_CACHE_DIR": str(tmp_path / "cache"), "PYTHONHASHSEED": str(number), f"X{number}": "1"}
        results.append(json.loads(run_python("-c", code, **variables).stdout.splitlines()[-1]))
    first, second = results
    assert all(traces for _, traces in first.values())
    assert second == {name: [values, 0] for name, (values, _) in first.items()}


@pytest.mark.slow
def test_a_wrapper_around_a_torch_function_applies_once():
    check_change(small_model(), double(functional, "silu"))


class ScaledFromFile(nn.Module):
    def __init__(self, path):
        super().__init__()
        self.path = str(path)

    def forward(self, x):
        return x * read_factor(self.path)


@torch.compiler.assume_constant_result
def read_factor(path):
    with open(path) as file:
        return float(file.read())


@pytest.mark.slow
def test_a_model_whose_code_reads_a_file_is_not_stored(tmp_path):
    for factor in "0.5", "2":
        (tmp_path / "factor").write_text(factor)
        model = small_model()
        model.model.norm = ScaledFromFile(tmp_path / "factor")
        torch.testing.assert_close(scores(model), eager_scores(model), **CLOSE)
