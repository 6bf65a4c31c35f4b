"""Finds the fitted parameters for a kernel. Where a profile has none for it, the most similar fit is carried over."""

import functools
import math
from typing import NamedTuple

from tensorcast.config.hardware import Hardware, built_in_names, find_hardware
from tensorcast.config.kernel_fits import KERNEL_FORMATS, Fit
from tensorcast.cost.model.kernels import OURS

FALLBACK_GPU = "h100"  # it has a fit for every kind of kernel
# By the major version of the compute capability: the GPU whose fits are carried over to the others of its architecture.
MEASURED_RELATIVES = {10: "b200"}
# Relative errors, which add in quadrature.
OTHER_GPU_ERROR = 0.2  # assumed for a fit from another GPU
OTHER_KERNEL_ERROR = 0.2  # assumed for a fit from another engine or format
UNSCORED_ERROR = 0.15  # assumed for a fit that had too few samples to leave some out


class SelectedFit(NamedTuple):
    fit: Fit
    added_error: float  # what carrying it over adds, or 0 if it was measured for this GPU, engine and format


def built_in_namesake(gpu: Hardware) -> Hardware:
    """Return the built-in profile of which a profile is a copy, going by its name, or else the profile itself."""
    return find_hardware(gpu.name) if gpu.name in built_in_names() else gpu


def _format_distance(wanted: str, offered: str) -> float:
    """Score how differently kernels of two formats behave. The width of the weights matters most."""
    if wanted == offered:
        return 0
    a, b = KERNEL_FORMATS[wanted], KERNEL_FORMATS[offered]
    distance = 0.2
    if a.tensor_core != b.tensor_core:
        distance += 1
    if a.quantizes_input != b.quantizes_input:
        distance += 1
    if abs(a.bytes_per_value - b.bytes_per_value) > 0.2:
        distance += 2
    return distance


class FitSelector:
    """Selects fits for one engine on one GPU."""

    def __init__(self, gpu: Hardware, engine: str) -> None:
        self._gpu = gpu
        self._engine = engine
        original = built_in_namesake(gpu)
        is_edited = any(getattr(gpu, rate) != getattr(original, rate) for rate in ("bandwidth", "bf16", "fp8", "sms"))
        self._inherited = frozenset(original.kernels if is_edited else ())
        relative = MEASURED_RELATIVES.get((gpu.capability or 0) // 10)
        self._of_relative = find_hardware(relative).kernels if relative else ()
        self.select = functools.cache(self._select)

    def _is_from_other_gpu(self, fit: Fit) -> bool:
        """Tell whether a fit was measured elsewhere, as all are in a copy of a built-in profile with other rates."""
        return fit.measured_on != self._gpu.name or fit in self._inherited

    def _gpu_distance(self, fit: Fit) -> float:
        return 2 if self._is_from_other_gpu(fit) and fit not in self._of_relative else 0

    def _is_from_this_engine(self, fit: Fit) -> bool:
        return fit.engine in (self._engine, "nccl")

    def _engine_distance(self, fit: Fit) -> float:
        """Score another engine's fit. Other engines are more like each other than like ours."""
        if self._is_from_this_engine(fit):
            return 0
        distance = 3 if OURS in (fit.engine, self._engine) else 1
        return distance + 10 * (fit.error or UNSCORED_ERROR)  # kernels that fit badly say little about others

    def has_own(self, kind: str, format: str) -> bool:
        """Tell whether the engine's kernel of this kind and format was measured, on this GPU or another."""
        fit = self.select((kind,), format).fit
        return fit.format == format and self._is_from_this_engine(fit)

    def _select(self, kinds: tuple[str, ...], format: str) -> SelectedFit:
        """Return the nearest fit among those of the given kinds. Ties go to the earlier kind."""

        def distance(fit: Fit) -> tuple[float, int, bool]:
            total = 4 * _format_distance(format, fit.format) + self._engine_distance(fit) + self._gpu_distance(fit)
            return total, kinds.index(fit.kind), fit.engine == "nccl"  # an engine's own all-reduce beats NCCL's

        fits = *self._gpu.kernels, *self._of_relative, *find_hardware(FALLBACK_GPU).kernels
        candidates = [fit for fit in fits if fit.kind in kinds]
        if self._engine == OURS:
            candidates = [fit for fit in candidates if self._is_from_this_engine(fit)] or candidates
        best = min(candidates, key=distance)
        is_other_kernel = not self._is_from_this_engine(best) or best.format != format
        gpu_error = OTHER_GPU_ERROR if self._is_from_other_gpu(best) else 0
        kernel_error = OTHER_KERNEL_ERROR if is_other_kernel else 0
        return SelectedFit(best, math.hypot(gpu_error, kernel_error))
