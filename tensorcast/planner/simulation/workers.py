"""Describes a serving model's workers to the simulation: their caches, their limits, and the prices of their steps."""

import functools
import math
from dataclasses import dataclass, replace

from tensorcast.config.engine_defaults import BLOCK_SIZE, MAX_LENGTH, MAX_REQUESTS, PrefillChunks
from tensorcast.cost.model.kernels import OURS
from tensorcast.engine.kv_cache_spec import KVCacheSpec
from tensorcast.engine.scheduler import StepLimits
from tensorcast.planner.paged_steps import PagedSteps
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.simulation.loop import Host, Prices, Server, new_request, new_scheduler
from tensorcast.planner.simulation.step_prices import PricesWithHost, SpeculativePrices, StepPrices
from tensorcast.planner.simulation.traffic import Traffic
from tensorcast.planner.steps import Step
from tensorcast.utils.errors import TensorcastError

OUR_HOST = Host(step_s=350e-6, sequence_s=3e-6, request_s=200e-6, prompt_token_s=0.2e-6, check_s=0.3e-3)
CHECK_LAYER_S = 100e-6  # what each layer of the model adds to `check_s`
OUR_IMBALANCE = 0.25  # fitted to the steps of `benchmarks.simulation measure` on an H100
MAX_PREFILL_STEPS = 20_000_000  # these cannot be skipped, and take some minutes
MAX_PIPELINE_TOKENS = 100_000_000  # nor can these


@dataclass(frozen=True)
class Workers:
    """Equal tensor-parallel groups, each with a scheduler of its own."""

    model: ServingModel
    count: int = 1
    max_batch: int | None = None  # this and the next are by default those of the model's scenario
    cache_tokens: int | None = None
    prefix_cache: bool = True

    @property
    def gpus(self) -> int:
        return self.count * self.model.options.parallel.ranks_per_dp_rank


@functools.lru_cache(maxsize=32)
def prices_of(model: ServingModel) -> list[Prices]:
    """Return the prices of a model's steps on each pipeline stage. A search reuses them for many rates."""
    pads_steps = isinstance(model.steps, PagedSteps) and model.steps.uses_cuda_graphs
    stage_times = functools.cache(model.stage_times)

    def of_stage(stage: int) -> Prices:
        prices: Prices
        if model.options.engine == OURS:
            prices = StepPrices(lambda *sizes: stage_times(Step(*sizes))[stage].seconds, pads_steps)
        else:
            prices = PricesWithHost(lambda *sizes: stage_times(Step(*sizes))[stage])
        return SpeculativePrices(prices, model.scenario.tokens_per_step) if model.speculation else prices

    return [of_stage(stage) for stage in range(model.microbatches)]


def _our_server(workers: Workers, steps: PagedSteps) -> Server:
    model = workers.model
    limits = steps.limits(workers.max_batch)
    batch = max(model.num_admitted(limits.max_num_reqs), 1)
    drafter_bytes = model.memory(batch).needed - steps.memory(batch, True).needed
    num_blocks = steps.num_blocks(limits.max_num_reqs, workers.cache_tokens, workers.prefix_cache, drafter_bytes)
    host = OUR_HOST._replace(check_s=OUR_HOST.check_s + CHECK_LAYER_S * len(steps.trace.layer_table.sent))
    pads_steps = steps.uses_cuda_graphs
    return Server(steps.specs, num_blocks, BLOCK_SIZE, limits, pads_steps, workers.prefix_cache, host, OUR_IMBALANCE)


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
    workers = replace(workers, cache_tokens=workers.cache_tokens or model.scenario.cache_tokens)
    if isinstance(model.steps, PagedSteps):
        server = _our_server(workers, model.steps)
    elif model.options.engine == OURS:
        raise TensorcastError(f"tensorcast's engine cannot serve this model. {model.steps.notes[-1]}")
    else:
        server = _other_server(workers)
    if min(server.num_blocks) <= 0:
        raise TensorcastError(f"no memory is left for the KV cache on the {model.gpu.name}; use more GPUs, or quantize")
    return server._replace(limits=server.limits._replace(num_stages=model.microbatches))


def check_fits(server: Server, traffic: Traffic) -> None:
    """Raise if the longest request would not fit even in an empty cache, or if the prompts take too many steps."""
    num_steps = (traffic.input_len - traffic.cached_len).sum() // server.limits.prefill_chunk
    if num_steps > MAX_PREFILL_STEPS:
        raise TensorcastError(
            f"the prompts take {num_steps:,} steps, and a simulation at most {MAX_PREFILL_STEPS:,}; simulate fewer "
            "requests, or give a larger prefill_chunk"
        )
    if server.limits.num_stages > 1 and traffic.output_len.sum() > MAX_PIPELINE_TOKENS:
        raise TensorcastError(f"a pipeline is simulated for at most {MAX_PIPELINE_TOKENS:,} output tokens in all")
    if len(traffic.arrival_s):
        longest = int((traffic.input_len + traffic.output_len).argmax())
        request = new_request(0, int(traffic.input_len[longest]), int(traffic.output_len[longest]))
        request.label = "the longest request"
        new_scheduler(server).check_fits(request)
