"""Samples a token for each row of logits in two launches, without a sort. `engine/sampling/reference.py` defines it.

A row is cut into chunks of CHUNK tokens. The first kernel spreads over the whole GPU, and summarizes each chunk. The
second has one program for each row. It decides from the summaries, and reads only the chunks that can still matter.

A token's score is its logit after the request's bias, penalties and bans. Its perturbed score adds Gumbel noise, after
the temperature. The sampled token has the highest perturbed score among those that are kept:

- Top-k and min-p keep the scores from a threshold up. A search by pivots finds the k-th highest score.
- Top-p needs no threshold. The best token is kept if those that rank before it have less than p of the probability.
  Otherwise all that rank after it are dropped too, and the best of those before it is tried. That takes 1 + ln(1 / p)
  rounds on average, or fewer. Tokens rank by their scores, and then by their ids.

No sum uses atomics, and no launch setting depends on the batch. So a row's result is always the same.
"""

import triton
import triton.language as tl

from tensorcast.kernels import sampling_state
from tensorcast.kernels.triton.common import HAS_PTX, LOG2E, await_inputs


def _column(name: str) -> tl.constexpr:
    return tl.constexpr(sampling_state.RowParams._fields.index(name))


NUM_PARAMS = tl.constexpr(len(sampling_state.RowParams._fields))
INVERSE_TEMPERATURE = _column("inverse_temperature")
TOP_K = _column("top_k")
TOP_P = _column("top_p")
MIN_P_OFFSET = _column("min_p_offset")
KEY_LOW = _column("key_low")
KEY_HIGH = _column("key_high")
PROMPT_LENGTH = _column("prompt_length")
MIN_LENGTH = _column("min_length")
HAS_TOKEN_STATE = _column("has_token_state")
HAS_BIASES = _column("has_biases")
REPETITION_PENALTY = _column("repetition_penalty")
PRESENCE_PENALTY = _column("presence_penalty")
FREQUENCY_PENALTY = _column("frequency_penalty")

NO_TOKEN = tl.constexpr(sampling_state.NO_TOKEN)
IS_STOP = tl.constexpr(sampling_state.IS_STOP)
IN_PROMPT = tl.constexpr(sampling_state.IN_PROMPT)
BIAS_SHIFT = tl.constexpr(sampling_state.BIAS_SHIFT)
BIAS_COLUMNS = tl.constexpr(sampling_state.BIAS_COLUMNS)
COUNT_SHIFT = tl.constexpr(sampling_state.COUNT_SHIFT)
MAX_COUNT = tl.constexpr(sampling_state.MAX_COUNT)
ONE_COUNT = tl.constexpr(1 << sampling_state.COUNT_SHIFT)
HASH_FIRST = tl.constexpr(sampling_state.HASH_FIRST)
HASH_SECOND = tl.constexpr(sampling_state.HASH_SECOND)

