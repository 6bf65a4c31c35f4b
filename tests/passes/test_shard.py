"""Layouts that cannot work, the report of what stays whole, and the arithmetic of splits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.passes.shard import check_placements
from tensorcast.passes.shard.placement import PARTIAL, Split, indices, locate
from tensorcast.testing import compile_and_report
from tests.helpers import layout, tiny_model


def test_more_ranks_than_heads_is_an_error_in_prepare_that_lists_the_sizes_that_work():
    model = tiny_model(num_hidden_layers=1)
    with pytest.raises(tc.TensorcastError, match="sizes that work: 1, 2, 3, 4"):
        tc.prepare(model, parallel=tc.ParallelConfig(tensor_parallel_size=5))
    assert "forward" not in vars(model)


def test_running_without_enough_processes_points_to_torchrun():
    with pytest.raises(tc.TensorcastError, match="torchrun --nproc-per-node 2"):
        compile_and_report(torch.nn.Linear(4, 4), torch.ones(1, 4), parallel=tc.ParallelConfig(tensor_parallel_size=2))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"world_size": 4, "tensor_parallel_size": 3}, "tensor_parallel_size 3 .* sizes that do: 1, 2, 4"),
        ({"world_size": 6, "mlp_tensor_parallel_size": 4}, "mlp_tensor_parallel_size 4 does not divide"),
        ({"world_size": 4, "expert_parallel_size": 4, "expert_tensor_parallel_size": 2}, "size 8 does not divide"),
        ({"lmhead_tensor_parallel_size": 0}, "at least 1, not 0"),
        ({"expert_parallel_size": -2}, "at least 1, not -2"),
        ({"world_size": 10**12}, "at most"),
        ({"embedding_parallel": "column"}, "did you mean 'col'"),
        ({"tensor_parallel_size": 2, "fp8_dispatch": True}, "needs expert_parallel_size"),
        ({"timeout_s": 0}, "seconds"),
    ],
)
def test_a_layout_that_cannot_work_is_an_error(fields, message):
    with pytest.raises(tc.TensorcastError, match=message):
        tc.ParallelConfig(**fields)


@pytest.mark.parametrize(
    ("family", "ranks", "message"), [("llama", 2, "needs a mixture of experts"), ("mixtral", 9, "only 8 experts")]
)
@pytest.mark.slow
def test_expert_parallelism_needs_enough_experts(family, ranks, message):
    model, config = tiny_model(family, num_hidden_layers=1), tc.ParallelConfig(expert_parallel_size=ranks)
    with pytest.raises(tc.TensorcastError, match=message):
        tc.prepare(model, parallel=config)
    with pytest.raises(tc.TensorcastError, match=message):
        compile_and_report(model, torch.ones(1, 3).long(), kwargs={"use_cache": False}, parallel=config)


def test_large_weights_that_stay_whole_are_named():
    model, ids = tiny_model(num_hidden_layers=0, vocab_size=5000), torch.ones(1, 3).long()
    options = {"target": "cost", "hardware": "h100", "kwargs": {"use_cache": False}}
    for choice, wanted in (None, ["model.embed_tokens", "lm_head"]), ("row", ["lm_head"]):
        result, report = compile_and_report(
            model, ids, parallel=layout(2, 2, head=1, embedding_parallel=choice), **options
        )
        assert [skip.module for skip in report.skipped if skip.weight_bytes == 5000 * 64 * 4] == wanted
        assert result.logits.shape == (1, 3, 5000)


def test_the_checker_rejects_a_partial_sum_before_a_nonlinearity():
    graph = torch.fx.symbolic_trace(lambda x: torch.relu(x + x)).graph
    list(graph.nodes)[1].meta["placement"] = PARTIAL
    with pytest.raises(tc.TensorcastError, match="reaches relu"):
        check_placements(graph)


@settings(max_examples=100)
@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 16))
def test_an_even_split_covers_an_axis_once_in_whole_units(size, ranks, unit):
    split = Split.even(0, size, ranks, unit)
    assert [index for own in split.ranges for index in indices(own)] == list(range(size))
    assert all(start % unit == 0 or start == size for ((start, _),) in split.ranges)


@settings(max_examples=100)
@given(st.permutations(range(8)), st.lists(st.integers(0, 7), min_size=1, max_size=6))
def test_located_ranges_select_the_wanted_indices(order, wanted):
    held = order[:6]
    found = locate(*(tuple((index, index + 1) for index in part) for part in (wanted, held)))
    assert (found and [held[place] for place in indices(found)]) == (wanted if set(wanted) <= set(held) else None)
