"""Fusions give the expected ops and eager's results, and say why they decline."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tensorcast.testing import assert_matches_eager, assert_op_counts, compile_and_report
from tests.helpers import CLOSE, randomize, tiny_model

pytestmark = pytest.mark.keeps_compiled  # Each case compiles its own code object, so none needs a reset.


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize("activation", [nn.GELU, partial(nn.GELU, "tanh"), nn.SiLU, nn.ReLU, partial(nn.ReLU, True)])
def test_a_norm_and_its_activation_are_one_op(norm, activation, device):
    model = randomize(nn.Sequential(norm(40), activation())).to(device)
    assert assert_matches_eager(model, torch.randn(2, 3, 40, device=device)).ops() == ["tensorcast.norm_activation"]


def test_a_norm_that_is_also_returned_is_not_fused_away():
    report = assert_matches_eager(lambda x: ((y := F.layer_norm(x, (8,))), F.gelu(y)), torch.randn(3, 8))
    assert report.ops() == ["tensorcast.layer_norm", "aten.gelu"]
    assert report.skipped[0].reason == "norm_activation: its norm is also used elsewhere"


def test_a_residual_sum_joins_its_norm_and_stays_available(device):
    x, y, weight = (torch.randn(shape, device=device) for shape in ((3, 8), (3, 8), 8))
    report = assert_matches_eager(lambda x, y, w: (F.rms_norm(total := x + y, (8,), w), total), x, y, weight)
    assert report.ops() == ["tensorcast.add_norm"]


def test_a_broadcast_sum_is_not_a_residual():
    report = assert_matches_eager(lambda x, y: F.rms_norm(x + y, (8,)), torch.randn(3, 8), torch.randn(8))
    assert report.ops() == ["aten.add", "tensorcast.rms_norm"]


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.packed, self.down = nn.RMSNorm(32), nn.Linear(32, 96), nn.Linear(48, 32)

    def forward(self, x):
        gate, up = self.packed(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


@pytest.mark.parametrize("tokens", [1, 5, 80])
def test_an_mlp_is_the_same_two_ops_at_any_token_count(tokens, device):
    report = assert_matches_eager(randomize(Mlp()).to(device), torch.randn(tokens, 32, device=device), **CLOSE)
    assert report.ops() == ["tensorcast.fused_linear"] * 2
    first, second = (node.meta["absorbed"] for node in report.graphs["fuse"].graph.nodes if "absorbed" in node.meta)
    assert set(first) == {"tensorcast.rms_norm", "aten.linear", "tensorcast.gated_activation"}
    assert set(second) == {"aten.linear", "aten.add"}


def test_a_norm_quantizes_its_own_result_without_changing_it():
    model, ids = tiny_model(num_hidden_layers=1), torch.randint(101, (2, 4))
    fused, report = compile_and_report(model, ids, quant="fp8")
    assert_op_counts(report, {"tensorcast.norm_quantize": 2, "tensorcast.gated_quantize": 1, "tensorcast.rms_norm": 0})
    torch.testing.assert_close(fused.logits, compile_and_report(model, ids, quant="fp8", disable="fuse")[0].logits)


def test_prefill_normalizes_only_the_token_whose_logits_it_keeps():
    model = tiny_model(num_hidden_layers=1)
    report = assert_matches_eager(model, torch.randint(101, (2, 9)), kwargs={"logits_to_keep": 1}, **CLOSE)
    assert report.applied["fuse"]["slice_before_norm"] == 1
    assert report.count("tensorcast.rms_norm") == 0


def test_a_write_that_nothing_before_it_has_read_stops_no_fusion():
    def late(x, gate):
        activated, other = F.silu(gate), x + 1
        return activated * other.mul_(2)

    report = assert_matches_eager(late, torch.randn(3, 8), torch.randn(3, 8))
    assert_op_counts(report, {"tensorcast.gated_activation": 1})


@pytest.mark.parametrize(
    ("dtype", "is_one_buffer", "fused"), [(None, False, 1), (None, True, 0), (torch.int32, False, 0)]
)
def test_keys_and_values_without_rope_are_written_in_one_launch(dtype, is_one_buffer, fused, device):
    def write(k, v, k_cache, v_cache, positions):
        k_cache.index_copy_(2, positions, k)
        (k_cache if is_one_buffer else v_cache).index_copy_(2, positions, v)
        return k_cache + 2 * v_cache

    tensors = [(9 * torch.randn(2, 3, tokens, 8)).to(device, dtype) for tokens in (2, 2, 5, 5)]
    report = assert_matches_eager(write, *tensors, torch.tensor([4, 1], device=device))
    assert_op_counts(report, {"tensorcast.kv_cache_write": fused, "aten.index_copy_": 2 - 2 * fused})


def test_near_misses_of_fusions_are_reported():
    weight, other = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8, 8))
    rope = torch.ops.tensorcast.rope

    def near_misses(x, q, cos, sin, cache, positions, ids):
        shared, rows = F.linear(x * 2, weight), F.embedding(ids, weight)
        queries, keys = rope(q, cos, sin, 8, False), rope(q, cos, sin, 8, False)
        cache.index_copy_(2, positions, keys)
        return (
            queries + 1,
            F.silu(F.linear(x, weight)) * F.linear(x, other, x[0]),
            F.relu(shared) - shared,
            rope(q, cos, sin, 8, False) - rope(q, sin, cos, 8, False),
            rows.sum(-2) - rows.amax(-2),
        )

    tensors = (torch.randn(shape) for shape in ((3, 8), (1, 2, 3, 8), (3, 8), (3, 8), (1, 2, 5, 8)))
    report = assert_matches_eager(near_misses, *tensors, torch.arange(3), torch.randint(8, (3, 2)), **CLOSE)
    assert {skip.reason for skip in report.skipped} == {
        "cache_write: no values are written at the positions of its keys",
        "qk_rope: the next RoPE has other tables, or rotates other channels",
        "linear_gate: its gate and up projections differ in their format, or only one has a bias",
        "linear_activation: the result of its linear is also used elsewhere",
        "embed_sum_norm: its embeddings are also used elsewhere",
    }
