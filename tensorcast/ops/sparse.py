"""Sparse attention, as in DeepSeek-V3.2: an indexer scores every key, and a token attends only to its top-k keys.

A *selection* [B, T, k] holds the indices of each token's keys, and -1 where it has fewer than k. In a paged step they
are slots of the KV cache, so the attention ops here need no paged form.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic

import torch
import torch.nn.functional as F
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
from tensorcast.ops.common import widen
from tensorcast.ops.paged import Pages, segments
from tensorcast.ops.registry import InputSource, Traits, define

NO_KEY = -1
BODY_TOKENS = 16  # the bodies work on this many tokens at a time, which bounds their memory
MAX_SCORES = 2**26  # the most scores that the kernel of `paged_top_keys` holds at a time
PLAIN = Traits(needs_no_kernel=True)


@dataclass(slots=True)
class IndexScoresArgs(OpArgs, Generic[T]):
    """The arguments of `index_scores`."""

    q: T  # [B, T, H, D]
    k: T  # [B, S, D]
    weights: T  # [B, T, H]
    scale: float


@dataclass(slots=True)
class PagedTopKeysArgs(OpArgs, Generic[T]):
    """The arguments of `paged_top_keys`: those of `index_scores`, whose keys are now a cache [1, 1, slots, D]."""

    q: T
    k: T
    weights: T
    scale: float
    pages: Pages[T]
    count: int


@dataclass(slots=True)
class SparseAttentionArgs(OpArgs, Generic[T]):
    """The arguments of `sparse_attention`: those of `attention`, with a selection in place of a mask."""

    q: T
    k: T
    v: T
    selected: T  # no row names a key twice
    scale: float
    softcap: float = 0.0
    k_scales: T | None = None
    v_scales: T | None = None
    sinks: T | None = None

    @property
    def caches(self) -> tuple[T, T]:
        return self.k, self.v

    @property
    def cache_scales(self) -> tuple[T | None, T | None]:
        return self.k_scales, self.v_scales


@dataclass(slots=True)
class SparseLatentAttentionArgs(OpArgs, Generic[T]):
    """The arguments of `sparse_latent_attention`: those of `latent_attention`, with a selection in place of a mask."""

    q: T
    latent: T
    k_rope: T
    selected: T  # no row names a key twice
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


def _token_chunks(tokens: int) -> Iterator[slice]:
    return (slice(start, start + BODY_TOKENS) for start in range(0, tokens, BODY_TOKENS))


def _like_scores(args: IndexScoresArgs[Tensor]) -> Tensor:
    shape = *args.q.shape[:2], args.k.shape[1]
    return args.q.new_empty(shape, dtype=torch.promote_types(args.q.dtype, torch.float32))


def _score(args: IndexScoresArgs[Tensor]) -> Tensor:
    out = _like_scores(args)
    keys = widen(args.k).mT[:, None]
    for tokens in _token_chunks(out.shape[1]):
        by_head = F.relu(widen(args.q[:, tokens]) @ keys * args.scale)
        out[:, tokens] = (args.weights[:, tokens, None].to(out.dtype) @ by_head).squeeze(2)
    return out


@define(_like_scores, traits=Traits(category="attention"))
def index_scores(args: IndexScoresArgs[Tensor]) -> Tensor:
    """Compute the indexer's scores [B, T, S] in fp32: the sum over its heads of weight * relu(q k^T * scale)."""
    return _score(args)


def _like_selection(scores: Tensor, mask: Tensor, count: int) -> Tensor:
    return scores.new_empty((*scores.shape[:2], count), dtype=torch.int32)


def _padded(selected: Tensor, count: int) -> Tensor:
    return F.pad(selected.int(), (0, count - selected.shape[-1]), value=NO_KEY).contiguous()


def _top_keys_inputs(draw: InputSource) -> Iterator[tuple[object, ...]]:
    for count in 3, 9:
        yield draw(2, 4, 6), draw(2, 1, 4, 6) > 0, count


@define(_like_selection, traits=PLAIN, test_inputs=_top_keys_inputs)
def top_keys(scores: Tensor, mask: Tensor, count: int) -> Tensor:
    """Select the `count` keys with the highest scores [B, T, S], of those that a mask [B, 1, T, S] shows."""
    is_visible = mask[:, 0].expand(scores.shape)
    best = scores.masked_fill(~is_visible, -torch.inf).topk(min(count, scores.shape[-1])).indices
    return _padded(torch.where(is_visible.gather(-1, best), best, NO_KEY), count)


def _like_paged_selection(args: PagedTopKeysArgs[Tensor]) -> Tensor:
    return args.q.new_empty((*args.q.shape[:2], args.count), dtype=torch.int32)


@define(_like_paged_selection, traits=Traits(category="attention", body_syncs=True))
def paged_top_keys(args: PagedTopKeysArgs[Tensor]) -> Tensor:
    """Compute `top_keys` of `index_scores` under a `paged_mask`, and read only the slots that each request holds.

    Of keys with equal scores the earlier is taken, and a token's slots are in the order of their positions.
    """
    out = _like_paged_selection(args)
    for tokens, slots, mask in segments(args.pages):
        is_visible = mask[0]
        scores = _score(IndexScoresArgs(args.q[:, tokens], args.k[:, 0, slots], args.weights[:, tokens], args.scale))
        ranking = scores.masked_fill(~is_visible, -torch.inf).sort(descending=True, stable=True)
        best = ranking.indices[..., : args.count]
        in_order = torch.where(is_visible.gather(-1, best), best, len(slots)).sort().values
        out[:, tokens] = _padded(F.pad(slots, (0, 1), value=NO_KEY)[in_order], args.count)
    return out


