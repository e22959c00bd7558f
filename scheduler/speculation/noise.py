"""The sampler's noise, a token at a time. A tree needs a few dozen values, for which NumPy's calls cost too much."""

import math
from collections.abc import Mapping

from kapitsad.kernels.sampling.noise import position_keys

_WORD = 2**32 - 1
_DEPTHS_AT_ONCE = 8


class Noise:
    """For the positions after one anchor."""

    def __init__(self, seed: int, position: int) -> None:
        self._seed, self._position = seed, position
        self._keys: list[list[int]] = []
        self._factors: list[dict[int, float]] = []

    def applied(self, children: Mapping[int, float], depth: int) -> dict[int, float]:
        """These children's q, each times the exponential of its noise, and scaled back to the same sum."""
        while depth >= len(self._keys):
            start = self._position + len(self._keys)
            self._keys += position_keys(self._seed, range(start, start + _DEPTHS_AT_ONCE)).tolist()
            self._factors += [{} for _ in range(_DEPTHS_AT_ONCE)]
        factors, weights = self._factors[depth], {}
        for token, q in children.items():
            if token not in factors:
                bits = token
                for key in self._keys[depth]:
                    bits ^= key
                    bits = (bits ^ bits >> 16) * 0x7FEB352D & _WORD
                    bits = (bits ^ bits >> 15) * 0x846CA68B & _WORD
                    bits ^= bits >> 16
                factors[token] = -1 / math.log1p(-(bits + 0.5) / 2**32)
            weights[token] = q * factors[token]
        scale = sum(children.values()) / sum(weights.values())
        return {token: scale * weight for token, weight in weights.items()}
