import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.config.hardware import find_hardware
from tensorcast.config.options import cost_options
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.engine_overheads import fits
from tensorcast.planner.pools import LINK_EFFICIENCY, matched_workers
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.steps import Scenario, Step
from tests.helpers import layout, tiny_config

MODEL = "Qwen3-0.6B"
KV_BYTES = 28 * 2 * 8 * 128 * 2  # of one token: layers, K and V, heads, their size, bytes
LOAD = {"hardware": "h100", "engine": "vllm", "input_len": 4000, "output_len": 201, "batch": 32}
ENGINES = "vllm", "tensorcast"


def serve(**changes):
    return tc.estimate_serving(MODEL, **LOAD | changes)


def model_of(config=MODEL, **options):
    checked = cost_options({"hardware": "h100", "engine": "vllm", **options})
    return ServingModel(ModelSpec.find(config, None, None), checked, Scenario(4000, 201))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_cached_prefix_saves_its_prefill_but_is_still_attended_to_and_held(engine):
    load = {"engine": engine, "input_len": 32000, "batch": 1}
    whole, cached, short = serve(**load), serve(**load, cached_len=24000), serve(**load | {"input_len": 8000})
    assert short.ttft_s < cached.ttft_s < whole.ttft_s / 2
    assert cached.tpot_s == pytest.approx(whole.tpot_s)
    assert cached.memory.kv_cache == whole.memory.kv_cache


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("method", ["ngram", "mtp", "dflash"])
def test_speculation_costs_time_and_gains_the_accepted_tokens(engine, method):
    load = {"engine": engine, "batch": 1, "speculative": tc.Speculative(method, tokens=3)}
    never, half, always = (serve(**load, acceptance=chance) for chance in (0, 0.5, 1))
    assert serve(engine=engine, batch=1).tpot_s < never.tpot_s
    assert never.tpot_s / half.tpot_s == pytest.approx(1 + 0.5 + 0.25 + 0.125)
    assert never.tpot_s / always.tpot_s == pytest.approx(4)


def test_a_draft_model_runs_once_for_each_token_and_takes_memory():
    load = {"batch": 1, "acceptance": 0}
    drafted = serve(**load, speculative=tc.Speculative("draft", tokens=3, model=MODEL))
    looked_up = serve(**load, speculative=tc.Speculative("ngram", tokens=3))
    step = model_of().step_time(Step(1, 4100))
    assert drafted.tpot_s - looked_up.tpot_s == pytest.approx(3 * (step.seconds - step.host))
    assert drafted.memory.weights == 2 * looked_up.memory.weights
    assert drafted.memory.kv_cache == 2 * looked_up.memory.kv_cache


def test_verifying_reads_a_requests_cache_once():
    load = {"input_len": 30000, "batch": 16, "prefill": tc.Pool(workers=64)}
    plain = serve(**load)
    assert plain.bottleneck == "attention"
    assert serve(**load, speculative="ngram", acceptance=0).tpot_s < 1.1 * plain.tpot_s


def test_workers_multiply_the_rate_and_leave_the_latency():
    one, three = serve(), serve(workers=3)
    assert (three.tpot_s, three.tokens_per_s_per_gpu, three.total_gpus) == (one.tpot_s, one.tokens_per_s_per_gpu, 3)
    assert three.requests_per_s == pytest.approx(3 * one.requests_per_s)


def test_a_decode_pool_has_no_prefill_in_its_steps_and_all_gpus_count():
    found = serve(workers=2, prefill=tc.Pool(workers=5))
    assert found.tpot_s == pytest.approx(model_of().step_seconds(32, 4100))
    assert found.tpot_s < serve().tpot_s
    assert found.tokens_per_s_per_gpu == pytest.approx(found.requests_per_s * 201 / 7)
    assert json.loads(json.dumps(found.to_dict()))["prefill"]["gpus"] == 5


def test_too_few_prefill_workers_limit_the_rate_and_the_note_says_how_many_match():
    model = model_of()
    needed = matched_workers(model.as_prefill(), model.as_decode(32), 16)
    starved, matched = (serve(workers=16, prefill=tc.Pool(workers=count)) for count in (1, needed))
    supply = min(model.as_prefill().requests_per_s, 1 / starved.prefill.transfer_s)
    assert starved.requests_per_s == pytest.approx(supply)
    assert (starved.bottleneck, starved.prefill.utilization) == ("prefill", pytest.approx(1))
    assert f"takes {needed} prefill workers" in str(starved)
    assert matched.bottleneck != "prefill"
    assert starved.tpot_s < matched.tpot_s and starved.ttft_s > matched.ttft_s


@settings(max_examples=25, deadline=None)
@given(st.integers(1, 400), st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 2, 201]))
def test_split_serving_obeys_littles_law_and_outruns_neither_pool(batch, workers, prefill_workers, output_len):
    found = serve(batch=batch, workers=workers, prefill=tc.Pool(workers=prefill_workers), output_len=output_len)
    request_s = found.ttft_s + (output_len - 1) * found.tpot_s
    assert found.requests_per_s * request_s == pytest.approx(batch * workers)
    assert found.prefill.utilization <= 1 + 1e-9
    assert found.requests_per_s * (output_len - 1) * found.tpot_s <= workers * found.max_batch * (1 + 1e-9)


