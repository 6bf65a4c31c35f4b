"""Starts one process for each rank of a tensorcast command, on this machine. Nothing here imports torch."""

import contextlib
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.plugins import environment_for_ranks

STORE = "TENSORCAST_STORE"  # the file at which the ranks meet
MAX_RANKS = 64
ERROR_STATUS = 2  # the exit status after a TensorcastError
POLL_S = 0.05

logger = logging.getLogger(__name__)


def is_rank() -> bool:
    """Tell whether torchrun or `start_ranks` started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _errors_file(store: str | Path) -> Path:
    return Path(f"{store}.errors")


def report_to_launcher(message: str) -> bool:
    """Pass an error to the `start_ranks` call that started this rank, and return whether that worked.

    The launcher shows only the first error, since the ranks usually all fail in the same way.
    """
    if STORE not in os.environ:
        return False
    try:
        with _errors_file(os.environ[STORE]).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{message}\0")
    except OSError:  # a full disk may be the very cause
        return False
    return True


def _environment(rank: int, ranks: int, store: Path) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": max((os.cpu_count() or 1) // ranks, 1),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, STORE: store}
    return {name: str(value) for name, value in (defaults | dict(os.environ) | own).items()}


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that the ranks are stopped with the launcher."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread can handle signals
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@dataclass(frozen=True)
class Ranks:
    """The processes that this one has started, in the order of their ranks."""

    processes: Sequence[subprocess.Popen[bytes]]
    errors: Path | None = None  # the file to which they report

    def poll(self) -> int | None:
        """Return the exit status once a rank has failed or all have ended. Raise the error of one that has any."""
        statuses = [process.poll() for process in self.processes]
        failures = [(status, rank) for rank, status in enumerate(statuses) if status]
        if not failures:
            return None if None in statuses else 0
        status, rank = min(failures)  # a signal, which is negative, is the cause of the other ranks' errors
        if status < 0:
            others = ", so the others were stopped" if len(statuses) > 1 else ""
            raise TensorcastError(f"rank {rank} was ended by {signal.Signals(-status).name}{others}")
        if status == ERROR_STATUS and self.errors and self.errors.exists() and self.errors.stat().st_size:
            raise TensorcastError(self.errors.read_text(encoding="utf-8").partition("\0")[0])
        return status

    def wait(self, timeout_s: float = math.inf) -> int | None:
        """Poll until there is an exit status, or return None after the timeout."""
        deadline = time.monotonic() + timeout_s
        while (status := self.poll()) is None and time.monotonic() < deadline:
            time.sleep(POLL_S)
        return status


@contextlib.contextmanager
def _running(arguments: Sequence[str], environments: Sequence[Mapping[str, str]]) -> Iterator[list[subprocess.Popen]]:
    """Run `tensorcast ARGUMENTS` once in each environment, with this process's extensions, until the block ends."""
    extensions = environment_for_ranks()
    command = [sys.executable, "-m", "tensorcast", *arguments]
    with exit_on_sigterm(), contextlib.ExitStack() as cleanup:
        processes = []
        for environment in environments:
            process = subprocess.Popen(command, env={**environment, **extensions})
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            processes.append(process)
        yield processes


@contextlib.contextmanager
def running_ranks(ranks: int, arguments: Sequence[str], variables: Mapping[str, str]) -> Iterator[Ranks]:
    """Run `tensorcast ARGUMENTS` on that many ranks, with more environment variables. Kill them when the block ends."""
    if ranks > MAX_RANKS:
        raise TensorcastError(f"tensorcast starts up to {MAX_RANKS} ranks itself; start {ranks} with torchrun")
    logger.info("starting %d ranks", ranks)
    with tempfile.TemporaryDirectory(prefix="tensorcast-") as folder:
        store = Path(folder, "store")
        with _running(
            arguments, [{**_environment(rank, ranks, store), **variables} for rank in range(ranks)]
        ) as started:
            yield Ranks(started, _errors_file(store))


@contextlib.contextmanager
def running_child(arguments: Sequence[str], variables: Mapping[str, str]) -> Iterator[Ranks]:
    """Do the same with one process that takes the place of this one: its rank under torchrun, or else the only one."""
    with _running(arguments, [{**os.environ, **variables}]) as started:
        yield Ranks(started)


def start_ranks(ranks: int, arguments: Sequence[str]) -> int:
    """Run `tensorcast ARGUMENTS` on that many ranks, and return the exit status. If one fails, stop the others."""
    with running_ranks(ranks, arguments, {}) as running:
        return running.wait() or 0
