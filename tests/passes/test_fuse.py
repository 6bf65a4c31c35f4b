from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tensorcast.testing import assert_matches_eager, assert_op_counts, compile_and_report
from tests.helpers import CLOSE, randomize, tiny_model


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize("activation", [nn.GELU, partial(nn.GELU, "tanh"), nn.SiLU, nn.ReLU, partial(nn.ReLU, True)])
def test_a_norm_and_its_activation_are_one_op(norm, activation, device):
    model = randomize(nn.Sequential(norm(40), activation())).to(device)
    assert assert_matches_eager(model, torch.randn(2, 3, 40, device=device)).ops() == ["tensorcast.norm_activation"]


def test_a_norm_that_is_also_returned_is_not_fused_away():
    report = assert_matches_eager(lambda x: ((y := F.layer_norm(x, (8,))), F.gelu(y)), torch.randn(3, 8))
    assert report.ops() == ["tensorcast.layer_norm", "aten.gelu"]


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
    model, ids = tiny_model(), torch.randint(101, (2, 4))
    fused, report = compile_and_report(model, ids, quant="fp8")
    assert_op_counts(report, {"tensorcast.norm_quantize": 4, "tensorcast.rms_norm": 0})
    torch.testing.assert_close(fused.logits, compile_and_report(model, ids, quant="fp8", disable="fuse")[0].logits)


def test_prefill_normalizes_only_the_token_whose_logits_it_keeps():
    report = assert_matches_eager(tiny_model(), torch.randint(101, (2, 9)), kwargs={"logits_to_keep": 1}, **CLOSE)
    assert report.applied["fuse"]["slice_before_norm"] == 1
    assert report.count("tensorcast.rms_norm") == 0


def test_a_write_that_nothing_before_it_has_read_stops_no_fusion():
    def late(x, gate):
        activated, other = F.silu(gate), x + 1
        return activated * other.mul_(2)

    report = assert_matches_eager(late, torch.randn(3, 8), torch.randn(3, 8))
    assert_op_counts(report, {"tensorcast.gated_activation": 1})
