"""Pipelined language models give the whole model's logits and tokens. Their ranks are threads."""

import copy
import functools
import itertools
import random

import pytest
import torch

import tensorcast as tc
from tensorcast.checkpoints.weights import StoredWeight
from tensorcast.distributed import groups
from tensorcast.distributed.cuda_graph_sync import CAPTURE, EAGER
from tensorcast.engine.core import EngineCore
from tensorcast.hf.caches import cache_keyword, static_cache
from tensorcast.hf.tokenizer import load_tokenizer
from tensorcast.testing import assert_matches_eager, run_ranks
from tests.helpers import (
    ALTERNATING,
    CLOSE,
    each_alone,
    greedy,
    padded_batch,
    random_prompts,
    tiny_model,
)
from tests.hybrids import hybrid_model
from tests.vision_models import image_prompt, reference, vision_model

LOGITS = {"output_logits": True, "return_dict_in_generate": True}
SLOW = pytest.mark.slow


def pipeline(stages=2, tp=1, ep=1, **more):
    return tc.ParallelConfig(pipeline_parallel_size=stages, tensor_parallel_size=tp, expert_parallel_size=ep, **more)


def on_ranks(model, parallel, function, **options):
    """Return what `function` gives for each rank's prepared copy of a model."""
    prepare = functools.partial(tc.prepare, parallel=parallel, **options)
    return run_ranks(parallel.world_size, lambda _: function(prepare(copy.deepcopy(model))))


def held_layers(model):
    names = [name for name, weight in model.named_parameters() if not weight.is_meta]
    return sorted({int(name.split(".")[2]) for name in names if name.split(".")[1] in ("layers", "h")})


def assert_same_generation(model, parallel, whole=None, **options):
    """Compare transformers' loop and the engine. Return each rank's layers."""
    whole = whole or model
    (ids, mask), prompts = padded_batch(), random_prompts(9, 1, 20, 4)
    expected = greedy(whole, ids, mask, 3, **LOGITS)
    tokens = each_alone(whole, prompts, 5) if whole is model else tc.generate(whole, prompts, 5)

    def check(own):
        found = greedy(own, ids, mask, 3, **LOGITS)
        torch.testing.assert_close(found.logits, expected.logits, **CLOSE)
        assert tc.generate(own, prompts, 5, prefill_chunk=7) == tokens
        engine_step = tc.reports(own)[-1]
        assert engine_step.applied["pipeline"] and not engine_step.count("tensorcast.broadcast")
        return held_layers(own)

    return on_ranks(model, parallel, check, **options)


def shared_cache_model(**fields):
    fields |= {"vocab_size_per_layer_input": 101, "global_head_dim": 32, "layer_types": ALTERNATING["layer_types"] * 3}
    return tiny_model("gemma4_text", num_hidden_layers=6, sliding_window=4, **fields)


def test_two_stages_with_a_tied_head_generate_the_same_tokens():
    model, prompts = tiny_model("qwen3"), random_prompts(9, 1, 4)
    expected = each_alone(model, prompts, 4)
    found = on_ranks(model, pipeline(), lambda own: (tc.generate(own, prompts, 4), held_layers(own)))
    assert found == [(expected, [0]), (expected, [1])]


@SLOW
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gpt2"])
def test_each_family_matches_in_two_stages(family):
    assert assert_same_generation(tiny_model(family), pipeline()) == [[0], [1]]


@SLOW
@pytest.mark.parametrize("family", ["mamba2", "zamba2", "lfm2"])
def test_each_hybrid_matches_in_two_stages(family):
    model, prompts = hybrid_model(family), random_prompts(9, 1, 20)
    expected = each_alone(model, prompts, 4)
    assert on_ranks(model, pipeline(), lambda own: tc.generate(own, prompts, 4, prefill_chunk=7)) == [expected] * 2


@SLOW
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_recurrent_states_stay_right_in_the_caches_of_transformers(family):
    assert_same_generation(hybrid_model(family), pipeline())


