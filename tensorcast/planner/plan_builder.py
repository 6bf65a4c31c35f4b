"""Turns a sized deployment into a `Plan`: its estimate, its range of GPU counts, its bill, its commands and risks."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

from tensorcast.config.parallel import MAX_WORLD
from tensorcast.config.speculative import why_no_speculation
from tensorcast.cost.model.kernels import OURS
from tensorcast.planner.designs import Candidate, Deployment
from tensorcast.planner.digits import show_limit, show_time
from tensorcast.planner.expected_error import ExpectedError
from tensorcast.planner.launch import ENGINE_TITLES, as_script, launches_of
from tensorcast.planner.launch.server import Role, Server
from tensorcast.planner.paged_steps import PagedSteps
from tensorcast.planner.plan import Plan
from tensorcast.planner.pools import split_estimate
from tensorcast.planner.precision import checkpoint_scheme
from tensorcast.planner.question import HOURS_IN_MONTH, Question
from tensorcast.planner.serving_estimate import ServingEstimate
from tensorcast.planner.serving_model import ASSUMPTIONS, ServingModel, bottleneck_of

RANDOM_ARRIVALS = (
    "Requests are all alike and arrive at random, whereas the measured servers got bursts. "
    "The network to the clients is left out."
)


def _under_random_arrivals(notes: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(RANDOM_ARRIVALS if note == ASSUMPTIONS else note for note in notes))


def _split_estimate(deployment: Deployment) -> ServingEstimate:
    """Estimate two pools at the deployment's rate. `split_estimate` is for clients that keep a batch in flight."""
    design = deployment.design
    assert design.prefill is not None
    batch = deployment.batch
    prefill, decode = design.prefill.worker, design.main.model.as_decode(batch)
    estimate = split_estimate(prefill, deployment.prefills, decode, deployment.replicas)
    assert estimate.prefill is not None
    notes = [*decode.model.notes(batch, batch), *prefill.model.step_notes, *estimate.error.unmeasured]
    per_gpu = deployment.rate / deployment.gpus
    return dataclasses.replace(
        estimate,
        ttft_s=deployment.ttft_s,
        tpot_s=deployment.tpot_s,
        requests_per_s=deployment.rate,
        requests_per_s_per_gpu=per_gpu,
        tokens_per_s_per_gpu=per_gpu * decode.model.scenario.output_len,
        bottleneck=bottleneck_of(decode.step),
        prefill=dataclasses.replace(estimate.prefill, utilization=deployment.prefill_utilization),
        notes=_under_random_arrivals(notes),
    )


def _whole_estimate(deployment: Deployment, question: Question) -> ServingEstimate:
    main = deployment.design.main
    estimate = main.model.estimate(deployment.batch)
    per_gpu = estimate.requests_per_s_per_gpu
    if question.random_arrivals or deployment.tail is not None:
        at_batch = deployment.load.requests_per_s / main.gpus
        per_gpu = at_batch if question.request_rate else deployment.rate / deployment.gpus
        estimate = dataclasses.replace(
            estimate,
            ttft_s=deployment.ttft_s,
            requests_per_s_per_gpu=per_gpu,
            tokens_per_s_per_gpu=per_gpu * question.scenario.output_len,
            notes=_under_random_arrivals(estimate.notes),
        )
    return dataclasses.replace(estimate, total_gpus=deployment.gpus, requests_per_s=per_gpu * deployment.gpus)


def _gpus_range(deployment: Deployment, error: ExpectedError, question: Question) -> tuple[int, int | None]:
    """Return the GPUs that the rate takes at the fast and the slow end of the error, without the margin."""
    if deployment.tail is not None:
        # The percentile is taken to need the same share of spare capacity at both ends.
        by_mean = deployment.gpus_if(1, 1, question.targets) or deployment.gpus
        deployment = deployment.changed(rate=deployment.rate * max(deployment.gpus / by_mean, 1))
    fewest = deployment.gpus_if(error.tpot.low, error.throughput.high, question.limits)
    most = deployment.gpus_if(error.tpot.high, error.throughput.low, question.limits)
    return min(fewest or deployment.gpus, deployment.gpus), most and max(most, deployment.gpus)


def _max_length(model: ServingModel, candidate: Candidate, question: Question) -> int | None:
    """Return the longest request that the KV cache is sure to hold, if that is less than the model allows."""
    scenario = question.scenario
    in_memory = model.largest_batch(candidate.gpu.memory * question.memory_fraction)
    tokens = max(in_memory, 1) * (scenario.input_len + scenario.output_len)
    return tokens if tokens < (model.trace.limit or math.inf) else None


