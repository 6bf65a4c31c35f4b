"""Gemma 4 under the engine: wide global heads whose keys are their values, experts beside an MLP, and shared caches."""

import pytest

from tests.engine.variants import check_engine, check_two_ranks
from tests.helpers import tiny_model

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA_4 = {"sliding_window": 6, "global_head_dim": 32, "final_logit_softcapping": 30.0, "tie_word_embeddings": False}
MIXTURE = {
    "layer_types": [SLIDING, SLIDING, SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1,
    "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32,
    "hidden_size_per_layer_input": 0,
}  # fmt: skip
SHARING = {
    "layer_types": [SLIDING, FULL, SLIDING, FULL], "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 101,
}  # fmt: skip


def gemma_4(features):
    model = tiny_model("gemma4_text", num_hidden_layers=len(features["layer_types"]), **GEMMA_4, **features)
    for layer in model.model.layers:
        layer.layer_scalar.uniform_(0.5, 1.5)
    return model


@pytest.mark.slow
def test_a_layer_with_experts_beside_an_mlp_is_only_fused_ops(device):
    report = check_engine(gemma_4(MIXTURE).to(device))
    counts = {name: report.count(f"tensorcast.{name}") for name in ("qk_rope_cache", "post_norm", "route", "rms_norm")}
    assert counts == {"qk_rope_cache": 4, "post_norm": 8, "route": 4, "rms_norm": 4}  # those of the experts
    assert not {"aten.add", "aten.topk", "aten.index_copy_"} & set(report.ops())
    assert not [skip for skip in report.skipped if "every layer was traced" in skip.reason]


@pytest.mark.slow
def test_layers_share_a_cache_and_have_embeddings_of_their_own(device):
    report = check_engine(gemma_4(SHARING).to(device))
    assert (report.count("tensorcast.paged_attention"), report.count("tensorcast.qk_rope_cache")) == (4, 2)


@pytest.mark.slow
@pytest.mark.parametrize("features", [MIXTURE, SHARING], ids=["mixture", "sharing"])
def test_two_ranks_split_the_heads(features):
    report = check_two_ranks(gemma_4(features))
    assert report.count("tensorcast.paged_attention") == 4 and report.count("tensorcast.all_reduce") >= 8
