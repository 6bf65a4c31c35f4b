"""Lays out a step that verifies drafts: a run of rows for each request, with its last token and then its drafts."""

from collections.abc import Sequence

import numpy as np

from tensorcast.config.engine_defaults import padded_size
from tensorcast.engine.kv_cache_spec import KVCacheSpec
from tensorcast.engine.model_input import ON_DEVICE, ModelInput, StepShape
from tensorcast.engine.paged_forward import FIRST_GROUP_ROW, INPUT_IDS, IS_LONG, POSITIONS, REQ_INDICES
from tensorcast.engine.scheduler import ScheduledRequest
from tensorcast.engine.speculation.scheduler import DraftPlan, DraftRules


def verifying_shape(num_requests: int, run_length: int, is_padded: bool) -> StepShape:
    num_tokens = num_requests * run_length
    size = padded_size(num_tokens) if is_padded else num_tokens
    return StepShape(size, False, size, run_length)


def verifying_shapes(max_num_reqs: int, rules: DraftRules) -> set[StepShape]:
    """Return every shape that a padded step with drafts can have."""
    return {
        verifying_shape(num_requests, length + 1, True)
        for length in rules.lengths
        for num_requests in range(1, min(max_num_reqs, rules.max_tokens // (length + 1)) + 1)
    }


def prepare_verifying_inputs(
    parts: list[ScheduledRequest],
    plan: DraftPlan,
    specs: Sequence[KVCacheSpec],
    block_size: int,
    first_scratch: int,
    is_padded: bool,
) -> ModelInput:
    """Build all of a step that the host knows. `place_tokens` completes it on the device.

    The rows that a request has no drafts for repeat its last real row, and padding repeats the step's. Both keep the
    null block. Any other slot only marks a row as real.
    """
    run_length = plan.run_length
    shape = verifying_shape(len(parts), run_length, is_padded)
    packed = np.zeros(shape.packed_length(len(specs)), np.int64)
    token_data, query_start_loc, logits_indices, sampled_rows = shape.unpack(packed, len(specs))
    num_tokens = len(parts) * run_length

    def by_row(values: list[int]) -> np.ndarray:
        return np.repeat(values, run_length)

    rows = np.arange(num_tokens)
    places = rows % run_length
    offsets = np.minimum(places, by_row(plan.num_drafts))
    real = token_data[:, :num_tokens]
    real[INPUT_IDS] = ON_DEVICE - offsets
    real[POSITIONS] = by_row([part.start for part in parts]) + offsets
    real[REQ_INDICES] = by_row([part.req_index for part in parts])
    if parts[0].request.long_from is not None:
        real[IS_LONG] = real[POSITIONS] >= by_row([part.request.long_from or 0 for part in parts])
    token_data[:FIRST_GROUP_ROW, num_tokens:] = real[:FIRST_GROUP_ROW, -1:]

    for group, spec in enumerate(specs):
        first_row = FIRST_GROUP_ROW + 2 * group
        if spec.recurrent:
            real[first_row] = first_scratch + rows - 1
            real[first_row, ::run_length] = [part.state_slots[0] for part in parts]
            real[first_row + 1] = first_scratch + rows
        else:
            real[first_row + 1] = block_size * (places == offsets)

    query_start_loc[1] = shape.tokens
    logits_indices[:num_tokens] = rows
    sampled_rows[0, :num_tokens] = real[REQ_INDICES]
    return ModelInput(shape, packed, parts, [])
