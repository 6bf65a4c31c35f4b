"""A model runner with a drafter: it owns the texts on the device, and launches the steps that verify drafts."""

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorcast.config.speculative import Speculative
from tensorcast.engine import memory, step_trace
from tensorcast.engine.image_step import FIRST_ROPE_ROW, IMAGE_DATA
from tensorcast.engine.kv_cache_manager import TableEntry
from tensorcast.engine.kv_cache_spec import KVCacheSpec
from tensorcast.engine.model_input import ModelInput, StepShape, prepare_inputs
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.engine.paged_forward import FIRST_GROUP_ROW, INPUT_IDS, IS_LONG, POSITIONS, REQ_INDICES
from tensorcast.engine.paged_step import PagedStep
from tensorcast.engine.scheduler import ScheduledRequest, ScheduledStep, StepLimits
from tensorcast.engine.settings import GenerationSettings
from tensorcast.engine.speculation.drafter import DraftContext, Drafter, FinishedStep
from tensorcast.engine.speculation.methods import make_policy
from tensorcast.engine.speculation.reference import implementation, slots_of
from tensorcast.engine.speculation.sampler import VerifyingSampler
from tensorcast.engine.speculation.scheduler import DraftPlan, DraftRules
from tensorcast.engine.speculation.verify_input import prepare_verifying_inputs, verifying_shape, verifying_shapes
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.kernels.gpu import Launch
from tensorcast.kernels.speculation_state import FIRST_SAMPLE, Paging, ScratchStates, StepRows, Texts

SHORTER_DRAFTS = 1, 2, 3, 7, 15, 31  # the lengths besides the longest, each of which has CUDA graphs of its own
SCRATCH_SHARE = 0.1  # of the free memory, the most that the recurrent states after draft tokens take
FULL_ATTENTION = KVCacheSpec()


class LaunchedStep(NamedTuple):
    """A step whose model has been launched. The tensors last until the next launch."""

    model_input: ModelInput
    logits: Tensor
    sampled_rows: Tensor
    token_data: Tensor
    query_start_loc: Tensor


