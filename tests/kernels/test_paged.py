"""How paged attention is launched for the engine's steps, and how it is tuned."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import tune, tune_calls
from tensorcast.config.engine_defaults import MAX_BATCH
from tensorcast.kernels.gpu import example_gpu, launching_for
from tensorcast.kernels.launch import compiling_for
from tensorcast.ops.paged import PagedAttentionArgs, paged_attention
from tensorcast.ops.registry import op_spec
from tensorcast.tools.verify.errors import relative_error
from tensorcast.utils.errors import TensorcastError
from tests.kernels.common import kernel_named

H100 = example_gpu(90)
run = kernel_named(paged_attention, "flash").run


@pytest.fixture
def step(monkeypatch):
    """Return a function that builds a step of Llama-3.1-8B on the CPU, without filling its tensors."""
    monkeypatch.setattr(tune_calls, "draw", lambda *shape: torch.empty(shape, dtype=torch.bfloat16))
    return lambda *sizes: PagedAttentionArgs.from_flat(tune_calls.paged_call("Llama-8B", *sizes).args)


def grids(args):
    launches = []
    with launching_for(H100, launches.append):
        run(*args.flat())
    return [launch.grid for launch in launches]


def test_a_mixed_step_launches_decode_programs_only_for_the_engines_requests(step):
    mixed = step(3, 2045, 20)
    assert grids(mixed)[0] == (MAX_BATCH * 8, 1)
    few_requests = mixed.replace(pages=mixed.pages._replace(block_tables=mixed.pages.block_tables[:4]))
    assert grids(few_requests)[:2] == [(4 * 16 * 8, 1), (4 * 32, 2)]  # 16 splits each, and their merge


def test_more_decodes_than_requests_beside_a_prefill_are_an_error(step):
    mixed = step(3, 5, 20)
    too_many = mixed.replace(pages=mixed.pages._replace(block_tables=mixed.pages.block_tables[:2]))
    with pytest.raises(TensorcastError, match="3 decodes for 2 requests"):
        op_spec(paged_attention).body(*too_many.flat())


def test_the_sizes_of_the_cache_and_the_alignment_of_the_indices_need_no_new_binary(step):
    short, long = step(1, 0, 3), step(1, 0, 5000)
    unaligned = long.replace(pages=long.pages._replace(positions=torch.zeros(2, dtype=torch.long)[1:]))
    with compiling_for(H100) as binaries:
        for args in short, long, unaligned:
            run(*args.flat())
    assert len(binaries) == 6 and len({binary.hash for binary in binaries}) == 2


@pytest.mark.parametrize("family", ["paged", "paged_latent"])
def test_each_paged_candidate_is_looked_up_once_and_the_present_setting_is_among_them(family, monkeypatch):
    monkeypatch.setattr(tune_calls, "draw", lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device="meta"))
    by_shape = {}
    for candidate in tune.FAMILIES[family].candidates("none"):
        by_shape.setdefault(candidate.shape, []).append(candidate)
    for baseline, *candidates in by_shape.values():
        (lookup,) = tune.lookups_of(family, candidates[0], H100)
        tiles = [tile for candidate in candidates for _, tile in candidate.settings]
        assert not baseline.settings and lookup.table.look_up(H100, *lookup.sizes) in tiles
    tune._example.cache_clear()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(1, 0, 5000), (200, 0, 300), (32, 992, 1100), (0, 100, 3000), (1, 63, 5000), (66, 30, 200), (67, 29, 200)]
)
@pytest.mark.parametrize("model", ["Llama-8B", "Qwen3-32B fp8"])
def test_the_engines_steps_match_the_body(model, sizes):
    args = tune_calls.paged_call(model, *sizes).args
    assert relative_error(run(*args), op_spec(paged_attention).body(*args), torch.bfloat16) <= 2  # the body rounds too
