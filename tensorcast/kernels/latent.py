"""Launches multi-head latent attention (MLA): absorbed for few new tokens, and expanded for many."""

import torch
from torch import Tensor

from tensorcast.config.formats import parse_format
from tensorcast.config.kernel_choice import WEIGHT_ONLY_SCHEMES, choose_latent_attention
from tensorcast.kernels.attention import AttentionInputs, attend
from tensorcast.kernels.integers import cdiv, next_power_of_2
from tensorcast.kernels.launch import allocate, last_contiguous, launch, leading_strides
from tensorcast.kernels.paged import attend_paged
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.triton.latent import absorb_kernel
from tensorcast.kernels.weights import KernelWeight, dequantize, kernel_weight, layout_constants
from tensorcast.ops.attention import LatentAttentionArgs, LatentProjection, latent_attention, latent_value_size
from tensorcast.ops.paged import PagedLatentAttentionArgs, paged_latent_attention
from tensorcast.ops.sparse import SparseLatentAttentionArgs

LatentArgs = LatentAttentionArgs[Tensor] | PagedLatentAttentionArgs[Tensor] | SparseLatentAttentionArgs[Tensor]


def _weight_of(projection: LatentProjection[Tensor]) -> KernelWeight:
    format = parse_format(projection.format)
    return kernel_weight(format, projection.weight, projection.weight_scale, projection.zero, projection.global_scale)


def absorb(x: Tensor, args: LatentArgs, values: bool) -> Tensor:
    """Project the queries into the latent's space, or with `values`, attention's result out of it."""
    x = last_contiguous(x)
    batch, heads, tokens, _ = x.shape
    size = args.q.shape[-1]
    v_size = latent_value_size(args.q, args.projection)
    rank = args.latent.shape[-1]
    format = parse_format(args.projection.format)
    projection = _weight_of(args.projection)
    out = allocate(x, (batch, tokens, heads, v_size if values else rank))

    block_m = min(max(next_power_of_2(batch * tokens), 16), 64)
    block_n = 32 if values else max(next_power_of_2(size), 16)
    block_k = 128 if format.is_4bit or values else 64
    blocks = cdiv(v_size, block_n) if values else cdiv(rank, block_k)
    launch(
        absorb_kernel,
        (cdiv(batch * tokens, block_m), heads, blocks),
        x,
        projection.weight,
        projection.group_scales,
        projection.zeros,
        projection.channel_scales,
        out,
        *leading_strides(x),
        projection.weight.stride(0),
        tokens,
        batch * tokens,
        HEADS=heads,
        D=size,
        DV=v_size,
        VALUES=values,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        **layout_constants(format, projection.weight, rank),
    )
    return out.transpose(1, 2)


def absorbed_inputs(args: LatentArgs) -> AttentionInputs:
    """Return the inputs of attention in the latent's space, where the latent is both the keys and the values."""
    return AttentionInputs(
        q=absorb(args.q, args, values=False),
        k=args.latent,
        v=None,
        scale=args.scale,
        q_rope=args.q_rope,
        k_rope=args.k_rope,
        k_scales=args.latent_scales,
        v_scales=args.latent_scales,
        rope_scales=args.rope_scales,
    )


def _expanded_inputs(args: LatentAttentionArgs[Tensor]) -> AttentionInputs:
    """Return the inputs of ordinary attention, with every head's keys and values computed from the latent."""
    q, latent, k_rope = args.q, args.latent, args.k_rope
    _, heads, _, size = q.shape
    if args.latent_scales is not None and args.rope_scales is not None:
        latent = (latent.float() * args.latent_scales).to(q.dtype)
        k_rope = (k_rope.float() * args.rope_scales).to(q.dtype)
    weight = args.projection.weight
    format = parse_format(args.projection.format)
    if format.qdtype:
        weight = dequantize(_weight_of(args.projection), format, latent.shape[-1], q.dtype)
    expanded = torch.matmul(latent[:, 0], weight.t()).unflatten(-1, (heads, -1)).transpose(1, 2)
    return AttentionInputs(q, expanded[..., :size], expanded[..., size:], args.scale, q_rope=args.q_rope, k_rope=k_rope)


@builtin_kernel(latent_attention, "latent", formats=WEIGHT_ONLY_SCHEMES)
def latent(args: LatentAttentionArgs[Tensor]) -> Tensor:
    if choose_latent_attention(args.q.shape[2]) == "expanded":
        return attend(_expanded_inputs(args), args.mask, args.spans, args.causal)
    return absorb(attend(absorbed_inputs(args), args.mask, args.spans, args.causal), args, values=True)


@builtin_kernel(paged_latent_attention, "latent", formats=WEIGHT_ONLY_SCHEMES)
def paged_latent(args: PagedLatentAttentionArgs[Tensor]) -> Tensor:
    return absorb(attend_paged(absorbed_inputs(args), args.pages), args, values=True)
