"""Reads a model's generation config. Each field is applied, overridden, ignored as harmless, or rejected."""

import math
import operator
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from tensorcast.config.sampling import SamplingParams
from tensorcast.utils.errors import TensorcastError

# `generate` decides these itself. With the value given here, transformers' loop behaves as ours does.
OVERRIDDEN: dict[str, object] = {
    "max_length": None,
    "max_new_tokens": None,
    "do_sample": False,
    "num_beams": 1,
    "num_beam_groups": 1,
    "penalty_alpha": None,
    "num_return_sequences": 1,
    "use_cache": True,
    "cache_implementation": None,
    "cache_config": None,
    "max_cache_len": None,
    "prefill_chunk_size": None,
    "use_mtp": False,
    "prompt_lookup_num_tokens": None,
    "assistant_early_exit": None,
    "is_assistant": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_scores": False,
    "output_logits": False,
    "return_dict_in_generate": False,
}
SAMPLING = "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"
BEAM_SEARCH = "length_penalty", "early_stopping", "diversity_penalty", "low_memory", "renormalize_logits"
DRAFTING = (
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "assistant_ensemble_weight",
    "target_lookbehind",
    "max_matching_ngram_size",
    "speculation_type",
)
EXECUTION = "compile_config", "disable_compile", "continuous_batching_config", "transformers_version"
# These change no token once the fields above are overridden.
HARMLESS = *SAMPLING, *BEAM_SEARCH, *DRAFTING, *EXECUTION
# The end tokens are read with the stop rules. The others matter only in transformers' loop, which reads them itself.
SPECIAL_TOKENS = "eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id"
# A request gets these values for what neither it nor the generation config gives.
NEUTRAL: dict[str, Any] = {
    "min_new_tokens": 0,
    "temperature": 0.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "logit_bias": {},
    "stop_strings": (),
}
# The sampling fields that no request can apply, with their values that do nothing.
UNAPPLIED_SAMPLING = {"top_h": (None,), "typical_p": (None, 1), "epsilon_cutoff": (None, 0), "eta_cutoff": (None, 0)}


@dataclass(frozen=True)
class GenerationSettings:
    """The fields that are applied, under transformers' names and in the forms that it takes. None is unset."""

    sequence_bias: dict[tuple[int, ...], float] | None = None
    encoder_repetition_penalty: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    encoder_no_repeat_ngram_size: int | None = None
    bad_words_ids: list[list[int]] | None = None
    min_length: int | None = None
    min_new_tokens: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: list[int] | None = None
    remove_invalid_values: bool | None = None
    exponential_decay_length_penalty: tuple[int, float] | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    stop_strings: list[str] | None = None
    max_time: float | None = None
    guidance_scale: float | None = None
    watermarking_config: object = None

    @property
    def unpageable_field(self) -> str | None:
        """The name of a field that is set, and that only transformers' own loop applies."""
        if self.guidance_scale not in (None, 1):
            return "guidance_scale"
        return None if self.watermarking_config is None else "watermarking_config"


