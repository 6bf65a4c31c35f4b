"""The default prefill chunk, from a model's matrix work and a GPU's rates."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.config.engine_defaults import (
    MAX_PREFILL_CHUNK,
    PREFILL_CHUNK,
    MatrixWork,
    PrefillChunks,
    choose_prefill_chunks,
    prefill_budget,
)
from tensorcast.config.hardware import built_in_names, find_hardware
from tensorcast.cost.analysis.prefill_chunk import default_prefill_chunks, matrix_work, prefill_chunks_on
from tests.helpers import tiny_model

H100 = find_hardware("h100")
DENSE_8B = MatrixWork(15 * 10**9, 15 * 10**9, {"bf16": 14 * 10**9}, 100_000)


def test_a_prompt_of_1024_tokens_takes_one_step_on_an_idle_h100():
    assert prefill_budget(0, choose_prefill_chunks(DENSE_8B, H100).most) >= 1024


def test_more_bytes_for_each_flop_give_larger_chunks_and_little_memory_smaller_ones():
    least, most = choose_prefill_chunks(DENSE_8B, H100)
    for flops in {"bf16": 2 * 10**9}, {"fp8": 14 * 10**9}:
        chunks = choose_prefill_chunks(DENSE_8B._replace(flops_per_token=flops), H100)
        assert chunks.least > least and chunks.most > most
    assert choose_prefill_chunks(DENSE_8B, dataclasses.replace(H100, memory=17 * 10**9)).most < most


@given(st.integers(0, 10**12), st.integers(0, 10**12), st.integers(1, 10**7), st.sampled_from(built_in_names()))
def test_a_chunk_is_a_power_of_two_within_the_limits(weights, flops, working, gpu):
    least, most = choose_prefill_chunks(MatrixWork(weights, weights, {"bf16": flops}, working), find_hardware(gpu))
    assert PREFILL_CHUNK <= least <= most <= MAX_PREFILL_CHUNK and least.bit_count() == most.bit_count() == 1


@pytest.mark.parametrize(("demand", "chunk"), [(40, 512), (640, 1024), (1088, 1024), (1300, 2048), (10**6, 2048)])
def test_a_load_gets_the_smallest_chunk_that_nearly_keeps_up(demand, chunk):
    assert PrefillChunks(512, 2048).for_load(demand) == chunk
    assert PrefillChunks(700, 700).for_load(demand) == 700


@pytest.mark.parametrize(
    ("name", "gigabytes", "expected"),
    [("NVIDIA H100 80GB HBM3", 1, 2048), ("Unknown", 80, 2048), ("Unknown", 16, 512)],
)
def test_a_card_uses_its_profile_or_else_its_own_memory(name, gigabytes, expected, monkeypatch):
    card = SimpleNamespace(name=name, major=9, minor=0, total_memory=gigabytes * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert prefill_chunks_on(torch.device("cuda"), DENSE_8B) == (512, expected)


@pytest.mark.slow
def test_a_compiled_step_gives_all_weights_and_the_flops_of_the_active_ones(device):
    model = tiny_model("qwen3_moe").to(device)
    matrices = {name: weight.numel() for name, weight in model.named_parameters() if weight.ndim > 1}
    experts = sum(size for name, size in matrices.items() if ".experts." in name)
    others = sum(size for name, size in matrices.items() if ".layers." in name) - experts
    tc.prepare(model)
    tc.generate(model, [[1, 2, 3], [4, 5]], 1)
    program = tc.reports(model)[0].programs["fuse"]
    work = matrix_work(program)
    assert work.flops_per_token == {"fp32": 2 * (others + experts * 2 // 8)}
    assert work.weight_bytes == pytest.approx(4 * (experts + others + matrices["lm_head.weight"]), rel=0.01)
    assert default_prefill_chunks(program, model.device).least >= PREFILL_CHUNK
    assert default_prefill_chunks(program, torch.device("cpu")) == (PREFILL_CHUNK, PREFILL_CHUNK)
