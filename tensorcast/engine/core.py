"""The engine's loop: it schedules steps, launches them ahead of the GPU, and turns their results into outputs.

A constrained request's mask depends on its previous token. If that is still in flight, the next step's forward pass is
launched without its sampling, which follows as soon as the token has arrived. So the GPU has work meanwhile.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tensorcast.distributed.step_sync import others_have_work
from tensorcast.engine.kv_cache_manager import KVCacheManager
from tensorcast.engine.last_stage import from_last_stage
from tensorcast.engine.model_input import ModelInput
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.engine.request import Logprobs, Output, Request, RequestStats
from tensorcast.engine.sampling import NO_TOKEN, SampledRows, Sampler
from tensorcast.engine.scheduler import Counters, ScheduledRequest, ScheduledStep, Scheduler, StepLimits

if TYPE_CHECKING:
    from tensorcast.engine.constraints import Constraint

# While the host waits for a step's tokens, the GPU already has the next step. The number is fixed, so that all ranks
# make the same schedule.
STEPS_IN_FLIGHT = {"cuda": 2}  # any other device has one, and a pipeline at least one for each stage


class StepInFlight(NamedTuple):
    admitted: list[ScheduledRequest]
    sampled: list[ScheduledRequest]
    scored: list[ScheduledRequest]
    wait_for_tokens: Callable[[], Sequence[Any]]  # a result for each of `sampled`, as `_add_tokens` takes them
    wait_for_scores: Callable[[], list[Logprobs]]
    launched_at: float  # only if it admits a request


class _Unsampled(NamedTuple):
    """The logits of the newest step in flight, which last until the next launch."""

    parts: list[ScheduledRequest]
    logits: Tensor
    rows: SampledRows


def find_constrained(parts: list[ScheduledRequest]) -> list[tuple[int, ScheduledRequest, "Constraint"]] | None:
    """Return the parts that need a mask, with their indices. Return None while a previous token of one is in flight."""
    constrained = [
        (index, part, part.request.constraint)
        for index, part in enumerate(parts)
        if part.request.constraint is not None and part.epoch == part.request.epoch
    ]
    return None if any(part.stop > len(part.request.token_ids) for _, part, _ in constrained) else constrained


class EngineCore:
    """Runs checked requests on a model runner. With a sharded model, all ranks must make the same calls."""

    def __init__(
        self,
        runner: ModelRunner,
        sampler: Sampler,
        limits: StepLimits,
        num_blocks: list[int],
        prefix_cache: bool,
        expects_more_requests: bool = False,
    ) -> None:
        """`limits` and `num_blocks` may be below the runner's own."""
        self.runner = runner
        self.sampler = sampler
        self.limits = limits._replace(num_stages=runner.num_stages)
        self.num_blocks = num_blocks
        self.prefix_cache = prefix_cache
        self.expects_more_requests = expects_more_requests
        self.counters = Counters()
        self.requests: dict[int, Request] = {}  # the unfinished ones, oldest first
        self.outputs: list[Output] = []  # not yet handed out
        self._max_in_flight = max(STEPS_IN_FLIGHT.get(runner.device.type, 1), runner.num_stages)
        self._in_flight: deque[StepInFlight] = deque()
        self._unsampled: _Unsampled | None = None
        self._constrained: set[int] = set()  # the ids of the unfinished requests that have a constraint
        self._owes_step = False  # to other DP ranks, which share layers with this one
        self.restart()

    def restart(self) -> None:
        """Empty the KV cache and drop the steps in flight. Each request keeps its tokens, and is computed again.

        It restores the loop after an interrupt at any point: what has reached `outputs` stands, and the rest is undone.
        """
        self.scheduler = self._new_scheduler()
        self._in_flight.clear()
        self._unsampled = None
        ended = {output.request for output in self.outputs if output.finish is not None}
        self.requests = {request.id: request for request in self.requests.values() if request.id not in ended}
        self._constrained = {request.id for request in self.requests.values() if request.constraint is not None}
        for request in self.requests.values():
            request.rewind()
            self.scheduler.add(request)

    def _new_scheduler(self) -> Scheduler:
        layout = self.runner.layout
        kv_cache = KVCacheManager(
            layout.specs, self.num_blocks, layout.block_size, self.prefix_cache, self.expects_more_requests
        )
        return Scheduler(kv_cache, self.limits, self.counters, layout.long_rope)

    def add(self, request: Request) -> None:
        if request.finish is not None:  # it asks for nothing
            output = request.end(request.finish, request.error)
            request.was_added = True
            self.outputs.append(output)
            return
        request.was_added = True
        self.requests[request.id] = request
        if request.constraint is not None:
            self._constrained.add(request.id)
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        request = self.requests.get(request_id)
        if request is not None:
            self._deliver(request, request.end("abort"))

    def has_work(self) -> bool:
        """Tell whether a step is needed. Where DP ranks share layers, that holds until all of them have finished."""
        return bool(self.requests or self.outputs) or self._is_needed_by_other_ranks()

    def _is_needed_by_other_ranks(self) -> bool:
        parallel = self.runner.parallel
        self._owes_step = self._owes_step or (parallel.dp_ranks_share_layers and others_have_work(parallel.stage_size))
        return self._owes_step

    def launch(self) -> None:
        """Launch steps until enough are in flight, without waiting for any."""
        while len(self._in_flight) < self._max_in_flight and self.requests and self._unsampled is None:
            step = self.scheduler.schedule(self.scheduler.choose_budget(self.runner.pads_steps))
            if not step.parts:
                break
            self._owes_step = False
            self._in_flight.append(self._launch(step))
        if self._owes_step or (not (self.requests or self.outputs) and self._is_needed_by_other_ranks()):
            self._owes_step = False
            self.runner.run_idle_step()

    def _launch(self, step: ScheduledStep) -> StepInFlight:
        launched_at = time.monotonic() if step.admitted else 0.0
        if not self.runner.has_logits:
            model_input, *_ = self.runner.execute(step)
            return StepInFlight(
                step.admitted, model_input.sampled, model_input.scored, self.runner.mark_progress(), list, launched_at
            )
        for part in step.admitted:
            self._start_sampling(part)
        model_input, logits, sampled_rows = self.runner.execute(step)

        sampled = model_input.sampled
        rows = SampledRows(
            [part.req_index for part in sampled], [part.stop for part in sampled], sampled_rows[:, : len(sampled)]
        )
        wait_for_tokens: Callable[[], Sequence[Any]]
        if not sampled:
            wait_for_tokens = self.runner.mark_progress()
        elif self._constrained and any(part.request.constraint is not None for part in sampled):
            self._unsampled = _Unsampled(sampled, logits[: len(sampled)], rows)
            wait_for_tokens = self._sample_within_masks() or list
        else:
            wait_for_tokens = self.sampler.sample(logits[: len(sampled)], rows)
        wait_for_scores = self._score(model_input, logits) if model_input.scored else list
        return StepInFlight(step.admitted, sampled, model_input.scored, wait_for_tokens, wait_for_scores, launched_at)

    def _start_sampling(self, part: ScheduledRequest) -> None:
        request = part.request
        if request.max_new_tokens:
            prompt = request.token_ids[: request.num_prompt_tokens]
            self.sampler.start(part.req_index, request.params, prompt, request.output_token_ids, request.stream)

    def _score(self, model_input: ModelInput, logits: Tensor) -> Callable[[], list[Logprobs]]:
        """Start computing the logprobs of a step's prompts."""
        targets = []
        counts = []
        for part in model_input.scored:
            targets += part.request.token_ids[part.scored.start + 1 : part.scored.stop + 1]
            counts += [part.request.params.prompt_logprobs or 0] * len(part.scored)
        first_row = len(model_input.sampled)
        return self.sampler.score(logits[first_row : first_row + len(targets)], targets, counts)

    def _sample_within_masks(self) -> Callable[[], Sequence[Any]] | None:
        """Start the newest step's sampling, or return None if a constrained request's previous token is in flight."""
        assert self._unsampled is not None
        parts, logits, rows = self._unsampled
        constrained = find_constrained(parts)
        if constrained is None:
            return None
        self._unsampled = None
        masks = {row: constraint.mask(part.request) for row, part, constraint in constrained}
        with torch.inference_mode(False), torch.no_grad():
            return self.sampler.sample_within(masks, logits, rows)

    def collect(self) -> list[Output]:
        """Wait for the oldest step in flight, and return all outputs that have not been handed out."""
        if self._in_flight:
            step = self._in_flight.popleft()
            for part in step.admitted:
                self._count_prompt(part, step.launched_at)
            step_scores, tokens = step.wait_for_scores(), step.wait_for_tokens()
            if self.runner.num_stages > 1:
                step_scores, tokens = from_last_stage(step_scores, list(tokens), self.runner.parallel)
            scores = iter(step_scores)
            for part in step.scored:
                self._add_prompt_logprobs(part, scores)
            self._add_tokens(step.sampled, tokens)
        if not self.requests:
            self._in_flight.clear()  # they ran past a stop token
            self._unsampled = None
        elif self._unsampled is not None:
            wait_for_tokens = self._sample_within_masks()
            if wait_for_tokens is not None:
                self._in_flight[-1] = self._in_flight[-1]._replace(wait_for_tokens=wait_for_tokens)
        outputs = self.outputs
        self.outputs = []
        return outputs

    def _count_prompt(self, first_part: ScheduledRequest, launched_at: float) -> None:
        request = first_part.request
        if request.stats is None:  # it may be back after a preemption
            request.stats = RequestStats(request.num_prompt_tokens, first_part.start, request.queued_at, launched_at)
            self.counters.prompt_tokens += request.num_prompt_tokens
            self.counters.cached_tokens += first_part.start

    def _add_prompt_logprobs(self, part: ScheduledRequest, scores: Iterator[Logprobs]) -> None:
        request = part.request
        rows = [next(scores) for _ in part.scored]
        if part.epoch != request.epoch:
            return
        if any(math.isnan(logprob) for row in rows for logprob in row.values()):
            self._handle_bad_logits(request)
            return
        request.prompt_logprobs += rows
        if not request.max_new_tokens and len(request.prompt_logprobs) == request.num_tokens_to_score:
            self._deliver(request, request.end("length"))

    def _add_tokens(self, parts: list[ScheduledRequest], results: Sequence[Any]) -> None:
        for part, (token, logprobs) in zip(parts, results, strict=True):
            request = part.request
            if part.epoch != request.epoch:
                continue
            if token == NO_TOKEN:
                self._handle_bad_logits(request)
                continue
            request.num_pending_tokens -= 1
            self._deliver(request, request.append_output(token, logprobs))

    def _deliver(self, request: Request, output: Output) -> None:
        num_tokens = len(output.tokens)
        self.counters.generated_tokens += num_tokens  # Python handles no signal between here and the append
        request.num_delivered_tokens += num_tokens
        self.outputs.append(output)
        if output.finish is not None:
            self._forget(request)
            self.scheduler.remove(request)
            self.scheduler.output_lengths.append(request.num_delivered_tokens)
        elif request.restarts_at is not None:
            self.scheduler.restart_if_long(request)

    def _forget(self, request: Request) -> None:
        del self.requests[request.id]
        if request.constraint is not None:
            self._constrained.discard(request.id)
            request.constraint.release()

    def _handle_bad_logits(self, request: Request) -> None:
        """End a request whose logits are not finite, unless another request's blocks may be the cause.

        A NaN also spreads to earlier tokens of the same chunk, whose weight for it is 0. So none of this text may stay
        in the prefix cache, and a request that has reused blocks is first computed again without them.
        """
        self.scheduler.remove(request)
        self.scheduler.kv_cache.forget(request)
        if request.num_reused_blocks:
            request.reuses_prefixes = False
            self.scheduler.add(request, first=True)
        else:
            self.outputs.append(request.end_for_bad_logits())
            self._forget(request)
