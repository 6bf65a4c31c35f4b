import dataclasses
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.config.hardware import find_hardware
from tensorcast.config.options import cost_options
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.batches import SLACK
from tensorcast.planner.engine_overheads import NO_QUEUEING, queueing_of
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.steady_state import Workload, batch_mix, latency
from tensorcast.planner.steps import Scenario
from tests.helpers import layout, tiny_config
from tests.hybrids import hybrid_config

MODEL = {"model": "Qwen3-0.6B", "hardware": "h100"}


@pytest.mark.parametrize(
    ("config", "options"),
    [(MODEL["model"], {}), (tiny_config("deepseek_v3"), {"parallel": layout(4, 2, expert_parallel_size=4)})],
)
@pytest.mark.slow
def test_a_single_request_takes_its_prefill_and_then_decode_steps_at_the_mean_context(config, options):
    options = {"hardware": "h100", "engine": "vllm", **options}
    found = tc.estimate_serving(config, input_len=300, output_len=101, **options)
    model = ServingModel(ModelSpec.find(config, None, None), cost_options(options), Scenario(300, 101))
    if model.lockstep_ranks == 1:
        assert found.tpot_s == pytest.approx(model.step_seconds(1, 350))
        assert found.ttft_s == pytest.approx(model.queueing.front_end_s + model.step_seconds(0, 0, 300))
    else:  # the other data-parallel rank's prompt delays this one's steps
        assert (
            model.step_seconds(1, 350) < found.tpot_s < model.step_seconds(1, 350) + model.step_seconds(0, 0, 300) / 100
        )
    assert found.memory.kv_cache == tc.estimate_step(config, context=400, **options).memory.kv_cache
    ranks = options["parallel"].tensor_parallel_size if "parallel" in options else 1
    assert found.tokens_per_s_per_gpu == pytest.approx(101 / (found.ttft_s + 100 * found.tpot_s) / ranks)


def test_a_share_of_the_steps_carries_another_requests_prompt():
    found = latency(5, 1, 100, batch_mix(5, Workload(1000, 101, 8192)), 0.01, 0.11, NO_QUEUEING)
    assert found.step == pytest.approx(0.96 * 0.01 + 0.04 * 0.11)
    assert found.ttft == pytest.approx(0.11 + 0.5 * found.step)


@settings(max_examples=200)
@given(st.integers(1, 5000), st.integers(1, 10**5), st.integers(1, 5000), st.integers(1, 20000))
def test_a_mix_takes_every_token_once_and_no_step_more_than_a_chunk(batch, prompt, answer, chunk):
    mix = batch_mix(batch, Workload(prompt, answer, chunk))
    assert mix.mixed_steps * mix.prompt_tokens == pytest.approx(batch * prompt)
    assert mix.steps * mix.decodes == pytest.approx(batch * (answer - 1))
    assert mix.prompt_tokens <= chunk * (1 + 1e-9) and mix.mixed_steps <= mix.steps and mix.decodes < batch


def test_the_cache_bounds_the_batch_and_further_requests_wait():
    def serve(batch, **more):
        return tc.estimate_serving(**MODEL | more, input_len=3000, output_len=1500, batch=batch)

    most = serve(1).max_batch
    full, over, double = serve(most), serve(most + 1), serve(2 * most)
    assert (full.memory.fits, over.memory.fits) == (True, False)
    assert (double.tpot_s, double.tokens_per_s_per_gpu) == (full.tpot_s, full.tokens_per_s_per_gpu)
    assert double.ttft_s == pytest.approx(2 * full.ttft_s + 1499 * full.tpot_s) and "wait in the queue" in str(double)
    small = serve(1, hardware=dataclasses.replace(find_hardware("h100"), memory=10**9))
    assert small.max_batch == 0 and str(small).startswith("Memory  does not fit")


@pytest.mark.slow
def test_a_window_bounds_the_cache_of_every_engine():
    load = {"input_len": 90, "output_len": 10, "hardware": "h100"}
    ours, theirs = (tc.estimate_serving(tiny_config("mistral"), engine=name, **load) for name in ("tensorcast", "vllm"))
    assert ours.memory.kv_cache == theirs.memory.kv_cache == 2 * 2 * 4 * 2 * 16 * 2  # layers, K and V, window, heads


def test_a_larger_batch_is_never_much_quicker_and_past_saturation_only_waits():
    load = {"input_len": 3000, "output_len": 30, "prefill_chunk": 8192}
    found = [tc.estimate_serving(**MODEL, batch=batch, **load) for batch in range(25, 100)]
    assert all(after.tpot_s > before.tpot_s / SLACK for before, after in itertools.pairwise(found))
    assert found[-1].tokens_per_s_per_gpu == found[-9].tokens_per_s_per_gpu and found[-1].ttft_s > found[-9].ttft_s


def test_the_bottleneck_follows_the_load():
    loads = (1, 100, 100), (64, 8000, 20), (64, 100, 16000)
    found = [tc.estimate_serving(**MODEL, batch=b, input_len=i, output_len=o).bottleneck for b, i, o in loads]
    assert found == ["reading weights", "prefill", "attention"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tensorcast", "vllm"])
def test_a_model_with_recurrent_ops_is_priced_at_its_prompts_own_length(engine):
    config = tiny_config("qwen3_5_moe_text")
    short, long = (
        tc.estimate_serving(config, batch=4, input_len=length, output_len=50, hardware="h100", engine=engine)
        for length in (640, 64000)
    )
    front_end_s = queueing_of(engine).front_end_s
    assert long.ttft_s - front_end_s > 3 * (short.ttft_s - front_end_s) and long.complete
    assert "chunks of 64 tokens" not in str(long) and "cannot be paged" not in str(long)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tensorcast", "vllm"])
def test_a_server_holds_each_ranks_heads_of_one_fp32_state_for_each_request(engine):
    config = hybrid_config(layer_types=["linear_attention", "full_attention"], dtype="bfloat16")
    load = {"batch": 4, "input_len": 60, "output_len": 4, "hardware": "h100", "engine": engine}
    state = 4 * 16 * 8 * 4 + 3 * (2 * 2 * 16 + 4 * 8) * 2  # of the scan and of the convolution
    keys_and_values = 64 * 2 * 2 * 16 * 2
    for ranks in 1, 2:
        found = tc.estimate_serving(config, parallel=layout(ranks, ranks), **load)
        assert found.memory.kv_cache == 4 * (state + keys_and_values) // ranks
