import copy
import gc
import io
import itertools
import weakref

import pytest
import torch
from torch import nn

import tensorcast as tc
from tensorcast.hf.caches import cache_keyword, static_cache
from tensorcast.hf.prepared import quantized_weight
from tensorcast.weights import quantized
from tests.helpers import CLOSE, greedy, randomize, round_weights, through_fp8, tiny_model

pytestmark = pytest.mark.keeps_compiled
IDS = torch.tensor([[5, 9, 2, 77]])
WIDE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "head_dim": 128,
    "num_attention_heads": 16,
    "num_hidden_layers": 8,
}


@pytest.fixture(scope="module")
def prepared_models():
    return {}


@pytest.fixture
def fp8_model(prepared_models, device):
    """A model with weight-only FP8 that tests share. They may load other weights into it."""
    if device not in prepared_models:
        prepared_models[device] = tc.prepare(tiny_model(num_hidden_layers=1).to(device), quant="fp8_w8a16")
    return prepared_models[device]


def test_generate_runs_the_graph_for_prefill_too():
    model = tc.prepare(tiny_model(num_hidden_layers=1))
    greedy(model, IDS, tokens=3)
    assert sum(report.calls for report in tc.reports(model)) == 3


@pytest.mark.slow
def test_beam_search_and_sampling_match_eager():
    model = tiny_model()
    prepared = tc.prepare(copy.deepcopy(model))
    assert torch.equal(greedy(prepared, IDS, num_beams=2), greedy(model, IDS, num_beams=2))
    samples = []
    for each in model, prepared:
        torch.manual_seed(1)
        samples.append(each.generate(IDS, max_new_tokens=4, do_sample=True, num_return_sequences=2))
    assert torch.equal(*samples)


def test_the_originals_are_freed_and_the_model_still_says_what_it_is(device):
    model = tiny_model().to(device)
    expected = greedy(round_weights(copy.deepcopy(model)), IDS.to(device))
    storages = [weakref.ref(p.untyped_storage()) for name, p in model.named_parameters() if "proj.weight" in name]
    assert tc.prepare(model, quant="fp8_w8a16") is model
    assert [storage() for storage in storages] == [None] * 14
    assert (model.device.type, model.dtype, model.to(device)) == (device, torch.float32, model)
    assert torch.equal(greedy(model, IDS.to(device)), expected)


def test_whatever_needs_a_freed_weight_is_an_error_and_harms_nothing(tmp_path):
    model = tc.prepare(tiny_model(num_hidden_layers=1), quant="fp8")
    before = model(IDS).logits
    for misuse in (
        lambda: model.model(IDS),
        lambda: tc.refresh(model),
        lambda: tc.prepare(model, quant="fp8"),
        lambda: torch.save(model.state_dict(), io.BytesIO()),
        lambda: model.save_pretrained(tmp_path),
        lambda: copy.deepcopy(model),
        model.half,
    ):
        with pytest.raises(tc.TensorcastError, match="prepare"):
            misuse()
    assert torch.equal(model(IDS).logits, before)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_requantizes(assign, fp8_model, device):
    torch.manual_seed(1 + assign)  # so that the weights differ from those that the model has
    model = fp8_model
    other = tiny_model(num_hidden_layers=1).to(device)
    ids = IDS.to(device)
    for _ in range(3):
        model(ids)
    model.load_state_dict(other.state_dict(), assign=assign)
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(ids).logits, round_weights(other)(ids).logits, **CLOSE)
    assert model.model.layers[0].mlp.up_proj.weight.is_meta


def test_a_copy_of_a_prepared_model_runs_its_own_weights():
    model = tc.prepare(tiny_model(num_hidden_layers=1))
    copied = copy.deepcopy(model)
    plain = tiny_model(num_hidden_layers=1)
    copied.load_state_dict(plain.state_dict())
    torch.testing.assert_close(copied(IDS).logits, plain(IDS).logits, **CLOSE)
    assert (len(tc.reports(copied)), len(tc.reports(model))) == (1, 0)


def test_a_plain_module_is_quantized_at_its_first_call():
    model, x = randomize(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))), torch.randn(3, 8)
    expected = round_weights(copy.deepcopy(model))(x)
    with torch.enable_grad():
        torch.testing.assert_close(tc.prepare(model, quant="fp8_w8a16")(x), expected)
    assert model[0].weight.is_meta and model[2].weight.is_meta


