"""Times an op's calls: picks the kernels that an engine would run, and evaluates their fitted models.

For tensorcast's own engine, config/kernel_choice.py picks the kernels, as it does when a graph is lowered.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorcast.config.formats import SCHEMES
from tensorcast.config.hardware import Hardware
from tensorcast.config.kernel_choice import (
    UNQUANTIZED,
    LinearShape,
    choose_attention,
    choose_linear,
    needs_epilogue_kernel,
)
from tensorcast.config.kernel_fits import COLLECTIVE_KINDS
from tensorcast.cost.model.collectives import algorithms
from tensorcast.cost.model.fit_selection import (
    OTHER_GPU_ERROR,
    OTHER_KERNEL_ERROR,
    UNSCORED_ERROR,
    FitSelector,
    built_in_namesake,
)
from tensorcast.cost.model.kernels import MODELS, OURS, rates_of, regimes
from tensorcast.cost.model.work import KernelCall, LinearSizes

MAX_DECODE_TOKENS = 8  # the prefill model is not fitted for so few new tokens, so the decode model times them
POWER_LIMITED_KINDS = "gemm", "prefill", "experts"
CACHE_READING_KINDS = "decode", "latent_decode"
STAND_INS = {"ssd_step": "delta_step", "ssd_chunks": "delta_chunks"}  # whose fit is carried over if a kind has none
ACTIVATION_BYTES = 2
LINEAR_SIZES = len(LinearSizes._fields)
REMEMBERED_CALLS = 8192


class Time(NamedTuple):
    seconds: float = 0.0
    uncertainty_s: float = 0.0  # the error to expect
    extrapolated_s: float = 0.0  # the part whose parameters are from another GPU, engine or format


def _total(times: Iterable[Time]) -> Time:
    return Time(*map(sum, zip(*times, strict=True)))


def _format_of_our_kernel(format: str) -> str:
    """Return the format whose time our kernel takes. It unpacks emulated dtypes, so they run as weight-only."""
    scheme = SCHEMES.get(format)
    if scheme is not None and scheme.weights.info.is_emulated:
        return scheme.weights.info.weight_only_scheme
    return format


def _linear_shape(format: str, sizes: Sequence[float]) -> LinearShape:
    linear = LinearSizes(*sizes[:LINEAR_SIZES])
    return LinearShape(
        tokens=math.ceil(linear.tokens),
        k=round(linear.k),
        widths=[round(width) for width in sizes[LINEAR_SIZES:]],
        scheme=format if format in SCHEMES else UNQUANTIZED,
        fp32=bool(linear.fp32),
        activation=bool(linear.activation),
        gated=bool(linear.gated),
        bias=bool(linear.bias),
        residual=bool(linear.residual),
        tanh_gelu=bool(linear.tanh_gelu),
    )


class Timer:
    """Times calls for one engine on one GPU. Every kernel takes `slowdown` times as long as its fit says."""

    def __init__(self, gpu: Hardware, engine: str, slowdown: float = 1.0) -> None:
        self.slowdown = slowdown
        self.gpu = gpu
        self.engine = engine
        self._fits = FitSelector(gpu, engine)
        self._capability = gpu.capability or built_in_namesake(gpu).capability
        # A search over layouts and batch sizes times the same calls over and over.
        self._time_call = functools.lru_cache(REMEMBERED_CALLS)(lambda call: _total(self._kernels(call)))

    def time(self, calls: Sequence[KernelCall]) -> Time:
        """Return the total time of some calls. A call whose first size is 0 launches nothing."""
        return _total(self._time_call(call) for call in calls if call.sizes[0])

    def kernel(self, kind: str, format: str, *sizes: float, link: float | None = None) -> Time:
        """Time one kernel. For a collective, `link` is the rate of the link that it uses."""
        if self.engine == OURS:
            format = _format_of_our_kernel(format)
        kinds = regimes(self.engine, kind, sizes)
        if kind == "latent_prefill":
            kinds.append("prefill")
        if kind in STAND_INS:
            kinds.append(STAND_INS[kind])
        fit, added_error = self._fits.select(tuple(kinds), format)
        if fit.kind == STAND_INS.get(kind):
            added_error = math.hypot(added_error, OTHER_KERNEL_ERROR)

        rates = rates_of(self.gpu, format)
        if fit.engine == OURS and fit.kind in POWER_LIMITED_KINDS:
            rates = rates._replace(peak=rates.peak * self._sustained_clock(format))
        if fit.engine == OURS and kind in CACHE_READING_KINDS and fit.format != format:
            rates = rates._replace(bandwidth=rates.bandwidth * self._dequantizing_speed(format))
        if link is not None:
            rates = rates._replace(link=link)
            _, ranks = sizes
            if link != self.gpu.link_among(ranks):  # no link between nodes has been measured
                added_error = added_error or OTHER_GPU_ERROR

        seconds = self.slowdown * float(MODELS[fit.kind](dict(fit.parameters), rates, *sizes))
        error = math.hypot(fit.error or UNSCORED_ERROR, added_error)
        return Time(seconds, seconds * error, seconds if added_error else 0.0)

    def _sustained_clock(self, format: str) -> float:
        """Return the speed under sustained load, as a share of that in the bursts that kernels are measured in."""
        return dict(self._fits.select(("sustained",), format).fit.parameters)["clock"]

    def _dequantizing_speed(self, format: str) -> float:
        """Return how fast our kernels read a quantized operand of a 16-bit product, as a share of a 16-bit one's rate.

        Attention over a quantized cache converts each tile in registers. So does a weight-only GEMM, which is measured.
        """
        if format not in SCHEMES:
            return 1.0
        formats = SCHEMES[format].weights.info.weight_only_scheme, "bf16"
        narrow, wide = (dict(self._fits.select(("few_gemm",), name).fit.parameters)["memory"] for name in formats)
        return min(narrow / wide, 1.0)

    def _kernels(self, call: KernelCall) -> Iterator[Time]:
        kind, format, sizes = call
        if kind == "linear" and self.engine == OURS:
            yield from self._our_linear(format, sizes)
        elif kind == "linear":
            yield from self._other_engines_linear(format, sizes)
        elif kind == "attention":
            yield self._attention(format, *sizes)
        elif kind == "matmul":
            yield self._matmul(format, *sizes)
        elif kind in ("quantize", "layout_copy"):
            # Other engines' GEMMs were measured with their quantization, and their attention writes any layout.
            if self.engine == OURS:
                yield self._rows(*sizes) if kind == "quantize" else self.kernel("stream", format, *sizes)
        elif kind == "rows":
            yield self._rows(*sizes) if self.engine == OURS else self.kernel("stream", format, sizes[0])
        elif kind in COLLECTIVE_KINDS or kind == "send":
            yield self._collective(kind, *sizes)
        else:
            yield self.kernel(kind, format, *sizes)

    def _rows(self, moved: float, rows: float) -> Time:
        """Time our kernel with a program for each row. Few rows leave SMs idle, and their share of the bandwidth."""
        return self.kernel("stream", "bf16", moved * max(self.gpu.sms / max(rows, 1), 1))

    def _stream_activations(self, values: float) -> Time:
        """Time a memory-bound kernel that reads and writes this many activations in all."""
        return self.kernel("stream", "bf16", values * ACTIVATION_BYTES)

    def _norm(self, linear: LinearSizes) -> Time:
        return self._stream_activations(2 * linear.tokens * linear.k)

    def _epilogue(self, linear: LinearSizes, channels: float, adds_residual: bool) -> Time:
        """Time a separate kernel for the activation, the gate and the residual."""
        read = linear.tokens * channels
        written = read / 2 if linear.gated else read
        residual = written if adds_residual else 0
        return self._stream_activations(read + written + residual)

    def _our_linear(self, format: str, sizes: Sequence[float]) -> Iterator[Time]:
        linear = LinearSizes(*sizes[:LINEAR_SIZES])
        widths = sizes[LINEAR_SIZES:]
        shape = _linear_shape(format, sizes)
        kernel = choose_linear(shape, self._capability, self.gpu.sms)
        if linear.norm and not kernel.fuses_norm:
            yield self._norm(linear)
        if kernel.fuses_epilogue:
            yield self.kernel("gemm", format, linear.tokens, sum(widths), linear.k)
            return
        for width in widths:
            yield self.kernel("gemm", format, linear.tokens, width, linear.k)
        if needs_epilogue_kernel(shape):
            yield self._epilogue(linear, sum(widths), shape.residual)

    def _other_engines_linear(self, format: str, sizes: Sequence[float]) -> Iterator[Time]:
        """Other engines merge sibling weights into one GEMM, and run the norm and the activation on their own."""
        linear = LinearSizes(*sizes[:LINEAR_SIZES])
        channels = sum(sizes[LINEAR_SIZES:])
        if linear.norm:
            yield self._norm(linear)
        yield self.kernel("gemm", format, linear.tokens, channels, linear.k)
        if linear.activation or linear.gated:
            yield self._epilogue(linear, channels, adds_residual=False)  # their next norm adds it

    def _attention(
        self,
        format: str,
        batch: float,
        tokens: float,
        visible_keys: float,
        read_keys: float,
        heads: float,
        kv_heads: float,
        width: float,
    ) -> Time:
        queries = heads * tokens
        has_decode_tiles = self.engine == OURS and choose_attention(queries / kv_heads) == "decode"
        if has_decode_tiles or tokens <= MAX_DECODE_TOKENS:
            return self.kernel("decode", format, batch, read_keys, queries, kv_heads, width, width)
        if self.engine == OURS or not self._fits.has_own("prefill", format):
            format = "bf16"  # a quantized cache is then dequantized, and the products take as long as in 16 bits
        return self.kernel("prefill", format, batch, tokens, visible_keys, heads, kv_heads, width)

    def _matmul(self, format: str, flops: float, moved: float) -> Time:
        """Time any op with FLOPs that is no linear: as a square GEMM of as many FLOPs, or by its bytes if slower."""
        side = max((flops / 2) ** (1 / 3), 1)
        return max(self.kernel("gemm", format, side, side, side), self.kernel("stream", "bf16", moved))

    def _collective(self, kind: str, tensor_bytes: float, ranks: float, stride: float) -> Time:
        """Time the fastest algorithm. It gets the flat algorithm's relative error."""
        phases: list[Time] = []

        def time_phase(kind: str, sent: float, count: float, link: float) -> float:
            fitted = "all_gather" if kind == "send" else kind  # between two ranks, that is one send in each direction
            phases.append(self.kernel(fitted, "bf16", sent, count, link=link))
            return phases[-1].seconds

        seconds = min(algorithms(kind, tensor_bytes, int(ranks), int(stride), self.gpu, time_phase).values())
        flat = phases[0]
        return Time(*(part * seconds / flat.seconds for part in flat))


@functools.lru_cache(maxsize=32)
def timer_for(gpu: Hardware, engine: str, slowdown: float = 1.0) -> Timer:
    """Return a shared timer, which remembers the fits that it has selected."""
    return Timer(gpu, engine, slowdown)
