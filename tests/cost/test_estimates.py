import dataclasses
import importlib
import itertools
import json

import pytest
import sympy
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tensorcast as tc
from tensorcast.config.hardware import find_hardware
from tensorcast.cost.analysis.sizes import CONTEXT
from tensorcast.cost.model.reserve import RUNTIME
from tensorcast.hf.caches import cache_keyword, static_cache
from tensorcast.ops.registry import our_specs
from tests.helpers import tiny_config, tiny_model

H100 = {"hardware": "h100"}


def row(estimate, name):
    return next(op for op in estimate.ops if op.name == name)


def test_every_op_has_a_formula():
    importlib.import_module("tensorcast.cost.analysis.formulas")
    assert our_specs() and [spec.op for spec in our_specs() if spec.cost is None] == []


@given(st.integers(1, 64), st.integers(1, 4096), st.integers(1, 4096))
def test_a_linear_costs_its_roofline(tokens, width, channels):
    layer = nn.Linear(width, channels, bias=False, device="meta", dtype=torch.bfloat16)
    found = tc.estimate(layer, torch.empty(tokens, width, dtype=torch.bfloat16), **H100)
    flops, moved = 2 * tokens * width * channels, 2 * (tokens * width + width * channels + tokens * channels)
    assert (found.flops, found.bytes, found.memory.weights) == (flops, moved, 2 * width * channels)
    assert found.roofline_s == pytest.approx(max(flops / 989e12, moved / 3.35e12))


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_attention_has_the_same_flops_on_any_device_and_results_stay_real(where):
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, enable_gqa=True)

    q, k = torch.randn(1, 4, 8, 16, device=where), torch.randn(1, 2, 8, 16, device=where)
    with tc.Runtime() as runtime:
        result = torch.compile(attend, backend=tc.get_backend(target="cost", quant="fp8", **H100))(q, k)
    assert runtime.flops == 16384
    assert result.is_meta if where == "meta" else torch.equal(result, attend(q, k))


def test_flops_agree_with_torchs_counter():
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3, groups=2), nn.ReLU(), nn.ConvTranspose2d(8, 2, 2), nn.Flatten(), nn.Linear(98, 5)
    )

    def function(x):
        y = model(x)
        return torch.einsum("...i,ji->...j", y, y) @ y

    x = torch.randn(3, 4, 8, 8)
    with FlopCounterMode(display=False) as counter:
        function(x)
    found = tc.estimate(function, x, **H100)
    assert (found.flops, found.complete) == (counter.get_total_flops(), True)


def test_a_chain_of_pointwise_ops_is_one_kernel():
    (op,) = tc.estimate(lambda x, y: (x.sin() * y + 1).t().exp(), torch.ones(8, 100), torch.ones(100), **H100).ops
    assert (op.bytes, op.absorbed) == (4 * 1700, ("aten.sin", "aten.mul", "aten.add", "aten.exp"))


def test_an_op_without_a_formula_marks_the_estimate_incomplete():
    found = tc.estimate(lambda x: torch.fft.fft(x).abs(), torch.ones(4, 8), **H100)
    assert (found.complete, found.unknown_ops) == (False, ["aten.fft_fft"])
    assert "Incomplete" in str(found)


@pytest.mark.slow
def test_one_dynamic_graph_is_estimated_at_each_calls_sizes():
    model, backend = tiny_model(), tc.get_backend(target="cost", **H100)
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for shape in (3, 5), (2, 90):
        ids = torch.randint(101, shape)
        with tc.Runtime() as runtime, torch.enable_grad():
            compiled(ids)
        alone = tc.estimate(model, ids, disable="blocks", **H100)
        assert (runtime.flops, runtime.memory.weights) == (alone.flops, alone.memory.weights)
        assert runtime.memory.kv_cache == alone.memory.kv_cache == ids.numel() * 2 * 2 * 32 * 4
        assert runtime.latency_s == pytest.approx(alone.latency_s, rel=0.02)
    (report,) = backend.reports
    costs = [node.meta["cost"] for node in report.graphs["fuse"].graph.nodes if node.op == "call_function"]
    assert all(isinstance(term, sympy.Expr) for cost in costs for term in (cost.flops, cost.bytes, cost.latency_s))
    assert any(cost.flops.free_symbols for cost in costs)


def test_a_static_cache_is_read_to_its_live_length_and_held_to_its_capacity():
    model, backend = tiny_model(), tc.get_backend(target="cost", **H100)
    cache, compiled = {cache_keyword(model): static_cache(model, 1, 100)}, torch.compile(model, backend=backend)
    model(torch.ones(1, 9).long(), **cache)
    with tc.Runtime() as runtime:
        compiled(torch.ones(1, 1).long(), **cache)
    assert row(runtime, "tensorcast.attention").flops == 2 * 4 * 4 * 16 * 10
    assert runtime.memory.kv_cache == 2 * 2 * 100 * 32 * 4
    assert any(
        CONTEXT in node.meta["cost"].bytes.free_symbols
        for node in backend.reports[0].graphs["fuse"].graph.nodes
        if "cost" in node.meta
    )
    unknown = tc.estimate(model, torch.ones(1, 1).long(), kwargs=cache, **H100)
    assert row(unknown, "tensorcast.attention").flops == 2 * 4 * 4 * 16 * 100
    assert "estimated as full" in unknown.notes[0]
    assert int(cache[cache_keyword(model)].layers[0].cumulative_length) == 10


