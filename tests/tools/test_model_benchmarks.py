"""benchmarks/models on tiny models, so that no time on a GPU goes to its own faults."""

import pytest
import torch

from benchmarks.models import floor, sweep, targets
from benchmarks.models.families import FAMILIES, Model
from benchmarks.models.measure import Agreement, Decode, Run
from benchmarks.models.waves import Job, pack, run_in_turn
from tensorcast.engine.kept import kept_state
from tensorcast.engine.models import prepared_for


@pytest.mark.slow
def test_the_sweep_has_thirty_families_of_two_or_more_layers_that_fit_a_gpu():
    configs = [Model(name).config() for name in FAMILIES]
    assert len({config.model_type for config in configs}) >= 30
    assert all(config.num_hidden_layers >= 2 for config in configs)
    assert max(Model(name).weight_bytes() for name in FAMILIES) < 30e9


def test_the_floor_counts_the_experts_that_are_read_and_no_embedding_table():
    dense = Model("Qwen3.5-27B", is_whole=True).build("meta")
    assert floor.weight_bytes(dense, 1.0) == pytest.approx(2 * (26.90e9 - 248320 * 5120), rel=1e-3)
    mixture = Model("Qwen3-30B-A3B").build("meta")
    expert_bytes = 3 * 2 * 3 * 2048 * 768  # of three layers
    assert floor.weight_bytes(mixture, 8 / 128) - floor.weight_bytes(mixture, 0) == 8 * expert_bytes

    tiny = Model("Qwen3-30B-A3B", is_tiny=True).build()
    floor.spread_routing(tiny)
    shares = floor.expert_shares(tiny, [1, 32])
    assert shares[1] == 2 / 8 and shares[32] > 0.9


def test_waves_keep_to_the_memory_and_the_cores():
    assert pack([5, 30, 4, 4, 4, 70], room=40, most=3) == [[5], [1, 0, 2], [3, 4]]


def test_a_wrong_or_slow_model_misses():
    model = Model("Qwen3-8B")
    good = {"decode": Decode(1, 1.5e-3, 1e-3), "correlation": 0.99, "notes": []}
    changes = {}, {"correlation": float("nan")}, {"decode": Decode(1, 2.1e-3, 1e-3)}, {"error": "it crashed"}
    assert [sweep.row_of(model, good | change)[1] for change in changes] == [True, False, False, False]

    whole = {"checked": 400, "decodes": [], "prefill_s": 1, "eager_s": 2, "seconds": 1, "notes": []}
    for ours, is_met in ((0.89, 0.011), True), ((0.7, 0.01), False), ((0.9, 0.02), False):
        lines = targets.whole_lines("Qwen3.5-27B", whole | {"agreements": (Agreement(*ours), Agreement(0.9, 0.01))})
        assert next(lines).is_met is is_met


@pytest.mark.slow
@torch.no_grad()
def test_a_hybrids_floor_counts_its_state_twice_and_its_keys_once():
    run = Run(Model("Qwen3.5-27B", is_tiny=True))
    assert run.correlation(run.sample(2, 128)) > 0.99
    layout = kept_state(prepared_for(run.model)).steps[0].layout
    config = run.model.config
    kv_bytes = 2 * config.num_key_value_heads * config.head_dim * 2 * config.layer_types.count("full_attention")
    assert floor.cache_bytes(layout, 99) == 100 * kv_bytes + 2 * layout.block_bytes()[-1]


@pytest.mark.slow
def test_a_whole_model_is_measured_in_its_own_process_and_a_crash_is_a_result():
    jobs = [Job(targets.whole, Model("Qwen3.5-35B-A3B", is_tiny=True)), Job(sweep.measure, Model("unknown"))]
    (_, result), (_, crash) = run_in_turn(jobs, timeout_s=600)
    assert all(
        line.is_met is not False for line in targets.whole_lines("Qwen3.5-35B-A3B", result) if not line.is_timing
    )
    assert [decode.batch for decode in result["decodes"]] == [1, 32]
    assert "unknown" in crash["error"]
