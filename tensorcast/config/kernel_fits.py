"""The fitted kernel parameters that a hardware profile holds: which kinds, formats and parameters there are.

The timing models that use the parameters are in cost/model/kernels.py. docs/cost-model.md says what each one means.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

from tensorcast.config.formats import SCHEMES, Scheme
from tensorcast.utils.errors import TensorcastError, require_choice, require_count


class Bounds(NamedTuple):
    start: float  # a usual value, at which fitting starts
    low: float
    high: float


PARAMETERS = {
    "launch_us": Bounds(3, 0, 100),
    "memory": Bounds(0.8, 0.02, 1),
    "compute": Bounds(0.6, 0.002, 1),
    "overlap": Bounds(2.5, 1, 12),
    "small_tiles": Bounds(0.2, 0, 3),
    "row_tile": Bounds(32, 1, 256),
    "serial_us": Bounds(0.1, 0, 20),
    "program_us": Bounds(0.3, 0, 50),
    "split_us": Bounds(0.3, 0, 20),
    "activations": Bounds(1, 0, 12),
    "idle_sms": Bounds(0.1, 0, 4),
    "skew": Bounds(0.1, 0, 2),
    "step_us": Bounds(1, 0, 30),
    "link": Bounds(0.7, 0.02, 1),
    "eager_kb": Bounds(8, 0.1, 1000),
    "few_ranks": Bounds(0.2, 0, 4),
    "bulk_us": Bounds(5, 0.01, 500),
    "fill_us": Bounds(4, 0, 400),
    "unpacking": Bounds(0.3, 0, 10),
    "sorting": Bounds(0.5, 0, 50),
    "clock": Bounds(0.9, 0.2, 1),
}
COLLECTIVE_KINDS = "all_reduce", "all_gather", "reduce_scatter", "all_to_all"
_STREAM = "launch_us", "overlap", "memory"
_TILED = *_STREAM, "compute", "row_tile"
_DECODE = *_TILED, "idle_sms", "activations", "serial_us", "split_us", "program_us"
_PREFILL = *_TILED, "skew", "small_tiles", "activations", "serial_us", "program_us"
_EXPERTS = *_TILED, "skew", "small_tiles", "idle_sms", "activations", "sorting", "serial_us"
_SCAN_STEP = *_STREAM, "program_us"
_SCAN_CHUNKS = *_STREAM, "compute", "activations", "serial_us", "program_us"
_CONV = *_STREAM, "activations", "serial_us"
_COLLECTIVE = "launch_us", "link", "step_us", "few_ranks", "serial_us", "eager_kb", "bulk_us", "fill_us"
# The parameters of each kind of kernel.
KERNEL_KINDS: dict[str, tuple[str, ...]] = {
    "stream": _STREAM,
    "gemm": (*_STREAM, "compute", "small_tiles", "idle_sms", "activations", "unpacking", "serial_us", "split_us"),
    "few_gemm": (*_TILED, "idle_sms", "serial_us", "split_us"),
    "gemv": (*_STREAM, "serial_us"),
    "decode": _DECODE,
    "wide_decode": _DECODE,
    "latent_decode": _DECODE,
    "prefill": _PREFILL,
    "narrow_prefill": _PREFILL,
    "wide_prefill": _PREFILL,
    "latent_prefill": _PREFILL,
    "experts": _EXPERTS,
    "few_experts": _EXPERTS,
    "delta_step": _SCAN_STEP,
    "ssd_step": _SCAN_STEP,
    "delta_chunks": _SCAN_CHUNKS,
    "ssd_chunks": _SCAN_CHUNKS,
    "conv_step": _CONV,
    "conv": _CONV,
    "sustained": ("clock",),
    **dict.fromkeys(COLLECTIVE_KINDS, _COLLECTIVE),
}


class KernelFormat(NamedTuple):
    """What a kernel's time depends on in the format of its operands."""

    tensor_core: str  # the field of `Hardware` that gives the rate of its GEMMs
    bytes_per_value: float  # of a weight or a cached value, with its share of the scales
    quantizes_input: bool


def _kernel_format(scheme: Scheme) -> KernelFormat:
    return KernelFormat(scheme.tensor_core or "bf16", scheme.weights.bytes_per_value, bool(scheme.activations.qdtype))


KERNEL_FORMATS = {
    "bf16": KernelFormat("bf16", 2.0, False),
    "fp32": KernelFormat("fp32", 4.0, False),
    **{name: _kernel_format(scheme) for name, scheme in SCHEMES.items()},
}


class Fit(NamedTuple):
    """The parameters of one engine's kernels of one kind and format."""

    engine: str
    kind: str
    format: str
    measured_on: str
    samples: int
    error: float | None  # the mean, as a share of the time, on shapes that were left out of the fit
    parameters: tuple[tuple[str, float], ...]

    @property
    def family(self) -> tuple[str, str, str]:
        """The engine, the kind and the format. A profile has one fit for each."""
        return self.engine, self.kind, self.format

    def __repr__(self) -> str:
        return repr(tuple(self))  # so that a profile's repr names no class but Hardware


def is_positive_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _fields_of(given: object) -> Mapping[str, Any]:
    """Read a fit's fields from a dict, or from a row of values in order."""
    if isinstance(given, list | tuple) and len(given) == len(Fit._fields):
        return dict(zip(Fit._fields, given, strict=True))
    if not isinstance(given, dict) or set(given) != set(Fit._fields):
        raise TensorcastError(f"each of a profile's kernels must have exactly {', '.join(Fit._fields)}")
    return given


def _checked_parameters(given: Any, kind: str, what: str) -> tuple[tuple[str, float], ...]:
    """Read parameters from a dict, or from the pairs that `dataclasses.asdict` and JSON make of them."""
    try:
        parameters = dict(given)
    except (TypeError, ValueError):
        parameters = {}
    names = KERNEL_KINDS[kind]
    if set(parameters) != set(names):
        raise TensorcastError(f"the parameters of {what} must be {', '.join(names)}")
    for name, value in parameters.items():
        _, low, high = PARAMETERS[name]
        if type(value) not in (int, float) or not low <= value <= high:
            raise TensorcastError(f"{name} of {what} must lie between {low} and {high}, not {value!r}")
    return tuple((name, parameters[name]) for name in names)


def checked_fit(given: object) -> Fit:
    """Return the `Fit` for one entry of a profile's `kernels`, or raise an error that names what is wrong with it."""
    fit = Fit(**_fields_of(given))
    require_choice("kind of kernel", fit.kind, KERNEL_KINDS)
    require_choice("format", fit.format, KERNEL_FORMATS)
    what = f"{fit.engine}'s {fit.format} {fit.kind}"
    parameters = _checked_parameters(fit.parameters, fit.kind, what)
    require_count(f"the samples of {what}", fit.samples, 0)
    if not isinstance(fit.engine, str) or not isinstance(fit.measured_on, str):
        raise TensorcastError(f"engine and measured_on of {what} must be text")
    if fit.error not in (None, 0) and not is_positive_number(fit.error):
        raise TensorcastError(f"the error of {what} must be a share of its time or null, not {fit.error!r}")
    return fit._replace(parameters=parameters)
