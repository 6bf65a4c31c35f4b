"""Canonicalization and outlining keep values, strides and aliasing."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import associative_scan

from tensorcast.testing import assert_matches_eager, assert_op_counts, compile_and_report
from tests.helpers import CLOSE, randomize

pytestmark = pytest.mark.keeps_compiled  # Each case compiles its own code object, so none needs a reset.


def test_a_constant_is_rounded_by_each_of_its_casts():
    def scale(x):
        return (
            x * torch.tensor([2.7]).long().float(),
            x * torch.tensor([1.0001]).half().float(),
            x.to(torch.tensor([1])),
        )

    report = assert_matches_eager(scale, torch.ones(2), rtol=0, atol=0)
    assert_op_counts(report, {"aten.lift_fresh_copy": 0, "aten.to": 1})


def test_a_cat_without_its_empty_parts_keeps_its_strides():
    def join(x, empty):
        last, transposed = x.contiguous(memory_format=torch.channels_last), x.mT
        flat = torch.cat([empty, transposed * 2])
        flat.view(-1).add_(1)
        return (
            flat,
            torch.cat([transposed * 3]),
            torch.cat([last]),
            torch.cat([empty, last, last]),
            torch.cat([empty, x * 2]),
        )

    args = torch.randn(2, 3, 4, 4), torch.empty(0, 3, 4, 4)
    results, report = compile_and_report(join, *args)
    torch.testing.assert_close(results, join(*args), check_stride=True)
    assert report.count("aten.cat") <= 2


@pytest.mark.parametrize(("batch", "dtype", "dynamic"), [(1, torch.int32, False), (2, torch.int64, True)])
def test_assignment_at_positions_is_an_index_copy_that_counts_from_the_end(batch, dtype, dynamic):
    def write(cache, positions, k):
        cache[:, :, positions] = k
        positions.add_(1)
        cache[:, :, positions] = k * 2

    args = torch.zeros(batch, 3, 8, 4), torch.tensor([1, -2], dtype=dtype), torch.randn(batch, 3, 2, 4)
    assert_op_counts(assert_matches_eager(write, *args, dynamic=dynamic), {"aten.index_copy_": 2, "aten.index_put_": 0})


def test_a_number_assigned_by_a_mask_leaves_no_tensor_on_the_host(device):
    def write(x, ids):
        x[ids > 1] = -1.5
        x[:, x[0, :, 0] > 0] = 2
        ids = ids.clone()
        ids[ids == 3] = 0.9
        return ids

    args = torch.randn(2, 3, 4, device=device), torch.arange(6, device=device).view(2, 3)
    report = assert_matches_eager(write, *args, rtol=0, atol=0)
    assert_op_counts(report, {"aten.index_put_": 0, "aten.clone": 1})
    assert not [skip for skip in report.skipped if "CUDA graph" in skip.reason]


def test_other_assignments_stay():
    def write(x, positions, rows):
        x[positions] = rows[0]
        x[positions, positions] = rows[0, :2]
        x.index_put_((positions,), rows, accumulate=True)

    report = assert_matches_eager(write, torch.zeros(4, 4), torch.tensor([0, -1]), torch.randn(2, 4))
    assert_op_counts(report, {"aten.index_copy_": 0, "aten.index_put_": 3})


class Parallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        normed = self.norm(x)
        first, second = self.first(normed), self.second(normed)
        return x + first + second


def test_layers_with_two_branches_side_by_side_are_one_block():
    model = randomize(nn.Sequential(Parallel(), Parallel(), Parallel()))
    assert assert_matches_eager(model, torch.randn(3, 8), **CLOSE).blocks == [3]


def test_a_scan_is_captured_through_its_maps():
    def scan(gates, inputs):
        return associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (gates, inputs), 1, False, "generic")

    assert assert_matches_eager(scan, *torch.randn(2, 3, 4, 2)).count("aten.mul") > 0


def test_a_map_that_changes_how_operands_broadcast_is_not_dropped():
    with pytest.warns(UserWarning, match="leaves a graph as it is"):
        report = assert_matches_eager(torch.vmap(lambda x, y: x * y), torch.randn(3, 3), torch.randn(3))
    assert not report.ops()
