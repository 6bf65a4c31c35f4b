"""The bookkeeping of speculative decoding. `engine/speculation/reference.py` defines what each kernel computes.

No kernel is specialized for a step's sizes or addresses, so each has one binary for an engine.
"""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import await_inputs
from tensorcast.kernels.triton.sampling import COUNT_SHIFT, HAS_TOKEN_STATE, MAX_COUNT, NUM_PARAMS


@triton.jit(
    do_not_specialize=[
        "input_ids",
        "positions",
        "req_indices",
        "is_long",
        "group_rows",
        "image_rows",
        "sampled_rows",
        "tokens",
        "logits",
        "run",
        "width",
        "max_drafts",
        "table_stride",
        "table_width",
    ]
)
def place_tokens_kernel(
    input_ids,
    positions,
    req_indices,
    is_long,
    group_rows,
    image_rows,
    sampled_rows,
    token_ids,
    lengths,
    drafts,
    block_tables,
    windows,
    tokens,
    logits,
    run,
    width,
    max_drafts,
    table_stride,
    table_width,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    IMAGE_ROWS: tl.constexpr,
    PAGE: tl.constexpr,
    LONG_FROM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Give BLOCK tokens of a step, and as many rows of its logits, their true ids, positions and slots.

    An input id of -1 - j stands for a request's j-th token after its last one. Other tokens are left as they are.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    sampling_request = tl.load(sampled_rows + index, index < logits, 0)
    tl.store(sampled_rows + logits + index, tl.load(lengths + sampling_request) + index % run, index < logits)

    offset = -1 - tl.load(input_ids + index, index < tokens, 0)
    is_placed = offset >= 0
    request = tl.load(req_indices + index, is_placed, 0)
    last_position = tl.load(lengths + request) - 1
    position = last_position + offset
    shift = position - tl.load(positions + index, is_placed, 0)
    last_token = tl.load(token_ids + request * width + last_position).to(tl.int64)
    draft = tl.load(drafts + request * max_drafts + offset - 1, offset > 0, -1)
    tl.store(input_ids + index, tl.where((draft >= 0) & (draft < VOCAB), draft, last_token), is_placed)
    tl.store(positions + index, position, is_placed)
    if LONG_FROM is not None:
        tl.store(is_long + index, 1, is_placed & (position >= LONG_FROM))
    for row in tl.static_range(IMAGE_ROWS):
        entry = image_rows + row * tokens + index
        tl.store(entry, tl.load(entry, is_placed, 0) + shift, is_placed)

    for group in tl.static_range(GROUPS):
        window = tl.load(windows + 2 * group)
        is_chunked = tl.load(windows + 2 * group + 1) != 0
        first = tl.where(is_chunked, position // tl.maximum(window, 1) * window, tl.maximum(position - window + 1, 0))
        tl.store(group_rows + 2 * group * tokens + index, tl.where(window > 0, first, 0), is_placed)
        slot = group_rows + (2 * group + 1) * tokens + index
        is_real = tl.load(slot, is_placed, 0) >= PAGE  # padding stays in the null block
        table = block_tables + group * table_stride.to(tl.int64) + request * table_width
        block = tl.load(table + position // PAGE, is_real, 0).to(tl.int64)
        tl.store(slot, block * PAGE + position % PAGE, is_real)


@triton.jit(do_not_specialize=["results", "sampled", "req_indices", "num_drafts", "run", "width", "max_drafts"])
def accept_kernel(
    results,
    sampled,
    req_indices,
    num_drafts,
    token_ids,
    lengths,
    drafts,
    params_table,
    token_state,
    last_token_ids,
    run,
    width,
    max_drafts,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Append one request's samples to its text, up to the first that differs from its draft, and count them.

    Its row of `results` gets the number of new tokens, the number of drafts, and then all `run` samples.
    """
    part = tl.program_id(0).to(tl.int64)
    offset = tl.arange(0, BLOCK)
    await_inputs(PDL)
    request = tl.load(req_indices + part * run)
    asked = tl.load(num_drafts + part, run > 1, 0)
    tokens = tl.load(sampled + part * run + offset, offset < run, 0)
    guesses = tl.load(drafts + request * max_drafts + offset, offset < asked, -1)
    is_draft = (guesses >= 0) & (guesses < VOCAB)
    count = 1 + tl.min(tl.where(is_draft & (guesses == tokens), BLOCK, offset))
    results += part * (2 + run)
    tl.store(results, count)
    tl.store(results + 1, tl.min(tl.where(is_draft, BLOCK, offset)))
    tl.store(results + 2 + offset, tokens, offset < run)

    tokens = tl.maximum(tokens, 0)
    is_new = offset < count
    is_counted = tl.where(tl.load(params_table + request * NUM_PARAMS + HAS_TOKEN_STATE) != 0, is_new, False)
    own_state = token_state + request * VOCAB + tokens
    before = tl.load(own_state, is_counted, 0)
    repeats = tl.sum(((tokens[:, None] == tokens[None, :]) & is_new[None, :]).to(tl.int32), 1)
    after = before + (tl.minimum(repeats, MAX_COUNT - (before >> COUNT_SHIFT)) << COUNT_SHIFT)
    length = tl.load(lengths + request)
    tl.debug_barrier()  # several threads load what one of them stores
    tl.store(own_state, after, is_counted)
    tl.store(token_ids + request * width + length + offset, tokens.to(tl.int32), is_new)
    tl.store(lengths + request, length + count)
    tl.store(last_token_ids + request, tl.sum(tl.where(offset == count - 1, tokens, 0)))


@triton.jit(do_not_specialize=["results", "state_slots", "first_scratch", "run"])
def keep_states_kernel(
    results, state_slots, addresses, first_scratch, run, ALIGNED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """Copy BLOCK words of one recurrent state from the slot of a request's last accepted token to the request's own.

    `addresses` [states, 2] has each tensor's address, and the 16-bit words in one of its slots. ALIGNED says that all
    slots begin at multiples of 16 bytes.
    """
    part = tl.program_id(2).to(tl.int64)
    await_inputs(PDL)
    state = tl.load(addresses + 2 * tl.program_id(1)).to(tl.pointer_type(tl.int16))
    words = tl.load(addresses + 2 * tl.program_id(1) + 1)
    if ALIGNED:
        state = tl.multiple_of(state, 16)
        words = tl.multiple_of(words, 8)
    source = first_scratch + part * run + tl.load(results + part * (2 + run)) - 1
    target = tl.load(state_slots + part)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(state + target * words + index, tl.load(state + source * words + index, index < words), index < words)


@triton.jit(do_not_specialize=["req_indices", "width", "max_drafts"])
def ngram_kernel(
    req_indices,
    token_ids,
    lengths,
    drafts,
    width,
    max_drafts,
    LONGEST: tl.constexpr,
    DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Draft what followed the longest earlier match of one text's end, and of equal matches the latest."""
    await_inputs(PDL)
    request = tl.load(req_indices + tl.program_id(0))
    text = token_ids + request * width
    last = tl.load(lengths + request).to(tl.int32) - 1
    best = tl.zeros((BLOCK,), tl.int32)  # a match's length times `width`, plus the position of its last token
    for start in range(0, last, BLOCK):
        end = start + tl.arange(0, BLOCK)
        matches = end < last
        matched = tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(LONGEST):
            earlier = tl.load(text + end - back, (end < last) & (end >= back), -1)
            matches &= earlier == tl.load(text + last - back, last >= back, -2)
            matched += matches.to(tl.int32)
        best = tl.maximum(best, tl.where(matched > 0, matched * width + end, 0))
    found = tl.max(best)
    match_end = found % width
    offset = tl.arange(0, DRAFTS)
    following = tl.load(
        text + match_end + 1 + offset % tl.maximum(last - match_end, 1), offset < tl.where(found > 0, DRAFTS, 0), -1
    )
    tl.store(drafts + request * max_drafts + offset, following.to(tl.int64), offset < max_drafts)
