"""`simulate` prices steps as estimates do, and follows the engine's settings and the deployment."""

import json
import random

import numpy as np
import pytest

import tensorcast as tc
from benchmarks.simulation import Recorder, run_load
from tensorcast.cli import main
from tensorcast.config.options import cost_options
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.simulation import Workers, simulate_rate
from tensorcast.planner.simulation.scheduler import Step, priced_context
from tensorcast.planner.simulation.traffic import poisson_arrivals
from tensorcast.planner.simulation.workers import prices_of, server_of
from tensorcast.planner.steps import Scenario
from tests.helpers import run_python, tiny_config, tiny_model
from tests.hybrids import hybrid_model

MODEL = "Qwen3-0.6B"
LOAD = {"input_len": 700, "output_len": 200}


def simulate(requests=None, model=MODEL, **arguments):
    return tc.simulate(model, requests, hardware="h100", **arguments)


def serving_model(model=MODEL, scenario=None, **options):
    checked = cost_options({"hardware": "h100", **options})
    return ServingModel(ModelSpec.find(model, None, None), checked, scenario or Scenario(**LOAD))


@pytest.mark.parametrize(
    ("model", "engine"),
    [
        (MODEL, "tensorcast"),
        pytest.param(MODEL, "vllm", marks=pytest.mark.slow),
        pytest.param("gpt-oss-20b", "tensorcast", marks=pytest.mark.slow),
        pytest.param("Qwen3.5-27B", "tensorcast", marks=pytest.mark.slow),
    ],
)
def test_interpolated_prices_are_close_to_the_cost_models(model, engine):
    served = serving_model(model, engine=engine)
    (prices,) = prices_of(served)
    draw = random.Random(0)
    errors = []
    for _ in range(60):
        decodes, context = round(2 ** draw.uniform(0, 8)), round(2 ** draw.uniform(5, 13))
        prefills = draw.choice([0, 1, 1, 3])
        tokens, cached = prefills * draw.randint(2, 680), draw.choice([0, draw.randint(1, 8000)])
        keys = tokens * (cached + tokens / max(prefills, 1) / 2)
        price = prices.seconds(Step(decodes, decodes * context, prefills, tokens, keys, (), ()))
        errors.append(abs(price / served.step_seconds(decodes, context, tokens, prefills, cached) - 1))
    assert np.mean(errors) < 0.01 and max(errors) < 0.08


def test_a_lone_request_takes_the_estimates_times_and_a_few_milliseconds_of_the_host():
    found, estimate = simulate([(5.0, 700, 200)]), tc.estimate_serving(MODEL, hardware="h100", **LOAD)
    assert found.tpot_s["p50"] == pytest.approx(estimate.tpot_s, rel=0.01)
    assert 0 < found.ttft_s["p99"] - estimate.ttft_s < 0.003
    assert found.duration_s == pytest.approx(found.ttft_s["max"] + 199 * found.tpot_s["max"])


def test_a_steady_load_has_the_time_per_token_of_an_estimate_at_its_mean_batch():
    found = simulate(request_rate=60, num_requests=1000, **LOAD)
    batch = round(60 * found.e2e_s["mean"])
    estimate = tc.estimate_serving(MODEL, hardware="h100", batch=batch, **LOAD)
    assert batch > 20 and found.tpot_s["mean"] == pytest.approx(estimate.tpot_s, rel=0.05)
    assert found.requests_per_s == pytest.approx(60, rel=0.1) and found.keeps_up
    assert found.ttft_s["p50"] < found.ttft_s["p99"] < found.ttft_s["p99.9"] <= found.ttft_s["max"]

    overloaded = simulate(request_rate=500, num_requests=1000, **LOAD)
    assert not overloaded.keeps_up and overloaded.most_running == 256 and "never cleared" in str(overloaded)


def test_rows_in_any_order_keep_their_own_times_and_one_token_has_no_time_per_token():
    rows = [(0.002, 3000, 1), (0.0, 50, 40), (0.001, 900, 9)]
    found, in_order = simulate(rows), simulate(np.array(sorted(rows)))
    assert found.e2e_s.samples.tolist() == in_order.e2e_s.samples[[2, 0, 1]].tolist()
    assert np.isnan(found.tpot_s.samples).tolist() == [True, False, False]
    assert found.tpot_s["mean"] == found.tpot_s.samples[1:].mean()


def test_the_engines_settings_limit_the_batch_and_a_small_cache_preempts():
    rows = [(0, 100, 400)] * 12
    free, limited, cramped = simulate(rows), simulate(rows, max_batch=4), simulate(rows, cache_tokens=2048)
    assert (free.most_running, free.preemptions, limited.most_running, limited.preemptions) == (12, 0, 4, 0)
    assert cramped.preemptions and min(cramped.duration_s, limited.duration_s) > 2 * free.duration_s
    with pytest.raises(tc.TensorcastError, match=r"longest request can never fit: its 3000 tokens and 5 new"):
        simulate([*rows, (1, 3000, 5)], cache_tokens=2048)


