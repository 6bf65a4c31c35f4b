"""Static scales of activations, and what quantizing does to an activation's values."""

from torch import Tensor

from tensorcast.config.formats import QuantFormat, Scheme
from tensorcast.ops import codes
from tensorcast.ops.quantize import quantize_rows


def static_scale(amax: Tensor, format: QuantFormat) -> Tensor:
    """Return the fp32 scale [1] that clips nothing up to `amax`. For a dtype with a global scale, it is that one."""
    amax = amax.float().reshape(1)
    if format.info.has_global_scale:
        return 1 / codes.global_scale_inverse(amax)
    return codes.find_scales(-amax, amax, format).scales


def as_quantized(x: Tensor, scheme: Scheme, input_scale: Tensor | None = None) -> Tensor:
    """Return the values that a linear with this scheme sees in place of x."""
    format = scheme.inputs
    if not format.qdtype or not x.numel():
        return x
    values, scales = quantize_rows(x, str(format), input_scale)
    if scales.shape[-1] != 1:
        scales = codes.spread(scales, format, 0, x.shape[-1])
    return (values.float() * scales).to(x.dtype)
