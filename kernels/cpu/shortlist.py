"""Each row's best scores and its log-sum-exp, in two sweeps of the row."""

import functools
import math
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from kapitsad.kernels.cpu.jit import LANES, Floats, Words, compile_function, helper, reader, shifted
from kapitsad.kernels.cpu.memory import address, host
from kapitsad.kernels.cpu.pool import Pool, Step
from kapitsad.kernels.cpu.vectors import exp, largest, load, splat, total
from kapitsad.kernels.sampling import topk

_SUMMED_TOGETHER = 1024
"""Sums of this many terms are made in float32, and added up in float64."""


class _Listing(NamedTuple):
    scores: Floats
    size: int
    k: int
    best: Floats
    tokens: Words
    log_totals: Floats


def shortlist(pool: Pool, scores: mx.array, k: int) -> topk.Shortlist:
    (num_rows, size), k = scores.shape, min(k, scores.shape[1])
    rows = host(scores.astype(mx.float32))
    outputs = np.empty((num_rows, k), np.float32), np.empty((num_rows, k), np.uint32), np.empty((num_rows, 1), "f")
    pool.run([Step(compiled(), num_rows, _Listing(address(rows), size, k, *map(address, outputs)))])
    return topk.Shortlist(*map(mx.array, outputs))


_read_listing = reader(_Listing)


@helper
def _is_worse(score: float, token: int, other_score: float, other_token: int) -> bool:
    return score < other_score or (score == other_score and token > other_token)


@helper
def _sink(heap: Floats, tokens: Words, size: int, place: int, score: float, token: int) -> None:
    """Put the token at `place` or below it, in a heap whose every parent is worse than its children."""
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _is_worse(heap[child + 1], tokens[child + 1], heap[child], tokens[child]):
            child += 1
        if not _is_worse(heap[child], tokens[child], score, token):
            break
        heap[place], tokens[place], place = heap[child], tokens[child], child
    heap[place], tokens[place] = score, token


def _list(arguments: int, row: int, scratch: Floats) -> None:
    a = _read_listing(arguments, 0)
    scores, best, tokens = shifted(a.scores, row * a.size), shifted(a.best, row * a.k), shifted(a.tokens, row * a.k)
    for token in range(a.k - 1, -1, -1):
        _sink(best, tokens, a.k, token, scores[token], token)
    for start in range(a.k, a.size, LANES):
        if start + LANES > a.size or largest(load(scores, start, LANES)) > best[0]:
            for token in range(start, min(start + LANES, a.size)):
                if scores[token] > best[0]:
                    _sink(best, tokens, a.k, 0, scores[token], token)
    for last in range(a.k - 1, 0, -1):  # the worst that is left goes to the end, so the best ends up first
        worst, worst_token = best[0], tokens[0]
        _sink(best, tokens, last, 0, best[last], tokens[last])
        best[last], tokens[last] = worst, worst_token

    peak, mass, whole = best[0], 0.0, a.size - a.size % LANES
    for start in range(0, whole, _SUMMED_TOGETHER):
        sums = splat(0, LANES)
        for at in range(start, min(start + _SUMMED_TOGETHER, whole), LANES):
            sums += exp(load(scores, at, LANES) - peak)
        mass += total(sums)
    for token in range(whole, a.size):
        mass += math.exp(scores[token] - peak)
    a.log_totals[row] = peak + math.log(mass)


@functools.cache
def compiled() -> Any:
    return compile_function(_list)
