"""Runs the HTTP server until a signal or the loss of a rank ends it."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Iterator, Sequence

import uvicorn

from tensorcast.server.app import create_app
from tensorcast.server.engine_client import EngineClient
from tensorcast.server.link import EngineInfo
from tensorcast.server.metrics import Metrics
from tensorcast.server.model import ServedModel, TextTools
from tensorcast.server.settings import ServerSettings
from tensorcast.utils.gc_utils import freeze_heap

BACKLOG = 2048  # connections that wait to be accepted
KEEP_ALIVE_S = 75  # longer than clients keep an idle connection, so that they do not send on one that is just closing
LINGER_S = 3  # at shutdown, how long a connection may stay open once it has no request in the engine
POLL_S = 0.05


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to `FrontEnd`. uvicorn would raise them again after a clean shutdown."""
        yield


class FrontEnd:
    """A first signal closes the port and lets the accepted requests finish. A second one fails them."""

    def __init__(self, settings: ServerSettings, tools: TextTools, engine: EngineInfo) -> None:
        self._client = EngineClient(settings, Metrics(settings.model_names[0], settings.engine.prefix_cache))
        self._client.on_end = self._stop
        app = create_app(ServedModel(settings.model_names, tools, engine, self._client), settings)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="critical",  # it would log each client that leaves or sends no HTTP
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        self._server = _Server(config)
        self._has_signal = False

    async def serve(
        self, listener: socket.socket, connections: Sequence[socket.socket], on_ready: Callable[[], None]
    ) -> str | None:
        """Serve on a bound socket, over the ranks' connections. Return None after a clean end, or else its cause."""
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, self._handle_signal)
        await self._client.connect(connections)
        freeze_heap()
        listener.listen(BACKLOG)
        on_ready()
        closer = asyncio.create_task(self._close_stalled_connections())
        await self._server.serve([listener])
        closer.cancel()
        await self._client.close()
        return self._client.failure or (None if self._has_signal else "a rank has got a signal to stop")

    def _stop(self) -> None:
        self._server.should_exit = True

    def _handle_signal(self) -> None:
        if self._has_signal:
            self._client.fail("the server was stopped before its requests had finished")
        self._has_signal = True
        self._stop()

    async def _close_stalled_connections(self) -> None:
        """Keep a client that neither sends nor reads from holding up the shutdown."""
        while not self._server.should_exit or (self._client.num_held and self._client.failure is None):
            await asyncio.sleep(POLL_S)
        await asyncio.sleep(LINGER_S)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
