"""The one thread that owns MLX. Calls run in the order in which they were made, and none leaves a pass in flight."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Self, TypeVar

from kapitsad.kernels.plan import Plan, PlanRunner, Result, RunnerInfo, verify
from kapitsad.scheduler.worker import Worker

_T = TypeVar("_T")


class Device:
    info: RunnerInfo
    runner: PlanRunner
    """Only a function that was given to `call` may use it."""

    def __init__(self) -> None:
        self.seq_ids = itertools.count()
        self._worker = Worker("mlx")

    @classmethod
    async def start(cls, load: Callable[[], PlanRunner]) -> Self:
        device = cls()
        try:
            device.runner = await device.call(load)
        except BaseException:
            device.close()
            raise
        device.info = device.runner.info
        return device

    @property
    def has_waiting_calls(self) -> bool:
        """A call that could go on for many cycles asks this, and gives way."""
        return self._worker.has_waiting_calls

    def call(self, function: Callable[[], _T]) -> asyncio.Future[_T]:
        return asyncio.wrap_future(self._worker.submit(function))

    def verify(self, plan: Plan) -> asyncio.Future[Result]:
        return self.call(lambda: verify(self.runner, plan))

    def close(self) -> None:
        self._worker.close()
