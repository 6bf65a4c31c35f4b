"""Finds the sequences that a recurrent kernel works on, in a row of tokens.

A launch takes one KIND of them: "batch", which is sequences of one length, or an engine step's "decodes" or its
"prefills". Only the device knows how many decodes and prefills a mixed step has, and how long they are. In a step that
verifies drafts, the decodes come in "runs" of one length, and each token leaves its state in a slot of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# The tensors are views of a step's packed inputs, whose alignment changes with its size.
BATCH_ARGUMENTS = "read_slots", "write_slots", "positions", "query_start_loc", "sequences", "tokens"


class Batch(NamedTuple):
    """The tensors are those of `ops.recurrent.Sequences`. A step of only decodes has no `query_start_loc` here."""

    read_slots: tl.tensor | None
    write_slots: tl.tensor | None
    positions: tl.tensor | None
    query_start_loc: tl.tensor | None
    sequences: tl.tensor  # the most that there could be
    tokens: tl.tensor  # of each sequence of a "batch" or of "runs"


@triton.jit
def is_within(index, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Return index < SIZE for one block of indices. If the blocks cover SIZE exactly, the mask is a constant."""
    if SIZE % BLOCK == 0:  # noqa: SIM108
        mask = tl.full((BLOCK,), True, tl.int1)
    else:
        mask = index < SIZE
    return mask


@triton.jit
def count_sequences(batch, KIND: tl.constexpr, PREFILLS: tl.constexpr):
    """Return the number of sequences. Empty prefills after the last real one are left out."""
    if KIND == "prefills":
        index = tl.arange(0, PREFILLS)
        starts = tl.load(batch.query_start_loc + 1 + index, index < batch.sequences, 0)
        stops = tl.load(batch.query_start_loc + 2 + index, index < batch.sequences, 0)
        count = tl.max(tl.where(starts < stops, index + 1, 0))
    elif KIND != "runs" and batch.query_start_loc is not None:
        count = tl.load(batch.query_start_loc + 1).to(tl.int32)
    else:
        count = batch.sequences
    return count


@triton.jit
def find_tokens(batch, sequence, KIND: tl.constexpr):
    """Return a sequence's first token, its length, and its length with the padding that follows it."""
    sequence = tl.cast(sequence, tl.int64)
    if KIND == "prefills":
        start = tl.load(batch.query_start_loc + 1 + sequence).to(tl.int64)
        padded = (tl.load(batch.query_start_loc + 2 + sequence) - start).to(tl.int32)
        first_position = tl.load(batch.positions + start, padded > 0, 1)
        last_position = tl.load(batch.positions + start + padded - 1, padded > 0, 0)
        length = tl.minimum((last_position - first_position + 1).to(tl.int32), padded)
    elif KIND == "decodes":
        start = sequence
        length = 1
        padded = 1
    elif KIND == "runs":  # the step's end may cut the last one short
        start = sequence * batch.tokens
        length = tl.minimum((tl.load(batch.query_start_loc + 1) - start).to(tl.int32), batch.tokens)
        padded = length
    else:
        start = sequence * batch.tokens
        length = batch.tokens
        padded = batch.tokens
    return start, length, padded


@triton.jit
def find_slots(batch, sequence, start, padded, KIND: tl.constexpr):
    """Return the slot that a sequence reads its state from, and the one that it writes to. -1 stands for none."""
    if KIND == "batch":
        read = tl.cast(sequence, tl.int64)
        write = read
    else:
        read = tl.load(batch.read_slots + start, padded > 0, 0).to(tl.int64)
        write = tl.load(batch.write_slots + start, padded > 0, 0).to(tl.int64)
        read = tl.where(read == 0, -1, read)
        write = tl.where(write == 0, -1, write)
    return read, write


@triton.jit
def first_chunk(batch, sequence, start, KIND: tl.constexpr, CHUNK: tl.constexpr):
    """Return the number of a sequence's first chunk of tokens. Each prefill may leave one number unused."""
    if KIND == "prefills":
        chunk = start // CHUNK + sequence
    else:
        chunk = tl.cast(sequence, tl.int64) * tl.cdiv(batch.tokens, CHUNK)
    return chunk


@triton.jit
def find_chunk(batch, chunk, KIND: tl.constexpr, PREFILLS: tl.constexpr, CHUNK: tl.constexpr):
    """Return the sequence that a chunk belongs to, and the chunk's first token within it, which may be past its end."""
    if KIND == "prefills":
        index = tl.arange(0, PREFILLS)
        starts = tl.load(batch.query_start_loc + 1 + index, index < batch.sequences, 0).to(tl.int32)
        firsts = starts // CHUNK + index
        has_begun = (index < batch.sequences) & (firsts <= chunk)
        sequence = tl.max(tl.where(has_begun, index, 0))
        first = tl.max(tl.where(has_begun, firsts, -1))
        offset = tl.where(first < 0, 2**30, (chunk - first) * CHUNK)  # earlier chunks would hold the decodes
    elif KIND == "decodes":
        sequence = chunk
        offset = 0
    else:
        sequence = chunk // tl.cdiv(batch.tokens, CHUNK)
        offset = chunk % tl.cdiv(batch.tokens, CHUNK) * CHUNK
    return sequence, offset
