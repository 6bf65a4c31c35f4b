import dataclasses
import json
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.cli.commands import serve
from tensorcast.cli.parser import build_parser
from tensorcast.config.hardware import find_hardware
from tensorcast.cost.model.memory import Memory
from tensorcast.cost.model.reserve import Reserve
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.launch import as_script, launches_of, why_missing
from tensorcast.planner.launch.server import ModelNames, Server, name_for_command
from tensorcast.planner.layouts import all_layouts
from tensorcast.planner.precision import Precision
from tensorcast.planner.steps import Scenario

GB = 10**9
SCENARIO = Scenario(1000, 100)
DENSE = Precision("bf16", None, "bf16")
MIXTURE = Precision("fp8_block", "fp8_block", "bf16")
SPEC = ModelSpec(
    {"num_attention_heads": 64, "num_key_value_heads": 4, "num_experts": 96, "moe_intermediate_size": 1536}
)
ENGINES = "vllm", "sglang", "trtllm"


def layout(tp=1, ep=1, pp=1, **sizes):
    return tc.ParallelConfig(tensor_parallel_size=tp, expert_parallel_size=ep, pipeline_parallel_size=pp, **sizes)


def server(parallel, **changes):
    defaults = Server(
        names=ModelNames("org/model"),
        scenario=SCENARIO,
        gpu=find_hardware("h100"),
        parallel=parallel,
        replicas=1,
        role=None,
        quant=None,
        precision=DENSE,
        checkpoint_scheme=None,
        max_running=48,
        prefill_chunk=4096,
        memory=Memory.on(100 * GB, 40 * GB, 20 * GB, 10 * GB, Reserve()),
        memory_fraction=0.9,
        max_length=None,
    )
    return defaults._replace(**changes)


def script(engine, *servers):
    return as_script(launches_of(engine, servers))


def value_of(flag, command, default=None):
    words = shlex.split(command, comments=True)
    return words[words.index(flag) + 1] if flag in words else default


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        (
            "vllm",
            "vllm serve org/model --tensor-parallel-size 1 --data-parallel-size 8 --enable-expert-parallel "
            "--max-num-seqs 48 --max-num-batched-tokens 4096 --gpu-memory-utilization 0.9",
        ),
        (
            "sglang",
            "python -m sglang.launch_server --model-path org/model --tp-size 8 --dp-size 8 --enable-dp-attention "
            "--enable-dp-lm-head --moe-dense-tp-size 1 --ep-size 8 --max-running-requests 384 "
            "--chunked-prefill-size 32768 --mem-fraction-static 0.8",
        ),
        (
            "trtllm",
            "trtllm-serve org/model --tp_size 8 --ep_size 8 --enable_attention_dp --max_batch_size 48 "
            "--max_num_tokens 4096 --enable_chunked_prefill --kv_cache_free_gpu_memory_fraction 0.8",
        ),
    ],
)
def test_each_engine_counts_ranks_and_limits_in_its_own_way(engine, expected):
    assert script(engine, server(layout(ep=8), precision=MIXTURE)) == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_the_flags_of_every_layout_that_an_engine_has_give_back_its_sizes(engine):
    offered = [x for x in all_layouts(4, True) if why_missing(engine, x, SPEC, MIXTURE, SCENARIO) is None]
    assert {layout(), layout(4), layout(4, 4), layout(1, 4)} <= set(offered)
    assert (layout(2, 4) in offered) == (engine != "trtllm") and (layout(4, 2) in offered) == (engine != "vllm")
    for parallel in offered:
        command = script(engine, server(parallel, precision=MIXTURE))
        if engine == "vllm":
            tp = int(value_of("--tensor-parallel-size", command))
            ranks = tp * int(value_of("--data-parallel-size", command, 1))
            ep = ranks if "--enable-expert-parallel" in command else 1
        elif engine == "sglang":
            ranks, ep = int(value_of("--tp-size", command)), int(value_of("--ep-size", command, 1))
            tp = ranks // int(value_of("--dp-size", command, 1))
        else:
            ranks, ep = int(value_of("--tp_size", command)), int(value_of("--ep_size", command, 1))
            tp = 1 if "--enable_attention_dp" in command else ranks
        assert (ranks, tp, ep) == (parallel.replica_size, parallel.tensor_parallel_size, parallel.expert_parallel_size)


@pytest.mark.parametrize(
    ("parallel", "precision", "cause"),
    [
        (layout(3), DENSE, "64 attention heads"),
        (layout(8), MIXTURE, "1536 over 8 ranks would cut the FP8 blocks"),
        (layout(ep=64), MIXTURE, "96 experts"),
        (layout(2, mlp_tensor_parallel_size=4), DENSE, "plain tensor parallelism"),
        (layout(2, sequence_parallel=True), DENSE, "tensorcast alone"),
        (layout(), DENSE._replace(kv_cache="int8"), "int8 KV cache"),
    ],
)
def test_what_only_our_engine_runs_is_refused_for_the_others(parallel, precision, cause):
    assert why_missing("tensorcast", parallel, SPEC, precision, SCENARIO) is None
    assert all(cause in why_missing(engine, parallel, SPEC, precision, SCENARIO) for engine in ENGINES)


@settings(max_examples=15, deadline=None)
@given(st.text(" '\"$`;&|<>*\\()#!aé\n", min_size=1, max_size=12), st.sampled_from([*ENGINES, "tensorcast"]))
def test_a_shell_reads_any_name_as_one_word(name, engine):
    path = f"/models/{name}"
    command = script(engine, server(layout(2), names=ModelNames(path)))
    words = subprocess.run(["sh", "-c", rf"printf '%s\0' {command}"], capture_output=True, check=True).stdout
    assert path in words.decode().split("\0")


