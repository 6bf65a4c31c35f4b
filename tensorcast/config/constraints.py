"""Checks the types and sizes of a request's constraint, and writes JSON schemas and choices as Lark rules.

It needs neither torch nor llguidance, so a command or a server fails early. Whether a constraint is valid and
supported is known only once the engine has compiled it.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.utils.files import parse_json

CONSTRAINTS = "json_schema", "json_object", "regex", "choices", "grammar"  # the fields of `SamplingParams`
MAX_CONSTRAINT_BYTES = 2**18
MAX_SCHEMA_DEPTH = 64  # of objects and arrays within each other

OPTIONS_KEY = "x-guidance"  # where llguidance reads its options in a schema
# Where any whitespace is allowed, a model may write nothing else until it reaches its token limit.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
EXACT = {"lenient": False, "coerce_one_of": False}  # these would let a text break its schema


def check_text(what: str, text: object) -> str:
    """Return the text of a constraint, or raise if it is no string or is too long."""
    if not isinstance(text, str):
        raise TensorcastError(f"{what} must be a string, not a value of type {type(text).__name__}")
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise TensorcastError(f"{what} is not valid Unicode: it has half of a surrogate pair") from error
    if size > MAX_CONSTRAINT_BYTES:
        raise TensorcastError(f"{what} may have at most {MAX_CONSTRAINT_BYTES} bytes, not {size}")
    return text


def check_choices(value: object) -> tuple[str, ...]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    choices = tuple(value) if is_list else ()  # type: ignore[arg-type]
    if not choices or not all(isinstance(choice, str) and choice for choice in choices):
        raise TensorcastError("choices must be a list of one or more strings, none of which is empty")
    check_text("choices", "\n".join(choices))
    return choices


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def schema_text(schema: object) -> str:
    """Return a JSON schema, which is a dict or JSON text, as compact text. Raise if it is too large or too deep."""
    if isinstance(schema, str):
        schema = parse_json(schema.removeprefix("\ufeff"), "json_schema", MAX_SCHEMA_DEPTH)
    if not isinstance(schema, dict):
        raise TensorcastError(f"json_schema must be a JSON object, not a value of type {type(schema).__name__}")
    try:
        text = check_text("json_schema", _as_json(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise TensorcastError(f"json_schema cannot be written as JSON: {first_line(error)}") from error
    if not isinstance(parse_json(text, "json_schema", MAX_SCHEMA_DEPTH).get(OPTIONS_KEY, {}), dict):
        raise TensorcastError(f"{OPTIONS_KEY} in json_schema must be a JSON object")
    return text


def json_rule(schema: Mapping[str, Any] | str) -> str:
    """Return the body of a Lark rule for the JSON texts that a schema allows."""
    parsed = json.loads(schema_text(schema))
    parsed[OPTIONS_KEY] = ONE_LINE | parsed.get(OPTIONS_KEY, {}) | EXACT
    return f"%json {_as_json(parsed)}"


def choice_rule(choices: Iterable[str]) -> str:
    """Return the body of a Lark rule for any one of some strings."""
    return " | ".join(map(_as_json, choices))
