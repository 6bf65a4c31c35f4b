"""An estimate leaves room for what a GPU holds besides the step's tensors."""

import dataclasses
import json
import threading

import pytest
import torch
from torch import nn

import tensorcast as tc
from tensorcast.config.hardware import built_in_names, find_hardware
from tensorcast.cost.model import reserve
from tensorcast.cost.model.reserve import MIB, Collective
from tensorcast.lowering import cuda_graphs
from tests.cost.test_page import Page
from tests.helpers import ROOT, tiny_config

H100 = find_hardware("h100")
MEASURED = (ROOT / "benchmarks" / "measured" / "memory_h100.jsonl").read_text().splitlines()
LOAD = {"input_len": 700, "output_len": 200}


def measured(kind):
    return [row for row in map(json.loads, MEASURED) if row["row"] == kind]


def test_the_reserve_covers_what_was_measured_on_the_h100():
    (device,) = measured("device")
    assert H100.memory == device["memory"]
    for case in measured("case"):
        outside_allocator = case["footprint"] - case["reserved"] + device["memory"] - device["offered_to_cuda"]
        unused = case["reserved"] - case["graph_pool"] - case["allocated"] + case["graph_pool_allocated"]
        assert reserve.runtime_bytes(H100) / 2 < outside_allocator + unused <= reserve.runtime_bytes(H100)
    first, *later = (row["bytes"] for row in measured("nccl"))
    assert first <= reserve.NCCL_LIBRARY + reserve.NCCL_COMMUNICATOR and max(later) <= reserve.NCCL_COMMUNICATOR


def test_every_profile_gets_at_least_that_reserve():
    for gpu in *built_in_names(), ROOT / "tests" / "samples" / "profile-v2.json":
        assert reserve.runtime_bytes(find_hardware(gpu)) >= 1888 * MIB


def test_the_limits_on_cuda_graphs_are_those_that_run():
    assert (reserve.MAX_CUDA_GRAPH_OUTPUTS, reserve.MAX_HELD_OUTPUTS) == (cuda_graphs.MAX_FOR_OPS, cuda_graphs.MAX_HELD)


def test_nccl_is_reserved_for_each_group_and_for_the_peers_of_an_all_to_all():
    pair, experts = Collective("all_reduce", 2, 1), Collective("all_to_all", 16, 1)
    assert reserve.nccl_bytes([], H100) == 0
    assert reserve.nccl_bytes([pair, pair._replace(kind="all_gather")], H100) == (176 + 1078) * MIB
    assert reserve.nccl_bytes([pair, experts], H100) == (176 + 2 * 1078 + 7 * 448) * MIB


def test_a_step_reserves_the_runtime_its_graph_and_nccl_only_with_several_ranks():
    mlp, x = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)), torch.ones(8, 64)
    alone = tc.estimate(mlp, x, hardware="h100")
    split = tc.estimate(mlp, x, hardware="h100", parallel=tc.ParallelConfig(tensor_parallel_size=2), cuda_graphs=False)
    pool = alone.memory.activations - x.nbytes + 8 * 64 * 4  # the input is not in it, and the output is kept
    assert alone.memory.reserve == reserve.Reserve(1888 * MIB, 0, pool)
    assert split.memory.reserve == reserve.Reserve(1888 * MIB, 1254 * MIB, 0)
    assert json.loads(json.dumps(split.to_dict()))["memory"]["reserved"] == 3142 * MIB
    assert "1.31 GB for NCCL" in split.summary() and "Reserved 3.29 GB" in Page(split.to_html()).text


def test_each_shape_has_a_graph_that_holds_its_outputs_unless_they_are_too_large():
    compiled = torch.compile(torch.sin, backend=tc.get_backend(target="cost", hardware="h100"), dynamic=True)
    with tc.Runtime() as runtime:
        for size in 1000, 3000, 1000, 2**28:
            compiled(torch.empty(size, device="meta"))
    assert runtime.memory.reserve.cuda_graphs == 4 * (3000 + 1000 + 3000)


@pytest.mark.slow
def test_the_largest_batch_leaves_room_and_a_full_chunk_sets_the_activations():
    most = tc.estimate_serving("Qwen3-0.6B", hardware="h100", **LOAD).max_batch
    full, over = (tc.estimate_serving("Qwen3-0.6B", hardware="h100", batch=n, **LOAD).memory for n in (most, most + 1))
    token = 28 * 2 * 8 * 128 * 2
    assert full.fits and not over.fits and over.used < over.capacity - 1888 * MIB
    assert full.reserve.cuda_graphs == full.activations - 2**26  # cuBLAS's workspace is held once
    assert full.reserve.cache_padding == most * (12 + 16) * token  # the rest of the last block, and a spare one
    for memory in full, over:  # the engine's own rule
        free = memory.capacity - memory.weights - memory.reserve.runtime - 2**26
        room = 0.95 * free - 2 * memory.reserve.cuda_graphs - 256 * 151936 * 4  # the sampler's state
        assert memory.fits == (memory.kv_cache + memory.reserve.cache_padding <= room)
    chunk = tc.estimate_step("Qwen3-0.6B", hardware="h100", tokens=8192).memory
    assert tc.estimate_serving("Qwen3-0.6B", hardware="h100", prefill_chunk=8192, **LOAD).memory.used >= (
        chunk.weights + chunk.activations
    )


def test_a_step_does_not_fit_where_only_its_windows_would():
    config, step = tiny_config("mistral"), {"batch": 1000, "context": 499}
    memory = tc.estimate_step(config, hardware="h100", **step).memory
    assert memory.kv_cache + memory.reserve.cache_padding == 1000 * 500 * 2 * 2 * 32 * 2
    gpu = dataclasses.replace(H100, memory=memory.needed - 1)
    assert not tc.estimate_step(config, hardware=gpu, **step).memory.fits
    assert tc.estimate_step(config, hardware=gpu, engine="vllm", **step).memory.fits


def test_a_runtime_that_estimated_nothing_is_neither_complete_nor_fits():
    layer = nn.Linear(8, 8)
    with tc.Runtime() as runtime:
        layer(torch.ones(1, 8))
    for found in runtime, tc.estimate(nn.GRU(8, 8), torch.ones(2, 8), hardware="h100"):
        assert (found.complete, found.memory.fits, found.latency_s) == (False, False, 0)
        assert found.summary().startswith("Incomplete: no call ran in a graph")


def test_a_runtime_that_missed_another_threads_call_is_incomplete():
    compiled = torch.compile(torch.cos, backend=tc.get_backend(target="cost", hardware="h100"))
    with tc.Runtime() as runtime:
        compiled(torch.ones(4))
        assert runtime.complete
        thread = threading.Thread(target=torch.no_grad()(compiled), args=(torch.ones(4),))
        thread.start()
        thread.join()
    assert not runtime.complete and "other threads" in runtime.summary()


def test_a_limit_in_milliseconds_is_an_error():
    with pytest.raises(tc.TensorcastError, match=r"in seconds.*pass 0\.03"):
        tc.plan("Qwen3-0.6B", hardware="h100", gpus=1, max_tpot_s=30, **LOAD)
