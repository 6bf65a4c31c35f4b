"""What measured servers took beyond their kernels' times. engines.json holds the fitted values."""

import functools
import json
from pathlib import Path
from typing import Any

from tensorcast.planner.steady_state import Queueing

FITS_FILE = Path(__file__).with_name("engines.json")
NO_QUEUEING = Queueing(queue=0.0, wait_steps=0.5, front_end_s=0.0)


@functools.cache
def fits() -> dict[str, Any]:
    return json.loads(FITS_FILE.read_text(encoding="utf-8"))


def queueing_of(engine: str) -> Queueing[float]:
    fit = fits()["engines"].get(engine)
    return Queueing(fit["queue"], fit["wait_steps"], fit["front_end_ms"] / 1e3) if fit else NO_QUEUEING
