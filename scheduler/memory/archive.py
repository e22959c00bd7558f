"""Named arrays in an uncompressed NumPy archive, read so that damage to any byte that matters raises."""

import os
import zipfile
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kapitsad.kernels.plan import HostArrays
from kapitsad.scheduler.files import replacing

_COUNT_FROM_END_BYTES = 12
"""A zip file without a comment has the number of its members, in two bytes, this far from its end."""


def write_archive(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        np.savez(file, **arrays)


def read_archive(path: Path, names: Container[str] | None = None) -> HostArrays:
    """Every array, or those of `names` that it has. Damage can surface as almost any error."""
    arrays = {}
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        # No checksum covers the list of members, and one wrong length in it hides all the members that follow.
        file.seek(-_COUNT_FROM_END_BYTES, os.SEEK_END)
        if int.from_bytes(file.read(2), "little") != len(archive.infolist()):
            raise ValueError("its list of arrays is incomplete")
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if names is None or name in names:
                with archive.open(member) as stream:
                    arrays[name] = np.lib.format.read_array(stream)
                    # The checksum is compared only at a member's end, and NumPy stops where the array's header says.
                    if stream.read(1):
                        raise ValueError(f"{name} is longer than its header says")
    return arrays
