"""Dispatch and combine for expert parallelism: order tokens for the all-to-all, and sum what comes back."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tensorcast.config.formats import QuantFormat
from tensorcast.ops import codes
from tensorcast.ops.common import widen
from tensorcast.ops.registry import InputSource, Traits, define
from tensorcast.ops.tokens import wanted_by

ALIGNMENT = 16  # bytes
PLAIN = Traits(needs_no_kernel=True)  # these ops are a few copies


def padded_bytes(part: Tensor) -> int:
    """Return the bytes that a row of a matrix takes in the result of `pack_rows`."""
    return -(-int(part.shape[1]) * part.itemsize // ALIGNMENT) * ALIGNMENT


def _like_packed(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].new_empty((parts[0].shape[0], sum(map(padded_bytes, parts))), dtype=torch.uint8)


def _pack_inputs(draw: InputSource) -> Iterator[tuple[object, ...]]:
    yield ([draw(5, 32), draw(5, 8).float(), draw(5, 2).long()],)


@define(_like_packed, traits=PLAIN, test_inputs=_pack_inputs)
def pack_rows(parts: Sequence[Tensor]) -> Tensor:
    """Put the bytes of several matrices side by side, each aligned, so that one collective carries them all."""
    packed = _like_packed(parts)
    start = 0
    for part in parts:
        packed.view(part.dtype).narrow(1, start // part.itemsize, part.shape[1]).copy_(part)
        start += padded_bytes(part)
    return packed


def _like_dispatched(rows: Tensor, ids: Tensor, edges: Sequence[int], sent: Sequence[int]) -> tuple[Tensor, Tensor]:
    return rows.new_empty((sum(sent), rows.shape[1])), rows.new_empty(sum(sent), dtype=torch.int64)


def _dispatch_inputs(draw: InputSource) -> Iterator[tuple[object, ...]]:
    """Yield three tokens for two ranks with two experts each: sent by their routes, and sent to every rank."""
    ids = torch.tensor([[0, 1], [1, 2], [2, 3]], device=draw.device)
    for sent in [2, 2], [3, 3]:
        yield draw(3, 16), ids, [0, 2, 4], sent


@define(_like_dispatched, traits=PLAIN, test_inputs=_dispatch_inputs)
def dispatch(rows: Tensor, ids: Tensor, edges: Sequence[int], sent: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the rows for each rank in turn, and the token that each row is.

    Rank i holds the experts from `edges[i]`, and gets `sent[i]` rows, as `tokens.dispatch_sizes` found.
    """
    if min(sent) == len(rows):
        tokens = torch.arange(len(rows), device=rows.device).repeat(len(sent))
    else:
        tokens = wanted_by(ids, edges).nonzero()[:, 1].contiguous()
    return rows.index_select(0, tokens), tokens


def _combine_inputs(draw: InputSource) -> Iterator[tuple[object, ...]]:
    for rows, ids, edges, sent in _dispatch_inputs(draw):
        yield *dispatch(rows, ids, edges, sent), sent, ids


@define(lambda y, tokens, sent, ids: y.new_empty((ids.shape[0], y.shape[1])), traits=PLAIN, test_inputs=_combine_inputs)
def combine(y: Tensor, tokens: Tensor, sent: Sequence[int], ids: Tensor) -> Tensor:
    """Sum each token's results over the ranks that `dispatch` sent it to, in fp32 and in the order of the ranks."""
    if min(sent) == len(ids):
        return y.unflatten(0, (len(sent), len(ids))).sum(0)
    total = widen(y.new_zeros((len(ids), y.shape[1])))
    for part, places in zip(y.split(list(sent)), tokens.split(list(sent)), strict=True):
        total.index_add_(0, places, widen(part))
    return total.to(y.dtype)


@define(lambda x, scales, group, dtype: x.new_empty(x.shape, dtype=dtype))
def dequantize_rows(x: Tensor, scales: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    """Multiply FP8 codes [tokens, K] by the scales of their groups of columns."""
    return (x.float() * codes.spread(scales, QuantFormat("fp8", 1, group), 0, x.shape[1])).to(dtype).contiguous()
