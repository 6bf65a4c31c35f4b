"""The layouts that SGLang has, and its launch commands. The flags are those of sglang/srt/server_args.py.

Its `--tp-size` counts all ranks of a stage. With data-parallel attention it divides its limits among the ranks.
"""

import shlex

from tensorcast.config.parallel import ParallelConfig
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

ALGORITHMS = {"ngram": "NGRAM", "draft": "STANDALONE", "mtp": "EAGLE", "dflash": "DFLASH"}
INIT_PORT = 5000
DEEPEP_TOKENS = 128  # that a rank may dispatch in a decode step by default


def why_missing(layout: ParallelConfig, method: str | None) -> str | None:
    attention, stage = layout.tensor_parallel_size, layout.stage_size
    other_parts = {layout.mlp_tensor_parallel_size, layout.lmhead_tensor_parallel_size}
    if layout.o_proj_tensor_parallel_size != attention or not other_parts <= {attention, stage}:
        return "it splits a dense layer over the ranks of attention or over the whole stage"
    if stage > attention and method not in (None, "mtp"):
        return f"it does not speculate by {method} beside data-parallel attention"
    return None


def _speculation(server: Server) -> list[str]:
    speculative = server.scenario.speculative
    if speculative is None:
        return []
    drafts_in_turn = speculative.method in ("mtp", "draft")
    return flags(
        ("--speculative-algorithm", ALGORITHMS[speculative.method]),
        ("--speculative-draft-model-path", server.names.draft),
        ("--speculative-num-steps", drafts_in_turn and speculative.tokens),
        ("--speculative-eagle-topk", drafts_in_turn and 1),
        ("--speculative-num-draft-tokens", speculative.tokens + 1),  # it counts the last accepted token too
    )


def _static_share(server: Server) -> float:
    """Return the share of the memory for the weights and the KV cache alone."""
    memory = server.memory
    return server.memory_fraction - (memory.activations + memory.reserved) / memory.capacity


def _environment(server: Server) -> list[str]:
    """Make room in DeepEP's buffers for a decode step that is larger than they are by default."""
    tokens = -(-server.decode_tokens // server.parallel.tensor_parallel_size)
    if not server.suits_deepep or server.role == "prefill" or tokens <= DEEPEP_TOKENS:
        return []
    room = -(-tokens // DEEPEP_TOKENS) * DEEPEP_TOKENS
    return ["env", f"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK={room}"]


def _words(server: Server) -> list[str]:
    layout = server.parallel
    ranks = layout.data_parallel_size
    model, revision = server.checkpoint(can_quantize=True)
    settings = flags(
        ("--model-path", model),
        ("--revision", revision),
        ("--tp-size", layout.stage_size),
        ("--dp-size", above_one(ranks)),
        ("--enable-dp-attention", ranks > 1),
        ("--enable-dp-lm-head", layout.lmhead_tensor_parallel_size < layout.stage_size),
        ("--moe-dense-tp-size", ranks > 1 and layout.mlp_tensor_parallel_size == 1 and 1),
        ("--ep-size", above_one(layout.expert_parallel_size)),
        ("--moe-a2a-backend", server.suits_deepep and "deepep"),
        ("--pp-size", above_one(layout.pipeline_parallel_size)),
        ("--quantization", server.quantizes_on_load and "fp8"),
        ("--kv-cache-dtype", server.precision.kv_cache == "fp8" and "fp8_e4m3"),
        ("--max-running-requests", server.max_running * ranks),
        ("--chunked-prefill-size", server.prefill_chunk * ranks),
        ("--mem-fraction-static", share(_static_share(server))),
        ("--disaggregation-mode", server.role),
    )
    return [
        *_environment(server),
        "python",
        "-m",
        "sglang.launch_server",
        *settings,
        *_speculation(server),
        *listening(server),
    ]


def launches(server: Server) -> list[Launch]:
    words = _words(server)
    if server.hosts == 1:
        return [Launch(shlex.join(words), server.where())]
    words += ["--nnodes", str(server.hosts), "--dist-init-addr", f"{FIRST_NODE}:{INIT_PORT}", "--node-rank", NODE_RANK]
    return [Launch(shlex.join(words), server.where("each node"))]


def router(prefill: Server, decode: Server) -> list[Launch]:
    words = ["python", "-m", "sglang_router.launch_router", "--pd-disaggregation", *worker_urls([prefill, decode])]
    return [Launch(shlex.join([*words, "--port", str(ROUTER_PORT)]), "for the router")]
