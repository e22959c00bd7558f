"""Gumbel noise that depends only on (seed, position, token), the same on the host and on the device.

`position` is where the sampled token will stand: the number of tokens before it.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MASK_64 = 2**64 - 1


def position_keys(seed: int, positions: Iterable[int]) -> NDArray[np.uint32]:
    """[positions, 2]"""
    stream = _scramble(seed)
    keys = [_scramble(stream + position * 0x9E3779B97F4A7C15) for position in positions]
    return np.array([(key >> 32, key & 0xFFFFFFFF) for key in keys], np.uint32)


def gumbel(xp: Any, keys: Any, tokens: Any) -> Any:
    """[positions, tokens] in float32. `xp` is `numpy` or `mlx.core`; `keys` and `tokens` are its uint32 arrays."""
    bits = tokens
    for column in range(2):
        bits = bits ^ keys[:, column : column + 1]
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
            bits = (bits ^ (bits >> shift)) * xp.array(factor, xp.uint32)
        bits = bits ^ (bits >> 16)
    # The tail that decides rare tokens comes from uniforms near 0, where float32 is dense.
    uniform = xp.minimum((bits.astype(xp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Compiled for Metal, log1p(-u) is a fast logarithm of 1 - u, whose error can exceed a tiny u. The series cannot.
    series = uniform * (1 + uniform * (0.5 + uniform / 3))
    return -xp.log(xp.where(uniform < 0.01, series, -xp.log1p(-uniform)))


def host_gumbel(seed: int, position: int, tokens: ArrayLike) -> NDArray[np.float32]:
    noise: NDArray[np.float32] = gumbel(np, position_keys(seed, [position]), np.asarray(tokens, np.uint32))[0]
    return noise


def _scramble(value: int) -> int:
    """The SplitMix64 finaliser."""
    value &= _MASK_64
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9 & _MASK_64
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB & _MASK_64
    return value ^ (value >> 31)
