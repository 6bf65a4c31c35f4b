"""Plans as answers to a buyer: their margin, range and bill, split pools, percentiles and the report."""

import json
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.cli import main
from tensorcast.config.hardware import find_hardware
from tensorcast.estimator.sizes import largest_within
from tensorcast.hf.catalog import look_up
from tensorcast.planner.digits import show_rough
from tensorcast.planner.layouts import pipeline_layouts
from tests.cost.test_page import Page
from tests.helpers import layout

MODEL = "Qwen3-0.6B"
ONE, TWO = layout(1, 1), layout(2, 2)
LOAD = {"input_len": 4000, "output_len": 200}
QUESTION = {"hardware": "h100", "engine": "vllm", "request_rate": 300, "max_tpot_s": 0.012, "layouts": [ONE], **LOAD}
FLAGS = "--hardware", "h100", "--engine", "vllm", "--input-len", "4000", "--output-len", "200", "--request-rate", "300"


def ask(model=MODEL, **changes):
    return tc.plan(model, **QUESTION | changes)


def test_the_margin_keeps_plans_from_the_limit_and_takes_more_gpus():
    tight, usual, wide = (ask(**margin)[0] for margin in ({"margin": 0}, {}, {"margin": 0.4}))
    assert tight.gpus <= usual.gpus < wide.gpus
    assert usual.tpot_s <= 0.9 * 0.012 and wide.tpot_s <= 0.6 * 0.012
    lone = tc.estimate_serving(MODEL, hardware="h100", engine="vllm", **LOAD).tpot_s
    with pytest.raises(tc.NoPlan, match="less the margin of 10%"):
        ask(max_tpot_s=1.05 * lone)


@pytest.mark.parametrize("limit", [0.012, 0.005])
def test_the_range_is_what_a_search_gives_for_servers_at_the_ends_of_the_error(limit):
    best = ask(request_rate=3000, max_tpot_s=limit)[0]
    error = best.error
    ends = (error.tpot.low, error.throughput.high), (error.tpot.high, error.throughput.low)
    searched = [ask(request_rate=3000 / rate, max_tpot_s=limit / time, margin=0)[0].gpus for time, rate in ends]
    assert best.gpus_range == pytest.approx(searched, rel=0.06)
    assert best.gpus_range[0] < best.gpus < best.gpus_range[1]


def test_a_layout_that_may_never_meet_the_limit_has_no_upper_count():
    lone = tc.estimate_serving(MODEL, hardware="h100", engine="vllm", **LOAD).tpot_s
    plans = ask(max_tpot_s=1.01 * lone, margin=0)
    assert plans[0].gpus_range[1] is None and "misses a limit with any number of GPUs" in str(plans)


def test_idle_gpus_are_in_the_bill():
    best = ask(request_rate=0.5, price=2)[0]
    assert (best.gpus, best.cost_per_month) == (1, 2 * 730)
    assert best.cost_per_million_tokens == pytest.approx(2 / (0.5 * 200 * 3600 / 1e6))


def test_plans_are_distinct_and_each_gpu_gets_its_best_or_its_cause():
    plans = ask(hardware=["h100", "a100", "l4"], max_tpot_s=0.007, quant=[None, "none"], layouts=[ONE, ONE])
    keys = [(plan.hardware.name, plan.parallel) for plan in plans]
    assert len(set(keys)) == len(keys) and set(plans.best_by_hardware) == {"h100", "a100"}
    for name, best in plans.best_by_hardware.items():
        assert best.gpus == ask(hardware=name, max_tpot_s=0.007)[0].gpus and best.command in str(plans)
    assert any(note.startswith("No plan on the l4 alone meets the limits: the time per") for note in plans.notes)


def test_a_pipeline_says_that_it_was_never_measured():
    plans = ask(layouts=[ONE, tc.ParallelConfig(pipeline_parallel_size=2)])
    plain, pipeline = (next(x for x in plans if x.parallel.pipeline_parallel_size == size) for size in (1, 2))
    assert "--pipeline-parallel-size 2" in pipeline.command and pipeline.gpus == 2 * pipeline.replicas
    assert pipeline.error.median > plain.error.median and "pipeline parallelism" in " ".join(pipeline.risks)
    assert "never measured with pipeline parallelism" in str(plans)


