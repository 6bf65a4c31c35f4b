"""Robust least squares on log time, and the error on shapes that a fit did not see."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from tensorcast.cost.calibration.tables import Family, Sample, Samples
from tensorcast.cost.hardware import Fit, Hardware
from tensorcast.cost.kernels import MODELS, OURS, PARAMETERS, rates_of, regimes

HELD_OUT = 4  # one shape in this many is left out of the fit that is scored
SAMPLES_A_PARAMETER = 4
NOISE = 0.08  # errors beyond this count linearly
ANCHOR = 0.02  # holds a parameter that the samples say nothing about near its start


def by_regime(samples: Samples) -> Samples:
    """A regime gets parameters of its own where it has samples enough. Otherwise they go to the next."""
    found: Samples = {}
    for family, own in samples.items():
        for sample in own:
            found.setdefault(family._replace(kind=regimes(family.kind, sample.sizes)[0]), []).append(sample)
        for kind in sorted({kind for sample in own for kind in regimes(family.kind, sample.sizes)[:-1]}, reverse=True):
            some = found.get(key := family._replace(kind=kind), [])
            rare = kind == "gemv" or len(some) < SAMPLES_A_PARAMETER * len(MODELS[kind].parameters)
            if some and rare and family.engine != OURS:  # ours are known to be kernels of their own
                order = regimes(family.kind, some[0].sizes)
                found.setdefault(family._replace(kind=order[order.index(kind) + 1]), []).extend(found.pop(key))
    return found


def errors(family: Family, gpu: Hardware, parameters: Mapping[str, float], samples: Sequence[Sample]) -> Any:
    """Each sample's predicted time over its measured one, less 1."""
    sizes, seconds = np.array([sample.sizes for sample in samples], float).T, [sample.seconds for sample in samples]
    return MODELS[family.kind].time(parameters, rates_of(gpu, family.format), *sizes) / seconds - 1


def _solve(family: Family, gpu: Hardware, samples: Sequence[Sample]) -> dict[str, float]:
    model, rates = MODELS[family.kind], rates_of(gpu, family.format)
    start, low, high = np.array([PARAMETERS[name] for name in model.parameters], float).T
    sizes, seconds = np.array([s.sizes for s in samples], float).T, np.array([s.seconds for s in samples])

    def residuals(values: Any) -> Any:
        misses = np.log(model.time(dict(zip(model.parameters, values, strict=True)), rates, *sizes) / seconds)
        return np.concatenate([misses, ANCHOR * np.log((values + start) / (2 * start))])

    found = least_squares(residuals, start, bounds=(low, high), loss="soft_l1", f_scale=NOISE, x_scale=start, ftol=1e-6)
    return {name: float(f"{round(value, 6):.4g}") for name, value in zip(model.parameters, found.x, strict=True)}


def held_out_errors(family: Family, gpu: Hardware, samples: Sequence[Sample]) -> Any:
    """Shapes are split by a hash of their sizes, so that one shape is on one side for every engine and format."""
    sides = [zlib.crc32(repr(tuple(map(float, sample.sizes))).encode()) % HELD_OUT == 0 for sample in samples]
    unseen, seen = ([s for s, side in zip(samples, sides, strict=True) if side is wanted] for wanted in (True, False))
    return np.abs(errors(family, gpu, _solve(family, gpu, seen), unseen)) if seen and unseen else np.array([])


def fit(family: Family, gpu: Hardware, samples: Sequence[Sample]) -> Fit:
    """Parameters from all samples, with the error of a fit on three quarters of them."""
    missed = held_out_errors(family, gpu, samples)
    error = round(float(missed.mean()), 3) if len(missed) else None
    return Fit(*family, gpu.name, len(samples), error, tuple(_solve(family, gpu, samples).items()))


def calibrated(gpu: Hardware, samples: Samples) -> Hardware:
    """The profile, with new fits in place of its old ones for the same kernels."""
    fits = {family: fit(family, gpu, own) for family, own in by_regime(samples).items()}
    kept = [old for old in gpu.kernels if old[:3] not in fits]
    return dataclasses.replace(gpu, kernels=tuple(sorted([*kept, *fits.values()], key=lambda fit: fit[:3])))
