"""A model's mixers on the fused kernels, with what they remember in stores that all sequences share."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from kapitsad.kernels.fused import segments
from kapitsad.kernels.fused.attention import FusedAttention, Grid
from kapitsad.kernels.fused.kernel import ceil_div
from kapitsad.kernels.fused.pages import KvStore, Pages
from kapitsad.kernels.fused.recurrence import FusedRecurrence, SeatStore
from kapitsad.kernels.fused.segments import KernelSegment
from kapitsad.kernels.fused.store import Lease, Places, Store, as_fence
from kapitsad.kernels.layers.attention import Attention, Heads
from kapitsad.kernels.layers.batch import Batch
from kapitsad.kernels.layers.kv import GROWTH_TOKENS
from kapitsad.kernels.layers.mixers import Caches, Mixer, Mixers, PureMixers
from kapitsad.kernels.layers.recurrence import Recurrence
from kapitsad.kernels.layers.tree import Span
from kapitsad.kernels.plan import MAX_TREE_ROWS
from kapitsad.kernels.state import Arrays
from kapitsad.kernels.transfer import upload

LONG_CONTEXT_TOKENS = 1500
_NUM_PASS_ARRAYS = 4
"""The plan, the angles and two fences. Each layer's handle follows."""


@dataclass(frozen=True)
class AttentionTuning:
    wanted_blocks: int = 640
    lost: Collection[tuple[int, bool]] = frozenset()
    """Where built-in attention is the faster for a lone segment: its rows, and whether its context is long."""


class FusedCaches(Caches):
    """A paged layer's own cache stays empty, and so does a recurrent layer's while the sequence has a seat."""

    def __init__(self, mixers: "FusedMixers") -> None:
        super().__init__([mixer.new_cache() for mixer in mixers.mixers])
        self._mixers = mixers
        self.pages = mixers.kv and Pages(mixers.kv)
        self.seat: Lease | None = None
        self.num_open_rows = 0
        self._seated = [self.layers[slot] for slot in mixers.recurrences]
        self._unfused = Caches([self.layers[slot] for slot in mixers.unfused_slots])

    def take_seat(self, seat: Lease, path: Sequence[int]) -> None:
        assert self._mixers.seats is not None
        for cache in self._seated:
            cache.flush(path)
        self._mixers.seats.seat(seat.pages[0], self._seated)
        self.seat = seat

    def leave_seat(self) -> None:
        if self.seat and self._mixers.seats:
            self._mixers.seats.unseat(self.seat.pages[0], self._seated, self.num_open_rows)
            self.seat = None

    def flush(self, path: Sequence[int], num_tokens: int) -> None:
        self.leave_seat()
        super().flush(path, num_tokens)
        if self.pages:
            self.pages.commit(path, num_tokens)

    def history(self, start: int, stop: int) -> Arrays:
        arrays = dict(super().history(start, stop))
        if self.pages and stop > start:
            where = self.pages.places(np.arange(start, stop))
            arrays |= {f"{slot}.kv": self.pages.read(i, where) for i, slot in enumerate(self._mixers.attentions)}
        return arrays

    def restore(self, arrays: Arrays) -> None:
        names = [f"{slot}.kv" for slot in self._mixers.attentions]
        super().restore({name: array for name, array in arrays.items() if name not in names})
        if self.pages and names[0] in arrays:
            self.pages.fill(0, [arrays[name] for name in names])

    def share(self, source: Any, num_tokens: int) -> None:
        super().share(source, num_tokens)
        if self.pages:
            self.pages.share(source.pages, num_tokens)

    def cut(self, num_tokens: int) -> None:
        if self.pages:
            self.pages.cut(num_tokens)

    def arrays(self) -> list[mx.array]:
        unseated = () if self.seat else (array for cache in self._seated for array in cache.arrays())
        return [*(store.fence for store in self._mixers.stores), *self._unfused.arrays(), *unseated]


class _Launches(NamedTuple):
    """The segments of a pass that the kernels take."""

    spans: Sequence[Span]
    grid: Grid
    plan: mx.array
    angles: mx.array
    attends: bool
    """False if the attention kernel leaves them to built-in operations."""


