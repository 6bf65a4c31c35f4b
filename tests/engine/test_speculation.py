"""Speculative decoding gives the tokens of the plain engine, whatever is drafted."""

import copy

import pytest

import tensorcast as tc
from tests.engine.drafting import fixed, scripted
from tests.engine.test_engine import run, tokens_of
from tests.helpers import each_alone, random_prompts, slow_except, tiny_model
from tests.hybrids import HYBRIDS, hybrid_model

pytestmark = [pytest.mark.keeps_compiled, pytest.mark.filterwarnings("error:tensorcast cannot page")]
CRAMPED = {"max_batch": 3, "cache_tokens": 52, "prefill_chunk": 7, "block_size": 4}


def varied(family):
    if family in HYBRIDS:
        return hybrid_model(family)
    model = tiny_model(family, tie_word_embeddings=False)
    model.get_input_embeddings().weight.data.normal_()
    return model


def test_ngrams_give_the_greedy_tokens_in_fewer_steps(shared_model):
    prompts = random_prompts(9, 1, 30)
    expected = each_alone(shared_model, prompts, 60)
    engine = tc.Engine(shared_model, speculative=fixed())
    assert tokens_of(engine, prompts, 60) == expected
    assert 0 < engine.stats.accepted < engine.stats.drafted
    assert tc.generate(shared_model, prompts, 60, speculative="ngram") == expected


FAMILIES = [
    "gemma3_text",
    "mistral",
    "llama4_text",
    "deepseek_v3",
    "gpt_oss",
    "qwen3_5_text",
    "nemotron_h",
    "mamba2",
    "lfm2",
]


@pytest.mark.parametrize("family", slow_except(FAMILIES, "gemma3_text", "qwen3_5_text"))
def test_rollback_survives_chunks_padding_preemption_and_prefix_hits(family, as_on_gpu):
    eager = varied(family).to(as_on_gpu)
    prompts = random_prompts(14, 1, 2, 9, 5)
    expected = each_alone(eager, prompts, 22)
    with scripted(prompts, expected):
        engine = tc.Engine(copy.deepcopy(eager), speculative=fixed(3), **CRAMPED)
    assert tokens_of(engine, prompts, 22) == expected
    assert 20 < engine.stats.accepted < engine.stats.drafted
    assert engine.stats.preemptions or family in ("mistral", "llama4_text", "mamba2")  # their caches do not grow

    next_turn = [*prompts[-1], *expected[-1], 5]
    assert tokens_of(engine, [next_turn], 4) == each_alone(eager, [next_turn], 4)
    assert engine.stats.free_blocks == engine.stats.total_blocks
