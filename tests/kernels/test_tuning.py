"""Launch settings are data for each architecture, and fit the shape and the GPU."""

import dataclasses
import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcast.config import architectures
from tensorcast.config.architectures import find_architecture, known_capabilities
from tensorcast.config.formats import SCHEMES
from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import example_gpu
from tensorcast.kernels.integers import cdiv, next_power_of_2
from tensorcast.kernels.launch_settings import GemmShape, Rows, Table
from tensorcast.kernels.registry import FORMATS
from tensorcast.utils.errors import TensorcastError

TABLES = [value for value in vars(launch_settings).values() if isinstance(value, Table)]
WITH_FALLBACK = (
    launch_settings.GEMM_64_TOKENS,
    launch_settings.LATENT_ATTENTION,
    launch_settings.PAGED_LATENT_DECODE,
    launch_settings.PAGED_LATENT_PREFILL,
)
gpus = st.sampled_from(known_capabilities()).map(example_gpu)


def is_power_of_2(number):
    return number > 0 and number == next_power_of_2(number)


@pytest.mark.parametrize("capability", [0, *known_capabilities()])
def test_every_row_of_every_table_is_valid_and_reachable(capability):
    gpu = example_gpu(capability)
    assert set(gpu.architecture.tables) == {"gemm_tma", *(table.name for table in TABLES)}
    for table in TABLES:
        for row in gpu.architecture.tables[table.name]:
            sizes = [row.get(f"max_{key}", 2**40) for key in table.keys]
            values = {name: value for name, value in row.items() if name.removeprefix("max_") not in table.keys}
            assert table.look_up(gpu, *sizes) == table.setting(**values), (table.name, row)
            assert all(is_power_of_2(value) for name, value in values.items() if name != "stages")
        assert table in WITH_FALLBACK or table.find(gpu, *[2**40] * len(table.keys))


