"""Reads a log of requests: CSV or JSON lines, with our column names or those of the public traces."""

import csv
import datetime
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tensorcast.planner.simulation.traffic import Traffic, check_count, checked_traffic
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.files import parse_json, read_text

MAX_BYTES = 256 * 2**20
MAX_TITLE_LINES = 20  # above a CSV file's header
DELIMITERS = ",;\t|"
TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
RECENT_EPOCH_S = 1e9, 4e9  # the years from 2001 to 2096

# In the order of preference, without case or punctuation.
TIME_NAMES = "arrival arrivaltime arrivedat timestamp time ts starttime requesttime createdat created datetime"
NAMES = {
    "arrival_s": [name + unit for name in TIME_NAMES.split() for unit in (*TIME_UNITS, "")],
    "input_len": [
        "inputlen",
        "inputlength",
        "inputtokens",
        "prompttokens",
        "promptlen",
        "promptlength",
        "contexttokens",
        "requesttokens",
        "numprefilltokens",
        "numprompttokens",
        "isl",
    ],
    "output_len": [
        "outputlen",
        "outputlength",
        "outputtokens",
        "completiontokens",
        "generatedtokens",
        "responsetokens",
        "numdecodetokens",
        "numoutputtokens",
        "osl",
    ],
    "cached_len": ["cachedlen", "cachedlength", "cachedtokens", "numcachedtokens"],
}
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f])\d{3}(\1\d{3})*")

Record = tuple[int, Mapping[str, object]]  # a line's number, and its values by their column's name


class RequestLog(NamedTuple):
    traffic: Traffic
    has_times: bool  # if not, all arrivals are 0
    notes: list[str]


@functools.lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _find_columns(names: Iterable[str]) -> dict[str, str]:
    """Return the log's name for each of our fields that it has."""
    by_plain_name = {_plain(name): name for name in names}
    columns = {}
    for field, known in NAMES.items():
        found = [by_plain_name[name] for name in known if name in by_plain_name]
        if found:
            columns[field] = found[0]
    return columns


def _lacks_lengths(path: Path, names: Iterable[str]) -> TensorcastError:
    return TensorcastError(
        f"{path} needs the columns arrival_s, input_len and output_len, or others that docs/simulation.md lists, and "
        f"its first line has {', '.join(names)!r:.200}"
    )


def _flattened(record: dict[str, object]) -> dict[str, object]:
    """Lift the values of nested objects, such as the `usage` of an OpenAI response. Outer ones come first."""
    for value in list(record.values()):
        if isinstance(value, dict):
            record = _flattened(value) | record
    return record


def _json_records(text: str, path: Path) -> Iterator[Record]:
    values: Iterable[tuple[int, object]]
    if text.lstrip().startswith("["):
        values = enumerate(parse_json(text, str(path)), 1)
    else:
        lines = ((number, line) for number, line in enumerate(io.StringIO(text), 1) if line.strip())
        values = ((number, parse_json(line.rstrip(), f"{path}, line {number}")) for number, line in lines)
    for number, value in values:
        if not isinstance(value, dict):
            raise TensorcastError(f"{path}, record {number} must be a JSON object with input_len and output_len")
        yield number, _flattened(value)


def _find_header(text: str, path: Path) -> tuple[int, str]:
    """Return the number of lines above the header, and the delimiter."""
    lines = list(itertools.islice(io.StringIO(text), MAX_TITLE_LINES))
    for (index, line), delimiter in itertools.product(enumerate(lines), DELIMITERS):
        if {"input_len", "output_len"} <= _find_columns(line.split(delimiter)).keys():
            return index, delimiter
    raise _lacks_lengths(path, [text.lstrip().partition("\n")[0]])


