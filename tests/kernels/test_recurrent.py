"""The kernels of the scans and of the causal convolution: on hard inputs, at real sizes, and as machine code."""

import json
import re

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import delta_rule, tune, tune_calls
from tensorcast.config.architectures import known_capabilities
from tensorcast.kernels.gpu import example_gpu, launching_for
from tensorcast.kernels.launch import compiling_for
from tensorcast.kernels.registry import kernels_of
from tensorcast.ops.recurrent_conv import paged_causal_conv
from tensorcast.ops.recurrent_delta import paged_gated_delta_rule
from tensorcast.ops.recurrent_ssd import paged_ssd_scan
from tensorcast.ops.registry import op_spec
from tensorcast.tools.bench import samples
from tensorcast.tools.bench.recurrent_calls import Heads, Step, conv_call, delta_rule_call, ssd_call
from tensorcast.tools.verify.cases import Source
from tensorcast.tools.verify.errors import relative_error
from tests.helpers import run_python
from tests.scripts import recurrent_kernels

H100 = example_gpu(90)
QWEN = Heads(48, 16, 128, 128)
REAL_CALLS = {
    "Qwen3.5-27B": (paged_gated_delta_rule, delta_rule_call, [QWEN]),
    "OLMo hybrid": (paged_gated_delta_rule, delta_rule_call, [Heads(30, 30, 96, 192)]),
    "Nemotron-3-Nano": (paged_ssd_scan, ssd_call, [Heads(64, 8, 128, 64)]),
    "Falcon-H1": (paged_ssd_scan, ssd_call, [Heads(24, 1, 256, 128)]),
    "convolution": (paged_causal_conv, conv_call, [QWEN.channels, 4]),
}


def on_meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def run(op, args):
    return kernels_of(op)[0].run(*args.flat())


def launches_of(step):
    launches = []
    with launching_for(H100, launches.append):
        run(paged_gated_delta_rule, delta_rule_call(on_meta, step, QWEN))
    return launches


def test_the_kernels_are_right_on_hard_inputs_in_the_interpreter():
    errors = json.loads(run_python("-m", "tests.scripts.recurrent_kernels", TRITON_INTERPRET="1").stdout)
    assert len(errors) == len(recurrent_kernels.CHECKS) and max(errors.values()) <= 1, errors


@pytest.mark.slow
def test_hybrids_generate_on_the_kernels_about_as_accurately_as_eager_in_the_interpreter():
    errors = json.loads(run_python("-m", "tests.scripts.interpreted_hybrids", TRITON_INTERPRET="1").stdout)
    assert len(errors) == 2 and all(ours <= 3 * eager for ours, eager in errors.values()), errors  # of six tokens


def test_decode_is_one_launch_and_a_mixed_step_starts_few_programs_for_absent_sequences():
    assert [launch.kernel.__name__ for launch in launches_of(Step(32))] == ["scan_step_kernel"]
    step, matrices, scan = launches_of(Step(200, 1, 1000))
    assert (matrices.kernel.__name__, scan.kernel.__name__) == ("chunk_matrices_kernel", "chunk_scan_kernel")
    assert step.grid[0] < 20 * H100.sms and scan.grid[0] < 4 * H100.sms


def test_the_size_of_a_mixed_step_changes_no_constant_of_its_scan():
    short, long = launches_of(Step(1, 1, 3)), launches_of(Step(100, 5, 777))
    assert (short[0].settings, short[2].settings) == (long[0].settings, long[2].settings)


def _mainloop(sass):
    """Return the machine code from the first instruction of the tensor cores to the last."""
    found = [match.start() for match in re.finditer(r"HG?MMA", sass)]
    return sass[found[0] : found[-1]]


@pytest.mark.slow
@pytest.mark.parametrize("capability", known_capabilities())
@pytest.mark.parametrize("name", REAL_CALLS)
def test_real_sizes_fit_each_gpu_and_spill_no_register_in_a_loop(name, capability):
    op, build, sizes = REAL_CALLS[name]
    with compiling_for(example_gpu(capability)) as binaries:
        run(op, build(on_meta, Step(32, 1, 2016), *sizes))
    for binary in binaries if capability <= 90 else ():
        sass = binary.asm["sass"]
        checked = _mainloop(sass) if binary.name.startswith("chunk") else sass
        assert "LDL" not in checked and "STL" not in checked, binary.name
        if binary.name == "scan_step_kernel":  # the state stays in the layout that it is loaded in
            assert binary.metadata.shared <= 1024 and "STG.E.128" in sass


