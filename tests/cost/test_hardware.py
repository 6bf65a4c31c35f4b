import dataclasses
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.config import hardware
from tensorcast.config.hardware import FOLDER, built_in_names, find_hardware
from tensorcast.cost.model.collectives import algorithms, at_full_rate
from tensorcast.cost.model.fit_selection import FitSelector
from tensorcast.cost.model.kernels import regimes
from tensorcast.cost.model.timing import Timer
from tensorcast.cost.model.work import KernelCall

NAMES = "a100", "h100", "h200", "b200", "b300", "gb200", "gb300", "l4", "l40s", "rtx4090", "rtxpro6000", "mi300x"
ADAPTERS = 25e9, 50e9, 50e9, 50e9, 100e9, 50e9, 100e9, 12.5e9, 25e9, 12.5e9, 50e9, 50e9
VERSION_1 = {
    "version": 1, "name": "mine", "memory": 1e10, "bandwidth": 1e12, "bf16": 1e14, "fp32": 1e13, "sms": 10,
    "l2": 2**25, "link_in_node": 1e11,
}  # fmt: skip


def test_a_file_in_the_folder_is_all_that_a_built_in_gpu_needs(tmp_path, monkeypatch):
    assert built_in_names() == NAMES
    card = VERSION_1 | {"name": "z900", "capability": 90, "other_variants": ["mini"]}
    (tmp_path / "z900.json").write_text(json.dumps(card))
    monkeypatch.setattr(hardware, "FOLDER", tmp_path)
    monkeypatch.setattr(hardware, "built_in_names", built_in_names.__wrapped__)
    assert find_hardware("Z900").capability == 90
    assert [hardware.name_of_card(name) for name in ("NVIDIA Z900 96GB", "NVIDIA Z900 Mini")] == ["z900", None]


@pytest.mark.parametrize("name", NAMES)
def test_a_profile_survives_its_file(name, tmp_path):
    find_hardware(name).save(tmp_path / "gpu.json")
    assert find_hardware(str(tmp_path / "gpu.json")) == find_hardware(name.upper()) == find_hardware(name)
    assert (
        json.loads((tmp_path / "gpu.json").read_text()).items()
        >= json.loads((FOLDER / f"{name}.json").read_text()).items()
    )


def test_a_version_1_file_opens(tmp_path):
    (tmp_path / "gpu").write_text(json.dumps(VERSION_1, indent=1), encoding="utf-8-sig", newline="\r\n")
    gpu = find_hardware(tmp_path / "gpu")
    assert (gpu.name, gpu.memory, gpu.fp8, gpu.gpus_per_node) == ("mine", 10**10, None, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "reads versions 1 to 2"),
        ({"bandwith": 1}, "did you mean 'bandwidth'"),
        ({"Memory": 1e10}, "did you mean .memory."),
        ({"Version": 2}, "did you mean .version."),
        ({"bf16": 0}, "bf16 must be a positive"),
        ({"bf16": float("nan")}, "bf16 must be a positive"),
        ({"memory": "80GB"}, "memory must be a whole number"),
        ({"capability": 9.0}, "9.0 is 90"),
        ({"capability": "sm90"}, "capability must be a whole number"),
        ({"other_variants": "pcie"}, "other_variants must be a list"),
        ({"kernels": [{"engine": "vllm"}]}, "must have exactly engine, kind"),
        ({"kernels": [["vllm", "gem", "bf16", "mine", 1, None, {}]]}, "unknown kind of kernel 'gem'"),
        ({"kernels": [["vllm", "gemm", "bf17", "mine", 1, None, {}]]}, "unknown format 'bf17'"),
        ({"kernels": [["vllm", "stream", "bf16", "mine", 1, None, {}]]}, "must be launch_us, overlap, memory"),
    ],
)
def test_a_bad_profile_is_an_error(change, message, tmp_path):
    (tmp_path / "gpu.json").write_text(json.dumps(VERSION_1 | change))
    with pytest.raises(tc.TensorcastError, match=message):
        find_hardware(tmp_path / "gpu.json")


@pytest.mark.parametrize(
    ("field", "value", "unit"),
    [
        ("memory", 80, "bytes"),
        ("memory", 79.6, "bytes"),
        ("memory", 294912, "bytes"),
        ("bandwidth", 3350, "bytes a second"),
        ("bandwidth", 3.35e6, "bytes a second"),
        ("bf16", 989, "operations a second"),
        ("fp8", 1979e3, "operations a second"),
        ("l2", 50, "bytes"),
        ("workspace", 64, "bytes"),
        ("link_in_node", 450, "bytes a second"),
        ("link_between_nodes", 50e3, "bytes a second"),
    ],
)
def test_a_figure_in_a_datasheets_units_is_an_error(field, value, unit, tmp_path):
    (tmp_path / "gpu.json").write_text(json.dumps(VERSION_1 | {field: value}))
    with pytest.raises(tc.TensorcastError, match=f"{field} is in {unit},"):
        find_hardware(tmp_path / "gpu.json")
    with pytest.raises(tc.TensorcastError, match=f"{field} is in {unit},"):
        dataclasses.replace(find_hardware("h100"), **{field: value})