def _like_selection_mask(selected: Tensor, keys: int) -> Tensor:
    return selected.new_empty((*selected.shape[:-1], keys), dtype=torch.bool)


def _selection_inputs(draw: InputSource) -> Iterator[tuple[object, ...]]:
    yield torch.tensor([[[0, 3, NO_KEY], [2, 2, 7]]], device=draw.device), 5


@define(_like_selection_mask, traits=PLAIN, test_inputs=_selection_inputs)
def selection_mask(selected: Tensor, keys: int) -> Tensor:
    """Return the boolean mask [B, T, keys] of the keys that some indices name. One that is out of range names none."""
    columns = torch.where((selected >= 0) & (selected < keys), selected, keys).long()
    mask = _like_selection_mask(selected, keys + 1).zero_().scatter_(-1, columns, True)
    return mask[..., :keys].clone(memory_format=torch.contiguous_format)


@define(
    lambda selected, keys: selected.new_empty(selected.shape, dtype=torch.int32),
    traits=PLAIN,
    test_inputs=_selection_inputs,
)
def distinct_keys(selected: Tensor, keys: int) -> Tensor:
    """Return the selection with the same `selection_mask` as some indices, which may repeat or be out of range."""
    ordered = selected.sort(descending=True).values
    is_repeat = ordered == F.pad(ordered, (1, 0), value=NO_KEY)[..., :-1]
    return ordered.masked_fill(is_repeat | (ordered < 0) | (ordered >= keys), NO_KEY).int().contiguous()


Gather = Callable[[Tensor], Tensor]


def _attend_by_token(out: Tensor, selected: Tensor, attend_to: Callable[[Gather, Gather, Tensor], Tensor]) -> Tensor:
    """Fill `out` [B, H, T, DV], with each token as a sequence of its own that holds only its selected keys.

    `attend_to` takes a function that gives those sequences' queries, one for their rows of a cache, and the mask.
    """
    batch = out.shape[0]
    sequences = torch.arange(batch, device=out.device)[:, None, None]
    for tokens in _token_chunks(out.shape[2] if batch else 0):
        chosen = selected[:, tokens].long()
        # A missing key repeats one of the token's own, because other slots of a paged cache may hold NaN.
        rows = torch.where(chosen >= 0, chosen, chosen.amax(-1, keepdim=True)).clamp(min=0)

        def queries(q: Tensor, tokens: slice = tokens) -> Tensor:
            return q[:, :, tokens].transpose(1, 2).flatten(0, 1)[:, :, None]

        def keys(cache: Tensor, rows: Tensor = rows) -> Tensor:
            data = cache.view(torch.uint8) if cache.itemsize == 1 else cache  # indexing lacks FP8
            return data.transpose(1, 2)[sequences, rows].flatten(0, 1).transpose(1, 2).view(cache.dtype)

        result = attend_to(queries, keys, (chosen >= 0).flatten(0, 1)[:, None, None])
        out[:, :, tokens] = result[:, :, 0].unflatten(0, (batch, -1)).transpose(1, 2)
    return out


def _optional(gather: Gather, scales: Tensor | None) -> Tensor | None:
    return None if scales is None else gather(scales)


@define(lambda args: like_attention(args.q, args.v.shape[-1]), traits=Traits(category="attention"))
def sparse_attention(args: SparseAttentionArgs[Tensor]) -> Tensor:
    """Compute `attention` under a `selection_mask`, and read only the selected keys and values."""

    def attend_to(queries: Gather, keys: Gather, mask: Tensor) -> Tensor:
        scales = _optional(keys, args.k_scales), _optional(keys, args.v_scales)
        operands = queries(args.q), keys(args.k), keys(args.v)
        return attend(AttentionArgs(*operands, mask, None, args.scale, False, args.softcap, *scales, args.sinks))

    return _attend_by_token(like_attention(args.q, args.v.shape[-1]), args.selected, attend_to)


@define(
    lambda args: like_latent(args.q, args.projection),
    traits=Traits(category="attention", weight_format_arg="format"),
)
def sparse_latent_attention(args: SparseLatentAttentionArgs[Tensor]) -> Tensor:
    """Compute `latent_attention` under a `selection_mask`, and read only the selected latents."""

    def attend_to(queries: Gather, keys: Gather, mask: Tensor) -> Tensor:
        own = LatentAttentionArgs(
            q=queries(args.q),
            latent=keys(args.latent),
            k_rope=keys(args.k_rope),
            mask=mask,
            spans=None,
            scale=args.scale,
            causal=False,
            q_rope=queries(args.q_rope),
            latent_scales=_optional(keys, args.latent_scales),
            rope_scales=_optional(keys, args.rope_scales),
            projection=args.projection,
        )
        return attend_to_latent(own)

    return _attend_by_token(like_latent(args.q, args.projection), args.selected, attend_to)


SPARSE = sparse_attention, sparse_latent_attention


def sparse_args(node: Node) -> SparseAttentionArgs[Node] | SparseLatentAttentionArgs[Node]:
    """Read a node that calls either of `SPARSE`. Both views have `q`, `selected`, `caches` and `cache_scales`."""
    is_latent = node.target is sparse_latent_attention
    return SparseLatentAttentionArgs.of(node) if is_latent else SparseAttentionArgs.of(node)
