"""Makes the drafter and the policy for each method of speculation."""

from collections.abc import Sequence

import numpy as np

from tensorcast.config.speculative import Speculative
from tensorcast.engine.scheduler import ScheduledRequest
from tensorcast.engine.speculation.drafter import DraftContext, Drafter, DraftLengthPolicy
from tensorcast.engine.speculation.ngram import NgramDrafter
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.utils.errors import TensorcastError


class LongestDrafts:
    """Drafts as many tokens as it may."""

    def choose(self, parts: Sequence[ScheduledRequest], allowed: Sequence[int]) -> int:
        return allowed[-1]

    def record(self, asked: np.ndarray, drafted: np.ndarray, accepted: np.ndarray) -> None:
        pass


def make_drafter(config: Speculative, prepared: Prepared, block_size: int) -> Drafter:
    """Return the drafter for a model, or raise if the method does not suit it."""
    if config.method == "ngram":
        return NgramDrafter()
    raise TensorcastError(f"the engine has no drafter for {config.method!r}")


def make_policy(config: Speculative, drafter: Drafter, context: DraftContext) -> DraftLengthPolicy:
    """Return what chooses the draft length of each step. The drafter has been attached."""
    return LongestDrafts()
