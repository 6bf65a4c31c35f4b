"""The drafters that are models make transformers' own drafts, and leave the output as it is."""

import copy
from unittest import mock

import pytest
import torch

import tensorcast as tc
from tensorcast.config.hardware import find_hardware
from tensorcast.engine.kept import kept_state
from tensorcast.engine.speculation import draft_model, methods, model_drafter
from tensorcast.engine.speculation.draft_graph import DraftGraph
from tensorcast.testing import run_ranks
from tensorcast.weights.owned import OwnedCache
from tests.engine.draft_heads import (
    PREFIXED,
    dflash_draft,
    dflash_reference,
    edit_checkpoint,
    mtp_reference,
    recorded_drafts,
    save_as_z_lab,
    save_with_mtp,
)
from tests.engine.drafting import ScriptedDrafter
from tests.helpers import each_alone, layout, random_prompts, run_python, slow_except, tiny_model
from tests.hybrids import hybrid_model
from tests.vision_models import image_prompt, reference, vision_model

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
    noise = torch.randn(head.shape).to(head)  # the same on every device
    draft.lm_head.weight = torch.nn.Parameter(head + 0.2 * head.std() * noise)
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
    replace = ScriptedDrafter(map(list.__add__, prompts, expected), errors=0.3, wrong=1) if spoils else None
    launching = mock.patch.object(DraftGraph, "__call__", autospec=True, side_effect=DraftGraph.__call__)
    with recorded_drafts(replace) as recorded, launching as launches:
        assert outputs_of(engine, prompts) == expected
    if engine._core.runner.pads_steps:  # each pass was captured in advance
        assert all(shape in graph.shapes for (graph, shape), _ in launches.call_args_list)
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


@SLOW
def test_a_model_without_attention_drafts_for_one_with_it():
    eager, draft = DRAFTS["dense"](), hybrid_model("mamba2", vocab_size=96)
    prompts = [[5, 100, 7] * 7]
    with recorded_drafts() as recorded:
        results = tc.generate(eager, prompts, 6, speculative=fixed("draft", copy.deepcopy(draft)), block_size=4)
    assert recorded and results == each_alone(eager, prompts, 6)
    assert all([drafts] == each_alone(draft, [[min(x, 95) for x in text]], len(drafts)) for text, drafts in recorded)


def drafting_setup(method, folder, **options):
    """Return an eager model, a function that prepares a copy, the speculation, and the reference for its drafts."""
    if method == "mtp":
        eager, drafts_after = mtp_reference(save_with_mtp(folder))
        return eager, lambda: tc.load(folder, device="cpu", **options), fixed("mtp"), drafts_after
    eager = target_model(num_hidden_layers=3)
    draft = similar_to(eager) if method == "draft" else dflash_draft()
    draft.save_pretrained(folder)
    drafts_after = continuation_by(draft) if method == "draft" else dflash_reference(eager, draft)
    return eager, lambda: tc.prepare(copy.deepcopy(eager), **options), fixed(method, folder), drafts_after


METHODS = "draft", "mtp", "dflash"
LAYOUTS = {
    "plain": layout(2, 2),
    "split_tokens": layout(2, 2, sequence_parallel=True, embedding_parallel="row"),
}


@SLOW
@pytest.mark.parametrize("parallel", LAYOUTS)
@pytest.mark.parametrize("method", METHODS)
def test_a_sharded_drafter_makes_the_same_drafts(method, parallel, tmp_path):
    eager, prepare, speculative, drafts_after = drafting_setup(method, tmp_path, parallel=LAYOUTS[parallel])
    prompts = random_prompts(9, 2)

    def rank(_):
        engine = tc.Engine(prepare(), speculative=speculative, **SMALL)
        drafter = engine._core.runner.drafter
        assert "tensorcast.all_reduce" in ops_of(drafter.graphs[0])
        assert 2 * drafter.block_bytes() == len(drafter.layout.tensors()) * 2 * 16 * SMALL["block_size"] * 4
        assert method != "dflash" or "tensorcast.all_reduce" not in ops_of(drafter.context_writer)
        return outputs_of(engine, prompts)

    with recorded_drafts() as recorded:
        assert run_ranks(2, rank) == [each_alone(eager, prompts, NEW_TOKENS)] * 2
    assert recorded and all(drafts == drafts_after(text, len(drafts)) for text, drafts in recorded)


