"""Layouts of any shape, with the ranks as threads of this process."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import tensorcast as tc
from tensorcast.config.formats import SCHEMES
from tensorcast.config.parallel import divisors
from tensorcast.ops.tokens import DECODE_TOKENS, shares
from tensorcast.testing import assert_matches_eager, assert_op_counts, assert_op_order, compile_and_report, run_ranks
from tests.checkpoints import writers
from tests.helpers import CLOSE, greedy, layout, randomize, tiny_model


class Small(nn.Module):
    """One layer with merged projections, a tied head, and no size that the ranks divide."""

    def __init__(self, heads, kv_heads):
        super().__init__()
        self.sizes = [4 * heads, 4 * kv_heads, 4 * kv_heads]
        self.table, self.norm = nn.Embedding(37, 20), nn.RMSNorm(20)
        self.qkv, self.out = nn.Linear(20, sum(self.sizes)), nn.Linear(4 * heads, 20)
        self.gate_up, self.down = nn.Linear(20, 46), nn.Linear(23, 20)

    def forward(self, ids):
        x = self.table(ids)
        q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in self.qkv(x).split(self.sizes, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norm(x)).chunk(2, -1)
        return F.linear(self.norm(x + self.down(F.silu(gate) * up))[:, -1:], self.table.weight)


@functools.cache
def experts_block(family="glm4_moe", **changes):
    torch.manual_seed(0)
    return tiny_model(family, num_hidden_layers=1, **changes).model.layers[0].mlp


def on_ranks(function, config, inputs, **options):
    """Return each rank's report, after asserting that its DP rank's input gives eager's result."""
    group = config.tensor_parallel_size
    check = functools.partial(assert_matches_eager, function, parallel=config, **options, **CLOSE)
    return run_ranks(config.world_size, lambda rank: check(inputs[rank // group]))


@st.composite
def dense_layouts(draw):
    world = draw(st.sampled_from([2, 3, 4, 6, 8, 12, 16]))
    sizes = [draw(st.sampled_from(divisors(world))) for _ in range(4)]
    choices = {"embedding_parallel": draw(st.sampled_from([None, "col", "row"]))}
    config = layout(world, *sizes, sequence_parallel=sizes[0] > 1 and draw(st.booleans()), **choices)
    shapes = st.tuples(st.integers(0, 2), st.integers(1, 5))
    return config, [draw(shapes) for _ in range(world // sizes[0])]


@pytest.mark.slow
@settings(max_examples=3)
@given(dense_layouts(), st.sampled_from([(16, 16), (18, 2), (21, 3)]))
@example((layout(16, 4, 2, 8, 16, embedding_parallel="col"), [(2, 3), (0, 2), (1, 1), (1, 5)]), (18, 2))
@example((layout(6, 2, 3, 3, 1, embedding_parallel="row", sequence_parallel=True), [(1, 5), (2, 2), (1, 1)]), (21, 3))
def test_any_dense_layout_gives_the_unsharded_logits(drawn, heads):
    config, shapes = drawn
    reports = on_ranks(randomize(Small(*heads)), config, [torch.randint(37, shape) for shape in shapes])
    split_rows = config.embedding_parallel == "row" and config.tensor_parallel_size > 1
    sums = (config.o_proj_tensor_parallel_size > 1) + (config.mlp_tensor_parallel_size > 1) + split_rows
    assert {r.count("tensorcast.all_reduce") + r.count("tensorcast.reduce_scatter") for r in reports} == {sums}


@st.composite
def expert_layouts(draw):
    world = draw(st.sampled_from([2, 3, 4, 6]))
    attention, places = (draw(st.sampled_from(divisors(world))) for _ in range(2))
    width = draw(st.sampled_from(divisors(world // places)))
    config = layout(world, attention, expert_parallel_size=places, expert_tensor_parallel_size=width)
    return config, [draw(st.sampled_from([1, 2, 7, 6 * DECODE_TOKENS + 9])) for _ in range(world // attention)]


@pytest.mark.slow
@settings(max_examples=4)
@given(expert_layouts())
@example((layout(6, 3, expert_parallel_size=3, expert_tensor_parallel_size=2), [1, 7]))
@example((layout(3, 1, expert_parallel_size=3), [DECODE_TOKENS + 1, 1, 5]))
def test_any_layout_of_experts_gives_the_unsharded_result_and_reduces_once(drawn):
    config, counts = drawn
    for report in on_ranks(experts_block(), config, [torch.randn(1, count, 64) for count in counts]):
        dispatches, split = config.expert_parallel_size > 1, config.expert_tensor_parallel_size > 1
        counted = {"moe": 1, "route": 1, "all_to_all": 2 * dispatches, "all_reduce": int(split)}
        assert_op_counts(report, {f"tensorcast.{name}": count for name, count in counted.items()})


def test_a_dp_rank_may_bring_the_experts_no_tokens_or_name_one_expert_twice():
    experts = experts_block("mixtral").experts
    inputs = [(torch.randn(n, 64), torch.full((n, 2), 5), torch.rand(n, 2)) for n in (0, 3)]
    config = tc.ParallelConfig(expert_parallel_size=2)
    reports = run_ranks(2, lambda rank: assert_matches_eager(experts, *inputs[rank], parallel=config, **CLOSE))
    assert [report.count("tensorcast.all_to_all") for report in reports] == [2, 2]


def test_a_gated_shared_expert_shares_the_one_all_reduce():
    block = tiny_model("qwen3_5_moe_text").model.layers[0].mlp
    for config in layout(2, 2), layout(2, 1, 1, 2):
        for report in on_ranks(block, config, [torch.randn(2, 3, 64), torch.randn(1, 2, 64)]):
            assert_op_counts(report, {"tensorcast.all_reduce": 1})


def test_fp8_dispatch_rounds_only_what_the_routed_experts_get_and_the_shared_one_runs_meanwhile():
    block, x = experts_block(), torch.randn(2, 4, 64)
    config = tc.ParallelConfig(expert_parallel_size=2, fp8_dispatch=True)
    (found, report), _ = run_ranks(2, lambda _: compile_and_report(block, x, parallel=config))
    codes, scales = torch.ops.tensorcast.dynamic_quantize_fp8(x, "fp8 1x128")
    rounded = copy.deepcopy(block)
    rounded.experts.register_forward_pre_hook(lambda _, args: ((codes.float() * scales).view(-1, 64), *args[1:]))
    torch.testing.assert_close(found, rounded(x), **CLOSE)
    assert (found - block(x)).abs().max() > 1e-3
    assert_op_order(report, [f"tensorcast.{name}" for name in ("dynamic_quantize_fp8", "all_to_all", "moe")])
    assert report.applied["lower"] == {"hoist_independent_work": 3, "overlapped_collective": 1}


def test_sequence_parallelism_keeps_the_residual_stream_sharded_from_layer_to_layer():
    model, config = tiny_model("gemma2"), layout(2, 2, sequence_parallel=True)
    report, _ = on_ranks(functools.partial(model, use_cache=False), config, [torch.randint(101, (1, 5))])
    assert_op_counts(report, {"tensorcast.all_reduce": 0, "tensorcast.reduce_scatter": 4})
    norms = [node for node in report.graphs["shard"].graph.nodes if "rms_norm" in str(node.target)]
    assert [tuple(node.meta["val"].shape) for node in norms[1:]] == [(3, 64)] * 8


@pytest.mark.parametrize("family", ["olmo2", "cohere"])
def test_norms_across_heads_and_for_each_head_are_right(family):
    model = tiny_model(family, num_hidden_layers=1, use_qk_norm=True)
    attention, x = model.model.layers[0].self_attn, torch.randn(2, 4, 64)
    angles = model.model.rotary_emb(x, torch.arange(4)[None])
    for report in on_ranks(lambda x: attention(x, angles, None)[0], layout(2, 2), [x]):
        assert_op_counts(report, {"tensorcast.all_reduce": 1, "tensorcast.all_gather": 2 if family == "olmo2" else 0})


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.slow
def test_a_scheme_dequantizes_to_the_same_weights_on_three_ranks(scheme):
    """The first product has whole inputs. The second one's are rows of an identity, which every format holds alike."""
    wide = randomize(nn.Linear(200, 150))
    narrow, quant = randomize(nn.Linear(200, 2)), tc.QuantConfig(scheme, symmetric=scheme != "w4a16")
    inputs = torch.randn(5, 200), torch.eye(200)
    run = functools.partial(compile_and_report, lambda x, y: (wide(x), narrow(y)), *inputs, quant=quant)
    whole, _ = run()
    for found, report in run_ranks(3, lambda _: run(parallel=layout(3, 3))):
        torch.testing.assert_close(found, whole, rtol=1e-5, atol=1e-5)
        assert_op_counts(report, {"tensorcast.all_gather": 1, "tensorcast.all_reduce": 1})


@pytest.mark.slow
def test_quantized_experts_keep_their_values_when_placed_and_split():
    block, x = experts_block("mixtral", intermediate_size=200), torch.randn(2, 5, 64)
    config = layout(4, 4, expert_parallel_size=2)
    for quant in "nvfp4_w4a16", tc.QuantConfig("fp8_w8a16", granularity="block", group_size=24):
        run = functools.partial(compile_and_report, block, x, quant=quant)
        whole, _ = run()
        for found, report in run_ranks(4, lambda _: run(parallel=config)):  # noqa: B023
            torch.testing.assert_close(found, whole, **CLOSE)
            assert_op_counts(report, {"tensorcast.all_reduce": 1, "tensorcast.all_to_all": 2})


@pytest.mark.parametrize("factor", ["a sum", "a linear of the first token"])
def test_an_mlp_that_reads_its_own_dp_ranks_values_keeps_to_its_own_tokens(factor):
    up, gate, down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def mlp(x):
        return down(up(x) * (x.sum() if factor == "a sum" else gate(x[:, :1])))

    for report in on_ranks(mlp, layout(2, 1, 2, 2), [torch.randn(2, 3, 8), torch.randn(1, 2, 8)]):
        assert_op_counts(report, {"tensorcast.all_reduce": 1})


@pytest.mark.parametrize("config", [layout(2, 2, sequence_parallel=True), layout(2, 1, 1, 2)])
def test_a_write_to_an_all_reduced_value_is_seen_by_what_follows(config):
    mlp = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 8))

    def function(x):
        y = mlp(x)
        before = mlp(y)
        y.view(-1, 8).mul_(2)
        return y + before * mlp(y)

    on_ranks(function, config, [torch.randn(1, 3, 8), torch.randn(2, 2, 8)])


@pytest.mark.slow
def test_a_prefill_without_a_mask_splits_the_cache_as_decode_does():
    """transformers then gives attention a slice of the cache."""
    model, ids = tiny_model("qwen3", num_hidden_layers=1), torch.randint(2, 101, (1, 4))

    def rank(_):
        sharded = tc.prepare(copy.deepcopy(model), parallel=layout(2, 2))
        return greedy(sharded, ids, tokens=2), [report.count("tensorcast.all_gather") for report in tc.reports(sharded)]

    for tokens, gathers in run_ranks(2, rank):
        assert torch.equal(tokens, greedy(model, ids, tokens=2)) and gathers == [1, 1]


@pytest.mark.slow
def test_act_order_costs_a_gather_before_each_all_reduce_and_attention_stays_split(tmp_path):
    declared = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
    model, ids = writers.write_checkpoint(tmp_path, writers.gptq(4, True), declared), torch.randint(101, (1, 4))

    def rank(_):
        sharded = tc.load(tmp_path, device="cpu", parallel=layout(2, 2))
        torch.testing.assert_close(sharded(ids, use_cache=False).logits, model(ids).logits, **CLOSE)
        assert_op_counts(tc.reports(sharded)[0], {"tensorcast.all_gather": 3, "tensorcast.all_reduce": 2})

    run_ranks(2, rank)


def test_one_graph_serves_any_token_counts():
    mlp, config = tiny_model().model.layers[0].mlp, layout(3, 1, 1, 3)

    def rank(number):
        backend = tc.get_backend(parallel=config)
        compiled = torch.compile(mlp, backend=backend, dynamic=True)
        for count in 2 + number, 9 - 3 * number:
            x = torch.randn(count, 64)
            torch.testing.assert_close(compiled(x), mlp(x), **CLOSE)
        return len(backend.reports)

    assert run_ranks(3, rank) == [1, 1, 1]


def test_an_id_outside_a_split_table_fails_on_every_rank():
    table, config = nn.Embedding(5, 4), layout(2, 2, embedding_parallel="row")

    def rank(_):
        with pytest.raises(IndexError):
            compile_and_report(table, torch.tensor([[1, 5]]), parallel=config)

    run_ranks(2, rank)


@settings(max_examples=100)
@given(st.sampled_from(divisors(12)), st.sampled_from(divisors(12)), st.data())
def test_shares_hold_every_token_once(own, other, data):
    counts = data.draw(st.lists(st.integers(0, 9), min_size=12 // own, max_size=12 // own))
    assert sum(shares(counts, own, other, 0, 12 // other)) == sum(counts)
    assert shares(counts, own, own, 0, len(counts)) == counts
