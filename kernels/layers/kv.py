"""One attention layer's keys and values for one sequence, in a buffer that is written in place.

MLX updates a buffer in place only if nothing else holds it, and an operation holds its inputs until the device has
finished it. So accepted rows are never read back from the buffer: they come from a small array of recent rows.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from kapitsad.kernels.layers.linear import is_unsafe_product
from kapitsad.kernels.state import Arrays

GROWTH_TOKENS = 256
MAX_RECENT_ROWS = 96
_PART_NAMES = ("kv", "kv_scales", "kv_biases")


def quantization_group(head_size: int) -> int:
    return 32 if head_size % 64 or is_unsafe_product(head_size, 64) else 64


@dataclass(frozen=True)
class Recent:
    """Rows that the buffer lacks: first some committed ones, then the last segment's."""

    rows: mx.array
    """[keys and values, heads, rows, head size], unquantized."""
    position: int
    """Of the first."""
    num_committed: int = 0


def kept_rows(num_committed: int, path: Sequence[int]) -> list[int]:
    """Which recent rows are history once `path` is committed."""
    return [*range(num_committed), *(num_committed + row for row in path)]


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

    def _write_recent(self, path: Sequence[int]) -> None:
        if self.recent and (kept := kept_rows(self.recent.num_committed, path)):
            rows = self.recent.rows
            is_consecutive = kept[-1] == len(kept) - 1
            self.write(
                self.recent.position,
                rows[:, :, : len(kept)] if is_consecutive else mx.take(rows, _indices(tuple(kept)), 2),
            )

    def flush(self, path: Sequence[int]) -> None:
        self._write_recent(path)
        self.recent = None

    def history(self, num_tokens: int) -> Arrays:
        self._write_recent(())
        return {name: part[:, :, :num_tokens] for name, part in zip(_PART_NAMES, self.parts, strict=False)}

    def checkpoint(self) -> Arrays:
        return {}

    def restore(self, arrays: Arrays) -> None:
        self._write_parts(0, [arrays[name] for name in _PART_NAMES[: 1 if self.bits is None else None]])

    def arrays(self) -> list[mx.array]:
        return [*self.parts, self.recent.rows] if self.recent else self.parts
