"""Launches the second step of a refined output head, which computes each token's top-k logits again."""

import torch
from torch import Tensor

from tensorcast.kernels.integers import cdiv, next_power_of_2
from tensorcast.kernels.launch import allocate, as_rows, contiguous, launch
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.triton.refine_logits import chunk_max_kernel, refine_kernel, top_k_kernel
from tensorcast.ops.linear import RefineLogitsArgs, refine_logits

CHUNK = 32  # logits that are first ranked together, by their maximum
CHUNKS_PER_PROGRAM = 32
KEYS_PER_PROGRAM = 16


def _top_k(keys: Tensor, logits: Tensor, count: int, chunk: int) -> Tensor:
    """Return the keys of the logits in the `count` best chunks, given one key for each chunk."""
    tokens, total = keys.shape
    count = min(count, total)
    top_keys = allocate(keys, (tokens, count * chunk))
    launch(
        top_k_kernel,
        (tokens, cdiv(total, KEYS_PER_PROGRAM)),
        keys,
        logits,
        top_keys,
        total,
        logits.shape[1],
        count,
        CHUNK=chunk,
        BLOCK=KEYS_PER_PROGRAM,
        SCAN=1024,
        num_warps=8,
    )
    return top_keys


@builtin_kernel(refine_logits, "ranks")
def refine(args: RefineLogitsArgs[Tensor]) -> Tensor:
    out = allocate(args.logits, args.logits.shape)
    logits = as_rows(args.logits).contiguous()
    x = as_rows(args.x)
    tokens, vocabulary = logits.shape
    chunks = cdiv(vocabulary, CHUNK)
    count = min(args.count, vocabulary)

    maxima = allocate(logits, (tokens, chunks), torch.int64)
    grid = tokens, cdiv(chunks, CHUNKS_PER_PROGRAM)
    launch(chunk_max_kernel, grid, logits, out, maxima, vocabulary, chunks, CHUNK=CHUNK, BLOCK=CHUNKS_PER_PROGRAM)
    candidates = _top_k(maxima, logits, count, CHUNK)
    top_keys = _top_k(candidates, logits, count, 1)
    k = x.shape[1]
    launch(
        refine_kernel,
        (tokens, count),
        top_keys,
        x,
        args.weight,
        contiguous(args.bias),
        out,
        vocabulary,
        count,
        x.stride(0),
        args.weight.stride(0),
        K=k,
        BLOCK=min(next_power_of_2(k), 4096),
    )
    return out
