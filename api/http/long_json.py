"""Send JSON of any length without holding the event loop, the interpreter's lock or the whole text."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import anyio.to_thread
from starlette.responses import Response, StreamingResponse

_CHUNK_CHARS = 2**18
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class Serialised(NamedTuple):
    """A value that is already JSON."""

    text: str


async def json_response(value: Any) -> Response:
    """An iterator inside `value` is an array whose items are made only as they are sent. They must be plain JSON."""
    chunks = _chunks(value)
    head = await anyio.to_thread.run_sync(lambda: list(itertools.islice(chunks, 2)))
    if len(head) == 1:
        return Response(head[0], media_type="application/json")
    return StreamingResponse(itertools.chain(head, chunks), media_type="application/json")


def _chunks(value: Any) -> Iterator[bytes]:
    texts, chars = [], 0
    for text in _texts(value):
        texts.append(text)
        chars += len(text)
        if chars >= _CHUNK_CHARS:
            yield "".join(texts).encode()
            texts, chars = [], 0
    if texts:
        yield "".join(texts).encode()


def _texts(value: Any) -> Iterator[str]:
    """The encoder keeps the interpreter's lock until it is done, so it is given one small value at a time."""
    if isinstance(value, Serialised):
        yield from (value.text[start : start + _CHUNK_CHARS] for start in range(0, len(value.text), _CHUNK_CHARS))
    elif isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{_encode(key)}:"
            yield from _texts(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, item in enumerate(value):
            if index:
                yield ","
            yield from _texts(item) if isinstance(value, list) else (_encode(item),)
        yield "]"
    else:
        yield _encode(value)
