"""The record of a quantized weight, whether it was rounded here or read from a checkpoint, and round-to-nearest."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast._compat.fx_nodes import is_fake
from tensorcast.config.formats import REMAINDER, QuantFormat, Scheme
from tensorcast.ops import codes
from tensorcast.ops.arguments import T

CHUNKS = 32  # a weight is rounded in this many parts, so that fp32 temporaries stay smaller than it is
MIN_CHUNK = 2**19  # elements
MIN_GPU_CHUNK = 2**24  # the host takes about as long to launch the kernels for this many as a GPU takes to run them
REMAINDER_FIELDS = "remainder_codes", "remainder_scales"  # also their names in saved models


class QuantizedWeight(NamedTuple, Generic[T]):
    """A weight W [N, K] as W[:, perm] ~ (qweight - zeros) * scales * global_scale.

    For a stack of experts, each field has one more axis in front.
    """

    qweight: T  # [N, K] of E4M3 or int8, or the words of `ops.codes.pack_nibbles`
    scales: Any  # [tiles along N, tiles along K]; one scale for a whole tensor is repeated for each row
    zeros: T | None = None  # int8, shaped like the scales
    global_scale: T | None = None  # fp32 [N, 1], if the dtype has one
    input_scale: T | None = None  # fp32 [1], for static activations
    input_zero: T | None = None
    perm: T | None = None  # int64 [K], for a checkpoint with activation ordering
    remainder_codes: T | None = None  # for a residual head: the rounding error of the other fields, as INT4
    remainder_scales: T | None = None

    def expert(self: "QuantizedWeight", index: int | slice) -> "QuantizedWeight":
        """Return views of one expert of a stack, or of several."""
        return QuantizedWeight._make(None if part is None else part[index] for part in self)

    def dequantize(self: "QuantizedWeight", format: QuantFormat, width: int) -> Tensor:
        """Return the fp32 values of the weight, which has `width` columns, with the columns in their first order."""
        if self.qweight.ndim == 3:
            return torch.stack([self.expert(index).dequantize(format, width) for index in range(len(self.qweight))])
        values = codes.dequantize(self.qweight, self.scales, self.zeros, self.global_scale, format, width)
        if self.remainder_codes is not None and self.remainder_scales is not None:
            values += codes.dequantize(self.remainder_codes, self.remainder_scales, None, None, REMAINDER, width)
        return values if self.perm is None else values[:, self.perm.argsort()]


class _Range(NamedTuple):
    """The least and the greatest value of a whole weight, in fp32. For stacked experts they are [rows, 1]."""

    low: Tensor
    high: Tensor


def _scale_dtype(format: QuantFormat, compute_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which scales are stored. Scales of groups are many, so they take a 16-bit model's dtype."""
    fixed = format.info.scale_dtype or format.scale_type
    if fixed:
        return getattr(torch, fixed)
    has_groups = format.rows == 1 and format.group > 0
    return compute_dtype if has_groups and compute_dtype.itemsize == 2 else torch.float32


