"""Fits the kernel models by robust least squares on log time, and scores each fit by cross-validation."""

import dataclasses
import itertools
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from tensorcast.config.hardware import Hardware
from tensorcast.config.kernel_fits import COLLECTIVE_KINDS, KERNEL_KINDS, PARAMETERS, Fit
from tensorcast.cost.calibration.tables import Family, Sample, Samples
from tensorcast.cost.model.kernels import MODELS, OURS, rates_of, regimes
from tensorcast.utils.errors import TensorcastError

Array = NDArray[np.float64]

FOLDS = 4
BY_HEAD_SHAPE = "prefill", "narrow_prefill", "wide_prefill"
HEAD_SIZES = 3  # the last sizes of those kinds: the heads, the KV heads and their width
MIN_SAMPLES_PER_PARAMETER = 4
NOISE = 0.08  # relative errors beyond this count linearly, so that outliers have less weight
REGULARIZATION = 0.02  # keeps a parameter that the samples say nothing about near its start
# A wrong unit is a factor of 1,000. Real kernels have taken from a third to 50 times their usual time.
IMPLAUSIBLE_FACTOR = 50
IMPLAUSIBLY_SLOW_KERNEL = 200


class _Problem:
    """The samples of one family as arrays."""

    def __init__(self, family: Family, gpu: Hardware, samples: Sequence[Sample]) -> None:
        self._model = MODELS[family.kind]
        self._sizes = np.array([sample.sizes for sample in samples], float).T
        self._seconds = np.array([sample.seconds for sample in samples])
        self._rates = rates_of(gpu, family.format)
        if family.kind in COLLECTIVE_KINDS:  # in a mesh, the link depends on the number of ranks
            _, ranks = self._sizes
            self._rates = self._rates._replace(link=np.array([gpu.link_among(count) for count in ranks]))

    def ratios(self, parameters: Mapping[str, float]) -> Array:
        """Return each sample's predicted time divided by its measured time."""
        return self._model(parameters, self._rates, *self._sizes) / self._seconds


def _deserves_own_fit(family: Family, samples: Sequence[Sample]) -> bool:
    """Tell whether a regime gets its own parameters. Ours always do, because they are known to be separate kernels."""
    if family.engine == OURS:
        return True
    return family.kind != "gemv" and len(samples) >= MIN_SAMPLES_PER_PARAMETER * len(KERNEL_KINDS[family.kind])


def by_regime(samples: Samples) -> Samples:
    """Split each family's samples by regime. Those of a regime with too few go to the next, more general one."""
    split: Samples = defaultdict(list)
    for family, members in samples.items():
        next_regime: dict[str, str] = {}
        for sample in members:
            kinds = regimes(family.engine, family.kind, sample.sizes)
            split[family._replace(kind=kinds[0])].append(sample)
            next_regime |= dict(itertools.pairwise(kinds))
        for kind in sorted(next_regime, reverse=True):  # "gemv" comes before "few_gemm", which takes its samples
            regime = family._replace(kind=kind)
            if regime in split and not _deserves_own_fit(regime, split[regime]):
                split[family._replace(kind=next_regime[kind])] += split.pop(regime)
    return dict(split)


def errors(family: Family, gpu: Hardware, parameters: Mapping[str, float], samples: Sequence[Sample]) -> Array:
    """Return the relative error of each sample's predicted time."""
    return _Problem(family, gpu, samples).ratios(parameters) - 1


def _solve(family: Family, gpu: Hardware, samples: Sequence[Sample]) -> dict[str, float]:
    names = KERNEL_KINDS[family.kind]
    start, low, high = np.array([PARAMETERS[name] for name in names], float).T
    problem = _Problem(family, gpu, samples)

    def residuals(values: Array) -> Array:
        misses = np.log(problem.ratios(dict(zip(names, values, strict=True))))
        drift = np.log((values + start) / (2 * start))
        return np.concatenate([misses, REGULARIZATION * drift])

    found = least_squares(residuals, start, bounds=(low, high), loss="soft_l1", f_scale=NOISE, x_scale=start, ftol=1e-6)
    return {name: float(f"{round(value, 6):.4g}") for name, value in zip(names, found.x, strict=True)}


def _fold_of(family: Family, sample: Sample) -> int:
    """Pick a fold by a hash of the sizes, so that a shape is in the same fold for every engine and format.

    Prefill attention leaves out whole head shapes, with all their batch sizes and lengths, as a new model would.
    """
    sizes = sample.sizes[-HEAD_SIZES:] if family.kind in BY_HEAD_SHAPE else sample.sizes
    return zlib.crc32(repr(tuple(map(float, sizes))).encode()) % FOLDS


def held_out_errors(family: Family, gpu: Hardware, samples: Sequence[Sample]) -> list[float]:
    """Return each sample's absolute relative error under a fit on the other folds."""
    folds = [(_fold_of(family, sample), sample) for sample in samples]
    found: list[float] = []
    for held_out_fold in range(FOLDS):
        held_out = [sample for fold, sample in folds if fold == held_out_fold]
        training = [sample for fold, sample in folds if fold != held_out_fold]
        if held_out and training:
            found.extend(np.abs(errors(family, gpu, _solve(family, gpu, training), held_out)))
    return found


def _check_units(family: Family, gpu: Hardware, samples: Sequence[Sample]) -> None:
    """Reject times or sizes in other units, which would only drive the parameters to their bounds."""
    usual = {name: PARAMETERS[name].start for name in KERNEL_KINDS[family.kind]}
    ratios = _Problem(family, gpu, samples).ratios(usual)
    slowest = IMPLAUSIBLE_FACTOR if family.kind in COLLECTIVE_KINDS else IMPLAUSIBLY_SLOW_KERNEL
    outliers = {"shorter": ratios > IMPLAUSIBLE_FACTOR, "longer": ratios < 1 / slowest}
    for direction, is_outlier in outliers.items():
        if is_outlier.mean() > 0.25:
            raise TensorcastError(
                f"{is_outlier.sum()} of {len(samples)} times of {family.engine}'s {family.format} {family.kind} are "
                f"far {direction} than usual for the {gpu.name}'s rates; latency_us is in microseconds, "
                "and sizes are in elements or bytes"
            )


def fit(family: Family, gpu: Hardware, samples: Sequence[Sample]) -> Fit:
    """Fit one family's parameters on all of its samples, and record its cross-validated error."""
    _check_units(family, gpu, samples)
    held_out = held_out_errors(family, gpu, samples)
    error = round(float(np.mean(held_out)), 4) if held_out else None
    return Fit(*family, gpu.name, len(samples), error, tuple(_solve(family, gpu, samples).items()))


def calibrated(gpu: Hardware, samples: Samples) -> Hardware:
    """Return the profile with new fits for the measured kernels. Its other fits are kept."""
    fits = {old.family: old for old in gpu.kernels}
    fits |= {family: fit(family, gpu, members) for family, members in by_regime(samples).items()}
    return dataclasses.replace(gpu, kernels=tuple(fits[family] for family in sorted(fits)))
