"""What quantizing does to an activation's values."""

from torch import Tensor

from tensorcast.config.formats import Scheme
from tensorcast.ops import codes
from tensorcast.ops.quantize import quantize_rows


def as_quantized(x: Tensor, scheme: Scheme, input_scale: Tensor | None = None) -> Tensor:
    """Return the values that a linear with this scheme sees in place of x."""
    format = scheme.inputs
    if not format.qdtype or not x.numel():
        return x
    values, scales = quantize_rows(x, str(format), input_scale)
    if scales.shape[-1] != 1:
        scales = codes.spread(scales, format, 0, x.shape[-1])
    return (values.float() * scales).to(x.dtype)