@SLOW
@pytest.mark.parametrize("method", METHODS)
def test_a_quantized_model_lends_its_head_and_its_kind_of_cache(method, tmp_path):
    quant = tc.QuantConfig("w8a16", head="w8a16", kv_cache="int8")
    _, prepare, speculative, drafts_after = drafting_setup(method, tmp_path, quant=quant)
    model = prepare()
    prompts = random_prompts(9, 2)
    expected = tc.generate(model, prompts, NEW_TOKENS)
    with recorded_drafts() as recorded:
        assert tc.generate(model, prompts, NEW_TOKENS, speculative=speculative) == expected
    agree = [drafts[:1] == drafts_after(text, 1) for text, drafts in recorded]
    assert sum(agree) > 0.7 * len(agree)
    drafter = kept_state(model._tensorcast).runner.drafter
    assert drafter.block_bytes() < len(drafter.layout.tensors()) * 2 * 16 * 16 * 4 / 2
    assert method == "draft" or drafter.output_head.step.report.applied["quantize"]


class Scheduled:
    """A policy that drafts or pauses as a test says."""

    def __init__(self, drafter):
        self.drafter = drafter
        self.drafts = True

    def choose(self, parts, allowed):
        self.drafter.expect_drafts(self.drafts)
        return allowed[-1] * self.drafts

    def record(self, asked, drafted, accepted):
        pass


def paused_for(engine, prompt, num_steps):
    """Run a request whose first steps see no drafter, and return the drafts of the rest."""
    policy = engine._core.scheduler.policy = Scheduled(engine._core.runner.drafter)
    policy.drafts = False
    policy.drafter.expect_drafts(False)
    engine.add(prompt, tc.SamplingParams(max_new_tokens=num_steps + 8, temperature=0))
    with recorded_drafts() as recorded:
        for _ in range(num_steps):
            engine.step()
        assert not any(graph.step.report.calls for graph in policy.drafter.graphs)
        policy.drafts = True
        while engine.has_work():
            engine.step()
    return recorded


@SLOW
@pytest.mark.parametrize("kind", ["dense", "delta_rule"])
def test_a_draft_model_catches_up_after_a_pause(kind):
    eager = DRAFTS[kind]()
    draft = similar_to(eager)
    engine = tc.Engine(eager, speculative=fixed("draft", copy.deepcopy(draft)), **SMALL)
    recorded = paused_for(engine, *random_prompts(9), 20)
    assert recorded and all(drafts == each_alone(draft, [text], len(drafts))[0] for text, drafts in recorded)


@SLOW
def test_a_draft_model_computes_the_cached_blocks_that_it_has_not_seen():
    eager = DRAFTS["dense"]()
    draft = similar_to(eager)
    engine = tc.Engine(copy.deepcopy(eager), speculative=fixed("draft", copy.deepcopy(draft)), **SMALL)
    (prompt,) = random_prompts(21)
    engine.add(prompt, tc.SamplingParams(max_new_tokens=1))  # which ends before any draft
    while engine.has_work():
        engine.step()
    assert_drafts(engine, eager, continuation_by(draft), [prompt, [*prompt[:13], 7]], spoils=False)
    assert engine.stats.cached_tokens == 20 + 12


@SLOW
def test_a_head_reads_nothing_of_the_steps_that_it_has_missed():
    """Whatever an earlier request has left in the cache, the drafts after a pause are the same."""
    eager = target_model(num_hidden_layers=3)
    speculative = fixed("dflash", dflash_draft())
    (prompt,) = random_prompts(9)
    runs = []
    for stale in 0.0, 50.0:
        engine = tc.Engine(eager, speculative=speculative, **SMALL)
        drafter = engine._core.runner.drafter
        for source in drafter.layout.tensors():
            OwnedCache.of(drafter._fixed[source]).buffers[0].fill_(stale)
        after_pause = paused_for(engine, prompt, 6)
        with recorded_drafts() as after_cached_prefix:
            outputs_of(engine, [prompt])
        runs.append(after_pause + after_cached_prefix)
    assert engine.stats.cached_tokens == 8 and len(runs[0]) > 8 and runs[0] == runs[1]