def _server(candidate: Candidate, question: Question, role: Role, replicas: int, batch: int) -> Server:
    """Describe a pool whose ranks admit `batch` requests."""
    model = candidate.model.for_prompts if role == "prefill" else candidate.model
    return Server(
        names=question.names,
        scenario=question.scenario,
        gpu=candidate.gpu,
        parallel=candidate.parallel,
        replicas=replicas,
        role=role,
        quant=candidate.quant,
        precision=candidate.precision,
        checkpoint_scheme=checkpoint_scheme(model.spec),
        max_running=batch,
        prefill_chunk=model.workload.prefill_chunk,
        memory=model.memory(batch),
        memory_fraction=question.memory_fraction,
        max_length=_max_length(candidate.model, candidate, question),
    )


def _servers(deployment: Deployment, estimate: ServingEstimate, question: Question) -> list[Server]:
    design = deployment.design
    main = _server(design.main, question, design.prefill and "decode", deployment.replicas, estimate.batch)
    main = main._replace(prefill_chunk=estimate.prefill_chunk)
    if question.random_arrivals or question.percentile is not None:
        main = main._replace(max_running=deployment.room_for_bursts)
    if design.prefill is None:
        return [main._replace(cache_tokens=deployment.cache_tokens(main.max_running))]
    candidate, worker = design.prefill
    prompts = worker.batch * candidate.parallel.pipeline_parallel_size
    prefill = _server(candidate, question, "prefill", deployment.prefills, prompts)
    # A prompt keeps its place until the decode pool has read its KV cache.
    return [prefill._replace(max_running=max(min(4 * prompts + 8, candidate.max_batch), prompts)), main]


def _latency_risks(deployment: Deployment, estimate: ServingEstimate, question: Question) -> Iterator[str]:
    found = deployment.tail or estimate
    if deployment.tail and question.engine != OURS:
        engine = ENGINE_TITLES[question.engine]
        yield f"No percentile of {engine} was measured. These are simulated, and take the error of its means."
    latencies = [
        ("time per output token", estimate.error.tpot.high * found.tpot_s, question.limits.tpot_s),
        ("time to first token", estimate.error.ttft.high * found.ttft_s, question.limits.ttft_s),
    ]
    for name, slow_s, limit in latencies:
        if slow_s > limit:
            yield f"The {name} may reach {show_time(slow_s)}, against a limit of {show_limit(limit)}."


def _launch_risks(server: Server, served: ServingModel, question: Question) -> Iterator[str]:
    engine = ENGINE_TITLES[question.engine]
    if question.engine == OURS:
        if not isinstance(served.steps, PagedSteps):
            yield "tensorcast serve needs a model that it can page, so this one may run only under tensorcast generate."
        reason = question.scenario.speculative and why_no_speculation(server.parallel)
        if reason:
            yield f"The command runs without drafts, and slower than planned, because tensorcast's {reason}."
        return
    model, _ = server.checkpoint(can_quantize=question.engine != "trtllm")
    if not question.names.model.startswith(model):
        yield f"{engine} needs a checkpoint that is quantized this way already; put its name in place of {model}."


def build_plan(deployment: Deployment, question: Question, frontier: bool = False) -> Plan:
    main = deployment.design.main
    is_split = deployment.design.prefill is not None
    estimate = _split_estimate(deployment) if is_split else _whole_estimate(deployment, question)
    tail = deployment.tail
    if tail is not None:
        estimate = dataclasses.replace(estimate, tpot_s=tail.mean_tpot_s, ttft_s=tail.mean_ttft_s)
    world_size = main.gpus if is_split or deployment.gpus > MAX_WORLD else deployment.gpus
    servers = _servers(deployment, estimate, question)
    launches = launches_of(question.engine, servers)
    shared_names = question.names.without_paths()
    cost = deployment.cost if question.prices else None
    tokens_per_hour = deployment.rate * question.scenario.output_len * 3600
    risks = [
        *estimate.error.unmeasured,
        *([] if estimate.complete else ["The estimate is incomplete, and its notes say what it leaves out."]),
        *_latency_risks(deployment, estimate, question),
        *_launch_risks(servers[-1], main.model, question),
    ]
    return Plan(
        **{field.name: getattr(estimate, field.name) for field in dataclasses.fields(estimate)},
        engine=question.engine,
        parallel=dataclasses.replace(main.parallel, world_size=world_size),
        quant=main.quant,
        precision=str(main.precision),
        replicas=deployment.replicas,
        gpus=deployment.gpus,
        gpus_range=_gpus_range(deployment, estimate.error, question),
        request_rate=deployment.rate,
        cost_per_million_tokens=cost and cost / tokens_per_hour * 1e6,
        cost_per_month=cost and cost * HOURS_IN_MONTH,
        percentile=question.percentile if tail else None,
        percentile_tpot_s=tail and tail.tpot_s,
        percentile_ttft_s=tail and tail.ttft_s,
        command=as_script(launches),
        launches=launches,
        launches_without_paths=launches_of(question.engine, [x._replace(names=shared_names) for x in servers]),
        risks=tuple(risks),
        frontier=frontier,
    )