class FusedMixers(Mixers):
    def __init__(
        self, mixers: Sequence[Mixer], dtype: mx.Dtype, slots: Collection[int], tuning: AttentionTuning
    ) -> None:
        """The kernels take these slots, whose attention layers are all of one shape, as are their recurrent ones."""
        super().__init__(mixers)
        self._tuning = tuning
        attentions = {slot: own for slot, own in enumerate(mixers) if slot in slots and isinstance(own, Attention)}
        recurrences = {slot: own for slot, own in enumerate(mixers) if slot in slots and isinstance(own, Recurrence)}
        self.unfused_slots = [slot for slot in range(len(mixers)) if slot not in slots]
        self.attentions = {slot: FusedAttention(own) for slot, own in attentions.items()}
        self.recurrences: dict[int, FusedRecurrence] = {}
        self.kv: KvStore | None = None
        self.seats: SeatStore | None = None
        if first := next(iter(attentions.values()), None):
            self.kv = KvStore(len(attentions), first.num_kv_heads, first.head_size, dtype)
        if recurrences:
            self.seats = SeatStore(len(recurrences), next(iter(recurrences.values())))
            self.recurrences = {slot: FusedRecurrence(own, self.seats) for slot, own in recurrences.items()}
        self.stores: list[Store] = [store for store in (self.kv, self.seats) if store]
        self._layer_of = {slot: i for kind in (attentions, recurrences) for i, slot in enumerate(kind)}
        self._launches: _Launches | None = None

    def new_caches(self) -> FusedCaches:
        return FusedCaches(self)

    def begin(self, batch: Batch) -> PureMixers | None:
        spans = [s for s in batch.spans if not s.is_prefill and max(s.tree.num_rows, len(s.path)) <= MAX_TREE_ROWS]
        if self.kv:
            ends = {batch.caches[span].pages: span.num_tokens + span.tree.num_rows for span in batch.spans}
            self.kv.reserve({pages: pages.count_for(end) for pages, end in ends.items()})
        newly_seated = self._arrange_seats(batch, spans)
        launches = self._launches = self._plan(batch, spans, newly_seated) if spans else None
        for span in batch.spans if self.kv else ():
            if span not in spans or (launches and not launches.attends):
                batch.caches[span].pages.commit(span.path, span.num_tokens)
        if not launches or not launches.attends or len(spans) < len(batch.spans) or self.unfused_slots:
            return None
        return PureMixers(
            (launches.grid, launches.plan.size), self._arrays(launches), functools.partial(self._launch, launches.grid)
        )

    def mix(self, projected: mx.array, batch: Batch, slot: int) -> mx.array:
        if slot in self.unfused_slots:
            return super().mix(projected, batch, slot)
        launches, mixer = self._launches, self.mixers[slot]
        store = self.kv if isinstance(mixer, Attention) else self.seats
        assert store is not None
        outputs: dict[Span, mx.array] = {}
        if launches and (launches.attends or store is self.seats):
            fused = self._launch(launches.grid, projected, slot, self._arrays(launches))
            store.follow(as_fence(fused))
            if len(launches.spans) == len(batch.spans):
                return fused
            outputs = _runs(fused, launches.spans)
        taken = launches.spans if launches and outputs else ()
        others = [span for span in batch.spans if span not in taken]
        if isinstance(mixer, Attention):
            heads = mixer.split(projected, batch)
            outputs |= {span: _attend_built_in(mixer, heads, span, batch, self._layer_of[slot]) for span in others}
        else:
            outputs |= zip(others, mixer.run(projected, others, batch, slot), strict=True)
        return batch.stack([outputs[span] for span in batch.spans if span in outputs])

    def end(self, output: mx.array) -> None:
        fence = as_fence(output)
        for store in self.stores:
            store.follow(fence, is_queued=True)

    def trim(self) -> None:
        self._launches = None
        for store in self.stores:
            store.trim()

    def _arrange_seats(self, batch: Batch, spans: Sequence[Span]) -> Collection[Span]:
        if not self.seats:
            return ()
        for span in batch.spans:
            if span not in spans:
                batch.caches[span].leave_seat()
            batch.caches[span].num_open_rows = span.tree.num_rows
        seats = {span: Lease(self.seats) for span in spans if not batch.caches[span].seat}
        self.seats.reserve(dict.fromkeys(seats.values(), 1))
        for span, seat in seats.items():
            batch.caches[span].take_seat(seat, span.path)
        return seats

    def _plan(self, batch: Batch, spans: Sequence[Span], newly_seated: Collection[Span]) -> _Launches:
        own = []
        for span in spans:
            caches, tree = batch.caches[span], span.tree
            pages, seat = caches.pages.pages if caches.pages else (), caches.seat.pages[0] if caches.seat else 0
            num_steps = 0 if span in newly_seated else len(span.path)
            rows = tree.ancestry_bits, span.path, tree.depth_first
            own.append(KernelSegment(span.first_row, tree.num_rows, span.num_tokens, pages, 0, *rows, seat, num_steps))
        num_rows = batch.num_rows if len(spans) == len(batch.spans) else spans[-1].rows.stop
        attention = next(iter(self.attentions.values()), None)
        grid = Grid(num_rows, segments.num_slots(own), 0, 0)
        if attention:
            grid = attention.grid(own, num_rows, self._tuning.wanted_blocks)
        words = segments.plan_words(own, num_rows, grid.num_splits)
        plan, positions = upload(words, batch.host_positions()[:num_rows])
        angles = attention.angles(positions) if attention else plan
        return _Launches(spans, grid, plan, angles, len(spans) > 1 or not self._is_lost(spans[0], batch))

    def _is_lost(self, span: Span, batch: Batch) -> bool:
        """At one row, built-in attention was timed on pages that it could read in place."""
        is_lost = (span.tree.num_rows, span.num_tokens >= LONG_CONTEXT_TOKENS) in self._tuning.lost
        return is_lost and (span.tree.num_rows > 1 or batch.caches[span].pages.is_consecutive())

    def _arrays(self, launches: _Launches) -> list[mx.array]:
        fences = self.stores[0].fence, self.stores[-1].fence
        return [launches.plan, launches.angles, *fences, *(own for store in self.stores for own in store.handles)]

    def _launch(self, grid: Grid, projected: mx.array, slot: int, arrays: list[mx.array]) -> mx.array:
        plan, angles, kv_fence, seat_fence = arrays[:_NUM_PASS_ARRAYS]
        at = _NUM_PASS_ARRAYS + self._layer_of[slot]
        if attention := self.attentions.get(slot):
            return attention(projected, grid, plan, angles, arrays[at], kv_fence)
        store = arrays[at + len(self.attentions)]
        return self.recurrences[slot](projected, grid.num_rows, grid.num_segments, plan, store, seat_fence)