@SLOW
@pytest.mark.parametrize("method", METHODS)
def test_generate_keeps_its_drafter_and_samples_as_without_one(method, tmp_path, as_on_gpu, monkeypatch):
    """It also prices the graphs, as on a GPU."""
    for module in methods, model_drafter:
        monkeypatch.setattr(module, "gpu_profile", lambda _: find_hardware("h100"))
    _, prepare, speculative, _ = drafting_setup(method, tmp_path)
    speculative = tc.Speculative(method, 7, speculative.model)
    model = prepare().to(as_on_gpu)
    settings = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 3, "block_size": 4}
    drafters = set()
    for prompts, more in (random_prompts(5), {}), (random_prompts(9, 20, 3, 11), {"cache_tokens": 64}):
        with recorded_drafts() as recorded:
            results = tc.generate(model, prompts, 30, speculative=speculative, **settings, **more)
        runner = kept_state(model._tensorcast).runner
        drafters.add(runner.drafter)
        assert recorded and results == tc.generate(copy.deepcopy(model), prompts, 30, **settings)
    assert len(drafters) == 1 and runner.drafter.reserved_bytes() > 0
    catch_up_s, step_s = runner.policy.times.at(4, 100)
    assert catch_up_s > 0 and step_s[0] < step_s[1] < step_s[7]


@SLOW
@pytest.mark.parametrize("method", ["draft", "dflash"])
def test_the_kernels_make_the_same_drafts_in_the_interpreter(method):
    """Only drafters give them runs that are not causal, and prefills that each end in padding."""
    code = f"""if True:
        import copy, torch
        from tests.engine import test_drafters as t
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        t.NEW_TOKENS = 7
        if {method!r} == "draft":
            eager = t.hybrid_model()
            draft = t.similar_to(eager)
            drafts_after = t.continuation_by(copy.deepcopy(draft))
        else:
            eager = t.target_model(num_hidden_layers=1)
            draft = t.dflash_draft(target_layer_ids=[0])
            drafts_after = t.dflash_reference(eager, draft)
        engine = t.tc.Engine(copy.deepcopy(eager), speculative=t.fixed({method!r}, draft, 2), **t.SMALL)
        t.assert_drafts(engine, eager, drafts_after, t.random_prompts(5, 2), spoils={method!r} == "dflash")
        print(engine._core.runner.drafter.graphs[0].step.report)
    """
    assert "flash" in run_python("-c", code, TRITON_INTERPRET="1").stdout


@SLOW
def test_a_model_with_images_drafts_with_the_mtp_layer_beside_its_tower(tmp_path):
    eager = vision_model("qwen3_5")
    eager.save_pretrained(tmp_path)

    def add_layer(stored):
        last = {name: x for name, x in stored.items() if "language_model.layers.1." in name}
        stored |= {"mtp.layers.0." + name.partition(".layers.1.")[2]: x.clone() for name, x in last.items()}
        stored |= {f"{name}.weight": torch.rand(64) for name in PREFIXED} | {"mtp.fc.weight": torch.randn(64, 128)}

    edit_checkpoint(tmp_path, add_layer)
    prompt = image_prompt("qwen3_5", 3, (2, 2), 2)
    with recorded_drafts() as recorded:
        results = tc.generate(tc.load(tmp_path, device="cpu", images=True), [prompt], 8, speculative=fixed("mtp"))
    assert recorded and results == [reference(eager, prompt, 8)[0]]


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_no_drafter_waits_for_the_gpu(method, tmp_path):
    _, prepare, speculative, _ = drafting_setup(method, tmp_path)
    engine = tc.Engine(prepare().to("cuda", torch.bfloat16), speculative=speculative, **SMALL)
    for prompt in random_prompts(9, 1, 18, 4):
        engine.add(prompt, tc.SamplingParams(max_new_tokens=NEW_TOKENS))
    engine.step()  # which checks the weights
    torch.cuda.set_sync_debug_mode("error")  # it lets the wait for an event pass
    try:
        while engine.has_work():
            engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert engine.stats.drafted > 0
