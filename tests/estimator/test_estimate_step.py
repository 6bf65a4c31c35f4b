"""Estimates of a named model: one layer of each kind, traced once for all sizes, and kept on disk."""

import dataclasses
import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.cli import main
from tensorcast.config.hardware import find_hardware
from tensorcast.config.options import cost_options
from tensorcast.estimator import trace_cache, trace_store
from tensorcast.estimator.layers import keep_one_of_each
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.sizes import StepSizes, largest
from tensorcast.estimator.whole import estimate_whole_model
from tensorcast.hf.configs import build_model, find_config
from tests.helpers import ALTERNATING, SIZES, layout, run_python, tiny_config

H100 = {"hardware": "h100"}
THREE = {"num_hidden_layers": 3, "dtype": "bfloat16"}
SLIDING_AND_FULL = tiny_config(
    "gemma3_text", num_attention_heads=1, num_key_value_heads=1, head_dim=4, dtype="bfloat16"
)
DEEP = {
    "tied": (tiny_config("qwen3", **THREE), {"parallel": layout(2, 2, sequence_parallel=True)}),
    "globs": (tiny_config(**THREE), {"quant": tc.QuantConfig("fp8", exclude="*.0.mlp", kv_cache="int8")}),
    "windows": (tiny_config("gpt_oss", **THREE, layer_types=(ALTERNATING["layer_types"] * 2)[:3]), {}),
    "dense_first": (
        tiny_config("deepseek_v3", **THREE, first_k_dense_replace=1),
        {"parallel": layout(2, 1, expert_parallel_size=2)},
    ),
}


@pytest.fixture(scope="module")
def saved_config(tmp_path_factory):
    """A folder with a config. The tests that use it share one trace."""
    folder = tmp_path_factory.mktemp("model")
    tiny_config().save_pretrained(folder)
    return str(folder)


def calls(estimate):
    return {op.name: op.calls for op in estimate.ops}


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("globs", 1),
        ("windows", 9),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("tied", 6), ("dense_first", 1))),
    ],
)
def test_one_layer_of_each_kind_at_any_sizes_equals_the_whole_model_at_its_own(name, tokens, traced):
    config, options = DEEP[name]
    tc.estimate_step(config, batch=2, tokens=tokens, context=3, **H100, **options)
    step = StepSizes(5, tokens if tokens == 1 else 70, 90)
    quick = tc.estimate_step(config, **step._asdict(), **H100, **options)
    whole, _ = estimate_whole_model(ModelSpec(config.to_dict()), step, cost_options(H100 | options))
    assert traced == [1 if name == "tied" else 2]
    assert (calls(quick), quick.flops, quick.memory.weights) == (calls(whole), whole.flops, whole.memory.weights)
    assert (quick.latency_s, quick.bytes) == pytest.approx((whole.latency_s, whole.bytes), rel=1e-3)
    assert quick.memory.activations - 2**26 == pytest.approx(whole.memory.activations - 2**26, rel=0.15)
    assert quick.memory.kv_cache == whole.memory.kv_cache and quick.notes == whole.notes
    modules = [sorted(event["args"]["module"] for event in x.get_trace_events()) for x in (quick, whole)]
    assert modules[0] == modules[1]


@pytest.mark.slow
def test_a_ranks_share_of_a_small_batch_is_no_constant(traced):
    options = H100 | {"parallel": layout(2, 2, expert_parallel_size=2)}
    step = StepSizes(1, 1, 9)
    config = tiny_config("qwen3_moe")
    one, many = (tc.estimate_step(config, batch=batch, context=9, **options) for batch in (1, 40))
    whole, _ = estimate_whole_model(ModelSpec(config.to_dict()), step, cost_options(options))
    assert traced == [1] and one.flops == whole.flops and 40 * one.memory.kv_cache == many.memory.kv_cache


@pytest.mark.slow
def test_a_layout_that_shares_a_trace_is_estimated_as_from_its_own(traced, monkeypatch):
    def estimated(parallel):
        return tc.estimate_step(tiny_config("qwen3_moe"), tokens=5, parallel=parallel, **H100).to_dict()

    last = layout(4, 1, 2, 4, 2)
    *_, shared = map(estimated, (layout(4, 2, expert_parallel_size=4), last))
    trace_cache._model_traces.clear()
    monkeypatch.setattr(trace_store, "find", lambda *_: None)
    assert traced == [1] and estimated(last) == shared and traced == [1, 1]


@pytest.mark.slow
def test_a_window_is_credited_in_the_layers_that_have_one():
    events = tc.estimate_step(SLIDING_AND_FULL, context=99, **H100).get_trace_events()
    flops = [event["args"]["flops"] for event in events if event["name"] == "tensorcast.attention"]
    assert flops == [2 * keys * (4 + 4) for keys in (4, 100)]


def test_a_window_holds_only_its_tokens_and_the_static_cache_is_named():
    found = tc.estimate_step(SLIDING_AND_FULL, context=15, **H100)
    assert found.memory.kv_cache == 320 and "the whole length, which takes 512 B" in str(found)


