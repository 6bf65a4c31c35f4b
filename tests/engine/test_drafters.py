"""The drafters that are models make transformers' own drafts, and leave the output as it is."""

import copy

import pytest
import torch

import tensorcast as tc
from tensorcast.engine.speculation import draft_model
from tests.engine.draft_heads import (
    dflash_draft,
    dflash_reference,
    mtp_reference,
    recorded_drafts,
    save_as_z_lab,
    save_with_mtp,
)
from tests.engine.drafting import ScriptedDrafter
from tests.helpers import each_alone, random_prompts, slow_except, tiny_model
from tests.hybrids import hybrid_model

pytestmark = pytest.mark.filterwarnings("error:tensorcast")
SLOW = pytest.mark.slow
SMALL = {"max_batch": 3, "prefill_chunk": 7, "block_size": 4, "cache_tokens": 512}
NEW_TOKENS = 14


def target_model(family="qwen3", **changes):
    model = tiny_model(family, **{"num_hidden_layers": 4, "tie_word_embeddings": False} | changes)
    model.get_input_embeddings().weight.data.normal_()
    return model


def similar_to(model):
    """Return a model that agrees with this one on most tokens."""
    draft = copy.deepcopy(model)
    head = draft.lm_head.weight
    draft.lm_head.weight = torch.nn.Parameter(head + 0.2 * head.std() * torch.randn_like(head))
    return draft


def continuation_by(model):
    return lambda text, count: each_alone(model, [text], count)[0]


def outputs_of(engine, prompts):
    requests = [engine.add(prompt, tc.SamplingParams(max_new_tokens=NEW_TOKENS, temperature=0)) for prompt in prompts]
    tokens = {request: [] for request in requests}
    while engine.has_work():
        for output in engine.step():
            tokens[output.request] += output.tokens
    return list(tokens.values())


def assert_drafts(engine, eager, drafts_after, prompts, spoils=True):
    """Check every draft of a run. With `spoils`, a head's random drafts are then replaced by mostly right ones."""
    expected = each_alone(eager, prompts, NEW_TOKENS)
    replace = ScriptedDrafter(map(list.__add__, prompts, expected), wrong=1) if spoils else None
    with recorded_drafts(replace) as recorded:
        assert outputs_of(engine, prompts) == expected
    assert [drafts for _, drafts in recorded] == [drafts_after(text, len(drafts)) for text, drafts in recorded]
    assert len({token for _, drafts in recorded for token in drafts}) > 3
    assert 0 < engine.stats.accepted < engine.stats.drafted


def fixed(method, model=None, tokens=3):
    return tc.Speculative(method, tokens, model, adaptive=False)


def ops_of(graph):
    return graph.step.report.ops()


DRAFTS = {
    "dense": lambda: target_model(num_hidden_layers=1),
    "sliding": lambda: target_model("gemma3_text", num_hidden_layers=2),
    "only_sliding": lambda: target_model("mistral", num_hidden_layers=1),
    "latent": lambda: target_model("deepseek_v3", num_hidden_layers=1),
    "delta_rule": hybrid_model,
    "mamba": lambda: hybrid_model("mamba2"),
}


@pytest.mark.parametrize("kind", slow_except(DRAFTS, "dense"))
def test_a_draft_model_drafts_its_own_greedy_text(kind, as_on_gpu, monkeypatch):
    monkeypatch.setattr(draft_model, "CATCH_UP_SIZES", (8, 16))  # so that a prompt takes several passes
    monkeypatch.setattr(draft_model, "MAX_MERGED_BACKLOG", 4)
    eager = DRAFTS[kind]().to(as_on_gpu)
    draft = similar_to(eager)
    engine = tc.Engine(copy.deepcopy(eager), speculative=fixed("draft", copy.deepcopy(draft)), **SMALL)
    prompts = random_prompts(9, 1, 37, 4)
    assert_drafts(engine, eager, continuation_by(draft), prompts, spoils=False)
    assert_drafts(engine, eager, continuation_by(draft), [[*prompts[2][:30], 5, 6]], spoils=False)
    graph = engine._core.runner.drafter.graph
    assert graph.step.report.replays > 0 and any("paged" in op for op in ops_of(graph))


@pytest.mark.parametrize(
    "family", slow_except(["glm4_moe", "deepseek_v3", "qwen3_5_text", "qwen3_5_moe_text"], "glm4_moe")
)
def test_mtp_drafts_equal_those_of_transformers(family, tmp_path, as_on_gpu):
    eager, drafts_after = mtp_reference(save_with_mtp(tmp_path, family))
    engine = tc.Engine(tc.load(tmp_path, device=as_on_gpu), speculative=fixed("mtp"), **SMALL)
    assert_drafts(engine, eager, drafts_after, random_prompts(9, 1, 18, 4))
    ops = ops_of(engine._core.runner.drafter.layer)
    assert sum(op.endswith("attention") and "paged" in op for op in ops) == 1
    assert ("tensorcast.moe" in ops) == (family != "qwen3_5_text")


@pytest.mark.parametrize("source", slow_except(["z_lab", "folder", "module", "sliding"], "z_lab"))
def test_dflash_drafts_equal_those_of_transformers(source, tmp_path, as_on_gpu):
    eager = target_model()
    sliding = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3, "target_layer_ids": [3, 1]}
    given = draft = dflash_draft(**sliding if source == "sliding" else {})
    if source == "z_lab":
        given = save_as_z_lab(draft, tmp_path)
    elif source == "folder":
        draft.save_pretrained(tmp_path)
        given = str(tmp_path)
    engine = tc.Engine(copy.deepcopy(eager).to(as_on_gpu), speculative=fixed("dflash", given, 5), **SMALL)
    prompts = random_prompts(9, 1, 18, 4)
    assert_drafts(engine, eager, dflash_reference(eager, draft), prompts)
    assert_drafts(engine, eager, dflash_reference(eager, draft), [[*prompts[2], 5]])
    assert engine.stats.cached_tokens == 16

    drafter = engine._core.runner.drafter
    assert ops_of(drafter.block).count("tensorcast.paged_attention") == 2
    assert "tensorcast.paged_attention" not in ops_of(drafter.context_writer)