def test_pipelines_are_tried_where_one_node_is_too_small_or_has_no_nvlink():
    def tried(gpu, weights):
        found = pipeline_layouts(64, find_hardware(gpu), weights * 10**9, False, lambda _: True)
        return [(x.tensor_parallel_size, x.pipeline_parallel_size) for x in found]

    assert tried("h100", 810) == [(8, 2), (8, 4)]
    assert tried("l40s", 140) == [(2, 2), (1, 4), (4, 2), (1, 8)]


def test_a_cached_prefix_and_speculation_save_gpus_and_reach_the_command():
    plain, cached = ask()[0], ask(cached_len=3500)[0]
    drafting = ask(speculative=tc.Speculative("ngram", 3), acceptance=0.9)[0]
    assert cached.gpus < plain.gpus and "--enable-prefix-caching" in cached.command
    assert drafting.gpus < plain.gpus and '"num_speculative_tokens": 3' in drafting.command


def test_split_pools_both_keep_up_and_neither_has_a_worker_to_spare():
    plans = ask(disaggregate=True, max_ttft_s=1.0, margin=0)
    split = next(plan for plan in plans if plan.prefill)
    pool = split.prefill
    assert split.gpus == split.total_gpus == split.replicas + pool.workers and any(not x.prefill for x in plans)
    assert pool.utilization <= 0.9 < pool.utilization * pool.workers / (pool.workers - 1)
    assert split.batch * split.replicas / (199 * split.tpot_s) >= 300  # by Little's law
    fewer = tc.estimate_serving(
        MODEL,
        hardware="h100",
        engine="vllm",
        batch=math.ceil(300 * 199 * 0.012 / (split.replicas - 1)) + 1,  # an arrival joins the mean batch
        prefill=tc.Pool(workers=1000),
        **LOAD,
    )
    assert fewer.tpot_s > 0.012 or fewer.max_batch < fewer.batch
    assert split.command.count("vllm serve") == 2 and any("the best split plan costs" in x for x in plans.notes)


@pytest.mark.parametrize(
    "question",
    [
        {"input_len": 2000, "output_len": 400, "request_rate": 12},
        {"input_len": 24000, "output_len": 100, "request_rate": 1.5},  # a batch of a few, which prompts stall
        {"input_len": 24000, "output_len": 100, "request_rate": 1.5, "engine": "tensorcast"},
    ],
)
def test_a_plan_for_a_rate_has_the_means_of_random_arrivals(question):
    best = ask(**question, max_tpot_s=None, margin=0)[0]
    at_batch = {"request_rate": best.requests_per_s}  # the plan's batch is rounded up, and serves a little more
    found = tc.simulate(MODEL, **{"hardware": "h100", "engine": "vllm"} | question | at_batch)
    assert best.gpus == 1 and "arrive at random" in best.notes[0]
    assert best.tpot_s == pytest.approx(found.tpot_s["mean"], rel=0.1)
    assert best.ttft_s == pytest.approx(found.ttft_s["mean"], rel=0.3)


def test_one_pool_and_split_pools_are_compared_under_the_same_arrivals():
    plans = ask(disaggregate=True, max_ttft_s=0.08, max_tpot_s=None)
    whole = next(plan for plan in plans if not plan.prefill)
    in_bursts = tc.estimate_serving(MODEL, batch=whole.batch, hardware="h100", engine="vllm", **LOAD)
    assert whole.tpot_s == in_bursts.tpot_s and whole.ttft_s <= 0.08 < in_bursts.ttft_s


def test_a_server_of_one_request_at_a_time_is_kept_busy_by_a_queue():
    lone = tc.estimate_serving(MODEL, hardware="h100", engine="vllm", **LOAD)
    patient, hurried = (ask(max_batch=1, max_ttft_s=limit)[0] for limit in (None, 2 * lone.ttft_s))
    assert patient.batch == 1 and 0.8 < 300 / (patient.gpus * lone.requests_per_s) <= 0.9
    assert patient.ttft_s > 10 * lone.ttft_s and hurried.gpus > 2 * patient.gpus


def test_split_pools_fill_the_given_gpus_and_may_be_of_different_kinds():
    plans = ask(disaggregate=True, request_rate=None, gpus=7)
    assert {plan.gpus for plan in plans} == {7} and any(plan.prefill for plan in plans)
    price = {"l40s": 0.8, "h200": 3.0}
    plans = ask(disaggregate=True, hardware=list(price), price=price, max_tpot_s=0.005)
    mixed = next(plan for plan in plans if len(plan.gpus_by_kind) == 2)
    assert (mixed.prefill.hardware.name, mixed.hardware.name) == ("l40s", "h200")
    assert mixed.cost_per_month == pytest.approx(730 * (0.8 * mixed.prefill.gpus + 3.0 * mixed.replicas))


