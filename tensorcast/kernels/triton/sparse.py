"""Sparse attention: the indexer's scores, the top-k keys of each token, and flash attention over those keys alone."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import await_inputs
from tensorcast.kernels.triton.flash_attention import CacheHead, attend_rows, columns, store_rows
from tensorcast.kernels.triton.route import sort_keys

# These are views of a step's packed inputs, whose alignment changes with its size.
INDEX_TENSORS = "block_tables", "req_indices", "first_positions", "positions"


@triton.jit
def _slots(block_table, position, is_live, PAGE: tl.constexpr):
    unsigned = position.to(tl.uint32)
    return (tl.load(block_table + unsigned // PAGE, is_live, 0) * PAGE + unsigned % PAGE).to(tl.int32)


@triton.jit(do_not_specialize=[*INDEX_TENSORS, "tokens", "keys", "first_token", "table_width"])
def index_scores_kernel(
    q,
    k,
    weights,
    block_tables,
    req_indices,
    first_positions,
    positions,
    out,
    q_b,
    q_t,
    q_h,
    k_b,
    k_s,
    tokens,
    keys,
    first_token,
    table_width,
    scale,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute out [rows, keys] = sum over the heads of weights * relu(k @ q^T * scale), in fp32.

    Row i is token first_token + i of q [B, tokens, HEADS, D]. The programs along the grid's second axis take its tiles
    of keys in turn. With `block_tables`, k is a paged cache and the columns are positions. Only those that the token
    sees are then written, and none if it sees no more than COUNT, because it takes them all.
    """
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    head = columns(HEADS)
    cols = columns(D)
    k += token // tokens * k_b
    q += token // tokens * q_b + token % tokens * q_t
    await_inputs(PDL)
    first = 0
    end = keys
    if block_tables is not None:
        block_tables += tl.load(req_indices + token) * table_width
        first = tl.load(first_positions + token).to(tl.int32)
        end = tl.load(positions + token).to(tl.int32) + 1
        if end - first <= COUNT:
            return
    query = tl.load(q + tl.trans(head) * q_h + cols, (tl.trans(head) < HEADS) & (cols < D), 0.0)
    weight = tl.load(weights + token * HEADS + head, head < HEADS, 0.0).to(tl.float32)
    for start in range(first + tl.program_id(1) * BLOCK_N, end, tl.num_programs(1) * BLOCK_N):
        position = start + tl.arange(0, BLOCK_N)
        is_live = position < end
        slot = position
        if block_tables is not None:
            slot = _slots(block_tables, position, is_live, PAGE)
        tile = tl.load(k + slot.to(tl.int64)[:, None] * k_s + cols, is_live[:, None] & (cols < D), 0.0)
        by_head = tl.dot(tile, tl.trans(query), input_precision="ieee") * scale
        tl.store(out + row * keys + position, tl.sum(tl.where(by_head < 0, 0.0, by_head) * weight, 1), is_live)


@triton.jit
def _count_at_least(scores, first, end, low, step, BLOCK: tl.constexpr):
    """Count the scores whose sort keys are at least low + step, low + 2 step and low + 3 step."""
    ones = tl.zeros((BLOCK,), tl.int32)
    twos = tl.zeros((BLOCK,), tl.int32)
    threes = tl.zeros((BLOCK,), tl.int32)
    for start in range(first, end, BLOCK):
        position = start + tl.arange(0, BLOCK)
        keys = sort_keys(tl.load(scores + position, position < end, 0.0), position < end)
        ones += (keys >= (low + step).to(tl.int32)).to(tl.int32)
        twos += (keys >= (low + 2 * step).to(tl.int32)).to(tl.int32)
        threes += (keys >= (low + 3 * step).to(tl.int32)).to(tl.int32)
    return tl.sum(ones), tl.sum(twos), tl.sum(threes)


