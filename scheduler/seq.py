"""One request inside the engine: its tokens, how far the device has read them, and its stream of events."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence

import numpy as np

from kapitsad.kernels.plan import Ints, Picker, Picks
from kapitsad.scheduler.request import (
    CycleTrace,
    Event,
    Failed,
    Finished,
    Logprob,
    Outcome,
    Request,
    RequestStats,
    Tokens,
)
from kapitsad.scheduler.speculation.grammar import Grammar
from kapitsad.scheduler.speculation.sources import EchoTable

STREAM_EVENTS = 256
"""A sequence with this many unread events sits cycles out until its client has read half of them."""


class Seq:
    """Also the request's Reply."""

    def __init__(
        self, seq_id: int, request: Request, max_tokens: int, noise_seed: int, on_change: Callable[["Seq"], None]
    ) -> None:
        self.id, self.request, self.max_tokens, self.noise_seed = seq_id, request, max_tokens, noise_seed
        self.stats = RequestStats(prompt_tokens=len(request.prompt))
        self.outcome: Outcome | None = None
        self._buffer: Ints = np.array(request.prompt, np.int32)
        self.num_tokens = len(self._buffer)

        self.num_computed = 0
        """Tokens that the device has committed, or will have once it is given `pend_path`."""
        self.pend_path: tuple[int, ...] = ()
        self.checkpoints: list[int] = []
        self.boundaries: list[int] = []
        """Where prefill has yet to stop for a checkpoint, in rising order."""
        self.disk_load: asyncio.Task[None] | None = None
        """Its one try at the disk cache."""
        self.awaited_tokens = 0
        """Another request waits for this much of its prompt to be read."""
        self.is_sound = True
        """Its device state is fit to cache, even if the request failed."""

        self.grammar = Grammar(request.constraint) if request.constraint else None
        self.echo = EchoTable()
        self.noise_seen_tokens = 0
        """The builder may have looked at the sampler's noise for positions below this."""

        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._on_change = on_change
        self.stalled_at_s: float | None = None
        self.is_started = False
        self._lap_started_s = time.monotonic()

    @property
    def tokens(self) -> Ints:
        return self._buffer[: self.num_tokens]

    @property
    def num_unread(self) -> int:
        return self.num_tokens - self.num_computed

    @property
    def is_decoding(self) -> bool:
        return self.num_unread == 1 and self.stats.completion_tokens > 0

    @property
    def is_loading(self) -> bool:
        return self.disk_load is not None and not self.disk_load.done()

    @property
    def remaining_tokens(self) -> int:
        return self.max_tokens - self.stats.completion_tokens

    def take_pend_path(self) -> tuple[int, ...]:
        path, self.pend_path = self.pend_path, ()
        return path

    def picker(self, paths: Sequence[Sequence[int]]) -> Picker:
        """For rows with these tokens after the anchor."""
        masks = self.grammar.masks(paths) if self.grammar else None
        return Picker(self.request.sampling, self.noise_seed, self.stats.prompt_tokens, masks=masks)

    def start(self, cached_tokens: int) -> None:
        """On admission, which happens again after a preemption."""
        self.num_computed = cached_tokens
        if not self.is_started:
            self._lap()
            self.is_started, self.stats.cached_tokens = True, cached_tokens

    def emit(self, row_tokens: Sequence[int], path: Sequence[int], picks: Picks, trace: CycleTrace | None) -> None:
        """Write the tokens of the accepted rows after the first, and the pick after the last.

        No draft holds a stop token or reaches past `max_tokens`, so the reply can only end at that pick.
        """
        self.is_sound = picks.is_finite
        if self.grammar and self.grammar.error:
            self.fail(f"the grammar failed: {self.grammar.error}")
        elif not picks.is_finite:
            self.fail("no token can be chosen: the model's scores are not finite, or every token is ruled out")
        tokens = [*(row_tokens[row] for row in path[1:]), int(picks.tokens[path[-1]])]
        self._append(tokens)  # even after a close: the device has these rows, and the cache may keep them
        if self.outcome:
            return
        self._lap()
        self.stats.completion_tokens += len(tokens)
        is_stopped = tokens[-1] in self.request.stop_tokens
        shown = tokens[:-1] if is_stopped else tokens
        if shown or trace:
            logprobs = self._logprobs(path, picks)
            self._events.put_nowait(Tokens(shown, logprobs and logprobs[: len(shown)], trace))
        if is_stopped or self.remaining_tokens <= 0:
            self.finish(Finished("stop" if is_stopped else "length"))
        elif self._events.qsize() >= STREAM_EVENTS:
            self.stalled_at_s = time.monotonic()
        if self.grammar:
            self.grammar.advance(shown)

    def finish(self, event: Finished) -> None:
        self._end(event.reason, event)

    def fail(self, message: str) -> None:
        self._end("error", Failed(message))

    def close(self, outcome: Outcome = "cancelled") -> None:
        self._end(outcome, Failed("the request was closed"))

    async def __aiter__(self) -> AsyncIterator[Event]:
        while True:
            event = await self._events.get()
            if self.stalled_at_s is not None and not self.outcome:
                # It resumes only with room for many cycles, since each stall may cost it a preemption.
                self.stalled_at_s = time.monotonic() if self._events.qsize() > STREAM_EVENTS // 2 else None
                self._on_change(self)
            yield event
            if not isinstance(event, Tokens):
                return

    def _end(self, outcome: Outcome, event: Event) -> None:
        if self.outcome is None:
            self._lap()
            self.outcome = outcome
            self._events.put_nowait(event)
            self._on_change(self)

    def _append(self, tokens: Sequence[int]) -> None:
        end = self.num_tokens + len(tokens)
        if end > len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * end)
        self._buffer[self.num_tokens : end] = tokens
        self.num_tokens = end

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

    def _logprobs(self, path: Sequence[int], picks: Picks) -> list[Logprob] | None:
        wanted = self.request.sampling.logprobs
        if wanted is None:
            return None
        assert picks.row_logprobs is not None and picks.pick_logprobs is not None
        assert picks.top_tokens is not None and picks.top_logprobs is not None
        chosen = [*picks.row_logprobs[list(path[1:])].tolist(), float(picks.pick_logprobs[path[-1]])]
        tops = zip(picks.top_tokens[list(path), :wanted].tolist(), picks.top_logprobs[list(path)].tolist(), strict=True)
        return [Logprob(own, list(zip(*top, strict=False))) for own, top in zip(chosen, tops, strict=True)]
