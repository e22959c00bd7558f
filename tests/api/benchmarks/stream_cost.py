"""The event loop's CPU time for one streamed token, from the engine's event to the socket.

That time holds the interpreter's lock, which the thread that launches the model's passes needs too.

    python -m tests.api.benchmarks.stream_cost
"""

import asyncio
import json
import socket
import statistics
import tempfile
import time
from pathlib import Path

from kapitsad.api.app import create_app
from kapitsad.api.config import ApiConfig
from kapitsad.api.http.server import http_server
from kapitsad.scheduler.request import Finished, RequestStats, Tokens
from tests.api.models import BODIES, XML_TEMPLATE, make_model

STREAMS, CYCLES, ROUNDS = 16, 100, 15


class QueuedReply:
    def __init__(self):
        self.stats, self.events = RequestStats(), asyncio.Queue()

    def close(self, outcome="cancelled"):
        pass

    async def __aiter__(self):
        while True:
            yield await self.events.get()


class QueuedGenerator:
    status, max_context_tokens = "ready", 8192

    def __init__(self, vocab_size):
        self.vocab_size, self.replies = vocab_size, []

    def submit(self, request):
        self.replies.append(QueuedReply())
        return self.replies[-1]


async def microseconds_an_event(generator, port, path, tokens):
    """The clients read nothing meanwhile, and the sockets' buffers hold all that is written."""
    body = json.dumps({**BODIES[path], "stream": True}).encode()
    clients = [socket.create_connection(("127.0.0.1", port)) for _ in range(STREAMS)]
    for client in clients:
        client.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
    while len(generator.replies) < STREAMS:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    started_s = time.thread_time()
    for cycle in range(CYCLES):
        for reply in generator.replies:
            reply.events.put_nowait(Tokens([tokens[cycle % len(tokens)]]))
        await asyncio.sleep(0.002)
    elapsed_s = time.thread_time() - started_s
    for reply in generator.replies:
        reply.events.put_nowait(Finished("stop"))
    generator.replies.clear()
    await asyncio.sleep(0.05)
    for client in clients:
        client.close()
    return 1e6 * elapsed_s / (STREAMS * CYCLES)


async def main():
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder), XML_TEMPLATE)
    generator = QueuedGenerator(model.vocabulary.size)
    tokens = model.vocabulary.encode("The weather in Paris is fine.", 99).ids
    server = http_server(create_app(generator, model, ApiConfig()))
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        serving = asyncio.create_task(server.serve([listener]))
        for path in BODIES:
            port = listener.getsockname()[1]
            costs = [await microseconds_an_event(generator, port, path, tokens) for _ in range(ROUNDS)]
            print(f"{path:24} {statistics.median(costs):5.0f} µs an event (least {min(costs):.0f})")
        server.should_exit = True
        await serving


if __name__ == "__main__":
    asyncio.run(main())
