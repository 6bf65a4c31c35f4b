"""The engine's loop with drafts. A step drafts, runs the model, samples and accepts, all without waiting for the GPU.

Only a constrained request makes the host wait, for the drafts that its masks follow. The GPU runs the model meanwhile.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorcast.engine.core import EngineCore, StepInFlight, find_constrained
from tensorcast.engine.request import Request
from tensorcast.engine.sampling import NO_TOKEN, SampledRows
from tensorcast.engine.sampling.masks import TokenMasks
from tensorcast.engine.scheduler import ScheduledRequest, ScheduledStep
from tensorcast.engine.speculation.drafter import DraftBatch
from tensorcast.engine.speculation.runner import LaunchedStep, SpeculativeRunner
from tensorcast.engine.speculation.sampler import Verified, VerifyingSampler
from tensorcast.engine.speculation.scheduler import DraftingKVCacheManager, DraftingScheduler, DraftPlan
from tensorcast.engine.transfer import Download


class _Drafts(NamedTuple):
    """The drafts of a step. The tensors have an entry for each of its requests."""

    plan: DraftPlan
    num_drafts: Tensor
    state_slots: Tensor
    wait_for_tokens: Download | None  # only if a request has a constraint


class _Unverified(NamedTuple):
    """The newest step in flight, whose sampling may have to wait for token masks."""

    step: ScheduledStep
    launched: LaunchedStep
    drafts: _Drafts | None


class SpeculativeCore(EngineCore):
    """A request may get several tokens in a step. They come in one output."""

    runner: SpeculativeRunner
    sampler: VerifyingSampler
    scheduler: DraftingScheduler
    _unsampled: _Unverified | None  # type: ignore[assignment]

    def _new_scheduler(self) -> DraftingScheduler:
        runner, layout = self.runner, self.runner.layout
        kv_cache = DraftingKVCacheManager(
            runner.cache_specs, self.num_blocks, layout.block_size, self.prefix_cache, self.expects_more_requests
        )
        assert self._max_in_flight <= 2, "the scheduler keeps a slot for only one step after the drafts in flight"
        rules = runner.rules._replace(runs_ahead=self._max_in_flight > 1)
        return DraftingScheduler(kv_cache, self.limits, self.counters, layout.long_rope, rules, runner.policy)

    def _launch(self, step: ScheduledStep) -> StepInFlight:
        launched_at = time.monotonic() if step.admitted else 0.0
        plan = self.scheduler.plan
        self.runner.write_table_entries(step.table_entries)
        for part in step.admitted:
            self._start_sampling(part)
            self.runner.start(part)
        drafts = None if plan is None else self._propose(step.parts, plan)
        launched = self.runner.launch(step, plan)

        model_input = launched.model_input
        wait_for_scores = self._score(model_input, launched.logits) if model_input.scored else list
        self._unsampled = _Unverified(step, launched, drafts)
        wait_for_tokens = self._sample_within_masks() or list
        return StepInFlight(
            step.admitted, model_input.sampled, model_input.scored, wait_for_tokens, wait_for_scores, launched_at
        )

    def _propose(self, parts: list[ScheduledRequest], plan: DraftPlan) -> _Drafts:
        req_indices = [part.req_index for part in parts]
        columns = req_indices, plan.slot_stops, plan.num_drafts, [part.state_slots[1] for part in parts]
        on_device = self.runner.transfers.upload(np.array(columns, np.int64))
        rows = SampledRows(req_indices, [part.stop for part in parts], on_device)
        choose = functools.partial(self.sampler.choose_drafts, rows, self.runner.step.logits_dtype)
        self.runner.drafter.propose(DraftBatch(parts, plan.run_length - 1, on_device[0], on_device[1], choose))
        wait_for_tokens = self.runner.transfers.download(self.runner.texts.drafts) if self._constrained else None
        return _Drafts(plan, on_device[2], on_device[3], wait_for_tokens)

    def _sample_within_masks(self) -> Callable[[], Sequence[Any]] | None:
        assert self._unsampled is not None
        step, launched, drafts = self._unsampled
        parts = launched.model_input.sampled
        masks = self._find_masks(parts, drafts) if self._constrained else {}
        if masks is None:
            return None
        self._unsampled = None
        with torch.inference_mode(False), torch.no_grad():
            wait_for_tokens = self._verify(launched, drafts, masks) if parts else self.runner.mark_progress()
            self.runner.show_to_drafter(step, launched)
        return wait_for_tokens

    def _find_masks(self, parts: list[ScheduledRequest], drafts: _Drafts | None) -> TokenMasks | None:
        """Return the masks of a step's rows, or None if a constrained request's previous tokens are in flight."""
        constrained = find_constrained(parts)
        if constrained is None:
            return None
        if not constrained or drafts is None:
            return {index: constraint.mask(part.request) for index, part, constraint in constrained}
        assert drafts.wait_for_tokens is not None
        drafted = drafts.wait_for_tokens()
        masks: dict[int, np.ndarray] = {}
        for index, part, constraint in constrained:
            own_drafts = drafted[part.req_index, : drafts.plan.num_drafts[index]].tolist()
            masks.update(enumerate(constraint.masks_along(part.request, own_drafts), index * drafts.plan.run_length))
        return masks

    def _verify(
        self, launched: LaunchedStep, drafts: _Drafts | None, masks: TokenMasks
    ) -> Callable[[], list[Verified]]:
        """Launch a step's sampling, its acceptance and the rollback of its recurrent states."""
        parts = launched.model_input.sampled
        run_length = launched.model_input.shape.run_length
        num_rows = len(parts) * run_length
        logits, on_device = launched.logits[:num_rows], launched.sampled_rows[:, :num_rows]
        req_indices, lengths = [part.req_index for part in parts], [part.stop for part in parts]
        rows = SampledRows(_repeated(req_indices, run_length), _repeated(lengths, run_length), on_device)
        sampled = self.sampler.choose(logits, rows, masks)
        if drafts is None:
            results = self.sampler.accept(sampled, on_device[0], sampled, 1)
            return self.sampler.download(results, logits, sampled, req_indices, [0] * len(parts), masks)
        results = self.sampler.accept(sampled, on_device[0], drafts.num_drafts, run_length)
        wait = self.sampler.download(results, logits, sampled, req_indices, drafts.plan.num_drafts, masks)
        self.runner.keep_states(results, drafts.state_slots)
        return wait

    def _add_tokens(self, parts: list[ScheduledRequest], results: Sequence[Verified]) -> None:
        outcomes = []
        for part, result in zip(parts, results, strict=True):
            if part.epoch == part.request.epoch:
                self._add_verified(part.request, result)
                if result.num_drafts:
                    outcomes.append((result.num_drafts, result.num_drafted, len(result.tokens) - 1))
        if outcomes:
            self.scheduler.policy.record(*np.array(outcomes).T)
        if self._unsampled is not None and not self.requests:  # the prefix cache counts on the states that it leaves
            self._sample_within_masks()

    def _add_verified(self, request: Request, result: Verified) -> None:
        tokens, logprobs, num_drafts, num_drafted = result
        if tokens[-1] == NO_TOKEN:
            handle = self._handle_bad_drafts if num_drafts else self._handle_bad_logits
            handle(request)
            return
        output = request.append_output(tokens[0], logprobs[0] if logprobs else None)
        request.num_pending_tokens -= 1
        if num_drafts:
            for index in range(1, len(tokens)):
                if output.finish is None:
                    output.extend(request.append_output(tokens[index], logprobs[index] if logprobs else None))
            self.scheduler.settle(request, num_drafts, len(tokens) - 1)
            self.counters.drafted += num_drafted
            self.counters.accepted += min(len(output.tokens), len(tokens) - 1)
        self._deliver(request, output)

    def _handle_bad_drafts(self, request: Request) -> None:
        """Compute a request again without drafts. A wrong draft's NaN spreads to the earlier tokens of its run."""
        self.scheduler.remove(request)
        self.scheduler.kv_cache.forget(request)
        request.takes_drafts = False
        self.scheduler.add(request, first=True)


def _repeated(values: list[int], count: int) -> list[int]:
    return values if count == 1 else [value for value in values for _ in range(count)]
