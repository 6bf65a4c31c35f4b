"""An estimate's cache is what transformers holds, whatever a layer keeps besides keys and values."""

import pytest
import torch
import transformers

import tensorcast as tc
from benchmarks.breadth.tiny import shrunk
from tensorcast.cost.analysis.resident import caches_in, tensors_of
from tensorcast.hf.caches import cache_keyword
from tests.helpers import tiny_config
from tests.hybrids import hybrid_config

V4 = {
    "vocab_size": 131, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 64,
    "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 32, "index_n_heads": 2, "index_head_dim": 32, "index_topk": 8, "sliding_window": 4,
    "hc_sinkhorn_iters": 1, "mlp_layer_types": ["moe"] * 3, "dtype": "bfloat16",
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
}  # fmt: skip


def small_config(kind, **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    config = shrunk(transformers.CONFIG_MAPPING[kind]())
    config.update(changes | {"dtype": torch.bfloat16})
    return config


def held_after(config, batch, tokens):
    """Return the bytes of a real model's cache after so many tokens."""
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    result = model(torch.randint(3, 100, (batch, tokens)), use_cache=True)
    return sum(tensor.nbytes for tensor in tensors_of(list(caches_in(result))))


def estimated(config, batch, tokens):
    found = tc.estimate_step(config, batch=batch, context=tokens - 1, hardware="h100")
    assert found.complete
    return found.memory.kv_cache


@pytest.mark.slow
def test_compressed_entries_grow_with_the_context_also_from_a_cached_trace():
    config = transformers.AutoConfig.for_model("deepseek_v4", **V4)
    short, long = estimated(config, 2, 512), estimated(config, 2, 65536 + 512)
    assert short == pytest.approx(held_after(config, 2, 512), rel=0.06)
    assert long - short == 2 * 2 * (65536 // 4 * (64 + 32) + 65536 // 128 * 64)  # with the indexer's keys


@pytest.mark.parametrize(
    "kind", ["minimax", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("inkling_text", "rwkv", "xlstm"))]
)
def test_states_beside_keys_and_values_are_counted(kind):
    config = small_config(kind)
    held = held_after(config, 2, 48)
    assert held <= estimated(config, 2, 48) <= 1.05 * held


@pytest.mark.slow
def test_states_that_layers_keep_as_attributes_are_counted_in_every_layer():
    keys_and_values, recurrent, convolved = 2 * 2 * 4 * 4 * 16 * 2, 2 * 64 * 4, 2 * 64 * 3 * 2
    found = estimated(small_config("recurrent_gemma", num_hidden_layers=6), 2, 48)
    assert found == 3 * (keys_and_values + recurrent + convolved)


@pytest.mark.slow
def test_a_model_whose_config_computes_its_layer_types_is_cut_to_one_layer_of_each_kind():
    config = hybrid_config("bamba", num_hidden_layers=5, attn_layer_indices=[3], dtype="bfloat16")
    found = tc.estimate_serving(config, batch=2, input_len=24, output_len=8, hardware="h100")
    keys_and_values, recurrent, convolved = 2 * 2 * 32 * 16 * 2, 8 * 16 * 8 * 4, 3 * (128 + 2 * 2 * 8) * 2
    assert found.memory.kv_cache == 2 * (keys_and_values + 4 * (recurrent + convolved))


@pytest.mark.slow
def test_a_decoder_without_its_encoder_is_estimated_alone_and_its_unread_weights_count():
    config = tiny_config("gpt2", add_cross_attention=True)
    found = tc.estimate_step(config, context=8, hardware="h100")
    parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert found.complete and "cross-attention" in found.summary()
    assert found.memory.weights == pytest.approx(2 * parameters, rel=1e-3)


@pytest.mark.slow
def test_a_context_that_no_cache_holds_makes_the_estimate_incomplete():
    found = tc.estimate_step(small_config("openai-gpt"), context=8, hardware="h100")
    assert not found.complete and "keeps no cache" in found.summary()


def test_an_encoders_keys_and_values_count_as_cache_and_its_weights_are_held_while_it_does_not_run():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, "vocab_size": 50}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    step = {"encoder_outputs": (torch.randn(2, 30, 32),), "decoder_input_ids": torch.ones(2, 1).long()}
    (cache,) = caches_in(model(**step, use_cache=True))
    found = tc.estimate(model, kwargs=step | {cache_keyword(model): cache}, hardware="h100")
    assert found.memory.kv_cache == 2 * 2 * (30 + 2) * 32 * 4
    assert found.memory.weights == 4 * model.num_parameters()
