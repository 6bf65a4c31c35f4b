"""Drafts with a smaller model, in one pass for each token.

It computes nothing while a step drafts nothing. Before it drafts, it catches up on the texts that the device holds.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tensorcast.config.engine_defaults import MAX_PREFILLS
from tensorcast.engine.kept import kept_state
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.models import paged_step
from tensorcast.engine.paged_forward import INPUT_IDS, POSITIONS, REQ_INDICES
from tensorcast.engine.paged_step import PagedStep, find_step
from tensorcast.engine.scheduler import ScheduledRequest
from tensorcast.engine.speculation.draft_graph import DraftGraph
from tensorcast.engine.speculation.draft_inputs import Span
from tensorcast.engine.speculation.drafter import DraftBatch, DraftContext, FinishedStep
from tensorcast.engine.speculation.model_drafter import ModelDrafter, Pass
from tensorcast.engine.step_trace import LOGITS_INDICES, TraceSizes
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.ops.recurrent import NULL_SLOT

CATCH_UP_SIZES = 32, 128, 512, 2048  # the padded sizes of a pass that catches up
PRICED_CATCH_UP = 512  # the size whose price stands for all of those
MAX_MERGED_BACKLOG = 16  # a recurrent model takes up to this many missed tokens in the pass of its first draft


def _find_step(model: object, prepared: Prepared, block_size: int, sizes: TraceSizes | None) -> PagedStep:
    if sizes is None:
        return paged_step(model, prepared, block_size)  # type: ignore[arg-type]
    return find_step(prepared, kept_state(prepared).steps, block_size, sizes)


def _in_passes(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """Divide spans among passes, in order. Each is at most as long as a pass."""
    current: list[Span] = []
    num_tokens = 0
    for span in spans:
        if len(current) == MAX_PREFILLS or num_tokens + span.length > CATCH_UP_SIZES[-1]:
            yield current
            current, num_tokens = [], 0
        current.append(span)
        num_tokens += span.length
    if current:
        yield current


def _chunks(span: Span) -> Iterator[Span]:
    """Cut a span into chunks. All but the last fill a pass, so no two share one, and each continues a written state."""
    _, written = span.state_slots
    for done in range(0, span.length, CATCH_UP_SIZES[-1]):
        count = min(span.length - done, CATCH_UP_SIZES[-1])
        state_slots = (written, written) if done else span.state_slots
        yield span._replace(offset=span.offset + done, length=count, state_slots=state_slots)


class DraftModel(ModelDrafter):
    """A draft model whose layers all attend. The keys of rejected drafts need no rolling back: they are overwritten."""

    def __init__(self, graph: DraftGraph) -> None:
        super().__init__([graph], {})
        self.graph = graph

    def attach(self, context: DraftContext) -> None:
        super().attach(context)
        # For each request, the most tokens that the target has computed and this model has not.
        self._backlog = np.zeros(self.max_num_reqs, np.int64)

    def _decode_shape(self, num_requests: int, run_length: int = 1) -> StepShape:
        return StepShape(num_requests * run_length, False, num_requests, run_length)

    def _prefill_shape(self, num_tokens: int) -> StepShape:
        if self.context.runner.pads_steps:
            num_tokens = next(size for size in CATCH_UP_SIZES if size >= num_tokens)
        return StepShape(num_tokens, True, MAX_PREFILLS if self.layout.specs[-1].recurrent else 1)

    def _first_shape(self, num_requests: int) -> StepShape:
        """Return the shape of the pass that gives the first draft. It also takes the last draft of the step before."""
        return self._decode_shape(num_requests, 2)

    def shapes_of(self, graph: DraftGraph) -> list[StepShape]:
        shapes = list(map(self._prefill_shape, CATCH_UP_SIZES))
        for size in self.batch_sizes():
            shapes += [self._first_shape(size), self._decode_shape(size)]
        return shapes

    def passes(self, num_requests: int, num_drafts: int) -> list[Pass]:
        size = self.padded(num_requests)
        shapes = [self._first_shape(size)] + [self._decode_shape(size)] * (num_drafts - 1)
        return [Pass(self.graph, shape) for shape in shapes]

    def catch_up_passes(self, num_requests: int) -> list[Pass]:
        return [Pass(self.graph, self._prefill_shape(PRICED_CATCH_UP))]

    def count_catch_ups(self, parts: Sequence[ScheduledRequest]) -> float:
        num_tokens = int(self._backlog[[part.req_index for part in parts]].sum())
        return max(num_tokens / PRICED_CATCH_UP, len(parts) / MAX_PREFILLS, 1)

    def _admit(self, part: ScheduledRequest) -> None:
        gaps = self.gaps_in_prefix(part)
        self._backlog[part.req_index] = part.start - gaps.start if gaps else 0

    def observe(self, step: FinishedStep) -> None:
        if step.shape.run_length > 1:
            return
        for part in step.parts:
            self.mark_gap(part, part.start, True)
        for part in step.admitted:
            self._admit(part)
        for part in step.parts:
            self._backlog[part.req_index] += part.stop - part.start

    def _run_on_text(self, shape: StepShape, token_data: Tensor) -> Tensor:
        token_ids = self.context.texts.token_ids[token_data[REQ_INDICES], token_data[POSITIONS]]
        return self._run(shape, token_data, token_ids)

    def _run(self, shape: StepShape, token_data: Tensor, token_ids: Tensor) -> Tensor:
        """Launch a pass. The target's vocabulary may be padded further than this model's."""
        token_data[INPUT_IDS].copy_(token_ids.clamp_(0, self.graph.step.vocab_size - 1))
        return self.graph(shape)

    def _catch_up(self, spans: Sequence[Span], origins: Tensor) -> None:
        for own in _in_passes([chunk for span in spans for chunk in _chunks(span)]):
            shape = self._prefill_shape(sum(span.length for span in own))
            self._run_on_text(shape, self.inputs.place(shape, own, origins, self.last_positions))

    def _draft_first(self, batch: DraftBatch) -> None:
        lengths = self.context.texts.lengths
        missed = []
        for part in batch.parts:
            backlog = int(self._backlog[part.req_index])
            if backlog > 1:
                missed.append(Span(part.req_index, -1 - backlog, backlog - 1))
            self.mark_gap(part, max(part.start - backlog, 0), False)
            self._backlog[part.req_index] = 1  # the step's last draft, if all are accepted
        self._catch_up(missed, lengths)

        shape = self._first_shape(self.padded(len(batch.parts)))
        spans = [Span(part.req_index, -2, 2) for part in batch.parts]
        token_data = self.inputs.place(shape, spans, lengths, self.last_positions, range(1, shape.tokens, 2))
        self.choose_drafts(batch, self._run_on_text(shape, token_data), 0)

    def _draft_span(self, req_index: int, column: int) -> Span:
        """Return the span of a draft that the model takes as its input."""
        return Span(req_index, column, 1)

    def propose(self, batch: DraftBatch) -> None:
        texts = self.context.texts
        self.note_room(batch)
        self._draft_first(batch)
        shape = self._decode_shape(self.padded(len(batch.parts)))
        for column in range(batch.num_drafts - 1):
            spans = [self._draft_span(part.req_index, column) for part in batch.parts]
            token_data = self.inputs.place(shape, spans, texts.lengths, self.last_positions, range(shape.tokens))
            logits = self._run(shape, token_data, texts.drafts[:, column][token_data[REQ_INDICES]])
            self.choose_drafts(batch, logits, column + 1)


class RecurrentDraftModel(DraftModel):
    """A draft model with recurrent layers. A request's state takes in only accepted tokens, and its drafts a copy.

    No snapshots of that state are kept, so the model computes a request's whole prompt, cached or not.
    """

    def attach(self, context: DraftContext) -> None:
        super().attach(context)
        self._num_in_state = self.new_by_request()  # the tokens that the state has taken in
        self._is_new = np.ones(self.max_num_reqs, bool)
        self._unsure = np.zeros(self.max_num_reqs, np.int64)  # the drafts since, of which any number was accepted

    def _first_shape(self, num_requests: int) -> StepShape:
        most_rows = max(self.context.draft_lengths) + 1
        return self._prefill_shape(min(num_requests * most_rows, CATCH_UP_SIZES[-1]))

    def mark_gap(self, part: ScheduledRequest, start: int, is_gap: bool) -> None:
        """Do nothing, because it reuses no prefix."""

    def _admit(self, part: ScheduledRequest) -> None:
        self._backlog[part.req_index] = part.start
        self._unsure[part.req_index] = 0
        self._is_new[part.req_index] = True

    def _draft_span(self, req_index: int, column: int) -> Span:
        own = 1 + req_index
        copy = own + self.max_num_reqs
        return Span(req_index, column, 1, (copy if column else own, copy))

    def _draft_first(self, batch: DraftBatch) -> None:
        """Take in the new tokens as prefills, whose lengths the device decides: their padding repeats a position."""
        missed, spans = [], []
        for part in batch.parts:
            index = part.req_index
            backlog = int(self._backlog[index])
            state_slots = NULL_SLOT if self._is_new[index] else 1 + index, 1 + index
            span = Span(index, 0, backlog + int(self._unsure[index]) + 1, state_slots)
            if backlog > MAX_MERGED_BACKLOG:
                missed.append(Span(index, 0, backlog, state_slots, bool(self._is_new[index])))
                span = Span(index, backlog, span.length - backlog, (1 + index, 1 + index))
            spans.append(span)
        req_indices = np.array([part.req_index for part in batch.parts])
        new = req_indices[self._is_new[req_indices]]
        if len(new):
            self._num_in_state.index_fill_(0, self.context.runner.transfers.upload(new), 0)
        self._catch_up(missed, self._num_in_state)

        lengths = self.context.texts.lengths
        last_positions = torch.minimum(lengths - 1, self.last_positions)
        done = 0
        for own in _in_passes(spans):
            requests = slice(done, done + len(own))
            own_batch = batch._replace(parts=batch.parts[requests], req_indices=batch.req_indices[requests])
            self.choose_drafts(own_batch, self._take_in(own, last_positions), 0)
            done += len(own)
        self._num_in_state.index_copy_(0, batch.req_indices, lengths[batch.req_indices])
        self._is_new[req_indices] = False
        self._backlog[req_indices] = 0
        self._unsure[req_indices] = batch.num_drafts

    def _take_in(self, spans: list[Span], last_positions: Tensor) -> Tensor:
        """Run spans up to their requests' last positions, and return the logits there."""
        ends = np.cumsum([span.length for span in spans]).tolist()
        shape = self._prefill_shape(ends[-1])
        token_data = self.inputs.place(shape, spans, self._num_in_state, last_positions, [0, *ends[:-1]])
        rows = self.inputs.varying(shape)[LOGITS_INDICES]
        num_later = last_positions[token_data[REQ_INDICES][rows]] - token_data[POSITIONS][rows]
        rows.add_(num_later).clamp_(0, shape.tokens - 1)
        return self._run_on_text(shape, token_data)


def draft_model(model: object, prepared: Prepared, block_size: int) -> DraftModel:
    """Return the drafter for a smaller model, whose `Prepared` is given."""
    graph = DraftGraph(prepared, functools.partial(_find_step, model, prepared, block_size))
    return RecurrentDraftModel(graph) if graph.step.layout.specs[-1].recurrent else DraftModel(graph)