def _csv_records(text: str, path: Path, num_titles: int, delimiter: str) -> Iterator[Record]:
    lines = itertools.islice(io.StringIO(text), num_titles, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        header = next(reader)
        for name in _find_columns(header).values():
            if header.count(name) > 1:
                raise TensorcastError(f"{path} has two columns named {name}")
        for row in reader:
            number = num_titles + reader.line_num
            if "".join(row[len(header) :]).strip():
                raise TensorcastError(f"{path}, line {number} has {len(row)} values for {len(header)} columns")
            is_request = "".join(row).strip() and not row[0].startswith("# ") and row != header
            if is_request:
                yield number, dict(zip(header, row + [""] * len(header), strict=False))
    except csv.Error as error:
        raise TensorcastError(f"{path}, line {num_titles + reader.line_num} is not valid CSV: {error}") from error


def _count(value: object, points_group: bool = False) -> float:
    """Read a number of tokens. Points group digits only in the countries whose CSV files have semicolons."""
    if isinstance(value, str):
        text = value.strip()
        is_grouped = not text.isdigit() and (points_group or "." not in text) and GROUPED_DIGITS.fullmatch(text)
        return float(re.sub(r"\D", "", text) if is_grouped else text.replace(",", "."))
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(value)
    return float(value)


class _Clock:
    """Reads the times of one log, which are all numbers or all dates."""

    def __init__(self) -> None:
        self.has_dates: bool | None = None
        self.has_points = False
        self.has_commas = False

    def read(self, value: object) -> float:
        if not isinstance(value, str):
            return self._of_kind(_count(value), is_date=False)
        text = value.strip()
        if ":" not in text:
            self.has_points |= "." in text
            self.has_commas |= "," in text
            if self.has_points and self.has_commas:  # either may be the decimal mark
                raise ValueError(value)
            return self._of_kind(float(text.replace(",", ".")), is_date=False)
        date = datetime.datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
        return self._of_kind(date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp(), is_date=True)

    def _of_kind(self, time: float, is_date: bool) -> float:
        if self.has_dates not in (None, is_date):
            raise ValueError(time)
        self.has_dates = is_date
        return time


def _time_unit(column: str, names: Iterable[str], first_time: float) -> tuple[str, str | None]:
    """Return the unit of a log's numeric times, and a note if that is only an assumption."""
    for unit in TIME_UNITS:
        if _plain(column) in [name + unit for name in TIME_NAMES.split()]:
            return unit, None
    for unit, seconds in TIME_UNITS.items():
        if RECENT_EPOCH_S[0] <= first_time * seconds <= RECENT_EPOCH_S[1]:
            return unit, None
    if "hash_ids" in names and "chat_id" not in names:  # Qwen's Bailian traces have both, and count seconds
        return "ms", f"The log's {column} is read in milliseconds, as in Mooncake's traces; time_unit changes that."
    return "s", f"The log's {column} is read in seconds; time_unit changes that."


def _read_row(record: Mapping[str, object], columns: Mapping[str, str], clock: _Clock, delimiter: str) -> list[float]:
    row = []
    for field in Traffic._fields:
        value = record.get(columns[field]) if field in columns else 0
        if field == "cached_len" and value in (None, ""):
            value = 0
        try:
            row.append(clock.read(value) if field == "arrival_s" else _count(value, delimiter == ";"))
        except (ValueError, OverflowError):
            form = "a number of tokens"
            if field == "arrival_s":
                form = "a number or a date such as 2025-01-31 14:05:09.25, in one form for all requests"
            found = "it is missing" if value in (None, "") else f"it is {value!r:.60}"
            raise TensorcastError(f"{columns[field]} must be {form}, and {found}") from None
    return row


def read_log(path: Path, time_unit: str | None = None) -> RequestLog:
    """Read a log. Requests without any input or output token have failed, and are left out with a note."""
    text = read_text(path, "request log", MAX_BYTES)
    if not text.strip():
        raise TensorcastError(f"the request log {path} is empty")
    opening = text.lstrip()[0]
    num_titles, delimiter = (0, ",") if opening in "{[" else _find_header(text, path)
    records = _json_records(text, path) if opening in "{[" else _csv_records(text, path, num_titles, delimiter)
    place = f"{path}, {'record' if opening == '[' else 'line'}"

    clock = _Clock()
    names: dict[str, None] = {}
    columns: dict[str, str] = {}
    rows = []
    numbers = []
    num_failed = 0
    for number, record in records:
        if not record.keys() <= names.keys():  # a JSON log may give a cached length only where there is one
            names |= dict.fromkeys(record)
            found = _find_columns(names)
            if columns and "arrival_s" in found.keys() - columns.keys():
                raise TensorcastError(f"{place} {number} has a time, and the requests before it have none")
            columns = found | columns
            if not {"input_len", "output_len"} <= columns.keys():
                raise _lacks_lengths(path, names)
        try:
            row = _read_row(record, columns, clock, delimiter)
        except TensorcastError as error:
            raise TensorcastError(f"{place} {number}: {error}") from None
        if row[1] and row[2]:
            rows.append(row)
            numbers.append(number)
            check_count(len(rows), str(path))
        else:
            num_failed += 1
    if not rows:
        raise TensorcastError(f"{path} has no request with both input and output tokens")

    notes = [f"Requests without input or output tokens are left out: {num_failed}."] if num_failed else []
    if "arrival_s" in columns and not clock.has_dates:
        unit, note = (time_unit, None) if time_unit else _time_unit(columns["arrival_s"], names, rows[0][0])
        notes += [note] if note else []
        for row in rows:
            row[0] *= TIME_UNITS[unit]
    return RequestLog(checked_traffic(rows, lambda index: f"{place} {numbers[index]}"), "arrival_s" in columns, notes)
