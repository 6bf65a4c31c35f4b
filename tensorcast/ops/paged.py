"""Attention over a paged KV cache. A step's tokens lie in one row, and a layer's cache is [1, heads, slots, D]."""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from tensorcast.ops.arguments import OpArgs, T
from tensorcast.ops.attention import (
    AttentionArgs,
    LatentAttentionArgs,
    LatentProjection,
    attend,
    attend_to_latent,
    like_attention,
    like_latent,
)
from tensorcast.ops.registry import InputSource, Traits, define
from tensorcast.utils.errors import TensorcastError

PREFILL_MULTIPLE = (
    32  # a step's prefills are padded to a multiple of this, so that steps share binaries and CUDA graphs
)

run_length: ContextVar[int] = ContextVar("run_length", default=1)


@contextlib.contextmanager
def decode_runs(length: int) -> Iterator[None]:
    """Promise the kernels that a step has only decodes, and that each `length` consecutive ones are of one request.

    Attention then reads a request's keys once for its whole run. In a recurrent op, each token of a run must start from
    the slot that the one before it writes, and none may write the slot that the run starts from.
    """
    token = run_length.set(length)
    try:
        yield
    finally:
        run_length.reset(token)


class Pages(NamedTuple, Generic[T]):
    """Says which slots of the cache each token of a step attends to.

    Token t belongs to request r = req_indices[t], and sees its positions from first_positions[t] to positions[t].
    Position p lies in slot block_tables[r, p // block_size] * block_size + p % block_size.
    """

    block_tables: T
    req_indices: T
    first_positions: T
    positions: T
    # [0, number of decodes, end of the first prefill, ...]. The decodes come first, and each may be of another
    # request. Each prefill is consecutive tokens of one request. The last entry is the number of tokens. A step
    # with prefills has no more decodes than `block_tables` has rows.
    query_start_loc: T
    block_size: int


@dataclass(slots=True)
class PagedMaskArgs(OpArgs, Generic[T]):
    """The arguments of `paged_mask`."""

    pages: Pages[T]
    slots: int  # in the whole cache
    dtype: torch.dtype


@dataclass(slots=True)
class PagedBiasArgs(OpArgs, Generic[T]):
    """The arguments of `paged_bias`."""

    table: T  # [..., positions], with an entry for each position that the block tables have room for
    pages: Pages[T]
    slots: int


@dataclass(slots=True)
class PagedAttentionArgs(OpArgs, Generic[T]):
    """The arguments of `paged_attention`: those of `attention`, with pages in place of a mask."""

    q: T
    k: T
    v: T
    pages: Pages[T]
    scale: float
    softcap: float = 0.0
    k_scales: T | None = None
    v_scales: T | None = None
    sinks: T | None = None
    key_bias: T | None = None  # [1, H, 1, positions]: by a key's position, and not by its slot

    @property
    def caches(self) -> tuple[T, T]:
        return self.k, self.v

    @property
    def cache_scales(self) -> tuple[T | None, T | None]:
        return self.k_scales, self.v_scales


@dataclass(slots=True)
class PagedLatentAttentionArgs(OpArgs, Generic[T]):
    """The arguments of `paged_latent_attention`: those of `latent_attention`, with pages in place of a mask."""

    q: T
    latent: T
    k_rope: T
    pages: Pages[T]
    scale: float
    q_rope: T
    latent_scales: T | None
    rope_scales: T | None
    projection: LatentProjection[T]

    @property
    def caches(self) -> tuple[T, T]:
        return self.latent, self.k_rope

    @property
    def cache_scales(self) -> tuple[T | None, T | None]:
        return self.latent_scales, self.rope_scales


