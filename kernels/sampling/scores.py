"""The log-probabilities of tokens that are already known, such as a prompt's."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from kapitsad.kernels.plan import Scores, Scoring
from kapitsad.kernels.sampling.topk import shortlist


def score(logits: mx.array, scoring: Scoring) -> list[mx.array]:
    """Lazy, in the order of the fields of `Scores`. `logits` is [rows, vocabulary] in float32."""
    logits, num_top = logits[: len(scoring.next_tokens)], scoring.num_top
    best = shortlist(logits, max(num_top, 1))
    own = mx.take_along_axis(logits, mx.array(list(scoring.next_tokens))[:, None], axis=-1)
    top_tokens, top_scores = best.tokens[:, :num_top], best.scores[:, :num_top]
    return [(own - best.log_total)[:, 0], top_tokens.astype(mx.int32), top_scores - best.log_total]


def read_scores(arrays: Sequence[mx.array]) -> Scores:
    return Scores(*map(np.array, arrays))
