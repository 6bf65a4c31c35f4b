"""`ModelDrafter`: what the drafters with weights share: compiled graphs, and a KV cache in the target's blocks.

A drafter does not compute the steps in which it is not wanted, so its cache can have gaps. It notes the blocks that
have one, because the prefix cache may hand those to another request.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorcast.config.engine_defaults import padded_size
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.scheduler import ScheduledRequest
from tensorcast.engine.speculation.draft_graph import DraftGraph
from tensorcast.engine.speculation.draft_inputs import DraftInputs
from tensorcast.engine.speculation.drafter import DraftBatch, DraftContext, Drafter
from tensorcast.engine.speculation.prices import gpu_profile
from tensorcast.engine.step_trace import BLOCK_TABLE, LAST_TOKEN_IDS
from tensorcast.hf.configs import position_limit
from tensorcast.utils import progress

STATE_SLOTS_PER_REQUEST = 2  # of a recurrent drafter: the state of the accepted text, and one for the drafts after it


class Pass(NamedTuple):
    """One launch of one graph, for the cost model."""

    graph: DraftGraph
    shape: StepShape


class ModelDrafter(Drafter):
    """`graphs[0]` has the layout of the cache, and a subclass says which shapes each graph runs at."""

    lead_steps = 0  # the steps that it must see after a pause, before it drafts

    def __init__(self, graphs: Sequence[DraftGraph], widths: dict[str, int]) -> None:
        self.graphs = graphs
        self.layout = graphs[0].step.layout
        self._widths = widths
        self._fixed: dict[str, Tensor] = {}
        self._has_gap = np.zeros(1, bool)  # for each block

    def shapes_of(self, graph: DraftGraph) -> list[StepShape]:
        """Return every shape that a graph runs at, if steps are padded."""
        raise NotImplementedError

    def passes(self, num_requests: int, num_drafts: int) -> list[Pass]:
        """Return what the drafter launches for a step that verifies drafts."""
        raise NotImplementedError

    def catch_up_passes(self, num_requests: int) -> list[Pass]:
        """Return what it launches, several times, before it can draft after a pause."""
        raise NotImplementedError

    def count_catch_ups(self, parts: Sequence[ScheduledRequest]) -> float:
        """Return how many times that is, for these requests."""
        raise NotImplementedError

    def expect_drafts(self, is_expected: bool) -> None:
        """Hear from the policy whether it drafts, or will within `lead_steps`."""

    def attach(self, context: DraftContext) -> None:
        super().attach(context)
        runner = context.runner
        model = self.graphs[0].prepared.model
        self.max_num_reqs = runner.limits.max_num_reqs
        self._limit = position_limit(model.config) or runner.max_length  # type: ignore[arg-type]
        self._fixed = {f"{BLOCK_TABLE}.{group}": context.block_table for group in range(len(self.layout.specs))}
        self._fixed[LAST_TOKEN_IDS] = runner.last_token_ids
        self.last_positions = self.new_by_request()  # the last that has a slot, as of the last `propose`
        self._allocate(1)
        shapes = [self.shapes_of(graph) for graph in self.graphs]
        all_shapes = [shape for own in shapes for shape in own]
        self.inputs = DraftInputs(context, self.layout, all_shapes, self._widths, model.dtype)  # type: ignore[arg-type]
        for graph, own in zip(self.graphs, shapes, strict=True):
            graph.attach(self._fixed, self.inputs.varying, own)

    def new_by_request(self, *shape: int, dtype: torch.dtype = torch.long) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros((self.max_num_reqs, *shape), dtype=dtype, device=self.context.runner.device)

    def padded(self, count: int) -> int:
        return padded_size(count) if self.context.runner.pads_steps else count

    def batch_sizes(self, num_drafts: int = 1) -> list[int]:
        """Return the padded numbers of requests that a step with this many drafts can have."""
        most = min(self.max_num_reqs, self.context.runner.limits.max_verified_tokens // (num_drafts + 1))
        return sorted({padded_size(count) for count in range(1, most + 1)})

    def block_bytes(self) -> int:
        sizes = zip(self.layout.specs, self.layout.block_bytes(), strict=True)
        return sum(size for spec, size in sizes if not spec.recurrent)

    def reserved_bytes(self) -> int:
        """Return the working memory of each graph's largest pass, for eager runs and for its CUDA graphs."""
        gpu = gpu_profile(self.context.runner.device)
        if gpu is None:
            return 0
        return 2 * sum(graph.prices_on(gpu).working_bytes(graph.shapes) for graph in self.graphs)

    def _allocate(self, num_blocks: int) -> None:
        num_states = STATE_SLOTS_PER_REQUEST * self.max_num_reqs
        counts = [num_states if spec.recurrent else num_blocks for spec in self.layout.specs]
        device = self.context.runner.device
        self._fixed |= self.layout.placeholders(counts, device)  # frees the old cache first
        self._fixed |= self.layout.allocate(counts, device)
        self._has_gap = np.zeros(num_blocks + 1, bool)

    def allocate(self, num_blocks: int) -> None:
        for graph in self.graphs:
            graph.unbind()
            graph.drop_cuda_graphs()
        self._allocate(num_blocks)

    def bind(self, keeps_memory: bool) -> None:
        for graph in self.graphs:
            graph.bind(keeps_memory)

    def unbind(self) -> None:
        for graph in self.graphs:
            graph.unbind()

    def warm_up(self) -> None:
        if not self.context.runner.pads_steps:
            return
        for graph in self.graphs:
            graph.compile_kernels()
        launches = [(graph, shape) for graph in self.graphs for shape in graph.shapes]
        for graph, shape in progress.counted(launches, "capturing the drafter's CUDA graphs"):
            self.inputs.upload_dummy(shape)
            graph(shape)
            graph(shape)

    def note_room(self, batch: DraftBatch) -> None:
        """Update `last_positions` for the requests of a batch."""
        self.last_positions.index_copy_(0, batch.req_indices, batch.slot_stops.clamp(max=self._limit) - 1)

    def choose_drafts(self, batch: DraftBatch, logits: Tensor, first: int, count: int = 1) -> None:
        """Write `count` drafts of each request from column `first` on. The logits have a request's rows together."""
        texts = self.context.texts
        columns = torch.arange(first, first + count, device=logits.device)
        positions = texts.lengths[batch.req_indices][:, None] + columns
        rows = torch.stack([batch.req_indices[:, None].expand_as(positions), positions]).view(2, -1)
        token_ids = batch.choose(logits[: rows.shape[1]], rows)
        texts.drafts[:, first : first + count].index_copy_(0, batch.req_indices, token_ids.view(-1, count))

    def _blocks(self, req_index: int, start: int, stop: int) -> np.ndarray:
        block_size = self.layout.block_size
        return self.context.host_block_table[req_index, start // block_size : -(-stop // block_size)]

    def mark_gap(self, part: ScheduledRequest, start: int, is_gap: bool) -> None:
        """Note whether the cache lacks a request's blocks, from a position on up to the last that a step may write."""
        stop = part.stop + part.request.num_unverified_tokens
        self._has_gap[self._blocks(part.req_index, start, stop)] = is_gap

    def gaps_in_prefix(self, first_part: ScheduledRequest) -> range:
        """Return the positions from the first gap to the end of the last, in a prefix that came from the cache."""
        (numbers,) = self._has_gap[self._blocks(first_part.req_index, 0, first_part.start)].nonzero()
        if not len(numbers):
            return range(0)
        return range(int(numbers[0]) * self.layout.block_size, (int(numbers[-1]) + 1) * self.layout.block_size)
