"""Runs a closed list of requests to their end, for `generate` and `score`. The KV cache is sized for that list."""

import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from tensorcast.config.engine_defaults import MAX_PREFILL_CHUNK, padded_size
from tensorcast.config.parallel import ParallelConfig
from tensorcast.distributed.groups import gather_in_dp_rank
from tensorcast.engine import memory
from tensorcast.engine.cache_sizes import blocks_to_run_at_once, divide_memory, total_bytes
from tensorcast.engine.core import EngineCore
from tensorcast.engine.kept import kept_state
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.engine.paged_step import PagedStep
from tensorcast.engine.request import Output, Request
from tensorcast.engine.scheduler import StepLimits
from tensorcast.engine.settings import GenerationSettings
from tensorcast.engine.speculation.core import SpeculativeCore
from tensorcast.engine.speculation.runner import SpeculativeRunner
from tensorcast.engine.speculation.setup import Speculation
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.utils.errors import TensorcastError

MAX_SCORED_LOGITS = 2**27  # the most logits that a step computes for prompts' logprobs: 256 MB in bf16

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """The unfinished requests of one call, and the settings that they share."""

    requests: list[Request]
    settings: GenerationSettings
    prefill_chunk: int | None
    max_batch: int
    cache_tokens: int | None
    prefix_cache: bool
    on_token: Callable[[int, int, bool], object] | None = None
    speculation: Speculation | None = None

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return self.speculation.drafter.hidden_layers if self.speculation else ()

    @property
    def has_images(self) -> bool:
        return any(request.images for request in self.requests)

    @property
    def why_images_are_unpageable(self) -> str | None:
        reasons = (request.images.why_unpageable for request in self.requests if request.images)
        return next(filter(None, reasons), None)

    def deliver(self, output: Output) -> None:
        """Pass a request's new tokens to the caller's `on_token`, or raise its error."""
        if output.error is not None:
            raise TensorcastError(output.error)
        if self.on_token is not None:
            for count, token in enumerate(output.tokens, 1):
                self.on_token(output.request, token, output.finish is not None and count == len(output.tokens))


def _check_same_on_all_ranks(job: Job, parallel: ParallelConfig) -> None:
    described = [(request.token_ids, vars(request.params)) for request in job.requests]
    images = [image.digest for request in job.requests if request.images for image in request.images.images]
    settings = job.prefill_chunk, job.max_batch, job.cache_tokens, job.prefix_cache
    config = job.speculation and job.speculation.config
    drafts = config and (config.method, config.tokens, config.adaptive)
    checksums = gather_in_dp_rank([zlib.crc32(ascii((described, images, settings, drafts)).encode())], parallel)
    if any(checksum != checksums[0] for checksum in checksums):
        group = "pipeline" if parallel.pipeline_parallel_size > 1 else "TP group"
        raise TensorcastError(f"the {len(checksums)} ranks of a {group} must pass the same prompts and settings")


