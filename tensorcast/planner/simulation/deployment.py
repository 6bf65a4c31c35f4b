"""Deals requests to the workers of one pool, or of a prefill and a decode pool, and gathers their times."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorcast.planner.engine_overheads import queueing_of
from tensorcast.planner.expected_error import ExpectedError, expected_error
from tensorcast.planner.pools import transfer_seconds
from tensorcast.planner.simulation.loop import Loop, Served
from tensorcast.planner.simulation.pipeline_loop import PipelineLoop
from tensorcast.planner.simulation.results import Percentiles, Simulation
from tensorcast.planner.simulation.traffic import Floats, Traffic, equal_requests, poisson_arrivals
from tensorcast.planner.simulation.workers import Workers, check_fits, prices_of, server_of

STEADY_REQUESTS = 1500  # at least this many count towards the percentiles at a steady rate
WARM_UP_BATCHES = 2  # requests of this many full batches fill the server first, and as many keep it full at the end


def _serve_in_turn(workers: Workers, traffic: Traffic) -> Served:
    """Deal requests round robin, in the order of their arrival. The results are in the order of `traffic`."""
    server = server_of(workers)
    check_fits(server, traffic)
    stages = prices_of(workers.model)
    order = np.argsort(traffic.arrival_s, kind="stable")
    first_token_s, last_token_s = np.empty((2, len(order)))
    results = []
    for number in range(min(workers.count, len(order))):
        own = order[number :: workers.count]
        share = traffic.take(own)
        loop = PipelineLoop(server, stages, share) if len(stages) > 1 else Loop(server, stages[0], share)
        results.append(loop.run())
        first_token_s[own] = results[-1].first_token_s
        last_token_s[own] = results[-1].last_token_s
    return Served(
        first_token_s,
        last_token_s,
        preemptions=sum(served.preemptions for served in results),
        most_running=max((served.most_running for served in results), default=0),
        busy_s=sum(served.busy_s for served in results) / workers.count,
        keeps_up=all(served.keeps_up for served in results),
    )


def _prompts_of(traffic: Traffic) -> Traffic:
    return traffic._replace(output_len=np.ones_like(traffic.output_len))


def _answers_of(traffic: Traffic, arrival_s: Floats) -> Traffic:
    """Return what a decode pool gets: each prompt's KV cache, and its first token to go on from."""
    return Traffic(arrival_s, traffic.input_len + 1, traffic.output_len - 1, traffic.input_len)


def _with_prefill(decoded: Served, prefilled: Served) -> Served:
    preemptions = decoded.preemptions + prefilled.preemptions
    return decoded._replace(preemptions=preemptions, keeps_up=decoded.keeps_up and prefilled.keeps_up)


class Deployment(NamedTuple):
    workers: Workers
    prefill: Workers | None = None  # with it, `workers` only decode

    @property
    def pools(self) -> list[Workers]:
        return [pool for pool in self if pool is not None]

    @property
    def gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools)

    @property
    def transfer_s_per_token(self) -> float:
        assert self.prefill is not None
        return transfer_seconds(self.prefill.model, self.workers.model, self.gpus, tokens=1)

    @property
    def error(self) -> ExpectedError:
        models = [pool.model for pool in self.pools]
        features = {feature for model in models for feature in model.features}
        if self.prefill is not None:
            features |= {"split"} if self.prefill.model.gpu == self.workers.model.gpu else {"split", "mixed GPUs"}
        return expected_error(self.workers.model.options.engine, [model.gpu for model in models], features)

    def serve(self, traffic: Traffic) -> Served:
        """Serve requests. In split serving, a first token counts once its KV cache has reached the decode pool."""
        if self.prefill is None:
            return _serve_in_turn(self.workers, traffic)
        prefilled = _serve_in_turn(self.prefill, _prompts_of(traffic))
        first_token_s = prefilled.last_token_s + self.transfer_s_per_token * traffic.input_len
        goes_on = traffic.output_len > 1
        decoded = _serve_in_turn(self.workers, _answers_of(traffic, first_token_s).take(goes_on))
        last_token_s = first_token_s.copy()
        last_token_s[goes_on] = decoded.last_token_s
        return _with_prefill(decoded, prefilled)._replace(first_token_s=first_token_s, last_token_s=last_token_s)

    def result(
        self, traffic: Traffic, served: Served, notes: Sequence[str] = (), counted: slice = slice(None), share: int = 1
    ) -> Simulation:
        """Describe a run in which these requests were one in every `share`. Only the `counted` give percentiles."""
        later_tokens = np.where(traffic.output_len > 1, traffic.output_len - 1, np.nan)
        duration_s = float(served.last_token_s.max())
        front_end_s = queueing_of(self.workers.model.options.engine, in_pool=self.prefill is not None).front_end_s
        sent_s = traffic.arrival_s - front_end_s
        error = self.error
        return Simulation(
            ttft_s=Percentiles((served.first_token_s - sent_s)[counted]),
            tpot_s=Percentiles(((served.last_token_s - served.first_token_s) / later_tokens)[counted]),
            e2e_s=Percentiles((served.last_token_s - sent_s)[counted]),
            num_requests=share * len(later_tokens),
            duration_s=duration_s,
            requests_per_s=share * len(later_tokens) / duration_s,
            tokens_per_s=share * int(traffic.output_len.sum()) / duration_s,
            gpus=self.gpus,
            utilization=served.busy_s / duration_s,
            most_running=served.most_running,
            preemptions=share * served.preemptions,
            keeps_up=served.keeps_up,
            complete=all(pool.model.complete for pool in self.pools),
            error=error,
            notes=tuple(dict.fromkeys([*notes, *error.unmeasured])),
        )


def simulate_rate(
    workers: Workers,
    request_rate: float,
    prefill: Workers | None = None,
    transfer_s: float | None = None,
    seed: int = 0,
) -> Simulation:
    """Return the latencies at a steady rate of Poisson arrivals, with the lengths of the workers' scenario.

    All workers of a pool get alike shares, so one of each is simulated, which takes the same time for any number.
    """
    deployment = Deployment(workers, prefill)
    model = workers.model
    load = model.workload
    margin = WARM_UP_BATCHES * min(max(model.max_batch, 1), workers.max_batch or model.batch_limit or math.inf, 2048)
    count = int(max(STEADY_REQUESTS, 2 * margin) + 2 * margin)

    def share_of(pool: Workers) -> Traffic:
        traffic = equal_requests(count, load.input_len, load.output_len, load.cached_len)
        return traffic._replace(arrival_s=poisson_arrivals(count, request_rate, seed, every=pool.count))

    traffic = share_of(workers)
    alone = replace(workers, count=1)
    if prefill is None:
        served = _serve_in_turn(alone, traffic)
    else:
        if transfer_s is None:
            transfer_s = deployment.transfer_s_per_token * load.input_len
        prompts = _prompts_of(share_of(prefill))
        prefilled = _serve_in_turn(replace(prefill, count=1), prompts)
        ttft_s = prefilled.last_token_s - prompts.arrival_s + transfer_s
        decoded = prefilled._replace(last_token_s=traffic.arrival_s, preemptions=0, most_running=0, busy_s=0.0)
        if load.output_len > 1:
            decoded = _serve_in_turn(alone, _answers_of(traffic, traffic.arrival_s))
        served = _with_prefill(decoded, prefilled)
        served = served._replace(first_token_s=traffic.arrival_s + ttft_s, last_token_s=served.last_token_s + ttft_s)
    counted = slice(int(margin), -int(margin))
    return deployment.result(traffic, served, counted=counted, share=workers.count)