@SLOW
@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("qwen3", pipeline(tp=2, embedding_parallel="row", sequence_parallel=True)),
        ("qwen3_moe", pipeline(tp=2, ep=2)),
        ("deepseek_v3", pipeline(ep=2)),
    ],
)
def test_stages_combine_with_tensor_and_expert_parallelism(family, parallel):
    layers = assert_same_generation(tiny_model(family, num_hidden_layers=3), parallel)
    assert layers == [[0, 1], [0, 1], [2], [2]]


@SLOW
def test_sequence_parallelism_needs_one_graph_for_steps_with_fewer_tokens_than_ranks():
    """A pipeline's steps are small, and so are those of a lone request."""
    model, prompts = tiny_model("qwen3"), random_prompts(9)
    expected = each_alone(model, prompts, 4)

    def check(own):
        return tc.generate(own, prompts, 4, prefill_chunk=7), len(tc.reports(own))

    assert on_ranks(model, pipeline(1, tp=4, sequence_parallel=True), check) == [(expected, 1)] * 4


@SLOW
def test_dp_ranks_that_share_experts_have_texts_of_their_own():
    """The first stage is dense, so only the second has anything to exchange."""
    model, prompts = tiny_model("qwen3_moe", mlp_only_layers=[0]), random_prompts(9, 1, 20, 5)
    parallel = pipeline(ep=2, world_size=4)
    work = [(prompts, 7), (prompts[3:], 2)]
    expected = [each_alone(model, *job) for job in work]

    def check(own):
        dp_rank = parallel.dp_rank_of(groups.rank())
        assert tc.generate(own, *work[dp_rank], prefill_chunk=7) == expected[dp_rank]
        assert tc.generate(own, prompts[:dp_rank], 2) == [expected[0][0][:2]][:dp_rank]
        assert each_alone(own, work[dp_rank][0][-1:], work[dp_rank][1]) == expected[dp_rank][-1:]
        return tc.reports(own)[-1].count("tensorcast.all_to_all")

    assert on_ranks(model, parallel, check) == [0, 0, 2, 2]


@SLOW
@pytest.mark.parametrize(
    ("parallel", "has_counts"), [(pipeline(tp=2, ep=2), [False, False, True, True]), (pipeline(ep=2), [True] * 4)]
)
def test_a_dense_stage_and_one_with_experts_agree_on_cuda_graphs(parallel, has_counts, monkeypatch):
    """Only ranks on NCCL agree, so the test asks for what those would use."""
    monkeypatch.setattr("tensorcast.lowering.step.uses_nccl", lambda: True)

    def agree(own):
        step = tc.Engine(own, max_batch=2, cache_tokens=32)._core.runner.step.compiled
        mode, _ = step.cuda_graph_sync().agree(EAGER if groups.rank() == 3 else CAPTURE)
        return step.counts is not None, mode

    found = on_ranks(tiny_model("qwen3_moe", mlp_only_layers=[0]), parallel, agree)
    assert found == [(own, EAGER) for own in has_counts]


@SLOW
@pytest.mark.parametrize("quant", ["nvfp4_w4a16", tc.QuantConfig("w4a16", head="refined", kv_cache="fp8")])
def test_a_quantized_model_matches_the_whole_quantized_one(quant):
    model = tiny_model("qwen3", num_hidden_layers=3)
    whole = tc.prepare(copy.deepcopy(model), quant=quant)
    assert assert_same_generation(model, pipeline(), whole, quant=quant) == [[0, 1], [2]]


@SLOW
def test_layers_that_share_a_cache_stay_in_one_stage():
    model = shared_cache_model(hidden_size_per_layer_input=8, num_kv_shared_layers=2)
    assert assert_same_generation(model, pipeline(3)) == [[0], [1], [2, 3, 4, 5]]
    with pytest.raises(tc.TensorcastError, match=r"share a KV cache must stay together.*sizes up to 3 work"):
        on_ranks(model, pipeline(4), held_layers)


