"""Ops that quantize activations. Each returns codes shaped like x and fp32 scales [..., groups]: x ~ codes * scales.

In an emulated format ("wide" in its text) the codes are in x's dtype, with zero points and group scales already
applied, and a token has one scale. That loses nothing, and it lets such activations meet weights for which the GPU
has no tensor core.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from tensorcast._compat.fx_nodes import OpOverload
from tensorcast.config.formats import QUANT_DTYPES, QuantFormat, default_format, parse_format
from tensorcast.ops import codes
from tensorcast.ops.arguments import OpArgs, T
from tensorcast.ops.registry import Traits, define
from tensorcast.utils.errors import TensorcastError, require_count

MIN_AMAX = 1e-10


class Quantizer(NamedTuple, Generic[T]):
    """How an op quantizes its result. Without a static `scale`, scales are found for each token."""

    format: str
    scale: T | None = None  # for a dtype with a global scale, this is the global scale
    zero: T | None = None


@dataclass(slots=True)
class QuantizeArgs(OpArgs, Generic[T]):
    """The arguments of each op in `QUANTIZERS`."""

    x: T
    quantizer: Quantizer[T]


def _scales_of(groups: Tensor, format: QuantFormat, scale: Tensor | None, zero: Tensor | None) -> codes.Scales:
    has_global_scale = format.info.has_global_scale
    if scale is not None and not has_global_scale:
        return codes.Scales(scale.float().expand(*groups.shape[:-1], 1), None if zero is None else zero.float())
    low, high = groups.aminmax(dim=-1, keepdim=True)
    if format.rows == 0 and groups.numel():
        low, high = low.amin().expand_as(low), high.amax().expand_as(high)
    if not has_global_scale:
        return codes.find_scales(low, high, format)
    amax = torch.maximum(-low, high).amax(-2, keepdim=True)
    inverse = codes.global_scale_inverse(amax) if scale is None else scale.float().reciprocal().expand_as(amax)
    return codes.find_scales(low, high, format, inverse=inverse)


def _code_dtype(x: Tensor, format: QuantFormat) -> torch.dtype:
    return x.dtype if format.emulated else codes.CODE_TYPES[format.qdtype]


def quantize_rows(
    x: Tensor, text: str, scale: Tensor | None = None, zero: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Quantize the last axis of x, and return codes and scales. The arguments after x are those of a `Quantizer`."""
    format = parse_format(text)
    groups = codes.in_groups(x, format.group)
    found = _scales_of(groups, format, scale, zero)
    values = codes.find_codes(groups, found, format.qdtype)
    scales = found.scales
    if found.zeros is not None:
        values -= found.zeros
    if format.emulated and found.inverse is not None:
        values = values * found.scales
        scales = found.inverse.reciprocal()
    elif format.emulated and format.group:  # relative to a power of two, so that fp16 has the range
        scales = codes.power_below(groups.abs().amax((-2, -1), keepdim=True)).clamp(min=codes.MIN_SCALE)
        values = values * found.scales / scales
    values = values.flatten(-2)[..., : x.shape[-1]]
    return values.to(_code_dtype(x, format)).contiguous(), scales.squeeze(-1).contiguous()


def static_scale(amax: Tensor, format: QuantFormat) -> Tensor:
    """Return the fp32 scale [1] that clips nothing up to `amax`. For a dtype with a global scale, it is that one."""
    amax = amax.float().reshape(1)
    if format.info.has_global_scale:
        return 1 / codes.global_scale_inverse(amax)
    return codes.find_scales(-amax, amax, format).scales


def like_quantized(x: Tensor, text: str) -> tuple[Tensor, Tensor]:
    """Allocate the results of `quantize_rows`."""
    format = parse_format(text)
    groups = (x.shape[-1] + format.group - 1) // format.group if format.group and not format.emulated else 1
    scales = x.new_empty((*x.shape[:-1], groups), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=_code_dtype(x, format)), scales


def _define_quantizer(name: str, default: str) -> OpOverload:
    """Define one quantizer. They all compute the same, and their names tell the reader of a graph what they do."""

    @define(
        lambda args: like_quantized(args.x, args.quantizer.format),
        name=name,
        defaults={"format": default, "scale": None, "zero": None},
        traits=Traits(category="quantize"),
    )
    def quantize(args: QuantizeArgs[Tensor]) -> tuple[Tensor, Tensor]:
        return quantize_rows(args.x, *args.quantizer)

    return quantize


dynamic_quantize_fp8 = _define_quantizer("dynamic_quantize_fp8", "fp8 1x0")
dynamic_quantize_symmetric = _define_quantizer("dynamic_quantize_symmetric", "int8 1x0")
dynamic_quantize_asymmetric = _define_quantizer("dynamic_quantize_asymmetric", "int8 1x0 zeros wide")
_EMULATED_QUANTIZERS = {
    name: _define_quantizer(f"dynamic_quantize_{name}", str(default_format(dtype)._replace(emulated=True)))
    for name, dtype in QUANT_DTYPES.items()
    if dtype.is_emulated
}
static_quantize = _define_quantizer("static_quantize", "fp8 0x0")
QUANTIZERS = (
    dynamic_quantize_fp8,
    dynamic_quantize_symmetric,
    dynamic_quantize_asymmetric,
    *_EMULATED_QUANTIZERS.values(),
    static_quantize,
)


def quantizer_for(format: QuantFormat, static: bool) -> OpOverload:
    """Return the op that quantizes activations to a format. A static global scale leaves the groups' scales dynamic."""
    if static and not format.info.has_global_scale:
        return static_quantize
    if format.info.is_emulated:
        return _EMULATED_QUANTIZERS[format.qdtype]
    if format.qdtype == "fp8":
        return dynamic_quantize_fp8
    return dynamic_quantize_asymmetric if format.zeros else dynamic_quantize_symmetric


def like_masked(x: Tensor, counts: Tensor, block_size: int = 128, pow2: bool = False) -> tuple[Tensor, Tensor]:
    """Check the arguments of `masked_per_token_quant`, and allocate its results."""
    if x.ndim != 3 or not x.is_floating_point() or counts.shape != x.shape[:1] or counts.is_floating_point():
        raise TensorcastError(
            f"masked_per_token_quant takes floats [experts, tokens, hidden] and whole counts [experts], not "
            f"{x.dtype} {list(x.shape)} and {counts.dtype} {list(counts.shape)}"
        )
    require_count("block_size", block_size)
    experts, tokens, width = x.shape
    scales = x.new_empty((experts, (width + block_size - 1) // block_size, tokens), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=codes.FP8), scales.transpose(1, 2)


@define(like_masked, direct=True, traits=Traits(category="quantize"))
def masked_per_token_quant(
    x: Tensor, counts: Tensor, block_size: int = 128, pow2: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantize each expert's first `counts` rows of x [E, T, H] to E4M3. The results for other rows are not defined.

    A block's scale is max(amax, 1e-10) / 448, or with `pow2` the power of two at or above that. The scales are
    [E, T, blocks], with the token axis contiguous.
    """
    out, scales = like_masked(x, counts, block_size, pow2)
    live = torch.arange(x.shape[1], device=x.device) < counts[:, None]
    groups = codes.in_groups(torch.where(live[..., None], x, 0), block_size)
    exact = codes.divide(groups.abs().amax(-1).clamp(min=MIN_AMAX), codes.FP8_MAX)
    scales.copy_(codes.power_above(exact) if pow2 else exact)
    values = codes.find_codes(groups, codes.Scales(scales[..., None]), "fp8")
    return out.copy_(values.flatten(-2)[..., : x.shape[-1]]), scales
