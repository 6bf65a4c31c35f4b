"""Speculative decoding gives the tokens of the plain engine, whatever is drafted."""

import copy
import gc
import itertools
import math
import random
import weakref
from collections import Counter

import pytest
import torch

import tensorcast as tc
from tensorcast.engine import core
from tensorcast.engine.paged_forward import POSITIONS, REQ_INDICES
from tensorcast.engine.speculation.drafter import Drafter
from tensorcast.engine.speculation.reference import draft_ngrams, slots_of
from tensorcast.engine.speculation.sampler import VerifyingSampler
from tensorcast.kernels.speculation_state import NO_DRAFT, Texts
from tensorcast.testing import run_ranks
from tensorcast.utils.errors import TensorcastError
from tests.engine import test_constraints
from tests.engine.drafting import ScriptedDrafter, drafting_with, fixed, scripted
from tests.engine.test_attention_variants import SPARSE, alibi_model, long_rope_model
from tests.engine.test_engine import Results, run, step_with_interrupt, tokens_of
from tests.helpers import CLOSE, each_alone, layout, random_prompts, slow_except, tiny_model, varied_model
from tests.hybrids import HYBRIDS, hybrid_model
from tests.vision_models import image_prompt, vision_model

pytestmark = [pytest.mark.keeps_compiled, pytest.mark.filterwarnings("error:tensorcast cannot page")]
CRAMPED = {"max_batch": 3, "cache_tokens": 52, "prefill_chunk": 7, "block_size": 4}
SMALL = {"max_batch": 4, "cache_tokens": 512}
GROWING = ["gemma3_text", "deepseek_v3", "gpt_oss", "qwen3_5_text", "nemotron_h", "lfm2"]
BOUNDED = ["mistral", "llama4_text", "mamba2"]  # their caches do not grow with a text


@pytest.fixture
def runs_ahead(monkeypatch):
    monkeypatch.setattr(core, "STEPS_IN_FLIGHT", {"cpu": 2, "cuda": 2})


def varied(family):
    if family in HYBRIDS:
        return hybrid_model(family)
    model = tiny_model(family, tie_word_embeddings=False)
    model.get_input_embeddings().weight.data.normal_()
    return model


def results_of(engine, prompts, all_params):
    requests = [engine.add(prompt, params) for prompt, params in zip(prompts, all_params, strict=True)]
    results = Results(engine).drain()
    return [results[request] for request in requests]


def assert_as_plain(model, prompts, all_params, tokens=3, atol=CLOSE["atol"], **sizes):
    """Check that mostly right drafts change no token, end or logprob. Return the engine's stats."""
    expected = results_of(tc.Engine(model, **sizes), prompts, all_params)
    prompt_ids = [prompt if isinstance(prompt, list) else prompt["input_ids"][0].tolist() for prompt in prompts]
    with scripted(prompt_ids, [result.tokens for result in expected]):
        engine = tc.Engine(model, speculative=fixed(tokens), **sizes)
    for found, wanted in zip(results_of(engine, prompts, all_params), expected, strict=True):
        assert (found.tokens, found.finish, found.error) == (wanted.tokens, wanted.finish, wanted.error)
        assert found.logprobs == [pytest.approx(row, abs=atol) for row in wanted.logprobs]
        assert (found.prompt or []) == [pytest.approx(row, abs=atol) for row in wanted.prompt or []]
    stats = engine.stats
    assert 0 < stats.accepted < stats.drafted and stats.free_blocks == stats.total_blocks
    return stats


def greedy_params(count, new_tokens):
    return [tc.SamplingParams(max_new_tokens=new_tokens, temperature=0, logprobs=0)] * count


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5]),  # the longest match
        ([2, 3, 2, 4, 5, 6, 2], [4, 5, 6]),  # of equal ones, the latest
        ([7, 1, 2, 1], [2, 1, 2]),  # past the text's end, it repeats
        ([1, 2, 3], [NO_DRAFT] * 3),
        ([1], [NO_DRAFT] * 3),
    ],
)
def test_an_ngram_draft_is_what_followed_the_texts_end_before(text, drafts):
    texts = Texts.allocate(2, 16, 3, torch.device("cpu"))
    texts.token_ids[1] = torch.tensor([*text, *[text[-1]] * (17 - len(text))])
    texts.lengths[1] = len(text)
    draft_ngrams(torch.tensor([1]), texts, 17)
    assert texts.drafts[1].tolist() == drafts


