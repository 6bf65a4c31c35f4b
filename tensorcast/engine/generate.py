"""`generate` and `score`: check the arguments, and run the prompts on the engine or else through transformers' loop."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tensorcast.config.engine_defaults import BLOCK_SIZE, MAX_BATCH, check_engine_sizes
from tensorcast.config.sampling import SamplingParams
from tensorcast.config.speculative import Speculative
from tensorcast.distributed.groups import gather_in_dp_rank
from tensorcast.engine.intake import Intake, check_time_limit, require_list, to_python
from tensorcast.engine.job import Job, run_job
from tensorcast.engine.kept import kept_state
from tensorcast.engine.models import check_model, paged_step, prepared_for, unchanged_step
from tensorcast.engine.pageable import Unpageable
from tensorcast.engine.request import Logprobs, Request
from tensorcast.engine.settings import warn_of_other_searches
from tensorcast.engine.speculation.setup import Speculation
from tensorcast.engine.unpaged import run_unpaged
from tensorcast.graph.report import Skip
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.utils.errors import Interrupted, TensorcastError, require_count


class Completion(list[int]):
    """A prompt's new tokens, with the logprobs that were asked for."""

    logprobs: list[Logprobs] | None  # one for each new token
    prompt_logprobs: list[Logprobs] | None  # one for each token of the prompt after the first


def generate(
    model: PreTrainedModel,
    prompts: Iterable[Sequence[int] | Mapping[str, object]],
    max_new_tokens: int | Sequence[int] = 64,
    *,
    min_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Collection[int] | None = None,
    stop_strings: Sequence[str] | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    logit_bias: Mapping[int, float] | None = None,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    json_schema: Mapping[str, Any] | str | None = None,
    json_object: bool | None = None,
    regex: str | None = None,
    choices: Sequence[str] | None = None,
    grammar: str | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    prefill_chunk: int | None = None,
    max_batch: int = MAX_BATCH,
    cache_tokens: int | None = None,
    block_size: int = BLOCK_SIZE,
    prefix_cache: bool = True,
    speculative: Speculative | str | None = None,
    on_token: Callable[[int, int, bool], object] | None = None,
) -> list[list[int]]:
    """Return each prompt's new token ids, up to and including its first stop token.

    A prompt is a list of token ids, or the output of the model's processor for one text with its images.
    The sampling settings are those of `SamplingParams`. The penalties, bans and stop strings of the model's generation
    config apply, but it is greedy unless it is given a temperature. With `logprobs` or `prompt_logprobs`, each list has
    those as attributes. `tokenizer` adds its end token, and stop strings and constraints need it; `load` finds one.
    `on_token(index, token, finished)` is called with each token as it arrives. The KV cache holds `cache_tokens`,
    or what the free memory allows. On Ctrl-C, `Interrupted` carries the finished results.
    `speculative` turns on speculative decoding, which changes only the speed.
    """
    check_model(model, "generate")
    params = SamplingParams(
        min_new_tokens=min_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        stop_tokens=stop_tokens,
        stop_strings=stop_strings,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        logit_bias=logit_bias,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        json_schema=json_schema,
        json_object=json_object,
        regex=regex,
        choices=choices,
        grammar=grammar,
    )
    check_engine_sizes(max_batch, cache_tokens, prefill_chunk, block_size, prefix_cache)
    if on_token is not None and not callable(on_token):
        raise TensorcastError(f"on_token must be a function of an index, a token and a flag, not {on_token!r}")

    intake = Intake(model, tokenizer)
    prepared = prepared_for(model)
    params = intake.resolve(params, config_sampling=False)
    if intake.settings.watermarking_config is not None and params.temperature:
        raise TensorcastError(
            "the model's generation config sets watermarking_config, which generate applies only when it is greedy; "
            "model.generate samples with it"
        )
    check_time_limit(intake.settings, prepared.options.parallel.ranks_per_dp_rank)
    params = dataclasses.replace(params, seed=_choose_seed(params, prepared))
    listed = require_list(prompts, "prompts", "prompts, each a list of token ids or a processor's output")
    requests = _requests_of(intake, listed, params, max_new_tokens)
    warn_of_other_searches(intake.generation_config)

    unfinished = [request for request in requests if request.finish is None]
    speculation = Speculation.of(speculative, prepared, block_size)
    job = Job(unfinished, intake.settings, prefill_chunk, max_batch, cache_tokens, prefix_cache, on_token, speculation)
    try:
        _run(model, prepared, job, block_size, "generate")
    except KeyboardInterrupt as error:
        raise Interrupted([_result_of(request) if request.finish else None for request in requests]) from error
    return list(map(_result_of, requests))