@triton.jit(do_not_specialize=[*INDEX_TENSORS, "keys", "first_token", "table_width"])
def top_keys_kernel(
    scores,
    block_tables,
    req_indices,
    first_positions,
    positions,
    out,
    keys,
    first_token,
    table_width,
    PAGE: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Store in out [tokens, COUNT] the slots of each token's best keys, in the order of their positions, and then -1.

    A program takes one row of the scores of `index_scores_kernel`. It finds the lowest score that is taken, two bits in
    each pass (radix select), so the work follows the context's length. Of equal scores, the earlier keys are taken.
    """
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    scores += row * keys
    out += token * COUNT
    await_inputs(PDL)
    block_tables += tl.load(req_indices + token) * table_width
    first = tl.load(first_positions + token).to(tl.int32)
    end = tl.load(positions + token).to(tl.int32) + 1
    is_scored = end - first > COUNT
    scored_end = tl.where(is_scored, end, 0)

    lowest = tl.full((), -(2**31), tl.int64)
    step = tl.full((), 2**30, tl.int64)
    num_better = tl.zeros((), tl.int32)  # the keys above the range that the lowest one is known to lie in
    for _ in range(tl.where(is_scored, 16, 0)):
        ones, twos, threes = _count_at_least(scores, first, end, lowest, step, BLOCK)
        digit = (ones >= COUNT).to(tl.int32) + (twos >= COUNT).to(tl.int32) + (threes >= COUNT).to(tl.int32)
        num_better = tl.where(digit == 0, ones, tl.where(digit == 1, twos, tl.where(digit == 2, threes, num_better)))
        lowest += digit * step
        step = step // 4

    threshold = lowest.to(tl.int32)
    ties_left = COUNT - num_better
    num_stored = tl.zeros((), tl.int32)
    for start in range(first, end, BLOCK):
        position = start + tl.arange(0, BLOCK)
        is_live = position < end
        ranks = sort_keys(tl.load(scores + position, position < scored_end, 0.0), is_live)
        is_tie = (is_live & (ranks == threshold)).to(tl.int32)
        is_taken = (ranks > threshold) | ((is_tie != 0) & (tl.cumsum(is_tie, 0) <= ties_left))
        taken = is_taken.to(tl.int32)
        tl.store(out + num_stored + tl.cumsum(taken, 0) - 1, _slots(block_tables, position, is_taken, PAGE), is_taken)
        ties_left -= tl.sum(is_tie)
        num_stored += tl.sum(taken)
    for start in range(num_stored, COUNT, BLOCK):
        place = start + tl.arange(0, BLOCK)
        tl.store(out + place, -1, place < COUNT)


@triton.jit(do_not_specialize=["tokens", "keys", "total_tokens"])
def sparse_attention_kernel(
    q,
    k,
    v,
    q_rope,
    k_rope,
    k_scales,
    v_scales,
    rope_scales,
    sinks,
    selected,
    out,
    partial,
    softmax,
    q_b,
    q_h,
    q_t,
    k_b,
    k_h,
    k_s,
    v_b,
    v_h,
    v_s,
    q_rope_b,
    q_rope_h,
    q_rope_t,
    k_rope_b,
    k_rope_h,
    k_rope_s,
    tokens,
    keys,
    total_tokens,
    scale,
    softcap,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    DR: tl.constexpr,
    COUNT: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLITS: tl.constexpr,
    INTERIOR: tl.constexpr,
    PDL: tl.constexpr,
):
    """Do as `attention_kernel`, where each token sees the keys in its row of `selected` [B, tokens, COUNT].

    A program's rows are query heads of one token and one KV head. That token's row serves as a block table with blocks
    of one key. The KV head changes last along the grid, so that the tokens which share its keys find them in L2.
    """
    TILES: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
    row = tl.program_id(0) % TILES * BLOCK_M + tl.arange(0, BLOCK_M)
    token = (tl.program_id(0) // TILES % total_tokens).to(tl.int64)
    kv_head = (tl.program_id(0) // TILES // total_tokens).to(tl.int64)
    b = token // tokens
    t = token % tokens
    head = kv_head * GROUP + tl.minimum(row, GROUP - 1)
    k += b * k_b + kv_head * k_h
    if v is not None:
        v += b * v_b + kv_head * v_h
    if k_rope is not None:
        k_rope += b * k_rope_b + kv_head * k_rope_h
    if rope_scales is not None:
        rope_scales += (b * KV_HEADS + kv_head) * keys
    if k_scales is not None:
        k_scales += (b * KV_HEADS + kv_head) * keys
        v_scales += (b * KV_HEADS + kv_head) * keys
    selected += token * COUNT
    cache = CacheHead(k, v, k_rope, k_scales, v_scales, rope_scales, k_s, v_s, k_rope_s, selected, None)
    await_inputs(PDL)
    place = tl.arange(0, triton.next_power_of_2(COUNT))
    first = tl.zeros((BLOCK_M,), tl.int32)
    end = first + tl.max(tl.where(tl.load(selected + place, place < COUNT, -1) >= 0, place + 1, 0))
    query = tl.load(q + (b * q_b + head * q_h + t * q_t)[:, None] + columns(D), columns(D) < D, 0.0)
    rope_query = None
    if q_rope is not None:
        q_rope += (b * q_rope_b + head * q_rope_h + t * q_rope_t)[:, None]
        rope_query = tl.load(q_rope + columns(DR), columns(DR) < DR, 0.0)
    split = tl.program_id(1)
    acc, row_max, row_sum = attend_rows(
        query,
        rope_query,
        cache,
        sinks,
        head,
        None,
        False,
        first,
        end,
        scale,
        softcap,
        D,
        DV,
        DR,
        "none",
        CAPPED,
        BLOCK_N,
        split,
        SPLITS,
        INTERIOR=False,
        PAGE=1,
    )
    index = token * (KV_HEADS * GROUP) + head
    store_rows(out, partial, softmax, acc, row_max, row_sum, index, row < GROUP, DV, split, SPLITS)
