"""A scan over chunks of tokens on tensor cores, in two kernels. `scan_step_kernel` gives the recurrence.

Take a chunk's tokens as the rows of Q, K and V, and let S be the state before it. With G[i] the decay from the chunk's
start through token i, and D[i, j] = G[i] / G[j] for j <= i and otherwise 0, the recurrence unrolls to

    U = T (V - diag(G) K S^T)        where T = (I + diag(beta) strictly_lower(D * K K^T))^-1 diag(beta)
    out = diag(G) Q S^T + P U        where P = D * Q K^T
    S = G[-1] S + U^T diag(D[-1]) K

In Mamba 2's scan T is the diagonal matrix of the time steps, and U does not depend on S. T and P never do, so the first
kernel computes them for all chunks at once. The second walks each sequence's chunks with S in registers, so no
intermediate state reaches memory. Queries and keys are multiplied as they are stored, and their L2 norms join the
factors. Sums and S are fp32. Each operand of a product is rounded to the compute dtype.
"""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import HAS_PTX, LOG2E, await_inputs, await_inputs_for_both
from tensorcast.kernels.triton.scan_gates import NORM_EPS, Gates, load_gates
from tensorcast.kernels.triton.sequences import (
    BATCH_ARGUMENTS,
    Batch,
    count_sequences,
    find_chunk,
    find_slots,
    find_tokens,
    first_chunk,
    is_within,
)

# The rows of `factors` [chunks, heads, FACTORS, CHUNK], which scale each token's column of a product.
QUERY_FACTOR = tl.constexpr(0)  # of S q
WRITE_FACTOR = tl.constexpr(1)  # of u k^T
KEY_FACTOR = tl.constexpr(2)  # of S k
CHUNK_DECAY = tl.constexpr(3)  # one number: G[-1]
FACTORS = tl.constexpr(4)
# A token that keeps less of the state than 2 to this power keeps nothing that 16 bits could show. The bound keeps the
# sums of the logs small, so that their differences stay accurate after such a token.
MIN_LOG2_DECAY = tl.constexpr(-40.0)


@triton.jit
def _inverse_norms(x):
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + NORM_EPS)


@triton.jit
def _add_and_keep(earlier_log, earlier_strength, log, strength):
    return earlier_log + log, strength


@triton.jit
def _sum_logs(log_decay, strength):
    """Return the running sum of the logs, and the strengths as they are.

    On a GPU those pass through the scan too. Otherwise each thread would compute them anew for each of its columns.
    """
    if HAS_PTX:
        logs, strength = tl.associative_scan((log_decay, strength), 0, _add_and_keep)
    else:
        logs = tl.cumsum(log_decay, 0)  # the interpreter takes long over any other scan
    return logs, strength


