"""The routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from tensorcast.server import protocol
from tensorcast.server.answers import Answer, EventStream, json_response, whole_response
from tensorcast.server.chat import ChatAnswer
from tensorcast.server.completions import CompletionAnswer, list_prompts
from tensorcast.server.errors import ApiError
from tensorcast.server.generation import Generation
from tensorcast.server.guard import Guard
from tensorcast.server.model import ServedModel
from tensorcast.server.settings import ServerSettings
from tensorcast.utils.version import __version__

TEXT_THREADS = 4  # they render templates, tokenize and decode images, so that a long prompt holds up no stream
LARGE_BODY_BYTES = 2**18  # a larger body is parsed in one of them too
Result = TypeVar("Result")


class Routes:
    """The handler of each route."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._threads = ThreadPoolExecutor(TEXT_THREADS, "tensorcast-text")
        self._created = int(time.time())

    async def _in_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def _parse(self, kind: type[protocol.Request], http: Request) -> protocol.Request:
        body = http.scope["state"].pop("body")
        is_large = len(body) > LARGE_BODY_BYTES
        request = await self._in_thread(protocol.parse, kind, body) if is_large else protocol.parse(kind, body)
        self._model.check_name(request.model)
        return request

    async def _generate(
        self, http: Request, request: protocol.GenerationRequest, num_prompts: int, new_answer: Callable[..., Answer]
    ) -> Response:
        http.state.cleanup.enter_context(self._model.client.hold(num_prompts * request.n))
        answer = await self._in_thread(new_answer, request, self._model)
        generation = Generation(self._model, answer.job, http.state.arrived)
        http.state.cleanup.callback(generation.close)
        await generation.start()
        return EventStream(generation, answer) if request.stream else await whole_response(generation, answer)

    async def chat(self, http: Request) -> Response:
        return await self._generate(http, await self._parse(protocol.ChatRequest, http), 1, ChatAnswer)

    async def complete(self, http: Request) -> Response:
        request = await self._parse(protocol.CompletionRequest, http)
        return await self._generate(http, request, len(list_prompts(request)), CompletionAnswer)

    async def tokenize(self, http: Request) -> Response:
        request = await self._parse(protocol.TokenizeRequest, http)
        if (request.prompt is None) == (not request.messages):
            raise ApiError("give either prompt or messages", "prompt")
        with self._model.client.hold(1):
            return await self._in_thread(self._tokenize, request)

    def _tokenize(self, request: protocol.TokenizeRequest) -> Response:
        model = self._model
        if request.prompt is None:
            tokens = model.encoder.encode_conversation(request).token_ids
        else:
            tokens = model.encoder.encode_text(request.prompt, request.add_special_tokens)
        names = model.tokenizer.convert_ids_to_tokens(tokens) if request.return_token_strs else None
        fields = {"count": len(tokens), "max_model_len": model.engine.max_length, "tokens": tokens, "token_strs": names}
        return json_response(fields)

    async def detokenize(self, http: Request) -> Response:
        request = await self._parse(protocol.DetokenizeRequest, http)
        vocabulary = self._model.vocabulary
        if max(request.tokens, default=0) >= vocabulary.size:
            raise ApiError(f"the tokenizer's ids run from 0 to {vocabulary.size - 1}", "tokens")
        with self._model.client.hold(1):
            return json_response({"prompt": await self._in_thread(vocabulary.decode, request.tokens)})

    def _model_card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "tensorcast"}
        return card | {"max_model_len": self._model.engine.max_length}

    async def list_models(self, http: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._model_card, self._model.names))})

    async def get_model(self, http: Request) -> Response:
        name = http.path_params["name"] or self._model.names[0]
        self._model.check_name(name)
        return json_response(self._model_card(name))

    async def health(self, http: Request) -> Response:
        self._model.client.check_alive()
        return Response()

    async def metrics(self, http: Request) -> Response:
        return Response(self._model.client.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def version(self, http: Request) -> Response:
        return json_response({"version": __version__})


async def _refuse_route(http: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    refusal = ApiError(f"{http.method} {http.scope['path']}: {error.detail}", status=error.status_code)
    return json_response(refusal.to_json(), refusal.status, dict(error.headers or {}))


def create_app(model: ServedModel, settings: ServerSettings) -> FastAPI:
    routes = Routes(model)
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _refuse_route})
    app.add_middleware(Guard, settings=settings)
    app.add_route("/v1/chat/completions", routes.chat, ["POST"])
    app.add_route("/v1/completions", routes.complete, ["POST"])
    app.add_route("/v1/models", routes.list_models, ["GET"])
    app.add_route("/v1/models/{name:path}", routes.get_model, ["GET"])
    app.add_route("/tokenize", routes.tokenize, ["POST"])
    app.add_route("/detokenize", routes.detokenize, ["POST"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/metrics", routes.metrics, ["GET"])
    app.add_route("/version", routes.version, ["GET"])
    return app
