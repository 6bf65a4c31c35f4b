"""Knows which layouts each engine has, and writes the commands that start a plan on it."""

from collections.abc import Sequence

from tensorcast.config.parallel import ParallelConfig
from tensorcast.cost.model.kernels import OURS
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.launch import own, sglang, trtllm, vllm
from tensorcast.planner.launch.server import Launch, Server
from tensorcast.planner.precision import Precision
from tensorcast.planner.steps import Scenario

OTHER_ENGINES = {"vllm": vllm, "sglang": sglang, "trtllm": trtllm}
ENGINE_TITLES = {OURS: "tensorcast", "vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}
FP8_BLOCK = 128


def _uneven_split(layout: ParallelConfig, spec: ModelSpec, precision: Precision) -> str | None:
    """Name what does not divide evenly among the ranks. Only our own engine takes uneven shares."""
    ranks = layout.tensor_parallel_size
    heads = spec.size("num_attention_heads", "n_head")
    if heads and heads % ranks:
        return f"{heads} attention heads do not divide among {ranks} ranks"
    kv_heads = spec.size("num_key_value_heads")
    if kv_heads and kv_heads % ranks and ranks % kv_heads:
        return f"{kv_heads} KV heads do not divide among {ranks} ranks"
    experts = spec.num_experts
    if experts and experts % layout.expert_parallel_size:
        return f"{experts} experts do not divide among {layout.expert_parallel_size} ranks"
    if precision.experts:
        format, ranks = precision.experts, layout.expert_tensor_parallel_size
        width = spec.size("moe_intermediate_size", "intermediate_size")
    else:
        format, width = precision.weights, spec.size("intermediate_size")
    if format == "fp8_block" and width and ranks > 1 and width % (ranks * FP8_BLOCK):
        return f"a width of {width} over {ranks} ranks would cut the FP8 blocks of {FP8_BLOCK}"
    return None


def _missing_elsewhere(layout: ParallelConfig, precision: Precision, method: str | None) -> str | None:
    """Name what none of the other engines has."""
    if layout.sequence_parallel or layout.fp8_dispatch or layout.embedding_parallel:
        return "sequence_parallel, fp8_dispatch and embedding_parallel are options of tensorcast alone"
    if precision.kv_cache == "int8":
        return "an int8 KV cache is launched only on tensorcast; use fp8"
    if method and layout.pipeline_parallel_size > 1:
        return "speculation is not planned in its pipelines"
    if precision.experts is None and layout.stage_size > layout.tensor_parallel_size:
        return "it runs a dense model with plain tensor parallelism in each stage"
    if precision.experts and layout.expert_parallel_size * layout.expert_tensor_parallel_size != layout.stage_size:
        return "its experts are split over all ranks of a stage"
    return None


def why_missing(
    engine: str, layout: ParallelConfig, spec: ModelSpec, precision: Precision, scenario: Scenario
) -> str | None:
    """Say why an engine cannot run a model in this layout, or return None if it can."""
    if engine == OURS:
        return None
    method = scenario.speculative.method if scenario.speculative else None
    cause = (
        _missing_elsewhere(layout, precision, method)
        or OTHER_ENGINES[engine].why_missing(layout, method)
        or _uneven_split(layout, spec, precision)
    )
    return cause and f"{ENGINE_TITLES[engine]} cannot run {own.describe_layout(layout)}, because {cause}"


def launches_of(engine: str, servers: Sequence[Server]) -> tuple[Launch, ...]:
    """Return the commands for one pool, or for a prefill pool, a decode pool and the router between them."""
    if engine == OURS:
        return (own.launch(*servers),)
    module = OTHER_ENGINES[engine]
    pools = [launch for server in servers for launch in module.launches(server)]
    return (*pools, *module.router(*servers)) if len(servers) > 1 else tuple(pools)


def as_script(launches: Sequence[Launch]) -> str:
    """Return a lone command as it is, and several on a line each, with a comment that says where it runs."""
    if len(launches) == 1:
        return launches[0].command
    return "\n".join(f"{command}  # {where}" if where else command for command, where in launches)