@pytest.mark.slow
def test_another_size_or_gpu_needs_no_trace_and_another_model_or_scheme_does(traced):
    config = tiny_config(num_hidden_layers=40)
    first = tc.estimate_step(config, context=7, **H100)
    other = tc.estimate_step(config, batch=3, context=0, hardware="a100", engine="vllm")
    assert traced == [1] and calls(first)["tensorcast.attention"] == 40
    assert 8 * other.memory.kv_cache == 3 * first.memory.kv_cache
    wider = tc.estimate_step(tiny_config(num_hidden_layers=40, intermediate_size=128), context=7, **H100)
    quantized = tc.estimate_step(config, context=7, quant="w8a16", **H100)
    assert traced == [1, 1, 1] and quantized.memory.weights < first.memory.weights < wider.memory.weights


@pytest.mark.parametrize("order", [(1, 8), (8, 1)])
@pytest.mark.slow
def test_decode_and_prefill_never_take_each_others_trace(order, traced):
    found = {tokens: tc.estimate_step(tiny_config(), tokens=tokens, context=4, **H100) for tokens in order}
    assert traced == [1, 1] and found[8].flops > 6 * found[1].flops


@pytest.mark.slow
def test_a_new_process_reads_the_trace_without_torch_and_a_damaged_one_is_rebuilt(traced, tmp_path):
    tiny_config().save_pretrained(tmp_path)
    expected = tc.estimate_step(tmp_path, batch=9, context=20, **H100).to_dict()
    script = "import sys, tensorcast.cli as c; c.main(sys.argv[1:]); assert not {'torch', 'sympy'} & set(sys.modules)"
    flags = "--hardware", "h100", "--batch", "9", "--context", "20", "--json"
    assert json.loads(run_python("-c", script, "estimate", str(tmp_path), *flags).stdout) == json.loads(
        json.dumps(expected)
    )
    (entry,) = trace_store.ON_DISK.folder.iterdir()
    whole = entry.read_bytes()
    for count, damaged in enumerate((whole[:-9], whole.replace(b'"number",2]', b'"number",3]', 1)), 2):
        entry.write_bytes(damaged)
        trace_store._in_memory.clear()
        trace_cache._model_traces.clear()
        assert tc.estimate_step(tmp_path, batch=9, context=20, **H100).to_dict() == expected
        assert len(traced) == count and entry.read_bytes() != damaged


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_and_a_users_pass_change_no_result(traced, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORCAST_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="cannot write to its cache"):
        plain = tc.estimate_step(tiny_config(), **H100)
    visited = []
    tc.register_pass(visited.append, after="fuse", name="watch")
    try:
        assert tc.estimate_step(tiny_config(), **H100).latency_s == plain.latency_s and visited
    finally:
        tc.unregister_pass("watch")


@pytest.mark.slow
def test_a_registered_class_keeps_only_its_own_models_from_being_stored(traced, monkeypatch):
    registered = transformers.MODEL_FOR_CAUSAL_LM_MAPPING._extra_content
    monkeypatch.setitem(registered, transformers.Qwen2Config, transformers.Qwen2ForCausalLM)
    for family, count in ("llama", 1), ("llama", 1), ("qwen2", 2), ("qwen2", 3):
        tc.estimate_step(tiny_config(family), **H100)
        assert len(traced) == count


@pytest.mark.slow
def test_sizes_at_which_the_model_takes_another_path_are_traced_again(traced, monkeypatch):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x.cumsum(1) if x.shape[1] > 10 else x))
    found = [tc.estimate_step(tiny_config(), tokens=tokens, **H100) for tokens in (4, 10, 11, 50, 5)]
    assert [calls(x).get("aten.cumsum") for x in found] == [None, None, 2, 2, None] and len(traced) == 2


def test_a_model_with_a_graph_break_is_estimated_whole_and_says_so(traced, monkeypatch):
    head = transformers.LlamaForCausalLM
    forward = head.forward

    def broken(self, *args, past_key_values=None, **kwargs):
        print(end="")
        return forward(self, *args, past_key_values=past_key_values, **kwargs)

    monkeypatch.setattr(head, "forward", broken)
    found = tc.estimate_step(tiny_config(), **H100)
    assert calls(found)["tensorcast.attention"] == 2 and "captured whole for each estimate" in str(found)


@given(batch=st.integers(1, 6), context=st.integers(1, 400), percent=st.integers(1, 90))
def test_what_would_fit_fits_and_one_more_does_not(saved_config, batch, context, percent):
    def fits(**changes):
        return tc.estimate_step(saved_config, **sizes | changes, hardware=gpu).memory.fits

    sizes = {"batch": batch, "context": context}
    memory = tc.estimate_step(saved_config, **sizes, **H100).memory
    constant = memory.weights + 2**26 + memory.reserve.runtime
    room = constant + (memory.needed - constant) * percent // 100
    gpu = dataclasses.replace(find_hardware("h100"), memory=room)
    first, second, *_ = str(tc.estimate_step(saved_config, **sizes, hardware=gpu)).splitlines()
    assert "does not fit" in first
    for name, least in ("batch", 1), ("context", 0):
        most = int(second.partition(f"a {name} of ")[2].partition(",")[0] or least - 1)
        assert (most < least or fits(**{name: most})) and not fits(**{name: most + 1})