# The values below come from JSON or from the user, and may be of any type.
def as_list(value: Any) -> list[Any]:
    """Return the items of a list, an array or a tensor, or a list of one number or string."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [value] if isinstance(value, int | float | str) else list(value)


def _number(value: Any) -> float:
    if isinstance(value, str) or math.isnan(value):
        raise ValueError("it must be a number")
    return float(value)


def _penalty(value: Any) -> float:
    if not 0 < _number(value) < math.inf:
        raise ValueError("it must be a number above 0")
    return float(value)


def _decay(value: Any) -> tuple[int, float]:
    start, factor = value
    return operator.index(start), _number(factor)


def _strings(value: Any) -> list[str] | None:
    strings = as_list(value)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError("it must hold strings that are not empty")
    return strings or None


def _parsers(vocab_size: int) -> dict[str, Callable[[Any], object]]:
    """Return, for each applied field, the function that checks its value and normalizes it."""

    def token(value: Any) -> int:
        if not 0 <= operator.index(value) < vocab_size:
            raise ValueError(f"it has token {value}, but the model's ids run from 0 to {vocab_size - 1}")
        return operator.index(value)

    def word(value: Any) -> list[int]:
        if not len(value):
            raise ValueError("it has a sequence without tokens")
        return [token(each) for each in value]

    def biases(value: Any) -> dict[tuple[int, ...], float] | None:
        pairs = value.items() if isinstance(value, dict) else value
        return {tuple(word(tokens)): _number(bias) for tokens, bias in pairs} or None

    def suppressed(value: Any) -> list[int] | None:
        tokens = map(operator.index, as_list(value))
        return [each for each in tokens if 0 <= each < vocab_size] or None  # transformers ignores the rest too

    return {
        "sequence_bias": biases,
        "encoder_repetition_penalty": _penalty,
        "repetition_penalty": _penalty,
        "no_repeat_ngram_size": operator.index,
        "encoder_no_repeat_ngram_size": operator.index,
        "bad_words_ids": lambda value: [word(each) for each in value] or None,
        "min_length": operator.index,
        "min_new_tokens": operator.index,
        "forced_bos_token_id": token,
        "forced_eos_token_id": lambda value: word(as_list(value)),
        "remove_invalid_values": lambda value: value is True,
        "exponential_decay_length_penalty": _decay,
        "suppress_tokens": suppressed,
        "begin_suppress_tokens": suppressed,
        "stop_strings": _strings,
        "max_time": _number,
        "guidance_scale": _number,
        "watermarking_config": lambda value: value,
    }


def _check_unapplied(config: GenerationConfig | None) -> None:
    """Raise for a field that would change the tokens and is not applied, such as one of a later transformers.

    A key that transformers does not know does nothing there either.
    """
    handled = {*vars(GenerationSettings()), *OVERRIDDEN, *HARMLESS, *SPECIAL_TOKENS}
    for name in vars(GenerationConfig()):
        if name not in handled and not name.startswith("_") and getattr(config, name, None):
            raise TensorcastError(
                f"the model's generation config sets {name}, which generate cannot apply; set "
                f"model.generation_config.{name} to None, or remove it from generation_config.json"
            )


def warn_of_other_searches(config: GenerationConfig | None) -> None:
    """Warn if a generation config asks for beam search or contrastive search, whose text would differ."""
    for name in "num_beams", "penalty_alpha":
        value = getattr(config, name, None)
        if value and value != OVERRIDDEN[name]:
            message = f"generate is greedy or samples, so it overrides {name}={value} of the model's generation config"
            warnings.warn(message, stacklevel=3)


def _read_field(config: GenerationConfig | None, name: str, parse: Callable[[Any], object]) -> object:
    """Return a field's checked value, or None if it is unset."""
    value = getattr(config, name, None)
    try:
        return None if value is None else parse(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TensorcastError(f"{name} in the model's generation config is not valid: {error}") from error


def read_settings(config: GenerationConfig | None, vocab_size: int) -> GenerationSettings:
    """Check a generation config, and return the fields that `generate` applies."""
    _check_unapplied(config)
    values: dict[str, Any] = {}
    for name, parse in _parsers(vocab_size).items():
        values[name] = _read_field(config, name, parse)
    return GenerationSettings(**values)


# For each field of a request, the function that converts the generation config's value.
_ALWAYS_INHERITED = {
    "min_new_tokens": lambda value: max(operator.index(value), 0),
    "repetition_penalty": _penalty,
    "stop_strings": _strings,
}
_INHERITED_WHEN_SAMPLING = {"top_k": operator.index, "top_p": _number, "min_p": _number}


def _check_token_ids(what: str, token_ids: Iterable[int] | None, vocab_size: int) -> None:
    highest = max(token_ids or (), default=-1)
    if highest >= vocab_size:
        raise TensorcastError(f"{what} has token {highest}, but the model's ids run from 0 to {vocab_size - 1}")


def _check_unapplied_sampling(config: GenerationConfig | None) -> None:
    for name, harmless in UNAPPLIED_SAMPLING.items():
        if getattr(config, name, None) not in harmless:
            raise TensorcastError(
                f"the model's generation config sets {name}, which a request that samples cannot apply; give a "
                f"temperature of 0, or set model.generation_config.{name} to None"
            )


def resolve(
    params: SamplingParams,
    generation_config: GenerationConfig | None,
    vocab_size: int,
    end_tokens: frozenset[int],
    *,
    config_sampling: bool = True,
) -> SamplingParams:
    """Check a request's token ids, and fill what it does not give from the generation config or else from NEUTRAL.

    Only `max_new_tokens`, `seed`, the logprobs and the constraints can stay None. Without `config_sampling`, the
    config's sampling fields and its `max_new_tokens` are not read, so a request without a temperature is greedy.
    """
    _check_token_ids("stop_tokens", params.stop_tokens, vocab_size)
    _check_token_ids("logit_bias", params.logit_bias, vocab_size)
    values: dict[str, Any] = {name: value for name, value in vars(params).items() if value is not None}

    def inherit(parsers: dict[str, Any]) -> None:
        for name, parse in parsers.items():
            value = None if name in values else _read_field(generation_config, name, parse)
            if value is not None:
                values[name] = value

    inherit(_ALWAYS_INHERITED)
    if config_sampling:
        inherit({"max_new_tokens": operator.index})
        if getattr(generation_config, "do_sample", None):
            inherit({"temperature": _number})
            values.setdefault("temperature", 1.0)
        if values.get("temperature"):
            _check_unapplied_sampling(generation_config)
            inherit(_INHERITED_WHEN_SAMPLING)
    values.setdefault("stop_tokens", sorted(token for token in end_tokens if 0 <= token < vocab_size))
    try:
        return SamplingParams(**(NEUTRAL | values))
    except TensorcastError as error:  # the request's own values have been checked before
        raise TensorcastError(f"the model's generation config is not valid: {error}") from error