@pytest.mark.parametrize(
    ("hardware", "pool", "link"),
    [
        ("h100", tc.Pool(workers=7), 450e9),
        ("h100", tc.Pool(workers=8), 50e9),
        ("gb200", tc.Pool(workers=71), 900e9),
        ("h100", tc.Pool(hardware="a100"), 25e9),
    ],
)
def test_the_kv_cache_crosses_the_network_unless_both_pools_share_a_node(hardware, pool, link):
    found = serve(hardware=hardware, prefill=pool)
    assert found.prefill.transfer_s == pytest.approx(4001 * KV_BYTES / (link * LINK_EFFICIENCY))  # with the first token


def test_a_prefill_pool_has_its_own_gpu_and_must_fit_too():
    same, slower = (serve(prefill=tc.Pool(workers=4, hardware=name)) for name in ("h100", "l4"))
    assert slower.ttft_s > 2 * same.ttft_s
    small = serve(prefill=tc.Pool(hardware=dataclasses.replace(find_hardware("h100"), memory=10**9)))
    assert same.memory.fits and not small.memory.fits
    assert "prefill pool does not fit" in str(small)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_pipeline_shares_the_memory_and_needs_several_requests_to_gain(engine):
    stages = tc.ParallelConfig(pipeline_parallel_size=2)
    alone, piped = serve(engine=engine, batch=1), serve(engine=engine, batch=1, parallel=stages)
    assert piped.tpot_s > alone.tpot_s
    assert piped.memory.kv_cache == alone.memory.kv_cache / 2
    alone, piped = serve(engine=engine, batch=128), serve(engine=engine, batch=128, parallel=stages)
    assert 1.2 < piped.requests_per_s / alone.requests_per_s < 2.1
    assert "pipeline parallelism" in piped.error.unmeasured[0]


def test_the_range_is_that_of_left_out_servers_and_widens_for_what_was_never_measured():
    measured = serve()
    low, high = fits()["error"]["aggregated"]["tpot"]
    assert measured.tpot_range_s == pytest.approx((low * measured.tpot_s, high * measured.tpot_s))
    assert not measured.error.unmeasured
    faster = dataclasses.replace(find_hardware("h100"), bandwidth=9e12)
    for changes, words in (
        ({"hardware": "l4"}, "on the l4"),
        ({"hardware": faster}, "this h100"),
        ({"cached_len": 9}, "cached"),
    ):
        found = serve(**changes)
        assert words in found.error.unmeasured[0] and found.error.unmeasured[0] in found.notes
        assert found.error.tpot.low < low and found.error.tpot.high > high


@pytest.mark.slow
def test_other_engines_exchange_tokens_only_between_data_parallel_ranks():
    def kernels(parallel):
        return model_of(tiny_config("qwen3_moe"), parallel=parallel).steps.stage_kernels(Step(8, 100))[0]

    sliced, same_tokens = kernels(layout(2, 2)), kernels(layout(2, 2, expert_parallel_size=2))
    assert (same_tokens.all_reduces, same_tokens.exchanges) == (sliced.all_reduces, sliced.exchanges)
    apart = kernels(layout(2, 1, expert_parallel_size=2))
    assert (apart.all_reduces, apart.exchanges) == (0, 2 * apart.expert_layers)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cached_len": 4000}, "at most 3999"),
        ({"cached_len": -1}, "cached_len must be a whole number"),
        ({"speculative": "mtp"}, "needs acceptance"),
        ({"acceptance": 0.8}, "needs speculative"),
        ({"speculative": "mtp", "acceptance": 80}, "from 0 to 1"),
        ({"speculative": "mtp", "acceptance": float("nan")}, "from 0 to 1"),
        ({"speculative": "eagle", "acceptance": 0.8}, "choose from: ngram"),
        ({"speculative": "draft", "acceptance": 0.8}, "needs a draft model"),
        ({"workers": 0}, "workers must be"),
        ({"prefill": tc.ParallelConfig()}, "must be a tensorcast.Pool"),
        ({"prefill": tc.Pool(quant=tc.QuantConfig(kv_cache="fp8"))}, "one dtype"),
    ],
)
def test_a_bad_deployment_is_an_error(changes, message):
    with pytest.raises(tc.TensorcastError, match=message):
        serve(**changes)


@pytest.mark.parametrize(
    "fields", [{"parallel": 8}, {"workers": 1.5}, {"batch": 0}, {"hardware": "h1"}, {"quant": "x"}]
)
def test_a_bad_pool_is_an_error(fields):
    with pytest.raises(tc.TensorcastError):
        tc.Pool(**fields)


@pytest.mark.slow
def test_a_cache_dtype_that_the_config_declares_is_reported_and_binds_the_prefill_pool():
    declared = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    config = tiny_config("llama", quantization_config=declared, dtype="bfloat16")
    load = {"input_len": 20, "output_len": 5, "hardware": "h100", "engine": "trtllm"}
    assert tc.estimate_serving(config, **load).kv_cache == "fp8"
    assert tc.estimate_serving(config, prefill=tc.Pool(quant="none"), **load).prefill.quant.kv_cache == "fp8"
    assert tc.estimate_serving(config, quant="none", **load).kv_cache is None
