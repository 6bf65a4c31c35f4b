"""Starts the server's processes. The command's own is the front end, which thus shares no GIL with an engine.

Under torchrun, the process of rank 0 is the front end, and starts a child that takes its place as that rank.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Sequence

from tensorcast.distributed import launch
from tensorcast.server.link import ADDRESS
from tensorcast.server.rendezvous import Rendezvous
from tensorcast.server.settings import ServerSettings
from tensorcast.utils.errors import TensorcastError

EXIT_WAIT_S = 20  # for the ranks to exit by themselves after a clean end
FAILURE_WAIT_S = 2  # for a failed rank to print its error


class _RankEnded(Exception):
    """A rank has ended during start-up with this exit status, and has printed why."""


def is_engine_process() -> bool:
    return ADDRESS in os.environ or (launch.is_rank() and os.environ["RANK"] != "0")


def bind(host: str, port: int) -> socket.socket:
    """Claim the port, so that an error comes before the model loads. Connections are refused until it listens."""
    try:
        choices = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise TensorcastError(f"cannot listen on port {port} of {host}: {error}") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _raise_file_limit() -> None:
    """Each connection is an open file, and the usual limit of 1,024 is less than the queue holds."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def run_server(settings: ServerSettings, arguments: Sequence[str], on_ready: Callable[[str], None]) -> int:
    """Start the ranks with these command-line arguments, serve, and return the exit status. `on_ready` gets the URL."""
    world_size = settings.engine.parallel.world_size
    _raise_file_limit()
    with bind(settings.host, settings.port) as listener, contextlib.ExitStack() as cleanup:
        rendezvous = Rendezvous()
        if world_size == 1 or launch.is_rank():
            ranks = cleanup.enter_context(launch.running_child(arguments, rendezvous.variables))
        else:
            ranks = cleanup.enter_context(launch.running_ranks(world_size, arguments, rendezvous.variables))
        # These imports take seconds, which the ranks meanwhile spend on their own.
        from tensorcast.server.front_end import FrontEnd
        from tensorcast.server.model import load_text_tools

        def check_ranks() -> None:
            status = ranks.poll()
            if status is not None:
                raise _RankEnded(status)

        tools = load_text_tools(settings)
        try:
            connections, engine = rendezvous.accept(world_size, check_ranks)
        except _RankEnded as ended:
            return ended.args[0] or 1
        front_end = FrontEnd(settings, tools, engine)
        failure = asyncio.run(front_end.serve(listener, connections, lambda: on_ready(url_of(listener))))
        status = ranks.wait(EXIT_WAIT_S if failure is None else FAILURE_WAIT_S)
        if failure is not None:
            raise TensorcastError(failure)
        return status or 0
