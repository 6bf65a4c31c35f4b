"""Chooses each step's draft length: the one with the most expected tokens a second, which may be none.

Times come from the cost model, and tokens from the acceptance of recent steps. No clock is read, so all ranks agree.
"""

from collections.abc import Sequence

import numpy as np

from tensorcast.engine.scheduler import ScheduledRequest
from tensorcast.engine.speculation.drafter import Drafter
from tensorcast.engine.speculation.model_drafter import ModelDrafter
from tensorcast.engine.speculation.step_times import StepTimes

DECAY = 0.95  # of the evidence at each step, so about the last 20 steps count
FIRST_ACCEPTANCE = 0.7  # assumed at first, with the weight of FIRST_TRIALS drafts
FIRST_TRIALS = 2.0
LEAST_TRIALS = 0.5  # the evidence does not fade below this weight
UNTRIED_ACCEPTANCE = 0.5  # the least that is assumed of a later draft, until that has been tried
LEAST_GAIN = 1.02  # a smaller speed-up is within the cost model's error
TRIAL_SHARE = 0.01  # of the time without drafts, the share that is spent on trying them again
LEAST_TRIAL_INTERVAL = 16  # steps


class Acceptance:
    """For each place in a draft, how often it was accepted after all earlier places were."""

    def __init__(self, most_drafts: int) -> None:
        self._tried = np.zeros(most_drafts)
        self._kept = np.zeros(most_drafts)
        self._tried[0] = FIRST_TRIALS
        self._kept[0] = FIRST_TRIALS * FIRST_ACCEPTANCE
        self._places = np.arange(most_drafts)

    def fade(self) -> None:
        if self._tried[0] > LEAST_TRIALS:
            self._tried *= DECAY
            self._kept *= DECAY

    def record(self, asked: np.ndarray, accepted: np.ndarray) -> None:
        """A place for which the drafter had no guess counts as rejected, because the step has paid for it."""
        self._tried += (self._places < np.minimum(asked, accepted + 1)[:, None]).sum(0)
        self._kept += (self._places < accepted[:, None]).sum(0)

    def expected_tokens(self) -> list[float]:
        """Return the tokens that a request gains in a step with 0, 1, 2... drafts."""
        tried, kept = self._tried.tolist(), self._kept.tolist()
        rate = reached = kept[0] / tried[0]
        tokens = [1.0, 1.0 + reached]
        for num_tried, num_kept in zip(tried[1:], kept[1:], strict=True):
            rate = (num_kept + max(rate, UNTRIED_ACCEPTANCE)) / (num_tried + 1)
            reached *= rate
            tokens.append(tokens[-1] + reached)
        return tokens


class AdaptiveDraftLength:
    """While drafts do not pay, it saves up a share of the time, and spends that on a trial step."""

    def __init__(self, times: StepTimes, drafter: Drafter, most_drafts: int) -> None:
        self.times = times
        self.acceptance = Acceptance(most_drafts)
        self._model = drafter if isinstance(drafter, ModelDrafter) else None
        self._lead_steps = self._model.lead_steps if self._model else 0
        self._saved_s = 0.0
        # The steps until a trial, which is at 0. The drafter follows the target for `lead_steps` on each side of it.
        self._countdown = 0

    def record(self, asked: np.ndarray, drafted: np.ndarray, accepted: np.ndarray) -> None:
        self.acceptance.record(asked, accepted)

    def choose(self, parts: Sequence[ScheduledRequest], allowed: Sequence[int]) -> int:
        self.acceptance.fade()
        catch_up_s, step_s = self.times.at(len(parts), sum(part.start for part in parts) // len(parts))
        tokens = self.acceptance.expected_tokens()
        best = max(reversed(allowed), key=lambda length: tokens[length] / step_s[length])
        if tokens[best] * step_s[0] < LEAST_GAIN * step_s[best]:
            cheapest = min(reversed(allowed), key=step_s.__getitem__)
            best = cheapest if self._is_trial(parts, step_s[0], step_s[cheapest], catch_up_s) else 0
        else:
            self._saved_s = 0.0
            self._countdown = -1
        if self._model is not None:
            self._model.expect_drafts(bool(best) or self._countdown >= -self._lead_steps)
        return best

    def _is_trial(
        self, parts: Sequence[ScheduledRequest], plain_s: float, drafting_s: float, catch_up_s: float
    ) -> bool:
        """Tell whether a step drafts although that is not expected to pay."""
        self._saved_s += TRIAL_SHARE * plain_s
        if self._countdown < -self._lead_steps and self._saved_s >= LEAST_TRIAL_INTERVAL * TRIAL_SHARE * plain_s:
            num_catch_ups = self._model.count_catch_ups(parts) if self._model else 0
            if self._saved_s >= drafting_s - plain_s + num_catch_ups * catch_up_s:
                self._saved_s = 0.0
                self._countdown = self._lead_steps
        self._countdown -= 1
        return self._countdown == -1
