"""The real engine and HTTP server, inside a benchmark's own process."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from kapitsad.bench.client import Server
from kapitsad.errors import Refused
from kapitsad.kernels.plan import PlanRunner
from kapitsad.process import port
from kapitsad.process.interpreter import favour_the_device_thread
from kapitsad.scheduler.config import EngineConfig
from kapitsad.scheduler.device import Device
from kapitsad.scheduler.engine import Engine
from kapitsad.scheduler.report import Observer

if TYPE_CHECKING:
    from kapitsad.api.model import ServedModel


@asynccontextmanager
async def started_device(load: Callable[[], PlanRunner]) -> AsyncIterator[Device]:
    try:
        device = await Device.start(load)
    except Exception as error:
        raise Refused(str(error) or repr(error)) from error
    try:
        yield device
    finally:
        device.close()


@asynccontextmanager
async def served(
    name: str, device: Device, model: "ServedModel", config: EngineConfig, observer: Observer
) -> AsyncIterator[Server]:
    from kapitsad.api.app import create_app  # slow to import
    from kapitsad.api.config import ApiConfig
    from kapitsad.api.http.server import http_server

    engine = Engine(device, config, observer)
    http, listener = http_server(create_app(engine, model, ApiConfig())), port.listen("127.0.0.1", 0)
    favour_the_device_thread()
    tasks = asyncio.create_task(engine.run()), asyncio.create_task(http.serve([listener]))
    try:
        yield Server(name, f"http://127.0.0.1:{listener.getsockname()[1]}")
    finally:
        engine.drain(0)
        http.should_exit = True
        await asyncio.gather(*tasks)
