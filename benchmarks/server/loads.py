"""Measures the served loads on one engine: first by calling it, and then over HTTP."""

import time

import torch

import tensorcast as tc
from benchmarks.engine.bench import Bench, Model
from benchmarks.engine.served import LOADS
from benchmarks.server.client import Load, Result, Tally
from benchmarks.server.processes import over_http
from tensorcast.server.link import EngineInfo
from tensorcast.server.worker import serve_engine

MIN_SHARE = 0.97  # of the engine's own rate
MAX_DELAY_S = 0.005  # of a lone request's first token
LONE_REQUESTS = 40


def _run_on_engine(bench: Bench, engine: tc.Engine, load: Load, input_len: int) -> Result:
    """Run a load as the client does: a request starts when another ends."""
    params = tc.SamplingParams(max_new_tokens=load.output_len, temperature=0.0, stop_tokens=())
    prompts = [bench.prompt(input_len) for _ in range(load.num_requests + load.in_flight)]
    tally = Tally(load)
    running: dict[int, float | None] = {}  # when each was sent, until it has had a token
    while not tally.is_done:
        while len(running) < load.in_flight:
            sent = time.perf_counter()
            running[engine.add(prompts.pop(), params)] = sent
        for output in engine.step():
            if output.error:
                raise tc.TensorcastError(output.error)
            tally.num_tokens += len(output.tokens)
            if running[output.request] is not None:
                tally.first_token(running[output.request])
                running[output.request] = None
            if output.finish:
                del running[output.request]
                tally.end()
    for request in running:
        engine.abort(request)
    while engine.has_work():
        engine.step()
    return tally.result()


@torch.no_grad()
def measure_loads(spec: Model, cycles: int, tiny: bool) -> int:
    """Print each load's figures, and return 0 if the outputs are right and the targets are met."""
    bench = Bench(spec, ["Engine"], tiny)
    bench.prepare()
    engine = tc.Engine(bench.model)
    sizes = [(1, 1024, 2), *(load[:3] for load in LOADS[spec])]
    loads = [Load(*map(bench.scaled, size), cycles) for size in sizes]
    loads[0] = loads[0]._replace(cycles=LONE_REQUESTS)
    own = []
    for size, load in zip(sizes, loads, strict=True):
        own.append(_run_on_engine(bench, engine, load, size[1]))
        bench.show(f"the engine alone, {' x '.join(map(str, size))}: {own[-1].rate:.0f} tokens/s")
    info = EngineInfo(engine.max_length, [], [], None)
    served = over_http(loads, bench.model.config.vocab_size, lambda: serve_engine(engine, info, tc.ParallelConfig()))

    for size, direct, (result, front_end_s, _, client_s) in zip(sizes, own, served, strict=True):
        first_token = f"first token {result.first_token_s * 1e3:.1f} ms against {direct.first_token_s * 1e3:.1f}"
        if size[0] == 1:
            is_met = result.first_token_s - direct.first_token_s <= MAX_DELAY_S
            bench.show(f"one request of {size[1]} tokens: {first_token}", is_met)
            continue
        share = result.rate / direct.rate
        rate = f"{result.rate:.0f} tokens/s, {share:.1%} of the engine's {direct.rate:.0f}"
        cores = f"a core's share: front end {front_end_s * result.rate:.0%}, client {client_s * result.rate:.0%}"
        bench.show(f"{' x '.join(map(str, size))}: {rate}; {first_token}; {cores}", share >= MIN_SHARE)
    return int(not (bench.is_right and (bench.is_fast or tiny)))
