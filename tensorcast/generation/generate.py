"""`generate`: from many prompts to their new tokens."""

import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tensorcast.errors import Interrupted, TensorcastError, require_count
from tensorcast.generation.defaults import BLOCK_SIZE, MAX_BATCH, PREFILL_CHUNK, check_sampling
from tensorcast.generation.engine import Engine
from tensorcast.generation.job import Job, requests_of, stops_of
from tensorcast.generation.pageable import Unpageable
from tensorcast.generation.paging import PagedModel
from tensorcast.generation.sampling import Sampler
from tensorcast.generation.unpaged import generate_unpaged
from tensorcast.models.prepared import Prepared
from tensorcast.options import Options
from tensorcast.ranks.groups import gather_numbers
from tensorcast.report import Skip


def _prepared(model: Any) -> Prepared:
    """A model that was not prepared keeps its own forward, and gets the default options here."""
    if not hasattr(model, "_tensorcast") and not hasattr(model, "_tensorcast_aside"):
        model._tensorcast_aside = Prepared(model, model.forward, Options())
    return getattr(model, "_tensorcast", None) or model._tensorcast_aside


def _seed(given: int | None, samples: bool, prepared: Prepared) -> int:
    """From torch's generator if none is given, and then that of the group's first rank."""
    if given is not None or not samples:
        return given or 0
    own, ranks = int(torch.randint(2**62, (), device="cpu")), prepared.options.parallel.tensor_parallel_size
    return gather_numbers([own], ranks)[0][0] if ranks > 1 else own


def _circumstances(model: Any) -> tuple[Any, ...]:
    """What Dynamo's guards do not watch, though it decides whether and how a model is paged."""
    hooks = tuple(hook for part in model.modules() for hook in (*part._forward_pre_hooks, *part._forward_hooks))
    config = json.dumps(model.config.to_dict(), skipkeys=True, default=lambda value: type(value).__name__)
    autocast = torch.is_autocast_enabled(model.device.type)
    return model.dtype, model.device, model.training, model.config._attn_implementation, config, autocast, hooks


def _run(prepared: Prepared, job: Job, block: int) -> None:
    model: Any = prepared.model
    key = block, *_circumstances(model)
    try:
        if key not in prepared.paged:
            prepared.paged.clear()
            prepared.paged[key] = PagedModel(prepared, block)
        if isinstance(prepared.paged[key], PagedModel):
            Engine(prepared.paged[key], job).run()
            return
    except Unpageable as error:
        if any(request.tokens for request in job.requests):
            raise TensorcastError(f"this model stopped being pageable partway, because {error.reason}") from error
        prepared.paged[key] = error.reason
    for request in job.requests:
        request.awaited = 0
    installed = hasattr(model, "_tensorcast")
    how = "" if installed else ", uncompiled as the model is not prepared"
    reason = f"generate uses transformers' cache and loop{how}, because {prepared.paged[key]}"
    warnings.warn(f"tensorcast cannot page this model: {reason}", stacklevel=3)
    generate_unpaged(model, job)
    skip = Skip("capture", "", "the paged cache", reason)
    if installed and prepared.backend.reports and skip not in prepared.backend.reports[-1].skipped:
        prepared.backend.reports[-1].skipped.append(skip)


def generate(
    model: Any, prompts: Iterable[Sequence[int]], max_new_tokens: int | Sequence[int] = 64, *,
    temperature: float = 0.0, top_k: int | None = None, top_p: float = 1.0, seed: int | None = None,
    stop_tokens: Iterable[int] | None = None, prefill_chunk: int = PREFILL_CHUNK, max_batch: int = MAX_BATCH,
    cache_tokens: int | None = None, block_size: int = BLOCK_SIZE,
    on_token: Callable[[int, int, bool], object] | None = None,
) -> list[list[int]]:  # fmt: skip
    """Each prompt's new token ids, up to and with its first stop token. Those are by default the model's own.

    A temperature of 0 is greedy. `on_token(index, token, finished)` hears of each token as it arrives. The cache holds
    `cache_tokens`, or what free memory allows. On Ctrl-C, `Interrupted` carries the results that were finished.
    """
    if hasattr(model, "_orig_mod"):
        raise TensorcastError("generate compiles the model itself; pass the original, and give its options to prepare")
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "config") and hasattr(type(model), "generate")):
        raise TensorcastError(
            f"generate takes a transformers model that generates text, as tensorcast.load gives, not a "
            f"{type(model).__name__}"
        )
    check_sampling(temperature, top_k, top_p, seed)
    for name, count in {"prefill_chunk": prefill_chunk, "max_batch": max_batch, "block_size": block_size}.items():
        require_count(name, count)
    if cache_tokens is not None:
        require_count("cache_tokens", cache_tokens)
    if on_token is not None and not callable(on_token):
        raise TensorcastError(f"on_token must be a function of an index, a token and a flag, not {on_token!r}")
    if model.device.type == "meta":
        raise TensorcastError("this model's weights are on the meta device; to price it, use estimate_serving")
    requests, stops = requests_of(model, prompts, max_new_tokens), stops_of(model, stop_tokens)
    prepared = _prepared(model)
    sampler = Sampler(temperature, top_k, top_p, _seed(seed, temperature > 0, prepared))
    unfinished = [request for request in requests if not request.finished]
    job = Job(unfinished, sampler, stops, prefill_chunk, max_batch, cache_tokens, on_token)
    try:
        if unfinished or prepared.options.parallel._mixes_tokens:
            with prepared.lock, torch.inference_mode(False), torch.no_grad():
                _run(prepared, job, block_size)
    except KeyboardInterrupt as error:
        raise Interrupted([request.tokens if request.finished else None for request in requests]) from error
    return [request.tokens for request in requests]