def test_ngrams_give_the_greedy_tokens_in_an_engine_and_in_generate(shared_model):
    prompts = random_prompts(9, 1, 30)
    expected = each_alone(shared_model, prompts, 40)
    engine = tc.Engine(shared_model, speculative=fixed(), **SMALL)
    assert tokens_of(engine, prompts, 40) == expected
    assert 0 < engine.stats.accepted < engine.stats.drafted and engine.stats.generated_tokens == 120

    calls = []
    for speculative in fixed(), fixed(), None, "ngram":
        calls.clear()
        found = tc.generate(shared_model, prompts, 40, speculative=speculative, on_token=lambda *x: calls.append(x))
        assert found == expected
        first_calls = [call[1:] for call in calls if call[0] == 0]
        assert first_calls == list(zip(expected[0], [False] * 39 + [True], strict=True))


def test_right_drafts_give_as_many_tokens_a_step_and_stop_at_a_stop_token(shared_model):
    prompts = random_prompts(9)
    (expected,) = each_alone(shared_model, prompts, 14)
    with scripted(prompts, [expected], errors=0):
        engine = tc.Engine(shared_model, speculative=fixed(4), **SMALL)
    engine.add(prompts[0], tc.SamplingParams(max_new_tokens=14))
    assert [engine.step()[0].tokens for _ in range(4)] == [expected[:1], expected[1:6], expected[6:11], expected[11:]]
    assert (engine.stats.drafted, engine.stats.accepted, engine.has_work()) == (10, 10, False)

    (result,) = run(engine, prompts, 14, stop_tokens=[expected[3]])
    assert (result.tokens, result.finish) == (expected[: expected.index(expected[3]) + 1], "stop")


def random_params(rng):
    options = {
        "top_k": 8,
        "top_p": 0.8,
        "min_p": 0.05,
        "repetition_penalty": 1.3,
        "presence_penalty": -2,
        "frequency_penalty": 0.7,
        "logit_bias": {7: 3.0, 8: 3.0, 9: -math.inf},
        "min_new_tokens": 6,
        "stop_tokens": [7, 20],
        "logprobs": 2,
        "prompt_logprobs": 1,
    }
    given = {name: value for name, value in options.items() if rng.random() < 0.4}
    count, temperature = rng.choice([1, 2, 5, 20, 30]), rng.choice([0, 0.5, 1.2])
    return tc.SamplingParams(max_new_tokens=count, temperature=temperature, seed=rng.getrandbits(30), **given)


@pytest.mark.parametrize("seed", slow_except(range(12), 0, 1))
def test_seeded_requests_with_any_settings_get_the_plain_engines_output(shared_model, device, runs_ahead, seed):
    rng = random.Random(seed)
    if seed % 2:
        shared_model.generation_config.update(no_repeat_ngram_size=2, forced_eos_token_id=3, bad_words_ids=[[8, 8]])
    (shared,) = random_prompts(20)
    prompts = [shared[: rng.randrange(21)] + prompt for prompt in random_prompts(*rng.choices(range(1, 9), k=10))]
    sizes = {"max_batch": rng.choice([2, 5]), "cache_tokens": rng.choice([80, 512]), "prefill_chunk": 9}
    assert_as_plain(shared_model, prompts, [random_params(rng) for _ in prompts], rng.choice([1, 4, 9]), **sizes)


class AlwaysTheSame(Drafter):
    def propose(self, batch):
        self.context.texts.drafts.fill_(5)


