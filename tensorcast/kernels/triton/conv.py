"""The short causal convolution of a recurrent layer, which has one filter for each channel."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import activate, await_inputs
from tensorcast.kernels.triton.sequences import (
    BATCH_ARGUMENTS,
    Batch,
    count_sequences,
    find_chunk,
    find_slots,
    find_tokens,
    is_within,
)


@triton.jit
def _load_input(x, x_t, history, has_history, index, length, cols, mask, CHANNELS: tl.constexpr):
    """Load the input at one index of a sequence. Those before its start end at the pointer `history`."""
    row = x + tl.cast(index, tl.int64) * x_t
    exists = (index >= 0) & (index < length)
    if history is not None:
        row = tl.where(index < 0, history + index * CHANNELS, row)
        exists |= (index < 0) & has_history
    return tl.load(row + cols, tl.where(exists, mask, False), 0.0)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def causal_conv_kernel(
    x,
    weight,
    bias,
    out,
    state,
    read_slots,
    write_slots,
    positions,
    query_start_loc,
    sequences,
    tokens,
    x_t: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACT: tl.constexpr,
    KIND: tl.constexpr,
    PREFILLS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute out[t] = ACT(bias + sum over j of weight[:, j] x[t - WIDTH + 1 + j]) in fp32, and round it once.

    A program takes ROWS tokens of one sequence and BLOCK channels. state [slots, WIDTH - 1, CHANNELS] holds the inputs
    before a sequence, and in an engine step it gets the sequence's last ones. ROWS is at least WIDTH - 1 or covers the
    whole sequence, so only the first tile reads the state. That program also writes it, and so no two programs race.
    In "runs", ROWS is 1, and each token writes a slot that no program reads.
    """
    BLOCKS: tl.constexpr = triton.cdiv(CHANNELS, BLOCK)
    cols = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    mask = is_within(cols, CHANNELS, BLOCK)
    batch = Batch(read_slots, write_slots, positions, query_start_loc, sequences, tokens)
    await_inputs(PDL)
    sequence, offset = find_chunk(batch, tl.program_id(0) // BLOCKS, KIND, PREFILLS, ROWS)
    if KIND == "decodes" and query_start_loc is not None:  # noqa: SIM102, as Triton folds only the outer condition
        if sequence >= count_sequences(batch, KIND, PREFILLS):
            return
    start, length, padded = find_tokens(batch, sequence, KIND)
    if offset >= padded:
        return

    # Every load is issued before the first use of any. A thread then holds each input of its channels once.
    x += start * x_t
    history = None
    read = -1
    if state is not None:
        read, write = find_slots(batch, sequence, start, padded, KIND)
        history = state + (read + 1) * ((WIDTH - 1) * CHANNELS)
    taps = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    filters = tl.load(weight + (cols[:, None] * WIDTH + taps), mask[:, None] & (taps < WIDTH), 0.0)
    biases = tl.zeros((BLOCK,), tl.float32)
    if bias is not None:
        biases = tl.load(bias + cols, mask, 0.0).to(tl.float32)
    inputs = ()
    for row in tl.static_range(1 - WIDTH, 0):
        inputs += (_load_input(x, x_t, history, read >= 0, offset + row, length, cols, mask, CHANNELS),)
    for row in tl.static_range(ROWS):
        inputs += (_load_input(x, x_t, None, False, offset + row, length, cols, mask, CHANNELS),)

    weights = ()
    for tap in tl.static_range(WIDTH):
        weights += (tl.sum(tl.where(taps == tap, filters.to(tl.float32), 0.0), 1),)
    out += (start + offset) * CHANNELS
    for row in tl.static_range(ROWS):
        total = biases
        for tap in tl.static_range(WIDTH):
            total += inputs[row + tap].to(tl.float32) * weights[tap]
        result = activate(total, ACT, out.dtype.element_ty)
        if KIND == "prefills":
            result = tl.where(offset + row < length, result, 0.0)
        tl.store(out + row * CHANNELS + cols, result, tl.where(offset + row < padded, mask, False))

    if state is not None and KIND != "batch":
        is_writer = offset == 0
        if KIND == "runs":
            _, write = find_slots(batch, sequence, start + offset, padded, KIND)
            is_writer = offset >= 0
        if is_writer & (write >= 0):
            last = ()
            for row in tl.static_range(1 - WIDTH, 0):
                if KIND != "prefills":
                    last += (inputs[row + WIDTH],)
                else:
                    last += (_load_input(x, x_t, history, read >= 0, length + row, length, cols, mask, CHANNELS),)
            tl.debug_barrier()  # in a small tile, several warps load the element that one of them stores
            for row in tl.static_range(WIDTH - 1):
                tl.store(state + (write * (WIDTH - 1) + row) * CHANNELS + cols, last[row], mask)
