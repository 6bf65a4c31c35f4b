"""Predicted against measured times, as an SVG on logarithmic axes."""

import math
from collections.abc import Sequence

from tensorcast.cost.page import COLOURS

LEFT, TOP, SIDE = 60, 15, 400
TICKS = 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500


def _mark(x: float, y: float, colour: str, square: bool) -> str:
    place = f'x="{x - 4.5:.1f}" y="{y - 4.5:.1f}" width="9" height="9" rx="{0 if square else 5}"'
    return f'<rect {place} fill="{colour}" fill-opacity="0.85"/>'


def scatter(points: Sequence[tuple[float, float, str, bool]], band: float) -> str:
    """A point is its measured and predicted milliseconds, its precision, and whether it is a prefill."""
    times = [time for point in points for time in point[:2]]
    low, high = min(times) / 1.5, max(times) * 1.5
    colours = dict(zip(sorted({point[2] for point in points}), COLOURS, strict=False))

    def at(measured: float, predicted: float) -> tuple[float, float]:
        across, up = (SIDE * math.log(time / low) / math.log(high / low) for time in (measured, predicted))
        return round(LEFT + across, 1), round(TOP + SIDE - up, 1)

    corners = (low, low), (low, low * (1 + band)), (high / (1 + band), high), (high, high), (high, high * (1 - band))
    outline = " ".join("{},{}".format(*at(*corner)) for corner in (*corners, (low / (1 - band), low)))
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<polygon points="{outline}" fill="#e8eaed"/>',
        f'<path d="M{LEFT},{TOP}v{SIDE}h{SIDE}M{LEFT},{TOP + SIDE}l{SIDE},-{SIDE}" stroke="#5f6368" fill="none"/>',
        f'<text x="{LEFT + SIDE / 2}" y="{TOP + SIDE + 38}" text-anchor="middle">measured, ms</text>',
        f'<text transform="translate(18,{TOP + SIDE / 2}) rotate(-90)" text-anchor="middle">predicted, ms</text>',
        f'<text x="{LEFT + SIDE}" y="{TOP + SIDE - 12}" text-anchor="end">the band is {band:.0%} either way</text>',
    ]
    for tick in (tick for tick in TICKS if low <= tick <= high):
        x, y = at(tick, tick)
        parts.append(f'<text x="{x}" y="{TOP + SIDE + 18}" text-anchor="middle">{tick}</text>')
        parts.append(f'<text x="{LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{tick}</text>')
    legend = [*((name, colour, False) for name, colour in colours.items()), ("decode", "#5f6368", False)]
    for row, (name, colour, square) in enumerate([*legend, ("prefill", "#5f6368", True)]):
        y = TOP + 15 + 20 * row
        parts += [_mark(LEFT + 25, y, colour, square), f'<text x="{LEFT + 38}" y="{y + 4}">{name}</text>']
    parts += [_mark(*at(measured, predicted), colours[name], many) for measured, predicted, name, many in points]
    size = f'width="{LEFT + SIDE + 20}" height="{TOP + SIDE + 50}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