def chi_square_of_pairs(model, count):
    """Return the statistic of the second and third tokens against transformers' probabilities. It has 8 degrees."""
    tokens, prompt = [5, 6, 7], [3, 4]
    expected = Counter()
    for text in itertools.product(tokens, repeat=3):
        logits = model(torch.tensor([[*prompt, *text]], device=model.device)).logits[0, 1:-1, tokens]
        expected[text[1:]] += count * (logits / 2).softmax(-1)[range(3), [token - 5 for token in text]].prod().item()
    settings = {"temperature": 2.0, "seed": 0, "logit_bias": dict.fromkeys(tokens, 100.0), "max_batch": 128}
    with drafting_with(AlwaysTheSame()):
        outputs = tc.generate(model, [prompt] * count, 4, speculative=fixed(2), **settings)
    found = Counter(tuple(output[1:3]) for output in outputs)
    return sum((found[pair] - mean) ** 2 / mean for pair, mean in expected.items())


def test_sampling_keeps_the_models_distribution_and_a_wrong_rule_would_not(shared_model, monkeypatch):
    one_in_a_thousand = 26.1
    assert chi_square_of_pairs(shared_model, 640) < one_in_a_thousand
    choose = VerifyingSampler.choose

    def draw_again_without_excluding_the_draft(sampler, logits, rows, masks):
        first = choose(sampler, logits, rows, masks)
        later = rows._replace(on_device=rows.on_device + rows.on_device.new_tensor([[0], [99]]))
        return torch.where(first == 5, first, choose(sampler, logits, later, masks))

    monkeypatch.setattr(VerifyingSampler, "choose", draw_again_without_excluding_the_draft)
    assert chi_square_of_pairs(shared_model, 640) > 2 * one_in_a_thousand


@pytest.mark.parametrize("family", slow_except(GROWING + BOUNDED, "qwen3_5_text"))
def test_rollback_survives_chunks_padding_preemption_and_prefix_hits(family, as_on_gpu):
    eager = varied(family).to(as_on_gpu)
    prompts = random_prompts(14, 1, 2, 9, 5)
    expected = each_alone(eager, prompts, 22)
    with scripted(prompts, expected):
        engine = tc.Engine(copy.deepcopy(eager), speculative=fixed(3), **CRAMPED)
    assert tokens_of(engine, prompts, 22) == expected
    assert 20 < engine.stats.accepted < engine.stats.drafted
    assert engine.stats.preemptions or family in BOUNDED

    next_turn = [*prompts[-1], *expected[-1], 5]
    assert tokens_of(engine, [next_turn], 4) == each_alone(eager, [next_turn], 4)
    assert engine.stats.free_blocks == engine.stats.total_blocks


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_what_speculation_leaves_in_the_prefix_cache_is_right(family, runs_ahead):
    """Requests stop or are aborted amid their drafts. Each of their texts' prefixes is then continued."""
    model, rng = varied(family), random.Random(0)
    sizes = {"max_batch": 3, "cache_tokens": 400, "prefill_chunk": 5, "block_size": 2}
    plain = tc.Engine(model, prefix_cache=False, **sizes)
    with drafting_with(ScriptedDrafter()) as drafter:
        engine = tc.Engine(model, speculative=fixed(3), **sizes)
    for _ in range(12):
        prompts = random_prompts(*rng.choices(range(1, 8), k=3))
        outputs = tokens_of(plain, prompts, 12)
        drafter.texts = [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
        for prompt, output in zip(prompts, outputs, strict=True):
            stop = [rng.choice(output)]
            request = engine.add(prompt, tc.SamplingParams(max_new_tokens=rng.randint(5, 12), stop_tokens=stop))
        results = Results(engine).step().step().step().step()
        engine.abort(request)
        results.drain()
        later = [text[:length] for text in drafter.texts for length in range(len(text), 4, -2)]
        for found, wanted in zip(run(engine, later, 1, logprobs=0), run(plain, later, 1, logprobs=0), strict=True):
            assert found.logprobs[0] == pytest.approx(wanted.logprobs[0], abs=CLOSE["atol"])
    assert engine.stats.cached_tokens > engine.stats.prompt_tokens / 3 and engine.stats.accepted > 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: long_rope_model("phi3"),
        lambda: long_rope_model("llama"),
        lambda: alibi_model("bloom"),
        lambda: tiny_model("deepseek_v32", **SPARSE),
    ],
    ids=["long_rope_again", "long_rope_kept", "alibi", "sparse"],
)
@pytest.mark.parametrize("device", ["cpu"])
def test_other_kinds_of_attention(build, as_on_gpu):
    assert_as_plain(build(), random_prompts(3, 14, 1, 9, 6), greedy_params(5, 25), **CRAMPED)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kv_cache"), [("llama", "fp8"), ("deepseek_v3", "int8")])
