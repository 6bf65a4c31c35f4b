"""Chooses the graph that stands for an engine's steps."""

import contextlib

from tensorcast.config.options import Options
from tensorcast.cost.model.kernels import OURS
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.trace_cache import NotOneGraph, NotPaged, TraceCache
from tensorcast.planner.hybrid_steps import HybridSteps, looks_recurrent
from tensorcast.planner.paged_steps import PagedSteps
from tensorcast.planner.static_steps import StaticSteps
from tensorcast.planner.steps import Scenario, Steps


def _steps_of_other_engine(spec: ModelSpec, options: Options, scenario: Scenario) -> Steps:
    traces = TraceCache(spec, options)
    static = None if looks_recurrent(spec) else StaticSteps(traces, options, scenario)
    if static is None or static.has_states:
        with contextlib.suppress(NotPaged, NotOneGraph):
            hybrid = HybridSteps(traces, options, scenario)
            if hybrid.has_state_slots():
                return hybrid
    return static or StaticSteps(traces, options, scenario)


def steps_of(spec: ModelSpec, options: Options, scenario: Scenario) -> Steps:
    """Return the steps of one layout of a model on the engine that the options name."""
    if options.engine != OURS:
        return _steps_of_other_engine(spec, options, scenario)
    traces = TraceCache(spec, options)
    try:
        return PagedSteps(traces.paged(), options, scenario)
    except NotPaged as cause:
        note = f"The model cannot be paged, because {cause}. It is estimated over a static cache."
    except NotOneGraph as cause:
        note = f"The model is estimated over a static cache, because its paged step cannot be traced: {cause}"
    steps = StaticSteps(traces, options, scenario)
    steps.notes.append(note)
    return steps
