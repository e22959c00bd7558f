"""One attention layer's keys and values for one sequence, in a buffer that is written in place.

MLX updates a buffer in place only if nothing else holds it, and an operation holds its inputs until the device has
finished it. So accepted rows are never read back from the buffer: they come from a small array of recent rows.
"""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from kapitsad.kernels.layers.linear import is_unsafe_product
from kapitsad.kernels.state import Arrays

GROWTH_TOKENS = 256
SPARE_SHARE = 1 / 16
"""Beyond GROWTH_TOKENS, the share of a history's length that may be held as spare room."""
_PART_NAMES = ("kv", "kv_scales", "kv_biases")


def quantization_group(head_size: int) -> int:
    return 32 if head_size % 64 or is_unsafe_product(head_size, 64) else 64


@dataclass(frozen=True)
class Recent:
    """The rows of the last segment, if it branched."""

    rows: mx.array
    """[keys and values, heads, rows, head size], unquantized."""
    position: int
    """Of the first."""


@functools.lru_cache(maxsize=8)
def _indices(rows: tuple[int, ...]) -> mx.array:
    """Every layer asks for the same ones, and on a discrete GPU each new array is a transfer."""
    return mx.array(rows)


class KvCache:
    def __init__(self, bits: int | None) -> None:
        self.bits = bits
        self.parts: list[mx.array] = []
        """[keys and values, heads, capacity, head size]. When quantized: packed words, scales and biases."""
        self.recent: Recent | None = None

    def write(self, position: int, rows: mx.array) -> None:
        if self.bits is None:
            self._write_parts(position, [rows])
        else:
            self._write_parts(position, mx.quantize(rows, quantization_group(rows.shape[-1]), self.bits))

    def _write_parts(self, position: int, parts: Sequence[mx.array]) -> None:
        end = position + parts[0].shape[2]
        capacity = self.parts[0].shape[2] if self.parts else 0
        if end > capacity:
            extra = -(end // -GROWTH_TOKENS) * GROWTH_TOKENS - capacity
            spare = [mx.zeros((*part.shape[:2], extra, part.shape[3]), part.dtype) for part in parts]
            self.parts = [mx.concatenate([*self.parts[i : i + 1], more], axis=2) for i, more in enumerate(spare)]
            if capacity:
                mx.eval(self.parts)  # or every layer's history could be held twice at once
        for buffer, part in zip(self.parts, parts, strict=True):
            buffer[:, :, position:end] = part

    def flush(self, path: Sequence[int]) -> None:
        if self.recent and path and path[-1] >= len(path):  # otherwise the path is already where it belongs
            self.write(self.recent.position, mx.take(self.recent.rows, _indices(tuple(path)), 2))
        self.recent = None

    def history(self, start: int, stop: int) -> Arrays:
        return {name: part[:, :, start:stop] for name, part in zip(_PART_NAMES, self.parts, strict=False)}

    def share(self, source: "KvCache", num_tokens: int) -> None:
        """MLX copies a shared buffer at the first write, and not at all if the source has been dropped by then."""
        if source.parts and source.parts[0].shape[2] > num_tokens * (1 + SPARE_SHARE) + GROWTH_TOKENS:
            self.restore(source.history(0, num_tokens))
        else:
            self.parts = [copy.copy(part) for part in source.parts]

    def checkpoint(self) -> Arrays:
        return {}

    def restore(self, arrays: Arrays) -> None:
        if arrays:
            self._write_parts(0, [arrays[name] for name in _PART_NAMES[: 1 if self.bits is None else None]])

    def arrays(self) -> list[mx.array]:
        return [*self.parts, self.recent.rows] if self.recent else self.parts
