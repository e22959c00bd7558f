"""What the fused mixers share: which segments they take, several to a launch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import mlx.core as mx

from kapitsad.kernels.layers.attention import Attention
from kapitsad.kernels.layers.batch import Batch, Cache
from kapitsad.kernels.layers.recurrence import Recurrence
from kapitsad.kernels.layers.tree import Span
from kapitsad.kernels.plan import MAX_TREE_ROWS

MAX_SEGMENTS = 4
"""Per launch: each brings up to six arrays, and Metal binds 31."""

M = TypeVar("M", Attention, Recurrence)


@dataclass(frozen=True, eq=False)
class Group:
    """Consecutive segments of a pass."""

    spans: Sequence[Span]
    is_fused: bool
    num_output_rows: int
    """The last group's include the pass's padding."""

    @property
    def first_row(self) -> int:
        return self.spans[0].first_row


class FusedMixer(Generic[M]):
    def __init__(self, reference: M, chosen_rows: frozenset[int]) -> None:
        self.reference: M = reference
        self._chosen_rows = chosen_rows

    def new_cache(self) -> Cache:
        return self.reference.new_cache()

    def __call__(self, projected: mx.array, batch: Batch, slot: int) -> mx.array:
        outputs = []
        for group in batch.shared(_groups, batch.spans, batch.num_rows, self._chosen_rows):
            if group.is_fused:
                outputs.append(self._launch(projected, group, batch, slot))
            else:
                outputs += self.reference.run(projected, group.spans, batch, slot)
        return batch.stack(outputs)

    def _launch(self, projected: mx.array, group: Group, batch: Batch, slot: int) -> mx.array:
        raise NotImplementedError


def _groups(all_spans: Sequence[Span], num_rows: int, chosen_rows: frozenset[int]) -> list[Group]:
    def is_taken(span: Span) -> bool:
        return not span.is_prefill and span.tree.num_rows in chosen_rows and len(span.path) <= MAX_TREE_ROWS

    groups = []
    for is_fused, run in itertools.groupby(all_spans, is_taken):
        spans = list(run)
        size = MAX_SEGMENTS if is_fused else len(spans)
        for start in range(0, len(spans), size):
            own = spans[start : start + size]
            end = num_rows if own[-1] is all_spans[-1] else own[-1].rows.stop
            groups.append(Group(own, is_fused, end - own[0].first_row))
    return groups


def plan_array(plans: Sequence[Sequence[tuple[Sequence[int], int]]]) -> mx.array:
    """Each segment's fields, given as values and the size to pad them to."""
    flat: list[int] = []
    for values, size in itertools.chain.from_iterable(plans):
        flat += values
        flat += [0] * (size - len(values))
    return mx.array(flat, mx.uint32)
