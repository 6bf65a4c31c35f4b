"""Estimates another engine's steps for a model with recurrent layers."""

import math
import re

from tensorcast.config.engine_defaults import BLOCK_SIZE, MAX_PREFILLS
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.sizes import PagedSizes
from tensorcast.estimator.trace_store import CostTrace
from tensorcast.planner.paged_steps import state_slot_bytes
from tensorcast.planner.static_steps import SizedTrace, StaticSteps
from tensorcast.planner.steps import Step

RECURRENT_FIELD = re.compile(r"conv_kernel|d_conv|conv_L_cache|linear_attention")


def looks_recurrent(spec: ModelSpec) -> bool:
    """Guess from a config whether to trace the paged step first. A wrong guess costs only the time of a trace."""
    return RECURRENT_FIELD.search(str(spec.fields)) is not None


class HybridSteps(StaticSteps):
    """Takes the graph of our paged step, with the other engine's kernels and memory rules.

    Servers keep each rank's heads of a state in place. transformers' cache holds them all, so a static graph would copy
    and gather them at every step.
    """

    def _first_trace(self) -> CostTrace:
        return self._traces.paged()

    def has_state_slots(self) -> bool:
        """Tell whether the model is a hybrid at all."""
        return state_slot_bytes(self.trace) > 0

    def has_cache(self) -> bool:
        return True

    def sized(self, step: Step) -> SizedTrace:
        prefill_tokens = math.ceil(step.prefill_tokens)
        decodes = round(step.decodes) if prefill_tokens else max(round(step.decodes), 1)
        batch = decodes + math.ceil(step.prefills)
        context = max(round(step.context), 1)
        sizes = PagedSizes(
            tokens=decodes + prefill_tokens,
            logits=batch,
            batch=batch,
            capacity=context + 1,
            table_width=math.ceil((context + 1) / BLOCK_SIZE),
            query_starts=2 + MAX_PREFILLS if prefill_tokens else 2,
            context=context,
            prefills=step.prefills,
            prefill_tokens=prefill_tokens,
            prefill_context=round(step.prefill_context),
        )
        return SizedTrace(self.trace, self.trace.evaluator.values(sizes.named()))

    def _decode_step(self, batch: float, context: float) -> SizedTrace:
        return self.sized(Step(batch, context))

    def _mixed_step(self, step: Step) -> SizedTrace:
        return self.sized(step)

    def _decodes_apart(self, step: Step) -> list[SizedTrace]:
        return []  # a paged step has its decodes' attention