def segments(pages: Pages[Tensor]) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield, for each decode and each prefill: its tokens, the slots that they read, and its mask over those slots."""
    _, decodes, *prefill_ends = pages.query_start_loc.tolist()
    if prefill_ends and decodes > len(pages.block_tables):  # the kernel's grid would not cover them
        raise TensorcastError(f"a step with prefills has {decodes} decodes for {len(pages.block_tables)} requests")
    req_indices = pages.req_indices.tolist()
    first_positions = pages.first_positions.tolist()
    positions = pages.positions.tolist()
    for start, stop in itertools.pairwise([*range(decodes + 1), *prefill_ends]):
        if start >= stop:
            continue
        tokens = slice(start, stop)
        keys = torch.arange(min(first_positions[tokens]), max(positions[tokens]) + 1, device=pages.block_tables.device)
        blocks = pages.block_tables[req_indices[start], keys // pages.block_size].long()
        slots = blocks * pages.block_size + keys % pages.block_size
        mask = (keys >= pages.first_positions[tokens, None]) & (keys <= pages.positions[tokens, None])
        yield tokens, slots, mask[None, None]


def _gather(cache: Tensor, slots: Tensor) -> Tensor:
    """Read some slots of a cache. Codes are read as bytes, because `index_select` lacks FP8."""
    return (cache.view(torch.uint8) if cache.itemsize == 1 else cache).index_select(2, slots).view(cache.dtype)


def _gather_scales(scales: Tensor | None, slots: Tensor) -> Tensor | None:
    return None if scales is None else _gather(scales, slots)


def _like_mask(args: PagedMaskArgs[Tensor]) -> Tensor:
    return args.pages.block_tables.new_empty((1, 1, args.pages.req_indices.shape[0], args.slots), dtype=args.dtype)


def _example_pages(draw: InputSource) -> Pages[Tensor]:
    """Return a step with one decode, which has a sliding window, and one prefill of three tokens."""
    rows = [[2, 0], [1, 3]], [0, 1, 1, 1], [2, 0, 0, 0], [5, 2, 3, 4], [0, 1, 4]
    return Pages._make([*(torch.tensor(row, device=draw.device) for row in rows), 4])


def _mask_inputs(draw: InputSource) -> Iterator[tuple[object, ...]]:
    for dtype in torch.bool, draw.dtype:
        yield PagedMaskArgs(_example_pages(draw), 16, dtype).flat()


def _bias_inputs(draw: InputSource) -> Iterator[tuple[object, ...]]:
    yield PagedBiasArgs(draw(3, 1, 8), _example_pages(draw), 16).flat()


def _like_bias(args: PagedBiasArgs[Tensor]) -> Tensor:
    return args.table.new_empty((*args.table.shape[:-1], args.slots))


def _by_position(table: Tensor, pages: Pages[Tensor], tokens: slice, count: int) -> Tensor:
    """Return a table's entries for the `count` keys of a segment."""
    return table.narrow(-1, int(pages.first_positions[tokens].min()), count)


@define(_like_bias, traits=Traits(body_syncs=True), test_inputs=_bias_inputs)
def paged_bias(args: PagedBiasArgs[Tensor]) -> Tensor:
    """Lay a bias by key position out by slot, [..., slots], for attention over a whole cache. Other slots get 0."""
    out = _like_bias(args).zero_()
    for tokens, slots, _ in segments(args.pages):
        out[..., slots] = _by_position(args.table, args.pages, tokens, len(slots))
    return out


@define(_like_mask, traits=Traits(body_syncs=True), test_inputs=_mask_inputs)
def paged_mask(args: PagedMaskArgs[Tensor]) -> Tensor:
    """Build the mask [1, 1, T, slots], boolean or additive, with which attention over a whole cache reads the pages."""
    is_live = torch.zeros_like(_like_mask(args), dtype=torch.bool)
    for tokens, slots, mask in segments(args.pages):
        is_live[:, :, tokens, slots] = mask
    if args.dtype == torch.bool:
        return is_live
    return torch.zeros_like(is_live, dtype=args.dtype).masked_fill(~is_live, -torch.inf)


@define(lambda args: like_attention(args.q, args.v.shape[-1]), traits=Traits(category="attention", body_syncs=True))
def paged_attention(args: PagedAttentionArgs[Tensor]) -> Tensor:
    """Compute `attention` under a `paged_mask`, and read only the slots that each request holds."""
    out = like_attention(args.q, args.v.shape[-1])
    bias = args.key_bias
    for tokens, slots, mask in segments(args.pages):
        segment = AttentionArgs(
            q=args.q[:, :, tokens],
            k=_gather(args.k, slots),
            v=_gather(args.v, slots),
            mask=mask,
            spans=None,
            scale=args.scale,
            causal=False,
            softcap=args.softcap,
            k_scales=_gather_scales(args.k_scales, slots),
            v_scales=_gather_scales(args.v_scales, slots),
            sinks=args.sinks,
            key_bias=None if bias is None else _by_position(bias, args.pages, tokens, len(slots)),
        )
        out[:, :, tokens] = attend(segment)
    return out


@define(
    lambda args: like_latent(args.q, args.projection),
    traits=Traits(category="attention", body_syncs=True, weight_format_arg="format"),
)
def paged_latent_attention(args: PagedLatentAttentionArgs[Tensor]) -> Tensor:
    """Compute `latent_attention` under a `paged_mask`, and read only the slots that each request holds."""
    out = like_latent(args.q, args.projection)
    for tokens, slots, mask in segments(args.pages):
        segment = LatentAttentionArgs(
            q=args.q[:, :, tokens],
            latent=_gather(args.latent, slots),
            k_rope=_gather(args.k_rope, slots),
            mask=mask,
            spans=None,
            scale=args.scale,
            causal=False,
            q_rope=args.q_rope[:, :, tokens],
            latent_scales=_gather_scales(args.latent_scales, slots),
            rope_scales=_gather_scales(args.rope_scales, slots),
            projection=args.projection,
        )
        out[:, :, tokens] = attend_to_latent(segment)
    return out


PAGED = paged_attention, paged_latent_attention


def paged_args(node: Node) -> PagedAttentionArgs[Node] | PagedLatentAttentionArgs[Node]:
    """Read a node that calls either of `PAGED`. Both views have `q`, `pages`, `scale`, `caches` and `cache_scales`."""
    return PagedLatentAttentionArgs.of(node) if node.target is paged_latent_attention else PagedAttentionArgs.of(node)
