"""Says what a simulation assumes, and what it leaves out."""

from collections.abc import Iterator

from tensorcast.cost.model.kernels import OURS
from tensorcast.planner.simulation.deployment import Deployment
from tensorcast.planner.simulation.traffic import Traffic

LEFT_OUT = "The network to the clients is left out, and prompts share only the cached lengths that they give."


def notes_on(deployment: Deployment, traffic: Traffic) -> Iterator[str]:
    model = deployment.workers.model
    yield LEFT_OUT
    if deployment.workers.count > 1:
        yield f"Requests are dealt in turn to {deployment.workers.count} schedulers."
    if any(pool.model.options.parallel.dp_ranks_share_layers for pool in deployment.pools):
        yield "Ranks that share layers are simulated apart, so one rank's prefill does not stall the others' decodes."
    if model.options.engine != OURS:
        yield f"The steps have the times of {model.options.engine}, but tensorcast's scheduler forms them."
    for pool in deployment.pools:
        yield from pool.model.step_notes
    limit = model.trace.limit
    num_too_long = int((traffic.input_len + traffic.output_len > limit).sum()) if limit else 0
    if num_too_long:
        yield f"The config allows {limit} positions, so a server would refuse {num_too_long} of the requests."