def test_our_engine_is_offered_no_split_serving():
    plans = ask(engine="tensorcast", disaggregate=True)
    assert not any(plan.prefill for plan in plans) and "has no split serving" in plans.notes[0]


@pytest.mark.parametrize(
    "question", [{"request_rate": 40}, pytest.param({"request_rate": None, "gpus": 1}, marks=pytest.mark.slow)]
)
def test_a_plan_at_a_percentile_holds_in_a_longer_simulation(question):
    settings = {"hardware": "h100", "engine": "tensorcast", **LOAD}
    limits = {"max_tpot_s": 0.02, "max_ttft_s": 0.07}
    by_mean = ask(**question, **settings, **limits)[0]
    best = ask(**question, **settings, **limits, percentile=99)[0]
    assert best.request_rate / best.gpus < by_mean.request_rate / by_mean.gpus
    assert best.ttft_s < best.percentile_ttft_s <= 0.9 * 0.07

    def p99(plan):
        traffic = {"request_rate": plan.request_rate, "num_requests": 4000, "seed": 5, "workers": plan.replicas}
        return tc.simulate(MODEL, **traffic, **settings).ttft_s["p99"]

    assert p99(best) < 1.15 * 0.07 < p99(by_mean)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"margin": 10}, "margin is a share"),
        ({"percentile": 0.99}, "from 50 to 99.9"),
        ({"percentile": "p99"}, "percentile must be a number"),
        ({"disaggregate": "yes"}, "True or False"),
        ({"prefill_layouts": [TWO]}, "needs disaggregate"),
        ({"layouts": [layout(3, 3)]}, "vLLM cannot run tp 3, because 16 attention heads"),
    ],
)
def test_a_wrong_question_is_refused(changes, message):
    with pytest.raises(tc.TensorcastError, match=message):
        ask(**changes)


def test_flags_pin_the_layout_of_each_pool(capsys):
    assert main(["plan", MODEL, *FLAGS, "--tp", "1", "--disaggregate", "--prefill-pp", "2", "--json"]) == 0
    plans = json.loads(capsys.readouterr().out)
    assert {x["gpus"] - x["replicas"] for x in plans if not x["prefill"]} == {0}
    assert {x["prefill"]["parallel"]["pipeline_parallel_size"] for x in plans if x["prefill"]} == {2}
    assert main(["plan", MODEL, *FLAGS, "--tp", "2", "--all-layouts"]) != 0


def test_the_report_states_the_question_and_the_bill_and_no_local_path(tmp_path, capsys):
    folder = tmp_path / "it's private" / "my <b>model"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(look_up(MODEL)))
    report = tmp_path / "plan.html"
    flags = "--tp", "1", "--price", "2.5", "--max-tpot-ms", "12.5", "--html", str(report), "--json"
    assert main(["plan", str(folder), *FLAGS, *flags]) == 0
    best = json.loads(capsys.readouterr().out)[0]
    text = re.sub(r"\s+", " ", Page(report.read_text()).text)
    assert "private" in best["command"] and "private" not in text and str(tmp_path) not in text
    stated = "300 requests a second", "12.5 ms per output token", f"Plan for {best['gpus']} x h100", "The risk"
    assert all(words in text for words in stated) and "vllm serve 'my <b>model'" in text
    assert f"Monthly cost{show_rough(best['gpus'] * 2.5 * 730, digits=3)}" in text


def test_figures_keep_two_digits():
    assert [show_rough(x) for x in (29.902, 1061, 0.7512, 9.96, 0)] == ["30", "1,100", "0.75", "10", "0"]


@settings(max_examples=60)
@given(st.integers(1, 10**6), st.integers(0, 10**6), st.sampled_from([0.3, 1, 4, 12]))
def test_interpolation_finds_the_last_size_within_a_bound_in_few_calls(most, bound, power):
    calls = []

    def excess(size):
        calls.append(size)
        return float(size) ** power - (bound + 0.5) ** power

    assert largest_within(excess, 1, most) == (min(bound, most) or None)
    assert len(calls) <= (5 if power == 1 else 80)
