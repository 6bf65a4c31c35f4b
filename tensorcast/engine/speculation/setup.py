"""Turns the `speculative` argument into the runner and the loop that `Engine` and `generate` use."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tensorcast.config.engine_defaults import padded_size
from tensorcast.config.speculative import Speculative, as_speculative, check_runnable
from tensorcast.engine.kept import kept_state
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.paged_step import PagedStep
from tensorcast.engine.scheduler import StepLimits
from tensorcast.engine.speculation.drafter import Drafter
from tensorcast.engine.speculation.methods import make_drafter
from tensorcast.engine.speculation.runner import SpeculativeRunner
from tensorcast.hf.compiled_forward import Prepared

MAX_VERIFIED_TOKENS = 512  # in one step; its logits have as many rows


class Speculation(NamedTuple):
    """A method of speculation, with its drafter for one model."""

    config: Speculative
    drafter: Drafter

    @classmethod
    def of(cls, given: object, prepared: Prepared, block_size: int) -> "Speculation | None":
        """Check a `speculative` argument. The drafter of the last call of `generate` serves again if it is the same."""
        config = as_speculative(given)
        if config is None:
            return None
        check_runnable(config, prepared.options.parallel)
        kept = kept_state(prepared).runner
        if isinstance(kept, SpeculativeRunner) and (kept.config, kept.layout.block_size) == (config, block_size):
            return cls(config, kept.drafter)
        with prepared.lock, torch.inference_mode(False), torch.no_grad():
            return cls(config, make_drafter(config, prepared, block_size))

    def widen(self, limits: StepLimits) -> StepLimits:
        """Return the limits of steps that may also verify drafts."""
        most = padded_size(limits.max_num_reqs * (self.config.tokens + 1))
        return limits._replace(max_verified_tokens=min(most, MAX_VERIFIED_TOKENS))

    def new_runner(
        self, prepared: Prepared, step: PagedStep, limits: StepLimits, max_length: int, first: Sequence[StepShape]
    ) -> SpeculativeRunner:
        """Take the arguments of `ModelRunner`, with limits from `widen`."""
        return SpeculativeRunner(prepared, step, limits, max_length, first, *self)
