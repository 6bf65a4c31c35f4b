"""`calibrate_model` as users call it."""

import copy

import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import tensorcast as tc
from benchmarks import calibration as benchmark
from tensorcast.calibration import adoption, calibrator, streams
from tensorcast.calibration.api import calibrate_weights
from tensorcast.calibration.samples import read_samples
from tensorcast.config.formats import SCHEMES
from tensorcast.hf.prepared import quantized_weight
from tests.calibration.common import (
    Block,
    plain_inputs,
    plain_model,
    relative_error,
    same_records,
    smoothed_copy,
    token_ids,
    with_outliers,
)
from tests.helpers import CLOSE, SMOL, each_alone, random_prompts, randomize, slow_except, tiny_model
from tests.hybrids import hybrid_model

QUICK = {"disable": "inductor"}


def errors(model, samples, unseen, quant, method="gptq"):
    """Return the errors after calibrating and after rounding to nearest, and check that both run the same graph."""

    def call(model):
        result = model(unseen)
        return getattr(result, "logits", result)

    exact = call(model)
    settings = quant if isinstance(quant, tc.QuantConfig) else tc.QuantConfig(quant)
    first = samples[0] if isinstance(samples, list) else samples
    nearest = tc.prepare(
        copy.deepcopy(model), quant=settings.with_static_global_scales(), example_inputs=first, **QUICK
    )
    assert tc.calibrate_model(model, samples, quant, method, **QUICK) is model
    found = relative_error(call(model), exact), relative_error(call(nearest), exact)
    assert tc.reports(model)[0].ops() == tc.reports(nearest)[0].ops()
    return found


@pytest.mark.parametrize("scheme", slow_except(list(SCHEMES), "w4a16", "nvfp4"))
def test_a_plain_model_gets_less_error_on_the_same_graph(scheme):
    *samples, unseen = plain_inputs(256, 256, 100, 64)
    calibrated, nearest = errors(plain_model(), samples, unseen, scheme)
    assert calibrated < 0.7 * nearest


@pytest.mark.parametrize("method", slow_except(["awq", "imatrix"], "awq"))
def test_the_cheaper_methods_gain_too(method):
    *samples, unseen = plain_inputs(512, 64)
    calibrated, nearest = errors(plain_model(1), samples, unseen, "w4a16", method)
    assert calibrated < 0.9 * nearest


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gpt_oss", "qwen3_5_text", "nemotron_h", "zamba2"])
def test_language_models_get_less_error_on_the_same_graph(family):
    is_hybrid = family in ("qwen3_5_text", "nemotron_h", "zamba2")
    model = hybrid_model(family) if is_hybrid else tiny_model(family)
    calibrated, nearest = errors(model, token_ids(32), token_ids(), "w4a16")
    assert calibrated < 0.85 * nearest


@pytest.mark.slow
def test_a_mixed_model_saves_and_loads_as_it_is(tmp_path):
    model = with_outliers(tiny_model("qwen3"))
    quant = tc.QuantConfig("nvfp4", modules={"*.mlp": "fp8", "*.0.self_attn": "w4a16"}, head="row", kv_cache="fp8")
    ids = token_ids(4)
    cache = model(ids).past_key_values
    tc.calibrate_model(model, ids, quant, **QUICK)
    assert quantized_weight(model, "model.layers.1.self_attn.q_proj")[1].input_scale is not None
    assert quantized_weight(model, "model.layers.1.mlp.up_proj")[1].input_scale is None
    keys, _ = model._tensorcast.cache_scales["model.layers.0.self_attn"]
    assert float(keys) * 448 == pytest.approx(float(cache.layers[0].keys.abs().max()), rel=0.1)
    tc.save(model, tmp_path / "model")
    loaded = tc.load(tmp_path / "model", device="cpu", **QUICK)
    assert torch.equal(loaded(ids[:1], use_cache=False).logits, model(ids[:1], use_cache=False).logits)


