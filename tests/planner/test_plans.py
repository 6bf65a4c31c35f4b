import dataclasses
import functools
import itertools
import json
import shlex

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.cli import main
from tensorcast.cli.parser import build_parser
from tensorcast.config.hardware import find_hardware
from tensorcast.config.parallel import FLAGS
from tensorcast.planner.batches import _between
from tensorcast.planner.launch.own import layout_flags
from tensorcast.planner.layouts import all_layouts, usual_layouts
from tests.cost.test_page import NAME, Page
from tests.helpers import greedy, layout, tiny_config
from tests.server.running import serving

MODEL = "Qwen3-0.6B"
LOAD = {"input_len": 700, "output_len": 200}
SMALL = dataclasses.replace(find_hardware("h100"), memory=6 * 10**9)  # so that every batch that fits can be estimated


@functools.cache
def every_candidate(engine):
    def estimated(layout):
        settings = {"hardware": SMALL, "engine": engine, "parallel": layout, **LOAD}
        estimates = (tc.estimate_serving(MODEL, batch=batch, **settings) for batch in itertools.count(1))
        return itertools.takewhile(lambda estimate: estimate.memory.fits, estimates)

    layouts = all_layouts(2, False) if engine == "tensorcast" else [layout(1, 1), layout(2, 2)]
    return [estimate for parallel in layouts for estimate in estimated(parallel)]


@given(st.floats(0.9e-3, 4e-3), st.sampled_from([None, 0.008, 0.02]), st.sampled_from(["tensorcast", "vllm"]))
@pytest.mark.slow
def test_the_search_finds_the_best_of_every_layout_and_batch(tpot, ttft, engine):
    settings = {"hardware": SMALL, "engine": engine, **LOAD}
    allowed = [x for x in every_candidate(engine) if x.tpot_s <= tpot and x.ttft_s <= (ttft or 1)]
    search = {"gpus": 2, "max_tpot_s": tpot, "max_ttft_s": ttft, "layouts": "all", "memory_fraction": 1, "margin": 0}
    if not allowed:
        with pytest.raises(tc.NoPlan):
            tc.plan(MODEL, **search, **settings)
        return
    plans = tc.plan(MODEL, **search, **settings)
    assert plans[0].max_batch < 65
    assert plans[0].tokens_per_s_per_gpu == max(x.tokens_per_s_per_gpu for x in allowed)
    assert [x.tokens_per_s_per_gpu for x in plans] == sorted((x.tokens_per_s_per_gpu for x in plans), reverse=True)


def test_every_plan_fits_meets_the_limits_and_equals_its_serving_estimate():
    limits = {"max_tpot_s": 0.01, "max_ttft_s": 0.03}
    plans = tc.plan(MODEL, hardware=[SMALL, "a100"], gpus=2, kv_cache=["auto", "fp8"], **limits, **LOAD)
    assert {(x.hardware.name, x.to_dict()["kv_cache"]) for x in plans} == set(
        itertools.product(("h100", "a100"), (None, "fp8"))
    )
    for plan in plans:
        settings = {name: getattr(plan, name) for name in ("batch", "hardware", "parallel", "quant")}
        assert tc.estimate_serving(MODEL, **settings, **LOAD).to_dict().items() <= plan.to_dict().items()
        assert plan.memory.needed <= 0.95 * plan.memory.capacity and plan.tpot_s <= 0.009 and plan.ttft_s <= 0.027
        better = [x for x in plans if x.tpot_s <= plan.tpot_s and x.tokens_per_s_per_gpu > plan.tokens_per_s_per_gpu]
        assert plan.frontier == (not better) and plan.parallel.world_size == 2


def test_a_request_rate_gets_the_fewest_gpus_and_a_price_decides_between_kinds():
    search = {"request_rate": 1000, "max_tpot_s": 0.01, "layouts": [layout(1, 1), layout(2, 2)], "margin": 0, **LOAD}
    best = tc.plan(MODEL, hardware="h100", **search)[0]
    most = tc.plan(MODEL, hardware="h100", gpus=2, **search | {"request_rate": None})[0].requests_per_s_per_gpu
    assert (best.gpus - 1) * most < 1000 <= best.gpus * best.requests_per_s_per_gpu
    assert tc.plan(MODEL, hardware="h100", **search | {"request_rate": 0.01})[0].batch == 1
    for cheap, price in ("a100", {"h100": 9, "A100": 1}), ("h100", {"h100": 1, "a100": 1}):
        found = tc.plan(MODEL, hardware=["h100", "a100"], price=price, **search)[0]
        assert found.hardware.name == cheap
        assert found.cost_per_million_tokens == pytest.approx(found.gpus / (1000 * 200 * 3600 / 1e6))
        assert found.cost_per_month == 730 * found.gpus


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"max_tpot_s": 1e-5, "max_ttft_s": 1}, "time per output token"),
        ({"max_tpot_s": 1, "max_ttft_s": 1e-5}, "time to first token"),
        ({"request_rate": 1e4}, "request rate"),
        ({"memory_fraction": 0.005}, "memory"),
    ],
)
def test_without_a_plan_the_binding_limit_and_the_nearest_plan_are_named(changes, cause):
    with pytest.raises(tc.NoPlan, match=f"limits: (the )?{cause}[^.]* binds") as error:
        tc.plan(MODEL, hardware="h100", gpus=2, **LOAD, **changes)
    assert str(error.value).count("binds") == 1 and str(error.value).endswith(f"\nThe nearest: {error.value.nearest}")
    assert (error.value.nearest.batch == 1) == (cause != "request rate")


