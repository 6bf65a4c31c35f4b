"""`estimate_serving`: the latency and throughput of one deployment at one batch size."""

import dataclasses
from typing import Any

from tensorcast.config.options import Options, QuantConfig, cost_options
from tensorcast.config.pool import MAX_WORKERS, Pool
from tensorcast.config.speculative import Speculative, as_speculative
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.sizes import MAX_TOKENS
from tensorcast.planner.pools import split_estimate
from tensorcast.planner.serving_estimate import ServingEstimate
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.steps import Scenario
from tensorcast.utils.errors import TensorcastError, require_count, shown_number


def _check_acceptance(scenario: Scenario) -> None:
    acceptance = scenario.acceptance
    if scenario.speculative is None:
        if acceptance is not None:
            raise TensorcastError("acceptance is that of draft tokens, so it needs speculative too")
    elif acceptance is None:
        raise TensorcastError("speculative needs acceptance: the chance that a draft token is accepted, such as 0.7")
    elif isinstance(acceptance, bool) or not isinstance(acceptance, int | float) or not 0 <= acceptance <= 1:
        raise TensorcastError(
            f"acceptance is the chance that a draft token is accepted, from 0 to 1, not {shown_number(acceptance)}"
        )


def check_scenario(scenario: Scenario, batch: int = 1) -> None:
    """Raise unless the sizes that a user gave are counts within our limits."""
    require_count("batch", batch)
    require_count("input_len", scenario.input_len)
    require_count("output_len", scenario.output_len)
    for name in "prefill_chunk", "max_batch", "cache_tokens":
        if getattr(scenario, name) is not None:
            require_count(name, getattr(scenario, name))
    require_count("cached_len", scenario.cached_len, 0)
    if scenario.cached_len >= scenario.input_len:
        raise TensorcastError(
            f"cached_len is part of input_len, whose last token is always computed, so it may be at most "
            f"{scenario.input_len - 1}, not {scenario.cached_len}"
        )
    _check_acceptance(scenario)
    if (scenario.cache_tokens or MAX_TOKENS) < scenario.input_len + scenario.output_len <= MAX_TOKENS:
        raise TensorcastError(f"cache_tokens is {scenario.cache_tokens}, which does not hold input_len + output_len")
    if batch * (scenario.input_len + scenario.output_len) > MAX_TOKENS:
        raise TensorcastError(f"batch x (input_len + output_len) may be at most {MAX_TOKENS}")


def prefill_model(pool: Pool, decode: ServingModel, spec: ModelSpec, options: Options) -> ServingModel:
    """Return the model of a prefill worker. It takes from the decode pool what `pool` leaves open."""
    quant = options.quant
    if pool.quant is not None:
        quant = pool.quant if isinstance(pool.quant, QuantConfig) else QuantConfig(pool.quant)
        spec = spec._replace(unquantized=quant.scheme == "none")
        quant = dataclasses.replace(quant, kv_cache=quant.kv_cache or decode.kv_cache)
    changes = {"parallel": pool.parallel or options.parallel, "hardware": pool.hardware or options.hardware}
    chunk = pool.prefill_chunk or decode.scenario.prefill_chunk
    scenario = decode.scenario._replace(output_len=1, prefill_chunk=chunk)
    return ServingModel(spec, dataclasses.replace(options, quant=quant, **changes), scenario)


def estimate_serving(
    model: object,
    *,
    input_len: int,
    output_len: int,
    batch: int = 1,
    cached_len: int = 0,
    speculative: Speculative | str | None = None,
    acceptance: float | None = None,
    workers: int = 1,
    prefill: Pool | None = None,
    prefill_chunk: int | None = None,
    max_batch: int | None = None,
    cache_tokens: int | None = None,
    layers: int | None = None,
    revision: str | None = None,
    **options: Any,
) -> ServingEstimate:
    """Estimate `workers` servers in which each data-parallel rank always has `batch` requests.

    With `prefill`, those workers only decode. `prefill_chunk`, `max_batch` and `cache_tokens` are the engine's
    settings, by default its own. `options` are the backend's. docs/serving-estimates.md describes the rest.
    """
    checked = cost_options(options)
    drafting = as_speculative(speculative)
    scenario = Scenario(input_len, output_len, prefill_chunk, max_batch, cached_len, drafting, acceptance, cache_tokens)
    check_scenario(scenario, batch)
    require_count("workers", workers, most=MAX_WORKERS)
    if not isinstance(prefill, Pool | None):
        raise TensorcastError(f"prefill must be a tensorcast.Pool, not {prefill!r}")
    if checked.dump_dir:
        raise TensorcastError("a serving estimate writes no dumps; give dump_dir to estimate_step")
    spec = ModelSpec.find(model, layers, options.get("quant"), revision)
    served = ServingModel(spec, checked, scenario)
    if prefill is None:
        return served.estimate(batch, workers)
    prefill_worker = prefill_model(prefill, served, spec, checked).as_prefill(prefill.batch)
    return split_estimate(prefill_worker, prefill.workers, served.as_decode(batch), workers)