def test_a_profile_keeps_its_kernels_through_json_and_its_repr():
    gpu = find_hardware("h100")
    assert tc.Hardware(**json.loads(json.dumps(dataclasses.asdict(gpu)))) == gpu
    assert eval(repr(gpu), {"Hardware": tc.Hardware}) == gpu


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_mesh_gives_a_group_one_link_for_each_peer(ranks):
    times = algorithms("all_reduce", 1e9, ranks, 1, find_hardware("mi300x"), at_full_rate)
    assert min(times.values()) == pytest.approx(2e9 * (ranks - 1) / ranks / (64e9 * (ranks - 1)))


@pytest.mark.parametrize(("name", "adapter"), list(zip(NAMES, ADAPTERS, strict=True)))
@given(st.sampled_from(["all_reduce", "all_gather", "all_to_all"]), st.integers(2, 32), st.sampled_from([1, 2, 8]))
def test_no_collective_outruns_a_gpus_links_or_a_nodes_adapters(name, adapter, kind, nodes, stride):
    gpu = find_hardware(name)
    ranks = nodes * gpu.gpus_per_node // stride
    whole = 1e10
    seconds = Timer(gpu, "vllm").time([KernelCall(kind, "bf16", (whole, ranks, stride))]).seconds
    leaves_node = whole * (nodes - 1) / nodes * (gpu.gpus_per_node // stride if kind == "all_to_all" else 1)
    assert seconds >= max(
        whole * (ranks - 1) / ranks / gpu.link_in_node, leaves_node / (gpu.gpus_per_node // stride * adapter)
    )


def test_a_link_between_nodes_is_never_faster_than_the_slot_and_is_slow_where_unknown():
    card = dataclasses.replace(find_hardware("l40s"), link_between_nodes=50e9)
    unknown = dataclasses.replace(find_hardware("h100"), link_between_nodes=None)
    assert (card.network, unknown.network) == (32e9, 12.5e9)


@pytest.mark.parametrize("name", ["b300", "gb200", "gb300"])
def test_a_blackwell_gpu_without_fits_takes_the_b200s(name):
    selected = FitSelector(find_hardware(name), "trtllm").select(("gemm",), "nvfp4")
    assert (selected.fit.measured_on, selected.fit.format) == ("b200", "nvfp4")
    assert selected.added_error > 0


def test_a_gpu_is_found_by_its_name_with_spaces():
    assert find_hardware("RTX PRO 6000").name == "rtxpro6000"
    cards = "NVIDIA RTX PRO 6000 Blackwell Server Edition", "NVIDIA RTX PRO 6000 Blackwell Workstation Edition"
    assert [hardware.name_of_card(name) for name in (*cards, "NVIDIA L4", "NVIDIA GB200")] == [
        "rtxpro6000",
        None,
        "l4",
        "gb200",
    ]


def test_prefill_attention_has_a_fit_for_each_head_size_and_an_older_profile_keeps_its_one():
    gpu = find_hardware("h200")
    general = [fit for fit in gpu.kernels if fit.kind not in ("narrow_prefill", "wide_prefill")]
    older = dataclasses.replace(gpu, kernels=tuple(general))

    def kinds(profile):
        regimes_by_head = [regimes("vllm", "prefill", (1, 512, 256, 8, 8, 2 * size)) for size in (64, 128, 256)]
        return [FitSelector(profile, "vllm").select(tuple(kinds), "bf16").fit.kind for kinds in regimes_by_head]

    assert kinds(gpu) == ["narrow_prefill", "prefill", "wide_prefill"]
    assert kinds(older) == ["prefill"] * 3


def test_only_our_attention_pays_for_a_copy_into_the_layout_of_its_result():
    q = torch.empty(2, 8, 256, 64, dtype=torch.bfloat16, device="meta")

    def attend(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    found = tc.estimate(attend, q, q.clone(), q.clone(), hardware="h100", engine="vllm")
    attention = Timer(find_hardware("h100"), "vllm").kernel("prefill", "bf16", 2, 256, 128.5, 8, 8, 128)
    assert found.latency_s == pytest.approx(attention.seconds, rel=1e-3)
    assert Timer(find_hardware("h100"), "tensorcast").time([KernelCall("layout_copy", "bf16", (1e6,))]).seconds > 0
