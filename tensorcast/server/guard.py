"""The middleware around every route: it admits a request, reads its body, and ends it when its client leaves."""

import asyncio
import contextlib
import hmac
import time
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorcast.server.answers import json_response
from tensorcast.server.errors import ApiError, as_api_error
from tensorcast.server.settings import CLIENT_TIMEOUT_S, MAX_BODY_BYTES, ServerSettings, is_loopback

OPEN_PATH = "/health"
ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


async def _read_body(headers: Headers, receive: Receive, max_bytes: int) -> bytes | None:
    """Return the body, or None if the client has left."""
    too_large = f"the body may have at most {max_bytes} bytes"
    if int(headers.get("content-length", 0)) > max_bytes:
        raise ApiError(too_large, status=413)
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_S):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > max_bytes:
                    raise ApiError(too_large, status=413)
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {CLIENT_TIMEOUT_S} seconds", status=408) from None
    return None


class Guard:
    """Puts `body` and `arrived` into `request.state`, and `cleanup`, which runs once the answer has ended."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._key = settings.api_key
        self._is_local_only = is_loopback(settings.host) and settings.api_key is None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        has_started = False

        async def send_and_record(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            arrived = time.perf_counter()
            headers = Headers(scope=scope)
            self._admit(scope, headers)
            max_bytes = 0 if scope["path"] == OPEN_PATH else MAX_BODY_BYTES  # hold nothing for those without the key
            body = await _read_body(headers, receive, max_bytes)
            if body is not None:
                with contextlib.ExitStack() as cleanup:
                    scope["state"] = {"body": body, "arrived": arrived, "cleanup": cleanup}
                    await self._run_while_connected(scope, receive, send_and_record)
        except TimeoutError:  # the client has stopped reading, and uvicorn closes a connection with half an answer
            pass
        except Exception as error:
            refusal = as_api_error(error)
            if not has_started:
                response = json_response(refusal.to_json(), refusal.status, ERROR_HEADERS.get(refusal.status))
                await response(scope, receive, send)

    def _admit(self, scope: Scope, headers: Headers) -> None:
        """Refuse web pages, and requests without the key.

        A browser names the page's origin. A page can also make its own name point to this machine, and is then of the
        same origin. Only the Host header, or a key, gives that away.
        """
        host = headers.get("host", "localhost")
        is_own_origin = _names_loopback(host) and headers.get("origin") == f"http://{host}"
        is_from_page = "origin" in headers or headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_from_page and not is_own_origin:
            raise ApiError("web pages of other origins may not use this server", status=403)
        if scope["path"] == OPEN_PATH:
            return
        if self._is_local_only and not _names_loopback(host):
            raise ApiError("without an API key, the Host header must be localhost or a loopback address", status=403)
        if self._key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                raise ApiError("the API key is missing or wrong; send it as Authorization: Bearer KEY", status=401)
        media_type = headers.get("content-type", "application/json").partition(";")[0].strip().lower()
        if scope["method"] == "POST" and media_type != "application/json":
            raise ApiError("the Content-Type must be application/json", status=415)

    async def _run_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the route, and cancel it if the client disconnects, even while it waits in the queue."""
        route = asyncio.ensure_future(self._app(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        disconnect.add_done_callback(lambda _: route.cancel())
        try:
            await asyncio.wait([route])
        finally:
            disconnect.cancel()
            route.cancel()
        if not route.cancelled():
            route.result()
