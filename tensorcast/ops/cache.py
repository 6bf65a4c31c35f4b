"""Writes to a KV cache [B, heads, S, D]. A quantized one has 8-bit codes, and fp32 scales [B, heads, S, 1]."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from tensorcast.ops.arguments import OpArgs, T
from tensorcast.ops.codes import FP8
from tensorcast.ops.quantize import quantize_rows
from tensorcast.ops.registry import Traits, define


@dataclass(slots=True)
class KVWriteArgs(OpArgs, Generic[T]):
    """The arguments of `kv_cache_write`."""

    k: T
    v: T
    k_cache: T
    v_cache: T
    positions: T  # the slot mapping: each token's slot, or 0-d with the first of consecutive slots
    k_scales: T | None = None
    v_scales: T | None = None


def cache_format(codes: Tensor) -> str:
    """Return the format of a cache's codes, in which each head of each token has its own scale."""
    return "fp8 1x0" if codes.dtype == FP8 else "int8 1x0"


def store_rows(codes: Tensor, scales: Tensor, positions: Tensor, new_codes: Tensor, new_scales: Tensor) -> None:
    """Copy quantized rows into their slots. The codes are copied as bytes, because `index_copy_` lacks FP8."""
    codes.view(torch.int8).index_copy_(2, positions, new_codes.view(torch.int8))
    scales.index_copy_(2, positions, new_scales)


@define(lambda *_: None, mutates=("codes", "scales"), traits=Traits(overwrites_rows=True))
def cache_write(x: Tensor, codes: Tensor, scales: Tensor, positions: Tensor) -> None:
    """Quantize new keys or values, and write them into the slots in `positions` (the slot mapping)."""
    store_rows(codes, scales, positions, *quantize_rows(x, cache_format(codes)))


@define(lambda args: None, mutates=("k_cache", "v_cache", "k_scales", "v_scales"), traits=Traits(overwrites_rows=True))
def kv_cache_write(args: KVWriteArgs[Tensor]) -> None:
    """Write keys and values [B, heads, T, D] into their caches. With scales, the caches are quantized."""
    slots = args.positions
    if slots.ndim == 0:
        slots = torch.arange(args.k.shape[2], device=args.k.device) + slots
    for new, cache, scales in (args.k, args.k_cache, args.k_scales), (args.v, args.v_cache, args.v_scales):
        if scales is None:
            cache.index_copy_(2, slots, new)
        else:
            cache_write(new, cache, scales, slots)
