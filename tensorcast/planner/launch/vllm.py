"""The layouts that vLLM has, and its `vllm serve` commands. The flags are those of vllm/engine/arg_utils.py."""

import shlex
from typing import Any

from tensorcast.config.parallel import PARTS, ParallelConfig
from tensorcast.planner.launch.server import (
    FIRST_NODE,
    NODE_RANK,
    ROUTER_PORT,
    Launch,
    Server,
    above_one,
    flags,
    listening,
    share,
    worker_urls,
)

METHODS = {"ngram": "ngram", "draft": "draft_model", "mtp": "mtp", "dflash": "dflash"}
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
DEEPEP_MODES = {"prefill": "deepep_high_throughput", "decode": "deepep_low_latency"}
NGRAM_LENGTH = 4
LEAST_STEP_TOKENS = 256


def why_missing(layout: ParallelConfig, method: str | None) -> str | None:
    if any(getattr(layout, part) != layout.tensor_parallel_size for part in PARTS):
        return "it splits every dense layer over the same ranks as attention"
    if layout.expert_parallel_size not in (1, layout.stage_size):
        return "its expert parallelism spans all ranks of a stage, with whole experts on each"
    return None


def _speculative_config(server: Server) -> dict[str, Any] | None:
    speculative = server.scenario.speculative
    if speculative is None:
        return None
    config: dict[str, Any] = {"method": METHODS[speculative.method], "num_speculative_tokens": speculative.tokens}
    if speculative.method == "ngram":
        config["prompt_lookup_max"] = NGRAM_LENGTH
    if server.names.draft:
        config["model"] = server.names.draft
    return config


def _step_tokens(server: Server) -> int:
    """Return the most tokens in a step. DeepEP's low-latency mode gets few, because its buffers grow with them."""
    is_low_latency = server.role == "decode" and server.suits_deepep
    return max(LEAST_STEP_TOKENS if is_low_latency else server.prefill_chunk, server.decode_tokens)


def _words(server: Server) -> list[str]:
    layout = server.parallel
    model, revision = server.checkpoint(can_quantize=True)
    transfer = server.role and {"kv_connector": "NixlConnector", "kv_role": KV_ROLES[server.role]}
    settings = flags(
        ("--revision", revision),
        ("--tensor-parallel-size", layout.tensor_parallel_size),
        ("--data-parallel-size", above_one(layout.data_parallel_size)),
        ("--pipeline-parallel-size", above_one(layout.pipeline_parallel_size)),
        ("--enable-expert-parallel", layout.expert_parallel_size > 1),
        ("--all2all-backend", server.suits_deepep and server.role and DEEPEP_MODES[server.role]),
        ("--quantization", server.quantizes_on_load and "fp8"),
        ("--kv-cache-dtype", server.precision.kv_cache == "fp8" and "fp8"),
        ("--max-num-seqs", server.max_running),
        ("--max-num-batched-tokens", _step_tokens(server)),
        ("--max-model-len", server.max_length),
        ("--gpu-memory-utilization", share(server.memory_fraction)),
        ("--enable-prefix-caching", server.scenario.cached_len > 0),
        ("--speculative-config", _speculative_config(server)),
        ("--kv-transfer-config", transfer),
    )
    side_channel = ["env", "VLLM_NIXL_SIDE_CHANNEL_HOST=THIS_HOST"] if server.role else []
    return [*side_channel, "vllm", "serve", model, *settings]


def launches(server: Server) -> list[Launch]:
    words = _words(server)
    if server.hosts == 1:
        return [Launch(shlex.join([*words, *listening(server)]), server.where())]
    words += ["--nnodes", str(server.hosts), "--master-addr", FIRST_NODE]
    return [
        Launch(shlex.join([*words, "--node-rank", "0", *listening(server)]), server.where("the first node")),
        Launch(shlex.join([*words, "--node-rank", NODE_RANK, "--headless"]), server.where("each other node")),
    ]


def router(prefill: Server, decode: Server) -> list[Launch]:
    words = ["vllm-router", "--vllm-pd-disaggregation", *worker_urls([prefill, decode]), "--port", str(ROUTER_PORT)]
    return [Launch(shlex.join(words), "for the router")]
