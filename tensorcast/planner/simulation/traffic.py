"""The requests of a simulation: their checks, and Poisson arrivals."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorcast.config.engine_defaults import MAX_LENGTH
from tensorcast.utils.errors import TensorcastError

MAX_SIMULATED = 2_000_000
MAX_SPAN_S = 1e9  # about 30 years; beyond it, a float no longer resolves a step to a microsecond

Floats = NDArray[np.float64]
Counts = NDArray[np.int64]


class Traffic(NamedTuple):
    """One element for each request."""

    arrival_s: Floats
    input_len: Counts
    output_len: Counts
    cached_len: Counts  # the tokens at the start of its prompt that the prefix cache holds

    def take(self, indices: slice | NDArray[np.intp] | NDArray[np.bool_]) -> "Traffic":
        return Traffic(*(column[indices] for column in self))  # type: ignore[arg-type]


def check_count(count: int, what: str) -> None:
    if count > MAX_SIMULATED:
        raise TensorcastError(f"{what} has more than {MAX_SIMULATED:,} requests; simulate a part of them")


def checked_traffic(rows: Sequence[Sequence[float]], place_of: Callable[[int], str]) -> Traffic:
    """Check rows of four numbers. The first arrival becomes 0, and a wholly cached prompt computes its last token."""
    table = np.array(rows, np.float64)
    arrival_s, input_len, output_len, cached_len = table.T

    def require(is_valid: NDArray[np.bool_], column: int, rule: str) -> None:
        if not is_valid.all():
            index = int(is_valid.argmin())
            value = f"{table[index, column]:.15g}"
            raise TensorcastError(f"{place_of(index)}: {Traffic._fields[column]} must be {rule}, not {value}")

    require(np.isfinite(arrival_s), 0, "a finite number")
    require(arrival_s - arrival_s.min() <= MAX_SPAN_S, 0, f"within {MAX_SPAN_S:g} seconds of the first")
    for column, least in (1, 1), (2, 1), (3, 0):
        counts = table[:, column]
        is_count = (counts == np.floor(counts)) & (counts >= least) & (counts <= MAX_LENGTH)
        require(is_count, column, f"a whole number from {least} to {MAX_LENGTH}")
    require(cached_len <= input_len, 3, "at most input_len")
    lengths = input_len, output_len, np.minimum(cached_len, input_len - 1)
    return Traffic(arrival_s - arrival_s.min(), *(column.astype(np.int64) for column in lengths))


def _numbers_of(row: object, index: int) -> list[float]:
    if isinstance(row, dict):
        values = [(row | {"cached_len": row.get("cached_len", 0)}).get(name) for name in Traffic._fields]
    else:
        values = list(row) if isinstance(row, (tuple, list, np.ndarray)) else []
    are_numbers = all(
        type(value) is not bool and isinstance(value, (int, float, np.integer, np.floating)) for value in values
    )
    if not (are_numbers and 3 <= len(values) <= 4):
        raise TensorcastError(
            f"requests[{index}] must be the numbers (arrival_s, input_len, output_len), with or without a cached_len "
            f"after them, not {row!r:.80}"
        )
    try:
        return [*map(float, values), 0.0][:4]  # type: ignore[arg-type]
    except OverflowError:
        raise TensorcastError(f"requests[{index}] has a number that is too large") from None


def traffic_of_rows(requests: object) -> Traffic:
    """Read tuples, dicts with the same names as keys, or the rows of an array."""
    if not isinstance(requests, Iterable):
        raise TensorcastError(f"requests must be rows or the path of a log, not a {type(requests).__name__}")
    rows = []
    for index, row in enumerate(requests):
        check_count(index + 1, "requests")
        rows.append(_numbers_of(row, index))
    if not rows:
        raise TensorcastError("requests is empty")
    return checked_traffic(rows, "requests[{}]".format)


def poisson_arrivals(count: int, rate: float, seed: int, every: int = 1) -> Floats:
    """Return the times of random arrivals at `rate` a second, or those that one of `every` servers gets in turn."""
    arrival_s = np.random.default_rng(seed).gamma(every, 1 / rate, count).cumsum()
    return arrival_s - arrival_s[0]


def equal_requests(count: int, input_len: int, output_len: int, cached_len: int) -> Traffic:
    """Return requests that all arrive at 0."""
    return Traffic(np.zeros(count), *(np.full(count, length) for length in (input_len, output_len, cached_len)))
