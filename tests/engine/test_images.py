"""Prompts with images give transformers' tokens, in any batch and chunking, and after preemption and prefix hits."""

import copy
import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.engine.images import Image, PromptImages
from tensorcast.hf import vision
from tensorcast.hf.introspection import forward_parameters
from tests.helpers import tiny_model
from tests.vision_models import IMAGE, image_prompt, reference, vision_model

pytestmark = pytest.mark.keeps_compiled
TOKENS = 6
SLOW = pytest.mark.slow


@functools.cache
def shared(family, device="cpu"):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return vision_model(family).to(device)


def mixed_prompts(family):
    layouts = [(3, (2, 3), 2), ((3, 2), 1, (1, 2), 9), (7,), (11, (3, 3)), ((1, 1), (2, 2), 1)]
    return [image_prompt(family, *parts) for parts in layouts]


def assert_matches(model, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        tokens, logprobs = reference(model, prompt, len(result))
        assert list(result) == tokens
        found = [row[token] for row, token in zip(result.logprobs, result, strict=True)]
        assert found == pytest.approx(logprobs, abs=2e-4)


def count_tower_runs(monkeypatch):
    runs = []
    original = vision.image_features
    monkeypatch.setattr(vision, "image_features", lambda *args: runs.append(1) or original(*args))
    return runs


def run(engine, *prompts):
    """Return each prompt's outputs, joined into its last."""
    params = tc.SamplingParams(max_new_tokens=TOKENS, temperature=0, logprobs=0)
    results = {engine.add(prompt, params): None for prompt in prompts}
    while engine.has_work():
        for output in engine.step():
            earlier = results[output.request]
            if earlier is not None:
                output.tokens[:0], output.logprobs[:0] = earlier.tokens, earlier.logprobs
            results[output.request] = output
    return list(results.values())


def assert_engine_matches(model, engine, *prompts):
    for prompt, output in zip(prompts, run(engine, *prompts), strict=True):
        tokens, logprobs = reference(model, prompt, TOKENS)
        assert output.tokens == tokens
        assert [row[token] for row, token in zip(output.logprobs, tokens, strict=True)] == pytest.approx(
            logprobs, abs=2e-4
        )


@pytest.mark.filterwarnings("error:tensorcast cannot page")
@pytest.mark.parametrize(
    "family", ["qwen3_vl", *(pytest.param(name, marks=SLOW) for name in ("gemma3", "gemma4", "qwen3_5", "llava"))]
)
def test_generate_matches_transformers_in_any_chunking(family, device, monkeypatch):
    model, prompts = shared(family, device), mixed_prompts(family)
    runs = count_tower_runs(monkeypatch)
    expected = None
    for sizes in (
        {},
        {"prefill_chunk": 1},
        {"prefill_chunk": 5, "max_batch": 3},
        {"prefill_chunk": 10, "cache_tokens": 48},
    ):
        runs.clear()
        results = tc.generate(model, prompts, TOKENS, logprobs=0, block_size=4, **sizes)
        assert len(runs) == 6  # once for each image
        if expected is None:
            assert_matches(model, prompts, results)
            expected = results
        assert results == expected
        for result, first in zip(results, expected, strict=True):
            assert result.logprobs == [pytest.approx(row, abs=2e-4) for row in first.logprobs]


@pytest.mark.parametrize("family", ["qwen3_vl", *(pytest.param(name, marks=SLOW) for name in ("gemma3", "qwen3_5"))])
def test_the_prefix_cache_tells_images_apart_and_skips_their_tower(family, monkeypatch):
    model = copy.deepcopy(shared(family))  # its `generate` may change its attributes, which would empty the cache
    engine = tc.Engine(shared(family), max_batch=2, cache_tokens=256, prefill_chunk=7, block_size=4)
    longer = image_prompt(family, 4, (2, 2), 5, (2, 2), 3)
    first = {name: x[:, :15] if x.shape == (1, 24) else x[: len(x) // 2] for name, x in longer.items()}
    other = first | {"pixel_values": torch.randn_like(first["pixel_values"])}
    runs = count_tower_runs(monkeypatch)
    for prompt, cached, tower_runs in (first, 0, 1), (first, 12, 0), (longer, 12, 1), (other, 4, 1):
        before = engine.stats.cached_tokens
        runs.clear()
        assert_engine_matches(model, engine, prompt)
        assert (engine.stats.cached_tokens - before, len(runs)) == (cached, tower_runs)


def test_image_features_serve_only_requests_with_the_same_cache_salt(monkeypatch):
    engine = tc.Engine(shared("qwen3_vl"), max_batch=2, cache_tokens=256, prefix_cache=False)
    prompt = image_prompt("qwen3_vl", 4, (2, 2), 5)
    runs = count_tower_runs(monkeypatch)
    for salt, tower_runs in ("a", 1), ("a", 1), ("b", 2), ("", 3), ("b", 3):
        engine.add(prompt, tc.SamplingParams(max_new_tokens=1), cache_salt=salt)
        while engine.has_work():
            engine.step()
        assert len(runs) == tower_runs


@SLOW
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_padded_steps_run_ahead_and_recover_from_preemption(family, as_on_gpu):
    model = vision_model(family).to(as_on_gpu)
    engine = tc.Engine(model, max_batch=4, cache_tokens=44, prefill_chunk=9, block_size=2)
    prompts = [image_prompt(family, *parts) for parts in [(1, (3, 3)), (2, (2, 3), 1), ((2, 2), 3), (9,)] * 2]
    assert_engine_matches(model, engine, *prompts)
    assert engine.stats.preemptions > 0
    assert tc.reports()[-1].replays > 0


@SLOW
def test_a_changed_tower_empties_the_prefix_cache():
    model = shared("qwen3_vl")
    engine = tc.Engine(model, max_batch=2, cache_tokens=64, block_size=4)
    prompt = image_prompt("qwen3_vl", 2, (3, 3), 4)
    run(engine, prompt)
    with torch.no_grad():
        model.model.visual.merger.linear_fc2.weight.neg_()
    assert_engine_matches(model, engine, prompt)
    assert engine.stats.cached_tokens == 0


@SLOW
def test_an_engine_follows_an_adapter_on_the_tower_alone():
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(r=4, target_modules=["qkv", "linear_fc2"], init_lora_weights=False)
    model = peft.get_peft_model(vision_model("qwen3_vl"), adapter).eval()
    engine = tc.Engine(model, max_batch=2, cache_tokens=64, block_size=4)
    prompt = image_prompt("qwen3_vl", 2, (3, 3), 4)
    assert_engine_matches(model, engine, prompt)
    with model.disable_adapter():
        assert_engine_matches(model, engine, prompt)
        assert engine.stats.cached_tokens == 0


@SLOW
def test_a_request_whose_tower_fails_ends_alone():
    model = shared("qwen3_vl")
    engine = tc.Engine(model, max_batch=2, cache_tokens=64, block_size=4)
    good = image_prompt("qwen3_vl", 2, (2, 2), 3)
    bad = good | {"pixel_values": good["pixel_values"][:, :-1]}
    failed, answered = run(engine, bad, good)
    assert failed.finish == "error" and "the vision tower fails on an image" in failed.error
    assert answered.tokens == reference(model, good, TOKENS)[0]


def without(name):
    return lambda prompt: {key: value for key, value in prompt.items() if key != name}


def changed(name, change):
    return lambda prompt: prompt | {name: change(prompt.get(name))}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without("input_ids"), "a processor's output with input_ids"),
        (without("pixel_values"), "has image_grid_thw but no pixel_values"),
        (without("image_grid_thw"), "needs image_grid_thw"),
        (without("mm_token_type_ids"), "does not take prompt 0.*mm_token_type_ids"),
        (changed("input_ids", lambda ids: ids.repeat(2, 1)), "is a batch of 2"),
        (changed("input_ids", lambda ids: ids[:, 1:]), "entries in its attention_mask"),
        (changed("input_ids", lambda ids: ids.masked_fill(ids == IMAGE, 5)), "no token 100"),
        (changed("input_ids", lambda ids: ids.index_fill(1, torch.tensor([3]), 5)), "3 image tokens where .* 4"),
        (changed("pixel_values", lambda pixels: pixels[1:]), "does not describe the 15 patches"),
        (changed("pixel_values", lambda pixels: pixels / 0), "must be finite floats"),
        (changed("pixel_values", lambda _: "cat.png"), "pixel_values of prompt 0 must be a tensor"),
        (changed("pixel_values_videos", lambda _: torch.ones(2, 2)), "only images are supported"),
        (changed("captions", lambda _: torch.ones(1)), "which the model does not take"),
    ],
)
def test_a_bad_prompt_is_an_error_that_names_the_cause(edit, message):
    with pytest.raises(tc.TensorcastError, match=message):
        tc.generate(shared("qwen3_vl"), [edit(image_prompt("qwen3_vl", 2, (2, 2), 1))])


