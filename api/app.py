"""The routes, and the path that every generating request takes through them."""

import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime

import anyio.to_thread
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kapitsad.api.config import ApiConfig
from kapitsad.api.errors import ApiError
from kapitsad.api.fields import Fields, Json, parse_body
from kapitsad.api.generation import Generation, overloaded, unavailable
from kapitsad.api.grammar.matcher import GrammarCompiler
from kapitsad.api.http.access import Access
from kapitsad.api.http.transport import StreamedReply, as_api_error, read_body, whole_reply
from kapitsad.api.job import Planner
from kapitsad.api.model import ServedModel
from kapitsad.api.protocols import chat, completions, infill, messages, responses
from kapitsad.api.protocols.writer import Writer
from kapitsad.scheduler.request import Generator

Accept = Callable[[Fields, Planner], Writer | Json]
"""Reads a body, and gives either the writer of a job or the whole answer."""

_POSTS: dict[str, tuple[str, Accept]] = {
    "/v1/chat/completions": ("chat", chat.accept),
    "/v1/completions": ("completions", completions.accept),
    "/v1/responses": ("responses", responses.accept),
    "/v1/messages": ("messages", messages.accept),
    "/v1/messages/count_tokens": ("count_tokens", messages.count_tokens),
    "/infill": ("infill", infill.accept),
}
_LABELS = {path: label for path, (label, _) in _POSTS.items()} | {"/v1/models": "models", "/health": "health"}
_CLIENT_LEFT = 499
_PREPARING_THREADS = 4
_MAX_WAITING_TO_PREPARE = 1024


def create_app(
    generator: Generator,
    model: ServedModel,
    config: ApiConfig,
    extra_routes: Sequence[BaseRoute] = (),
    on_response: Callable[[str, int], None] | None = None,
) -> ASGIApp:
    """`on_response` is given the route's label, or "other", and the status, as each response starts."""
    endpoints = _Endpoints(generator, model, config)
    routes = [
        *(Route(path, endpoints.post(accept), methods=["POST"]) for path, (_, accept) in _POSTS.items()),
        Route("/v1/models", endpoints.models),
        Route("/v1/models/{name:path}", endpoints.model),
        Route("/health", endpoints.health),
        *extra_routes,
    ]
    app = Access(Starlette(routes=routes, exception_handlers={HTTPException: _no_route}), config)
    return _counted(app, on_response) if on_response else app


class _Endpoints:
    def __init__(self, generator: Generator, model: ServedModel, config: ApiConfig) -> None:
        self._generator = generator
        self._model = model
        self._config = config
        self._grammars = GrammarCompiler(model.vocabulary, generator.vocab_size, model.stop_tokens)
        self._threads = anyio.CapacityLimiter(_PREPARING_THREADS)
        self._started_s = int(time.time())

    def post(self, accept: Accept) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            try:
                return await self._answer(request, accept)
            except ClientDisconnect:
                return Response(status_code=_CLIENT_LEFT)
            except Exception as error:
                return as_api_error(error).response(request.scope["path"])

        return endpoint

    async def _answer(self, request: Request, accept: Accept) -> Response:
        generator = self._generator
        body = await read_body(request, self._config)
        if generator.status != "ready":
            raise unavailable(generator.status)
        if self._threads.statistics().tasks_waiting >= _MAX_WAITING_TO_PREPARE:
            raise overloaded()
        planner = Planner(self._model, self._grammars, generator.vocab_size, generator.max_context_tokens)
        writer = await anyio.to_thread.run_sync(lambda: accept(parse_body(body), planner), limiter=self._threads)
        if not isinstance(writer, Writer):
            return JSONResponse(writer)
        generation = Generation(generator, writer.job, self._model.vocabulary)
        if writer.job.options.stream:
            return StreamedReply(generation, writer, self._config)
        return await whole_reply(request, generation, writer)

    async def health(self, request: Request) -> Response:
        status = self._generator.status
        return JSONResponse({"status": status}, 200 if status == "ready" else 503)

    async def models(self, request: Request) -> Response:
        name = self._model.name
        page = {"has_more": False, "first_id": name, "last_id": name}
        return JSONResponse({"object": "list", "data": [self._card()], **page})

    async def model(self, request: Request) -> Response:
        """Any name is served by the loaded model."""
        return JSONResponse(self._card())

    def _card(self) -> Json:
        """OpenAI's fields and Anthropic's, since both SDKs call the same route."""
        return {
            "id": self._model.name,
            "object": "model",
            "created": self._started_s,
            "owned_by": "kapitsad",
            "type": "model",
            "lifecycle": "active",
            "display_name": self._model.name,
            "created_at": datetime.fromtimestamp(self._started_s, UTC).isoformat(),
            "context_length": self._generator.max_context_tokens,
        }


def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    response = ApiError(error.status_code, f"{error.detail}: {request.method} {path}").response(path)
    response.headers.update(error.headers or {})
    return response


def _counted(app: ASGIApp, on_response: Callable[[str, int], None]) -> ASGIApp:
    async def counting_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def counting_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                on_response(_LABELS.get(scope["path"], "other"), message["status"])
            await send(message)

        await app(scope, receive, counting_send)

    return counting_app
