"""Runs a model that cannot be paged through transformers' loop and cache, with our sampler and stop rules."""

import dataclasses
import itertools
import math

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from tensorcast.engine.intake import vocab_size_of
from tensorcast.engine.job import Job
from tensorcast.engine.request import Logprobs, Request
from tensorcast.engine.sampling import NO_TOKEN, SampledRows, Sampler
from tensorcast.engine.settings import OVERRIDDEN, GenerationSettings
from tensorcast.engine.stops import end_tokens_in
from tensorcast.engine.transfer import Transfers
from tensorcast.engine.user_code import overridden_generation_method
from tensorcast.hf import lockstep
from tensorcast.hf.introspection import uses_default_cache
from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.weights.adapters import base_model


def _config_changes(model: PreTrainedModel, job: Job) -> dict[str, object]:
    """Return the keywords with which transformers' `generate` follows the job. They name only what must change."""
    config = model.generation_config
    settings = job.settings
    params = job.requests[0].params  # all have the same, but for their lengths
    stop_tokens = job.requests[0].stop_tokens
    wanted = OVERRIDDEN | vars(settings)
    wanted |= {"stop_strings": None, "max_time": None}  # each request checks these itself
    if not stop_tokens:
        wanted["exponential_decay_length_penalty"] = None
    if params.constraint:
        wanted["forced_eos_token_id"] = None
    changes: dict[str, object] = {}
    for name, value in wanted.items():
        current = getattr(config, name, None)
        if current is not None and repr(current) != repr(value):  # transformers tells a penalty of 2 from one of 2.0
            changes[name] = value
    if params.repetition_penalty != (settings.repetition_penalty or 1):
        changes["repetition_penalty"] = float(params.repetition_penalty or 1)
    if params.min_new_tokens != (settings.min_new_tokens or 0):
        changes["min_new_tokens"] = params.min_new_tokens
    if params.logit_bias:
        biases = dict(settings.sequence_bias or {})
        biases |= {(token,): biases.get((token,), 0.0) + bias for token, bias in params.logit_bias.items()}
        changes["sequence_bias"] = biases
    if params.logprobs is not None:
        changes |= {"output_logits": True, "return_dict_in_generate": True}
    if set(end_tokens_in(config)) != stop_tokens:
        changes["eos_token_id"] = sorted(stop_tokens) or None
    if config.pad_token_id is not None and not 0 <= config.pad_token_id < vocab_size_of(model):
        changes["pad_token_id"] = 0  # a row that has finished is fed this token
    return changes


def _new_sampler(scores: Tensor, num_rows: int, transfers: Transfers) -> Sampler:
    last_token_ids = torch.zeros(num_rows, dtype=torch.long, device=scores.device)
    return Sampler(GenerationSettings(), num_rows, 1, scores.shape[-1], last_token_ids, transfers)


def _logprobs_of(logits: Tensor, targets: list[int], count: int) -> list[Logprobs]:
    sampler = _new_sampler(logits, 1, Transfers(logits.device))
    return sampler.score(logits.contiguous(), targets, [count] * len(targets))()


class _SamplingProcessor:
    """The last of transformers' logits processors. It leaves only the sampled token for the loop's argmax."""

    def __init__(self, batch: list[Request]) -> None:
        self.batch = batch
        self.steps = 0
        self.tokens: list[int] = []  # of the last step
        params = batch[0].params
        has_penalties = params.presence_penalty or params.frequency_penalty
        self.changes_choice = bool(params.temperature or has_penalties or params.constraint)

    def _start(self, scores: Tensor) -> None:
        self.transfers = Transfers(scores.device)
        self.sampler = _new_sampler(scores, len(self.batch), self.transfers)
        for row, request in enumerate(self.batch):
            rest = dataclasses.replace(
                request.params, repetition_penalty=1.0, min_new_tokens=0, logit_bias={}, logprobs=None
            )
            self.sampler.start(row, rest, request.token_ids, [], request.stream)

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        if not self.steps:
            self._start(scores)
        indices = list(range(len(self.batch)))
        lengths = [request.num_prompt_tokens + self.steps for request in self.batch]
        rows = SampledRows(indices, lengths, self.transfers.upload(np.array([indices, lengths], np.int64)))
        masks = {
            row: request.constraint.mask(request)
            for row, request in enumerate(self.batch)
            if request.constraint is not None and request.finish is None
        }
        self.tokens = [sampled.token for sampled in self.sampler.sample_within(masks, scores.contiguous(), rows)()]
        self.steps += 1
        if not self.changes_choice:
            return scores
        chosen = torch.tensor(self.tokens, device=scores.device).clamp(min=0)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)


def _image_keywords(model: PreTrainedModel, request: Request) -> dict[str, Tensor]:
    inputs = {} if request.images is None else request.images.inputs
    return {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}


def _call_generate(model: PreTrainedModel, batch: list[Request], keywords: dict[str, object]) -> object:
    ids = torch.tensor([request.token_ids for request in batch], device=model.device)
    keywords = keywords | {"attention_mask": torch.ones_like(ids)} | _image_keywords(model, batch[0])
    keywords["max_new_tokens"] = max(request.max_new_tokens for request in batch)
    if base_model(model) is not model:
        return model.generate(input_ids=ids, **keywords)  # some of peft's classes take only keywords
    return model.generate(ids, **keywords)


