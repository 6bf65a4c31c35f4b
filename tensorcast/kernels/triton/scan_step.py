"""A scan that takes one token at a time, with the state in registers. Decode runs on it, and so does all of fp32."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import await_inputs
from tensorcast.kernels.triton.scan_gates import NORM_EPS, Gates, load_gates
from tensorcast.kernels.triton.sequences import (
    BATCH_ARGUMENTS,
    Batch,
    count_sequences,
    find_slots,
    find_tokens,
    is_within,
)


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "clamped"])
def scan_step_kernel(
    q,
    k,
    v,
    out,
    initial,
    final,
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
    q_t,
    q_h,
    k_t,
    k_h,
    v_t,
    v_h,
    initial_s,
    initial_h,
    initial_v: tl.constexpr,
    initial_k: tl.constexpr,
    final_s,
    final_h,
    final_v: tl.constexpr,
    final_k: tl.constexpr,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    A_IS_LOG: tl.constexpr,
    BETA_SIGMOID: tl.constexpr,
    KIND: tl.constexpr,
    PREFILLS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
):
    """Advance BLOCK_V rows of one head's state S [V, K] over a sequence, and store out [tokens, HEADS, V].

        S = decay S;  u = strength (v - S k);  S += u k^T;  out = scale S q + skip v

    Without `beta` the term S k is left out, which gives Mamba 2's scan. GROUP heads share q and k. Everything is fp32,
    and only `out` is rounded. `final` may be `initial`. If the grid has fewer sequences than the launch, a program
    takes several in turn. In "runs", the state is stored after every token.
    """
    BLOCKS: tl.constexpr = triton.cdiv(V, BLOCK_V)
    rows = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    head = (tl.program_id(0) // BLOCKS % HEADS).to(tl.int64)
    cols = tl.arange(0, triton.next_power_of_2(K))
    in_rows = is_within(rows, V, BLOCK_V)
    in_state = in_rows[:, None] & (cols < K)[None, :]
    q += head // GROUP * q_h
    k += head // GROUP * k_h
    v += head * v_h
    out += head * V
    batch = Batch(read_slots, write_slots, positions, query_start_loc, sequences, tokens)
    gates = Gates(dt, a, dt_bias, beta, clamped, dt_t, dt_h, beta_t, beta_h, beta_scale, dt_min, dt_max)
    await_inputs(PDL)

    count = count_sequences(batch, KIND, PREFILLS)
    for sequence in range(tl.program_id(0) // (HEADS * BLOCKS), count, tl.num_programs(0) // (HEADS * BLOCKS)):
        start, length, padded = find_tokens(batch, sequence, KIND)
        read, write = find_slots(batch, sequence, start, padded, KIND)
        if initial is None:
            state = tl.zeros(in_state.shape, tl.float32)
        else:
            source = initial + (read * initial_s + head * initial_h)
            source += rows[:, None] * initial_v + cols[None, :] * initial_k
            state = tl.load(source, tl.where(read >= 0, in_state, False), 0.0).to(tl.float32)

        for offset in range(length):
            token = start + offset
            log_decay, strength = load_gates(gates, token, head, offset < length, SOFTPLUS, A_IS_LOG, BETA_SIGMOID)
            # These have one axis. With two, Triton would move the whole state into their layout.
            value = tl.load(v + token * v_t + rows, in_rows, 0.0).to(tl.float32)
            query = tl.load(q + token * q_t + cols, cols < K, 0.0).to(tl.float32)
            key = tl.load(k + token * k_t + cols, cols < K, 0.0).to(tl.float32)
            if NORMALIZE:
                query *= tl.rsqrt(tl.sum(query * query) + NORM_EPS)
                key *= tl.rsqrt(tl.sum(key * key) + NORM_EPS)
            state *= tl.exp(log_decay)
            update = value
            if beta is not None:
                update -= tl.sum(state * key[None, :], 1)
            state += (update * strength)[:, None] * key[None, :]
            result = tl.sum(state * query[None, :], 1) * scale
            if skip is not None:
                result += tl.load(skip + head).to(tl.float32) * value
            tl.store(out + token * (HEADS * V) + rows, result, in_rows)
            if KIND == "runs":
                _, own_slot = find_slots(batch, sequence, token, padded, KIND)
                own = final + (own_slot * final_s + head * final_h)
                own += rows[:, None] * final_v + cols[None, :] * final_k
                tl.store(own, state, tl.where(own_slot >= 0, in_state, False))

        if KIND == "prefills":
            for offset in range(length, padded):
                tl.store(out + (start + offset) * (HEADS * V) + rows, 0.0, in_rows)
        if KIND != "runs":
            tl.debug_barrier()  # in a small tile, several warps load the element that one of them stores
            target = final + (write * final_s + head * final_h) + (rows[:, None] * final_v + cols[None, :] * final_k)
            tl.store(target, state, tl.where(write >= 0, in_state, False))