@pytest.mark.slow
def test_prefill_counts_causal_pairs_with_or_without_a_cache():
    plain = tc.estimate(tiny_model(num_hidden_layers=1), torch.ones(2, 10).long(), kwargs={"use_cache": False}, **H100)
    cached = tc.estimate_step(tiny_config(), batch=2, tokens=10, **H100)
    attentions = [row(found, "tensorcast.attention") for found in (plain, cached)]
    assert [(op.calls, op.flops / op.calls) for op in attentions] == [(1, 2 * 4 * 55 * 64), (2, 2 * 4 * 55 * 64)]


@pytest.mark.slow
def test_a_named_model_is_estimated_from_its_graph():
    whole, fp8, split = (
        tc.estimate_step("Qwen/Qwen3-8B", batch=4, context=1023, layers=2, **H100, **more)
        for more in ({}, {"quant": "fp8"}, {"parallel": tc.ParallelConfig(tensor_parallel_size=4)})
    )
    table, layers = 2 * 151936 * 4096, 2 * 2 * 4096 * (6144 + 4096 + 3 * 12288)
    weights = [2 * table + layers, 2 * table + layers / 2, table * 1.25 + layers / 4]
    assert [found.memory.weights for found in (whole, fp8, split)] == pytest.approx(weights, rel=1e-3)
    assert whole.memory.kv_cache == 4 * split.memory.kv_cache == 4 * 1024 * 2 * 2 * 8 * 128 * 2
    assert whole.roofline_s == pytest.approx((table + layers + whole.memory.kv_cache) / 3.35e12, rel=0.01)
    assert whole.complete and whole.memory.fits
    assert "tensorcast.rms_norm" in row(whole, "tensorcast.fused_linear").absorbed
    trace = json.loads(json.dumps(split.get_trace_events()))
    sums = [event["args"] for event in trace if event["name"] == "tensorcast.all_reduce"]
    assert [(args["message_size_bytes"], args["group_size"]) for args in sums] == [(4 * 4096 * 2, 4)] * 4
    assert trace[-1]["ts"] + trace[-1]["dur"] == pytest.approx(split.latency_s * 1e6)
    spans = [(round(event["ts"] * 1e3), round(event["dur"] * 1e3)) for event in trace]  # as Perfetto reads them
    assert all(start + length == following for (start, length), (following, _) in itertools.pairwise(spans))


def test_a_tied_table_is_held_once_on_any_number_of_ranks():
    model = tiny_model("qwen3", num_hidden_layers=1, vocab_size=50000)
    for parallel in None, tc.ParallelConfig(tensor_parallel_size=2):
        found = tc.estimate(model, torch.ones(1, 2).long(), parallel=parallel, **H100)
        assert found.memory.weights == pytest.approx(50000 * 64 * 4, rel=0.02)


@pytest.mark.parametrize(("gpus_per_node", "seconds"), [(4, 15e-6), (2, 60e-6)])
def test_an_all_reduce_takes_its_best_algorithm_over_the_links(gpus_per_node, seconds):
    gpu = dataclasses.replace(
        find_hardware("h100"), link_in_node=100e9, link_between_nodes=10e9, gpus_per_node=gpus_per_node
    )
    mlp = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1000))
    found = tc.estimate(mlp, torch.ones(250, 8), hardware=gpu, parallel=tc.ParallelConfig(tensor_parallel_size=4))
    (event,) = (event for event in found._events if event.name == "tensorcast.all_reduce")
    assert event.latency_s > event.roofline_s == pytest.approx(seconds)
    assert (event.extrapolated_s > 0) == any("spans nodes" in note for note in found.notes) == (gpus_per_node == 2)


def test_the_peak_of_activations_decides_the_fit():
    def chain(x):
        return x.sort().values.cumsum(0).cumsum(0).cumsum(0)

    x = torch.ones(1000)
    assert tc.estimate(chain, x, **H100).memory.activations == 4000 + 4000 + 8000  # x, and the sort's two results
    gpus = (dataclasses.replace(find_hardware("h100"), memory=RUNTIME + size) for size in (16000, 15999))
    assert [tc.estimate(chain, x, hardware=gpu, cuda_graphs=False).memory.fits for gpu in gpus] == [True, False]