def _add_logprobs(batch: list[Request], output: object) -> None:
    """Give each request the logprobs of its new tokens, from the logits that transformers has kept."""
    count = batch[0].params.logprobs
    if count is None:
        return
    by_step = getattr(output, "logits", None)
    if by_step is None or any(len(by_step) < len(request.output_token_ids) for request in batch):
        raise TensorcastError("the model's overridden generate does not return its logits, so it has no logprobs")
    for row, request in enumerate(batch):
        tokens = request.output_token_ids
        logits = [step_logits[row] for step_logits in by_step[: len(tokens)]]
        request.logprobs = _logprobs_of(torch.stack(logits), tokens, count) if tokens else []


def _generate_batch(model: PreTrainedModel, batch: list[Request], job: Job, changes: dict[str, object]) -> None:
    """Generate for one batch. The tokens are read in a stopping criterion, which the loop calls after each step."""
    processor = _SamplingProcessor(batch)

    def take_tokens(ids: Tensor, *_: object, **__: object) -> Tensor:
        for request, token, sampled in zip(batch, ids[:, -1].tolist(), processor.tokens, strict=True):
            if request.finish is None:
                job.deliver(request.end_for_bad_logits() if sampled == NO_TOKEN else request.append_output(token, None))
        return torch.tensor([request.finish is not None for request in batch], device=ids.device)

    callbacks = {
        "logits_processor": LogitsProcessorList([processor]),
        "stopping_criteria": StoppingCriteriaList([take_tokens]),
    }
    _add_logprobs(batch, _call_generate(model, batch, changes | callbacks))
    for request in batch:
        if request.constraint is not None:
            request.constraint.release()


def _generate_through_override(model: PreTrainedModel, request: Request, job: Job, changes: dict[str, object]) -> None:
    """Take the tokens from what a user's own `generate` returns, since it may edit them or replace the loop."""
    if request.constraint is not None:
        raise TensorcastError(
            f"the model's overridden generate may edit its tokens, so it takes no {request.params.constraint}"
        )
    processor = _SamplingProcessor([request])
    if processor.changes_choice:
        changes = changes | {"logits_processor": LogitsProcessorList([processor])}
    try:
        output = _call_generate(model, [request], changes)
    except TypeError as error:
        raise TensorcastError(f"the model's overridden generate fails on our call: {first_line(error)}") from error
    if processor.changes_choice and not processor.steps:
        raise TensorcastError("the model's overridden generate drops logits_processor, so it cannot sample here")
    sequences = getattr(output, "sequences", output)
    text = sequences[0].tolist() if isinstance(sequences, Tensor) and sequences.ndim == 2 else []
    start = text[:1] if model.config.is_encoder_decoder else request.token_ids
    if not text or text[: len(start)] != start:
        raise TensorcastError("the model's overridden generate must return the prompt's ids and then the new ones")
    tokens = text[len(start) :]
    request.max_new_tokens = min(request.max_new_tokens, len(tokens))  # it may have stopped earlier
    for token in tokens:
        if request.finish is None:
            job.deliver(request.append_output(token, None))
    request.finish = request.finish or "stop"
    _add_logprobs([request], output)


def _score_prompt(model: PreTrainedModel, request: Request) -> None:
    """Compute a prompt's logprobs in one call of the model, which holds all its logits."""
    if getattr(model.config, "is_encoder_decoder", False):
        raise TensorcastError("a model with an encoder does not predict its prompt, so that has no logprobs")
    ids = torch.tensor([request.token_ids], device=model.device)
    logits = model(input_ids=ids, use_cache=False, **_image_keywords(model, request)).logits[
        0, -len(request.token_ids) : -1
    ]
    request.prompt_logprobs = _logprobs_of(logits, request.token_ids[1:], request.params.prompt_logprobs or 0)
    if any(math.isnan(logprob) for row in request.prompt_logprobs for logprob in row.values()):
        raise TensorcastError(request.end_for_bad_logits().error)


def _batches(requests: list[Request], job: Job, max_batch: int) -> list[list[Request]]:
    """Group prompts of one length, because padding reaches the state of some models that cannot be paged."""
    if max_batch == 1 or job.has_images:
        return [[request] for request in requests]

    def batch_key(request: Request) -> tuple[int, int]:
        forces_end = job.settings.forced_eos_token_id is not None  # at the limit of the whole batch
        return request.num_prompt_tokens, request.max_new_tokens if forces_end else 0

    batches = []
    for _, group in itertools.groupby(sorted(requests, key=batch_key), batch_key):
        alike = list(group)
        batches += [alike[start : start + max_batch] for start in range(0, len(alike), max_batch)]
    return batches


def run_unpaged(model: PreTrainedModel, job: Job, one_at_a_time: bool) -> None:
    """Run a job through the `generate` of a model or of its peft wrapper."""
    base = base_model(model)
    generating = [request for request in job.requests if request.max_new_tokens]
    changes = _config_changes(model, job) if generating else {}
    overridden = overridden_generation_method(model) or overridden_generation_method(base)
    shares_batches = not one_at_a_time and uses_default_cache(base)  # RWKV's own state mixes a batch's rows
    with lockstep.one_generation(base):
        for request in job.requests:
            if request.num_tokens_to_score:
                _score_prompt(model, request)
            if not request.max_new_tokens:
                request.end("length")
        if overridden:
            for request in generating:
                _generate_through_override(model, request, job, changes)
        else:
            for batch in _batches(generating, job, job.max_batch if shares_batches else 1):
                _generate_batch(model, batch, job, changes)
