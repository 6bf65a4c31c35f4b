"""`estimate_step`: one step of a language model that is only named. With a cached trace, it does not import torch."""

import functools
from typing import Any

from tensorcast.config.hardware import find_hardware
from tensorcast.config.options import Options, cost_options
from tensorcast.cost.model.estimate import Estimate
from tensorcast.cost.model.timing import timer_for
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.sizes import StepSizes, check_step, finish_step, largest
from tensorcast.estimator.trace_cache import NotOneGraph, TraceCache
from tensorcast.estimator.trace_store import CostTrace

# For each size: the least that is suggested, and how a suggestion reads. One token would be decode, another graph.
SUGGESTIONS = {"batch": (1, "a batch of {}"), "context": (0, "a context of {}"), "tokens": (2, "{} tokens at a time")}


def _sizes_that_fit(trace: CostTrace, step: StepSizes, options: Options) -> list[str]:
    """Describe, for each size, the largest value that fits in memory while the other sizes stay as they are."""

    def fits(name: str, size: int) -> bool:
        smaller = step._replace(**{name: size})
        if name != "batch" and smaller.past(trace.limit):
            return False
        return _evaluate(trace, smaller, options).memory.fits

    suggestions = []
    for name, (least, wording) in SUGGESTIONS.items():
        current = getattr(step, name)
        if name in trace.fixed or current <= least:
            continue
        most = largest(functools.partial(fits, name), least, current)
        if most is not None:
            suggestions.append(wording.format(most))
    return suggestions


def _evaluate(trace: CostTrace, step: StepSizes, options: Options) -> Estimate:
    gpu = find_hardware(options.hardware)
    values = trace.evaluator.values(step.named())
    estimate = Estimate()
    estimate._add_step(trace.evaluator.step(values, timer_for(gpu, options.engine)), options)
    estimate._sizes_that_fit = functools.partial(_sizes_that_fit, trace, step, options)
    estimate._reserve_full_length_cache(round(values[trace.whole_cache]), options.engine)
    finish_step(estimate, step, options, trace.omitted, trace.quant_understood)
    estimate.notes += step.past(trace.limit)
    for stage in trace.pipeline:
        assert stage.stage_layers is not None
        estimate._stages.append((stage.stage_layers, _evaluate(stage, step, options)))
    return estimate


def estimate_step(
    model: object,
    *,
    batch: int = 1,
    tokens: int = 1,
    context: int = 0,
    layers: int | None = None,
    revision: str | None = None,
    **options: Any,
) -> Estimate:
    """Estimate one forward pass of a prepared language model.

    Each of `batch` sequences has `context` tokens in the KV cache and brings `tokens` new ones, so `tokens=1` is decode
    and more is prefill. `model` is a Hub id, a folder, a config.json or a transformers config. `layers` keeps only the
    first layers. `options` are the backend's.
    """
    settings = cost_options(options)
    check_step(batch, tokens, context)
    step = StepSizes(batch, tokens, context)
    spec = ModelSpec.find(model, layers, options.get("quant"), revision)
    notes = []
    if not settings.dumps:  # dumps show every layer, at the step's own sizes
        try:
            return _evaluate(TraceCache(spec, settings)(step), step, settings)
        except NotOneGraph as cause:
            notes.append(f"It is captured whole for each estimate, because one graph for all sizes fails: {cause}")

    from tensorcast.estimator.whole import estimate_whole_model  # this imports torch

    estimate, _ = estimate_whole_model(spec, step, settings)
    estimate.notes += notes
    return estimate
