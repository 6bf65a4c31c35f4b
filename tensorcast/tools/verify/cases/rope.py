"""Test inputs for RoPE and for writes to the KV cache."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.ops.cache import KVWriteArgs, cache_write, kv_cache_write
from tensorcast.ops.rope import QKRopeArgs, QKRopeCacheArgs, RopeArgs, qk_rope, qk_rope_cache, rope
from tensorcast.tools.verify.cases.source import Source, cases_for

CACHE_DTYPES = "fp8", "int8"
CACHE_SLOTS = 11
VALUE_SIZE = 48


class Rotation(NamedTuple):
    batch: int
    tokens: int
    head_size: int
    rotary: int
    table_width: int
    norm: str
    interleaved: bool = False
    scattered: bool = False  # each token names its own slot in the cache


ROTATIONS = [
    Rotation(2, 5, 128, 128, 128, "llama"),
    Rotation(3, 1, 80, 48, 24, "gemma"),
    Rotation(1, 3, 64, 32, 32, "none", interleaved=True, scattered=True),
    Rotation(2, 2, 64, 48, 24, "llama", interleaved=True),
    Rotation(1, 2, 512, 512, 512, "gemma"),
    Rotation(2, 0, 128, 128, 128, "llama"),
]


@cases_for(cache_write)
def _cache_write(draw: Source) -> Iterator[tuple[object, ...]]:
    for qdtype in CACHE_DTYPES:
        x = draw(2, 2, 3, 48).transpose(1, 2)
        codes, scales = draw.cache(qdtype, 2, 3, 9, 48)
        yield x, codes, scales, torch.tensor([7, 2], device=draw.device)


@cases_for(qk_rope)
def _qk_rope(draw: Source) -> Iterator[QKRopeArgs[Tensor]]:
    for case in ROTATIONS:
        q = draw(case.batch, case.tokens, 9, case.head_size).transpose(1, 2)
        k = draw(case.batch, case.tokens, 3, case.head_size).transpose(1, 2)
        angles = draw(case.batch, 1, case.tokens, case.table_width, std=3)
        q_norm = draw.norm(case.head_size, case.norm)
        k_norm = draw.norm(case.head_size, case.norm)
        yield QKRopeArgs(
            q,
            k,
            angles.cos(),
            angles.sin(),
            case.rotary,
            case.interleaved,
            q_norm.weight,
            k_norm.weight,
            q_norm.kind,
            q_norm.eps,
            q_norm.offset,
            q_norm.round_first,
        )


@cases_for(rope)
def _rope(draw: Source) -> Iterator[RopeArgs[Tensor]]:
    for args in _qk_rope(draw):
        yield RopeArgs(args.q, args.cos, args.sin, args.rotary, args.interleaved)


@cases_for(qk_rope_cache)
def _qk_rope_cache(draw: Source) -> Iterator[QKRopeCacheArgs[Tensor]]:
    for index, (case, args) in enumerate(zip(ROTATIONS, _qk_rope(draw), strict=True)):
        batch, heads, tokens, size = args.k.shape
        positions = torch.arange(tokens).flip(0) * 2 if case.scattered else torch.tensor(4)
        for qdtype in "", CACHE_DTYPES[index % 2]:
            k_cache, k_scales = draw.cache(qdtype, batch, heads, CACHE_SLOTS, size)
            v_cache, v_scales = draw.cache(qdtype, batch, heads, CACHE_SLOTS, VALUE_SIZE)
            v = draw(batch, heads, tokens, VALUE_SIZE)
            cache_args = v, k_cache, v_cache, positions.to(draw.device), k_scales, v_scales, case.norm == "gemma"
            yield QKRopeCacheArgs.from_flat((*args.flat(), *cache_args))


@cases_for(kv_cache_write)
def _kv_cache_write(draw: Source) -> Iterator[KVWriteArgs[Tensor]]:
    for args in _qk_rope_cache(draw):
        yield KVWriteArgs(args.k, args.v, args.k_cache, args.v_cache, args.positions, args.k_scales, args.v_scales)
