"""All-reduce, all-gather, reduce-scatter and all-to-all, over a group of ranks that lie `stride` apart.

Ranks may bring different sizes. An op pads them for the exchange, and its result has no padding. Each op has a `begin_`
function that starts the exchange and returns a function that waits for the result, so that compute can overlap it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorcast.distributed.groups import group
from tensorcast.ops.common import like_first
from tensorcast.ops.registry import InputSource, Traits, define, op_spec

Pending = Callable[[], Tensor]


def as_bytes(x: Tensor) -> Tensor:
    """View a tensor as bytes. Backends lack some dtypes, and moving values needs none."""
    return x.view(-1).view(torch.uint8) if x.numel() else x.new_empty(0, dtype=torch.uint8)


def _resized(x: Tensor, dim: int, size: int) -> tuple[int, ...]:
    """Return x's shape with another size along `dim`."""
    return *x.shape[:dim], size, *x.shape[dim + 1 :]


def _begin(kind: str, size: int, stride: int, out: Tensor, x: Tensor, overlap: bool, then: Pending) -> Pending:
    """Start an exchange, unless it is empty, on which all ranks of a group agree. `then` makes the op's result."""
    wait = group(size, stride, x.device).start(kind, out, x, overlap) if out.numel() else lambda: None

    def finish() -> Tensor:
        wait()
        return then()

    return finish


def begin_all_reduce(x: Tensor, group_size: int, overlap: bool = False, in_place: bool = False) -> Pending:
    total = x if in_place and x.is_contiguous() else x.clone(memory_format=torch.contiguous_format)
    return _begin("all_reduce", group_size, 1, total, total, overlap, lambda: total)


def begin_all_gather(x: Tensor, dim: int, sizes: Sequence[int], stride: int = 1, overlap: bool = False) -> Pending:
    own = x.contiguous()
    if x.shape[dim] < max(sizes):
        own = x.new_empty(_resized(x, dim, max(sizes)))
        own.narrow(dim, 0, x.shape[dim]).copy_(x)
    parts = x.new_empty((len(sizes), *own.shape))

    def joined() -> Tensor:
        if min(sizes) == max(sizes):
            return parts.movedim(0, dim).reshape(_resized(x, dim, sum(sizes))).contiguous()
        return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim).contiguous()

    return _begin("all_gather", len(sizes), stride, as_bytes(parts), as_bytes(own), overlap, joined)


def begin_reduce_scatter(x: Tensor, dim: int, sizes: Sequence[int], index: int, overlap: bool = False) -> Pending:
    out = x.new_empty(_resized(x, dim, max(sizes)))
    if min(sizes) == max(sizes):
        parts = x.unflatten(dim, (len(sizes), sizes[0])).movedim(dim, 0).contiguous()
    else:
        parts = x.new_zeros((len(sizes), *out.shape))
        for padded, part in zip(parts, x.split(list(sizes), dim), strict=True):
            padded.narrow(dim, 0, part.shape[dim]).copy_(part)

    def unpadded() -> Tensor:
        return out.narrow(dim, 0, sizes[index]).contiguous()

    return _begin("reduce_scatter", len(sizes), 1, out.view(-1), parts.view(-1), overlap, unpadded)


def begin_all_to_all(
    x: Tensor, sent: Sequence[int], received: Sequence[int], stride: int = 1, overlap: bool = False
) -> Pending:
    out = x.new_empty(_resized(x, 0, sum(received)))
    row_bytes = math.prod(x.shape[1:]) * x.itemsize
    splits = [[count * row_bytes for count in counts] for counts in (received, sent)]
    wait = group(len(sent), stride, x.device).start(
        "all_to_all", as_bytes(out), as_bytes(x.contiguous()), overlap, splits
    )

    def finish() -> Tensor:
        wait()
        return out

    return finish


def _pair_inputs(shape: tuple[int, ...], *rest: object) -> Callable[[InputSource], Iterator[tuple[object, ...]]]:
    """Make the test inputs of a collective: one call that both ranks of a pair can make."""

    def inputs(draw: InputSource) -> Iterator[tuple[object, ...]]:
        yield draw(*shape), *rest

    return inputs


@define(like_first, traits=Traits(begin=begin_all_reduce), test_inputs=_pair_inputs((3, 8), 2))
def all_reduce(x: Tensor, group_size: int) -> Tensor:
    """Sum x over the group."""
    return begin_all_reduce(x, group_size)()


@define(
    lambda x, dim, sizes, stride=1: x.new_empty(_resized(x, dim, sum(sizes))),
    traits=Traits(begin=begin_all_gather),
    test_inputs=_pair_inputs((3, 8), 1, [8, 8], 1),
)
def all_gather(x: Tensor, dim: int, sizes: Sequence[int], stride: int = 1) -> Tensor:
    """Join the ranks' tensors along `dim`, where the group's rank i brings `sizes[i]`."""
    return begin_all_gather(x, dim, sizes, stride)()


@define(
    lambda x, dim, sizes, index: x.new_empty(_resized(x, dim, sizes[index])),
    traits=Traits(begin=begin_reduce_scatter),
    test_inputs=_pair_inputs((6, 8), 0, [3, 3], 0),
)
def reduce_scatter(x: Tensor, dim: int, sizes: Sequence[int], index: int) -> Tensor:
    """Sum x over the group, cut the sum along `dim` into `sizes`, and return this rank's part, number `index`."""
    return begin_reduce_scatter(x, dim, sizes, index)()


@define(
    lambda x, sent, received, stride=1: x.new_empty(_resized(x, 0, sum(received))),
    traits=Traits(begin=begin_all_to_all),
    test_inputs=_pair_inputs((6, 8), [3, 3], [3, 3], 1),
)
def all_to_all(x: Tensor, sent: Sequence[int], received: Sequence[int], stride: int = 1) -> Tensor:
    """Send the next `sent[i]` rows of x to the group's rank i, and get the next `received[i]` rows of the result."""
    return begin_all_to_all(x, sent, received, stride)()


def group_of(op: object, args: Sequence[Any]) -> tuple[int, int]:
    """Return the size and the stride of the group that a collective with these arguments runs over."""
    named = dict(zip(op_spec(op).argument_names, args, strict=False))
    if "group_size" in named:
        return named["group_size"], 1
    if "stages" in named:
        return named["stages"], named["stride"]
    per_rank = named["sizes"] if "sizes" in named else named["sent"]
    return len(per_rank), named.get("stride", 1)