def _limits_of(prepared: Prepared, step: PagedStep, job: Job) -> StepLimits:
    max_num_reqs = max(min(job.max_batch, len(job.requests)), 1)
    num_scored = min(sum(request.num_tokens_to_score for request in job.requests), MAX_SCORED_LOGITS // step.vocab_size)
    chunks = step.prefill_chunks(prepared, job.prefill_chunk)
    all_tokens = sum(request.max_computed_tokens for request in job.requests)
    prefill_chunk = min(chunks.most, max(all_tokens, MAX_PREFILL_CHUNK))  # the static inputs are as large as a chunk
    prefill_chunk = max([prefill_chunk, *(request.min_chunk for request in job.requests)])
    # If all requests run at once, the call ends with the last prompt's decodes, so that prompt should start early.
    least_chunk = chunks.least if len(job.requests) > max_num_reqs else None
    limits = StepLimits(max_num_reqs, prefill_chunk, padded_size(max(max_num_reqs, num_scored)), least_chunk)
    return job.speculation.widen(limits) if job.speculation else limits


def _likely_shapes(job: Job, limits: StepLimits, runner_limits: StepLimits) -> list[StepShape]:
    """Return the shapes of the first step, and of a step in which all requests decode."""
    first_tokens = sum(request.num_prompt_tokens for request in job.requests[: limits.max_num_reqs])
    first_tokens = max(min(first_tokens, limits.prefill_chunk), 1)
    shapes = [StepShape.padded(first_tokens, first_tokens > 1, runner_limits)]
    if any(request.max_new_tokens > 1 for request in job.requests):
        shapes.append(StepShape.padded(limits.max_num_reqs, False, runner_limits))
    return shapes


def _take_runner(prepared: Prepared, step: PagedStep, job: Job, limits: StepLimits, max_length: int) -> ModelRunner:
    """Take over the last call's runner if it is large enough, because its CUDA graphs then serve again."""
    kept = kept_state(prepared)
    runner = kept.runner
    kept.runner = None  # so that an error frees it, and a call from `on_token` gets another
    drafter = job.speculation.drafter if job.speculation else None
    is_alike = runner is not None and runner.step is step and getattr(runner, "drafter", None) is drafter
    if runner and is_alike and runner.max_length >= max_length and runner.limits.covers(limits):
        return runner
    del runner
    new_runner = job.speculation.new_runner if job.speculation else ModelRunner
    return new_runner(prepared, step, limits, max_length, _likely_shapes(job, limits, limits))


def _allocate_cache(
    runner: ModelRunner, wanted: list[int], lengths: list[int], limits: StepLimits, reserved_bytes: int
) -> tuple[list[int], bool]:
    """Give a runner as many of the wanted blocks as fit. Return those, and whether they are few enough to be kept."""
    block_size = runner.layout.block_size
    runner.allocate([1] * len(wanted))
    largest_tokens = min(limits.prefill_chunk + limits.max_num_reqs - 1, sum(lengths))
    largest_tokens = max(largest_tokens, limits.max_verified_tokens)
    largest = StepShape.padded(max(largest_tokens, 2), True, runner.limits)
    budget, block_bytes = memory.cache_budget(runner, wanted, largest, reserved_bytes)
    needed = [spec.max_num_blocks(max(lengths), limits.prefill_chunk, block_size) for spec in runner.cache_specs]
    num_blocks = divide_memory(wanted, needed, block_bytes, budget)
    logger.debug("the KV cache has %s blocks of %d tokens", num_blocks, block_size)
    runner.allocate(num_blocks)
    return num_blocks, 2 * total_bytes(num_blocks, block_bytes) <= budget


def run_job(prepared: Prepared, step: PagedStep, job: Job, confirm: Callable[[], bool] = lambda: True) -> bool:
    """Generate every request's tokens. The caller holds the model's lock.

    `confirm` is called while the GPU works on the first step. If it returns False, so does this, and no request has
    got a result.
    """
    if prepared.options.parallel.ranks_per_dp_rank > 1:
        _check_same_on_all_ranks(job, prepared.options.parallel)
    limits = _limits_of(prepared, step, job)
    lookahead = job.speculation.drafter.lookahead if job.speculation else 0
    lengths = [request.max_computed_tokens + lookahead for request in job.requests]
    runner = _take_runner(prepared, step, job, limits, max(lengths, default=0) + 1)
    try:
        return _run_on(runner, job, limits, lengths, confirm)
    except BaseException:
        runner.free_cache()  # the traceback holds the runner, and a notebook keeps the last traceback
        raise


def _run_on(runner: ModelRunner, job: Job, limits: StepLimits, lengths: list[int], confirm: Callable[[], bool]) -> bool:
    runner.transfers.follow_stream()
    sampler = runner.new_sampler(job.settings, limits.max_num_reqs, max(lengths, default=0) + 1)
    num_blocks = blocks_to_run_at_once(runner.cache_specs, runner.layout.block_size, lengths, limits, job.cache_tokens)
    keeps_runner = True
    if not all(map(int.__le__, num_blocks, runner.num_blocks)):
        num_blocks, keeps_runner = _allocate_cache(runner, num_blocks, lengths, limits, sampler.reserved_bytes())

    new_core = SpeculativeCore if job.speculation else EngineCore
    core = new_core(runner, sampler, limits, num_blocks, job.prefix_cache)
    for request in job.requests:
        core.scheduler.check_fits(request)
        core.add(request)
    runner.bind()
    if runner.pads_steps:
        verifying = runner.likely_shapes(limits.max_num_reqs) if isinstance(runner, SpeculativeRunner) else []
        runner.compile_kernels(_likely_shapes(job, limits, runner.limits) + verifying)
    if job.requests:
        core.launch()
    is_confirmed = confirm()
    while is_confirmed and core.has_work():
        core.launch()
        for output in core.collect():
            job.deliver(output)
    runner.unbind()
    kept_state(runner.prepared).runner = runner if keeps_runner else None
    return is_confirmed
