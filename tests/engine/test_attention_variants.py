"""ALiBi, LongRoPE and sparse attention under the engine."""

import pytest
import torch
import transformers

import tensorcast as tc
from tests.engine.variants import check_engine, check_two_ranks
from tests.helpers import GROUPED, LATENT, each_alone, random_prompts, randomize, tiny_config, tiny_model

slow = pytest.mark.slow
SWITCH = 16
ALIBI = {
    "bloom": {"hidden_size": 48, "n_layer": 3, "n_head": 6},
    "mpt": {"d_model": 48, "n_layers": 3, "n_heads": 6, "max_seq_len": 64},
    "falcon": {
        "hidden_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "alibi": True,
        "multi_query": False,
    },
}
# With this many heads, hardly any score is exactly 0. Top-k has no defined result among equal scores.
INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 6}
SPARSE = GROUPED | LATENT | INDEXER | {"q_lora_rank": 48, "num_key_value_heads": 4, "num_hidden_layers": 3}


def alibi_model(family):
    settings = {"vocab_size": 101, "eos_token_id": None, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(family, **settings, **ALIBI[family])
    return randomize(transformers.AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize("family", ["bloom", pytest.param("mpt", marks=slow), pytest.param("falcon", marks=slow)])
@pytest.mark.slow
def test_alibi_follows_each_requests_positions(family, device):
    report = check_engine(alibi_model(family).to(device))
    assert report.count("tensorcast.paged_attention") == 3


@slow
@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_two_ranks_split_the_heads_of_alibi(family):
    assert check_two_ranks(alibi_model(family)).count("tensorcast.paged_attention") == 3


def long_rope_model(family, long_factor=4.0, **changes):
    factors = {
        "short_factor": [1 + index / 8 for index in range(8)],
        "long_factor": [long_factor + n for n in range(8)],
    }
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": SWITCH, **factors}
    if family == "phimoe":
        rope |= {"short_mscale": 1.1, "long_mscale": 1.4}
    if family != "llama":
        changes["original_max_position_embeddings"] = SWITCH
    return tiny_model(family, rope_parameters=rope, **changes)


def whole_text(model, text):
    return model(torch.tensor([text], device=model.device)).logits[0, -1]


@pytest.mark.parametrize("family", ["phi3", pytest.param("phimoe", marks=slow)])
@pytest.mark.slow
def test_a_request_that_grows_past_the_switch_of_long_rope_is_computed_again(family, as_on_gpu):
    """Each token is then that of the whole text. The `generate` of transformers 5.17 loses the text there."""
    report = check_engine(long_rope_model(family).to(as_on_gpu), next_logits=whole_text)
    assert report.count("tensorcast.qk_rope_cache") == 2 and report.replays


@slow
def test_a_model_that_keeps_its_cache_at_the_switch_of_long_rope_keeps_it_in_the_engine(as_on_gpu):
    check_engine(long_rope_model("llama").to(as_on_gpu))


@slow
def test_a_stored_step_is_not_used_with_other_factors_of_long_rope():
    prompts = random_prompts(20, 5)
    for long_factor in 4.0, 0.1:
        torch.manual_seed(0)
        model = long_rope_model("llama", long_factor, attention_bias=False, mlp_bias=False)
        assert tc.generate(model, prompts, 8) == each_alone(model, prompts, 8)


def sparse_ops(report):
    return [op for op in report.ops() if "attention" in op or "top" in op or "index_scores" in op]


def test_sparse_attention_reads_only_the_keys_that_a_paged_indexer_selects(device):
    report = check_engine(tiny_model("deepseek_v32", **SPARSE).to(device))
    indexer, attention = sparse_ops(report)[:2]
    assert (indexer, attention[:18]) == ("tensorcast.paged_top_keys", "tensorcast.sparse_")
    assert sparse_ops(report) == [indexer, attention] * 3


@slow
def test_two_ranks_split_the_heads_of_sparse_attention():
    assert check_two_ranks(tiny_model("deepseek_v32", **SPARSE)).count("tensorcast.paged_top_keys") == 3


@slow
def test_sparse_attention_is_priced_by_its_selection_and_its_indexer_by_the_context():
    config = tiny_config("deepseek_v32", **SPARSE | {"index_topk": 64, "max_position_embeddings": 8192})

    def flops(context):
        estimate = tc.estimate_step(config, context=context, hardware="h100")
        assert estimate.complete
        return [next(op.flops for op in estimate.ops if part in op.name) for part in ("sparse_", "index_scores")]

    (few, _), (short, short_index), (long, long_index) = [flops(context) for context in (15, 1023, 4095)]
    assert few < short == long and long_index == pytest.approx(4 * short_index, rel=0.1)
    serving = tc.estimate_serving(config, hardware="h100", input_len=512, output_len=16, batch=2, engine="tensorcast")
    assert serving.complete and not any("page" in note for note in serving.notes)