@pytest.mark.parametrize("engine", ENGINES)
def test_weights_that_the_engine_cannot_make_are_never_launched_from_the_original_checkpoint(engine):
    def command(scheme, checkpoint=None):
        precision = Precision("bf16" if scheme == "none" else scheme, None, "fp8")
        return script(engine, server(layout(), quant=scheme, precision=precision, checkpoint_scheme=checkpoint))

    assert "NVFP4_CHECKPOINT" in command("nvfp4") and "org/model" not in command("nvfp4")
    assert "BF16_CHECKPOINT" in command("none", "fp8_block")
    assert "org/model" in command("fp8_block", "fp8_block") and "org/model" in command("none")
    assert ("FP8_CHECKPOINT" if engine == "trtllm" else "--quantization fp8") in command("fp8")
    assert "cache_dtype fp8" in command("none").replace("-", "_")


@pytest.mark.parametrize("engine", ENGINES)
def test_split_pools_get_their_roles_and_a_router_that_lists_every_worker(engine):
    prefill, decode = server(layout(2), role="prefill", replicas=3), server(layout(4), role="decode", replicas=2)
    launches = launches_of(engine, [prefill, decode])
    router = " ".join(launch.command for launch in launches if launch.where == "for the router")
    assert (router.count("PREFILL_HOST"), router.count("DECODE_HOST")) == (3, 2)
    roles = {"vllm": "kv_producer", "sglang": "--disaggregation-mode prefill", "trtllm": "disable_overlap_scheduler"}
    assert [launch.where for launch in launches if roles[engine] in launch.command] == [
        "for each of the 3 prefill workers"
    ]
    for role in "prefill", "decode":
        worker = [launch.command for launch in launches if role in launch.where][-1]
        assert f"{role.upper()}_HOST_1:{value_of('--port', worker)}" in router


def test_speculation_and_a_revision_reach_each_engine(tmp_path):
    scenario = SCENARIO._replace(speculative=tc.Speculative("draft", 3, "org/it's small"), acceptance=0.7)
    drafting = server(layout(), scenario=scenario, names=ModelNames("org/model@v2", "org/it's small"))
    vllm, sglang = script("vllm", drafting), script("sglang", drafting)
    config = {"method": "draft_model", "num_speculative_tokens": 3, "model": "org/it's small"}
    assert json.loads(value_of("--speculative-config", vllm)) == config
    assert (value_of("--speculative-num-steps", sglang), value_of("--speculative-num-draft-tokens", sglang)) == (
        "3",
        "4",
    )
    own = script("tensorcast", drafting)
    assert [value_of(flag, own) for flag in ("--speculative", "--draft-tokens", "--draft")] == [
        "draft",
        "3",
        "org/it's small",
    ]
    writing, serving = launches_of("trtllm", [drafting])
    subprocess.run(["sh", "-c", writing.command], cwd=tmp_path, check=True)
    written = json.loads((tmp_path / value_of("--extra_llm_api_options", serving.command)).read_text())
    assert written["speculative_config"]["speculative_model"] == "org/it's small"
    assert all(value_of("--revision", x) == "v2" and "@" not in x for x in (vllm, sglang, serving.command))


def test_a_replica_spans_machines_of_eight_gpus_or_the_trays_of_a_rack():
    wide = server(layout(ep=16), precision=MIXTURE, max_running=200)
    first, others = launches_of("vllm", [wide])
    assert value_of("--nnodes", first.command) == "2" and "--headless" in others.command
    assert "--headless" not in first.command
    assert script("sglang", wide).startswith("env SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=256 python")
    assert script("trtllm", wide).startswith("mpirun -np 16 --map-by ppr:8:node")
    in_rack = script("sglang", wide._replace(gpu=find_hardware("gb200")))
    assert value_of("--nnodes", in_rack) == "4" and "deepep" not in in_rack


def test_our_command_spans_nodes_under_torchrun():
    quant = tc.QuantConfig("fp8", exclude="*.mlp", kv_cache="int8")
    words = shlex.split(script("tensorcast", server(layout(16), replicas=4, quant=quant)))
    assert words[:3] == ["torchrun", "--nnodes=2", "--nproc-per-node=8"]
    assert " ".join(words).endswith("chunk 4096 --world-size 16 --tp 16 --quant fp8 --kv-dtype int8 --exclude *.mlp")


@pytest.mark.parametrize(
    ("parallel", "replicas"), [(layout(), 1), (layout(2), 3), (layout(2, 4), 1), (layout(8, pp=2), 2)]
)
def test_our_command_starts_a_server_with_the_plans_settings(parallel, replicas):
    planned = server(parallel, replicas=replicas, quant=tc.QuantConfig("fp8", kv_cache="fp8"), max_running=48)
    words = shlex.split(script("tensorcast", planned))
    args = build_parser().parse_args(words[words.index("tensorcast") + 1 :])
    engine = serve.read_settings(args).engine
    assert args.run is serve.run
    assert (engine.model, engine.quant, engine.max_batch) == ("org/model", planned.quant, 48)
    assert engine.prefill_chunk == planned.prefill_chunk
    world_size = parallel.replica_size * (replicas if planned.hosts == 1 else 1)
    assert engine.parallel == dataclasses.replace(parallel, world_size=world_size)


def test_a_config_file_is_launched_by_its_folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert name_for_command(tmp_path / "config.json") == str(tmp_path)
