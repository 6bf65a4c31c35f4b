"""Says which calls of our ops no built-in kernel takes, on any GPU. Such a call runs the op's PyTorch body.

Lowering and the cost model both ask this module, so an estimate knows when it does not describe what would run. It
works without Triton. What only one of an op's kernels cannot take is in that kernel's `declines`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorcast._compat.fx_nodes import OpOverload
from tensorcast.config import kernel_choice
from tensorcast.config.formats import parse_format
from tensorcast.ops import (
    activation,
    attention,
    cache,
    concat,
    linear,
    modulation,
    moe,
    norm,
    paged,
    post_norm,
    quantize,
    recurrent_conv,
    recurrent_delta,
    recurrent_ssd,
    rope,
    route,
    sparse,
)
from tensorcast.ops.registry import op_spec

Limit = TypeVar("Limit", bound=Callable[..., str | None])

_limits: dict[object, Callable[..., str | None]] = {}


def limits_of(*ops: OpOverload) -> Callable[[Limit], Limit]:
    """Register the decorated function, which returns why no kernel takes a call of these ops, or None if one does.

    It takes the op's typed view, or its positional arguments if it has none. The tensors may be fake.
    """

    def register(limit: Limit) -> Limit:
        _limits.update(dict.fromkeys(ops, limit))
        return limit

    return register


def why_no_kernel(op: OpOverload, args: Sequence[Any]) -> str | None:
    """Return why a call of one of our ops is beyond all of its built-in kernels, or None."""
    spec = op_spec(op)
    first = next((value for value in args if isinstance(value, Tensor)), None)
    if first is not None and first.dtype == torch.float64 and not spec.traits.needs_no_kernel:
        return f"it does not take {first.dtype}"
    limit = _limits.get(op)
    if limit is None:
        return None
    return limit(*args) if spec.args is None else limit(spec.args.from_flat(args))


def too_wide(x: Tensor) -> str | None:
    """Return why the row kernel cannot take x, or None if it can."""
    width = x.shape[-1]
    return f"rows of {width} exceed {kernel_choice.MAX_ROW_WIDTH}" if width > kernel_choice.MAX_ROW_WIDTH else None


def _is_group_size(group: int) -> bool:
    """Tell whether a group is a power of two wide, or is 0 for the whole row."""
    return group & (group - 1) == 0


def cannot_quantize(x: Tensor, quantizer: quantize.Quantizer[Tensor]) -> str | None:
    """Return why the row kernel cannot quantize x, or None if it can."""
    format = parse_format(quantizer.format)
    if format.rows == 0 and quantizer.scale is None:
        return "one scale for all tokens needs two passes"
    if not _is_group_size(format.group) or (format.group and format.zeros):
        return "groups must be a power of two wide, and symmetric"
    return too_wide(x)


limits_of(norm.rms_norm, norm.layer_norm, norm.norm_activation, norm.add_norm)(lambda args: too_wide(args.x))
limits_of(post_norm.post_norm)(lambda args: too_wide(args.x))
limits_of(norm.embed_sum_norm)(lambda args: too_wide(args.table))
limits_of(cache.cache_write)(lambda x, *others: too_wide(x))
limits_of(activation.gated_quantize)(lambda args: cannot_quantize(args.gate, args.quantizer))
limits_of(norm.norm_quantize, norm.add_norm_quantize, *quantize.QUANTIZERS)(
    lambda args: cannot_quantize(args.x, args.quantizer)
)


@limits_of(modulation.gated_add, modulation.modulated_norm)
def _modulation(args: modulation.GatedAddArgs[Tensor] | modulation.ModulatedNormArgs[Tensor]) -> str | None:
    if isinstance(args, modulation.ModulatedNormArgs) and args.quantizer.format:
        return cannot_quantize(args.x, args.quantizer)
    return too_wide(args.x)


@limits_of(concat.activation_quantize)
def _activation_quantize(args: concat.ActivationQuantizeArgs[Tensor]) -> str | None:
    format = parse_format(args.quantizer.format)
    if format.zeros or (args.other is not None and format.group and args.x.shape[-1] % format.group):
        return "it has zero points, or a group straddles its two parts"
    return cannot_quantize(concat.like_joined_row(args), args.quantizer)


@limits_of(quantize.masked_per_token_quant)
def _masked_quantize(x: Tensor, counts: Tensor, block_size: int = 128, pow2: bool = False) -> str | None:
    if x.shape[0] > kernel_choice.MAX_GRID or block_size > kernel_choice.MAX_MASKED_BLOCK:
        return f"it takes up to {kernel_choice.MAX_GRID} experts, and blocks of up to {kernel_choice.MAX_MASKED_BLOCK}"
    return None


@limits_of(linear.fused_linear, *linear.QUANTIZED_LINEARS.values())
def _linear(args: linear.FusedLinearArgs[Tensor] | linear.QuantizedLinearArgs[Tensor]) -> str | None:
    fused = args if isinstance(args, linear.FusedLinearArgs) else args.as_fused()
    x_format = parse_format(fused.x_format)
    if not x_format.emulated and x_format.group % 32:
        return "32 does not divide the activations' group size"
    return too_wide(fused.x)


@limits_of(linear.refine_logits)
def _refine_logits(args: linear.RefineLogitsArgs[Tensor]) -> str | None:
    if args.weight.stride(1) != 1:
        return "the weight is transposed"
    most = kernel_choice.MAX_REFINED_LOGITS
    return f"it takes up to {most} logits" if args.logits.shape[-1] > most else None


def _expert_input(stack: moe.ExpertWeights[Tensor]) -> str | None:
    x_format = parse_format(stack.x_format)
    group = x_format.group
    if group % (16 if x_format.emulated else 32) or not _is_group_size(group):
        return "the activations' groups are no power of two, or too narrow"
    if group and (x_format.zeros or (stack.perm is not None and not x_format.emulated)):
        return "the activations' groups have zero points, or the columns are in another order"
    return None


limits_of(moe.moe)(lambda args: _expert_input(args.up) or _expert_input(args.down) or too_wide(args.x))
limits_of(moe.masked_grouped_linear)(lambda args: _expert_input(args.experts))


@limits_of(route.route)
def _route(args: route.RouteArgs[Tensor]) -> str | None:
    most = kernel_choice.MAX_ROUTED_EXPERTS
    return f"it takes up to {most} experts" if args.logits.shape[1] > most else None


def _scan_keys(keys: Tensor) -> str | None:
    most = kernel_choice.MAX_SCAN_KEY_SIZE
    return f"the keys of its state have more than {most} values" if keys.shape[-1] > most else None


limits_of(recurrent_delta.gated_delta_rule, recurrent_delta.paged_gated_delta_rule)(
    lambda args: _scan_keys(args.inputs.k)
)
limits_of(recurrent_ssd.ssd_scan, recurrent_ssd.paged_ssd_scan)(lambda args: _scan_keys(args.inputs.b))


@limits_of(recurrent_conv.causal_conv, recurrent_conv.paged_causal_conv)
def _conv(args: recurrent_conv.ConvArgs[Tensor] | recurrent_conv.PagedConvArgs[Tensor]) -> str | None:
    if isinstance(args, recurrent_conv.PagedConvArgs) and not (
        args.state.is_contiguous() and args.state.dtype == args.inputs.x.dtype
    ):
        return "its state is not contiguous, or has another dtype than its input"
    most = kernel_choice.MAX_CONV_WIDTH
    return f"its filters are longer than {most}" if args.inputs.weight.shape[1] > most else None


def _rotated_heads(x: Tensor) -> str | None:
    if x.ndim > 4:
        return "the input has more than four axes"
    most = kernel_choice.MAX_ROPE_HEAD_SIZE
    return f"the head size is above {most}" if x.shape[-1] > most else None


limits_of(rope.rope, concat.joint_heads)(lambda args: _rotated_heads(args.x))
limits_of(rope.qk_rope)(lambda args: _rotated_heads(args.q))


@limits_of(rope.qk_rope_cache, cache.kv_cache_write)
def _cache_write(args: rope.QKRopeCacheArgs[Tensor] | cache.KVWriteArgs[Tensor]) -> str | None:
    if args.k_cache.stride(-1) != 1 or args.v_cache.stride(-1) != 1:
        return "the cache's last axis is strided"
    return _rotated_heads(args.k)


@limits_of(sparse.index_scores, sparse.paged_top_keys)
def _indexer(args: sparse.IndexScoresArgs[Tensor] | sparse.PagedTopKeysArgs[Tensor]) -> str | None:
    *_, heads, size = args.q.shape
    most = kernel_choice.MAX_INDEXER_SIZE
    return f"it takes up to {most} heads of up to {most} values" if heads > most or size > most else None


@limits_of(attention.attention, paged.paged_attention, sparse.sparse_attention)
def _attention(
    args: attention.AttentionArgs[Tensor] | paged.PagedAttentionArgs[Tensor] | sparse.SparseAttentionArgs[Tensor],
) -> str | None:
    return kernel_choice.why_no_flash_attention(args.k.shape[-1], args.v.shape[-1], args.scale)


@limits_of(attention.latent_attention, paged.paged_latent_attention, sparse.sparse_latent_attention)
def _latent_attention(
    args: attention.LatentAttentionArgs[Tensor]
    | paged.PagedLatentAttentionArgs[Tensor]
    | sparse.SparseLatentAttentionArgs[Tensor],
) -> str | None:
    if args.projection.weight.stride(1) != 1:
        return "the weight is transposed"
    head_parts = args.q.shape[-1], attention.latent_value_size(args.q, args.projection), args.q_rope.shape[-1]
    return kernel_choice.why_no_latent_attention(args.latent.shape[-1], head_parts, args.scale)
