"""Fits the overheads of other engines to measured servers, by robust least squares on the logarithm of time."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.measured_servers import Run
from tensorcast.config.options import cost_options
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.engine_overheads import Overheads, step_parts
from tensorcast.planner.kernel_times import KernelTimes
from tensorcast.planner.pools import transfer_seconds
from tensorcast.planner.serving import prefill_model
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.steady_state import BatchMix, Queueing, latency, pool_ttft
from tensorcast.planner.steps import Scenario, Step

Fit = dict[str, Any]  # a value for each parameter: a number, or an array with one for each run


class Prior(NamedTuple):
    """A usual value, and how far the logarithm may move: for all engines together, and for each on its own."""

    usual: float
    shared: float
    own: float = 0


PRIORS = {
    "step_us": Prior(400, 0.7, 0.5),
    "sequence_us": Prior(6, 1, 0.7),
    "eager_us": Prior(50, 1, 0.7),
    "linear_us": Prior(6, 0.5),
    "attention_us": Prior(6, 0.5),
    "experts_us": Prior(3, 1, 1),
    "experts": Prior(1, 0.2),
    "all_reduce_us": Prior(4, 0.5, 0.3),
    "round_us": Prior(2, 0.7),
    "all_reduce": Prior(1, 0.3),
    "exchange_us": Prior(10, 0.5),
    "exchange": Prior(1, 0.5),
    "network": Prior(1, 0.5),
    "queue": Prior(0.1, 1, 0.7),
    "wait_prefills": Prior(1, 1, 0.5),
    "front_end_s": Prior(0.015, 1, 0.5),
    "dp_spread": Prior(0.3, 1),
    "pool_wait_prefills": Prior(0.5, 1, 0.5),
    "pool_front_end_s": Prior(0.1, 1),
}
ENGINES = "sglang", "trtllm", "vllm"
REGULARIZATION = 3
TPOT_NOISE = 0.1  # the error beyond which the robust loss becomes linear
TTFT_NOISE = 0.3
TTFT_WEIGHT = 0.5
EQUAL_WEIGHT_RUNS = 150  # a model with more runs than this gives each less weight


class Sample(NamedTuple):
    """One run, with all that its estimate needs besides the parameters. In `stacked`, each field is an array."""

    decode: KernelTimes  # a step without prompt tokens
    mixed: KernelTimes  # a step with them; in a prefill pool, one with a full batch
    one_prompt: KernelTimes  # in a prefill pool
    mix: BatchMix
    decodes: float
    mixed_decodes: float
    batch: float
    running: float
    ranks: float  # the data-parallel ranks that step together, or in split serving all that decode
    decode_steps: float
    chunks: float = 1  # of a prompt in a prefill pool
    pool_prompts: float = 1  # in one step of all its ranks
    transfer_s: float = 0


def serving_model(run: Run) -> ServingModel:
    given = run.arguments
    options = cost_options({name: given[name] for name in ("hardware", "engine", "quant", "parallel")})
    spec = ModelSpec.find(given["model"], None, given["quant"])
    return ServingModel(spec, options, Scenario(given["input_len"], given["output_len"]))


def _kernels(model: ServingModel, step: Step) -> KernelTimes:
    (only_stage,) = model.steps.stage_kernels(step)
    return only_stage


def sample_of(run: Run) -> Sample:
    model = serving_model(run)
    batch = run.arguments["batch"]
    decode_steps = model.workload.decode_steps
    if not run.is_split:
        running = model.num_running(batch)
        mix, decode, mixed = model.steady_sizes(running)
        kernels = _kernels(model, decode), _kernels(model, mixed), _kernels(model, mixed)
        return Sample(*kernels, mix, decode.decodes, mixed.decodes, batch, running, model.lockstep_ranks, decode_steps)

    pool = run.arguments["prefill"]
    workers = run.arguments["workers"]
    prefill = prefill_model(pool, model, model.spec, model.options)
    prompts = prefill.as_prefill().batch
    chunks = prefill.workload.num_chunks
    tokens = prefill.workload.input_len / chunks
    running = model.num_admitted(batch)
    gpus = pool.workers * pool.parallel.world_size + workers * model.options.parallel.world_size
    return Sample(
        decode=_kernels(model, model.decode_step(running)),
        mixed=_kernels(prefill, prefill.prefill_step(prompts * tokens)),
        one_prompt=_kernels(prefill, prefill.prefill_step(tokens)),
        mix=BatchMix(decode_steps, 0, 0, running),
        decodes=running,
        mixed_decodes=0,
        batch=batch,
        running=running,
        ranks=workers * model.options.parallel.data_parallel_size,
        decode_steps=decode_steps,
        chunks=chunks,
        pool_prompts=prompts * pool.workers * pool.parallel.data_parallel_size,
        transfer_s=transfer_seconds(prefill, model, gpus),
    )


def stacked(samples: Sequence[Sample]) -> Sample:
    def stack(column: Sequence[Any]) -> Any:
        array = np.array(column, float)
        return type(column[0])(*array.T) if isinstance(column[0], tuple) else array

    return Sample(*map(stack, zip(*samples, strict=True)))


def predict(runs: Sample, is_split: np.ndarray, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """Return the times per output token and to the first token. A split run's decode pool is taken to be full."""
    overheads = Overheads(*(fit[name] for name in Overheads._fields))
    waits = Queueing(*(fit[name] for name in Queueing._fields))
    pool_waits = Queueing(*(fit.get(f"pool_{name}", fit[name]) for name in Queueing._fields))
    decode_s = sum(step_parts(runs.decode, runs.decodes, False, overheads))
    mixed_s = sum(step_parts(runs.mixed, runs.mixed_decodes, True, overheads))
    together = latency(runs.running, runs.ranks, runs.decode_steps, runs.mix, decode_s, mixed_s, waits)

    prompt_s = runs.chunks * sum(step_parts(runs.one_prompt, 0, True, overheads)) + runs.transfer_s
    full_step_s = runs.chunks * mixed_s
    supply = runs.pool_prompts / full_step_s
    apart = pool_ttft(runs.batch * runs.ranks, supply, prompt_s, full_step_s, runs.decode_steps * decode_s, pool_waits)
    ttft = np.where(is_split, apart, together.queued_ttft(runs.batch, runs.running))
    return np.where(is_split, decode_s, together.step), ttft


