"""Turns a source's q into the probability of acceptance: p = sigmoid(α + β · logit q), one curve for each key."""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kapitsad.scheduler.report import CurveKey, Record

MAX_RECORDS = 2048
REFIT_CYCLES = 16
MAX_DEPTH = 8
"""Deeper nodes are too rare to fit apart, and share this depth's curve."""

_IDENTITY = (0.0, 1.0)
_Q_MARGIN = 1e-4
# Prior precisions. A source's depths are pulled towards their pooled curve, and that curve towards p = q.
_POOLED_PRIOR, _DEPTH_PRIOR = 1.0, 4.0

Doubles = NDArray[np.float64]


class Calibration:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.records = deque(records, MAX_RECORDS)
        self.curves: dict[CurveKey, tuple[float, float]] = {}
        self.is_learning = True
        """A benchmark on random weights clears this, to pay for the fits without using them."""
        self._cycles = 0
        self.refit()

    def probability(self, key: CurveKey, q: float) -> float:
        alpha, beta = self.curves.get(key, _IDENTITY)
        q = min(max(q, _Q_MARGIN), 1 - _Q_MARGIN)
        return 0.5 + 0.5 * math.tanh(0.5 * (alpha + beta * math.log(q / (1 - q))))

    def rises(self, key: CurveKey) -> bool:
        """Whether p grows with q. A few unlucky records can turn a curve over."""
        return self.curves.get(key, _IDENTITY)[1] >= 0

    def observe(self, records: Iterable[Record]) -> None:
        """Called once for each cycle that has records."""
        self.records.extend(records)
        self._cycles += 1
        if self._cycles % REFIT_CYCLES == 0:
            self.refit()
            if not self.is_learning:
                self.curves = {}

    def refit(self) -> None:
        """A source whose records have all left the window keeps its last curves."""
        if not self.records:
            return
        keys, qs, outcomes = zip(*self.records, strict=True)
        pools = {pool: index for index, pool in enumerate(dict.fromkeys(key[:2] for key in set(keys)))}
        places = {key: pools[key[:2]] * MAX_DEPTH + key.depth - 1 for key in set(keys)}
        curve_of = np.array([places[key] for key in keys])
        q = np.clip(qs, _Q_MARGIN, 1 - _Q_MARGIN)
        x, y = np.log(q / (1 - q)), np.array(outcomes, np.float64)
        pooled = _fit(curve_of // MAX_DEPTH, x, y, np.tile(_IDENTITY, (len(pools), 1)), _POOLED_PRIOR)
        fitted = _fit(curve_of, x, y, np.repeat(pooled, MAX_DEPTH, axis=0), _DEPTH_PRIOR).tolist()
        for (source, acceptance), index in pools.items():
            for depth in range(1, MAX_DEPTH + 1):
                alpha, beta = fitted[index * MAX_DEPTH + depth - 1]
                self.curves[CurveKey(source, acceptance, depth)] = alpha, beta


def _fit(curve_of: NDArray[np.int64], x: Doubles, y: Doubles, prior: Doubles, precision: float) -> Doubles:
    """Logistic regression for every curve at once, by damped Newton steps. `prior` and the result are [curves, 2]."""

    def total(values: Doubles) -> Doubles:
        return np.bincount(curve_of, values, len(prior)).astype(np.float64)

    fit = prior.copy()
    for iteration in range(24):
        p = 0.5 + 0.5 * np.tanh(0.5 * (fit[curve_of, 0] + fit[curve_of, 1] * x))
        weight = p * (1 - p)
        ga, gb = np.stack([total(y - p), total((y - p) * x)]) - precision * (fit - prior).T
        haa, hab, hbb = total(weight) + precision, total(weight * x), total(weight * x * x) + precision
        step = np.stack([hbb * ga - hab * gb, haa * gb - hab * ga], axis=1) / (haa * hbb - hab**2)[:, None]
        # Where the curve is saturated a full step overshoots; a shrinking bound on its length cannot oscillate.
        length = np.abs(step).max(axis=1, keepdims=True)
        fit += step * np.minimum(1, 0.9**iteration / np.maximum(length, 1e-12))
        if length.max() < 1e-2:
            break
    return fit