def test_a_cached_prefix_is_not_computed():
    cached, whole = (simulate([(0, 16000, 2, 15000)], prefix_cache=is_on) for is_on in (True, False))
    estimate = tc.estimate_serving(MODEL, hardware="h100", input_len=16000, output_len=2, cached_len=15000)
    assert estimate.ttft_s < cached.ttft_s["max"] < 1.5 * estimate.ttft_s < whole.ttft_s["max"] / 3


def test_workers_and_data_parallel_ranks_take_requests_in_turn():
    rows = [(arrival_s, 700, 50) for arrival_s in poisson_arrivals(40, 300, seed=0)]
    both = simulate(rows, workers=2)
    assert both.e2e_s.samples[::2] == pytest.approx(simulate(rows[::2]).e2e_s.samples)
    assert simulate(rows, parallel=tc.ParallelConfig(world_size=2)).to_dict() == both.to_dict() and both.gpus == 2


def test_a_prefill_pool_keeps_prompts_from_stalling_decodes():
    rows = [(0, 100, 300), *[(0.01 * index, 8000, 1) for index in range(5, 15)]]
    alone, together, split = simulate(rows[:1]), simulate(rows), simulate(rows, prefill=tc.Pool(workers=2))
    added_s = 299 * (split.tpot_s["max"] - alone.tpot_s["max"])
    assert 0 < added_s < 0.005 and split.gpus == 3  # the decode pool's host takes the request in
    assert together.tpot_s["max"] > 1.5 * split.tpot_s["max"]


@pytest.mark.parametrize("prefill_workers", [0, 2])
def test_one_worker_of_each_pool_stands_for_all_at_a_steady_rate(prefill_workers):
    served = serving_model()
    prefill = Workers(served.for_prompts, prefill_workers) if prefill_workers else None
    quick = simulate_rate(Workers(served, 3), 120, prefill)
    pool = tc.Pool(workers=prefill_workers) if prefill_workers else None
    whole = simulate(request_rate=120, num_requests=3000, workers=3, prefill=pool, **LOAD)
    assert quick.gpus == whole.gpus and quick.keeps_up
    assert quick.tpot_s["p90"] == pytest.approx(whole.tpot_s["p90"], rel=0.05)
    assert quick.ttft_s["p90"] == pytest.approx(whole.ttft_s["p90"], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "deployment",
    [
        {"engine": "vllm"},
        {"quant": "fp8", "parallel": tc.ParallelConfig(tensor_parallel_size=2)},
        {"parallel": tc.ParallelConfig(pipeline_parallel_size=2)},
        {"speculative": "mtp", "acceptance": 0.7},
    ],
)
def test_engines_layouts_and_speculation_have_the_estimates_time_per_token(deployment):
    estimate = tc.estimate_serving("Llama-3.1-8B", hardware="h100", **LOAD, **deployment)
    found = simulate([(0, 700, 200)], "Llama-3.1-8B", **deployment)
    host_s = 0.0005 if "parallel" in deployment and "quant" not in deployment else 0  # no other step hides it
    assert found.tpot_s["p50"] == pytest.approx(estimate.tpot_s + host_s, rel=0.03)
    assert found.gpus == estimate.total_gpus