@pytest.mark.slow
def test_transformers_and_the_engine_run_the_calibrated_weights(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = tc.calibrate_model(with_outliers(tiny_model()), token_ids(), tc.QuantConfig("w4a16", group_size=32))
    tc.save(model, tmp_path / "model")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    ids = token_ids(2, 9)
    torch.testing.assert_close(theirs(ids).logits, model(ids).logits, **CLOSE)
    prompts = random_prompts(5, 3)
    assert tc.generate(model, prompts, 4) == each_alone(theirs, prompts, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize(("family", "scheme"), [("llama", "w4a16"), ("qwen3_5_moe_text", "nvfp4_w4a16")])
def test_a_gpu_calibrates_as_well_as_a_cpu(family, scheme, home):
    model = tiny_model(family).bfloat16()
    ids, unseen = token_ids(32), token_ids()

    def error(result):
        rescaled = smoothed_copy(model, result).float()
        for name, record in result.records.items():
            weight = rescaled.get_parameter(name)
            weight.copy_(record.dequantize(result.schemes[name].weights, weight.shape[-1]))
        return relative_error(rescaled(unseen).logits, copy.deepcopy(model).float()(unseen).logits)

    on_gpu = calibrate_weights(copy.deepcopy(model).to(home), ids, scheme, device="cuda")
    assert error(on_gpu) < 1.3 * error(calibrate_weights(model, ids, scheme, device="cpu"))


def test_an_expert_that_no_sample_reaches_is_still_fitted():
    model = with_outliers(tiny_model("glm4_moe", num_hidden_layers=1))
    block = model.model.layers[0].mlp
    block.gate.e_score_correction_bias[5] = -100
    seen = []
    hook = block.register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten(0, 1)))
    model(token_ids())
    hook.remove()
    name = "model.layers.0.mlp.experts.gate_up_proj"

    def error(method):
        result = calibrate_weights(model, token_ids(), "w4a16", method, smooth=False)
        rounded = result.records[name].dequantize(result.schemes[name].weights, 64)
        return (seen[0] @ (rounded[5] - block.experts.gate_up_proj[5]).T).norm()

    assert error("gptq") < 0.6 * error("rtn")


@given(
    st.sampled_from(list(SCHEMES)),
    st.sampled_from([*SCHEMES, "none"]),
    st.sampled_from(["row", *SCHEMES]),
    st.booleans(),
)
@example("nvfp4", "w4a8", "fp8", True)
def test_only_activations_with_a_global_scale_become_static(scheme, other, head, has_groups):
    group_size = 32 if has_groups and "w4a8" in (scheme, other) else None
    before = tc.QuantConfig(scheme, modules={"other": other}, head=head, group_size=group_size)
    after = before.with_static_global_scales()
    for module in "any", "other":
        wanted = before.scheme_of(module, None)
        if not isinstance(wanted, str) and wanted.activations.info.has_global_scale:
            wanted = wanted._replace(static=0)
        assert after.scheme_of(module, None) == wanted
    assert after.scheme_of("head", "head")._replace(static=None) == before.scheme_of("head", "head")


class Looped(nn.Module):
    """Runs one linear twice, on inputs of different sizes."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return self.linear(self.linear(x) * 20)


def test_a_static_scale_covers_every_use_of_a_weight():
    model = randomize(Looped())
    (x,) = plain_inputs(256)
    result = calibrate_weights(model, [x], tc.QuantConfig("fp8", static=True))
    wanted = (model.linear(x) * 20).abs().max() / 448
    torch.testing.assert_close(result.records["linear.weight"].input_scale, wanted[None])


@pytest.mark.slow
def test_a_weight_that_is_used_in_parts_gets_a_record_for_each():
    model = randomize(nn.MultiheadAttention(64, 4))
    queries, keys = (x.view(128, 2, 64) for x in plain_inputs(256, 256))
    queries = queries / 8
    quant = tc.QuantConfig("fp8", static=True)
    result = calibrate_weights(model, (queries, keys, keys), quant)
    scales = [float(result.records[part.name].input_scale) * 448 for part in result.parts["in_proj_weight"]]
    assert scales == pytest.approx([float(queries.abs().max()), float(keys.abs().max())])
    arguments = queries, keys, keys
    exact, _ = model(*arguments)
    tc.calibrate_model(model, (queries, keys, keys), quant, **QUICK)
    assert relative_error(model(*arguments)[0], exact) < 0.1


class Routed(nn.Module):
    """Experts in a Python loop, which is not one graph. The last is never chosen."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            chosen = (x[:, 0] > 0).long() == number
            if chosen.any():
                out[chosen] = expert(x[chosen])
        return out