def test_a_model_without_a_tower_refuses_images():
    with pytest.raises(tc.TensorcastError, match="has no vision tower"):
        tc.generate(tiny_model(), [image_prompt("llava", 2, (2, 2))])


def test_padding_is_dropped():
    model, prompt = shared("qwen3_vl"), image_prompt("qwen3_vl", 2, (2, 2), 1)
    per_token = ("input_ids", "attention_mask", "mm_token_type_ids")
    padded = prompt | {name: [[0, 0, *prompt[name][0].tolist()]] for name in per_token}
    assert_matches(model, [prompt], tc.generate(model, [padded], TOKENS, logprobs=0, block_size=4))


@SLOW
def test_an_engine_refuses_an_image_that_no_chunk_holds():
    engine = tc.Engine(shared("gemma3"), max_batch=2, cache_tokens=64, prefill_chunk=3, block_size=4)
    with pytest.raises(tc.TensorcastError, match="prefill_chunk must be at least"):
        engine.add(image_prompt("gemma3", 2, (2, 2)))


@SLOW
def test_other_attention_around_images_runs_through_transformers():
    model, prompt = shared("paligemma"), image_prompt("paligemma", (2, 2), 3)
    with pytest.warns(UserWarning, match="cannot page this model.* it has images, and "):
        assert_matches(model, [prompt], tc.generate(model, [prompt], TOKENS, logprobs=0))


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("ovis2", "they change the embeddings of other tokens"),
        ("gemma4_unified", "its sliding window is another one within an image"),
        ("hunyuan_vl", "its RoPE has other positions"),
        ("fuyu", "the model has no vision tower whose features replace"),
    ],
)
def test_a_model_that_does_more_for_an_image_than_the_step_runs_through_transformers(family, cause):
    model, prompt = shared(family), image_prompt(family, 2, (3, 3), 3)
    if family == "fuyu" and "pixel_values" not in forward_parameters(model):
        pytest.skip("this release has another name for its pixels")
    with pytest.warns(UserWarning, match=f"cannot page this model.* it has images, and {cause}"):
        assert_matches(model, [prompt], tc.generate(model, [prompt], 2, logprobs=0))


