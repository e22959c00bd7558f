"""Parked conversations as files. Every method blocks, so call them off the event loop.

A file is an uncompressed NumPy archive, whose checksums reveal damage. `version`, `tokens`, `turn` and, for a
state that needs them, `checkpoints` describe it; the rest are the runner's arrays, under `state/`.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import structlog

from kapitsad.kernels.plan import HostArrays
from kapitsad.scheduler.files import PARTIAL_SUFFIX, replacing
from kapitsad.scheduler.memory.prefix import Prefix, Turn

VERSION = 1
SUFFIX = ".prefix"
MAX_FILES = 256
_STATE = "state/"
_log = structlog.get_logger()


class DiskStore:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes

    def scan(self) -> dict[Path, Prefix]:
        for partial in self._folder.glob(f"*{PARTIAL_SUFFIX}"):
            remove(partial)  # left by a crash
        found = {}
        for path in self._folder.glob(f"*{SUFFIX}"):
            try:
                with path.open("rb") as file, np.load(file) as archive:
                    if archive["version"] == VERSION:  # a later release's file is left for it
                        checkpoints = archive["checkpoints"].tolist() if "checkpoints" in archive else None
                        found[path] = Prefix(
                            archive["tokens"], checkpoints, Turn(*archive["turn"].tolist()), is_saved=True
                        )
            except Exception as error:  # damage can surface as almost any error
                _drop_damaged(path, error)
        return found

    def read(self, path: Path) -> HostArrays | None:
        try:
            os.utime(path)  # the least recently used go first
            with path.open("rb") as file, np.load(file) as archive:
                return {name.removeprefix(_STATE): archive[name] for name in archive if name.startswith(_STATE)}
        except Exception as error:
            _drop_damaged(path, error)
            return None

    def write(self, prefix: Prefix, arrays: HostArrays) -> Path | None:
        size_bytes = sum(array.nbytes for array in arrays.values())
        if size_bytes > self._limit_bytes:
            return None
        path = self._folder / (hashlib.sha256(prefix.tokens.tobytes()).hexdigest()[:32] + SUFFIX)
        contents: dict[str, Any] = {"version": VERSION, "tokens": prefix.tokens, "turn": prefix.turn}
        if prefix.checkpoints is not None:
            contents["checkpoints"] = np.array(prefix.checkpoints, np.int64)
        contents |= {_STATE + name: array for name, array in arrays.items()}
        try:
            with replacing(path) as file:
                np.savez(file, **contents)
        except OSError as error:
            _log.warning("conversation not saved to the disk cache", reason=str(error))
            return None
        return path

    def trim(self) -> dict[Path, int]:
        """Enforce the cap, over every model's folder. Returns the sizes of what is left."""
        stats = {}
        for path in self._folder.parent.glob(f"*/*{SUFFIX}"):
            with suppress(OSError):
                stats[path] = path.stat()
        kept: dict[Path, int] = {}
        for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
            if len(kept) < MAX_FILES and sum(kept.values()) + stats[path].st_size <= self._limit_bytes:
                kept[path] = stats[path].st_size
            else:
                remove(path)
        return kept


def remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _drop_damaged(path: Path, error: Exception) -> None:
    if not isinstance(error, FileNotFoundError):  # the user may clear the cache at any time
        _log.warning("dropping a damaged disk cache entry", path=str(path), reason=repr(error))
        remove(path)