@pytest.mark.filterwarnings("ignore:Dynamo leaves linears")
def test_a_model_that_is_not_one_graph_is_calibrated_by_hooks():
    model = with_outliers(randomize(Routed()))
    *samples, unseen = plain_inputs(400, 400, 64)
    exact = model(unseen)
    nearest = tc.prepare(copy.deepcopy(model), quant="w4a16", **QUICK)
    with pytest.warns(UserWarning, match="not one graph.*nothing is smoothed"):
        tc.calibrate_model(model, samples, **QUICK)
    assert relative_error(model(unseen), exact) < 0.6 * relative_error(nearest(unseen), exact)


class InPlace(Block):
    def forward(self, x):
        x = x.clone()
        x *= 2
        x += self.narrow(self.wide(self.norm(x)).relu())
        return super().forward(x) + 0 * x


def test_waiting_only_between_blocks_changes_no_result(monkeypatch):
    model = randomize(nn.Sequential(Block(), InPlace(), Block()))
    samples = plain_inputs(128, 128)
    wanted = calibrate_weights(model, samples)
    monkeypatch.setattr(streams, "WAITING_BYTES", 0)
    assert same_records(calibrate_weights(model, samples), wanted)


def test_only_one_blocks_weights_are_on_the_device_at_a_time(monkeypatch):
    held = []
    release = calibrator.Weights.release

    def counting(weights):
        held.append(len(weights._values) + len(weights._dequantized))
        release(weights)

    monkeypatch.setattr(calibrator.Weights, "release", counting)
    calibrate_weights(plain_model(5), plain_inputs(128))
    assert 0 < max(held) <= len(list(Block().parameters()))


def test_an_interrupted_call_leaves_the_model_alone_and_resumes(monkeypatch, tmp_path, capsys):
    model = plain_model()
    before = copy.deepcopy(model)
    samples = plain_inputs(256)
    wanted = calibrate_weights(model, samples)
    calls = []
    calibrate_linears = calibrator.calibrate_linears

    def interrupted_once(site, *args):
        calls.append(site.name)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return calibrate_linears(site, *args)

    monkeypatch.setattr(calibrator, "calibrate_linears", interrupted_once)
    monkeypatch.setenv("TENSORCAST_PROGRESS", "1")
    with pytest.raises(KeyboardInterrupt):
        tc.calibrate_model(model, samples, resume_dir=tmp_path)
    assert "calibrating" in capsys.readouterr().err
    assert torch.equal(model(samples[0]), before(samples[0]))

    next(tmp_path.glob("*rounding-1.safetensors")).write_bytes(b"damaged")
    assert same_records(calibrate_weights(before, samples, resume_dir=tmp_path), wanted)  # as another process would
    assert calls[3:] == ["0.narrow.weight", "1.wide.weight", "1.narrow.weight"]
    assert same_records(calibrate_weights(model, samples), wanted)  # from memory
    assert calls[6:] == ["1.wide.weight", "1.narrow.weight"]
    before[0].wide.weight[3, 5] += 1
    calibrate_weights(before, samples, resume_dir=tmp_path)
    assert len(calls[8:]) == 4


