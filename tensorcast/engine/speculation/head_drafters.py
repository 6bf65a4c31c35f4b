"""The drafters that read the target's hidden states: its multi-token prediction layer, and DFlash.

Hidden states last for one step, so a head cannot catch up after a pause. It then attends only to what has come since.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorcast.config.engine_defaults import padded_size
from tensorcast.engine.model_input import StepShape, padded_shapes
from tensorcast.engine.paged_forward import FIRST_GROUP_ROW, INPUT_IDS, POSITIONS, REQ_INDICES
from tensorcast.engine.scheduler import ScheduledRequest
from tensorcast.engine.speculation import head_traces
from tensorcast.engine.speculation.draft_graph import DraftGraph
from tensorcast.engine.speculation.draft_inputs import Span
from tensorcast.engine.speculation.drafter import DraftBatch, DraftContext, FinishedStep
from tensorcast.engine.speculation.head_traces import EMBEDDINGS, HIDDEN_STATES, LAST_POSITIONS, HeadTracer
from tensorcast.engine.speculation.model_drafter import ModelDrafter, Pass
from tensorcast.engine.speculation.scheduler import DraftRules
from tensorcast.engine.speculation.verify_input import verifying_shapes
from tensorcast.engine.step_trace import QUERY_START_LOC
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.kernels.speculation_state import NO_DRAFT

MAX_IDLE_STEPS = 64  # a head pauses once this many steps in a row have decoded without drafts


def _graph(prepared: Prepared, tracer: HeadTracer, block_size: int) -> DraftGraph:
    return DraftGraph(prepared, functools.partial(head_traces.find_graph, prepared, tracer, block_size, []))


def _rows(count: int, run_length: int = 1) -> StepShape:
    """Return the shape of a pass without prefills. A head's graphs return all their rows."""
    return StepShape(count, False, 1, run_length)


