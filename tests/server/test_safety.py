"""What the command and the middleware refuse, without a model."""

import asyncio
import socket

import httpx
import pytest
from starlette.responses import Response

from tensorcast.cli import main
from tensorcast.cli.commands.serve import KEY_VARIABLE, read_settings
from tensorcast.cli.parser import build_parser
from tensorcast.server import guard
from tensorcast.server.settings import EngineSettings, ServerSettings
from tensorcast.utils.errors import TensorcastError

pytestmark = pytest.mark.keeps_compiled


def settings_of(*flags):
    return read_settings(build_parser().parse_args(["serve", "a/model", *flags]))


def test_an_address_other_than_loopback_needs_a_key_or_consent(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    assert settings_of().host == "127.0.0.1"
    assert settings_of("--host", "::1").api_key is settings_of("--host", "0.0.0.0", "--allow-no-key").api_key is None
    for host in "0.0.0.0", "::", "localhost.example":
        with pytest.raises(TensorcastError, match="--api-key"):
            settings_of("--host", host)
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    assert settings_of("--host", "0.0.0.0").api_key == "secret"
    monkeypatch.setenv(KEY_VARIABLE, "")
    with pytest.raises(TensorcastError, match="not empty"):
        settings_of()


def test_a_port_in_use_is_reported_before_the_model_loads(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", folder, "--port", str(taken.getsockname()[1])]) == 2
    assert "cannot listen on port" in capsys.readouterr().err


def post(app, key=None, path="/tokenize", **request):
    """Call the middleware in this process, with no socket."""

    async def call():
        guarded = guard.Guard(app, ServerSettings(EngineSettings("m"), ("m",), api_key=key))
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(guarded), base_url="http://localhost:8000"
        ) as client:
            return await client.post(path, **request)

    return asyncio.run(call())


@pytest.mark.parametrize(
    ("key", "headers", "status"),
    [
        (None, {}, 200),
        (None, {"host": "[::1]:8000"}, 200),
        (None, {"origin": "http://localhost:8000"}, 200),
        (None, {"origin": "http://localhost:3000"}, 403),
        (None, {"origin": "null"}, 403),
        (None, {"sec-fetch-site": "cross-site"}, 403),
        (None, {"host": "page.example:8000"}, 403),
        (None, {"host": "page.example:8000", "origin": "http://page.example:8000"}, 403),
        ("k", {"host": "proxy.example", "authorization": "Bearer k"}, 200),
        ("k", {"authorization": "Basic k"}, 401),
        ("k", {"authorization": b"Bearer \xe9"}, 401),
    ],
)
def test_pages_and_strangers_are_kept_out(key, headers, status):
    answer = post(Response(), key, headers=headers)
    assert answer.status_code == status and "access-control-allow-origin" not in answer.headers


def test_a_body_that_stalls_is_given_up(monkeypatch):
    async def body():
        yield b"{"
        await asyncio.sleep(60)

    monkeypatch.setattr(guard, "CLIENT_TIMEOUT_S", 0.01)
    assert post(Response(), content=body()).status_code == 408


def test_a_fault_is_logged_without_the_prompt(capsys):
    async def route(scope, receive, send):
        raise KeyError(scope["state"]["body"])

    assert post(route, content=b"private words").json()["error"]["code"] == 500
    log = capsys.readouterr().err
    assert "KeyError" in log and "private" not in log


def test_the_route_that_needs_no_key_takes_no_body():
    async def chunked():
        yield b"{}"

    statuses = [post(Response(), "k", "/health", content=body).status_code for body in (b"", b"{}", chunked())]
    assert statuses == [200, 413, 413]