class Broken(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y if y.sum() > 0 else -y


def test_a_module_with_a_graph_break_keeps_its_originals_and_says_so():
    model, x = randomize(Broken(8, 4)), torch.randn(3, 8)
    expected = round_weights(copy.deepcopy(model))(x)
    torch.testing.assert_close(tc.prepare(model, quant="fp8_w8a16")(x), expected)
    assert not model.weight.is_meta
    assert "not one graph" in tc.reports(model)[0].skipped[-1].reason


def test_a_request_that_would_change_nothing_is_an_error():
    with pytest.raises(tc.TensorcastError, match="matches no module"):
        tc.prepare(tiny_model(), quant=tc.QuantConfig("fp8", exclude="*.qproj"))
    with pytest.raises(tc.TensorcastError, match="nothing to quantize"):
        tc.prepare(nn.Conv1d(4, 4, 3), quant="fp8", example_inputs=[torch.ones(1, 4, 8)])


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


@pytest.mark.gpu
def test_fp8_halves_the_gpu_memory_of_the_weights():
    start = allocated()
    model = tiny_model(**WIDE).to("cuda", torch.bfloat16)
    full = allocated() - start
    tc.prepare(model, quant="fp8")
    assert allocated() - start < 0.52 * full


@pytest.mark.gpu
def test_peak_memory_is_within_five_percent_of_eagers():
    model, ids = tiny_model("qwen3", **WIDE).to("cuda", torch.bfloat16), torch.randint(101, (2, 512), device="cuda")
    peaks = []
    for forward in model, torch.compile(model, backend=tc.get_backend()):
        cache = {cache_keyword(model): static_cache(model, 2, 2048)}
        allocated()
        torch.cuda.reset_peak_memory_stats()
        for step in [ids] * 3 + [ids[:, :1].clone()] * 4:
            forward(step, **cache)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= 1.05 * peaks[0]


@pytest.mark.slow
def test_a_returned_cache_grows_when_the_text_goes_on():
    model, more = tiny_model(num_hidden_layers=1), torch.randint(2, 101, (1, 300))
    prepared = tc.prepare(copy.deepcopy(model))
    first = greedy(prepared, IDS, tokens=2, return_dict_in_generate=True)
    longer, cache = torch.cat([first.sequences, more], 1), {cache_keyword(model): first[cache_keyword(model)]}
    assert torch.equal(greedy(prepared, longer, tokens=2, **cache), greedy(model, longer, tokens=2))


def test_hidden_states_can_be_asked_for_after_the_weights_are_freed(fp8_model, device):
    hidden_states = fp8_model(IDS.to(device), output_hidden_states=True).hidden_states
    assert len(hidden_states) == fp8_model.config.num_hidden_layers + 1


def test_load_state_dict_requantizes_weights_made_in_inference_mode():
    with torch.inference_mode():
        model, other = tc.prepare(Broken(8, 4), quant="fp8_w8a16"), Broken(8, 4)
        x = torch.randn(3, 8)
        model(x)
        model.load_state_dict(other.state_dict())
        torch.testing.assert_close(model(x), round_weights(other)(x))


@pytest.mark.parametrize("num_finished", [0, 2])
@pytest.mark.parametrize("then", ["call", "prepare"])
def test_an_interrupted_prepare_can_be_finished(num_finished, then, monkeypatch):
    model, x = randomize(nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))), torch.randn(3, 8)
    plain, rounded = model(x), round_weights(copy.deepcopy(model))(x)
    pack, calls = quantized.quantize_weight, itertools.count()

    def interrupted(weight, *rest):
        if not hasattr(weight, "fake_mode") and next(calls) == num_finished:
            raise KeyboardInterrupt
        return pack(weight, *rest)

    monkeypatch.setattr(quantized, "quantize_weight", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tc.prepare(model, quant="fp8_w8a16", example_inputs=x)
    assert sum(layer.weight.is_meta for layer in model) == num_finished
    if num_finished:
        with pytest.raises(tc.TensorcastError, match="same options"):
            tc.prepare(model, quant="w8a16", example_inputs=x)
    if then == "prepare":
        tc.prepare(model, quant="fp8_w8a16", example_inputs=x)
    finished = then == "prepare" or num_finished > 0
    torch.testing.assert_close(model(x), rounded if finished else plain)
    assert [layer.weight.is_meta for layer in model] == [finished] * 4


def test_a_returned_quantized_cache_reads_as_its_values_and_can_be_reused(device):
    model, ids = tiny_model(num_hidden_layers=1).to(device), IDS.to(device)
    exact = greedy(model, ids, tokens=2, return_dict_in_generate=True)[cache_keyword(model)].layers[0]
    prepared = tc.prepare(copy.deepcopy(model), quant=tc.QuantConfig(kv_cache="fp8"))
    first = greedy(prepared, ids, tokens=2, return_dict_in_generate=True)
    cache = first[cache_keyword(model)]
    layer = cache.layers[0]
    for held, expected in (layer.keys, exact.keys), (layer.values, exact.values):
        torch.testing.assert_close(held[:, :, :4].clone(), through_fp8(expected[:, :, :4]), **CLOSE)
        assert not held[:, :, 5:].any()
    with pytest.raises(tc.TensorcastError, match="only the prepared model"):
        layer.keys[:, :, 0] = 0
    with pytest.raises(tc.TensorcastError, match="only the prepared model"):
        model(ids, **{cache_keyword(model): copy.deepcopy(cache)})
    continued = greedy(prepared, first.sequences, tokens=2, **{cache_keyword(model): copy.deepcopy(cache)})
    assert torch.equal(continued, greedy(prepared, ids, tokens=4))
    cache.reset()
    assert not layer.keys.any()


def test_a_tensor_that_is_swapped_into_a_freed_weight_is_used():
    model, other = (randomize(nn.Sequential(nn.Linear(8, 8, bias=False))) for _ in range(2))
    x = torch.randn(3, 8)
    expected = round_weights(copy.deepcopy(other))(x)
    tc.prepare(model, quant="fp8_w8a16")(x)
    with pytest.raises(tc.TensorcastError, match="freed"):
        model[0].weight.data = other[0].weight.data
    torch.utils.swap_tensors(model[0].weight, other[0].weight)
    torch.testing.assert_close(model(x), expected)


def test_an_interrupt_after_the_last_weight_leaves_a_prepared_model(monkeypatch):
    model, x = randomize(nn.Sequential(nn.Linear(8, 8))), torch.randn(3, 8)
    expected = round_weights(copy.deepcopy(model))(x)

    def interrupt_once(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr("tensorcast.hf.prepared.install", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        tc.prepare(model, quant="fp8_w8a16", example_inputs=x)
    torch.testing.assert_close(model(x), expected)


def test_a_deleted_prepared_model_gives_its_memory_back():
    model = tc.prepare(nn.Sequential(nn.Linear(8, 8)), quant="fp8_w8a16")
    model(torch.randn(3, 8))
    codes = weakref.ref(quantized_weight(model, "0")[1].qweight)
    del model
    gc.collect()
    assert codes() is None


def test_prepare_runs_the_passes_that_it_is_given():
    def relu_to_tanh(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = torch.ops.aten.tanh.default

    model = nn.Sequential(nn.ReLU())
    x = torch.randn(3, 8)
    torch.testing.assert_close(tc.prepare(model, passes=[relu_to_tanh])(x), x.tanh())


def test_a_hook_that_reads_a_value_keeps_the_originals_or_is_named_as_the_cause():
    early, late = (randomize(nn.Sequential(nn.Linear(8, 8))) for _ in range(2))
    x = torch.randn(3, 8)
    expected = round_weights(copy.deepcopy(early))(x)

    def scale(module, args, output):
        return output * output.gt(-1e9).any().long().item()

    early[0].register_forward_hook(scale)
    torch.testing.assert_close(tc.prepare(early, quant="fp8_w8a16")(x), expected)
    assert not early[0].weight.is_meta
    tc.prepare(late, quant="fp8_w8a16", example_inputs=x)
    late[0].register_forward_hook(scale)
    with pytest.raises(tc.TensorcastError, match="if a hook that is the cause is registered first"):
        late(x)


@pytest.mark.parametrize("view", [lambda weight: weight, lambda weight: weight.T, lambda weight: weight.data])
def test_a_freed_weight_that_forward_returns_is_refused(view):
    class Returning(nn.Sequential):
        def forward(self, x):
            return {"y": self[0](x), "weight": view(self[0].weight)}

    x = torch.randn(2, 128)
    model = tc.prepare(Returning(nn.Linear(128, 128)), example_inputs=x, quant="w8a16")
    with pytest.raises(tc.TensorcastError, match=r"needs the original 0\.weight"):
        model(x)
