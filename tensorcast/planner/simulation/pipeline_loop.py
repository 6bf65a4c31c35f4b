"""The engine's loop for a pipeline, whose stages each work on another step."""

import math
from collections.abc import Sequence
from typing import cast

from tensorcast.planner.simulation.loop import Loop, Prices, Server
from tensorcast.planner.simulation.scheduler import Step
from tensorcast.planner.simulation.traffic import Traffic


class PipelineLoop(Loop):
    """Skips nothing, because the requests in a step depend on which tokens have come back from the last stage."""

    def __init__(self, server: Server, stages: Sequence[Prices], traffic: Traffic) -> None:
        super().__init__(server, stages[0], traffic)
        self.stages = stages
        self.stage_free_at = [-math.inf] * len(stages)

    def _execute(self, step: Step) -> float:
        end = self.now
        for stage, prices in enumerate(self.stages):
            seconds = prices.seconds(step)
            end = self.stage_free_at[stage] = max(end, self.stage_free_at[stage]) + seconds
            self.busy_s += seconds / len(self.stages)
        return end

    def _collect(self) -> None:
        _, sampled, _ = self.in_flight[0]
        for part in sampled:
            request = part.request
            if part.epoch == request.epoch:
                request.num_pending_tokens -= 1
                request.token_ids = cast("list[int]", range(part.stop + 1))
        super()._collect()

    def _skip(self) -> bool:
        return False
