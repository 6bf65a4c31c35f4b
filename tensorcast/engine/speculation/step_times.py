"""`StepTimes`: what the cost model expects a step to take at each draft length, as a table that is made at start-up."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np

from tensorcast.config.engine_defaults import padded_size
from tensorcast.config.hardware import Hardware
from tensorcast.cost.model.kernels import OURS
from tensorcast.cost.model.timing import timer_for
from tensorcast.distributed.groups import gather_in_dp_rank
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.speculation.drafter import DraftContext, Drafter
from tensorcast.engine.speculation.model_drafter import ModelDrafter, Pass
from tensorcast.engine.speculation.prices import GraphPrices

CONTEXTS = 128, 2048, 32768  # times are linear between these, and beyond them
NANOSECOND = 1e-9
# The small kernels outside the compiled graphs.
SAMPLING_KERNELS = 2  # after the one that reads the logits
VERIFYING_KERNELS = 6  # that lay the drafts out and accept them
KERNELS_PER_PASS = 12  # that write a drafter's inputs and choose its tokens
# A CPU has no profile. There, drafts of any length are taken to add this share to a step.
CPU_DRAFTING_SHARE = 0.1


class StepTimes:
    """`table` is [batches, CONTEXTS, 2 + draft lengths] in seconds: a catch-up, a plain step, and each length's."""

    def __init__(self, batches: Sequence[int], lengths: Sequence[int], table: np.ndarray) -> None:
        self._batches = list(batches)
        self._lengths = [0, *lengths]
        self._table = table
        self._row = functools.cache(self._interpolate)

    def _interpolate(self, batch_index: int, context: int) -> tuple[float, dict[int, float]]:
        upper = min(max(bisect.bisect_left(CONTEXTS, context), 1), len(CONTEXTS) - 1)
        share = max((context - CONTEXTS[upper - 1]) / (CONTEXTS[upper] - CONTEXTS[upper - 1]), 0.0)
        shorter, longer = self._table[batch_index, upper - 1 : upper + 1]
        catch_up, *steps = (shorter + share * (longer - shorter)).tolist()
        return catch_up, dict(zip(self._lengths, steps, strict=True))

    def at(self, batch: int, context: int) -> tuple[float, dict[int, float]]:
        """Return the seconds of one catch-up of the drafter, and those of a step by its draft length."""
        batch_index = min(bisect.bisect_left(self._batches, batch), len(self._batches) - 1)
        return self._row(batch_index, padded_size(max(context, 1)))


def nominal_step_times(lengths: Sequence[int]) -> StepTimes:
    """Return the times for a device without a profile, in plain steps."""
    row = [0.0, 1.0] + [1 + CPU_DRAFTING_SHARE] * len(lengths)
    return StepTimes([1], lengths, np.tile(row, (1, len(CONTEXTS), 1)))


def estimate_step_times(drafter: Drafter, context: DraftContext, gpu: Hardware) -> StepTimes:
    """Price the engine's own graphs, and the drafter's. All ranks of a group get their first rank's times."""
    runner = context.runner
    step = runner.step
    timer = timer_for(gpu, OURS)
    small_kernel_s = timer.kernel("stream", "bf16", 1).seconds
    target = GraphPrices(step, runner.prepared.options, gpu)

    @functools.cache
    def target_s(tokens: int, run_length: int, length: int) -> float:
        logits_s = timer.kernel("stream", "bf16", tokens * step.vocab_size * step.logits_dtype.itemsize).seconds
        num_kernels = SAMPLING_KERNELS + (VERIFYING_KERNELS if run_length > 1 else 0)
        graph_s = target.seconds(StepShape(tokens, False, tokens, run_length), length)
        return graph_s + logits_s + num_kernels * small_kernel_s

    @functools.cache
    def pass_s(one: Pass, length: int) -> float:
        return one.graph.prices_on(gpu).seconds(one.shape, length) + KERNELS_PER_PASS * small_kernel_s

    def row(batch: int, length: int) -> list[float]:
        model = drafter if isinstance(drafter, ModelDrafter) else None
        catch_up_s = sum(pass_s(one, length) for one in model.catch_up_passes(batch)) if model else 0.0
        seconds = [catch_up_s, target_s(batch, 1, length)]
        for num_drafts in context.draft_lengths:
            drafting_s = sum(pass_s(one, length) for one in model.passes(batch, num_drafts)) if model else 0.0
            seconds.append(drafting_s + target_s(padded_size(batch * (num_drafts + 1)), num_drafts + 1, length))
        return seconds

    most = min(runner.limits.max_num_reqs, runner.limits.max_verified_tokens // 2)
    batches = sorted({padded_size(count) for count in range(1, most + 1)})
    table = np.array([[row(batch, length) for length in CONTEXTS] for batch in batches])
    first_ranks = gather_in_dp_rank((table / NANOSECOND).astype(np.int64).ravel().tolist(), runner.parallel)[0]
    return StepTimes(batches, context.draft_lengths, np.reshape(first_ranks, table.shape) * NANOSECOND)