@pytest.mark.parametrize("device", ["cpu"])
def test_quantized_caches(family, kv_cache, as_on_gpu):
    """A sum in another order may round a cached value to the next code, which moves a logprob by more than in fp32."""
    model = tc.prepare(varied(family), quant=tc.QuantConfig(kv_cache=kv_cache))
    assert_as_plain(model, random_prompts(3, 14, 1, 9, 6), greedy_params(5, 25), atol=2e-3, **CRAMPED)


@pytest.mark.slow
def test_drafts_end_with_a_table_of_learned_positions(runs_ahead):
    model = tiny_model("gpt2", max_position_embeddings=24)
    assert_as_plain(model, random_prompts(3, 14, 9), [tc.SamplingParams(logprobs=0)] * 3, 7, **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize("device", ["cpu"])
def test_requests_with_images(family, as_on_gpu):
    prompts = [image_prompt(family, *parts) for parts in [(1, (3, 3)), (2, (2, 3), 1), (9,), ((2, 2), 3)]]
    assert_as_plain(vision_model(family), prompts, greedy_params(4, 16), max_batch=3, cache_tokens=256)


@pytest.mark.parametrize("is_ahead", slow_except([True, False], True))
def test_constraints_and_stop_strings(request, is_ahead):
    if is_ahead:
        request.getfixturevalue("runs_ahead")
    kinds = [
        {"json_schema": test_constraints.PERSON},
        {"regex": test_constraints.DIGITS},
        {"regex": "[a-c]{3,30}", "repetition_penalty": 1.5},
        {"choices": ["naïve yes", "no no no"]},
        {"stop_strings": ["a", "b", "c", "d", "e", "1"]},
        {"regex": "ab", "logit_bias": dict.fromkeys(range(3, 333), -math.inf)},
    ]
    all_params = [
        tc.SamplingParams(max_new_tokens=30, temperature=seed % 2, seed=seed, logprobs=0, **kind)
        for seed, kind in enumerate(kinds + kinds[:5])
    ]
    model, prompts = test_constraints.new_model(), random_prompts(*range(1, 12))
    stats = assert_as_plain(model, prompts, all_params, tokenizer=test_constraints.new_tokenizer(), **SMALL)
    assert stats.accepted > 20


def test_a_wrong_draft_with_a_nan_does_not_end_its_request(shared_model):
    prompts = random_prompts(9)
    (expected,) = each_alone(shared_model, prompts, 12)
    shared_model.get_input_embeddings().weight.data[1] = math.nan
    with scripted(prompts, [expected], errors=0.5, wrong=1):
        engine = tc.Engine(shared_model, speculative=fixed(), **SMALL)
    good, bad = run(engine, [*prompts, [3, 1]], 12)
    assert 1 not in expected and (good.tokens, bad.finish) == (expected, "error")


class CheckingItsCache(ScriptedDrafter):
    """Keeps each token in its own slot, and checks before it drafts that the block table still leads to the text."""

    lookahead = 6

    def block_bytes(self):
        return 8

    def allocate(self, num_blocks):
        self.cache = torch.full(((num_blocks + 1) * 4,), -1)

    def observe(self, step):
        token_ids = self.context.texts.token_ids[step.token_data[REQ_INDICES], step.token_data[POSITIONS]]
        self.cache[step.slot_mapping()] = token_ids.long()

    def propose(self, batch):
        texts, table = self.context.texts, self.context.block_table
        for request, stop in zip(batch.req_indices, batch.slot_stops, strict=True):
            slots = slots_of(table, request, torch.arange(stop), 4)
            last = texts.lengths[request] - 1
            assert self.cache[slots[:last]].tolist() == texts.token_ids[request, :last].tolist()
            self.cache[slots[last:]] = -2
        super().propose(batch)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "mamba2"])
