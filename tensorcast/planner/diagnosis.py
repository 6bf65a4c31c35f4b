"""Explains why a search has found no plan."""

import math
from collections.abc import Sequence

from tensorcast.cost.formatting import show_bytes
from tensorcast.planner import tails
from tensorcast.planner.batches import BatchSearch
from tensorcast.planner.designs import Candidate, Deployment, Design
from tensorcast.planner.digits import show_limit, show_time
from tensorcast.planner.question import Question


def _missed_limits(deployment: Deployment, question: Question) -> str:
    found = deployment.tail or deployment
    statistic = f" at {question.statistic}" if deployment.tail else ""
    latencies = [
        ("per output token (max_tpot_s)", found.tpot_s, question.targets.tpot_s, question.limits.tpot_s),
        ("to first token (max_ttft_s)", found.ttft_s, question.targets.ttft_s, question.limits.ttft_s),
    ]
    causes = []
    for name, seconds, target, limit in latencies:
        if seconds > target:
            margin = f" less the margin of {question.margin * 100:g}%" if seconds <= limit else ""
            causes.append(
                f"the time {name} binds, at {show_time(seconds)}{statistic} against {show_limit(limit)}{margin}"
            )
    if causes:
        return " and ".join(causes)
    if deployment.tail:
        return "the queue keeps growing under random arrivals"
    return f"the number of GPUs binds, as no layout that is fast enough fills exactly {question.gpus}"


def _with_lone_requests(design: Design, question: Question) -> Deployment:
    """Return a design at a batch of 1, whether or not it meets the limits."""
    load = design.batches.at(1)
    replicas = max((question.gpus or 0) // design.main.gpus, 1)
    if question.request_rate and design.main.max_batch:
        replicas = math.ceil(question.request_rate / load.requests_per_s)
    return Deployment(design, replicas, 0, replicas * load.requests_per_s, load)


def diagnose(
    question: Question, missed: Sequence[Deployment], designs: Sequence[Design], candidates: Sequence[Candidate]
) -> tuple[str, Deployment | None]:
    """Name the limit that binds, and return the deployment that misses it least.

    `missed` take too many GPUs or fail in the simulation. `designs` are those of the `candidates` that fit in memory.
    """
    simulated = [found for found in missed if found.tail]
    too_large = [found for found in simulated if tails.meets(found, question)] if simulated else missed
    if too_large:
        nearest = min(too_large, key=lambda found: (found.gpus, found.cost))
        return f"the request rate binds, as it takes {nearest.gpus} GPUs and there are {question.gpus}", nearest
    if simulated or designs:
        tried = simulated or [_with_lone_requests(design, question) for design in designs]
        nearest = min(tried, key=lambda found: question.targets.ratio(found.tail or found))
        return _missed_limits(nearest, question), nearest
    if not candidates:
        return "no layout works for this model", None
    smallest = min(candidates, key=lambda found: found.model.memory(1).needed / found.gpu.memory)
    needed = show_bytes(smallest.model.memory(1).needed)
    room = show_bytes(smallest.gpu.memory * question.memory_fraction)
    design = Design(smallest, BatchSearch(smallest.whole_load, 1, question.targets))
    cause = f"memory binds, as one request takes {needed} of {room} on each GPU; allow more GPUs or fewer bits"
    return cause, _with_lone_requests(design, question)