def score(
    model: PreTrainedModel,
    sequences: Iterable[Sequence[int]],
    *,
    prefill_chunk: int | None = None,
    max_batch: int = MAX_BATCH,
    cache_tokens: int | None = None,
    block_size: int = BLOCK_SIZE,
) -> list[list[float]]:
    """Return, for each sequence, the log probability of every token after the first.

    The sequences run in batches and in chunks, so the logits of a long one are never held at once.
    """
    check_model(model, "score")
    check_engine_sizes(max_batch, cache_tokens, prefill_chunk, block_size, False)
    intake = Intake(model, None, "score")
    params = SamplingParams(max_new_tokens=0, prompt_logprobs=0, seed=0, stop_tokens=())
    params = intake.resolve(params, config_sampling=False)
    requests = []
    for index, sequence in enumerate(require_list(sequences, "sequences", "sequences, each a list of token ids")):
        label = f"sequence {index}"
        requests.append(intake.request(index, label, intake.token_ids(sequence, label), params))

    unfinished = [request for request in requests if request.finish is None]
    job = Job(unfinished, intake.settings, prefill_chunk, max_batch, cache_tokens, prefix_cache=False)
    _run(model, prepared_for(model), job, block_size, "score")
    return [
        [logprobs[token] for token, logprobs in zip(request.token_ids[1:], request.prompt_logprobs, strict=True)]
        for request in requests
    ]


def _run(model: PreTrainedModel, prepared: Prepared, job: Job, block_size: int, caller: str) -> None:
    """Run a job on the paged engine, or warn and run it through transformers' loop."""
    if not (job.requests or prepared.options.parallel.dp_ranks_share_layers):  # other DP ranks need this one's steps
        return
    with prepared.lock, torch.inference_mode(False), torch.no_grad():
        if _run_on_last_step(model, prepared, job, block_size):
            return
        try:
            if job.settings.unpageable_field:
                raise Unpageable(f"its generation config sets {job.settings.unpageable_field}", one_at_a_time=True)
            if job.why_images_are_unpageable:
                raise Unpageable(f"it has images, and {job.why_images_are_unpageable}")
            step = paged_step(model, prepared, block_size, job.has_images, job.hidden_layers)
        except Unpageable as error:
            cause, one_at_a_time = error.reason, error.one_at_a_time
        else:
            run_job(prepared, step, job)
            return

        is_prepared = hasattr(prepared.model, "_tensorcast")
        how = "" if is_prepared else ", and uncompiled as the model is not prepared"
        how += ", and without speculative decoding" if job.speculation else ""
        reason = f"{caller} uses transformers' cache and loop, which is slower{how}, because {cause}"
        warnings.warn(f"tensorcast cannot page this model: {reason}", stacklevel=3)
        run_unpaged(model, job, one_at_a_time)
        skip = Skip("capture", "", "the paged cache", reason)
        reports = prepared.backend.reports
        if is_prepared and reports and skip not in reports[-1].skipped:
            reports[-1].skipped.append(skip)


def _run_on_last_step(model: PreTrainedModel, prepared: Prepared, job: Job, block_size: int) -> bool:
    """Start on the last call's step, and check only then that the model is unchanged. Return False if it is not.

    That check takes the host a millisecond or two, for which the first token would otherwise wait.
    """
    kept = kept_state(prepared)
    if kept.runner is None or job.settings.unpageable_field or prepared.options.parallel.replica_size > 1:
        return False
    step = kept.runner.step
    if (step.takes_images, step.hidden_layers) != (job.has_images, job.hidden_layers) or job.why_images_are_unpageable:
        return False

    def is_unchanged() -> bool:
        kept.was_unchanged = unchanged_step(model, prepared, block_size, step.takes_images, job.hidden_layers) is step
        return kept.was_unchanged

    if not kept.was_unchanged:  # a model that changes before each call would waste a step each time
        return is_unchanged() and run_job(prepared, step, job)
    is_safe = step.layout.block_size == block_size and step.state.has_same_tensors()
    return is_safe and not torch.is_autocast_enabled(step.device.type) and run_job(prepared, step, job, is_unchanged)


def _choose_seed(params: SamplingParams, prepared: Prepared) -> int:
    """Return the given seed, or draw one from torch's generator. The ranks of a DP rank use that of their first."""
    if params.seed is not None or not params.temperature:
        return params.seed or 0
    seed = int(torch.randint(2**62, (), device="cpu"))
    return gather_in_dp_rank([seed], prepared.options.parallel)[0][0]


def _requests_of(
    intake: Intake, prompts: list[object], params: SamplingParams, max_new_tokens: object
) -> list[Request]:
    """Return a request for each prompt, or raise for the first prompt that is invalid or too long."""
    max_new_tokens = to_python(max_new_tokens)
    if not isinstance(max_new_tokens, Iterable):
        require_count("max_new_tokens", max_new_tokens, 0)
        max_new_tokens = [max_new_tokens] * len(prompts)
    counts = require_list(max_new_tokens, "max_new_tokens", "counts or one count")
    if len(counts) != len(prompts):
        raise TensorcastError(f"max_new_tokens has {len(counts)} counts for {len(prompts)} prompts")

    requests = []
    by_count: dict[int, SamplingParams] = {}
    for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
        label = f"prompt {index}"
        require_count(f"max_new_tokens of {label}", count, 0)
        if count not in by_count:
            by_count[count] = dataclasses.replace(params, max_new_tokens=count)
        token_ids, images = intake.prompt(prompt, label)
        requests.append(intake.request(index, label, token_ids, by_count[count], stream=index, images=images))
    return requests


def _result_of(request: Request) -> list[int]:
    params = request.params
    if params.logprobs is None and params.prompt_logprobs is None:
        return request.output_token_ids
    completion = Completion(request.output_token_ids)
    completion.logprobs = None if params.logprobs is None else request.logprobs
    completion.prompt_logprobs = None if params.prompt_logprobs is None else request.prompt_logprobs
    return completion
