"""Pauses Python's garbage collector during a compilation, if the application allows it.

The collector belongs to the whole process, so the library leaves it alone by default. The command line opts in with
`process_tuning()`, and other programs can set `TENSORCAST_TUNE_PROCESS=1`.
"""

import atexit
import contextlib
import gc
import os
from collections.abc import Iterator

SWITCH = "TENSORCAST_TUNE_PROCESS"
# After this many new objects, Python would scan them twice and then scan every object in the process.
MANY_OBJECTS = 100_000
# Python 3.12 freezes a few hundred objects itself. A program that calls `gc.freeze` has thousands frozen.
FROZEN_BY_PYTHON = 1000

_opted_in = False


@contextlib.contextmanager
def process_tuning() -> Iterator[None]:
    """Allow the library to change process-wide settings, such as the collector's, to compile faster."""
    global _opted_in
    previous = _opted_in
    _opted_in = True
    try:
        yield
    finally:
        _opted_in = previous


def may_tune_process() -> bool:
    """Tell whether the application has allowed changes to process-wide settings."""
    return _opted_in or os.environ.get(SWITCH) == "1"


def freeze_heap() -> None:
    """Keep all that exists now out of later collections, each of which would stall a server while it walks torch."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report the frozen objects as leaks


def _collect_new_objects() -> None:
    """Collect the young generations, and reset the counters that would trigger a full collection next."""
    gc.collect(1)
    if gc.get_freeze_count() < FROZEN_BY_PYTHON:  # otherwise `unfreeze` would undo the program's own `freeze`
        gc.freeze()
        gc.unfreeze()


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the collector, if that is allowed.

    Most objects that a compilation creates stay alive, so collections during it take time and free little.
    """
    if not (may_tune_process() and gc.isenabled()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > MANY_OBJECTS:
            _collect_new_objects()
        gc.enable()