def test_the_command_leads_with_the_verdict_and_names_a_context_past_the_limit(saved_config, capsys):
    assert main(["estimate", saved_config, "--hardware", "h100", "--context", "4000000000", "--by", "module"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("Memory  does not fit") and "model.layers.*.self_attn" in out
    assert "The config allows 512 positions, and this step has 4000000001." in out


def test_yarn_extends_the_limit_of_positions():
    config = tiny_config()
    config.rope_parameters |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    within, past = (tc.estimate_step(config, context=context, hardware="h100").notes for context in (2047, 2048))
    assert not within and past == ["The config allows 2048 positions, and this step has 2049."]


def test_a_decoder_without_a_head_of_its_own_is_estimated_beside_its_vision_encoder():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLConfig(text_config=SIZES | {"rope_parameters": rope}, vision_config=vision)
    held = 2 * transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    config.dtype = config.text_config.dtype = "bfloat16"
    found = tc.estimate_step(config, context=5, **H100)
    assert found.complete and found.memory.weights == pytest.approx(held, rel=1e-4)
    assert calls(found)["tensorcast.attention"] == 2 and "for images or sound" in str(found)


@pytest.mark.slow
def test_a_size_that_equals_its_only_layers_number_is_not_renumbered(traced):
    config = tiny_config("qwen3_moe", **THREE, mlp_only_layers=[0, 1])
    step = StepSizes(2, 1, 4)
    whole, _ = estimate_whole_model(ModelSpec(config.to_dict()), step, cost_options(H100))
    assert tc.estimate_step(config, **step._asdict(), **H100).flops == whole.flops and traced == [2]


@pytest.mark.slow
def test_naming_no_scheme_keeps_the_declared_one_and_naming_none_drops_it():
    declared = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    config = tiny_config(num_hidden_layers=1, quantization_config=declared)
    kept, dropped = (
        tc.estimate_step(config, quant=tc.QuantConfig(*scheme, kv_cache="fp8"), **H100) for scheme in ((), ("none",))
    )
    assert "quantizes to" in str(kept) and "quantizes to" not in str(dropped)
    assert kept.memory.weights < dropped.memory.weights and kept.memory.kv_cache == dropped.memory.kv_cache


@pytest.mark.slow
def test_layers_that_test_their_own_number_are_each_estimated(monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaAttention

    config = tiny_config(**THREE, vocab_size=77)
    attend = LlamaAttention.forward
    whole = tc.estimate_step(config, **H100).flops

    def forward(self, *args, **kwargs):
        output, weights = attend(self, *args, **kwargs)
        return (self.o_proj(output) if self.layer_idx % 2 == 1 else output), weights

    monkeypatch.setattr(LlamaAttention, "forward", forward)
    config = tiny_config(**THREE, vocab_size=77, rms_norm_eps=1e-4)  # so that the cached trace is not used
    assert tc.estimate_step(config, **H100).flops == whole + 2 * 64 * 64


@given(st.integers(0, 50), st.integers(0, 60), st.integers(1, 50))
def test_the_search_finds_the_largest_size_that_fits(least, limit, extent):
    sizes = [size for size in range(least, least + extent) if size <= limit]
    assert largest(lambda size: size <= limit, least, least + extent) == max(sizes, default=None)


@pytest.mark.slow
@pytest.mark.parametrize("features", [{"hidden_size_per_layer_input": 8}, {"num_kv_shared_layers": 2}])
def test_a_model_whose_layers_have_embeddings_or_share_caches_is_priced_as_paged(features):
    fields = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 101, "global_head_dim": 32} | features
    config = tiny_config("gemma4_text", num_hidden_layers=6, layer_types=ALTERNATING["layer_types"] * 3, **fields)
    found = tc.estimate_serving(config, batch=2, input_len=16, output_len=4, **H100)
    assert found.complete and not [note for note in found.notes if "static cache" in note]


@pytest.mark.parametrize(("embedding_size", "is_cut"), [(0, True), (8, False)])
def test_only_layers_without_embeddings_of_their_own_are_cut_to_one_of_each_kind(embedding_size, is_cut):
    fields = {"hidden_size_per_layer_input": embedding_size, "layer_types": ALTERNATING["layer_types"] * 3}
    model = build_model(tiny_config("gemma4_text", num_hidden_layers=6, **fields), "meta")
    keep_one_of_each(model, None)
    assert (len(model.model.layers) < 6) == is_cut


def test_the_first_layers_of_a_model_keep_only_their_own_overrides():
    config = find_config("gemma-4-26B-A4B", 6)
    assert list(type(config).from_dict(config.to_dict()).to_dict()["per_layer_config"]) == ["5"]
