"""`simulate`: the latency percentiles of a deployment under a log of requests, or under Poisson arrivals."""

import os
from pathlib import Path
from typing import Any

from tensorcast.config.engine_defaults import BLOCK_SIZE, MAX_BATCH, MAX_LENGTH, MAX_REQUESTS, check_engine_sizes
from tensorcast.config.options import cost_options
from tensorcast.config.pool import MAX_WORKERS, Pool
from tensorcast.config.speculative import Speculative, as_speculative
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.pools import check_pools
from tensorcast.planner.serving import check_scenario, prefill_model
from tensorcast.planner.serving_model import ServingModel
from tensorcast.planner.simulation.deployment import Deployment
from tensorcast.planner.simulation.notes import notes_on
from tensorcast.planner.simulation.request_log import TIME_UNITS, RequestLog, read_log
from tensorcast.planner.simulation.results import Simulation
from tensorcast.planner.simulation.traffic import (
    MAX_SIMULATED,
    MAX_SPAN_S,
    Traffic,
    equal_requests,
    poisson_arrivals,
    traffic_of_rows,
)
from tensorcast.planner.simulation.workers import Workers
from tensorcast.planner.steps import Scenario
from tensorcast.utils.errors import TensorcastError, require_choice, require_count, require_positive

DEFAULT_REQUESTS = 2000


def _given_requests(requests: object, time_unit: str | None) -> RequestLog:
    if isinstance(requests, str | os.PathLike):
        return read_log(Path(requests), time_unit)
    return RequestLog(traffic_of_rows(requests), True, [])


def _at_rate(log: RequestLog, request_rate: float | None, seed: int) -> Traffic:
    """Stretch a log's times to a mean rate, which keeps its bursts. A log without times gets Poisson arrivals."""
    traffic = log.traffic
    count = len(traffic.arrival_s)
    if request_rate is None:
        if not log.has_times:
            raise TensorcastError("the log has no column of times, such as arrival_s or timestamp; give a request rate")
        return traffic
    if count / request_rate > MAX_SPAN_S:
        raise TensorcastError(f"at this request rate, {count} requests take more than {MAX_SPAN_S:g} seconds")
    span_s = traffic.arrival_s.max()
    if not span_s:
        return traffic._replace(arrival_s=poisson_arrivals(count, request_rate, seed))
    return traffic._replace(arrival_s=traffic.arrival_s / span_s * (count - 1) / request_rate)


def _equal_requests(
    input_len: int | None, output_len: int | None, cached_len: int | None, num_requests: int | None
) -> RequestLog:
    assert input_len is not None and output_len is not None
    require_count("input_len", input_len, most=MAX_LENGTH)
    require_count("output_len", output_len, most=MAX_LENGTH)
    cached_len = 0 if cached_len is None else cached_len
    require_count("cached_len", cached_len, 0, input_len - 1)
    num_requests = DEFAULT_REQUESTS if num_requests is None else num_requests
    require_count("num_requests", num_requests, most=MAX_SIMULATED)
    return RequestLog(equal_requests(num_requests, input_len, output_len, cached_len), False, [])


def simulate(
    model: object,
    requests: object = None,
    *,
    request_rate: float | None = None,
    input_len: int | None = None,
    output_len: int | None = None,
    cached_len: int | None = None,
    num_requests: int | None = None,
    seed: int = 0,
    time_unit: str | None = None,
    speculative: Speculative | str | None = None,
    acceptance: float | None = None,
    workers: int = 1,
    prefill: Pool | None = None,
    prefill_chunk: int | None = None,
    max_batch: int | None = None,
    cache_tokens: int | None = None,
    prefix_cache: bool = True,
    layers: int | None = None,
    revision: str | None = None,
    **options: Any,
) -> Simulation:
    """Run requests through the engine's scheduler, with each step taking the time that the cost model gives it.

    `requests` are rows of (arrival_s, input_len, output_len), or the path of a log. Without them, `num_requests` of
    `input_len` and `output_len` tokens arrive at random, at `request_rate` a second. With them, that rate stretches
    their times. `workers` copies of the layout share the requests. The other arguments are those of
    `estimate_serving` and of `Engine`.
    """
    checked = cost_options(options)
    if checked.dump_dir:
        raise TensorcastError("a simulation writes no dumps; give dump_dir to estimate_step")
    check_engine_sizes(MAX_BATCH, cache_tokens, prefill_chunk, BLOCK_SIZE, prefix_cache)
    if max_batch is not None:
        require_count("max_batch", max_batch, most=MAX_REQUESTS)
    require_count("workers", workers, most=MAX_WORKERS)
    if not isinstance(prefill, Pool | None):
        raise TensorcastError(f"prefill must be a tensorcast.Pool, not {prefill!r}")
    require_count("seed", seed, 0)
    if request_rate is not None:
        require_positive("request_rate", request_rate)
    if time_unit is not None:
        require_choice("time_unit", time_unit, TIME_UNITS)
        if not isinstance(requests, str | os.PathLike):
            raise TensorcastError("time_unit is the unit of a log's times, and there is no log")

    lengths = input_len, output_len, cached_len, num_requests
    if requests is None and None in (request_rate, input_len, output_len):
        raise TensorcastError("give the requests, or else a request rate with an input length and an output length")
    if requests is not None and any(value is not None for value in lengths):
        raise TensorcastError("the requests have their own lengths and number, so give either them or those")
    log = _equal_requests(*lengths) if requests is None else _given_requests(requests, time_unit)
    traffic = _at_rate(log, request_rate, seed)
    if not prefix_cache:
        traffic = traffic._replace(cached_len=0 * traffic.cached_len)

    mean_input, mean_output, mean_cached = (int(column.mean()) for column in traffic[1:])
    drafting = as_speculative(speculative)
    mean_cached = min(mean_cached or int(traffic.cached_len.any()), mean_input - 1)
    scenario = Scenario(
        mean_input, mean_output, prefill_chunk, max_batch, mean_cached, drafting, acceptance, cache_tokens
    )
    check_scenario(scenario)
    spec = ModelSpec.find(model, layers, options.get("quant"), revision)
    served = ServingModel(spec, checked, scenario)
    deployment = Deployment(Workers(served, workers * checked.parallel.data_parallel_size, prefix_cache=prefix_cache))
    if prefill is not None:
        prefilling = prefill_model(prefill, served, spec, checked)
        check_pools(prefilling, served)
        count = prefill.workers * prefilling.options.parallel.data_parallel_size
        deployment = deployment._replace(prefill=Workers(prefilling, count, prefill.batch, prefix_cache=prefix_cache))
    return deployment.result(traffic, deployment.serve(traffic), [*log.notes, *notes_on(deployment, traffic)])