class SpeculativeRunner(ModelRunner):
    """The drafter's cache shares the blocks of the model's full attention. Without any, it has a group of its own."""

    def __init__(
        self,
        prepared: Prepared,
        step: PagedStep,
        limits: StepLimits,
        max_length: int,
        first: Sequence[StepShape],
        config: Speculative,
        drafter: Drafter,
    ) -> None:
        super().__init__(prepared, step, limits, max_length, first)
        self.config = config
        self.drafter = drafter
        self.texts = Texts.allocate(limits.max_num_reqs, self.max_length, config.tokens, self.device)
        self._use_kernels = "kernels" not in prepared.options.disable
        self._ops = implementation(self.device, self._use_kernels)
        self._states: ScratchStates | None = None

        attention = [spec for spec in self.layout.specs if not spec.recurrent]
        self._has_states = self.layout.specs[-1].recurrent
        self._adds_group = FULL_ATTENTION not in attention and drafter.block_bytes() > 0
        self._draft_group = attention.index(FULL_ATTENTION) if FULL_ATTENTION in attention else len(attention)
        if self._adds_group:
            self.cache_specs = [*attention, FULL_ATTENTION, *self.layout.specs[len(attention) :]]
        long_rope = self.layout.long_rope
        with torch.inference_mode(False):
            windows = [(spec.window, spec.chunked) for spec in attention]
            on_device = torch.tensor(windows, dtype=torch.long, device=self.device).view(-1, 2)
            own_table = None if FULL_ATTENTION in attention else torch.zeros_like(self._tables[0])
        self._paging = Paging(self._tables, on_device, self.layout.block_size, long_rope and long_rope.switch)
        if own_table is None:
            self._draft_tables = self._tables[self._draft_group], self._host_tables[self._draft_group]
        else:
            self._draft_tables = own_table, np.zeros_like(self._host_tables[0])

        self._num_scratch = self._count_scratch_slots() if self._has_states else 0
        lengths = [*(length for length in SHORTER_DRAFTS if length < config.tokens), config.tokens]
        max_tokens = self._num_scratch or limits.max_verified_tokens
        self.rules = DraftRules(lengths, max_tokens, drafter.lookahead, self.max_length)
        # A strong reference would keep the KV cache until the next garbage collection.
        context = DraftContext(weakref.proxy(self), self.texts, *self._draft_tables, lengths)
        drafter.attach(context)
        self.policy = make_policy(config, drafter, context)
        self.allocate([1] * len(self.cache_specs))

    def _count_scratch_slots(self) -> int:
        """Return how many tokens a step can verify, each of which leaves a recurrent state. One request always can."""
        affordable = int(SCRATCH_SHARE * memory.free_bytes(self)) // max(self.layout.block_bytes()[-1], 1)
        (affordable,) = memory.least_of_group(self, [affordable])
        return min(max(affordable, self.config.tokens + 1), self.limits.max_verified_tokens)

    def block_bytes(self) -> list[int]:
        block_bytes = super().block_bytes()
        if self._adds_group:
            block_bytes.insert(self._draft_group, 0)
        if self.drafter.block_bytes():
            block_bytes[self._draft_group] += self.drafter.block_bytes()
        return block_bytes

    def reserved_bytes(self) -> int:
        logits_bytes = self.limits.max_verified_tokens * self.step.vocab_size * self.step.logits_dtype.itemsize
        return 3 * logits_bytes + self.drafter.reserved_bytes()  # eager, in the graphs' pool, and under token masks

    def allocate(self, num_blocks: Sequence[int]) -> None:
        """The scratch slots of recurrent states follow those that the requests get."""
        own_blocks = list(num_blocks)
        if self._adds_group:
            del own_blocks[self._draft_group]
        own_blocks[-1] += self._num_scratch
        super().allocate(own_blocks)
        if self._has_states:
            self._states = ScratchStates.of(self.state_tensors(), num_blocks[-1] + 1)
        self.drafter.allocate(num_blocks[self._draft_group] if self.drafter.block_bytes() else 0)
        self.num_blocks = list(num_blocks)

    def free_cache(self) -> None:
        super().free_cache()
        self._states = None
        self.drafter.allocate(0)

    def bind(self, keeps_memory: bool = False) -> None:
        super().bind(keeps_memory)
        self.drafter.bind(keeps_memory)

    def unbind(self) -> None:
        super().unbind()
        self.drafter.unbind()

    def new_sampler(self, settings: GenerationSettings, max_num_reqs: int, max_length: int) -> VerifyingSampler:
        sizes = max_num_reqs, self.step.vocab_size
        return VerifyingSampler(settings, *sizes, self.last_token_ids, self.transfers, self.texts, self._use_kernels)

    def _sampler_launches(self) -> list[tuple[torch.device, Launch]]:
        return []  # those of the plain sampler are of no use

    def warm_up(self, shapes: Sequence[StepShape]) -> None:
        """Also capture the steps that verify, and run the drafter and the kernels around them."""
        verifying = verifying_shapes(self.limits.max_num_reqs, self.rules)
        super().warm_up(sorted({*shapes, *verifying}, reverse=True))
        self.texts.lengths.fill_(1)
        self.drafter.warm_up()
        shape = min(verifying)
        self.run_dummy(shape)
        shaped = self._shaped(shape)
        self._place_tokens(shape, shaped.varying, shaped.sampled_rows)
        results = self.texts.lengths.new_ones(1, FIRST_SAMPLE + 1)
        self.keep_states(results, self.texts.lengths.new_zeros(1))

    def likely_shapes(self, num_requests: int) -> list[StepShape]:
        """Return the shape of a step in which this many requests verify the longest drafts that fit."""
        allowed = self.rules.lengths_for(num_requests)
        return [verifying_shape(num_requests, allowed[-1] + 1, True)] if allowed else []

    def start(self, part: ScheduledRequest) -> None:
        """Put the text of a request that is admitted on the device."""
        token_ids = np.array(part.request.token_ids, np.int32)
        self.transfers.upload(token_ids, out=self.texts.token_ids[part.req_index, : len(token_ids)])
        self.texts.lengths[part.req_index : part.req_index + 1].fill_(len(token_ids))

    def write_table_entries(self, entries: list[TableEntry]) -> None:
        """Write a step's new blocks to the model's tables and to the drafter's."""
        own_entries = [entry for entry in entries if entry[0] == self._draft_group] if self._adds_group else []
        if own_entries:
            entries = [entry for entry in entries if entry[0] != self._draft_group]
            table, host_table = self._draft_tables
            _, req_indices, numbers, blocks = np.array(own_entries, np.int64).T
            host_table[req_indices, numbers] = blocks
            on_device = self.transfers.upload(np.stack([req_indices * table.shape[1] + numbers, blocks]))
            table.view(-1).index_copy_(0, on_device[0], on_device[1].int())
        if entries:
            self._write_tables(entries)

    def launch(self, step: ScheduledStep, plan: DraftPlan | None) -> LaunchedStep:
        """Launch the model on a step whose table entries and drafts have been written."""
        specs, block_size = self.layout.specs, self.layout.block_size
        if plan is None:
            pad_within = self.limits if self.pads_steps else None
            model_input = prepare_inputs(step.parts, self._host_tables, specs, block_size, pad_within)
        else:
            first_scratch = self._states.first_scratch if self._states else 0
            model_input = prepare_verifying_inputs(step.parts, plan, specs, block_size, first_scratch, self.pads_steps)
        if self._images is not None:
            self._images.admit(step.admitted)
        shaped = self._upload(model_input, step.parts)
        if plan is not None or any(part.request.num_unverified_tokens for part in step.parts):
            self._place_tokens(model_input.shape, shaped.varying, shaped.sampled_rows)
        logits = shaped.step(model_input.shape, shaped.varying)
        token_data, query_start_loc = shaped.varying[step_trace.TOKEN_DATA], shaped.varying[step_trace.QUERY_START_LOC]
        return LaunchedStep(model_input, logits, shaped.sampled_rows, token_data, query_start_loc)

    def keep_states(self, results: Tensor, state_slots: Tensor) -> None:
        """Roll each request's recurrent state back to its last accepted token."""
        if self._states is not None:
            self._ops.keep_states(results, state_slots, self._states)

    def show_to_drafter(self, step: ScheduledStep, launched: LaunchedStep) -> None:
        if type(self.drafter).observe is Drafter.observe:  # it follows no step
            return
        shape, token_data = launched.model_input.shape, launched.token_data
        parts = step.parts if shape.run_length > 1 else _in_order_of_rows(step.parts)
        slot_mapping = functools.partial(self._draft_slot_mapping, token_data)
        self.drafter.observe(
            FinishedStep(shape, parts, step.admitted, token_data, launched.query_start_loc, slot_mapping)
        )

    def _draft_slot_mapping(self, token_data: Tensor) -> Tensor:
        if not self._adds_group:
            return token_data[FIRST_GROUP_ROW + 2 * self._draft_group + 1]
        block_size = self.layout.block_size
        slots = slots_of(self._draft_tables[0], token_data[REQ_INDICES], token_data[POSITIONS], block_size)
        is_real = token_data[FIRST_GROUP_ROW + 1] >= self.layout.specs[0].slots_per_block(block_size)
        is_real[1:] &= slots[1:] != slots[:-1]  # a run's unused rows have recurrent states too
        return slots * is_real

    def _place_tokens(self, shape: StepShape, varying: dict[str, Tensor], sampled_rows: Tensor) -> None:
        token_data = varying[step_trace.TOKEN_DATA]
        rows = StepRows(
            token_data[INPUT_IDS],
            token_data[POSITIONS],
            token_data[REQ_INDICES],
            token_data[IS_LONG],
            token_data[FIRST_GROUP_ROW:],
            varying[IMAGE_DATA][FIRST_ROPE_ROW:] if IMAGE_DATA in varying else None,
            sampled_rows,
            shape.run_length,
        )
        self._ops.place_tokens(rows, self.texts, self._paging, self.step.vocab_size)


def _in_order_of_rows(parts: list[ScheduledRequest]) -> list[ScheduledRequest]:
    """Order a step's parts as `prepare_inputs` does."""
    return sorted(parts, key=lambda part: -part.start if part.stop - part.start == 1 else 1)