class HeadDrafter(ModelDrafter):
    """Follows the target's steps while it is wanted, and borrows the target's embedding and output head."""

    lead_steps = 4

    def __init__(
        self, own: Sequence[DraftGraph], target: Prepared, block_size: int, hidden_layers: Sequence[int]
    ) -> None:
        head: Any = own[0].prepared.model
        self.config = head.config
        self.hidden_layers = tuple(sorted(set(hidden_layers)))
        self._order = [self.hidden_layers.index(layer) for layer in hidden_layers]
        self.embedding = _graph(target, head_traces.trace_embedding, block_size)
        self.output_head = _graph(target, head_traces.trace_output_head, block_size)
        width = self.config.hidden_size
        widths = {EMBEDDINGS: width, HIDDEN_STATES: width * len(hidden_layers)}
        super().__init__([*own, self.embedding, self.output_head], widths)

    def attach(self, context: DraftContext) -> None:
        super().attach(context)
        self.least_positions = self.new_by_request()  # from here on, the cache has all of a request's text
        self._host_least_positions = np.zeros(self.max_num_reqs, np.int64)
        self._is_followed = np.zeros(self.max_num_reqs, bool)
        self.expect_drafts(True)

    def expect_drafts(self, is_expected: bool) -> None:
        self._steps_to_follow = MAX_IDLE_STEPS if is_expected else 0

    def count_catch_ups(self, parts: Sequence[ScheduledRequest]) -> float:
        return 2 * self.lead_steps  # it also follows the steps until a trial's result has arrived

    def target_shapes(self) -> list[StepShape]:
        """Return every shape that a padded step of the target can have."""
        limits = self.context.runner.limits
        rules = DraftRules(self.context.draft_lengths, limits.max_verified_tokens, 0, 0)
        return [*padded_shapes(limits), *verifying_shapes(limits.max_num_reqs, rules)]

    def follow(self, step: FinishedStep) -> None:
        """Write a step's tokens to the cache. HIDDEN_STATES has the target's for them."""
        raise NotImplementedError

    def draft(self, batch: DraftBatch) -> None:
        """Do `propose` for requests whose last step the head has followed."""
        raise NotImplementedError

    def propose(self, batch: DraftBatch) -> None:
        if not self._is_followed.any():  # a pause ends with this step
            self.context.texts.drafts.fill_(NO_DRAFT)
            return
        self.note_room(batch)
        self.draft(batch)

    def observe(self, step: FinishedStep) -> None:
        first = step.parts[0]
        if step.shape.run_length > 1:
            self.expect_drafts(True)
        elif first.stop - first.start == 1:  # decodes come first
            self._steps_to_follow -= 1
        if self._steps_to_follow <= 0:
            self._is_followed.fill(False)
            for part in step.parts:
                self.mark_gap(part, part.start, True)
            return
        self._note_followed(step)
        hidden_states = self.context.runner.hidden_states(step.shape)
        in_order = [hidden_states[index][0] for index in self._order]
        torch.cat(in_order, dim=1, out=self.inputs.vectors(HIDDEN_STATES, step.shape.tokens))
        self.follow(step)

    def _note_followed(self, step: FinishedStep) -> None:
        """Find where the cache begins for each request that is new, or that has had steps without the head."""
        least = self._host_least_positions
        before = least.copy()
        admitted = {part.req_index for part in step.admitted}
        block_size = self.layout.block_size
        for part in step.parts:
            index = part.req_index
            if index in admitted:
                least[index] = self.gaps_in_prefix(part).stop
            elif not self._is_followed[index]:
                least[index] = part.start
            self._is_followed[index] = True
            first_whole_block = -(-int(least[index]) // block_size) * block_size
            self.mark_gap(part, max(part.start, first_whole_block), False)
        if not np.array_equal(before, least):
            self.context.runner.transfers.upload(least, self.least_positions)

    def copy_rows(self, step: FinishedStep, shape: StepShape) -> Tensor:
        """Write a pass with the tokens of the target's step, but for its input ids, and return its token data."""
        token_data = self.inputs.views(shape).token_data
        token_data[:FIRST_GROUP_ROW].copy_(step.token_data[:FIRST_GROUP_ROW])
        self.inputs.fill_groups(token_data, step.slot_mapping(), self.least_positions)
        return token_data

    def embed(self, token_data: Tensor, token_ids: Tensor) -> None:
        """Write the embeddings of a pass's tokens to EMBEDDINGS."""
        count = len(token_ids)
        token_data[INPUT_IDS].copy_(token_ids.clamp_(0, self.config.vocab_size - 1))
        self.inputs.vectors(EMBEDDINGS, count).copy_(self.embedding(_rows(count))[0])


class MtpDrafter(HeadDrafter):
    """Runs the model's multi-token prediction layer once for each draft, on the result of the run before."""

    def __init__(self, head: Prepared, target: Prepared, block_size: int) -> None:
        model: Any = target.model
        self.layer = _graph(head, head_traces.trace_mtp, block_size)
        super().__init__(
            [self.layer], target, block_size, [model.config.get_text_config(decoder=True).num_hidden_layers]
        )

    def attach(self, context: DraftContext) -> None:
        super().attach(context)
        # The layer's result for each request's last token, from which the first draft follows.
        self._results = self.new_by_request(self.config.hidden_size, dtype=self.config.dtype)

    def shapes_of(self, graph: DraftGraph) -> list[StepShape]:
        shapes = list(map(_rows, self.batch_sizes()))
        if graph is not self.output_head:
            shapes += [shape._replace(logits=1) for shape in self.target_shapes()]
        return shapes if graph is self.layer else [_rows(shape.tokens) for shape in shapes]

    def passes(self, num_requests: int, num_drafts: int) -> list[Pass]:
        run_length = num_drafts + 1
        step = _rows(self.padded(num_requests * run_length), run_length)
        batch = _rows(self.padded(num_requests))
        passes = [Pass(graph, shape) for shape in [step] + [batch] * (num_drafts - 1) for graph in self.graphs[:2]]
        return passes + [Pass(self.output_head, batch)] * num_drafts

    def catch_up_passes(self, num_requests: int) -> list[Pass]:
        return [Pass(graph, _rows(self.padded(num_requests))) for graph in (self.embedding, self.layer)]

    def follow(self, step: FinishedStep) -> None:
        """Pair each token's hidden state with the next token. The pair takes the slot of the first."""
        texts = self.context.texts
        shape = step.shape._replace(logits=1)
        token_data = self.copy_rows(step, shape)
        self.inputs.varying(shape)[QUERY_START_LOC].copy_(step.query_start_loc)
        positions = token_data[POSITIONS]
        self.embed(token_data, texts.token_ids[token_data[REQ_INDICES], positions + 1])
        results = self.layer(shape)

        run_length = shape.run_length
        counts = np.array([run_length if run_length > 1 else part.stop - part.start for part in step.parts])
        ends = counts.cumsum()
        by_part = np.stack([[part.req_index for part in step.parts], ends - counts, ends - 1])
        req_indices, first_rows, last_rows = self.context.runner.transfers.upload(by_part)
        if run_length > 1:
            num_accepted = (texts.lengths[req_indices] - 2 - positions[first_rows]).clamp_(0, run_length - 1)
            last_rows = first_rows + num_accepted
        self._results.index_copy_(0, req_indices, results[last_rows])

    def draft(self, batch: DraftBatch) -> None:
        texts = self.context.texts
        count = len(batch.parts)
        shape = _rows(self.padded(count))
        hidden_states = self.inputs.vectors(HIDDEN_STATES, shape.tokens)
        head_inputs = self.inputs.vectors(EMBEDDINGS, shape.tokens)
        torch.index_select(self._results, 0, batch.req_indices, out=hidden_states[:count])
        for column in range(batch.num_drafts):
            if column:
                spans = [Span(part.req_index, column - 2, 1) for part in batch.parts]
                limits = self.last_positions, (), self.least_positions
                token_data = self.inputs.place(shape, spans, texts.lengths, *limits)
                self.embed(token_data, texts.drafts[:, column - 1][token_data[REQ_INDICES]])
                hidden_states.copy_(self.layer(shape))
            head_inputs.copy_(hidden_states)
            self.choose_drafts(batch, self.output_head(shape), column)


class DFlashDrafter(HeadDrafter):
    """Drafts a whole block in one pass: a request's last token, followed by mask tokens.

    The block always has the size that the draft was trained for. Its keys and values take the slots after the text,
    where those of the context replace them.
    """

    def __init__(self, head: Prepared, target: Prepared, block_size: int) -> None:
        self.block = _graph(head, head_traces.trace_dflash_block, block_size)
        self.context_writer = _graph(head, head_traces.trace_dflash_context, block_size)
        config: Any = head.model.config
        hidden_layers = [number + 1 for number in config.target_layer_ids]
        super().__init__([self.block, self.context_writer], target, block_size, hidden_layers)
        self.lookahead = config.block_size

    def _block_shape(self, num_requests: int) -> StepShape:
        return _rows(num_requests * self.lookahead, self.lookahead)

    def _num_logits(self, num_requests: int, num_drafts: int) -> int:
        return self.padded(num_requests * min(num_drafts, self.lookahead - 1))

    def shapes_of(self, graph: DraftGraph) -> list[StepShape]:
        if graph is self.context_writer:
            return [_rows(shape.tokens) for shape in self.target_shapes()]
        if graph is self.output_head:
            return [_rows(padded_size(count)) for count in range(1, self.context.runner.limits.max_verified_tokens)]
        blocks = list(map(self._block_shape, self.batch_sizes()))
        return blocks if graph is self.block else [_rows(shape.tokens) for shape in blocks]

    def passes(self, num_requests: int, num_drafts: int) -> list[Pass]:
        block = self._block_shape(self.padded(num_requests))
        return [
            Pass(self.embedding, _rows(block.tokens)),
            Pass(self.block, block),
            Pass(self.output_head, _rows(self._num_logits(num_requests, num_drafts))),
            Pass(self.context_writer, _rows(self.padded(num_requests * (num_drafts + 1)))),
        ]

    def catch_up_passes(self, num_requests: int) -> list[Pass]:
        return [Pass(self.context_writer, _rows(self.padded(num_requests)))]

    def follow(self, step: FinishedStep) -> None:
        shape = _rows(step.shape.tokens)
        self.copy_rows(step, shape)
        self.context_writer(shape)

    def _open_block(self, shape: StepShape, positions: Tensor) -> None:
        """Write the last position that each token of the blocks sees, for each KV cache group."""
        by_request = positions.view(-1, self.lookahead)
        groups = zip(
            self.inputs.varying(shape)[LAST_POSITIONS], self.layout.layer_types, self.layout.specs, strict=True
        )
        for last_positions, layer_type, spec in groups:
            last = by_request if layer_type in self.config.causal_layer_types else by_request[:, -1:]
            if spec.window:
                last = torch.minimum(last, by_request + (spec.window - 1))
            last_positions.view_as(by_request).copy_(last)

    def draft(self, batch: DraftBatch) -> None:
        texts = self.context.texts
        count = len(batch.parts)
        size = self.lookahead
        shape = self._block_shape(self.padded(count))
        spans = [Span(part.req_index, -1, size) for part in batch.parts]
        token_data = self.inputs.place(shape, spans, texts.lengths, self.last_positions, (), self.least_positions)
        self._open_block(shape, token_data[POSITIONS])
        token_ids = texts.token_ids[token_data[REQ_INDICES], token_data[POSITIONS]]
        token_ids.view(-1, size)[:, 1:].fill_(self.config.mask_token_id)
        self.embed(token_data, token_ids)
        results = self.block(shape).unflatten(0, (-1, size))

        num_drafts = min(batch.num_drafts, size - 1)
        head_inputs = self.inputs.vectors(EMBEDDINGS, count * num_drafts)
        head_inputs.view(count, num_drafts, -1).copy_(results[:count, 1 : 1 + num_drafts])
        self.choose_drafts(batch, self.output_head(_rows(self._num_logits(count, num_drafts))), 0, num_drafts)
        if num_drafts < batch.num_drafts:
            texts.drafts[:, num_drafts:].fill_(NO_DRAFT)