INF = tl.constexpr(float("inf"))
FP32_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def _load_float(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def row_start(logits, row, stride, ALIGNED: tl.constexpr):
    """Return the address of a row. ALIGNED says that it is a multiple of 16 bytes, which allows wide loads."""
    start = logits + row * stride
    if ALIGNED:
        start = tl.multiple_of(start, 16)
    return start


@triton.jit
def finite_or_zero(x):
    return tl.where(tl.abs(x) < INF, x, 0.0)


@triton.jit
def _log2(x):
    """Compute log2 of normal numbers in one instruction. The absolute error near 1 is 2^-22."""
    if HAS_PTX:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = tl.log2(x)
    return result


@triton.jit
def _gather(pointers):
    """Load scattered fp32 values. With `tl.load`, Triton 3.6 would move the whole tile to another layout for it."""
    if HAS_PTX:
        values = tl.inline_asm_elementwise("ld.global.f32 $0, [$1];", "=f,l", [pointers], tl.float32, False, 1)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * HASH_FIRST
    bits = (bits ^ (bits >> 15)) * HASH_SECOND
    return bits ^ (bits >> 15)


@triton.jit
def _noise_keys(params, length):
    """Return the two keys of the draw for a request's next token."""
    num_generated = length - tl.load(params + PROMPT_LENGTH)
    first_key = _mix((tl.load(params + KEY_LOW) ^ num_generated).to(tl.uint32, bitcast=True))
    second_key = _mix(tl.load(params + KEY_HIGH).to(tl.uint32, bitcast=True) ^ first_key)
    return first_key, second_key


@triton.jit
def _gumbel_noise(ids, first_key, second_key):
    """Return -log2(-log2(1 - u)). It is the reference's noise in base 2, plus a constant."""
    bits = _mix(_mix(ids.to(tl.uint32, bitcast=True) ^ first_key) ^ second_key)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (LOG2E + u * (LOG2E / 2 + u * (LOG2E / 3 + u * (LOG2E / 4))))  # 1 - u would round a small u away
    return -_log2(tl.where(u < 2.0**-5, series, -_log2(1.0 - u)))


@triton.jit
def _edit(x, params, token_state, biases, length):
    """Apply a request's bias, its penalties and its ban of early stop tokens."""
    if tl.load(params + HAS_BIASES) != 0:
        x += _gather(biases + ((token_state >> BIAS_SHIFT) & (BIAS_COLUMNS - 1)))
    counts = token_state >> COUNT_SHIFT
    repetition_penalty = _load_float(params + REPETITION_PENALTY)
    if repetition_penalty != 1.0:
        is_seen = (counts > 0) | ((token_state & IN_PROMPT) != 0)
        x = tl.where(is_seen, tl.where(x < 0, x * repetition_penalty, tl.div_rn(x, repetition_penalty)), x)
    x -= counts.to(tl.float32) * _load_float(params + FREQUENCY_PENALTY)
    x -= tl.where(counts > 0, _load_float(params + PRESENCE_PENALTY), 0.0)
    is_banned = ((token_state & IS_STOP) != 0) & (length < tl.load(params + MIN_LENGTH))
    return tl.where(is_banned, -INF, tl.minimum(x, FP32_MAX))


@triton.jit
def _truncates(params):
    has_top_k = tl.load(params + TOP_K) > 0
    return has_top_k | (_load_float(params + TOP_P) < 1.0) | (_load_float(params + MIN_P_OFFSET) > -INF)


@triton.jit(do_not_specialize=["logits", "rows", "logits_stride", "rows_stride", "max_drafts"])
def summarize_kernel(
    logits,
    rows,
    params_table,
    token_state,
    biases,
    scores,
    summaries,
    winners,
    logits_stride,
    rows_stride,
    text_lengths,
    drafts,
    max_drafts,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    EDITS: tl.constexpr,
    ALIGNED: tl.constexpr,
    PDL: tl.constexpr,
):
    """Summarize BLOCK chunks of one row of logits, in fp32. `rows` [2, rows] has each row's request and its length.

    With m a chunk's highest score, and z = (score - m) / temperature in base 2, `summaries` [rows, 3, CHUNKS] gets m,
    the highest z + noise, and the sum of 2^z. `winners` [rows, CHUNKS] gets the id with that highest z + noise. A
    greedy row stores only m and its id. A row with top-k, top-p or min-p also stores `scores` [rows, CHUNKS, CHUNK].

    A logit that is NaN or +inf gets a score of +inf. Without EDITS, the logits have been edited already. If
    `drafts` are given, a row's length may exceed its text's, and the penalties count the drafts between the two.
    """
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ids = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    await_inputs(PDL)
    raw = tl.load(row_start(logits, row, logits_stride, ALIGNED) + ids, ids < VOCAB, -INF).to(tl.float32)
    request = tl.load(rows + row)
    length = tl.load(rows + rows_stride + row).to(tl.int32)
    params = params_table + request * NUM_PARAMS
    x = raw
    if EDITS:  # noqa: SIM102 (the outer test is decided at compile time)
        if tl.load(params + HAS_TOKEN_STATE) != 0:
            own_state = tl.load(token_state + request * VOCAB + ids, ids < VOCAB, 0)
            if drafts is not None:
                for index in range(tl.minimum(length - tl.load(text_lengths + request).to(tl.int32), max_drafts)):
                    is_draft = ids == tl.load(drafts + request * max_drafts + index).to(tl.int32)
                    own_state += tl.where(is_draft & ((own_state >> COUNT_SHIFT) < MAX_COUNT), ONE_COUNT, 0)
            x = _edit(raw, params, own_state, biases + request * BIAS_COLUMNS, length)
    x = tl.where(raw < INF, x, INF)

    summaries += row * (3 * CHUNKS) + chunk
    scale = _load_float(params + INVERSE_TEMPERATURE) * LOG2E
    if scale == 0:
        highest, place = tl.max(x, 1, return_indices=True)
    else:
        highest = tl.max(x, 1)
        z = (x - finite_or_zero(highest)[:, None]) * scale
        first_key, second_key = _noise_keys(params, length)
        best, place = tl.max(z + _gumbel_noise(ids, first_key, second_key), 1, return_indices=True)
        tl.store(summaries + CHUNKS, best)
        if _truncates(params):
            tl.store(summaries + 2 * CHUNKS, tl.sum(tl.exp2(z), 1))
            tl.store(scores + row * (CHUNKS * CHUNK) + ids, x)
    tl.store(summaries, highest)
    tl.store(winners + row * CHUNKS + chunk, chunk * CHUNK + place)


@triton.jit
def _list_chunks(listed, is_wanted):
    """Store the numbers of the wanted chunks in `listed`, in order, and return how many there are."""
    wanted = is_wanted.to(tl.int32)
    tl.debug_barrier()  # other threads may still be reading the last list
    tl.store(listed + tl.cumsum(wanted, 0) - 1, tl.arange(0, is_wanted.shape[0]), is_wanted)
    tl.debug_barrier()
    return tl.sum(wanted)


@triton.jit
def _load_tile(scores, listed, start, count, CHUNK: tl.constexpr, TILE: tl.constexpr):
    """Return the scores and ids [TILE, CHUNK] of listed chunks. The scores are -inf past the end of the list."""
    index = start + tl.arange(0, TILE)[:, None]
    ids = tl.load(listed + index, index < count, 0) * CHUNK + tl.arange(0, CHUNK)[None, :]
    return tl.load(scores + ids, index < count, -INF), ids


@triton.jit
def _ranks_before(x, ids, score, token):
    return (x > score) | ((x == score) & (ids < token))


@triton.jit
def _pivot(low, high):
    """Return a number above `low` and up to `high`."""
    middle = 0.5 * low + 0.5 * high
    return tl.where((middle > low) & (middle < high), middle, high)


@triton.jit
def _split(x, pivot):
    """Return how many values reach the pivot, the lowest of those, and the highest of the others."""
    reaches = x >= pivot
    return tl.sum(reaches.to(tl.int32)), tl.min(tl.where(reaches, x, INF)), tl.max(tl.where(reaches, -INF, x))


@triton.jit
def _narrow(low, high, k, count, above, below):
    """Return the side of a split that has the k-th highest value. Its end is a value, so ties need no more rounds."""
    return tl.where(count >= k, above, low), tl.where(count > k, high, tl.where(count == k, above, below))


@triton.jit
def _kth_highest(scores, listed, maxima, highest, k, CHUNK: tl.constexpr, TILE: tl.constexpr):
    """Return a row's k-th highest score, or the lowest fp32 number if it has fewer finite ones.

    It is no lower than the k-th highest of the chunks' maxima, which is found first. Only about k chunks reach that.
    """
    low = tl.full((), -FP32_MAX, tl.float32)
    high = highest
    while low < high:
        count, above, below = _split(maxima, _pivot(low, high))
        low, high = _narrow(low, high, k, count, above, below)

    num_listed = _list_chunks(listed, maxima >= low)
    high = highest
    while low < high:
        pivot = _pivot(low, high)
        count = tl.zeros((), tl.int32)
        above = tl.full((), INF, tl.float32)
        below = tl.full((), -INF, tl.float32)
        for start in range(0, num_listed, TILE):
            x, _ = _load_tile(scores, listed, start, num_listed, CHUNK, TILE)
            tile_count, tile_above, tile_below = _split(x, pivot)
            count += tile_count
            above = tl.minimum(above, tile_above)
            below = tl.maximum(below, tile_below)
        low, high = _narrow(low, high, k, count, above, below)
    return low


@triton.jit
def _mass_before(scores, listed, maxima, highest, scale, score, token, CHUNK: tl.constexpr, TILE: tl.constexpr):
    """Return the probability of the tokens that rank before a score and an id, in units of the highest one."""
    num_listed = _list_chunks(listed, maxima >= score)
    sums = tl.zeros((TILE, CHUNK), tl.float32)
    for start in range(0, num_listed, TILE):
        x, ids = _load_tile(scores, listed, start, num_listed, CHUNK, TILE)
        sums += tl.where(_ranks_before(x, ids, score, token), tl.exp2((x - highest) * scale), 0.0)
    return tl.sum(sums)


@triton.jit
def _best_in_chunks(
    scores,
    listed,
    is_wanted,
    highest,
    scale,
    first_key,
    second_key,
    score,
    token,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
):
    """Return the id with the highest perturbed score in the wanted chunks, of those before a score and an id."""
    num_listed = _list_chunks(listed, is_wanted)
    best = tl.full((), -INF, tl.float32)
    best_id = tl.zeros((), tl.int32)
    for start in range(0, num_listed, TILE):
        x, ids = _load_tile(scores, listed, start, num_listed, CHUNK, TILE)
        perturbed = (x - highest) * scale + _gumbel_noise(ids, first_key, second_key)
        perturbed = tl.where(_ranks_before(x, ids, score, token), perturbed, -INF)
        # An argmax of the flattened tile would be wrong: Triton lets a reshape before any reduction reorder values.
        tile_best = tl.max(perturbed)
        best_id = tl.where(tile_best > best, tl.max(tl.where(perturbed == tile_best, ids, 0)), best_id)
        best = tl.maximum(best, tile_best)
    return best_id


@triton.jit
def _draw_truncated(
    params,
    length,
    scores,
    masses,
    winners,
    listed,
    maxima,
    best,
    highest,
    scale,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Return the id with the highest perturbed score that top-k, top-p and min-p keep. `best` has each chunk's."""
    chunk = tl.arange(0, maxima.shape[0])
    top_k = tl.load(params + TOP_K)
    top_p = _load_float(params + TOP_P)
    last_id = tl.full((), CHUNKS * CHUNK, tl.int32)  # every token with the same score ranks before this
    if top_k > 0:
        threshold = _kth_highest(scores, listed, maxima, highest, top_k, CHUNK, TILE)
        total = _mass_before(scores, listed, maxima, highest, scale, threshold, last_id, CHUNK, TILE)
    else:
        threshold = tl.full((), -FP32_MAX, tl.float32)
        total = tl.sum(tl.load(masses + chunk, chunk < CHUNKS, 0.0) * tl.exp2((maxima - highest) * scale))

    first_key, second_key = _noise_keys(params, length)
    winner_scores = tl.load(scores + tl.load(winners + chunk, chunk < CHUNKS, 0), chunk < CHUNKS, -INF)
    # The candidates are the tokens that rank before this score and id. The highest is always one, and always kept.
    score = tl.maximum(threshold, highest + _load_float(params + MIN_P_OFFSET))
    token = last_id
    is_dropped = tl.full((), True, tl.int1)
    while is_dropped:
        # A chunk's winner that is a candidate rules out all chunks whose own winners are worse.
        to_beat = tl.max(tl.where(winner_scores > score, best, -INF))
        is_wanted = (maxima >= score) & (best >= to_beat)
        token = _best_in_chunks(
            scores, listed, is_wanted, highest, scale, first_key, second_key, score, token, CHUNK, TILE
        )
        score = tl.load(scores + token)
        is_dropped = top_p < 1.0
        if is_dropped:
            mass = _mass_before(scores, listed, maxima, highest, scale, score, token, CHUNK, TILE)
            is_dropped = (mass > 0) & (mass >= top_p * total)
    return token


@triton.jit(do_not_specialize=["rows", "last_token_ids", "rows_stride"])
def select_kernel(
    token_ids,
    rows,
    params_table,
    token_state,
    last_token_ids,
    scores,
    summaries,
    winners,
    listed,
    rows_stride,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Choose a row's token from the results of `summarize_kernel`, keep it as its request's last one, and count it.

    `token_ids` [rows] gets NO_TOKEN where there is none. `listed` [rows, CHUNKS] is scratch memory. Without
    `last_token_ids`, the token is neither kept nor counted.
    """
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.arange(0, PADDED_CHUNKS)
    summaries += row * (3 * CHUNKS)
    winners += row * CHUNKS
    await_inputs(PDL)
    maxima = tl.load(summaries + chunk, chunk < CHUNKS, -INF)
    request = tl.load(rows + row)
    length = tl.load(rows + rows_stride + row).to(tl.int32)
    params = params_table + request * NUM_PARAMS
    scale = _load_float(params + INVERSE_TEMPERATURE) * LOG2E
    highest, highest_chunk = tl.max(maxima, 0, return_indices=True)

    token = tl.full((), NO_TOKEN, tl.int32)
    if scale == 0:
        if highest < INF:
            token = tl.load(winners + highest_chunk)
    elif tl.abs(highest) < INF:
        best = tl.load(summaries + CHUNKS + chunk, chunk < CHUNKS, -INF) + (maxima - highest) * scale
        if _truncates(params):
            scores += row * (CHUNKS * CHUNK)
            listed += row * CHUNKS
            masses = summaries + 2 * CHUNKS
            token = _draw_truncated(
                params, length, scores, masses, winners, listed, maxima, best, highest, scale, CHUNK, CHUNKS, TILE
            )
        else:
            token = tl.load(winners + tl.argmax(best, 0))

    tl.store(token_ids + row, token)
    if last_token_ids is not None:
        token = tl.maximum(token, 0)
        tl.store(last_token_ids + request, token)
        if tl.load(params + HAS_TOKEN_STATE) != 0:
            own_state = token_state + request * VOCAB + token
            before = tl.load(own_state)
            tl.store(own_state, before + ONE_COUNT, (before >> COUNT_SHIFT) < MAX_COUNT)
