"""A request's Constraint on a thread of its own, so that its faults and its slowness stay its own.

A sequence joins a pass only once the mask after its anchor is ready. The masks of its drafted rows are made while the
pass runs; if they are late, the cycle keeps only the pick after the anchor.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from kapitsad.kernels.plan import Ints
from kapitsad.scheduler.request import Constraint
from kapitsad.scheduler.worker import Worker

PATIENCE_MS = 20.0
"""How long a batch waits for a grammar that has been quick so far."""
_QUICK_MS = 1.0
"""A mask is quick if it takes less than this, or less than an eighth of a plain step."""
_MASKS_IN_A_STEP = 8
_EVERY_TOKEN = -1


class _Next(NamedTuple):
    """What may follow the anchor."""

    masks: Ints | None
    forced_tokens: Sequence[int]


class Grammar:
    """A failed call gives a harmless answer and sets `error`, which ends the request before it emits again."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint, self._worker = constraint, Worker("grammar")
        weakref.finalize(self, self._worker.close)
        self.error: Exception | None = None
        self._mask_ms = 0.0
        self._row_masks: Future[Ints | None] | None = None
        self._are_rows_wanted = False
        self.advance(())

    def advance(self, tokens: Sequence[int]) -> None:
        self._asked_at_s = time.monotonic()
        self._next = self._worker.submit(lambda: self._find_next(tokens))

    @property
    def is_ready(self) -> bool:
        return self._next.done()

    @property
    def overdue_s(self) -> float:
        return 0.0 if self.is_ready else time.monotonic() - self._asked_at_s

    def when_ready(self, callback: Callable[[], object]) -> None:
        """The callback may be called on any thread."""
        self._next.add_done_callback(lambda _: callback())

    def wait(self, step_ms: float) -> bool:
        """Whether it is ready for the next pass. Nobody waits for one that is known to be slow."""
        is_quick = self.max_rows(step_ms) >= _MASKS_IN_A_STEP
        return _is_done(self._next, self._asked_at_s + is_quick * PATIENCE_MS / 1e3)

    def max_rows(self, step_ms: float) -> int:
        """How many rows it can make masks for in about the time of a pass."""
        return max(int(max(step_ms, _MASKS_IN_A_STEP * _QUICK_MS) / max(self._mask_ms, 1e-3)), 1)

    @property
    def anchor_masks(self) -> Ints | None:
        return self._next.result().masks

    @property
    def forced_tokens(self) -> Sequence[int]:
        return self._next.result().forced_tokens

    def may_allow(self, path: Sequence[int]) -> bool:
        """Judges only a path's first token, for which the mask is at hand."""
        if len(path) > 1 or (masks := self.anchor_masks) is None:
            return True
        return bool(int(masks[0, path[0] >> 5]) >> (path[0] & 31) & 1)

    def start_row_masks(self, paths: Sequence[Sequence[int]]) -> None:
        """`paths` has each row's tokens after the anchor, from row 0 on."""
        self._are_rows_wanted = True
        self._row_masks = self._worker.submit(lambda: self._find_row_masks(paths))

    def take_row_masks(self, num_rows: int, by_s: float) -> tuple[Ints | None, bool]:
        """The masks, and whether they came by that monotonic time. If not, only row 0's is right."""
        assert self._row_masks is not None
        if _is_done(self._row_masks, by_s):
            return self._row_masks.result(), True
        self._are_rows_wanted = False
        return self._only_anchors(num_rows), False

    def _find_next(self, tokens: Sequence[int]) -> _Next:
        started_s = time.monotonic()
        try:
            if tokens:
                self._constraint.advance(tokens)
            return _Next(self._constraint.masks([()]), self._constraint.forced_tokens())
        except Exception as error:
            self.error = error.with_traceback(None)
            return _Next(None, ())
        finally:
            self._mask_ms += ((time.monotonic() - started_s) * 1e3 - self._mask_ms) / 4

    def _find_row_masks(self, paths: Sequence[Sequence[int]]) -> Ints | None:
        """A row that the grammar forbids is left unmasked: its parent's mask keeps it from being accepted."""
        masks = self._only_anchors(len(paths))
        try:
            for row, path in enumerate(paths[1:], 1):
                if masks is not None and self._are_rows_wanted and self._constraint.allows(path):
                    masks[row] = self._constraint.masks([path])[0]
        except Exception as error:
            self.error = error.with_traceback(None)
        return masks

    def _only_anchors(self, num_rows: int) -> Ints | None:
        if (first := self.anchor_masks) is None:
            return None
        masks = np.full((num_rows, first.shape[1]), _EVERY_TOKEN, np.int32)
        masks[0] = first[0]
        return masks


def _is_done(future: Future[_Next] | Future[Ints | None], by_s: float) -> bool:
    try:
        future.result(max(by_s - time.monotonic(), 0))
    except TimeoutError:
        return False
    return True
