"""The largest entries of a long axis. MLX's own partition sorts the whole axis on a GPU."""

from typing import NamedTuple

import mlx.core as mx


class Shortlist(NamedTuple):
    scores: mx.array
    """[rows, k], best first. Of equal scores, the lower token comes first."""
    tokens: mx.array
    log_total: mx.array
    """[rows, 1]: the log of the sum of the exponentials of all the row's scores. It passes a NaN on."""


def shortlist(scores: mx.array, k: int) -> Shortlist:
    """`scores` is [rows, vocabulary], in float32."""
    return Shortlist(*top_k(scores, k), mx.logsumexp(scores, axis=-1, keepdims=True))


def top_k(x: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """The k largest values along the last axis, best first, and their indices (uint32).

    They all lie in the k blocks with the largest maxima, so two short sorts replace one long one.
    """
    *leading, size = x.shape
    k = min(k, size)
    if k == 1:
        best = mx.argmax(x, axis=-1, keepdims=True)
        return mx.take_along_axis(x, best, axis=-1), best
    block = 1 << ((size // k).bit_length() // 2)
    if block < 4:
        return _sorted_top(x, k)
    if size % block:
        x = mx.concatenate([x, mx.full((*leading, -size % block), -mx.inf, x.dtype)], axis=-1)
    blocks = x.reshape(*leading, -1, block)
    # In their own order, so that equal values go to the lower index, as they do in argmax.
    chosen = mx.sort(_sorted_top(blocks.max(axis=-1), k)[1], axis=-1)
    values, places = _sorted_top(mx.take_along_axis(blocks, chosen[..., None], axis=-2).flatten(-2), k)
    return values, mx.take_along_axis(chosen, places // block, axis=-1) * block + places % block


def _sorted_top(x: mx.array, k: int) -> tuple[mx.array, mx.array]:
    order = mx.argsort(-x, axis=-1)[..., :k]
    return mx.take_along_axis(x, order, axis=-1), order
