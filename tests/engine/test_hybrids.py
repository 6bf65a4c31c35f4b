"""Models with recurrent layers on the engine, against transformers."""

import copy

import pytest
import torch
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5

import tensorcast as tc
from tensorcast.testing import assert_op_counts, run_ranks
from tests.engine.test_engine import run, tokens_of
from tests.helpers import CLOSE, each_alone, greedy, layout, padded_batch, random_prompts, round_weights, tiny_model
from tests.hybrids import HYBRIDS, hybrid_model

pytestmark = pytest.mark.filterwarnings("error:tensorcast cannot page")
CHUNKED = {"prefill_chunk": 7, "block_size": 4}
LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def logprobs_alone(model, prompt, count):
    """Return the log probability of each token that transformers' own loop chooses."""
    logits = greedy(model, torch.tensor([prompt], device=model.device), tokens=count, **LOGITS).logits
    return torch.cat(logits).log_softmax(-1).amax(-1).tolist()


def assert_as_alone(results, model, prompts, count):
    assert [result.tokens for result in results] == each_alone(model, prompts, count)
    for result, prompt in zip(results, prompts, strict=True):
        found = [logprobs[token] for token, logprobs in zip(result.tokens, result.logprobs, strict=True)]
        assert found == pytest.approx(logprobs_alone(model, prompt, count), abs=CLOSE["atol"])


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("nemotron_h", marks=pytest.mark.slow)])
def test_a_state_survives_chunks_padding_preemption_and_prefix_hits(family, as_on_gpu):
    eager = hybrid_model(family).to(as_on_gpu)
    engine = tc.Engine(copy.deepcopy(eager), max_batch=3, cache_tokens=36, **CHUNKED)
    prompts = random_prompts(14, 1, 2, 9)
    results = run(engine, prompts, 10, logprobs=0)
    assert_as_alone(results, eager, prompts, 10)
    assert engine.stats.preemptions

    (prompt,) = random_prompts(10)
    is_clamped = any(getattr(module, "time_step_limit", [0])[0] for module in eager.modules())  # in transformers 5.17
    (answer,) = tokens_of(engine, [prompt], 8)
    for text, num_cached in (prompt, 8), ([*prompt, *answer, 5], 8 if is_clamped else 16):
        cached_before = engine.stats.cached_tokens
        assert_as_alone(run(engine, [text], 3, logprobs=0), eager, [text], 3)
        assert engine.stats.cached_tokens - cached_before == num_cached
    assert engine.stats.free_blocks == engine.stats.total_blocks


@pytest.mark.slow
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_generates_and_scores_as_transformers_does(family, device):
    eager = hybrid_model(family).to(device)
    model = copy.deepcopy(eager)
    prompts = random_prompts(75, 1, 9, 2)
    assert tc.generate(model, prompts, 5, prefill_chunk=70, block_size=4) == each_alone(eager, prompts, 5)
    ids = torch.tensor(prompts[:1], device=device)
    expected = eager(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    assert tc.score(model, prompts[:1], **CHUNKED)[0] == pytest.approx(expected.tolist(), abs=CLOSE["atol"])


@pytest.mark.slow
def test_only_the_prompts_time_steps_are_clamped_as_in_transformers():
    eager = hybrid_model("mamba2", num_hidden_layers=1, time_step_limit=(0.0, 0.3))
    engine = tc.Engine(copy.deepcopy(eager), max_batch=2, cache_tokens=64, **CHUNKED)
    prompts = random_prompts(9, 5)
    results = run(engine, prompts, 9, logprobs=0)
    assert_as_alone(results, eager, prompts, 9)

    next_turn = [*prompts[0], *results[0].tokens, 5]  # the answer is now part of a prompt, and so is clamped
    assert_as_alone(run(engine, [next_turn], 2, logprobs=0), eager, [next_turn], 2)
    assert engine.stats.cached_tokens == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "scan", "counts"),
    [
        ("qwen3_5_moe_text", {}, "paged_gated_delta_rule", {"fused_linear": 11, "gated_activation": 1, "moe": 2}),
        ("nemotron_h", {}, "paged_ssd_scan", {"fused_linear": 10, "moe": 1}),
    ],
)
def test_only_our_ops_run_in_the_layers_of_a_hybrid(family, changes, scan, counts):
    model = tc.prepare(hybrid_model(family, **changes).bfloat16())
    tc.generate(model, [[3, 4]], 1)
    (report,) = tc.reports(model)
    counts = counts | {scan: 1, "paged_causal_conv": 1, "norm_activation": 1}
    leftovers = dict.fromkeys(["aten.sigmoid", "aten.softplus", "aten.exp", "aten.add", "aten.square", "aten.clone"], 0)
    assert_op_counts(report, {f"tensorcast.{name}": count for name, count in counts.items()} | leftovers)


@pytest.mark.slow
def test_a_deep_hybrid_is_traced_as_one_layer_of_each_kind_and_then_loaded_from_disk(monkeypatch):
    eager = hybrid_model(
        num_hidden_layers=6, layer_types=["linear_attention", "linear_attention", "full_attention"] * 2
    )
    prompts = random_prompts(9, 3)
    expected = each_alone(eager, prompts, 4)
    model = tc.prepare(copy.deepcopy(eager))
    assert tc.generate(model, prompts, 4, **CHUNKED) == expected
    assert tc.reports(model)[-1].applied["capture"]["repeat_layers"] == 3
    monkeypatch.setattr("tensorcast.engine.paged_step.trace_step", None)
    assert tc.generate(copy.deepcopy(eager), prompts, 4, **CHUNKED) == expected


