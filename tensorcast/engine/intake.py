"""Checks a caller's prompts and sampling settings, and turns them into requests."""

import functools
import operator
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tensorcast.config.sampling import SamplingParams
from tensorcast.engine.image_intake import ImageIntake, read_mapping
from tensorcast.engine.images import PromptImages
from tensorcast.engine.request import Request
from tensorcast.engine.settings import GenerationSettings, read_settings, resolve
from tensorcast.engine.stops import StopStrings, TimeLimit, end_tokens
from tensorcast.hf.configs import position_limit
from tensorcast.hf.tokenizer import has_tokenizer, load_tokenizer
from tensorcast.utils.errors import TensorcastError

if TYPE_CHECKING:
    from tensorcast.engine.grammars import GrammarCompiler


def to_python(value: object) -> object:
    """Convert a tensor or an array to lists or a number."""
    return value.tolist() if hasattr(value, "tolist") else value


def require_list(value: object, what: str, of: str) -> list[Any]:
    value = to_python(value)
    if isinstance(value, str | bytes) or hasattr(value, "keys") or not isinstance(value, Iterable):
        raise TensorcastError(f"{what} must be a list of {of}, not a value of type {type(value).__name__}")
    return list(value)


def vocab_size_of(model: PreTrainedModel) -> int:
    """Return the number of token ids that a model can read."""
    return model.get_input_embeddings().weight.shape[0]


class Intake:
    """Knows a model's vocabulary, context length, generation config and end tokens."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, caller: str = "generate"
    ) -> None:
        if tokenizer is not None and not hasattr(tokenizer, "eos_token_id"):
            raise TensorcastError(f"tokenizer must be a transformers tokenizer, not a {type(tokenizer).__name__}")
        self.vocab_size = vocab_size_of(model)
        self.max_positions = position_limit(model.config)
        self.generation_config = None if caller == "score" else getattr(model, "generation_config", None)
        self.settings = read_settings(self.generation_config, self.vocab_size)
        self._model = model
        self._caller = caller
        self._given_tokenizer = tokenizer
        self._has_encoder = getattr(model.config, "is_encoder_decoder", False)

    @functools.cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The given tokenizer, or the one in the files that `load` has read. Stop strings and constraints need it."""
        model = self._model
        if self._given_tokenizer is not None:
            return self._given_tokenizer
        for name in getattr(model, "_tensorcast_sources", ())[:1]:
            if not hasattr(model, "_tensorcast_tokenizer") and has_tokenizer(name):
                model._tensorcast_tokenizer = load_tokenizer(name)
        return getattr(model, "_tensorcast_tokenizer", None)

    def end_tokens(self) -> frozenset[int]:
        """Return the stop tokens of a request that gives none."""
        tokens = end_tokens(self._model, self.settings, self._given_tokenizer)
        return frozenset(token for token in tokens if 0 <= token < self.vocab_size)

    def grammar_compiler(self) -> "GrammarCompiler":
        from tensorcast.engine.grammars import compiler_for  # it imports llguidance

        if self._tokenizer is None:
            raise TensorcastError(f"to apply a constraint, {self._caller} needs tokenizer=")
        return compiler_for(self._tokenizer)

    def resolve(self, params: SamplingParams, config_sampling: bool) -> SamplingParams:
        """Fill in what a request does not give. Without `config_sampling`, it is greedy unless it has a temperature."""
        ends = self.end_tokens() if params.stop_tokens is None else frozenset()
        params = resolve(params, self.generation_config, self.vocab_size, ends, config_sampling=config_sampling)
        if params.stop_strings and self._tokenizer is None:
            raise TensorcastError(
                f"the request or the model's generation config has stop_strings, so {self._caller} needs tokenizer="
            )
        return params

    @functools.cached_property
    def images(self) -> ImageIntake:
        return ImageIntake(self._model)

    def prompt(self, prompt: object, label: str) -> tuple[list[int], PromptImages | None]:
        """Return the tokens and the images of a list of token ids, or of a tokenizer's or a processor's output."""
        if not isinstance(prompt, Mapping):
            return self.token_ids(prompt, label), None
        token_ids, inputs = read_mapping(prompt, label)
        if not inputs:
            return self.token_ids(token_ids, label), None
        placeholder = self.images.token_id  # it may lie past the vocabulary
        self.token_ids([0 if token == placeholder else token for token in token_ids], label)
        return token_ids, self.images.read(token_ids, inputs, label)

    def token_ids(self, prompt: object, label: str) -> list[int]:
        """Return a copy of a prompt, or raise if it is no list of the model's tokens."""
        try:
            token_ids = list(map(operator.index, require_list(prompt, label, "token ids")))
        except TypeError as error:
            raise TensorcastError(f"{label} must be a list of token ids: {error}") from error
        if not token_ids:
            raise TensorcastError(f"{label} has no tokens")
        if min(token_ids) < 0 or max(token_ids) >= self.vocab_size:
            token = next(token for token in token_ids if not 0 <= token < self.vocab_size)
            raise TensorcastError(f"{label} has token {token}, but the model's ids run from 0 to {self.vocab_size - 1}")
        return token_ids

    def request(
        self,
        number: int,
        label: str,
        token_ids: list[int],
        params: SamplingParams,
        *,
        was_accepted: bool = False,
        **more: Any,
    ) -> Request:
        """Return a request, or raise if it is longer than the model allows or its constraint is invalid.

        `params` has every field. If it `was_accepted` by another rank, its constraint is compiled in the background.
        """
        assert params.max_new_tokens is not None
        lengths = len(token_ids), params.max_new_tokens
        if self.max_positions and (max(lengths) if self._has_encoder else sum(lengths)) > self.max_positions:
            raise TensorcastError(
                f"{label} can never fit: its {len(token_ids)} tokens and {params.max_new_tokens} new ones exceed the "
                f"model's {self.max_positions} positions"
            )
        checks: list[Callable[[Request], bool]] = []
        if params.stop_strings:
            checks.append(StopStrings(params.stop_strings, self._tokenizer, not self._has_encoder))
        if self.settings.max_time is not None:
            checks.append(TimeLimit(self.settings.max_time))
        constraint = None
        if params.constraint:
            from tensorcast.engine.constraints import Constraint  # it imports llguidance

            constraint = Constraint(self.grammar_compiler(), params, self.vocab_size, was_accepted)
            checks.append(constraint)
        request = Request(
            number,
            label,
            token_ids,
            params,
            stop_checks=checks,
            constraint=constraint,
            queued_at=time.monotonic(),
            **more,
        )
        if request.num_tokens_to_score and (request.min_chunk or max(token_ids) >= self.vocab_size):
            raise TensorcastError(f"this model does not predict the tokens of an image, so {label} has no logprobs")
        return request


def check_time_limit(settings: GenerationSettings, num_ranks: int) -> None:
    if settings.max_time is not None and num_ranks > 1:
        raise TensorcastError(
            "the model's generation config sets max_time, at which the ranks of a sharded model would stop at "
            "different tokens; set model.generation_config.max_time to None"
        )