def _robust(log_ratios: np.ndarray, noise: float) -> np.ndarray:
    """Return residuals whose squares are the soft L1 loss."""
    return np.sign(log_ratios) * np.sqrt(2 * (np.hypot(1, log_ratios / noise) - 1))


def _by_engine(vector: np.ndarray) -> dict[str, np.ndarray]:
    """Return each parameter's value for each engine, from one shared and then each engine's own deviation."""
    deviations = iter(vector)
    values = {}
    for name, prior in PRIORS.items():
        shared = prior.shared * next(deviations)
        own = [prior.own * next(deviations) if prior.own else 0 for _ in ENGINES]
        values[name] = prior.usual * np.exp(shared + np.array(own))
    return values


def fit_engines(runs: Sequence[Run], samples: Sequence[Sample]) -> dict[str, Fit]:
    """Fit all engines at once. Each shares the others' parameters, as far as its own runs do not say otherwise."""
    arrays = stacked(samples)
    is_split = np.array([run.is_split for run in runs])
    engine_of_run = np.array([ENGINES.index(run.arguments["engine"]) for run in runs])
    tpot_s, ttft_s = np.array([(run.tpot_s, run.ttft_s) for run in runs]).T
    counts = Counter((run.model, run.is_split) for run in runs)
    weights = np.array([min(EQUAL_WEIGHT_RUNS / counts[run.model, run.is_split], 1) ** 0.25 for run in runs])

    def residuals(vector: np.ndarray) -> np.ndarray:
        fit = {name: values[engine_of_run] for name, values in _by_engine(vector).items()}
        tpot, ttft = predict(arrays, is_split, fit)
        tpot_errors = weights * _robust(np.log(tpot / tpot_s), TPOT_NOISE)
        ttft_errors = TTFT_WEIGHT * weights * _robust(np.log(ttft / ttft_s), TTFT_NOISE)
        return np.concatenate([tpot_errors, ttft_errors, REGULARIZATION * vector])

    size = sum(1 + len(ENGINES) * bool(prior.own) for prior in PRIORS.values())
    fitted = _by_engine(least_squares(residuals, np.zeros(size), ftol=1e-5).x)
    return {
        engine: {name: float(f"{values[index]:.3g}") for name, values in fitted.items()}
        for index, engine in enumerate(ENGINES)
    }
