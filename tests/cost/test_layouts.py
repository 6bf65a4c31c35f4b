"""The collectives of large models under the layouts that people deploy."""

import itertools
import os

import pytest

import tensorcast as tc
from tests.helpers import layout

MODELS = "Qwen3-32B", "DeepSeek-V3.1", "Kimi-K2", "GLM-4.5"
LAYOUTS = {
    "data": layout(16, 1),
    "tp8": layout(16, 8),
    "tp16": layout(16, 16),
    "mixed": layout(16, 4, 2, 8, 16),
    "mixed_col": layout(16, 4, 2, 8, 16, embedding_parallel="col"),
}
QUANTIZED = {
    "none": set(),
    "w4a8": {"dynamic_quantize_symmetric", "int4_linear"},
    "mxfp4": {"dynamic_quantize_mxfp4", "mxfp4_linear"},
}
EVERY = bool(os.environ.get("TENSORCAST_TEST_EVERY_LAYOUT"))  # all 60 take ten minutes
CASES = list(itertools.product(MODELS, LAYOUTS, QUANTIZED))


def calls(estimate):
    return {op.name.removeprefix("tensorcast."): op.calls for op in estimate.ops}


@pytest.mark.parametrize(("model", "name", "quant"), CASES if EVERY else CASES[1::16])
@pytest.mark.slow
def test_collectives_appear_exactly_where_a_layout_needs_them(model, name, quant):
    step = {"batch": 2, "tokens": 100}
    found = tc.estimate_step(model, **step, parallel=LAYOUTS[name], quant=quant, hardware="h100")
    ops, table, events = calls(found), found.table_averages(), found.get_trace_events()
    assert found.complete and all(f"tensorcast.{op}" in table for op in QUANTIZED[quant])
    assert ("all_reduce" in ops, "all_gather" in ops) == (name != "data",) * 2
    layers = ops.get("attention") or ops["latent_attention"]
    assert ops.get("all_reduce", 0) == 2 * layers * (name != "data")
    assert ops.get("all_gather", 0) <= (4 * layers + 3 if "mixed" in name else 1)
    collectives = [event for event in events if event["cat"] == "communication"]
    assert len(collectives) == ops.get("all_reduce", 0) + ops.get("all_gather", 0)
    assert all(event["args"]["message_size_bytes"] > 0 for event in collectives)


def test_qwen3_32b_has_few_collectives_and_a_rank_holds_its_slice():
    layers = 64
    plain, mixed = (
        tc.estimate_step("Qwen3-32B", batch=2, tokens=100, parallel=config, hardware="h100")
        for config in (layout(8, 8), LAYOUTS["mixed"])
    )
    assert (calls(plain)["all_reduce"], calls(plain)["all_gather"]) == (2 * layers, 1)
    assert (calls(mixed)["all_reduce"], calls(mixed)["all_gather"]) == (2 * layers, 3 * layers + 2)
    table, layer = 151936 * 5120 * 2, 5120 * (2 * 8192 + 2 * 1024 + 3 * 25600) * 2
    assert plain.memory.weights == pytest.approx((layers * layer + table) / 8 + table, rel=0.001)
    gather = plain.get_trace_events()[-1]["args"]
    assert gather["message_size_bytes"] * gather["group_size"] == 2 * 151936 * 2


def test_expert_parallelism_counts_a_ranks_share_of_the_experts():
    step = {"batch": 256, "context": 8, "layers": 1, "hardware": "h100"}
    whole, placed = (
        tc.estimate_step("Qwen3-30B-A3B", **step, parallel=layout(8, 1, expert_parallel_size=n)) for n in (1, 8)
    )
    before, after = (next(op for op in x.ops if op.name == "tensorcast.moe") for x in (whole, placed))
    assert after.flops == before.flops  # an eighth of the experts, for the tokens of eight data-parallel ranks
    assert whole.memory.weights - placed.memory.weights == 112 * 3 * 2048 * 768 * 2
    assert calls(placed)["all_to_all"] == 2
