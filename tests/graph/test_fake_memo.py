import contextlib

import pytest
import torch

import tensorcast as tc
from tensorcast._compat.fake_tensors import FakeTensorMode, faking
from tensorcast._compat.tensors import storage_id
from tensorcast.config.options import cost_options
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.paged_trace import PagedTrace
from tensorcast.graph.fake_memo import FakeMemo, fake_call
from tests.helpers import tiny_config

aten = torch.ops.aten


def test_equal_calls_get_memory_of_their_own_and_views_stay_in_their_operand():
    memo = FakeMemo()
    with faking(FakeTensorMode()):
        x, y = torch.empty(4, 6), torch.empty(4, 6)
        with memo.use():
            sums = [fake_call(aten.add.Tensor, (x, 1), {}) for _ in range(2)]
            views = [fake_call(aten.t.default, (operand,), {}) for operand in (x, y)]
            whole_numbers = fake_call(aten.add.Tensor, (x.long(), 1), {})
            promoted = fake_call(aten.add.Tensor, (x.long(), 1.0), {})
        with memo.use():
            again = fake_call(aten.add.Tensor, (y, 1), {})
    assert len({storage_id(tensor) for tensor in (x, y, *sums)}) == 4 and again is sums[0]
    assert [storage_id(view) for view in views] == [storage_id(x), storage_id(y)] and views[1].stride() == (1, 6)
    assert (whole_numbers.dtype, promoted.dtype) == (torch.int64, torch.float32)


@pytest.mark.slow
def test_layouts_that_share_fake_results_get_the_same_cost_graphs(monkeypatch):
    spec = ModelSpec.find(tiny_config("qwen3_moe"), None, None)
    sizes = (2, 1), (2, 2), (1, 4), (2, 4), (2, 1)
    layouts = [tc.ParallelConfig(tensor_parallel_size=tp, expert_parallel_size=ep) for tp, ep in sizes]

    def cost_graphs():
        trace = PagedTrace(spec, cost_options({"hardware": "h100"}))
        return [trace.finish(cost_options({"hardware": "h100", "parallel": x})).to_json() for x in layouts]

    shared = cost_graphs()
    monkeypatch.setattr(FakeMemo, "use", lambda self: contextlib.nullcontext())
    assert shared == cost_graphs()