@pytest.mark.parametrize("family", ["delta_rule", "ssd", "conv"])
def test_each_candidate_is_looked_up_and_the_present_setting_is_among_them(family, monkeypatch):
    monkeypatch.setattr(tune_calls, "draw", on_meta)
    tried = {}
    for candidate in tune.FAMILIES[family].candidates("none"):
        for _, setting in candidate.settings:
            for lookup in tune.lookups_of(family, candidate, H100):
                tried.setdefault(lookup, []).append(setting)
    tune._example.cache_clear()
    assert tried
    for lookup, settings in tried.items():
        assert len(settings) > 1 and lookup.table.look_up(H100, *lookup.sizes) in settings, lookup


def test_the_benchmark_reads_vllms_rows_and_notices_a_wrong_result(tmp_path, monkeypatch):
    table = tmp_path / "delta_rule.csv"
    table.write_text(
        "kernel,phase,batch_size,seq_len,d_conv,num_k_heads,head_k_dim,num_v_heads,head_v_dim,gpu,source,latency_us\n"
        "causal_conv1d_fn,context,2,5,4,1,16,2,16,h100,vllm-1,4\n"
        "chunk_gated_delta_rule,context,2,5,4,1,16,2,16,h100,vllm-1,12\n"
        "fused_recurrent_gated_delta_rule,generation,3,1,4,1,16,2,16,h100,vllm-1,5\n"
        "chunk_gated_delta_rule,context,2,5,4,1,16,2,16,h100,sglang-1,30\n"
    )
    cases = delta_rule.read_cases(table, "h100", rows=10)
    assert [(case.kernel, case.their_us) for case in cases] == [
        ("conv", 4),
        ("plain scan", 12),
        ("scan", 5),
        ("scan", 12),
    ]
    draw = Source(torch.bfloat16, "none", torch.device("cpu"))
    monkeypatch.setattr(delta_rule, "_launcher", lambda op: op_spec(op).body)
    assert all(delta_rule.error_of(case, *delta_rule.build(case, draw)) <= 1 for case in cases)
    monkeypatch.setattr(delta_rule, "_launcher", lambda op: lambda *flat: 1.2 * op_spec(op).body(*flat))
    assert delta_rule.error_of(cases[-1], *delta_rule.build(cases[-1], draw)) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_kernels_are_right_on_hard_inputs_on_the_gpu(dtype):
    draw = Source(dtype, "none", torch.device("cuda"))
    assert recurrent_kernels.random_steps(draw, range(6)) <= 1
    if dtype != torch.float32:  # these two are hard for the chunks
        assert recurrent_kernels.equal_keys(draw) <= 1
        assert recurrent_kernels.sudden_forgetting(draw) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_CALLS)
def test_the_engines_steps_match_the_body(name):
    torch.manual_seed(0)
    op, build, sizes = REAL_CALLS[name]
    for step in Step(1), Step(40), Step(20, 1, 1000), Step(3, 9, 70):
        assert recurrent_kernels.error_of(op, build(samples.draw, step, *sizes), torch.bfloat16) <= 1, step


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_lengths_on_the_device():
    torch.manual_seed(0)
    args = delta_rule_call(samples.draw, Step(4, 3, 100), QWEN)
    run(paged_gated_delta_rule, args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run(paged_gated_delta_rule, args)
    for index, other in zip(args.sequences, Step(2, 2, 151).sequences(found.device), strict=True):
        index.copy_(other)
    reference = args.replace(state=args.state.clone())
    graph.replay()
    expected = op_spec(paged_gated_delta_rule).body(*reference.flat())
    assert relative_error(found.flatten(2), expected.flatten(2), torch.bfloat16) <= 1
    assert relative_error(args.state.flatten(2), reference.state.flatten(2), torch.bfloat16) <= 1


@pytest.mark.gpu
def test_state_slots_beyond_two_to_the_31_are_addressed():
    args = delta_rule_call(samples.draw, Step(1, 1, 70), QWEN)
    states = torch.empty(2740, *args.state.shape[1:], device="cuda")
    states[-3:] = args.state
    slots = args.sequences.read_slots + len(states) - 3
    far = args.replace(state=states, sequences=args.sequences._replace(read_slots=slots, write_slots=slots))
    assert states[-3].storage_offset() > 2**31
    assert torch.equal(run(paged_gated_delta_rule, far), run(paged_gated_delta_rule, args))
    assert torch.equal(states[-3:], args.state)
    del states, far
    torch.cuda.empty_cache()