def test_an_architecture_without_a_file_uses_the_newest_older_one():
    assert [find_architecture(capability).name for capability in (86, 90, 103, 120)] == [
        "sm80",
        "sm90",
        "sm100",
        "sm100",
    ]
    assert find_architecture(75) is None
    with pytest.raises(TensorcastError, match="sm80 or newer"):
        example_gpu(75)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Use a copy of the architecture files."""
    monkeypatch.setattr(architectures, "FOLDER", shutil.copytree(architectures.FOLDER, tmp_path / "tuning"))
    cached = known_capabilities, find_architecture, architectures.load_architecture
    for function in cached:
        function.cache_clear()
    yield architectures.FOLDER
    for function in cached:
        function.cache_clear()


def test_a_new_gpu_needs_only_a_file(folder):
    data = {"inherits": "sm100", "features": {"tma_gemm": True}, "tables": {"rows": [{"rows": 2, "warps": 1}]}}
    (folder / "sm130.json").write_text(json.dumps(data))
    gpu, parent = example_gpu(130), example_gpu(100)
    assert gpu.architecture.features == parent.architecture.features._replace(tma_gemm=True)
    assert launch_settings.rows(10_000, 4096, gpu) == Rows(2, 1) != launch_settings.rows(10_000, 4096, parent)
    assert launch_settings.ROPE.look_up(gpu, 1) == launch_settings.ROPE.look_up(parent, 1)


def test_the_tuner_writes_its_fastest_settings_where_the_kernels_read_them(folder, monkeypatch):
    pytest.importorskip("triton")
    from benchmarks import tune, tune_calls

    monkeypatch.setattr(tune_calls, "draw", lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device="meta"))
    fastest = {320: Rows(8, 2), 1024: Rows(2, 1)}
    timings = [
        tune.Timing("rows", candidate, 1.0 if dict(candidate.settings)["rows"] == fastest[candidate.shape[1]] else 2.0)
        for candidate in tune.FAMILIES["rows"].candidates("none")
        if candidate.shape[1] in fastest
    ]
    before = example_gpu(120)
    tune.write_architecture(folder / "sm120.json", before, "test", tune.best_settings(timings, before))
    known_capabilities.cache_clear()
    find_architecture.cache_clear()
    after = example_gpu(120)
    assert {width: launch_settings.rows(38400, width, after) for width in fastest} == fastest
    for width in 128, 4096:
        assert launch_settings.rows(38400, width, after) == launch_settings.rows(38400, width, before)


def gemm_4bit(block_m, channels, k, gated, gpu):
    shape = GemmShape(block_m, block_m, channels, k, 2, 2, 2, False, gated)
    return launch_settings.gemm(shape, SCHEMES["w4a16"].weights, 0, gpu)


@settings(max_examples=200)
@given(st.sampled_from([16, 32, 64]), st.integers(0, 40_000), st.integers(1, 30_000), st.booleans(), gpus)
def test_a_split_4_bit_product_needs_no_second_wave(block_m, channels, k, gated, gpu):
    found = gemm_4bit(block_m, channels, k, gated, gpu)
    rows = 2 * found.block_n if gated else found.block_n
    resident = gpu.shared_memory // (found.stages * found.block_k * (rows // 2 + 2 * block_m))
    assert found.splits == 1 or (found.splits > 1 and cdiv(channels, rows) * found.splits <= resident * gpu.sms)


@settings(max_examples=100)
@given(st.sampled_from([16, 32, 64]), st.integers(1024, 40_000), st.integers(4096, 30_000), gpus)
def test_a_long_4_bit_product_is_split_until_it_covers_half_of_the_gpu(block_m, channels, k, gpu):
    found = gemm_4bit(block_m, channels, k, False, gpu)
    assert cdiv(channels, found.block_n) * found.splits >= gpu.sms / 2


@settings(max_examples=200)
@given(
    st.sampled_from(list(FORMATS)),
    st.integers(1, 300),
    st.integers(1, 40_000),
    st.integers(1, 30_000),
    st.booleans(),
    gpus,
)
def test_a_gemms_stages_fit_shared_memory_and_its_splits_have_work(name, tokens, channels, k, gated, gpu):
    format, inputs = FORMATS[name].weights, FORMATS[name].inputs
    mma_8bit = bool(inputs.qdtype) and not inputs.emulated
    itemsize = 1 if format.info.bits == 8 else 2
    block_m = launch_settings.gemm_block_m(tokens, gpu)
    shape = GemmShape(tokens, block_m, channels, k, itemsize, 1 if mma_8bit else 2, 2, mma_8bit, gated)
    found = launch_settings.gemm(shape, format, inputs.group if mma_8bit else 0, gpu)
    rows = 2 * found.block_n if gated else found.block_n
    stage_bytes = found.block_k * (rows * format.info.bits / 8 + block_m * shape.x_itemsize)
    assert is_power_of_2(found.block_k) and 0 < found.stages * stage_bytes <= gpu.shared_memory
    assert found.splits == 1 or (tokens <= block_m and found.splits * found.block_k <= k)
    assert not (mma_8bit and format.group) or format.group % found.block_k == 0


@settings(max_examples=100)
@given(st.integers(1, 5000), st.integers(1, 300), st.integers(1, 100_000), st.sampled_from([256, 512, 1152]), gpus)
def test_attention_splits_the_keys_only_to_fill_the_gpu(queries, kv_heads, keys, row_bytes, gpu):
    for choose in launch_settings.attention, launch_settings.latent_attention:
        found = choose(queries, kv_heads, keys, row_bytes, gpu)
        programs = kv_heads * cdiv(queries, found.block_m) * found.splits
        assert is_power_of_2(found.splits) and found.splits <= cdiv(keys, found.block_n)
        assert found.splits == 1 or programs <= 2 * gpu.sms
        assert found.stages * found.block_n * row_bytes <= gpu.shared_memory
        larger = dataclasses.replace(gpu, sms=2 * gpu.sms)
        assert choose(queries, kv_heads, keys, row_bytes, larger).splits >= found.splits