def test_images_that_see_later_images_run_through_transformers(monkeypatch):
    def one_block(token_types, device=None):
        return token_types - 1

    monkeypatch.setattr("transformers.models.gemma3.modeling_gemma3.get_block_sequence_ids_for_mask", one_block)
    model, prompt = shared("gemma3"), image_prompt("gemma3", (2, 2), 1, (2, 2), 2)
    with pytest.warns(UserWarning, match="see later ones outside their own image"):
        assert_matches(model, [prompt], tc.generate(model, [prompt], 2, logprobs=0))


@given(st.lists(st.integers(1, 6), min_size=2, max_size=6), st.integers(1, 30), st.integers(0, 8), st.data())
def test_no_chunk_ends_inside_an_image_whose_tokens_see_each_other(lengths, wanted, room, data):
    edges = np.cumsum([0, *lengths])
    images = [Image(np.arange(*edges[index : index + 2]), {}, b"") for index in range(1, len(lengths), 2)]
    start = data.draw(st.integers(0, int(edges[-1]) - 1))
    count = PromptImages({}, images, bidirectional=frozenset(["any"])).fit_chunk(start, wanted, room)
    assert count <= max(wanted, room)
    assert count or room < 6
    assert not count or not any(image.start < start + count < image.stop for image in images)
