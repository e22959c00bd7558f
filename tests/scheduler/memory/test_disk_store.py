import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from kapitsad.scheduler.memory import disk_store
from kapitsad.scheduler.memory.disk_store import DiskStore
from kapitsad.scheduler.memory.prefix import Prefix, Turn


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache" / "model"


def conversation(tokens, width=32, checkpoints=None):
    """A prefix, and a state that depends only on its tokens."""
    tokens = np.array(tokens, np.int32)
    arrays = {"history/plain/kv": np.repeat(np.cumsum(tokens).astype(np.uint8).reshape(1, 1, -1, 1), width, axis=3)}
    arrays |= {f"{at}/plain/state": tokens[at - 3 : at] / 7 for at in checkpoints or ()}
    return Prefix(tokens, checkpoints, Turn(len(tokens) - 2, len(tokens) - 1)), arrays


def write(store, prefix, arrays):
    for piece in store.missing_pieces(prefix):
        part = f"{piece.checkpoints[0]}/" if piece.checkpoints else "history/"
        cut = np.s_[...] if piece.checkpoints else np.s_[:, :, piece.tokens.start : piece.tokens.stop]
        store.write_piece(piece, {name: array[cut] for name, array in arrays.items() if name.startswith(part)})
    return store.write_entry(prefix)


def write_version_1(folder, prefix, arrays):
    folder.mkdir(parents=True)
    about = {"version": 1, "tokens": prefix.tokens, "turn": prefix.turn, "checkpoints": prefix.checkpoints}
    with (folder / "a.prefix").open("wb") as file:
        np.savez(file, **about, **{f"state/{name}": array for name, array in arrays.items()})


def described(prefix, arrays):
    state = {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}
    return prefix.tokens.tolist(), prefix.checkpoints, prefix.turn, state


def everything_read(store):
    found = ((prefix, store.read(path, prefix)) for path, prefix in store.scan().items())
    return [described(prefix, arrays) for prefix, arrays in found if arrays is not None]


def files_under(folder):
    return {path: path.stat().st_size for path in folder.parent.glob("*/*")}


@pytest.mark.parametrize("version", [1, 2])
def test_a_change_to_any_one_byte_gives_a_miss_or_the_same_state(folder, version, monkeypatch):
    monkeypatch.setattr(disk_store, "remove", lambda path: None)  # so that only one file needs putting back
    store, original = DiskStore(folder, 10**9), conversation(range(37), width=1, checkpoints=[20, 37])
    write(store, *original) if version == 2 else write_version_1(folder, *original)
    expected, num_misses = [described(*original)], 0
    assert everything_read(store) == expected
    for path in list(folder.iterdir()):
        data = path.read_bytes()
        with path.open("r+b", buffering=0) as file:
            for at, byte in enumerate(data):
                for mask in (1, 255):
                    os.pwrite(file.fileno(), bytes([byte ^ mask]), at)
                    found = everything_read(store)
                    assert found in ([], expected), (path.name, at, mask)
                    num_misses += not found
                os.pwrite(file.fileno(), bytes([byte]), at)
    assert num_misses > sum(files_under(folder).values())


def test_an_array_whose_header_claims_less_than_it_holds_is_a_miss(folder):
    """It must be larger than a buffered read, which would reach the checksum anyway."""
    write_version_1(folder, *conversation(range(307), width=200, checkpoints=[307]))
    path = folder / "a.prefix"
    path.write_bytes(path.read_bytes().replace(b"(1, 1, 307, 200)", b"(1, 1, 207, 200)"))
    assert everything_read(DiskStore(folder, 10**9)) == []
    assert not path.exists()


def test_the_cap_covers_every_models_folder_and_spares_the_recently_used(folder):
    stores = [DiskStore(folder.parent / name, 100_000) for name in "aab"]
    entries = [conversation([token] * 300, width=128) for token in range(3)]
    paths = [write(store, *entry) for store, entry in zip(stores, entries, strict=True)]
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    stores[0].read(paths[0], entries[0][0])
    assert stores[0].trim() == files_under(folder)
    assert len(files_under(folder)) == 6
    assert everything_read(stores[0]) + everything_read(stores[2]) == [described(*entries[i]) for i in (0, 2)]


def test_a_shared_piece_counts_once_and_outlives_the_older_conversation(folder):
    older, newer = (conversation([*range(512), *[token] * 100]) for token in (1, 2))
    store = DiskStore(folder, 10**9)
    os.utime(write(store, *older), (0, 0))
    alone_bytes = sum(files_under(folder).values())
    write(store, *newer)
    assert len(DiskStore(folder, alone_bytes * 3 // 2).trim()) == 6
    assert sum(DiskStore(folder, alone_bytes).trim().values()) == alone_bytes
    assert everything_read(store) == [described(*newer)]


def test_the_number_of_conversations_is_capped(folder, monkeypatch):
    monkeypatch.setattr(disk_store, "MAX_ENTRIES", 2)
    store = DiskStore(folder, 10**9)
    for token in range(3):
        os.utime(write(store, *conversation([token] * 600)), (token, token))
    store.trim()
    assert sorted(tokens[0] for tokens, *_ in everything_read(store)) == [1, 2]


def test_a_conversation_that_has_lost_a_piece_is_removed_whole(folder):
    store = DiskStore(folder, 10**9)
    write(store, *conversation(range(600)))
    next(folder.glob("*.piece")).unlink()
    assert store.trim() == files_under(folder) == {}


def test_pieces_that_another_models_daemon_is_still_writing_are_spared_within_the_cap(folder):
    write(DiskStore(folder.with_name("other"), 10**9), *conversation(range(600))).unlink()
    assert len(DiskStore(folder, 10**9).trim()) == len(files_under(folder)) == 3
    assert DiskStore(folder, 1).trim() == files_under(folder) == {}


KILLED_WRITER = """
import os, signal, sys, numpy as np
from pathlib import Path
from kapitsad.scheduler.memory.disk_store import DiskStore
from kapitsad.scheduler.memory.prefix import Prefix, Turn

class Fatal:
    def __array__(self, *_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

store = DiskStore(Path(sys.argv[1]), 10**9)
first, second = store.missing_pieces(Prefix(np.arange(600, dtype=np.int32), None, Turn(598, 599)))
store.write_piece(first, {"history/plain/kv": np.ones((1, 1, 256, 32))})
store.write_piece(second, {"history/plain/kv": np.ones(10**6), "history/plain/more": Fatal()})
"""


def test_kill_9_during_a_next_turns_write_leaves_the_earlier_turn_whole_and_nothing_else(folder):
    store, earlier = DiskStore(folder, 10**9), conversation(range(300))
    write(store, *earlier)
    before = files_under(folder)
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, folder]).returncode == -signal.SIGKILL
    assert len(files_under(folder)) == len(before) + 2
    assert everything_read(store) == [described(*earlier)]
    assert store.trim() == files_under(folder) == before


def test_a_later_releases_file_is_neither_read_nor_deleted(folder):
    folder.mkdir(parents=True)
    with (folder / "a.prefix").open("wb") as file:
        np.savez(file, version=3)
    store = DiskStore(folder, 10**9)
    assert not store.scan()
    assert list(store.trim()) == list(folder.iterdir()) == [folder / "a.prefix"]