def empty_quantized(like: Tensor, scheme: Scheme) -> QuantizedWeight:
    """Allocate the record of a weight, or of a stack of them, that is shaped like `like`."""
    format = scheme.weights
    *experts, rows, width = like.shape

    def new(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return like.new_empty((*experts, *shape), dtype=dtype)

    stored_width = codes.packed_width(width) if format.is_4bit else width
    tiles = -(-rows // max(format.rows, 1)), -(-width // (format.group or width))
    is_static = scheme.static is not None
    record = QuantizedWeight(
        qweight=new(rows, stored_width, dtype=getattr(torch, format.info.storage_dtype)),
        scales=new(*tiles, dtype=_scale_dtype(format, like.dtype)),
        zeros=new(*tiles, dtype=torch.int8) if format.zeros else None,
        global_scale=new(rows, 1) if format.info.has_global_scale else None,
        input_scale=new(1) if is_static else None,
        input_zero=new(1) if is_static and scheme.activations.zeros else None,
        perm=new(width, dtype=torch.int64) if scheme.ordered else None,
    )
    if scheme.head != "residual":
        return record
    remainder = empty_quantized(like, Scheme(REMAINDER))
    return record._replace(remainder_codes=remainder.qweight, remainder_scales=remainder.scales)


def row_chunks(rows: int, width: int, unit: int = 1, min_chunk: int = MIN_CHUNK) -> Iterator[slice]:
    """Cut a weight's rows into chunks that are handled one at a time. Each is a multiple of `unit` rows."""
    step = -(-max(rows // CHUNKS, min_chunk // width, 1) // unit) * unit
    return (slice(start, start + step) for start in range(0, rows, step))


def rows_of(record: QuantizedWeight[Tensor], rows: slice, unit: int) -> QuantizedWeight[Tensor]:
    """Return views of the fields that belong to some rows, which start at a tile of `unit` rows."""
    tiles = slice(rows.start // unit, -(-rows.stop // unit))

    def cut(part: Tensor | None, index: slice) -> Tensor | None:
        return None if part is None else part[index]

    return QuantizedWeight(
        qweight=record.qweight[rows],
        scales=record.scales[tiles],
        zeros=cut(record.zeros, tiles),
        global_scale=cut(record.global_scale, rows),
        remainder_codes=cut(record.remainder_codes, rows),
        remainder_scales=cut(record.remainder_scales, rows),
    )


def _round_rows(part: Tensor, format: QuantFormat, dtype: torch.dtype, whole: _Range) -> tuple[Tensor, codes.Scales]:
    """Round some rows of a weight. Return their stored codes, and their scales in fp32, rounded to `dtype`."""
    groups = codes.in_groups(part, format.group)
    low, high = groups.aminmax(dim=-1)
    if format.rows == 0:
        low, high = whole.low.expand_as(low), whole.high.expand_as(high)
    elif format.rows > 1:
        low, high = (F.pad(x, (0, 0, 0, -len(x) % format.rows)).unflatten(0, (-1, format.rows)) for x in (low, high))
        low, high = low.amin(1), high.amax(1)
    inverse = codes.global_scale_inverse(torch.maximum(-whole.low, whole.high))
    found = codes.find_scales(low, high, format, dtype, inverse)

    def for_each_group(per_tile: Tensor) -> Tensor:
        return codes.spread(per_tile, format._replace(group=0), len(part), 0)[..., None]

    group_scales = codes.Scales(
        for_each_group(found.scales),
        None if found.zeros is None else for_each_group(found.zeros),
        None if found.inverse is None else found.inverse[..., None],
    )
    values = codes.find_codes(groups, group_scales, format.qdtype)
    return codes.store_codes(values.flatten(1)[:, : part.shape[1]], format.qdtype), found


def _round_into(out: QuantizedWeight, part: Tensor, scheme: Scheme, whole: _Range) -> None:
    """Round some rows of a weight into the views of its record that belong to them."""
    format = scheme.weights
    out.qweight[:], found = _round_rows(part, format, out.scales.dtype, whole)
    out.scales[:] = codes.store_scales(found.scales, format)
    if out.zeros is not None:
        out.zeros[:] = found.zeros
    if out.global_scale is not None and found.inverse is not None:
        out.global_scale[:] = found.inverse.reciprocal()  # inverting this twice more gives it back, bit for bit
    if out.remainder_codes is not None and out.remainder_scales is not None:
        error = part - QuantizedWeight(out.qweight, out.scales).dequantize(format, part.shape[1])
        out.remainder_codes[:], found = _round_rows(error, REMAINDER, torch.float32, whole)
        out.remainder_scales[:] = found.scales


def _round_stack_into(out: QuantizedWeight[Tensor], stack: Tensor, scheme: Scheme, whole: _Range) -> None:
    """Round several experts at a time as one tall matrix, unless a tile would then span two of them."""
    experts, height, width = stack.shape
    fewest = max(MIN_GPU_CHUNK // (height * width), 1) if stack.is_cuda else 1
    step = 1 if height % max(scheme.weights.rows, 1) else max(experts // CHUNKS, fewest)
    for start in range(0, experts, step):
        some = slice(start, start + step)
        fields = out.qweight, out.scales, out.zeros, out.global_scale
        matrix = QuantizedWeight(*(None if part is None else part[some].flatten(0, 1) for part in fields))
        for_each_row = _Range(*(bound[some].repeat_interleave(height)[:, None] for bound in whole))
        _round_into(matrix, stack[some].flatten(0, 1), scheme, for_each_row)


def largest_magnitude(weights: Iterable[Tensor]) -> Tensor:
    """Return the amax of several weights, as an fp32 scalar on the CPU."""
    with torch.no_grad():
        return torch.stack([torch.stack(weight.aminmax()).abs().max().float().cpu() for weight in weights]).max()


def quantize_weight(weight: Tensor, scheme: Scheme, shared_amax: Tensor | None = None) -> QuantizedWeight:
    """Quantize a weight, or each in a stack, by rounding to nearest. The store fills in static input scales.

    `shared_amax` is the largest magnitude among the weights that share a global scale with this one.
    """
    out = empty_quantized(weight, scheme)
    if weight.is_meta or is_fake(weight):
        return out
    whole = _Range(weight.amin((-2, -1)).float(), weight.amax((-2, -1)).float())
    if shared_amax is not None and scheme.weights.info.has_global_scale:
        whole = whole._replace(high=torch.maximum(whole.high, shared_amax.to(weight.device)))
    if weight.ndim == 2:
        unit = max(scheme.weights.rows, 1)
        for rows in row_chunks(len(weight), weight.shape[1], unit, MIN_GPU_CHUNK if weight.is_cuda else MIN_CHUNK):
            _round_into(rows_of(out, rows, unit), weight[rows], scheme, whole)
    else:
        _round_stack_into(out, weight, scheme, whole)
    if out.perm is not None:
        out.perm[:] = torch.arange(weight.shape[-1], device=weight.device)
    return out