def _attend_built_in(mixer: Attention, heads: Heads, span: Span, batch: Batch, layer: int) -> mx.array:
    pages: Pages = batch.caches[span].pages
    written, seen = batch.shared(_places, pages, span)
    pages.store.write(layer, written, batch.cut(heads.keys_values, span))
    if seen:
        return mixer.attend(heads, [pages.read(layer, seen)], span, batch)
    mx.eval(pages.store.fence)  # MLX does not know that the view depends on the write
    output = mixer.attend(heads, [pages.view(layer, span.num_tokens + 1)], span, batch)
    pages.store.follow(as_fence(output))
    return output


def _places(pages: Pages, span: Span) -> tuple[Places, Places | None]:
    """Where the span's rows go, and all that they see, unless that can be read in place."""
    end = span.num_tokens + span.tree.num_rows
    written = pages.places(np.arange(span.num_tokens, end))
    if span.tree.num_rows == 1 and not span.is_prefill and pages.is_consecutive():
        return written, None
    padded = end if span.is_prefill else ceil_div(end, GROWTH_TOKENS) * GROWTH_TOKENS  # as a reference's buffer is
    return written, pages.places(np.minimum(np.arange(padded), end - 1))


def _runs(fused: mx.array, spans: Sequence[Span]) -> dict[Span, mx.array]:
    """The rows of each run of adjacent spans, under the run's first."""
    ends, starts = {span.rows.stop for span in spans}, {span.first_row for span in spans}
    firsts = [span for span in spans if span.first_row not in ends]
    return {span: fused[span.first_row : stop] for span, stop in zip(firsts, sorted(ends - starts), strict=True)}
