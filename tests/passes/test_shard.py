import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.ops import BODIES
from tensorcast.passes.shard import check_placements
from tensorcast.passes.shard.placement import PARTIAL, Split, indices, locate
from tensorcast.passes.shard.rules import RULES
from tensorcast.testing import compile_and_report
from tests.helpers import run_python, tiny_model


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, ["small_cases", "families", "callers_cache", "quantized_activations"]),
        (3, ["callers_cache", "mixtures", "quantized_weights"]),
        (4, ["owned_cache", "data_parallel"]),
        pytest.param(3, ["smollm"], marks=pytest.mark.hub),
    ],
)
def test_ranks_under_torchrun_match_one_process(ranks, cases):
    assert run_python("-m", "tests.scripts.sharded", *cases, ranks=ranks).stdout.count("passed") == ranks * len(cases)


def test_more_ranks_than_heads_is_refused_by_prepare_with_the_sizes_that_work():
    model = tiny_model()
    with pytest.raises(tc.TensorcastError, match="sizes that work: 1, 2, 3, 4"):
        tc.prepare(model, parallel=tc.ParallelConfig(tensor_parallel_size=5))
    assert "forward" not in vars(model)


def test_running_without_enough_processes_points_to_torchrun():
    with pytest.raises(tc.TensorcastError, match="torchrun --nproc-per-node 2"):
        compile_and_report(tiny_model(), torch.ones(1, 3).long(), parallel=tc.ParallelConfig(tensor_parallel_size=2))


def test_a_size_that_does_not_divide_the_world_is_refused():
    with pytest.raises(tc.TensorcastError, match="sizes that do: 1, 2, 4"):
        tc.ParallelConfig(world_size=4, tensor_parallel_size=3)


def test_the_checker_rejects_a_partial_sum_before_a_nonlinearity():
    graph = torch.fx.symbolic_trace(lambda x: torch.relu(x + x)).graph
    list(graph.nodes)[1].meta["placement"] = PARTIAL
    with pytest.raises(tc.TensorcastError, match="reaches relu"):
        check_placements(graph)


def test_every_op_has_a_rule():
    assert set(BODIES) <= set(RULES)


@settings(max_examples=100)
@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 16))
def test_an_even_split_covers_an_axis_once_in_whole_units(size, ranks, unit):
    split = Split.even(0, size, ranks, unit)
    assert [index for runs in split.runs for index in indices(runs)] == list(range(size))
    assert all(start % unit == 0 or start == size for ((start, _),) in split.runs)


@settings(max_examples=100)
@given(st.permutations(range(8)), st.lists(st.integers(0, 7), min_size=1, max_size=6))
def test_located_runs_select_the_wanted_indices(order, wanted):
    held = order[:6]
    found = locate(*(tuple((index, index + 1) for index in part) for part in (wanted, held)))
    assert (found and [held[place] for place in indices(found)]) == (wanted if set(wanted) <= set(held) else None)
