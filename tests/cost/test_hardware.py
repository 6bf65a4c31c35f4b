import json

import pytest

import tensorcast as tc
from tensorcast.cost.hardware import NAMES, find_hardware

VERSION_1 = {
    "version": 1, "name": "mine", "memory": 1e3, "bandwidth": 1e12, "bf16": 1e14, "fp32": 1e13, "sms": 10, "l2": 100,
    "link_in_node": 1e11,
}  # fmt: skip


@pytest.mark.parametrize("name", NAMES)
def test_a_profile_survives_its_file(name, tmp_path):
    find_hardware(name).save(tmp_path / "gpu.json")
    assert find_hardware(str(tmp_path / "gpu.json")) == find_hardware(name.upper()) == find_hardware(name)


def test_a_version_1_file_opens(tmp_path):
    (tmp_path / "gpu").write_text(json.dumps(VERSION_1, indent=1), encoding="utf-8-sig", newline="\r\n")
    gpu = find_hardware(tmp_path / "gpu")
    assert (gpu.name, gpu.memory, gpu.fp8, gpu.gpus_per_node) == ("mine", 1000, None, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "reads versions 1 to 2"),
        ({"bandwith": 1}, "did you mean 'bandwidth'"),
        ({"bf16": 0}, "bf16 must be a positive"),
        ({"bf16": float("nan")}, "bf16 must be a positive"),
        ({"memory": "80GB"}, "memory must be a whole number"),
    ],
)
def test_a_bad_profile_is_refused(change, message, tmp_path):
    (tmp_path / "gpu.json").write_text(json.dumps(VERSION_1 | change))
    with pytest.raises(tc.TensorcastError, match=message):
        find_hardware(tmp_path / "gpu.json")
