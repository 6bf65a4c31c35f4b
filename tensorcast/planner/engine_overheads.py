"""Turns the kernels of another engine's step into its time, with the parameters that engines.json holds.

They are fitted to measured servers. docs/serving-estimates.md explains each one.
"""

import functools
import json
from pathlib import Path
from typing import Any, Generic, NamedTuple

import numpy as np

from tensorcast.cost.model.kernels import US
from tensorcast.planner.kernel_times import KernelTimes
from tensorcast.planner.steady_state import Queueing, Value

FITS_FILE = Path(__file__).with_name("engines.json")
NO_QUEUEING = Queueing(queue=0.0, wait_prefills=0.0, front_end_s=0.0, dp_spread=0.0)
LEAST_EXPERTS_US = 10  # for the kernels of one layer of experts, beyond reading its weights


class Overheads(NamedTuple, Generic[Value]):
    step_us: Value
    sequence_us: Value
    eager_us: Value
    linear_us: Value
    attention_us: Value
    experts_us: Value
    experts: Value
    all_reduce_us: Value
    round_us: Value
    all_reduce: Value
    exchange_us: Value
    exchange: Value
    network: Value


@functools.cache
def fits() -> dict[str, Any]:
    return json.loads(FITS_FILE.read_text(encoding="utf-8"))


def overheads_of(engine: str) -> Overheads[float]:
    fit = fits()["engines"][engine]
    return Overheads(*(fit[name] for name in Overheads._fields))


def queueing_of(engine: str, in_pool: bool = False) -> Queueing[float]:
    """Return what an engine's requests wait for, in one server or in a prefill pool. None is fitted for ours."""
    fit = fits()["engines"].get(engine)
    if fit is None:
        return NO_QUEUEING
    prefix = "pool_" if in_pool else ""
    return Queueing(*(fit.get(prefix + name, fit[name]) for name in Queueing._fields))


def _longer(a: Value, b: Value, power: int) -> Value:
    """Return a smooth maximum, since the two times vary from layer to layer and from step to step."""
    return (a**power + b**power) ** (1 / power)


def step_parts(
    kernels: KernelTimes[Value], decodes: Value, has_prompts: bool, fit: Overheads[Value]
) -> tuple[Value, Value, Value, Value, Value, Value]:
    """Return a step's seconds by cause, in the order of the fields of `StepTime`.

    A step without prompt tokens replays a CUDA graph. One with them is launched kernel by kernel, and takes at least as
    long as the host needs for that.
    """
    layers = kernels.expert_layers
    measured = np.maximum(fit.experts * kernels.experts_s + fit.experts_us * US * layers, 0)
    experts = _longer(measured, kernels.least_experts_s + LEAST_EXPERTS_US * US * layers, 8)
    computing = kernels.computing_experts / np.maximum(layers, 1)
    weights = kernels.weights_s + (1 - computing) * experts
    compute = kernels.compute_s + computing * experts
    attention = kernels.attention_s + kernels.cache_s + fit.attention_us * US * kernels.cache_reads
    small_kernels = kernels.small_s + fit.linear_us * US * kernels.linears

    all_reduces_us = fit.all_reduce_us * kernels.all_reduces + fit.round_us * kernels.all_reduce_rounds
    latencies = (all_reduces_us + fit.exchange_us * kernels.exchanges) * US
    transfers = fit.all_reduce * kernels.all_reduce_s + fit.exchange * kernels.exchange_s
    communication = latencies + transfers + fit.network * kernels.network_s

    host = (fit.step_us + fit.sequence_us * decodes) * US
    if has_prompts:
        on_gpu = weights + compute + attention + small_kernels + communication
        host = host + _longer(on_gpu, fit.eager_us * US * kernels.launches, 2) - on_gpu
    return weights, compute, attention, communication, small_kernels, host
