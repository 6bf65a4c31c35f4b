"""Describes a serving model's workers to the simulation: their caches, their limits, and the prices of their steps."""

import functools
import math
from typing import NamedTuple

from tensorcast.config.engine_defaults import (
    BLOCK_SIZE,
    GPU_MEMORY_UTILIZATION,
    MAX_LENGTH,
    MAX_REQUESTS,
    PrefillChunks,
)
from tensorcast.cost.model.kernels import OURS
from tensorcast.engine.cache_sizes import CacheDemand
from tensorcast.engine.kv_cache_spec import KVCacheSpec
from tensorcast.engine.scheduler import StepLimits
from tensorcast.planner.paged_steps import PagedSteps
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.simulation.loop import Host, Prices, Server, new_request, new_scheduler
from tensorcast.planner.simulation.step_prices import StepPrices
from tensorcast.planner.simulation.traffic import Traffic
from tensorcast.utils.errors import TensorcastError

OUR_HOST = Host(step_s=350e-6, sequence_s=3e-6, prompt_token_s=0.2e-6, check_s=2e-3)


class Workers(NamedTuple):
    """Equal tensor-parallel groups, each with a scheduler of its own."""

    model: ServingModel
    count: int = 1
    max_batch: int | None = None  # by default that of the model's scenario
    cache_tokens: int | None = None
    prefix_cache: bool = True

    @property
    def gpus(self) -> int:
        return self.count * self.model.options.parallel.ranks_per_dp_rank


def _pads_steps(model: ServingModel) -> bool:
    return isinstance(model.steps, PagedSteps) and model.steps.uses_cuda_graphs


@functools.lru_cache(maxsize=32)
def prices_of(model: ServingModel) -> Prices:
    steps = model.steps

    def seconds(
        decodes: int, context: int, prefill_tokens: int = 0, prefill_context: int = 0, prefills: int = 1
    ) -> float:
        if not isinstance(steps, PagedSteps):
            return model.step_seconds(decodes, max(context, 1), prefill_tokens, prefill_context)
        sizes = steps._sizes(steps.max_batch, decodes, prefill_tokens)._replace(context=context)
        if prefill_tokens:
            sizes = sizes._replace(prefills=prefills, prefill_context=prefill_context)
        return steps.cost(sizes).seconds

    return StepPrices(seconds, _pads_steps(model))


def _our_server(workers: Workers, steps: PagedSteps) -> Server:
    trace = steps.trace
    max_length = min(trace.limit or MAX_LENGTH, MAX_LENGTH)
    limits = StepLimits.of_engine(workers.max_batch or steps.max_batch, steps.chunks, max_length)
    specs = [KVCacheSpec(group.window, group.chunked, group.recurrent) for group in trace.cache_groups]
    values = steps._values(steps._sizes(1, 1)._replace(capacity=BLOCK_SIZE))
    block_bytes = [round(values[group.size]) for group in trace.cache_groups]
    memory = workers.model.memory(limits.max_num_reqs)
    budget = memory.kv_cache + memory.reserve.cache_padding + GPU_MEMORY_UTILIZATION * (memory.capacity - memory.needed)
    demand = CacheDemand.of_engine(specs, BLOCK_SIZE, limits, max_length, workers.cache_tokens, workers.prefix_cache)
    num_blocks = demand.fill(block_bytes, int(budget) - sum(block_bytes))
    return Server(specs, num_blocks, BLOCK_SIZE, limits, steps.uses_cuda_graphs, workers.prefix_cache, OUR_HOST)


def _other_server(workers: Workers) -> Server:
    """Give another engine one pool of blocks, in which a token takes what it does in a request of the mean length."""
    model = workers.model
    batch = max(model.max_batch, 1)
    memory = model.memory(batch)
    blocks_of_batch = batch * math.ceil((model.workload.input_len + model.workload.output_len) / BLOCK_SIZE)
    num_blocks = int(blocks_of_batch * (1 + (memory.capacity - memory.needed) / max(memory.kv_cache, 1)))
    if workers.cache_tokens is not None:
        num_blocks = min(num_blocks, math.ceil(workers.cache_tokens / BLOCK_SIZE))
    chunks = PrefillChunks(model.workload.prefill_chunk, model.workload.prefill_chunk)
    limits = StepLimits.of_engine(workers.max_batch or model.batch_limit or MAX_REQUESTS, chunks, MAX_LENGTH)
    return Server([KVCacheSpec()], [num_blocks], BLOCK_SIZE, limits, False, workers.prefix_cache, Host())


def server_of(workers: Workers) -> Server:
    """Return what each worker's scheduler has, or raise if the engine would not start."""
    model = workers.model
    if isinstance(model.steps, PagedSteps):
        server = _our_server(workers, model.steps)
    elif model.options.engine == OURS:
        raise TensorcastError(f"tensorcast's engine cannot serve this model. {model.steps.notes[-1]}")
    else:
        server = _other_server(workers)
    if min(server.num_blocks) <= 0:
        raise TensorcastError(f"no memory is left for the KV cache on the {model.gpu.name}; use more GPUs, or quantize")
    return server


def check_fits(server: Server, traffic: Traffic) -> None:
    """Raise if the longest request would not fit even in an empty cache."""
    if len(traffic.arrival_s):
        longest = int((traffic.input_len + traffic.output_len).argmax())
        request = new_request(0, int(traffic.input_len[longest]), int(traffic.output_len[longest]))
        request.label = "the longest request"
        new_scheduler(server).check_fits(request)
