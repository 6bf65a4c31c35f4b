"""The one record of a quantized weight, whether it was rounded here or read from a checkpoint."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast.formats import REMAINDER, Format, Scheme
from tensorcast.ops import codes

CHUNKS = 32  # a weight is rounded in this many parts, so that fp32 temporaries stay smaller than it is
MIN_CHUNK = 2**16  # elements


class Packed(NamedTuple):
    """W[:, order] ~ (codes - zeros) * scales * outer. Fields are graph nodes while a pass holds the record."""

    codes: Any  # [N, K] of E4M3 or int8, or the words of `ops.codes.pack_nibbles`
    scales: Any  # [tiles along N, tiles along K]; one scale for a whole tensor is repeated for each row
    zeros: Any = None  # int8, like the scales
    outer: Any = None  # fp32 [N, 1], for NVFP4
    input_scale: Any = None  # fp32 [1], for static activations
    input_zero: Any = None
    order: Any = None  # int64 [K]
    remainder_codes: Any = None  # for a residual head
    remainder_scales: Any = None

    def dequantize(self, format: Format, width: int) -> Tensor:
        values = codes.dequantize(self.codes, self.scales, self.zeros, self.outer, format, width)
        if self.remainder_codes is not None:
            values += codes.dequantize(self.remainder_codes, self.remainder_scales, None, None, REMAINDER, width)
        return values if self.order is None else values[:, self.order.argsort()]


def scale_type(format: Format, working: torch.dtype) -> torch.dtype:
    """Scales of groups are many, so they take the model's own type."""
    fixed = {"mxfp4": torch.uint8, "nvfp4": codes.FP8}.get(format.element)
    many = format.rows == 1 and format.group and working.itemsize == 2
    return fixed or getattr(torch, format.scale_type, working if many else torch.float32)


def empty_packed(like: Tensor, scheme: Scheme) -> Packed:
    format, (rows, width) = scheme.weights, like.shape

    def new(wanted: Any, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor | None:
        return like.new_empty(shape, dtype=dtype) if wanted else None

    stored = codes.packed_width(width) if format.nibbles else width
    tiles = -(-rows // max(format.rows, 1)), -(-width // (format.group or width))
    static = scheme.static is not None
    return Packed(
        new(True, rows, stored, dtype=codes.CODE_TYPES.get(format.element, torch.int16)),
        new(True, *tiles, dtype=scale_type(format, like.dtype)),
        new(format.zeros, *tiles, dtype=torch.int8),
        new(format.element == "nvfp4", rows, 1),
        new(static, 1),
        new(static and scheme.activations.zeros, 1),
        new(scheme.ordered, width, dtype=torch.int64),
        *(empty_packed(like, Scheme(REMAINDER))[:2] if scheme.head == "residual" else ()),
    )


def row_chunks(rows: int, width: int, unit: int = 1) -> Iterator[slice]:
    step = -(-max(rows // CHUNKS, MIN_CHUNK // width, 1) // unit) * unit
    return (slice(start, start + step) for start in range(0, rows, step))


def _round_rows(part: Tensor, format: Format, dtype: torch.dtype, extremes: Any) -> tuple[Tensor, codes.Scales]:
    groups = codes.in_groups(part, format.group)
    low, high = groups.aminmax(dim=-1)
    if format.rows == 0:
        low, high = extremes[0].expand_as(low), extremes[1].expand_as(high)
    elif format.rows > 1:
        low, high = (F.pad(x, (0, 0, 0, -len(x) % format.rows)).unflatten(0, (-1, format.rows)) for x in (low, high))
        low, high = low.amin(1), high.amax(1)
    inverse = codes.outer_inverse(torch.maximum(-extremes[0], extremes[1]))
    found = codes.find_scales(low, high, format, dtype, inverse)
    by_row = format._replace(group=0)
    each = (x if x is None else codes.spread(x, by_row, len(part), 0)[..., None] for x in found[:2])
    values = codes.find_codes(groups, codes.Scales(next(each), next(each), found.inverse), format.element)  # type: ignore[arg-type]
    return codes.store_codes(values.flatten(1)[:, : part.shape[1]], format.element), found


def pack(weight: Tensor, scheme: Scheme) -> Packed:
    """Round a weight to nearest. Static input scales are left for the store to fill in."""
    out, format = empty_packed(weight, scheme), scheme.weights
    if weight.is_meta or hasattr(weight, "fake_mode"):
        return out
    extremes = [x.float() for x in (weight.amin(), weight.amax())]
    unit = max(format.rows, 1)
    for rows in row_chunks(len(weight), weight.shape[1], unit):
        out.codes[rows], found = _round_rows(weight[rows], format, out.scales.dtype, extremes)
        tiles = slice(rows.start // unit, rows.stop // unit)
        out.scales[tiles] = found.scales.view(torch.int32) >> 23 if format.element == "mxfp4" else found.scales
        if format.zeros:
            out.zeros[tiles] = found.zeros
        if found.inverse is not None:
            out.outer[rows] = found.inverse.reciprocal()  # inverting this twice more gives it back, bit for bit
        if scheme.head == "residual":
            left = weight[rows] - Packed(out.codes[rows], out.scales[rows]).dequantize(format, weight.shape[1])
            out.remainder_codes[rows], found = _round_rows(left, REMAINDER, torch.float32, extremes)
            out.remainder_scales[rows] = found.scales
    if scheme.ordered:
        torch.arange(weight.shape[1], out=out.order)
    return out
