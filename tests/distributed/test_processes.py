"""Ranks as processes, over gloo or NCCL."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, run_python


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, ["small_cases", "callers_cache", "quantized_activations", "loaded", "paged", "llama4_text"]),
        pytest.param(3, ["different_extensions", "quantized_weights"], marks=pytest.mark.slow),
        pytest.param(4, ["owned_cache", "deepseek_v3"], marks=pytest.mark.slow),
        pytest.param(4, ["pipelined"], marks=pytest.mark.slow),
        pytest.param(3, ["smollm"], marks=[pytest.mark.hub, pytest.mark.slow]),
    ],
)
def test_ranks_under_torchrun_match_one_process(ranks, cases):
    assert run_python("-m", "tests.scripts.sharded", *cases, ranks=ranks).stdout.count("passed") == ranks * len(cases)


@pytest.mark.slow
def test_the_command_line_generates_the_same_tokens_in_a_pipeline(folder):
    command = "-m", "tensorcast", "generate", str(folder), "w3 w4 w5", "--max-new-tokens=4", "--json"
    whole, pipelined = (json.loads(run_python(*command, *flags).stdout) for flags in ((), ("--pp=2",)))
    assert pipelined == whole and len(whole["tokens"][0]) == 4


@pytest.mark.parametrize(("fate", "op"), [("dies", "all_reduce"), ("stalls", "all_reduce"), ("stalls", "receive")])
@pytest.mark.slow
def test_the_others_end_with_an_error_when_a_rank(fate, op, tmp_path):
    """No launcher stands over these ranks to end them."""
    env = os.environ | {"WORLD_SIZE": "2", "TENSORCAST_STORE": str(tmp_path / "store"), "GLOO_SOCKET_IFNAME": "lo"}
    command, pipes = [sys.executable, "-m", "tests.scripts.lost", fate, op], {"stderr": subprocess.PIPE, "text": True}
    survivor, lost = (subprocess.Popen(command, env=env | {"RANK": rank}, cwd=ROOT, **pipes) for rank in "01")
    try:
        message = survivor.communicate(timeout=200)[1]
    finally:
        for process in survivor, lost:
            process.kill()
            process.communicate()
    assert survivor.returncode == 1 and "TensorcastError: rank 0 lost another rank" in message, message


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "backend"), [(1, "nccl"), (2, "gloo")])
def test_ranks_on_one_gpu_run_our_kernels_and_match_the_whole_model(ranks, backend):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    done = run_python("-m", "tensorcast", "verify", "--json", f"--ranks={ranks}", CUDA_VISIBLE_DEVICES=first)
    print(done.stdout)
    for row in json.loads(done.stdout):
        assert (row["status"], row["backend"], row["replays"] > 0) == ("passed", backend, backend == "nccl"), row
        assert row["kernels"] > 10, row
        assert ("send" if row["layout"] == "pipeline" else "all_reduce") in row["collectives"], row
    assert "all_to_all" in row["collectives"]
