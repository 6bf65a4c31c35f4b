"""Formats a plan's figures with no more digits than its error leaves meaningful."""

import math

DIGITS = 2


def show_rough(value: float, digits: int = DIGITS) -> str:
    """Round to a few significant digits, with no exponent."""
    if not 0 < value < math.inf:
        return f"{value:g}"
    rounded = float(f"{value:.{digits}g}")
    decimals = max(digits - 1 - math.floor(math.log10(rounded)), 0)
    return f"{rounded:,.{decimals}f}"


def show_time(seconds: float) -> str:
    return f"{show_rough(seconds)} s" if seconds >= 0.995 else f"{show_rough(seconds * 1e3)} ms"


def show_limit(seconds: float) -> str:
    """Format a limit in full, as the user gave it."""
    return f"{seconds * 1e3:.10g} ms"


def show_times(bounds: tuple[float, float]) -> str:
    """Format a range, with its unit once if both ends share it."""
    low, high = map(show_time, bounds)
    number, unit = low.split()
    return f"{number if unit == high.split()[1] else low} to {high}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