@SLOW
@pytest.mark.parametrize("is_static", [False, True])
def test_a_callers_cache_is_whole_on_every_rank(is_static):
    model, ids = tiny_model("qwen3"), torch.randint(101, (2, 5))

    def check(_):
        cache = static_cache(model, 2, 8) if is_static else model(ids[:, :2]).past_key_values
        for tokens in ids[:, :4], ids[:, 4:]:
            kwargs = {cache_keyword(model): cache, "output_hidden_states": True}
            report = assert_matches_eager(model, tokens, kwargs=kwargs, parallel=pipeline(), **CLOSE)
        return report.count("tensorcast.broadcast")

    assert min(run_ranks(2, check)) >= 5  # the logits, and each layer's keys and values


@SLOW
def test_beam_search_and_sampling_agree_on_all_stages():
    model, (ids, mask), prompts = tiny_model(), padded_batch(), random_prompts(3, 8, 5)
    settings = {"temperature": 1.5, "seed": 3, "repetition_penalty": 1.3, "logprobs": 2, "prompt_logprobs": 1}
    beams, drawn = greedy(model, ids, mask, 3, num_beams=2), tc.generate(model, prompts, 6, **settings)

    def check(own):
        assert torch.equal(greedy(own, ids, mask, 3, num_beams=2), beams)
        found = tc.generate(own, prompts, 6, **settings)
        assert found == drawn
        for result, expected in zip(found, drawn, strict=True):
            rows = zip(result.logprobs + result.prompt_logprobs, expected.logprobs + expected.prompt_logprobs)  # noqa: B905
            assert all(row == pytest.approx(other, abs=2e-4) for row, other in rows)
        with pytest.raises(tc.TensorcastError, match="its own heads and layers"):
            greedy(own, ids, mask, 1, **LOGITS)[cache_keyword(own)].layers[1 - groups.rank()].keys.sum()
        return tc.generate(own, prompts, 6, temperature=2.0)

    first, second = on_ranks(model, pipeline(), check)
    assert first == second


@SLOW
@pytest.mark.parametrize("stages", [2, 3])
def test_the_engine_keeps_a_step_in_flight_for_each_stage(stages, monkeypatch):
    model, prompts = tiny_model("qwen3", num_hidden_layers=stages), random_prompts(9, 1, 20, 4, 6, 3)
    expected, scores = each_alone(model, prompts, 8), tc.score(model, prompts[2:4])
    depths = []
    collect = EngineCore.collect
    monkeypatch.setattr(EngineCore, "collect", lambda core: depths.append(len(core._in_flight)) or collect(core))

    def serve(own):
        engine = tc.Engine(own, max_batch=6, cache_tokens=56, prefill_chunk=7, block_size=4)
        tokens = {engine.add(prompt, tc.SamplingParams(max_new_tokens=8, temperature=0)): [] for prompt in prompts}
        while engine.has_work():
            for output in engine.step():
                tokens[output.request] += output.tokens
        assert list(tokens.values()) == expected and engine.stats.preemptions
        assert tc.score(own, prompts[2:4], block_size=4) == [pytest.approx(row, abs=2e-4) for row in scores]
        depths.clear()  # that cache had room for too few requests to fill the stages
        assert tc.generate(own, prompts, 8, block_size=4) == expected
        return engine._core.runner.layout.block_bytes()

    one_layer = 2 * 2 * 16 * 4 * 4  # keys and values, heads, head size, tokens, bytes
    assert on_ranks(model, pipeline(stages), serve) == [[one_layer]] * stages
    assert max(depths) == stages and depths.count(stages) > len(depths) / 2


def random_request(draw):
    prompt = [5] * draw.choice([0, 8]) + draw.choices(range(2, 101), k=draw.randint(1, 12))
    return prompt, tc.SamplingParams(
        max_new_tokens=draw.randint(1, 9),
        temperature=draw.choice([0, 2.0]),
        seed=draw.randrange(100),
        frequency_penalty=draw.choice([None, 1.5]),
        repetition_penalty=draw.choice([None, 1.4]),
        logprobs=1,
        stop_strings=draw.choice([None, ["7", "3 w"]]),
    )


