"""Launches RoPE, its fusions with the QK norm and the KV cache write, and that write alone."""

from torch import Tensor

from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.integers import cdiv
from tensorcast.kernels.launch import allocate, contiguous, last_contiguous, launch, leading_strides
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.rows import NO_NORM
from tensorcast.kernels.triton.rope import kv_write_kernel, rope_kernel
from tensorcast.ops import cache
from tensorcast.ops import rope as ops
from tensorcast.ops.norm import Norm


def _run_rope(
    rotation: ops.RopeArgs[Tensor] | ops.QKRopeArgs[Tensor],
    q: Tensor,
    q_norm: Norm[Tensor] = NO_NORM,
    *,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_out: Tensor | None = None,
    v: Tensor | None = None,
    v_out: Tensor | None = None,
    positions: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    normalizes_values: bool = False,
) -> Tensor:
    """Launch `rope_kernel` and return the queries. The keys' norm differs from `q_norm` only in its weight."""
    batch, q_heads, tokens, size = q.shape
    out = allocate(q, q.shape)
    q = last_contiguous(q)
    k = last_contiguous(k)
    v = last_contiguous(v)
    cos, sin = rotation.cos, rotation.sin
    if cos.stride() != sin.stride() or cos.stride(-1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    table_strides = leading_strides(cos.expand(batch, q_heads, tokens, cos.shape[-1]))
    k_heads, capacity = (0, 0) if k_out is None else k_out.shape[1:3]
    setting = launch_settings.rope(batch * tokens, size, gpu_of(q))
    launch(
        rope_kernel,
        (batch * tokens * (cdiv(q_heads, setting.heads) + cdiv(k_heads, setting.heads)),),
        q,
        k,
        v,
        cos,
        sin,
        contiguous(q_norm.weight),
        contiguous(k_weight),
        out,
        k_out,
        v_out,
        contiguous(positions),
        k_scales,
        v_scales,
        *leading_strides(q),
        *leading_strides(k),
        *leading_strides(v),
        *table_strides,
        *leading_strides(k_out),
        *leading_strides(v_out),
        q_heads,
        k_heads,
        tokens,
        capacity,
        q_norm.eps,
        q_norm.offset,
        D=size,
        DV=size if v is None else v.shape[-1],
        ROTARY=rotation.rotary,
        TABLE=cos.shape[-1],
        INTERLEAVED=rotation.interleaved,
        NORM=q_norm.kind,
        ROUND_FIRST=q_norm.round_first,
        VALUE_NORM=normalizes_values,
        CONSECUTIVE=positions is not None and positions.ndim == 0,
        HEADS=setting.heads,
        num_warps=setting.warps,
        debug=positions is not None,  # keeps the kernel's check for a full cache
        sanitize_overflow=False,
    )
    return out


@builtin_kernel(ops.rope, "rope")
def rope(args: ops.RopeArgs[Tensor]) -> Tensor:
    missing_axes = (None,) * (4 - args.x.ndim)
    return _run_rope(args, args.x[missing_axes]).view(args.x.shape)


@builtin_kernel(ops.qk_rope, "rope")
def qk_rope(args: ops.QKRopeArgs[Tensor]) -> tuple[Tensor, Tensor]:
    k_out = allocate(args.k, args.k.shape)
    return _run_rope(args, args.q, args.q_norm, k=args.k, k_weight=args.k_weight, k_out=k_out), k_out


@builtin_kernel(ops.qk_rope_cache, "rope")
def qk_rope_cache(args: ops.QKRopeCacheArgs[Tensor]) -> Tensor:
    return _run_rope(
        args,
        args.q,
        args.q_norm,
        k=args.k,
        k_weight=args.k_weight,
        k_out=args.k_cache,
        v=args.v,
        v_out=args.v_cache,
        positions=args.positions,
        k_scales=args.k_scales,
        v_scales=args.v_scales,
        normalizes_values=args.normalizes_values,
    )


@builtin_kernel(cache.kv_cache_write, "rope")
def kv_cache_write(args: cache.KVWriteArgs[Tensor]) -> None:
    batch, heads, tokens, size = args.k.shape
    value_size = args.v.shape[-1]
    tensors = last_contiguous(args.k), last_contiguous(args.v), args.k_cache, args.v_cache
    setting = launch_settings.rope(batch * tokens, max(size, value_size), gpu_of(args.k))
    launch(
        kv_write_kernel,
        (batch * tokens * cdiv(heads, setting.heads),),
        *tensors,
        args.positions.contiguous(),
        args.k_scales,
        args.v_scales,
        *(stride for tensor in tensors for stride in leading_strides(tensor)),
        heads,
        tokens,
        args.k_cache.shape[2],
        D=size,
        DV=value_size,
        CONSECUTIVE=args.positions.ndim == 0,
        HEADS=setting.heads,
        num_warps=setting.warps,
        debug=True,  # keeps the kernel's check for a full cache
        sanitize_overflow=False,
    )
