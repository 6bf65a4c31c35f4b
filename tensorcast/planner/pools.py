"""Split (disaggregated) serving: a prefill pool sends each prompt's KV cache to a decode pool, at matched rates."""

import dataclasses
import math

from tensorcast.estimator.sizes import largest
from tensorcast.planner.engine_overheads import queueing_of
from tensorcast.planner.expected_error import expected_error
from tensorcast.planner.serving_estimate import PrefillPool, ServingEstimate
from tensorcast.planner.serving_model import DecodeWorker, PrefillWorker, ServingModel, bottleneck_of
from tensorcast.planner.steady_state import pool_ttft
from tensorcast.utils.errors import TensorcastError

LINK_EFFICIENCY = 0.8  # assumed for a KV transfer
PREFILL_UTILIZATION = 0.9  # the most that `matched_workers` plans with


def check_pools(prefill: ServingModel, decode: ServingModel) -> None:
    """Raise if one pool cannot use the other's KV cache."""
    if prefill.kv_cache != decode.kv_cache:
        dtypes = [pool.kv_cache or "16 bits" for pool in (prefill, decode)]
        raise TensorcastError(f"both pools must keep their KV cache in one dtype, not in {dtypes[0]} and {dtypes[1]}")


def transfer_seconds(prefill: ServingModel, decode: ServingModel, gpus: int, tokens: int | None = None) -> float:
    """Return the time to send the KV cache of one prompt, or of so many tokens, in a deployment of `gpus` GPUs.

    Each rank sends or receives its own part. The pools share a node's links only if they fit in one node together.
    """
    if prefill.gpu == decode.gpu and gpus <= decode.gpu.gpus_per_node:
        link = decode.gpu.link_among(2)
    else:
        link = min(prefill.gpu.network, decode.gpu.network)
    rank_bytes = max(model.for_prompts.memory(1).kv_cache for model in (prefill, decode))
    share = 1 if tokens is None else tokens / decode.scenario.input_len
    return share * rank_bytes / (link * LINK_EFFICIENCY)


def _prefill_rate(prefill: PrefillWorker, decode: DecodeWorker, gpus: int) -> float:
    """Return the most prompts a second that one worker prefills and sends. It does both at the same time."""
    transfer_s = transfer_seconds(prefill.model, decode.model, gpus)
    senders = prefill.model.options.parallel.data_parallel_size
    return min(prefill.requests_per_s, senders / transfer_s if transfer_s else math.inf)


def unqueued_ttft_s(prefill: PrefillWorker, decode: ServingModel, transfer_s: float) -> float:
    """Return the time to first token of a request that finds the prefill pool idle."""
    return queueing_of(decode.options.engine, in_pool=True).front_end_s + prefill.seconds + transfer_s


def matched_workers(prefill: PrefillWorker, decode: DecodeWorker, decode_workers: int) -> int:
    """Return the fewest prefill workers that keep a decode pool full, with some headroom."""
    rate = _prefill_rate(prefill, decode, prefill.gpus + decode_workers * decode.gpus)
    return math.ceil(decode_workers * decode.requests_per_s / (rate * PREFILL_UTILIZATION))


def fed_batch(decode: DecodeWorker, requests_per_s: float) -> float:
    """Return the mean batch of a decode worker's ranks, if it gets at most so many requests a second."""
    model = decode.model
    admitted = model.num_admitted(decode.batch)
    if decode.requests_per_s <= requests_per_s:
        return admitted
    batch = largest(lambda size: model.as_decode(size).requests_per_s <= requests_per_s, 1, admitted) or 1
    return batch * requests_per_s / model.as_decode(batch).requests_per_s


def split_estimate(
    prefill: PrefillWorker, prefill_workers: int, decode: DecodeWorker, decode_workers: int
) -> ServingEstimate:
    """Estimate two pools with `decode.batch` requests in flight for each data-parallel rank of the decode pool.

    If the prefill pool cannot supply them, the decode batches shrink and the other requests wait for their prefill.
    """
    model = decode.model
    check_pools(prefill.model, model)
    output_len = model.scenario.output_len
    gpus = prefill_workers * prefill.gpus + decode_workers * decode.gpus
    ranks = decode_workers * model.options.parallel.data_parallel_size
    in_flight = ranks * decode.batch
    transfer_s = transfer_seconds(prefill.model, model, gpus)
    supply = prefill_workers * _prefill_rate(prefill, decode, gpus)
    if transfer_s:
        supply = min(supply, ranks / transfer_s)

    running = fed_batch(decode, supply / decode_workers)
    admitted = model.num_admitted(decode.batch)
    is_starved = running < admitted
    fed = model.as_decode(min(max(math.floor(running), 1), admitted)) if is_starved else decode
    decode_s = (output_len - 1) * fed.tpot_s
    waits = queueing_of(model.options.engine, in_pool=True)
    prefilled_s = pool_ttft(in_flight, supply, prefill.seconds + transfer_s, prefill.full_step_s, decode_s, waits)
    ttft_s = max(float(prefilled_s), in_flight / (decode_workers * decode.requests_per_s) - decode_s)
    requests_per_s = in_flight / (ttft_s + decode_s)

    same_gpus = prefill.model.gpu == model.gpu
    features = {"split", *model.features, *prefill.model.features, *([] if same_gpus else ["mixed GPUs"])}
    error = expected_error(model.options.engine, [prefill.model.gpu, model.gpu], features)
    notes = [*model.notes(decode.batch, admitted), *prefill.model.notes(1, 1), *error.unmeasured]
    if is_starved:
        notes.append(
            f"The prefill pool supplies only {running:.3g} requests to each decode rank, and the others wait for it. "
            f"Matching the decode pool takes {matched_workers(prefill, decode, decode_workers)} prefill workers."
        )
    if not prefill.memory.fits:
        notes.append(f"The prefill pool does not fit on the {prefill.model.gpu.name}.")
    pool = PrefillPool(
        parallel=prefill.model.options.parallel,
        quant=prefill.model.options.quant,
        workers=prefill_workers,
        gpus=prefill_workers * prefill.gpus,
        batch=prefill.batch,
        prefill_chunk=prefill.model.workload.prefill_chunk,
        memory=prefill.memory,
        utilization=requests_per_s / supply,
        transfer_s=transfer_s,
        hardware=prefill.model.gpu,
    )
    return ServingEstimate(
        ttft_s=ttft_s,
        tpot_s=fed.tpot_s,
        tokens_per_s_per_gpu=requests_per_s * output_len / gpus,
        requests_per_s_per_gpu=requests_per_s / gpus,
        requests_per_s=requests_per_s,
        total_gpus=gpus,
        workers=decode_workers,
        batch=decode.batch,
        max_batch=decode.max_batch,
        prefill_chunk=pool.prefill_chunk,
        kv_cache=model.kv_cache,
        memory=dataclasses.replace(decode.memory, fits=decode.memory.fits and prefill.memory.fits),
        bottleneck="prefill" if is_starved else bottleneck_of(fed.step),
        complete=model.complete and prefill.model.complete,
        hardware=model.gpu,
        prefill=pool,
        error=error,
        notes=tuple(dict.fromkeys(notes)),
    )