def serve_at_random(model, tokenizer, seed, aborts):
    """Add a request every other step. Return each one's tokens, their logprobs and the reason for its end."""
    draw = random.Random(seed)
    waiting = [random_request(draw) for _ in range(8 + 6 * seed)]
    engine = tc.Engine(model, max_batch=4, cache_tokens=48, prefill_chunk=7, block_size=4, tokenizer=tokenizer)
    outputs = {}
    for step in itertools.count():
        if waiting and step % 2 == 0:
            outputs[engine.add(*waiting.pop())] = []
        if aborts and step % 7 == 3:
            engine.abort(draw.choice(list(outputs)[-3:]))
        if not (engine.has_work() or waiting):
            break
        for output in engine.step():
            outputs[output.request].append(output)
    return [
        (
            [(token, row[token]) for x in own for token, row in zip(x.tokens, x.logprobs or (), strict=True)],
            own[-1].finish,
        )
        for own in outputs.values()
    ]


@SLOW
def test_requests_come_and_go_while_dp_ranks_share_the_experts_of_each_stage(folder):
    model, parallel = tiny_model("qwen3_moe"), pipeline(ep=2)
    tokenizer = load_tokenizer(folder)
    expected = [serve_at_random(model, tokenizer, seed, aborts=False) for seed in (0, 1)]
    found = on_ranks(model, parallel, lambda own: serve_at_random(own, tokenizer, groups.rank() % 2, aborts=True))
    assert found[:2] == found[2:]
    assert {finish for results in found for _, finish in results} == {"abort", "length", "stop"}
    for results, whole in zip(found[:2], expected, strict=True):
        for (tokens, finish), (all_tokens, whole_finish) in zip(results, whole, strict=True):
            assert finish in ("abort", whole_finish)
            torch.testing.assert_close(tokens, all_tokens[: len(tokens)] if finish == "abort" else all_tokens, **CLOSE)


@SLOW
@pytest.mark.parametrize("quant", [None, "w4a16"])
def test_a_rank_reads_only_its_own_weights_from_a_checkpoint(quant, tmp_path, monkeypatch):
    model, prompts = tiny_model("qwen3", num_hidden_layers=3), random_prompts(5, 9)
    tc.save(tc.prepare(model, quant=quant), tmp_path / "model")
    expected = tc.generate(model, prompts, 4)
    read = [set(), set(), set()]
    for name in "values", "quantized":
        method = getattr(StoredWeight, name)
        counted = lambda weight, method=method: read[groups.rank()].add(weight.name) or method(weight)  # noqa: E731
        monkeypatch.setattr(StoredWeight, name, counted)

    def check(_):
        own = tc.load(tmp_path / "model", parallel=pipeline(3))
        assert tc.generate(own, prompts, 4) == expected
        with pytest.raises(tc.TensorcastError, match="only its part of the weights"):
            tc.save(own, tmp_path / "stage")

    for _ in "traced", "stored":
        run_ranks(3, check)
    owners = [{".".join(name.split(".")[1:3]) for name in names} for names in read]
    assert owners == [
        {"embed_tokens.weight", "layers.0"},
        {"layers.1"},
        {"layers.2", "norm.weight", "embed_tokens.weight"},
    ]


@SLOW
def test_images_enter_at_the_first_stage():
    family = "qwen3_vl"
    model, prompts = vision_model(family), [image_prompt(family, 3, (2, 3), 2), image_prompt(family, 7)]
    expected = [reference(model, prompt, 4)[0] for prompt in prompts]
    assert on_ranks(model, pipeline(), lambda own: tc.generate(own, prompts, 4)) == [expected] * 2


@SLOW
def test_more_stages_than_layers_are_refused():
    with pytest.raises(tc.TensorcastError, match="needs as many layers, and this model has 2; sizes up to 2 work"):
        on_ranks(tiny_model(), pipeline(3), held_layers)