def test_what_an_estimate_leaves_out_is_in_its_notes():
    found = tc.estimate_step(
        "DeepSeek-V3.1", layers=1, context=8, parallel=tc.ParallelConfig(tensor_parallel_size=2), **H100
    )
    assert "quantizes to fp8_block" in str(found) and "The shard pass left" in str(found)


def test_work_outside_the_graphs_is_named_and_marks_the_estimate_incomplete():
    layer = nn.Linear(8, 8)

    def in_a_loop(x):
        for _ in range(2):
            x = x @ x
            print(end="")
        return x

    def between_graphs(x):
        x = layer(x)
        print(end="")
        return layer(x.t())

    looped, recurrent, split = (
        tc.estimate(f, torch.ones(8, 8), **H100) for f in (in_a_loop, nn.GRU(8, 8), between_graphs)
    )
    assert (looped.complete, looped.unpriced_ops) == (False, ["aten.mm"])
    assert "outside its graphs" in looped.notes[0] and "no cost for aten.mm" in str(looped)
    assert not recurrent.complete
    assert (split.complete, split.flops) == (True, 2 * 2 * 8**3)


def test_a_tensor_made_without_a_device_joins_the_inputs():
    found = tc.estimate(lambda x: (x + torch.arange(8)) @ torch.ones(8, 2), torch.ones(4, 8), **H100)
    assert (found.complete, found.flops) == (True, 2 * 4 * 8 * 2)
    assert tc.estimate(lambda x: x + torch.tensor([1.0, 2.0]), torch.ones(2), **H100).complete
    assert tc.estimate(lambda x: x * sum(torch.arange(3).tolist()), torch.ones(4), **H100).bytes


def test_an_error_is_one_line_that_names_the_cause():
    def picky(x):
        raise ValueError("too few rows\nand more")

    for function, cause in (
        (picky, "too few rows"),
        (lambda x: x @ x, "same reduction dim"),
        (lambda x: int(x.sum()), "real inputs"),
    ):
        with pytest.raises(tc.TensorcastError, match=cause) as raised:
            tc.estimate(function, torch.ones(4, 8), **H100)
        assert "\n" not in str(raised.value)


def test_a_cut_that_drops_a_kind_of_layer_says_how_many_to_keep():
    config = tiny_config("qwen3_5_text", layer_types=["linear_attention", "full_attention"])
    with pytest.raises(tc.TensorcastError, match="keeps no full_attention layer, and layers=2 would"):
        tc.estimate_step(config, layers=1, **H100)


@pytest.mark.parametrize(("tokens", "read"), [(1, 2), (3, 4.625)])
def test_only_the_experts_that_tokens_reach_are_read_and_all_are_held(tokens, read):
    experts, one = tiny_model("mixtral").model.layers[0].mlp.experts, 3 * 96 * 64
    inputs = torch.ones(tokens, 64), torch.ones(tokens, 2).long(), torch.ones(tokens, 2)
    found = tc.estimate(experts, *inputs, hardware="h100")
    beside = tokens * (2 * 64 * 4 + 2 * 12 + 2 * 2 * 96 * 4)  # x and the result, ids and weights, the inner channels
    assert (found.bytes, found.flops) == (read * one * 4 + beside, tokens * 2 * 2 * one)
    assert found.memory.weights == 8 * one * 4 and found.complete


def test_every_rank_holds_and_reads_the_whole_latent_cache():
    config = tiny_config("deepseek_v3", num_hidden_layers=1)
    found = tc.estimate_step(config, context=999, parallel=tc.ParallelConfig(tensor_parallel_size=2), **H100)
    assert row(found, "tensorcast.latent_attention").bytes > found.memory.kv_cache == 1000 * (32 + 8) * 2


@pytest.mark.slow
def test_deepseek_caches_and_reads_576_values_a_token_and_its_declared_experts_are_fp8():
    found = tc.estimate_step("DeepSeek-V3.1", layers=4, batch=2, context=999, hardware="h100")
    assert found.memory.kv_cache == 4 * 2 * 1000 * 576 * 2 and found.complete
    attention, experts = (next(op for op in found.ops if op.name.endswith(n)) for n in ("latent_attention", "moe"))
    categories = {event.name: event.category for event in found._events}
    assert (categories[attention.name], categories[experts.name]) == ("attention", "experts")
    assert attention.flops == 4 * 2 * 2 * 128 * (256 * 512 + 1000 * (512 + 576))
    assert experts.bytes == pytest.approx(15.75 * 3 * 2048 * 7168, rel=1e-3)


@pytest.mark.slow
def test_a_hybrids_decode_continues_from_its_recurrent_state():
    found = tc.estimate_step(
        tiny_config("qwen3_5_moe_text"), batch=2, context=9, hardware="h100", quant=tc.QuantConfig(kv_cache="int8")
    )
    keys_and_values, recurrent = 2 * 2 * 2 * 10 * (16 + 4), 2 * 4 * 16 * 16 * 2
    assert found.complete and found.memory.kv_cache >= keys_and_values + recurrent
