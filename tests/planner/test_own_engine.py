"""Estimates of our own engine price the graph and the defaults that it runs."""

import shlex
from collections import Counter

import pytest
import transformers

import tensorcast as tc
from tensorcast.config.engine_defaults import MAX_BATCH, MAX_PREFILLS
from tensorcast.config.options import cost_options
from tensorcast.cost.analysis.prefill_chunk import matrix_work
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.ops.paged import PREFILL_MULTIPLE
from tensorcast.planner import paged_steps
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.steps import Scenario
from tests.helpers import randomize, run_python, tiny_config

MODEL = "Qwen3-0.6B"
LOAD = {"hardware": "h100", "input_len": 700, "output_len": 200}
THREE_LAYERS = {"num_hidden_layers": 3, "dtype": "float32"}
WINDOWS = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}


def decode_step(model, scenario, batch=1, **options):
    served = ServingModel(ModelSpec.find(model, None, None), cost_options({"hardware": "h100", **options}), scenario)
    return served.trace, served.steps.timed(batch).decode


@pytest.mark.parametrize(
    ("family", "changes", "quant"),
    [
        ("qwen3", {}, None),
        pytest.param("qwen3_moe", {}, tc.QuantConfig("fp8", kv_cache="fp8"), marks=pytest.mark.slow),
        pytest.param("deepseek_v3", {"first_k_dense_replace": 1}, None, marks=pytest.mark.slow),
        pytest.param("gpt_oss", WINDOWS, "w8a16", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_the_priced_graph_has_the_ops_and_the_matrix_work_of_the_graph_that_generate_runs(family, changes, quant):
    config = tiny_config(family, **THREE_LAYERS, **changes)
    trace, step = decode_step(config, Scenario(8, 8), quant=quant)
    priced = Counter()
    for event, count in step.runs:
        priced[event.name] += count

    model = tc.prepare(randomize(transformers.AutoModelForCausalLM.from_config(config)), quant=quant)
    tc.generate(model, [[1, 2, 3], [4, 5]], 2)
    report = tc.reports(model)[-1]
    ran = Counter(name for name in report.ops() if name.startswith("tensorcast."))
    assert ran == {name: count for name, count in priced.items() if name.startswith("tensorcast.")}
    assert ran["tensorcast.paged_attention"] + ran["tensorcast.paged_latent_attention"] == 3
    assert priced["sampling"] == 1 and trace.matrix_work == matrix_work(report.programs["fuse"])


def test_the_defaults_are_each_engines_own():
    ours, theirs = (tc.estimate_serving(MODEL, batch=300, engine=name, **LOAD) for name in ("tensorcast", "vllm"))
    assert (ours.prefill_chunk, theirs.prefill_chunk, MAX_PREFILLS) == (1024, 8192, PREFILL_MULTIPLE)
    assert ours.tpot_s == tc.estimate_serving(MODEL, batch=MAX_BATCH, prefill_chunk=1024, **LOAD).tpot_s
    assert "max_batch allows 256 requests" in str(ours) and "queue" not in str(theirs)
    assert tc.estimate_serving(MODEL, batch=300, max_batch=300, **LOAD).tpot_s > ours.tpot_s
    with pytest.raises(tc.TensorcastError, match="max_batch"):
        tc.estimate_serving(MODEL, max_batch=0, **LOAD)


def test_a_plans_command_has_the_batch_and_the_chunk_that_were_priced():
    short = LOAD | {"input_len": 20, "output_len": 20}
    plans = tc.plan(MODEL, gpus=1, **short)
    assert plans[0].batch == MAX_BATCH and "give max_batch to try more" in plans.notes[-1]
    given = tc.plan(MODEL, gpus=1, max_batch=512, prefill_chunk=700, **short)[0]
    for plan in plans[0], given:
        words = shlex.split(plan.command)
        batch, chunk = (int(words[words.index(flag) + 1]) for flag in ("--batch", "--prefill-chunk"))
        found = tc.estimate_serving(MODEL, batch=batch, max_batch=batch, prefill_chunk=chunk, **short)
        assert (found.tpot_s, found.ttft_s) == (plan.tpot_s, plan.ttft_s)
        # Without a given chunk, the engine leaves room for the largest that it may choose: that of a lone request.
        largest = chunk if plan is given else tc.estimate_serving(MODEL, batch=1, **short).prefill_chunk
        assert (
            plan.memory
            == tc.estimate_serving(MODEL, batch=batch, max_batch=batch, prefill_chunk=largest, **short).memory
        )
    assert plan.batch > MAX_BATCH


def test_a_single_request_costs_about_its_static_steps_and_chunks_add_the_weights_again():
    load = {"hardware": "h100", "input_len": 2048, "output_len": 101}
    whole, chunked = (tc.estimate_serving(MODEL, prefill_chunk=chunk, **load) for chunk in (2048, 256))

    def in_engine(**sizes):
        return paged_steps.SLOWDOWN * tc.estimate_step(MODEL, hardware="h100", **sizes).latency_s

    assert whole.tpot_s == pytest.approx(in_engine(context=2098), rel=0.01)
    assert whole.ttft_s == pytest.approx(in_engine(tokens=2048), rel=0.02)
    chunks = [in_engine(tokens=256, context=256 * index) for index in range(8)]
    assert whole.ttft_s < chunked.ttft_s == pytest.approx(sum(chunks), rel=0.02)


def test_steps_are_padded_only_for_cuda_graphs():
    def ttft(tokens, **options):
        load = {"input_len": tokens, "output_len": 1, "prefill_chunk": 8192}
        return tc.estimate_serving(MODEL, hardware="h100", **load, **options).ttft_s

    assert ttft(4097, cuda_graphs=False) < ttft(4097) == ttft(4608) == ttft(4608, cuda_graphs=False)


@pytest.mark.slow
def test_each_layer_reads_only_its_own_window():
    _, step = decode_step(tiny_config("gpt_oss", **THREE_LAYERS, **WINDOWS), Scenario(400, 1))
    flops = {event.flops: count for event, count in step.runs if event.category == "attention"}
    assert flops == {2 * 4 * 32 * 4: 2, 2 * 4 * 32 * 401: 1}  # heads, the width of a key and its value, keys


@pytest.mark.slow
def test_a_model_that_cannot_be_paged_is_priced_over_a_static_cache_also_from_the_cache_on_disk(tmp_path):
    tiny_config("mamba").save_pretrained(tmp_path / "unpaged")
    tiny_config().save_pretrained(tmp_path / "paged")
    found = [tc.estimate_serving(tmp_path / name, **LOAD) for name in ("unpaged", "paged")]
    assert ["cannot be paged, because its layers keep other state" in str(x) for x in found] == [True, False]
    assert "chunks of 64 tokens" in str(found[0])  # its scan is a loop over the tokens
    code = (
        "import sys, tensorcast as tc\n"
        f"print([tc.estimate_serving(path, **{LOAD}).tpot_s for path in sys.argv[1:]], 'torch' in sys.modules)"
    )
    done = run_python("-c", code, str(tmp_path / "unpaged"), str(tmp_path / "paged"))
    assert done.stdout.strip() == f"{[x.tpot_s for x in found]} False"
