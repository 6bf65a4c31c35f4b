"""Makes the drafter and the policy for each method of speculation."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorcast.checkpoints.draft_heads import load_dflash, load_draft_model, load_mtp
from tensorcast.config.speculative import Speculative, check_runnable
from tensorcast.engine.models import check_model, prepared_for
from tensorcast.engine.scheduler import ScheduledRequest
from tensorcast.engine.speculation.draft_length import AdaptiveDraftLength
from tensorcast.engine.speculation.draft_model import draft_model
from tensorcast.engine.speculation.drafter import DraftContext, Drafter, DraftLengthPolicy
from tensorcast.engine.speculation.head_drafters import DFlashDrafter, MtpDrafter
from tensorcast.engine.speculation.ngram import NgramDrafter
from tensorcast.engine.speculation.prices import gpu_profile
from tensorcast.engine.speculation.step_times import estimate_step_times, nominal_step_times
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.utils.errors import TensorcastError

MAX_VOCABULARY_PADDING = 0.1  # models with one tokenizer may differ by this share of their vocabulary


class LongestDrafts:
    """Drafts as many tokens as it may."""

    def choose(self, parts: Sequence[ScheduledRequest], allowed: Sequence[int]) -> int:
        return allowed[-1]

    def record(self, asked: np.ndarray, drafted: np.ndarray, accepted: np.ndarray) -> None:
        pass


def _smaller_model(given: Any, target: Prepared, block_size: int) -> Drafter:
    model: Any = target.model
    if isinstance(given, str | os.PathLike):
        given = load_draft_model(given, model, target.options)
    check_model(given, "Speculative('draft', model=...)")
    if given.device != model.device:
        raise TensorcastError(
            f"the draft model is on {given.device}, and the model that it drafts for on {model.device}"
        )
    own, other = (each.config.get_text_config(decoder=True).vocab_size for each in (given, model))
    if abs(own - other) > MAX_VOCABULARY_PADDING * max(own, other):
        raise TensorcastError(
            f"a draft model needs the model's tokenizer, but its vocabulary has {own} tokens, and the model's {other}"
        )
    prepared = prepared_for(given)
    check_runnable(Speculative("draft", model=given), prepared.options.parallel)
    if target.options.parallel.tensor_parallel_size % prepared.options.parallel.tensor_parallel_size:
        raise TensorcastError(
            "a draft model must be whole, or split over ranks of the model's own tensor-parallel group"
        )
    return draft_model(given, prepared, block_size)


def make_drafter(config: Speculative, prepared: Prepared, block_size: int) -> Drafter:
    """Return the drafter for a model, or raise if the method does not suit it."""
    if config.method == "ngram":
        return NgramDrafter()
    if config.method == "draft":
        return _smaller_model(config.model, prepared, block_size)
    model: Any = prepared.model
    prepared.finish_plan()
    if config.method == "dflash":
        return DFlashDrafter(prepared_for(load_dflash(config.model, model, prepared.options)), prepared, block_size)
    return MtpDrafter(prepared_for(load_mtp(model, prepared.options)), prepared, block_size)


def make_policy(config: Speculative, drafter: Drafter, context: DraftContext) -> DraftLengthPolicy:
    """Return what chooses the draft length of each step. The drafter has been attached."""
    if not config.adaptive:
        return LongestDrafts()
    gpu = gpu_profile(context.runner.device)
    times = nominal_step_times(context.draft_lengths) if gpu is None else estimate_step_times(drafter, context, gpu)
    return AdaptiveDraftLength(times, drafter, config.tokens)
