"""The client's side of a request: its events, its statistics and how it ended. Only the event loop writes to it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kapitsad.scheduler.request import (
    CycleTrace,
    Event,
    Failed,
    Finished,
    Logprob,
    Outcome,
    PromptScores,
    Request,
    RequestStats,
    Tokens,
)

STREAM_EVENTS = 256
"""A sequence with this many unread events sits cycles out until its client has read half of them."""


class CycleShare(NamedTuple):
    """What one cycle adds to the statistics of one of its members."""

    rows: int
    expected_tokens: float
    draft_ms: float
    verify_ms: float
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


@dataclass(slots=True)
class Emission:
    """What one pass wrote for one request. It is made on the device's thread, and published on the event loop."""

    stream: "Stream"
    tokens: Sequence[int]
    """A stop token is among them."""
    end: Finished | Failed | None = None
    logprobs: Sequence[Logprob] | None = None
    cycle: CycleShare | None = None
    trace: CycleTrace | None = None
    prompt_scores: PromptScores | None = None


class Stream:
    """The request's Reply. `on_change` is called when it ends, and when a stalled client has caught up."""

    def __init__(self, request: Request, on_change: Callable[["Stream"], None]) -> None:
        self.request = request
        self.stats = RequestStats(prompt_tokens=len(request.prompt))
        self.outcome: Outcome | None = None
        self.stalled_at_s: float | None = None
        self.is_started = False
        self._num_read = 0
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._on_change = on_change
        self._lap_started_s = time.monotonic()

    def has_room_for(self, num_emissions: int) -> bool:
        """Whether this many since the request began, published or not, leave the client within its bound."""
        return num_emissions - self._num_read <= STREAM_EVENTS

    def start(self, cached_tokens: int) -> None:
        """On admission. One that follows a preemption changes nothing."""
        if not self.is_started:
            self._lap()
            self.is_started, self.stats.cached_tokens = True, cached_tokens

    def publish(self, emission: Emission) -> None:
        if self.outcome:
            return
        tokens, end, stats = emission.tokens, emission.end, self.stats
        if isinstance(end, Failed):
            self._end("error", end)
            return
        self._lap()
        stats.completion_tokens += len(tokens)
        if cycle := emission.cycle:
            stats.cycles_by_rows[cycle.rows] += 1
            stats.expected_tokens += cycle.expected_tokens
            stats.cycle_tokens += len(tokens)
            stats.draft_ms += cycle.draft_ms
            stats.verify_ms += cycle.verify_ms
            stats.accepted_prediction_tokens += cycle.accepted_prediction_tokens
            stats.rejected_prediction_tokens += cycle.rejected_prediction_tokens
        if emission.prompt_scores:
            self._events.put_nowait(emission.prompt_scores)
        shown = tokens[:-1] if end and end.reason == "stop" and not self.request.scores_prompt else tokens
        if shown or emission.trace:
            logprobs = emission.logprobs and emission.logprobs[: len(shown)]
            self._events.put_nowait(Tokens(shown, logprobs, emission.trace))
        if end:
            self._end(end.reason, end)
        elif self._events.qsize() >= STREAM_EVENTS:
            self.stalled_at_s = time.monotonic()

    def fail(self, message: str) -> None:
        self._end("error", Failed(message))

    def close(self, outcome: Outcome = "cancelled") -> None:
        self._end(outcome, Failed("the request was closed"))

    async def __aiter__(self) -> AsyncIterator[Event]:
        while True:
            event = await self._events.get()
            self._num_read += 1
            if self.stalled_at_s is not None and not self.outcome:
                # It resumes only with room for many cycles, since each stall may cost it a preemption.
                self.stalled_at_s = time.monotonic() if self._events.qsize() > STREAM_EVENTS // 2 else None
                if self.stalled_at_s is None:
                    self._on_change(self)
            yield event
            if isinstance(event, (Finished, Failed)):
                return

    def _end(self, outcome: Outcome, event: Event) -> None:
        if self.outcome is None:
            self._lap()
            self.outcome = outcome
            self._events.put_nowait(event)
            self._on_change(self)

    def _lap(self) -> None:
        """Add the time since the last lap to the phase that the request is in."""
        now_s = time.monotonic()
        elapsed_ms, self._lap_started_s = (now_s - self._lap_started_s) * 1e3, now_s
        if not self.is_started:
            self.stats.queue_ms += elapsed_ms
        elif self.stats.completion_tokens == 0:
            self.stats.prefill_ms += elapsed_ms
        else:
            self.stats.decode_ms += elapsed_ms