@pytest.mark.parametrize("device", ["cpu"])
def test_a_drafters_cache_follows_the_text_through_preemption_and_prefix_hits(family, as_on_gpu):
    model = varied(family)
    prompts = random_prompts(14, 1, 9) * 2
    expected = each_alone(model, prompts, 20)
    with drafting_with(CheckingItsCache([a + b for a, b in zip(prompts, expected, strict=True)])):
        engine = tc.Engine(model, speculative=fixed(3), **CRAMPED)
    assert tokens_of(engine, prompts, 20) == expected
    for count in 1, 20:
        assert tokens_of(engine, prompts[-1:], count) == [expected[-1][:count]]
    assert engine.stats.accepted and engine.stats.preemptions and engine.stats.cached_tokens


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_two_ranks_speculate_alike(family, runs_ahead):
    model, prompts = varied(family), random_prompts(14, 1, 9)
    expected = each_alone(model, prompts, 16)
    texts = [a + b for a, b in zip(prompts, expected, strict=True)]

    def rank(number):
        own = tc.prepare(copy.deepcopy(model), parallel=layout(2, 2))
        engine = tc.Engine(own, speculative=fixed(3), **CRAMPED)
        engine._core.runner.drafter = ScriptedDrafter(texts)
        engine._core.runner.drafter.attach(engine._core.runner)  # which has the `texts` that it reads
        return tokens_of(engine, prompts, 16), engine.stats, tc.generate(own, prompts, 16, speculative="ngram")

    first, second = run_ranks(2, rank)
    assert first == second and first[0] == first[2] == expected and first[1].accepted > 10


@pytest.mark.slow
def test_an_interrupt_at_any_point_of_a_step_loses_no_token(shared_model, runs_ahead):
    prompts = random_prompts(3, 5)
    expected = each_alone(shared_model, prompts, 9)
    with scripted(prompts, expected, errors=0):
        engine = tc.Engine(shared_model, speculative=fixed(3), **SMALL)
    for call_number in itertools.count():
        requests = [engine.add(prompt, tc.SamplingParams(max_new_tokens=9, logprobs=0)) for prompt in prompts]
        results = Results(engine).step()
        was_interrupted = step_with_interrupt(results, call_number)
        results.drain()
        assert [results[request].tokens for request in requests] == expected
        assert [len(results[request].logprobs) for request in requests] == [9, 9]
        if not was_interrupted:
            break
    assert call_number > 50


def test_an_engine_follows_new_weights_and_frees_its_cache_without_a_collection(shared_model):
    prompts = random_prompts(9)
    engine = tc.Engine(shared_model, speculative=fixed(), **SMALL)
    before = tokens_of(engine, prompts, 9)
    shared_model.load_state_dict(varied_model().state_dict())
    assert before != tokens_of(engine, prompts, 9) == each_alone(shared_model, prompts, 9)
    runner = weakref.ref(engine._core.runner)
    gc.disable()
    try:
        del engine
        assert runner() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("given", "message"), [("eagle", "speculative method"), (4, "must be a tensorcast.Spec")])
def test_a_bad_argument_is_an_error(shared_model, given, message):
    with pytest.raises(TensorcastError, match=message):
        tc.Engine(shared_model, speculative=given)
    with pytest.raises(TensorcastError, match=message):
        tc.generate(shared_model, [[1]], speculative=given)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallel", "message"),
    [(layout(2, 1, mlp=2), "ranks share layers"), (layout(2, 1, pipeline_parallel_size=2), "in a pipeline")],
)
def test_layouts_that_cannot_speculate_are_refused(parallel, message):
    model = tiny_model()

    def rank(number):
        with pytest.raises(TensorcastError, match=message):
            tc.Engine(tc.prepare(copy.deepcopy(model), parallel=parallel), speculative="ngram")

    run_ranks(2, rank)
