"""The port at which the ranks report to the front end once their engines are ready. It is then closed."""

import contextlib
import hmac
import os
import secrets
import socket
from collections.abc import Callable

from tensorcast.distributed import launch
from tensorcast.server.link import ADDRESS, Address, EngineInfo, Link, to_json
from tensorcast.server.settings import is_loopback

LOOPBACK = "127.0.0.1"
HELLO_TIMEOUT_S = 5
MAX_HELLO_BYTES = 2**20


def _host_for_other_nodes() -> str | None:
    """Return this node's name under a torchrun that spans several, or None if every rank is on this machine."""
    host = os.environ.get("MASTER_ADDR", LOOPBACK)
    is_one_node = not launch.is_rank() or os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
    return None if is_one_node or is_loopback(host) else host


class Rendezvous:
    """Listens on loopback, unless some ranks are on other nodes. A rank must know the secret in `variables`."""

    def __init__(self) -> None:
        host = _host_for_other_nodes()
        self._listener = socket.create_server((LOOPBACK if host is None else "", 0), backlog=socket.SOMAXCONN)
        self._listener.settimeout(launch.POLL_S)
        self._address = Address(host or LOOPBACK, self._listener.getsockname()[1], secrets.token_hex(16))
        self.variables = {ADDRESS: to_json(self._address)}

    def accept(self, num_ranks: int, check_ranks: Callable[[], None]) -> tuple[list[socket.socket], EngineInfo]:
        """Wait for every rank, and return their connections in order. `check_ranks` raises if one has ended."""
        connections: dict[int, socket.socket] = {}
        engines: list[EngineInfo] = []
        with self._listener:
            while len(connections) < num_ranks:
                check_ranks()
                try:
                    connection, _ = self._listener.accept()
                except TimeoutError:
                    continue
                hello = self._read_hello(connection)
                if hello is None:
                    connection.close()
                    continue
                connections[hello[0]] = connection
                engines.append(hello[1])
        smallest = min(engines, key=lambda engine: engine.max_length)  # DP ranks may differ in their free memory
        return [connections[rank] for rank in range(num_ranks)], smallest

    def _read_hello(self, connection: socket.socket) -> tuple[int, EngineInfo] | None:
        connection.settimeout(HELLO_TIMEOUT_S)
        with contextlib.suppress(EOFError, OSError, ValueError, TypeError, RecursionError):
            (_, secret, rank, engine), _ = Link(connection).receive(MAX_HELLO_BYTES)
            if hmac.compare_digest(secret, self._address.secret):
                return rank, EngineInfo(*engine)
        return None
