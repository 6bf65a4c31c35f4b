"""Writes the command that serves a plan on tensorcast's own engine."""

import shlex
from typing import Any

from tensorcast.config.options import QuantConfig
from tensorcast.config.parallel import FLAGS, ParallelConfig
from tensorcast.config.speculative import why_no_speculation
from tensorcast.planner.launch.server import FIRST_NODE, Launch, Server, gpus_per_host
from tensorcast.planner.precision import Quant

FIELDS_WITHOUT_FLAG = "modules", "granularity", "symmetric", "static"  # of QuantConfig


def _quant_flags(quant: Quant) -> list[str] | None:
    """Return the flags for a precision, or None if the command line cannot express it."""
    if not isinstance(quant, QuantConfig):
        return ["--quant", quant] if quant else []
    if any(getattr(quant, name) != getattr(QuantConfig, name) for name in FIELDS_WITHOUT_FLAG):
        return None
    settings = [
        ("--quant", quant.scheme),
        ("--group-size", quant.group_size),
        ("--head", quant.head),
        ("--kv-dtype", quant.kv_cache),
        *(("--exclude", glob) for glob in quant.exclude),
    ]
    flags = []
    for flag, value in settings:
        if value:
            flags += [flag, str(value)]
    return flags


def layout_flags(parallel: ParallelConfig) -> list[str]:
    """Return the flags for a layout. The world size is left out, as is each size that follows from earlier ones."""
    given: dict[str, Any] = {}
    flags = []
    for flag, name in FLAGS.items():
        if name != "world_size" and getattr(parallel, name) != getattr(ParallelConfig(**given), name):
            given[name] = getattr(parallel, name)
            flags += [flag, str(given[name])]
    if parallel.embedding_parallel:
        flags += ["--embedding-parallel", parallel.embedding_parallel]
    if parallel.sequence_parallel:
        flags.append("--sequence-parallel")
    if parallel.fp8_dispatch:
        flags.append("--fp8-dispatch")
    return flags


def describe_layout(parallel: ParallelConfig) -> str:
    """Name a layout in the words of its flags, as in "tp 8 ep 8"."""
    return " ".join(layout_flags(parallel)).replace("--", "") or "tp 1"


def _launcher(server: Server) -> list[str]:
    """Return the start of the command: tensorcast itself on one node, and torchrun on several."""
    if server.hosts == 1:
        return ["tensorcast"]
    sizes = [f"--nnodes={server.hosts}", f"--nproc-per-node={server.parallel.replica_size // server.hosts}"]
    return ["torchrun", *sizes, "--rdzv-backend=c10d", f"--rdzv-endpoint={FIRST_NODE}", "-m", "tensorcast"]


def _speculation_flags(server: Server) -> list[str]:
    speculative = server.scenario.speculative
    if speculative is None or why_no_speculation(server.parallel):
        return []
    flags = ["--speculative", speculative.method, "--draft-tokens", str(speculative.tokens)]
    return [*flags, "--draft", server.names.draft] if server.names.draft else flags


def launch(server: Server) -> Launch:
    """Return the command for a plan. Beyond one node it starts one replica, because replicas do not communicate."""
    quant_flags = _quant_flags(server.quant)
    if quant_flags is None:
        return Launch("# pass this plan's quant and parallel to tensorcast.load")
    ranks = server.parallel.replica_size
    where = server.where("each node" if server.hosts > 1 else "")
    if ranks * server.replicas <= gpus_per_host(server.gpu):
        ranks, where = ranks * server.replicas, ""
    words = [*_launcher(server), "serve", server.names.model]
    words += ["--batch", str(server.max_running)]
    if server.cache_tokens:
        words += ["--cache-tokens", str(server.cache_tokens)]
    words += ["--prefill-chunk", str(server.prefill_chunk)]
    if ranks > 1:
        words += ["--world-size", str(ranks)]
    return Launch(
        shlex.join([*words, *layout_flags(server.parallel), *quant_flags, *_speculation_flags(server)]), where
    )
