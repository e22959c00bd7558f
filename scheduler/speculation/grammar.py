"""A request's Constraint, wrapped so that its faults stay its own."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from kapitsad.kernels.plan import Ints
from kapitsad.scheduler.request import Constraint

_T = TypeVar("_T")


class Grammar:
    """A failed call gives a harmless answer and sets `error`, which ends the request before it emits again."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self._unread: list[int] = []
        self.error: Exception | None = None

    def advance(self, tokens: Sequence[int]) -> None:
        """Only queues them: every other method may be slow, and is called off the event loop."""
        self._unread += tokens

    def forced_tokens(self) -> Sequence[int]:
        return self._ask(self._constraint.forced_tokens) or ()

    def allows(self, path: Sequence[int]) -> bool:
        return bool(self._ask(lambda: self._constraint.allows(path)))

    def masks(self, paths: Sequence[Sequence[int]]) -> Ints | None:
        return self._ask(lambda: self._constraint.masks(paths))

    def _ask(self, question: Callable[[], _T]) -> _T | None:
        if self.error is None:
            try:
                if self._unread:
                    self._constraint.advance(self._unread)
                    self._unread = []
                return question()
            except Exception as error:
                self.error = error
        return None
