"""Carry a request in and its reply out over HTTP, and let go of the engine the moment the client does."""

import asyncio
from collections.abc import AsyncIterator

import structlog
from sse_starlette import EventSourceResponse, ServerSentEvent
from sse_starlette.sse import AppStatus, SendTimeoutError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kapitsad.api.config import ApiConfig
from kapitsad.api.errors import ApiError
from kapitsad.api.generation import Generation
from kapitsad.api.protocols.writer import Writer

log = structlog.get_logger()
_NEVER_S = 10**6

# By default sse-starlette cuts every stream at SIGTERM. The engine's drain lets them finish, and ends the rest.
AppStatus.enable_automatic_graceful_drain = False


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("request failed unexpectedly", exc_info=error)
    return ApiError(500, f"The server failed unexpectedly ({type(error).__name__}). Its log has the details.")


async def read_body(request: Request, config: ApiConfig) -> bytes:
    max_bytes = config.max_body_bytes
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "Compressed bodies are not supported. Send the request without Content-Encoding.")
    too_large = ApiError(413, f"The body is larger than the limit of {max_bytes} bytes.", code="request_too_large")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise too_large
    chunks, size_bytes = [], 0
    try:
        async with asyncio.timeout(config.send_timeout_s):
            async for chunk in request.stream():
                chunks.append(chunk)
                size_bytes += len(chunk)
                if size_bytes > max_bytes:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {config.send_timeout_s:g} s.") from None
    return b"".join(chunks)


async def whole_reply(request: Request, generation: Generation, writer: Writer) -> Response:
    async def collect() -> None:
        list(writer.start())
        while generation.unfinished:
            index, pieces = await generation.next()
            for piece in pieces:
                list(writer.write(index, piece))

    async def client_leaves() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    tasks = collecting, _ = asyncio.create_task(collect()), asyncio.create_task(client_leaves())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not collecting.done():
            raise ClientDisconnect
        collecting.result()
        return JSONResponse(writer.body())
    finally:
        generation.close()
        for task in tasks:
            task.cancel()


class StreamedReply(EventSourceResponse):
    def __init__(self, generation: Generation, writer: Writer, config: ApiConfig) -> None:
        # Keep-alives go through the writer, which may have to number them among its other events.
        events = _events(generation, writer, config.keep_alive_s)
        super().__init__(events, ping=_NEVER_S, sep="\n", send_timeout=config.send_timeout_s)
        self._generation = generation
        self._request_id = writer.job.id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except SendTimeoutError:
            log.warning("dropped a client that stopped reading", request_id=self._request_id)
        finally:
            self._generation.close()


async def _events(generation: Generation, writer: Writer, keep_alive_s: float) -> AsyncIterator[ServerSentEvent]:
    now_s = asyncio.get_running_loop().time
    try:
        for event in writer.start():
            yield event
        sent_s = now_s()  # of the last event, since the writer may withhold what the pieces say
        while generation.unfinished:
            try:
                async with asyncio.timeout_at(sent_s + keep_alive_s):
                    index, pieces = await generation.next()
            except TimeoutError:
                yield writer.keep_alive()
                sent_s = now_s()
                continue
            for piece in pieces:
                for event in writer.write(index, piece):
                    yield event
                    sent_s = now_s()
        for event in writer.finish():
            yield event
    except Exception as error:
        generation.close()
        for event in writer.fail(as_api_error(error)):
            yield event
