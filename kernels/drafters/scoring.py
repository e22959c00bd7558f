"""What tells the kinds of block drafter apart: how they score a slot's candidates after the slot before."""

from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

MAX_CANDIDATES = 16


@dataclass(frozen=True)
class Slots:
    """The backbone's result, lazily. Unless noted, arrays are [members, slots, candidates], best first."""

    tokens: mx.array
    head_ids: mx.array
    """The same candidates as rows of the output head, which may cover only part of the vocabulary."""
    previous: mx.array
    """The candidates of the slot before; for slot 0, the anchor repeated."""
    logits: mx.array
    log_probs: mx.array
    """Over the whole head. Both are float32."""
    hidden: mx.array
    """[members, slots, hidden]"""
    newest_row: mx.array | None
    """[members, hidden]: the context row before the anchor, for a drafter that reads it."""


class Scorer(Protocol):
    num_candidates: int

    def __call__(self, slots: Slots) -> mx.array:
        """log q in float32: [members, slots, previous, candidates], where `previous` is 1 if it makes no difference."""


def log_softmax(scores: mx.array) -> mx.array:
    return scores - mx.logsumexp(scores, axis=-1, keepdims=True)


def pair_scores(before: mx.array, after: mx.array) -> mx.array:
    """[..., previous, rank] and [..., candidates, rank] to [..., previous, candidates]."""
    return (before @ after.swapaxes(-1, -2)).astype(mx.float32)