@triton.jit
def _invert(lower, CHUNK: tl.constexpr):
    """Return (I - L)^-1, where L is the part of `lower` below the diagonal. `lower` is 0 above it.

    The inverses X of two neighbouring blocks on the diagonal give that of the block of twice their size, whose corner
    is X2 L21 X1. So every intermediate is a part of the result. The series I + L + L^2 ... needs as many products, and
    its terms reach 1e17 before they cancel if the keys are alike.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, lower, 0.0)).to(lower.dtype)
    for level in tl.static_range(1, CHUNK.bit_length() - 1):
        corners = tl.where((i >> level) ^ 1 == j >> level, tl.dot(inverse, lower).to(lower.dtype), 0.0)
        inverse += tl.dot(corners, inverse).to(lower.dtype)
    return inverse


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "clamped"])
def chunk_matrices_kernel(
    q,
    k,
    scores,
    inverses,
    factors,
    skip,
    dt,
    a,
    dt_bias,
    beta,
    clamped,
    dt_t,
    dt_h,
    beta_t,
    beta_h,
    beta_scale,
    dt_min,
    dt_max,
    read_slots,
    write_slots,
    positions,
    query_start_loc,
    sequences,
    tokens,
    q_t: tl.constexpr,
    q_h,
    k_t: tl.constexpr,
    k_h,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    A_IS_LOG: tl.constexpr,
    BETA_SIGMOID: tl.constexpr,
    KIND: tl.constexpr,
    PREFILLS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
):
    """Store P in `scores` and T in `inverses`, both [chunks, HEADS, CHUNK, CHUNK], and the tokens' factors.

    A program takes one chunk for BLOCK_H heads that share their queries and keys. For Mamba 2, P includes the time
    steps and the skip connection, and there is no T. With normalized keys T's entries are small, and it is inverted in
    fp16. Otherwise it is inverted in TF32, which has the same precision.
    """
    chunk = tl.program_id(0) // (HEADS // BLOCK_H)
    first_head = (tl.program_id(0) % (HEADS // BLOCK_H) * BLOCK_H).to(tl.int64)
    batch = Batch(read_slots, write_slots, positions, query_start_loc, sequences, tokens)
    gates = Gates(dt, a, dt_bias, beta, clamped, dt_t, dt_h, beta_t, beta_h, beta_scale, dt_min, dt_max)
    await_inputs_for_both(PDL)
    sequence, offset = find_chunk(batch, chunk, KIND, PREFILLS, CHUNK)
    start, length, padded = find_tokens(batch, sequence, KIND)
    if offset >= padded:
        return

    lane = tl.arange(0, CHUNK)
    i = lane[:, None]
    j = lane[None, :]
    cols = tl.arange(0, max(triton.next_power_of_2(K), 16))[None, :]
    start += offset
    live = lane < length - offset
    in_tile = live[:, None] & (cols < K)
    queries = tl.load(q + (start * q_t + first_head // GROUP * q_h) + (i * q_t + cols), in_tile, 0.0)
    keys = tl.load(k + (start * k_t + first_head // GROUP * k_h) + (i * k_t + cols), in_tile, 0.0)
    query_scale = tl.full((CHUNK,), 1.0, tl.float32) * scale
    key_scale = tl.full((CHUNK,), 1.0, tl.float32)
    if NORMALIZE:
        query_scale *= _inverse_norms(queries)
        key_scale = _inverse_norms(keys)
    query_keys = tl.dot(queries, tl.trans(keys)) * query_scale[:, None] * key_scale[None, :]
    if inverses is not None:
        key_keys = tl.dot(keys, tl.trans(keys)) * -key_scale[:, None] * key_scale[None, :]

    for index in tl.range(BLOCK_H, num_stages=1):
        head = first_head + index
        tile = chunk.to(tl.int64) * HEADS + head
        log_decay, strength = load_gates(gates, start + lane, head, live, SOFTPLUS, A_IS_LOG, BETA_SIGMOID)
        log_decay *= LOG2E
        log_decay = tl.where(log_decay < MIN_LOG2_DECAY, MIN_LOG2_DECAY, log_decay)
        logs, strength = _sum_logs(log_decay, strength)
        last_log = tl.sum(tl.where(lane == CHUNK - 1, logs, 0.0))
        decays = tl.exp2(tl.where(i >= j, logs[:, None] - logs[None, :], float("-inf")))
        head_scores = query_keys * decays
        write_factor = key_scale * tl.exp2(last_log - logs)
        head_factors = factors + tile * (FACTORS * CHUNK)
        if inverses is None:
            write_factor *= strength
            head_scores *= strength[None, :]
            if skip is not None:
                head_scores += tl.where(i == j, tl.load(skip + head).to(tl.float32), 0.0)
        tl.store(scores + tile * (CHUNK * CHUNK) + (i * CHUNK + j), head_scores)
        tl.store(head_factors + QUERY_FACTOR * CHUNK + lane, query_scale * tl.exp2(logs))
        tl.store(head_factors + WRITE_FACTOR * CHUNK + lane, write_factor)
        tl.store(head_factors + CHUNK_DECAY * CHUNK, tl.exp2(last_log))
        if inverses is not None:
            tl.store(head_factors + KEY_FACTOR * CHUNK + lane, -key_scale * tl.exp2(logs))
            lower = key_keys * decays * strength[:, None]
            if NORMALIZE:
                lower = lower.to(tl.float16)
            inverse = _invert(lower, CHUNK).to(tl.float32) * strength[None, :]
            tl.store(inverses + tile * (CHUNK * CHUNK) + (i * CHUNK + j), inverse)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def chunk_scan_kernel(
    q,
    k,
    v,
    out,
    initial,
    final,
    scores,
    inverses,
    factors,
    read_slots,
    write_slots,
    positions,
    query_start_loc,
    sequences,
    tokens,
    q_t: tl.constexpr,
    q_h,
    k_t: tl.constexpr,
    k_h,
    v_t: tl.constexpr,
    v_h,
    initial_s,
    initial_h,
    initial_v: tl.constexpr,
    initial_k: tl.constexpr,
    final_s,
    final_h,
    final_v: tl.constexpr,
    final_k: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KIND: tl.constexpr,
    PREFILLS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """Advance BLOCK_V rows of one head's state [V, K] over a sequence's chunks, and store out [tokens, HEADS, V].

    All products are transposed, so that whatever depends on the state is a left operand, which a tensor core takes
    from registers. The grid is that of `scan_step_kernel`. Padding loads as zeros, and so its results are zeros.

    It must directly follow `chunk_matrices_kernel`, during which it finds its first sequence and loads the state.
    """
    BLOCKS: tl.constexpr = triton.cdiv(V, BLOCK_V)
    dtype: tl.constexpr = v.dtype.element_ty
    rows = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    head = (tl.program_id(0) // BLOCKS % HEADS).to(tl.int64)
    cols = tl.arange(0, max(triton.next_power_of_2(K), 16))[None, :]
    lane = tl.arange(0, CHUNK)
    i = lane[:, None]
    in_rows = is_within(rows, V, BLOCK_V)
    in_state = in_rows[:, None] & (cols < K)
    q += head // GROUP * q_h
    k += head // GROUP * k_h
    v += head * v_h
    out += head * V
    batch = Batch(read_slots, write_slots, positions, query_start_loc, sequences, tokens)

    count = count_sequences(batch, KIND, PREFILLS)
    for sequence in range(tl.program_id(0) // (HEADS * BLOCKS), count, tl.num_programs(0) // (HEADS * BLOCKS)):
        start, length, padded = find_tokens(batch, sequence, KIND)
        read, write = find_slots(batch, sequence, start, padded, KIND)
        first_tile = first_chunk(batch, sequence, start, KIND, CHUNK) * HEADS + head
        if initial is None:
            state = tl.zeros(in_state.shape, tl.float32)
        else:
            source = initial + (read * initial_s + head * initial_h) + (rows[:, None] * initial_v + cols * initial_k)
            state = tl.load(source, tl.where(read >= 0, in_state, False), 0.0, cache_modifier=".cg").to(tl.float32)
        await_inputs(PDL)

        for chunk in tl.range(tl.cdiv(padded, CHUNK), num_stages=STAGES):
            token = start + chunk * CHUNK
            tile = first_tile + chunk * HEADS
            live = i < length - chunk * CHUNK
            square = i * CHUNK + lane[None, :]
            head_factors = factors + tile * (FACTORS * CHUNK)
            keys = tl.load(k + token * k_t + (i * k_t + cols), live & (cols < K), 0.0)
            queries = tl.load(q + token * q_t + (i * q_t + cols), live & (cols < K), 0.0)
            values = tl.trans(tl.load(v + token * v_t + (i * v_t + rows[None, :]), live & in_rows[None, :], 0.0))

            # Each factor is loaded just before its use. Held together, they would not fit the registers.
            rounded_state = state.to(dtype)
            if inverses is not None:
                recalled = tl.dot(rounded_state, tl.trans(keys))
                recalled = (recalled * tl.load(head_factors + KEY_FACTOR * CHUNK + lane)[None, :]).to(dtype)
            result = tl.dot(rounded_state, tl.trans(queries))
            result *= tl.load(head_factors + QUERY_FACTOR * CHUNK + lane)[None, :]
            updates = values
            if inverses is not None:
                inverse = tl.trans(tl.load(inverses + tile * (CHUNK * CHUNK) + square))
                updates = tl.dot(recalled, inverse, tl.dot(values, inverse))
            result = tl.dot(updates.to(dtype), tl.trans(tl.load(scores + tile * (CHUNK * CHUNK) + square)), result)
            written = updates.to(tl.float32) * tl.load(head_factors + WRITE_FACTOR * CHUNK + lane)[None, :]
            state = tl.dot(written.to(dtype), keys, state * tl.load(head_factors + CHUNK_DECAY * CHUNK))
            in_result = (i < padded - chunk * CHUNK) & in_rows[None, :]
            results = out + token * (HEADS * V) + (i * (HEADS * V) + rows[None, :])
            tl.store(results, tl.trans(result.to(dtype)), in_result)

        tl.debug_barrier()  # as in `scan_step_kernel`
        target = final + (write * final_s + head * final_h) + (rows[:, None] * final_v + cols * final_k)
        tl.store(target, state, tl.where(write >= 0, in_state, False))
    await_inputs(PDL)  # even without a sequence, because later kernels take this one's end for that of the first
