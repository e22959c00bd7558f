"""What the layers of one pass know about its segments."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from kapitsad.kernels.layers.tree import Span
from kapitsad.kernels.plan import Ints
from kapitsad.kernels.transfer import upload

T = TypeVar("T")


class Batch:
    def __init__(self, spans: Sequence[Span], caches: Sequence[Any], num_rows: int) -> None:
        self.spans = tuple(spans)
        self.num_rows = num_rows
        """Padding included."""
        self.caches = dict(zip(spans, caches, strict=True))
        """Each span's sequence's `Caches`."""
        self._shared: dict[Hashable, Any] = {}

    def cache(self, span: Span, slot: int) -> Any:
        """What the layer in this slot keeps for the span's sequence."""
        return self.caches[span].layers[slot]

    @functools.cached_property
    def positions(self) -> mx.array:
        return upload(self.host_positions())[0]

    def host_positions(self) -> Ints:
        positions = np.zeros(self.num_rows, np.int32)
        for span in self.spans:
            positions[span.rows] = span.num_tokens + span.tree.depths
        return positions

    def shared(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(*arguments)`, made once for all the layers of this pass.

        Never pass the batch itself: that cycle would keep a freed sequence's caches until a garbage collection.
        """
        key = (make, *arguments)
        if key not in self._shared:
            self._shared[key] = make(*arguments)
        value: T = self._shared[key]
        return value

    def cut(self, stacked: mx.array, span: Span) -> mx.array:
        return stacked if span.tree.num_rows == self.num_rows else stacked[span.rows]

    def stack(self, parts: list[mx.array]) -> mx.array:
        """Join consecutive results, with zeros for the padding rows that they leave out."""
        if missing := self.num_rows - sum(part.shape[0] for part in parts):
            parts = [*parts, self.shared(mx.zeros, (missing, *parts[0].shape[1:]), parts[0].dtype)]
        return parts[0] if len(parts) == 1 else mx.concatenate(parts)
