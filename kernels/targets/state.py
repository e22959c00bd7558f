"""A sequence's caches, one for each layer that remembers, and the commit that waits for the next pass."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from kapitsad.kernels.layers.batch import Cache
from kapitsad.kernels.layers.tree import Span, Tree
from kapitsad.kernels.state import Arrays


class DecoderState:
    def __init__(self, caches: Sequence[Cache], num_tokens: int, arrays: Arrays) -> None:
        self.caches = caches
        self.num_tokens = num_tokens
        self._open_tree: Tree | None = None
        self._path: tuple[int, ...] = ()
        if num_tokens:
            by_slot: list[dict[str, mx.array]] = [{} for _ in caches]
            for key, array in arrays.items():
                slot, name = key.split(".")
                by_slot[int(slot)][name] = array
            for cache, own in zip(caches, by_slot, strict=True):
                cache.restore(own)

    def begin(self, tree: Tree, first_row: int, is_prefill: bool) -> Span:
        """Hand the waiting commit to a pass, which runs `tree` after it."""
        span = Span(tree, first_row, self.num_tokens, self._path, is_prefill)
        self._path = ()
        self._open_tree = None if is_prefill else tree
        self.num_tokens += tree.num_rows if is_prefill else 0
        return span

    def commit(self, path: Sequence[int]) -> None:
        if not path:
            return
        if self._open_tree is None:
            raise ValueError("no segment is waiting to be committed")
        self._open_tree.check_path(path)
        self._open_tree, self._path = None, tuple(path)
        self.num_tokens += len(path)

    def flush(self) -> None:
        for cache in self.caches:
            cache.flush(self._path)
        self._open_tree, self._path = None, ()

    def cut(self, num_tokens: int) -> None:
        if not 0 <= num_tokens <= self.num_tokens or self.checkpoint():
            raise ValueError(f"cannot take this state of {self.num_tokens} tokens back to {num_tokens}")
        self.flush()
        self.num_tokens = num_tokens

    def history(self, num_tokens: int) -> Arrays:
        if not 0 <= num_tokens <= self.num_tokens:
            raise ValueError(f"cannot cut a history of {self.num_tokens} tokens at {num_tokens}")
        return self._collect(lambda cache: cache.history(num_tokens))

    def checkpoint(self) -> Arrays:
        return self._collect(lambda cache: cache.checkpoint())

    def _collect(self, part: Callable[[Cache], Arrays]) -> Arrays:
        if self._path:
            self.flush()
        return {f"{slot}.{name}": a for slot, cache in enumerate(self.caches) for name, a in part(cache).items()}

    def arrays(self) -> list[mx.array]:
        return [array for cache in self.caches for array in cache.arrays()]