@pytest.mark.slow
def test_odd_counts_of_gpus_are_tried_whole_and_a_saturated_server_gets_no_more_requests():
    assert 12 in {x.expert_parallel_size for x in usual_layouts(12, find_hardware("h100"), 470 * 10**9, True)}
    plans = tc.plan(
        tiny_config(), hardware="h100", gpus=3, request_rate=1, input_len=500, output_len=1, max_tpot_s=1e-9
    )
    assert {x.parallel.replica_size for x in plans} == {1, 2, 3}
    assert max(x.batch for x in plans) <= 17 and plans[0].bottleneck == "prefill"


@pytest.mark.slow
def test_a_mixture_is_tried_with_expert_parallelism_and_a_layout_that_cannot_work_is_named():
    plans = tc.plan(tiny_config("qwen3_moe", num_attention_heads=2), hardware="h100", gpus=4, **LOAD)
    assert {x.parallel.expert_parallel_size for x in plans} == {1, 2, 4}
    assert max(x.parallel.tensor_parallel_size for x in plans) == 2
    assert any(note.startswith("A layout was not tried") for note in plans.notes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_printed_command_of_a_plan_on_four_ranks_gives_the_unsharded_tokens(folder, tmp_path, capsys):
    flags = "--gpus", "4", "--input-len", "8", "--output-len", "4", "--max-tpot-ms", "0.2", "--hardware", "h100"
    assert main(["plan", folder, *flags, "--json"]) == 0
    plans = json.loads(capsys.readouterr().out)
    plan = next(
        x for x in plans if x["parallel"]["tensor_parallel_size"] == 2 < x["parallel"]["mlp_tensor_parallel_size"]
    )
    assert main(["plan", folder, *flags]) == 0
    assert plan["command"] in capsys.readouterr().out and "--world-size 4" in plan["command"]
    expected = greedy(transformers.AutoModelForCausalLM.from_pretrained(folder), torch.tensor([[0]]), tokens=4)
    program, command, *words = shlex.split(plan["command"])
    assert (program, command) == ("tensorcast", "serve")
    with serving(*words) as server:
        fields = {"ignore_eos": True, "return_token_ids": True}
        found = server.client.completions.create(
            model=server.model, prompt=[0], max_tokens=4, temperature=0, extra_body=fields
        )
    assert found.choices[0].token_ids == expected[0, 1:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt-oss-20b", "Qwen3.5-27B"])
def test_the_command_of_a_model_with_several_kinds_of_cache_holds_the_plans_batch(model):
    load = {"hardware": "h100", "input_len": 8000, "output_len": 2000}
    plan = tc.plan(model, gpus=1, **load)[0]
    args = build_parser().parse_args(shlex.split(plan.command)[1:])
    settings = {"max_batch": args.batch, "cache_tokens": args.cache_tokens, "prefill_chunk": args.prefill_chunk}
    assert tc.estimate_serving(model, **settings, **load).max_batch >= args.batch == plan.batch
    assert (tc.estimate_serving(model, **load).max_batch < plan.batch) == bool(args.cache_tokens)


@pytest.mark.parametrize("mixture", [False, True])
def test_flags_give_back_their_layout(mixture):
    for config in (*all_layouts(4, mixture), *usual_layouts(48, find_hardware("h100"), 10**11, mixture)):
        words = layout_flags(config)
        assert tc.ParallelConfig(**{FLAGS[k]: int(v) for k, v in zip(words[::2], words[1::2], strict=True)}) == config


@settings(max_examples=50)
@given(st.integers(0, 11))
def test_halving_reaches_every_batch_of_six_bits(power):
    def reached(low, high):
        return [*reached(low, middle), middle, *reached(middle, high)] if (middle := _between(low, high)) else []

    assert [2**power, *reached(2**power, 2 * 2**power)] == list(range(2**power, 2 * 2**power, max(2**power // 32, 1)))


def test_the_report_plots_every_plan_and_progress_goes_to_stderr(capsys):
    plans = tc.plan(MODEL, hardware="h100", gpus=2, price=2.5, max_tpot_s=0.01, progress=True, **LOAD)
    out, err = capsys.readouterr()
    page = Page(plans.to_html(NAME))
    assert NAME in page.text and all(plan.command in page.text and plan.bottleneck in page.text for plan in plans)
    assert (page.tags["circle"], page.tags["script"]) == (len(plans), 0) and len(plans.frontier) > 3
    assert not out and "layouts" in err