def test_an_interrupt_while_the_weights_are_smoothed_leaves_a_right_model(monkeypatch):
    model = plain_model(1)
    (x,) = plain_inputs(256)
    exact = model(x)
    smoothed = adoption.Calibration.smoothed
    interrupts = iter([False, True])

    def interrupted_once(result, name, parameter):
        if isinstance(parameter, nn.Parameter) and next(interrupts, False):
            raise KeyboardInterrupt
        return smoothed(result, name, parameter)

    monkeypatch.setattr(adoption.Calibration, "smoothed", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        tc.calibrate_model(model, [x])
    assert relative_error(model(x), exact) < 1e-5


@pytest.fixture(scope="module")
def language_model():
    return tiny_model(num_hidden_layers=1)


@given(st.lists(st.integers(1, 700), min_size=1, max_size=12))
def test_rows_of_any_lengths_become_batches_of_one_shape(language_model, lengths):
    rows = [torch.arange(length) % 101 for length in lengths]
    batches = [batch.args[0] for batch in read_samples(language_model, rows)]
    assert len({ids.shape for ids in batches}) == 1 and batches[0].shape[1] <= min(max(lengths), 512)
    packed = torch.cat(batches)
    assert torch.equal(packed.flatten(), torch.cat(rows)[: packed.numel()])
    assert sum(lengths) - packed.numel() < len(packed)


def test_token_ids_may_come_in_any_usual_form(language_model):
    ids = token_ids(4, 6)
    padded = {"input_ids": nn.functional.pad(ids, (2, 0)), "attention_mask": (torch.arange(8) >= 2).expand(4, 8)}
    dicts = [{"input_ids": row.tolist(), "attention_mask": [1] * 6} for row in ids]
    forms = ids.int(), ids.tolist(), ids.numpy(), list(ids), list(ids.split(1)), iter(ids), (ids,), padded, dicts
    for form in (*forms, transformers.BatchEncoding(padded), list(ids.numpy())):
        (batch,) = read_samples(language_model, form)
        assert torch.equal(batch.args[0], ids)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samples": torch.ones(2, 9, dtype=torch.long)}, "at least 128 tokens, and the samples have 18"),
        ({"samples": []}, "no tokens"),
        ({"samples": ["some text"]}, "tokenize the text first"),
        ({"samples": None}, "not a NoneType"),
        ({"samples": torch.full((4, 64), 101)}, "token id 101"),
        ({"samples": torch.ones(4, 64)}, "token ids must be integers"),
        ({"method": "gtpq"}, "did you mean 'gptq'"),
        ({"quant": None}, "needs a scheme"),
        ({"quant": tc.QuantConfig("w4a16", exclude="nothing")}, "matches no module"),
        ({"device": "nowhere"}, "cannot use the device"),
        ({"resume_dir": __file__}, "not a folder"),
        ({"parallel": tc.ParallelConfig(world_size=2, tensor_parallel_size=2)}, "one process"),
    ],
)
def test_bad_arguments_are_refused(language_model, arguments, message):
    with pytest.raises(tc.TensorcastError, match=message):
        tc.calibrate_model(language_model, **({"samples": token_ids()} | arguments))


def test_samples_that_do_not_fit_or_hold_nan_are_refused():
    (x,) = plain_inputs(128)
    with pytest.raises(tc.TensorcastError, match="fails on these samples"):
        tc.calibrate_model(plain_model(1), [x[:, :60]])
    x[7, 7] = torch.nan
    with pytest.raises(tc.TensorcastError, match=r"0\.wide\.weight holds NaN"):
        tc.calibrate_model(plain_model(1), [x])


@pytest.mark.slow
def test_the_benchmark_multiplies_out_its_layers(capsys):
    benchmark.main(["--tiny"])
    assert "36 layers, multiplied out" in capsys.readouterr().out
    timing = benchmark.Timing(2, total_s=20, tracing_s=4, steps_s={"rounding": [5, 3, 4, 2]}, peak_bytes=0)
    assert timing.projected_s(10) == 20 + 8 * (6 + 1)


@pytest.mark.slow
@pytest.mark.hub
def test_a_trained_model_diverges_less_than_half_as_much_as_by_rounding_to_nearest():
    from pydoc_data.topics import topics

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, num_hidden_layers=4)
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(topics["specialnames"], return_tensors="pt").input_ids
    rows = ids[0, : 9 * 256].view(9, 256)
    calibrated, nearest = errors(model, rows[:8], rows[8:], "w4a16")
    assert calibrated**2 < 0.5 * nearest**2
