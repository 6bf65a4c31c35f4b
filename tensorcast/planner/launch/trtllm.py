"""The layouts that TensorRT-LLM has, and its `trtllm-serve` commands. The flags are those of commands/serve.py.

Its `--tp_size` counts all ranks of a stage. Settings without a flag go into a YAML file, written here as JSON.
"""

import json
import shlex
from typing import Any

from tensorcast.config.parallel import PARTS, ParallelConfig
from tensorcast.planner.launch.server import (
    ROUTER_PORT,
    Launch,
    Server,
    above_one,
    flags,
    listening,
    share,
    worker_addresses,
)

DECODING_TYPES = {"ngram": "NGram", "draft": "DraftTarget", "mtp": "MTP", "dflash": "DFlash"}
ROUTER_FILE = "router.yaml"


def why_missing(layout: ParallelConfig, method: str | None) -> str | None:
    if any(getattr(layout, part) != layout.tensor_parallel_size for part in PARTS):
        return "it splits every dense layer over the same ranks as attention"
    if layout.tensor_parallel_size not in (1, layout.stage_size):
        return "its attention is either split over all ranks of a stage or data-parallel on each"
    return None


def _writing(file: str, settings: dict[str, Any]) -> str:
    return shlex.join(["printf", r"%s\n", json.dumps(settings)]) + f" > {file}"


def _file_settings(server: Server) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    speculative = server.scenario.speculative
    if speculative is not None:
        config = {"decoding_type": DECODING_TYPES[speculative.method], "max_draft_len": speculative.tokens}
        if server.names.draft:
            config["speculative_model"] = server.names.draft
        settings["speculative_config"] = config
    if server.role:
        settings["cache_transceiver_config"] = {"backend": "NIXL"}
    if server.role == "prefill":
        settings["disable_overlap_scheduler"] = True
    return settings


def _cache_share(server: Server) -> float:
    """Return the KV cache's share of the memory that everything else leaves free."""
    memory = server.memory
    others = memory.needed - memory.kv_cache
    return (server.memory_fraction * memory.capacity - others) / max(memory.capacity - others, 1)


def launches(server: Server) -> list[Launch]:
    layout = server.parallel
    model, revision = server.checkpoint(can_quantize=False)
    file_settings = _file_settings(server)
    file = f"{server.role or 'server'}.yaml"
    microbatch = -(-server.max_running // layout.pipeline_parallel_size)
    settings = flags(
        ("--revision", revision),
        ("--tp_size", layout.stage_size),
        ("--pp_size", above_one(layout.pipeline_parallel_size)),
        ("--ep_size", above_one(layout.expert_parallel_size)),
        ("--enable_attention_dp", layout.data_parallel_size > 1),
        ("--kv_cache_dtype", server.precision.kv_cache == "fp8" and "fp8"),
        ("--max_batch_size", microbatch),
        ("--max_num_tokens", max(server.prefill_chunk, server.decode_tokens)),
        ("--enable_chunked_prefill", True),
        ("--kv_cache_free_gpu_memory_fraction", share(min(_cache_share(server), 0.95))),
        ("--extra_llm_api_options", bool(file_settings) and file),
    )
    words = ["trtllm-serve", model, *settings, *listening(server)]
    where = server.where()
    if server.hosts > 1:
        ranks = layout.replica_size
        placement = ["-np", str(ranks), "--map-by", f"ppr:{ranks // server.hosts}:node", "--hostfile", "HOSTFILE"]
        words = ["mpirun", *placement, "trtllm-llmapi-launch", *words]
        where = server.where("the first node")
    if not file_settings:
        return [Launch(shlex.join(words), where)]
    readers = server.where("each node") if server.hosts > 1 else where
    return [Launch(_writing(file, file_settings), readers), Launch(shlex.join(words), where)]


def router(prefill: Server, decode: Server) -> list[Launch]:
    settings = {
        "hostname": "localhost",
        "port": ROUTER_PORT,
        "backend": "pytorch",
        "context_servers": {"num_instances": prefill.replicas, "urls": worker_addresses(prefill)},
        "generation_servers": {"num_instances": decode.replicas, "urls": worker_addresses(decode)},
    }
    commands = _writing(ROUTER_FILE, settings), f"trtllm-serve disaggregated -c {ROUTER_FILE}"
    return [Launch(command, "for the router") for command in commands]