@pytest.mark.slow
def test_a_hybrid_runs_as_many_requests_as_its_estimate_says():
    def batches(**settings):
        load = {"input_len": 980, "output_len": 300} | settings
        found = simulate(model="Qwen3.5-27B", request_rate=1000, num_requests=300, **load)
        return tc.estimate_serving("Qwen3.5-27B", hardware="h100", **load).max_batch, found.most_running

    by_default, sized = batches(), batches(max_batch=112, cache_tokens=112 * 1296)
    assert by_default[0] == by_default[1] < 100 and sized[0] >= sized[1] == 112

    long = serving_model("Qwen3.5-27B", Scenario(7700, 300))  # now the keys and values run out first
    blocks, slots = server_of(Workers(long)).num_blocks
    # An estimate leaves room for the logits of its own batch, and a default engine for those of 256 requests.
    assert abs(long.max_batch - blocks / (8000 // 16 + 1)) < 1 and long.max_batch < slots


@pytest.mark.slow
def test_a_model_with_windows_runs_as_many_requests_as_its_estimate_says():
    served = serving_model("gpt-oss-20b", Scenario(29700, 300))
    server = server_of(Workers(served))
    (blocks,) = [count for spec, count in zip(server.specs, server.num_blocks, strict=True) if not spec.window]
    assert abs(served.max_batch - blocks / (30000 // 16 + 1)) < 1
    assert serving_model("gpt-oss-20b", served.scenario._replace(sizes_cache=True)).max_batch == served.max_batch


@pytest.mark.slow
def test_the_simulated_engine_has_the_blocks_and_limits_of_a_real_one():
    model = hybrid_model(dtype="float32")
    engine = tc.Engine(model, max_batch=3, cache_tokens=200, prefill_chunk=32)
    scenario = Scenario(8, 8, prefill_chunk=32, max_batch=3, cache_tokens=200)
    served = serving_model(model.config, scenario)
    server, core = server_of(Workers(served)), engine._core
    assert (server.specs, server.num_blocks, server.limits) == (core.runner.layout.specs, core.num_blocks, core.limits)
    assert served.steps.block_bytes == [core.runner.layout.block_bytes()]


@pytest.mark.slow
def test_a_model_that_the_engine_cannot_serve_is_an_error():
    with pytest.raises(tc.TensorcastError, match="cannot be paged"):
        simulate([(0, 8, 8)], tiny_config("mamba"))
    with pytest.raises(tc.TensorcastError, match="no memory is left"):
        simulate([(0, 8, 8)], "Llama-3.1-70B")


@pytest.mark.parametrize(
    ("requests", "arguments", "message"),
    [
        (None, LOAD, "give the requests, or else a request rate"),
        ([(0, 5, 5)], LOAD, "their own lengths"),
        ([], {}, "empty"),
        (7, {}, "rows or the path"),
        ([(0, 5, 5), (0, 5)], {}, r"requests\[1\] must be the numbers"),
        ([(0, "5", 5)], {}, r"requests\[0\] must be the numbers"),
        ([(0, 5, 0)], {}, r"requests\[0\]: output_len must be a whole number from 1"),
        ([(float("inf"), 5, 5)], {}, "finite"),
        ([(0, 10**400, 5)], {}, "too large"),
        ("no such log.csv", {}, "cannot read the request log"),
        ([(0, 5, 5)], {"time_unit": "ms"}, "there is no log"),
        ([(0, 5, 5)], {"workers": 0}, "workers"),
        ([(0, 5, 5)], {"prefill": 2}, "Pool"),
        (None, {"request_rate": -1, **LOAD}, "request_rate"),
        (None, {"request_rate": 1e-9, **LOAD}, "take more than"),
        (None, {"request_rate": 1, "num_requests": 10**9, **LOAD}, "at most 2000000"),
        ([(0, 30000, 5)] * 700, {"prefill_chunk": 1}, "21,000,000 steps"),
    ],
)
def test_bad_arguments_are_errors_that_name_the_cause(requests, arguments, message):
    with pytest.raises(tc.TensorcastError, match=message):
        simulate(requests, **arguments)


def test_the_command_reads_a_log_and_stretches_it_to_a_rate(tmp_path, capsys):
    log = tmp_path / "log.csv"
    log.write_text("arrival_s,input_len,output_len\n0,700,20\n0.001,90,30\n0.004,50000,5\n")
    command = ["simulate", MODEL, "--hardware", "h100", str(log)]
    assert main([*command, "--request-rate", "0.5", "--json"]) == 0
    expected = simulate([(0, 700, 20), (1, 90, 30), (4, 50000, 5)])
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(expected.to_dict()))
    assert main([*command, "--prefill-workers", "2"]) == 0
    text = capsys.readouterr().out
    assert "p99" in text and "3 GPUs" in text and "40960 positions" in text

    log.write_text("input_len,output_len\n700,20\n")
    assert main(command) == 2 and "give a request rate" in capsys.readouterr().err
    assert main([*command, "--request-rate", "2"]) == 0


@pytest.mark.slow
def test_a_second_process_simulates_without_torch():
    simulate([(0, 8, 8)])
    call = f"tc.simulate({MODEL!r}, [(0, 8, 8)], hardware='h100')"
    code = f"import sys, tensorcast as tc; {call}; print('torch' in sys.modules)"
    assert run_python("-c", code).stdout.strip() == "False"


@pytest.mark.slow
def test_the_benchmark_records_every_token_and_step_of_a_real_engine(monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    model = tiny_model()
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    engine = tc.Engine(model, max_batch=4)
    recorder = Recorder(engine)
    times = run_load(engine, recorder, [(0.0, 9, 3), (0.05, 20, 5)], model.config.vocab_size)
    assert all(arrival_s < first < last for arrival_s, (first, last) in zip((0, 0.05), times, strict=True))
    steps = recorder.log()["steps"]
    assert sum(step["decodes"] for step in steps) == 6 and all(step["start_s"] < step["end_s"] for step in steps)
    assert [span for step in steps for span in step["prefills"]] == [(0, 9), (0, 20)]


def test_one_long_context_slows_our_decodes_more_than_its_share_of_the_mean():
    def time_per_token(lengths):
        return simulate([(0.0, length, 400) for length in lengths]).tpot_s["p50"]

    uneven, even = time_per_token([9000, *[1000] * 7]), time_per_token([2000] * 8)
    assert uneven > 1.1 * even
    assert priced_context(16000, 9000, 8, 0.25) == 8 * (2000 + 7000 / 4)
    assert priced_context(256000, 9000, 128, 0.25) == 128 * (2000 + 7000 / 8)
