"""The sampling settings of one request. They are checked without torch, so a command or a server fails early."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorcast.config.constraints import CONSTRAINTS, check_choices, check_regex, check_text, schema_text
from tensorcast.utils.errors import HUGE, TensorcastError, require_count, require_positive, shown_number

MAX_LOGPROBS = 20  # the most likely tokens that a request may ask for at each position
MAX_LOGIT_BIASES = 1000  # the tokens in one request's `logit_bias`
MAX_PENALTY = 2  # the magnitude of a presence or frequency penalty


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _reject_huge_int(what: str, value: object) -> None:
    """Raise for an int that may be too large to print or to convert to a float."""
    if isinstance(value, int) and abs(value) > HUGE:
        raise TensorcastError(f"{what} is out of range: its magnitude is above {HUGE:g}")


def _require_between(what: str, value: Any, least: float, most: float) -> None:
    if not (_is_number(value) and least <= value <= most):
        raise TensorcastError(f"{what} must be a number from {least:g} to {most:g}, not {shown_number(value)}")


def _require_temperature(value: Any) -> None:
    if not (_is_number(value) and 0 <= value < math.inf):
        raise TensorcastError(f"the temperature must be a number of at least 0, not {shown_number(value)}")


def _token_id(what: str, value: Any) -> int:
    try:
        token = operator.index(value)
    except TypeError as error:
        raise TensorcastError(f"{what}: {error}") from error
    _reject_huge_int(f"{what}, but one", token)
    if isinstance(value, bool) or token < 0:
        raise TensorcastError(f"{what}, but it has token {value}")
    return token


def _items(what: str, value: Any) -> list[Any]:
    """Return the items of a collection, an array or a tensor."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise TensorcastError(f"{what}, not a value of type {type(value).__name__}")
    return list(value)


def _stop_tokens(value: object) -> tuple[int, ...]:
    what = "stop_tokens must be a list of token ids"
    return tuple(_token_id(what, token) for token in _items(what, value))


def _stop_strings(value: object) -> tuple[str, ...]:
    what = "stop_strings must be a string or a list of strings"
    strings = [value] if isinstance(value, str) else _items(what, value)
    if not all(isinstance(string, str) and string for string in strings):
        raise TensorcastError(f"{what}, none of which is empty")
    return tuple(strings)


def _logit_bias(value: object) -> dict[int, float]:
    what = "logit_bias must be a dict from token ids to numbers"
    if not isinstance(value, Mapping):
        raise TensorcastError(f"{what}, not a value of type {type(value).__name__}")
    if len(value) > MAX_LOGIT_BIASES:
        raise TensorcastError(f"logit_bias may have at most {MAX_LOGIT_BIASES} tokens, not {len(value)}")
    biases = {}
    for key, bias in value.items():
        token = _token_id(what, key)
        name = f"the logit_bias of token {token}"
        _reject_huge_int(name, bias)
        _require_between(name, bias, -math.inf, HUGE)
        biases[token] = float(bias)
    return biases


def _json_object(value: object) -> bool | None:
    if not isinstance(value, bool):
        raise TensorcastError(f"json_object must be True or False, not a value of type {type(value).__name__}")
    return value or None


_NUMBER_CHECKS = {
    "max_new_tokens": lambda value: require_count("max_new_tokens", value, 0),
    "min_new_tokens": lambda value: require_count("min_new_tokens", value, 0),
    "temperature": _require_temperature,
    "top_k": lambda value: require_count("top-k", value, 0),
    "top_p": lambda value: require_positive("top-p", value, 1),
    "min_p": lambda value: _require_between("min-p", value, 0, 1),
    "repetition_penalty": lambda value: require_positive("repetition_penalty", value),
    "presence_penalty": lambda value: _require_between("presence_penalty", value, -MAX_PENALTY, MAX_PENALTY),
    "frequency_penalty": lambda value: _require_between("frequency_penalty", value, -MAX_PENALTY, MAX_PENALTY),
    "logprobs": lambda value: require_count("logprobs", value, 0, MAX_LOGPROBS),
    "prompt_logprobs": lambda value: require_count("prompt_logprobs", value, 0, MAX_LOGPROBS),
}
_COPIES: dict[str, Callable[[Any], object]] = {
    "stop_tokens": _stop_tokens,
    "stop_strings": _stop_strings,
    "logit_bias": _logit_bias,
    "json_schema": schema_text,
    "json_object": _json_object,
    "regex": check_regex,
    "choices": check_choices,
    "grammar": functools.partial(check_text, "grammar"),
}


@dataclass(frozen=True)
class SamplingParams:
    """How one request's tokens are chosen. A field that is None comes from the model's generation config.

    The logits are edited by the constraint, `logit_bias`, the penalties, and then `min_new_tokens`. After those come
    the temperature, top-k, top-p and min-p. Lists are stored as tuples, a schema as text, and `logit_bias` is copied.
    """

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None  # the stop tokens are banned until there are this many
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 is off; tokens that tie with the k-th stay, unless k is 1
    top_p: float | None = None
    min_p: float | None = None  # as a share of the highest probability
    seed: int | None = None
    stop_tokens: Collection[int] | None = None
    repetition_penalty: float | None = None  # for tokens in the prompt or the output; 1 is off
    presence_penalty: float | None = None  # subtracted from the logit of a token that the output has
    frequency_penalty: float | None = None  # subtracted once for each time that the output has it
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)  # -inf bans a token
    logprobs: int | None = None  # gives the sampled token's log probability, and those of this many most likely
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    stop_strings: Sequence[str] | None = None

    # A constraint on the whole of the new text. At most one may be given.
    json_schema: Mapping[str, Any] | str | None = None
    json_object: bool | None = None  # any JSON object
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None  # in llguidance's Lark, or in GBNF

    def __post_init__(self) -> None:
        for name, check in _NUMBER_CHECKS.items():
            value = getattr(self, name)
            if value is not None:
                _reject_huge_int(name, value)
                check(value)
        if isinstance(self.seed, int):
            _reject_huge_int("a negative seed", min(self.seed, 0))
        if self.seed is not None:
            require_count("the seed", self.seed, 0)
        for name, copy in _COPIES.items():
            value = getattr(self, name)
            if value is not None:
                object.__setattr__(self, name, copy(value))
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise TensorcastError(f"a request may have one constraint, not both {given[0]} and {given[1]}")

    @property
    def constraint(self) -> str | None:
        """The name of the field that constrains the text, if one does."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are given, as values for `json.dumps`."""
        values = {name: value for name, value in vars(self).items() if value is not None}
        if self.seed is not None:
            values["seed"] = hex(self.seed)  # Python limits the digits of a decimal number
        if self.logit_bias is not None:
            values["logit_bias"] = list(self.logit_bias.items())  # JSON would turn the keys into strings
        return values

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "SamplingParams":
        """Return the settings that `to_json` gave these values for."""
        values = dict(values)
        if "seed" in values:
            values["seed"] = int(values["seed"], 16)
        if "logit_bias" in values:
            values["logit_bias"] = dict(values["logit_bias"])
        return cls(**values)
