"""Estimates of pipelines: each stage's time and memory, and the sends between the stages."""

import dataclasses

import pytest
import torch

import tensorcast as tc
from tensorcast.config.hardware import find_hardware
from tensorcast.estimator.trace import ModelTrace
from tests.helpers import ALTERNATING, tiny_config, tiny_model

CONFIG = tiny_config("qwen3", num_hidden_layers=5, vocab_size=1000, dtype="bfloat16")
STEP = {"batch": 4, "tokens": 8, "context": 24}
HIDDEN_BYTES = 4 * 8 * 64 * 2
TABLE_BYTES = 1000 * 64 * 2
LAYER_CACHE_BYTES = 4 * 32 * 2 * 2 * 16 * 2  # batch, tokens, keys and values, heads, head size, bytes


def estimate(stages, config=CONFIG, hardware="h100", **options):
    parallel = tc.ParallelConfig(pipeline_parallel_size=stages)
    return tc.estimate_step(config, **STEP, hardware=hardware, parallel=parallel, **options)


def sends(found):
    return [event for event in found._events if event.name == "tensorcast.send"]


def test_the_stages_add_up_to_the_whole_model_without_another_trace(monkeypatch):
    whole = estimate(1, engine="vllm")
    monkeypatch.setattr(ModelTrace, "_run_remaining_passes", None)
    found = estimate(3, engine="vllm")
    stages = found.stages
    assert not whole.stages and [list(stage.layers) for stage in stages] == [[0, 1], [2, 3], [4]]
    assert [event.message_bytes for event in sends(found)] == [HIDDEN_BYTES] * 2
    assert found.flops == whole.flops
    assert found.latency_s == pytest.approx(whole.latency_s + sum(event.latency_s for event in sends(found)))
    assert found.latency_s == pytest.approx(sum(stage.latency_s for stage in stages))
    assert [stage.memory.kv_cache / LAYER_CACHE_BYTES for stage in stages] == [2, 2, 1]
    # The first and the last stage both hold the tied table.
    assert sum(stage.memory.weights for stage in stages) == whole.memory.weights + TABLE_BYTES
    assert found.memory == stages[0].memory and "Stage 2 layers 4 to 4" in found.summary()


def test_the_fullest_stage_decides_whether_it_fits():
    first, second = estimate(2).stages
    assert first.memory.needed > second.memory.needed
    for capacity, fits in (first.memory.needed, True), (first.memory.needed - 1, False):
        assert estimate(2, hardware=dataclasses.replace(find_hardware("h100"), memory=capacity)).memory.fits == fits


def test_only_a_send_that_leaves_the_node_takes_the_network():
    gpu = dataclasses.replace(find_hardware("h100"), gpus_per_node=2)
    rates = [event.message_bytes / event.roofline_s for event in sends(estimate(4, hardware=gpu))]
    assert rates == pytest.approx([gpu.link_in_node, gpu.network, gpu.link_in_node])


def test_only_our_own_forward_gives_every_stage_the_logits():
    names = {engine: [op.name for op in estimate(2, engine=engine).ops] for engine in ("tensorcast", "vllm")}
    assert "tensorcast.broadcast" in names["tensorcast"] and "tensorcast.broadcast" not in names["vllm"]
    with pytest.raises(tc.TensorcastError, match="this model has 5; sizes up to 5 work"):
        estimate(6)


@pytest.mark.slow
def test_a_model_that_is_compiled_whole_has_the_same_stages(tmp_path):
    cut, whole = estimate(3), estimate(3, dump_dir=tmp_path)
    for stage, other in zip(cut.stages, whole.stages, strict=True):
        assert (stage.layers, stage.memory.kv_cache) == (other.layers, other.memory.kv_cache)
        assert stage.memory.weights == pytest.approx(other.memory.weights, abs=256)  # RoPE's frequencies
        assert stage.latency_s == pytest.approx(other.latency_s, rel=0.1)
    model = tiny_model("qwen3", num_hidden_layers=3)
    found = tc.estimate(
        model, torch.zeros(2, 3).long(), hardware="h100", parallel=tc.ParallelConfig(pipeline_parallel_size=2)
    )
    assert [list(stage.layers) for stage in found.stages] == [[0, 1], [2]] and len(sends(found)) == 1


@pytest.mark.slow
def test_layers_that_share_a_cache_are_estimated_in_one_stage():
    fields = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 101, "num_kv_shared_layers": 2}
    config = tiny_config("gemma4_text", num_hidden_layers=6, layer_types=ALTERNATING["layer_types"] * 3, **fields)
    assert [list(stage.layers) for stage in estimate(3, config).stages] == [[0], [1], [2, 3, 4, 5]]