@pytest.mark.slow
def test_the_projections_of_a_recurrent_layer_are_quantized():
    eager = hybrid_model()
    model = tc.prepare(copy.deepcopy(eager), quant="fp8_w8a16")
    prompts = random_prompts(9, 3)
    assert tc.generate(model, prompts, 4, **CHUNKED) == each_alone(round_weights(eager), prompts, 4)
    assert tc.reports(model)[-1].count("tensorcast.fp8_linear", after="quantize") == 15


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks"), [("qwen3_5_text", 2), ("qwen3_5_text", 3), ("nemotron_h", 2)])
def test_ranks_split_the_states_by_head_and_also_run_transformers_loop(family, ranks):
    eager = hybrid_model(family)
    prompts = random_prompts(11, 1, 5)
    ids, mask = padded_batch()
    expected = each_alone(eager, prompts, 4)
    expected_logits = greedy(eager, ids, mask, 2, **LOGITS).logits

    def rank(_):
        model = tc.prepare(copy.deepcopy(eager), parallel=layout(ranks, ranks))
        assert tc.generate(model, prompts, 4, **CHUNKED) == expected
        assert tc.reports(model)[-1].count("tensorcast.all_gather") == 1  # of the logits
        torch.testing.assert_close(greedy(model, ids, mask, 2, **LOGITS).logits, expected_logits, **CLOSE)

    run_ranks(ranks, rank)


@pytest.mark.slow
def test_with_fewer_groups_than_ranks_each_rank_runs_the_whole_scan():
    eager = hybrid_model("nemotron_h", hybrid_override_pattern="M*", num_hidden_layers=2, n_groups=1)
    prompts = random_prompts(9, 2)

    def rank(_):
        return tc.generate(tc.prepare(copy.deepcopy(eager), parallel=layout(2, 2)), prompts, 3, **CHUNKED)

    assert run_ranks(2, rank) == [each_alone(eager, prompts, 3)] * 2


@pytest.mark.slow
def test_a_hybrid_with_code_of_the_users_is_paged():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    eager = hybrid_model()
    eager.model.layers[0].linear_attn.in_proj_z.__class__ = Doubled
    prompts = random_prompts(9, 3)
    assert tc.generate(copy.deepcopy(eager), prompts, 4, **CHUNKED) == each_alone(eager, prompts, 4)


def assert_runs_unpaged(model, eager, cause):
    prompts = random_prompts(4)
    with pytest.warns(UserWarning, match=f"cannot page this model.*{cause}"):
        (result,) = tc.generate(model, prompts, 3, logprobs=0)
    found = [logprobs[token] for token, logprobs in zip(result, result.logprobs, strict=True)]
    assert found == pytest.approx(logprobs_alone(eager, prompts[0], 3), abs=CLOSE["atol"])


@pytest.mark.slow
def test_without_the_recurrent_ops_a_hybrid_runs_in_transformers_loop():
    eager = hybrid_model("lfm2")
    model = tc.prepare(copy.deepcopy(eager), disable="recurrent_ops")
    with pytest.warns(UserWarning, match="its recurrent layers do not run on the paged ops.*recurrent_ops disabled"):
        assert tc.generate(model, [[3, 4, 5]], 1) == each_alone(eager, [[3, 4, 5]], 1)


def test_the_warning_names_what_an_op_lacks():
    model = hybrid_model("mamba2", num_hidden_layers=1, hidden_act="tanh")
    assert_runs_unpaged(model, model, "causal_conv1d_fn has the activation tanh")


@pytest.mark.slow
def test_no_step_in_memory_or_on_disk_serves_once_a_scans_helper_is_patched(monkeypatch):
    eager = hybrid_model()
    model = copy.deepcopy(eager)
    tc.generate(model, [[3, 4]], 1)
    monkeypatch.setattr(modeling_qwen3_5, "l2norm", lambda x, dim, eps: x / x.norm(p=1, dim=dim, keepdim=True))
    assert_runs_unpaged(model, eager, "l2norm has been patched")
    assert_runs_unpaged(copy.deepcopy(eager), eager, "l2norm has been patched")


@pytest.mark.slow
def test_a_patch_of_the_function_for_decodes_takes_effect(monkeypatch):
    name = "mamba2_selective_state_update"
    update = getattr(modeling_mamba2, name)
    monkeypatch.setattr(modeling_mamba2, name, lambda *args, **kwargs: -update(*args, **kwargs))
    model = hybrid_model("mamba2", num_hidden_layers=1)
    assert_runs_unpaged(model, model, f"{name} has been patched")


@pytest.mark.slow
def test_a_patch_that_adds_ops_only_to_decodes_takes_effect(monkeypatch):
    monkeypatch.setattr(modeling_mamba2, "apply_mask_to_padding_states", lambda x, _: -x if x.shape[1] == 1 else x)
    model = hybrid_model("mamba2", num_hidden_layers=1)
    assert_runs_unpaged(model, model, "its code branches on the number of tokens")


def test_a_model_that_keeps_its_state_in_its_modules_runs_in_transformers_loop():
    model = tiny_model("recurrent_gemma", block_types=["recurrent", "attention"], lru_width=64)
    assert_runs_unpaged(copy.deepcopy(model), model, "(outside the cache|no keys and values of their own)")
