"""Memory that MLX, NumPy and the kernels all see. Whoever gives a kernel an address keeps its array alive."""

import ctypes
import mmap
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

_LINE_WORDS = 16
_HUGE_PAGE_BYTES = 2 << 20
_MAX_CHUNK_WORDS = 16 << 20


def host(array: mx.array) -> NDArray[Any]:
    """Evaluates the array, and gives its own memory if that is contiguous. NumPy sees bfloat16 as its bits."""
    return np.ascontiguousarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)


def address(array: NDArray[Any]) -> int:
    return array.ctypes.data


def aligned_floats(count: int) -> NDArray[np.float32]:
    """Uninitialised, and starting on a cache line."""
    memory = np.empty(count + _LINE_WORDS, np.float32)
    return memory[_words_to_line(memory) :][:count]


def release_freed() -> None:
    """Hand freed memory back to the system. MLX and then the C library would each keep it for later."""
    mx.clear_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Arena:
    """Room for weights, on huge pages where Linux allows. It is MLX's memory, so MLX's count of memory includes it."""

    def __init__(self) -> None:
        self._free = mx.zeros(0, mx.uint32)
        self._num_shared_words = 0

    def take(self, num_words: int) -> mx.array:
        """Zeros that start on a cache line. Small requests share a chunk, since few would fill a huge page."""
        if 4 * num_words > _MAX_CHUNK_WORDS:
            return _chunk(num_words)
        if num_words > self._free.size:
            self._free = _chunk(min(_MAX_CHUNK_WORDS, num_words + self._num_shared_words))
        self._num_shared_words += num_words
        taken, self._free = self._free[:num_words], self._free[num_words + -num_words % _LINE_WORDS :]
        return taken


def _chunk(num_words: int) -> mx.array:
    memory = mx.zeros(num_words + _LINE_WORDS, mx.uint32)
    words = host(memory)
    start = address(words) + -address(words) % _HUGE_PAGE_BYTES
    if (num_bytes := (address(words) + words.nbytes - start) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES) > 0:
        # Writing the zeros has mapped small pages. Once they are dropped, the range reads as zeros on huge ones.
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTNEED):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(num_bytes), advice)
    return memory[_words_to_line(words) :][:num_words]


def _words_to_line(array: NDArray[Any]) -> int:
    return -address(array) // 4 % _LINE_WORDS
