"""The routes, and the path that every generating request takes through them."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kapitsad.api.config import ApiConfig
from kapitsad.api.errors import ApiError
from kapitsad.api.fields import Fields, Json, parse_body
from kapitsad.api.generation import Generation, unavailable
from kapitsad.api.grammar.constraints import Grammars
from kapitsad.api.http.access import Access
from kapitsad.api.http.long_json import json_response
from kapitsad.api.http.preparation import Preparation
from kapitsad.api.http.refusals import RequestLog
from kapitsad.api.http.transport import StreamedReply, as_api_error, read_body, while_connected, whole_reply
from kapitsad.api.job import Planner
from kapitsad.api.model import ServedModel
from kapitsad.api.protocols import chat, completions, infill, messages, responses, responses_stored
from kapitsad.api.protocols.writer import Writer
from kapitsad.api.remarks import Remarks
from kapitsad.api.store import ResponseStore
from kapitsad.scheduler.request import Generator

Accept = Callable[[Fields, Planner], Writer | Json]
"""Reads a body, and gives either the writer of a job or the whole answer."""
Endpoint = Callable[[Request], Awaitable[Response]]

_POSTS: dict[str, tuple[str, Accept]] = {
    "/v1/chat/completions": ("chat", chat.accept),
    "/v1/completions": ("completions", completions.accept),
    "/v1/responses": ("responses", responses.accept),
    "/v1/responses/input_tokens": ("count_tokens", responses.count_tokens),
    "/v1/messages": ("messages", messages.accept),
    "/v1/messages/count_tokens": ("count_tokens", messages.count_tokens),
    "/infill": ("infill", infill.accept),
}
_LABELS = {path: label for path, (label, _) in _POSTS.items()} | {"/v1/models": "models", "/health": "health"}
_CLIENT_LEFT = 499


def create_app(
    generator: Generator,
    model: ServedModel,
    config: ApiConfig,
    extra_routes: Sequence[BaseRoute] = (),
    on_response: Callable[[str, int], None] | None = None,
    store: ResponseStore | None = None,
) -> ASGIApp:
    """`on_response` is given the route's label, or "other", and the status, as each response starts."""
    log = RequestLog()
    endpoints = _Endpoints(generator, model, config, log, store or ResponseStore())
    routes = [
        *(Route(path, endpoints.post(accept), methods=["POST"]) for path, (_, accept) in _POSTS.items()),
        Route("/v1/responses/{id}", endpoints.stored(responses_stored.get), methods=["GET"]),
        Route("/v1/responses/{id}", endpoints.stored(responses_stored.delete), methods=["DELETE"]),
        Route("/v1/responses/{id}/input_items", endpoints.stored(responses_stored.input_items), methods=["GET"]),
        Route("/v1/models", endpoints.models),
        Route("/v1/models/{name:path}", endpoints.model),
        Route("/health", endpoints.health),
        *extra_routes,
    ]
    app = Access(Starlette(routes=routes, exception_handlers={HTTPException: endpoints.no_route}), config, log)
    return _counted(app, on_response) if on_response else app


class _Endpoints:
    def __init__(
        self, generator: Generator, model: ServedModel, config: ApiConfig, log: RequestLog, store: ResponseStore
    ) -> None:
        self._generator = generator
        self._model = model
        self._config = config
        self._log = log
        self._store = store
        self._grammars = Grammars(model, generator.vocab_size)
        self._preparation = Preparation()
        self._started_s = int(time.time())

    def post(self, accept: Accept) -> Endpoint:
        return self._guarded(lambda request: self._answer(request, accept))

    def stored(self, answer: Callable[[ResponseStore, str, Mapping[str, str]], object]) -> Endpoint:
        return self._guarded(lambda r: json_response(answer(self._store, r.path_params["id"], r.query_params)))

    def _guarded(self, answer: Endpoint) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            try:
                return await answer(request)
            except ClientDisconnect:
                return Response(status_code=_CLIENT_LEFT)
            except Exception as error:
                response = self._log.refuse(request.scope, as_api_error(error))
                # Its frames hold the body and all that was made of it, in a cycle that may not be collected for long.
                error.__traceback__ = error.__context__ = None
                return response

        return endpoint

    async def _answer(self, request: Request, accept: Accept) -> Response:
        writer = await self._prepare(request, accept)
        if not isinstance(writer, Writer):
            return JSONResponse(writer)
        generation = Generation(self._generator, writer.job, self._model)
        if writer.job.options.stream:
            return StreamedReply(generation, writer, self._config)
        return await whole_reply(request, generation, writer)

    async def _prepare(self, request: Request, accept: Accept) -> Writer | Json:
        generator, remarks = self._generator, Remarks()
        body = await read_body(request, self._config)
        if generator.status != "ready":
            raise unavailable(generator.status)
        sizes = generator.vocab_size, generator.max_context_tokens

        def prepare(check: Callable[[], None]) -> Writer | Json:
            planner = Planner(self._model, self._grammars, *sizes, self._store, remarks, check)
            return accept(parse_body(body, remarks, check), planner)

        writer = await while_connected(request.receive, self._preparation.run(len(body), prepare))
        if isinstance(writer, Writer):
            self._log.remark(request.scope, remarks.summary())
        return writer

    async def no_route(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
        response = self._log.refuse(request.scope, refusal)
        response.headers.update(error.headers or {})
        return response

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


def _counted(app: ASGIApp, on_response: Callable[[str, int], None]) -> ASGIApp:
    async def counting_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def counting_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                on_response(_LABELS.get(scope["path"], "other"), message["status"])
            await send(message)

        await app(scope, receive, counting_send)

    return counting_app
