"""The one thread that owns MLX. Calls run in the order in which they were made."""

import asyncio
import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from kapitsad.kernels.plan import DraftPlan, DraftResult, Plan, PlanRunner, Result, RunnerInfo, verify

_T = TypeVar("_T")


class Device:
    info: RunnerInfo
    _runner: PlanRunner

    def __init__(self) -> None:
        self.seq_ids = itertools.count()
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        # Not an executor, whose threads are joined at exit: a hung pass must not keep the process alive.
        threading.Thread(target=self._serve, name="mlx", daemon=True).start()

    @classmethod
    async def start(cls, load: Callable[[], PlanRunner]) -> Self:
        device = cls()
        try:
            device._runner = await device._call(load)
        except BaseException:
            device.close()
            raise
        device.info = device._runner.info
        return device

    def draft(self, plan: DraftPlan) -> asyncio.Future[DraftResult]:
        return self._call(lambda: self._runner.draft(plan))

    def verify(self, plan: Plan) -> asyncio.Future[Result]:
        return self._call(lambda: verify(self._runner, plan))

    def close(self) -> None:
        self._calls.put(None)

    def _call(self, function: Callable[[], _T]) -> asyncio.Future[_T]:
        future: Future[_T] = Future()
        self._calls.put((function, future))
        return asyncio.wrap_future(future)

    def _serve(self) -> None:
        while call := self._calls.get():
            function, future = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
            del call, function, future  # a plan or a result may hold a whole conversation's arrays
