"""For a model that cannot be paged: transformers' loop and cache, with our sampling and our stop tokens."""

import itertools
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from tensorcast.generation.job import Job
from tensorcast.generation.sampling import reported
from tensorcast.generation.scheduler import Request
from tensorcast.models import lockstep

STARTS = "bos_token_id", "decoder_start_token_id"


def _generate_batch(model: Any, batch: list[Request], job: Job) -> None:
    picked: list[int] = []

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        chosen = job.sampler(scores, ((request.index, len(request.tokens)) for request in batch))
        picked[:] = reported(chosen, scores).tolist()
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    def take(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        for request, token in zip(batch, picked, strict=True):
            if not request.finished:
                request.add(token, job.stops)
                job.announce(request)
        return torch.tensor([request.finished for request in batch], device=ids.device)

    ids = torch.tensor([request.prompt for request in batch], device=model.device)
    type(model).generate(
        model,
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max(request.limit for request in batch),
        logits_processor=LogitsProcessorList([choose]),
        stopping_criteria=StoppingCriteriaList([take]),
    )


def generate_unpaged(model: Any, job: Job) -> None:
    """Only prompts of one length share a batch, because padding reaches the state of some such models."""
    most = job.max_batch if model._supports_default_dynamic_cache() else 1  # RWKV's own state mixes a batch's rows
    own = model.generation_config  # whatever a call leaves unset, such as a penalty, transformers takes from here
    model.generation_config = GenerationConfig(**{name: getattr(own, name, None) for name in STARTS})
    try:
        by_length = sorted(job.requests, key=lambda request: len(request.prompt))
        for _, group in itertools.groupby(by_length, lambda request: len(request.prompt)):
            while batch := list(itertools.islice(group, most)):
                _generate_batch(model, batch, job)
    finally:
        model.generation_config = own
    if hasattr(model, "_tensorcast"):
        lockstep.step_with_others(model)
