"""Compiled functions by shape. MLX keeps every shape that one function has met, so each shape gets its own."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar

import mlx.core as mx

_MAX_SHAPES = 64
_T = TypeVar("_T")


class Traces:
    def __init__(self, functions_per_shape: int = 1) -> None:
        self._capacity = _MAX_SHAPES * functions_per_shape
        self._compiled: OrderedDict[Hashable, Callable[..., object]] = OrderedDict()

    def get(self, key: Hashable, function: Callable[..., _T]) -> Callable[..., _T]:
        """`function`, compiled, unless this key has one already. It must be a new object, which MLX knows it by."""
        if key not in self._compiled:
            self._compiled[key] = mx.compile(function)
            if len(self._compiled) > self._capacity:
                self._compiled.popitem(last=False)
        self._compiled.move_to_end(key)
        return self._compiled[key]  # type: ignore[return-value]
