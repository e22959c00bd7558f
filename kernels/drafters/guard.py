"""A drafter is only ever a help, so one that fails is turned off, and no request fails with it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self, TypeVar
from weakref import WeakSet

import mlx.core as mx
import structlog

from kapitsad.kernels.drafters.base import Drafter, DrafterState
from kapitsad.kernels.plan import DraftRequest, Lattice
from kapitsad.kernels.state import Arrays

_T = TypeVar("_T")
_log = structlog.get_logger()


class GuardedDrafter:
    """After the first exception in the drafter or in any of its states, it keeps nothing and gives no lattices."""

    def __init__(self, drafter: Drafter) -> None:
        self.kind, self.taps, self.footprint = drafter.kind, drafter.taps, drafter.footprint
        self.has_failed = False
        self._drafter = drafter
        self.states: WeakSet[_GuardedState] = WeakSet()

    def new_state(self, num_tokens: int = 0, arrays: Arrays | None = None) -> DrafterState:
        return _GuardedState(self, self.attempt(lambda: self._drafter.new_state(num_tokens, arrays)))

    def catch_up(self, states: Sequence[DrafterState]) -> None:
        self.attempt(lambda: self._drafter.catch_up(_inner(states)))

    def trim(self) -> None:
        with suppress(Exception):  # after a failure too, when it has every state's memory to give back
            self._drafter.trim()

    def draft(
        self, states: Sequence[DrafterState], requests: Sequence[DraftRequest], tokens_per_ms: float
    ) -> list[Lattice]:
        def draft() -> list[Lattice]:
            lattices = self._drafter.draft(_inner(states), requests, tokens_per_ms)
            if len(lattices) != len(requests):
                raise ValueError(f"it drafted for {len(lattices)} sequences of {len(requests)}")
            return lattices

        return self.attempt(draft) or []

    def attempt(self, work: Callable[[], _T]) -> _T | None:
        if not self.has_failed:
            try:
                return work()
            except Exception as error:
                self.has_failed = True
                for state in self.states:
                    state.inner = None
                _log.warning("the drafter failed, and is turned off until the next start", exc_info=error)
        return None


class _GuardedState:
    def __init__(self, guard: GuardedDrafter, inner: DrafterState | None) -> None:
        self._guard, self.inner = guard, inner
        guard.states.add(self)

    @property
    def num_tokens(self) -> int:
        return self.inner.num_tokens if self.inner else 0

    def extend(self, tokens: Sequence[int], taps: mx.array | None, rows: Sequence[int] | None = None) -> None:
        self._attempt(lambda inner: inner.extend(tokens, taps, rows))

    def flush(self) -> None:
        self._attempt(lambda inner: inner.flush())

    def history(self, num_tokens: int, start: int = 0) -> Arrays:
        return self._attempt(lambda inner: inner.history(num_tokens, start)) or {}

    def fork(self, num_tokens: int, checkpoint: Arrays) -> Self:
        return type(self)(self._guard, self._attempt(lambda inner: inner.fork(num_tokens, checkpoint)))

    def checkpoint(self) -> Arrays:
        return self._attempt(lambda inner: inner.checkpoint()) or {}

    def arrays(self) -> list[mx.array]:
        return self._attempt(lambda inner: inner.arrays()) or []

    def _attempt(self, work: Callable[[DrafterState], _T]) -> _T | None:
        inner = self.inner
        return self._guard.attempt(lambda: work(inner)) if inner else None


def _inner(states: Sequence[DrafterState]) -> list[DrafterState]:
    return [state.inner for state in states if isinstance(state, _GuardedState) and state.inner]
