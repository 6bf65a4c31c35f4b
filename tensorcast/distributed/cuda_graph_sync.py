"""Keeps CUDA graph decisions consistent across ranks.

NCCL requires every rank of a collective to run it eagerly, to capture it, or to replay what they captured together.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tensorcast.config.parallel import ParallelConfig
from tensorcast.distributed import watchdog
from tensorcast.distributed.groups import gather_in_dp_rank, gather_numbers
from tensorcast.distributed.process_groups import abort_nccl, captured_graphs

# The mode of a step is one of these two, or the id of the CUDA graph to replay.
EAGER = -2
CAPTURE = -1

_graph_ids = itertools.count()


@dataclass
class CudaGraphSync:
    ranks: int  # this many consecutive ranks must agree
    timeout_s: float
    pipeline: ParallelConfig | None = None  # with one, they must also agree with the same ranks of the other stages

    def agree(self, wanted: int) -> tuple[int, int]:
        """Agree on this step's mode. Return the mode and, for a capture, the id of the new graph.

        If any rank must run eagerly, all do. If they want to replay different graphs, they capture a new one.
        """
        if self.ranks == 1 and self.pipeline is None:
            return wanted, 0
        own = [wanted, next(_graph_ids)]
        messages = gather_numbers(own, self.ranks) if self.pipeline is None else gather_in_dp_rank(own, self.pipeline)
        modes = {mode for mode, _ in messages}
        new_id = messages[0][1]
        if EAGER in modes:
            return EAGER, new_id
        return wanted if len(modes) == 1 else CAPTURE, new_id

    def keep(self, replay: Callable[[], object]) -> None:
        """Remember the CUDA graph whose `replay` method this is, so that it is reset before NCCL shuts down."""
        graph = getattr(replay, "__self__", None)
        if graph is not None:
            captured_graphs.add(graph)

    def watch(self, device: torch.device) -> None:
        """Start the watchdog's timeout for the replay that was just launched."""
        if device.type == "cuda":
            watchdog.watch(torch.cuda.current_stream(device).record_event(), self.timeout_s, abort_nccl)
