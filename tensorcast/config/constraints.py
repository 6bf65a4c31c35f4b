"""Checks the types and sizes of a request's constraint, and writes JSON schemas and choices as Lark rules.

It needs neither torch nor llguidance, so a command or a server fails early. Whether a constraint is valid and
supported is known only once the engine has compiled it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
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
MAX_EXACT_INTEGER = 2**53 - 1  # llguidance holds numbers as floats
UPPER_BOUNDS = "maximum", "exclusiveMaximum"
LOWER_BOUNDS = "minimum", "exclusiveMinimum"
VALUES = "const", "enum"
ANNOTATIONS = "default", "examples"
SCHEMAS_BY_NAME = "properties", "patternProperties", "$defs", "definitions"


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


def check_regex(value: object) -> str:
    regex = check_text("regex", value)
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise TensorcastError("regex ends with a backslash that escapes nothing")
    return regex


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


def _subschemas(value: object) -> Iterator[dict[str, Any]]:
    """Yield every object in a schema whose keys are keywords."""
    if isinstance(value, list):
        for item in value:
            yield from _subschemas(item)
    elif isinstance(value, dict):
        yield value
        for keyword, child in value.items():
            if keyword in SCHEMAS_BY_NAME and isinstance(child, dict):
                yield from _subschemas(list(child.values()))
            elif keyword not in (*VALUES, *ANNOTATIONS):
                yield from _subschemas(child)


def _has_inexact_number(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > MAX_EXACT_INTEGER


def _make_exact(schema: dict[str, Any]) -> None:
    """Narrow bounds such as those of an int64, and raise for what llguidance accepts but does not enforce."""
    for keyword in *UPPER_BOUNDS, *LOWER_BOUNDS, *VALUES, "multipleOf":
        value = schema.get(keyword)
        if not _has_inexact_number(value):
            continue
        is_number = isinstance(value, int | float)
        if is_number and keyword in (UPPER_BOUNDS if value > 0 else LOWER_BOUNDS):
            schema[keyword] = MAX_EXACT_INTEGER if value > 0 else -MAX_EXACT_INTEGER
        else:
            raise TensorcastError(f"json_schema is unsupported: its {keyword} needs a number beyond 2**53 - 1")
    least, required = schema.get("minProperties"), schema.get("required")
    num_required = len(required) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > num_required + 1:
        raise TensorcastError(
            "json_schema is unsupported: its minProperties needs several keys that are not in required, and those "
            "could repeat"
        )


def json_rule(schema: Mapping[str, Any] | str) -> str:
    """Return the body of a Lark rule for the JSON texts that a schema allows."""
    parsed = json.loads(schema_text(schema))
    for subschema in _subschemas(parsed):
        _make_exact(subschema)
    parsed[OPTIONS_KEY] = ONE_LINE | parsed.get(OPTIONS_KEY, {}) | EXACT
    return f"%json {_as_json(parsed)}"


def choice_rule(choices: Iterable[str]) -> str:
    """Return the body of a Lark rule for any one of some strings."""
    return " | ".join(map(_as_json, choices))
